//! The tail-loss probe (RFC 8985, 7): provokes an ACK long before the timeout would.

use super::{Connection, Due};
use crate::recovery::MIN_RTO;
use crate::sequence::{Seq, Span};
use crate::shared::Shared;
use crate::{Instant, Phase};

/// Linux's allowance for scheduling delays, in microseconds.
const SLACK: u32 = 2_000;

#[derive(Clone, Copy, Debug)]
pub struct TailProbe {
    /// SND.NXT after it.
    end: Seq,
    resent: bool,
}

impl Connection {
    #[inline(always)]
    pub(super) fn may_probe_tail(&self) -> bool {
        self.extensions.sack && self.loss.phase < Phase::Recovery && self.loss.probe.is_none()
    }

    /// 7.2. The retransmission deadline must be set; this schedules whichever comes first.
    #[inline(always)]
    pub(super) fn arm_tail_probe(&mut self, shared: &mut Shared, now: Instant) {
        if !self.may_probe_tail() {
            self.deadlines.tail_probe = Instant::NEVER;
            return self.schedule(shared, self.deadlines.retransmit);
        }
        // The ACK of a lone segment may be delayed.
        let slack = if self.board.outstanding == 1 {
            MIN_RTO
        } else {
            SLACK
        };
        let wait = match self.rtt.smoothed() {
            0 => self.rtt.rto(),
            rtt => 2 * rtt + slack,
        };
        self.deadlines.tail_probe = now.plus_micros(wait).min(self.deadlines.retransmit);
        self.schedule(shared, self.deadlines.tail_probe);
    }

    pub(super) fn on_tail_probe_timeout(&mut self, shared: &mut Shared, now: Instant) {
        self.owe(shared, Due::TAIL_PROBE);
        self.arm_retransmit(shared, now, self.rtt.backed_off(self.loss.backoff));
    }

    pub(super) fn on_tail_probe_sent(&mut self, shared: &mut Shared, resent: bool) {
        shared.counters.tail_loss_probes += 1;
        let end = self.tx.next;
        self.loss.probe = Some(TailProbe { end, resent });
        self.loss.slow_path = true;
        self.deadlines.tail_probe = Instant::NEVER;
    }

    /// 7.4: a probe that repaired a loss is a congestion event all the same.
    pub(super) fn judge_tail_probe(&mut self, duplicate: Option<Span>, bare_repeat: bool) {
        let ack = self.tx.unacknowledged;
        let Some(probe) = self.loss.probe.filter(|probe| ack >= probe.end) else {
            return;
        };
        if !probe.resent || bare_repeat || duplicate.is_some_and(|block| block.end == probe.end) {
            self.loss.probe = None;
        } else if ack > probe.end {
            self.loss.probe = None;
            if self.loss.phase == Phase::Open {
                self.begin_reduction(Phase::Open);
                self.window.size = self.window.threshold;
                self.loss.history.make().undo = None;
            }
        }
    }
}
