//! A TCP socket that stays within this host, or may yet, and the states that it passes through.
//!
//! It is always a real kernel socket, which answers whatever does not concern the bytes themselves.

mod interface;

use std::ffi::c_int;

use libc::*;
use rustix::io::Result as IoResult;
use rustix::net::sockopt::Timeout;

use crate::descriptors::{Entry, File, Reason};
use crate::local::Local;
use crate::local::connection::Departure;
use crate::local::followed::{Followed, Next, Role};
use crate::local::kernel_socket;
use crate::local::source::Locked;
use crate::readiness::Watch;
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::sync::{Arc, Mutex, MutexGuard};
use crate::transport::Blocked;

pub const SEND_FLAGS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR;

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
        Err(Stop::after_hand_off(
            self.leave(Departure::for_good(reason)),
        ))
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
            ..Blocked::default()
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
        locked.count_transfer();
        Ok(is_over.map(|_| blocked)?)
    }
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
        if matches!(next, Next::Refuse(_)) {
            // That starts the thread which tells `warmwire stat` the reason.
            local.open_source();
        }
        let (met, source) = match next {
            Next::Stay => return None,
            Next::Share(met) => (met, local.open_source()),
            Next::Refuse(reason) | Next::Leave(reason) => {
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
        let key = locked.add(met, followed, Arc::clone(&self.socket.slot))?;
        Some((locked, key))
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
                // One that a child has got may yet be busy there.
                if followed.flow.is_none() && followed.holders.is_none() {
                    self.local.churn.lock().note_short();
                }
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
