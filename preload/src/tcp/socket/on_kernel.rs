//! The program's calls on a [`Candidate`], which the library makes on the kernel's socket.
//!
//! None blocks, and each holds the candidate's lock, so a take-over never meets one under way.

use std::ffi::{c_int, c_ulong};
use std::net::SocketAddr;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::*;
use rustix::io::Errno;
use rustix::net::SocketFlags;
use smallvec::SmallVec;

use super::{TcpSocket, sharing};
use crate::descriptors::{Entry, File, Reason, Reuse};
use crate::sys::kernel;
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::sync::{Arc, MutexGuard};
use crate::tcp::Tcp;
use crate::tcp::attributes::Attributes;
use crate::tcp::options::SocketOptions;
use crate::tcp::take_over::{self, Candidate, loan};
use crate::transport::{Blocked, NewSocket, Receiving, Sending};

const SEND_FLAGS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE;
const RECEIVE_FLAGS: c_int =
    MSG_DONTWAIT | MSG_NOSIGNAL | MSG_PEEK | MSG_WAITALL | MSG_TRUNC | MSG_CMSG_CLOEXEC;
/// Room for any option's value that is read here.
const LONGEST_VALUE: usize = 512;

/// A candidate, locked. The option is `Some` until it is taken for the next state.
pub(super) struct OnKernel<'a> {
    pub socket: &'a TcpSocket,
    pub slot: MutexGuard<'a, Option<Box<Candidate>>>,
}

/// Whether a connection that the kernel gets for this reason may be taken over later.
pub fn is_worth_following(tcp: &Tcp, reason: Reason, peer: SocketAddr) -> bool {
    take_over::is_passing(reason)
        && !peer.ip().to_canonical().is_loopback()
        && tcp
            .open_host()
            .is_some_and(|host| host.privileges.net_admin)
}

/// Takes a connection that `accept` got from the kernel, with its listener's options.
pub fn accepted_by_kernel(
    tcp: &'static Tcp,
    (socket, peer): (OwnedFd, SocketAddr),
    flags: SocketFlags,
    options: Option<Arc<SocketOptions>>,
    (reason, is_hurried): (Reason, bool),
) -> NewSocket {
    if !is_worth_following(tcp, reason, peer) {
        return NewSocket::Kernel(socket, reason);
    }
    let is_nonblocking = flags.contains(SocketFlags::NONBLOCK);
    let file = Arc::new(File::new(
        socket.into_raw_fd(),
        is_nonblocking,
        tcp.placeholders.forks(),
    ));
    let attributes = Attributes {
        options,
        ..Attributes::new(Arc::clone(&file), peer.is_ipv6(), Reuse::Never)
    };
    let socket = TcpSocket::new(tcp, file);
    *socket.candidate.lock() = Some(Candidate::new(attributes, reason));
    if is_hurried {
        take_over::start_now(tcp, &socket);
    }
    NewSocket::Candidate(socket, reason)
}

impl OnKernel<'_> {
    pub fn get(&mut self) -> &mut Candidate {
        self.slot.as_mut().expect("the socket is still a candidate")
    }

    /// Stops following it. The real call then takes the place of ours.
    pub fn leave(mut self, reason: Option<Reason>) -> Stop {
        if let Some(candidate) = self.slot.take() {
            if reason == Some(Reason::Exit) {
                self.end_loan(&candidate);
            }
            take_over::leave_to_kernel(candidate.attributes, reason.unwrap_or(candidate.reason));
        }
        Stop::Kernel
    }

    /// For the last `close`, which the kernel then makes.
    pub fn close(mut self) {
        let Some(mut candidate) = self.slot.take() else {
            return;
        };
        self.socket.file.publish(Entry::Kernel(candidate.reason));
        self.end_loan(&candidate);
        // A watch lasts for as long as any process holds the socket.
        let has_watch = candidate.attributes.watches.iter().next().is_some();
        if let Some(holders) = candidate.attributes.holders.take().filter(|_| !has_watch) {
            holders.release();
        }
    }

    fn end_loan(&self, candidate: &Candidate) {
        if candidate.is_lent && candidate.attributes.watches.iter().next().is_none() {
            let _ = self.socket.file.with_fd(loan::release);
        }
    }

    pub fn send(mut self, request: &mut Sending) -> Outcome<Option<Blocked>> {
        if request.flags & !SEND_FLAGS != 0
            || request.points.is_some()
            || !self.get().can_be_served()
        {
            return Err(self.leave(None));
        }
        let (before, timeout) = (request.sent, self.get().attributes.options().send_timeout);
        let is_over = self.socket.file.with_fd(|fd| request.on_kernel(fd))?;
        Ok(self.conclude(request.sent - before, true, is_over, timeout))
    }

    pub fn receive(mut self, request: &mut Receiving) -> Outcome<Option<Blocked>> {
        if request.flags & !RECEIVE_FLAGS != 0 || !self.get().can_be_served() {
            return Err(self.leave(None));
        }
        let (before, timeout) = (
            request.received,
            self.get().attributes.options().receive_timeout,
        );
        let is_over = self.socket.file.with_fd(|fd| request.on_kernel(fd))?;
        Ok(self.conclude(
            request.received.saturating_sub(before),
            false,
            is_over,
            timeout,
        ))
    }

    fn conclude(
        mut self,
        moved: usize,
        is_send: bool,
        is_over: bool,
        timeout: Option<Duration>,
    ) -> Option<Blocked> {
        if !is_over && self.get().loan.is_some() {
            // The sender may have changed them.
            sharing::read_flags(&self.socket.file);
        }
        if moved > 0 {
            let (socket, calls) = (self.socket, &mut self.get().hurried_calls);
            let is_hurried = is_over && std::mem::replace(calls, calls.saturating_sub(1)) > 0;
            self.note_call(moved);
            if is_hurried {
                take_over::hurry(socket.tcp, socket, is_send);
            }
        }
        (!is_over).then(|| Blocked {
            timeout,
            ..Blocked::default()
        })
    }

    /// Asks for a take-over once the connection is busy.
    fn note_call(mut self, bytes: usize) {
        let (socket, candidate) = (self.socket, self.get());
        let (tcp, is_cold) = (socket.tcp, socket.tcp.open_host().is_none());
        candidate.note_call(bytes, is_cold);
        if !candidate.is_due(is_cold) {
            return;
        }
        let goes_on = if !tcp.candidates.is_alone(&candidate.attributes) || candidate.has_lender() {
            candidate.note_shared()
        } else if take_over::request(tcp, socket.this.clone()) {
            candidate.is_queued = true;
            true
        } else if is_cold {
            socket.wants_lane.store(true, Relaxed);
            true
        } else {
            candidate.note_failure()
        };
        if !goes_on {
            self.leave(None);
        }
    }

    /// The answer to an `ioctl` about the queues.
    pub fn queue_length(self, request: c_ulong) -> Outcome<c_int> {
        let length = self
            .socket
            .file
            .with_fd(|fd| Ok(kernel::queue_length(fd, request)))?;
        length.map_or(Err(Stop::Kernel), |length| Ok(length?))
    }

    pub fn local_address(self) -> Outcome<SocketAddr> {
        self.address(|fd| rustix::net::getsockname(kernel::borrow(fd)).map(Some))
    }

    pub fn peer_address(self) -> Outcome<SocketAddr> {
        self.address(|fd| rustix::net::getpeername(kernel::borrow(fd)))
    }

    fn address(
        self,
        ask: impl FnOnce(RawFd) -> rustix::io::Result<Option<rustix::net::SocketAddrAny>>,
    ) -> Outcome<SocketAddr> {
        Ok(self
            .socket
            .file
            .with_fd(ask)?
            .ok_or(Errno::NOTCONN)?
            .try_into()?)
    }

    /// Reads the options that a take-over changes. The real call reads the rest.
    pub fn option(self, level: c_int, name: c_int) -> Outcome<SmallVec<[u8; 16]>> {
        let len = match (level, name) {
            (IPPROTO_TCP, TCP_INFO) => LONGEST_VALUE,
            (SOL_SOCKET, SO_ERROR | SO_REUSEADDR)
            | (IPPROTO_TCP, TCP_MAXSEG | TCP_QUICKACK)
            | (IPPROTO_IP, IP_MTU)
            | (IPPROTO_IPV6, IPV6_MTU) => size_of::<c_int>(),
            _ => return Err(Stop::Kernel),
        };
        let mut value = SmallVec::from_elem(0, len);
        let len =
            (self.socket.file).with_fd(|fd| kernel::get_option(fd, level, name, &mut value))?;
        value.truncate(len);
        Ok(value)
    }

    pub fn has_pending_error(self) -> bool {
        let has_error = |fd| {
            let mut fds = [kernel::readable(fd)];
            kernel::poll(&mut fds, Some(Duration::ZERO))?;
            Ok(fds[0].revents & POLLERR != 0
                && rustix::io::ioctl_fionread(kernel::borrow(fd))? == 0)
        };
        self.socket.file.with_fd(has_error) == Ok(true)
    }
}
