//! One word for each descriptor number, which says whether a call on it is ours.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::*;

use super::Reason;
use crate::sys::sync::{AtomicU64, AtomicUsize, DESCRIPTORS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// None of our business.
    Foreign,
    /// A socket that the kernel carries.
    Kernel(Reason),
    /// Ours. A call must hold it.
    Open,
    /// An offloaded connection, which a call that does not wait can reach without holding it.
    Connected(Shortcut),
}

/// Where a transport keeps a connection. The entry changes to or from one only under the lock of
/// that lane, so whoever takes that lock must read the entry again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Shortcut(u64);

const OPEN: u64 = 1;
const CONNECTED: u64 = 2;
/// Set beside either in the word of a datagram socket's number.
const DATAGRAM: u64 = 0x80;

impl Shortcut {
    pub fn new(transport: u8, lane: u8, key: u32) -> Self {
        Self(CONNECTED | u64::from(transport) << 8 | u64::from(lane) << 16 | u64::from(key) << 32)
    }

    #[inline(always)]
    pub fn transport(self) -> u8 {
        (self.0 >> 8) as u8
    }

    #[inline(always)]
    pub fn lane(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline(always)]
    pub fn key(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

impl Entry {
    /// The lowest byte is zero for whatever the kernel can serve alone.
    #[inline(always)]
    pub(super) fn pack(self) -> u64 {
        match self {
            Entry::Foreign => 0,
            Entry::Kernel(reason) => (reason.index() as u64 + 1) << 8,
            Entry::Open => OPEN,
            Entry::Connected(shortcut) => shortcut.0,
        }
    }

    #[inline(always)]
    pub(super) fn unpack(word: u64) -> Entry {
        match word & 0x7f {
            CONNECTED => Entry::Connected(Shortcut(word)),
            OPEN => Entry::Open,
            _ if word == 0 => Entry::Foreign,
            _ => Reason::from_index((word as usize >> 8) - 1).map_or(Entry::Foreign, Entry::Kernel),
        }
    }

    pub fn is_claimed(self) -> bool {
        matches!(self, Entry::Open | Entry::Connected(_))
    }
}

/// Untouched pages cost nothing.
pub struct Entries {
    words: [AtomicU64; DESCRIPTORS],
    end: AtomicUsize,
}

impl Entries {
    pub const fn new() -> Self {
        Self {
            words: [const { AtomicU64::new(0) }; DESCRIPTORS],
            end: AtomicUsize::new(0),
        }
    }

    /// Why a socket with this number cannot be ours. Stdio's own calls bypass the hooks.
    pub fn objection(fd: RawFd) -> Option<Reason> {
        match fd as usize {
            0..=2 => Some(Reason::Stdio),
            DESCRIPTORS.. => Some(Reason::Limit),
            _ => None,
        }
    }

    #[inline(always)]
    fn word(&self, fd: RawFd) -> u64 {
        (self.words.get(fd as u32 as usize)).map_or(0, |word| word.load(Acquire))
    }

    /// Whether calls on `fd` may need more than the real function.
    #[inline(always)]
    pub fn is_claimed(&self, fd: RawFd) -> bool {
        self.word(fd) as u8 != 0
    }

    /// Whether `fd` is a datagram socket of ours.
    #[inline(always)]
    pub fn is_datagram(&self, fd: RawFd) -> bool {
        self.word(fd) & DATAGRAM != 0
    }

    /// The shortcut of a stream that this transport carries.
    #[inline(always)]
    pub fn stream_shortcut(&self, fd: RawFd, transport: u8) -> Option<Shortcut> {
        let word = self.word(fd);
        (word & 0xffff == Shortcut::new(transport, 0, 0).0).then_some(Shortcut(word))
    }

    #[inline(always)]
    pub fn datagram_shortcut(&self, fd: RawFd) -> Option<Shortcut> {
        let word = self.word(fd);
        (word & 0xff == CONNECTED | DATAGRAM).then_some(Shortcut(word))
    }

    /// Whether there is anything to forget when `fd` is closed.
    #[inline(always)]
    pub fn is_known(&self, fd: RawFd) -> bool {
        self.word(fd) != 0
    }

    /// Whether any number has ever had an entry.
    #[inline]
    pub fn is_used(&self) -> bool {
        self.end.load(Relaxed) != 0
    }

    #[inline(always)]
    pub fn get(&self, fd: RawFd) -> Entry {
        Entry::unpack(self.word(fd))
    }

    #[inline(always)]
    pub fn leads_to(&self, fd: RawFd, shortcut: Shortcut) -> bool {
        self.word(fd) == shortcut.0
    }

    /// Every entry but the foreign ones.
    pub fn iter(&self) -> impl Iterator<Item = (RawFd, Entry)> {
        (0..self.end.load(Relaxed) as RawFd)
            .map(|fd| (fd, self.get(fd)))
            .filter(|(_, entry)| *entry != Entry::Foreign)
    }

    pub(super) fn set(&self, fd: RawFd, entry: Entry) {
        self.set_for(fd, entry, false);
    }

    pub(super) fn set_for(&self, fd: RawFd, entry: Entry, is_datagram: bool) {
        if let Some(word) = self.words.get(fd as usize) {
            if self.end.load(Relaxed) <= fd as usize {
                self.end.fetch_max(fd as usize + 1, Relaxed);
            }
            let mark = DATAGRAM * u64::from(is_datagram && entry.is_claimed());
            word.store(entry.pack() | mark, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_survives_packing_and_only_ours_are_claimed() {
        let shortcut = Shortcut::new(2, 63, u32::MAX);
        let parts = (shortcut.transport(), shortcut.lane(), shortcut.key());
        assert_eq!(parts, (2, 63, u32::MAX));
        let ours = [Entry::Open, Entry::Connected(shortcut)];
        let kernels = Reason::ALL.iter().map(|&reason| Entry::Kernel(reason));
        for entry in kernels.chain([Entry::Foreign]).chain(ours) {
            assert_eq!(Entry::unpack(entry.pack()), entry);
            assert_eq!(entry.pack() as u8 != 0, ours.contains(&entry));
        }
    }
}
