//! The memory that a connection's two ends share: a sealed file with a ring for each direction.
//!
//! The peer can change its contents, but not its size, so no access within it can fault.

use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::ring::{Memory, Word};
use crate::sys::shared_futex::SharedFutex;
use crate::sys::sync::AtomicU64;

const PAGE: usize = 4096;
/// One ring with its words. It holds four of iperf3's writes, and fits a core's second-level cache.
const REGION: usize = 512 << 10;
/// The words come first. Processors fetch cache lines in pairs, so three pairs keep apart what the
/// writer changes, what the reader changes, and what changes only around a sleep.
const WORDS: usize = 3 * 128;
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

/// One ring's part of the file, mapped.
pub struct Region(NonNull<u8>);

// SAFETY: it owns its mapping, which no thread-local state refers to.
unsafe impl Send for Region {}

/// Whether the kernel may refuse one of the file's pages, which raises `SIGBUS`. It does that only
/// with strict overcommit. Allocating them ahead would not help, since the peer can free them.
pub fn may_fault() -> bool {
    let mut mode = [0];
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = fs::open(c"/proc/sys/vm/overcommit_memory", flags, Mode::empty());
    file.and_then(|file| rustix::io::read(file, &mut mode)) == Ok(1) && mode == *b"2"
}

/// Makes the file.
pub fn create() -> Result<OwnedFd> {
    // Growing a file past `ulimit -f` would raise `SIGXFSZ`.
    if (getrlimit(Resource::Fsize).current).is_some_and(|limit| limit < 2 * REGION as u64) {
        return Err(Errno::FBIG);
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fs::memfd_create(c"warmwire-local", flags)?;
    // Nobody can then open it anew through `/proc` while we still have its descriptor.
    fs::fchmod(&file, Mode::empty())?;
    fs::ftruncate(&file, 2 * REGION as u64)?;
    fs::fcntl_add_seals(&file, SEALS | SealFlags::SEAL)?;
    Ok(file)
}

/// Maps a file that may be the peer's. Its maker writes to the first ring.
pub fn map(file: &OwnedFd) -> Result<[Region; 2]> {
    // Only memory files have seals. A huge page that cannot be had would raise `SIGBUS`.
    let is_safe = fs::fcntl_get_seals(file)?.contains(SEALS)
        && fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC
        && fs::fstat(file)?.st_size == 2 * REGION as i64;
    if !is_safe {
        return Err(Errno::PROTO);
    }
    let (len, access) = (2 * REGION, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel chooses the address.
    let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
    let first = NonNull::new(start.cast::<u8>()).ok_or(Errno::NOMEM)?;
    // SAFETY: the mapping is two regions long. Each unmaps its own half.
    let regions = [Region(first), Region(unsafe { first.add(REGION) })];
    // SAFETY: the mapping is ours. A forked child leaks its parent's regions, and never uses them.
    unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
    Ok(regions)
}

impl Region {
    #[inline(always)]
    fn bytes(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= Self::CAPACITY && len <= Self::CAPACITY - at);
        // SAFETY: that is within the mapping.
        unsafe { self.0.as_ptr().add(WORDS + at) }
    }
}

impl Memory for Region {
    const CAPACITY: usize = REGION - WORDS;
    const RESIDENT: usize = PAGE - WORDS;

    #[inline(always)]
    fn word(&self, word: Word) -> &AtomicU64 {
        let offset = match word {
            Word::Head => 0,
            Word::Base => 8,
            Word::Start => 16,
            Word::Tail => 128,
            Word::Reader => 256,
            Word::Writer => 264,
        };
        // SAFETY: the word is aligned and mapped until `self` is dropped, and any bytes are valid.
        unsafe { self.0.add(offset).cast().as_ref() }
    }

    #[inline(always)]
    fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: the range is checked, and no reference to it exists.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.bytes(at, bytes.len()), bytes.len())
        }
    }

    #[inline(always)]
    fn read(&self, at: usize, bytes: &mut [u8]) {
        let len = bytes.len();
        // SAFETY: as above. A peer that writes meanwhile only changes its own payload, which the
        // library never interprets.
        unsafe { ptr::copy_nonoverlapping(self.bytes(at, len), bytes.as_mut_ptr(), len) }
    }

    fn trim(&self) {
        let start = self.bytes(Self::RESIDENT, 0).cast();
        // SAFETY: the pages are ours, and read as zeroes afterwards.
        let _ = unsafe { mm::madvise(start, REGION - PAGE, Advice::LinuxRemove) };
    }

    #[inline(never)]
    fn wake_futex(&self) {
        SharedFutex::wake_all(self.word(Word::Reader));
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from `self` any more.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), REGION) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_cannot_change_its_size() {
        let file = create().unwrap();
        assert_eq!(fs::ftruncate(&file, 0), Err(Errno::PERM));
        assert_eq!(fs::ftruncate(&file, 1 << 30), Err(Errno::PERM));
        assert!(map(&file).is_ok());
    }

    #[test]
    fn a_file_that_could_shrink_or_is_short_is_refused() {
        let make = |len: usize, seals| {
            let file = fs::memfd_create(c"test", MemfdFlags::ALLOW_SEALING).unwrap();
            fs::ftruncate(&file, len as u64).unwrap();
            fs::fcntl_add_seals(&file, seals).unwrap();
            map(&file).err()
        };
        assert_eq!(make(2 * REGION, SEALS), None);
        assert_eq!(make(2 * REGION, SealFlags::GROW), Some(Errno::PROTO));
        assert_eq!(make(REGION, SEALS), Some(Errno::PROTO));
    }
}
