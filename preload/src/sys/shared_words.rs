//! Counters that a process shares with the children that it forks afterwards, or with
//! whoever has its file.

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

pub struct SharedWords<const LEN: usize>(NonNull<[AtomicU64; LEN]>);

// SAFETY: it owns its mapping, which holds only atomics.
unsafe impl<const LEN: usize> Send for SharedWords<LEN> {}
// SAFETY: as above.
unsafe impl<const LEN: usize> Sync for SharedWords<LEN> {}

impl<const LEN: usize> SharedWords<LEN> {
    const BYTES: usize = size_of::<[AtomicU64; LEN]>();

    /// All are zero.
    pub fn new() -> Result<Self> {
        let (len, access) = (Self::BYTES, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address.
        let page = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::SHARED) }?;
        NonNull::new(page.cast()).map(Self).ok_or(Errno::NOMEM)
    }

    /// A file of zeroes, to [`map`](Self::map).
    pub fn file(name: &str) -> Result<OwnedFd> {
        warmwire_host::platform::check_file_size(Self::BYTES as u64)?;
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, Self::BYTES as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(file)
    }

    pub fn map(file: impl AsFd) -> Result<Self> {
        let (len, access) = (Self::BYTES, ProtFlags::READ | ProtFlags::WRITE);
        // Beyond the end of the file lies SIGBUS.
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            || fs::fstat(&file)?.st_size != len as i64
        {
            return Err(Errno::PROTO);
        }
        // SAFETY: the kernel chooses the address.
        let page = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        NonNull::new(page.cast()).map(Self).ok_or(Errno::NOMEM)
    }
}

impl<const LEN: usize> Deref for SharedWords<LEN> {
    type Target = [AtomicU64; LEN];

    fn deref(&self) -> &Self::Target {
        // SAFETY: they are mapped until `self` is dropped, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl<const LEN: usize> Drop for SharedWords<LEN> {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from `self` any more.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), Self::BYTES) };
    }
}
