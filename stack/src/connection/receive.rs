//! Taking in payload and FIN, in order or not, and reporting gaps and duplicates.

use std::io::IoSliceMut;

use super::window::Tuning;
use super::{Connection, Due};
use crate::buffer::{Pages, Priority, Reassembly};
use crate::sequence::{Seq, Span};
use crate::shared::Shared;
use crate::wire::{Flags, OptionBytes, Segment};
use crate::{Failure, Instant, State};

/// What to assume of the peer's segments until larger ones come (RFC 9293, 3.7.1).
const DEFAULT_MSS: u32 = 536;

pub struct Receiver {
    /// RCV.NXT, which counts the FIN.
    pub next: Seq,
    /// RCV.NXT in the last ACK, and the window that went with it.
    pub acknowledged: Seq,
    pub offered: u32,
    /// The highest right edge of any window offered.
    pub edge: Seq,
    pub unread: u32,
    /// The bytes that the buffer may hold.
    pub limit: u32,
    /// The most that a segment's window field may say.
    pub largest_field: u16,
    /// The payload of the peer's full segments, as far as we can tell.
    pub mss: u32,
    pub fin: bool,
    pub shut: bool,
    /// ACKs carry ECE (RFC 3168, 6.1.3).
    pub echo_congestion: bool,
    pub last_data: Instant,
    /// From the first unread byte on; bytes beyond a gap lie where they belong.
    pub pages: Pages,
    pub reassembly: Reassembly,
    /// The D-SACK block for the next ACK.
    duplicate: Option<Span>,
    pub tuning: Tuning,
}

impl Receiver {
    pub fn new(now: Instant) -> Self {
        Self {
            next: Seq::default(),
            acknowledged: Seq::default(),
            offered: 0,
            edge: Seq::default(),
            unread: 0,
            limit: 0,
            largest_field: 0xffff,
            mss: DEFAULT_MSS,
            fin: false,
            shut: false,
            echo_congestion: false,
            last_data: now,
            pages: Pages::default(),
            reassembly: Reassembly::default(),
            duplicate: None,
            tuning: Tuning::default(),
        }
    }

    pub fn start_at(&mut self, next: Seq) {
        (self.next, self.acknowledged, self.edge) = (next, next, next + self.offered);
    }

    /// The highest number that an acceptable segment may start with.
    pub fn limit_of_window(&self) -> Seq {
        self.edge.max(self.next)
    }

    #[inline(always)]
    pub fn store_next(&mut self, shared: &mut Shared, bytes: &[u8]) -> u32 {
        let priority = if self.unread == 0 {
            Priority::FirstToRead
        } else {
            Priority::Backlog
        };
        (self.pages).write(&mut shared.pool, priority, self.unread as usize, bytes) as u32
    }

    /// Has `fill` store the next `len` bytes. False if that fails, or there is no room for them all.
    pub fn fill_next(
        &mut self,
        shared: &mut Shared,
        len: usize,
        fill: impl FnOnce(&mut [IoSliceMut]) -> bool,
    ) -> bool {
        let start = self.unread as usize;
        let is_filled = (self.pages).fill(&mut shared.pool, start..start + len, fill) == Some(true);
        if !is_filled && self.unread == 0 {
            self.pages.clear(&mut shared.pool);
        }
        is_filled
    }
}

impl Connection {
    #[inline(always)]
    pub(super) fn advance_receiver(&mut self, len: u32) {
        self.rx.unread += len;
        self.count_received(len);
    }

    #[inline(always)]
    pub(super) fn count_received(&mut self, len: u32) {
        self.rx.next += len;
        self.totals.bytes_received += u64::from(len);
    }

    /// For any acceptable segment.
    #[inline(never)]
    pub(super) fn on_data(&mut self, shared: &mut Shared, now: Instant, segment: &Segment) {
        if self.extensions.ecn {
            self.notice_congestion(shared, segment);
        }
        let whole = Span::new(segment.seq, segment.end());
        let next = self.rx.next;
        if whole.len() == 0 {
            return;
        }
        if whole.start < next {
            self.report_duplicate(Span::new(whole.start, whole.end.min(next)));
            self.enter_quick_ack();
            self.owe(shared, Due::REPORT);
        }
        if whole.end <= next || self.rx.fin {
            return;
        }
        let data_end = whole.start + segment.payload.len() as u32;
        let both_shut = self.rx.shut && matches!(self.state, State::FinWait1 | State::FinWait2);
        if both_shut && data_end > next {
            // RFC 1122, 4.2.2.13: nobody will read it.
            return self.abort(shared, now, Some(Failure::Reset));
        }

        let start = whole.start.max(next);
        let edge = self
            .rx
            .reassembly
            .fin()
            .unwrap_or(self.rx.limit_of_window());
        let end = data_end.min(edge).max(start);
        let bytes = &segment.payload[(start - whole.start) as usize..][..(end - start) as usize];
        let fin = segment.has(Flags::FIN) && end == data_end;
        if end < data_end {
            self.owe(shared, Due::ACK);
        }
        if segment.payload.len() as u32 >= self.rx.mss {
            let echo = segment.timestamp.map_or(0, |stamp| stamp.echo);
            self.on_large_segment(shared, now, segment.payload.len() as u32, echo);
        }
        if start == next {
            self.queue_in_order(shared, now, bytes, fin);
        } else {
            self.queue_out_of_order(shared, start, bytes, fin);
        }
    }

    fn notice_congestion(&mut self, shared: &mut Shared, segment: &Segment) {
        if segment.has(Flags::CWR) {
            self.rx.echo_congestion = false;
            // The peer's window may be a single segment.
            if !segment.payload.is_empty() {
                self.owe(shared, Due::ACK);
            }
        }
        if segment.congested && !std::mem::replace(&mut self.rx.echo_congestion, true) {
            self.owe(shared, Due::ACK);
        }
    }

    fn queue_in_order(&mut self, shared: &mut Shared, now: Instant, bytes: &[u8], mut fin: bool) {
        let mut len = self.rx.store_next(shared, bytes);
        if (len as usize) < bytes.len() {
            shared.counters.memory_refusals += 1;
            fin = false;
            self.owe(shared, Due::ACK);
        }
        if !self.rx.reassembly.is_empty() {
            let span = Span::new(self.rx.next, self.rx.next + len);
            if let Some(duplicate) = self.rx.reassembly.duplicate(span) {
                self.report_duplicate(duplicate);
            }
            if !fin {
                let reached = self.rx.reassembly.advance(span.end);
                fin = self.rx.reassembly.fin().is_some_and(|fin| fin < reached);
                len = reached - span.start - u32::from(fin);
            }
            self.owe(shared, Due::REPORT);
        }
        self.advance_receiver(len);
        if len > 0 {
            self.acknowledge_data(shared, now, len);
        }
        self.wake_reader(shared);
        if fin {
            self.on_fin(shared, now);
        }
    }

    pub(super) fn queue_out_of_order(
        &mut self,
        shared: &mut Shared,
        start: Seq,
        bytes: &[u8],
        fin: bool,
    ) {
        shared.counters.out_of_order += 1;
        self.enter_quick_ack();
        if !self.extensions.sack && self.due.contains(Due::REPORT) {
            self.ack.duplicates = self.ack.duplicates.saturating_add(1);
        }
        self.owe(shared, Due::REPORT);

        let (rx, cap) = (&mut self.rx, shared.limits.reassembly_ranges);
        if !rx.reassembly.admits(Span::new(start, start), cap) {
            shared.counters.reassembly_drops += 1;
            return;
        }
        let offset = (rx.unread + (start - rx.next)) as usize;
        let stored = rx
            .pages
            .write(&mut shared.pool, Priority::OutOfOrder, offset, bytes);
        shared.counters.memory_refusals += u64::from(stored < bytes.len());
        let end = start + stored as u32;
        let is_last = rx
            .reassembly
            .ranges()
            .last()
            .is_none_or(|last| last.end <= end);
        let fin =
            fin && stored == bytes.len() && rx.reassembly.fin().map_or(is_last, |at| at == end);
        let span = Span::new(start, end + u32::from(fin));
        if span.len() == 0 {
            return;
        }
        let duplicate = rx.reassembly.duplicate(span);
        if fin {
            rx.reassembly.set_fin(end);
        }
        shared.counters.reassembly_drops += u64::from(rx.reassembly.insert(span, cap));
        if let Some(duplicate) = duplicate {
            self.report_duplicate(duplicate);
        }
    }

    pub(super) fn report_duplicate(&mut self, span: Span) {
        if self.extensions.sack {
            self.rx.duplicate.get_or_insert(span);
        }
    }

    /// The SACK option of the next ACK (RFC 2018, 4; RFC 2883, 4).
    pub(super) fn take_sack_option(&mut self) -> OptionBytes {
        let duplicate = self.rx.duplicate.take();
        if !self.extensions.sack || (duplicate.is_none() && self.rx.reassembly.is_empty()) {
            return OptionBytes::NONE;
        }
        let reassembly = &self.rx.reassembly;
        let around = duplicate.and_then(|span| reassembly.holding(span.start));
        let others = reassembly.blocks().filter(|&block| Some(block) != around);
        let blocks = duplicate.into_iter().chain(around).chain(others);
        OptionBytes::sack(blocks, self.extensions.timestamps)
    }
}
