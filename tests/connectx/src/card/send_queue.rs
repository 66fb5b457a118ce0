//! A send queue: a circle of 64-byte blocks, and a record of how many the program has filled.

use rustix::io::{Errno, Result};
use softverbs::wire::Outbox;

use super::completion_queue::{CompletionQueue, Entry, Origin, Syndrome};
use super::descriptor::{BLOCK, CONSUMED, Control, Descriptor, Fault, Part, UNIT};
use super::regions::Regions;
use crate::options::Options;
use crate::program::Memory;

/// Where the count of filled blocks is in a pair's doorbell record.
const FILLED: u64 = 4;

pub struct SendQueue {
    buffer: u64,
    record: u64,
    /// A power of two.
    blocks: usize,
    consumed: u64,
    earlier_laps: u64,
    /// From now on every request is flushed.
    pub has_failed: bool,
    pub tso_requests: u64,
}

/// What a send queue works with.
pub struct Sending<'a> {
    pub options: &'a Options,
    pub memory: &'a Memory,
    pub regions: &'a Regions,
    pub domain: u32,
    pub origin: Origin,
    pub completions: &'a mut CompletionQueue,
    pub outbox: &'a mut Outbox,
    pub mtu: usize,
}

/// A fault, and the index of the descriptor that has it.
pub type Rejection = (u16, Fault);

enum Failure {
    Rejected(Fault),
    /// The program's memory is gone.
    Memory(Errno),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Rejected(fault)
    }
}

impl SendQueue {
    pub fn new(buffer: u64, record: u64, blocks: usize) -> Self {
        Self {
            buffer,
            record,
            blocks,
            consumed: 0,
            earlier_laps: 0,
            has_failed: false,
            tso_requests: 0,
        }
    }

    pub fn reset(&mut self) {
        (self.earlier_laps, self.consumed, self.has_failed) = (self.laps(), 0, false);
    }

    /// Carries out every descriptor up to the doorbell record. The first bad one fails the queue.
    pub fn run(&mut self, with: &mut Sending<'_>) -> Result<Option<Rejection>> {
        let filled = with.memory.counter(self.record + FILLED)? as u16;
        let posted = filled.wrapping_sub(self.consumed as u16);
        if usize::from(posted) > self.blocks {
            let is_news = !std::mem::replace(&mut self.has_failed, true);
            return Ok(is_news.then_some((self.consumed as u16, Fault::Overrun(posted))));
        }
        let mut bytes = vec![0; usize::from(posted) * BLOCK];
        let (address, len) = self.stretch(bytes.len());
        with.memory.read(address, &mut bytes[..len])?;
        with.memory.read(self.buffer, &mut bytes[len..])?;
        // Before any completion, which would let the program fill these blocks again.
        if !with.options.unchecked {
            let marks = CONSUMED.repeat(bytes.len() / UNIT);
            with.memory.write(address, &marks[..len])?;
            with.memory.write(self.buffer, &marks[len..])?;
        }

        let (mut rest, mut rejection) = (&bytes[..], None);
        while let Some(first) = rest.first_chunk() {
            let control = Control::parse(first);
            let request = self.consumed as u16;
            let origin = Origin {
                request,
                ..with.origin
            };
            let entry = match (!self.has_failed).then(|| self.send(&control, rest, with)) {
                None => Some(Entry::send_failed(origin, Syndrome::Flushed)),
                Some(Ok(())) => (control.is_signalled).then(|| Entry::sent(origin, control.opcode)),
                Some(Err(Failure::Memory(errno))) => return Err(errno),
                Some(Err(Failure::Rejected(fault))) => {
                    let syndrome = match fault {
                        Fault::Protection(_) => Syndrome::Protection,
                        _ => Syndrome::Operation,
                    };
                    (self.has_failed, rejection) = (true, Some((request, fault)));
                    Some(Entry::send_failed(origin, syndrome))
                }
            };
            if let Some(entry) = entry {
                with.completions.push(with.memory, entry)?;
            }
            let blocks = control.blocks().min(rest.len() / BLOCK);
            self.consumed += blocks as u64;
            rest = &rest[blocks * BLOCK..];
        }
        Ok(rejection)
    }

    fn send(
        &mut self,
        control: &Control,
        posted: &[u8],
        with: &mut Sending<'_>,
    ) -> std::result::Result<(), Failure> {
        control.check(self.consumed as u16, with.origin.pair, posted.len() / BLOCK)?;
        let least = with.options.card.least_inline_header();
        let Some(descriptor) = Descriptor::parse(control, &posted[..control.units * UNIT], least)?
        else {
            return Ok(());
        };
        if !with.options.unchecked {
            descriptor.check_declared_length()?;
        }
        let mut frame = descriptor.header.to_vec();
        for part in &descriptor.parts {
            match *part {
                Part::Inline(bytes) => frame.extend_from_slice(bytes),
                Part::Pointer(pointer) => {
                    let address = pointer.resolve(with.regions, with.domain, false);
                    let address = address.ok_or(Fault::Protection(pointer))?;
                    let start = frame.len();
                    frame.resize(start + pointer.len as usize, 0);
                    let read = with.memory.read(address, &mut frame[start..]);
                    read.map_err(Failure::Memory)?;
                }
            }
        }
        match descriptor.segment_size {
            Some(size) => {
                self.tso_requests += 1;
                (with.outbox).push_segmented(&frame, descriptor.header.len(), size, with.mtu);
            }
            None => with.outbox.push(&mut frame, descriptor.wants_checksums),
        }
        Ok(())
    }

    /// Where the next `len` bytes start, and how many of them come before the queue's end.
    fn stretch(&self, len: usize) -> (u64, usize) {
        let offset = (self.consumed % self.blocks.max(1) as u64) as usize * BLOCK;
        let to_end = self.blocks * BLOCK - offset;
        (self.buffer + offset as u64, len.min(to_end))
    }

    pub fn laps(&self) -> u64 {
        self.earlier_laps + self.consumed / self.blocks.max(1) as u64
    }

    pub fn bytes(&self) -> u64 {
        (self.blocks * BLOCK) as u64
    }
}
