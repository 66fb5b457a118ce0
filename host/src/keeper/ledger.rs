//! The connections whose peers must be told if the process dies, in memory that outlives it.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{self, MemfdFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use warmwire_ring::descriptor::Descriptor;
use warmwire_stack::Flow;

use crate::platform::check_file_size;

const FIRST_CAPACITY: usize = 1024;
const MAX_CAPACITY: usize = 1 << 22;
const IN_USE: u32 = u32::MAX;
const NOWHERE: u32 = u32::MAX - 1;

/// `IN_USE` or the next free slot; the interface; both ports; both addresses as IPv6.
type Slot = [u32; 11];
const SLOT_LEN: usize = size_of::<Slot>();

/// A connection's place in a [`Ledger`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry(u32);

/// A list of connections that the keeper reads after a crash. A forked child must leak it.
///
/// It holds four million. Beyond that, or with no memory or no keeper, connections go unrecorded,
/// and their peers learn of a crash when they next send.
#[derive(Debug)]
pub struct Ledger {
    file: Option<Descriptor>,
    slots: *mut Slot,
    capacity: usize,
    /// The slots from here on were never used.
    used: usize,
    free: u32,
}

// SAFETY: the mapping belongs to the process, and is written only through `&mut self`.
unsafe impl Send for Ledger {}

impl Ledger {
    /// `share` gives the memory to the keeper.
    pub(super) fn new(share: impl FnOnce(BorrowedFd<'_>) -> io::Result<()>) -> Ledger {
        let file = fs::memfd_create(c"warmwire-ledger", MemfdFlags::CLOEXEC)
            .map_err(io::Error::from)
            .and_then(Descriptor::keep);
        let mut ledger = Ledger {
            file: file.ok(),
            slots: ptr::null_mut(),
            capacity: 0,
            used: 0,
            free: NOWHERE,
        };
        if ledger.grow().is_ok() {
            let _ = ledger.file.as_ref().map(|file| share(file.as_fd()));
        }
        ledger
    }

    /// Adds a connection. Makes a system call only when the list must double.
    #[inline]
    pub fn record(&mut self, flow: Flow, interface: u32) -> Entry {
        let index = if self.free != NOWHERE {
            let index = self.free as usize;
            self.free = self.slot(index)[0].load(Ordering::Relaxed);
            index
        } else if self.used < self.capacity || self.grow().is_ok() {
            self.used += 1;
            self.used - 1
        } else {
            return Entry(NOWHERE);
        };
        let ([state, words @ ..], [_, values @ ..]) = (self.slot(index), encode(flow, interface));
        for (word, &value) in words.iter().zip(&values) {
            word.store(value, Ordering::Relaxed);
        }
        // Last, since the process may die at any instruction.
        state.store(IN_USE, Ordering::Release);
        Entry(index as u32)
    }

    /// Removes a connection.
    #[inline]
    pub fn erase(&mut self, Entry(index): Entry) {
        if (index as usize) < self.used {
            let state = &self.slot(index as usize)[0];
            if state.load(Ordering::Relaxed) == IN_USE {
                state.store(self.free, Ordering::Relaxed);
                self.free = index;
            }
        }
    }

    fn slot(&self, index: usize) -> &[AtomicU32; 11] {
        // SAFETY: every caller's index is below `used`, and so inside the mapping.
        unsafe { &*self.slots.add(index).cast() }
    }

    #[cold]
    fn grow(&mut self) -> rustix::io::Result<()> {
        let file = self.file.as_ref().ok_or(Errno::BADF)?;
        let capacity = (self.capacity * 2).max(FIRST_CAPACITY);
        let (old_len, len) = (self.capacity * SLOT_LEN, capacity * SLOT_LEN);
        if capacity > MAX_CAPACITY || check_file_size(len as u64).is_err() {
            return Err(Errno::FBIG);
        }
        // Allocated now, so that no later store can raise SIGBUS.
        rustix::io::retry_on_intr(|| {
            fs::fallocate(file, fs::FallocateFlags::empty(), 0, len as u64)
        })?;
        // SAFETY: the kernel chooses the address, and no slot is borrowed.
        unsafe {
            let start = if self.slots.is_null() {
                let (access, flags) = (
                    ProtFlags::READ | ProtFlags::WRITE,
                    MapFlags::SHARED | MapFlags::POPULATE,
                );
                mm::mmap(ptr::null_mut(), len, access, flags, file, 0)?
            } else {
                mm::mremap(self.slots.cast(), old_len, len, MremapFlags::MAYMOVE)?
            };
            let _ = mm::madvise(start, len, Advice::LinuxDontFork);
            self.slots = start.cast();
        }
        self.capacity = capacity;
        Ok(())
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        if let (Some(file), false) = (&self.file, self.slots.is_null()) {
            // SAFETY: the pages are ours, and no borrow outlives `self`.
            let _ = unsafe { mm::munmap(self.slots.cast(), self.capacity * SLOT_LEN) };
            let _ = fs::ftruncate(file, 0);
        }
    }
}

#[inline]
fn encode(flow: Flow, interface: u32) -> Slot {
    let ports = u32::from(flow.local.port()) << 16 | u32::from(flow.remote.port());
    let mut slot = [IN_USE, interface, ports, 0, 0, 0, 0, 0, 0, 0, 0];
    for (end, at) in [(flow.local, 3), (flow.remote, 7)] {
        let bits = match end.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
            IpAddr::V6(address) => address.to_bits(),
        };
        for word in 0..4 {
            slot[at + word] = (bits >> (96 - 32 * word)) as u32;
        }
    }
    slot
}

fn decode(slot: Slot) -> Option<(Flow, u32)> {
    let end = |words: &[u32], port: u32| {
        let bits = words
            .iter()
            .fold(0, |bits, &word| bits << 32 | u128::from(word));
        SocketAddr::new(Ipv6Addr::from_bits(bits).to_canonical(), port as u16)
    };
    let flow = Flow {
        local: end(&slot[3..7], slot[2] >> 16),
        remote: end(&slot[7..], slot[2]),
    };
    (slot[0] == IN_USE).then_some((flow, slot[1]))
}

/// Reads a ledger's connections and their interfaces. The file may hold anything.
pub(super) fn read(file: BorrowedFd<'_>, mut each: impl FnMut(Flow, u32)) {
    let mut buffer = vec![0; FIRST_CAPACITY * SLOT_LEN];
    for offset in (0..MAX_CAPACITY * SLOT_LEN).step_by(buffer.len()) {
        let Ok(len @ 1..) = rustix::io::pread(file, &mut buffer[..], offset as u64) else {
            return;
        };
        for bytes in buffer[..len].as_chunks::<SLOT_LEN>().0 {
            let words = bytes.as_chunks().0;
            if let Some((flow, interface)) =
                decode(std::array::from_fn(|i| u32::from_ne_bytes(words[i])))
            {
                each(flow, interface);
            }
        }
    }
}
