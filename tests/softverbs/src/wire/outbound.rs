//! Collects the frames of one chain of sends. The kernel finishes checksums and cuts segments if
//! the interface cannot.

use super::{ETHERNET_LEN, Headers, MAX_HEADERS_LEN, MIN_FRAME_LEN};
use crate::kernel::{Offload, PacketSocket, SendScratch};

/// The longest frame that an interface takes without cutting it up in software.
const LONGEST_GSO_FRAME: usize = 65535;

#[derive(Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    lengths: Vec<usize>,
    dropped: u64,
    scratch: SendScratch,
}

impl Outbox {
    /// Adds a frame. With `checksums`, whatever its checksum fields hold is replaced.
    pub fn push(&mut self, frame: &mut [u8], checksums: bool) {
        let mut offload = Offload::default();
        if checksums && let Some(headers) = Headers::parse(frame) {
            let field = headers.checksum_field(frame);
            headers.begin_checksums(frame, field);
            if let Some(field) = field {
                // The kernel sums to the end of the frame, a NIC to the end of the packet.
                frame[headers.end..].fill(0);
                offload = unfinished_checksum(&headers, field);
            }
        }
        self.append(offload, frame, &[]);
    }

    /// Adds a TCP frame to be cut up by a non-zero size. Its length and checksum fields are ignored.
    pub fn push_segmented(
        &mut self,
        frame: &[u8],
        header_len: usize,
        segment_size: usize,
        mtu: usize,
    ) {
        let (template, payload) = frame.split_at(header_len);
        let segment_len = header_len + segment_size.min(payload.len());
        let headers = Headers::parse(template).filter(|headers| {
            headers.tcp_payload(template) == Some(header_len)
                && segment_len - headers.network <= mtu.min(LONGEST_GSO_FRAME - 2 * ETHERNET_LEN)
        });
        let Some(headers) = headers else {
            self.dropped += 1;
            return;
        };
        let piece_len = ((LONGEST_GSO_FRAME - header_len) / segment_size).max(1) * segment_size;
        let header = &mut [0; MAX_HEADERS_LEN][..header_len];
        for start in (0..payload.len().max(1)).step_by(piece_len) {
            let piece = start..payload.len().min(start + piece_len);
            header.copy_from_slice(template);
            headers.narrow(header, piece.clone(), payload.len(), segment_size);
            let mut offload = unfinished_checksum(&headers, headers.transport + 16);
            if piece.len() > segment_size {
                offload.gso_type = if headers.ipv6 {
                    Offload::GSO_TCPV6
                } else {
                    Offload::GSO_TCPV4
                };
                if headers.has_cwr(header) {
                    offload.gso_type |= Offload::GSO_ECN;
                }
                offload.header_len = header_len as u16;
                offload.segment_size = segment_size as u16;
            }
            self.append(offload, header, &payload[piece]);
        }
    }

    /// Removes the messages, each an [`Offload`] and a frame, that `take` has sent another way.
    pub fn divert(&mut self, mut take: impl FnMut(&[u8]) -> bool) {
        let (mut start, mut kept) = (0, 0);
        self.lengths.retain(|&len| {
            let message = start..start + len;
            start += len;
            let stays = !take(&self.bytes[message.clone()]);
            if stays {
                self.bytes.copy_within(message, kept);
                kept += len;
            }
            stays
        });
        self.bytes.truncate(kept);
    }

    /// Sends everything, and returns how many frames were lost.
    pub fn flush(&mut self, socket: &PacketSocket) -> u64 {
        let refused = socket.send(&self.bytes, &self.lengths, &mut self.scratch);
        self.bytes.clear();
        self.lengths.clear();
        refused + std::mem::take(&mut self.dropped)
    }

    fn append(&mut self, offload: Offload, head: &[u8], tail: &[u8]) {
        let len = Offload::LEN + MIN_FRAME_LEN.max(head.len() + tail.len());
        let end = self.bytes.len() + len;
        self.bytes.extend_from_slice(&offload.to_bytes());
        self.bytes.extend_from_slice(head);
        self.bytes.extend_from_slice(tail);
        self.bytes.resize(end, 0);
        self.lengths.push(len);
    }
}

fn unfinished_checksum(headers: &Headers, field: usize) -> Offload {
    Offload {
        flags: Offload::NEEDS_CHECKSUM,
        checksum_start: headers.transport as u16,
        checksum_offset: (field - headers.transport) as u16,
        ..Offload::default()
    }
}
