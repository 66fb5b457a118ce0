//! Drives both ends of a ring by arbitrary bytes, beside a peer that scribbles on it. The fuzz target
//! `local` compiles this file, and a test runs it on random inputs.
//!
//! Whatever is scribbled, no step may panic, leave the ring, or move more than was asked. Until the
//! first scribble, the reader must get exactly the writer's stream, wherever the writer stops.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::ring::{Corrupt, Memory, Reader, Word, Writer};

const CAPACITY: usize = 23;

#[derive(Default)]
struct Small {
    words: [AtomicU64; 6],
    bytes: RefCell<[u8; CAPACITY]>,
}

impl Memory for &Small {
    const CAPACITY: usize = CAPACITY;
    const RESIDENT: usize = 8;

    fn word(&self, word: Word) -> &AtomicU64 {
        &self.words[word as usize]
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        self.bytes.borrow_mut()[at..][..bytes.len()].copy_from_slice(bytes);
    }

    fn read(&self, at: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.bytes.borrow()[at..][..bytes.len()]);
    }

    fn trim(&self) {
        self.bytes.borrow_mut()[Self::RESIDENT..].fill(0);
    }

    fn wake_futex(&self) {}
}

struct Run<'a> {
    memory: &'a Small,
    writer: Writer<&'a Small>,
    reader: Reader<&'a Small>,
    kernel: VecDeque<u8>,
    written: usize,
    read: usize,
    is_honest: bool,
}

/// Gives how many bytes were read, unless an end found the ring damaged.
pub fn run(input: &[u8]) -> Option<usize> {
    let memory = Small::default();
    let mut run = Run {
        memory: &memory,
        writer: Writer::new(&memory),
        reader: Reader::join(&memory, 0),
        kernel: VecDeque::new(),
        written: 0,
        read: 0,
        is_honest: true,
    };
    let mut steps = input.as_chunks().0.iter();
    let outcome = steps.try_for_each(|&[step, value]| run.step(step, value));
    let outcome = outcome.and_then(|()| run.finish());
    assert!(
        outcome.is_ok() || !run.is_honest,
        "an honest peer was blamed"
    );
    outcome.ok().map(|()| run.read)
}

impl Run<'_> {
    fn step(&mut self, step: u8, value: u8) -> Result<(), Corrupt> {
        let len = usize::from(value % 32);
        match step {
            0..80 => self.write(len)?,
            80..170 => _ = self.read(len)?,
            170..190 if self.writer.is_fresh() => self.writer.start(self.written as u64, 1 + len),
            190..194 => _ = self.writer.reclaim()?,
            194..197 => self.reader.leave(value & 1 == 0)?,
            197..220 if self.is_flushing() => {
                let mut buffer = [0; 32];
                let bytes = self.writer.unflushed(&mut buffer[..len]);
                self.kernel.extend(bytes);
                self.writer.note_flushed(bytes.len());
            }
            220..230 => self.writer.trim()?,
            230..235 => self.reader.arm(),
            235..240 => self.writer.arm(),
            240..245 => _ = self.reader.arm_futex(),
            252.. => self.scribble(step, value),
            _ => {}
        }
        Ok(())
    }

    fn is_flushing(&self) -> bool {
        !(self.writer.is_fresh() || self.writer.is_open() || self.writer.is_done())
    }

    fn scribble(&mut self, how: u8, value: u8) {
        let (word, amount) = (
            &self.memory.words[usize::from(value % 6)],
            u32::from(value / 4),
        );
        let old = word.load(Relaxed);
        let new = match how % 4 {
            0 => old ^ 1 << amount,
            1 => old.wrapping_add(amount.into()),
            2 => old.wrapping_sub(amount.into()),
            _ => u64::MAX >> amount,
        };
        word.store(new, Relaxed);
        self.is_honest = false;
    }

    fn write(&mut self, len: usize) -> Result<(), Corrupt> {
        let bytes: Vec<u8> = (self.written..).take(len).map(|at| at as u8).collect();
        if self.writer.is_open() {
            let (first, second) = bytes.split_at(len / 3);
            let moved = (self.writer.write(&[first, second].map(IoSlice::new), len)?).moved;
            assert!(moved <= len && self.writer.queued()? <= CAPACITY);
            self.written += moved;
        } else if !self.is_flushing() {
            self.kernel.extend(bytes);
            self.written += len;
        }
        Ok(())
    }

    fn read(&mut self, len: usize) -> Result<usize, Corrupt> {
        let mut bytes = vec![0; len];
        self.reader.refresh()?;
        assert!(self.reader.available().max(self.reader.outstanding()) <= CAPACITY);
        if self.reader.available() > 0 {
            let (first, second) = bytes.split_at_mut(len / 2);
            let step = self
                .reader
                .read(&mut [first, second].map(IoSliceMut::new), len)?;
            assert!(step.moved <= len);
            bytes.truncate(step.moved);
        } else {
            bytes = self.kernel.drain(..len.min(self.kernel.len())).collect();
            self.reader.note_kernel_read(bytes.len());
        }
        let is_right = bytes
            .iter()
            .zip(self.read..)
            .all(|(&byte, at)| byte == at as u8);
        assert!(
            is_right || !self.is_honest,
            "wrong bytes after {}",
            self.read
        );
        self.read += bytes.len();
        Ok(bytes.len())
    }

    /// The writer is killed where it stands.
    fn finish(&mut self) -> Result<(), Corrupt> {
        while self.read(7)? > 0 || !self.kernel.is_empty() {}
        self.reader.note_kernel_end();
        while self.read(7)? > 0 {}
        assert!(
            self.read == self.written || !self.is_honest,
            "bytes were lost"
        );
        Ok(())
    }
}

#[test]
fn random_steps_keep_the_stream_and_scribbles_are_caught() {
    let mut random = fastrand::Rng::with_seed(0);
    let outcomes: Vec<_> = (0..20_000)
        .map(|_| {
            run(&(0..random.usize(..200))
                .map(|_| random.u8(..))
                .collect::<Vec<_>>())
        })
        .collect();
    let count = |test: fn(&Option<usize>) -> bool| outcomes.iter().filter(|it| test(it)).count();
    assert!(count(Option::is_none) > 1000 && count(|read| *read > Some(100)) > 1000);
}
