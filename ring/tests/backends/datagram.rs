//! UDP datagrams as frames, built and checked by smoltcp, and a ring's way with them.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, UdpPacket, checksum};
use warmwire_harness::{Host, PATIENCE};

use crate::rig::{FAR_MAC, Lane, NEAR_MAC};
use crate::wire::Wire;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Datagram {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub payload: Vec<u8>,
}

impl Datagram {
    pub fn new(source: SocketAddr, destination: SocketAddr, payload: &[u8]) -> Self {
        Self {
            source,
            destination,
            payload: payload.to_vec(),
        }
    }

    /// The frame as the far end sends it.
    pub fn inbound(&self) -> Vec<u8> {
        self.frame(FAR_MAC, NEAR_MAC, true)
    }

    /// A group's MAC address replaces `to`. Unless `finished`, the checksum covers only the pseudo-header.
    pub fn frame(&self, from: [u8; 6], to: [u8; 6], finished: bool) -> Vec<u8> {
        let (source, destination) = (self.source.ip().into(), self.destination.ip().into());
        let len = 8 + self.payload.len();
        let ip = IpRepr::new(source, destination, IpProtocol::Udp, len, 64);
        let (to, ether_type) = match self.destination.ip() {
            IpAddr::V4(it) if it.is_multicast() => {
                let low_bits = (it.to_bits() & 0x7f_ffff).to_be_bytes();
                ([&[1, 0, 0x5e], &low_bits[1..]].concat(), [8, 0])
            }
            IpAddr::V6(it) if it.is_multicast() => {
                ([&[0x33, 0x33], &it.octets()[12..]].concat(), [0x86, 0xdd])
            }
            IpAddr::V4(_) => (to.to_vec(), [8, 0]),
            IpAddr::V6(_) => (to.to_vec(), [0x86, 0xdd]),
        };
        let mut frame = [&to[..], &from, &ether_type].concat();
        frame.resize(self.udp_offset() + 8, 0);
        frame.extend_from_slice(&self.payload);
        ip.emit(&mut frame[14..], &ChecksumCapabilities::default());
        let mut udp = UdpPacket::new_unchecked(&mut frame[self.udp_offset()..]);
        udp.set_src_port(self.source.port());
        udp.set_dst_port(self.destination.port());
        udp.set_len(len as u16);
        if finished {
            udp.fill_checksum(&source, &destination);
        } else {
            let sum = checksum::pseudo_header(&source, &destination, IpProtocol::Udp, len as u32);
            udp.set_checksum(sum);
        }
        frame
    }

    pub fn udp_offset(&self) -> usize {
        if self.source.is_ipv4() { 34 } else { 54 }
    }

    /// `None` unless the frame is UDP. Panics on a wrong length, and on a wrong or absent checksum
    /// that is not `trusted`.
    pub fn parse(frame: &[u8], trusted: bool) -> Option<Self> {
        let (source, destination, protocol, bytes): (IpAddr, IpAddr, _, _) = match frame[12..14] {
            [8, 0] => {
                let ip = Ipv4Packet::new_checked(&frame[14..]).expect("a whole packet");
                assert!(ip.verify_checksum(), "wrong IPv4 checksum");
                (
                    ip.src_addr().into(),
                    ip.dst_addr().into(),
                    ip.next_header(),
                    ip.payload(),
                )
            }
            [0x86, 0xdd] => {
                let ip = Ipv6Packet::new_checked(&frame[14..]).expect("a whole packet");
                (
                    ip.src_addr().into(),
                    ip.dst_addr().into(),
                    ip.next_header(),
                    ip.payload(),
                )
            }
            _ => return None,
        };
        if protocol != IpProtocol::Udp {
            return None;
        }
        let udp = UdpPacket::new_checked(bytes).expect("a whole datagram");
        assert_eq!(usize::from(udp.len()), bytes.len());
        assert!(
            trusted
                || udp.checksum() != 0 && udp.verify_checksum(&source.into(), &destination.into()),
            "wrong UDP checksum"
        );
        let (source, destination) = ((source, udp.src_port()), (destination, udp.dst_port()));
        Some(Self::new(source.into(), destination.into(), udp.payload()))
    }
}

impl Lane {
    #[track_caller]
    pub fn receive_datagram(&mut self) -> Datagram {
        let (frame, trusted) = self.receive_frame();
        Datagram::parse(&frame, trusted).expect("a UDP frame")
    }

    pub fn send_datagram(&mut self, datagram: &Datagram) {
        let frame = datagram.frame(NEAR_MAC, FAR_MAC, !self.ring.capabilities().checksum);
        self.write(&frame);
        (self.ring).commit_datagram(frame.len(), datagram.udp_offset());
        self.ring.flush();
    }

    pub fn send_datagram_at_once(&mut self, datagram: &Datagram) {
        let frame = datagram.frame(NEAR_MAC, FAR_MAC, !self.ring.capabilities().checksum);
        self.write(&frame);
        (self.ring).commit_datagram_and_flush(frame.len(), datagram.udp_offset());
    }

    /// Sends the datagrams from the far end, and checks that just the wanted ones arrive, once each.
    #[track_caller]
    pub fn probe(&mut self, wire: &Wire, datagrams: impl IntoIterator<Item = (Datagram, bool)>) {
        for (datagram, wanted) in datagrams {
            wire.send_frame(&datagram.inbound());
            if wanted {
                assert_eq!(self.receive_datagram(), datagram);
            }
        }
        self.expect_nothing_more(wire);
    }
}

pub fn kernel_socket(host: &Host, address: SocketAddr) -> UdpSocket {
    let socket = host.enter(|| UdpSocket::bind(address).unwrap());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

#[track_caller]
pub fn next_payload(socket: &UdpSocket) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 16];
    let len = socket.recv(&mut bytes).expect("the kernel has a datagram");
    bytes[..len].to_vec()
}
