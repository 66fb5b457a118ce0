//! `sendmsg`, `recvmsg` and their batched forms, with control messages.

use std::ffi::{c_int, c_uint};
use std::time::Duration;

use libc::{cmsghdr, mmsghdr, msghdr, ssize_t, timespec};

use super::io::{self, On};
use super::{is_claimed, memory, opening};
use crate::calls::{Held, adopt, with_socket};
use crate::descriptors::ENTRIES;
use crate::engine;
use crate::sys::call::{aside, cancellable};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::{self, kernel};
use crate::transport::Timestamps;

const HEADER: usize = size_of::<cmsghdr>();

/// Leaves a message that the kernel would reject outright to the placeholder.
unsafe fn parse<'a>(pointer: *const msghdr) -> Outcome<(msghdr, &'a [libc::iovec])> {
    // SAFETY: see the hooks.
    unsafe {
        let message = memory::read(pointer)?;
        let vectors = memory::vectors(message.msg_iov, message.msg_iovlen).ok();
        let is_named_well = message.msg_name.is_null() || message.msg_namelen as c_int >= 0;
        Ok((
            message,
            vectors.filter(|_| is_named_well).ok_or(Stop::Kernel)?,
        ))
    }
}

unsafe fn receive(held: Held, pointer: *mut msghdr, flags: c_int) -> Outcome<usize> {
    // SAFETY: see the hooks.
    unsafe {
        let (mut message, vectors) = parse(pointer)?;
        if message.msg_controllen != 0 {
            held.socket.expect_ancillary();
        }
        let received = io::scatter(On::Held(held), vectors, flags)?;
        let room = memory::array_mut(message.msg_control.cast::<u8>(), message.msg_controllen);
        let mut control = Control {
            room: room.unwrap_or_default(),
            used: 0,
            flags: flags & libc::MSG_CMSG_CLOEXEC,
        };
        let ancillary = held.socket.ancillary();
        if let Some((wanted, time)) = ancillary.arrival.filter(|_| received > 0) {
            control.put_timestamps(wanted, time);
        }
        if let Some(unread) = ancillary.unread {
            control.put(libc::SOL_TCP, libc::TCP_CM_INQ, &unread.to_ne_bytes());
        }
        (message.msg_controllen, message.msg_flags) = (control.used, control.flags);
        if !message.msg_name.is_null() {
            message.msg_namelen = 0;
        }
        memory::write(pointer, message)?;
        Ok(received)
    }
}

/// The control messages of one receive, and its flags.
struct Control<'a> {
    room: &'a mut [u8],
    used: usize,
    flags: c_int,
}

impl Control<'_> {
    /// Appends as much of a message as fits.
    fn put(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let (room, whole) = (&mut self.room[self.used..], HEADER + data.len());
        let len = whole.min(room.len());
        if len < whole {
            self.flags |= libc::MSG_CTRUNC;
        }
        if len >= HEADER {
            room[..8].copy_from_slice(&len.to_ne_bytes());
            room[8..HEADER].copy_from_slice([level, kind].map(c_int::to_ne_bytes).as_flattened());
            room[HEADER..len].copy_from_slice(&data[..len - HEADER]);
            self.used += whole.next_multiple_of(8).min(room.len());
        }
    }

    fn put_timestamps(&mut self, wanted: Timestamps, time: Duration) {
        let (seconds, nanos) = (time.as_secs(), u64::from(time.subsec_nanos()));
        if let Some(kind) = wanted.simple {
            let unit = if kind == libc::SO_TIMESTAMP { 1000 } else { 1 };
            let words = [seconds, nanos / unit].map(u64::to_ne_bytes);
            self.put(libc::SOL_SOCKET, kind, words.as_flattened());
        }
        if wanted.software {
            let words = [seconds, nanos, 0, 0, 0, 0].map(u64::to_ne_bytes);
            self.put(
                libc::SOL_SOCKET,
                libc::SO_TIMESTAMPING,
                words.as_flattened(),
            );
        }
    }
}

unsafe fn transmit(on: On, pointer: *const msghdr, flags: c_int) -> Outcome<usize> {
    // SAFETY: see the hooks.
    unsafe {
        let (message, vectors) = parse(pointer)?;
        match message.msg_controllen {
            0 => io::gather(on, vectors, flags),
            _ if !memory::is_plausible(message.msg_control) => Err(Stop::Kernel),
            _ => io::leave_to_kernel(on),
        }
    }
}

unsafe fn has_control(pointer: *const msghdr) -> bool {
    // SAFETY: see the hooks.
    memory::is_plausible(pointer)
        && unsafe { (&raw const (*pointer).msg_controllen).read_unaligned() } != 0
}

/// Readies every socket that a message passes on.
unsafe fn release_rights(channel: c_int, pointer: *const msghdr) {
    let release = |fd| {
        if is_claimed(fd) {
            aside(|| adopt::before_sending(fd, channel));
        }
    };
    // SAFETY: see the hooks.
    unsafe { each_right(pointer, release) }
}

/// Calls `visit` with each descriptor in a message.
pub(super) unsafe fn each_right(pointer: *const msghdr, visit: impl Fn(c_int)) {
    // SAFETY: see the hooks.
    let control = unsafe {
        memory::read(pointer).ok().and_then(|message| {
            memory::array(message.msg_control.cast::<u8>(), message.msg_controllen)
        })
    };
    let mut rest = control.unwrap_or_default();
    while let Some((len, kind)) = rest.first_chunk::<8>().zip(rest.get(8..HEADER))
        && let len = usize::from_ne_bytes(*len)
        && let Some(data) = rest.get(HEADER..len)
    {
        if *kind
            == *[libc::SOL_SOCKET, libc::SCM_RIGHTS]
                .map(c_int::to_ne_bytes)
                .as_flattened()
        {
            (data.as_chunks().0.iter()).for_each(|bytes| visit(c_int::from_ne_bytes(*bytes)));
        }
        rest = rest.get(len.next_multiple_of(8)..).unwrap_or_default();
    }
}

/// Counts the messages for which `step` gave a length, until it says that one was the last.
unsafe fn batch(
    messages: *mut mmsghdr,
    count: c_uint,
    mut step: impl FnMut(&mut msghdr) -> Outcome<(usize, bool)>,
) -> Outcome<usize> {
    // SAFETY: see the hooks.
    let messages =
        unsafe { memory::array_mut(messages, count.min(libc::UIO_MAXIOV as c_uint) as usize) }
            .ok_or(Stop::Kernel)?;
    let mut done = 0;
    for message in messages {
        let (len, is_last) = match step(&mut message.msg_hdr) {
            Err(_) if done > 0 => break,
            outcome => outcome?,
        };
        (message.msg_len, done) = (len as c_uint, done + 1);
        if is_last {
            break;
        }
    }
    Ok(done)
}

unsafe fn receive_batch(
    held: Held,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> Outcome<usize> {
    // SAFETY: see the hooks.
    unsafe {
        let deadline = memory::timeout(timeout)?.map(|timeout| sys::now() + timeout);
        let mut each = flags & !libc::MSG_WAITFORONE;
        batch(messages, count, |message| {
            let len = receive(held, message, each)?;
            // An error after the first message is kept for the next call.
            let is_failing = held.socket.has_pending_error();
            if flags & libc::MSG_WAITFORONE != 0 {
                each |= libc::MSG_DONTWAIT;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(sys::now()));
            (left.map(|left| memory::write(timeout.cast(), kernel::timespec(left)))).transpose()?;
            Ok((len, is_failing || left.is_some_and(|left| left.is_zero())))
        })
    }
}

unsafe fn send_batch(
    held: Held,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> Outcome<usize> {
    // SAFETY: see the hooks.
    unsafe {
        batch(messages, count, |message| {
            let sent = transmit(On::Held(held), message, flags)?;
            let vectors = memory::vectors(message.msg_iov, message.msg_iovlen)?;
            Ok((sent, sent < vectors.iter().map(|it| it.iov_len).sum()))
        })
    }
}

hooks! {
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t where is_claimed(fd) || (has_control(message) && engine::is_active()) => {
        if is_claimed(fd) {
            cancellable(|| with_socket(fd, |held| receive(held, message, flags)))
        } else {
            let received = recvmsg::real(fd, message, flags);
            if received >= 0 {
                each_right(message, |right| {
                    opening::made(right);
                    aside(|| adopt::received(right, fd, flags & libc::MSG_PEEK != 0));
                });
            }
            Some(received)
        }
    }
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t where is_claimed(fd) || (has_control(message) && ENTRIES.is_used()) => {
        if is_claimed(fd) {
            cancellable(|| transmit(On::Number(fd), message, flags))
        } else {
            release_rights(fd, message);
            None
        }
    }
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int where is_claimed(fd) => {
        cancellable(|| with_socket(fd, |held| receive_batch(held, messages, count, flags, timeout)))
    }
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int where ENTRIES.is_used() => {
        if is_claimed(fd) {
            cancellable(|| with_socket(fd, |held| send_batch(held, messages, count, flags)))
        } else {
            let messages = memory::array(messages, count.min(libc::UIO_MAXIOV as c_uint) as usize).unwrap_or_default();
            messages.iter().filter(|message| has_control(&message.msg_hdr)).for_each(|message| release_rights(fd, &message.msg_hdr));
            None
        }
    }
}
