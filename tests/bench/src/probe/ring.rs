//! Ping-pong on a bare ring, with frames of the size that a 64-byte message has.

use std::net::{Ipv4Addr, UdpSocket};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket, UdpPacket};
use warmwire_harness::{CLIENT_V4, SERVER_V4};
use warmwire_ring::{
    DatagramRule, Interface, Opened, Outgoing, PortRange, PortSlice, RingConfig, Rule,
};

use super::{MESSAGE, micros};
use crate::figure::{median, quantile};
use crate::plan::{GROUP, PORT};

const IP: usize = 14;
const TCP: usize = IP + 20;
const UDP: usize = TCP;
/// The header has room for timestamps.
const PAYLOAD: usize = TCP + 32;
const LAYOUT: Outgoing = Outgoing {
    len: PAYLOAD + MESSAGE,
    tcp_offset: TCP,
    header_len: PAYLOAD,
    segment_size: None,
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Role {
    /// Prints the median and the p99, in microseconds.
    Ask,
    Answer,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Traffic {
    Tcp,
    Udp,
    Multicast,
}

pub fn run(backend: &str, traffic: Traffic, role: Role, verbs_library: Option<PathBuf>) {
    let (here, there) = if role == Role::Ask {
        (CLIENT_V4, SERVER_V4)
    } else {
        (SERVER_V4, CLIENT_V4)
    };
    // SAFETY: the name is a C string.
    let index = unsafe { libc::if_nametoindex(c"eth0".as_ptr()) };
    let interface = Interface {
        index,
        name: "eth0".into(),
        mac: mac(here),
        mtu: 1500,
    };
    let backend = Some(serde_json::from_value(backend.into()).expect("a backend"));
    let config = RingConfig {
        backend,
        verbs_library,
        ..RingConfig::default()
    };
    let Opened {
        mut ring,
        mut steering,
        ..
    } = warmwire_ring::open(&interface, config).unwrap_or_else(|error| panic!("{error}"));
    let rule = Rule::Ports {
        address: here.into(),
        local: PortRange::single(PORT),
        remote: PortSlice::ALL,
    };
    let added = match traffic {
        Traffic::Tcp => steering.add(&[rule]),
        Traffic::Udp => steering.add_datagrams(&[DatagramRule::Port {
            local: (here, PORT).into(),
        }]),
        Traffic::Multicast => steering.add_datagrams(&[DatagramRule::Group {
            group: GROUP.into(),
        }]),
    };
    added.expect("a rule");
    // As under the library, the kernel is a member too, and finds no socket for its copy.
    let member = UdpSocket::bind((here, 0)).expect("bind");
    let frame = match traffic {
        Traffic::Tcp => segment(here, there),
        Traffic::Udp => datagram(here, there),
        Traffic::Multicast => {
            member.join_multicast_v4(&GROUP, &here).expect("join");
            datagram(here, GROUP)
        }
    };
    let mut turn = |send: bool| {
        if send {
            ring.reserve().expect("room")[..frame.len()].copy_from_slice(&frame);
            match traffic {
                Traffic::Tcp => ring.commit(LAYOUT),
                _ => ring.commit_datagram(frame.len(), UDP),
            }
            ring.flush();
        }
        while ring.receive().is_none() {}
    };
    if role == Role::Answer {
        println!("ready");
        turn(false);
        loop {
            turn(true);
        }
    }
    let (start, mut times) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_millis(600) {
        times.push(micros(|| turn(true)));
    }
    println!("{} {}", median(&times), quantile(&times, 0.99));
}

fn mac(address: Ipv4Addr) -> [u8; 6] {
    match address.octets() {
        [_, b, c, d] if address.is_multicast() => [1, 0, 0x5e, b & 0x7f, c, d],
        [.., last] => [2, 0, 0, 0, 0, last],
    }
}

fn frame(from: Ipv4Addr, to: Ipv4Addr, protocol: IpProtocol, len: usize) -> Vec<u8> {
    let mut frame = [&mac(to)[..], &mac(from), &[8, 0]].concat();
    frame.resize(len, 0);
    let header = Ipv4Repr {
        src_addr: from,
        dst_addr: to,
        next_header: protocol,
        payload_len: len - TCP,
        hop_limit: 64,
    };
    header.emit(
        &mut Ipv4Packet::new_unchecked(&mut frame[IP..]),
        &ChecksumCapabilities::default(),
    );
    frame
}

fn datagram(from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
    const LEN: usize = 8 + MESSAGE;
    let mut frame = frame(from, to, IpProtocol::Udp, UDP + LEN);
    let mut datagram = UdpPacket::new_unchecked(&mut frame[UDP..]);
    datagram.set_src_port(PORT);
    datagram.set_dst_port(PORT);
    datagram.set_len(LEN as u16);
    frame
}

fn segment(from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
    let mut frame = frame(from, to, IpProtocol::Tcp, LAYOUT.len);
    let mut segment = TcpPacket::new_unchecked(&mut frame[TCP..]);
    segment.set_src_port(PORT);
    segment.set_dst_port(PORT);
    segment.set_header_len((PAYLOAD - TCP) as u8);
    segment.set_ack(true);
    frame
}
