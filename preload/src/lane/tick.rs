//! The service thread's next look at a busy lane, which a thread that starts to wait can put off.
//!
//! Where the two share a core, each look costs the program two context switches in the middle of an
//! exchange. Putting it off costs one system call a millisecond, while there is nothing else to do.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::{self, TimerfdClockId, TimerfdFlags};

use crate::sys::Instant;
use crate::sys::kernel::{self, Descriptor};
use crate::sys::settings::settings;

/// The longest that a frame or timer waits after the program has turned to other work.
pub const TICK: Duration = Duration::from_millis(2);

pub struct Tick {
    /// `None` if the service thread has a core of its own.
    timer: Option<Descriptor>,
    /// From when it is worth putting off, in nanoseconds. Never, unless that thread waits for it.
    nears_at: AtomicU64,
}

impl Tick {
    pub fn new() -> Self {
        let make = || time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).ok();
        let timer = settings().service_cpu.is_none().then(make).flatten();
        Self {
            timer: timer.and_then(|timer| Descriptor::keep(timer).ok()),
            nears_at: AtomicU64::new(u64::MAX),
        }
    }

    /// Sets it a tick from `now`. Gives the descriptor that is then readable.
    pub fn start(&self, now: Instant) -> Option<RawFd> {
        let timer = self.timer.as_ref()?;
        self.nears_at.store((now + TICK / 2).as_nanos(), Relaxed);
        kernel::set_timer(timer, TICK).ok()?;
        Some(timer.as_raw_fd())
    }

    /// The service thread no longer waits for it.
    pub fn stop(&self) {
        self.nears_at.store(u64::MAX, Relaxed);
    }

    #[inline]
    pub fn is_near(&self, now: Instant) -> bool {
        now.as_nanos() >= self.nears_at.load(Relaxed)
    }
}
