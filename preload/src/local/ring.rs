//! One direction of a connection: a ring of bytes with one writer and one reader, who do not trust
//! each other.
//!
//! The stream runs through the kernel's socket up to an agreed byte, then through the ring, and
//! through the socket again once the writer has *reclaimed* the ring. Reclaiming freezes the reader's
//! position in one atomic step, so each byte is either consumed here or sent there, never both.
//!
//! Each end keeps its own copy of every position, and uses a shared one only after checking it.
//! The concurrency models and the fuzzer compile this file, so it makes no system call.

use std::io::{IoSlice, IoSliceMut};
use std::sync::atomic::Ordering::*;

use crate::sys::sync::AtomicU64;

/// The shared words of a ring. All start at zero.
#[derive(Clone, Copy)]
pub enum Word {
    /// How many bytes have been written, with [`STARTED`], [`FROZEN`] and [`FLUSHED`].
    Head,
    /// A position that lies at the ring's first byte. It changes only while the ring is empty.
    Base,
    /// How many bytes the writer sent through the kernel before the ring's first.
    Start,
    /// How many bytes have been consumed, with [`FROZEN`].
    Tail,
    /// [`JOINED`], [`ARMED`], [`LEAVING`] and [`FOR_GOOD`].
    Reader,
    /// [`ARMED`].
    Writer,
}

const STARTED: u64 = 1 << 61;
/// The writer has reclaimed the ring.
const FROZEN: u64 = 1 << 62;
/// It has also written the reclaimed bytes to its socket.
const FLUSHED: u64 = 1 << 63;
const POSITION: u64 = STARTED - 1;

/// That end may be asleep. Whoever clears this must wake it.
const ARMED: u64 = 1;
const JOINED: u64 = 2;
/// The reader wants the writer to reclaim the ring.
const LEAVING: u64 = 4;
/// It will not share memory again.
const FOR_GOOD: u64 = 8;

/// Where a ring lies. The peer may change any of it at any time.
pub trait Memory {
    const CAPACITY: usize;
    /// The bytes that stay in memory while the ring is idle.
    const RESIDENT: usize;

    fn word(&self, word: Word) -> &AtomicU64;
    /// Panics if the bytes do not lie within the capacity.
    fn write(&self, at: usize, bytes: &[u8]);
    /// Like [`write`](Self::write).
    fn read(&self, at: usize, bytes: &mut [u8]);
    /// Frees all but the resident bytes.
    fn trim(&self);
}

/// The peer has broken the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// What the other end needs after a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub moved: usize,
    pub must_wake: bool,
}

/// Where the byte at `position` lies, and how many fit from there to the end.
#[inline(always)]
fn place<M: Memory>(position: u64, base: u64) -> (usize, usize) {
    let at = (position.wrapping_sub(base) % M::CAPACITY as u64) as usize;
    (at, M::CAPACITY - at)
}

#[inline(always)]
fn copy_out<M: Memory>(memory: &M, position: u64, base: u64, bytes: &mut [u8]) {
    let (at, room) = place::<M>(position, base);
    let (first, second) = bytes.split_at_mut(room.min(bytes.len()));
    memory.read(at, first);
    if !second.is_empty() {
        memory.read(0, second);
    }
}

#[inline(always)]
fn take_arming(word: &AtomicU64, seen: u64) -> bool {
    seen & ARMED != 0 && word.fetch_and(!ARMED, SeqCst) & ARMED != 0
}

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
        let was_withdrawn = self.reader & !reader & !ARMED != 0;
        if was_withdrawn || reader & !(ARMED | JOINED | LEAVING | FOR_GOOD) != 0 {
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
            Ok(()) => take_arming(self.memory.word(Word::Reader), self.reader),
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

pub struct Reader<M> {
    memory: M,
    /// What [`Word::Head`] last held.
    head: u64,
    base: u64,
    start: u64,
    tail: u64,
    /// How many bytes the program has had from the kernel's socket, ever.
    from_kernel: u64,
    source: Source,
}

/// Who has the bytes from the reader's position on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Ring,
    /// The writer has reclaimed them.
    Kernel,
    /// It died before it had flushed them all.
    Remains,
}

impl<M: Memory> Reader<M> {
    /// Tells the writer that it may start. The program has had `from_kernel` bytes so far.
    pub fn join(memory: M, from_kernel: u64) -> Self {
        memory.word(Word::Reader).fetch_or(JOINED, SeqCst);
        Self {
            memory,
            head: 0,
            base: 0,
            start: 0,
            tail: 0,
            from_kernel,
            source: Source::Ring,
        }
    }

    /// A value that changes whenever the writer does anything.
    #[inline(always)]
    pub fn activity(&self) -> u64 {
        self.memory.word(Word::Head).load(SeqCst)
    }

    /// Finds out what the writer has done.
    #[inline(always)]
    pub fn refresh(&mut self) -> Result<(), Corrupt> {
        let head = self.activity();
        if head == self.head {
            return Ok(());
        }
        let (position, flags) = (head & POSITION, head & !POSITION);
        let is_sound = self.head & !POSITION & !flags == 0
            && position >= self.head & POSITION
            && position - self.tail <= M::CAPACITY as u64
            && (flags & STARTED != 0 || position == 0)
            && (flags & FLUSHED == 0 || flags & FROZEN != 0);
        if !is_sound {
            return Err(Corrupt);
        }
        if self.head & STARTED == 0 {
            self.start = self.memory.word(Word::Start).load(Relaxed);
        }
        if flags & FROZEN != 0 && self.source == Source::Ring {
            self.source = Source::Kernel;
        }
        // While a byte is unread, the writer leaves the base alone.
        self.base = self.memory.word(Word::Base).load(Relaxed);
        self.head = head;
        Ok(())
    }

    /// Whether the stream's next byte is to come through the ring.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.head & STARTED != 0 && self.source == Source::Ring && self.from_kernel >= self.start
    }

    /// How many bytes [`read`](Self::read) gives now.
    #[inline(always)]
    pub fn available(&self) -> usize {
        match self.is_open() || self.source == Source::Remains {
            true => self.unread(),
            false => 0,
        }
    }

    /// The same, once the bytes that were sent before the ring's have been read.
    #[inline(always)]
    pub fn unread(&self) -> usize {
        match self.source {
            Source::Kernel => 0,
            _ => ((self.head & POSITION) - self.tail) as usize,
        }
    }

    /// The bytes written that the program has not had, and that may exist only in the ring.
    pub fn outstanding(&self) -> usize {
        match self.source {
            Source::Kernel if self.is_flushed() => 0,
            Source::Kernel => {
                let reached = self.tail.saturating_add(self.flushed_and_read());
                (self.head & POSITION).saturating_sub(reached) as usize
            }
            _ => self.unread(),
        }
    }

    fn flushed_and_read(&self) -> u64 {
        self.from_kernel.saturating_sub(self.start)
    }

    /// Whether the ring has had its last byte, and the kernel has all that is unread.
    pub fn is_flushed(&self) -> bool {
        self.head & FLUSHED != 0
    }

    /// Notes that the program has had `count` bytes from the kernel's socket.
    pub fn note_kernel_read(&mut self, count: usize) {
        self.from_kernel += count as u64;
    }

    /// Notes that the kernel's stream has ended, and has been read to its end. Whatever a killed
    /// writer had yet to flush is then read from the ring, unless a reset has left a gap before it.
    pub fn note_kernel_end(&mut self) {
        if self.is_open() || self.source == Source::Remains {
            return;
        }
        let has_gap = self.from_kernel < self.start;
        let left = if has_gap { 0 } else { self.outstanding() };
        (self.tail, self.source) = ((self.head & POSITION) - left as u64, Source::Remains);
    }

    /// Copies up to `most` of the available bytes, and leaves them there.
    #[inline(always)]
    pub fn peek(&self, buffers: &mut [IoSliceMut], most: usize) -> usize {
        let (count, mut done) = (most.min(self.available()), 0);
        for buffer in buffers {
            let len = buffer.len().min(count - done);
            let position = self.tail + done as u64;
            copy_out(&self.memory, position, self.base, &mut buffer[..len]);
            done += len;
        }
        count
    }

    /// Consumes up to `most` of the available bytes. Those beyond the room in `buffers` are dropped.
    /// None are moved if the writer has just reclaimed them.
    #[inline(always)]
    pub fn read(&mut self, buffers: &mut [IoSliceMut], most: usize) -> Result<Step, Corrupt> {
        let moved = self.peek(buffers, most);
        let (old, new) = (self.tail, self.tail + moved as u64);
        if self.source == Source::Ring && moved > 0 {
            match (self.memory.word(Word::Tail)).compare_exchange(old, new, SeqCst, SeqCst) {
                Ok(_) => {}
                Err(tail) if tail == old | FROZEN => {
                    self.source = Source::Kernel;
                    return Ok(Step::default());
                }
                Err(_) => return Err(Corrupt),
            }
        }
        self.tail = new;
        let writer = self.memory.word(Word::Writer);
        let must_wake = moved > 0 && take_arming(writer, writer.load(SeqCst));
        Ok(Step { moved, must_wake })
    }

    /// Asks to be woken by the writer's next step. The caller must then look at it again.
    pub fn arm(&self) {
        self.memory.word(Word::Reader).fetch_or(ARMED, SeqCst);
    }

    pub fn disarm(&self) {
        let word = self.memory.word(Word::Reader);
        take_arming(word, word.load(Relaxed));
    }

    /// Asks the writer to reclaim the ring. Once nothing is [outstanding](Self::outstanding) after
    /// this, the rest of the stream is sure to come through the kernel.
    pub fn leave(&mut self, for_good: bool) -> Result<(), Corrupt> {
        let flags = LEAVING | if for_good { FOR_GOOD } else { 0 };
        self.memory.word(Word::Reader).fetch_or(flags, SeqCst);
        self.refresh()
    }
}
