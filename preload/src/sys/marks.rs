//! Numbers that stick to an open file, for every process that holds it.
//!
//! Each is an open-file-description lock on one byte. Such a lock lasts as long as the file, and
//! `F_GETLK` reports it even to the file's own holders.

use std::ffi::c_int;
use std::os::fd::RawFd;

use libc::{F_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::io::Result;

use super::kernel::record_lock;

pub fn set(fd: RawFd, mark: u64) -> Result<()> {
    record_lock(fd, F_OFD_SETLK, F_RDLCK, mark, 1).map(drop)
}

/// Clears every mark from `least` up.
pub fn clear(fd: RawFd, least: u64) -> Result<()> {
    record_lock(fd, F_OFD_SETLK, F_UNLCK, least, 0).map(drop)
}

/// The lowest mark from `least` up.
pub fn find(fd: RawFd, least: u64) -> Option<u64> {
    let lock = record_lock(fd, F_GETLK, F_WRLCK, least, 0).ok()?;
    (c_int::from(lock.l_type) == F_RDLCK && lock.l_pid == -1).then_some(lock.l_start as u64)
}
