//! Header prediction: the next segment in order, on a connection where nothing is amiss.
//!
//! Each function takes the segment, or says that it did not and leaves it to `on_segment`.

use std::io::IoSliceMut;

use branches::{likely, unlikely};

use super::Connection;
use crate::shared::Shared;
use crate::wire::{Plain, Timestamp};
use crate::{Instant, State};

impl Connection {
    /// Puts the payload in the receive buffer.
    #[inline(always)]
    pub fn on_predicted(&mut self, shared: &mut Shared, now: Instant, segment: Plain) -> bool {
        let Some((stamp, payload)) = self.predict(segment, 0) else {
            return false;
        };
        let len = payload.len() as u32;
        // Bytes that were stored do not count as received until RCV.NXT moves, so giving up is
        // safe.
        if len > 0 && self.rx.store_next(shared, payload) < len {
            return false;
        }
        self.accept_stored(shared, now, segment, stamp, len);
        true
    }

    /// The same for a segment whose last bytes are `missing`. `fetch` gets the start of the payload,
    /// and the room for all of it.
    pub fn on_predicted_head(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        (segment, missing): (Plain, usize),
        fetch: impl FnOnce(&[u8], &mut [IoSliceMut]) -> bool,
    ) -> bool {
        let Some((stamp, payload)) = self.predict(segment, missing) else {
            return false;
        };
        let len = payload.len() + missing;
        let is_stored = self.rx.fill_next(shared, len, |room| fetch(payload, room));
        if is_stored {
            self.accept_stored(shared, now, segment, stamp, len as u32);
        }
        is_stored
    }

    /// Puts the payload in the program's buffer, as if it had been stored and read. There must be no
    /// unread bytes.
    #[inline(always)]
    pub fn read_predicted(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        segment: Plain,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let (stamp, payload) = self.body(segment)?;
        let len = payload.len() as u32;
        if unlikely(!(1..=buffer.len()).contains(&payload.len()))
            || unlikely(!self.is_expected(segment, stamp, len))
        {
            return None;
        }
        self.accept_header(shared, now, segment, stamp);
        self.accept_payload(shared, now, stamp, len);
        self.acknowledge_reading(shared, now);
        self.after_reading(shared, now, len);
        shared.counters.frames_in += 1;
        buffer[..payload.len()].copy_from_slice(payload);
        Some(payload.len())
    }

    /// The timestamp and payload, if the segment is as expected.
    #[inline(always)]
    fn predict<'a>(&self, segment: Plain<'a>, missing: usize) -> Option<(Timestamp, &'a [u8])> {
        let (stamp, payload) = self.body(segment)?;
        let len = (payload.len() + missing) as u32;
        self.is_expected(segment, stamp, len)
            .then_some((stamp, payload))
    }

    #[inline(always)]
    fn body<'a>(&self, segment: Plain<'a>) -> Option<(Timestamp, &'a [u8])> {
        segment.body(Timestamp {
            value: self.recent_timestamp,
            echo: 0,
        })
    }

    #[inline(always)]
    fn is_expected(&self, segment: Plain, stamp: Timestamp, len: u32) -> bool {
        let ack = segment.ack();
        let may_be_duplicate =
            || len == 0 && ack == self.tx.unacknowledged && !self.board.is_empty();
        likely(self.state == State::Established)
            && likely(!self.loss.slow_path)
            && likely(segment.seq() == self.rx.next)
            && likely(ack.within(self.tx.unacknowledged, self.tx.next))
            && likely(stamp.value.wrapping_sub(self.recent_timestamp) as i32 >= 0)
            && likely(self.rx.next + len <= self.rx.edge)
            && likely(self.rx.reassembly.is_empty())
            && !may_be_duplicate()
    }

    #[inline(always)]
    fn accept_stored(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        segment: Plain,
        stamp: Timestamp,
        len: u32,
    ) {
        self.accept_header(shared, now, segment, stamp);
        if len > 0 {
            self.rx.unread += len;
            self.accept_payload(shared, now, stamp, len);
            self.wake_reader(shared);
        }
    }

    #[inline(always)]
    fn accept_header(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        segment: Plain,
        stamp: Timestamp,
    ) {
        let ack = segment.ack();
        self.totals.segments_in = self.totals.segments_in.wrapping_add(1);
        if self.rx.acknowledged == self.rx.next {
            self.recent_timestamp = stamp.value;
        }
        self.on_window(now, self.rx.next, ack, segment.window());
        if ack != self.tx.unacknowledged {
            self.on_fast_path_ack(shared, now, ack);
        }
        self.after_ack(shared);
    }

    #[inline(always)]
    fn accept_payload(&mut self, shared: &mut Shared, now: Instant, stamp: Timestamp, len: u32) {
        if unlikely(len >= self.rx.mss) {
            self.on_large_segment(shared, now, len, stamp.echo);
        }
        self.count_received(len);
        self.acknowledge_data(shared, now, len);
    }
}
