//! A completion queue: the card writes 64-byte entries, and the program says how many it has read.

use bytemuck::{Pod, Zeroable};
use rustix::io::Result;

use super::clock;
use crate::program::Memory;

/// The doorbell record holds two counters, each of 24 bits.
const CONSUMED: u64 = 0;
const ARMED: u64 = 4;
const COUNTER_MASK: u32 = 0xff_ffff;
const ONLY_SOLICITED: u32 = 1 << 24;

const SENT: u8 = 0;
const RECEIVED: u8 = 2;
const SEND_FAILED: u8 = 13;
const RECEIVE_FAILED: u8 = 14;
const BOTH_CHECKSUMS_VALID: u8 = 0b110;
const IPV4: u8 = 2 << 2;

/// Why a request failed.
#[derive(Clone, Copy)]
pub enum Syndrome {
    Operation = 2,
    Protection = 4,
    Flushed = 5,
}

/// `struct mlx5_cqe64`, big-endian.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Entry {
    _unused: [u8; 28],
    checksums: u8,
    header_types: u8,
    _vlan: u16,
    user_index: u32,
    _immediate: [u8; 8],
    len: u32,
    /// In a failure's entry, the last byte is the syndrome.
    timestamp: [u8; 8],
    opcode_and_pair: u32,
    request: u16,
    _signature: u8,
    kind_and_owner: u8,
}

/// The request that an entry is about.
#[derive(Clone, Copy)]
pub struct Origin {
    pub pair: u32,
    /// What the provider calls that pair.
    pub user_index: u32,
    pub request: u16,
}

impl Entry {
    fn new(kind: u8, origin: Origin, opcode: u8) -> Self {
        Self {
            user_index: origin.user_index.to_be(),
            opcode_and_pair: (u32::from(opcode) << 24 | origin.pair).to_be(),
            request: origin.request.to_be(),
            kind_and_owner: kind << 4,
            ..Self::zeroed()
        }
    }

    pub fn sent(origin: Origin, opcode: u8) -> Self {
        Self::new(SENT, origin, opcode)
    }

    pub fn received(origin: Origin, len: usize, is_valid_ipv4: bool) -> Self {
        let mut entry = Self::new(RECEIVED, origin, 0);
        entry.len = (len as u32).to_be();
        if is_valid_ipv4 {
            (entry.checksums, entry.header_types) = (BOTH_CHECKSUMS_VALID, IPV4);
        }
        entry
    }

    pub fn send_failed(origin: Origin, syndrome: Syndrome) -> Self {
        Self::new(SEND_FAILED, origin, 0).with(syndrome)
    }

    pub fn receive_failed(origin: Origin, syndrome: Syndrome) -> Self {
        Self::new(RECEIVE_FAILED, origin, 0).with(syndrome)
    }

    fn with(mut self, syndrome: Syndrome) -> Self {
        self.timestamp[7] = syndrome as u8;
        self
    }

    fn is_failure(&self) -> bool {
        self.kind_and_owner >> 4 >= SEND_FAILED
    }
}

#[derive(Default)]
pub struct CompletionQueue {
    buffer: u64,
    record: u64,
    /// A power of two.
    size: u32,
    produced: u64,
    /// As last read from the record.
    consumed: u32,
    /// The arming request that was last read from the record.
    seen_request: u32,
    /// The request in force.
    armed: Option<u32>,
    /// How many events the queue has given. A request must quote the low two bits.
    events: u32,
    is_event_due: bool,
    pub has_overrun: bool,
    /// It was created with timestamps. A real card may stamp the entries of others too.
    pub has_stamps: bool,
    /// What the library calls this queue in events.
    pub user_handle: u64,
    /// The identity of its channel.
    pub channel: Option<(u64, u64)>,
    /// Events put on the channel, and on the context's asynchronous one.
    pub completion_events: u32,
    pub async_events: u32,
}

impl CompletionQueue {
    pub const ENTRY: usize = size_of::<Entry>();

    pub fn new(buffer: u64, record: u64, size: u32) -> Self {
        Self {
            buffer,
            record,
            size,
            ..Self::default()
        }
    }

    pub fn push(&mut self, memory: &Memory, mut entry: Entry) -> Result<()> {
        if self.waiting() >= self.size {
            self.consumed = memory.counter(self.record + CONSUMED)?;
            self.has_overrun |= self.waiting() >= self.size;
        }
        if self.has_overrun {
            return Ok(());
        }
        let address = self.buffer + self.produced % u64::from(self.size) * Self::ENTRY as u64;
        if self.has_stamps && !entry.is_failure() {
            entry.timestamp = clock::ticks().to_be_bytes();
        }
        entry.kind_and_owner |= self.laps() as u8 & 1;
        // The program may read the entry as soon as its last byte changes.
        let (body, owner) = bytemuck::bytes_of(&entry).split_at(Self::ENTRY - 1);
        memory.write(address, body)?;
        memory.write(address + body.len() as u64, owner)?;
        self.produced += 1;
        let is_wanted = |request: &mut u32| *request & ONLY_SOLICITED == 0 || entry.is_failure();
        if self.armed.take_if(is_wanted).is_some() {
            self.fire();
        }
        Ok(())
    }

    /// Follows the record's arming request, after a write to the register. A later write for
    /// another queue may have replaced ours, so a changed record counts even if not `is_named`.
    pub fn arm(&mut self, memory: &Memory, is_named: bool) -> Result<()> {
        let request = memory.counter(self.record + ARMED)?;
        let has_changed = std::mem::replace(&mut self.seen_request, request) != request;
        // A request from before the last event was fetched is ignored: that event answers it.
        if !(is_named || has_changed) || request >> 28 & 3 != self.events & 3 {
            return Ok(());
        }
        self.armed = Some(request);
        // The request says how far the program had read. Anything newer fires at once.
        if request & ONLY_SOLICITED == 0 && (request ^ self.produced as u32) & COUNTER_MASK != 0 {
            self.armed = None;
            self.fire();
        }
        Ok(())
    }

    fn fire(&mut self) {
        self.events = self.events.wrapping_add(1);
        self.is_event_due = true;
    }

    pub fn take_event(&mut self) -> bool {
        std::mem::take(&mut self.is_event_due)
    }

    fn waiting(&self) -> u32 {
        (self.produced as u32).wrapping_sub(self.consumed) & COUNTER_MASK
    }

    pub fn laps(&self) -> u64 {
        self.produced / u64::from(self.size)
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.size) * Self::ENTRY as u64
    }
}
