//! What the rules would see of a flow's packets.

use std::net::{IpAddr, Ipv6Addr};

use super::bits::{Byte, Doubt, Truth};
use super::ruleset::{Field, Point, Side};

/// The size of nftables' registers together.
pub const LONGEST: usize = 64;
const LOOPBACK: u32 = 1;
const FRAGMENT_HEADER: u8 = libc::IPPROTO_FRAGMENT as u8;
const UDP_HEADER: usize = 8;

// `NF_CT_STATE_*` and `IPS_*`.
pub const INVALID: u32 = 1;
pub const ESTABLISHED: u32 = 2;
pub const NEW: u32 = 8;
pub const UNTRACKED: u32 = 64;
const EXPECTED_OR_TRANSLATED: u32 = 0x31;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const ECN: u8 = 0xc0;

/// Some flows on one interface. `None` stands for any value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Traffic {
    pub ipv6: bool,
    pub local: End,
    pub remote: End,
    pub device: Option<Device>,
    /// The interface of the route to the remote end, or zero if there is none.
    pub route_back: Option<u32>,
    pub connection_mark: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct End {
    pub address: Option<IpAddr>,
    pub port: [Option<u8>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    pub index: u32,
    pub name: [u8; libc::IFNAMSIZ],
    /// Its frames pass other devices too, as those of a bridge or a macvlan do.
    pub is_stacked: bool,
}

impl Device {
    pub fn new(index: u32, text: &str, is_stacked: bool) -> Device {
        let mut name = [0; libc::IFNAMSIZ];
        (name.iter_mut().zip(text.bytes())).for_each(|(to, from)| *to = from);
        Device {
            index,
            name,
            is_stacked,
        }
    }
}

impl Traffic {
    pub fn any(ipv6: bool) -> Traffic {
        Traffic {
            ipv6,
            local: End::default(),
            remote: End::default(),
            device: None,
            route_back: None,
            connection_mark: 0,
        }
    }
}

/// The way that a packet takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    In,
    Out,
    /// An incoming one that we pass to the kernel: it leaves by loopback and comes back in.
    Loopback,
}

/// The kinds of segment that a connection consists of, and the kinds of datagram.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Segment {
    Syn,
    SynAck,
    /// Data and FINs too.
    Ack,
    Reset,
    /// One of a flow that connection tracking has seen no answer in, or nothing of.
    NewDatagram,
    /// One of a flow that it has seen in both directions.
    LaterDatagram,
    /// A datagram's parts, which pass only the hooks that come before reassembly.
    FirstFragment,
    LaterFragment,
}

impl Segment {
    pub fn is_udp(self) -> bool {
        matches!(self, Segment::NewDatagram | Segment::LaterDatagram) || self.is_fragment()
    }

    pub fn is_fragment(self) -> bool {
        matches!(self, Segment::FirstFragment | Segment::LaterFragment)
    }

    /// Whether connection tracking calls it new, so that it may pass the chains that translate.
    pub fn is_new(self) -> bool {
        matches!(self, Segment::Syn | Segment::NewDatagram)
    }

    fn protocol(self) -> u8 {
        match self.is_udp() {
            true => libc::IPPROTO_UDP as u8,
            false => libc::IPPROTO_TCP as u8,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tracking {
    Tracked,
    Untracked,
    Unknown,
}

/// A field's value.
#[derive(Clone, Copy)]
pub struct Reading {
    bytes: [Byte; 16],
    len: usize,
    /// Whether the packet has the field.
    pub exists: Truth,
    /// Though unknown, it does not start with this, since we carry no loopback traffic.
    pub never: Option<&'static [u8]>,
}

impl Reading {
    fn filled(byte: Byte, len: usize) -> Reading {
        Reading {
            bytes: [byte; 16],
            len,
            exists: Truth::Yes,
            never: None,
        }
    }

    pub fn of(bytes: impl IntoIterator<Item = Byte>) -> Reading {
        let mut reading = Reading::filled(Byte::ZERO, 0);
        for (to, from) in reading.bytes.iter_mut().zip(bytes) {
            *to = from;
            reading.len += 1;
        }
        reading
    }

    fn known(bytes: &[u8]) -> Reading {
        Reading::of(bytes.iter().copied().map(Byte::known))
    }

    fn number(number: u32) -> Reading {
        Reading::known(&number.to_ne_bytes())
    }

    fn random(len: u8) -> Reading {
        Reading::filled(Byte::RANDOM, len.into())
    }

    fn open(len: usize, never: Option<&'static [u8]>) -> Reading {
        Reading {
            never,
            ..Reading::filled(Byte::OPEN, len)
        }
    }

    fn optional(len: u8) -> Reading {
        Reading {
            exists: Truth::RANDOM,
            ..Reading::random(len)
        }
    }

    /// A field of over 16 bytes is wholly unknown.
    pub fn bytes(&self) -> &[Byte] {
        (self.bytes.get(..self.len)).unwrap_or(&[Byte::RANDOM; LONGEST][..self.len.min(LONGEST)])
    }
}

pub struct Packet<'a> {
    pub traffic: &'a Traffic,
    pub way: Way,
    pub segment: Segment,
    pub tracking: Tracking,
    network: [Byte; 40],
    transport: [Byte; 20],
}

impl<'a> Packet<'a> {
    pub fn new(traffic: &'a Traffic, way: Way, segment: Segment, tracking: Tracking) -> Self {
        let mut packet = Packet {
            traffic,
            way,
            segment,
            tracking,
            network: [Byte::RANDOM; 40],
            transport: [Byte::RANDOM; 20],
        };
        let partly = |value, unknown| Byte::partly(value, unknown, Doubt::RANDOM);
        let protocol = Byte::known(segment.protocol());
        let header = &mut packet.network;
        if traffic.ipv6 {
            (header[0], header[6]) = (partly(0x60, 0x0f), protocol);
        } else {
            // No options.
            (header[0], header[9]) = (Byte::known(0x45), protocol);
            (header[6], header[7]) = (partly(0, 0x40), Byte::ZERO);
        }
        match segment {
            _ if traffic.ipv6 && segment.is_fragment() => header[6] = Byte::known(FRAGMENT_HEADER),
            Segment::FirstFragment => header[6] = partly(0x20, 0x40),
            Segment::LaterFragment => (header[6], header[7]) = (partly(0, 0x7f), Byte::RANDOM),
            _ => {}
        }
        for (side, port_at) in [(Side::Source, 0), (Side::Destination, 2)] {
            let (address, at) = (packet.address(side), packet.address_at(side));
            packet.network[at..][..address.len].copy_from_slice(address.bytes());
            let port = (packet.end(side).port).map(|it| it.map_or(Byte::OPEN, Byte::known));
            packet.transport[port_at..][..2].copy_from_slice(&port);
        }
        packet.transport[12] = partly(0, 0xf1);
        packet.transport[13] = match segment {
            Segment::Syn => partly(SYN, ECN),
            Segment::SynAck => partly(SYN | ACK, ECN),
            Segment::Ack => partly(ACK, FIN | PSH | ECN),
            Segment::Reset => partly(RST, ACK),
            _ => Byte::RANDOM,
        };
        packet
    }

    pub fn device(&self) -> Option<Device> {
        match self.way {
            Way::Loopback => Some(Device::new(LOOPBACK, "lo", false)),
            _ => self.traffic.device,
        }
    }

    /// `has_entry` is false where the rules run before connection tracking.
    pub fn read(&self, field: Field, point: Point, has_entry: bool) -> Reading {
        let ipv6 = self.traffic.ipv6;
        let tracking = if has_entry {
            self.tracking
        } else {
            Tracking::Unknown
        };
        let header = |header: &[Byte], at: u8, len: u8| {
            let bytes = header.get(at.into()..usize::from(at) + usize::from(len));
            (bytes.filter(|bytes| bytes.len() <= 16))
                .map_or(Reading::optional(len), |it| Reading::of(it.iter().copied()))
        };
        match field {
            Field::Network { at, len } => {
                let mut sides = [Side::Source, Side::Destination].into_iter();
                let side = sides.find(|&side| self.address_at(side) == at.into());
                Reading {
                    never: side.and_then(|side| self.address(side).never),
                    ..header(&self.network[..if ipv6 { 40 } else { 20 }], at, len)
                }
            }
            Field::Transport { at, len } if self.segment == Segment::LaterFragment => Reading {
                exists: Truth::No,
                ..header(&self.transport[..UDP_HEADER], at, len)
            },
            Field::Transport { at, len } if self.segment.is_udp() => {
                header(&self.transport[..UDP_HEADER], at, len)
            }
            Field::Transport { at, len } => header(&self.transport, at, len),
            Field::Address(side) => self.address(side),
            Field::Family if ipv6 => Reading::known(&[libc::NFPROTO_IPV6 as u8]),
            Field::Family => Reading::known(&[libc::NFPROTO_IPV4 as u8]),
            Field::EtherType if ipv6 => Reading::known(&(libc::ETH_P_IPV6 as u16).to_be_bytes()),
            Field::EtherType => Reading::known(&(libc::ETH_P_IP as u16).to_be_bytes()),
            Field::Protocol => Reading::known(&[self.segment.protocol()]),
            Field::PacketType if self.way == Way::In && self.is_group(Side::Destination) => {
                Reading::known(&[libc::PACKET_MULTICAST])
            }
            Field::PacketType if self.way == Way::In => Reading::known(&[libc::PACKET_HOST]),
            Field::PacketType => Reading::random(1),
            Field::HasFragmentHeader => {
                Reading::known(&[(ipv6 && self.segment.is_fragment()).into()])
            }
            Field::IsLaterFragment => {
                Reading::known(&[(self.segment == Segment::LaterFragment).into()])
            }
            Field::Mark => Reading::number(0),
            Field::Interface { out } => self.interface(point, out, false),
            Field::InterfaceName { out } => self.interface(point, out, true),
            Field::AddressType(side) => self.address_type(side),
            Field::ReversePath { strict } => self.reverse_path(point, strict, |index| index),
            Field::HasReversePath { strict } => self.reverse_path(point, strict, |index| {
                u32::from_ne_bytes([index.min(1) as u8, 0, 0, 0])
            }),
            Field::State => match tracking {
                Tracking::Tracked if self.segment.is_new() => Reading::number(NEW),
                Tracking::Tracked => Reading::number(ESTABLISHED),
                Tracking::Untracked => Reading::number(UNTRACKED),
                Tracking::Unknown => Reading::random(4),
            },
            Field::Status if tracking == Tracking::Tracked => {
                let unknown = (!EXPECTED_OR_TRANSLATED).to_ne_bytes();
                Reading::of(unknown.map(|bits| Byte::partly(0, bits, Doubt::RANDOM)))
            }
            Field::ConnectionMark if tracking == Tracking::Tracked => {
                Reading::number(self.traffic.connection_mark)
            }
            Field::Status | Field::ConnectionMark => Reading::optional(4),
            Field::Unknown(len) | Field::Register { len, .. } => Reading::random(len),
            Field::Tracked(len) | Field::Optional(len) => Reading::optional(len),
        }
    }

    fn is_local(&self, side: Side) -> bool {
        (side == Side::Source) == (self.way == Way::Out)
    }

    fn is_group(&self, side: Side) -> bool {
        self.end(side).address.is_some_and(|it| it.is_multicast())
    }

    fn end(&self, side: Side) -> End {
        match self.is_local(side) {
            true => self.traffic.local,
            false => self.traffic.remote,
        }
    }

    fn address_at(&self, side: Side) -> usize {
        match (self.traffic.ipv6, side) {
            (false, Side::Source) => 12,
            (false, Side::Destination) => 16,
            (true, Side::Source) => 8,
            (true, Side::Destination) => 24,
        }
    }

    fn address(&self, side: Side) -> Reading {
        const LOCALHOST: [u8; 16] = Ipv6Addr::LOCALHOST.octets();
        match self.end(side).address {
            Some(IpAddr::V4(address)) => Reading::known(&address.octets()),
            Some(IpAddr::V6(address)) => Reading::known(&address.octets()),
            None if self.traffic.ipv6 => Reading::open(16, Some(&LOCALHOST)),
            None => Reading::open(4, Some(&[127])),
        }
    }

    fn interface(&self, point: Point, out: bool, by_name: bool) -> Reading {
        const LOOPBACK_INDEX: [u8; 4] = LOOPBACK.to_ne_bytes();
        let len = if by_name { libc::IFNAMSIZ } else { 4 };
        let is_port = match point {
            Point::BridgeIn | Point::BridgeOut => true,
            Point::Ingress | Point::Egress => self.device().is_some_and(|it| it.is_stacked),
            _ => false,
        };
        match self.device() {
            _ if is_port => Reading::random(len as u8),
            _ if out == point.is_incoming() => Reading::filled(Byte::ZERO, len),
            Some(device) if by_name => Reading::known(&device.name),
            Some(device) => Reading::number(device.index),
            None if by_name => Reading::open(len, Some(b"lo\0")),
            None => Reading::open(len, Some(&LOOPBACK_INDEX)),
        }
    }

    fn address_type(&self, side: Side) -> Reading {
        const MULTICAST: [u8; 4] = (libc::RTN_MULTICAST as u32).to_ne_bytes();
        match self.traffic.route_back {
            _ if self.is_group(side) => Reading::known(&MULTICAST),
            _ if self.is_local(side) => Reading::number(libc::RTN_LOCAL.into()),
            // A ring sends a datagram only by a unicast route.
            _ if self.segment.is_udp() && self.way == Way::Out => {
                Reading::number(libc::RTN_UNICAST.into())
            }
            Some(0) => Reading {
                never: Some(&MULTICAST),
                ..Reading::random(4)
            },
            Some(_) => Reading::number(libc::RTN_UNICAST.into()),
            None => Reading::open(4, Some(&MULTICAST)),
        }
    }

    fn reverse_path(&self, point: Point, strict: bool, result: fn(u32) -> u32) -> Reading {
        match (self.way, self.traffic.route_back, self.traffic.device) {
            _ if !matches!(point, Point::Prerouting | Point::Input) => Reading::random(4),
            (Way::Loopback, ..) => Reading::number(result(LOOPBACK)),
            (_, Some(back), Some(device)) if strict && back != device.index => Reading::number(0),
            (_, Some(back), Some(_)) => Reading::number(result(back)),
            _ => Reading::open(4, None),
        }
    }
}
