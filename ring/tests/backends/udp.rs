//! What rings promise for unicast UDP, on every backend.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use smoltcp::wire::Ipv4Packet;
use warmwire_harness::{SERVER_V4, SERVER_V6};
use warmwire_ring::DatagramRule::{Flow, Group, Port};
use warmwire_ring::{Backend, SteerError};

use crate::datagram::{Datagram, kernel_socket, next_payload};
use crate::rig::Family::{self, V4, V6};
use crate::rig::{FAR_MAC, Lane, Link, PORT};
use crate::segment::noise;
use crate::steering::probe;
use crate::wire::Wire;

on_each_backend!(
    rules_take_exactly_the_datagrams_that_they_describe,
    datagrams_leave_with_their_checksums_and_damaged_ones_are_not_called_verified,
    a_kernels_datagrams_arrive_one_by_one_even_if_sent_as_one_frame,
    every_fragment_reaches_the_kernel_or_else_the_caller,
    hundreds_of_ports_are_steered_exactly,
);

pub fn to_port(family: Family, port: u16) -> Datagram {
    Datagram::new(family.far(5000), family.near(port), b"datagram")
}

fn rules_take_exactly_the_datagrams_that_they_describe(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    for (family, other) in [(V4, "203.0.113.9"), (V6, "2001:db8:1::9")] {
        let other: IpAddr = other.parse().unwrap();
        let (local, remote) = (family.near(53), family.far(5000));
        let rules = [
            Port { local },
            Flow {
                local: family.near(54),
                remote,
            },
        ];
        lane.steering.add_datagrams(&rules).unwrap();
        lane.steering.add_datagrams(&rules[..1]).unwrap();
        let between = |source, destination| Datagram::new(source, destination, b"");
        lane.probe(
            &wire,
            [
                (between(remote, local), true),
                (between((other, 1).into(), local), true),
                (between(remote, (other, 53).into()), false),
                (between(remote, family.near(54)), true),
                (between(family.far(5001), family.near(54)), false),
                (between((other, 5000).into(), family.near(54)), false),
                (between(remote, family.near(55)), false),
                // It has a rule for TCP.
                (between(remote, family.near(PORT)), false),
            ],
        );
        probe(
            &mut lane,
            &wire,
            [53, 54].map(|port| (family.inbound(port, b""), false)),
        );

        let good = to_port(family, 53).inbound();
        wire.send_frame(&[&[2, 0, 0, 0, 0, 3], &good[6..]].concat());
        wire.send_frame(&[&[0xff; 6], &good[6..]].concat());
        wire.send_frame(&[&good[..12], &[0x81, 0, 0, 5], &good[12..]].concat());
        Wire::new(&link.near).send_frame(&good);
        lane.expect_nothing_more(&wire);
        if matches!(family, V4) {
            let mut with_options = [&good[..34], &[1; 4], &good[34..]].concat();
            with_options[14] += 1;
            with_options[17] += 4;
            Ipv4Packet::new_unchecked(&mut with_options[14..]).fill_checksum();
            wire.send_frame(&with_options);
            assert_eq!(lane.receive_datagram(), to_port(V4, 53));
        }

        // The port was added twice.
        for wanted in [true, false] {
            lane.steering.remove_datagrams(&rules);
            lane.probe(
                &wire,
                [(to_port(family, 53), wanted), (to_port(family, 54), false)],
            );
        }
    }

    let port = |local: &str| Port {
        local: local.parse().unwrap(),
    };
    for invalid in [
        port("0.0.0.0:53"),
        port("255.255.255.255:53"),
        port("233.252.0.1:53"),
        port("[::ffff:198.51.100.9]:53"),
        Flow {
            local: V4.near(53),
            remote: V6.far(53),
        },
        Group {
            group: V6.near(0).ip(),
        },
    ] {
        let result = (lane.steering).add_datagrams(&[Port { local: V4.near(53) }, invalid]);
        assert!(
            matches!(result, Err(SteerError::Invalid(_))),
            "{invalid:?}: {result:?}"
        );
    }
    lane.probe(&wire, [(to_port(V4, 53), false)]);
}

fn datagrams_leave_with_their_checksums_and_damaged_ones_are_not_called_verified(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    for family in Family::BOTH {
        let local = family.near(53);
        let outbound = |payload: &[u8]| Datagram::new(local, family.far(5000), payload);
        // With its own checksum as payload, a datagram's comes to zero, which is sent as all ones.
        let probe = outbound(&[0; 2]);
        let own_checksum = probe.inbound()[probe.udp_offset() + 6..][..2].to_vec();
        let longest = 1514 - probe.udp_offset() - 8;
        for payload in [noise(0), noise(1), noise(64), noise(longest), own_checksum] {
            for send in [Lane::send_datagram, Lane::send_datagram_at_once] {
                send(&mut lane, &outbound(&payload));
                let seen = wire.receive_as(|frame| Datagram::parse(frame, false));
                assert_eq!(seen, outbound(&payload));
            }
        }
        lane.exchange(&wire, b"TCP in between");

        lane.steering.add_datagrams(&[Port { local }]).unwrap();
        let mut damaged = to_port(family, 53).inbound();
        *damaged.last_mut().unwrap() ^= 1;
        wire.send_frame(&damaged);
        let (frame, is_verified) = lane.receive_frame();
        assert!(frame.starts_with(&damaged) && !is_verified);
    }
}

/// Has the kernel send what it is given as datagrams of `size` bytes, in one frame if it can.
pub fn set_segment_size(socket: &UdpSocket, size: usize) {
    let (fd, size) = (socket.as_raw_fd(), size as libc::c_int);
    // SAFETY: the value is as long as stated.
    let status = unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            (&raw const size).cast(),
            4,
        )
    };
    assert_eq!(status, 0);
}

/// On veth the kernel leaves checksums unfinished, and long frames uncut.
fn a_kernels_datagrams_arrive_one_by_one_even_if_sent_as_one_frame(backend: Backend) {
    let link = Link::new();
    let mut lane = link.open(backend);
    if lane.ring.loses_merged_datagrams() {
        return warmwire_harness::skip("needs Linux 6.2");
    }
    for family in Family::BOTH {
        let (local, remote) = (family.near(53), family.far(5000));
        let peer = kernel_socket(&link.far, remote);
        lane.steering.add_datagrams(&[Port { local }]).unwrap();
        for (len, size) in [(1, 1400), (1400, 1400), (10, 1), (301, 100), (60_000, 1399)] {
            let bytes = noise(len);
            set_segment_size(&peer, size);
            peer.send_to(&bytes, local).unwrap();
            for payload in bytes.chunks(size) {
                assert_eq!(
                    lane.receive_datagram(),
                    Datagram::new(remote, local, payload)
                );
                // It gives buffers back, which must not be those of the datagrams to come.
                lane.ring.arm();
            }
        }
        lane.send_datagram(&Datagram::new(local, remote, b"answer"));
        assert_eq!(next_payload(&peer), b"answer");
    }
    assert_eq!(
        lane.ring.counters().received_frames,
        2 * (1 + 1 + 10 + 4 + 43)
    );
}

fn every_fragment_reaches_the_kernel_or_else_the_caller(backend: Backend) {
    let link = Link::new();
    let mut lane = link.open(backend);
    for (family, address) in [(V4, IpAddr::from(SERVER_V4)), (V6, SERVER_V6.into())] {
        let local = SocketAddr::new(address, 53);
        let (own, peer) = (
            kernel_socket(&link.near, local),
            kernel_socket(&link.far, family.far(5000)),
        );
        lane.steering.add_datagrams(&[Port { local }]).unwrap();
        // Each later fragment starts with what would be the ports.
        let long = [5000u16, 53]
            .map(u16::to_be_bytes)
            .as_flattened()
            .repeat(1000);
        peer.send_to(&long, local).unwrap();
        // The modelled devices find no ports behind a fragment header, where a card may.
        if backend == Backend::Verbs && local.is_ipv4() {
            let (first, _) = lane.receive_frame();
            let packet = Ipv4Packet::new_checked(&first[14..]).unwrap();
            assert!(packet.more_frags() && packet.frag_offset() == 0 && first[6..12] == FAR_MAC);
            lane.steering.remove_datagrams(&[Port { local }]);
            Wire::new(&link.far).send_frame(&first);
            assert!(next_payload(&own) == long);
            lane.steering.add_datagrams(&[Port { local }]).unwrap();
        } else {
            assert!(next_payload(&own) == long);
        }

        peer.send_to(b"steered", local).unwrap();
        assert_eq!(lane.receive_datagram().payload, b"steered");
        if !lane.ring.capabilities().steals {
            assert_eq!(next_payload(&own), b"steered");
        }
        lane.steering.remove_datagrams(&[Port { local }]);
        peer.send_to(b"left", local).unwrap();
        assert_eq!(next_payload(&own), b"left");
    }
}

fn hundreds_of_ports_are_steered_exactly(backend: Backend) {
    const RULES: u16 = 400;
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    let datagram =
        |n: u16, beside| to_port(Family::BOTH[usize::from(n % 2)], 1000 + 150 * n + beside);
    let rule = |n| {
        let Datagram {
            source: remote,
            destination: local,
            ..
        } = datagram(n, 0);
        if n % 50 < 2 {
            Flow { local, remote }
        } else {
            Port { local }
        }
    };
    let rules: Vec<_> = (0..RULES).map(rule).collect();
    for rule in &rules {
        lane.steering.add_datagrams(&[*rule]).unwrap();
    }
    let sample = |held: u16| {
        let pair = move |n| [(datagram(n, 1), false), (datagram(n, 0), n < held)];
        (0..RULES).step_by(3).flat_map(pair)
    };
    lane.probe(&wire, sample(RULES));
    let stranger = Datagram {
        source: V4.far(1),
        ..datagram(350, 0)
    };
    lane.probe(&wire, [(stranger, false)]);

    // What has arrived is still delivered.
    wire.send_frame(&datagram(RULES - 1, 0).inbound());
    if backend == Backend::Packet {
        assert!(lane.fires_within(warmwire_harness::PATIENCE));
        lane.steering.remove_datagrams(&rules[380..]);
    }
    assert_eq!(lane.receive_datagram(), datagram(RULES - 1, 0));
    assert!(lane.try_receive().is_none());
    lane.steering.remove_datagrams(&rules[380..]);
    lane.probe(&wire, sample(380));
}
