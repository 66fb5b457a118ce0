//! A page of counters that a process shares with the children that it forks afterwards, or with
//! whoever has its file.

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

type Page = [AtomicU64; SharedWords::LEN];

pub struct SharedWords(NonNull<Page>);

// SAFETY: it owns its mapping, which holds only atomics.
unsafe impl Send for SharedWords {}
// SAFETY: as above.
unsafe impl Sync for SharedWords {}

impl SharedWords {
    pub const LEN: usize = 512;

    /// All are zero.
    pub fn new() -> Result<Self> {
        let (len, access) = (size_of::<Page>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address.
        let page = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::SHARED) }?;
        NonNull::new(page.cast()).map(Self).ok_or(Errno::NOMEM)
    }

    /// A file of zeroes, to [`map`](Self::map).
    pub fn file(name: &str) -> Result<OwnedFd> {
        warmwire_host::platform::check_file_size(size_of::<Page>() as u64)?;
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, size_of::<Page>() as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(file)
    }

    pub fn map(file: impl AsFd) -> Result<Self> {
        let (len, access) = (size_of::<Page>(), ProtFlags::READ | ProtFlags::WRITE);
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

impl Deref for SharedWords {
    type Target = Page;

    fn deref(&self) -> &Page {
        // SAFETY: the page is mapped until `self` is dropped, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from `self` any more.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), size_of::<Page>()) };
    }
}
