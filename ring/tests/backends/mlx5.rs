//! What is particular to the real mlx5 provider, on the model of a ConnectX.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::CapabilitySet;
use warmwire_harness::connectx::{self, CARDS};
use warmwire_harness::{PATIENCE, on_each_connectx, time_limit};
use warmwire_ring::Backend::Verbs;
use warmwire_ring::DatagramRule::{self, Flow, Group, Port};
use warmwire_ring::{DeviceRule, PortRange, PortSlice, Rule};

use crate::datagram::next_payload;
use crate::multicast::{group, member, to_group};
use crate::packet::drop_capabilities;
use crate::rig::{Family, Lane, Link, PORT, config, ports};
use crate::segment::{ACK, FIN, PSH, Segment, noise};
use crate::steering::probe;
use crate::udp::to_port;
use crate::wire::Wire;

on_each_connectx!(
    a_long_frame_is_whole_at_the_end_of_the_send_queue,
    a_long_frame_is_whole_behind_an_inline_one,
    no_rule_makes_or_destroys_a_flow_table_once_the_ring_is_open,
    rules_that_another_thread_installs_come_and_go_like_the_rings_own,
    another_thread_can_install_rules_for_udp_too,
    a_ring_without_privilege_shrinks_to_the_limit_on_locked_memory,
);

const MSS: usize = 1400;
const CWR: u8 = 0x80;

/// Sends a burst, and compares each byte of it on the wire.
fn send(lane: &mut Lane, wire: &Wire, burst: &[Segment]) {
    let mut seen = 0;
    for (sent, segment) in burst.iter().enumerate() {
        // The model completes a request before its frames are seen, so this makes room.
        while lane.ring.reserve().is_none() && seen < sent {
            expect_pieces(wire, &burst[seen]);
            seen += 1;
        }
        lane.commit(segment, (segment.payload.len() > MSS).then_some(MSS as u16));
    }
    lane.ring.flush();
    burst[seen..]
        .iter()
        .for_each(|segment| expect_pieces(wire, segment));
}

/// Checks that the wire carries exactly the segments that `sent` is to be cut into.
#[track_caller]
fn expect_pieces(wire: &Wire, sent: &Segment) {
    let len = sent.payload.len();
    for start in (0..len.max(1)).step_by(MSS) {
        let end = len.min(start + MSS);
        let first_only = if start == 0 { 0 } else { CWR };
        let last_only = if end == len { 0 } else { FIN | PSH };
        let expected = Segment {
            sequence: sent.sequence.wrapping_add(start as u32),
            flags: sent.flags & !(first_only | last_only),
            options: sent.options.clone(),
            payload: sent.payload[start..end].to_vec(),
            ..*sent
        };
        let arrived = wire.receive();
        assert!(
            arrived == expected,
            "bytes {start}..{end} of {len}: {} arrived, starting {:?} in place of {:?}",
            arrived.payload.len(),
            arrived.payload.first_chunk::<4>(),
            expected.payload.first_chunk::<4>(),
        );
    }
}

/// libmlx5 misplaces the payload pointer of a request whose headers wrap around the queue.
fn a_long_frame_is_whole_at_the_end_of_the_send_queue() {
    /// A plain frame takes one block, and the queue's length divides this.
    const BLOCKS: usize = 4096;
    let link = Link::new();
    let wire = link.wire();
    for (family, options, len, blocks_left) in [
        (Family::V4, 0, 3000, 1),
        (Family::V4, 12, MSS + 1, 1),
        (Family::V6, 40, 60_000, 1),
        (Family::V6, 28, 3000, 2),
    ] {
        let mut lane = link.open(Verbs);
        let plain = vec![family.outbound(&noise(300)); BLOCKS - blocks_left];
        plain
            .chunks(30)
            .for_each(|burst| send(&mut lane, &wire, burst));
        let mut long = family.outbound(&noise(len));
        (long.flags, long.options) = (ACK | PSH | FIN | CWR, vec![1; options]);
        long.sequence = u32::MAX - 500;
        send(&mut lane, &wire, &[long, family.outbound(b"behind it")]);
    }
    let laps = connectx::retired(&connectx::log(), "send_laps");
    assert!(laps.len() == 4 && !laps.contains(&0), "{laps:?}");
}

/// On a ConnectX-4, libmlx5 skips 18 bytes of a request that is chained to an inline one.
fn a_long_frame_is_whole_behind_an_inline_one() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    for family in Family::BOTH {
        let sent = [0, 3000, 100, 2500, 2501].map(|len| family.outbound(&noise(len)));
        send(&mut lane, &wire, &sent);
    }
}

/// One rule of each priority in each family, each with a segment that only it takes.
fn rules_of_every_kind() -> Vec<(Rule, Segment)> {
    let of = |family: Family| {
        let (address, remote) = (family.near(0).ip(), family.far(5000));
        let half = PortSlice { value: 0, mask: 1 };
        let (local, flow) = (PortRange::single(81), family.near(80));
        [
            (
                Rule::Flow {
                    local: flow,
                    remote,
                },
                80,
            ),
            (
                Rule::Ports {
                    address,
                    local,
                    remote: half,
                },
                81,
            ),
            (ports(address, 1024, 256), 1279),
        ]
        .map(|(rule, port)| (rule, family.inbound(port, b"steered")))
    };
    Family::BOTH.into_iter().flat_map(of).collect()
}

fn no_rule_makes_or_destroys_a_flow_table_once_the_ring_is_open() {
    let link = Link::new();
    let mut opened = link.try_open(config(Verbs)).unwrap();
    let changes = || connectx::log().matches("flow table").count();
    assert_eq!(changes(), 3);
    for (rule, _) in rules_of_every_kind() {
        opened.steering.add(&[rule]).unwrap();
        opened.steering.remove(&[rule]);
    }
    assert_eq!(changes(), 3);
    drop(opened);
    assert_eq!(changes(), 6);
}

fn rules_that_another_thread_installs_come_and_go_like_the_rings_own() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    let (rules, segments): (Vec<_>, Vec<_>) = rules_of_every_kind().into_iter().unzip();
    let expect = |lane: &mut Lane, wanted| {
        let others = [Family::V4.inbound(1280, b""), Family::V6.inbound(82, b"")];
        let steered = segments.iter().map(|segment| (segment.clone(), wanted));
        probe(lane, &wire, steered.chain(others.map(|it| (it, false))));
    };
    let (ask, asked) = mpsc::channel::<(OwnedFd, DeviceRule)>();
    let (answer, answered) = mpsc::channel();
    std::thread::spawn(move || {
        for (device, rule) in asked {
            answer.send(rule.install(device.as_fd())).unwrap();
        }
    });
    drop_capabilities(CapabilitySet::NET_RAW);
    let error = lane.steering.add(&rules).unwrap_err();
    assert!(error.to_string().ends_with("CAP_NET_RAW"), "{error}");

    let is_of_use = lane.steering.delegate_to(Box::new(move |device, rule| {
        ask.send((device.try_clone_to_owned()?, *rule)).unwrap();
        answered.recv().unwrap()
    }));
    assert!(is_of_use);
    lane.steering.add(&rules).unwrap();
    expect(&mut lane, true);
    lane.steering.remove(&rules);
    expect(&mut lane, false);
    lane.steering.add(&rules).unwrap();
    drop(lane);
    let log = connectx::log();
    let last = log.lines().rfind(|line| line.starts_with("destroy_qp"));
    assert!(last.unwrap().ends_with("errno=0"), "a rule was left: {log}");
}

fn another_thread_can_install_rules_for_udp_too() {
    let link = Link::new();
    let (wire, mut lane) = (Wire::new(&link.far), link.open(Verbs));
    let (mut rules, mut datagrams) = (Vec::new(), Vec::new());
    for family in Family::BOTH {
        let (remote, group) = (family.far(5000), group(family, 1));
        rules.extend([
            Port {
                local: family.near(53),
            },
            Flow {
                local: family.near(54),
                remote,
            },
            Group { group },
        ]);
        datagrams.extend([
            to_port(family, 53),
            to_port(family, 54),
            to_group(group, 53),
        ]);
    }
    let own = member(&link, datagrams[2].destination);
    let (ask, asked) = mpsc::channel::<(OwnedFd, DeviceRule<DatagramRule>)>();
    let (answer, answered) = mpsc::channel();
    std::thread::spawn(move || {
        for (device, rule) in asked {
            answer.send(rule.install_datagrams(device.as_fd())).unwrap();
        }
    });
    drop_capabilities(CapabilitySet::NET_RAW);
    let error = lane.steering.add_datagrams(&rules).unwrap_err();
    assert!(error.to_string().ends_with("CAP_NET_RAW"), "{error}");

    assert!(
        lane.steering
            .delegate_datagrams_to(Box::new(move |device, rule| {
                ask.send((device.try_clone_to_owned()?, *rule)).unwrap();
                answered.recv().unwrap()
            }))
    );
    lane.steering.add_datagrams(&rules).unwrap();
    lane.probe(&wire, datagrams.iter().map(|it| (it.clone(), true)));
    assert_eq!(next_payload(&own), b"tick");
    probe(&mut lane, &wire, [(Family::V4.inbound(53, b""), false)]);
    lane.steering.remove_datagrams(&rules);
    lane.probe(&wire, datagrams.iter().map(|it| (it.clone(), false)));
}

fn a_ring_without_privilege_shrinks_to_the_limit_on_locked_memory() {
    const LIMIT: u64 = 512 << 10;
    let link = Link::new();
    let wire = link.wire();
    let limit = Rlimit {
        current: Some(LIMIT),
        maximum: Some(LIMIT),
    };
    setrlimit(Resource::Memlock, limit).unwrap();
    drop_capabilities(CapabilitySet::IPC_LOCK);
    let mut lane = link.open(Verbs);
    assert!(lane.ring.capabilities().receive_burst < LIMIT as usize);
    lane.exchange(&wire, b"smaller");
}

/// The queues are as short as the ring allows, so that each is lapped often and at every alignment.
mod a_soak_of_mixed_sizes_laps_every_queue_thousands_of_times {
    use super::*;

    const LAPS: u64 = 2000;
    /// The entries of each completion queue. The other two queues are lapped sooner.
    const ENTRIES: u64 = 128;
    /// The ring asks for a completion after this many bytes, or sooner.
    const SIGNALLED_BYTES: u64 = 4096;

    #[test]
    fn connectx_4_lx() {
        soak_above(CARDS[0]);
    }

    #[test]
    fn connectx_5() {
        soak_above(CARDS[1]);
    }

    fn soak_above(card: &str) {
        let _limit = time_limit(PATIENCE * 2);
        let Some(log) = connectx::rerun(&["--card", card, "--max-requests", "64"], soak) else {
            return;
        };
        println!(
            "{}",
            log.lines().find(|it| it.starts_with("retired")).unwrap()
        );
        for queue in ["send", "receive", "send_completion", "receive_completion"] {
            let laps = connectx::retired(&log, &format!("{queue}_laps"));
            assert!(laps.len() == 1 && laps[0] >= LAPS, "{queue}: {laps:?}");
        }
        assert_eq!(connectx::retired(&log, "dropped"), [0]);
    }

    fn soak() {
        let link = Link::new();
        let (wire, mut lane) = (link.wire(), link.open(Verbs));
        let longest = lane.ring.capabilities().segmentation.expect("TSO") - 114;
        let (bytes, random) = (noise(1 << 16), &mut fastrand::Rng::with_seed(1));
        let mut segment = |is_inbound: bool| {
            let len = match random.u8(..8) {
                0 => random.usize(..200),
                _ if is_inbound => random.usize(..=1400),
                1 => random.usize(..=MSS),
                2 => random.usize(MSS..=longest),
                _ => random.usize(longest - MSS..=longest),
            };
            let payload = &bytes[random.usize(..bytes.len() - len)..][..len];
            let family = Family::BOTH[random.usize(..2)];
            let mut segment = match is_inbound {
                true => family.inbound(PORT, payload),
                false => family.outbound(payload),
            };
            (segment.sequence, segment.flags) = (random.u32(..), ACK | PSH);
            segment.options = vec![1; [0, 12, 40][random.usize(..3)]];
            segment
        };
        let (mut unsignalled, mut completions, mut received) = (0, 0, 0);
        for burst in (1..=24).cycle() {
            if completions > (LAPS + 1) * ENTRIES && received > LAPS * ENTRIES {
                break;
            }
            let inbound: Vec<_> = (0..burst * 3 / 8 + 1).map(|_| segment(true)).collect();
            let outbound: Vec<_> = (0..burst).map(|_| segment(false)).collect();
            inbound.iter().for_each(|segment| wire.send(segment));
            send(&mut lane, &wire, &outbound);
            for expected in &inbound {
                assert!(lane.receive() == *expected, "frame {received} differs");
                received += 1;
            }
            for len in outbound.iter().map(|it| it.payload.len() as u64) {
                unsignalled += if len > 200 { len + 54 } else { 0 };
                if unsignalled >= SIGNALLED_BYTES {
                    (unsignalled, completions) = (0, completions + 1);
                }
            }
        }
        let counters = lane.ring.counters();
        assert_eq!((counters.send_drops, counters.recoveries), (0, 0));
    }
}
