//! The read, write, recv and send families, `sendfile` and `splice`.

use std::ffi::{c_int, c_uint, c_void};
use std::io::{IoSlice, IoSliceMut};
use std::slice;

use libc::{iovec, off_t, size_t, sockaddr, socklen_t, ssize_t};
use rustix::io::Errno;
use warmwire_host::platform::sockets_refuse_nowait;

use super::datagram::{self, is_datagram};
use super::memory::Transfer;
use super::{fail, is_claimed, memory};
use crate::calls::{Held, descriptors, files, transfer, with_socket};
use crate::descriptors::Reason;
use crate::sys::call::{aside, call, cancellable, caught, fast};
use crate::sys::outcome::{Attempt, Outcome, Stop};

unsafe extern "C-unwind" fn try_receive(call: &mut Transfer) -> Attempt {
    if !memory::is_ordinary(call.buffer.cast(), call.len) {
        return Attempt::DECLINED;
    }
    // SAFETY: see the hooks.
    let buffer = unsafe { slice::from_raw_parts_mut(call.buffer.cast(), call.len) };
    caught(|| transfer::try_receive_one(call.fd, buffer, call.flags))
}

unsafe extern "C-unwind" fn try_send(call: &mut Transfer) -> Attempt {
    if !memory::is_ordinary(call.buffer.cast(), call.len) {
        return Attempt::DECLINED;
    }
    // SAFETY: see the hooks.
    let buffer = unsafe { slice::from_raw_parts(call.buffer.cast(), call.len) };
    caught(|| transfer::try_send_one(call.fd, buffer, call.flags))
}

/// `recv`, which `read` is too. `real` may make the call if it is the kernel's, so that the hook need
/// not keep its arguments.
#[inline(always)]
unsafe fn receive_plain<R: From<isize>>(
    mut call: Transfer,
    real: impl FnOnce(&Transfer) -> R,
) -> R {
    #[inline(never)]
    unsafe fn slowly(call: &Transfer) -> Option<isize> {
        // SAFETY: see the hooks.
        cancellable(|| unsafe { receive(call.fd, call.buffer, call.len, call.flags) })
    }
    // SAFETY: see the hooks.
    unsafe {
        fast(try_receive, &mut call, |call| {
            slowly(call).map_or_else(|| real(call), R::from)
        })
    }
}

/// `send`, which `write` is too. `real` may make the call if it is the kernel's, so that the hook need
/// not keep its arguments.
#[inline(always)]
unsafe fn send_plain<R: From<isize>>(mut call: Transfer, real: impl FnOnce(&Transfer) -> R) -> R {
    #[inline(never)]
    unsafe fn slowly(call: &Transfer) -> Option<isize> {
        // SAFETY: see the hooks.
        cancellable(|| unsafe { transmit(call.fd, call.buffer, call.len, call.flags) })
    }
    // SAFETY: see the hooks. The fast path only reads the buffer.
    unsafe {
        fast(try_send, &mut call, |call| {
            slowly(call).map_or_else(|| real(call), R::from)
        })
    }
}

unsafe fn receive(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int) -> Outcome<usize> {
    if is_datagram(fd) {
        // SAFETY: see the hooks.
        return unsafe { scatter(On::Number(fd), &[datagram::vector(buffer, len)], flags) };
    }
    // SAFETY: see the hooks.
    match unsafe { memory::array_mut(buffer.cast(), len) } {
        Some(buffer) if flags & libc::MSG_TRUNC == 0 => with_socket(fd, |held| {
            held.receive(&mut [IoSliceMut::new(buffer)], flags)
        }),
        _ => receive_without_buffer(fd, len, flags),
    }
}

#[cold]
fn receive_without_buffer(fd: c_int, len: size_t, flags: c_int) -> Outcome<usize> {
    with_socket(fd, |held| match flags & libc::MSG_TRUNC {
        0 => held.receive_nowhere(flags),
        _ => held.discard(len, flags),
    })
}

unsafe fn transmit(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> Outcome<usize> {
    if is_datagram(fd) {
        // SAFETY: see the hooks.
        return unsafe { datagram::gather(fd, &[datagram::vector(buffer.cast_mut(), len)], flags) };
    }
    // SAFETY: see the hooks.
    match unsafe { memory::array(buffer.cast(), len) } {
        Some(buffer) => with_socket(fd, |held| held.send(&mut [IoSlice::new(buffer)], flags)),
        None => send_without_buffer(fd, flags),
    }
}

#[cold]
fn send_without_buffer(fd: c_int, flags: c_int) -> Outcome<usize> {
    with_socket(fd, |held| held.send_from_nowhere(flags))
}

/// The socket of a call: a number that has yet to be looked up, or one that the call holds.
#[derive(Clone, Copy)]
pub(super) enum On<'a> {
    Number(c_int),
    Held(Held<'a>),
}

pub(super) unsafe fn scatter(on: On, vectors: &[iovec], flags: c_int) -> Outcome<usize> {
    if let On::Number(fd) = on
        && is_datagram(fd)
    {
        // SAFETY: see the hooks.
        return Ok(unsafe { datagram::scatter(fd, vectors, flags) }?.len);
    }
    let len = || (vectors.iter()).fold(0, |sum, vector| vector.iov_len.saturating_add(sum));
    // SAFETY: see the hooks.
    let buffers = unsafe { memory::targets(vectors) }.filter(|_| flags & libc::MSG_TRUNC == 0);
    match (on, buffers) {
        (On::Number(fd), Some(mut buffers)) => transfer::receive(fd, &mut buffers, flags),
        (On::Number(fd), None) => receive_without_buffer(fd, len(), flags),
        (On::Held(held), Some(mut buffers)) => held.receive(&mut buffers, flags),
        (On::Held(held), None) if flags & libc::MSG_TRUNC == 0 => held.receive_nowhere(flags),
        (On::Held(held), None) => held.discard(len(), flags),
    }
}

pub(super) unsafe fn gather(on: On, vectors: &[iovec], flags: c_int) -> Outcome<usize> {
    if let On::Number(fd) = on
        && is_datagram(fd)
    {
        // SAFETY: see the hooks.
        return unsafe { datagram::gather(fd, vectors, flags) };
    }
    // SAFETY: see the hooks.
    match (on, unsafe { memory::sources(vectors) }) {
        (On::Number(fd), Some(mut buffers)) => transfer::send(fd, &mut buffers, flags),
        (On::Number(fd), None) => send_without_buffer(fd, flags),
        (On::Held(held), Some(mut buffers)) => held.send(&mut buffers, flags),
        (On::Held(held), None) => held.send_from_nowhere(flags),
    }
}

/// For a call that only the kernel can serve.
#[cold]
pub(super) fn leave_to_kernel(on: On) -> Outcome<usize> {
    let has_gone = match on {
        On::Number(fd) => descriptors::hand_off(fd, Reason::Call),
        On::Held(held) => held.socket.hand_off(Reason::Call),
    };
    Err(Stop::after_hand_off(has_gone))
}

type Vectored = unsafe fn(On, &[iovec], c_int) -> Outcome<usize>;

/// `readv` and `writev`, with `RWF_` flags. The placeholder rejects bad vectors, and moves no bytes.
unsafe fn vectored(
    transfer: Vectored,
    fd: c_int,
    vectors: *const iovec,
    count: c_int,
    flags: c_int,
) -> Option<isize> {
    /// Linux 6.18 added it.
    const RWF_NOSIGNAL: c_int = 0x100;
    // SAFETY: see the hooks.
    cancellable(|| unsafe {
        let vectors = memory::vectors(vectors, count as usize).map_err(|_| Stop::Kernel)?;
        let known = libc::RWF_HIPRI
            | libc::RWF_DSYNC
            | libc::RWF_SYNC
            | libc::RWF_NOWAIT
            | libc::RWF_APPEND;
        if vectors.iter().all(|vector| vector.iov_len == 0) {
            Err(Stop::Kernel)
        } else if flags & RWF_NOSIGNAL != 0 {
            leave_to_kernel(On::Number(fd))
        } else if flags & !known != 0 || flags & libc::RWF_NOWAIT != 0 && sockets_refuse_nowait() {
            Err(Errno::OPNOTSUPP.into())
        } else {
            transfer(
                On::Number(fd),
                vectors,
                if flags & libc::RWF_NOWAIT != 0 {
                    libc::MSG_DONTWAIT
                } else {
                    0
                },
            )
        }
    })
}

unsafe fn send_file(
    socket: c_int,
    file: c_int,
    offset: *mut off_t,
    count: size_t,
) -> Option<isize> {
    // SAFETY: see the hooks.
    call(|| unsafe {
        let mut position = memory::read_optional(offset)?;
        let sent = files::sendfile(socket, file, position.as_mut(), count)?;
        position
            .map(|position| memory::write(offset, position))
            .transpose()?;
        Ok(sent)
    })
}

fn for_stdio(fd: usize) {
    if is_claimed(fd as c_int) {
        aside(|| descriptors::hand_off(fd as c_int, Reason::Stdio));
    }
}

/// glibc's own threads do the transfer, past the hooks. An `aiocb` starts with its descriptor.
fn for_aio(block: usize) {
    // SAFETY: see the hooks.
    if let Ok(fd) = unsafe { memory::read(block as *const c_int) }
        && is_claimed(fd)
    {
        aside(|| descriptors::hand_off(fd, Reason::Call));
    }
}

unsafe fn for_aio_list(list: *const usize, count: c_int) -> Option<isize> {
    // SAFETY: see the hooks.
    unsafe { memory::array(list, count.try_into().ok()?) }?
        .iter()
        .copied()
        .for_each(for_aio);
    None
}

preludes! {
    fdopen, dprintf, vdprintf, __dprintf_chk, __vdprintf_chk => for_stdio;
    aio_read, aio_read64, aio_write, aio_write64 => for_aio;
}

hooks! {
    fn read(fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t where is_claimed(fd) && len as isize > 0 => {
        Some(receive_plain(Transfer::new(fd, buffer, len, 0), |it| read::real(it.fd, it.buffer, it.len)))
    }
    fn __read_chk(fd: c_int, buffer: *mut c_void, len: size_t, size: size_t) -> ssize_t where is_claimed(fd) && len <= size => {
        Some(read(fd, buffer, len))
    }
    fn recv(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int) -> ssize_t where is_claimed(fd) => {
        Some(receive_plain(Transfer::new(fd, buffer, len, flags), |it| recv::real(it.fd, it.buffer, it.len, it.flags)))
    }
    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: size_t, size: size_t, flags: c_int) -> ssize_t where is_claimed(fd) && len <= size => {
        Some(recv(fd, buffer, len, flags))
    }
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int, address: *mut sockaddr, address_len: *mut socklen_t) -> ssize_t where is_claimed(fd) => {
        match is_datagram(fd) {
            true => datagram::receive_from(Transfer::new(fd, buffer, len, flags), address, address_len),
            // A connected TCP socket gives no address.
            false => receive_plain(Transfer::new(fd, buffer, len, flags), |_| None::<isize>).and_then(|received| match received >= 0 && !address.is_null() {
                true => memory::write_value(&[], address.cast(), address_len).map_or_else(|error| fail(error.raw_os_error()), |()| Some(received)),
                false => Some(received),
            }),
        }
    }
    fn __recvfrom_chk(fd: c_int, buffer: *mut c_void, len: size_t, size: size_t, flags: c_int, address: *mut sockaddr, address_len: *mut socklen_t) -> ssize_t where is_claimed(fd) && len <= size => {
        Some(recvfrom(fd, buffer, len, flags, address, address_len))
    }
    fn readv(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t where is_claimed(fd) => {
        vectored(scatter, fd, vectors, count, 0)
    }
    fn preadv2(fd: c_int, vectors: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t where is_claimed(fd) && offset == -1 => {
        vectored(scatter, fd, vectors, count, flags)
    }
    fn preadv64v2(fd: c_int, vectors: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t where is_claimed(fd) && offset == -1 => {
        vectored(scatter, fd, vectors, count, flags)
    }
    fn write(fd: c_int, buffer: *const c_void, len: size_t) -> ssize_t where is_claimed(fd) && len as isize >= 0 => {
        Some(send_plain(Transfer::new(fd, buffer, len, 0), |it| write::real(it.fd, it.buffer, it.len)))
    }
    fn send(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> ssize_t where is_claimed(fd) => {
        Some(send_plain(Transfer::new(fd, buffer, len, flags), |it| send::real(it.fd, it.buffer, it.len, it.flags)))
    }
    fn sendto(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int, address: *const sockaddr, address_len: socklen_t) -> ssize_t where is_claimed(fd) => {
        let is_datagram = is_datagram(fd);
        match (!is_datagram && !address.is_null() && address_len > 1).then(|| memory::address(address, address_len)) {
            _ if is_datagram => datagram::send_to(Transfer::new(fd, buffer, len, flags), address, address_len),
            Some(Err(error)) => fail(error.raw_os_error()),
            _ => send_plain(Transfer::new(fd, buffer, len, flags), |_| None),
        }
    }
    fn writev(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t where is_claimed(fd) => {
        vectored(gather, fd, vectors, count, 0)
    }
    fn pwritev2(fd: c_int, vectors: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t where is_claimed(fd) && offset == -1 => {
        vectored(gather, fd, vectors, count, flags)
    }
    fn pwritev64v2(fd: c_int, vectors: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t where is_claimed(fd) && offset == -1 => {
        vectored(gather, fd, vectors, count, flags)
    }
    fn sendfile(socket: c_int, file: c_int, offset: *mut off_t, count: size_t) -> ssize_t where is_claimed(socket) || is_claimed(file) => {
        send_file(socket, file, offset, count)
    }
    fn sendfile64(socket: c_int, file: c_int, offset: *mut off_t, count: size_t) -> ssize_t where is_claimed(socket) || is_claimed(file) => {
        send_file(socket, file, offset, count)
    }
    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: size_t, flags: c_uint) -> ssize_t where is_claimed(from) || is_claimed(to) => {
        cancellable(|| files::splice(from, to, !from_offset.is_null() || !to_offset.is_null(), len, flags))
    }
    fn lio_listio(mode: c_int, list: *const usize, count: c_int, event: *mut c_void) -> c_int where true => {
        for_aio_list(list, count)
    }
    fn lio_listio64(mode: c_int, list: *const usize, count: c_int, event: *mut c_void) -> c_int where true => {
        for_aio_list(list, count)
    }
}
