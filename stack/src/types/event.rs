use thiserror::Error;

use super::{Flow, MacAddress, Readiness};

/// Names a connection from `connect`, `accept` or `import` until `close`, `abort` or `forget`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnectionId(pub(crate) u32);

impl ConnectionId {
    /// Names no connection, like an id that has ended.
    pub const NONE: Self = Self(u32::MAX);

    /// A dense index for side tables. It is reused once the connection is gone.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Names a listener from `listen` until `close_listener`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ListenerId(pub(crate) u32);

impl ListenerId {
    /// A dense index for side tables. It is reused once the listener is gone.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Something that the caller may need to act on. An event never names an id that is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Linux would wake this connection's waiters. Wake-ups since the last poll are merged.
    Ready {
        /// The connection.
        id: ConnectionId,
        /// Whom to wake; every flag for a change of state. Ask `readiness` for what holds now.
        woken: Readiness,
    },
    /// A connection joined this listener's accept queue.
    Acceptable(ListenerId),
    /// The stack is done with this flow: once for each `connect`, `accept` and `import`.
    Released(Flow),
}

/// What became of an incoming frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It was ours.
    Taken,
    /// Valid TCP for no connection or listener of ours.
    Foreign(Flow),
    /// It was counted and dropped.
    Malformed(Malformed),
    /// It would create state for a listener: find a route and pass it to `handle_opening`.
    Opening {
        /// The listener.
        listener: ListenerId,
        /// The connection that it would open.
        flow: Flow,
        /// The frame's Ethernet source.
        source_mac: MacAddress,
    },
}

/// What is wrong with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub enum Malformed {
    /// It is shorter than its headers say.
    #[error("truncated")]
    Truncated,
    /// It is not TCP over IPv4 or IPv6.
    #[error("not TCP")]
    NotTcp,
    /// It is an IP fragment.
    #[error("an IP fragment")]
    Fragment,
    /// A version or header length is impossible.
    #[error("an impossible header")]
    Header,
    /// An address or port cannot be that of a connection.
    #[error("an impossible address or port")]
    Address,
    /// The IPv4 or TCP checksum is wrong.
    #[error("a wrong checksum")]
    Checksum,
}

/// A frame that `poll_transmit` wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transmit {
    /// Its length.
    pub len: usize,
    /// Where its TCP header starts.
    pub tcp_offset: usize,
    /// Where its payload starts.
    pub header_len: usize,
    /// If set, the ring must cut the payload into segments of this size.
    pub segment_size: Option<u16>,
}

/// An ICMP or ICMPv6 message whose checksum was verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Icmp<'a> {
    /// Whether it is ICMPv6.
    pub v6: bool,
    /// The bytes from the ICMP header on.
    pub message: &'a [u8],
}
