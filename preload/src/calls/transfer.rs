//! Sending and receiving.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::RawFd;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC};
use rustix::io::Errno;

use super::blocking::{self, Operation};
use super::{Held, own_process, with_socket};
use crate::descriptors::{ENTRIES, Entry, Reason, Shortcut};
use crate::engine::Process;
use crate::sys::Instant;
use crate::sys::outcome::{Attempt, Outcome, Stop};
use crate::sys::usually;
use crate::transport::{Blocked, Receiving, SendPoints, Sending, Transport};

/// The way to a connection that takes no reference, and no lock but the lane's. It is not for a
/// `vfork` child.
#[inline(always)]
pub(super) fn shortcut(fd: RawFd) -> Option<(&'static dyn Transport, Shortcut)> {
    let Entry::Connected(shortcut) = ENTRIES.get(fd) else {
        return None;
    };
    let transports = &Process::current()?.transports;
    Some((
        *transports.get(usize::from(shortcut.transport()))?,
        shortcut,
    ))
}

/// [`try_send`] for one buffer. TCP's part is compiled into it.
#[inline(always)]
pub fn try_send_one(fd: RawFd, buffer: &[u8], flags: c_int) -> Attempt {
    if let Some((process, to)) = tcp_shortcut(fd)
        && let Some(attempt) = process.tcp.try_send_one(fd, to, buffer, flags)
    {
        return attempt;
    }
    try_send(fd, &[IoSlice::new(buffer)], flags)
}

/// Like [`try_send_one`].
#[inline(always)]
pub fn try_receive_one(fd: RawFd, buffer: &mut [u8], flags: c_int) -> Attempt {
    if let Some((process, to)) = tcp_shortcut(fd)
        && let Some(attempt) = process.tcp.try_receive_one(fd, to, buffer, flags)
    {
        return attempt;
    }
    try_receive(fd, &mut [IoSliceMut::new(buffer)], flags)
}

#[inline(always)]
fn tcp_shortcut(fd: RawFd) -> Option<(&'static Process, Shortcut)> {
    let to = usually(ENTRIES.stream_shortcut(fd, Process::TCP))?;
    Some((usually(Process::current())?, to))
}

/// The fast path alone. It is not for a `vfork` child.
#[inline(always)]
fn try_send(fd: RawFd, buffers: &[IoSlice], flags: c_int) -> Attempt {
    shortcut(fd).map_or(Attempt::DECLINED, |(it, to)| {
        it.try_send(fd, to, buffers, flags)
    })
}

/// Like [`try_send`].
#[inline(always)]
fn try_receive(fd: RawFd, buffers: &mut [IoSliceMut], flags: c_int) -> Attempt {
    shortcut(fd).map_or(Attempt::DECLINED, |(it, to)| {
        it.try_receive(fd, to, buffers, flags)
    })
}

pub fn send(fd: RawFd, buffers: &mut [IoSlice], flags: c_int) -> Outcome<usize> {
    match own_process().and_then(|_| try_send(fd, buffers, flags).result()) {
        Some(result) => Ok(result?),
        None => with_socket(fd, |held| held.send(buffers, flags)),
    }
}

pub fn receive(fd: RawFd, buffers: &mut [IoSliceMut], flags: c_int) -> Outcome<usize> {
    match own_process().and_then(|_| try_receive(fd, buffers, flags).result()) {
        Some(result) => Ok(result?),
        None => with_socket(fd, |held| held.receive(buffers, flags)),
    }
}

impl Held<'_> {
    pub fn send(self, buffers: &mut [IoSlice], flags: c_int) -> Outcome<usize> {
        self.send_part(buffers, flags, false)
    }

    /// `has_begun` says that the call has sent bytes before these.
    pub(super) fn send_part(
        self,
        buffers: &mut [IoSlice],
        flags: c_int,
        has_begun: bool,
    ) -> Outcome<usize> {
        let request = Sending {
            buffers,
            flags,
            points: None,
            sent: 0,
        };
        self.run_send(request, has_begun)
    }

    /// With an `SO_TIMESTAMPING` control message.
    pub fn send_stamped(
        self,
        buffers: &mut [IoSlice],
        flags: c_int,
        points: SendPoints,
    ) -> Outcome<usize> {
        let request = Sending {
            buffers,
            flags,
            points: Some(points),
            sent: 0,
        };
        self.run_send(request, false)
    }

    #[inline]
    fn run_send(self, mut request: Sending, has_begun: bool) -> Outcome<usize> {
        let flags = request.flags;
        let outcome = blocking::run(self, &mut request, flags & MSG_DONTWAIT == 0, has_begun);
        let has_waited = || flags & MSG_DONTWAIT == 0 && !self.socket.file().is_nonblocking();
        if !matches!(outcome, Ok(true)) && request.sent > 0 && has_waited() {
            self.socket.end_partial_send(request.points);
        }
        self.warm_if_busy();
        conclude(outcome, request.sent).map_err(|stop| raise_sigpipe(stop, flags))
    }

    /// With a bad buffer. The connection's own errors come first.
    #[cold]
    pub fn send_from_nowhere(self, flags: c_int) -> Outcome<usize> {
        self.send(&mut [], flags).and(Err(Errno::FAULT.into()))
    }

    pub fn receive(self, buffers: &mut [IoSliceMut], flags: c_int) -> Outcome<usize> {
        let len = buffers.iter().map(|buffer| buffer.len()).sum();
        self.receive_up_to(len, buffers, flags)
    }

    /// `MSG_TRUNC`, which needs no buffer.
    pub fn discard(self, len: usize, flags: c_int) -> Outcome<usize> {
        self.receive_up_to(len, &mut [], flags)
    }

    /// With a bad buffer, which matters only once there is a byte to copy. That byte stays.
    #[cold]
    pub fn receive_nowhere(self, flags: c_int) -> Outcome<usize> {
        match self.discard(1, flags | MSG_PEEK | MSG_TRUNC)? {
            0 => Ok(0),
            _ => Err(Errno::FAULT.into()),
        }
    }

    fn receive_up_to(self, len: usize, buffers: &mut [IoSliceMut], flags: c_int) -> Outcome<usize> {
        let mut request = Receiving {
            buffers,
            flags,
            len,
            low_water: 1,
            received: 0,
        };
        let outcome = blocking::run(self, &mut request, flags & MSG_DONTWAIT == 0, false);
        self.warm_if_busy();
        conclude(outcome, request.received)
    }

    /// A process that was given its connections has had no other cause to open rings.
    fn warm_if_busy(self) {
        self.process.serve_same_host();
        self.warm_if_wanted();
    }

    pub(super) fn warm_if_wanted(self) {
        if self.process.engine().is_none()
            && self.socket.wants_lane()
            && !self.process.warm_in_background()
        {
            self.socket.hand_off(Reason::NoOffload);
        }
    }
}

/// Bytes that were moved outrank whatever stopped the call.
fn conclude(outcome: Outcome<bool>, moved: usize) -> Outcome<usize> {
    match outcome {
        _ if moved > 0 => Ok(moved),
        Ok(true) => Ok(0),
        Ok(false) => Err(Errno::AGAIN.into()),
        Err(stop) => Err(stop),
    }
}

pub(super) fn raise_sigpipe(stop: Stop, flags: c_int) -> Stop {
    match stop {
        Stop::Error(Errno::PIPE) if flags & MSG_NOSIGNAL == 0 => Stop::BrokenPipe,
        stop => stop,
    }
}

impl Operation for Sending<'_, '_> {
    const EVENTS: i16 = libc::POLLOUT;

    fn on_socket(&mut self, held: Held, _: bool) -> Outcome<Option<Blocked>> {
        held.socket.send(self)
    }

    fn on_kernel(&mut self, held: Held) -> Outcome<bool> {
        Ok(held
            .socket
            .file()
            .with_fd(|fd| Sending::on_kernel(self, fd))?)
    }
}

impl Operation for Receiving<'_, '_> {
    const EVENTS: i16 = libc::POLLIN;

    fn on_socket(&mut self, held: Held, _: bool) -> Outcome<Option<Blocked>> {
        held.socket.receive(self)
    }

    fn on_kernel(&mut self, held: Held) -> Outcome<bool> {
        Ok(held
            .socket
            .file()
            .with_fd(|fd| Receiving::on_kernel(self, fd))?)
    }

    #[inline]
    fn spin(&mut self, held: Held, has_slept: bool) -> Option<(Instant, bool)> {
        // Bytes that skipped the queue would not count towards its low-water mark.
        let is_plain = self.flags & (MSG_PEEK | MSG_TRUNC) == 0 && self.low_water <= 1;
        let buffer = match self.buffers {
            [buffer] if is_plain => buffer,
            [buffer, ..] if is_plain && !has_slept => buffer,
            _ => return None,
        };
        let (now, count) = held.socket.spin(buffer, has_slept)?;
        Some((now, count > 0 && self.advance(count)))
    }

    /// The bytes that it has peeked at keep the socket readable.
    fn must_poll(&self) -> bool {
        self.peeks() && self.received > 0
    }
}
