//! The calls that mean something else on a datagram socket.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::POLLRDHUP;
use rustix::io::{Errno, Result};

use super::blocking::{self, Operation};
use super::{Held, with_socket};
use crate::descriptors::{ENTRIES, Shortcut};
use crate::engine::Process;
use crate::sys::message::{self, Message};
use crate::sys::outcome::{Attempt, Outcome, Stop};
use crate::sys::{Instant, kernel, thread};
use crate::transport::{Blocked, DatagramSocket, Inbound, Outbound};

/// How often, and how many times, a blocking send tries a full ring before the kernel gets the datagram.
const RETRY: Duration = Duration::from_micros(50);
const MOST_TRIES: u32 = 200;

#[inline(always)]
fn shortcut(fd: RawFd) -> Option<(&'static Process, Shortcut)> {
    Some((Process::current()?, ENTRIES.datagram_shortcut(fd)?))
}

/// The fast path alone. It is not for a `vfork` child.
#[inline(always)]
pub fn try_send_to(fd: RawFd, buffer: &[u8], flags: c_int, to: Option<&SocketAddr>) -> Attempt {
    shortcut(fd).map_or(Attempt::DECLINED, |(process, shortcut)| {
        (process.udp).try_send_to((fd, shortcut), &[IoSlice::new(buffer)], flags, to)
    })
}

/// Like [`try_send_to`]. It tells `report` the sender.
#[inline(always)]
pub fn try_receive_from(
    fd: RawFd,
    buffer: &mut [u8],
    flags: c_int,
    report: impl FnMut(SocketAddr),
) -> Attempt {
    let Some((process, shortcut)) = shortcut(fd) else {
        return Attempt::DECLINED;
    };
    (process.udp).try_receive_from(
        (fd, shortcut),
        &mut [IoSliceMut::new(buffer)],
        flags,
        report,
    )
}

/// A datagram socket that a call holds.
#[derive(Clone, Copy)]
pub struct HeldDatagrams<'a> {
    held: Held<'a>,
    pub socket: &'a dyn DatagramSocket,
}

/// Like [`with_socket`].
pub fn with_datagrams<T>(
    fd: RawFd,
    mut action: impl FnMut(HeldDatagrams) -> Outcome<T>,
) -> Outcome<T> {
    with_socket(fd, |held| {
        let socket = held.socket.datagrams().ok_or(Stop::Kernel)?;
        let outcome = action(HeldDatagrams { held, socket });
        held.warm_if_wanted();
        outcome
    })
}

impl HeldDatagrams<'_> {
    pub fn send(self, request: &Outbound) -> Outcome<usize> {
        let may_wait =
            request.flags & libc::MSG_DONTWAIT == 0 && !self.held.socket.file().is_nonblocking();
        for _ in 0..MOST_TRIES {
            match self.socket.send(request) {
                Err(Stop::Error(Errno::AGAIN)) if may_wait => {
                    thread::current().idle(|| kernel::sleep(RETRY))
                }
                outcome => return outcome,
            }
        }
        self.socket.note_left_to_kernel(request);
        Err(Stop::Kernel)
    }

    pub fn receive(self, request: &mut Inbound) -> Outcome<Message> {
        if request.flags & libc::MSG_ERRQUEUE != 0 {
            return self.socket.receive_error(request).map(|()| request.message);
        }
        let may_wait = request.flags & libc::MSG_DONTWAIT == 0;
        match blocking::run(self.held, request, may_wait, request.has_begun)? {
            true => Ok(request.message),
            false => Err(Errno::AGAIN.into()),
        }
    }
}

impl Operation for Inbound<'_, '_> {
    const EVENTS: i16 = libc::POLLIN;

    fn on_socket(&mut self, held: Held, thorough: bool) -> Outcome<Option<Blocked>> {
        (held.socket.datagrams().ok_or(Stop::Kernel)?).receive(self, thorough)
    }

    #[inline]
    fn spin(&mut self, held: Held, has_slept: bool) -> Option<(Instant, bool)> {
        held.socket.datagrams()?.spin(self, has_slept)
    }

    fn on_kernel(&mut self, held: Held) -> Outcome<bool> {
        let may_wait = self.flags & libc::MSG_DONTWAIT == 0 && !held.socket.file().is_nonblocking();
        let receive = |fd| -> Result<bool> {
            match message::receive(fd, self.buffers, self.control, self.flags) {
                // After `shutdown`, a call that would wait finds the end.
                Err(Errno::AGAIN) => {
                    let has_ended = kernel::ready_events(fd, POLLRDHUP) & POLLRDHUP != 0;
                    return Ok(may_wait && has_ended);
                }
                outcome => self.message = outcome?,
            }
            Ok(true)
        };
        Ok(held.socket.file().with_fd(receive)?)
    }
}
