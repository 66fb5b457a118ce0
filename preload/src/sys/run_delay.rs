//! How long a thread has been kept from its core.

use std::cell::Cell;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::{Instant, kernel};

/// A thread that has asked within `WATCHED` keeps its reading about this fresh, so that one answer
/// does not take in earlier delays.
const FRESH: Duration = Duration::from_millis(1);
const WATCHED: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    cpu_time: Duration,
    sleeps: u64,
}

thread_local! {
    static LAST: Cell<Option<Reading>> = const { Cell::new(None) };
    static WATCHED_UNTIL: Cell<Instant> = const { Cell::new(Instant::from_nanos(0)) };
}

impl Reading {
    /// It takes two system calls.
    #[cold]
    fn take(at: Instant) -> Option<Self> {
        Some(Self {
            at,
            cpu_time: clock_gettime(ClockId::ThreadCPUTime).try_into().ok()?,
            sleeps: kernel::voluntary_switches()?,
        })
    }

    /// Zero if the thread has also slept, since the two cannot be told apart.
    fn delay_since(self, old: Self) -> Duration {
        let used = (self.cpu_time.checked_sub(old.cpu_time)).filter(|_| self.sleeps == old.sleeps);
        let passed = self.at.saturating_duration_since(old.at);
        used.map_or(Duration::ZERO, |used| passed.saturating_sub(used))
    }
}

/// The time for which the calling thread could lately have run, but did not.
pub fn take(now: Instant) -> Duration {
    WATCHED_UNTIL.set(now + WATCHED);
    let new = Reading::take(now);
    (new.zip(LAST.replace(new))).map_or(Duration::ZERO, |(new, old)| new.delay_since(old))
}

/// Forgets the delays so far, if they are worth two system calls.
#[inline]
pub fn forget_old(now: Instant) {
    if now < WATCHED_UNTIL.get() && LAST.get().is_some_and(|last| last.at + FRESH < now) {
        LAST.set(Reading::take(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::now;

    /// Puts the last reading so far back, as if the thread had been off its core since.
    fn lose_core(time: Duration) {
        let last = LAST.get().unwrap();
        let at = Instant::from_nanos(last.at.as_nanos() - time.as_nanos() as u64);
        LAST.set(Some(Reading { at, ..last }));
    }

    #[test]
    fn only_time_that_was_neither_used_nor_slept_counts() {
        let reading = |millis, used, sleeps| Reading {
            at: Instant::from_nanos(0) + Duration::from_millis(millis),
            cpu_time: Duration::from_millis(used),
            sleeps,
        };
        let delay = |new: Reading| new.delay_since(reading(10, 5, 1)).as_millis();
        // The last is a forked child's, whose counts start again.
        let readings = [reading(20, 8, 1), reading(20, 8, 2), reading(20, 1, 1)];
        assert_eq!(readings.map(delay), [7, 0, 0]);
    }

    #[test]
    fn the_kernel_tells_of_a_sleep() {
        take(now());
        kernel::sleep(Duration::from_millis(20));
        assert_eq!(take(now()), Duration::ZERO);
    }

    #[test]
    fn an_earlier_delay_excuses_nothing_later() {
        let start = now();
        take(start);
        lose_core(Duration::from_millis(8));
        forget_old(start);
        assert_eq!(take(start), Duration::ZERO);
    }
}
