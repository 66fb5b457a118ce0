//! The datagrams that a capture shows but the program never got.

use std::time::Duration;

use warmwire_host::stats::{Observer, UdpCounters};

/// Short, since a stopped process must not delay the end of a capture for long.
const TIMEOUT: Duration = Duration::from_secs(1);

type Count = fn(&UdpCounters) -> u64;

const CAUSES: [(&str, Count); 4] = [
    ("a bad length", |lane| lane.bad_length),
    ("a bad checksum", |lane| lane.bad_checksum),
    ("a full buffer", |lane| lane.buffer_full),
    ("no socket", |lane| lane.no_socket),
];

/// The sum over a process's lanes, for each cause.
pub struct Drops([u64; CAUSES.len()]);

impl Drops {
    /// `None` if the process has ended or does not answer.
    pub fn read(observer: &Observer) -> Option<Self> {
        let (_, udp) = observer.report_with_udp(TIMEOUT).ok()?;
        Some(Self(CAUSES.map(|(_, count)| {
            let counts = udp.lanes.iter().map(|(_, lane)| count(lane));
            counts.fold(0, u64::saturating_add)
        })))
    }

    /// Such as `3 for a bad checksum`, unless there were none.
    pub fn since(&self, earlier: &Self) -> Option<String> {
        let counts = (self.0.iter().zip(earlier.0)).map(|(now, then)| now.saturating_sub(then));
        let parts: Vec<_> = (counts.zip(CAUSES))
            .filter(|(count, _)| *count > 0)
            .map(|(count, (cause, _))| format!("{count} for {cause}"))
            .collect();
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}
