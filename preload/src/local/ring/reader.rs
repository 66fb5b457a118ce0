//! The end that reads a ring, and knows whether the next byte is there or in the kernel.

use std::io::IoSliceMut;
use std::sync::atomic::Ordering::*;

use super::*;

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

    /// Gives the word to sleep on until the writer's next step, and its value. `None` if there has
    /// been one since the last [`refresh`](Self::refresh).
    pub fn arm_futex(&self) -> Option<(&AtomicU64, u64)> {
        let word = self.memory.word(Word::Reader);
        let value = word.fetch_or(ON_FUTEX, SeqCst) | ON_FUTEX;
        (self.activity() == self.head).then_some((word, value))
    }

    pub fn disarm(&self) {
        let word = self.memory.word(Word::Reader);
        take_arming(word, word.load(Relaxed));
    }

    /// Asks the writer to reclaim the ring. Once nothing is [outstanding](Self::outstanding) after
    /// this, the rest of the stream is sure to come through the kernel.
    pub fn leave(&mut self, for_good: bool) -> Result<(), Corrupt> {
        let flags = LEAVING | if for_good { FOR_GOOD } else { 0 };
        let seen = self.memory.word(Word::Reader).fetch_or(flags, SeqCst);
        wake_futex(&self.memory, seen);
        self.refresh()
    }
}
