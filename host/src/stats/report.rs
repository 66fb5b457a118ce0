//! The statistics. Any change to these types needs a new [`VERSION`](super::layout::VERSION).

use std::borrow::Cow;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use warmwire_ring::Backend;

use super::Histogram;

/// A process at one moment. To its reader, every string is outside text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The latest warnings of its log.
    pub warnings: Vec<String>,
    /// What was done ahead of the first connection.
    pub warm_up: Vec<Step>,
    /// The time from the SYN to the handshake's end, for offloaded connections.
    pub connects: Histogram,
    /// Every lane.
    pub lanes: Vec<Lane>,
    /// Every TCP socket that the library knows.
    pub sockets: Vec<Socket>,
}

/// One part of the warm-up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// What was done.
    pub name: String,
    /// How long it took.
    pub microseconds: u64,
}

/// One ring and its stack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lane {
    /// Its number in the process.
    pub index: u8,
    /// The name of its interface.
    pub interface: String,
    /// How it reaches the wire.
    pub backend: Backend,
    /// Waits that ended while they spun.
    pub spin_hits: u64,
    /// Times that a wait went to sleep.
    pub sleeps: u64,
    /// The ring's counters, by name.
    pub ring: Vec<(String, u64)>,
    /// The stack's counters, by name.
    pub tcp: Vec<(String, u64)>,
}

/// One descriptor of a TCP socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Socket {
    /// Its number in the process.
    pub fd: i32,
    /// Who carries it.
    pub carrier: Carrier,
    /// Linux's `TCP_ESTABLISHED` and so on.
    pub state: u8,
    /// Our end, once bound.
    pub local: Option<SocketAddr>,
    /// The peer's end, once connecting.
    pub remote: Option<SocketAddr>,
    /// Unread bytes; for a listener, connections that wait to be accepted.
    pub receive_queue: u64,
    /// Bytes written and not acknowledged; for a listener, its backlog.
    pub send_queue: u64,
    /// The smoothed round-trip time, where it is known.
    pub rtt_us: Option<u32>,
    /// Segments ever retransmitted, where that is known.
    pub retransmits: Option<u32>,
}

/// Who carries a socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Carrier {
    /// This lane.
    Lane(u8),
    /// A listener that lanes accept for.
    Lanes,
    /// Nobody yet: it neither connects nor listens.
    Undecided,
    /// The kernel, for this reason.
    Kernel(Cow<'static, str>),
    /// An ancestor of the process, until the process uses it.
    Ancestor,
}

impl Carrier {
    /// Memory that it shares with a peer on the same host. No lane has that number.
    pub const SHARED_MEMORY: Carrier = Carrier::Lane(u8::MAX);
}
