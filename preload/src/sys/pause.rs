//! Pauses every other thread's use of the library, for a fork or the move of a descriptor.
//!
//! A paused thread is outside the library, asleep, or waiting to come in, and so holds no lock and
//! is in the middle of nothing. Threads pay two plain stores and a load for this: the one that
//! pauses them pays for the fence.

use std::ptr;
use std::sync::atomic::Ordering::*;
use std::time::Duration;

use super::sync::{AtomicU8, AtomicUsize, Mutex, MutexGuard, back_off, heavy_fence, light_fence};
use super::{Instant, kernel, now};

const OUTSIDE: u8 = 0;
const ACTIVE: u8 = 1;
/// Inside, but with no lock held and no change half made.
const IDLE: u8 = 2;

/// Turns of [`back_off`] after which a pause that is not complete is lifted, and tried again.
/// An active thread may be waiting for a paused one.
const FIRST_ATTEMPT: u32 = 256;
const LONGEST_ATTEMPT: u32 = 2048;
const RETRY: Duration = Duration::from_micros(500);
/// How often a thread looks whether a lingering pause is over.
const FIRST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Where one thread is.
#[derive(Default)]
pub struct Presence(AtomicU8);

impl Presence {
    /// Whether the thread is running our code. Only that thread may ask.
    #[inline(always)]
    pub fn is_inside(&self) -> bool {
        self.0.load(Relaxed) != OUTSIDE
    }

    #[inline(always)]
    pub fn leave(&self) {
        self.0.store(OUTSIDE, Release);
        light_fence();
    }

    fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }
}

/// What every thread passes on its way in.
pub struct Barrier {
    /// The address of the pausing thread's [`Presence`], or zero.
    pauser: AtomicUsize,
    /// Held during a pause. If `pauser` is set while it is free, the pause lingers until this time.
    deadline: Mutex<Option<Instant>>,
}

impl Barrier {
    pub const fn new() -> Self {
        Self {
            pauser: AtomicUsize::new(0),
            deadline: Mutex::new(None),
        }
    }

    #[inline(always)]
    pub fn enter(&self, me: &Presence) {
        me.0.store(ACTIVE, Release);
        light_fence();
        self.obey(me);
    }

    /// Waits out a pause, if there is one. The caller is inside, and holds no lock.
    #[inline(always)]
    pub fn obey(&self, me: &Presence) {
        if self.pauser.load(Acquire) != 0 {
            self.wait(me);
        }
    }

    /// Runs `sleep` as a thread that need not be waited for. The caller holds no lock.
    pub fn idle<T>(&self, me: &Presence, sleep: impl FnOnce() -> T) -> T {
        me.0.store(IDLE, Release);
        let result = sleep();
        self.enter(me);
        result
    }

    #[cold]
    fn wait(&self, me: &Presence) {
        while ![0, me.address()].contains(&self.pauser.load(Acquire)) {
            me.0.store(IDLE, Release);
            drop(self.exclude());
            me.0.store(ACTIVE, Release);
            light_fence();
        }
    }

    /// Waits until there is no pause, and keeps one from starting.
    pub fn exclude(&self) -> MutexGuard<'_, Option<Instant>> {
        let mut nap = FIRST_NAP;
        loop {
            let mut deadline = self.deadline.lock();
            if deadline.is_none_or(|deadline| now() >= deadline) {
                if deadline.take().is_some() {
                    self.pauser.store(0, Release);
                }
                return deadline;
            }
            drop(deadline);
            kernel::sleep(nap);
            nap = LONGEST_NAP.min(nap + nap / 4);
        }
    }

    /// Whether the caller's pause still holds, or lingers with no thread having passed it.
    pub fn is_paused_by(&self, me: &Presence) -> bool {
        self.pauser.load(Acquire) == me.address()
    }

    /// Ends the caller's lingering pause, unless that has run out.
    pub fn end_lingering(&self, me: &Presence) {
        if !self.is_paused_by(me) {
            return;
        }
        let mut deadline = self.deadline.lock();
        if self.is_paused_by(me) {
            *deadline = None;
            self.pauser.store(0, Release);
        }
    }

    /// Returns once none of `others` is active. The caller is inside, and holds no lock.
    pub fn pause<'a, I>(&self, me: &Presence, others: impl Fn() -> I) -> Paused<'_>
    where
        I: Iterator<Item = &'a Presence>,
    {
        let mut turns = FIRST_ATTEMPT;
        loop {
            me.0.store(IDLE, Release);
            // The caller's own pause may still linger. Only under the lock can no other replace it.
            let is_own = |_: &_| self.pauser.load(Relaxed) == me.address();
            let own = Some(self.deadline.lock()).filter(is_own);
            let mut deadline = own.unwrap_or_else(|| self.exclude());
            *deadline = None;
            me.0.store(ACTIVE, Release);
            self.pauser.store(me.address(), Relaxed);
            let paused = Paused {
                barrier: self,
                deadline,
            };
            if others().next().is_some() {
                heavy_fence();
            }
            let (mut turn, mut waited_for) = (0, others().peekable());
            while let Some(other) = waited_for.peek().filter(|_| turn < turns) {
                if other.0.load(Acquire) == ACTIVE {
                    back_off(turn);
                    turn += 1;
                } else {
                    waited_for.next();
                }
            }
            if waited_for.peek().is_none() {
                return paused;
            }
            drop(paused);
            me.0.store(IDLE, Release);
            kernel::sleep(RETRY);
            turns = LONGEST_ATTEMPT.min(turns * 2);
        }
    }
}

/// A pause, which ends when this is dropped.
pub struct Paused<'a> {
    barrier: &'a Barrier,
    deadline: MutexGuard<'a, Option<Instant>>,
}

impl Paused<'_> {
    /// Lets the pause end by itself after `time`, or with the caller's next one. This is for a
    /// caller that goes on to run the program's code, which might wait for a paused thread.
    pub fn linger(mut self, time: Duration) {
        *self.deadline = Some(now() + time);
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        if self.deadline.is_none() {
            self.barrier.pauser.store(0, Release);
        }
    }
}
