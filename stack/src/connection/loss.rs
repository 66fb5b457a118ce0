//! The sender's phases: entering, running, leaving and undoing a reduction of the window.

use super::Connection;
use super::forward_rto::ForwardRto;
use super::tail_probe::TailProbe;
use crate::congestion::Prr;
use crate::lazy::Lazy;
use crate::recovery::{Delivery, Rack, SackHistory, Undo};
use crate::sequence::{Seq, Span};
use crate::shared::Shared;
use crate::wire::{Flags, Segment};
use crate::{Instant, Phase};

const DUPLICATE_THRESHOLD: u32 = 3;

pub struct Loss {
    pub phase: Phase,
    /// Loss recovery has work pending, or a record's end waits, so no fast path may be taken.
    pub slow_path: bool,
    /// Timeouts since the last progress, and since the last RTT sample.
    pub timeouts: u8,
    pub backoff: u8,
    /// The next new data carries CWR.
    pub announce_reduction: bool,
    /// When the wait for an ACK began.
    pub since: Instant,
    /// SND.NXT when the phase began.
    pub recover: Seq,
    /// Without SACK: duplicate ACKs, each of which stands for a segment that has arrived.
    pub duplicates: u32,
    pub probe: Option<TailProbe>,
    pub forward_rto: ForwardRto,
    pub history: Lazy<History>,
}

/// What only a connection that has met loss, reordering or congestion needs.
#[derive(Default)]
pub struct History {
    pub prr: Prr,
    rack: Rack,
    pub undo: Option<Undo>,
    sacks: SackHistory,
}

impl Loss {
    pub fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Open,
            slow_path: false,
            timeouts: 0,
            backoff: 0,
            announce_reduction: false,
            since: now,
            recover: Seq::default(),
            duplicates: 0,
            probe: None,
            forward_rto: ForwardRto::Off,
            history: Lazy::default(),
        }
    }
}

impl Connection {
    #[inline(always)]
    pub(super) fn in_flight(&self) -> u32 {
        self.board.in_flight().saturating_sub(self.loss.duplicates)
    }

    fn flight(&self) -> Span {
        Span::new(self.tx.unacknowledged, self.tx.next)
    }

    #[inline(never)]
    pub(super) fn on_slow_path_ack(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        segment: &Segment,
        same_window: bool,
    ) {
        let advances = segment.ack != self.tx.unacknowledged;
        let (delivery, duplicate) = self.account(shared, now, segment);
        let any_resent = delivery.resent_at.is_some();
        let sample = delivery.timed.filter(|_| !any_resent);
        let sample = sample.map(|at| now.micros_since(at));
        if advances {
            let echoed = || self.rtt_if_echoed(now, segment, delivery.resent_at?);
            self.on_progress(now, sample.or_else(echoed));
        } else if let Some(micros) = sample {
            self.rtt.sample(now, micros);
        }
        let repeats = !advances && same_window && segment.end() == segment.seq;
        let delivered = if self.extensions.sack {
            delivery.segments
        } else {
            self.count_duplicates(delivery.segments, advances, repeats)
        };

        let echo = segment.timestamp.filter(|_| self.extensions.timestamps);
        let echo = echo.map(|stamp| stamp.echo).filter(|&echo| echo != 0);
        let recovering = self.loss.phase >= Phase::Recovery;
        let needless = self.loss.history.make().undo.as_mut().is_some_and(|undo| {
            duplicate.is_some_and(|block| undo.on_duplicate(block))
                || (recovering && undo.nothing_was_resent() && self.board.lost == 0)
                || (advances && any_resent && undo.on_resent_acknowledged(echo))
        });
        let telling = advances || repeats || delivered > 0;
        if (telling && self.judge_timeout(advances, any_resent)) || needless {
            self.undo(shared);
        }
        self.leave_phase();
        self.judge_tail_probe(duplicate, repeats && segment.options.is_empty());
        if segment.has(Flags::ECE) && self.extensions.ecn && self.loss.phase == Phase::Open {
            shared.counters.ecn_reductions += 1;
            self.begin_reduction(Phase::WindowReduced);
            self.loss.history.make().undo = None;
        }

        let lost = self.board.lost;
        let look_again = self.detect_losses(shared, now, advances);
        match self.loss.phase {
            // A gap may yet prove a loss, and growth now would soften the reduction.
            Phase::Open if !advances && !self.loss.history.make().rack.reordering_seen => {}
            Phase::Open | Phase::Loss => self.grow_window(shared, now, delivered, sample),
            _ if delivered == 0 && self.board.lost == lost => {}
            _ => self.pace_reduction(delivered, advances && self.board.lost == lost),
        }
        if advances {
            self.restart_loss_timers(shared, now);
        }
        self.after_detection(shared, look_again);
    }

    /// Applies the ACK and its SACK blocks to the scoreboard.
    fn account(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        segment: &Segment,
    ) -> (Delivery, Option<Span>) {
        let least = u64::from(self.rtt.min().saturating_sub(1)) * 1000;
        let mut delivery = Delivery {
            too_recent: Instant::from_nanos(now.as_nanos().saturating_sub(least)),
            ..Delivery::default()
        };
        self.board.acknowledge(segment.ack, &mut delivery);
        self.release_acknowledged(shared, segment.ack);
        if !self.extensions.sack {
            return (delivery, None);
        }
        let (flight, blocks) = (self.flight(), segment.sack_blocks());
        let duplicate =
            self.loss
                .history
                .make()
                .sacks
                .apply(&mut self.board, flight, blocks, &mut delivery);
        self.loss.history.make().rack.on_delivery(now, &delivery);
        if duplicate.is_some() && self.loss.probe.is_none() {
            self.loss.history.make().rack.on_duplicate(flight);
        }
        (delivery, duplicate)
    }

    /// Without SACK: returns the segments that this ACK shows to have arrived.
    fn count_duplicates(&mut self, acknowledged: u32, advances: bool, repeats: bool) -> u32 {
        let before = self.loss.duplicates;
        let counted = before.min(acknowledged.saturating_sub(1));
        let after = match self.loss.phase {
            Phase::Loss => 0,
            Phase::Recovery if advances => before - counted,
            _ if advances => 0,
            _ => before + u32::from(repeats),
        };
        self.loss.duplicates = after.min(self.board.outstanding.saturating_sub(1));
        acknowledged - counted + self.loss.duplicates.saturating_sub(before)
    }

    fn detect_losses(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        advanced: bool,
    ) -> Option<Instant> {
        let recovering = self.loss.phase >= Phase::Recovery;
        let (lost, mut look_again) = (self.board.lost, None);
        if self.extensions.sack {
            look_again =
                self.loss
                    .history
                    .make()
                    .rack
                    .detect(now, &mut self.board, &self.rtt, recovering);
        } else {
            // NewReno (RFC 6582).
            let partial = advanced && self.tx.unacknowledged < self.loss.recover;
            let enough = self.loss.duplicates >= DUPLICATE_THRESHOLD;
            if if recovering { partial } else { enough } {
                self.board.lose_first();
            }
        }
        if self.board.lost > lost && !recovering {
            shared.counters.recoveries += 1;
            if self.loss.phase == Phase::Open {
                self.remember_for_undo();
                self.begin_reduction(Phase::Recovery);
            }
            (self.loss.phase, self.loss.recover) = (Phase::Recovery, self.tx.next);
            self.loss.probe = None;
        }
        look_again
    }

    fn after_detection(&mut self, shared: &mut Shared, look_again: Option<Instant>) {
        self.deadlines.reorder = look_again.unwrap_or(Instant::NEVER);
        self.schedule(shared, self.deadlines.reorder);
        if !self.may_probe_tail() {
            self.deadlines.tail_probe = Instant::NEVER;
        }
        if self.board.lost > 0 {
            self.want_transmit(shared);
        }
        let loss = &mut self.loss;
        loss.slow_path = loss.phase != Phase::Open
            || loss.duplicates > 0
            || loss.probe.is_some()
            || !self.board.is_orderly()
            || self.tx.record_ends.get().is_some();
    }

    pub(super) fn on_reorder_timeout(&mut self, shared: &mut Shared, now: Instant) {
        let lost = self.board.lost;
        let look_again = self.detect_losses(shared, now, false);
        if self.board.lost > lost && self.loss.phase == Phase::Recovery {
            self.pace_reduction(1, false);
        }
        self.after_detection(shared, look_again);
    }

    pub(super) fn remember_for_undo(&mut self) {
        let (window, resent) = (&self.window, self.board.first_was_resent());
        let start = self.tx.unacknowledged;
        self.loss.history.make().undo =
            Some(Undo::new(window.size, window.threshold, start, resent));
    }

    pub(super) fn begin_reduction(&mut self, phase: Phase) {
        self.window.reduce();
        self.loss.history.make().prr = Prr::new(self.window.size);
        self.loss.announce_reduction = self.extensions.ecn;
        (self.loss.phase, self.loss.recover) = (phase, self.tx.next);
    }

    fn pace_reduction(&mut self, delivered: u32, safe: bool) {
        let (threshold, in_flight) = (self.window.threshold, self.in_flight());
        self.window.size = self
            .loss
            .history
            .make()
            .prr
            .window(threshold, in_flight, delivered, safe);
    }

    fn leave_phase(&mut self) {
        let (loss, ack) = (&mut self.loss, self.tx.unacknowledged);
        let over = match loss.phase {
            Phase::Open => false,
            // ECE stays on until the peer has seen CWR, which travels beyond `recover`.
            Phase::WindowReduced => ack > loss.recover,
            _ if self.extensions.sack || self.board.is_empty() => ack >= loss.recover,
            // Needless retransmissions still bring duplicates (RFC 6582, 4).
            _ => ack > loss.recover,
        };
        if over {
            if loss.phase != Phase::Loss {
                self.window.size = self.window.threshold;
                self.window.used_at = None;
            }
            if loss.phase != Phase::WindowReduced {
                loss.history.make().rack.on_recovered();
            }
            (loss.phase, loss.duplicates) = (Phase::Open, 0);
            loss.forward_rto = ForwardRto::Off;
        }
    }

    fn undo(&mut self, shared: &mut Shared) {
        let Some(undo) = self.loss.history.make().undo.take() else {
            return;
        };
        shared.counters.undos += 1;
        self.window.size = self.window.size.max(undo.window);
        self.window.threshold = self.window.threshold.max(undo.threshold);
        self.loss.history.make().rack.reordering_seen |= self.loss.phase != Phase::Loss;
        self.board.unmark_lost();
        self.loss.history.make().rack.reopen(self.tx.unacknowledged);
        (self.loss.phase, self.loss.duplicates) = (Phase::Open, 0);
        self.loss.forward_rto = ForwardRto::Off;
    }
}
