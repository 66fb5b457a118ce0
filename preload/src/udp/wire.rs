//! UDP over IPv4 and IPv6, in untagged Ethernet frames.

use super::address::{End, Ip};

pub const ETHERNET: usize = 14;
pub const UDP_HEADER: usize = 8;
const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const IPV4: [u8; 2] = [0x08, 0x00];
const IPV6: [u8; 2] = [0x86, 0xdd];
const UDP: u8 = 17;
const HOP_BY_HOP: u8 = 0;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;
const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;

/// Why a frame gives no datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NotUdp,
    Length,
    Checksum,
}

/// What the IP header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub source: Ip,
    pub destination: Ip,
    /// The TTL or hop limit.
    pub hops: u8,
    /// The type of service or traffic class.
    pub class: u8,
}

/// An IP packet that holds UDP, or a part of it.
pub struct Packet<'a> {
    pub envelope: Envelope,
    pub body: &'a [u8],
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Plain,
    /// Whole, behind IPv6 extension headers.
    Extended,
    Fragment(Fragment),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    pub id: u32,
    pub offset: u16,
    pub is_last: bool,
}

/// All of a datagram but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub envelope: Envelope,
    pub source_port: u16,
    pub destination_port: u16,
}

impl Header {
    #[inline(always)]
    pub fn source(&self) -> End {
        let (ip, port) = (self.envelope.source, self.source_port);
        End { ip, port }
    }

    #[inline(always)]
    pub fn destination(&self) -> End {
        let (ip, port) = (self.envelope.destination, self.destination_port);
        End { ip, port }
    }
}

#[inline(always)]
fn field<const LEN: usize>(bytes: &[u8], at: usize) -> [u8; LEN] {
    let mut field = [0; LEN];
    field.copy_from_slice(&bytes[at..at + LEN]);
    field
}

#[inline(always)]
fn number(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(field(bytes, at))
}

#[inline(always)]
fn put(bytes: &mut [u8], at: usize, words: &[[u8; 2]]) {
    bytes[at..at + 2 * words.len()].copy_from_slice(words.as_flattened());
}

/// The ones' complement sum of RFC 1071, in little-endian words and not yet folded.
#[inline(always)]
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let rest = (rest.iter().rev()).fold(0, |word, &byte| word << 8 | u64::from(byte));
    (words.iter()).fold(rest, |sum, &word| sum + u64::from(u32::from_le_bytes(word)))
}

#[inline(always)]
fn fold(sum: u64) -> u16 {
    let half = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}

/// The same for the pseudo-header without its length. The mark of a mapped address adds nothing.
#[inline]
fn pseudo_sum(envelope: &Envelope) -> u64 {
    sum(&envelope.source.octets()) + sum(&envelope.destination.octets()) + sum(&[0, UDP])
}

impl<'a> Packet<'a> {
    #[inline(always)]
    pub fn parse(frame: &'a [u8]) -> Result<Self, Fault> {
        let (ethernet, ip) = frame.split_first_chunk::<ETHERNET>().ok_or(Fault::NotUdp)?;
        match field(ethernet, 12) {
            IPV4 => Self::v4(ip),
            IPV6 => Self::v6(ip),
            _ => Err(Fault::NotUdp),
        }
    }

    #[inline(always)]
    fn v4(ip: &'a [u8]) -> Result<Self, Fault> {
        let header = ip.first_chunk::<IPV4_HEADER>();
        let header = header.filter(|it| it[9] == UDP).ok_or(Fault::NotUdp)?;
        let (mut header_len, mut total) = (IPV4_HEADER, sum(header));
        if header[0] != 0x45 {
            header_len = usize::from(header[0].wrapping_sub(0x40)) * 4;
            let options = ip.get(IPV4_HEADER..header_len).filter(|_| header_len < 64);
            total += sum(options.ok_or(Fault::Length)?);
        }
        if fold(total) != 0xffff {
            return Err(Fault::Checksum);
        }
        let place = number(header, 6);
        Ok(Self {
            envelope: Envelope {
                source: Ip::v4(field(header, 12)),
                destination: Ip::v4(field(header, 16)),
                hops: header[8],
                class: header[1],
            },
            body: (ip.get(header_len..number(header, 2).into())).ok_or(Fault::Length)?,
            shape: match place & !DONT_FRAGMENT & 0x7fff {
                0 => Shape::Plain,
                _ => Shape::Fragment(Fragment {
                    id: number(header, 4).into(),
                    offset: place << 3,
                    is_last: place & MORE_FRAGMENTS == 0,
                }),
            },
        })
    }

    #[inline(always)]
    fn v6(ip: &'a [u8]) -> Result<Self, Fault> {
        let (header, rest) = ip.split_first_chunk::<IPV6_HEADER>().ok_or(Fault::NotUdp)?;
        let envelope = Envelope {
            source: Ip::v6(field(header, 8)),
            destination: Ip::v6(field(header, 24)),
            hops: header[7],
            class: (number(header, 0) >> 4) as u8,
        };
        // A mapped address would pass for an IPv4 sender's.
        if header[0] >> 4 != 6 || envelope.source.is_v4() || envelope.destination.is_v4() {
            return Err(Fault::NotUdp);
        }
        let body = rest.get(..number(header, 4).into());
        let (body, shape) = match header[6] {
            UDP => (body.ok_or(Fault::Length)?, Shape::Plain),
            next => skip_extensions(next, body.unwrap_or_default()).ok_or(Fault::NotUdp)?,
        };
        Ok(Self {
            envelope,
            body,
            shape,
        })
    }
}

#[cold]
fn skip_extensions(mut next: u8, mut rest: &[u8]) -> Option<(&[u8], Shape)> {
    loop {
        let (header, after) = rest.split_first_chunk::<8>()?;
        rest = match next {
            HOP_BY_HOP | DESTINATION_OPTIONS => after.get(usize::from(header[1]) * 8..)?,
            FRAGMENT if header[0] == UDP => {
                let fragment = Fragment {
                    id: u32::from_be_bytes(field(header, 4)),
                    offset: number(header, 2) & !7,
                    is_last: header[3] & 1 == 0,
                };
                let is_whole = fragment.offset == 0 && fragment.is_last;
                let shape = (!is_whole).then_some(Shape::Fragment(fragment));
                return Some((after, shape.unwrap_or(Shape::Extended)));
            }
            _ => return None,
        };
        next = header[0];
        if next == UDP {
            return Some((rest, Shape::Extended));
        }
    }
}

/// The datagram in a whole packet's body, and its payload.
#[inline(always)]
pub fn open(envelope: Envelope, body: &[u8], is_verified: bool) -> Result<(Header, &[u8]), Fault> {
    let udp = body.first_chunk::<UDP_HEADER>().ok_or(Fault::Length)?;
    let len = usize::from(number(udp, 4));
    let payload = body.get(UDP_HEADER..len).ok_or(Fault::Length)?;
    let is_intact = match number(udp, 6) {
        0 => envelope.source.is_v4(),
        _ if is_verified && len == body.len() => true,
        _ => fold(pseudo_sum(&envelope) + sum(&udp[4..6]) + sum(&body[..len])) == 0xffff,
    };
    let header = Header {
        envelope,
        source_port: number(udp, 0),
        destination_port: number(udp, 2),
    };
    is_intact
        .then_some((header, payload))
        .ok_or(Fault::Checksum)
}

/// The headers that all datagrams on one path share.
#[derive(Clone, Copy)]
pub struct Template {
    bytes: [u8; 64],
    /// Of the IPv4 header without its length and identification.
    header_sum: u16,
    pseudo_sum: u16,
    is_v4: bool,
}

/// What differs from one datagram to the next.
#[derive(Clone, Copy)]
pub struct Particulars {
    pub destination_port: u16,
    pub payload_len: usize,
    pub id: u16,
    /// The checksum field gets only the pseudo-header's sum, for the ring to finish.
    pub is_offloaded: bool,
}

impl Template {
    /// `macs` are the next hop's and ours.
    pub fn new(macs: [[u8; 6]; 2], envelope: Envelope, port: u16, may_fragment: bool) -> Self {
        let mut bytes = [0; 64];
        bytes[..12].copy_from_slice(macs.as_flattened());
        let (source, destination) = (envelope.source.octets(), envelope.destination.octets());
        let (is_v4, class) = (envelope.source.is_v4(), envelope.class);
        let flags = if may_fragment { 0 } else { DONT_FRAGMENT >> 8 } as u8;
        let parts: [&[u8]; 5] = match is_v4 {
            true => [
                &IPV4,
                &[0x45, class, 0, 0, 0, 0, flags, 0, envelope.hops, UDP, 0, 0],
                &source[12..],
                &destination[12..],
                &port.to_be_bytes(),
            ],
            false => [
                &IPV6,
                &[
                    0x60 | class >> 4,
                    class << 4,
                    0,
                    0,
                    0,
                    0,
                    UDP,
                    envelope.hops,
                ],
                &source,
                &destination,
                &port.to_be_bytes(),
            ],
        };
        (bytes[12..].iter_mut().zip(parts.into_iter().flatten()))
            .for_each(|(to, from)| *to = *from);
        Self {
            header_sum: fold(sum(&bytes[ETHERNET..][..IPV4_HEADER])),
            pseudo_sum: fold(pseudo_sum(&envelope)),
            bytes,
            is_v4,
        }
    }

    /// Where the payload starts.
    #[inline(always)]
    pub fn len(&self) -> usize {
        ETHERNET + UDP_HEADER + if self.is_v4 { IPV4_HEADER } else { IPV6_HEADER }
    }

    /// Writes a frame at the start of `room`, which must hold it and at least 64 bytes.
    #[inline(always)]
    pub fn write<'a>(
        &self,
        room: &mut [u8],
        payload: impl Iterator<Item = &'a [u8]>,
        particulars: Particulars,
    ) {
        let udp_len = (UDP_HEADER + particulars.payload_len) as u16;
        let head: &mut [u8; 64] = room.first_chunk_mut().expect("a frame's room");
        *head = self.bytes;
        let pseudo = u64::from(self.pseudo_sum) + u64::from(udp_len.swap_bytes());
        // All of the UDP header but the source port.
        let udp = [
            particulars.destination_port.to_be_bytes(),
            udp_len.to_be_bytes(),
            fold(pseudo).to_le_bytes(),
        ];
        if self.is_v4 {
            let (len, id) = (udp_len + IPV4_HEADER as u16, particulars.id);
            let changes = u64::from(len.swap_bytes()) + u64::from(id.swap_bytes());
            let total = fold(u64::from(self.header_sum) + changes);
            put(head, ETHERNET + 2, &[len.to_be_bytes(), id.to_be_bytes()]);
            put(head, ETHERNET + 10, &[(!total).to_le_bytes()]);
            put(head, ETHERNET + IPV4_HEADER + 2, &udp);
        } else {
            put(head, ETHERNET + 4, &[udp_len.to_be_bytes()]);
            put(head, ETHERNET + IPV6_HEADER + 2, &udp);
        }
        let mut end = self.len();
        for part in payload {
            room[end..end + part.len()].copy_from_slice(part);
            end += part.len();
        }
        if !particulars.is_offloaded {
            let udp = &mut room[self.len() - UDP_HEADER..end];
            // Zero would mean that there is none.
            let checksum = Some(!fold(sum(udp)))
                .filter(|&it| it != 0)
                .unwrap_or(0xffff);
            udp[6..8].copy_from_slice(&checksum.to_le_bytes());
        }
    }
}

/// A frame with no link addresses that holds this datagram.
pub fn rebuild(header: &Header, payload: &[u8]) -> Vec<u8> {
    let template = Template::new([[0; 6]; 2], header.envelope, header.source_port, true);
    let len = template.len() + payload.len();
    let mut frame = vec![0; len.max(64)];
    let particulars = Particulars {
        destination_port: header.destination_port,
        payload_len: payload.len(),
        id: 0,
        is_offloaded: false,
    };
    template.write(&mut frame, [payload].into_iter(), particulars);
    frame.truncate(len);
    frame
}

/// The link address of a multicast group.
pub fn group_mac(group: Ip) -> [u8; 6] {
    match (group.is_v4(), group.octets()) {
        (true, [.., b, c, d]) => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
        (false, [.., a, b, c, d]) => [0x33, 0x33, a, b, c, d],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(source: &str, destination: &str) -> Header {
        let ip = |text: &str| Ip::from(text.parse::<std::net::IpAddr>().unwrap());
        Header {
            envelope: Envelope {
                source: ip(source),
                destination: ip(destination),
                hops: 9,
                class: 0xb8,
            },
            source_port: 4000,
            destination_port: 53,
        }
    }

    fn read(frame: &[u8]) -> Result<(Header, &[u8]), Fault> {
        let packet = Packet::parse(frame)?;
        open(packet.envelope, packet.body, false)
    }

    fn both_families() -> [Header; 2] {
        [
            header("198.51.100.1", "198.51.100.2"),
            header("2001:db8::1", "2001:db8::2"),
        ]
    }

    #[test]
    fn a_frame_of_any_length_reads_back_even_with_padding() {
        for header in both_families() {
            for len in (0..70).chain([1472, 65_507]) {
                let payload: Vec<u8> = (0..len).map(|at| (at * 37) as u8).collect();
                let mut frame = rebuild(&header, &payload);
                frame.extend([0xee; 7]);
                assert_eq!(read(&frame), Ok((header, &payload[..])));
            }
        }
    }

    #[test]
    fn damage_is_named() {
        for header in both_families() {
            let frame = rebuild(&header, b"tick");
            let udp = frame.len() - 4 - UDP_HEADER;
            let with = |at: usize, bytes: &[u8]| {
                let mut frame = frame.clone();
                frame[at..at + bytes.len()].copy_from_slice(bytes);
                read(&frame).err()
            };
            assert_eq!(with(udp + UDP_HEADER, b"T"), Some(Fault::Checksum));
            assert_eq!(with(udp + 4, &[0, 7]), Some(Fault::Length));
            assert_eq!(with(udp + 4, &[0, 13]), Some(Fault::Length));
            assert_eq!(read(&frame[..frame.len() - 1]).err(), Some(Fault::Length));
            let needs_checksum = !header.envelope.source.is_v4();
            assert_eq!(with(udp + 6, &[0, 0]).is_some(), needs_checksum);
        }
    }
}
