//! The end that writes to a ring, and may reclaim it.

use std::io::IoSlice;
use std::sync::atomic::Ordering::*;

use super::*;

pub struct Writer<M> {
    memory: M,
    head: u64,
    flags: u64,
    base: u64,
    /// The reader's position when it was last read. Once frozen: the first byte that is yet to be flushed.
    tail: u64,
    /// The most bytes that the ring may hold.
    limit: usize,
    /// What [`Word::Reader`] last held.
    reader: u64,
    /// Bytes beyond the resident ones have been written since the last trim.
    is_spread: bool,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            head: 0,
            flags: 0,
            base: 0,
            tail: 0,
            limit: 0,
            reader: 0,
            is_spread: false,
        }
    }

    /// Whether the stream runs through the ring now.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.flags == STARTED
    }

    /// Whether it has neither started nor been reclaimed.
    pub fn is_fresh(&self) -> bool {
        self.flags == 0
    }

    /// Whether it has been reclaimed, and has nothing left to flush.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.flags & FROZEN != 0 && self.tail == self.head
    }

    /// How many bytes have gone into it.
    pub fn written(&self) -> u64 {
        self.head
    }

    pub fn is_spread(&self) -> bool {
        self.is_spread
    }

    /// Reads the reader's wishes.
    #[inline(always)]
    pub fn look_at_reader(&mut self) -> Result<(), Corrupt> {
        let reader = self.memory.word(Word::Reader).load(SeqCst);
        let was_withdrawn = self.reader & !reader & !ASLEEP != 0;
        if was_withdrawn || reader & !(ASLEEP | JOINED | LEAVING | FOR_GOOD) != 0 {
            return Err(Corrupt);
        }
        self.reader = reader;
        Ok(())
    }

    pub fn has_reader(&self) -> bool {
        self.reader & JOINED != 0
    }

    #[inline(always)]
    pub fn is_reader_leaving(&self) -> bool {
        self.reader & LEAVING != 0
    }

    pub fn has_reader_left_for_good(&self) -> bool {
        self.reader & FOR_GOOD != 0
    }

    /// Moves the stream to the ring, after the `sent` bytes that the kernel has been given.
    pub fn start(&mut self, sent: u64, limit: usize) {
        (self.flags, self.limit) = (STARTED, limit.min(M::CAPACITY));
        self.memory.word(Word::Start).store(sent, Relaxed);
        self.memory.word(Word::Head).store(STARTED, SeqCst);
    }

    #[inline(always)]
    fn known_room(&self) -> usize {
        self.limit - (self.head - self.tail) as usize
    }

    #[inline]
    fn look_at_tail(&mut self) -> Result<(), Corrupt> {
        let tail = self.memory.word(Word::Tail).load(SeqCst);
        if !(self.tail..=self.head).contains(&tail) {
            return Err(Corrupt);
        }
        self.tail = tail;
        Ok(())
    }

    /// How many bytes an open ring takes now. It reads the reader's position only if fewer than
    /// `wanted` are known to fit, since that word is in the other core's cache.
    #[inline(always)]
    pub fn room(&mut self, wanted: usize) -> Result<usize, Corrupt> {
        if self.known_room() < wanted {
            self.look_at_tail()?;
        }
        Ok(self.known_room())
    }

    /// As in Linux, an open ring counts as writable when a third of it is free.
    #[inline]
    pub fn is_writable(&mut self) -> Result<bool, Corrupt> {
        let third = self.limit.div_ceil(3);
        Ok(self.room(third)? >= third)
    }

    /// How many of the bytes written are neither consumed nor flushed.
    pub fn queued(&mut self) -> Result<usize, Corrupt> {
        if self.is_open() {
            self.look_at_tail()?;
        }
        Ok((self.head - self.tail) as usize)
    }

    /// Writes up to `most` bytes to an open ring. Afterwards the caller must reclaim it if the
    /// reader [is leaving](Self::is_reader_leaving), which may not have seen them.
    #[inline(always)]
    pub fn write(&mut self, buffers: &[IoSlice], most: usize) -> Result<Step, Corrupt> {
        let moved = most.min(self.room(most)?);
        if place::<M>(self.head, self.base).0 + moved > M::RESIDENT {
            self.rewind(moved)?;
        }
        let (start, mut left) = (self.head, moved);
        for buffer in buffers {
            let bytes = &buffer[..buffer.len().min(left)];
            let (at, room) = place::<M>(self.head, self.base);
            let (first, second) = bytes.split_at(room.min(bytes.len()));
            self.memory.write(at, first);
            if !second.is_empty() {
                self.memory.write(0, second);
            }
            self.head += bytes.len() as u64;
            left -= bytes.len();
        }
        Ok(Step {
            must_wake: self.publish(),
            moved: (self.head - start) as usize,
        })
    }

    /// Goes back to the first byte if the ring is empty, so that small messages stay in one page.
    #[inline(never)]
    fn rewind(&mut self, len: usize) -> Result<(), Corrupt> {
        let is_empty = self.queued()? == 0;
        if is_empty {
            self.base = self.head;
            self.memory.word(Word::Base).store(self.base, Relaxed);
        }
        self.is_spread |= !is_empty || len > M::RESIDENT;
        Ok(())
    }

    /// True if the reader must be woken. Bytes that are published count as written, so a damaged
    /// word only makes the reader look as if it were leaving.
    #[inline(always)]
    fn publish(&mut self) -> bool {
        (self.memory.word(Word::Head)).store(self.head | self.flags, SeqCst);
        match self.look_at_reader() {
            Ok(()) => {
                wake_futex(&self.memory, self.reader);
                take_arming(self.memory.word(Word::Reader), self.reader)
            }
            Err(Corrupt) => {
                self.reader |= LEAVING;
                true
            }
        }
    }

    /// Frees the memory of an open ring that is empty.
    pub fn trim(&mut self) -> Result<(), Corrupt> {
        if self.is_open() && self.is_spread && self.queued()? == 0 {
            self.rewind(0)?;
            self.memory.trim();
            self.is_spread = false;
        }
        Ok(())
    }

    /// Asks to be woken when the reader consumes something. The caller must then look for room again.
    pub fn arm(&self) {
        self.memory.word(Word::Writer).store(ARMED, SeqCst);
    }

    /// Takes back what the reader has not consumed, for good. True if the reader must be woken.
    pub fn reclaim(&mut self) -> Result<bool, Corrupt> {
        if self.flags & FROZEN != 0 {
            return Ok(false);
        }
        let tail = self.memory.word(Word::Tail).fetch_or(FROZEN, SeqCst);
        if !(self.tail..=self.head).contains(&tail) {
            return Err(Corrupt);
        }
        self.tail = tail;
        self.flags |= FROZEN | if tail == self.head { FLUSHED } else { 0 };
        Ok(self.publish())
    }

    /// Copies the next reclaimed bytes to `buffer`, and gives them.
    pub fn unflushed<'a>(&self, buffer: &'a mut [u8]) -> &'a [u8] {
        let len = buffer.len().min((self.head - self.tail) as usize);
        copy_out(&self.memory, self.tail, self.base, &mut buffer[..len]);
        &buffer[..len]
    }

    /// Gives up on flushing, since the kernel's connection has failed.
    pub fn abandon(&mut self) {
        self.tail = self.head;
    }

    /// Notes that the kernel has taken `count` reclaimed bytes. True if the reader must be woken.
    pub fn note_flushed(&mut self, count: usize) -> bool {
        self.tail = self.head.min(self.tail + count as u64);
        self.tail == self.head && {
            self.flags |= FLUSHED;
            self.publish()
        }
    }
}
