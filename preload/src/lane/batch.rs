//! When output may wait for the end of one turn of a busy event loop.
//!
//! Several writes to a connection then share a segment, and all segments share a doorbell. But
//! only the program's next call can send them in time; failing that, the service thread does,
//! milliseconds later. So a loop must first show that it keeps coming back, and loses that credit if it
//! does not. Time that it spends waiting for a core does not count, since all its clients then wait anyway.

use std::time::Duration;

use crate::sys::Instant;

/// How long a batch collects output. Any longer, and the peer runs out of work.
const PERIOD: Duration = Duration::from_micros(50);
/// A batch that leaves in time earns one credit. A late one loses one for each of these, which is
/// therefore the most that lateness adds to the average batch.
const CREDIT: Duration = Duration::from_micros(2);
/// Enough to bear an interrupt.
const MOST_CREDIT: i32 = 256;
const FIRST_CREDIT: i32 = -16;
const LEAST_CREDIT: i32 = -1024;
/// Few waits for a core are this long. An open turn keeps other threads from sending directly.
const ABANDONED: Duration = Duration::from_millis(100);
/// A thread that needs this many more batches than its turn has events is polling its sockets itself.
const SPARE_RENEWALS: usize = 64;

pub struct Batch {
    /// Names the thread whose turn it is. Zero between turns.
    owner: usize,
    deadline: Instant,
    /// There has been output since the last batch left, whether or not it was held.
    has_output: bool,
    /// Nothing is held while this is negative.
    credit: i32,
    renewals_left: usize,
}

impl Batch {
    pub(super) fn new() -> Self {
        Self {
            owner: 0,
            deadline: Instant::default(),
            has_output: false,
            credit: FIRST_CREDIT,
            renewals_left: 0,
        }
    }

    /// Whether a turn is under way, so that output may be waiting.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.owner != 0
    }

    pub(super) fn open(&mut self, owner: usize, now: Instant, events: usize) {
        (self.owner, self.deadline) = (owner, now + PERIOD);
        self.renewals_left = events + SPARE_RENEWALS;
    }

    /// Opens another batch in the same turn, unless that has gone on for too long.
    pub(super) fn renew(&mut self, owner: usize, now: Instant) {
        if self.renewals_left > 0 {
            (self.owner, self.deadline) = (owner, now + PERIOD);
            self.renewals_left -= 1;
        }
    }

    pub(super) fn is_owned_by(&self, thread: usize) -> bool {
        self.owner == thread
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        now >= self.deadline
    }

    pub(super) fn is_abandoned(&self, now: Instant) -> bool {
        now >= self.deadline + ABANDONED
    }

    /// Notes output before the deadline. True if it is to wait.
    pub(super) fn add(&mut self) -> bool {
        self.has_output = true;
        self.credit >= 0
    }

    /// The caller sends all output. True if it came in time. `run_delay` gives the time that the
    /// owner has lately waited for a core.
    pub(super) fn close(&mut self, now: Instant, run_delay: impl FnOnce() -> Duration) -> bool {
        let mut overrun = now.saturating_duration_since(self.deadline);
        if overrun >= PERIOD {
            overrun = overrun.saturating_sub(run_delay());
        }
        let is_prompt = overrun < PERIOD;
        self.owner = 0;
        if std::mem::take(&mut self.has_output) {
            let lost = (overrun.as_micros() / CREDIT.as_micros()).min(i16::MAX as u128) as i32;
            let change = if is_prompt { 1 } else { -lost };
            self.credit = (self.credit + change).clamp(LEAST_CREDIT, MOST_CREDIT);
        }
        is_prompt
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For turns that write once and come back after these many microseconds: how many were held.
    fn held(batch: &mut Batch, absences: &[u64]) -> usize {
        held_when_delayed(batch, absences, Duration::ZERO)
    }

    fn held_when_delayed(batch: &mut Batch, absences: &[u64], run_delay: Duration) -> usize {
        let start = Instant::from_nanos(1);
        let turn = |&&absence: &&u64| {
            batch.open(1, start, 2);
            let holds = batch.add();
            batch.close(start + Duration::from_micros(absence), || run_delay);
            holds
        };
        absences.iter().filter(turn).count()
    }

    fn trusted() -> Batch {
        let mut batch = Batch::new();
        assert_eq!(held(&mut batch, &[10; 1016]), 1000);
        batch
    }

    #[test]
    fn a_loop_that_writes_and_turns_away_is_never_held() {
        let turns = [10, 10, 10, 2000].repeat(100);
        assert_eq!(held(&mut Batch::new(), &turns), 0);
    }

    #[test]
    fn an_interrupt_does_not_end_the_batching() {
        let turns = [&[200][..], &[60; 99]].concat().repeat(10);
        assert_eq!(held(&mut trusted(), &turns), 1000);
    }

    #[test]
    fn losing_the_core_does_not_end_it_but_work_of_the_loops_own_does() {
        let held = |absence| {
            let turns = [&[absence][..], &[60; 49]].concat().repeat(10);
            held_when_delayed(&mut trusted(), &turns, Duration::from_millis(3))
        };
        assert_eq!((held(3050), held(5050)), (500, 1));
    }

    #[test]
    fn one_long_absence_ends_it_until_the_loop_has_made_up_for_it() {
        let mut batch = trusted();
        assert_eq!(held(&mut batch, &[2050, 10, 10]), 1);
        assert_eq!(held(&mut batch, &[10; 1000]), 1000 - (1000 - 256 - 2));
    }

    #[test]
    fn a_turn_that_never_asks_for_events_again_ends() {
        let (mut batch, now) = (trusted(), Instant::from_nanos(1));
        batch.open(1, now, 2);
        let goes_on = |_: &u32| {
            batch.close(now, Duration::default);
            batch.renew(1, now);
            batch.is_open()
        };
        assert_eq!((0..1000).take_while(goes_on).count(), 2 + 64);
    }

    #[test]
    fn a_stopped_process_does_not_lose_it_for_ever() {
        let mut batch = trusted();
        held(&mut batch, &[3_600_000_000]);
        assert_eq!(held(&mut batch, &[10; 1025]), 1);
    }
}
