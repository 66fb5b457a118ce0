//! Asking the kernel whether one of its own sockets has a connection or listens on a port, and who a
//! Unix socket's peer is.

use std::io;
use std::net::IpAddr;

use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;
use warmwire_stack::{Flow, ListenAddress, State};

use crate::network::netlink::{Channel, Message, Request, Value};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const INET_DIAG_INFO: u16 = 2;
const TCP_ESTABLISHED: u8 = 1;
const TCP_LISTEN: u8 = 10;
/// The timer of what is left of a closed socket: `TIME_WAIT`, or `FIN_WAIT2` without an owner.
const TIME_WAIT_TIMER: u8 = 3;

/// The kernel's socket on a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupant {
    /// In any state, half-open too.
    Connection,
    /// With the socket's cookie. A new connection may take its place if it had timestamps.
    TimeWait([u8; 8]),
}

#[derive(Clone, Copy)]
pub(crate) enum Sockets {
    All,
    NotInTimeWait,
}

/// What anyone may know of a connected socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Established {
    /// As `fstat` gives it.
    pub inode: u32,
    /// `SO_MAX_PACING_RATE`.
    pub max_pacing_rate: u64,
}

/// A TCP listener of any process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListeningSocket {
    /// What it is bound to.
    pub address: ListenAddress,
    /// The interface that it is bound to.
    pub device: Option<u32>,
    /// As `fstat` gives it.
    pub inode: u64,
}

/// A UDP socket of any process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramSocket {
    /// What it is bound to.
    pub address: ListenAddress,
    /// As `fstat` gives it.
    pub inode: u64,
}

/// A `sock_diag` socket. It needs no privilege.
pub struct Diag(Channel);

impl Diag {
    /// Fails if the kernel was built without `CONFIG_INET_DIAG`.
    pub fn open() -> io::Result<Diag> {
        let mut channel = Channel::open(Some(SOCK_DIAG))?;
        // A kernel that cannot look says "no such socket" to every question, but fails this dump
        // of the sockets in no state.
        let nothing = Request::dump(SOCK_DIAG_BY_FAMILY, &question(libc::AF_INET));
        channel.ask(nothing, |_| None::<()>)?;
        Ok(Diag(channel))
    }

    /// Whether a kernel socket other than a listener would get this flow's packets from
    /// `interface`. Half-open connections and `TIME_WAIT` count.
    pub fn has_connection(&mut self, flow: &Flow, interface: u32) -> io::Result<bool> {
        Ok(self.occupant(flow, interface)?.is_some())
    }

    /// The same, and what kind of socket that is.
    pub fn occupant(&mut self, flow: &Flow, interface: u32) -> io::Result<Option<Occupant>> {
        let request = Request::new(SOCK_DIAG_BY_FAMILY, 0, &question_about(flow, interface));
        let occupant = |answer: Message| {
            let (header, _) = answer.split::<72>()?;
            match (header[1], header[2]) {
                (TCP_LISTEN, _) => None,
                (_, TIME_WAIT_TIMER) => Some(Occupant::TimeWait(Value(header).bytes_at(44)?)),
                _ => Some(Occupant::Connection),
            }
        };
        match self.0.ask(request, occupant) {
            Ok(mut occupants) => Ok(occupants.pop()),
            Err(Errno::NOENT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Ends the flow's `TIME_WAIT`, and never a connection. Needs `CAP_NET_ADMIN`.
    pub(crate) fn end_time_wait(&mut self, flow: &Flow, interface: u32) -> io::Result<()> {
        let Some(Occupant::TimeWait(cookie)) = self.occupant(flow, interface)? else {
            return Err(Errno::NOENT.into());
        };
        let mut question = question_about(flow, interface);
        question[48..].copy_from_slice(&cookie);
        let request = Request::new(SOCK_DESTROY, libc::NLM_F_ACK as u16, &question);
        Ok(self.0.ask(request, |_| None::<()>).map(drop)?)
    }

    /// Whether any process has a connection or its remains on a local port. This walks them all.
    pub fn has_port(&mut self, port: u16) -> io::Result<bool> {
        // The older `inet_diag_req` covers both families in one walk.
        const TCPDIAG_GETSOCK: u16 = 18;
        const CONNECTION_STATES: u32 = 0x1fff & !(1 << TCP_LISTEN);
        let mut question = [0; 60];
        question[4..6].copy_from_slice(&port.to_be_bytes());
        question[52..56].copy_from_slice(&CONNECTION_STATES.to_ne_bytes());
        let request = Request::dump(TCPDIAG_GETSOCK, &question);
        Ok(!self.0.ask(request, |_| Some(()))?.is_empty())
    }

    /// The local port and the state of each TCP socket, of every process. Since Linux 6.8 that
    /// includes those that are only bound.
    pub(crate) fn local_ports(&mut self, sockets: Sockets) -> io::Result<Vec<(u16, u8)>> {
        let states = match sockets {
            Sockets::All => u32::MAX,
            Sockets::NotInTimeWait => !(1 << State::TimeWait as u8),
        };
        let mut ports = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut question = question(family);
            question[4..8].copy_from_slice(&states.to_ne_bytes());
            let request = Request::dump(SOCK_DIAG_BY_FAMILY, &question);
            ports.extend(self.0.ask(request, |answer| {
                let (header, _) = answer.split::<72>()?;
                Some((u16::from_be_bytes([header[4], header[5]]), header[1]))
            })?);
        }
        Ok(ports)
    }

    /// The socket at the flow's local end, if its connection is established and a process holds it.
    /// One that is bound to an interface is found only under that.
    pub fn established(&mut self, flow: &Flow, interface: u32) -> io::Result<Option<Established>> {
        let mut question = question_about(flow, interface);
        question[2] = 1 << (INET_DIAG_INFO - 1);
        let request = Request::new(SOCK_DIAG_BY_FAMILY, 0, &question);
        match self.0.ask(request, |answer| established(&answer)) {
            Ok(mut found) => Ok(found.pop()),
            Err(Errno::NOENT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// The listeners on `port`, of every process, each with the interface that it is bound to.
    pub fn listeners(&mut self, port: u16) -> io::Result<Vec<(ListenAddress, Option<u32>)>> {
        let sockets = self.listening_sockets(port)?.into_iter();
        Ok(sockets.map(|it| (it.address, it.device)).collect())
    }

    /// The same, with their inodes.
    pub fn listening_sockets(&mut self, port: u16) -> io::Result<Vec<ListeningSocket>> {
        let mut listeners = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut question = question(family);
            question[4..8].copy_from_slice(&(1_u32 << TCP_LISTEN).to_ne_bytes());
            question[8..10].copy_from_slice(&port.to_be_bytes());
            let request = Request::dump(SOCK_DIAG_BY_FAMILY, &question);
            listeners.extend(self.0.ask(request, |answer| listener(&answer))?);
        }
        Ok(listeners)
    }

    /// The UDP sockets on one port, or on any. Fails if the kernel lacks `CONFIG_INET_UDP_DIAG`.
    pub fn datagram_sockets(&mut self, port: Option<u16>) -> io::Result<Vec<DatagramSocket>> {
        let mut sockets = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut question = question(family);
            question[1] = libc::IPPROTO_UDP as u8;
            question[4..8].fill(0xff);
            question[8..10].copy_from_slice(&port.unwrap_or(0).to_be_bytes());
            let request = Request::dump(SOCK_DIAG_BY_FAMILY, &question);
            sockets.extend(self.0.ask(request, |answer| {
                let ListeningSocket { address, inode, .. } = listener(&answer)?;
                Some(DatagramSocket { address, inode })
            })?);
        }
        Ok(sockets)
    }

    /// The inode of a Unix socket's peer. Fails if the kernel lacks `CONFIG_UNIX_DIAG`, or the socket.
    pub fn unix_peer(&mut self, inode: u32) -> io::Result<Option<u32>> {
        const UDIAG_SHOW_PEER: u32 = 4;
        const UNIX_DIAG_PEER: u16 = 2;
        // A `unix_diag_req`: family, states, inode, what to show, and no cookie.
        let question = [libc::AF_UNIX as u32, !0, inode, UDIAG_SHOW_PEER, !0, !0];
        let question = question.map(u32::to_ne_bytes);
        let request = Request::new(SOCK_DIAG_BY_FAMILY, 0, question.as_flattened());
        let peer = |answer: Message| answer.split::<16>()?.1.get(UNIX_DIAG_PEER)?.u32();
        Ok(self.0.ask(request, peer)?.pop())
    }
}

fn established(answer: &Message) -> Option<Established> {
    let (header, attributes) = answer.split::<72>()?;
    let inode = Value(header).u32_at(68)?;
    let rate = attributes.get(INET_DIAG_INFO)?.bytes_at(112)?;
    (header[1] == TCP_ESTABLISHED && inode != 0).then(|| Established {
        inode,
        max_pacing_rate: u64::from_ne_bytes(rate),
    })
}

/// Reads an `inet_diag_msg`.
fn listener(answer: &Message) -> Option<ListeningSocket> {
    const INET_DIAG_SKV6ONLY: u16 = 11;
    let (header, attributes) = answer.split::<72>()?;
    let fields = Value(header);
    let ip = match i32::from(header[0]) {
        libc::AF_INET => IpAddr::from(fields.bytes_at::<4>(8)?),
        _ => IpAddr::from(fields.bytes_at::<16>(8)?).to_canonical(),
    };
    let is_dual = (attributes.get(INET_DIAG_SKV6ONLY)).is_some_and(|only| only.0 == [0]);
    let address = ListenAddress {
        port: u16::from_be_bytes(fields.bytes_at(4)?),
        address: Some(ip).filter(|ip| !ip.is_unspecified()),
        ipv4: ip.is_ipv4() || (ip.is_unspecified() && is_dual),
        ipv6: ip.is_ipv6(),
    };
    Some(ListeningSocket {
        address,
        device: fields.u32_at(40).filter(|&index| index != 0),
        inode: fields.u32_at(68)?.into(),
    })
}

fn question_about(flow: &Flow, interface: u32) -> [u8; 56] {
    let mut question = question(match flow.local.ip() {
        IpAddr::V4(_) => libc::AF_INET,
        IpAddr::V6(_) => libc::AF_INET6,
    });
    for (end, port_at, address_at) in [(flow.local, 8, 12), (flow.remote, 10, 28)] {
        question[port_at..][..2].copy_from_slice(&end.port().to_be_bytes());
        match end.ip() {
            IpAddr::V4(ip) => question[address_at..][..4].copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => question[address_at..][..16].copy_from_slice(&ip.octets()),
        }
    }
    question[44..48].copy_from_slice(&interface.to_ne_bytes());
    question
}

/// An `inet_diag_req_v2` for TCP, with no state, address or cookie.
fn question(family: i32) -> [u8; 56] {
    let mut question = [0; 56];
    question[0] = family as u8;
    question[1] = libc::IPPROTO_TCP as u8;
    question[48..].fill(0xff);
    question
}
