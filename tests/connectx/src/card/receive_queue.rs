//! A receive queue: a circle of lists of buffers, and a record of how many the program has posted.

use rustix::io::Result;
use softverbs::wire::WireFrame;

use super::completion_queue::{CompletionQueue, Entry, Origin, Syndrome};
use super::regions::{Pointer, Regions};
use crate::program::Memory;

/// Ends a list that is shorter than its slot.
const END_OF_LIST: u32 = 0x100;

pub struct ReceiveQueue {
    buffer: u64,
    record: u64,
    /// A power of two.
    slots: u64,
    slot_len: usize,
    consumed: u64,
    earlier_laps: u64,
    /// As last read from the record.
    posted: u16,
    /// From now on every request is flushed.
    pub has_failed: bool,
    /// Frames that found no buffer, or one that was too short.
    pub dropped: u64,
}

/// What a receive queue works with.
pub struct Receiving<'a> {
    pub memory: &'a Memory,
    pub regions: &'a Regions,
    pub domain: u32,
    pub origin: Origin,
    pub completions: &'a mut CompletionQueue,
}

impl ReceiveQueue {
    pub fn new(buffer: u64, record: u64, slots: u64, slot_len: usize) -> Self {
        Self {
            buffer,
            record,
            slots,
            slot_len,
            consumed: 0,
            earlier_laps: 0,
            posted: 0,
            has_failed: false,
            dropped: 0,
        }
    }

    pub fn reset(&mut self) {
        self.earlier_laps = self.laps();
        (self.consumed, self.posted, self.has_failed) = (0, 0, false);
    }

    /// Puts a frame in the next buffer. Gives a pointer that may not be written, which fails the queue.
    pub fn receive(
        &mut self,
        frame: &WireFrame<'_>,
        with: &mut Receiving<'_>,
    ) -> Result<Option<Pointer>> {
        if self.has_failed || !self.has_buffer(with.memory)? {
            self.dropped += 1;
            return Ok(None);
        }
        let mut list = vec![0; self.slot_len];
        let slot = self.buffer + self.consumed % self.slots * self.slot_len as u64;
        with.memory.read(slot, &mut list)?;
        let pointers = list.as_chunks().0.iter().map(Pointer::parse);
        let pointers = pointers.take_while(|pointer| pointer.key != END_OF_LIST);
        if pointers.clone().map(|it| it.len as usize).sum::<usize>() < frame.len {
            self.dropped += 1;
            return Ok(None);
        }
        let (origin, bytes) = (self.consume(with), frame.parts.concat());
        let mut rest = &bytes[..];
        for pointer in pointers {
            let Some(address) = pointer.resolve(with.regions, with.domain, true) else {
                self.has_failed = true;
                let entry = Entry::receive_failed(origin, Syndrome::Protection);
                with.completions.push(with.memory, entry)?;
                return Ok(Some(pointer));
            };
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(pointer.len as usize));
            with.memory.write(address, piece)?;
        }
        let entry = Entry::received(origin, frame.len, frame.checksum_ok);
        with.completions.push(with.memory, entry).map(|()| None)
    }

    /// Gives back the buffers of a failed queue.
    pub fn flush(&mut self, with: &mut Receiving<'_>) -> Result<()> {
        while self.has_failed && self.has_buffer(with.memory)? {
            let entry = Entry::receive_failed(self.consume(with), Syndrome::Flushed);
            with.completions.push(with.memory, entry)?;
        }
        Ok(())
    }

    fn has_buffer(&mut self, memory: &Memory) -> Result<bool> {
        if self.posted == self.consumed as u16 && self.slots > 0 {
            self.posted = memory.counter(self.record)? as u16;
        }
        Ok(self.posted != self.consumed as u16)
    }

    fn consume(&mut self, with: &Receiving<'_>) -> Origin {
        let request = self.consumed as u16;
        self.consumed += 1;
        Origin {
            request,
            ..with.origin
        }
    }

    pub fn laps(&self) -> u64 {
        self.earlier_laps + self.consumed / self.slots.max(1)
    }

    pub fn bytes(&self) -> u64 {
        self.slots * self.slot_len as u64
    }
}
