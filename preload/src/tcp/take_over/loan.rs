//! A connection that its only holder has sent to another process, with `SCM_RIGHTS`.
//!
//! The two may share no memory, so the sender leaves marks on the socket itself: one that names the
//! Unix socket that it sent on, and one when it has let go.

use std::os::fd::RawFd;

use warmwire_host::diag::Diag;

use crate::sys::kernel;
use crate::sys::marks;

const RELEASED: u64 = 0;
/// The inode of the sender's Unix socket is added to this.
const CHANNELS: u64 = 1;

/// What the receiver knows. Both are inodes of Unix sockets.
#[derive(Clone, Copy)]
pub struct Loan {
    sent_on: u64,
    received_on: u64,
}

/// Marks a socket that is about to be sent on `channel`. False if the kernel refuses.
pub fn lend(fd: RawFd, channel: u64) -> bool {
    marks::clear(fd, RELEASED).is_ok() && marks::set(fd, CHANNELS + channel).is_ok()
}

/// Says that the sender will not use the socket again.
pub fn release(fd: RawFd) -> rustix::io::Result<()> {
    marks::set(fd, RELEASED)
}

impl Loan {
    /// Takes the sender's first mark from a descriptor, if it is a TCP socket, so that no later receiver finds it.
    pub fn take(fd: RawFd, channel: RawFd) -> Option<Self> {
        let sent_on = marks::find(fd, CHANNELS)? - CHANNELS;
        // Any other file may have real locks.
        kernel::get_int_option(fd, libc::IPPROTO_TCP, libc::TCP_NODELAY).ok()?;
        marks::clear(fd, CHANNELS).ok()?;
        let (_, received_on) = kernel::identity(channel)?;
        Some(Self {
            sent_on,
            received_on,
        })
    }

    pub fn is_released(self, fd: RawFd) -> bool {
        marks::find(fd, RELEASED) == Some(RELEASED)
    }

    /// Whether it came straight from its sender. A process in between might have kept a copy.
    pub fn is_direct(self, diag: &mut Diag) -> bool {
        let peer = u32::try_from(self.received_on)
            .ok()
            .and_then(|inode| diag.unix_peer(inode).ok());
        peer.flatten().map(u64::from) == Some(self.sent_on)
    }
}
