//! Giving a ring that started small its full size.
//!
//! Making a ring takes tens of milliseconds, so the keeper does it, and the lane asks now and then
//! whether it is ready.

use std::io::{self, ErrorKind::InvalidInput};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use warmwire_ring::Inbox;

use super::{Lane, TICK};
use crate::sys::kernel::{self, Descriptor};
use crate::sys::sync::{Arc, Mutex};
use crate::sys::{self, Instant, thread};

/// How long the keeper is given.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long after a failure the lane tries again.
const RETRY: Duration = Duration::from_secs(60);

pub struct Growth {
    is_small: AtomicBool,
    /// Frames have come in a burst. The lane's state has the other reference.
    pub(super) is_wanted: Arc<AtomicBool>,
    /// The socket that the keeper is preparing, and until when. Without one: when to ask for one.
    attempt: Mutex<(Option<Descriptor>, Instant)>,
}

impl Growth {
    pub fn new(is_small: bool) -> Self {
        Self {
            is_small: AtomicBool::new(is_small),
            is_wanted: Arc::default(),
            attempt: Mutex::default(),
        }
    }

    pub fn is_due(&self) -> bool {
        self.is_small.load(Relaxed) && self.is_wanted.load(Relaxed)
    }
}

impl Lane {
    /// Takes the next step, if the ring is to grow. True while it is worth coming back within a tick.
    pub fn grow(&self) -> bool {
        if !self.growth.is_due() {
            return false;
        }
        let (mut attempt, now) = (self.growth.attempt.lock(), sys::now());
        let (socket, deadline) = &mut *attempt;
        let may_grow = self.growth.is_due() && !self.is_closed() && self.host.is_open();
        let outcome = match socket.take() {
            _ if !may_grow => Ok(None),
            Some(socket) => self.try_ring(socket, now < *deadline),
            None if now < *deadline => Ok(None),
            None => {
                *deadline = now + PATIENCE;
                (self.host.keeper.large_ring().and_then(Descriptor::keep)).map(Some)
            }
        };
        *socket = outcome.unwrap_or_else(|error| {
            tracing::info!("the ring stays small for now: {error}");
            *deadline = now + RETRY;
            None
        });
        self.growth.is_wanted.store(socket.is_some(), Relaxed);
        socket.is_some()
    }

    /// Has the service thread see to it.
    pub fn grow_soon(&self) {
        if self.growth.is_small.load(Relaxed) && !self.growth.is_wanted.swap(true, Relaxed) {
            self.host.service.wake_soon();
        }
    }

    /// Returns once the ring has its full size, or cannot get it. The caller holds no lane's lock.
    pub fn grow_now(&self) {
        self.growth.is_wanted.store(true, Relaxed);
        while self.grow() {
            kernel::sleep(TICK / 4);
        }
    }

    /// Gives the socket back if it is worth waiting for.
    fn try_ring(&self, socket: Descriptor, may_wait: bool) -> io::Result<Option<Descriptor>> {
        match Inbox::map(socket) {
            Ok(larger) => self.move_into(larger).map(|()| None),
            Err((socket, error)) if may_wait && error.kind() == InvalidInput => Ok(Some(socket)),
            Err((socket, error)) => {
                self.host.keeper.bury(socket.as_fd());
                Err(error)
            }
        }
    }

    fn move_into(&self, larger: Inbox) -> io::Result<()> {
        self.host.keeper.outlive(larger.as_fd());
        let mut guard = self.ring().lock_for_service();
        let unwanted = match guard.port().ring.begin_growth(larger) {
            Ok(()) => {
                guard.drain();
                self.growth.is_small.store(false, Relaxed);
                guard.port().ring.finish_growth()
            }
            Err(larger) => Some(larger),
        };
        drop(guard);
        // A thread may be asleep on the old socket.
        thread::wake_all();
        (unwanted.iter()).for_each(|inbox| self.host.keeper.bury(inbox.as_fd()));
        match self.growth.is_small.load(Relaxed) {
            true => Err(io::Error::other(
                "the larger one cannot be bound or filtered",
            )),
            false => Ok(()),
        }
    }
}
