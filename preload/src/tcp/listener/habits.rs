//! How a worker accepts, which decides when its waiting clients go to a sibling.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::sys::Instant;

/// How long a client waits before it is offered to siblings that may be idle. A worker that serves
/// one client at a time will not be back soon; an event loop often is.
const OFFERED_IF_SERIAL: Duration = Duration::from_millis(2);
const OFFERED: Duration = Duration::from_millis(8);
/// How long it waits before it is passed on however busy they are.
const UNACCEPTED: Duration = Duration::from_millis(20);

/// A connection that brings this many frames repays its take-over.
const BUSY_FRAMES: u64 = 32;

/// How many more short connections than long ones show that the slices would do again. A long one
/// counts four times.
const SHORT_ENOUGH: u8 = 32;

/// These are estimates, so a lost update does no harm.
pub struct Habits {
    /// The number of the connection that it accepted last.
    last: AtomicI32,
    /// It has accepted a connection while the one before was open.
    is_concurrent: AtomicBool,
    /// A bit for each of its last eight connections, set if it passed clients on before the next.
    recent: AtomicU8,
    /// A thread waits in `accept` or `poll`, and needs only its turn on a core.
    is_awaited: AtomicBool,
    /// How many frames the lanes had taken when it last accepted from the kernel.
    frames: AtomicU64,
    /// When it took its present connection, if the kernel was dividing the clients. Else zero.
    serving_since: AtomicU64,
    shortness: AtomicU8,
}

impl Habits {
    pub fn new() -> Self {
        Self {
            last: AtomicI32::new(-1),
            is_concurrent: AtomicBool::new(false),
            recent: AtomicU8::new(0),
            is_awaited: AtomicBool::new(false),
            frames: AtomicU64::new(0),
            serving_since: AtomicU64::new(0),
            shortness: AtomicU8::new(0),
        }
    }

    #[inline]
    pub fn note_accepted(&self, fd: impl FnOnce() -> RawFd, is_socket: impl FnOnce(RawFd) -> bool) {
        self.recent.store(self.recent.load(Relaxed) << 1, Relaxed);
        self.is_awaited.store(false, Relaxed);
        if !self.is_concurrent.load(Relaxed) {
            let new = fd();
            let old = self.last.swap(new, Relaxed);
            self.is_concurrent
                .fetch_or(old != new && is_socket(old), Relaxed);
        }
    }

    #[inline]
    pub fn note_waiting(&self) {
        self.is_awaited.store(true, Relaxed);
    }

    /// For a connection from the kernel: whether the worker serves one client at a time, and its last
    /// one was busy. `frames` counts what the lanes have taken.
    pub fn expects_busy_client(&self, frames: impl FnOnce() -> u64) -> bool {
        !self.is_concurrent.load(Relaxed) && {
            let now = frames();
            now >= self.frames.swap(now, Relaxed) + BUSY_FRAMES
        }
    }

    /// Notes a connection that the kernel chose this worker for.
    pub fn note_balanced(&self, now: Instant) {
        self.serving_since.store(now.as_nanos(), Relaxed);
    }

    /// At each call of `accept`: whether such connections have become too short to keep a client waiting.
    #[inline]
    pub fn has_become_quick(&self, now: Instant) -> bool {
        let since = self.serving_since.load(Relaxed);
        if since == 0 {
            return false;
        }
        self.serving_since.store(0, Relaxed);
        let shortness = match now < Instant::from_nanos(since) + OFFERED_IF_SERIAL {
            true => self.shortness.load(Relaxed) + 1,
            false => self.shortness.load(Relaxed).saturating_sub(4),
        };
        self.shortness.store(shortness % SHORT_ENOUGH, Relaxed);
        shortness == SHORT_ENOUGH
    }

    /// True if it serves one client at a time, and passes others on during half of them.
    pub fn note_passed(&self) -> bool {
        let is_habit = (self.recent.fetch_or(1, Relaxed) | 1).count_ones() >= 4;
        if is_habit {
            self.recent.store(1, Relaxed);
        }
        is_habit && !self.is_concurrent.load(Relaxed)
    }

    /// How long clients must have waited to be passed on now, and how many may go. The worker last
    /// called `accept` `away` ago. `is_drained` says whether all that was passed has been taken.
    ///
    /// Passing is dear, and helps only if a sibling is idle. So an event loop offers one client, and
    /// the rest once that one has been taken.
    pub fn terms(&self, away: Duration, is_drained: impl FnOnce() -> bool) -> (Duration, usize) {
        let has_offered = self.recent.load(Relaxed) & 1 != 0;
        let (wait, most) = match self.is_concurrent.load(Relaxed) {
            false => (OFFERED_IF_SERIAL, usize::MAX),
            true if has_offered || away >= UNACCEPTED => (OFFERED, usize::MAX),
            true => (OFFERED, 1),
        };
        match away >= wait && !self.is_awaited.load(Relaxed) && is_drained() {
            true => (wait, most),
            false => (UNACCEPTED, usize::MAX),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the kernel comes to divide the clients of a worker that accepts on these numbers,
    /// and passes clients on after every `nth`.
    fn is_balanced(numbers: impl Iterator<Item = RawFd>, nth: usize) -> bool {
        let habits = Habits::new();
        numbers.take(100).enumerate().any(|(index, fd)| {
            habits.note_accepted(|| fd, |old| old >= 0);
            index % nth == 0 && habits.note_passed()
        })
    }

    #[test]
    fn only_a_serial_worker_that_often_passes_clients_on_gives_up_the_slices() {
        assert!(is_balanced(std::iter::repeat(5), 2));
        assert!(!is_balanced(std::iter::repeat(5), 3));
        assert!(!is_balanced(5.., 1));
    }

    #[test]
    fn the_slices_return_once_nearly_all_connections_are_short() {
        let returns = |every_long: u64| {
            let (habits, start) = (Habits::new(), Instant::from_nanos(1));
            (1..1000).any(|index| {
                habits.note_balanced(start);
                let millis = if index % every_long == 0 { 10 } else { 1 };
                habits.has_become_quick(start + Duration::from_millis(millis))
            })
        };
        assert!(returns(10) && !returns(5));
    }

    #[test]
    fn a_client_goes_early_only_if_the_worker_is_away_and_a_sibling_may_be_idle() {
        let (habits, millis) = (Habits::new(), Duration::from_millis);
        assert_eq!(habits.terms(millis(3), || true), (millis(2), usize::MAX));
        assert_eq!(habits.terms(millis(3), || false).0, UNACCEPTED);
        habits.note_waiting();
        assert_eq!(habits.terms(millis(3), || true).0, UNACCEPTED);
        (5..7).for_each(|fd| habits.note_accepted(|| fd, |old| old >= 0));
        assert_eq!(habits.terms(millis(3), || true).0, UNACCEPTED);
        assert_eq!(habits.terms(millis(9), || true), (millis(8), 1));
        habits.note_passed();
        assert_eq!(habits.terms(millis(9), || true), (millis(8), usize::MAX));
    }
}
