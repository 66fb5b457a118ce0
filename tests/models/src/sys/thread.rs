//! Thread records, as in the library's `sys/thread.rs`. A scenario passes them around by hand.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::ptr;

use smallvec::SmallVec;

use super::biased::Holder;
use super::kernel;
use super::pause::{Barrier, Paused, Presence};
use super::sync::back_off;
use super::waker::Waker;
use crate::world::world;

#[derive(Default)]
pub struct Thread {
    pub presence: Presence,
    pub holder: Holder,
    pub waker: Waker,
}

pub struct Threads {
    pub barrier: Barrier,
    records: [Thread; 3],
    count: Cell<usize>,
}

impl Threads {
    pub fn new() -> Self {
        Self {
            barrier: Barrier::new(),
            records: Default::default(),
            count: Cell::new(0),
        }
    }
}

/// Makes a record. If a pause may be under way, the caller must exclude it.
pub fn register() -> &'static Thread {
    let threads = &world().threads;
    &threads.records[threads.count.replace(threads.count.get() + 1)]
}

fn all() -> impl Iterator<Item = &'static Thread> {
    let threads = &world().threads;
    threads.records[..threads.count.get()].iter()
}

pub fn wake_all() {
    all().for_each(|thread| thread.waker.wake());
}

pub fn recall_sleepers(_: &Paused) {
    wake_all();
    for thread in all() {
        while thread.waker.is_in_poll() {
            back_off(0);
        }
    }
}

impl Thread {
    /// Runs `body` inside the library, as a hook does.
    pub fn call<T>(&self, body: impl FnOnce() -> T) -> T {
        world().threads.barrier.enter(&self.presence);
        let result = body();
        self.presence.leave();
        result
    }

    pub fn pause_others(&self) -> Paused<'static> {
        let others = || all().filter(|thread| !ptr::eq(*thread, self));
        let presences = || others().map(|thread| &thread.presence);
        world().threads.barrier.pause(&self.presence, presences)
    }

    /// Sleeps on `fd`, or without one on the futex.
    pub fn sleep(&self, fd: Option<RawFd>) {
        let mut fds: SmallVec<[_; 2]> = fd.map(kernel::readable).into_iter().collect();
        let barrier = &world().threads.barrier;
        (self.waker)
            .sleep(&mut fds, None, |call| barrier.idle(&self.presence, call))
            .unwrap();
    }
}
