//! When a busy event loop may leave the kernel's members of its set unasked.
//!
//! A listener or a timer would otherwise cost a system call on each turn. Their events are not
//! lost, only reported by a later call.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::sys::Instant;

/// Empty answers in a row, after which the kernel's members count as quiet.
const STREAK: u32 = 64;
/// How long a further empty answer then holds.
const PERIOD: Duration = Duration::from_micros(50);

/// Threads that race here cause at worst one check more or less.
#[derive(Default)]
pub struct KernelChecks {
    streak: AtomicU32,
    due: AtomicU64,
}

impl KernelChecks {
    #[inline]
    pub fn may_skip(&self, now: impl FnOnce() -> Instant) -> bool {
        self.streak.load(Relaxed) >= STREAK && now().as_nanos() < self.due.load(Relaxed)
    }

    pub fn note_empty(&self, now: impl FnOnce() -> Instant) {
        let streak = self.streak.load(Relaxed).saturating_add(1);
        self.streak.store(streak, Relaxed);
        if streak >= STREAK {
            self.due.store((now() + PERIOD).as_nanos(), Relaxed);
        }
    }

    /// The kernel had an event, or its members have changed.
    pub fn note_activity(&self) {
        self.streak.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quiet_kernel_is_skipped_and_only_for_a_while() {
        let (checks, start) = (KernelChecks::default(), Instant::from_nanos(1));
        for _ in 0..STREAK {
            assert!(!checks.may_skip(|| start));
            checks.note_empty(|| start);
        }
        assert!(checks.may_skip(|| start + PERIOD / 2));
        assert!(!checks.may_skip(|| start + PERIOD));
        checks.note_activity();
        assert!(!checks.may_skip(|| start));
    }
}
