//! What every transport does with sockets that the kernel carries.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};
use rustix::net::addr::SocketAddrStorage;
use rustix::net::{SocketAddrAny, SocketFlags};
use warmwire_host::stats::{Carrier, Socket, UdpSocket};

use crate::descriptors::File;
use crate::sys::{kernel, thread};

// The values of `tcpi_state`.
const TCP_CLOSE: u8 = 7;
const TCP_LISTEN: u8 = 10;

// Offsets in `struct tcp_info`. A listener has its queue's length and limit in the first two.
const UNACKED: usize = 24;
const SACKED: usize = 28;
const RTT: usize = 68;
const TOTAL_RETRANS: usize = 100;

/// Accepts from a kernel listener that has just polled as readable. If another process is quicker,
/// a blocking listener sleeps until its next client or a signal. The caller holds no lock.
pub fn accept_from_kernel(listener: &File, flags: SocketFlags) -> Result<(OwnedFd, SocketAddr)> {
    if listener.is_nonblocking() {
        return listener.with_fd(|fd| accept(fd, flags));
    }
    let accept_on = |fd| thread::current().idle(|| accept(fd, flags));
    match listener
        .duplicate()
        .and_then(|copy| accept_on(copy.as_raw_fd()))
    {
        // Our copy may have taken the last free number.
        Err(Errno::MFILE) => accept_on(listener.fd_to_poll()),
        outcome => outcome,
    }
}

fn accept(listener: RawFd, flags: SocketFlags) -> Result<(OwnedFd, SocketAddr)> {
    let mut name = std::mem::MaybeUninit::<SocketAddrStorage>::zeroed();
    let mut len = size_of::<SocketAddrStorage>() as u32;
    let (name_at, len_at) = (name.as_mut_ptr() as usize, &raw mut len as usize);
    let arguments = [
        listener as usize,
        name_at,
        len_at,
        flags.bits() as usize,
        0,
        0,
    ];
    // SAFETY: the kernel writes at most `len` bytes of an address, and gives a new descriptor.
    let (socket, name) = unsafe {
        let fd = (thread::current().deferred).syscall(libc::SYS_accept4, arguments)?;
        (
            OwnedFd::from_raw_fd(fd as RawFd),
            SocketAddrAny::new(name, len),
        )
    };
    Ok((
        socket,
        (name.try_into()).unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()),
    ))
}

/// A kernel TCP socket as `warmwire stat` shows it. The program may close `fd` meanwhile, so this
/// makes only calls that change nothing.
pub fn describe_kernel_socket(fd: RawFd, carrier: Carrier) -> Option<Socket> {
    let mut info = [0; TOTAL_RETRANS + 4];
    kernel::get_option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, &mut info).ok()?;
    let field =
        |at: usize| u32::from_ne_bytes([info[at], info[at + 1], info[at + 2], info[at + 3]]);
    let (socket, state) = (kernel::borrow(fd), info[0]);
    let (receive_queue, send_queue) = match state {
        TCP_LISTEN => (field(UNACKED).into(), field(SACKED).into()),
        _ => (
            rustix::io::ioctl_fionread(socket).unwrap_or(0),
            (kernel::queue_length(fd, libc::TIOCOUTQ)?).unwrap_or(0) as u64,
        ),
    };
    let is_connection = state != TCP_LISTEN && state != TCP_CLOSE;
    let (local, remote) = addresses(fd);
    Some(Socket {
        fd,
        carrier,
        state,
        local,
        remote,
        receive_queue,
        send_queue,
        rtt_us: is_connection.then(|| field(RTT)),
        retransmits: is_connection.then(|| field(TOTAL_RETRANS)),
    })
}

/// Like [`describe_kernel_socket`], for UDP: its addresses, and the kernel's queue and drops.
pub fn describe_kernel_udp_socket(fd: RawFd, carrier: Carrier) -> Option<UdpSocket> {
    let protocol = rustix::net::sockopt::socket_protocol(kernel::borrow(fd));
    if protocol != Ok(Some(rustix::net::ipproto::UDP)) {
        return None;
    }
    let mut memory = [[0; 4]; libc::SK_MEMINFO_DROPS as usize + 1];
    kernel::get_option(
        fd,
        libc::SOL_SOCKET,
        libc::SO_MEMINFO,
        memory.as_flattened_mut(),
    )
    .ok()?;
    let field = |index: libc::c_int| u32::from_ne_bytes(memory[index as usize]).into();
    let mut socket = UdpSocket::new(fd, carrier);
    (socket.local, socket.remote) = addresses(fd);
    socket.receive_queue = field(libc::SK_MEMINFO_RMEM_ALLOC);
    socket.drops = field(libc::SK_MEMINFO_DROPS);
    Some(socket)
}

/// Our end and the peer's, each if it has a port.
fn addresses(fd: RawFd) -> (Option<SocketAddr>, Option<SocketAddr>) {
    let plain = |name: Option<SocketAddrAny>| {
        SocketAddr::try_from(name?)
            .ok()
            .filter(|address| address.port() != 0)
    };
    let socket = kernel::borrow(fd);
    (
        plain(rustix::net::getsockname(socket).ok()),
        plain(rustix::net::getpeername(socket).ok().flatten()),
    )
}
