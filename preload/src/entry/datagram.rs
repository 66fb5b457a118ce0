//! The hooks' part for a datagram socket, whose calls carry addresses and never move part of a message.

use std::ffi::{c_int, c_uint, c_void};
use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::slice;

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t, timespec};
use rustix::io::{Errno, Result};

use super::memory::Transfer;
use super::{memory, message};
use crate::calls::datagram::{self, HeldDatagrams, with_datagrams};
use crate::descriptors::ENTRIES;
use crate::sys::call::{cancellable, caught, fast, keeping_errno};
use crate::sys::message::Message;
use crate::sys::outcome::{Attempt, Outcome, Stop};
use crate::sys::{self, kernel};
use crate::transport::{Inbound, Outbound};

#[inline(always)]
pub(super) fn is_datagram(fd: c_int) -> bool {
    ENTRIES.is_datagram(fd)
}

/// The arguments of `recvfrom` or `sendto`.
struct Addressed<Len> {
    transfer: Transfer,
    address: *mut sockaddr,
    address_len: Len,
}

unsafe extern "C-unwind" fn try_receive_from(call: &mut Addressed<*mut socklen_t>) -> Attempt {
    // SAFETY: see the hooks.
    caught(
        #[inline(always)]
        || unsafe {
            let it = &call.transfer;
            let has_room = memory::is_plausible(call.address)
                && memory::read(call.address_len).is_ok_and(|room| room as c_int >= 16);
            if !memory::is_ordinary(it.buffer.cast(), it.len)
                || !(has_room || call.address.is_null())
            {
                return Attempt::DECLINED;
            }
            let buffer = slice::from_raw_parts_mut(it.buffer.cast(), it.len);
            datagram::try_receive_from(it.fd, buffer, it.flags, |source| match source {
                _ if !has_room => {}
                SocketAddr::V4(source) => {
                    memory::write_v4_address(source, call.address, call.address_len)
                }
                _ => _ = memory::write_address(source, call.address, call.address_len),
            })
        },
    )
}

unsafe extern "C-unwind" fn try_send_to(call: &mut Addressed<socklen_t>) -> Attempt {
    // SAFETY: see the hooks.
    caught(
        #[inline(always)]
        || unsafe {
            let it = &call.transfer;
            match destination(call.address, call.address_len) {
                Ok(to) if memory::is_ordinary(it.buffer.cast(), it.len) => datagram::try_send_to(
                    it.fd,
                    slice::from_raw_parts(it.buffer.cast(), it.len),
                    it.flags,
                    to.as_ref(),
                ),
                _ => Attempt::DECLINED,
            }
        },
    )
}

/// Any but a whole internet address is the kernel's to judge.
#[inline(always)]
unsafe fn destination(address: *const sockaddr, len: socklen_t) -> Outcome<Option<SocketAddr>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: see the hooks.
    let address = unsafe { memory::address(address, len) }.ok().flatten();
    address.map(Some).ok_or(Stop::Kernel)
}

#[inline(always)]
pub(super) unsafe fn receive_from(
    transfer: Transfer,
    address: *mut sockaddr,
    address_len: *mut socklen_t,
) -> Option<isize> {
    #[inline(never)]
    unsafe fn slowly(call: &Addressed<*mut socklen_t>) -> Option<isize> {
        let it = &call.transfer;
        // SAFETY: see the hooks.
        cancellable(|| unsafe {
            let message = scatter(it.fd, &[vector(it.buffer, it.len)], it.flags)?;
            if !call.address.is_null() {
                write_source(message.source, call.address, call.address_len)?;
            }
            Ok(message.len)
        })
    }
    let mut call = Addressed {
        transfer,
        address,
        address_len,
    };
    // SAFETY: see the hooks.
    unsafe { fast(try_receive_from, &mut call, |call| slowly(call)) }
}

#[inline(always)]
pub(super) unsafe fn send_to(
    transfer: Transfer,
    address: *const sockaddr,
    address_len: socklen_t,
) -> Option<isize> {
    #[inline(never)]
    unsafe fn slowly(call: &Addressed<socklen_t>) -> Option<isize> {
        let it = &call.transfer;
        // SAFETY: see the hooks.
        cancellable(|| unsafe {
            let to = destination(call.address, call.address_len)?;
            let buffer = [IoSlice::new(
                memory::array(it.buffer.cast(), it.len).ok_or(Stop::Kernel)?,
            )];
            with_datagrams(it.fd, |held| {
                held.send(&Outbound::new(&buffer, to, it.flags, &[]))
            })
        })
    }
    let mut call = Addressed {
        transfer,
        address: address.cast_mut(),
        address_len,
    };
    // SAFETY: see the hooks. Neither path writes through the pointers.
    unsafe { fast(try_send_to, &mut call, |call| slowly(call)) }
}

pub(super) fn vector(iov_base: *mut c_void, iov_len: usize) -> iovec {
    iovec { iov_base, iov_len }
}

/// A receive with neither address nor control messages.
pub(super) unsafe fn scatter(fd: c_int, vectors: &[iovec], flags: c_int) -> Outcome<Message> {
    // SAFETY: see the hooks.
    with_datagrams(fd, |held| unsafe {
        receive_into(held, vectors, None, flags, false)
    })
}

/// Like [`scatter`].
pub(super) unsafe fn gather(fd: c_int, vectors: &[iovec], flags: c_int) -> Outcome<usize> {
    // SAFETY: see the hooks.
    let buffers = unsafe { memory::sources(vectors) }.ok_or(Stop::Kernel)?;
    with_datagrams(fd, |held| {
        held.send(&Outbound::new(&buffers, None, flags, &[]))
    })
}

unsafe fn receive_into(
    held: HeldDatagrams,
    vectors: &[iovec],
    control: Option<&mut [u8]>,
    flags: c_int,
    has_begun: bool,
) -> Outcome<Message> {
    // SAFETY: see the hooks.
    let mut buffers = unsafe { memory::targets(vectors) };
    let is_bad = buffers.is_none();
    let mut request = Inbound {
        buffers: buffers
            .as_deref_mut()
            .unwrap_or(&mut [] as &mut [IoSliceMut]),
        is_bare: control.is_none(),
        control: control.unwrap_or_default(),
        flags,
        has_begun,
        message: Message::default(),
    };
    match held.receive(&mut request)? {
        // As on Linux, the datagram is gone.
        message if is_bad && message.flags & libc::MSG_TRUNC != 0 => Err(Errno::FAULT.into()),
        message => Ok(message),
    }
}

unsafe fn write_source(
    source: Option<SocketAddr>,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> Result<()> {
    // SAFETY: see the hooks.
    unsafe {
        match source {
            Some(source) => memory::write_address(source, address, len),
            None => memory::write_value(&[], address.cast(), len),
        }
    }
}

unsafe fn receive_one(
    held: HeldDatagrams,
    pointer: *mut msghdr,
    flags: c_int,
    has_begun: bool,
) -> Outcome<usize> {
    // SAFETY: see the hooks.
    unsafe {
        let (mut header, vectors) = message::parse(pointer)?;
        let control = memory::array_mut(header.msg_control.cast(), header.msg_controllen);
        let control = Some(control.unwrap_or_default());
        let message = receive_into(held, vectors, control, flags, has_begun)?;
        if !header.msg_name.is_null() {
            write_source(
                message.source,
                header.msg_name.cast(),
                &raw mut header.msg_namelen,
            )?;
        }
        (header.msg_controllen, header.msg_flags) = (message.control_len, message.flags);
        memory::write(pointer, header)?;
        Ok(message.len)
    }
}

unsafe fn send_one(
    held: HeldDatagrams,
    pointer: *const msghdr,
    flags: c_int,
    is_last: bool,
) -> Outcome<usize> {
    // SAFETY: see the hooks.
    unsafe {
        let (header, vectors) = message::parse(pointer)?;
        let name = if header.msg_namelen == 0 {
            std::ptr::null()
        } else {
            header.msg_name
        };
        let to = destination(name.cast(), header.msg_namelen)?;
        let buffers = memory::sources(vectors).ok_or(Stop::Kernel)?;
        let control = memory::array(header.msg_control.cast(), header.msg_controllen);
        let request = Outbound::new(&buffers, to, flags, control.ok_or(Stop::Kernel)?);
        held.send(&Outbound { is_last, ..request })
    }
}

pub(super) unsafe fn receive_message(
    fd: c_int,
    pointer: *mut msghdr,
    flags: c_int,
) -> Option<isize> {
    cancellable(|| {
        // SAFETY: see the hooks.
        with_datagrams(fd, |held| unsafe {
            receive_one(held, pointer, flags, false)
        })
    })
}

pub(super) unsafe fn send_message(
    fd: c_int,
    pointer: *const msghdr,
    flags: c_int,
) -> Option<isize> {
    // SAFETY: see the hooks.
    cancellable(|| with_datagrams(fd, |held| unsafe { send_one(held, pointer, flags, true) }))
}

pub(super) unsafe fn receive_batch(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> Option<isize> {
    // SAFETY: see the hooks.
    let receive = |held: HeldDatagrams| unsafe {
        let deadline = memory::timeout(timeout)?.map(|timeout| sys::now() + timeout);
        let (mut each, mut has_begun) = (flags & !libc::MSG_WAITFORONE, false);
        message::batch(messages, count, |message| {
            let len = receive_one(held, message, each, has_begun)?;
            has_begun = true;
            if flags & libc::MSG_WAITFORONE != 0 {
                each |= libc::MSG_DONTWAIT;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(sys::now()));
            (left.map(|left| memory::write(timeout.cast(), kernel::timespec(left)))).transpose()?;
            Ok((len, left.is_some_and(|left| left.is_zero())))
        })
    };
    cancellable(|| with_datagrams(fd, receive))
}

/// `real` sends the messages from the first that the kernel must.
pub(super) unsafe fn send_batch(
    fd: c_int,
    (messages, count): (*mut mmsghdr, c_uint),
    flags: c_int,
    real: impl FnOnce(*mut mmsghdr, c_uint) -> c_int,
) -> Option<isize> {
    let (count, mut needs_kernel) = (count.min(libc::UIO_MAXIOV as c_uint), false);
    // SAFETY: see the hooks.
    let mut send = |held: HeldDatagrams| unsafe {
        let outcome = message::batch(messages, count, |message| {
            let outcome = send_one(held, message, flags, false);
            needs_kernel = outcome == Err(Stop::Kernel);
            Ok((outcome?, false))
        });
        held.socket.flush();
        outcome
    };
    let done = cancellable(|| with_datagrams(fd, &mut send))?;
    if done <= 0 || !needs_kernel {
        return Some(done);
    }
    // The call has succeeded, whatever becomes of the rest.
    let rest = keeping_errno(|| real(messages.wrapping_offset(done), count - done as c_uint));
    Some(done + rest.max(0) as isize)
}

/// `SIOCGSTAMP`, which writes seconds and then a count of `unit` nanoseconds.
pub(super) unsafe fn last_arrival(fd: c_int, pointer: *mut [u64; 2], unit: u32) -> Option<isize> {
    sys::call::call(|| {
        let time = with_datagrams(fd, |held| held.socket.last_arrival())?;
        let words = [time.as_secs(), (time.subsec_nanos() / unit).into()];
        // SAFETY: see the hooks.
        Ok(unsafe { memory::write(pointer, words) }.map(|()| 0)?)
    })
}

/// `bind` or `connect`, whose real function is `real`.
pub(super) unsafe fn set_address(
    fd: c_int,
    (pointer, len): (*const sockaddr, socklen_t),
    is_bind: bool,
    real: impl Fn(RawFd) -> c_int,
) -> Outcome<usize> {
    // SAFETY: see the hooks.
    let address = unsafe { memory::address(pointer, len) }.map_err(|_| Stop::Kernel)?;
    let apply = |fd| super::checked(real(fd)).map(drop);
    let call = |held: HeldDatagrams| match is_bind {
        true => held.socket.bind(address, &apply),
        false => held.socket.connect(address, &apply),
    };
    sys::cancel::shielded(|| with_datagrams(fd, call)).map(|()| 0)
}
