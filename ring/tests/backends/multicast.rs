//! What rings promise for multicast groups, on every backend.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use warmwire_harness::SERVER_V4;
use warmwire_ring::Backend;
use warmwire_ring::DatagramRule::{Group, Port};

use crate::datagram::{Datagram, kernel_socket, next_payload};
use crate::rig::Family::{self, V4, V6};
use crate::rig::{FAR_MAC, Link, NEAR_MAC};
use crate::segment::{Segment, noise};
use crate::udp::{set_segment_size, to_port};
use crate::wire::Wire;

on_each_backend!(every_ring_and_the_kernel_get_each_datagram_of_a_group_once);

mod a_thousand_groups_fit {
    use warmwire_ring::Backend;

    #[test]
    fn packet() {
        super::a_thousand_groups_fit(Backend::Packet);
    }

    #[test]
    #[cfg(feature = "verbs")]
    fn verbs() {
        super::a_thousand_groups_fit(Backend::Verbs);
    }

    #[cfg(feature = "verbs")]
    warmwire_harness::on_each_connectx!(@ || super::a_thousand_groups_fit(Backend::Verbs));
}

pub fn group(family: Family, n: u32) -> IpAddr {
    match family {
        V4 => Ipv4Addr::new(233, 252, 0, n.try_into().unwrap()).into(),
        V6 => Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0xdb8, (n >> 16) as u16, n as u16).into(),
    }
}

pub fn to_group(group: IpAddr, port: u16) -> Datagram {
    let family = if group.is_ipv4() { V4 } else { V6 };
    Datagram::new(family.far(5000), (group, port).into(), b"tick")
}

pub fn member(link: &Link, to: SocketAddr) -> UdpSocket {
    let socket = kernel_socket(&link.near, to);
    match to.ip() {
        IpAddr::V4(group) => socket.join_multicast_v4(&group, &SERVER_V4),
        IpAddr::V6(group) => socket.join_multicast_v6(&group, link.interface().index),
    }
    .unwrap();
    socket
}

fn every_ring_and_the_kernel_get_each_datagram_of_a_group_once(backend: Backend) {
    let link = Link::new();
    let (wire, mut first) = (Wire::new(&link.far), link.open(backend));
    let groups = Family::BOTH.map(|family| Group {
        group: group(family, 200),
    });
    let mut lanes = Vec::new();
    if backend == Backend::Xdp {
        let rules = [Port { local: V4.near(53) }, groups[0]];
        let error = first
            .steering
            .add_datagrams(&rules)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("multicast group") && error.contains("WARMWIRE_BACKEND"),
            "{error}"
        );
        first.probe(&wire, [(to_port(V4, 53), false)]);
    } else {
        lanes = vec![first, link.open(backend)];
    }
    for lane in &mut lanes {
        lane.steering.add_datagrams(&groups).unwrap();
    }
    for family in Family::BOTH {
        let (tick, other_port) = (
            to_group(group(family, 200), 53),
            to_group(group(family, 200), 54),
        );
        let to = tick.destination;
        let (own, peer) = (member(&link, to), kernel_socket(&link.far, tick.source));

        // None of these: what the interface sends, another group, TCP and a VLAN's.
        let good = tick.inbound();
        if let Some(lane) = lanes.first_mut() {
            let sent = Datagram::new(family.near(53), to, b"own");
            lane.send_datagram(&sent);
            assert_eq!(wire.receive_as(|frame| Datagram::parse(frame, true)), sent);
        }
        wire.send_frame(&to_group(group(family, 201), 53).inbound());
        let (tcp, _) = Segment::new(tick.source, to, b"").frame(FAR_MAC, NEAR_MAC, true);
        wire.send_frame(&[&good[..6], &tcp[6..]].concat());
        wire.send_frame(&[&good[..12], &[0x81, 0, 0, 5], &good[12..]].concat());
        if backend == Backend::Verbs {
            // As a card loops it back.
            wire.send_frame(&other_port.frame(NEAR_MAC, NEAR_MAC, true));
        }

        let long = noise(4000);
        peer.send_to(b"tick", to).unwrap();
        peer.send_to(b"tick", other_port.destination).unwrap();
        peer.send_to(&long, to).unwrap();
        set_segment_size(&peer, 4);
        peer.send_to(b"ticktick", to).unwrap();
        for payload in [b"tick", &long[..], b"tick", b"tick"] {
            assert!(next_payload(&own) == payload);
        }
        for lane in &mut lanes {
            assert_eq!(lane.receive_datagram(), tick);
            assert_eq!(lane.receive_datagram(), other_port);
            let headers = if to.is_ipv4() { 34 } else { 62 };
            let pieces = [(); 3].map(|()| lane.receive_frame().0.split_off(headers));
            assert!(pieces.concat()[8..] == long);
            assert_eq!(lane.receive_datagram(), tick);
            assert_eq!(lane.receive_datagram(), tick);
        }
        own.set_nonblocking(true).unwrap();
        assert!(own.recv(&mut []).is_err());
    }
    if let [first, second] = &mut lanes[..] {
        first.steering.remove_datagrams(&groups);
        let ticks = Family::BOTH.map(|family| to_group(group(family, 200), 53));
        first.probe(&wire, ticks.clone().map(|tick| (tick, false)));
        assert_eq!([(); 2].map(|()| second.receive_datagram()), ticks);
        assert_eq!(second.ring.counters().receive_drops, 0);
    }
}

/// Neighbours, and others so scattered that no prefix holds two.
pub fn thousand_groups() -> Vec<IpAddr> {
    let neighbours = (0..250).flat_map(|n| Family::BOTH.map(|family| group(family, n)));
    neighbours
        .chain((1..=500).map(|n| group(V6, n << 20)))
        .collect()
}

fn a_thousand_groups_fit(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    let groups = thousand_groups();
    let rules: Vec<_> = groups.iter().map(|&group| Group { group }).collect();
    for rule in &rules {
        lane.steering.add_datagrams(&[*rule]).unwrap();
    }
    let sample = || groups.iter().step_by(7).map(|&group| to_group(group, 53));
    lane.probe(&wire, sample().map(|tick| (tick, true)));
    lane.probe(
        &wire,
        Family::BOTH.map(|family| (to_port(family, 53), false)),
    );
    lane.steering.remove_datagrams(&rules[1..]);
    lane.probe(
        &wire,
        sample().map(|tick| (tick.clone(), tick.destination.ip() == groups[0])),
    );
}
