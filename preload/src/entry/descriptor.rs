//! Duplicating and controlling descriptors. To the program, the library's own do not exist.

use std::ffi::{c_int, c_ulong};

use warmwire_ring::descriptor::{self as own, is_kept};

use super::opening::made;
use super::{checked, datagram, fail, is_claimed, memory};
use crate::calls::{descriptors, with_socket};
use crate::descriptors::{ENTRIES, Reason};
use crate::engine::{self, Process};
use crate::sys::call::{aside, call};
use crate::sys::outcome::Stop;
use crate::sys::{cancel, thread};

const F_SETOWN_EX: c_int = 15;
const FIOSETOWN: c_ulong = 0x8901;
const SIOCGSTAMP: c_ulong = 0x8906;
const SIOCGSTAMPNS: c_ulong = 0x8907;
const SIOCGSTAMP_NEW: c_ulong = 0x8010_8906;
const SIOCGSTAMPNS_NEW: c_ulong = 0x8010_8907;
const SIOCSPGRP: c_ulong = 0x8902;
const SIOCATMARK: c_ulong = 0x8905;

#[inline(always)]
fn matters(fd: c_int) -> bool {
    ENTRIES.is_known(fd) || is_kept(fd)
}

/// Whether the library has a number, or may be about to use it.
#[inline(always)]
fn is_in_the_way(fd: c_int) -> bool {
    matters(fd) || own::is_near_kept(fd) || Process::current().is_some_and(Process::may_be_warming)
}

#[inline(always)]
fn duplicates(command: c_int) -> bool {
    matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC)
}

fn is_hidden(fd: c_int) -> bool {
    is_kept(fd) && !thread::is_inside()
}

fn duplicate(
    fd: c_int,
    lowest: Option<c_int>,
    close_on_exec: bool,
    real: impl FnOnce() -> c_int,
) -> Option<isize> {
    if is_hidden(fd) {
        return fail(libc::EBADF);
    }
    let ours = ENTRIES
        .is_known(fd)
        .then(|| call(|| descriptors::duplicate(fd, lowest, close_on_exec)));
    ours.flatten().or_else(|| {
        let copy = made(real());
        if close_on_exec && thread::is_inside() {
            // The verbs library is making a descriptor of its own.
            own::protect(copy);
        }
        Some(copy as isize)
    })
}

fn duplicate_onto(old: c_int, new: c_int, close_on_exec: bool) -> Option<isize> {
    match is_hidden(old) {
        true => fail(libc::EBADF),
        false if old == new => None,
        false if !engine::is_active() => fail(descriptors::vacate(new).err()?.raw_os_error()),
        false => call(|| cancel::shielded(|| descriptors::duplicate_onto(old, new, close_on_exec))),
    }
}

/// A socket's owner gets `SIGURG`, and its mark is where urgent data was.
fn expect_urgent_data<T>(fd: c_int) -> Option<T> {
    aside(|| descriptors::hand_off(fd, Reason::Urgent));
    None
}

fn control(
    fd: c_int,
    command: c_int,
    argument: usize,
    real: impl Fn(c_int) -> c_int,
) -> Option<isize> {
    match command {
        _ if duplicates(command) => {
            let close_on_exec = command == libc::F_DUPFD_CLOEXEC;
            duplicate(fd, Some(argument as c_int), close_on_exec, || real(fd))
        }
        _ if is_hidden(fd) => fail(libc::EBADF),
        _ if !is_claimed(fd) => None,
        libc::F_SETOWN | F_SETOWN_EX => expect_urgent_data(fd),
        libc::F_SETFL => {
            let new = Some(rustix::fs::OFlags::from_bits_retain(argument as u32));
            call(|| descriptors::change_flags(fd, new, |fd| checked(real(fd))))
        }
        libc::F_SETFD if argument as c_int & libc::FD_CLOEXEC == 0 => {
            call(|| descriptors::make_inheritable(fd))
        }
        libc::F_GETFD | libc::F_SETFD | libc::F_GETFL => None,
        _ => call(|| {
            with_socket(fd, |held| {
                held.socket.note_altered();
                Err(Stop::Kernel)
            })
        }),
    }
}

hooks! {
    fn dup(old: c_int) -> c_int where ENTRIES.is_used() || is_kept(old) => {
        duplicate(old, None, false, || dup::real(old))
    }
    fn dup2(old: c_int, new: c_int) -> c_int where matters(old) || is_in_the_way(new) => {
        duplicate_onto(old, new, false)
    }
    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int where (matters(old) || is_in_the_way(new)) && flags & !libc::O_CLOEXEC == 0 => {
        duplicate_onto(old, new, flags != 0)
    }
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int where matters(fd) || duplicates(command) => {
        control(fd, command, argument, |fd| fcntl::real(fd, command, argument))
    }
    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int where matters(fd) || duplicates(command) => {
        control(fd, command, argument, |fd| fcntl64::real(fd, command, argument))
    }
    fn sockatmark(fd: c_int) -> c_int where is_claimed(fd) => {
        expect_urgent_data::<c_int>(fd)
    }
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_int) -> c_int where is_claimed(fd) => {
        // The kernel reads only 32 bits of it.
        match c_ulong::from(request as u32) {
            libc::FIONBIO | libc::FIOASYNC => call(|| descriptors::change_flags(fd, None, |fd| checked(ioctl::real(fd, request, argument)))),
            libc::FIONCLEX => call(|| descriptors::make_inheritable(fd)),
            libc::FIOCLEX => None,
            FIOSETOWN | SIOCSPGRP | SIOCATMARK => expect_urgent_data(fd),
            SIOCGSTAMP | SIOCGSTAMP_NEW => datagram::last_arrival(fd, argument.cast(), 1000),
            SIOCGSTAMPNS | SIOCGSTAMPNS_NEW => datagram::last_arrival(fd, argument.cast(), 1),
            request => call(|| {
                let length = with_socket(fd, |held| held.socket.queue_length(request))?;
                Ok(memory::write(argument, length).map(|()| 0)?)
            }),
        }
    }
}
