//! UDP sockets in the probe's host and the peer's.
//!
//! Their ports are fixed, so that a transcript can show them, and so that each scenario depends on
//! the one before it having given its port back.

mod datagram;
mod groups;

use std::net::IpAddr;
use std::sync::LazyLock;

pub use datagram::{Control, Datagram};
pub use groups::our_interface;

use super::address::{Address, Family};
use super::counters::KernelDatagrams;
use super::net::{is_preloaded, set_on_both_hosts, socket_of_peer};
use super::socket::Socket;
use super::sys::*;
use super::waiting::until;

pub const OUR_PORT: u16 = 7000;
pub const PEER_PORT: u16 = 7100;
const MARKER_PORT: u16 = 7200;

/// The kind of socket that one run of a scenario uses.
#[derive(Clone, Copy, Debug)]
pub struct Udp {
    /// What is on the wire.
    pub wire: Family,
    /// Our sockets' own family. An IPv6 socket speaks IPv4 through mapped addresses.
    pub socket: Family,
    pub is_connected: bool,
}

/// A socket of ours on [`OUR_PORT`], and one of the peer's that is connected to it.
pub struct Flow {
    pub udp: Udp,
    pub ours: Socket,
    pub peer: Socket,
}

/// For each family, a flow that only carries markers: see [`Udp::settle`].
static MARKERS: LazyLock<[(Socket, Socket); 2]> = LazyLock::new(|| {
    // Otherwise a host sends one ICMP error a second.
    set_on_both_hosts("ipv4/icmp_ratemask", "0");
    set_on_both_hosts("ipv6/icmp/ratelimit", "0");
    [Family::V4, Family::V6].map(|family| {
        let udp = Udp::new(family, family, false);
        let (ours, peer) = (udp.bound(family.ours(), MARKER_PORT), udp.peer(MARKER_PORT));
        peer.connect_unseen(Address::new(family.ours(), MARKER_PORT));
        for socket in [&ours, &peer] {
            socket.fcntl(F_SETFD, FD_CLOEXEC).must();
        }
        until("the next hop is known", || {
            let before = KernelDatagrams::now();
            ours.send_to(b"", udp.theirs(MARKER_PORT), 0).must();
            peer.next();
            !is_preloaded() || KernelDatagrams::now() == before
        });
        (ours, peer)
    })
});

impl Udp {
    pub const VARIANTS: &[Self] = &[
        Self::new(Family::V4, Family::V4, false),
        Self::new(Family::V6, Family::V6, false),
        Self::new(Family::V4, Family::V6, false),
        Self::new(Family::V4, Family::V4, true),
        Self::new(Family::V6, Family::V6, true),
        Self::new(Family::V4, Family::V6, true),
    ];

    const fn new(wire: Family, socket: Family, is_connected: bool) -> Self {
        Self {
            wire,
            socket,
            is_connected,
        }
    }

    /// Does what may use the kernel, before a scenario's proof begins.
    pub fn prepare() {
        LazyLock::force(&MARKERS);
    }

    #[track_caller]
    pub fn unbound(self) -> Socket {
        Socket::from(call!(socket(self.socket.domain(), SOCK_DGRAM, 0)))
    }

    /// A socket of ours whose datagrams the rings take.
    #[track_caller]
    pub fn bound(self, ip: IpAddr, port: u16) -> Socket {
        let socket = self.unbound();
        socket.bind(self.name(ip, port)).must();
        socket.wait_until_offloaded();
        socket
    }

    /// A socket of ours that shares its port by `SO_REUSEADDR` or `SO_REUSEPORT`.
    #[track_caller]
    pub fn sharing(self, option: c_int, ip: IpAddr) -> Socket {
        let socket = self.unbound();
        socket.set(SOL_SOCKET, option, 1).must();
        socket.bind(self.name(ip, OUR_PORT)).must();
        socket
    }

    #[track_caller]
    pub fn flow(self) -> Flow {
        self.flow_with(|_| {})
    }

    /// The same, after `prepare` has had our socket.
    #[track_caller]
    pub fn flow_with(self, prepare: impl FnOnce(&Socket)) -> Flow {
        let ours = self.unbound();
        prepare(&ours);
        ours.bind(self.name(self.socket.any(), OUR_PORT)).must();
        if self.is_connected {
            ours.connect(self.theirs(PEER_PORT)).must();
        }
        ours.wait_until_offloaded();
        let peer = self.caller(PEER_PORT);
        Flow {
            udp: self,
            ours,
            peer,
        }
    }

    /// An unconnected socket of the peer's.
    #[track_caller]
    pub fn peer(self, port: u16) -> Socket {
        self.peer_at(self.wire.any(), port)
    }

    /// The same on an address that the peer's host need not have.
    #[track_caller]
    pub fn peer_at(self, ip: IpAddr, port: u16) -> Socket {
        let peer = socket_of_peer(self.wire.domain(), SOCK_DGRAM, 0);
        peer.set(
            self.level(),
            self.wire.pick(IP_TRANSPARENT, IPV6_TRANSPARENT),
            1,
        )
        .must();
        if self.wire == Family::V6 {
            peer.set(SOL_IPV6, IPV6_V6ONLY, 1).must();
        }
        let address = Address::new(ip, port);
        unseen!(SYS_bind, peer.fd, address.pointer(), address.len).must();
        peer
    }

    /// A socket of the peer's that is connected to [`OUR_PORT`].
    #[track_caller]
    pub fn caller(self, port: u16) -> Socket {
        let peer = self.peer(port);
        peer.connect_unseen(Address::new(self.wire.ours(), OUR_PORT));
        peer
    }

    /// An address as our sockets spell it.
    pub fn name(self, ip: IpAddr, port: u16) -> Address {
        match (ip, self.socket) {
            (IpAddr::V4(ip), Family::V6) => Address::new(ip.to_ipv6_mapped().into(), port),
            _ => Address::new(ip, port),
        }
    }

    pub fn theirs(self, port: u16) -> Address {
        self.name(self.wire.theirs(), port)
    }

    /// The address with this last byte on the link's network, which no host has.
    pub fn stranger(self, last: u8) -> IpAddr {
        match self.wire.ours() {
            IpAddr::V4(ip) => (ip.to_bits() & !0xff | u32::from(last))
                .to_be_bytes()
                .into(),
            IpAddr::V6(ip) => (ip.to_bits() & !0xff | u128::from(last))
                .to_be_bytes()
                .into(),
        }
    }

    /// The level of the options that apply on the wire.
    pub fn level(self) -> c_int {
        self.wire.pick(SOL_IP, SOL_IPV6)
    }

    /// Turns on the one of two options that applies on the wire.
    #[track_caller]
    pub fn enable(self, socket: &Socket, v4: c_int, v6: c_int) {
        socket.set(self.level(), self.wire.pick(v4, v6), 1).must();
    }

    /// The longest datagram that one frame holds.
    pub fn most_in_a_frame(self) -> usize {
        1500 - 8 - self.wire.pick(20, 40)
    }

    /// Waits until all that either host has sent has arrived or been dropped. No call counts the
    /// datagrams in a queue, so this sends a marker each way behind them.
    #[track_caller]
    pub fn settle(self) {
        let (ours, peer) = &MARKERS[self.wire.pick(0, 1)];
        ours.send_to(b"", Address::new(self.wire.theirs(), MARKER_PORT), 0)
            .must();
        peer.next();
        peer.send(b"", 0).must();
        ours.next();
    }
}

impl Flow {
    /// What our calls give as the destination.
    pub fn destination(&self) -> Option<Address> {
        (!self.udp.is_connected).then(|| self.udp.theirs(PEER_PORT))
    }

    /// Sends to the peer, by `send` or `sendto`.
    pub fn send(&self, bytes: &[u8], flags: c_int) -> super::call::Outcome {
        match self.destination() {
            Some(address) => self.ours.send_to(bytes, address, flags),
            None => self.ours.send(bytes, flags),
        }
    }

    /// Has the peer send each, and waits until they have arrived.
    #[track_caller]
    pub fn deliver(&self, datagrams: &[&[u8]]) {
        for bytes in datagrams {
            self.peer.send(bytes, 0).must();
        }
        self.udp.settle();
    }

    /// All that has reached the peer.
    #[track_caller]
    pub fn at_peer(&self) -> Vec<Datagram> {
        self.udp.settle();
        self.peer.queued()
    }

    /// Notes a datagram each way.
    #[track_caller]
    pub fn note_exchange(&self) {
        self.peer.send(b"there", 0).must();
        let exchange = (
            self.ours.next(),
            self.send(b"and back", 0),
            self.peer.next(),
        );
        super::transcript::note("an exchange", exchange);
    }
}

impl Socket {
    #[track_caller]
    pub fn connect_unseen(&self, address: Address) {
        unseen!(SYS_connect, self.fd, address.pointer(), address.len).must();
    }

    /// Waits until the library says so, since it steers some ports in the background. The
    /// scenario's proof then checks its word against the kernel's counters.
    #[track_caller]
    pub fn wait_until_offloaded(&self) {
        if is_preloaded() {
            let call = call!(dlsym(RTLD_DEFAULT, c"warmwire_v1_is_offloaded".as_ptr())).must();
            assert!(call != 0, "the library is not loaded");
            // SAFETY: `warmwire.h` gives it this type.
            let call = unsafe { std::mem::transmute::<i64, extern "C" fn(c_int) -> c_int>(call) };
            until("the socket is offloaded", || call(self.fd) == 1);
        }
    }
}
