//! Judging an incoming segment (RFC 9293, 3.10.7.4; RFC 5961; PAWS of RFC 7323).

use super::{Connection, Due};
use crate::sequence::Span;
use crate::shared::Shared;
use crate::wire::{Flags, Segment};
use crate::{Instant, State};

/// Linux's `tcp_invalid_ratelimit`. It is per connection, so it tells nothing about another.
const INVALID_INTERVAL: u32 = 500_000;
/// RFC 7323, 5.5: after 24 days of silence the peer's clock may have wrapped.
const TIMESTAMP_LIFETIME_NANOS: u64 = 24 * 86_400 * 1_000_000_000;

impl Connection {
    /// `room` says whether the accept queue, if there is one, can take the connection.
    pub fn on_segment(&mut self, shared: &mut Shared, now: Instant, segment: &Segment, room: bool) {
        self.totals.segments_in = self.totals.segments_in.wrapping_add(1);
        if self.state == State::SynReceived {
            self.on_segment_in_syn_received(shared, now, segment, room);
        } else if self.state == State::SynSent {
            self.on_segment_in_syn_sent(shared, now, segment);
        } else if self.validate(shared, now, segment) {
            self.on_valid_segment(shared, now, segment);
        }
    }

    /// The checks before the ACK field's. Deals with a segment that fails them.
    pub(super) fn validate(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        segment: &Segment,
    ) -> bool {
        if segment.has(Flags::RST) {
            // A peer that has sent its FIN may reset with the FIN's number.
            let after_fin = self.rx.fin && segment.seq + 1 == self.rx.next;

            if segment.seq == self.rx.next || after_fin {
                self.on_reset(shared);
            } else if segment.seq.within(self.rx.next, self.rx.limit_of_window()) {
                self.challenge(shared, now);
            }
        } else if segment.has(Flags::SYN) {
            self.challenge(shared, now);
        } else if self.is_outdated(now, segment) {
            shared.counters.paws_rejected += 1;
            self.answer_unacceptable(shared, now, segment);
        } else if !self.is_in_window(segment) {
            self.answer_unacceptable(shared, now, segment);
        } else {
            return segment.has(Flags::ACK);
        }
        false
    }

    fn is_in_window(&self, segment: &Segment) -> bool {
        let earliest = self.rx.acknowledged - (segment.end() - segment.seq);
        segment.seq.within(earliest, self.rx.limit_of_window())
    }

    /// PAWS. Like Linux, it forgives one tick, which mere reordering produces.
    fn is_outdated(&self, now: Instant, segment: &Segment) -> bool {
        let stamp = segment.timestamp.filter(|_| self.extensions.timestamps);
        let silence = now.as_nanos().saturating_sub(self.last_heard.as_nanos());
        stamp.is_some_and(|stamp| self.recent_timestamp.wrapping_sub(stamp.value) as i32 > 1)
            && silence < TIMESTAMP_LIFETIME_NANOS
            && self.recent_timestamp != 0
    }

    pub(super) fn on_valid_segment(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        segment: &Segment,
    ) {
        // RFC 5961, 5.2.
        let reach = self.totals.bytes_acknowledged + u64::from(self.tx.inherited) + 1;
        let reach = reach.min(self.tx.max_window.max(1).into()) as u32;
        if !segment
            .ack
            .within(self.tx.unacknowledged - reach, self.tx.next)
        {
            return self.challenge(shared, now);
        }
        // RFC 7323, 4.3.
        if let Some(stamp) = segment
            .timestamp
            .filter(|_| segment.seq <= self.rx.acknowledged)
            && self.recent_timestamp.wrapping_sub(stamp.value) != 1
        {
            self.recent_timestamp = stamp.value;
        }
        if segment.ack >= self.tx.unacknowledged {
            self.on_ack(shared, now, segment);
            self.on_fin_acknowledged(shared);
        }
        if !matches!(self.state, State::Closed | State::TimeWait) {
            self.on_data(shared, now, segment);
        }
    }

    fn answer_unacceptable(&mut self, shared: &mut Shared, now: Instant, segment: &Segment) {
        let span = Span::new(segment.seq, segment.end());
        if span.len() > 0 {
            if span.start < self.rx.next {
                self.report_duplicate(Span::new(span.start, span.end.min(self.rx.next)));
            }
            self.enter_quick_ack();
            self.owe(shared, Due::REPORT);
        } else if self.may_answer_invalid(now) {
            self.owe(shared, Due::ACK);
        }
    }

    fn challenge(&mut self, shared: &mut Shared, now: Instant) {
        if self.may_answer_invalid(now) {
            shared.counters.challenge_acks += 1;
            self.owe(shared, Due::ACK);
        }
    }

    /// Limits the answers to segments without data, so that two ends cannot loop.
    pub(super) fn may_answer_invalid(&mut self, now: Instant) -> bool {
        let allowed = now >= self.quiet_until;
        if allowed {
            self.quiet_until = now.plus_micros(INVALID_INTERVAL);
        }
        allowed
    }
}
