use super::ConnectionId;

/// Places in a connection's two streams. Each is the sequence number after the last such byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Read by the program.
    pub read: u32,
    /// Received in order. A FIN does not count.
    pub received: u32,
    /// Acknowledged by the peer.
    pub acknowledged: u32,
    /// Written by the program.
    pub written: u32,
}

/// The part of a connection's stream that one outgoing frame carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SentData {
    /// The connection, which the program may have closed.
    pub id: ConnectionId,
    /// The sequence number of the first byte.
    pub start: u32,
    /// How many bytes.
    pub len: u32,
}
