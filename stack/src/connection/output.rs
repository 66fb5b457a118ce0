//! Choosing the next segment to send.

use branches::unlikely;

use super::forward_rto::ForwardRto;
use super::{Connection, Due};
use crate::congestion::INITIAL_WINDOW;
use crate::sequence::{Seq, Span};
use crate::shared::Shared;
use crate::wire::{Flags, HEADROOM};
use crate::{Fin, Instant, Phase, Transmit};

/// The longest frame whose lengths fit the IP header and that Linux's drivers take whole.
const LARGEST_FRAME: usize = 65_535;

/// A run of the send buffer to put in one frame.
#[derive(Clone, Copy)]
pub struct Piece {
    pub start: Seq,
    pub len: u32,
    pub flags: Flags,
    pub new: bool,
}

impl Connection {
    /// Whether another call of `transmit` could have anything to do.
    #[inline(always)]
    pub fn has_more(&self) -> bool {
        self.tx.unsent | self.board.lost != 0 || !self.due.is_empty() || self.tx.fin == Fin::Queued
    }

    /// Whether all there is to send is one small segment, and nothing stands in its way.
    #[inline(always)]
    pub fn has_small_message(&self, now: Instant, space: usize) -> bool {
        self.transmitting && self.is_way_clear(now, self.tx.unsent, self.tx.buffered, space)
    }

    /// The same, were `unsent` bytes to end a send buffer of `buffered`.
    #[inline(always)]
    pub(super) fn is_way_clear(
        &self,
        now: Instant,
        unsent: u32,
        buffered: u32,
        space: usize,
    ) -> bool {
        let tx = &self.tx;
        (1..tx.mss).contains(&unsent)
            && (self.due - Due::ACK).is_empty()
            && !self.loss.slow_path
            && tx.fin == Fin::None
            && self.path.given.next_hop.is_some()
            && !self.holds_runt()
            && buffered <= tx.window
            // Beyond half of the window, its use must be noted.
            && self.board.outstanding < self.window.size / 2
            && unsent as usize + HEADROOM <= space
            && (self.window.size <= INITIAL_WINDOW || !self.has_idled(now))
    }

    #[inline(always)]
    pub fn transmit_small_message(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        frame: &mut [u8],
    ) -> Option<Transmit> {
        let piece = self.commit(shared, now, self.tx.unsent, 1, false);
        self.write_data(shared, now, frame, piece)
    }

    #[inline(always)]
    fn has_idled(&self, now: Instant) -> bool {
        now > self.tx.last_sent.plus_micros(self.rtt.rto()) && self.board.is_empty()
    }

    /// `frame` must have `HEADROOM`.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        frame: &mut [u8],
    ) -> Option<Transmit> {
        if self.path.given.next_hop.is_none() {
            if self.tx.unsent > 0 || self.tx.fin == Fin::Queued {
                self.on_stall(shared, now);
            }
            return None;
        }
        let piece = if (self.due - Due::ACK).is_empty() && self.board.lost == 0 {
            self.next_new(shared, now, frame.len(), false)
        } else if self.due.intersects(Due::SYN | Due::REPORT | Due::PROBE) {
            return Some(self.write_without_data(shared, now, frame.first_chunk_mut()?));
        } else {
            self.next_unusual(shared, now, frame.len())
        };
        match piece {
            Some(piece) => self.write_data(shared, now, frame, piece),
            None if self.due.is_empty() => None,
            None => Some(self.write_without_data(shared, now, frame.first_chunk_mut()?)),
        }
    }

    #[inline(never)]
    fn next_unusual(&mut self, shared: &mut Shared, now: Instant, space: usize) -> Option<Piece> {
        let due = self.due;
        self.due -= Due::TAIL_PROBE | Due::RUNT;
        if self.loss.forward_rto == ForwardRto::Testing {
            return self.next_new(shared, now, space, false);
        }
        if self.board.lost > 0 {
            let room = self.window.size.saturating_sub(self.in_flight());
            let start = self.board.first_lost().filter(|_| room > 0)?;
            // The first segment goes even into a window that was taken back, as a probe.
            let usable = (self.tx.unacknowledged + self.tx.window).beyond(start);
            let room = room.min(usable.div_ceil(self.tx.mss));
            let allowed = room > 0 || start == self.tx.unacknowledged;
            return allowed.then(|| self.resend(shared, now, start, room.max(1), space));
        }
        if due.contains(Due::TAIL_PROBE) && !self.board.is_empty() && self.may_probe_tail() {
            let new = self.next_new(shared, now, space, true);
            let piece = new.or_else(|| {
                let start = self.board.isolate_last()?;
                Some(self.resend(shared, now, start, 1, space))
            })?;
            self.on_tail_probe_sent(shared, new.is_none());
            return Some(piece);
        }
        let forced = due.contains(Due::RUNT) && self.board.is_empty();
        self.next_new(shared, now, space, forced)
    }

    /// The payload of up to `segments` segments that fits one frame.
    #[inline(always)]
    fn burst(&self, shared: &Shared, segments: u32, space: usize) -> u32 {
        let (mss, header) = (self.tx.mss, self.header_len());
        let Some(largest) = shared.offloads.segmentation.filter(|_| segments > 1) else {
            return mss.min((space - header).min(LARGEST_FRAME) as u32);
        };
        let fitting = space.min(largest).min(LARGEST_FRAME).saturating_sub(header) as u32 / mss;
        // Two frames or more in a window keep ACKs coming if one is lost.
        let segments = segments.min(fitting).min(self.window.size / 2).max(1);
        (segments * mss).min((space - header).min(LARGEST_FRAME) as u32)
    }

    #[inline(always)]
    fn header_len(&self) -> usize {
        self.path.template.header_len(self.extensions.timestamps)
    }

    /// New data, if the windows and Nagle's rule allow. A `forced` segment heeds only the peer's.
    #[inline(always)]
    fn next_new(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        space: usize,
        forced: bool,
    ) -> Option<Piece> {
        let (unsent, closing) = (self.tx.unsent, self.tx.fin == Fin::Queued);
        if unsent == 0 && !closing {
            return None;
        }
        if self.has_idled(now) {
            self.restart_after_idle(shared, now);
        }
        let room = if forced {
            1
        } else {
            self.window.size.saturating_sub(self.in_flight())
        };
        if room == 0 {
            self.window.note_full(self.tx.next);
            return None;
        }
        let usable = (self.tx.unacknowledged + self.tx.window).beyond(self.tx.next);
        let (len, segments) = self.size_new(shared, now, room, usable, space, forced)?;
        let fin = closing && len == unsent && usable > len;
        let mut piece = self.commit(shared, now, len, segments, fin);
        if segments >= room {
            self.window.note_full(self.tx.next);
        } else {
            self.window.note_use(self.tx.next, self.board.outstanding);
        }
        if self.loss.phase != Phase::Open {
            self.loss.history.make().prr.on_sent(segments);
        }
        let ends_record = self.tx.pass_record_end();
        (piece.flags).set(Flags::PSH, ends_record || (len == unsent && len > 0));
        Some(piece)
    }

    /// Takes the next `len` bytes for a frame.
    #[inline(always)]
    fn commit(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        len: u32,
        segments: u32,
        fin: bool,
    ) -> Piece {
        let piece = self.next_piece(len, fin);
        self.count_sent(shared, now, len, segments, fin);
        piece
    }

    #[inline(always)]
    pub(super) fn next_piece(&mut self, len: u32, fin: bool) -> Piece {
        let mut flags = Flags::PSH;
        flags.set(Flags::FIN, fin);
        if unlikely(self.loss.announce_reduction) && len > 0 {
            self.loss.announce_reduction = false;
            flags |= Flags::CWR;
        }
        Piece {
            start: self.tx.next,
            len,
            flags,
            new: true,
        }
    }

    /// Accounts for the next `len` bytes as sent.
    #[inline(always)]
    pub(super) fn count_sent(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        len: u32,
        segments: u32,
        fin: bool,
    ) {
        let (tx, idle) = (&mut self.tx, self.board.is_empty());
        let start = tx.next;
        tx.unsent -= len;
        tx.next += len + u32::from(fin);
        tx.last_sent = now;
        if tx.unsent == 0 {
            tx.pushed = false;
        }
        if fin {
            tx.fin = Fin::Sent;
        }
        if len < segments * tx.mss {
            tx.runt_end = Some(tx.next);
        }
        self.board
            .push(now, Span::new(start, tx.next), segments, tx.mss, fin);
        if idle {
            self.loss.since = now;
            self.deadlines.retransmit = now.plus_micros(self.rtt.backed_off(self.loss.backoff));
        }
        self.arm_tail_probe(shared, now);
        self.notice_answer(now);
        if unlikely(self.tx.wants_room) {
            self.wake_writer(shared);
        }
    }

    /// Whether a last segment that is not full must wait (RFC 9293, 3.7.4).
    #[inline(always)]
    fn holds_runt(&self) -> bool {
        let (tx, options) = (&self.tx, &self.options);
        let nagle = tx.runt_end.is_some() && !options.no_delay;
        (nagle || options.cork || tx.more) && !tx.pushed && tx.fin == Fin::None
    }

    /// The bytes and segments of the next frame, with the sender's silly-window avoidance.
    #[inline(always)]
    fn size_new(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        room: u32,
        usable: u32,
        space: usize,
        forced: bool,
    ) -> Option<(u32, u32)> {
        self.expire_path_mtu(now);
        let (unsent, mss) = (self.tx.unsent, self.tx.mss);
        // A device would have to know to put CWR on the first segment only.
        let room = if self.loss.announce_reduction {
            1
        } else {
            room
        };
        let mut len = (self.tx.unsent_in_record()).min(self.burst(shared, room, space));
        if len > usable {
            let takes_all = forced && self.board.is_empty();
            len = if takes_all {
                usable
            } else {
                usable / mss * mss
            };
        } else if len == unsent && !forced && self.holds_runt() {
            len -= len % mss;
        }
        if usable == 0 {
            self.on_stall(shared, now);
            return None;
        }
        if len == 0 && unsent > 0 {
            self.on_small_window(shared, now);
            return None;
        }
        Some((len, len.div_ceil(mss).max(1)))
    }

    #[cold]
    fn restart_after_idle(&mut self, shared: &Shared, now: Instant) {
        if shared.defaults.slow_start_after_idle && self.loss.phase == Phase::Open {
            (self.window).restart(now.micros_since(self.tx.last_sent) / self.rtt.rto());
        }
    }

    fn resend(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        start: Seq,
        room: u32,
        space: usize,
    ) -> Piece {
        let limit = self.burst(shared, room, space);
        let (len, fin) = self.board.resend(now, start, limit, self.tx.mss);
        let (segments, clock) = (len.div_ceil(self.tx.mss).max(1), self.clock(now));
        self.count_retransmits(shared, segments);
        self.loss.history.make().prr.on_sent(segments);
        self.loss.slow_path = true;
        if let Some(undo) = self
            .loss
            .history
            .make()
            .undo
            .as_mut()
            .filter(|_| self.loss.phase >= Phase::Recovery)
        {
            undo.on_resend(Span::new(start, start + len + u32::from(fin)), clock);
        }
        if self.in_flight() >= self.window.size {
            self.window.note_full(self.tx.next);
        }
        if start == self.tx.unacknowledged && self.loss.timeouts == 0 {
            self.arm_retransmit(shared, now, self.rtt.backed_off(self.loss.backoff));
        }
        let mut flags = Flags::empty();
        flags.set(Flags::FIN, fin);
        flags.set(
            Flags::PSH,
            len > 0 && start + len == self.tx.unacknowledged + self.tx.buffered,
        );
        Piece {
            start,
            len,
            flags,
            new: false,
        }
    }
}
