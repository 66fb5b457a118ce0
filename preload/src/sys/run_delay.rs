//! How long a thread has been kept from its core.

use std::cell::Cell;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::{Instant, kernel};

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    cpu_time: Duration,
    sleeps: u64,
}

thread_local!(static LAST: Cell<Option<Reading>> = const { Cell::new(None) });

/// The time for which the calling thread could have run but did not, since it last asked. Zero if it
/// has also slept, since the two cannot be told apart. It takes two system calls.
#[cold]
pub fn since_last_asked(now: Instant) -> Duration {
    let new = kernel::voluntary_switches().map(|sleeps| Reading {
        at: now,
        cpu_time: clock_gettime(ClockId::ThreadCPUTime)
            .try_into()
            .unwrap_or_default(),
        sleeps,
    });
    match (LAST.replace(new), new) {
        (Some(old), Some(new)) if old.sleeps == new.sleeps && old.cpu_time <= new.cpu_time => {
            (now.saturating_duration_since(old.at)).saturating_sub(new.cpu_time - old.cpu_time)
        }
        _ => Duration::ZERO,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::now;

    #[test]
    fn sleep_is_not_counted() {
        since_last_asked(now());
        kernel::sleep(Duration::from_millis(20));
        assert_eq!(since_last_asked(now()), Duration::ZERO);
    }
}
