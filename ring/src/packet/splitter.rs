//! Cutting a frame that holds several UDP datagrams into one frame for each.
//!
//! A sender on this machine makes such a frame with `UDP_SEGMENT`, and so does GRO. It has one set of
//! headers, whose lengths cover all the payloads.

use super::receive::LONG_FRAME;
use super::socket::Socket;
use crate::frame::{self, ETHERNET_HEADER, IPV6_HEADER, UDP_HEADER};
use crate::ioctl::{self, Question};
use crate::{Counters, Received, Underlay};

const IPV4_HEADER: usize = 20;

pub struct Splitter {
    /// A copy, since the ring's slot may go back to the kernel before the last datagram is read.
    /// Each datagram's headers overwrite the end of the one before.
    bytes: Vec<u8>,
    /// Where the latest headers are.
    headers_at: usize,
    udp_offset: usize,
    size: usize,
    /// The payload that is not yet delivered, which ends `bytes`.
    left: usize,
}

impl Splitter {
    pub fn new() -> Self {
        Self {
            bytes: Vec::with_capacity(LONG_FRAME),
            headers_at: 0,
            udp_offset: 0,
            size: 0,
            left: 0,
        }
    }

    #[inline]
    pub fn has_more(&self) -> bool {
        self.left != 0
    }

    /// Takes a frame whose datagrams, but for the last, have `size` bytes. Says whether it is one.
    #[cold]
    pub fn load(&mut self, frame: &[u8], size: usize) -> bool {
        let Some(udp_offset) = udp_offset(frame).filter(|_| size > 0) else {
            return false;
        };
        self.bytes.clear();
        self.bytes.extend_from_slice(frame);
        (self.headers_at, self.udp_offset, self.size) = (0, udp_offset, size);
        self.left = frame.len().saturating_sub(udp_offset + UDP_HEADER);
        self.has_more()
    }

    /// Only while it [has more](Self::has_more).
    #[inline(never)]
    pub fn next(&mut self, counters: &mut Counters) -> Received<'_> {
        let (headers, payload) = (self.udp_offset + UDP_HEADER, self.size.min(self.left));
        let start = self.bytes.len() - self.left - headers;
        let previous = std::mem::replace(&mut self.headers_at, start);
        self.bytes.copy_within(previous..previous + headers, start);
        self.left -= payload;
        let frame = &mut self.bytes[start..start + headers + payload];
        put(frame, self.udp_offset + 4, UDP_HEADER + payload);
        let is_ipv6 = frame::is_ipv6(frame);
        let packet = &mut frame[ETHERNET_HEADER..];
        if is_ipv6 {
            put(packet, 4, packet.len() - IPV6_HEADER);
        } else {
            put(packet, 2, packet.len());
            seal_ipv4(&mut packet[..self.udp_offset - ETHERNET_HEADER]);
        }
        counters.count_received(frame.len());
        Received {
            frame,
            // GRO merges only what it has checked.
            checksum_verified: true,
        }
    }
}

/// Whether such frames can reach the interface and not the socket. Before Linux 6.2 the virtio header
/// had no type for them, so the kernel dropped them. A NIC's own come only from GRO, which merges UDP
/// only on request.
pub fn are_dropped_by_kernel(socket: &Socket, interface: u32) -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(str::parse::<u32>);
    let is_old = matches!((numbers.next(), numbers.next()), (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < (6, 2));
    let is_virtual = |index| {
        ioctl::name_of(socket.descriptor(), index)
            .and_then(|name| ioctl::ethtool(socket.descriptor(), &name, Question::DriverInfo))
            .is_ok_and(|answer| answer.names_virtual_driver())
    };
    // A VLAN or a bond passes on what its ports get. Those of another namespace may be of any kind.
    let may_have_virtual_port = |underlay: Underlay| {
        underlay.ports.is_empty()
            || (underlay.ports.iter()).any(|it| is_virtual(it.interface.index))
    };
    is_old && (is_virtual(interface) || Underlay::read(interface).is_ok_and(may_have_virtual_port))
}

fn udp_offset(frame: &[u8]) -> Option<usize> {
    let packet = frame.get(ETHERNET_HEADER..)?;
    if !frame::is_ipv6(frame) {
        let header = usize::from(packet.first()? & 0xf) * 4;
        let is_udp = header >= IPV4_HEADER && frame::protocol(frame)? == frame::UDP;
        return is_udp.then_some(ETHERNET_HEADER + header);
    }
    let (protocol, offset) = frame::behind_options(frame)?;
    (protocol == frame::UDP).then_some(offset)
}

/// Gives the header its checksum (RFC 1071).
fn seal_ipv4(header: &mut [u8]) {
    put(header, 10, 0);
    let words = header.as_chunks().0.iter();
    let sum: usize = words
        .map(|word| usize::from(u16::from_be_bytes(*word)))
        .sum();
    // The header is not all zeroes, so its folded sum is the remainder counted from 1 to 0xffff.
    put(header, 10, !((sum - 1) % 0xffff + 1));
}

fn put(bytes: &mut [u8], at: usize, value: usize) {
    bytes[at..at + 2].copy_from_slice(&(value as u16).to_be_bytes());
}
