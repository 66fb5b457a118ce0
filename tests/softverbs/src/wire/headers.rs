//! Finds and rewrites the IP and transport headers of a frame.

use std::ops::Range;

use super::checksum::Sum;

pub const ETHERNET_LEN: usize = 14;
pub const ETHER_TYPE_IPV4: [u8; 2] = [0x08, 0x00];
pub const ETHER_TYPE_IPV6: [u8; 2] = [0x86, 0xdd];
pub const ETHER_TYPE_VLAN: [u8; 2] = [0x81, 0x00];
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

const IPV6_LEN: usize = 40;
const UDP_LEN: usize = 8;
const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_OFFSET: u16 = 0x1fff;
const FIN: u8 = 0x01;
const PSH: u8 = 0x08;
const CWR: u8 = 0x80;

/// Offsets into a frame that holds at least its whole IP header.
#[derive(Clone, Copy)]
pub struct Headers {
    pub ipv6: bool,
    pub protocol: u8,
    pub network: usize,
    pub transport: usize,
    /// Where the IP length says that the packet ends.
    pub end: usize,
    fragment: u16,
}

fn read_u16(frame: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([frame[at], frame[at + 1]])
}

fn write(frame: &mut [u8], at: usize, bytes: &[u8]) {
    frame[at..at + bytes.len()].copy_from_slice(bytes);
}

impl Headers {
    pub fn parse(frame: &[u8]) -> Option<Headers> {
        let network = ETHERNET_LEN
            + if frame.get(12..14)? == ETHER_TYPE_VLAN {
                4
            } else {
                0
            };
        let ip = frame.get(network..network + 20)?;
        let headers = match ([frame[network - 2], frame[network - 1]], ip[0]) {
            (ETHER_TYPE_IPV4, 0x45..=0x4f) => Headers {
                ipv6: false,
                protocol: ip[9],
                network,
                transport: network + usize::from(ip[0] & 0xf) * 4,
                end: network + usize::from(read_u16(ip, 2)),
                fragment: read_u16(ip, 6) & (MORE_FRAGMENTS | FRAGMENT_OFFSET),
            },
            (ETHER_TYPE_IPV6, 0x60..=0x6f) => Headers {
                ipv6: true,
                protocol: ip[6],
                network,
                transport: network + IPV6_LEN,
                end: network + IPV6_LEN + usize::from(read_u16(ip, 4)),
                fragment: 0,
            },
            _ => return None,
        };
        (headers.transport <= frame.len()).then_some(headers)
    }

    /// The source address, then the destination.
    pub fn addresses(&self) -> Range<usize> {
        let (start, end) = if self.ipv6 { (8, 40) } else { (12, 20) };
        self.network + start..self.network + end
    }

    /// The source port, then the destination. Later fragments have none.
    pub fn ports<'a>(&self, frame: &'a [u8]) -> Option<&'a [u8]> {
        let present = matches!(self.protocol, TCP | UDP) && self.fragment & FRAGMENT_OFFSET == 0;
        frame
            .get(self.transport..self.transport + 4)
            .filter(|_| present)
    }

    /// Where the payload starts, if the frame holds a whole TCP header.
    pub fn tcp_payload(&self, frame: &[u8]) -> Option<usize> {
        let len = usize::from(frame.get(self.transport + 12)? >> 4) * 4;
        let whole = len >= 20 && self.transport + len <= frame.len();
        (self.protocol == TCP && self.fragment == 0 && whole).then_some(self.transport + len)
    }

    /// The same for TCP or UDP.
    pub fn payload(&self, frame: &[u8]) -> Option<usize> {
        match self.protocol {
            UDP => Some(self.transport + UDP_LEN).filter(|&start| start <= frame.len()),
            _ => self.tcp_payload(frame),
        }
    }

    /// Where the transport checksum is, if the frame holds all that it covers.
    pub fn checksum_field(&self, frame: &[u8]) -> Option<usize> {
        let field = match self.protocol {
            TCP => self.transport + 16,
            UDP => self.transport + 6,
            _ => return None,
        };
        (self.fragment == 0 && field + 2 <= self.end && self.end <= frame.len()).then_some(field)
    }

    /// Finishes a transport checksum that was begun, in a frame that is `head` and then `tail`.
    pub fn finish_checksum(&self, head: &mut [u8], tail: &[u8]) {
        let sum = Sum::default().add(&head[self.transport..]).add(tail);
        match (self.protocol, sum.complement()) {
            // Zero would mean that there is none (RFC 768).
            (UDP, [0, 0]) => write(head, self.transport + 6, &[0xff; 2]),
            (UDP, checksum) => write(head, self.transport + 6, &checksum),
            (_, checksum) => write(head, self.transport + 16, &checksum),
        }
    }

    fn pseudo_header(&self, frame: &[u8]) -> Sum {
        let [high, low] = ((self.end - self.transport) as u16).to_be_bytes();
        Sum::default()
            .add(&frame[self.addresses()])
            .add(&[0, self.protocol, high, low])
    }

    /// Completes the IPv4 checksum, and puts the pseudo-header's sum in the transport `field`.
    pub fn begin_checksums(&self, frame: &mut [u8], field: Option<usize>) {
        if !self.ipv6 {
            write(frame, self.network + 10, &[0, 0]);
            let checksum = Sum::default()
                .add(&frame[self.network..self.transport])
                .complement();
            write(frame, self.network + 10, &checksum);
        }
        if let Some(field) = field {
            write(frame, field, &self.pseudo_header(frame).folded());
        }
    }

    /// Whether mlx5 would vouch for the frame, which it does only for IPv4.
    pub fn earns_checksum_ok(&self, frame: &[u8]) -> bool {
        !self.ipv6
            && self.checksum_field(frame).is_some()
            && Sum::default()
                .add(&frame[self.network..self.transport])
                .is_valid()
            && self
                .pseudo_header(frame)
                .add(&frame[self.transport..self.end])
                .is_valid()
    }

    /// Turns a copy of a long TCP or UDP frame's headers into those for `part` of its `total` payload,
    /// with the checksums begun.
    pub fn narrow(&self, header: &mut [u8], part: Range<usize>, total: usize, segment_size: usize) {
        let narrowed = Headers {
            end: header.len() + part.len(),
            ..*self
        };
        if self.ipv6 {
            write(
                header,
                self.network + 4,
                &((narrowed.end - self.transport) as u16).to_be_bytes(),
            );
        } else {
            write(
                header,
                self.network + 2,
                &((narrowed.end - self.network) as u16).to_be_bytes(),
            );
            let id =
                read_u16(header, self.network + 4).wrapping_add((part.start / segment_size) as u16);
            write(header, self.network + 4, &id.to_be_bytes());
        }
        if self.protocol == UDP {
            let len = (UDP_LEN + part.len()) as u16;
            write(header, self.transport + 4, &len.to_be_bytes());
            return narrowed.begin_checksums(header, Some(self.transport + 6));
        }
        let tcp = &mut header[self.transport..];
        let sequence = u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]]);
        write(
            tcp,
            4,
            &sequence.wrapping_add(part.start as u32).to_be_bytes(),
        );
        if part.start > 0 {
            tcp[13] &= !CWR;
        }
        if part.end < total {
            tcp[13] &= !(FIN | PSH);
        }
        narrowed.begin_checksums(header, Some(self.transport + 16));
    }

    pub fn has_cwr(&self, frame: &[u8]) -> bool {
        frame[self.transport + 13] & CWR != 0
    }
}
