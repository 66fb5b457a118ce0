//! A kernel socket's datagrams, with their addresses and control messages.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::io::Result;
use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrStorage;

use super::arch::syscall;

const SIOCGSTAMPNS: usize = 0x8907;

#[derive(Clone, Copy, Default)]
pub struct Message {
    /// What the call returns.
    pub len: usize,
    pub source: Option<SocketAddr>,
    pub control_len: usize,
    pub flags: c_int,
}

/// Never waits.
pub fn receive(
    fd: RawFd,
    buffers: &mut [IoSliceMut],
    control: &mut [u8],
    flags: c_int,
) -> Result<Message> {
    let mut name = MaybeUninit::<SocketAddrStorage>::zeroed();
    let mut header = libc::msghdr {
        msg_name: name.as_mut_ptr().cast(),
        msg_namelen: size_of::<SocketAddrStorage>() as u32,
        msg_iov: buffers.as_mut_ptr().cast(),
        msg_iovlen: buffers.len(),
        msg_control: control.as_mut_ptr().cast(),
        msg_controllen: control.len(),
        msg_flags: 0,
    };
    let arguments = [
        fd as usize,
        &raw mut header as usize,
        (flags | libc::MSG_DONTWAIT) as usize,
    ];
    // SAFETY: an `IoSliceMut` is an `iovec`, and the header describes only memory that we may write.
    let len = unsafe { syscall(libc::SYS_recvmsg, arguments) }?;
    // SAFETY: the kernel has written that much of an address.
    let name =
        (header.msg_namelen >= 2).then(|| unsafe { SocketAddrAny::new(name, header.msg_namelen) });
    Ok(Message {
        len,
        source: name.and_then(|name| name.try_into().ok()),
        control_len: header.msg_controllen,
        flags: header.msg_flags,
    })
}

/// Never waits.
pub fn send(
    fd: RawFd,
    buffers: &[IoSlice],
    to: Option<SocketAddr>,
    control: &[u8],
    flags: c_int,
) -> Result<usize> {
    let name = to.map(SocketAddrAny::from);
    let header = libc::msghdr {
        msg_name: (name.as_ref()).map_or(std::ptr::null_mut(), |it| it.as_ptr().cast_mut().cast()),
        msg_namelen: name.as_ref().map_or(0, SocketAddrAny::addr_len),
        msg_iov: buffers.as_ptr().cast_mut().cast(),
        msg_iovlen: buffers.len(),
        msg_control: control.as_ptr().cast_mut().cast(),
        msg_controllen: control.len(),
        msg_flags: 0,
    };
    let flags = (flags | libc::MSG_DONTWAIT) as usize;
    // SAFETY: an `IoSlice` is an `iovec`, and the kernel only reads what the header describes.
    unsafe {
        syscall(
            libc::SYS_sendmsg,
            [fd as usize, &raw const header as usize, flags],
        )
    }
}

/// When the datagram that was last received or peeked at arrived, on the wall clock. The first call
/// has the kernel start to take note.
pub fn last_stamp(fd: RawFd) -> Result<Duration> {
    let mut time = [0_u64; 2];
    // SAFETY: the request writes one `timespec`.
    unsafe {
        syscall(
            libc::SYS_ioctl,
            [fd as usize, SIOCGSTAMPNS, &raw mut time as usize],
        )
    }?;
    Ok(Duration::new(time[0], time[1] as u32))
}
