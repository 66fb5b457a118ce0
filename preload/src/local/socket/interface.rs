//! What each of the program's calls does to a [`LocalSocket`].

use std::any::Any;
use std::ffi::{c_int, c_ulong};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use rustix::net::SocketFlags;
use rustix::net::sockopt::Timeout;
use smallvec::SmallVec;
use warmwire_host::stats::{self, Carrier};

use crate::descriptors::{Entry, File, Origin, Reason, totals};
use crate::local::Local;
use crate::local::connection::Departure;
use crate::local::followed::Role;
use crate::local::kernel_socket::{self, Effect};
use crate::readiness::{Change, EpollSet, Watch};
use crate::sys::kernel;
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::shared_futex::SharedFutex;
use crate::sys::sync::Arc;
use crate::transport::{
    Accepted, Ancillary, Arrival, Blocked, Delivery, Inheritance, Polled, Receiving, Sending,
    SetOption, Socket, describe_kernel_socket,
};

use super::{LocalSocket, SEND_FLAGS, Stage};

const RECEIVE_FLAGS: c_int =
    MSG_DONTWAIT | MSG_NOSIGNAL | MSG_PEEK | MSG_WAITALL | MSG_TRUNC | MSG_CMSG_CLOEXEC;

/// Why a socket that leaves this host is the kernel's.
fn no_offload() -> Reason {
    totals::why_ended().unwrap_or(Reason::NoOffload)
}

impl Socket for LocalSocket {
    fn file(&self) -> &Arc<File> {
        &self.file
    }

    fn bind(&self, _: Option<SocketAddr>) -> Outcome<()> {
        Err(Stop::Kernel)
    }

    fn connect(&self, peer: Option<SocketAddr>) -> Outcome<bool> {
        let is_local = peer.is_some_and(|peer| self.local.policy.is_own(peer.ip()));
        match self.stage()? {
            Stage::OnKernel(mut it) if is_local => {
                if it.get().role == Role::Unconnected {
                    it.get().role = Role::Client;
                    it.get().with_fd(|fd| Origin::UsedTcp.record(fd));
                    totals::left_to_kernel(Reason::Local);
                }
            }
            Stage::OnKernel(it) if peer.is_some() => {
                self.local.note_remote_peer();
                it.leave(no_offload());
            }
            Stage::Shared(..) if peer.is_some() => {}
            // `AF_UNSPEC` disconnects.
            stage => {
                drop(stage);
                return self.leave_for_call(Reason::Call);
            }
        }
        Err(Stop::Kernel)
    }

    fn finish_connect(&self) -> Outcome<Option<Blocked>> {
        Err(Stop::Kernel)
    }

    fn listen(&self, _: c_int) -> Outcome<()> {
        if let Stage::OnKernel(it) = self.stage()? {
            it.leave(no_offload());
        }
        Err(Stop::Kernel)
    }

    fn is_listener(&self) -> bool {
        false
    }

    fn listener_obstacle(&self) -> Option<Reason> {
        None
    }

    fn accept(&self, _: SocketFlags, _: bool) -> Outcome<Result<Accepted, Blocked>> {
        Err(Stop::Kernel)
    }

    fn send(&self, request: &mut Sending) -> Outcome<Option<Blocked>> {
        if request.flags & !SEND_FLAGS != 0 {
            return self.leave_for_call(Reason::Call);
        }
        let (before, terms) = (request.sent, (Timeout::Send, request.flags));
        match self.stage()? {
            Stage::Shared(mut locked, key) => {
                let is_over = locked.get(key).send(request);
                self.conclude((locked, key), is_over, terms)
            }
            Stage::OnKernel(it) => {
                let it = it.for_transfer()?;
                let is_over = self.file.with_fd(|fd| request.on_kernel(fd))?;
                Ok(it.conclude(request.sent - before, is_over, terms))
            }
        }
    }

    fn receive(&self, request: &mut Receiving) -> Outcome<Option<Blocked>> {
        if request.flags & MSG_ERRQUEUE != 0 {
            return Err(Stop::Kernel);
        } else if request.flags & !RECEIVE_FLAGS != 0 {
            return self.leave_for_call(Reason::Call);
        }
        let (before, terms) = (request.received, (Timeout::Recv, request.flags));
        match self.stage()? {
            Stage::Shared(mut locked, key) => {
                let is_over = locked.get(key).receive(request);
                self.conclude((locked, key), is_over, terms)
            }
            Stage::OnKernel(it) => {
                let mut it = it.for_transfer()?;
                let may_wait = request.flags & MSG_DONTWAIT == 0 && !self.file.is_nonblocking();
                if may_wait && let Err(reason) = it.get().check_low_water() {
                    return Err(it.leave(reason));
                }
                let is_over = self.file.with_fd(|fd| request.on_kernel(fd))?;
                let bytes = if request.peeks() {
                    0
                } else {
                    request.received - before
                };
                Ok(it.conclude(bytes, is_over, terms))
            }
        }
    }

    fn arm_futex(&self) -> Option<SharedFutex> {
        match self.stage() {
            // Otherwise the program's own waits must serve the other connections.
            Ok(Stage::Shared(mut locked, key)) if self.local.has_thread.load(Relaxed) => {
                locked.get(key).arm_futex()
            }
            _ => None,
        }
    }

    fn send_file(&self, file: RawFd, start: u64, count: usize) -> Option<Outcome<usize>> {
        let Ok(Stage::OnKernel(it)) = self.stage() else {
            return None;
        };
        let it = it
            .for_transfer()
            .ok()
            .filter(|_| self.file.is_nonblocking())?;
        let (file, mut position) = (kernel::borrow(file), start);
        let send = |fd| rustix::fs::sendfile(kernel::borrow(fd), file, Some(&mut position), count);
        let sent = self.file.with_fd(send);
        it.conclude(sent.unwrap_or(0), true, (Timeout::Send, 0));
        Some(sent.map_err(Stop::Error))
    }

    fn send_room(&self) -> Outcome<usize> {
        let Stage::Shared(mut locked, key) = self.stage()? else {
            return Ok(usize::MAX);
        };
        let writer = &mut locked.get(key).writer;
        Ok(match writer.is_open() {
            true => writer.room(crate::local::connection::PART).unwrap_or(0),
            false => usize::MAX,
        })
    }

    fn shutdown(&self, how: Shutdown) -> Outcome<()> {
        match self.stage()? {
            Stage::Shared(mut locked, key) if how == Shutdown::Write => {
                let connection = locked.get(key);
                connection.reclaim();
                let shut =
                    |fd| rustix::net::shutdown(kernel::borrow(fd), rustix::net::Shutdown::Write);
                let outcome = self.file.with_fd(shut);
                locked.after_shutdown(key);
                Ok(outcome?)
            }
            stage => {
                drop(stage);
                self.leave(Departure::for_good(Reason::Local));
                Err(Stop::Kernel)
            }
        }
    }

    fn local_address(&self) -> Outcome<SocketAddr> {
        Err(Stop::Kernel)
    }

    fn peer_address(&self) -> Outcome<SocketAddr> {
        Err(Stop::Kernel)
    }

    fn option(&self, level: c_int, name: c_int) -> Outcome<SmallVec<[u8; 16]>> {
        if (level, name) == (SOL_SOCKET, SO_MAX_PACING_RATE) {
            // It may hold a mark.
            self.leave(Departure::for_now(kernel_socket::option_reason(
                level, name,
            )));
        } else if (level, name) == (SOL_SOCKET, libc::SO_ERROR)
            && let Stage::Shared(mut locked, key) = self.stage()?
            && let Err(error) = locked.get(key).take_error()
        {
            locked.after_call(key);
            return Ok(error.raw_os_error().to_ne_bytes()[..].into());
        }
        Err(Stop::Kernel)
    }

    fn set_option(&self, request: &SetOption) -> Outcome<()> {
        let effect = kernel_socket::effect_of(request.level, request.name);
        if effect == Effect::Special {
            self.leave(Departure::for_good(kernel_socket::option_reason(
                request.level,
                request.name,
            )));
            return Err(Stop::Kernel);
        }
        let mut stage = self.stage()?;
        stage.followed().note_change();
        if let Stage::Shared(locked, key) = &mut stage
            && effect == Effect::Resizes
        {
            locked.depart(
                *key,
                Departure::for_now(Reason::SocketOption.naming("SO_SNDBUF")),
            );
        }
        let value = self.file.with_fd(request.apply)?;
        drop(stage);
        // A negative timeout has passed already, but reads back as none.
        let is_timeout =
            request.level == SOL_SOCKET && matches!(request.name, SO_RCVTIMEO | SO_SNDTIMEO);
        if is_timeout
            && value
                .first_chunk()
                .is_some_and(|seconds| i64::from_ne_bytes(*seconds) < 0)
        {
            self.leave(Departure::for_good(
                Reason::SocketOption.naming("a negative timeout"),
            ));
        }
        Ok(())
    }

    fn queue_length(&self, request: c_ulong) -> Outcome<c_int> {
        let (Stage::Shared(mut locked, key), FIONREAD) = (self.stage()?, request) else {
            return Err(Stop::Kernel);
        };
        let unread = locked.get(key).unread();
        locked.after_call(key);
        Ok(unread as c_int)
    }

    fn expect_ancillary(&self) {
        if let Ok(Stage::OnKernel(mut it)) = self.stage()
            && let Err(reason) = it.get().check_options()
        {
            it.leave(reason);
        }
    }

    fn ancillary(&self) -> Ancillary {
        Ancillary {
            arrival: None,
            unread: None,
        }
    }

    fn has_pending_error(&self) -> bool {
        let has_error = |fd| Ok(kernel_socket::events(fd) & EPOLLERR as u32 != 0);
        let kernel_unread = || {
            self.file
                .with_fd(|fd| Ok(kernel_socket::queue(fd, FIONREAD) as c_int))
        };
        self.file.with_fd(has_error) == Ok(true)
            && self.queue_length(FIONREAD).or_else(|_| kernel_unread()) == Ok(0)
    }

    fn poll(&self, _: u32) -> Outcome<Polled> {
        let Stage::Shared(mut locked, key) = self.stage()? else {
            return Err(Stop::Kernel);
        };
        Ok(Polled {
            events: locked.poll_and_wait(key),
            sources: self.local.source().map(|it| it.set).unwrap_or_default(),
            ..Polled::default()
        })
    }

    fn change_watch(&self, change: &Change) -> Outcome<()> {
        loop {
            let mut it = match self.stage()? {
                Stage::Shared(mut locked, key) => match locked.catch_up(key) {
                    true => return Ok(locked.change_watch(key, change)?),
                    false => continue,
                },
                Stage::OnKernel(it) => it,
            };
            let followed = it.get();
            // The change is about to arm its only watch, so whether that had fired no longer matters.
            let is_rearmed = |watch: &Watch| {
                watch.is_one_shot() && watch.is_in(change.watch.set) && watch.fd == change.watch.fd
            };
            if !(followed.is_due()
                && change.operation == EPOLL_CTL_MOD
                && followed.watches.iter().map(is_rearmed).eq([true]))
            {
                followed.note_change();
                return Ok(followed.watches.change_in_kernel(change, &self.file)?);
            }
            if let Some((mut locked, key)) = it.advance() {
                return Ok(locked.change_watch(key, change)?);
            }
        }
    }

    fn note_altered(&self) {}

    fn hand_off(&self, reason: Reason) -> bool {
        self.leave(Departure {
            reason,
            is_for_good: reason != Reason::Fork,
        })
    }

    fn note_flags_changed(&self) {
        if let Ok(mut stage) = self.stage() {
            stage.followed().note_change();
        }
    }

    fn wants_lane(&self) -> bool {
        false
    }

    fn before_fork(&self) -> bool {
        match self.stage() {
            Ok(Stage::OnKernel(mut it)) => {
                if !self.local.heirs.add(it.get()) {
                    it.leave(Reason::Fork);
                }
            }
            // It could not leave in time, so the child's copy is not counted.
            Ok(Stage::Shared(mut locked, key)) => {
                locked.depart(key, Departure::for_good(Reason::Clone));
            }
            Err(_) => {}
        }
        false
    }

    fn note_delivery(&self, _: Delivery) -> bool {
        false
    }

    fn note_arrival(&self, _: Arrival) {}

    fn inherit(&self, child: &mut Inheritance) -> Option<Arc<dyn Socket>> {
        let transport: &'static dyn Any = child.transports[usize::from(self.local.index)];
        let (local, file) = (
            transport.downcast_ref::<Local>()?,
            Arc::new(self.file.inherit()),
        );
        let followed = self.slot.lock().as_ref()?.inherit(local, file);
        Some(LocalSocket::new(local, followed))
    }

    fn resume_watch(&self, _: &EpollSet) {}

    fn is_watched_by(&self, set: &EpollSet) -> bool {
        (self.stage()).is_ok_and(|mut it| it.followed().watches.iter().any(|it| it.is_in(set)))
    }

    fn describe(&self, fd: RawFd) -> Option<stats::Socket> {
        let reason = match self.stage() {
            Ok(Stage::Shared(mut locked, key)) => {
                let mut socket = describe_kernel_socket(fd, Carrier::SHARED_MEMORY)?;
                socket.receive_queue = locked.get(key).unread() as u64;
                locked.after_call(key);
                return Some(socket);
            }
            Ok(Stage::OnKernel(mut it)) => match it.get() {
                it if it.role == Role::Unconnected => {
                    return describe_kernel_socket(fd, Carrier::Undecided);
                }
                it => it.reason,
            },
            Err(_) => Reason::Local,
        };
        describe_kernel_socket(fd, Carrier::Kernel(reason.to_string().into()))
    }

    fn is_unconnected(&self) -> bool {
        (self.slot.lock().as_ref()).is_some_and(|it| it.role == Role::Unconnected)
    }

    fn is_offloaded(&self) -> bool {
        matches!(self.file.entry(), Entry::Connected(_))
    }
}
