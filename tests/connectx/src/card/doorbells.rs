//! The pages of registers (UARs) that a program maps from its command descriptor.
//!
//! They are ordinary shared memory, so a write does not reach the model: it has to look.

use std::fs::File;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

/// The register that arms a completion queue.
const ARM: usize = 0x20;
/// The send registers fill the page from here. Each is written in alternate halves.
const FIRST_SEND: usize = 0x800;

pub struct Doorbells {
    start: NonNull<AtomicU64>,
    in_use: [bool; Self::PAGES],
}

impl Doorbells {
    pub const PAGE: usize = 4096;
    pub const SEND_REGISTER: usize = 512;
    const PAGES: usize = 64;
    const LEN: usize = Self::PAGES * Self::PAGE;

    pub fn in_file(file: &File) -> Result<Self> {
        rustix::fs::ftruncate(file, Self::LEN as u64)?;
        let (access, shared) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mm::mmap(ptr::null_mut(), Self::LEN, access, shared, file, 0) }?;
        Ok(Self {
            start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?,
            in_use: [false; Self::PAGES],
        })
    }

    pub fn allocate(&mut self) -> Result<usize> {
        let page = self.in_use.iter().position(|used| !used);
        let page = page.ok_or(Errno::NOMEM)?;
        self.in_use[page] = true;
        Ok(page)
    }

    pub fn free(&mut self, page: usize) -> Result<()> {
        self.in_use[self.check(page)?] = false;
        Ok(())
    }

    /// Fails unless the page is allocated.
    pub fn check(&self, page: usize) -> Result<usize> {
        match self.in_use.get(page) {
            Some(true) => Ok(page),
            _ => Err(Errno::INVAL),
        }
    }

    /// A bit for each page on which a send register was written since the last call.
    pub fn take_sends(&self) -> u64 {
        let halves = || (FIRST_SEND..Self::PAGE).step_by(Self::SEND_REGISTER / 2);
        self.pages()
            .filter(|&page| halves().filter_map(|at| self.take(page, at)).count() > 0)
            .fold(0, |rung, page| rung | 1 << page)
    }

    /// The queues that the arming registers name, if they were written since the last call.
    pub fn take_arms(&self) -> Vec<u32> {
        let written = self.pages().filter_map(|page| self.take(page, ARM));
        written.map(|value| value as u32).collect()
    }

    fn pages(&self) -> impl Iterator<Item = usize> {
        (0..Self::PAGES).filter(|&page| self.in_use[page])
    }

    /// No doorbell is zero, since each holds the number of a queue.
    fn take(&self, page: usize, offset: usize) -> Option<u64> {
        // SAFETY: the mapping lives as long as `self`, and is only accessed atomically here.
        let words = unsafe { std::slice::from_raw_parts(self.start.as_ptr(), Self::LEN / 8) };
        let register = &words[(page * Self::PAGE + offset) / 8];
        (register.load(Ordering::Relaxed) != 0)
            .then(|| u64::from_be(register.swap(0, Ordering::SeqCst)))
    }
}

impl Drop for Doorbells {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), Self::LEN) };
    }
}
