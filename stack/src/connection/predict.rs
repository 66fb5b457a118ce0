//! Header prediction: the next segment in order, on a connection where nothing is amiss.

use super::Connection;
use crate::shared::Shared;
use crate::wire::{Plain, Timestamp};
use crate::{Instant, State};

impl Connection {
    /// Takes the segment, or says that it did not and leaves it to [`on_segment`](Self::on_segment).
    #[inline(always)]
    pub fn on_predicted(&mut self, shared: &mut Shared, now: Instant, segment: Plain) -> bool {
        let absent = Timestamp {
            value: self.recent_timestamp,
            echo: 0,
        };
        let Some((stamp, payload)) = segment.body(absent) else {
            return false;
        };
        let (len, ack) = (payload.len() as u32, segment.ack());
        let may_be_duplicate = len == 0 && ack == self.tx.unacknowledged && !self.board.is_empty();
        let predicted = self.state == State::Established
            && !self.loss.slow_path
            && segment.seq() == self.rx.next
            && ack.within(self.tx.unacknowledged, self.tx.next)
            && stamp.value.wrapping_sub(self.recent_timestamp) as i32 >= 0
            && self.rx.next + len <= self.rx.edge
            && self.rx.reassembly.is_empty();
        if !predicted || may_be_duplicate {
            return false;
        }
        // Bytes that were stored do not count as received until RCV.NXT moves, so giving up is
        // safe.
        if len > 0 && self.rx.store_next(shared, payload) < len {
            return false;
        }

        self.totals.segments_in = self.totals.segments_in.wrapping_add(1);
        if self.rx.acknowledged == self.rx.next {
            self.recent_timestamp = stamp.value;
        }
        self.on_window(now, self.rx.next, ack, segment.window());
        if ack != self.tx.unacknowledged {
            self.on_fast_path_ack(shared, now, ack);
        }
        self.after_ack(shared);
        if len > 0 {
            if len >= self.rx.mss {
                self.on_large_segment(shared, now, len, stamp.echo);
            }
            self.advance_receiver(len);
            self.acknowledge_data(shared, now, len);
            self.wake_reader(shared);
        }
        true
    }
}
