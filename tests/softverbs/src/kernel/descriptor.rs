//! Descriptors that coexist with a host program and with hooks on libc.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll};
use rustix::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::process::Resource;

/// Like `OwnedFd`, which would close through libc.
pub struct Descriptor(RawFd);

impl From<OwnedFd> for Descriptor {
    fn from(fd: OwnedFd) -> Descriptor {
        Descriptor(fd.into_raw_fd())
    }
}

impl Descriptor {
    /// Moves a long-lived descriptor that no verbs struct shows out of the program's way.
    pub fn hidden(fd: OwnedFd) -> Result<Descriptor> {
        /// The first number that `select` cannot name.
        const HIGH: u64 = 1024;
        const STEP: u64 = 16;
        let low = Descriptor::from(fd);
        let limit = rustix::process::getrlimit(Resource::Nofile)
            .current
            .unwrap_or(u64::MAX);
        let mut floor = HIGH.min(limit.saturating_sub(STEP));
        loop {
            // SAFETY: duplicating an open descriptor touches no memory. This goes through libc on
            // purpose: it is how a preload library learns of the number, to protect it.
            let moved = unsafe { libc::fcntl(low.0, libc::F_DUPFD_CLOEXEC, floor as c_int) };
            if moved >= 0 {
                return Ok(Descriptor(moved));
            }
            floor = floor.checked_sub(STEP).ok_or(Errno::MFILE)?;
        }
    }

    /// Stores the number in a verbs struct, where the caller may replace it with a duplicate.
    ///
    /// # Safety
    /// `field` must stay valid for as long as the result lives.
    pub unsafe fn publish(self, field: *mut c_int) -> Published {
        // SAFETY: the caller promises it.
        let field = unsafe { AtomicI32::from_ptr(field) };
        field.store(self.0, Relaxed);
        std::mem::forget(self);
        Published(field)
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until `self` drops.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: `self` owns it.
        unsafe { rustix::io::close(self.0) }
    }
}

/// An owned descriptor whose number is read from a verbs struct at each use.
pub struct Published(&'static AtomicI32);

impl Published {
    /// Sleeps until it is readable, unless the caller made it non-blocking.
    pub fn wait(&self) -> Result<()> {
        if rustix::fs::fcntl_getfl(self)?.contains(OFlags::NONBLOCK) {
            return Err(Errno::AGAIN);
        }
        rustix::event::poll(&mut [PollFd::new(self, PollFlags::IN)], None).map(drop)
    }
}

/// For a descriptor that no verbs struct shows.
impl From<Descriptor> for Published {
    fn from(descriptor: Descriptor) -> Published {
        // SAFETY: the field is never freed.
        unsafe { descriptor.publish(Box::leak(Box::new(0))) }
    }
}

impl AsFd for Published {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: whoever rewrites the field stores an open duplicate.
        unsafe { BorrowedFd::borrow_raw(self.0.load(Relaxed)) }
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        drop(Descriptor(self.0.load(Relaxed)));
    }
}

/// Keeps an epoll descriptor readable while raised. Only a change costs a system call.
pub struct Signal {
    event: Descriptor,
    raised: bool,
}

impl Signal {
    pub fn within(epoll: impl AsFd) -> Result<Signal> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let event = Descriptor::hidden(rustix::event::eventfd(0, flags)?)?;
        epoll::add(
            epoll,
            &event,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN,
        )?;
        Ok(Signal {
            event,
            raised: false,
        })
    }

    pub fn set(&mut self, raised: bool) {
        // The counter is 0 or 1, so neither call can fail on an open descriptor.
        let _ = match (std::mem::replace(&mut self.raised, raised), raised) {
            (false, true) => rustix::io::write(&self.event, &1u64.to_ne_bytes()),
            (true, false) => rustix::io::read(&self.event, &mut [0; 8]),
            _ => return,
        };
    }
}
