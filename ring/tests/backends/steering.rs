//! What `Steering` promises, on every backend.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use warmwire_harness::{SERVER_V4, wait_until};
use warmwire_ring::{Backend, PortRange, PortSlice, Rule, SteerError};

use crate::rig::Family::{V4, V6};
use crate::rig::{FAR_MAC, Lane, Link, NEAR_MAC, PORT, ports};
use crate::segment::Segment;
use crate::wire::Wire;

on_each_backend!(
    random_rules_take_exactly_the_frames_that_they_describe,
    only_plain_tcp_for_this_station_is_taken,
    a_rule_added_twice_lasts_until_it_is_removed_twice,
    one_invalid_rule_keeps_the_others_out,
    two_hundred_rules_of_the_largest_kind_fit,
    the_kernel_sees_steered_frames_unless_they_are_stolen,
);

/// Sends the segments, and checks that just the wanted ones arrive, once each.
#[track_caller]
pub fn probe(lane: &mut Lane, wire: &Wire, segments: impl IntoIterator<Item = (Segment, bool)>) {
    for (segment, wanted) in segments {
        wire.send(&segment);
        if wanted {
            assert_eq!(lane.receive(), segment);
        }
    }
    lane.expect_nothing_more(wire);
}

fn describes(rule: &Rule, segment: &Segment) -> bool {
    match *rule {
        Rule::Ports {
            address,
            local,
            remote,
        } => {
            segment.destination.ip() == address
                && local.contains(segment.destination.port())
                && remote.contains(segment.source.port())
        }
        Rule::Flow { local, remote } => (local, remote) == (segment.destination, segment.source),
    }
}

/// One of a few segments, whose addresses differ in each word.
fn random_segment(random: &mut fastrand::Rng) -> Segment {
    let addresses: &[&str] = if random.bool() {
        &["198.51.100.9", "203.0.113.9"]
    } else {
        &[
            "2001:db8::9",
            "2001:db8:1::9",
            "2001:db8::1:0:9",
            "2001:db8::a",
        ]
    };
    let mut end = |ports| {
        SocketAddr::new(
            random.choice(addresses).unwrap().parse().unwrap(),
            random.u16(ports),
        )
    };
    Segment::new(end(33_020..33_028), end(40_956..40_964), b"")
}

pub fn random_rules_take_exactly_the_frames_that_they_describe(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    let random = &mut fastrand::Rng::with_seed(1);
    let mut rules = Vec::new();
    for _ in 0..40 {
        let mut segments: Vec<_> = (0..60).map(|_| random_segment(random)).collect();
        let [a, b] = [&segments[0], &segments[1]];
        let len = 1 << random.choice([0, 1, 8]).unwrap();
        let mask = random.choice([0, 1, 0x0102]).unwrap();
        let new = [
            Rule::Flow {
                local: a.destination,
                remote: a.source,
            },
            Rule::Ports {
                address: b.destination.ip(),
                local: PortRange {
                    first: b.destination.port() & !(len - 1),
                    len: len.into(),
                },
                remote: PortSlice {
                    value: b.source.port() & mask,
                    mask,
                },
            },
        ];
        // The flow's neighbours: the same but for one port, or for the source address.
        let mut near_misses = [a.clone(), a.clone(), a.clone()];
        near_misses[0].source.set_port(a.source.port() ^ 1);
        near_misses[1]
            .destination
            .set_port(a.destination.port() ^ 1);
        near_misses[2].source.set_ip(a.destination.ip());
        segments.extend(near_misses);
        lane.steering.add(&new).unwrap();
        rules.extend(new);
        while rules.len() > 8 {
            lane.steering
                .remove(&[rules.swap_remove(random.usize(..rules.len()))]);
        }
        let wanted = |segment| rules.iter().any(|rule| describes(rule, segment));
        probe(
            &mut lane,
            &wire,
            segments
                .iter()
                .map(|segment| (segment.clone(), wanted(segment))),
        );
    }
}

pub fn only_plain_tcp_for_this_station_is_taken(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    for (family, protocol_offset) in [(V4, 23), (V6, 20)] {
        let (good, _) = family.inbound(PORT, b"no").frame(FAR_MAC, NEAR_MAC, true);
        let altered = |at: std::ops::Range<usize>, bytes: &[u8]| {
            wire.send_frame(&[&good[..at.start], bytes, &good[at.end..]].concat());
        };
        altered(0..6, &[2, 0, 0, 0, 0, 3]);
        altered(0..6, &[0xff; 6]);
        altered(12..12, &[0x81, 0, 0, 5]);
        altered(12..14, &[0x88, 0xb5]);
        altered(protocol_offset..protocol_offset + 1, &[17]);
        altered(30..good.len(), &[]);
        if matches!(family, V4) {
            altered(20..22, &[0, 1]);
            altered(20..22, &[0x20, 0]);
        }
        // What this host sends, even to the ring's own address, is not the ring's.
        Wire::new(&link.near).send_frame(&good);
    }
    lane.expect_nothing_more(&wire);

    let (mut with_options, _) = V4
        .inbound(PORT, b"after IP options")
        .frame(FAR_MAC, NEAR_MAC, true);
    with_options.splice(34..34, [1; 4]);
    with_options[14] += 1;
    with_options[17] += 4;
    smoltcp::wire::Ipv4Packet::new_unchecked(&mut with_options[14..]).fill_checksum();
    wire.send_frame(&with_options);
    assert_eq!(lane.receive().payload, b"after IP options");
}

fn a_rule_added_twice_lasts_until_it_is_removed_twice(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    lane.steering.remove(&[V4.port(80)]);
    lane.steering.add(&[V4.port(80), V4.port(80)]).unwrap();
    lane.steering.add(&[V4.port(80)]).unwrap();
    for wanted in [true, true, false] {
        lane.steering.remove(&[V4.port(80)]);
        probe(&mut lane, &wire, [(V4.inbound(80, b""), wanted)]);
    }
}

fn one_invalid_rule_keeps_the_others_out(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    let address = V4.near(0).ip();
    for invalid in [
        ports(address, 1024, 0),
        ports(address, 1024, 3),
        ports(address, 1025, 2),
        ports(address, 0, 1 << 17),
        ports(Ipv4Addr::UNSPECIFIED.into(), 80, 1),
        ports(SERVER_V4.to_ipv6_mapped().into(), 80, 1),
        Rule::Ports {
            address,
            local: PortRange::single(80),
            remote: PortSlice { value: 2, mask: 1 },
        },
        Rule::Flow {
            local: V4.near(80),
            remote: V6.far(80),
        },
    ] {
        let result = lane.steering.add(&[V4.port(80), invalid]);
        assert!(
            matches!(result, Err(SteerError::Invalid(_))),
            "{invalid:?}: {result:?}"
        );
    }
    probe(&mut lane, &wire, [(V4.inbound(80, b""), false)]);
}

/// An IPv6 segment whose source no other `n` shares.
pub fn stranger(n: u16) -> (Segment, Rule) {
    let remote = SocketAddr::new(IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 1, n]), 5000);
    (
        Segment::new(remote, V6.near(80), b""),
        Rule::Flow {
            local: V6.near(80),
            remote,
        },
    )
}

fn two_hundred_rules_of_the_largest_kind_fit(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    lane.steering
        .add(&(0..200).map(|n| stranger(n).1).collect::<Vec<_>>())
        .unwrap();
    probe(&mut lane, &wire, (0..210).map(|n| (stranger(n).0, n < 200)));
}

fn the_kernel_sees_steered_frames_unless_they_are_stolen(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    lane.steering
        .add(&[ports(SERVER_V4.into(), 80, 1)])
        .unwrap();
    let to = |port| Segment::new(V4.far(5000), (SERVER_V4, port).into(), b"");
    probe(&mut lane, &wire, [(to(80), true), (to(81), false)]);
    let expected = if lane.ring.capabilities().steals {
        1
    } else {
        2
    };
    wait_until("the kernel has its share", || {
        link.near.tcp_counters().in_segs >= expected
    });
    assert_eq!(link.near.tcp_counters().in_segs, expected);
}
