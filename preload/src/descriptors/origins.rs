//! What `socket` last made under each number, which tells the kernel's TCP sockets from its others.
//!
//! Unlike an entry, this needs no process, lock or system call, so it works in a sandbox. Nothing
//! erases it, so it is wrong for a number that `dup` or a message has filled since.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::sync::{AtomicU8, DESCRIPTORS};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Unknown,
    NotTcp,
    /// It has neither connected nor listened.
    NewTcp,
    UsedTcp,
}

static ORIGINS: [AtomicU8; DESCRIPTORS] = [const { AtomicU8::new(0) }; DESCRIPTORS];

impl Origin {
    #[inline]
    pub fn of(fd: RawFd) -> Self {
        let all = [Self::Unknown, Self::NotTcp, Self::NewTcp, Self::UsedTcp];
        (ORIGINS.get(fd as usize)).map_or(Self::Unknown, |it| all[it.load(Relaxed) as usize % 4])
    }

    #[inline]
    pub fn record(self, fd: RawFd) {
        if let Some(origin) = ORIGINS.get(fd as usize) {
            origin.store(self as u8, Relaxed);
        }
    }

    /// Takes the page fault of the first record.
    pub fn prefault() {
        ORIGINS[64].fetch_add(std::hint::black_box(0), Relaxed);
    }
}
