//! The lock around a process's [`Connections`], and what waiting threads do with them.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use warmwire_host::settings::Spin;

use super::connections::Connections;
use crate::readiness::{
    Collected, EpollSet, KernelFds, Role, Source, SourceSet, WaitCounts, Waiting,
};
use crate::sys::biased::{Biased, BiasedGuard};
use crate::sys::settings::settings;
use crate::sys::{self, Instant, kernel, sync, thread};

pub struct SharedSource {
    pub set: SourceSet,
    connections: Biased<Connections>,
    heartbeat: AtomicU32,
    counts: WaitCounts,
}

/// Unlocking wakes the threads that have news.
pub struct Locked<'a>(ManuallyDrop<BiasedGuard<'a, Connections>>);

impl<'a> Locked<'a> {
    /// For a thread of the program's, which is evidently not asleep.
    #[inline(always)]
    fn awake(mut guard: BiasedGuard<'a, Connections>) -> Self {
        if !guard.sleepers.is_empty() {
            guard.sleepers.retain(|thread| !thread.is_current());
        }
        Self(ManuallyDrop::new(guard))
    }
}

impl SharedSource {
    pub fn new(index: u8, connections: Connections) -> Self {
        Self {
            set: SourceSet::of(index),
            connections: Biased::new(connections, sync::register_heavy_fence()),
            heartbeat: AtomicU32::new(0),
            counts: WaitCounts::default(),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        Locked::awake(self.connections.lock(&thread::current().holder))
    }

    /// Never waits.
    #[inline(always)]
    pub fn lock_if_biased(&self) -> Option<Locked<'_>> {
        (self.connections.lock_if_biased(&thread::current().holder)).map(Locked::awake)
    }

    /// For a thread of the library's own.
    pub fn lock_for_service(&self) -> Locked<'_> {
        Locked(ManuallyDrop::new(
            self.connections.lock_unbiased(&thread::current().holder),
        ))
    }

    /// Locks it in order to poll it.
    #[inline(always)]
    fn lock_to_poll(&self) -> Locked<'_> {
        let locked = self.lock();
        (self.heartbeat).store(self.heartbeat.load(Relaxed).wrapping_add(1), Relaxed);
        locked
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the guard is not used again.
        let guard = unsafe { ManuallyDrop::take(&mut self.0) };
        if !(guard.waiting.wakeups.is_empty() && guard.sleepers.is_empty()) {
            unlock_and_wake(guard);
        }
    }
}

#[inline(never)]
fn unlock_and_wake(mut guard: BiasedGuard<Connections>) {
    let wakeups = std::mem::take(&mut guard.waiting.wakeups);
    // No peer would wake them for an active connection.
    let sleepers = (guard.has_active()).then(|| std::mem::take(&mut guard.sleepers));
    drop(guard);
    wakeups.wake();
    (sleepers.into_iter().flatten()).for_each(thread::Thread::wake);
}

impl Deref for Locked<'_> {
    type Target = Connections;

    #[inline(always)]
    fn deref(&self) -> &Connections {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Connections {
        &mut self.0
    }
}

impl Source for SharedSource {
    fn poll(&self) -> Option<Instant> {
        if self.connections.is_contended() {
            return None;
        }
        let now = sys::now();
        self.lock_to_poll().poll(now);
        Some(now)
    }

    fn start_waiting(&self) -> (Role, bool, Instant) {
        let (mut locked, now) = (self.lock_to_poll(), sys::now());
        locked.poll(now);
        let pollers = &mut locked.waiting.pollers;
        // The peer is another process, which may be waiting for this very core. Taking turns costs
        // an idle core little, so only a spin that is meant to be endless goes without.
        let takes_turns = settings().spin != Spin::Forever;
        (pollers.join(), takes_turns || pollers.is_crowded(now), now)
    }

    fn with_waiting(&self, action: &mut dyn FnMut(&mut Waiting)) {
        action(&mut self.lock().waiting);
    }

    fn arm(&self, fds: &mut KernelFds) -> Option<Duration> {
        let mut locked = self.lock();
        let limit = locked.tick_in_passing();
        locked.arm_where(|_| true);
        fds.push(kernel::readable(locked.events_descriptor()));
        if locked.has_active() {
            locked.poll(sys::now());
            return Some(Duration::ZERO);
        }
        locked.sleepers.push(thread::current());
        limit
    }

    fn acknowledge(&self, _: i16) {
        self.lock_to_poll().ask_kernel(sys::now());
    }

    fn collect(&self, set: &EpollSet, collected: &mut Collected) {
        self.lock_to_poll().collect(set, collected);
    }

    fn expose(&self, set: &EpollSet) {
        let (connections, now) = (&mut *self.lock_to_poll(), sys::now());
        connections.ask_kernel(now);
        connections.poll(now);
        connections.waiting.ready.expose(set, &mut connections.all);
    }

    fn heartbeat(&self) -> u32 {
        self.heartbeat.load(Relaxed)
    }

    fn counts(&self) -> &WaitCounts {
        &self.counts
    }
}
