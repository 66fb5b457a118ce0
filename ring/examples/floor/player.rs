//! One end of the exchange.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SocketType};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::json;
use smoltcp::wire::{
    EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket, UdpPacket,
};
use warmwire_ring::{
    Backend, DatagramRule, Interface, Outgoing, PortRange, PortSlice, Ring, RingConfig, Rule,
};

/// A name that only the test hosts have.
pub const INTERFACE: &str = "floor0";
const PORT: u16 = 7000;
const WARM_UP: usize = 5000;
/// A 64-byte message behind a TCP header with timestamps.
const LAYOUT: Outgoing = Outgoing {
    len: 130,
    tcp_offset: 34,
    header_len: 66,
    segment_size: None,
};

const UDP_HEADER: usize = 8;
const MESSAGE: [u8; 64] = [0; 64];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Tcp,
    Udp,
    Multicast,
}

impl Traffic {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Tcp, Self::Udp, Self::Multicast]
            .into_iter()
            .find(|traffic| traffic.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Multicast => "multicast",
        }
    }

    fn header_len(self) -> usize {
        match self {
            Self::Tcp => LAYOUT.header_len,
            _ => LAYOUT.tcp_offset + UDP_HEADER,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Role {
    Ping = 1,
    Echo = 2,
}

impl Role {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Ping, Self::Echo]
            .into_iter()
            .find(|role| role.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ping => "--ping",
            Self::Echo => "--echo",
        }
    }

    pub fn mac(self) -> [u8; 6] {
        [2, 0, 0, 0, 0, self as u8]
    }

    /// No kernel has this address, so none answers.
    fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(198, 51, 100, self as u8)
    }

    fn group(self) -> Ipv4Addr {
        Ipv4Addr::new(233, 252, 0, self as u8)
    }
}

/// Prints one line: the echo when it is ready, and the other when it is done.
pub fn play(role: Role, backend: Backend, traffic: Traffic, round_trips: usize) {
    pin(role as usize - 1);
    let socket = net::socket(AddressFamily::UNIX, SocketType::DGRAM, None).expect("a socket");
    let index = net::netdevice::name_to_index(socket, INTERFACE).expect("a test host's interface");
    let interface = Interface {
        index,
        name: INTERFACE.into(),
        mac: role.mac(),
        mtu: 1500,
    };
    let program = std::env::current_exe().expect("this program's path");
    let config = RingConfig {
        backend: Some(backend),
        verbs_library: Some(program.with_file_name("../deps/libsoftverbs.so")),
        ..RingConfig::default()
    };
    let start = Instant::now();
    let mut opened = warmwire_ring::open(&interface, config).unwrap_or_else(|why| panic!("{why}"));
    let open = start.elapsed();
    let (steering, address) = (&mut opened.steering, role.address().into());
    match traffic {
        Traffic::Tcp => steering.add(&[Rule::Ports {
            address,
            local: PortRange::single(PORT),
            remote: PortSlice::ALL,
        }]),
        Traffic::Udp => steering.add_datagrams(&[DatagramRule::Port {
            local: (address, PORT).into(),
        }]),
        Traffic::Multicast => steering.add_datagrams(&[DatagramRule::Group {
            group: role.group().into(),
        }]),
    }
    .expect("a rule");
    let first_rule = start.elapsed() - open;
    let ring = &mut *opened.ring;
    match role {
        Role::Echo => {
            println!("{{}}");
            let frame = frame(role, Role::Ping, traffic);
            for _ in 0..WARM_UP + round_trips {
                receive(ring, traffic);
                send(ring, &frame, traffic);
            }
        }
        Role::Ping => {
            let frame = frame(role, Role::Echo, traffic);
            let round_trip = |_| {
                let start = Instant::now();
                send(ring, &frame, traffic);
                receive(ring, traffic);
                start.elapsed()
            };
            let mut times = (0..WARM_UP + round_trips)
                .map(round_trip)
                .collect::<Vec<_>>()
                .split_off(WARM_UP);
            times.sort_unstable();
            let quantile =
                |per_mille: usize| times[times.len() * per_mille / 1000].as_nanos() as f64 / 1e3;
            let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
            let report = json!({
                "round_trips": round_trips,
                "round_trip_us": { "min": quantile(0), "median": quantile(500), "p99": quantile(990), "p999": quantile(999) },
                "open_ms": milliseconds(open),
                "first_rule_ms": milliseconds(first_rule),
            });
            println!("{report}");
        }
    }
    // As in a preloaded program, the ring ends with the process.
    std::mem::forget(opened);
}

fn send(ring: &mut dyn Ring, frame: &[u8], traffic: Traffic) {
    ring.reserve().expect("room for one frame")[..frame.len()].copy_from_slice(frame);
    match traffic {
        Traffic::Tcp => ring.commit(LAYOUT),
        _ => ring.commit_datagram(frame.len(), LAYOUT.tcp_offset),
    }
    ring.flush();
}

/// Reads the message, which is part of the floor: its cache lines come from the other processor.
fn receive(ring: &mut dyn Ring, traffic: Traffic) {
    loop {
        if let Some(received) = ring.receive() {
            return assert!(received.frame[traffic.header_len()..] == MESSAGE);
        }
        std::hint::spin_loop();
    }
}

fn frame(from: Role, to: Role, traffic: Traffic) -> Vec<u8> {
    let len = traffic.header_len() + MESSAGE.len();
    let (mac, address) = match traffic {
        Traffic::Multicast => ([1, 0, 0x5e, 0x7c, 0, to as u8], to.group()),
        _ => (to.mac(), to.address()),
    };
    let mut bytes = vec![0; len];
    let mut ethernet = EthernetFrame::new_unchecked(&mut bytes[..]);
    ethernet.set_src_addr(smoltcp::wire::EthernetAddress(from.mac()));
    ethernet.set_dst_addr(smoltcp::wire::EthernetAddress(mac));
    ethernet.set_ethertype(EthernetProtocol::Ipv4);
    let mut ip = Ipv4Packet::new_unchecked(ethernet.payload_mut());
    ip.set_version(4);
    ip.set_header_len(20);
    ip.set_total_len(len as u16 - 14);
    ip.set_hop_limit(64);
    ip.set_next_header(match traffic {
        Traffic::Tcp => IpProtocol::Tcp,
        _ => IpProtocol::Udp,
    });
    ip.set_src_addr(from.address());
    ip.set_dst_addr(address);
    ip.fill_checksum();
    if traffic != Traffic::Tcp {
        let mut udp = UdpPacket::new_unchecked(ip.payload_mut());
        udp.set_src_port(PORT);
        udp.set_dst_port(PORT);
        udp.set_len((UDP_HEADER + MESSAGE.len()) as u16);
        return bytes;
    }
    let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
    tcp.set_src_port(PORT);
    tcp.set_dst_port(PORT);
    tcp.set_header_len((LAYOUT.header_len - LAYOUT.tcp_offset) as u8);
    bytes
}

fn pin(nth: usize) {
    let allowed = sched_getaffinity(None).expect("this process's processors");
    let processor = (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .nth(nth);
    let mut only = CpuSet::new();
    only.set(processor.expect("two processors"));
    sched_setaffinity(None, &only).expect("pinning");
}
