//! Which of the waiting threads poll a source.
//!
//! If all did, each frame would wake them all. If one did, it would have to wake a successor each
//! time it left. So two may, and the last to leave wakes a thread that stands by. A poller that is
//! only ever woken for frames that a busier thread takes steps back.

use std::time::Duration;

use super::Waiters;
use crate::sys::Instant;
use crate::sys::thread::{self, Thread};

const MOST: usize = 2;
/// Threads that wake each other this often are all busy.
const BUSY: Duration = Duration::from_millis(1);

/// A waiting thread's part on one source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It spins on the source, and sleeps on its descriptors.
    Poller,
    /// A poller that has stepped back, and only checks now and then. There is at most one.
    Backup,
    /// It relies on the pollers to wake it.
    Standby,
}

pub struct Pollers {
    /// Pollers, with the backup.
    active: usize,
    has_backup: bool,
    standby: Vec<&'static Thread>,
    cores: usize,
    /// When one thread last woke another.
    pub last_wake: Instant,
    crowded_until: Instant,
}

impl Pollers {
    pub(super) fn new() -> Self {
        Self {
            active: 0,
            has_backup: false,
            standby: Vec::new(),
            cores: rustix::thread::sched_getaffinity(None)
                .map_or(1, |cores| cores.count() as usize),
            last_wake: Instant::default(),
            crowded_until: Instant::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.active == 0
    }

    /// Gives a role to the calling thread, which has none.
    #[inline]
    pub fn join(&mut self) -> Role {
        if self.active < MOST {
            self.active += 1;
            return Role::Poller;
        }
        self.standby.push(thread::current());
        Role::Standby
    }

    /// Whether more threads are busy here than there are cores, so that a spin keeps one waiting.
    /// Only those that wait can be counted, so the answer holds for a while.
    #[inline]
    pub fn is_crowded(&mut self, now: Instant) -> bool {
        if self.active + self.standby.len() > self.cores {
            self.crowded_until = self.last_wake + BUSY;
        }
        now < self.crowded_until
    }

    /// Makes a thread that stands by the poller, if there is none.
    pub(super) fn promote(&mut self) -> Role {
        if self.active > 0 {
            return Role::Standby;
        }
        self.active = 1;
        self.standby.retain(|thread| !thread.is_current());
        Role::Poller
    }

    /// Has a poller make way for busier threads.
    pub(super) fn step_back(&mut self) -> Role {
        if !std::mem::replace(&mut self.has_backup, true) {
            return Role::Backup;
        }
        self.active -= 1;
        self.standby.push(thread::current());
        Role::Standby
    }

    /// Makes the backup a poller again.
    pub(super) fn step_forward(&mut self) -> Role {
        self.has_backup = false;
        Role::Poller
    }

    #[inline]
    pub(super) fn leave(&mut self, role: Role, wakeups: &mut Waiters) {
        if role != Role::Standby {
            self.active -= 1;
            self.has_backup &= role != Role::Backup;
        } else if let Some(index) = self.standby.iter().rposition(|thread| thread.is_current()) {
            self.standby.swap_remove(index);
        }
        if let (0, Some(&next)) = (self.active, self.standby.last()) {
            wakeups.add(next);
        }
    }
}
