//! A page of counters that a process shares with the children that it forks afterwards.

use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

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
    pub fn new() -> rustix::io::Result<Self> {
        let (len, access) = (size_of::<Page>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address.
        let page = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::SHARED) }?;
        NonNull::new(page.cast())
            .map(Self)
            .ok_or(rustix::io::Errno::NOMEM)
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
