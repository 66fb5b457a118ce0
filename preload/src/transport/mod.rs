//! The interface behind which each way of carrying sockets sits.
//!
//! Nothing here waits. A [`Socket`] does what it can at once and says what it is blocked on; the
//! `calls` layer does the waiting, and goes on with the kernel if the socket is handed off meanwhile.
//! [`Stop::Kernel`] means that the kernel carries the socket, or that its placeholder has the answer.

pub mod control;
mod datagram;
mod error_queue;
mod kernel_socket;
mod option_names;
mod socket;
mod take_overs;
mod timestamps;
mod transfer;

use std::any::Any;
use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::RawFd;

pub use control::Control;
pub use datagram::{DatagramSocket, Inbound, Outbound, Overrides};
pub use error_queue::{Departing, ErrorQueue, Point, SentStamp, StampReport, looped_back};
pub use kernel_socket::{accept_from_kernel, describe_kernel_socket, describe_kernel_udp_socket};
pub use option_names::OptionName;
use rustix::net::SocketFlags;
pub use socket::{
    Accepted, Ancillary, Arrival, Blocked, Delivery, Inheritance, NewSocket, Polled, SetOption,
    Socket,
};
pub use take_overs::TAKE_OVERS;
pub use timestamps::{SendPoints, Timestamps};
pub use transfer::{Receiving, Sending};
use warmwire_host::network::Changes;
use warmwire_host::stats::{self, Histogram};
use warmwire_stack::Icmp;

use crate::descriptors::{File, Reason, Shortcut};
use crate::lane::{Host, Lane};
use crate::readiness::{Change, SourceSet, Watches};
#[cfg(doc)]
use crate::sys::outcome::Stop;
use crate::sys::outcome::{Attempt, Outcome};
use crate::sys::sync::Arc;

/// One process's sockets of one kind. A forked child makes its own.
pub trait Transport: Any + Sync {
    /// Whether it has sockets of this domain, type and protocol. The type has no flags.
    fn serves(&self, domain: c_int, kind: c_int, protocol: c_int) -> bool;

    /// Makes a socket, which the caller must put in the descriptor table.
    fn open(&'static self, domain: c_int, flags: SocketFlags) -> Outcome<Arc<dyn Socket>>;

    /// Whether a descriptor from another process is one that it may [`adopt`](Self::adopt).
    fn can_adopt(&self, fd: RawFd) -> bool;

    /// Makes a socket of it, which the caller must put in the descriptor table.
    fn adopt(&'static self, fd: RawFd, arrival: Arrival) -> Result<Arc<dyn Socket>, Reason>;

    /// The same for a connection that has just come over `channel`, if its sender [lent](Socket::lend) it.
    fn adopt_connection(&'static self, _fd: RawFd, _channel: RawFd) -> Option<Arc<dyn Socket>> {
        None
    }

    /// The fast path: serves a whole call at once, or declines. It never fails with `EPIPE`.
    /// It must check under its lock that `fd` still leads to `shortcut`.
    fn try_send(&self, fd: RawFd, to: Shortcut, buffers: &[IoSlice], flags: c_int) -> Attempt;

    /// Like [`try_send`](Self::try_send).
    fn try_receive(
        &self,
        fd: RawFd,
        to: Shortcut,
        buffers: &mut [IoSliceMut],
        flags: c_int,
    ) -> Attempt;

    /// Like [`try_send`](Self::try_send), for [`Socket::poll`]; `None` declines. It polls the
    /// socket's source unless that is in `polled`, and adds it.
    fn try_poll(&self, fd: RawFd, to: Shortcut, polled: &mut SourceSet) -> Option<u32>;

    /// The same for [`Socket::change_watch`].
    fn try_change_watch(&self, _fd: RawFd, _to: Shortcut, _change: &Change) -> Option<Outcome<()>> {
        None
    }

    /// Starts to use a new lane.
    fn attach(&self, lane: &'static Lane) -> io::Result<()>;

    fn handle(&self, event: Event);

    /// Hands off the connections that `choose` picks by their files and watches. False if one stays.
    fn hand_off(&self, reason: Reason, choose: &dyn Fn(&File, &Watches) -> bool) -> bool;

    /// What it still has on a lane.
    fn usage(&self, _lane: &Lane) -> Usage {
        Usage::default()
    }

    /// Runs `action`, which moves our own descriptor `fd` to another number. Other threads are paused.
    fn while_moving(&self, _fd: RawFd, action: &mut dyn FnMut()) {
        action();
    }

    /// Readies the way to a peer, if a socket to it would be offloaded.
    fn warm_peer(&self, peer: SocketAddr) -> Result<(), Reason>;

    /// Adds its counters to a lane's statistics, and its connect times to `connects`.
    fn report(&self, _lane: &Lane, _report: &mut stats::Lane, _connects: &mut Histogram) {}

    /// Its counters on a lane, if it carries UDP there.
    fn udp_counters(&self, _lane: &Lane) -> Option<stats::UdpCounters> {
        None
    }
}

/// What the engine tells its transports.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// The process is warming. This comes before any lane.
    Started(&'static Host),
    /// Run the code of a connection, so that the real one finds it in the caches.
    WarmCaches,
    /// The transport has called [`Lane::request_work`].
    Work(&'a Lane),
    /// Comes every few milliseconds while a lane has [`Lane::needs_ticks`] set.
    Tick,
    /// Comes about once a second.
    Sweep,
    /// One of the transport's own descriptors has had an event.
    Signalled,
    /// A timer that the transport has had the service thread watch has expired.
    Heartbeat,
    /// The same for the datagram transport's.
    Datagrams,
    Network(Changes),
    /// Have the kernel confirm each next hop, which sees none of our traffic.
    ConfirmNeighbours,
    Icmp(Icmp<'a>),
    /// A router says that a datagram was too big. It may be forged, and the kernel may not have acted
    /// on it yet, so ask [`Host::path_mtu`] before the next one is sent there.
    PathMtu {
        destination: std::net::IpAddr,
    },
    /// The lane takes no more sockets. Hand off those that it has, and remove its rules.
    LaneClosed(&'a Lane, Reason),
    /// A closed lane has given its ring back to the kernel.
    RingDropped(&'a Lane),
    /// The process is about to fork, and its other threads are paused.
    Forking,
    /// Which fork made the newest child that has neither ended nor called `exec`; zero for none.
    NewestChild(u64),
    /// The process may be about to end without our noticing. Hand off every connection, closed ones
    /// included.
    Evacuate(Reason),
    /// The process is about to call `exec`. Leave the listeners' clients to the kernel or to siblings.
    Suspending,
    /// That call has failed, and the lanes are open again.
    Resumed,
    /// Stop listening, for good, and leave the listeners to the kernel.
    Retiring(Reason),
    /// The process is ending. Close every connection that could not be handed off.
    Ending,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// The program holds connections there.
    pub has_connections: bool,
    pub has_listeners: bool,
    /// Closed connections still have bytes to deliver.
    pub is_draining: bool,
}
