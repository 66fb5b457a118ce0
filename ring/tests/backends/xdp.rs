//! What is particular to the `xdp` backend.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::CapabilitySet;
use warmwire_harness::{Host, PATIENCE, wait_until};
use warmwire_ring::Backend::{Packet, Xdp};
use warmwire_ring::{
    PortRange, PortSlice, RingConfig, RingFailure, Rule, SteerError, open, open_without_waiting,
    survey_xdp,
};

use crate::kernel_peer::transfer;
use crate::packet::drop_capabilities;
use crate::rig::Family::{self, V4};
use crate::rig::{FAR_MAC, Lane, Link, NEAR_MAC, PORT, config, with_capabilities, with_queues};
use crate::segment::{Segment, noise};
use crate::steering::{self, probe, stranger};

/// Turns each named function into a test that is skipped, with a message, unless it is root.
macro_rules! as_root {
    ($($test:ident),+ $(,)?) => {
        mod as_root {$(
            #[test]
            fn $test() {
                if warmwire_harness::Backend::Xdp.available() {
                    super::$test();
                }
            }
        )+}
    };
}

as_root!(
    deferred_interrupts_turn_on_busy_polling,
    every_queue_is_covered_and_wakes_a_sleeper,
    a_queue_that_is_added_later_fails_the_ring,
    a_second_ring_is_refused_and_auto_falls_back_to_packet,
    auto_and_a_survey_attach_nothing,
    the_program_goes_with_its_ring_and_the_queues_can_be_taken_again,
    an_interface_that_moves_away_takes_no_program_along,
    an_mtu_that_does_not_fit_is_named,
    missing_privileges_are_named_and_leave_nothing_attached,
    the_documented_capabilities_are_enough,
    a_full_map_refuses_more_and_keeps_what_it_has,
    masks_are_limited_and_their_places_reused,
    only_an_unfinished_checksum_is_called_verified,
    a_long_outage_neither_fills_the_ring_nor_leaks_its_frames,
    a_ring_can_open_without_waiting_for_a_carrier,
    a_driver_without_xdp_gets_the_generic_hook_and_long_frames,
);

fn has_program(host: &Host) -> bool {
    host.sh("ip link show eth0").contains("xdp")
}

fn auto() -> RingConfig {
    RingConfig {
        backend: None,
        verbs_library: Some("/none".into()),
        ..config(Xdp)
    }
}

/// Segments of enough connections to fall on every queue.
fn many_connections() -> impl Iterator<Item = Segment> {
    (5000..5200).map(|port| Segment::new(V4.far(port), V4.near(PORT), b""))
}

fn every_queue_is_covered_and_wakes_a_sleeper() {
    with_queues(4, || {
        let link = Link::new();
        let (wire, mut lane) = (link.wire(), link.open(Xdp));
        many_connections().for_each(|segment| wire.send(&segment));
        let numbers = lane.ring.descriptors().frames;
        assert_eq!(numbers.len(), 4);
        for fd in numbers {
            // SAFETY: the ring outlives the poll.
            let fd = unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) };
            let limit = PATIENCE.try_into().unwrap();
            assert_eq!(
                poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit)),
                Ok(1)
            );
        }
        let mut received: Vec<_> = many_connections().map(|_| lane.receive()).collect();
        received.sort_by_key(|segment| segment.source);
        assert!(received.into_iter().eq(many_connections()));
    });
}

fn a_queue_that_is_added_later_fails_the_ring() {
    with_queues(4, || {
        let link = Link::new();
        let resize =
            |host: &Host, side, queues| host.sh(&format!("ethtool -L eth0 {side} {queues}"));
        resize(&link.far, "tx", 2);
        resize(&link.near, "rx", 2);
        let (wire, mut lane) = (link.wire(), link.open(Xdp));
        probe(
            &mut lane,
            &wire,
            many_connections().map(|segment| (segment, true)),
        );
        assert_eq!(lane.ring.maintain(), Ok(()));
        resize(&link.near, "rx", 4);
        resize(&link.far, "tx", 4);
        many_connections().for_each(|segment| wire.send(&segment));
        wait_until("the ring fails", || {
            matches!(lane.ring.maintain(), Err(RingFailure::Device(_)))
        });
    });
}

fn a_second_ring_is_refused_and_auto_falls_back_to_packet() {
    let link = Link::new();
    let (wire, mut first) = (link.wire(), link.open(Xdp));
    let error = link.try_open(config(Xdp)).err().unwrap().to_string();
    assert!(error.contains("another XDP program is attached"), "{error}");
    let mut second = link.try_open(auto()).unwrap();
    assert_eq!(second.ring.capabilities().backend, Packet);
    let surveyed = survey_xdp(&link.interface()).unwrap_err();
    assert_eq!(surveyed.cause, "another XDP program is attached");
    second.steering.add(&[V4.port(80)]).unwrap();
    wire.send(&V4.inbound(80, b"for the second"));
    wait_until("it arrives", || second.ring.receive().is_some());
    first.exchange(&wire, b"undisturbed");
}

fn auto_and_a_survey_attach_nothing() {
    let link = Link::new();
    let opened = link.try_open(auto()).unwrap();
    assert_eq!(opened.ring.capabilities().backend, Packet);
    let why = opened.passed_over[1].to_string();
    assert!(why.contains("set WARMWIRE_BACKEND=xdp"), "{why}");
    let survey = survey_xdp(&link.interface()).unwrap();
    assert_eq!(
        (survey.zero_copy, survey.may_restart_link),
        (Some(false), false)
    );
    assert!(!has_program(&link.near));
}

fn the_program_goes_with_its_ring_and_the_queues_can_be_taken_again() {
    with_queues(2, || {
        let link = Link::new();
        let wire = link.wire();
        for _ in 0..5 {
            let mut lane = link.open(Xdp);
            assert!(has_program(&link.near));
            lane.exchange(&wire, b"again");
            drop(lane.ring);
            // A command that another test is starting may hold the link for a moment.
            wait_until("the program is gone", || !has_program(&link.near));
        }
    });
}

fn an_interface_that_moves_away_takes_no_program_along() {
    let link = Link::new();
    let (mut lane, elsewhere) = (link.open(Xdp), Host::new());
    link.near.sh(&format!(
        "ip link set eth0 netns {}",
        elsewhere.netns_path()
    ));
    assert_eq!(lane.ring.maintain(), Err(RingFailure::InterfaceGone));
    wait_until("the program is gone", || !has_program(&elsewhere));
}

fn an_mtu_that_does_not_fit_is_named() {
    let link = Link::with_mtu(9000);
    let error = link.try_open(config(Xdp)).err().unwrap().to_string();
    assert!(error.contains("an MTU of 9000 does not fit"), "{error}");
    assert!(
        link.try_open(auto()).unwrap().passed_over[1]
            .cause
            .contains("MTU")
    );
}

fn missing_privileges_are_named_and_leave_nothing_attached() {
    let link = Link::new();
    let interface = link.interface();
    for dropped in [CapabilitySet::all(), CapabilitySet::NET_RAW] {
        let error = link.near.enter(|| {
            drop_capabilities(dropped);
            open(&interface, config(Xdp)).err().unwrap().to_string()
        });
        assert!(error.contains("CAP_BPF"), "{error}");
        wait_until("no program is left", || !has_program(&link.near));
    }
}

/// Without `CAP_PERFMON`, some kernels take only the program that copies the headers.
fn the_documented_capabilities_are_enough() {
    let network = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    with_capabilities(
        network | CapabilitySet::BPF | CapabilitySet::IPC_LOCK,
        || {
            steering::random_rules_take_exactly_the_frames_that_they_describe(Xdp);
            steering::only_plain_tcp_for_this_station_is_taken(Xdp);
        },
    );
}

fn a_full_map_refuses_more_and_keeps_what_it_has() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Xdp));
    let flows = |range: std::ops::Range<u16>| range.map(|n| stranger(n).1).collect::<Vec<_>>();
    lane.steering.add(&flows(0..16_000)).unwrap();
    let error = lane.steering.add(&flows(16_000..17_000)).unwrap_err();
    assert!(
        matches!(error, SteerError::Full { held: 16_002, .. }),
        "{error}"
    );
    probe(
        &mut lane,
        &wire,
        (15_990..16_010).map(|n| (stranger(n).0, n < 16_000)),
    );
}

fn masks_are_limited_and_their_places_reused() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Xdp));
    let sliced = |mask| Rule::Ports {
        address: V4.near(0).ip(),
        local: PortRange::single(mask),
        remote: PortSlice {
            value: 5000 & mask,
            mask,
        },
    };
    lane.steering
        .add(&(1..16).map(sliced).collect::<Vec<_>>())
        .unwrap();
    assert!(matches!(
        lane.steering.add(&[sliced(16)]),
        Err(SteerError::Full { .. })
    ));
    lane.steering.remove(&[sliced(3)]);
    lane.steering.add(&[sliced(16)]).unwrap();
    probe(
        &mut lane,
        &wire,
        (1..=16).map(|port| (V4.inbound(port, b""), port != 3)),
    );
}

fn only_an_unfinished_checksum_is_called_verified() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Xdp));
    for family in Family::BOTH {
        for (len, finished) in (0..100).flat_map(|len| [(len, false), (len, true)]) {
            wire.send_frame(
                &family
                    .inbound(PORT, &noise(len))
                    .frame(FAR_MAC, NEAR_MAC, finished)
                    .0,
            );
            assert!(lane.fires_within(PATIENCE));
            assert_eq!(lane.ring.receive().unwrap().checksum_verified, !finished);
        }
    }
}

fn a_long_outage_neither_fills_the_ring_nor_leaks_its_frames() {
    let link = Link::new();
    let (_, mut lane) = (link.wire(), link.open(Xdp));
    link.near.sh("ip link set eth0 down");
    (0..2000).for_each(|_| lane.send(&V4.outbound(b"into the void")));
    assert_eq!(lane.ring.counters().send_drops, 1999);
    assert_eq!(lane.receive_within(Duration::ZERO), None);
    link.near.sh("ip link set eth0 up");
    for end in [&link.near, &link.far] {
        wait_until("the link is up", || {
            end.sh("ip link show eth0").contains("state UP")
        });
    }
    let wire = link.wire();
    (0..600).for_each(|_| lane.exchange(&wire, b"up again"));
}

fn a_driver_without_xdp_gets_the_generic_hook_and_long_frames() {
    let link = Link::new();
    link.near
        .sh("ip link set eth0 down; ip link set eth0 name port up
         ip link add eth0 address 02:00:00:00:00:02 type bridge
         ip link set port master eth0; ip link set eth0 up");
    for end in [&link.near, &link.far] {
        wait_until("the link is up", || {
            end.sh("ip link show eth0").contains("state UP")
        });
    }
    assert!(transfer(&link, Xdp) > 4096);
    // Such a frame may hold several datagrams, with nothing to say so.
    let rule = warmwire_ring::DatagramRule::Port { local: V4.near(53) };
    let error = link.open(Xdp).steering.add_datagrams(&[rule]).unwrap_err();
    assert!(error.to_string().contains("merged datagrams"), "{error}");
}

fn deferred_interrupts_turn_on_busy_polling() {
    let link = Link::new();
    let (wire, interface) = (link.wire(), link.interface());
    for deferred in [0, 2] {
        link.near.sh(&format!(
            "cd /sys/class/net/eth0
             echo {deferred} > napi_defer_hard_irqs; echo 200000 > gro_flush_timeout"
        ));
        let mut lane = link.near.enter(|| {
            mount_own_sysfs();
            Lane::new(open(&interface, config(Xdp)).unwrap())
        });
        let (socket, mut preferred, mut len) = (lane.ring.descriptors().frames[0], 0, 4);
        let value = (&raw mut preferred).cast();
        // SAFETY: the kernel writes no more than `len` bytes.
        let status = unsafe {
            libc::getsockopt(
                socket,
                libc::SOL_SOCKET,
                libc::SO_PREFER_BUSY_POLL,
                value,
                &mut len,
            )
        };
        assert_eq!((status, preferred), (0, deferred.min(1)));
        (0..100).for_each(|_| lane.exchange(&wire, b"polled"));
        drop(lane);
        wait_until("the program is gone", || !has_program(&link.near));
    }
}

/// Shows this thread, and no other, the interfaces of its own network namespace.
fn mount_own_sysfs() {
    let (none, sysfs) = (std::ptr::null(), c"sysfs".as_ptr());
    // SAFETY: every pointer is a string literal, or null where mount(2) ignores it.
    unsafe {
        assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
        assert_eq!(
            libc::mount(
                none,
                c"/".as_ptr(),
                none,
                libc::MS_SLAVE | libc::MS_REC,
                none.cast()
            ),
            0
        );
        assert_eq!(
            libc::mount(sysfs, c"/sys".as_ptr(), sysfs, 0, none.cast()),
            0
        );
    }
}

/// A tap has no carrier while nobody holds it, and its driver counts as a real one.
fn a_ring_can_open_without_waiting_for_a_carrier() {
    // Less than the wait.
    let _limit = warmwire_harness::time_limit(Duration::from_secs(14));
    let host = Host::new();
    host.sh("ip tuntap add tap0 mode tap; ip link set tap0 up");
    let index = host.sh("ip -o link show tap0 | cut -d: -f1");
    let interface = warmwire_ring::Interface {
        index: index.trim().parse().unwrap(),
        name: "tap0".into(),
        mac: NEAR_MAC,
        mtu: 1500,
    };
    let _opened = host.enter(|| open_without_waiting(&interface, config(Xdp)).unwrap());
    let link = host.sh("ip link show tap0");
    assert!(
        link.contains("xdp") && link.contains("NO-CARRIER"),
        "{link}"
    );
}
