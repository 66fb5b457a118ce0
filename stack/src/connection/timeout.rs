//! The retransmission timeout (RFC 6298, 5), and when to give up (RFC 9293, 3.8.3; RFC 5482).

use super::{Connection, Due};
use crate::recovery::{MAX_RTO, MIN_RTO};
use crate::shared::Shared;
use crate::{Failure, Instant, Phase, State};

/// What Linux's `tcp_orphan_retries` of zero stands for.
const ORPHAN_RETRIES: u8 = 8;
/// Linux's `tcp_stream_is_thin` and `TCP_THIN_LINEAR_RETRIES`.
const THICK_SEGMENTS: u32 = 4;
const LINEAR_TIMEOUTS: u8 = 6;

/// How long `retries` take from the least timeout: Linux's meaning of `tcp_retries2`.
fn time_for_retries(retries: u8) -> std::time::Duration {
    let waits =
        (0..=retries).map(|retry| (u64::from(MIN_RTO) << retry.min(16)).min(MAX_RTO.into()));
    std::time::Duration::from_micros(waits.sum())
}

impl Connection {
    #[inline(always)]
    pub(super) fn arm_retransmit(&mut self, shared: &mut Shared, now: Instant, micros: u32) {
        self.deadlines.retransmit = now.plus_micros(micros);
        self.schedule(shared, self.deadlines.retransmit);
    }

    /// After SND.UNA has advanced, or the first data has left.
    #[inline(always)]
    pub(super) fn restart_loss_timers(&mut self, shared: &mut Shared, now: Instant) {
        if self.board.is_empty() {
            self.deadlines.retransmit = Instant::NEVER;
            self.deadlines.tail_probe = Instant::NEVER;
        } else {
            self.deadlines.retransmit = now.plus_micros(self.rtt.backed_off(self.loss.backoff));
            self.arm_tail_probe(shared, now);
        }
    }

    /// When `TCP_USER_TIMEOUT` ends a wait that began at `since`.
    pub(super) fn user_deadline(&self, since: Instant) -> Instant {
        let timeout = self
            .options
            .user_timeout()
            .filter(|timeout| !timeout.is_zero());
        timeout.map_or(Instant::NEVER, |timeout| since + timeout)
    }

    pub(super) fn on_retransmit_timeout(&mut self, shared: &mut Shared, now: Instant) {
        let retries = if self.is_orphan() {
            ORPHAN_RETRIES
        } else {
            shared.defaults.retries
        };
        // A peer that took its window back is alive for as long as it answers.
        let probing = self.tx.window == 0 && !self.is_orphan();
        let since = if probing {
            self.last_heard.max(self.loss.since)
        } else {
            self.loss.since
        };
        let user_deadline = self.user_deadline(self.loss.since);
        let give_up = match user_deadline {
            Instant::NEVER => since + time_for_retries(retries),
            deadline => deadline,
        };
        if now >= give_up && (self.loss.timeouts > 0 || give_up == user_deadline) {
            return self.time_out(shared);
        }

        shared.counters.timeouts += 1;
        self.begin_forward_rto();
        let first = self.loss.timeouts == 0;
        if self.loss.phase == Phase::Open {
            self.remember_for_undo();
        }
        if self.loss.phase == Phase::Open || (self.loss.phase == Phase::Loss && first) {
            self.begin_reduction(Phase::Loss);
        }
        self.window.collapse();
        self.board.lose_all();
        let loss = &mut self.loss;
        (loss.phase, loss.recover) = (Phase::Loss, self.tx.next);
        (loss.slow_path, loss.duplicates, loss.probe) = (true, 0, None);
        loss.timeouts = loss.timeouts.saturating_add(1);
        self.loss.backoff = match self.times_out_linearly() {
            true => 0,
            false => self.loss.backoff.saturating_add(1),
        };
        self.due -= Due::TAIL_PROBE;
        self.deadlines.tail_probe = Instant::NEVER;
        self.deadlines.reorder = Instant::NEVER;
        self.suspect_black_hole(shared, now);
        self.want_transmit(shared);
        let wait = self.rtt.backed_off(self.loss.backoff);
        self.arm_retransmit(shared, now, wait.min(give_up.micros_since(now).max(1)));
    }

    /// A thin stream has too little in flight for a fast retransmit, so Linux lets it retry without
    /// backing off.
    fn times_out_linearly(&self) -> bool {
        self.options.extra.thin_linear_timeouts
            && self.state == State::Established
            && self.board.outstanding < THICK_SEGMENTS
            && self.loss.timeouts <= LINEAR_TIMEOUTS
    }

    /// The timeouts so far only probed a window that the peer had taken back, and count no longer.
    pub(super) fn on_window_restored(&mut self, shared: &mut Shared, now: Instant) {
        self.on_progress(now, None);
        self.loss.backoff = 0;
        self.board.lose_all();
        self.restart_loss_timers(shared, now);
        self.want_transmit(shared);
    }

    pub(super) fn time_out(&mut self, shared: &mut Shared) {
        shared.counters.timed_out += 1;
        self.end(shared, Some(self.soft_failure.unwrap_or(Failure::TimedOut)));
    }
}
