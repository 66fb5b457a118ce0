//! The cable's file: the ports, and a queue from each to each. It is sparse, and all zeroes when new.

use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::port::Port;
use super::queue::{self, Positions, Queue};
use crate::kernel::Descriptor;

pub const PORTS: usize = 16;

#[repr(C)]
struct Head {
    /// No port from this one on has ever been taken.
    ports_used: AtomicUsize,
    positions: [[Positions; PORTS]; PORTS],
    ports: [Port; PORTS],
}

/// The queues start at a multiple of every page size.
const HEAD_LEN: usize = size_of::<Head>().next_multiple_of(64 << 10);
const LEN: usize = HEAD_LEN + PORTS * PORTS * queue::LEN;

pub struct SharedFile(NonNull<u8>);

/// Keeps others from taking a port.
pub struct Lock(Descriptor);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not do this, since the mapping keeps the file open.
        let _ = fs::flock(&self.0, FlockOperation::Unlock);
    }
}

impl SharedFile {
    /// Fails with `EILSEQ` if the file is neither empty nor a cable.
    pub fn open_locked(path: &Path) -> Result<(SharedFile, Lock)> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC;
        let file = Descriptor::from(fs::open(path, flags, Mode::from_raw_mode(0o666))?);
        retry_on_intr(|| fs::flock(&file, FlockOperation::LockExclusive))?;
        let lock = Lock(file);
        match fs::fstat(&lock.0)?.st_size as usize {
            0 => fs::ftruncate(&lock.0, LEN as u64)?,
            LEN => {}
            _ => return Err(Errno::ILSEQ),
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), LEN, access, MapFlags::SHARED, &lock.0, 0)? };
        let file = SharedFile(NonNull::new(start.cast()).ok_or(Errno::NOMEM)?);
        // SAFETY: the advice changes no contents. Reading ahead would fill the file's holes.
        unsafe { mm::madvise(start, LEN, mm::Advice::Random)? };
        // SAFETY: likewise. A core dump would fill them too.
        unsafe { mm::madvise(start, LEN, mm::Advice::LinuxDontDump)? };
        Ok((file, lock))
    }

    fn head(&self) -> &Head {
        // SAFETY: it is mapped and aligned, and holds only atomics.
        unsafe { self.0.cast().as_ref() }
    }

    pub fn ports_used(&self) -> &AtomicUsize {
        &self.head().ports_used
    }

    pub fn port(&self, index: usize) -> &Port {
        &self.head().ports[index]
    }

    pub fn queue(&self, from: usize, to: usize) -> Queue<'_> {
        let positions = &self.head().positions[from][to];
        // SAFETY: both indices were just checked, so the memory is this queue's own part of the mapping.
        unsafe {
            Queue::new(
                positions,
                self.0.add(HEAD_LEN + (from * PORTS + to) * queue::LEN),
            )
        }
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and no borrow outlives it.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), LEN) };
    }
}
