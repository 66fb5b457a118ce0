//! A send or a receive, as it proceeds. Either can go on with the kernel after a hand-off.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::RawFd;

use libc::{MSG_MORE, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
use rustix::io::{Errno, Result};

use super::SendPoints;
use crate::sys::kernel;

pub struct Sending<'a, 'b> {
    /// What is left.
    pub buffers: &'a mut [IoSlice<'b>],
    pub flags: c_int,
    /// Where a control message wants the call stamped, instead of where the socket does.
    pub points: Option<SendPoints>,
    pub sent: usize,
}

impl Sending<'_, '_> {
    /// True when nothing is left.
    pub fn advance(&mut self, count: usize) -> bool {
        self.sent += count;
        IoSlice::advance_slices(&mut self.buffers, count);
        self.buffers.is_empty()
    }

    /// Does what it can on a kernel socket without waiting. True when the call is over.
    pub fn on_kernel(&mut self, fd: RawFd) -> Result<bool> {
        // A call that has bytes to report leaves an error to the next one.
        if self.sent > 0 && kernel::is_ready(fd, 0) {
            return Ok(true);
        }
        match kernel::send(fd, self.buffers, self.flags & MSG_MORE) {
            Err(Errno::AGAIN) => Ok(false),
            outcome => Ok(self.advance(outcome?)),
        }
    }
}

pub struct Receiving<'a, 'b> {
    /// The room that is left. With `MSG_TRUNC` there is none, and bytes are dropped.
    pub buffers: &'a mut [IoSliceMut<'b>],
    pub flags: c_int,
    /// The most bytes that the call takes.
    pub len: usize,
    /// The socket's `SO_RCVLOWAT`, which the transport fills in.
    pub low_water: usize,
    pub received: usize,
}

impl Receiving<'_, '_> {
    pub fn peeks(&self) -> bool {
        self.flags & MSG_PEEK != 0
    }

    pub fn discards(&self) -> bool {
        self.flags & MSG_TRUNC != 0
    }

    /// How many bytes the next attempt may take. A peek starts again each time.
    pub fn room(&self) -> usize {
        self.len - if self.peeks() { 0 } else { self.received }
    }

    /// True when the call has enough.
    pub fn advance(&mut self, count: usize) -> bool {
        if self.peeks() {
            self.received = count;
        } else {
            self.received += count;
            if !self.discards() {
                IoSliceMut::advance_slices(&mut self.buffers, count);
            }
        }
        let enough = match self.flags & MSG_WAITALL {
            0 => self.len.min(self.low_water.max(1)),
            _ => self.len,
        };
        self.received >= enough
    }

    /// Does what it can on a kernel socket without waiting. True when the call is over.
    pub fn on_kernel(&mut self, fd: RawFd) -> Result<bool> {
        let may_need_more = self.flags & MSG_WAITALL != 0 || self.low_water > 1;
        let is_over = may_need_more && kernel::is_ready(fd, libc::POLLRDHUP);
        // A call that has bytes to report leaves an error to the next one.
        if self.received > 0 && rustix::io::ioctl_fionread(kernel::borrow(fd))? == 0 {
            return Ok(is_over);
        }
        let flags = self.flags & MSG_PEEK;
        let outcome = match self.discards() {
            true => kernel::discard(fd, self.room(), flags),
            false => kernel::receive(fd, self.buffers, flags),
        };
        match outcome {
            Err(Errno::AGAIN) => Ok(false),
            Ok(0) => Ok(true),
            outcome => Ok(self.advance(outcome?) || is_over),
        }
    }
}
