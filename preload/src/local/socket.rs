//! A TCP socket that stays within this host, or may yet: what each of the program's calls does to it.
//!
//! It is always a real kernel socket, which answers whatever does not concern the bytes themselves.

use std::any::Any;
use std::ffi::{c_int, c_ulong};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;

use libc::*;
use rustix::io::{Errno, Result as IoResult};
use rustix::net::SocketFlags;
use rustix::net::sockopt::Timeout;
use smallvec::SmallVec;
use warmwire_host::stats::{self, Carrier};

use super::Local;
use super::connection::Departure;
use super::followed::{Followed, Next, Role};
use super::kernel_socket::{self, Effect};
use super::source::Locked;
use crate::descriptors::{Entry, File, Origin, Reason, totals};
use crate::readiness::{Change, EpollSet, Watch};
use crate::sys::kernel;
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::sync::{Arc, Mutex, MutexGuard};
use crate::transport::{
    Accepted, Ancillary, Arrival, Blocked, Delivery, Inheritance, Polled, Receiving, Sending,
    SetOption, Socket, describe_kernel_socket,
};

pub const SEND_FLAGS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR;
const RECEIVE_FLAGS: c_int =
    MSG_DONTWAIT | MSG_NOSIGNAL | MSG_PEEK | MSG_WAITALL | MSG_TRUNC | MSG_CMSG_CLOEXEC;

/// Has the socket's state while the kernel carries it. Whoever finds it empty must unlock it before
/// locking the connections.
pub type Slot = Mutex<Option<Box<Followed>>>;

pub struct LocalSocket {
    local: &'static Local,
    /// Its entry says whether the socket shares memory, and under which key.
    file: Arc<File>,
    slot: Arc<Slot>,
}

/// A socket in its present state, locked.
enum Stage<'a> {
    OnKernel(OnKernel<'a>),
    Shared(Locked<'static>, u32),
}

/// The option is `Some` until it is taken for the next state.
struct OnKernel<'a> {
    socket: &'a LocalSocket,
    slot: MutexGuard<'a, Option<Box<Followed>>>,
}

impl LocalSocket {
    pub fn new(local: &'static Local, followed: Box<Followed>) -> Arc<Self> {
        Arc::new(Self {
            local,
            file: Arc::clone(&followed.file),
            slot: Arc::new(Mutex::new(Some(followed))),
        })
    }

    #[inline]
    fn stage(&self) -> Outcome<Stage<'_>> {
        loop {
            match self.file.entry() {
                Entry::Foreign | Entry::Kernel(_) => return Err(Stop::Kernel),
                entry @ Entry::Connected(shortcut) => {
                    let locked = self.local.source().ok_or(Stop::Kernel)?.lock();
                    if self.file.entry() == entry {
                        return Ok(Stage::Shared(locked, shortcut.key()));
                    }
                }
                Entry::Open => {
                    let slot = self.slot.lock();
                    if slot.is_some() {
                        return Ok(Stage::OnKernel(OnKernel { socket: self, slot }));
                    } else if self.file.entry() == Entry::Open {
                        // A panic has lost its state.
                        return Err(Stop::Kernel);
                    }
                }
            }
        }
    }

    /// Makes the kernel carry it. False if it has to stay.
    fn leave(&self, departure: Departure) -> bool {
        match self.stage() {
            Ok(Stage::Shared(mut locked, key)) => return locked.hand_off(&[key], departure),
            Ok(Stage::OnKernel(mut it)) => {
                match departure.is_for_good || it.get().role == Role::Unconnected {
                    true => _ = it.leave(departure.reason),
                    false => it.get().cancel_meeting(),
                }
            }
            Err(_) => {}
        }
        true
    }

    /// For a call that only the kernel can serve.
    #[cold]
    fn leave_for_call<T>(&self, reason: Reason) -> Outcome<T> {
        Err(match self.leave(Departure::for_good(reason)) {
            true => Stop::Kernel,
            false => Errno::OPNOTSUPP.into(),
        })
    }

    fn blocked(
        &self,
        is_over: bool,
        timeout: impl FnOnce() -> Option<std::time::Duration>,
    ) -> Option<Blocked> {
        let is_shared = matches!(self.file.entry(), Entry::Connected(_));
        let source = self.local.source().filter(|_| is_shared);
        (!is_over).then(|| Blocked {
            sources: source.map(|source| source.set).unwrap_or_default(),
            timeout: timeout(),
            overflow: None,
        })
    }

    /// Ends a send or receive on a connection that shares memory.
    #[inline]
    fn conclude(
        &self,
        (mut locked, key): (Locked, u32),
        is_over: IoResult<bool>,
        (which, flags): (Timeout, c_int),
    ) -> Outcome<Option<Blocked>> {
        let connection = locked.get(key);
        let blocked = self.blocked(is_over != Ok(false), || {
            connection.waiters.add_current();
            connection.followed.timeout(which, flags)
        });
        // A program that never waits must still learn of a peer that has died.
        if blocked.is_some() && (flags & MSG_DONTWAIT != 0 || self.file.is_nonblocking()) {
            locked.poll(crate::sys::now());
        }
        if locked.contains(key) {
            locked.after_call(key);
        }
        Ok(is_over.map(|_| blocked)?)
    }
}

/// Why a socket that leaves this host is the kernel's.
fn no_offload() -> Reason {
    totals::why_ended().unwrap_or(Reason::NoOffload)
}

impl OnKernel<'_> {
    #[inline]
    fn get(&mut self) -> &mut Followed {
        self.slot
            .as_mut()
            .expect("the kernel still carries the socket")
    }

    /// Stops following it. The real call then takes the place of ours.
    fn leave(mut self, reason: Reason) -> Stop {
        (self.slot.take().into_iter()).for_each(|followed| followed.leave_to_kernel(reason));
        Stop::Kernel
    }

    /// Gives it back if the library can make its transfers.
    #[inline]
    fn for_transfer(mut self) -> Outcome<Self> {
        match self.get() {
            it if it.role == Role::Unconnected => Err(self.leave(Reason::Call)),
            it if !it.is_known() => Err(self.leave(Reason::Fork)),
            _ => Ok(self),
        }
    }

    /// Ends a send or receive that moved `bytes`.
    #[inline]
    fn conclude(
        mut self,
        bytes: usize,
        is_over: bool,
        (which, flags): (Timeout, c_int),
    ) -> Option<Blocked> {
        let (socket, followed) = (self.socket, self.get());
        let blocked = socket.blocked(is_over, || followed.timeout(which, flags));
        if bytes > 0 {
            followed.note_call(bytes);
            // Only the kernel knows whether a one-shot watch has fired.
            if followed.is_due() && !followed.watches.iter().any(Watch::is_one_shot) {
                self.advance();
            }
        }
        blocked
    }

    /// Takes a step towards shared memory. Gives the connection, still locked, if it is there now.
    #[cold]
    fn advance(mut self) -> Option<(Locked<'static>, u32)> {
        let (local, followed) = (self.socket.local, self.get());
        // A watch cannot be taken out of its set once the number that it was added under is closed.
        let is_stuck = (followed.watches.iter()).any(|it| !followed.file.has_number(it.fd));
        let next = if is_stuck {
            Next::Leave(Reason::Epoll)
        } else {
            followed.advance(local)
        };
        let (met, source) = match next {
            Next::Stay => return None,
            Next::Share(met) => (met, local.open_source()),
            Next::Leave(reason) => {
                self.leave(reason);
                crate::sys::thread::wake_all();
                return None;
            }
        };
        let followed = self.slot.take()?;
        let Some(mut locked) = source.map(|source| source.lock()) else {
            followed.with_fd(|fd| kernel_socket::set_mark(fd, None));
            followed.leave_to_kernel(Reason::Limit);
            return None;
        };
        let added = locked.add(met, followed, Arc::clone(&self.socket.slot));
        let key = added.map_err(|followed| followed.leave_to_kernel(Reason::Limit));
        Some((locked, key.ok()?))
    }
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
            true => writer.room(super::connection::PART).unwrap_or(0),
            false => usize::MAX,
        })
    }

    fn send_from(
        &self,
        _: &mut [u8],
        _: bool,
        _: &mut dyn FnMut(&mut [u8]) -> IoResult<usize>,
    ) -> Outcome<Result<usize, Blocked>> {
        self.leave_for_call(Reason::Call.naming("splice"))
    }

    fn receive_into(
        &self,
        _: &mut [u8],
        _: &mut dyn FnMut(&[u8]) -> IoResult<usize>,
    ) -> Outcome<Result<usize, Blocked>> {
        self.leave_for_call(Reason::Call.naming("splice"))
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
                watch.is_one_shot() && watch.is_in(&change.watch.set) && watch.fd == change.watch.fd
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
        if let Ok(Stage::OnKernel(mut it)) = self.stage()
            && !self.local.heirs.add(it.get())
        {
            it.leave(Reason::Fork);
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

impl Stage<'_> {
    fn followed(&mut self) -> &mut Followed {
        match self {
            Stage::OnKernel(it) => it.get(),
            Stage::Shared(locked, key) => &mut locked.get(*key).followed,
        }
    }
}

impl Drop for LocalSocket {
    /// The program's own `close` follows.
    fn drop(&mut self) {
        match self.stage() {
            Ok(Stage::Shared(mut locked, key)) => locked.close(key),
            Ok(Stage::OnKernel(mut it)) => {
                let followed = it.get();
                followed.cancel_meeting();
                // A watch lasts for as long as any process holds the socket.
                let has_watch = followed.watches.iter().next().is_some();
                if let Some(holders) = followed.holders.take().filter(|_| !has_watch) {
                    holders.release();
                }
                self.file.publish(Entry::Kernel(Reason::Local));
            }
            Err(_) => {}
        }
    }
}
