//! The library's own descriptors, kept out of the program's way.
//!
//! Programs expect the lowest free number, close descriptors that they never opened, and `dup2`
//! onto numbers of their choice. So ours live at 1024 and above, beyond `select`'s reach, or at
//! the top of the range where the hard limit is lower; and they move when the program wants the
//! number. Nothing here takes a lock that a fork could leave held.

mod placement;
mod registry;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use registry::{Entry, Mobility};
use rustix::io::{Errno, FdFlags};

/// A long-lived descriptor of the library. Its number can change, so do not store it.
#[derive(Debug)]
pub struct Descriptor(&'static Entry);

impl Descriptor {
    /// Moves `fd` out of the way and makes it close-on-exec. With no higher number free, it stays.
    pub fn keep(fd: OwnedFd) -> io::Result<Self> {
        let number = match placement::duplicate_above(fd.as_fd(), fd.as_raw_fd()) {
            Ok(moved) => {
                close(fd.into_raw_fd());
                moved
            }
            Err(_) => {
                rustix::io::fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
                fd.into_raw_fd()
            }
        };
        Ok(Self(registry::insert(number, Mobility::Free)))
    }
}

impl AsRawFd for Descriptor {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.0.number()
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the entry holds an open descriptor until `self` is dropped.
        unsafe { BorrowedFd::borrow_raw(self.0.number()) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some(number) = self.0.remove() {
            close(number);
        }
    }
}

/// Whether `fd` is one of ours. One comparison for numbers below all of them.
#[inline]
pub fn is_kept(fd: RawFd) -> bool {
    registry::contains(fd)
}

/// Whether `fd` is one of ours, or a number that one of ours may soon be given.
#[inline]
pub fn is_near_kept(fd: RawFd) -> bool {
    /// Below a low hard limit, each new one takes the next number downwards.
    const MARGIN: RawFd = 16;
    match registry::lowest() {
        lowest @ ..placement::OUT_OF_THE_WAY => fd >= lowest - MARGIN,
        lowest => fd >= placement::OUT_OF_THE_WAY && lowest != RawFd::MAX,
    }
}

/// All of our descriptors, in ascending order.
pub fn kept() -> Vec<RawFd> {
    let mut numbers: Vec<_> = registry::live().map(|(_, number)| number).collect();
    numbers.sort_unstable();
    numbers
}

/// The lowest of our descriptors from `first` on. Does not allocate.
pub fn next_kept(first: u32) -> Option<u32> {
    let numbers = registry::live().map(|(_, number)| number as u32);
    numbers.filter(|&number| number >= first).min()
}

/// Frees the number `fd` for the program, by moving our descriptor, if it is one. Says
/// whether it moved one: a thread that sleeps in `poll` on the old number must then be woken.
///
/// Epoll sets keep reporting the moved descriptor, but know it by its old number. Fails with
/// `EBUSY` for a [protected](protect) descriptor and with `EMFILE` if no number is free.
pub fn vacate(fd: RawFd) -> io::Result<bool> {
    let Some(entry) = registry::find(fd) else {
        return Ok(false);
    };
    if entry.mobility() == Mobility::Pinned {
        return Err(Errno::BUSY.into());
    }
    let moved = entry.renumber(fd, || {
        // SAFETY: the entry cannot be removed, and so `fd` not closed, during `renumber`.
        placement::duplicate_above(unsafe { BorrowedFd::borrow_raw(fd) }, libc::STDERR_FILENO)
    })?;
    if moved {
        close(fd);
    }
    Ok(moved)
}

/// Makes a short-lived descriptor, beyond the program's soft limit if that is reached.
pub fn make_past_soft_limit(make: impl Fn() -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
    match make() {
        Err(Errno::MFILE) => placement::with_hard_limit(|_| make()),
        outcome => outcome,
    }
}

/// Counts a foreign library's descriptor, which cannot move, as one of ours.
pub fn protect(fd: RawFd) {
    if fd >= 0 && !is_kept(fd) {
        registry::insert(fd, Mobility::Pinned);
    }
}

/// Moves a foreign library's descriptor out of the way, and [protects](protect) it there.
///
/// # Safety
/// `field` must be the only place where the library keeps the number, and not be in use.
#[cfg(feature = "verbs")]
pub(crate) unsafe fn protect_field(field: &mut RawFd) {
    if *field < 0 {
        return;
    }
    // SAFETY: the library holds it open.
    let fd = unsafe { BorrowedFd::borrow_raw(*field) };
    if let Ok(moved) = placement::duplicate_above(fd, *field) {
        close(std::mem::replace(field, moved));
    }
    protect(*field);
}

/// Undoes [`protect`], without closing `fd`.
pub fn unprotect(fd: RawFd) {
    if let Some(entry) = registry::find(fd).filter(|entry| entry.mobility() == Mobility::Pinned) {
        entry.remove();
    }
}

/// In a forked child, closes all of our descriptors but `except`. Does not allocate.
///
/// The owners of the closed ones must be leaked: neither used nor dropped.
pub fn close_in_child(except: &[RawFd]) {
    for (entry, number) in registry::live() {
        entry.forget_other_threads();
        if !except.contains(&number) {
            entry.retire();
            close(number);
        }
    }
}

/// Closes without libc, whose `close` is one of our own hooks.
fn close(number: RawFd) {
    // SAFETY: every caller owns `number` and has just given it up.
    unsafe { rustix::io::close(number) }
}
