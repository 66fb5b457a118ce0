use crate::wire::{Flags, Segment};

/// What one of the peer's frames tells of a connection that another TCP carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sighting {
    /// Its sequence number.
    pub sequence: u32,
    /// Its TSval. Linux does not give out TS.Recent, so a [`Snapshot`](crate::Snapshot) starts from this.
    pub timestamp: Option<u32>,
}

impl Sighting {
    /// `None` unless the frame is an ordinary segment of an open connection. Its checksum is not checked.
    pub fn of(frame: &[u8]) -> Option<Self> {
        let segment = Segment::parse(frame, true).ok()?;
        (segment.flags & (Flags::SYN | Flags::ACK | Flags::RST) == Flags::ACK).then(|| Self {
            sequence: segment.seq.0,
            timestamp: segment.timestamp.map(|stamp| stamp.value),
        })
    }
}
