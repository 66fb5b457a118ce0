//! How unrelated processes that listen on one address with `SO_REUSEPORT` find each other.
//!
//! The first binds an abstract Unix socket named after the address. Like the kernel, both sides
//! accept only the same user, or root.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use warmwire_stack::ListenAddress;

use crate::sys::{channel, kernel};

const TIMEOUT: Duration = Duration::from_secs(2);

pub enum Meeting {
    /// Nobody was there. This is the socket on which to admit others.
    First(OwnedFd),
    Joined([OwnedFd; 5]),
}

pub fn meet(address: &ListenAddress, device: Option<u32>) -> io::Result<Meeting> {
    let ListenAddress {
        port,
        address,
        ipv4,
        ipv6,
    } = address;
    let name = format!("warmwire/1/{port}/{address:?}/{ipv4}/{ipv6}/{device:?}");
    let name = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    // The first may be between its bind and its listen, or the last may be leaving.
    for _ in 0..8 {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        if net::bind(&socket, &name).is_ok() {
            net::listen(&socket, 128)?;
            return Ok(Meeting::First(socket));
        }
        if net::connect(&socket, &name).is_ok() {
            if !is_trusted(socket.as_fd()) {
                return Err(Errno::ACCESS.into());
            }
            if !channel::wait_for_answer(socket.as_fd(), TIMEOUT) {
                break;
            }
            if let Ok(Ok(parts)) =
                channel::receive(socket.as_fd(), &mut [0]).map(|(_, fds)| fds.try_into())
            {
                return Ok(Meeting::Joined(parts));
            }
        }
        kernel::sleep(Duration::from_millis(1));
    }
    Err(Errno::TIMEDOUT.into())
}

/// Gives `parts` to everyone who waits, telling `note` first.
pub fn admit(socket: BorrowedFd, parts: &[BorrowedFd], note: impl Fn()) {
    while let Ok(newcomer) = net::accept_with(socket, SocketFlags::CLOEXEC) {
        if is_trusted(newcomer.as_fd()) {
            note();
            let _ = channel::send(newcomer.as_fd(), &[0], parts);
        }
    }
}

fn is_trusted(peer: BorrowedFd) -> bool {
    net::sockopt::socket_peercred(peer)
        .is_ok_and(|peer| peer.uid.is_root() || peer.uid == rustix::process::geteuid())
}
