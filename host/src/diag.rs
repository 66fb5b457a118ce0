//! Asking the kernel whether one of its own sockets has a connection or listens on a port, and who a
//! Unix socket's peer is.

use std::io;
use std::net::IpAddr;

use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;
use warmwire_stack::{Flow, ListenAddress};

use crate::network::netlink::{Channel, Message, Request, Value};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u8 = 10;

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
        let request = Request::new(SOCK_DIAG_BY_FAMILY, 0, &question);
        match self.0.ask(request, |answer| answer.payload.get(1).copied()) {
            Ok(states) => Ok(states.iter().any(|&state| state != TCP_LISTEN)),
            Err(Errno::NOENT) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// The listeners on `port`, of every process, each with the interface that it is bound to.
    pub fn listeners(&mut self, port: u16) -> io::Result<Vec<(ListenAddress, Option<u32>)>> {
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

/// Reads an `inet_diag_msg`.
fn listener(answer: &Message) -> Option<(ListenAddress, Option<u32>)> {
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
    Some((address, fields.u32_at(40).filter(|&index| index != 0)))
}

/// An `inet_diag_req_v2` for TCP, with no state, address or cookie.
fn question(family: i32) -> [u8; 56] {
    let mut question = [0; 56];
    question[0] = family as u8;
    question[1] = libc::IPPROTO_TCP as u8;
    question[48..].fill(0xff);
    question
}
