//! The ICMP errors that quote a TCP segment, or say that a datagram was too big. Rings carry no ICMP,
//! so these come from the kernel. It reports UDP's other errors to the program's own socket.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_LD, BPF_LDX, BPF_MSH, sock_filter};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, ipproto};
use warmwire_ring::descriptor::Descriptor;
use warmwire_stack::Icmp;

use crate::forward::checksum;
use crate::sockopt::{self, DROP, PASS, if_equal, statement};

/// No error is longer: RFC 1812 allows 576 bytes and RFC 4443 1280.
const LONGEST: usize = 1500;
/// Keeps one call short during a flood. The socket stays readable for the rest.
const MESSAGES_PER_DRAIN: usize = 256;
const TCP: u32 = libc::IPPROTO_TCP as u32;
const UDP: u32 = libc::IPPROTO_UDP as u32;
/// Where an error's quotation starts.
const QUOTE: u32 = 8;
/// Where the quoted protocol is, for IPv4 and IPv6.
const PROTOCOL: [u32; 2] = [QUOTE + 9, QUOTE + 6];

/// Sees the packet from its IP header on.
const FILTER_V4: [sock_filter; 13] = [
    statement(BPF_LDX | BPF_B | BPF_MSH, 0),
    statement(BPF_LD | BPF_H | BPF_IND, 0),
    if_equal(3 << 8 | 4, 0, 2), // fragmentation needed
    statement(BPF_LD | BPF_B | BPF_IND, PROTOCOL[0]),
    if_equal(UDP, 6, 5),
    statement(BPF_LD | BPF_B | BPF_IND, 0),
    if_equal(3, 2, 0),  // destination unreachable
    if_equal(11, 1, 0), // time exceeded
    if_equal(12, 0, 3), // parameter problem
    statement(BPF_LD | BPF_B | BPF_IND, PROTOCOL[0]),
    if_equal(TCP, 0, 1),
    PASS,
    DROP,
];

/// Sees the packet from its ICMPv6 header on.
const FILTER_V6: [sock_filter; 11] = [
    statement(BPF_LD | BPF_B | BPF_ABS, 0),
    if_equal(2, 0, 2), // packet too big
    statement(BPF_LD | BPF_B | BPF_ABS, PROTOCOL[1]),
    if_equal(UDP, 5, 4),
    if_equal(1, 2, 0), // destination unreachable
    if_equal(3, 1, 0), // time exceeded
    if_equal(4, 0, 3), // parameter problem
    statement(BPF_LD | BPF_B | BPF_ABS, PROTOCOL[1]),
    if_equal(TCP, 0, 1),
    PASS,
    DROP,
];

/// Receives a copy of each such error that reaches this host.
#[derive(Debug)]
pub struct Listener {
    /// IPv4, then IPv6 if the kernel has it.
    sockets: Vec<Descriptor>,
}

impl Listener {
    /// Takes what [`open_sockets`] made.
    pub(crate) fn new(sockets: Vec<OwnedFd>) -> io::Result<Listener> {
        let sockets = sockets.into_iter().map(Descriptor::keep);
        Ok(Listener {
            sockets: sockets.collect::<io::Result<_>>()?,
        })
    }

    /// One of these is readable while [`drain`](Self::drain) has work.
    pub fn descriptors(&self) -> Vec<RawFd> {
        self.sockets.iter().map(AsRawFd::as_raw_fd).collect()
    }

    /// Passes on the errors about TCP that have arrived. Never waits.
    pub fn drain(&self, each: impl FnMut(Icmp<'_>)) {
        self.drain_all(each, |_| {});
    }

    /// The same, and gives `too_big` the destination of each datagram that exceeded its path's MTU.
    pub fn drain_all(&self, mut each: impl FnMut(Icmp<'_>), mut too_big: impl FnMut(IpAddr)) {
        let mut buffer = [0; LONGEST];
        for (socket, v6) in self.sockets.iter().zip([false, true]) {
            for _ in 0..MESSAGES_PER_DRAIN {
                let packet = match net::recv(socket, &mut buffer, RecvFlags::DONTWAIT) {
                    Ok((len, _)) => &buffer[..len],
                    Err(Errno::AGAIN) => break,
                    Err(_) => continue,
                };
                // The kernel has verified the checksum for IPv6 only.
                let message = if v6 {
                    Some(packet)
                } else {
                    verified_v4(packet)
                };
                let Some(message) = message else { continue };
                if message.get(PROTOCOL[usize::from(v6)] as usize) != Some(&(UDP as u8)) {
                    each(Icmp { v6, message });
                } else if let Some(destination) = quoted_destination(message, v6) {
                    too_big(destination);
                }
            }
        }
    }
}

fn quoted_destination(message: &[u8], v6: bool) -> Option<IpAddr> {
    let header = message.get(QUOTE as usize..)?;
    Some(match v6 {
        false => (*header.get(16..)?.first_chunk::<4>()?).into(),
        true => (*header.get(24..)?.first_chunk::<16>()?).into(),
    })
}

fn verified_v4(packet: &[u8]) -> Option<&[u8]> {
    let message = packet.get(usize::from(packet.first()? & 0xf) * 4..)?;
    (checksum::sum(&[message]) == u16::MAX).then_some(message)
}

/// Needs `CAP_NET_RAW`.
pub(crate) fn open_sockets() -> Result<Vec<OwnedFd>> {
    let open = |family, protocol, filter: &[sock_filter]| {
        let socket = net::socket_with(
            family,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(protocol),
        )?;
        sockopt::attach_filter(&socket, filter)?;
        sockopt::set(&socket, libc::SOL_SOCKET, libc::SO_LOCK_FILTER, &1)?;
        // Whatever came before the filter may be anything.
        while net::recv(&socket, &mut [0; 1], RecvFlags::DONTWAIT).is_ok() {}
        Ok(socket)
    };
    let v4 = open(AddressFamily::INET, ipproto::ICMP, &FILTER_V4)?;
    match open(AddressFamily::INET6, ipproto::ICMPV6, &FILTER_V6) {
        Ok(v6) => Ok(vec![v4, v6]),
        Err(Errno::AFNOSUPPORT) => Ok(vec![v4]),
        Err(error) => Err(error),
    }
}
