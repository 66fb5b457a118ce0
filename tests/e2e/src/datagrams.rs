//! Numbered datagrams, and the kernel sockets that tests send them from.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::{Domain, SockRef, Socket, Type};
use warmwire_harness::PATIENCE;

/// The length of each.
pub const LEN: usize = 64;

/// The datagram with this number.
pub fn numbered(number: u32) -> Vec<u8> {
    number.to_be_bytes().repeat(LEN / 4)
}

/// The numbers of up to `most` datagrams, which end early if the socket would block. Fails if one
/// is damaged.
pub fn receive(socket: &UdpSocket, most: usize) -> io::Result<Vec<u32>> {
    let (mut numbers, mut bytes) = (Vec::new(), [0; 2 * LEN]);
    while numbers.len() < most {
        let len = match socket.recv_from(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            received => received?.0,
        };
        let number = u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
        if bytes[..len] != numbered(number) {
            return Err(io::Error::other(format!("damaged: {:?}", &bytes[..len])));
        }
        numbers.push(number);
    }
    Ok(numbers)
}

/// Sends each of these.
pub fn send(socket: &UdpSocket, to: SocketAddr, numbers: Range<u32>) -> io::Result<()> {
    (numbers.map(numbered)).try_for_each(|bytes| socket.send_to(&bytes, to).map(drop))
}

/// Such as `0..5 4..9`, so that a gap, a repeat or a swap shows.
pub fn as_runs(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|one, next| one + 1 == *next);
    let runs: Vec<_> = runs
        .map(|run| format!("{}..{}", run[0], run[run.len() - 1] + 1))
        .collect();
    runs.join(" ")
}

/// A group for documentation, in the family of `like`. IPv4 has 256.
pub fn group(like: IpAddr, nth: u16) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::new(233, 252, 0, nth.try_into().expect("below 256")).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0xdb8, 0, nth).into(),
    }
}

/// The wildcard address in the family of `like`.
pub fn any(like: IpAddr, port: u16) -> SocketAddr {
    match like {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, port).into(),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, port).into(),
    }
}

/// A bound socket whose receives give up after [`PATIENCE`].
pub fn bind(address: SocketAddr, is_shared: bool) -> io::Result<UdpSocket> {
    let socket = unbound(address.ip())?;
    SockRef::from(&socket).set_reuse_address(is_shared)?;
    SockRef::from(&socket).bind(&address.into())?;
    Ok(socket)
}

/// The same without an address.
pub fn unbound(like: IpAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(any(like, 0)), Type::DGRAM, None)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket.into())
}

/// Sets the receive buffer, beyond `net.core.rmem_max` if the process may.
pub fn set_buffer(socket: &UdpSocket, bytes: usize) -> io::Result<()> {
    setsockopt(socket, RcvBufForce, &bytes)
        .or_else(|_| SockRef::from(socket).set_recv_buffer_size(bytes))
}

/// Joins a group on the interface that the routes choose.
pub fn join(socket: &UdpSocket, group: IpAddr) -> io::Result<()> {
    match group {
        IpAddr::V4(group) => socket.join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED),
        IpAddr::V6(group) => socket.join_multicast_v6(&group, 0),
    }
}

/// Undoes [`join`].
pub fn leave(socket: &UdpSocket, group: IpAddr) -> io::Result<()> {
    match group {
        IpAddr::V4(group) => socket.leave_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED),
        IpAddr::V6(group) => socket.leave_multicast_v6(&group, 0),
    }
}
