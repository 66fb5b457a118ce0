//! Giving a ring that started small its full size.
//!
//! Making a ring takes tens of milliseconds, so the keeper does it, and the lane asks now and then
//! whether it is ready.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use warmwire_ring::Inbox;

use super::{Lane, TICK};
use crate::sys::kernel::{self, Descriptor};
use crate::sys::sync::{Arc, Mutex};
use crate::sys::{self, Instant, thread};

/// How long the keeper is given, and how long after a failure the lane tries again.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Growth {
    is_small: AtomicBool,
    /// Frames have come in a burst. The lane's state has the other reference.
    pub(super) is_wanted: Arc<AtomicBool>,
    /// The socket that the keeper is preparing, and until when no other is asked for.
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
        if !may_grow || now >= *deadline {
            *deadline = now + PATIENCE;
            *socket = (may_grow && socket.is_none())
                .then(|| self.ask_for_ring())
                .flatten();
        }
        match socket.take().map(Inbox::map) {
            Some(Ok(larger)) => self.move_into(larger),
            Some(Err(unready)) => *socket = Some(unready),
            None => {}
        }
        self.growth.is_wanted.store(socket.is_some(), Relaxed);
        socket.is_some()
    }

    /// Returns once the ring has its full size, or cannot get it. The caller holds no lane's lock.
    pub fn grow_now(&self) {
        self.growth.is_wanted.store(true, Relaxed);
        while self.grow() {
            kernel::sleep(TICK / 4);
        }
    }

    fn ask_for_ring(&self) -> Option<Descriptor> {
        (self.host.keeper.large_ring().and_then(Descriptor::keep))
            .inspect_err(|error| tracing::info!("the ring stays small for now: {error}"))
            .ok()
    }

    fn move_into(&self, larger: Inbox) {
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
    }
}
