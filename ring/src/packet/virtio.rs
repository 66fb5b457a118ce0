//! The `virtio_net_hdr` that precedes each frame and describes its offloads.

use crate::{Outgoing, frame};

pub const HEADER: usize = 10;

const NEEDS_CHECKSUM: u8 = 1;
const DATA_VALID: u8 = 2;
const GSO_NONE: u8 = 0;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;
const GSO_UDP_L4: u8 = 5;
/// Only the first segment may carry CWR, which not every NIC knows.
const GSO_ECN: u8 = 0x80;
const TCP_CWR: u8 = 0x80;

/// Whether a NIC checked the checksum, or the frame never crossed a wire and has none yet.
///
/// The slot's `TP_STATUS_CSUM_VALID` will not do: older kernels set it for unchecked sums too.
#[inline]
pub fn checksum_verified(header: &[u8]) -> bool {
    header[0] & (NEEDS_CHECKSUM | DATA_VALID) != 0
}

/// The payload of each datagram, if the frame holds several.
#[inline]
pub fn datagram_size(header: &[u8]) -> Option<usize> {
    (header[1] == GSO_UDP_L4).then(|| u16::from_ne_bytes([header[4], header[5]]).into())
}

/// The header that has the kernel or the NIC finish `bytes`, whose checksum lies at that offset in
/// its TCP or UDP header.
#[inline]
pub fn header(bytes: &[u8], layout: Outgoing, checksum_offset: usize) -> [u8; HEADER] {
    let segmentation = if layout.segment_size.is_some() {
        let family = if frame::is_ipv6(bytes) {
            GSO_TCPV6
        } else {
            GSO_TCPV4
        };
        let flags = bytes.get(layout.tcp_offset + frame::TCP_FLAGS_OFFSET);
        family
            | if flags.is_some_and(|flags| flags & TCP_CWR != 0) {
                GSO_ECN
            } else {
                0
            }
    } else {
        GSO_NONE
    };
    let mut header = [0; HEADER];
    header[..2].copy_from_slice(&[NEEDS_CHECKSUM, segmentation]);
    header[2..4].copy_from_slice(&(layout.header_len as u16).to_ne_bytes());
    header[4..6].copy_from_slice(&layout.segment_size.unwrap_or(0).to_ne_bytes());
    header[6..8].copy_from_slice(&(layout.tcp_offset as u16).to_ne_bytes());
    header[8..].copy_from_slice(&(checksum_offset as u16).to_ne_bytes());
    header
}
