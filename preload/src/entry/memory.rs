//! The program's pointers as Rust values.
//!
//! Only the kernel can tell every bad pointer. We catch those in the first page, null among them.
//! The functions are unsafe because any other pointer must be as the C function requires.

use std::ffi::{c_int, c_void};
use std::io::{IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::time::Duration;
use std::{ptr, slice};

use branches::likely;
use libc::{iovec, sigset_t, sockaddr, sockaddr_in6, socklen_t, timespec};
use rustix::io::{Errno, Result};
use rustix::net::SocketAddrAny;
use smallvec::SmallVec;

/// The kernel's cap on one transfer.
const MOST_BYTES: usize = 0x7fff_f000;

/// The arguments of `recv` or `send`. In memory, they take no register while the fast path runs.
pub struct Transfer {
    pub fd: c_int,
    pub buffer: *mut c_void,
    pub len: usize,
    pub flags: c_int,
}

impl Transfer {
    #[inline(always)]
    pub fn new(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> Self {
        Self {
            fd,
            buffer: buffer.cast_mut(),
            len,
            flags,
        }
    }
}

#[inline(always)]
pub fn is_plausible<T>(pointer: *const T) -> bool {
    pointer.addr() as isize >= 4096
}

/// True of a buffer that is not empty, not plainly bad, and within the cap on one transfer.
#[inline(always)]
pub fn is_ordinary(buffer: *const u8, len: usize) -> bool {
    likely(is_plausible(buffer)) && likely((1..=MOST_BYTES).contains(&len))
}

pub unsafe fn read<T: Copy>(pointer: *const T) -> Result<T> {
    // SAFETY: see the module.
    is_plausible(pointer)
        .then(|| unsafe { pointer.read_unaligned() })
        .ok_or(Errno::FAULT)
}

pub unsafe fn write<T>(pointer: *mut T, value: T) -> Result<()> {
    // SAFETY: see the module.
    is_plausible(pointer)
        .then(|| unsafe { pointer.write_unaligned(value) })
        .ok_or(Errno::FAULT)
}

/// Null stands for none.
pub unsafe fn read_optional<T: Copy>(pointer: *const T) -> Result<Option<T>> {
    // SAFETY: see the module.
    (!pointer.is_null())
        .then(|| unsafe { read(pointer) })
        .transpose()
}

#[inline(always)]
pub unsafe fn array<'a, T>(pointer: *const T, len: usize) -> Option<&'a [T]> {
    match len {
        0 => Some(&[]),
        _ if is_usable(pointer) => {
            // SAFETY: see the module.
            Some(unsafe { slice::from_raw_parts(pointer, len.min(MOST_BYTES)) })
        }
        _ => None,
    }
}

#[inline(always)]
pub unsafe fn array_mut<'a, T>(pointer: *mut T, len: usize) -> Option<&'a mut [T]> {
    match len {
        0 => Some(&mut []),
        _ if is_usable(pointer) => {
            // SAFETY: see the module.
            Some(unsafe { slice::from_raw_parts_mut(pointer, len.min(MOST_BYTES)) })
        }
        _ => None,
    }
}

#[inline(always)]
fn is_usable<T>(pointer: *const T) -> bool {
    is_plausible(pointer) && pointer.is_aligned()
}

/// Fails as the kernel does before it looks at the socket.
pub unsafe fn vectors<'a>(pointer: *const iovec, count: usize) -> Result<&'a [iovec]> {
    if count > libc::UIO_MAXIOV as usize {
        return Err(Errno::INVAL);
    }
    // SAFETY: see the module.
    let vectors = unsafe { array(pointer, count) }.ok_or(Errno::FAULT)?;
    vectors
        .iter()
        .all(|vector| vector.iov_len as isize >= 0)
        .then_some(vectors)
        .ok_or(Errno::INVAL)
}

pub unsafe fn sources<'a>(vectors: &[iovec]) -> Option<SmallVec<[IoSlice<'a>; 8]>> {
    vectors
        .iter()
        .map(|vector| {
            // SAFETY: see the module.
            unsafe { array(vector.iov_base.cast::<u8>(), vector.iov_len) }.map(IoSlice::new)
        })
        .collect()
}

pub unsafe fn targets<'a>(vectors: &[iovec]) -> Option<SmallVec<[IoSliceMut<'a>; 8]>> {
    vectors
        .iter()
        .map(|vector| {
            // SAFETY: see the module.
            unsafe { array_mut(vector.iov_base.cast(), vector.iov_len) }.map(IoSliceMut::new)
        })
        .collect()
}

/// Fails as the kernel does before it looks at the socket. `None` if it is no internet address.
#[inline]
pub unsafe fn address(pointer: *const sockaddr, len: socklen_t) -> Result<Option<SocketAddr>> {
    if len as usize > size_of::<libc::sockaddr_storage>() {
        return Err(Errno::INVAL);
    }
    // SAFETY: see the module.
    let bytes = unsafe { array(pointer.cast::<u8>(), len as usize) }.ok_or(Errno::FAULT)?;
    let family = c_int::from(u16::from_ne_bytes(
        *bytes.first_chunk().ok_or(Errno::INVAL)?,
    ));
    let word = |at: usize| {
        bytes
            .get(at..)
            .and_then(<[u8]>::first_chunk::<4>)
            .copied()
            .unwrap_or_default()
    };
    let port = u16::from_be_bytes([word(0)[2], word(0)[3]]);
    Ok(
        match (family, bytes.get(8..).and_then(<[u8]>::first_chunk::<16>)) {
            (libc::AF_INET, _) if bytes.len() >= 16 => Some((Ipv4Addr::from(word(4)), port).into()),
            // The scope is a later addition to the structure, and may be missing.
            (libc::AF_INET6, Some(&ip)) => {
                Some(SocketAddrV6::new(ip.into(), port, 0, u32::from_ne_bytes(word(24))).into())
            }
            _ => None,
        },
    )
}

/// Writes as much of an address as fits, and its whole length.
pub unsafe fn write_address(
    address: SocketAddr,
    pointer: *mut sockaddr,
    len: *mut socklen_t,
) -> Result<()> {
    let address = SocketAddrAny::from(address);
    let size = (address.addr_len() as usize).min(size_of::<sockaddr_in6>());
    // SAFETY: the storage holds `size` bytes. For the rest, see the module.
    unsafe {
        write_value(
            slice::from_raw_parts(address.as_ptr().cast(), size),
            pointer.cast(),
            len,
        )?;
        write(len, size as socklen_t)
    }
}

/// The same for a caller that has checked both pointers, and that there is room.
#[inline(always)]
pub unsafe fn write_v4_address(address: SocketAddrV4, pointer: *mut sockaddr, len: *mut socklen_t) {
    let address = libc::sockaddr_in {
        sin_family: libc::AF_INET as u16,
        sin_port: address.port().to_be(),
        sin_addr: libc::in_addr {
            s_addr: address.ip().to_bits().to_be(),
        },
        sin_zero: [0; 8],
    };
    // SAFETY: see the module.
    unsafe {
        pointer.cast::<libc::sockaddr_in>().write_unaligned(address);
        len.write_unaligned(size_of_val(&address) as socklen_t);
    }
}

/// Writes as much of a value as fits, and how much that was.
pub unsafe fn write_value(value: &[u8], pointer: *mut c_void, len: *mut socklen_t) -> Result<()> {
    // SAFETY: see the module.
    unsafe {
        let room = usize::try_from(read(len)? as c_int)
            .map_err(|_| Errno::INVAL)?
            .min(value.len());
        let target = array_mut(pointer.cast::<u8>(), room).ok_or(Errno::FAULT)?;
        ptr::copy(value.as_ptr(), target.as_mut_ptr(), room);
        write(len, room as socklen_t)
    }
}

pub unsafe fn timeout(pointer: *const timespec) -> Result<Option<Duration>> {
    // SAFETY: see the module.
    unsafe { read_optional(pointer) }?
        .map(|time| duration(time.tv_sec, time.tv_nsec))
        .transpose()
}

pub fn duration(seconds: i64, nanos: i64) -> Result<Duration> {
    match (u64::try_from(seconds), u32::try_from(nanos)) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => Ok(Duration::new(seconds, nanos)),
        _ => Err(Errno::INVAL),
    }
}

/// The part of a signal set that the kernel knows.
pub unsafe fn mask(pointer: *const sigset_t) -> Result<Option<u64>> {
    // SAFETY: see the module.
    unsafe { read_optional(pointer.cast()) }
}
