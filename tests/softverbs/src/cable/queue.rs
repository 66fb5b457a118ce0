//! Messages from one port to another. It has no lock, so either end may be killed at any moment.
//!
//! A record is a length and a message, and the reader polls the next length, which is zero until the
//! message is whole. The memory has two halves. The writer changes to the other one as soon as the
//! reader has left that, so a queue that is read promptly stays within a few cached pages.

use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::mm::{Advice, madvise};

/// The least that can wait, which is more than the deepest receive queue of a ring takes.
const HALF: usize = 8 << 20;
pub const LEN: usize = 2 * HALF;
/// How far into a half the writer goes before it looks for a chance to change.
const HOT: usize = 4096;
const LINE: usize = 64;
const LENGTH: usize = size_of::<u32>();
/// In place of a length: the next record starts the other half.
const CHANGE: u32 = u32::MAX;

#[repr(C, align(64))]
struct Position(AtomicUsize);

#[repr(C)]
pub struct Positions {
    write: Position,
    read: Position,
}

pub struct Queue<'a> {
    write: &'a AtomicUsize,
    read: &'a AtomicUsize,
    memory: NonNull<u8>,
}

impl<'a> Queue<'a> {
    /// # Safety
    /// `memory` must be [`LEN`] bytes of whole pages that live for `'a`, and belong to `positions`.
    pub unsafe fn new(positions: &'a Positions, memory: NonNull<u8>) -> Self {
        Queue {
            write: &positions.write.0,
            read: &positions.read.0,
            memory,
        }
    }

    /// Steps over a record that the last writer was killed too soon to count.
    pub fn take_over_writing(&self) {
        self.fault_in();
        let mut at = self.write.load(Relaxed);
        while let length @ 1.. = self.length(at).load(Acquire) {
            at = following(at, length);
        }
        self.write.store(at, Relaxed);
    }

    /// Discards what was sent to the last reader.
    pub fn take_over_reading(&self) {
        self.fault_in();
        self.drain(|_| {});
    }

    pub fn is_all_read(&self) -> bool {
        self.read.load(Relaxed) == self.write.load(Relaxed)
    }

    /// Loses the message if the queue is full.
    pub fn push(&self, message: &[u8]) {
        let mut at = self.write.load(Relaxed);
        if at % HALF >= HOT && self.read.load(Acquire) / HALF == at / HALF {
            at = self.publish(at, CHANGE);
        }
        // The next record's length must fit too.
        if at % HALF + record_len(message.len()) < HALF {
            // SAFETY: the bytes are in this half, and the reader leaves them alone until `publish`.
            unsafe { self.message(at, message.len()) }.copy_from_slice(message);
            self.publish(at, message.len() as u32);
        }
    }

    fn publish(&self, at: usize, length: u32) -> usize {
        let next = following(at, length);
        self.length(next).store(0, Relaxed);
        self.length(at).store(length, Release);
        self.write.store(next, Relaxed);
        next
    }

    /// Ends even under a flood, since the writer changes halves at most once meanwhile.
    pub fn drain(&self, mut receive: impl FnMut(&mut [u8])) {
        let start = self.read.load(Relaxed);
        let mut at = start;
        while let length @ 1.. = self.length(at).load(Acquire) {
            if length != CHANGE {
                // SAFETY: the record is the reader's until it stores its position.
                receive(unsafe { self.message(at, length as usize) });
            }
            at = following(at, length);
        }
        if at != start {
            self.read.store(at, Release);
        }
    }

    /// Spares the first frames their page faults.
    fn fault_in(&self) {
        for half in [0, HALF] {
            // SAFETY: the range is within the memory, and the advice changes no contents.
            let _ = unsafe {
                let start = self.memory.add(half).as_ptr().cast();
                madvise(start, 2 * HOT, Advice::LinuxPopulateWrite)
            };
        }
    }

    fn length(&self, at: usize) -> &AtomicU32 {
        assert!(at < LEN && at.is_multiple_of(LINE));
        // SAFETY: just checked.
        unsafe { self.memory.add(at).cast().as_ref() }
    }

    /// # Safety
    /// The other end must not use the record meanwhile.
    #[allow(clippy::mut_from_ref, reason = "the memory is shared, and not `self`")]
    unsafe fn message(&self, at: usize, len: usize) -> &mut [u8] {
        assert!(at + LENGTH + len <= LEN);
        // SAFETY: just checked; the rest is the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.memory.add(at + LENGTH).as_ptr(), len) }
    }
}

fn record_len(message_len: usize) -> usize {
    (LENGTH + message_len).next_multiple_of(LINE)
}

fn following(at: usize, length: u32) -> usize {
    match length {
        CHANGE if at < HALF => HALF,
        CHANGE => 0,
        _ => at + record_len(length as usize),
    }
}
