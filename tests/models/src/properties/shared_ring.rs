//! A ring in shared memory, and the moves between it and the kernel's socket. The two ends act as
//! `local/connection` does.

#[allow(dead_code)]
#[path = "../../../../preload/src/local/ring/mod.rs"]
mod ring;

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use ring::{Memory, Reader, Word, Writer};

use crate::explore::{assert_caught, explore, spawn};
use crate::sys::sync::{AtomicU8, AtomicU64, Mutex};
use crate::world::Fault;

/// The bytes are relaxed atomics, so a read that the words do not order may give an old one.
#[derive(Default)]
struct Connection {
    words: [AtomicU64; 6],
    bytes: [AtomicU8; 3],
    kernel: Mutex<VecDeque<u8>>,
    futex_wakes: Cell<u32>,
}

type Shared = Rc<Connection>;

impl Memory for Shared {
    const CAPACITY: usize = 3;
    const RESIDENT: usize = 1;

    fn word(&self, word: Word) -> &AtomicU64 {
        &self.words[word as usize]
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        (self.bytes[at..].iter().zip(bytes)).for_each(|(cell, &byte)| cell.store(byte, Relaxed));
    }

    fn read(&self, at: usize, bytes: &mut [u8]) {
        (self.bytes[at..].iter().zip(bytes)).for_each(|(cell, byte)| *byte = cell.load(Relaxed));
    }

    fn trim(&self) {
        (self.bytes[Self::RESIDENT..].iter()).for_each(|cell| cell.store(0, Relaxed));
    }

    fn wake_futex(&self) {
        self.futex_wakes.update(|wakes| wakes + 1);
    }
}

struct Sender(Writer<Shared>, Shared);

impl Sender {
    /// Gives whether the reader must be woken.
    fn write(&mut self, bytes: &[u8]) -> bool {
        let step = self.0.write(&[IoSlice::new(bytes)], bytes.len()).unwrap();
        assert_eq!(step.moved, bytes.len());
        if self.0.is_reader_leaving() {
            self.go_back(usize::MAX);
        }
        step.must_wake
    }

    /// Reclaims the ring, and flushes at most so many bytes.
    fn go_back(&mut self, most: usize) {
        self.0.reclaim().unwrap();
        for _ in 0..most {
            if self.0.is_done() {
                break;
            }
            let byte = self.0.unflushed(&mut [0])[0];
            self.1.kernel.lock().push_back(byte);
            self.0.note_flushed(1);
        }
    }
}

struct Receiver {
    reader: Reader<Shared>,
    shared: Shared,
    stream: Vec<u8>,
    from_ring: usize,
}

impl Receiver {
    /// Takes a byte, if one has come. Gives whether the writer must be woken.
    fn read(&mut self) -> bool {
        self.reader.refresh().unwrap();
        if self.reader.available() == 0 {
            let byte = self.shared.kernel.lock().pop_front();
            self.reader.note_kernel_read(byte.iter().len());
            self.stream.extend(byte);
            return false;
        }
        let mut byte = [0];
        let step = (self.reader.read(&mut [IoSliceMut::new(&mut byte)], 1)).unwrap();
        self.stream.extend(&byte[..step.moved]);
        self.from_ring += step.moved;
        step.must_wake
    }

    /// Reads on to the end, after the writer has gone.
    fn finish(&mut self, expected: &[u8]) -> usize {
        expected.iter().for_each(|_| _ = self.read());
        self.reader.note_kernel_end();
        expected.iter().for_each(|_| _ = self.read());
        assert_eq!(self.stream, expected, "bytes were lost or repeated");
        self.from_ring
    }
}

fn connect() -> (Sender, Receiver) {
    let shared = Shared::default();
    let receiver = Receiver {
        reader: Reader::join(Rc::clone(&shared), 0),
        shared: Rc::clone(&shared),
        stream: Vec::new(),
        from_ring: 0,
    };
    (Sender(Writer::new(Rc::clone(&shared)), shared), receiver)
}

/// One byte goes through the kernel and two to the ring, which is then reclaimed. The writer is
/// killed once it has flushed `flushed` bytes. Gives how many the reader had from the ring.
fn there_and_back(flushed: usize) -> usize {
    let (mut sender, mut receiver) = connect();
    let writing = spawn(move || {
        sender.1.kernel.lock().push_back(1);
        sender.0.start(1, 3);
        sender.write(&[2, 3]);
        sender.go_back(flushed);
    });
    (0..3).for_each(|_| _ = receiver.read());
    writing.join().unwrap();
    receiver.finish(&[1, 2, 3])
}

#[test]
fn each_byte_comes_once_on_the_way_to_the_ring_and_back() {
    assert_eq!(explore(3, || there_and_back(2)), [0, 1, 2]);
}

#[test]
fn a_writer_that_is_killed_while_it_flushes_loses_nothing() {
    assert_eq!(explore(2, || there_and_back(0)), [2]);
    assert_eq!(explore(2, || there_and_back(1)), [1, 2]);
}

/// Gives whether the reader could go at once, and so read only the kernel's socket.
fn leave_beside_a_write(heeds_reader: bool) -> bool {
    let (mut sender, mut receiver) = connect();
    sender.0.start(0, 3);
    let writing = spawn(move || match heeds_reader {
        true => _ = sender.write(&[1]),
        false => _ = sender.0.write(&[IoSlice::new(&[1])], 1),
    });
    receiver.reader.leave(true).unwrap();
    let has_gone = receiver.reader.outstanding() == 0;
    writing.join().unwrap();
    assert!(
        !has_gone || *receiver.shared.kernel.lock() == [1],
        "a byte is left behind"
    );
    has_gone
}

#[test]
fn a_reader_that_leaves_an_empty_ring_leaves_nothing_behind() {
    assert_eq!(explore(4, || leave_beside_a_write(true)), [false, true]);
}

#[test]
#[should_panic(expected = "left behind")]
fn the_model_fails_if_the_writer_does_not_heed_a_reader_that_leaves() {
    explore(4, || leave_beside_a_write(false));
}

#[test]
fn rewinding_and_trimming_never_move_an_unread_byte() {
    let results = explore(3, || {
        let (mut sender, mut receiver) = connect();
        sender.0.start(0, 3);
        let writing = spawn(move || {
            sender.write(&[1, 2]);
            sender.0.trim().unwrap();
            sender.write(&[3]);
            sender.0.is_spread()
        });
        (0..3).for_each(|_| _ = receiver.read());
        let is_spread = writing.join().unwrap();
        receiver.finish(&[1, 2, 3]);
        is_spread
    });
    assert_eq!(results, [false, true]);
}

/// Gives whether the reader went to sleep.
fn sleep_beside_a_write() -> bool {
    let (mut sender, receiver) = connect();
    sender.0.start(0, 3);
    let before = receiver.reader.activity();
    let writing = spawn(move || sender.write(&[1]));
    receiver.reader.arm();
    let sleeps = receiver.reader.activity() == before;
    assert!(writing.join().unwrap() || !sleeps, "a wake-up is lost");
    sleeps
}

/// The same on the futex, whose word must have changed by the time of the wake-up.
fn sleep_on_the_futex_beside_a_write() -> bool {
    let (mut sender, mut receiver) = connect();
    sender.0.start(0, 3);
    receiver.reader.refresh().unwrap();
    let writing = spawn(move || sender.write(&[1]));
    let futex = receiver.reader.arm_futex();
    writing.join().unwrap();
    let is_woken = |(word, value): (&AtomicU64, u64)| {
        word.load(Relaxed) != value && receiver.shared.futex_wakes.get() == 1
    };
    assert!(futex.is_none_or(is_woken), "a wake-up is lost");
    futex.is_some()
}

/// Gives whether the writer went to sleep.
fn sleep_beside_a_read() -> bool {
    let (mut sender, mut receiver) = connect();
    sender.0.start(0, 1);
    sender.write(&[1]);
    let reading = spawn(move || receiver.read());
    sender.0.arm();
    let sleeps = !sender.0.is_writable().unwrap();
    assert!(reading.join().unwrap() || !sleeps, "a wake-up is lost");
    sleeps
}

#[test]
fn neither_end_sleeps_through_the_others_step() {
    assert_eq!(explore(4, sleep_beside_a_write), [false, true]);
    assert_eq!(explore(4, sleep_on_the_futex_beside_a_write), [false, true]);
    assert_eq!(explore(4, sleep_beside_a_read), [false, true]);
}

#[test]
fn the_model_fails_without_sequential_consistency() {
    assert_caught(Fault::WeakSeqCst, "wake-up is lost", sleep_beside_a_read);
}
