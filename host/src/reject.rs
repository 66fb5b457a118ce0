//! Answers a packet as a firewall rule that rejects it would.

use std::io::IoSlice;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};
use warmwire_stack::Flow;

use crate::forward::segment::{ACK, FIN, RST, SYN, Segment};
use crate::forward::{checksum, raw};
use crate::network::Rejection;
use crate::network::netlink::Value;

const HOP_LIMIT: u8 = 64;
/// How much of the packet an error may quote (RFC 1812, 4.3.2.3, and RFC 4443, 2.4).
const QUOTED_V4: usize = 576 - 28;
const QUOTED_V6: usize = 1280 - 48;

/// `packet` is an IP packet of `flow` from the peer, and `raw` a [`raw`] socket of its family.
pub fn send(
    raw: BorrowedFd<'_>,
    (flow, interface): (&Flow, u32),
    packet: &[u8],
    rejection: Rejection,
) -> Result<()> {
    let (packet, tcp) = split(packet, flow.local.is_ipv6()).ok_or(Errno::INVAL)?;
    let Rejection::Unreachable { ipv4, ipv6 } = rejection else {
        return reset_for(tcp).map_or(Ok(()), |it| {
            it.send(raw, flow.local, flow.remote, interface)
        });
    };
    let (ip, mut icmp, pseudo_header) = match (flow.local.ip(), flow.remote.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            // The kernel fills in the length, the identifier and the checksum.
            let protocol = libc::IPPROTO_ICMP as u8;
            let fixed = [0x45, 0xc0, 0, 0, 0, 0, 0, 0, HOP_LIMIT, protocol, 0, 0];
            let ip = [&fixed[..], &from.octets(), &to.octets()].concat();
            (ip, unreachable(3, ipv4, packet, QUOTED_V4), Vec::new())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let icmp = unreachable(1, ipv6, packet, QUOTED_V6);
            let [high, low] = (icmp.len() as u16).to_be_bytes();
            let protocol = libc::IPPROTO_ICMPV6 as u8;
            let addresses = [from.octets(), to.octets()].concat();
            let ip = [
                &[0x60, 0, 0, 0, high, low, protocol, HOP_LIMIT],
                &addresses[..],
            ]
            .concat();
            (
                ip,
                icmp,
                [&addresses[..], &[high, low, 0, protocol]].concat(),
            )
        }
        _ => return Err(Errno::AFNOSUPPORT),
    };
    let sum = !checksum::sum(&[&pseudo_header, &icmp]);
    icmp[2..4].copy_from_slice(&sum.to_be_bytes());
    raw::send(
        raw,
        flow.remote.ip(),
        interface,
        &[&ip[..], &icmp].map(IoSlice::new),
    )
}

/// The packet without its padding, and its TCP segment.
fn split(packet: &[u8], ipv6: bool) -> Option<(&[u8], &[u8])> {
    let len_at = |at| Some(usize::from(u16::from_be_bytes(Value(packet).bytes_at(at)?)));
    let (header_len, len) = match ipv6 {
        false => (usize::from(packet.first()? & 0x0f) * 4, len_at(2)?),
        true => (40, 40 + len_at(4)?),
    };
    Some((packet.get(..len)?, packet.get(header_len..len)?))
}

fn unreachable(kind: u8, code: u8, packet: &[u8], most: usize) -> Vec<u8> {
    [
        &[kind, code, 0, 0, 0, 0, 0, 0],
        &packet[..packet.len().min(most)],
    ]
    .concat()
}

/// RFC 9293, 3.10.7.1.
fn reset_for(tcp: &[u8]) -> Option<Segment<'static>> {
    let number = |at| Value(tcp).bytes_at(at).map(u32::from_be_bytes);
    let [offset, flags] = Value(tcp).bytes_at(12)?;
    let payload = tcp.len().checked_sub(usize::from(offset >> 4) * 4)? as u32;
    let (sequence, acknowledgement, flags) = match flags & (RST | ACK) {
        0 => (
            0,
            number(4)?.wrapping_add(payload + (flags & (SYN | FIN)).count_ones()),
            RST | ACK,
        ),
        ACK => (number(8)?, 0, RST),
        _ => return None,
    };
    Some(Segment {
        sequence,
        acknowledgement,
        flags,
        ..Segment::default()
    })
}
