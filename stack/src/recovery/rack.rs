//! RACK (RFC 8985): a segment is lost if one sent sufficiently later has arrived.

use super::scoreboard::Status;
use super::{Delivery, Rtt, Scoreboard};
use crate::Instant;
use crate::sequence::{Seq, Span};

const DUPLICATE_THRESHOLD: u32 = 3;
/// Recoveries for which a widened reordering window lasts.
const PERSISTENCE: u8 = 16;

#[derive(Default)]
pub struct Rack {
    /// The time and end of the latest transmission that has arrived.
    newest: (Instant, Seq),
    /// Its round trip, in microseconds.
    rtt: u32,
    /// First transmissions below this have been checked for loss. Invalid once outside the flight.
    judged: Seq,
    /// The window was last widened when this was SND.NXT.
    widened_at: Seq,
    extra_quarters: u8,
    persistence: u8,
    pub reordering_seen: bool,
}

impl Rack {
    /// 6.2, steps 2 and 3.
    pub fn on_delivery(&mut self, now: Instant, delivery: &Delivery) {
        self.reordering_seen |= delivery.reordered;
        if let Some(newest) = delivery.newest {
            self.rtt = now.micros_since(newest.0);
            if newest > self.newest {
                self.newest = newest;
            }
        }
    }

    /// 6.2, step 4: a D-SACK widens the window, once in a round trip.
    pub fn on_duplicate(&mut self, flight: Span) {
        if !self.widened_at.within(flight.start, flight.end) || self.extra_quarters == 0 {
            self.widened_at = flight.end;
            self.extra_quarters = self.extra_quarters.saturating_add(1);
        }
        self.persistence = PERSISTENCE;
    }

    pub fn on_recovered(&mut self) {
        self.persistence = self.persistence.saturating_sub(1);
        if self.persistence == 0 {
            self.extra_quarters = 0;
        }
    }

    /// Has the next loss detection check the whole flight again.
    pub fn reopen(&mut self, unacknowledged: Seq) {
        self.judged = unacknowledged;
    }

    fn window(&self, board: &Scoreboard, rtt: &Rtt, recovering: bool) -> u32 {
        if !self.reordering_seen && (recovering || board.sacked >= DUPLICATE_THRESHOLD) {
            return 0;
        }
        let quarters = u32::from(self.extra_quarters) + 1;
        (rtt.min() / 4).saturating_mul(quarters).min(rtt.smoothed())
    }

    /// 6.2, step 5: marks what is lost, and says when to look again.
    ///
    /// First transmissions and retransmissions are each in order of time, so each walk stops at
    /// the first record that is not lost, and no record is visited twice.
    pub fn detect(
        &mut self,
        now: Instant,
        board: &mut Scoreboard,
        rtt: &Rtt,
        recovering: bool,
    ) -> Option<Instant> {
        let flight = Span::new(
            board.records.front()?.span.start,
            board.records.back()?.span.end,
        );
        let loss_delay = self.rtt.saturating_add(self.window(board, rtt, recovering));
        let newest = self.newest;
        let mut again = None;
        let mut mark_if_lost = |board: &mut Scoreboard, index: usize| {
            let record = board.records[index];
            let overtaken = (record.sent_at, record.span.end) < newest;
            let deadline = record.sent_at.plus_micros(loss_delay);
            if overtaken && deadline <= now {
                board.set_status(index, Status::Lost);
                return true;
            }
            if overtaken {
                again = Some(deadline.min(again.unwrap_or(deadline)));
            }
            false
        };

        if !self.judged.within(flight.start, flight.end) {
            self.judged = flight.start;
        }
        for index in board.find(self.judged)..board.records.len() {
            let record = board.records[index];
            if record.status == Status::InFlight && !record.resent && !mark_if_lost(board, index) {
                break;
            }
            self.judged = record.span.end;
        }
        'resends: while let Some(&(span, sent_at)) =
            board.resends.get().and_then(|resends| resends.front())
        {
            for index in board.find(span.start)..board.find(span.end) {
                let record = board.records[index];
                let live = record.status == Status::InFlight && record.sent_at == sent_at;
                if live && !mark_if_lost(board, index) {
                    break 'resends;
                }
            }
            board.resends.make().pop_front();
        }
        again
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recovery::SackHistory;

    #[test]
    fn an_overtaken_segment_is_lost_after_a_quarter_of_a_round_trip() {
        let at = |micros| Instant::default().plus_micros(micros);
        let (mut board, mut rack, mut rtt) =
            (Scoreboard::default(), Rack::default(), Rtt::default());
        let flight = Span::new(Seq(0), Seq(300));
        rtt.sample(at(0), 1000);
        board.push(at(0), flight, 3, 100, false);
        let mut delivery = Delivery::default();
        let blocks = std::iter::once(Span::new(Seq(100), Seq(200)));
        SackHistory::default().apply(&mut board, flight, blocks, &mut delivery);
        rack.on_delivery(at(1000), &delivery);

        assert_eq!(
            rack.detect(at(1000), &mut board, &rtt, false),
            Some(at(1250))
        );
        assert_eq!(board.lost, 0);
        assert_eq!(rack.detect(at(1250), &mut board, &rtt, false), None);
        assert_eq!((board.lost, board.first_lost()), (1, Some(Seq(0))));
    }
}
