//! The last resort for bytes that a killed peer left in its ring, when the program gives the socket
//! to something that reads only from the kernel, such as stdio or the next program after `exec`.
//!
//! Only the peer could have put them on the connection. So a new loopback connection, which holds
//! them and then ends, takes the socket's place. Its addresses differ.

use std::io::{IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};
use rustix::net::{self, SocketFlags};

use super::connection::{Connection, Departure};
use super::kernel_socket;
use crate::descriptors::{Reason, tcp_socket};
use crate::sys::kernel;
use crate::transport::Receiving;

/// False if nothing has changed. `events` is the epoll set of ours that the old socket is in.
pub fn replace(connection: &mut Connection, events: RawFd) -> bool {
    let Ok((ours, theirs)) = pair() else {
        return false;
    };
    let mut bytes = vec![0; connection.kernel_unread() + connection.reader.outstanding()];
    let mut request = Receiving {
        len: bytes.len(),
        buffers: &mut [IoSliceMut::new(&mut bytes)],
        flags: 0,
        low_water: 1,
        received: 0,
    };
    let _ = connection.receive(&mut request);
    let (len, fd) = (request.received, theirs.as_raw_fd());
    if kernel::send(fd, &[IoSlice::new(&bytes[..len])], 0) != Ok(len) {
        tracing::error!("the last bytes of a peer that was killed do not fit the kernel's buffers");
        kernel_socket::reset(fd);
    }
    let file = &connection.followed.file;
    let _ = rustix::io::ioctl_fionbio(&ours, file.is_nonblocking());
    file.for_each_number(|fd| {
        let _ = kernel::epoll_control(events, libc::EPOLL_CTL_DEL, fd, 0, 0);
        let _ = kernel::duplicate_onto(ours.as_raw_fd(), fd, !kernel::is_inheritable(fd));
    });
    connection.departure = Some(Departure::for_good(Reason::PeerLeft));
    true
}

/// The two ends of a new connection. Nothing here waits for another process.
fn pair() -> Result<(OwnedFd, OwnedFd)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (listener, ours) = (tcp_socket(false, flags)?, tcp_socket(false, flags)?);
    net::bind(&listener, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
    net::listen(&listener, 1)?;
    let _ = net::connect(&ours, &net::getsockname(&listener)?);
    let mut fds = [kernel::readable(listener.as_raw_fd())];
    kernel::poll(&mut fds, Some(std::time::Duration::from_millis(100)))?;
    let (theirs, caller) = net::acceptfrom_with(&listener, flags)?;
    match caller == Some(net::getsockname(&ours)?) {
        true => Ok((ours, theirs)),
        false => Err(Errno::ACCESS),
    }
}
