//! All that is known of one process: its own report, and the sockets that the report lacks.

use std::collections::{BTreeMap, HashSet};
use std::fs;

use warmwire_host::stats::{
    Carrier, Lane, ObserveError, Observer, Report, Socket, Totals, UdpReport, descriptors,
};

use super::udp::{self, Udp};
use super::{PATIENCE, kernel};
use crate::{library, program};

const UNSEEN: &str =
    "the library did not see it being made: it was inherited, received, or made without libc";

const IDLE: &str = "the process runs without offload";

const FORKED: &str = "this forked process has not used it; one that does shows who carries it";

pub struct Process {
    pub pid: u32,
    pub name: String,
    pub report: Report,
    pub udp: Udp,
    /// Those of its family.
    pub totals: Option<Totals>,
    /// It was forked from a process that offloads, and has needed no lane, like a server's master.
    pub is_dormant: bool,
}

impl Process {
    /// With `insist`, a process that publishes nothing gets a report that says why.
    pub fn observe(pid: u32, insist: bool) -> Result<Self, ObserveError> {
        let descriptors = descriptors(pid)?;
        let totals = match Totals::read(pid, &descriptors) {
            Err(ObserveError::NoSegment) => None,
            totals => Some(totals?),
        };
        let observer = Observer::open(pid, &descriptors);
        let is_dormant = totals.is_some() && matches!(observer, Err(ObserveError::NoSegment));
        let mut udp = UdpReport::default();
        let (mut report, reason) = match observer {
            Err(_) if is_dormant => (Report::default(), FORKED.into()),
            Ok(observer) => {
                let report;
                (report, udp) = observer.report_with_udp(PATIENCE)?;
                let reason = if report.lanes.is_empty() {
                    IDLE
                } else {
                    UNSEEN
                };
                (report, reason.into())
            }
            Err(ObserveError::NoSegment) if insist => {
                let reason = why_silent(pid);
                (
                    Report {
                        warnings: vec![reason.clone()],
                        ..Report::default()
                    },
                    reason,
                )
            }
            Err(error) => return Err(error),
        };
        let reported: HashSet<_> = report.sockets.iter().map(|socket| socket.fd).collect();
        let others = descriptors.iter().filter(|(fd, _)| !reported.contains(fd));
        report.sockets.extend(kernel::sockets(pid, others, &reason));
        report.sockets.sort_by_key(|socket| socket.fd);
        let reason = if reason == UNSEEN {
            udp::UNSEEN
        } else {
            &reason
        };
        let udp = Udp::complete(udp, pid, &descriptors, reason);
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        let name = String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into();
        Ok(Self {
            pid,
            name,
            report,
            udp,
            totals,
            is_dormant,
        })
    }

    pub fn lane_of(&self, socket: &Socket) -> Option<&Lane> {
        self.report
            .lanes
            .iter()
            .find(|lane| socket.carrier == Carrier::Lane(lane.index))
    }

    /// How many sockets there are for each reason not to be offloaded, or for none.
    pub fn census(&self) -> BTreeMap<Option<&str>, usize> {
        let mut counts = BTreeMap::from([(None, 0)]);
        for socket in &self.report.sockets {
            *counts.entry(reason(socket)).or_default() += 1;
        }
        counts
    }
}

/// The totals of each family once, with its members among `processes`.
pub fn families(processes: &[Process]) -> Vec<(&Totals, Vec<u32>)> {
    let mut families = BTreeMap::new();
    for process in processes {
        if let Some(totals) = &process.totals {
            let (_, members) = families
                .entry(totals.identity)
                .or_insert((totals, Vec::new()));
            members.push(process.pid);
        }
    }
    families.into_values().collect()
}

/// Why a socket is not offloaded.
pub fn reason(socket: &Socket) -> Option<&str> {
    why_not_offloaded(&socket.carrier)
}

pub fn why_not_offloaded(carrier: &Carrier) -> Option<&str> {
    match carrier {
        Carrier::Lane(_) | Carrier::Lanes => None,
        Carrier::Undecided => Some("it neither connects nor listens yet"),
        Carrier::Ancestor => Some("the parent process carries it, until this one uses it"),
        Carrier::Kernel(reason) => Some(reason),
    }
}

/// As `ss` spells it.
pub fn state(socket: &Socket) -> &'static str {
    const NAMES: [&str; 12] = [
        "UNKNOWN",
        "ESTAB",
        "SYN-SENT",
        "SYN-RECV",
        "FIN-WAIT-1",
        "FIN-WAIT-2",
        "TIME-WAIT",
        "UNCONN",
        "CLOSE-WAIT",
        "LAST-ACK",
        "LISTEN",
        "CLOSING",
    ];
    NAMES.get(usize::from(socket.state)).unwrap_or(&NAMES[0])
}

/// Why a process has no statistics segment.
pub fn why_silent(pid: u32) -> String {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    match program::obstacle(format!("/proc/{pid}/exe").as_ref()) {
        Some(obstacle) => format!("the program {obstacle}"),
        None if String::from_utf8_lossy(&maps).contains(library::NAME) => {
            "the library is loaded but not at work: the process has made no socket that it carries yet".into()
        }
        None => "the library is not loaded; start the program with `warmwire run`".into(),
    }
}
