//! Which connection a frame belongs to, and how far its streams have come: what timestamps need.

use super::Stack;
use crate::key::Key;
use crate::wire::Segment;
use crate::{ConnectionId, Progress, SentData};

impl Stack {
    /// The connection that [`handle_frame`](Self::handle_frame) would give a frame to, accepted or not.
    pub fn receiver_of(&self, frame: &[u8]) -> Option<ConnectionId> {
        self.id_of(&Segment::parse(frame, true).ok()?.key)
    }

    /// The data in a frame from [`poll_transmit`](Self::poll_transmit), if it has any.
    pub fn data_in(&self, frame: &[u8]) -> Option<SentData> {
        let segment = Segment::parse(frame, true).ok()?;
        let key = Key {
            local: segment.key.remote,
            remote: segment.key.local,
            ports: segment.key.ports.rotate_left(16),
        };
        (!segment.payload.is_empty()).then_some(SentData {
            id: self.id_of(&key)?,
            start: segment.seq.0,
            len: segment.payload.len() as u32,
        })
    }

    /// Of any connection, accepted or not.
    pub fn progress(&self, id: ConnectionId) -> Option<Progress> {
        Some(self.connections.get(id.index())?.progress())
    }

    fn id_of(&self, key: &Key) -> Option<ConnectionId> {
        self.find(self.hasher.hash(key), key).map(ConnectionId)
    }
}
