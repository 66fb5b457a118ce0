//! Writing an outgoing frame from a connection's prepared headers.

use super::checksum::ShortSum;
use super::options::TIMESTAMP_PREFIX;
use super::segment::pseudo_header;
use super::{ETHERNET, Flags, IPV4, IPV6, Sum, TCP, Timestamp, field};
use crate::key::Key;
use crate::sequence::Seq;
use crate::{MacAddress, Transmit};

/// Room for the longest headers: Ethernet, IPv6, and TCP with 40 bytes of options.
pub const HEADROOM: usize = 114;
const DONT_FRAGMENT: u8 = 0x40;
/// ECT(0) of RFC 3168.
const ECN_CAPABLE: u8 = 2;

/// What the headers hold besides the flow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    pub next_hop: MacAddress,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// What differs from segment to segment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    pub seq: Seq,
    pub ack: Seq,
    pub flags: Flags,
    pub window: u16,
    pub timestamp: Option<Timestamp>,
    pub ecn_capable: bool,
    pub identification: u16,
}

/// The Ethernet and IP headers and the ports, with the sums of all that is constant.
#[derive(Clone, Debug)]
pub struct Template {
    bytes: [u8; 58],
    v6: bool,
    ip_sum: ShortSum,
    pseudo_sum: ShortSum,
}

impl Template {
    pub fn new(mac: MacAddress, key: &Key, route: Route) -> Self {
        let mut bytes = [0; 58];
        bytes[..6].copy_from_slice(&route.next_hop);
        bytes[6..12].copy_from_slice(&mac);
        let (local, remote) = (key.local.octets(), key.remote.octets());
        let ports = key.ports.rotate_left(16).to_be_bytes();
        let class = route.traffic_class & !3;
        let v6 = key.is_v6();
        bytes[12..ETHERNET].copy_from_slice(if v6 { &IPV6 } else { &IPV4 });
        let ip = &mut bytes[ETHERNET..];
        if v6 {
            ip[..2].copy_from_slice(&[0x60 | class >> 4, class << 4]);
            ip[6..8].copy_from_slice(&[TCP, route.hop_limit]);
            ip[8..24].copy_from_slice(&local);
            ip[24..40].copy_from_slice(&remote);
            ip[40..44].copy_from_slice(&ports);
        } else {
            ip[..2].copy_from_slice(&[0x45, class]);
            ip[6..10].copy_from_slice(&[DONT_FRAGMENT, 0, route.hop_limit, TCP]);
            ip[12..16].copy_from_slice(&local[12..]);
            ip[16..20].copy_from_slice(&remote[12..]);
            ip[20..24].copy_from_slice(&ports);
        }
        Self {
            bytes,
            v6,
            ip_sum: Sum::of_words(&field::<ETHERNET, 20, 58>(&bytes)).short(),
            pseudo_sum: pseudo_header(key.local, key.remote).short(),
        }
    }

    /// Clears IPv4's don't-fragment flag.
    #[cold]
    pub fn allow_fragments(&mut self) {
        if !self.v6 {
            self.bytes[ETHERNET + 6] &= !DONT_FRAGMENT;
            self.ip_sum = Sum::of_words(&field::<ETHERNET, 20, 58>(&self.bytes)).short();
        }
    }

    #[inline(always)]
    pub fn is_v6(&self) -> bool {
        self.v6
    }

    #[inline(always)]
    fn tcp_offset(&self) -> usize {
        ETHERNET + if self.v6 { 40 } else { 20 }
    }

    /// Where the payload starts in a segment with no option but perhaps the timestamp.
    #[inline(always)]
    pub fn header_len(&self, timestamp: bool) -> usize {
        self.tcp_offset() + if timestamp { 32 } else { 20 }
    }

    /// Writes the headers. The checksum is left as a device wants it: see [`finish`](Self::finish).
    #[inline(always)]
    pub fn write(
        &self,
        frame: &mut [u8; HEADROOM],
        header: &Header,
        options: &[u8],
        payload_len: usize,
    ) -> Transmit {
        if self.v6 {
            self.write_at::<54>(frame, header, options, payload_len)
        } else {
            self.write_at::<34>(frame, header, options, payload_len)
        }
    }

    #[inline(always)]
    fn write_at<const TCP_OFFSET: usize>(
        &self,
        frame: &mut [u8; HEADROOM],
        header: &Header,
        options: &[u8],
        payload_len: usize,
    ) -> Transmit {
        let tcp_offset = TCP_OFFSET;
        let options_offset = tcp_offset + if header.timestamp.is_some() { 32 } else { 20 };
        let header_len = options_offset + options.len();
        let tcp_len = (header_len - tcp_offset + payload_len) as u16;
        let ecn = if header.ecn_capable { ECN_CAPABLE } else { 0 };
        // Copy in whole SIMD vectors where that is less work.
        let prepared = if TCP_OFFSET == 54 { 58 } else { 48 };
        frame[..prepared].copy_from_slice(&self.bytes[..prepared]);
        let ip = &mut frame[ETHERNET..];
        if TCP_OFFSET == 54 {
            ip[1] |= ecn << 4;
            ip[4..6].copy_from_slice(&tcp_len.to_be_bytes());
        } else {
            let len = tcp_len + 20;
            let sum = self
                .ip_sum
                .plus(len)
                .plus(header.identification)
                .plus(ecn.into());
            ip[1] |= ecn;
            ip[2..4].copy_from_slice(&len.to_be_bytes());
            ip[4..6].copy_from_slice(&header.identification.to_be_bytes());
            ip[10..12].copy_from_slice(&(!sum.0).to_be_bytes());
        }
        let tcp = &mut frame[tcp_offset..];
        tcp[4..8].copy_from_slice(&header.seq.0.to_be_bytes());
        tcp[8..12].copy_from_slice(&header.ack.0.to_be_bytes());
        tcp[12] = ((header_len - tcp_offset) << 2) as u8;
        tcp[13] = header.flags.bits();
        tcp[14..16].copy_from_slice(&header.window.to_be_bytes());
        tcp[16..18].copy_from_slice(&self.pseudo_sum.plus(tcp_len).0.to_be_bytes());
        tcp[18..20].fill(0);
        if let Some(timestamp) = header.timestamp {
            tcp[20..24].copy_from_slice(&TIMESTAMP_PREFIX);
            tcp[24..28].copy_from_slice(&timestamp.value.to_be_bytes());
            tcp[28..32].copy_from_slice(&timestamp.echo.to_be_bytes());
        }
        if !options.is_empty() {
            frame[options_offset..header_len].copy_from_slice(options);
        }
        Transmit {
            len: header_len + payload_len,
            tcp_offset,
            header_len,
            segment_size: None,
        }
    }

    /// Finishes the TCP checksum of a frame whose payload sums to `payload`.
    #[inline]
    pub fn finish(frame: &mut [u8], layout: &Transmit, payload: Sum) {
        let tcp = &mut frame[layout.tcp_offset..layout.header_len];
        let sum = Sum::of(tcp).plus(payload);
        tcp[16..18].copy_from_slice(&sum.finished());
    }
}
