//! A process's UDP sockets, their multicast groups, and its lanes' datagrams.

pub mod json;
pub mod text;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::RawFd;

use warmwire_host::stats::{Carrier, Membership, UdpCounters, UdpReport, UdpSocket};

use super::{kernel, process};

/// Why a process that offloads has not reported a socket.
pub const UNSEEN: &str = "the library does not follow it: WARMWIRE_UDP is 0, or it was inherited, received, or made without libc";

/// How many there are for each reason not to be offloaded, or for none.
pub type Census<'a> = BTreeMap<Option<&'a str>, usize>;

pub struct Udp {
    /// One for each descriptor, in their order.
    pub sockets: Vec<UdpSocket>,
    pub lanes: Vec<(u8, UdpCounters)>,
    /// The descriptors of a socket that a lower one has too.
    duplicates: HashSet<RawFd>,
}

impl Udp {
    /// Adds the sockets that `report` lacks, which the kernel carries for `reason`.
    pub fn complete(
        report: UdpReport,
        pid: u32,
        descriptors: &[(RawFd, String)],
        reason: &str,
    ) -> Self {
        let mut sockets = report.sockets;
        let reported = sockets.iter().map(|socket| socket.fd);
        let known: HashSet<_> = reported.chain(report.own_descriptors).collect();
        let others = descriptors.iter().filter(|(fd, _)| !known.contains(fd));
        sockets.extend(kernel::udp_sockets(pid, others, reason));
        sockets.sort_by_key(|socket| socket.fd);
        let files: HashMap<_, _> = descriptors.iter().map(|(fd, file)| (*fd, file)).collect();
        let mut seen = HashSet::new();
        let duplicates = (sockets.iter().map(|socket| socket.fd))
            .filter(|fd| files.get(fd).is_some_and(|file| !seen.insert(*file)))
            .collect();
        Self {
            sockets,
            lanes: report.lanes,
            duplicates,
        }
    }

    /// Each socket once, however many descriptors it has.
    pub fn distinct_sockets(&self) -> impl Iterator<Item = &UdpSocket> {
        (self.sockets.iter()).filter(|socket| !self.duplicates.contains(&socket.fd))
    }

    /// Each membership, with its socket's lowest descriptor.
    pub fn groups(&self) -> impl Iterator<Item = (RawFd, &Membership)> {
        self.distinct_sockets()
            .flat_map(|socket| socket.groups.iter().map(|group| (socket.fd, group)))
    }

    pub fn counters_of(&self, lane: u8) -> Option<&UdpCounters> {
        let found = self.lanes.iter().find(|(index, _)| *index == lane);
        found.map(|(_, counters)| counters)
    }

    pub fn socket_census(&self) -> Census<'_> {
        census(self.sockets.iter().map(|socket| &socket.carrier))
    }

    pub fn group_census(&self) -> Census<'_> {
        census(self.groups().map(|(_, group)| &group.carrier))
    }
}

fn census<'a>(carriers: impl Iterator<Item = &'a Carrier>) -> Census<'a> {
    let mut counts = Census::from([(None, 0)]);
    carriers.for_each(|carrier| *counts.entry(reason(carrier)).or_default() += 1);
    counts
}

/// Why a socket or a group is not offloaded.
fn reason(carrier: &Carrier) -> Option<&str> {
    match carrier {
        Carrier::Undecided => Some("it has no port yet"),
        other => process::why_not_offloaded(other),
    }
}

fn lane(carrier: &Carrier) -> Option<u8> {
    match carrier {
        Carrier::Lane(index) => Some(*index),
        _ => None,
    }
}
