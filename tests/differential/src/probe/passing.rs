//! Descriptors sent over Unix sockets.

use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::net::socket_of_peer;
use super::socket::Socket;
use super::sys::*;

/// The abstract name of the judge's socket in the peer's host.
const HEIR: &str = "heir";

#[repr(C)]
struct Rights {
    header: cmsghdr,
    fd: c_int,
}

impl Rights {
    fn of(fd: c_int) -> Self {
        let header = cmsghdr {
            cmsg_len: size_of::<cmsghdr>() + size_of::<c_int>(),
            cmsg_level: SOL_SOCKET,
            cmsg_type: SCM_RIGHTS,
        };
        Self { header, fd }
    }

    fn attach(&mut self, vectors: &[iovec]) -> msghdr {
        let mut message = message(vectors);
        message.msg_control = (&raw mut *self).cast();
        message.msg_controllen = size_of::<Self>();
        message
    }
}

/// Gives `send` a message that carries `fd`.
pub fn with_rights<T>(fd: c_int, text: &str, send: impl FnOnce(msghdr) -> T) -> T {
    let (mut rights, vectors) = (Rights::of(fd), [vector(text.as_bytes())]);
    send(rights.attach(&vectors))
}

pub fn send_descriptor(channel: &Socket, socket: &Socket, text: &str) {
    let send = |message| call!(sendmsg(channel.fd, &raw const message, 0));
    with_rights(socket.fd, text, send).must();
}

/// The next descriptor with its text, unless none is waiting.
pub fn receive_descriptor(channel: c_int) -> Option<(Socket, String)> {
    let (mut rights, mut text) = (Rights::of(-1), [0; 4096]);
    let vectors = [vector_mut(&mut text)];
    let mut message = rights.attach(&vectors);
    let flags = MSG_DONTWAIT | MSG_CMSG_CLOEXEC;
    let len = call!(recvmsg(channel, &raw mut message, flags)).count()?;
    let text = String::from_utf8_lossy(&text[..len]).into_owned();
    Some((Socket { fd: rights.fd }, text))
}

/// The same without the library's knowledge. One must be waiting.
pub fn receive_unseen(channel: &Socket) -> Socket {
    let (mut rights, mut text) = (Rights::of(-1), [0]);
    let vectors = [vector_mut(&mut text)];
    let mut message = rights.attach(&vectors);
    unseen!(SYS_recvmsg, channel.fd, &raw mut message, 0).must();
    Socket { fd: rights.fd }
}

/// Keeps the peer's sockets open beyond the probe's end. It lives in the judge.
pub struct Heir(UnixDatagram);

impl Heir {
    /// Call it inside the peer's host.
    pub fn new() -> Self {
        let name = SocketAddr::from_abstract_name(HEIR).expect("a short name");
        Self(UnixDatagram::bind_addr(&name).expect("the host is new"))
    }

    /// Reads each socket that was left to it, and tells what came.
    pub fn collect(&self) -> Vec<String> {
        let left = std::iter::from_fn(|| receive_descriptor(self.0.as_raw_fd()));
        let left: Vec<_> = left.collect();
        left.iter().for_each(|(peer, _)| peer.hear());
        let read = |(peer, text): &(Socket, String)| {
            let (len, label) = text.split_once(' ').expect("a length and a label");
            let ending = peer.drain(0, len.parse().expect("a length"));
            format!("afterwards, the peer of {label} reads {ending}")
        };
        left.iter().map(read).collect()
    }
}

/// The probe's way to the [`Heir`].
pub struct Will(Socket);

impl Will {
    pub fn new() -> Self {
        let channel = socket_of_peer(AF_UNIX, SOCK_DGRAM, 0);
        let name = [&(AF_UNIX as u16).to_ne_bytes()[..], b"\0", HEIR.as_bytes()].concat();
        unseen!(SYS_connect, channel.fd, name.as_ptr(), name.len()).must();
        Self(channel)
    }

    /// Leaves the heir a socket that should receive `len` bytes of the pattern.
    pub fn leave(&self, peer: &Socket, len: usize, label: &str) {
        let send = |message| unseen!(SYS_sendmsg, self.0.fd, &raw const message, 0);
        with_rights(peer.fd, &format!("{len} {label}"), send).must();
    }
}
