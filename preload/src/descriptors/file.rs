//! The kernel's side of an open socket or epoll set: a real file, and the numbers that it has.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::*;

use rustix::io::{Errno, Result};
use smallvec::SmallVec;

use super::{ENTRIES, Entry, Reason};
use crate::sys::kernel::{self, Descriptor};
use crate::sys::sync::{AtomicBool, AtomicU64, Mutex};
use crate::sys::thread;

/// For a socket, this is its placeholder.
pub struct File {
    /// What the entries of its numbers say. It changes only with `numbers` locked.
    entry: AtomicU64,
    is_nonblocking: AtomicBool,
    is_datagram: bool,
    /// How many times the process had forked when the file was made.
    pub born: u64,
    numbers: Mutex<Numbers>,
}

/// A number that is listed here refers to the file, unless the program closed it without libc.
struct Numbers {
    list: SmallVec<[RawFd; 2]>,
    /// False until the table has the first number, whose entry is not ours to write before that.
    is_installed: bool,
    /// Our own descriptor, for the calls that are still under way after the last `close`.
    copy: Option<Descriptor>,
}

impl File {
    /// For a descriptor that the kernel has just given us, and that the program has yet to see.
    pub fn new(fd: RawFd, is_nonblocking: bool, born: u64) -> Self {
        Self {
            entry: AtomicU64::new(Entry::Open.pack()),
            is_nonblocking: AtomicBool::new(is_nonblocking),
            is_datagram: false,
            born,
            numbers: Mutex::new(Numbers {
                list: SmallVec::from_slice(&[fd]),
                is_installed: false,
                copy: None,
            }),
        }
    }

    /// The same for a datagram socket, which its numbers' entries then show.
    pub fn for_datagrams(mut self) -> Self {
        self.is_datagram = true;
        self
    }

    /// The same file as a forked child has it. The table installs it.
    pub fn inherit(&self) -> Self {
        let file = Self::new(-1, self.is_nonblocking(), 0);
        file.numbers.lock().list = self.numbers.lock().list.clone();
        file
    }

    #[inline]
    pub fn entry(&self) -> Entry {
        Entry::unpack(self.entry.load(Acquire))
    }

    #[inline]
    pub fn is_nonblocking(&self) -> bool {
        self.is_nonblocking.load(Relaxed)
    }

    pub fn set_nonblocking(&self, is_nonblocking: bool) {
        self.is_nonblocking.store(is_nonblocking, Relaxed);
    }

    /// Changes the entry of every number.
    pub fn publish(&self, entry: Entry) {
        let numbers = self.numbers.lock();
        self.entry.store(entry.pack(), Release);
        for &fd in numbers.list.iter().filter(|_| numbers.is_installed) {
            ENTRIES.set_for(fd, entry, self.is_datagram);
        }
    }

    /// Records that the kernel carries the socket from now on.
    pub fn leave_to_kernel(&self, reason: Reason) {
        self.publish(Entry::Kernel(reason));
        if let Some(fd) = self.numbers.lock().list.first() {
            reason.log(format_args!("socket {fd}"));
        }
    }

    /// Runs `action` on a descriptor of the file, which no other thread can close meanwhile. It
    /// must not block, nor use this file in another way.
    pub fn with_fd<T>(&self, action: impl FnOnce(RawFd) -> Result<T>) -> Result<T> {
        self.with_number(-1, action)
    }

    /// Like [`with_fd`](Self::with_fd), on `preferred` if that is still one of its numbers.
    pub fn with_number<T>(
        &self,
        preferred: RawFd,
        action: impl FnOnce(RawFd) -> Result<T>,
    ) -> Result<T> {
        let numbers = self.numbers.lock();
        let listed = numbers.list.iter().find(|&&fd| fd == preferred);
        let fd = listed.or(numbers.list.first()).copied();
        let copy = || numbers.copy.as_ref().map(AsRawFd::as_raw_fd);
        action(fd.or_else(copy).ok_or(Errno::BADF)?)
    }

    /// Runs `action` on `fd` if that is still one of its numbers.
    pub fn with_exact<T>(&self, fd: RawFd, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let numbers = self.numbers.lock();
        match numbers.list.contains(&fd) {
            true => action(),
            false => Err(Errno::BADF),
        }
    }

    /// Runs `action` on each of its descriptors, under the same terms as [`with_fd`](Self::with_fd).
    pub fn for_each_number(&self, action: impl FnMut(RawFd)) {
        self.numbers.lock().list.iter().copied().for_each(action);
    }

    /// A descriptor to sleep on. If it is closed meanwhile, every sleeper is woken.
    pub fn fd_to_poll(&self) -> RawFd {
        self.with_fd(Ok).unwrap_or(-1)
    }

    /// A descriptor of our own, for a call that may block.
    pub fn duplicate(&self) -> Result<Descriptor> {
        self.with_fd(|fd| kernel::private_copy(fd).ok_or(Errno::MFILE))
    }

    /// Closes the private copy, for a file that is closed but may still be referred to.
    pub fn drop_copy(&self) {
        self.numbers.lock().copy = None;
    }

    pub fn has_number(&self, fd: RawFd) -> bool {
        self.numbers.lock().list.contains(&fd)
    }

    pub fn is_lowest_number(&self, fd: RawFd) -> bool {
        self.numbers.lock().list.iter().min() == Some(&fd)
    }

    /// Whether the program can still name it.
    pub fn has_numbers(&self) -> bool {
        !self.numbers.lock().list.is_empty()
    }

    pub(super) fn numbers(&self) -> SmallVec<[RawFd; 2]> {
        self.numbers.lock().list.clone()
    }

    /// Gives `fd` this file's entry.
    pub(super) fn add_number(&self, fd: RawFd) {
        let mut numbers = self.numbers.lock();
        if !numbers.list.contains(&fd) {
            numbers.list.push(fd);
        }
        numbers.is_installed = true;
        ENTRIES.set_for(fd, self.entry(), self.is_datagram);
        if numbers.copy.take().is_some() {
            thread::wake_all();
        }
    }

    /// Takes `fd` from the file, and has calls on it wait for the table's lock. If it is the last
    /// number and `keeps_copy` agrees, the file gets a descriptor of its own. Otherwise the last
    /// number stays listed until [`forget_number`](Self::forget_number). True if it is the last.
    pub(super) fn remove_number(&self, fd: RawFd, keeps_copy: impl FnOnce() -> bool) -> bool {
        let mut numbers = self.numbers.lock();
        let is_last = numbers.list[..] == [fd];
        ENTRIES.set_for(fd, Entry::Open, self.is_datagram);
        if is_last {
            numbers.is_installed = false;
            if !keeps_copy() {
                return true;
            }
            numbers.copy = kernel::private_copy(fd);
        }
        numbers.list.retain(|listed| *listed != fd);
        is_last
    }

    /// Takes `fd` from the file without using it again.
    pub(super) fn forget_number(&self, fd: RawFd) {
        self.numbers.lock().list.retain(|listed| *listed != fd);
    }
}
