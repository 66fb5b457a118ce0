//! What `warmwire stat` and `warmwire capture` see.
//!
//! The data path only counts. All else happens on the service thread, when the command asks.

use std::fmt::Display;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use warmwire_host::stats::{
    self, CaptureWriter, Carrier, Publisher, Report, Socket, Step, UdpReport,
};
use warmwire_ring::descriptor::{self, Descriptor};

use super::{Engine, Open, Process};
use crate::descriptors::{ENTRIES, Entry, Reason, totals};
use crate::lane::{Host, Lane, Tap, Topic};
use crate::sys::sync::{Arc, Mutex};
use crate::sys::{self, Instant, log};
use crate::transport::{self, describe_kernel_socket, describe_kernel_udp_socket};

/// An engine's statistics segment.
#[derive(Default)]
pub(super) struct Statistics {
    segment: Mutex<Option<Segment>>,
    warm_up: Mutex<Vec<Step>>,
}

struct Segment {
    publisher: Publisher,
    capture: Option<Arc<Mutex<CaptureWriter>>>,
}

impl Statistics {
    /// Makes the segment. Without one, the program runs all the same.
    pub fn open(&self, host: &Host) {
        match Publisher::new() {
            Ok(publisher) => {
                host.service.watch(publisher.doorbell(), Topic::Statistics);
                *self.segment.lock() = Some(Segment {
                    publisher,
                    capture: None,
                });
            }
            Err(error) => tracing::info!("no statistics: {error}"),
        }
    }

    /// Notes a part of the warm-up that has just ended.
    pub fn note_step(&self, name: impl Display, began: Instant) {
        let microseconds = sys::now().saturating_duration_since(began).as_micros() as u64;
        self.warm_up.lock().push(Step {
            name: name.to_string(),
            microseconds,
        });
    }

    /// Answers the command, which has written to the doorbell pipe.
    pub fn answer(&self, engine: &Engine) {
        let Some(segment) = &mut *self.segment.lock() else {
            return;
        };
        // The pipe is watched edge-triggered, so it must be emptied. This many reads empty a full one.
        for _ in 0..256 {
            if !segment.publisher.was_rung() {
                break;
            }
        }
        segment.follow_capture(engine);
        let gather = || (self.gather(engine), gather_udp(engine));
        if let Err(error) = segment.publisher.publish_with_udp(gather) {
            tracing::info!("cannot publish statistics: {error}");
        }
    }

    /// Notices that a capture has ended. A command that was killed could not tell us.
    pub fn sweep(&self, engine: &Engine) {
        if let Some(segment) = self
            .segment
            .lock()
            .as_mut()
            .filter(|segment| segment.capture.is_some())
        {
            segment.follow_capture(engine);
        }
    }

    /// Leaves a last report, since the service thread will answer no more.
    pub fn close(&self, cause: &Reason) {
        totals::end_offload(*cause);
        if let Some(segment) = self.segment.lock().take() {
            let _ = segment.publisher.finish(last_report(cause));
        }
    }

    fn gather(&self, engine: &Engine) -> Report {
        let mut report = Report {
            warnings: log::latest_warnings(),
            warm_up: self.warm_up.lock().clone(),
            ..Report::default()
        };
        for lane in engine.all_lanes() {
            let mut described = describe_lane(lane);
            for transport in engine.process.transports {
                transport.report(lane, &mut described, &mut report.connects);
            }
            report.lanes.push(described);
        }
        report.sockets = describe_sockets(engine.process);
        report
    }
}

impl Segment {
    fn follow_capture(&mut self, engine: &Engine) {
        let writer = self.capture.take();
        let was_running = writer.is_some();
        if self.publisher.is_captured() {
            self.capture = writer.or_else(|| {
                let made = self.publisher.capture_writer();
                let made = made.inspect_err(|error| tracing::warn!("cannot capture: {error}"));
                Some(Arc::new(Mutex::new(made.ok()?)))
            });
        }
        if was_running || self.capture.is_some() {
            engine.process.local.set_capture(self.capture.clone());
            for lane in engine.all_lanes() {
                let tap = (self.capture.clone()).map(|it| Tap::new(it, &lane.interface.name));
                lane.ring().lock_for_service().port().set_tap(tap);
            }
        }
        if was_running && self.capture.is_none() {
            self.publisher.free_capture_queue();
        }
    }
}

/// The report of a process that has no engine. Its forked children have none either, for the same cause.
static REFUSAL: OnceLock<Option<Descriptor>> = OnceLock::new();

/// Lets `warmwire stat` say why a process has no engine, and count what the kernel carries for it.
pub(super) fn publish_refusal(cause: &dyn Display) {
    totals::start();
    totals::end_offload(Reason::NoOffload);
    let publish = || Publisher::new()?.into_last_report(last_report(cause));
    REFUSAL.get_or_init(|| publish().ok());
}

/// The descriptors that a forked child keeps.
pub(super) fn inherited() -> impl Iterator<Item = RawFd> {
    let refusal = REFUSAL.get().and_then(Option::as_ref);
    (refusal.map(AsRawFd::as_raw_fd).into_iter()).chain(totals::descriptor())
}

fn last_report(cause: &dyn Display) -> Report {
    Report {
        warnings: vec![format!("staying on the kernel: {cause}")],
        ..Report::default()
    }
}

fn gather_udp(engine: &Engine) -> UdpReport {
    let mut report = describe_udp_sockets(engine.process);
    for lane in engine.all_lanes() {
        let counters = (engine.process.transports.iter()).find_map(|it| it.udp_counters(lane));
        report.lanes.extend(counters.map(|it| (lane.index, it)));
    }
    report
}

pub(super) fn describe_sockets(process: &Process) -> Vec<Socket> {
    describe_each(
        process,
        |socket, fd| socket.describe(fd),
        describe_kernel_socket,
    )
}

pub(super) fn describe_udp_sockets(process: &Process) -> UdpReport {
    let mut report = UdpReport::default();
    report.sockets = describe_each(
        process,
        |socket, fd| socket.describe_udp(fd),
        describe_kernel_udp_socket,
    );
    report.own_descriptors = descriptor::kept();
    report
}

/// Both functions give `None` for a socket of another protocol.
fn describe_each<T>(
    process: &Process,
    own: fn(&dyn transport::Socket, RawFd) -> Option<T>,
    on_kernel: fn(RawFd, Carrier) -> Option<T>,
) -> Vec<T> {
    let describe = |(fd, entry)| match entry {
        Entry::Kernel(reason) => on_kernel(fd, Carrier::Kernel(reason.to_string().into())),
        _ => process.table.inspect(fd, |open| match open {
            Open::Epoll(_) => None,
            _ => match open.own_socket() {
                Some(socket) => own(socket, fd),
                None => on_kernel(fd, Carrier::Ancestor),
            },
        })?,
    };
    ENTRIES.iter().filter_map(describe).collect()
}

fn describe_lane(lane: &Lane) -> stats::Lane {
    let ring = lane.ring().lock_for_service().port().ring.counters();
    let ring = [
        ("received_frames", ring.received_frames),
        ("received_bytes", ring.received_bytes),
        ("receive_drops", ring.receive_drops),
        ("sent_frames", ring.sent_frames),
        ("sent_bytes", ring.sent_bytes),
        ("send_drops", ring.send_drops),
        ("doorbells", ring.doorbells),
        ("recoveries", ring.recoveries),
    ];
    let owned = |(name, count): (&str, u64)| (name.to_owned(), count);
    stats::Lane {
        index: lane.index,
        interface: lane.interface.name.clone(),
        backend: lane.capabilities.backend,
        spin_hits: lane.waits.spin_hits.load(Relaxed),
        sleeps: lane.waits.sleeps.load(Relaxed),
        ring: ring.map(owned).into(),
        tcp: Vec::new(),
    }
}
