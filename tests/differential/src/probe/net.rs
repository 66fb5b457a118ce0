//! Connections between the probe's host and the peer's.

use std::ffi::CString;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering};

use super::address::{Address, Family};
use super::call::NULL;
use super::same_host::{is_same_host, make_busy};
use super::setting;
use super::socket::Socket;
use super::sys::*;
use super::tcp_info::{State, TcpInfo};

/// How the socket under test came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Connecting,
    Accepting,
}

/// The kind of connection that one run of a scenario uses.
#[derive(Clone, Copy, Debug)]
pub struct Net {
    pub family: Family,
    pub end: End,
}

impl Net {
    pub const fn new(family: Family, end: End) -> Self {
        Self { family, end }
    }

    pub fn socket(self) -> Socket {
        Socket::new(self.family)
    }

    /// Our socket, proved offloaded, and the peer's.
    #[track_caller]
    pub fn connection(self) -> (Socket, Socket) {
        self.connection_with(|_| {})
    }

    /// The same, after `prepare` has had the socket that will connect or listen.
    #[track_caller]
    pub fn connection_with(self, prepare: impl FnOnce(&Socket)) -> (Socket, Socket) {
        let socket = self.socket();
        prepare(&socket);
        if self.end == End::Connecting {
            let peer = self.connect(&socket);
            return (socket, peer);
        }
        bind_free_port(&socket, self.family.any());
        socket.listen(16).must();
        self.accept(&socket)
    }

    /// Connects a blocking socket of ours, and returns the peer's.
    #[track_caller]
    pub fn connect(self, socket: &Socket) -> Socket {
        let listener = self.peer_listener();
        socket.connect(listener.local()).must();
        socket.assert_offloaded();
        let peer = listener.accept_as_peer();
        make_busy(socket, &peer);
        peer
    }

    /// Lets the peer call a listener of ours, and returns both ends.
    #[track_caller]
    pub fn accept(self, listener: &Socket) -> (Socket, Socket) {
        let peer = self.dial(listener);
        listener.wait_for(POLLIN);
        let ours = Socket::from(listener.accept());
        ours.assert_offloaded();
        make_busy(&ours, &peer);
        (ours, peer)
    }

    #[track_caller]
    pub fn listener(self) -> Socket {
        let listener = self.socket();
        bind_free_port(&listener, self.family.any());
        listener.listen(64).must();
        listener
    }

    /// A socket of the peer's that has connected to a listener of ours.
    #[track_caller]
    pub fn dial(self, listener: &Socket) -> Socket {
        let peer = self.peer_socket();
        let address = self.address_of(listener);
        match is_same_host() {
            true => peer.connect(address).must(),
            false => unseen!(SYS_connect, peer.fd, address.pointer(), address.len).must(),
        };
        peer
    }

    /// Where the peer reaches a bound socket of ours.
    pub fn address_of(self, socket: &Socket) -> Address {
        Address::new(self.family.ours(), socket.local().port())
    }

    pub fn peer_socket(self) -> Socket {
        let peer = match is_same_host() {
            true => self.socket(),
            false => socket_of_peer(self.family.domain(), SOCK_STREAM, 0),
        };
        // Else a small write waits for an acknowledgement that may be delayed.
        peer.set(SOL_TCP, TCP_NODELAY, 1).must();
        peer
    }

    /// A bound socket of the peer's, which refuses connections until it listens.
    pub fn peer_port(self) -> Socket {
        let socket = self.peer_socket();
        let address = Address::new(self.family.theirs(), 0);
        unseen!(SYS_bind, socket.fd, address.pointer(), address.len).must();
        socket
    }

    pub fn peer_listener(self) -> Socket {
        let listener = self.peer_port();
        match is_same_host() {
            true => listener.listen(64).must(),
            false => unseen!(SYS_listen, listener.fd, 64).must(),
        };
        listener
    }
}

impl Socket {
    #[track_caller]
    pub fn accept_as_peer(&self) -> Socket {
        self.wait_for(POLLIN);
        Socket::from(match is_same_host() {
            true => self.accept(),
            false => unseen!(SYS_accept4, self.fd, NULL, NULL, 0),
        })
    }

    /// Whether the kernel's socket behind this descriptor has had no part in any connection.
    pub fn is_offloaded(&self) -> bool {
        let info = TcpInfo::in_kernel(self.fd);
        info.state() == State::Closed && info.segments() == 0
    }

    /// Without the library, proves that the check can fail.
    #[track_caller]
    pub fn assert_offloaded(&self) {
        assert!(self.is_offloaded() == is_preloaded(), "not offloaded");
    }

    #[track_caller]
    pub fn assert_in_kernel(&self) {
        assert!(!self.is_offloaded(), "not handed to the kernel");
    }
}

pub fn is_preloaded() -> bool {
    std::env::var_os("WARMWIRE_BACKEND").is_some()
}

/// Binds to a port below the ephemeral range that no recent scenario has used.
#[track_caller]
pub fn bind_free_port(socket: &Socket, ip: IpAddr) -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let turn = TAKEN.fetch_add(1, Ordering::Relaxed) + std::process::id() % 200 * 100;
        let port = (10_000 + turn % 20_000) as u16;
        let outcome = socket.bind(Address::new(ip, port));
        if !outcome.is(EADDRINUSE) {
            outcome.must();
            return port;
        }
    }
}

/// A socket in the peer's host, which the library knows nothing of.
pub fn socket_of_peer(domain: c_int, kind: c_int, protocol: c_int) -> Socket {
    in_peers_host(|| Socket::from(unseen!(SYS_socket, domain, kind, protocol)))
}

/// Runs `work` while one of the peer's settings under `/proc/sys/net` has another value.
pub fn with_peers_sysctl(name: &str, value: &str, work: impl FnOnce()) {
    let path = format!("/proc/sys/net/{name}");
    let old = in_peers_host(|| std::fs::read(&path)).expect("a setting");
    in_peers_host(|| std::fs::write(&path, value)).expect("a value");
    work();
    in_peers_host(|| std::fs::write(&path, old)).expect("the old value");
}

/// Changes a setting under `/proc/sys/net` for good.
pub fn set_on_both_hosts(name: &str, value: &str) {
    let write = || std::fs::write(format!("/proc/sys/net/{name}"), value).expect(name);
    write();
    in_peers_host(write);
}

fn in_peers_host<T>(work: impl FnOnce() -> T) -> T {
    let open = |path: *const c_char| unseen!(SYS_openat, AT_FDCWD, path, O_CLOEXEC).must();
    let path: CString = setting("PEER_HOST").expect("the judge names the peer's host");
    let hosts = [path.as_ptr(), c"/proc/thread-self/ns/net".as_ptr()].map(open);
    unseen!(SYS_setns, hosts[0], CLONE_NEWNET).must();
    let result = work();
    unseen!(SYS_setns, hosts[1], CLONE_NEWNET).must();
    for host in hosts {
        unseen!(SYS_close, host);
    }
    result
}
