//! What is particular to the `packet` backend.

use rustix::net::{AddressFamily, SocketType, socket, sockopt};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use warmwire_harness::wait_until;
use warmwire_ring::Backend::Packet;
use warmwire_ring::DatagramRule::{Group, Port};
use warmwire_ring::{
    Diversion, Interface, RingConfig, Rule, SteerError, Steering, open, open_or_divert,
};

use crate::datagram::Datagram;
use crate::multicast::{group, thousand_groups, to_group};
use crate::rig::Family::{self, V4};
use crate::rig::{Lane, Link, PORT, config};
use crate::segment::{Segment, noise};
use crate::steering::{probe, stranger};
use crate::udp::to_port;

/// Affects only the calling thread.
pub fn drop_capabilities(dropped: CapabilitySet) {
    let mut sets = capabilities(None).unwrap();
    sets.effective -= dropped;
    set_capabilities(None, sets).unwrap();
}

#[test]
fn without_privilege_the_error_gives_cause_and_cure_and_a_given_socket_works() {
    let link = Link::new();
    let (wire, interface) = (link.wire(), link.interface());
    let opened = link.near.enter(|| {
        let given = socket(AddressFamily::PACKET, SocketType::RAW, None).ok();
        drop_capabilities(CapabilitySet::all());
        assert_eq!(
            open(&interface, config(Packet)).err().unwrap().to_string(),
            "packet backend on eth0: cannot open a packet socket: Operation not permitted \
             (os error 1); run as root or with CAP_NET_RAW"
        );
        open(
            &interface,
            RingConfig {
                packet_socket: given,
                ..config(Packet)
            },
        )
        .unwrap()
    });
    Lane::new(opened).exchange(&wire, b"unprivileged");
}

#[test]
fn a_missing_interface_is_named() {
    let link = Link::new();
    for index in [0, 999] {
        let interface = Interface {
            index,
            name: "gone\n".into(),
            ..link.interface()
        };
        let error = link
            .near
            .enter(|| open(&interface, config(Packet)))
            .err()
            .unwrap()
            .to_string();
        assert!(
            error.starts_with("packet backend on gone\\n:") && error.contains("ip link"),
            "{error}"
        );
    }
}

#[test]
fn long_frames_stay_in_step_with_short_ones_when_the_socket_buffer_overflows() {
    const PAIRS: u32 = 600;
    let link = Link::with_mtu(65_000);
    let (wire, mut lane) = (link.wire(), link.open(Packet));
    let (mut long, mut short) = (V4.inbound(PORT, &noise(60_000)), V4.inbound(PORT, b"short"));
    for n in 0..PAIRS {
        (long.sequence, short.sequence) = (n, n);
        wire.send(&long);
        wire.send(&short);
    }
    // This leaves an error that the socket reports ahead of its queue.
    link.near.sh("ip link set eth0 down");
    let mut long_ones = 0;
    for n in 0..PAIRS {
        let mut segment = lane.receive();
        if segment.payload == long.payload {
            assert_eq!(segment.sequence, n);
            long_ones += 1;
            segment = lane.receive();
        }
        assert_eq!((segment.sequence, &segment.payload), (n, &short.payload));
    }
    assert!((3..PAIRS).contains(&long_ones), "{long_ones}");
    assert_eq!(
        lane.ring.counters().receive_drops,
        u64::from(PAIRS - long_ones)
    );
}

#[test]
fn a_congested_interface_holds_frames_back_and_loses_none() {
    let link = Link::with_mtu(65_000);
    let mut lane = link.open(Packet);
    let shape = |rate| {
        link.near.sh(&format!(
            "tc qdisc replace dev eth0 root tbf rate {rate} burst 128k limit 100m"
        ))
    };
    shape("100kbit");
    let segment = V4.outbound(&noise(60_000));
    while lane.ring.reserve().is_some() {
        assert!(
            lane.ring.counters().sent_frames < 1000,
            "the ring never filled"
        );
        lane.send(&segment);
    }
    assert!(lane.ring.has_unsent());
    shape("10gbit");
    wait_until("every frame has left", || {
        lane.ring.maintain().unwrap();
        let statistics = link.near.sh("tc -s qdisc show dev eth0");
        let bytes: u64 = statistics
            .split_whitespace()
            .skip_while(|word| *word != "Sent")
            .nth(1)
            .unwrap()
            .parse()
            .unwrap();
        bytes >= lane.ring.counters().sent_bytes
    });
    assert!(!lane.ring.has_unsent());
    assert_eq!(lane.ring.counters().send_drops, 0);
}

#[test]
fn a_gathered_frame_that_must_wait_keeps_its_payload() {
    let link = Link::with_mtu(65_000);
    let wire = link.wire();
    let given = socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
    let copy = given.try_clone().unwrap();
    let mut lane = Lane::new(
        link.try_open(RingConfig {
            packet_socket: Some(given),
            ..config(Packet)
        })
        .unwrap(),
    );
    // So few frames wait that the far end has room for them all.
    sockopt::set_socket_send_buffer_size(&copy, 0).unwrap();
    let shape = |rate| {
        link.near.sh(&format!(
            "tc qdisc replace dev eth0 root tbf rate {rate} burst 64k limit 1m"
        ))
    };
    shape("8bit");
    let numbered = |n: u8| V4.outbound(&[n; 30_000]);
    let mut sent = 0;
    while lane.ring.reserve().is_some() {
        sent += 1;
        lane.commit_gathered(&numbered(sent), None, 4096);
    }
    assert!(lane.ring.has_unsent());
    shape("10gbit");
    sockopt::set_socket_send_buffer_size(&copy, 1 << 20).unwrap();
    wait_until("every frame has left", || {
        lane.ring.flush();
        !lane.ring.has_unsent()
    });
    (1..=sent).for_each(|n| assert_eq!(wire.receive(), numbered(n)));
}

#[test]
fn a_full_filter_refuses_more_and_keeps_what_it_has() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Packet));
    lane.steering
        .add(
            &(1000..1900)
                .step_by(2)
                .map(|port| V4.port(port))
                .collect::<Vec<_>>(),
        )
        .unwrap();
    let too_many: Vec<_> = (10_000..14_000).map(|port| V4.port(port)).collect();
    let error = lane.steering.add(&too_many).unwrap_err();
    assert!(
        matches!(error, SteerError::Full { held: 452, .. }),
        "{error}"
    );
    probe(&mut lane, &wire, [(V4.inbound(10_000, b""), false)]);
    probe(
        &mut lane,
        &wire,
        (1000..1900).map(|port| (V4.inbound(port, b""), port % 2 == 0)),
    );
}

#[test]
fn udp_gives_up_its_room_in_the_filter_to_tcp() {
    // With these, the filter has room for only about a hundred more instructions.
    let tcp: Vec<_> = (10_000..13_810).map(|port| V4.port(port)).collect();
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Packet));
    let groups = thousand_groups();
    let ports = (0..1000).map(|n| Port {
        local: V4.near(2 * n),
    });
    let rules = ports.chain(groups.iter().map(|&group| Group { group }));
    lane.steering
        .add_datagrams(&rules.collect::<Vec<_>>())
        .unwrap();
    lane.steering.add(&tcp).unwrap();
    probe(
        &mut lane,
        &wire,
        [13_809, 13_810].map(|port| (V4.inbound(port, b""), port < 13_810)),
    );
    lane.probe(
        &wire,
        (0..1990)
            .step_by(37)
            .map(|port| (to_port(V4, port + 2), port % 2 == 0)),
    );
    lane.probe(
        &wire,
        groups
            .iter()
            .step_by(37)
            .map(|&group| (to_group(group, 53), true)),
    );
}

#[test]
fn a_groups_datagram_may_come_to_this_stations_own_address_or_behind_options() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Packet));
    let group = thousand_groups()[1];
    lane.steering.add_datagrams(&[Group { group }]).unwrap();
    let good = to_group(group, 53).inbound();
    let to_station = |last: u8| [&[2, 0, 0, 0, 0, last], &good[6..]].concat();
    let behind_options = |protocol: u8| {
        let mut frame = [&good[..54], &[protocol, 0, 1, 4, 0, 0, 0, 0], &good[54..]].concat();
        (frame[19], frame[20]) = (frame[19] + 8, 0);
        frame
    };
    for (unwanted, wanted) in [
        (to_station(3), to_station(2)),
        (behind_options(58), behind_options(17)),
    ] {
        wire.send_frame(&unwanted);
        wire.send_frame(&wanted);
        assert_eq!(lane.receive_frame().0, wanted);
    }
}

#[test]
fn a_datagram_whose_tag_holds_only_a_priority_is_taken() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Packet));
    let (local, group) = (V4.near(53), thousand_groups()[0]);
    lane.steering
        .add_datagrams(&[Port { local }, Group { group }])
        .unwrap();
    for datagram in [to_port(V4, 53), to_group(group, 53)] {
        let frame = datagram.inbound();
        wire.send_frame(&[&frame[..12], &[0x81, 0, 0xa0, 0], &frame[12..]].concat());
        assert_eq!(lane.receive_datagram(), datagram);
    }
}

#[test]
fn on_an_old_kernel_a_ring_on_veth_says_that_it_loses_merged_datagrams() {
    const UNAME26: libc::c_ulong = 0x2_0000;
    let link = Link::new();
    // SAFETY: it only makes `uname` tell this thread that the kernel is 2.6.
    assert_ne!(unsafe { libc::personality(UNAME26) }, -1);
    assert!(link.open(Packet).ring.loses_merged_datagrams());
    // A driver that is not among those which pass a kernel's frames on.
    let (index, name) = (1, "lo".into());
    let other = open(
        &Interface {
            index,
            name,
            ..link.interface()
        },
        config(Packet),
    );
    assert!(!other.unwrap().ring.loses_merged_datagrams());
}

#[test]
fn a_diverted_ring_takes_datagrams_and_multicast() {
    struct Elsewhere;
    impl Steering for Elsewhere {
        fn add(&mut self, _: &[Rule]) -> Result<(), SteerError> {
            Ok(())
        }
        fn remove(&mut self, _: &[Rule]) {}
    }
    let link = Link::new();
    let (wire, ether_type) = (link.wire(), *Diversion::TYPES.start());
    link.near.sh(&format!(
        "nft 'add table netdev test
              add chain netdev test in {{ type filter hook ingress device eth0 priority 0; }}
              add rule netdev test in meta l4proto udp @ll,96,16 set {ether_type} fwd to lo'"
    ));
    let divert = || {
        Some(Diversion {
            ether_type,
            steering: Box::new(Elsewhere),
        })
    };
    let mut lane =
        Lane::new(open_or_divert(&link.interface(), config(Packet), true, &divert).unwrap());
    for family in Family::BOTH {
        for datagram in [to_port(family, 53), to_group(group(family, 1), 53)] {
            wire.send_frame(&datagram.inbound());
            assert_eq!(lane.receive_datagram(), datagram);
            lane.send_datagram(&datagram);
            assert_eq!(
                wire.receive_as(|frame| Datagram::parse(frame, false)),
                datagram
            );
        }
    }
}

fn flow_of(segment: &Segment) -> Rule {
    Rule::Flow {
        local: segment.destination,
        remote: segment.source,
    }
}

#[test]
fn thousands_of_flows_are_steered_exactly() {
    let link = Link::with_mtu(9000);
    let wire = link.wire();
    let kinds: [fn(u16) -> Segment; 4] = [
        |n| Segment::new(V4.far(20_000 + n), V4.near(80), b"a server's"),
        |n| Segment::new(V4.far(80), V4.near(20_000 + n), &noise(4000)),
        |n| Segment::new(V4.far(n), V4.near(20_000 + n), b"all unlike"),
        |n| stranger(n).0,
    ];
    for segment in kinds {
        let mut lane = link.open(Packet);
        let rules: Vec<_> = (1..=3000).map(|n| flow_of(&segment(2 * n))).collect();
        for rule in &rules {
            lane.steering.add(&[*rule]).unwrap();
        }
        let sample = || (1..=6000).step_by(37);
        probe(&mut lane, &wire, sample().map(|n| (segment(n), n % 2 == 0)));
        // What has arrived is still delivered.
        wire.send(&segment(6000));
        assert!(lane.fires_within(warmwire_harness::PATIENCE));
        lane.steering.remove(&rules[1500..]);
        assert_eq!(lane.receive(), segment(6000));
        assert!(lane.try_receive().is_none());
        let is_left = |n| n % 2 == 0 && n <= 3000;
        probe(&mut lane, &wire, sample().map(|n| (segment(n), is_left(n))));
    }
}

#[test]
fn an_excluded_flow_is_left_out_of_its_port_unless_it_has_a_rule() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Packet));
    for family in Family::BOTH {
        let from = |port| Segment::new(family.far(port), family.near(80), b"");
        let flows = [1, 2, 3].map(|port| flow_of(&from(port)));
        lane.steering.add(&[family.port(80)]).unwrap();
        assert!(lane.steering.exclude(&flows));
        // Not even woken.
        wire.send(&from(1));
        lane.ring.arm();
        assert!(!lane.fires_within(std::time::Duration::from_millis(20)));
        lane.steering.add(&flows[1..2]).unwrap();
        lane.steering.include(&flows[2..]);
        probe(&mut lane, &wire, (1..5).map(|port| (from(port), port > 1)));

        let too_many: Vec<_> = (100..5000).map(|port| flow_of(&from(port))).collect();
        assert!(!lane.steering.exclude(&too_many));
        probe(&mut lane, &wire, [(from(1), false), (from(100), true)]);
        // So many rules that they share the port's place in the filter.
        lane.steering.add(&too_many).unwrap();
        lane.steering.add(&flows[..1]).unwrap();
        probe(&mut lane, &wire, [(from(1), true)]);
        lane.steering.remove(&too_many);
    }
}

#[test]
fn a_rehearsal_sends_nothing() {
    let link = Link::new();
    let mut lane = link.open(Packet);
    let sent = || link.near.sh("ip -s -j link show eth0");
    let errors_and_frames = |text: String| {
        let links: serde_json::Value = serde_json::from_str(&text).unwrap();
        let sent = &links[0]["stats64"]["tx"];
        ["errors", "dropped", "packets"].map(|name| sent[name].as_u64().unwrap())
    };
    let before = errors_and_frames(sent());
    (0..1000).for_each(|_| lane.ring.rehearse());
    let after = errors_and_frames(sent());
    assert_eq!(after[..2], before[..2]);
    // The kernel sends a few of its own, for IPv6.
    assert!(after[2] - before[2] < 20, "{before:?} became {after:?}");
}
