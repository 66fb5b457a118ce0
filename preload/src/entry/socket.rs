//! Making, connecting and examining sockets.

use std::ffi::{c_int, c_void};
use std::net::{Shutdown, SocketAddr};

use libc::{sockaddr, socklen_t};
use rustix::io::Errno;

use super::datagram::{self, is_datagram};
use super::opening::made;
use super::{checked, errno, is_claimed, kernel_tcp, memory, real, startup};
use crate::calls::{connection, with_socket};
use crate::descriptors::{ENTRIES, Origin};
use crate::engine;
use crate::sys::call::{call, cancellable};
use crate::sys::outcome::{Outcome, Stop};
use crate::transport::SetOption;

/// The longest value of an option that we act on.
const LONGEST_VALUE: socklen_t = 16;
/// Where the group ends in the longest of the multicast options.
const GROUP_END: socklen_t = 32;

/// The placeholder rejects a bad address, so that is left to the real call.
unsafe fn address(pointer: *const sockaddr, len: socklen_t) -> Outcome<Option<SocketAddr>> {
    // SAFETY: see the hooks.
    unsafe { memory::address(pointer, len) }.map_err(|_| Stop::Kernel)
}

unsafe fn take(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
) -> Option<isize> {
    let deliver = |peer| match address.is_null() {
        true => Ok(()),
        // SAFETY: see the hooks.
        false => unsafe { memory::write_address(peer, address, len) },
    };
    is_claimed(fd).then(|| cancellable(|| connection::accept(fd, flags, deliver)))?
}

/// Makes the `real` call. The peer's address is known afterwards if the program had room for it.
unsafe fn take_from_kernel(
    fd: c_int,
    pointer: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
    real: impl FnOnce() -> c_int,
) -> isize {
    let is_wanted = !pointer.is_null() && ENTRIES.is_known(fd);
    // SAFETY: see the hooks.
    let read_len = || is_wanted.then(|| unsafe { memory::read(len) }.ok())?;
    let (room, new) = (read_len(), real());
    let peer = || {
        let len = read_len().filter(|&len| Some(len) <= room)?;
        // SAFETY: the kernel has just written those bytes.
        unsafe { address(pointer, len) }.ok()?
    };
    kernel_tcp::accepted(fd, new, flags, peer)
}

/// Unlike `getpeername`, `SO_PEERNAME` refuses room to spare.
unsafe fn peer_name_option(fd: c_int, value: *mut c_void, len: *mut socklen_t) -> Outcome<usize> {
    let address = with_socket(fd, |held| held.socket.peer_address())?;
    let size = match address {
        SocketAddr::V4(_) => size_of::<libc::sockaddr_in>(),
        SocketAddr::V6(_) => size_of::<libc::sockaddr_in6>(),
    };
    // SAFETY: see the hooks.
    unsafe {
        let mut room = memory::read(len)?;
        if room as usize > size {
            return Err(Errno::INVAL.into());
        }
        memory::write_address(address, value.cast(), &raw mut room)?;
    }
    Ok(0)
}

fn direction(how: c_int) -> Outcome<Shutdown> {
    match how {
        libc::SHUT_RD => Ok(Shutdown::Read),
        libc::SHUT_WR => Ok(Shutdown::Write),
        libc::SHUT_RDWR => Ok(Shutdown::Both),
        _ => Err(Stop::Kernel),
    }
}

unsafe fn connect_stream(fd: c_int, pointer: *const sockaddr, len: socklen_t) -> Option<isize> {
    // SAFETY: see the hooks.
    unsafe {
        let mut has_begun = false;
        let ours = || {
            cancellable(|| {
                connection::connect(fd, address(pointer, len)?, &mut has_begun).map(|()| 0)
            })
        };
        let mut ours = is_claimed(fd).then(ours).flatten();
        if has_begun {
            Origin::UsedTcp.record(fd);
        } else if ours.is_none() {
            ours = kernel_tcp::before_connect(fd, || address(pointer, len).ok()?);
        }
        ours.or_else(|| match connect::real(fd, pointer, len) {
            // A signal restarted the call, and the connection was made and handed off meanwhile.
            -1 if has_begun && errno().get() == libc::EISCONN => Some(0),
            result => Some(result as isize),
        })
    }
}

fn may_offload(domain: c_int) -> bool {
    connection::is_internet(domain) && startup::is_done() && engine::is_active()
}

hooks! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int where true => {
        let ours = may_offload(domain).then(|| call(|| {
            real::resolve_all();
            connection::socket(domain, kind, protocol)
        }));
        let fd = ours.flatten().unwrap_or_else(|| made(socket::real(domain, kind, protocol)) as isize);
        kernel_tcp::note_socket(fd as c_int, domain, kind, protocol);
        Some(fd)
    }
    fn bind(fd: c_int, pointer: *const sockaddr, len: socklen_t) -> c_int where is_claimed(fd) => {
        call(|| match is_datagram(fd) {
            true => datagram::set_address(fd, (pointer, len), true, |fd| bind::real(fd, pointer, len)),
            false => with_socket(fd, |held| held.socket.bind(address(pointer, len)?)).map(|()| 0),
        })
    }
    fn connect(fd: c_int, pointer: *const sockaddr, len: socklen_t) -> c_int where true => {
        match is_datagram(fd) {
            true => cancellable(|| datagram::set_address(fd, (pointer, len), false, |fd| connect::real(fd, pointer, len))),
            false => connect_stream(fd, pointer, len),
        }
    }
    fn listen(fd: c_int, backlog: c_int) -> c_int where true => {
        let ours = || is_claimed(fd).then(|| call(|| connection::listen(fd, backlog).map(|()| 0)))?;
        Some(kernel_tcp::around_listen(fd, || ours().unwrap_or_else(|| listen::real(fd, backlog) as isize)))
    }
    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int where true => {
        take(fd, address, len, 0).or_else(|| Some(take_from_kernel(fd, address, len, 0, || accept::real(fd, address, len))))
    }
    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int where true => {
        take(fd, address, len, flags).or_else(|| Some(take_from_kernel(fd, address, len, flags, || accept4::real(fd, address, len, flags))))
    }
    fn shutdown(fd: c_int, how: c_int) -> c_int where is_claimed(fd) => {
        call(|| with_socket(fd, |held| held.socket.shutdown(direction(how)?)).map(|()| 0))
    }
    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int where is_claimed(fd) => {
        call(|| {
            let local = with_socket(fd, |held| held.socket.local_address())?;
            Ok(memory::write_address(local, address, len).map(|()| 0)?)
        })
    }
    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int where is_claimed(fd) => {
        call(|| {
            let peer = with_socket(fd, |held| held.socket.peer_address())?;
            Ok(memory::write_address(peer, address, len).map(|()| 0)?)
        })
    }
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int where is_claimed(fd) => {
        call(|| match (level, name) {
            (libc::SOL_SOCKET, libc::SO_PEERNAME) => peer_name_option(fd, value, len),
            _ => {
                let bytes = with_socket(fd, |held| held.socket.option(level, name))?;
                Ok(memory::write_value(&bytes, value, len).map(|()| 0)?)
            }
        })
    }
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int where is_claimed(fd) => {
        let apply = |fd| {
            checked(setsockopt::real(fd, level, name, value, len))?;
            let first_bytes = memory::array(value.cast::<u8>(), len.min(LONGEST_VALUE) as usize);
            Ok(first_bytes.unwrap_or_default().into())
        };
        let value = memory::array(value.cast::<u8>(), len.min(GROUP_END) as usize).unwrap_or_default();
        call(|| with_socket(fd, |held| held.socket.set_option(&SetOption { level, name, value, apply: &apply })).map(|()| 0))
    }
}
