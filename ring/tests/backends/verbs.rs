//! What is particular to the `verbs` backend, on the software device.

use std::time::Duration;

use rustix::thread::CapabilitySet;
use warmwire_harness::{PATIENCE, wait_until};
use warmwire_ring::Backend::{self, Verbs};
use warmwire_ring::{
    Interface, PortRange, PortSlice, RingConfig, RingSize, Rule, SteerError, descriptor, open,
};

use crate::packet::drop_capabilities;
use crate::rig::Family::{self, V4};
use crate::rig::{Lane, Link, PORT, config, ports};
use crate::segment::noise;
use crate::software_device::{count, set};
use crate::steering::probe;
use crate::wire::Wire;

fn refusal(link: &Link, config: RingConfig) -> String {
    link.try_open(config).err().expect("a refusal").to_string()
}

fn assert_all_is_destroyed() {
    for (made, destroyed) in [
        (c"open_device", c"close_device"),
        (c"alloc_pd", c"dealloc_pd"),
        (c"reg_mr", c"dereg_mr"),
        (c"create_comp_channel", c"destroy_comp_channel"),
        (c"create_cq", c"destroy_cq"),
        (c"create_qp", c"destroy_qp"),
        (c"create_flow", c"destroy_flow"),
    ] {
        assert_eq!(count(made), count(destroyed), "{made:?}");
    }
}

/// Sends frames of mixed sizes, enough to go round the send buffer several times.
fn send_many(lane: &mut Lane, wire: &Wire) {
    for burst in 0..30 {
        let payloads: Vec<_> = (0..70)
            .map(|n| noise((burst * 70 + n) * 97 % 1400))
            .collect();
        payloads
            .iter()
            .for_each(|payload| lane.commit(&V4.outbound(payload), None));
        lane.ring.flush();
        payloads
            .iter()
            .for_each(|payload| assert_eq!(&wire.receive().payload, payload));
    }
}

#[test]
fn the_data_path_makes_no_control_call_and_signals_few_sends() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    let before = count(c"control");
    for _ in 0..2000 {
        lane.exchange(&wire, b"small");
    }
    lane.ring.maintain().unwrap();
    assert_eq!(count(c"control"), before);
    assert_eq!(count(c"inline_sends"), 2000);
    assert!((1..100).contains(&count(c"signaled_sends")));
    drop(lane);
    assert_all_is_destroyed();
}

#[test]
fn a_device_with_no_offloads_and_no_inline_sends_works() {
    let link = Link::new();
    set("OFFLOADS", "none");
    set("MAX_INLINE", "0");
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    let capabilities = lane.ring.capabilities();
    assert_eq!(
        (capabilities.checksum, capabilities.segmentation),
        (false, None)
    );
    lane.exchange(&wire, b"plain");
    send_many(&mut lane, &wire);
    assert_eq!(count(c"inline_sends"), 0);
}

#[test]
fn the_device_is_the_one_with_the_interfaces_index_and_address() {
    let link = Link::new();
    link.near
        .sh("ip link add first index 1000 type veth peer name second");
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    lane.exchange(&wire, b"the right one");
    for interface in [
        Interface {
            index: 1000,
            ..link.interface()
        },
        Interface {
            mac: [2; 6],
            ..link.interface()
        },
    ] {
        let error = open(&interface, config(Verbs)).err().unwrap().to_string();
        assert!(error.contains("no RDMA device serves"), "{error}");
    }
}

#[test]
fn refused_masks_become_a_rule_for_each_port() {
    let link = Link::new();
    set("MASKS", "exact");
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    let address = V4.near(0).ip();
    let blocks = [
        ports(address, 1024, 16),
        ports(address, 1032, 8),
        V4.port(1025),
    ];
    lane.steering.add(&blocks).unwrap();
    let expect = |lane: &mut Lane, wanted: fn(u16) -> bool| {
        probe(
            lane,
            &wire,
            (1020..1044).map(|port| (V4.inbound(port, b""), wanted(port))),
        );
    };
    expect(&mut lane, |port| (1024..1040).contains(&port));
    lane.steering.remove(&blocks[..1]);
    expect(&mut lane, |port| matches!(port, 1025 | 1032..1040));

    let half = Rule::Ports {
        address,
        local: PortRange::single(1020),
        remote: PortSlice { value: 0, mask: 1 },
    };
    let error = lane.steering.add(&[V4.port(1021), half]).unwrap_err();
    assert!(error.to_string().contains("takes no port masks"), "{error}");
    expect(&mut lane, |port| matches!(port, 1025 | 1032..1040));
}

#[test]
fn a_full_or_forbidden_table_keeps_what_it_has() {
    let link = Link::new();
    set("MASKS", "exact");
    set("MAX_RULES", "10");
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    let error = lane
        .steering
        .add(&[V4.port(80), ports(V4.near(0).ip(), 1024, 8)])
        .unwrap_err();
    assert!(matches!(error, SteerError::Full { held: 2, .. }), "{error}");
    probe(
        &mut lane,
        &wire,
        [80, 1024].map(|port| (V4.inbound(port, b""), false)),
    );
    // No other process can command the software device.
    assert!(!lane.steering.delegate_to(Box::new(|_, _| unreachable!())));
    link.near.enter(|| {
        drop_capabilities(CapabilitySet::NET_RAW);
        let error = lane.steering.add(&[V4.port(80)]).unwrap_err();
        assert!(error.to_string().ends_with("CAP_NET_RAW"), "{error}");
    });
    lane.exchange(&wire, b"still there");
}

#[test]
fn short_locked_memory_shrinks_the_ring_and_too_little_names_the_cure() {
    let link = Link::new();
    let wire = link.wire();
    let large = || RingConfig {
        size: RingSize::Large,
        ..config(Verbs)
    };
    let mut last_burst = usize::MAX;
    for limit in [8 << 20, 1 << 20, 128 << 10] {
        set("MEMLOCK", &limit.to_string());
        let mut lane = Lane::new(link.try_open(large()).unwrap());
        let burst = lane.ring.capabilities().receive_burst;
        assert!(burst < last_burst.min(limit));
        last_burst = burst;
        (0..200).for_each(|n| lane.exchange(&wire, &noise(n)));
        send_many(&mut lane, &wire);
    }
    set("MEMLOCK", "65536");
    let error = refusal(&link, large());
    assert!(
        error.contains("cannot register") && error.contains("ulimit -l"),
        "{error}"
    );
}

#[test]
fn a_failure_at_any_step_of_opening_is_named_and_leaves_nothing() {
    let link = Link::new();
    for verb in "get_device_list open_device query_device query_port query_gid alloc_pd reg_mr \
        create_comp_channel create_cq create_qp modify_qp post_recv"
        .split(' ')
    {
        set("FAIL", &format!("{verb}:1+:EIO"));
        let error = refusal(&link, config(Verbs));
        assert!(
            error.starts_with("verbs backend on eth0: cannot "),
            "{verb}: {error}"
        );
    }
    // Failed calls count too.
    assert_eq!(count(c"open_device"), count(c"close_device") + 1);
    assert_eq!(count(c"reg_mr"), count(c"dereg_mr") + 1);
    assert_eq!(count(c"create_qp"), count(c"destroy_qp") + 1);
}

#[test]
fn a_missing_or_wrong_library_is_named_and_the_real_one_has_every_symbol() {
    let link = Link::new();
    let with = |name: &str| {
        refusal(
            &link,
            RingConfig {
                verbs_library: Some(name.into()),
                ..config(Verbs)
            },
        )
    };
    assert!(
        with("/no/such\nlibrary").contains("cannot load the verbs library: /no/such\\nlibrary")
    );
    assert!(with("libm.so.6").contains("undefined symbol: ibv_"));
    let error = with("libibverbs.so.1");
    assert!(!error.contains("cannot load"), "{error}");
}

#[test]
fn the_ring_recovers_from_errors_with_its_rules_and_descriptors() {
    for (setting, value) in [
        ("FAULT", "qp_error:50+"),
        ("FAULT", "cq_error:50+"),
        ("FAIL", "post_send:50:EINVAL"),
        ("FAIL", "post_recv:34:ENOMEM"),
        ("FAIL", "req_notify_cq:50:EIO"),
    ] {
        let link = Link::new();
        set("FAULT", "");
        set("FAIL", "");
        set(setting, value);
        let (wire, mut lane) = (link.wire(), link.open(Verbs));
        let descriptors = lane.ring.descriptors();
        // Each error may lose the frames in flight. Nothing calls `maintain`.
        for _ in 0..220 {
            lane.ring.arm();
            wire.send(&V4.inbound(PORT, b"before"));
            while lane.try_receive().is_some() {}
            lane.send(&V4.outbound(b"before"));
        }
        let recoveries = lane.ring.counters().recoveries;
        assert!((1..=4).contains(&recoveries), "{value}: {recoveries}");
        assert_eq!(lane.ring.maintain(), Ok(()), "{value}");
        assert_eq!(lane.ring.descriptors(), descriptors);
        lane.exchange(&wire, b"after");
        probe(
            &mut lane,
            &wire,
            Family::BOTH.map(|family| (family.inbound(PORT, b""), true)),
        );
    }
    assert_all_is_destroyed();
}

#[test]
fn a_sleeper_is_woken_by_queues_that_were_replaced_meanwhile() {
    let link = Link::new();
    set("FAULT", "cq_error:1");
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    lane.ring.arm();
    lane.send(&V4.outbound(b"fatal"));
    lane.ring.maintain().unwrap();
    lane.ring.acknowledge();
    assert_eq!(lane.ring.counters().recoveries, 1);
    wire.send(&V4.inbound(PORT, b"wake up"));
    assert!(lane.fires_within(PATIENCE));
    assert_eq!(lane.receive().payload, b"wake up");
}

#[test]
fn an_oversized_frame_that_fails_the_pair_is_survived() {
    let link = Link::with_mtu(9000);
    set("OVERSIZE", "error");
    let wire = link.wire();
    let mut lane = Lane::new(
        open(
            &Interface {
                mtu: 1500,
                ..link.interface()
            },
            config(Verbs),
        )
        .unwrap(),
    );
    wire.send(&V4.inbound(PORT, &noise(4000)));
    wait_until("the ring recovers", || {
        assert_eq!(lane.try_receive(), None);
        lane.ring.counters().recoveries == 1
    });
    lane.exchange(&wire, b"after");
}

#[test]
fn an_error_beyond_repair_fails_the_ring_and_leaves_it_safe() {
    for (fault, fail) in [
        ("device_fatal:1", ""),
        ("cq_error:1", "create_flow:4:EPERM"),
        ("qp_error:1", "modify_qp:4+:EIO"),
    ] {
        let link = Link::new();
        set("FAULT", fault);
        set("FAIL", fail);
        let mut lane = link.open(Verbs);
        lane.send(&V4.outbound(b"fatal"));
        assert!(lane.ring.maintain().is_err(), "{fault}");
        (0..1000).for_each(|_| lane.send(&V4.outbound(&noise(1000))));
        assert_eq!(lane.receive_within(Duration::ZERO), None);
        assert_eq!(lane.ring.counters().send_drops, 1000);
    }
}

#[test]
fn the_librarys_descriptors_are_out_of_the_way_and_protected() {
    let link = Link::new();
    let lane = link.open(Verbs);
    let descriptors = lane.ring.descriptors();
    for fd in [descriptors.frames[0], descriptors.faults.unwrap()] {
        assert!(fd >= 900 && descriptor::is_kept(fd), "{fd}");
        assert_eq!(
            descriptor::vacate(fd).unwrap_err().raw_os_error(),
            Some(libc::EBUSY)
        );
    }
}

#[test]
fn a_forked_child_cannot_touch_the_parents_ring() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    wire.send(&V4.inbound(PORT, b"for the parent"));
    lane.commit(&V4.outbound(b"once"), None);
    let counts = || [c"control", c"sends", c"receives", c"req_notify_cq"].map(count);
    let before = counts();
    // SAFETY: the child uses only glibc's allocator and loader, which fork leaves usable.
    let child = unsafe { libc::fork() };
    if child == 0 {
        lane.ring.flush();
        lane.ring.arm();
        lane.ring.acknowledge();
        lane.steering.remove(&[V4.port(PORT)]);
        let refused = lane.ring.receive().is_none()
            && lane.ring.reserve().is_none()
            && lane.ring.maintain().is_err()
            && lane.steering.add(&[V4.port(80)]).is_err();
        drop(lane);
        // SAFETY: ends the child without running the test harness.
        unsafe { libc::_exit(i32::from(!refused) + 2 * i32::from(counts() != before)) };
    }
    let mut status = -1;
    // SAFETY: it writes one integer.
    let reaped = unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((reaped, status), (child, 0));
    assert_eq!(lane.receive().payload, b"for the parent");
    lane.send(&V4.outbound(b"next"));
    assert_eq!(
        [wire.receive().payload, wire.receive().payload],
        [b"once", b"next"]
    );
}

#[test]
fn auto_takes_verbs_where_there_is_a_device_and_says_why_it_did_not() {
    let link = Link::new();
    let auto = || {
        link.try_open(RingConfig {
            backend: None,
            ..config(Verbs)
        })
        .unwrap()
    };
    let opened = auto();
    assert_eq!(
        (opened.ring.capabilities().backend, opened.passed_over.len()),
        (Verbs, 0)
    );
    set("INTERFACES", "none");
    let opened = auto();
    assert_eq!(opened.ring.capabilities().backend, Backend::Packet);
    let passed_over: Vec<_> = opened.passed_over.iter().map(|why| why.backend).collect();
    assert_eq!(passed_over, [Verbs, Backend::Xdp]);
}
