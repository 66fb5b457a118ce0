//! One direction of a connection: a ring of bytes with one writer and one reader, who do not trust
//! each other.
//!
//! The stream runs through the kernel's socket up to an agreed byte, then through the ring, and
//! through the socket again once the writer has *reclaimed* the ring. Reclaiming freezes the reader's
//! position in one atomic step, so each byte is either consumed here or sent there, never both.
//!
//! Each end keeps its own copy of every position, and uses a shared one only after checking it.
//! The concurrency models and the fuzzer compile this module, so it makes no system call.

mod reader;
mod writer;

use std::sync::atomic::Ordering::*;

pub use reader::Reader;
pub use writer::Writer;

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
    /// [`JOINED`], [`ARMED`], [`ON_FUTEX`], [`LEAVING`] and [`FOR_GOOD`].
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
/// A thread of the reader's may be asleep on this very word. Whoever clears this must wake it.
const ON_FUTEX: u64 = 16;
const ASLEEP: u64 = ARMED | ON_FUTEX;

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
    /// Wakes the threads that sleep on [`Word::Reader`].
    fn wake_futex(&self);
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

#[inline(always)]
fn wake_futex<M: Memory>(memory: &M, seen: u64) {
    let take = || memory.word(Word::Reader).fetch_and(!ON_FUTEX, SeqCst);
    if seen & ON_FUTEX != 0 && take() & ON_FUTEX != 0 {
        memory.wake_futex();
    }
}
