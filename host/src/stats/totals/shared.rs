//! A file in memory as atomic words, which forked children share.

use std::os::fd::AsFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, SealFlags};
use rustix::io::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap};

/// Makes a new file `words` long, seals it, and maps it for as long as the process lives.
pub fn map(file: impl AsFd, words: usize) -> Result<&'static [AtomicU64]> {
    let (len, access) = (8 * words, ProtFlags::READ | ProtFlags::WRITE);
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    // SAFETY: the kernel chooses an aligned address, the file cannot shrink, the mapping is never
    // removed, and whatever another process writes there is a valid word.
    unsafe {
        let start = mmap(null_mut(), len, access, MapFlags::SHARED, file, 0)?;
        Ok(std::slice::from_raw_parts(start.cast(), words))
    }
}
