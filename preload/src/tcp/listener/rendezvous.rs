//! How processes that serve one listener find each other, unless one has forked the other.
//!
//! The first binds an abstract Unix socket with the listener's [`Name`]. As the kernel does for
//! `SO_REUSEPORT`, both sides accept only the same user, or root. They must also see each other's
//! process ids, by which the shared file names those who hold a copy.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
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

pub enum Name {
    /// For `SO_REUSEPORT`, with the interface that the listener is bound to.
    Address(ListenAddress, Option<u32>),
    /// The socket's inode.
    Socket(u64),
}

impl Name {
    /// The number in it is the shared file's version, so that libraries that differ never meet.
    fn to_address(&self) -> rustix::io::Result<SocketAddrUnix> {
        let name = match self {
            Name::Address(it, device) => {
                let (port, address, ipv4, ipv6) = (it.port, it.address, it.ipv4, it.ipv6);
                format!("warmwire/2/{port}/{address:?}/{ipv4}/{ipv6}/{device:?}")
            }
            Name::Socket(inode) => format!("warmwire/2/socket/{inode}"),
        };
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
}

/// The socket on which to admit others, unless the name is taken.
pub fn open(name: &Name) -> rustix::io::Result<OwnedFd> {
    let socket = new_socket()?;
    net::bind(&socket, &name.to_address()?)?;
    net::listen(&socket, 128)?;
    Ok(socket)
}

pub fn meet(name: &Name) -> io::Result<Meeting> {
    // The first may be between its bind and its listen, or the last may be leaving.
    for _ in 0..8 {
        if let Ok(socket) = open(name) {
            return Ok(Meeting::First(socket));
        }
        let socket = new_socket()?;
        if net::connect(&socket, &name.to_address()?).is_ok() {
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
    kernel::peer_credentials(peer.as_raw_fd())
        .is_some_and(|(_, user)| user.is_root() || user == rustix::process::geteuid())
}
