//! How one thread sleeps, and others wake it.

use std::sync::atomic::Ordering::*;
use std::time::Duration;

use libc::pollfd;
use rustix::io::Result;
use smallvec::{Array, SmallVec};

use super::kernel::{self, LazyEvent};
use super::sync::{AtomicBool, AtomicU8, AtomicU32};

const AWAKE: u8 = 0;
const IN_POLL: u8 = 1;
const ON_FUTEX: u8 = 2;

/// How often a thread looks for wake-ups when no descriptor is left for its eventfd.
const WITHOUT_EVENT: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Waker {
    /// The thread has woken itself, which needs no locked instruction.
    self_woken: AtomicBool,
    woken: AtomicU32,
    state: AtomicU8,
    /// Made on first use: a thread that never sleeps on descriptors needs none.
    event: LazyEvent,
}

impl Waker {
    /// Like [`wake`](Self::wake), for the thread itself while it is awake.
    #[inline]
    pub fn wake_self(&self) {
        self.self_woken.store(true, Relaxed);
    }

    /// Makes the thread check again whatever it waits for. A signal handler may call this.
    pub fn wake(&self) {
        if self.woken.swap(1, SeqCst) != 0 {
            return;
        }
        match self.state.load(SeqCst) {
            IN_POLL => self.event.signal(),
            ON_FUTEX => kernel::futex_wake(&self.woken),
            _ => {}
        }
    }

    /// Whether it was woken since the last call.
    #[inline]
    pub fn take_wake(&self) -> bool {
        let self_woken = self.self_woken.load(Relaxed);
        self.self_woken.store(false, Relaxed);
        (self.woken.load(Relaxed) != 0 && self.woken.swap(0, SeqCst) != 0) || self_woken
    }

    /// Whether the thread has descriptor numbers in a `poll`.
    pub fn is_in_poll(&self) -> bool {
        self.state.load(SeqCst) == IN_POLL
    }

    /// Makes the eventfd ahead of the first sleep.
    pub fn prepare(&self) {
        self.event.descriptor();
    }

    /// Sleeps until woken, or until one of `fds` is ready, or for `timeout`. The system call is
    /// made through `idle`.
    pub fn sleep<A: Array<Item = pollfd>>(
        &self,
        fds: &mut SmallVec<A>,
        mut timeout: Option<Duration>,
        idle: impl FnOnce(&mut dyn FnMut() -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        if self.self_woken.load(Relaxed) {
            return Ok(());
        }
        if fds.is_empty() {
            self.state.store(ON_FUTEX, SeqCst);
            return idle(&mut || {
                if self.woken.load(SeqCst) == 0 {
                    kernel::futex_wait(&self.woken, 0, timeout);
                }
                self.state.store(AWAKE, Release);
                Ok(())
            });
        }
        let event = self.event.descriptor();
        if event.is_none() {
            timeout = Some(timeout.map_or(WITHOUT_EVENT, |timeout| timeout.min(WITHOUT_EVENT)));
        }
        fds.push(kernel::readable(event.unwrap_or(-1)));
        self.state.store(IN_POLL, SeqCst);
        let result = idle(&mut || {
            let result = match self.woken.load(SeqCst) {
                0 => kernel::poll(fds, timeout).map(drop),
                _ => Ok(()),
            };
            self.state.store(AWAKE, Release);
            result
        });
        if let Some(pollfd { revents: 1.., .. }) = fds.pop() {
            self.event.clear();
        }
        result
    }
}
