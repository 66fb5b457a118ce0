//! UDP's statistics. They follow the [`Report`](super::Report) in a segment, where a reader that
//! does not know them does not look. Any change to these types needs a new
//! [`VERSION`](super::layout::VERSION).

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::Carrier;

/// A process's UDP at one moment. To its reader, every string is outside text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UdpReport {
    /// The counters of each lane that carries UDP, by the lane's index.
    pub lanes: Vec<(u8, UdpCounters)>,
    /// Every UDP socket of the program that the library knows.
    pub sockets: Vec<UdpSocket>,
    /// The library's own descriptors. Some are UDP sockets, but none is the program's.
    pub own_descriptors: Vec<i32>,
}

/// The datagrams of one lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UdpCounters {
    /// Taken from the ring, for at least one socket.
    pub received: u64,
    /// Given to the ring.
    pub sent: u64,
    /// Dropped, since the length in the header is impossible.
    pub bad_length: u64,
    /// Dropped, since the checksum is wrong.
    pub bad_checksum: u64,
    /// Dropped by a socket whose receive buffer was full.
    pub buffer_full: u64,
    /// Wanted by no socket of the process.
    pub no_socket: u64,
}

impl UdpCounters {
    /// Each counter with its name.
    pub fn named(&self) -> [(&'static str, u64); 6] {
        [
            ("received", self.received),
            ("sent", self.sent),
            ("bad_length", self.bad_length),
            ("bad_checksum", self.bad_checksum),
            ("buffer_full", self.buffer_full),
            ("no_socket", self.no_socket),
        ]
    }
}

/// One descriptor of a UDP socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UdpSocket {
    /// Its number in the process.
    pub fd: i32,
    /// Who carries it. [`Carrier::Lanes`] means each lane that its datagrams use, and
    /// [`Carrier::Undecided`] that it has no port yet.
    pub carrier: Carrier,
    /// Our end, once bound.
    pub local: Option<SocketAddr>,
    /// The peer's end, once connected.
    pub remote: Option<SocketAddr>,
    /// The bytes of its receive buffer that unread datagrams take, overhead included.
    pub receive_queue: u64,
    /// Datagrams that the program has received. `None` if the library does not see its calls.
    pub received: Option<ByPath>,
    /// Datagrams that the program has sent, likewise.
    pub sent: Option<ByPath>,
    /// Datagrams that the library or the kernel dropped at this socket, mostly for a full buffer.
    pub drops: u64,
    /// Its multicast memberships, as far as the library has seen them made.
    pub groups: Vec<Membership>,
}

impl UdpSocket {
    /// A socket with no address, traffic or group.
    pub fn new(fd: i32, carrier: Carrier) -> Self {
        Self {
            fd,
            carrier,
            local: None,
            remote: None,
            receive_queue: 0,
            received: None,
            sent: None,
            drops: 0,
            groups: Vec::new(),
        }
    }
}

/// A number of datagrams, by the way that they took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ByPath {
    /// Through a ring.
    pub ring: u64,
    /// Through the kernel's socket.
    pub kernel: u64,
}

/// A socket's membership of one multicast group on one interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Membership {
    /// The group's address.
    pub group: IpAddr,
    /// The interface's name.
    pub interface: String,
    /// Whose datagrams it takes.
    pub sources: Sources,
    /// [`Carrier::Lane`] if a ring carries the group, or else [`Carrier::Kernel`].
    pub carrier: Carrier,
}

impl Membership {
    /// A membership with these fields.
    pub fn new(group: IpAddr, interface: String, sources: Sources, carrier: Carrier) -> Self {
        Self {
            group,
            interface,
            sources,
            carrier,
        }
    }
}

/// A source filter, as RFC 3678 has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sources {
    /// Only these: a source-specific membership.
    Include(Vec<IpAddr>),
    /// All but these: an any-source membership.
    Exclude(Vec<IpAddr>),
}
