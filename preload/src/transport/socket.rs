//! An open socket. Dropping it closes it.

use std::ffi::{c_int, c_ulong};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::time::Duration;

use rustix::io::Result;
use rustix::net::SocketFlags;
use smallvec::SmallVec;
use warmwire_host::stats;
use warmwire_ring::Stamps;

use super::{DatagramSocket, Receiving, SendPoints, Sending, StampReport, Timestamps, Transport};
use crate::descriptors::{File, Reason};
use crate::readiness::{Change, EpollSet, SourceSet, Watches};
use crate::sys::Instant;
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::shared_futex::SharedFutex;
use crate::sys::sync::Arc;

/// A method that gives `Some(Blocked)` has arranged for the calling thread to be woken when it is
/// worth calling again.
pub trait Socket: Send + Sync {
    fn file(&self) -> &Arc<File>;

    /// A datagram socket binds, connects, sends and receives through this alone.
    fn datagrams(&self) -> Option<&dyn DatagramSocket> {
        None
    }

    /// `address` is `None` if it is not a whole internet address.
    fn bind(&self, address: Option<SocketAddr>) -> Outcome<()>;

    /// Starts to connect. False if an earlier call already has.
    fn connect(&self, peer: Option<SocketAddr>) -> Outcome<bool>;

    /// Reports the outcome of [`connect`](Self::connect), once.
    fn finish_connect(&self) -> Outcome<Option<Blocked>>;

    fn listen(&self, backlog: c_int) -> Outcome<()>;

    fn is_listener(&self) -> bool;

    /// Why a listener's new clients go to the kernel, if they do.
    fn listener_obstacle(&self) -> Option<Reason>;

    /// It may skip the kernel's queues unless it is `thorough`.
    fn accept(
        &self,
        flags: SocketFlags,
        thorough: bool,
    ) -> Outcome<std::result::Result<Accepted, Blocked>>;

    fn send(&self, request: &mut Sending) -> Outcome<Option<Blocked>>;

    fn receive(&self, request: &mut Receiving) -> Outcome<Option<Blocked>>;

    /// For a thread that waits in [`receive`](Self::receive): polls the socket's one source, and has
    /// the next bytes go straight into `buffer`. Gives the time and their count, or declines.
    /// A thread that `has_slept` gets all that has come.
    fn spin(&self, _buffer: &mut [u8], _has_slept: bool) -> Option<(Instant, usize)> {
        None
    }

    /// How many bytes [`send`](Self::send) would take now, at least. `usize::MAX` if only the kernel knows.
    fn send_room(&self) -> Outcome<usize>;

    /// For a thread that has found nothing to read: a word that the peer will change, and wake, with its next bytes.
    fn arm_futex(&self) -> Option<SharedFutex> {
        None
    }

    /// Serves a whole `sendfile` without a copy, or declines.
    fn send_file(&self, _file: RawFd, _start: u64, _count: usize) -> Option<Outcome<usize>> {
        None
    }

    /// Sends exactly this part of a file, with one copy and without waiting, or declines.
    fn send_cached(&self, _file: RawFd, _start: u64, _len: usize) -> bool {
        false
    }

    /// Sends what `source` puts in `buffer`, which is first cut to what is sure to be taken.
    fn send_from(
        &self,
        _buffer: &mut [u8],
        _more: bool,
        _source: &mut dyn FnMut(&mut [u8]) -> Result<usize>,
    ) -> Outcome<std::result::Result<usize, Blocked>> {
        Err(self.leave_for_splice())
    }

    /// Shows `sink` the bytes that wait, by way of `buffer`, and consumes as many as it takes.
    fn receive_into(
        &self,
        _buffer: &mut [u8],
        _sink: &mut dyn FnMut(&[u8]) -> Result<usize>,
    ) -> Outcome<std::result::Result<usize, Blocked>> {
        Err(self.leave_for_splice())
    }

    /// What those two do for a transport that lacks them.
    fn leave_for_splice(&self) -> Stop {
        Stop::after_hand_off(self.hand_off(Reason::Call.naming("splice")))
    }

    fn shutdown(&self, how: Shutdown) -> Outcome<()>;

    fn local_address(&self) -> Outcome<SocketAddr>;

    fn peer_address(&self) -> Outcome<SocketAddr>;

    fn option(&self, level: c_int, name: c_int) -> Outcome<SmallVec<[u8; 16]>>;

    fn set_option(&self, request: &SetOption) -> Outcome<()>;

    /// The answer to an `ioctl` about the queues.
    fn queue_length(&self, request: c_ulong) -> Outcome<c_int>;

    /// Comes before a receive that has room for control messages.
    fn expect_ancillary(&self) {}

    /// What the program wants to be told with the bytes that it has just received.
    fn ancillary(&self) -> Ancillary;

    /// Whether [`send`](Self::send) can stamp a call at the points that its control message names.
    fn can_stamp(&self, _points: SendPoints) -> bool {
        false
    }

    /// Ends a blocking send that has moved only a part, as after a timeout or a signal.
    fn end_partial_send(&self, _points: Option<SendPoints>) {}

    /// Takes an entry from the error queue. `None` leaves `MSG_ERRQUEUE` to [`receive`](Self::receive).
    fn take_sent_stamp(&self) -> Option<Result<StampReport>> {
        None
    }

    /// Whether the next receive would report an error.
    fn has_pending_error(&self) -> bool;

    /// What holds now. Any change on its sources wakes the calling thread.
    fn poll(&self, wanted: u32) -> Outcome<Polled>;

    /// `epoll_ctl`.
    fn change_watch(&self, change: &Change) -> Outcome<()>;

    /// Notes that the program has changed the placeholder in a way that we do not follow.
    fn note_altered(&self);

    /// Makes the kernel carry it. False if it has to stay.
    fn hand_off(&self, reason: Reason) -> bool;

    /// Hands off a connection that is about to be sent on the Unix socket with this inode, in such a
    /// way that the receiver can take it over. False if it cannot.
    fn lend(&self, _channel: u64) -> bool {
        false
    }

    /// Gives up a socket that the kernel still has all of, so that another transport can follow its
    /// connection with a peer on this host. Its watches stay in the kernel's sets.
    fn release(&self, _peer: SocketAddr) -> Option<Watches> {
        None
    }

    /// Notes that the program has changed its file status flags.
    fn note_flags_changed(&self);

    /// Whether the kernel carries it, and it is busy enough to warm the process for.
    fn wants_lane(&self) -> bool;

    /// Notes that a child is about to get a copy of a socket that is not on a lane. True if it is a
    /// connection.
    fn before_fork(&self) -> bool;

    /// Notes that another process is about to get a copy. False if it must be handed off instead.
    fn note_delivery(&self, delivery: Delivery) -> bool;

    /// Notes that this process has got another copy.
    fn note_arrival(&self, arrival: Arrival);

    /// The socket as a forked child has it. Only that child may call this, before it returns from
    /// `fork`. A connection that is on a lane must be handed off before the child uses it.
    fn inherit(&self, child: &mut Inheritance) -> Option<Arc<dyn Socket>>;

    /// In a forked child that first uses an inherited epoll set: puts its watch there into effect.
    fn resume_watch(&self, set: &EpollSet);

    fn is_watched_by(&self, set: &EpollSet) -> bool;

    /// The socket as `warmwire stat` shows it, if it is TCP's.
    fn describe(&self, fd: RawFd) -> Option<stats::Socket>;

    /// The same if it is UDP's.
    fn describe_udp(&self, _fd: RawFd) -> Option<stats::UdpSocket> {
        None
    }

    /// Whether it has yet to connect or listen, so that its placeholder has every answer.
    fn is_unconnected(&self) -> bool;

    /// Whether it is offloaded, as `warmwire.h` defines that.
    fn is_offloaded(&self) -> bool;
}

/// How a copy of a socket leaves the process.
#[derive(Clone, Copy)]
pub enum Delivery {
    Fork,
    /// To the program that replaces this one.
    Exec,
    /// To a child's program, by `posix_spawn` or after `vfork`.
    Spawn,
    /// By `SCM_RIGHTS`. `peer` is the process that `SO_PEERCRED` names, or zero.
    Message {
        peer: i32,
    },
}

/// How a copy of a socket has reached the process.
#[derive(Clone, Copy)]
pub enum Arrival {
    /// It was open when the program started.
    Inherited,
    /// As for [`Delivery::Message`].
    Message { peer: i32 },
}

/// What a call has to wait for.
#[derive(Clone, Copy, Default)]
pub struct Blocked {
    /// If there are none, it waits for the kernel's socket.
    pub sources: SourceSet,
    /// The socket's timeout for such a call.
    pub timeout: Option<Duration>,
    /// For a listener: the kernel's listener and this descriptor may become readable too.
    pub overflow: Option<RawFd>,
    /// What it waits for is likely to come by the kernel's socket, in spite of the sources.
    pub expects_kernel: bool,
}

#[derive(Default)]
pub struct Polled {
    pub events: u32,
    pub sources: SourceSet,
    /// The placeholder's own events count too.
    pub asks_kernel: bool,
    /// So does this descriptor's readability.
    pub overflow: Option<RawFd>,
    /// As in [`Blocked`].
    pub expects_kernel: bool,
}

pub struct Accepted {
    pub socket: NewSocket,
    pub peer: SocketAddr,
}

pub enum NewSocket {
    Offloaded(Arc<dyn Socket>),
    /// The kernel carries it until it is taken over.
    Candidate(Arc<dyn Socket>, Reason),
    Kernel(OwnedFd, Reason),
}

/// One call of `setsockopt`.
pub struct SetOption<'a> {
    pub level: c_int,
    pub name: c_int,
    /// As much of the value as names a multicast group. It may be empty if the kernel would reject it.
    pub value: &'a [u8],
    /// Makes the program's own call on a descriptor, and gives the first bytes of the value.
    pub apply: &'a dyn Fn(RawFd) -> Result<SmallVec<[u8; 16]>>,
}

/// The contents of `recvmsg`'s control messages.
#[derive(Default)]
pub struct Ancillary {
    /// The timestamps that the program wants, and those of the last byte.
    pub arrival: Option<(Timestamps, Stamps)>,
    /// `TCP_INQ`.
    pub unread: Option<c_int>,
}

/// What a socket needs in order to carry over into a forked child.
pub struct Inheritance<'a> {
    /// The child's transports, in the order of the parent's.
    pub transports: &'a [&'static dyn Transport],
    /// The child's record of one of the parent's epoll sets.
    pub set_of: &'a dyn Fn(&EpollSet) -> Option<Arc<EpollSet>>,
    /// The library's own descriptors that the child keeps. It closes all others.
    pub descriptors: &'a mut Vec<RawFd>,
}
