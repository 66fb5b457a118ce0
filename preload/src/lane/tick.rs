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

/// After the program has turned to other work, a frame or timer waits for up to this and [`DELAY`].
pub const TICK: Duration = Duration::from_millis(2);
/// How often a waiting thread puts the look off.
const PERIOD: Duration = Duration::from_millis(1);
/// Moving a timer is cheap only if the kernel's own tick, mostly one of 4 ms or less, comes first.
/// Otherwise it programs the hardware, which in a guest takes as long as the look.
const DELAY: Duration = Duration::from_millis(5);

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

    /// Sets it anew. Gives the descriptor that is readable when it is due.
    pub fn start(&self, now: Instant) -> Option<RawFd> {
        let timer = self.timer.as_ref()?;
        self.nears_at.store((now + PERIOD).as_nanos(), Relaxed);
        kernel::set_timer(timer, DELAY).ok()?;
        Some(timer.as_raw_fd())
    }

    /// That descriptor, if it has been set or put off within a tick.
    pub fn running(&self, now: Instant) -> Option<RawFd> {
        let ends = (self.nears_at.load(Relaxed)).checked_add(TICK.as_nanos() as u64)?;
        (now.as_nanos() < ends).then(|| Some(self.timer.as_ref()?.as_raw_fd()))?
    }

    /// The service thread no longer waits for it. True if it has not been put off for a tick or more.
    pub fn stop(&self, now: Instant) -> bool {
        let nears_at = self.nears_at.swap(u64::MAX, Relaxed);
        now.as_nanos().saturating_sub(nears_at) >= TICK.as_nanos() as u64
    }

    #[inline]
    pub fn is_near(&self, now: Instant) -> bool {
        now.as_nanos() >= self.nears_at.load(Relaxed)
    }
}
