//! Reading an incoming frame.

use std::net::Ipv6Addr;

use super::options::{self, TIMESTAMP_PREFIX};
use super::{ETHERNET, Flags, IPV4, IPV6, Offer, Sum, TCP, Timestamp, field};
use crate::Malformed;
use crate::key::{Address, Key};
use crate::sequence::{Seq, Span};

const FRAGMENT_HEADER: u8 = 44;
const CONGESTION_EXPERIENCED: u8 = 3;

#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub key: Key,
    pub seq: Seq,
    pub ack: Seq,
    pub flags: Flags,
    pub window: u16,
    /// A router marked it (RFC 3168).
    pub congested: bool,
    pub timestamp: Option<Timestamp>,
    /// Empty if there is nothing but the timestamp in its usual place.
    pub options: &'a [u8],
    pub payload: &'a [u8],
}

/// An IP packet that carries TCP.
struct Packet<'a> {
    source: Address,
    destination: Address,
    ecn: u8,
    tcp: &'a [u8],
}

impl<'a> Segment<'a> {
    #[inline(always)]
    pub fn parse(frame: &'a [u8], checksum_verified: bool) -> Result<Self, Malformed> {
        let (ethernet, ip) = (frame.split_first_chunk::<ETHERNET>()).ok_or(Malformed::Truncated)?;
        let packet = match field::<12, 2, ETHERNET>(ethernet) {
            IPV4 => Packet::v4(ip)?,
            IPV6 => Packet::v6(ip)?,
            _ => return Err(Malformed::NotTcp),
        };
        let (header, rest) = (packet.tcp.split_first_chunk::<20>()).ok_or(Malformed::Truncated)?;
        let options_len = usize::from(header[12] >> 4).checked_sub(5);
        let options_len = options_len.ok_or(Malformed::Header)? * 4;
        let (options, payload) =
            (rest.split_at_checked(options_len)).ok_or(Malformed::Truncated)?;
        if !checksum_verified && !is_intact(packet.source, packet.destination, packet.tcp) {
            return Err(Malformed::Checksum);
        }
        let (timestamp, options) = match options.split_first_chunk::<12>() {
            Some((usual, rest)) if field::<0, 4, 12>(usual) == TIMESTAMP_PREFIX => {
                (Some(Timestamp::read(&field::<4, 8, 12>(usual))), rest)
            }
            _ if options.is_empty() => (None, options),
            _ => (Timestamp::find(options), options),
        };
        Ok(Self {
            key: Key {
                local: packet.destination,
                remote: packet.source,
                ports: u32::from_be_bytes(field::<0, 4, 20>(header)),
            },
            seq: Seq(u32::from_be_bytes(field::<4, 4, 20>(header))),
            ack: Seq(u32::from_be_bytes(field::<8, 4, 20>(header))),
            flags: Flags::from_bits_retain(header[13]),
            window: u16::from_be_bytes(field::<14, 2, 20>(header)),
            congested: packet.ecn == CONGESTION_EXPERIENCED,
            timestamp,
            options,
            payload,
        })
    }

    /// Whether a connection could have these addresses and ports. Checked only if none matched.
    pub fn has_possible_ends(&self) -> bool {
        let is_host = |address: Address| {
            let ip = address.ip();
            let broadcast = address == Address::v4([255; 4]);
            !(ip.is_unspecified() || ip.is_multicast() || ip.is_loopback() || broadcast)
        };
        let key = &self.key;
        let to_itself = key.local == key.remote && key.local_port() == key.remote_port();
        let has_ports = key.local_port() != 0 && key.remote_port() != 0;
        is_host(key.local) && is_host(key.remote) && has_ports && !to_itself
    }

    #[inline]
    pub fn has(&self, flags: Flags) -> bool {
        self.flags.intersects(flags)
    }

    /// The sequence number after it, counting SYN and FIN.
    #[inline]
    pub fn end(&self) -> Seq {
        let controls = u32::from(self.has(Flags::SYN)) + u32::from(self.has(Flags::FIN));
        self.seq + self.payload.len() as u32 + controls
    }

    /// Whether it asks for a new connection.
    pub fn is_opening(&self) -> bool {
        self.flags & (Flags::SYN | Flags::ACK | Flags::RST | Flags::FIN) == Flags::SYN
    }

    /// What this SYN or SYN-ACK proposes.
    pub fn offer(&self) -> Offer {
        // RFC 3168, 6.1.1.
        let both = Flags::ECE | Flags::CWR;
        let ecn = if self.has(Flags::ACK) {
            Flags::ECE
        } else {
            both
        };
        Offer {
            timestamps: self.timestamp.is_some(),
            ecn: self.flags & both == ecn,
            ..Offer::read(self.options)
        }
    }

    pub fn sack_blocks(&self) -> impl Iterator<Item = Span> {
        options::sack_blocks(self.options)
    }
}

impl<'a> Packet<'a> {
    #[inline(always)]
    fn v4(ip: &'a [u8]) -> Result<Self, Malformed> {
        let header = ip.first_chunk::<20>().ok_or(Malformed::Truncated)?;
        let (header_len, sum) = match header[0] {
            0x45 => (20, Sum::of_words(header)),
            _ => unusual_v4_header(ip)?,
        };
        if !sum.is_valid() {
            return Err(Malformed::Checksum);
        }
        if header[9] != TCP {
            return Err(Malformed::NotTcp);
        }
        if u16::from_be_bytes(field::<6, 2, 20>(header)) & 0x3fff != 0 {
            return Err(Malformed::Fragment);
        }
        let len = u16::from_be_bytes(field::<2, 2, 20>(header));
        let ip = ip.get(..len.into()).ok_or(Malformed::Truncated)?;
        Ok(Self {
            source: Address::v4(field::<12, 4, 20>(header)),
            destination: Address::v4(field::<16, 4, 20>(header)),
            ecn: header[1] & 3,
            tcp: ip.get(header_len..).ok_or(Malformed::Header)?,
        })
    }

    #[inline(always)]
    fn v6(ip: &'a [u8]) -> Result<Self, Malformed> {
        let (header, rest) = ip.split_first_chunk::<40>().ok_or(Malformed::Truncated)?;
        if header[0] >> 4 != 6 {
            return Err(Malformed::Header);
        }
        match header[6] {
            TCP => {}
            FRAGMENT_HEADER => return Err(Malformed::Fragment),
            _ => return Err(Malformed::NotTcp),
        }
        let (source, destination) = (field::<8, 16, 40>(header), field::<24, 16, 40>(header));
        // A mapped address would pass for an IPv4 connection's.
        let is_mapped = |octets| Ipv6Addr::from(octets).to_ipv4_mapped().is_some();
        if is_mapped(source) || is_mapped(destination) {
            return Err(Malformed::Address);
        }
        let len = u16::from_be_bytes(field::<4, 2, 40>(header));
        Ok(Self {
            source: Address::v6(source),
            destination: Address::v6(destination),
            ecn: header[1] >> 4 & 3,
            tcp: rest.get(..len.into()).ok_or(Malformed::Truncated)?,
        })
    }
}

/// The length and sum of a header with options, which are ignored.
#[cold]
fn unusual_v4_header(ip: &[u8]) -> Result<(usize, Sum), Malformed> {
    let Some(first @ 0x46..=0x4f) = ip.first() else {
        return Err(Malformed::Header);
    };
    let len = usize::from(first & 0xf) * 4;
    Ok((len, Sum::of(ip.get(..len).ok_or(Malformed::Truncated)?)))
}

#[inline(never)]
pub(super) fn is_intact(source: Address, destination: Address, tcp: &[u8]) -> bool {
    let sum = pseudo_header(source, destination).number(tcp.len() as u32);
    sum.plus(Sum::of(tcp)).is_valid()
}

/// Without the length. The 0xffff of a mapped address is zero in ones' complement.
#[inline]
pub(super) fn pseudo_header(source: Address, destination: Address) -> Sum {
    let sum = Sum::of_words(&source.octets()).plus(Sum::of_words(&destination.octets()));
    sum.number(TCP.into())
}
