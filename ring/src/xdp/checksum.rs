//! Recognising a TCP or UDP checksum that a kernel on this machine left for a NIC to finish.
//!
//! An XDP socket is not told of this, but such a frame holds exactly the sum of its pseudo-header.
//! A damaged frame does so by chance once in 65,536 times, as often as it passes the checksum
//! itself. Only frames from virtual interfaces are given that benefit.

use crate::frame::{self, ETHERNET_HEADER, IPV6_HEADER, TCP_CHECKSUM_OFFSET, UDP_CHECKSUM_OFFSET};

#[inline]
pub fn is_unfinished(frame: &[u8]) -> bool {
    compare(frame).unwrap_or(false)
}

#[inline]
fn compare(frame: &[u8]) -> Option<bool> {
    let packet = frame.get(ETHERNET_HEADER..)?;
    let word = |at: usize| Some(u16::from_be_bytes(*packet.get(at..)?.first_chunk()?));
    let (addresses, header, len) = if frame::is_ipv6(frame) {
        (sum(packet.get(8..IPV6_HEADER)?), IPV6_HEADER, word(4)?)
    } else {
        let header = u16::from(packet.first()? & 0x0f) * 4;
        (
            sum(packet.get(12..20)?),
            header.into(),
            word(2)?.checked_sub(header)?,
        )
    };
    let (protocol, field) = match frame::protocol(frame)? {
        frame::UDP => (frame::UDP, UDP_CHECKSUM_OFFSET),
        _ => (frame::TCP, TCP_CHECKSUM_OFFSET),
    };
    let pseudo_header = addresses + u64::from(protocol) + u64::from(len);
    // Folding a sum that is not zero gives its remainder, counted from 1 to 0xffff.
    let folded = (pseudo_header - 1) % 0xffff + 1;
    Some(u64::from(word(header + field)?) == folded)
}

#[inline]
fn sum(bytes: &[u8]) -> u64 {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| u64::from(u32::from_be_bytes(*word)))
        .sum()
}
