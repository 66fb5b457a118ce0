//! One record for each frame in flight, with its status.

use std::collections::VecDeque;

use crate::Instant;
use crate::lazy::Lazy;
use crate::sequence::{Seq, Span};

/// What an idle connection keeps room for.
const FEW_RECORDS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    InFlight,
    Sacked,
    /// Awaiting retransmission.
    Lost,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub span: Span,
    pub sent_at: Instant,
    pub segments: u16,
    /// The payload of each segment but the last.
    pub size: u16,
    pub status: Status,
    pub resent: bool,
    /// The last number of `span` is a FIN.
    pub fin: bool,
}

impl Record {
    fn payload(&self) -> u32 {
        self.span.len() - u32::from(self.fin)
    }

    fn recount(&mut self) {
        self.segments = self.payload().div_ceil(self.size.into()).max(1) as u16;
    }
}

/// What one ACK delivered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delivery {
    pub segments: u32,
    /// The time and end of the latest transmission that is known to have arrived.
    pub newest: Option<(Instant, Seq)>,
    /// When the last segment left that was sent only once, and so gives a sample (Karn).
    pub timed: Option<Instant>,
    /// When the first segment that was sent more than once last left.
    pub resent_at: Option<Instant>,
    /// Reordering: a segment arrived after one that was sent later.
    pub reordered: bool,
    /// A retransmission after this cannot have been acknowledged yet (RFC 8985, 6.2).
    pub too_recent: Instant,
}

#[derive(Default)]
pub struct Scoreboard {
    /// Contiguous, from SND.UNA to SND.NXT.
    pub(super) records: VecDeque<Record>,
    /// Retransmissions in the order of their sending. Some may be obsolete.
    pub(super) resends: Lazy<VecDeque<(Span, Instant)>>,
    /// Segments in all, and those that are sacked and lost.
    pub outstanding: u32,
    pub sacked: u32,
    pub lost: u32,
    /// The latest record's time. A retransmission's is later than all before it, if only by a
    /// nanosecond, so time and sequence number together give the order of sending.
    last_sent: Instant,
    /// No lost record starts below this. Meaningful while some are lost.
    lost_from: Seq,
    /// The end of the highest sacked record. Meaningful while some are sacked.
    pub(super) highest_sacked: Seq,
}

impl Scoreboard {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.outstanding == 0
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.outstanding - self.sacked - self.lost
    }

    /// Whether nothing in flight has been sacked, marked lost or retransmitted.
    #[inline]
    pub fn is_orderly(&self) -> bool {
        self.sacked | self.lost == 0 && self.resends.get().is_none_or(VecDeque::is_empty)
    }

    #[inline(always)]
    pub fn push(&mut self, now: Instant, span: Span, segments: u32, size: u32, fin: bool) {
        self.outstanding += segments;
        self.last_sent = self.last_sent.max(now);
        if self.records.len() == self.records.capacity() {
            self.grow();
        }
        self.records.push_back(Record {
            span,
            sent_at: self.last_sent,
            segments: segments as u16,
            size: size as u16,
            status: Status::InFlight,
            resent: false,
            fin,
        });
    }

    /// Starts with no more than an idle connection keeps, so that it has nothing to give back.
    #[cold]
    fn grow(&mut self) {
        self.records
            .reserve_exact(self.records.len().max(FEW_RECORDS));
    }

    /// [`acknowledge_orderly`](Self::acknowledge_orderly) for SND.NXT.
    #[inline(always)]
    pub fn acknowledge_all(&mut self) -> (u32, Instant) {
        self.records.clear();
        (std::mem::take(&mut self.outstanding), self.last_sent)
    }

    /// Removes everything below `ack` while all is orderly. Returns the segments delivered, and
    /// when the last of them left.
    #[inline(never)]
    pub fn acknowledge_orderly(&mut self, ack: Seq) -> (u32, Instant) {
        let (before, mut timed) = (self.outstanding, self.last_sent);
        while let Some(record) = self.records.front_mut() {
            timed = record.sent_at;
            self.outstanding -= u32::from(record.segments);
            let end = record.span.end;
            if end > ack {
                record.span.start = ack;
                record.recount();
                self.outstanding += u32::from(record.segments);
                break;
            }
            self.records.pop_front();
            if end == ack {
                break;
            }
        }
        (before - self.outstanding, timed)
    }

    /// Removes everything below `ack`.
    pub fn acknowledge(&mut self, ack: Seq, delivery: &mut Delivery) {
        while let Some(&record) = self
            .records
            .front()
            .filter(|record| record.span.start < ack)
        {
            let mut gone = record;
            if record.span.end > ack {
                let rest = &mut self.records[0];
                rest.span.start = ack;
                rest.recount();
                gone.segments -= rest.segments;
                gone.span.end = ack;
            } else {
                self.records.pop_front();
            }
            if gone.status != Status::Sacked {
                self.deliver(&gone, delivery);
            }
            self.count(gone.status, -i32::from(gone.segments));
            self.outstanding -= u32::from(gone.segments);
        }
        self.lost_from = self.lost_from.max(ack);
        while let Some(resends) = self.resends.get_mut()
            && resends.front().is_some_and(|(span, _)| span.end <= ack)
        {
            resends.pop_front();
        }
    }

    pub(super) fn deliver(&self, record: &Record, delivery: &mut Delivery) {
        delivery.segments += u32::from(record.segments);
        if record.resent {
            delivery.resent_at.get_or_insert(record.sent_at);
            if record.sent_at > delivery.too_recent {
                return;
            }
        } else {
            delivery.timed = delivery.timed.max(Some(record.sent_at));
            delivery.reordered |= self.sacked > 0 && record.span.end < self.highest_sacked;
        }
        let this = (record.sent_at, record.span.end);
        if delivery.newest.is_none_or(|newest| this > newest) {
            delivery.newest = Some(this);
        }
    }

    fn count(&mut self, status: Status, change: i32) {
        match status {
            Status::InFlight => {}
            Status::Sacked => self.sacked = self.sacked.wrapping_add_signed(change),
            Status::Lost => self.lost = self.lost.wrapping_add_signed(change),
        }
    }

    pub(super) fn set_status(&mut self, index: usize, status: Status) {
        let record = self.records[index];
        if status == Status::Lost && (self.lost == 0 || record.span.start < self.lost_from) {
            self.lost_from = record.span.start;
        }
        if status == Status::Sacked && (self.sacked == 0 || record.span.end > self.highest_sacked) {
            self.highest_sacked = record.span.end;
        }
        self.count(record.status, -i32::from(record.segments));
        self.count(status, record.segments.into());
        self.records[index].status = status;
    }

    /// The index of the record that holds `seq`, or of the first one above it.
    pub(super) fn find(&self, seq: Seq) -> usize {
        self.records
            .partition_point(|record| record.span.end <= seq)
    }

    /// Cuts a record in two after `len` numbers, if it is longer.
    pub(super) fn split(&mut self, index: usize, len: u32) {
        let whole = self.records[index];
        if len == 0 || len >= whole.span.len() {
            return;
        }
        let (mut low, mut high) = (whole, whole);
        (low.span.end, low.fin) = (whole.span.start + len, false);
        high.span.start = low.span.end;
        low.recount();
        high.recount();
        let extra = low.segments + high.segments - whole.segments;
        self.outstanding += u32::from(extra);
        self.count(whole.status, extra.into());
        self.records[index] = low;
        self.records.insert(index + 1, high);
    }

    /// Where the lowest lost record starts.
    pub fn first_lost(&mut self) -> Option<Seq> {
        let from = self.records.range(self.find(self.lost_from)..);
        let record = from
            .into_iter()
            .find(|record| record.status == Status::Lost)?;
        self.lost_from = record.span.start;
        Some(self.lost_from)
    }

    /// Where the last segment starts, for a tail-loss probe.
    pub fn isolate_last(&mut self) -> Option<Seq> {
        let last = *self
            .records
            .back()
            .filter(|last| last.status != Status::Sacked)?;
        let len = u32::from(last.segments - 1) * u32::from(last.size);
        self.split(self.records.len() - 1, len);
        Some(last.span.start + len)
    }

    /// Notes that the record at `start` goes out again with at most `limit` bytes, in segments of
    /// `size`. Returns the bytes and whether a FIN follows them.
    pub fn resend(&mut self, now: Instant, start: Seq, limit: u32, size: u32) -> (u32, bool) {
        let now = now.max(Instant::from_nanos(self.last_sent.as_nanos() + 1));
        self.last_sent = now;
        let index = self.find(start);
        if self.records[index].payload() > limit {
            self.split(index, limit);
        }
        self.set_status(index, Status::InFlight);
        let record = &mut self.records[index];
        self.outstanding -= u32::from(record.segments);
        (record.sent_at, record.resent, record.size) = (now, true, size as u16);
        record.recount();
        self.outstanding += u32::from(record.segments);
        self.resends.make().push_back((record.span, now));
        (record.payload(), record.fin)
    }

    /// The payload of the first segment.
    pub fn first_size(&self) -> u32 {
        let first = self.records.front();
        first.map_or(0, |record| record.payload().min(record.size.into()))
    }

    pub fn first_was_resent(&self) -> bool {
        self.records.front().is_some_and(|first| first.resent)
    }

    /// Marks the first segment as lost, unless it was already sent again.
    pub fn lose_first(&mut self) {
        if let Some(first) = self.records.front().filter(|first| !first.resent) {
            self.split(0, first.size.into());
            self.set_status(0, Status::Lost);
        }
    }

    /// After a timeout. If the first record is sacked, the peer has reneged (RFC 2018, 8).
    pub fn lose_all(&mut self) {
        let reneged = self
            .records
            .front()
            .is_some_and(|first| first.status == Status::Sacked);
        self.change(Status::Lost, |record| {
            reneged || record.status != Status::Sacked
        });
        self.resends = Lazy::default();
    }

    /// Marks what cannot have passed a path that takes `size` bytes in a segment.
    pub fn lose_larger_than(&mut self, size: u32) {
        self.change(Status::Lost, |record| {
            record.status == Status::InFlight && record.payload().min(record.size.into()) > size
        });
    }

    /// Clears the lost mark of each record that has not been retransmitted yet.
    pub fn unmark_lost(&mut self) {
        self.change(Status::InFlight, |record| {
            record.status == Status::Lost && !record.resent
        });
    }

    fn change(&mut self, status: Status, chosen: impl Fn(&Record) -> bool) {
        for index in 0..self.records.len() {
            if chosen(&self.records[index]) {
                self.set_status(index, status);
            }
        }
    }

    /// For imported records, whose times of sending are unknown: they must give no RTT sample.
    pub fn exclude_from_rtt(&mut self) {
        for record in &mut self.records {
            record.resent = true;
            self.resends.make().push_back((record.span, record.sent_at));
        }
    }

    /// An empty one that need not allocate for a few frames.
    pub fn preallocated() -> Self {
        Self {
            records: VecDeque::with_capacity(FEW_RECORDS),
            ..Self::default()
        }
    }

    pub fn clear(&mut self) {
        self.records.clear();
        self.resends = Lazy::default();
        (self.outstanding, self.sacked, self.lost) = (0, 0, 0);
    }

    pub fn has_grown(&self) -> bool {
        self.records.capacity() > FEW_RECORDS || self.resends.get().is_some()
    }

    /// Gives back the memory that a large flight needed.
    pub fn shrink(&mut self) {
        if self.is_empty() {
            self.records.shrink_to(FEW_RECORDS);
            self.resends = Lazy::default();
        }
    }
}
