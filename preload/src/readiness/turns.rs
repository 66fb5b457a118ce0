//! Where busy threads outnumber the cores, those that wait take turns by yielding. That costs one
//! context switch for each message, where sleeping and being woken by a poller costs two.
//!
//! But a yield forfeits a time slice to any thread that does not yield too, and only a thread that
//! is woken gets to interrupt another. So when turns are slow in coming, the whole process stops
//! taking them: briefly at first, and in the end for so long that trying again costs next to nothing.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use warmwire_stack::Instant;

use crate::sys::{self, kernel};

/// A turn that takes this long to come is a setback.
const SLOW: Duration = Duration::from_millis(1);
/// It takes this many prompt turns to make up for one.
const WEIGHT: u32 = 32;
/// Interrupts or a hypervisor may cause this many close together. One more starts a pause.
const BEARABLE: u32 = 2;
/// A pause lasts this many times as long as the setbacks did, up to a limit. The next is one step
/// longer if it comes before this one's length has passed again.
const PAUSES: [u32; 4] = [2, 8, 32, 128];
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A thread asks for its scheduling policy once in this many turns.
const POLICY_PERIOD: u32 = 256;

/// It is only a hint, so a forked child may as well keep it, and threads may race for it.
static PAUSE: Pause = Pause::new();

/// The process's last pause. Times are in nanoseconds.
struct Pause {
    ends: AtomicU64,
    /// Setbacks until then show that its cause is still there.
    watched_until: AtomicU64,
    step: AtomicUsize,
}

impl Pause {
    const fn new() -> Self {
        Self {
            ends: AtomicU64::new(0),
            watched_until: AtomicU64::new(0),
            step: AtomicUsize::new(0),
        }
    }

    fn holds(&self, now: Instant) -> bool {
        now.as_nanos() < self.ends.load(Relaxed)
    }

    /// Starts one, for setbacks that have `lost` so much time.
    fn start(&self, now: Instant, lost: Duration) {
        // Other threads have met the same setbacks.
        if self.holds(now) {
            return;
        }
        let began = now.as_nanos().saturating_sub(lost.as_nanos() as u64);
        let step = match began < self.watched_until.load(Relaxed) {
            true => (self.step.load(Relaxed) + 1).min(PAUSES.len() - 1),
            false => 0,
        };
        let length = (lost * PAUSES[step]).min(LONGEST_PAUSE);
        self.step.store(step, Relaxed);
        self.ends.store((now + length).as_nanos(), Relaxed);
        (self.watched_until).store((now + 2 * length).as_nanos(), Relaxed);
    }
}

/// How one thread's turns have gone. Only that thread uses it.
pub struct Turns {
    taken: AtomicU32,
    /// Prompt turns still owed for setbacks, and the nanoseconds that those took.
    debt: AtomicU32,
    lost: AtomicU64,
}

impl Turns {
    pub const fn new() -> Self {
        Self {
            taken: AtomicU32::new(0),
            debt: AtomicU32::new(0),
            lost: AtomicU64::new(0),
        }
    }

    /// Lets the other threads have their turns. False if the caller should sleep instead.
    pub fn take(&self, before: Instant) -> bool {
        let taken = self.taken.load(Relaxed);
        // Under `SCHED_DEADLINE`, a yield gives up the rest of the period.
        if PAUSE.holds(before) || (taken.is_multiple_of(POLICY_PERIOD) && kernel::has_deadlines()) {
            return false;
        }
        self.taken.store(taken.wrapping_add(1), Relaxed);
        rustix::thread::sched_yield();
        let now = sys::now();
        if let Some(lost) = self.note(now.saturating_duration_since(before)) {
            PAUSE.start(now, lost);
        }
        true
    }

    /// Notes how long a turn took to come. If a pause is due, gives the time that was lost.
    fn note(&self, delay: Duration) -> Option<Duration> {
        let debt = self.debt.load(Relaxed);
        if delay < SLOW {
            self.debt.store(debt.saturating_sub(1), Relaxed);
            return None;
        }
        let earlier = if debt > 0 { self.lost.load(Relaxed) } else { 0 };
        let lost = Duration::from_nanos(earlier) + delay;
        let pauses = debt + WEIGHT > BEARABLE * WEIGHT;
        self.debt
            .store(if pauses { 0 } else { debt + WEIGHT }, Relaxed);
        self.lost.store(lost.as_nanos() as u64, Relaxed);
        pauses.then_some(lost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pauses in milliseconds, after turns that took these many microseconds to come.
    fn pauses(delays: &[u64]) -> Vec<u128> {
        let (turns, pause, mut now) = (Turns::new(), Pause::new(), Instant::from_nanos(1));
        let take = |&delay| {
            let delay = Duration::from_micros(delay);
            now += delay;
            pause.start(now, turns.note(delay)?);
            let began = std::mem::replace(&mut now, Instant::from_nanos(pause.ends.load(Relaxed)));
            Some(now.saturating_duration_since(began).as_millis())
        };
        delays.iter().filter_map(take).collect()
    }

    #[test]
    fn scattered_setbacks_cause_no_pause() {
        let round = [&[5000, 5000][..], &[80; 64]].concat();
        assert_eq!(pauses(&round.repeat(100)), []);
    }

    #[test]
    fn a_run_of_setbacks_causes_a_pause_in_proportion() {
        assert_eq!(pauses(&[1000, 2000, 3000]), [12]);
    }

    #[test]
    fn pauses_grow_only_while_their_cause_lasts() {
        let (setbacks, calm) = ([1000; 15], [80; 10_000]);
        let delays = [&setbacks[..], &calm, &setbacks[..3]].concat();
        assert_eq!(pauses(&delays), [6, 24, 96, 384, 384, 6]);
    }

    #[test]
    fn a_few_prompt_turns_do_not_hide_the_setbacks() {
        assert_eq!(pauses(&[1000, 80, 80, 80].repeat(3)), [6]);
    }

    #[test]
    fn a_stopped_process_does_not_pause_for_ever() {
        assert_eq!(pauses(&[1000, 1000, 3_600_000_000]), [10_000]);
    }
}
