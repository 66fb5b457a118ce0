//! What a session and its keeper say to each other. Both run the same build.

use std::borrow::Cow;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use thiserror::Error;
use warmwire_ring::{DatagramRule, DeviceRule, PortRange};
use warmwire_stack::{Flow, Snapshot};

use super::silence::{Action, Item, Names, Outlet};
use crate::handoff::{Placement, StampIds};
use crate::network::conntrack;
use crate::takeover;

/// The one message that the door takes. With it come the far ends of a session's two lines.
///
/// The library's file can be replaced while a program runs, so the version is part of it.
pub const KNOCK: &[u8] = concat!("warmwire ", env!("CARGO_PKG_VERSION")).as_bytes();

/// The capabilities that the keeper has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Privileges {
    /// `CAP_NET_ADMIN`: hand-off and silencing work.
    pub net_admin: bool,
    /// `CAP_NET_RAW`: packet sockets, forwarding, ICMP and telling peers of a crash work.
    pub net_raw: bool,
}

/// A session's right to the port of a bound socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hold(pub(super) u64);

/// A time on `CLOCK_MONOTONIC` after which the keeper must not start on a request.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Deadline(Duration);

impl Deadline {
    pub fn after(delay: Duration) -> Deadline {
        let now = clock_gettime(ClockId::Monotonic);
        Deadline(Duration::new(now.tv_sec as u64, now.tv_nsec as u32) + delay)
    }

    pub fn has_passed(self) -> bool {
        Deadline::after(Duration::ZERO).0 > self.0
    }
}

/// The keeper's first message. With it come the two sockets of the session's tables, if it has any, and
/// then the raw sockets.
#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub privileges: Privileges,
    pub tables: Option<Names>,
}

/// A request on the main line. The answer is a `Result` with a [`Refusal`].
#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    PacketSocket,
    IcmpSockets,
    /// Comes with the socket.
    Hold,
    Release(Hold),
    /// With the interface of the ring that they are for, or zero. Comes with the UDP sockets that
    /// prove the right to the items for datagrams.
    Add(Action, Cow<'a, [Item]>, u32),
    Remove(Action, Cow<'a, [Item]>),
    /// Comes with the socket.
    Restore(
        Box<Cow<'a, Snapshot>>,
        Placement,
        Option<StampIds>,
        Deadline,
    ),
    /// Comes with the ledger's memory.
    Ledger,
    Leave,
    /// Comes with the socket.
    Outlive,
    /// Comes with a socket that was to be outlived.
    LetGo,
    Firewall,
    /// With the version that the session has.
    Rules(Option<u64>),
    FirewallNews,
    Track(Flow, conntrack::Order),
    /// With their interface.
    Addresses(Cow<'a, [IpAddr]>, u32),
    /// Comes with a verbs device's command descriptor.
    DeviceRule(DeviceRule),
    /// Comes with the socket.
    Repair(takeover::Mode),
    /// Whether a session that ends without a word has left in good order.
    MayVanish(bool),
    /// With the ring's interface.
    OpenOutlet(u32),
    CloseOutlet(Outlet),
    Carried(Cow<'a, [Flow]>),
    /// Comes with UDP sockets, as `Add` does, and then a verbs device's command descriptor.
    DatagramDeviceRule(DeviceRule<DatagramRule>),
    /// A packet socket, which gets a large ring after the answer.
    LargeRing,
    /// Like `LetGo`, but the keeper's close is to be the last.
    Bury,
}

/// A request on the second line. A large block takes a while, and must not hold up the first.
#[derive(Serialize, Deserialize)]
pub enum PortRequest {
    Reserve {
        interface: u32,
        len: u32,
    },
    ReserveForPool {
        interface: u32,
        len: u32,
        most_blocks: usize,
    },
    Free {
        interface: u32,
        block: PortRange,
    },
    SetSpare {
        pool: u8,
        wanted: u32,
        need: Need,
    },
}

/// Why a pool wants ports that no connection uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Need {
    /// In case the program connects. The more pools the host has, the fewer each gets.
    Standby,
    /// The program is connecting, or has connections among them.
    Busy,
}

/// Why the keeper did not do as asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Kernel(i32),
    #[error("the keeper did not understand the request")]
    Malformed,
    #[error("this process has neither reserved nor bound port {0} on that address and interface")]
    NotHeld(u16),
    #[error("not a bound TCP socket of the keeper's network namespace")]
    NotBound,
    #[error("no UDP socket that was shown is bound to port {0} on that address and interface")]
    NotShown(u16),
    #[error("silencing the kernel needs CAP_NET_ADMIN and nftables")]
    CannotSilence,
    #[error("no port in net.ipv4.ip_local_port_range is free")]
    NoPorts,
    #[error("the keeper may open no more descriptors; raise the hard limit (ulimit -Hn)")]
    NoDescriptors,
    #[error("this process has too many rules, held ports or ledgers")]
    TooMany,
}

impl From<Errno> for Refusal {
    fn from(error: Errno) -> Refusal {
        match error {
            Errno::MFILE => Refusal::NoDescriptors,
            _ => Refusal::Kernel(error.raw_os_error()),
        }
    }
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> io::Error {
        let kind = match refusal {
            Refusal::Kernel(errno) => return io::Error::from_raw_os_error(errno),
            Refusal::Malformed | Refusal::NotBound => ErrorKind::InvalidInput,
            Refusal::NotHeld(_) | Refusal::NotShown(_) | Refusal::CannotSilence => {
                ErrorKind::PermissionDenied
            }
            Refusal::NoPorts => ErrorKind::AddrInUse,
            Refusal::NoDescriptors | Refusal::TooMany => ErrorKind::QuotaExceeded,
        };
        io::Error::new(kind, refusal)
    }
}
