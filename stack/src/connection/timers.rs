//! A connection's deadlines, behind its one timer in the wheel.
//!
//! Putting a deadline off or cancelling it is a plain store: the wheel's timer then fires early,
//! finds nothing due, and is set for the earliest deadline that is left.

use branches::unlikely;

use super::Connection;
use crate::lazy::Lazy;
use crate::shared::Shared;
use crate::{Instant, Phase, State};

/// After this much silence, a connection gives back the lists that traffic made it grow, and then
/// what it has learnt about congestion.
const TRIM_AFTER: u32 = 100_000;
const FORGET_AFTER: u32 = 5_000_000;

pub struct Deadlines {
    /// When the wheel's timer fires.
    scheduled: Instant,
    /// The handshake's, retransmission or persist timer.
    pub retransmit: Instant,
    pub tail_probe: Instant,
    pub reorder: Instant,
    pub ack: Instant,
    /// Keepalive, or an orphan's wait for the peer's FIN.
    pub idle: Instant,
    /// When a writer that found no buffer memory should try again.
    pub memory: Instant,
}

impl Default for Deadlines {
    fn default() -> Self {
        Self {
            scheduled: Instant::NEVER,
            retransmit: Instant::NEVER,
            tail_probe: Instant::NEVER,
            reorder: Instant::NEVER,
            ack: Instant::NEVER,
            idle: Instant::NEVER,
            memory: Instant::NEVER,
        }
    }
}

/// Stops the timer if it is due, and says so.
fn expire(deadline: &mut Instant, now: Instant) -> bool {
    let due = *deadline <= now;
    if due {
        *deadline = Instant::NEVER;
    }
    due
}

impl Connection {
    /// Makes sure that `on_timer` runs by `deadline`.
    #[inline(always)]
    pub(super) fn schedule(&mut self, shared: &mut Shared, deadline: Instant) {
        if unlikely(deadline < self.deadlines.scheduled) {
            self.deadlines.scheduled = deadline;
            shared.timers.set(self.index, deadline);
            shared.note_deadline(deadline);
        }
    }

    pub fn on_timer(&mut self, shared: &mut Shared, now: Instant) {
        self.deadlines.scheduled = Instant::NEVER;
        if expire(&mut self.deadlines.ack, now) {
            self.on_ack_timeout(shared);
        }
        if expire(&mut self.deadlines.memory, now) {
            self.wake_writer(shared);
        }
        if expire(&mut self.deadlines.reorder, now) {
            self.on_reorder_timeout(shared, now);
        }
        if expire(&mut self.deadlines.tail_probe, now) {
            self.on_tail_probe_timeout(shared, now);
        }
        if expire(&mut self.deadlines.retransmit, now) {
            if self.state.is_connecting() {
                self.on_handshake_timeout(shared, now);
            } else if self.board.is_empty() {
                self.on_persist_timeout(shared, now);
            } else {
                self.on_retransmit_timeout(shared, now);
            }
        }
        if expire(&mut self.deadlines.idle, now) {
            self.on_idle_timeout(shared, now);
        }
        if self.state == State::Closed {
            return;
        }
        let all = &self.deadlines;
        let others = [all.tail_probe, all.reorder, all.ack, all.idle, all.memory];
        let mut next = others.into_iter().fold(all.retransmit, Instant::min);
        if self.has_grown() {
            next = next.min(self.trim(now));
        }
        self.schedule(shared, next);
    }

    /// For a connection that may have no other timer running.
    pub(super) fn schedule_trim(&mut self, shared: &mut Shared, now: Instant) {
        self.schedule(shared, now.plus_micros(TRIM_AFTER));
    }

    fn has_learnt(&self) -> bool {
        self.loss.history.get().is_some() || self.window.has_grown()
    }

    fn has_grown(&self) -> bool {
        let buffers = self.tx.pages.has_grown() || self.rx.pages.has_grown();
        buffers || self.board.has_grown() || self.rx.reassembly.has_grown() || self.has_learnt()
    }

    /// Frees what a connection that has been idle this long does not need, and says when to look
    /// again.
    fn trim(&mut self, now: Instant) -> Instant {
        let silence = now.micros_since(self.last_heard);
        if silence < TRIM_AFTER {
            return self.last_heard.plus_micros(TRIM_AFTER);
        }
        self.board.shrink();
        self.tx.pages.shrink();
        self.rx.pages.shrink();
        self.rx.reassembly.shrink();
        if silence < FORGET_AFTER && self.has_learnt() {
            return self.last_heard.plus_micros(FORGET_AFTER);
        }
        if self.board.is_empty() && self.loss.phase == Phase::Open {
            self.loss.history = Lazy::default();
            self.window.shrink();
        }
        Instant::NEVER
    }
}
