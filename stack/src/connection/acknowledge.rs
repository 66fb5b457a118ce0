//! Taking in the ACK and window fields.

use branches::{likely, unlikely};

use super::Connection;
use crate::congestion::Progress;
use crate::recovery::MAX_RTO;
use crate::sequence::Seq;
use crate::shared::Shared;
use crate::wire::{Flags, Segment};
use crate::{Fin, Instant};

impl Connection {
    /// For SND.UNA <= SEG.ACK <= SND.NXT.
    pub(super) fn on_ack(&mut self, shared: &mut Shared, now: Instant, segment: &Segment) {
        let old_window = self.tx.window;
        self.on_window(now, segment.seq, segment.ack, segment.window);
        let fast_path =
            !self.loss.slow_path && segment.options.is_empty() && !segment.has(Flags::ECE);
        if fast_path && segment.ack != self.tx.unacknowledged {
            self.on_fast_path_ack(shared, now, segment.ack);
        } else if !fast_path || (!self.board.is_empty() && segment.end() == segment.seq) {
            self.on_slow_path_ack(shared, now, segment, self.tx.window == old_window);
        }
        if old_window == 0 && self.tx.window > 0 && self.loss.timeouts > 0 {
            self.on_window_restored(shared, now);
        }
        self.after_ack(shared);
    }

    /// Notes that the peer is alive, and takes its window unless that is an old one.
    #[inline(always)]
    pub(super) fn on_window(&mut self, now: Instant, seq: Seq, ack: Seq, window: u16) {
        let window = u32::from(window) << self.extensions.scale.send;
        let tx = &mut self.tx;
        if ack != tx.unacknowledged
            || seq > tx.window_seq
            || (seq == tx.window_seq && (window > tx.window || window == 0))
        {
            tx.window_seq = seq;
            self.set_send_window(window);
        }
        self.last_heard = now;
        self.probes = 0;
        self.soft_failure = None;
    }

    /// SND.UNA advances, and there is no sign of loss.
    #[inline(always)]
    pub(super) fn on_fast_path_ack(&mut self, shared: &mut Shared, now: Instant, ack: Seq) {
        let (delivered, sent_at) = if likely(ack == self.tx.next) {
            self.board.acknowledge_all()
        } else {
            self.board.acknowledge_orderly(ack)
        };
        self.release_acknowledged(shared, ack);
        if likely(self.window.used_at.is_none() && self.rtt.is_fresh(now)) {
            self.on_progress(now, None);
        } else {
            self.measure_and_grow(shared, now, delivered, sent_at);
        }
        self.restart_loss_timers(shared, now);
    }

    #[inline(never)]
    fn measure_and_grow(
        &mut self,
        shared: &Shared,
        now: Instant,
        delivered: u32,
        sent_at: Instant,
    ) {
        let sample = Some(now.micros_since(sent_at));
        self.on_progress(now, sample);
        if self.window.used_at.is_some() {
            self.grow_window(shared, now, delivered, sample);
        }
    }

    #[inline(always)]
    pub(super) fn after_ack(&mut self, shared: &mut Shared) {
        if unlikely(self.tx.wants_room) {
            self.wake_writer(shared);
        }
        if unlikely(self.tx.unsent > 0 || self.tx.fin == Fin::Queued) {
            self.tx.more = false;
            self.want_transmit(shared);
        }
    }

    #[inline(always)]
    pub(super) fn set_send_window(&mut self, window: u32) {
        self.tx.window = window;
        if unlikely(window > self.tx.max_window) {
            self.tx.max_window = window;
            self.size_segments();
        }
    }

    #[inline(always)]
    pub(super) fn release_acknowledged(&mut self, shared: &mut Shared, ack: Seq) {
        let tx = &mut self.tx;
        let len = ack - std::mem::replace(&mut tx.unacknowledged, ack);
        if likely(len >= tx.buffered) {
            self.totals.bytes_acknowledged += u64::from(std::mem::take(&mut tx.buffered));
            tx.runt_end = None;
            tx.pages.clear(&mut shared.pool);
        } else {
            self.release_part(shared, len);
        }
    }

    #[inline(never)]
    fn release_part(&mut self, shared: &mut Shared, len: u32) {
        let tx = &mut self.tx;
        tx.buffered -= len;
        self.totals.bytes_acknowledged += u64::from(len);
        tx.pages.advance(&mut shared.pool, len as usize);
        tx.runt_end = tx.runt_end.filter(|&end| end > tx.unacknowledged);
    }

    /// SND.UNA has advanced. By Karn's rule, only a sample ends the back-off.
    #[inline(always)]
    pub(super) fn on_progress(&mut self, now: Instant, sample: Option<u32>) {
        self.loss.timeouts = 0;
        self.loss.since = now;
        if let Some(micros) = sample {
            self.rtt.sample(now, micros);
            self.loss.backoff = 0;
        }
    }

    /// The round trip of what was last sent at `sent_at`, if this is the answer to that.
    ///
    /// After lost ACKs the peer echoes an earlier transmission, which may be many seconds old.
    pub(super) fn rtt_if_echoed(
        &self,
        now: Instant,
        segment: &Segment,
        sent_at: Instant,
    ) -> Option<u32> {
        let stamp = segment.timestamp.filter(|_| self.extensions.timestamps)?;
        (stamp.echo == self.clock(sent_at)).then(|| now.micros_since(sent_at))
    }

    /// The round trip by an echoed timestamp, rounded up to a tick.
    pub(super) fn rtt_since(&self, now: Instant, echo: u32) -> Option<u32> {
        let ticks = self.clock(now).wrapping_sub(echo);
        let usable = self.extensions.timestamps && echo != 0 && ticks <= MAX_RTO / 1000;
        usable.then(|| ticks.max(1) * 1000)
    }

    #[inline(never)]
    pub(super) fn grow_window(
        &mut self,
        shared: &Shared,
        now: Instant,
        delivered: u32,
        sample: Option<u32>,
    ) {
        self.window.grow(&Progress {
            now,
            delivered,
            ack: self.tx.unacknowledged,
            send_next: self.tx.next,
            sample,
            min_rtt: self.rtt.min(),
        });
        self.size_send_buffer(shared);
    }
}
