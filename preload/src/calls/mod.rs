//! What each POSIX call means, whichever transport carries its socket.

pub mod adopt;
mod blocking;
pub mod connection;
pub mod datagram;
pub mod descriptors;
pub mod epoll;
pub mod files;
pub mod kernel_tcp;
pub mod poll;
pub mod same_host;
pub mod select;
mod socket_sleep;
pub mod transfer;

use std::os::fd::RawFd;

use crate::descriptors::{Description, ENTRIES};
use crate::engine::{Open, Process, spawn};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::thread;
use crate::transport::Socket;

/// The socket that a call works on. It has no number: that is looked at once, and never again.
#[derive(Clone, Copy)]
pub struct Held<'a> {
    process: &'static Process,
    pub socket: &'a dyn Socket,
}

/// The process whose descriptor table describes the caller's numbers.
#[inline(always)]
fn own_process() -> Option<&'static Process> {
    Process::current().filter(|_| !thread::is_vfork_child())
}

/// What `fd` refers to. For a `vfork` child, the parent hands that off instead.
#[inline]
fn hold(fd: RawFd) -> Outcome<(&'static Process, Open)> {
    let process = Process::current().ok_or(Stop::Kernel)?;
    if thread::is_vfork_child() {
        spawn::hand_off_for_vfork_child(process, [fd].into_iter());
        return Err(Stop::Kernel);
    }
    Ok((process, process.table.hold(fd).ok_or(Stop::Kernel)?))
}

/// Runs `action` on the socket behind `fd`. An action that gives [`Stop::Kernel`] must not have
/// waited or moved any bytes, so that the real call can take its place.
pub fn with_socket<T>(fd: RawFd, mut action: impl FnMut(Held) -> Outcome<T>) -> Outcome<T> {
    loop {
        let (process, open) = hold(fd)?;
        let outcome = match open.socket(process) {
            Some(socket) => action(Held { process, socket }),
            None => Err(Stop::Kernel),
        };
        // The real call must not land on the placeholder of a socket that has taken the number.
        let is_replaced = || ENTRIES.is_claimed(fd) && !open.file().has_number(fd);
        if !(matches!(outcome, Err(Stop::Kernel)) && is_replaced()) {
            return outcome;
        }
    }
}
