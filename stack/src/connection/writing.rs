//! The program's side of sending, and the send buffer's size: Linux's `tcp_sendmsg`.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};

use super::Connection;
use crate::buffer::{Pages, Priority};
use crate::lazy::Lazy;
use crate::sequence::Seq;
use crate::shared::Shared;
use crate::{Failure, Fin, Instant, IoError, Readiness};

/// What Linux's autotuning gives a new connection on Ethernet.
const INITIAL_BUFFER: usize = 87_040;
/// Linux's `SOCK_MIN_SNDBUF`.
const LEAST_BUFFER: usize = 4608;
/// Linux checks `TCP_NOTSENT_LOWAT` only between buffers of this size.
const LOW_WATER_STEP: usize = 65_536;
/// Microseconds until a writer that found no buffer memory is woken to try again.
const MEMORY_RETRY: u32 = 10_000;

pub struct Sender {
    /// SND.UNA, SND.NXT, SND.WND and SND.WL1.
    pub unacknowledged: Seq,
    pub next: Seq,
    pub window: u32,
    pub window_seq: Seq,
    pub max_window: u32,
    /// Bytes that may have been acknowledged before an import.
    pub inherited: u32,
    /// Bytes in `pages`, and how many of them were never sent.
    pub buffered: u32,
    pub unsent: u32,
    pub limit: u32,
    /// The payload of a full segment.
    pub mss: u32,
    pub fin: Fin,
    pub shut: bool,
    /// The last write had `MSG_MORE`.
    pub more: bool,
    /// What is unsent goes out however small it is.
    pub pushed: bool,
    /// A writer waits to be woken (Linux's `SOCK_NOSPACE`).
    pub wants_room: bool,
    pub identification: u16,
    /// The end of a small segment in flight (Minshall's form of Nagle's rule).
    pub runt_end: Option<Seq>,
    /// Where the unsent writes with `MSG_EOR` end. Never empty.
    pub record_ends: Lazy<VecDeque<Seq>>,
    pub last_sent: Instant,
    /// From SND.UNA on.
    pub pages: Pages,
}

impl Sender {
    pub fn new(now: Instant, initial: Seq) -> Self {
        Self {
            unacknowledged: initial,
            next: initial + 1,
            window: 0,
            window_seq: Seq::default(),
            max_window: 0,
            inherited: 0,
            buffered: 0,
            unsent: 0,
            limit: 0,
            mss: 0,
            fin: Fin::None,
            shut: false,
            more: false,
            pushed: false,
            wants_room: false,
            identification: initial.0 as u16,
            runt_end: None,
            record_ends: Lazy::default(),
            last_sent: now,
            pages: Pages::default(),
        }
    }

    /// The unsent bytes that may share a segment.
    #[inline(always)]
    pub fn unsent_in_record(&self) -> u32 {
        let end = self.record_ends.get().and_then(VecDeque::front);
        end.map_or(self.unsent, |&end| end - self.next)
    }

    /// Forgets the record that was just sent to its end, and says whether there was one.
    #[inline(always)]
    pub fn pass_record_end(&mut self) -> bool {
        let Some(ends) = self.record_ends.get_mut() else {
            return false;
        };
        let has_ended = ends.front().is_some_and(|&end| end <= self.next);
        if has_ended {
            ends.pop_front();
            self.record_ends.free_if(VecDeque::is_empty);
        }
        has_ended
    }
}

impl Connection {
    #[inline(always)]
    pub fn send(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        buffers: &[IoSlice],
        more: bool,
    ) -> Result<usize, IoError> {
        if !self.may_send() {
            return Err(self.refuse_send());
        }
        if let [buffer] = buffers
            && self.send_whole(shared, buffer, more)
        {
            return Ok(buffer.len());
        }
        self.send_pieces(shared, now, buffers, more)
    }

    /// Queues all of `bytes`, or none.
    #[inline(always)]
    pub fn send_whole(&mut self, shared: &mut Shared, bytes: &[u8], more: bool) -> bool {
        let fits = self.store_whole(shared, bytes);
        if fits {
            self.on_written(shared, bytes.len(), more);
        }
        fits
    }

    /// Puts `bytes` behind the send buffer's, where they do not count yet.
    #[inline(always)]
    pub(super) fn store_whole(&mut self, shared: &mut Shared, bytes: &[u8]) -> bool {
        let (pool, offset) = (&mut shared.pool, self.tx.buffered as usize);
        self.may_send()
            && (1..=self.room()).contains(&bytes.len())
            && self.tx.pages.write(pool, Priority::Backlog, offset, bytes) == bytes.len()
    }

    /// Queues what `source` puts in the room for up to `most` bytes. `None` if there is not room
    /// for that many just now.
    pub fn send_from<E>(
        &mut self,
        shared: &mut Shared,
        most: usize,
        source: impl FnOnce(&mut [IoSliceMut]) -> Result<usize, E>,
    ) -> Option<Result<usize, E>> {
        if !self.may_send() || !(1..=self.room()).contains(&most) {
            return None;
        }
        let start = self.tx.buffered as usize;
        let outcome = (self.tx.pages).fill(&mut shared.pool, start..start + most, source);
        match outcome {
            Some(Ok(len @ 1..)) => self.on_written(shared, len.min(most), false),
            _ if start == 0 => self.tx.pages.clear(&mut shared.pool),
            _ => {}
        }
        outcome
    }

    #[inline(never)]
    fn send_pieces(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        buffers: &[IoSlice],
        more: bool,
    ) -> Result<usize, IoError> {
        let (room, mut done) = (self.room(), 0);
        for buffer in buffers {
            let offset = self.tx.buffered as usize + done;
            let priority = if offset == 0 {
                Priority::FirstToSend
            } else {
                Priority::Backlog
            };
            let bytes = &buffer[..buffer.len().min(room - done)];
            let stored = self
                .tx
                .pages
                .write(&mut shared.pool, priority, offset, bytes);
            done += stored;
            if stored < buffer.len() {
                self.run_out_of_room(shared, now, stored < bytes.len());
                if done == 0 {
                    return Err(IoError::WouldBlock);
                }
                break;
            }
        }
        if done > 0 {
            self.on_written(shared, done, more);
        }
        Ok(done)
    }

    #[inline(always)]
    fn on_written(&mut self, shared: &mut Shared, len: usize, more: bool) {
        self.count_written(len, more);
        self.want_transmit(shared);
    }

    #[inline(always)]
    pub(super) fn count_written(&mut self, len: usize, more: bool) {
        self.tx.buffered += len as u32;
        self.tx.unsent += len as u32;
        self.tx.more = more;
    }

    #[inline(always)]
    fn may_send(&self) -> bool {
        self.established && !self.tx.shut && self.failure.is_none()
    }

    #[cold]
    fn refuse_send(&mut self) -> IoError {
        match self.failure.take() {
            None if self.state.is_connecting() => IoError::WouldBlock,
            failure => IoError::Failed(failure.unwrap_or(Failure::BrokenPipe)),
        }
    }

    #[cold]
    fn run_out_of_room(&mut self, shared: &mut Shared, now: Instant, for_memory: bool) {
        self.tx.wants_room = true;
        if for_memory {
            shared.counters.memory_refusals += 1;
            self.deadlines.memory = self.deadlines.memory.min(now.plus_micros(MEMORY_RETRY));
            self.schedule(shared, self.deadlines.memory);
        }
    }

    #[inline(always)]
    fn room(&self) -> usize {
        let room = self.tx.limit.saturating_sub(self.tx.buffered) as usize;
        let Some(mark) = self.options.not_sent_low_water() else {
            return room;
        };
        match mark.max(1).saturating_sub(self.tx.unsent as usize) {
            0 => 0,
            below => room.min(below.max(LOW_WATER_STEP)),
        }
    }

    pub fn send_room(&self, shared: &Shared) -> usize {
        if !self.may_send() {
            return 0;
        }
        let first =
            usize::from(self.tx.buffered == 0) * shared.pool.page_for(Priority::FirstToSend);
        self.room()
            .min(shared.pool.available(Priority::Backlog).max(first))
    }

    /// Linux's `sk_stream_is_writeable`: a third of the buffer is free.
    #[inline]
    pub(super) fn is_writable(&self) -> bool {
        let tx = &self.tx;
        let below = |mark: usize| 2 * (tx.unsent as usize) < mark.max(1);
        tx.limit.saturating_sub(tx.buffered) >= (tx.buffered / 2).max(1)
            && self.options.not_sent_low_water().is_none_or(below)
            && self.deadlines.memory == Instant::NEVER
    }

    pub(super) fn wake_writer(&mut self, shared: &mut Shared) {
        if self.tx.wants_room && self.is_writable() {
            self.tx.wants_room = false;
            if !self.tx.shut {
                self.wake(shared, Readiness::WRITABLE);
            }
        }
    }

    /// `MSG_EOR`: later bytes start a new segment.
    pub fn end_record(&mut self) {
        if self.tx.unsent > 0 {
            let (end, ends) = (self.tx.next + self.tx.unsent, self.tx.record_ends.make());
            if ends.back() != Some(&end) {
                ends.push_back(end);
            }
            self.loss.slow_path = true;
        }
    }

    /// `TCP_NODELAY` was set, or `TCP_CORK` cleared.
    pub fn push(&mut self, shared: &mut Shared) {
        if self.tx.unsent > 0 {
            self.tx.more = false;
            self.tx.pushed |= self.options.no_delay;
            self.want_transmit(shared);
        }
    }

    /// Three windows: a writer is woken at two thirds, and recovery needs two.
    pub(super) fn size_send_buffer(&mut self, shared: &Shared) {
        let windows = 3 * self.window.size as usize * self.tx.mss as usize;
        let bytes = match self.options.send_buffer() {
            Some(bytes) => bytes.max(LEAST_BUFFER),
            None => windows.max(INITIAL_BUFFER).max(self.tx.limit as usize),
        };
        self.tx.limit = bytes.min(shared.defaults.max_send_buffer) as u32;
    }
}
