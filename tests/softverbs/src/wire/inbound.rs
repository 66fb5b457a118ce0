//! Does to a frame from a virtual interface what its sender left to a NIC.

use super::checksum::Sum;
use super::{Headers, MAX_HEADERS_LEN, MIN_FRAME_LEN};
use crate::kernel::{Arrival, Offload};

/// A frame as a NIC would receive it, in pieces.
pub struct WireFrame<'a> {
    pub parts: [&'a [u8]; 5],
    pub len: usize,
    pub checksum_ok: bool,
}

impl<'a> WireFrame<'a> {
    fn new(head: &'a [u8], tag: &'a [u8], tail: &'a [u8], checksum_ok: bool) -> WireFrame<'a> {
        let len = head.len() + tag.len() + tail.len();
        let padding = &[0; MIN_FRAME_LEN][len.min(MIN_FRAME_LEN)..];
        let (addresses, rest) = head.split_at(head.len().min(12));
        WireFrame {
            parts: [addresses, tag, rest, tail, padding],
            len: len + padding.len(),
            checksum_ok,
        }
    }
}

pub fn as_on_the_wire(arrival: Arrival<'_>, mut receive: impl FnMut(WireFrame<'_>)) {
    let Arrival {
        frame,
        tag,
        offload,
        ..
    } = arrival;
    let tag = tag.as_ref().map_or(&[][..], |tag| tag);
    let headers = Headers::parse(frame);
    let segment_size = usize::from(offload.segment_size);

    if segment_size > 0
        && let Some(headers) = headers
        && let Some(header_len) = headers.payload(frame)
    {
        let (template, payload) = frame.split_at(header_len);
        let header = &mut [0; MAX_HEADERS_LEN][..header_len];
        for (index, segment) in payload.chunks(segment_size).enumerate() {
            let start = index * segment_size;
            header.copy_from_slice(template);
            headers.narrow(
                header,
                start..start + segment.len(),
                payload.len(),
                segment_size,
            );
            headers.finish_checksum(header, segment);
            receive(WireFrame::new(header, tag, segment, !headers.ipv6));
        }
        return;
    }

    let start = usize::from(offload.checksum_start);
    let field = start + usize::from(offload.checksum_offset);
    let unfinished = offload.flags & Offload::NEEDS_CHECKSUM != 0 && field + 2 <= frame.len();
    if unfinished {
        // As the kernel does it. To UDP, zero would mean that there is none.
        let checksum = match Sum::default().add(&frame[start..]).complement() {
            [0, 0] => [0xff; 2],
            other => other,
        };
        frame[field..field + 2].copy_from_slice(&checksum);
    }
    let checksum_ok = headers.is_some_and(|headers| headers.earns_checksum_ok(frame));
    receive(WireFrame::new(frame, tag, &[], checksum_ok));
}
