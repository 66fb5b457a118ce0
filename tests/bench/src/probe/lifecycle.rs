//! The calls of a connection's life, with marks between them for strace to show.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::path::Path;

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, SendFlags, SocketType};
use warmwire_harness::{CLIENT_V4, SERVER_V4};

use super::MESSAGE;
use super::calls::{listen_in, socket_in};
use super::epoll::Epoll;
use crate::plan::PORT;

/// Starts the name of a file that the probe looks for. What follows names the calls after it.
pub const MARK: &str = "/no such directory/";
pub const CONNECTIONS: usize = 40;
/// How many calls of `epoll_wait` share one mark, since a mark under strace is itself a long pause.
pub const TURNS: usize = 200;

fn marked<T>(name: &str, calls: impl FnOnce() -> T) -> T {
    let mark = |name| _ = rustix::fs::access(format!("{MARK}{name}"), rustix::fs::Access::EXISTS);
    mark(name);
    let result = calls();
    mark("");
    result
}

/// The peers are kernel sockets of this same thread, so no call has to wait.
pub fn run(peer_namespace: &Path) {
    let theirs = listen_in(peer_namespace).expect("a listener in the peer's host");
    let (ours, mut epoll) = (
        TcpListener::bind((CLIENT_V4, PORT)).expect("listen"),
        Epoll::new(),
    );
    epoll.add(&ours, 0);
    let mut message = [0; MESSAGE];
    for _ in 0..CONNECTIONS {
        let stream = marked("socket", new_socket);
        marked("connect", || connect(&stream));
        let _peer = retry_on_intr(|| net::accept(&theirs)).expect("accept");
        marked("close", || close(stream));
    }
    for _ in 0..CONNECTIONS {
        let _peers = [(); 2].map(|()| {
            let peer = socket_in(peer_namespace, AddressFamily::INET, SocketType::STREAM);
            let (peer, address) = (peer.expect("a socket"), SocketAddr::from((CLIENT_V4, PORT)));
            // The library's thread answers the SYN.
            net::connect(&peer, &address).expect("connect");
            net::send(&peer, &message, SendFlags::empty()).expect("send");
            peer
        });
        // A listener looks at the kernel's queue once a millisecond, which this call pays for.
        let _first = ours.accept().expect("accept");
        let mut stream = marked("accept", || ours.accept().expect("accept").0);
        marked("setsockopt", || {
            stream.set_nodelay(true).expect("TCP_NODELAY")
        });
        marked("epoll_ctl", || epoll.add(&stream, 1));
        marked("epoll_wait", || {
            (0..TURNS).for_each(|_| assert!(epoll.wait(-1).eq([1])))
        });
        marked("recv", || stream.read_exact(&mut message).expect("recv"));
        marked("send", || stream.write_all(&message).expect("send"));
        marked("close after accept", || close(stream));
    }
}

fn new_socket() -> TcpStream {
    // SAFETY: takes no pointer, and the descriptor is new.
    unsafe {
        let fd = libc::socket(libc::AF_INET, libc::SOCK_STREAM, 0);
        assert!(fd >= 0);
        TcpStream::from_raw_fd(fd)
    }
}

fn connect(stream: &TcpStream) {
    let address = libc::sockaddr_in {
        sin_family: libc::AF_INET as u16,
        sin_port: PORT.to_be(),
        sin_addr: libc::in_addr {
            s_addr: SERVER_V4.to_bits().to_be(),
        },
        sin_zero: [0; 8],
    };
    let len = size_of_val(&address) as u32;
    // SAFETY: the address has that length.
    let status = unsafe { libc::connect(stream.as_raw_fd(), (&raw const address).cast(), len) };
    assert_eq!(status, 0);
}

/// In a debug build, `drop` makes a system call of its own.
fn close(stream: TcpStream) {
    // SAFETY: the descriptor is ours.
    assert_eq!(unsafe { libc::close(stream.into_raw_fd()) }, 0);
}
