//! A connection's way into a running capture. Shared memory has no packets, so each read and write
//! is shown as the TCP segment that would have carried it.

use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};

use warmwire_host::network::Flow;
use warmwire_host::stats::{CaptureWriter, Direction};

use super::followed::Followed;
use crate::sys::sync::{Arc, Mutex};

pub type Capture = Arc<Mutex<CaptureWriter>>;

const INTERFACE: &str = "local";
const TCP_HEADER: usize = 20;

pub struct Tap {
    capture: Capture,
    flow: Flow,
    /// The sequence numbers count from the start of the capture.
    sent: u32,
    received: u32,
}

impl Tap {
    pub fn new(capture: Option<&Capture>, followed: &Followed) -> Option<Box<Self>> {
        Some(Box::new(Self {
            capture: Arc::clone(capture?),
            flow: followed.flow?,
            sent: 1,
            received: 1,
        }))
    }

    /// The bytes are the first `len` of `buffers`, and fit one segment.
    #[cold]
    pub fn sent(&mut self, buffers: &[IoSlice], len: usize) {
        let ends = [self.flow.local, self.flow.remote];
        let parts = buffers.iter().map(|buffer| &**buffer);
        self.record(Direction::Out, ends, [self.sent, self.received], parts, len);
        self.sent = self.sent.wrapping_add(len as u32);
    }

    /// Like [`sent`](Self::sent). Bytes that the program dropped show as zeroes.
    #[cold]
    pub fn received(&mut self, buffers: &[IoSliceMut], len: usize) {
        let ends = [self.flow.remote, self.flow.local];
        let parts = buffers.iter().map(|buffer| &**buffer);
        self.record(Direction::In, ends, [self.received, self.sent], parts, len);
        self.received = self.received.wrapping_add(len as u32);
    }

    fn record<'a>(
        &self,
        direction: Direction,
        ends: [SocketAddr; 2],
        numbers: [u32; 2],
        parts: impl Iterator<Item = &'a [u8]>,
        len: usize,
    ) {
        if len == 0 {
            return;
        }
        let mut frame = headers(ends, numbers, len);
        let end = frame.len() + len;
        parts.for_each(|part| frame.extend(&part[..part.len().min(end - frame.len())]));
        frame.resize(end, 0);
        self.capture.lock().record(INTERFACE, direction, &frame);
    }
}

/// Ethernet, IP and TCP. As on loopback, the addresses of the first and TCP's checksum are unset.
fn headers([from, to]: [SocketAddr; 2], [sequence, acknowledged]: [u32; 2], len: usize) -> Vec<u8> {
    let (mut frame, segment) = (vec![0; 12], (TCP_HEADER + len) as u16);
    let v6 = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    if let (IpAddr::V4(from), IpAddr::V4(to)) = (from.ip(), to.ip()) {
        let ([a, b], [c, d]) = [from, to]
            .map(|ip| [(ip.to_bits() >> 16) as u16, ip.to_bits() as u16])
            .into();
        let mut words = [0x4500, 20 + segment, 0, 0x4000, 0x4006, 0, a, b, c, d];
        let sum: u32 = words.iter().copied().map(u32::from).sum();
        let folded = (sum & 0xffff) + (sum >> 16);
        words[5] = !((folded + (folded >> 16)) as u16);
        frame.extend([0x08, 0x00]);
        frame.extend(words.map(u16::to_be_bytes).as_flattened());
    } else {
        frame.extend(
            [0x86dd, 0x6000, 0, segment, 0x0640]
                .map(u16::to_be_bytes)
                .as_flattened(),
        );
        frame.extend([v6(from.ip()), v6(to.ip())].as_flattened());
    }
    frame.extend(
        [from.port(), to.port()]
            .map(u16::to_be_bytes)
            .as_flattened(),
    );
    frame.extend(
        [sequence, acknowledged]
            .map(u32::to_be_bytes)
            .as_flattened(),
    );
    // No options; PSH and ACK; the widest window.
    frame.extend([0x5018, 0xffff, 0, 0].map(u16::to_be_bytes).as_flattened());
    frame
}
