//! When to acknowledge data (RFC 5681, 4.2), with Linux's quick and ping-pong modes.
//!
//! Where Linux would acknowledge a small segment at once, the ACK is *held*: it leaves with the
//! program's answer, when the program is about to wait, or after a millisecond.

use branches::unlikely;

use super::{Connection, Due};
use crate::Instant;
use crate::shared::Shared;

/// Linux's `TCP_DELACK_MIN`, in microseconds.
const DELAY: u32 = 40_000;
const HOLD: u32 = 1_000;
/// Segments acknowledged one by one at the start and after trouble, to help slow start along.
const QUICK_ACKS: u8 = 16;

pub struct DelayedAck {
    quick: u8,
    /// The program answers what it receives, so its data will carry the ACK.
    pub ping_pong: bool,
    pub held: bool,
    /// Without SACK: further duplicate ACKs to send, one for each segment beyond a gap.
    pub duplicates: u8,
}

impl Default for DelayedAck {
    fn default() -> Self {
        Self {
            quick: QUICK_ACKS,
            ping_pong: false,
            held: false,
            duplicates: 0,
        }
    }
}

impl Connection {
    /// `len` bytes have arrived in order.
    #[inline(always)]
    pub(super) fn acknowledge_data(&mut self, shared: &mut Shared, now: Instant, len: u32) {
        if unlikely(now > self.rx.last_data.plus_micros(self.rtt.rto())) {
            self.ack.quick = QUICK_ACKS;
        }
        self.rx.last_data = now;
        // The second test keeps a small window from stalling the peer.
        let pending = self.rx.next - self.rx.acknowledged;
        if unlikely(pending > self.rx.mss || 2 * pending > self.rx.offered) {
            self.ack.quick = self.ack.quick.saturating_sub(1);
            self.owe(shared, Due::ACK);
        } else if unlikely(!self.ack.ping_pong) && self.ack.quick > 0 {
            self.ack.quick -= 1;
            // `rx.mss` would call any first message above 536 bytes a full segment.
            if len < self.tx.mss {
                self.hold_ack(shared, now);
            } else {
                self.owe(shared, Due::ACK);
            }
        } else if self.deadlines.ack == Instant::NEVER {
            self.deadlines.ack = now.plus_micros(DELAY);
            self.schedule(shared, self.deadlines.ack);
        }
    }

    /// The program has read everything. A peer that uses Nagle's rule may be waiting for the ACK.
    #[inline(always)]
    pub(super) fn acknowledge_reading(&mut self, shared: &mut Shared, now: Instant) {
        let pending = self.rx.next - self.rx.acknowledged;
        if unlikely(!self.ack.ping_pong) && pending > 0 && pending < self.rx.mss {
            self.hold_ack(shared, now);
        }
    }

    pub(super) fn hold_ack(&mut self, shared: &mut Shared, now: Instant) {
        if !std::mem::replace(&mut self.ack.held, true) {
            shared.held.push(self.index);
            shared.held_until = shared.held_until.min(now.plus_micros(HOLD));
            shared.note_deadline(shared.held_until);
        }
    }

    pub fn release_ack(&mut self, shared: &mut Shared) {
        if std::mem::take(&mut self.ack.held) {
            self.owe(shared, Due::ACK);
        }
    }

    pub(super) fn enter_quick_ack(&mut self) {
        (self.ack.quick, self.ack.ping_pong) = (QUICK_ACKS, false);
    }

    #[inline(always)]
    pub(super) fn notice_answer(&mut self, now: Instant) {
        if unlikely(!self.ack.ping_pong) {
            let prompt = now < self.rx.last_data.plus_micros(DELAY);
            self.ack.ping_pong = prompt && self.totals.bytes_received > 0;
        }
    }

    pub(super) fn on_ack_timeout(&mut self, shared: &mut Shared) {
        self.ack.ping_pong = false;
        self.owe(shared, Due::ACK);
    }

    pub fn quick_ack(&self) -> bool {
        !self.ack.ping_pong
    }

    pub fn set_quick_ack(&mut self, shared: &mut Shared, quick: bool) {
        self.ack.ping_pong = !quick;
        if quick && (self.ack.held || self.deadlines.ack != Instant::NEVER) {
            self.owe(shared, Due::ACK);
        }
    }
}
