//! `sendmsg`, `recvmsg` and their batched forms, with control messages.

use std::ffi::{c_int, c_uint};

use libc::{mmsghdr, msghdr, ssize_t, timespec};
use rustix::io::Errno;

use super::datagram::{self, is_datagram};
use super::io::{self, On};
use super::{is_claimed, memory, opening};
use crate::calls::{Held, adopt, with_socket};
use crate::descriptors::ENTRIES;
use crate::engine;
use crate::sys::call::{aside, cancellable};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::{self, kernel};
use crate::transport::{Ancillary, Control, SendPoints, control};

/// Leaves a message that the kernel would reject outright to the placeholder.
pub(super) unsafe fn parse<'a>(pointer: *const msghdr) -> Outcome<(msghdr, &'a [libc::iovec])> {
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
        let room = memory::array_mut(message.msg_control.cast::<u8>(), message.msg_controllen);
        let mut control = Control::new(room.unwrap_or_default(), flags);
        let report = (flags & libc::MSG_ERRQUEUE != 0).then(|| held.socket.take_sent_stamp());
        let received = match report.flatten().transpose()? {
            Some(report) => match memory::targets(vectors) {
                None if !report.stamp.packet.is_empty() => return Err(Errno::FAULT.into()),
                buffers => control.put_report(&report, &mut buffers.unwrap_or_default()),
            },
            None => {
                if message.msg_controllen != 0 {
                    held.socket.expect_ancillary();
                }
                let received = io::scatter(On::Held(held), vectors, flags)?;
                put_ancillary(&mut control, held.socket.ancillary(), received);
                received
            }
        };
        (message.msg_controllen, message.msg_flags) = (control.used, control.flags);
        if !message.msg_name.is_null() {
            message.msg_namelen = 0;
        }
        memory::write(pointer, message)?;
        Ok(received)
    }
}

fn put_ancillary(control: &mut Control, ancillary: Ancillary, received: usize) {
    if let Some((wanted, stamps)) = ancillary.arrival.filter(|_| received > 0) {
        control.put_arrival(wanted, stamps);
    }
    if let Some(unread) = ancillary.unread {
        control.put(libc::SOL_TCP, libc::TCP_CM_INQ, &unread.to_ne_bytes());
    }
}

unsafe fn transmit(on: On, pointer: *const msghdr, flags: c_int) -> Outcome<usize> {
    // SAFETY: see the hooks.
    unsafe {
        let (message, vectors) = parse(pointer)?;
        match message.msg_controllen {
            0 => io::gather(on, vectors, flags),
            _ if !memory::is_plausible(message.msg_control) => Err(Stop::Kernel),
            _ => match (on, only_send_points(&message)) {
                (_, None) => io::leave_to_kernel(on),
                (On::Held(held), Some(points)) => transmit_stamped(held, vectors, flags, points),
                (On::Number(fd), Some(points)) => {
                    with_socket(fd, |held| transmit_stamped(held, vectors, flags, points))
                }
            },
        }
    }
}

/// What the control messages ask for, if that is nothing but timestamps. The last one counts.
unsafe fn only_send_points(message: &msghdr) -> Option<SendPoints> {
    // SAFETY: see the hooks.
    let control = unsafe { memory::array(message.msg_control.cast(), message.msg_controllen) }?;
    control::messages(control).try_fold(None, |_, message| {
        let (level, kind, data) = message?;
        control::send_points(level, kind, data).map(Some)
    })?
}

unsafe fn transmit_stamped(
    held: Held,
    vectors: &[libc::iovec],
    flags: c_int,
    points: SendPoints,
) -> Outcome<usize> {
    // SAFETY: see the hooks.
    match unsafe { memory::sources(vectors) } {
        _ if !held.socket.can_stamp(points) => io::leave_to_kernel(On::Held(held)),
        Some(mut buffers) => held.send_stamped(&mut buffers, flags, points),
        None => held.send_from_nowhere(flags),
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
    for (level, kind, data) in control::messages(control.unwrap_or_default()).flatten() {
        if (level, kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            (data.as_chunks().0.iter()).for_each(|bytes| visit(c_int::from_ne_bytes(*bytes)));
        }
    }
}

/// Counts the messages for which `step` gave a length, until it says that one was the last.
pub(super) unsafe fn batch(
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
        if is_datagram(fd) {
            datagram::receive_message(fd, message, flags)
        } else if is_claimed(fd) {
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
        if is_datagram(fd) {
            datagram::send_message(fd, message, flags)
        } else if is_claimed(fd) {
            cancellable(|| transmit(On::Number(fd), message, flags))
        } else {
            release_rights(fd, message);
            None
        }
    }
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int where is_claimed(fd) => {
        match is_datagram(fd) {
            true => datagram::receive_batch(fd, messages, count, flags, timeout),
            false => cancellable(|| with_socket(fd, |held| receive_batch(held, messages, count, flags, timeout))),
        }
    }
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int where ENTRIES.is_used() => {
        if is_datagram(fd) {
            datagram::send_batch(fd, (messages, count), flags, |rest, count| sendmmsg::real(fd, rest, count, flags))
        } else if is_claimed(fd) {
            cancellable(|| with_socket(fd, |held| send_batch(held, messages, count, flags)))
        } else {
            let messages = memory::array(messages, count.min(libc::UIO_MAXIOV as c_uint) as usize).unwrap_or_default();
            messages.iter().filter(|message| has_control(&message.msg_hdr)).for_each(|message| release_rights(fd, &message.msg_hdr));
            None
        }
    }
}
