//! What `Ring` promises, on every backend.

use std::time::Duration;

use warmwire_harness::{PATIENCE, wait_until};
use warmwire_ring::{Backend, RingFailure};

use crate::rig::Family::{self, V4};
use crate::rig::{FAR_MAC, Link, NEAR_MAC, PORT};
use crate::segment::{ACK, FIN, PSH, noise};
use crate::wire::Wire;

on_each_backend!(
    frames_of_every_size_pass_both_ways,
    jumbo_frames_pass_both_ways,
    order_holds_over_many_laps_of_the_queues,
    a_long_frame_is_cut_into_valid_segments,
    a_gathered_frame_is_whole_and_keeps_its_place,
    an_abandoned_reservation_sends_nothing,
    a_damaged_frame_is_not_called_verified,
    an_armed_ring_fires_for_a_frame_and_then_falls_quiet,
    an_overflow_loses_only_the_newest_frames,
    a_frame_beyond_the_mtu_is_counted_and_dropped,
    the_ring_outlasts_a_link_that_goes_down,
    a_deleted_interface_fails_the_ring_for_good,
);

fn pass_both_ways(link: &Link, backend: Backend, sizes: impl Iterator<Item = usize> + Clone) {
    let (wire, mut lane) = (link.wire(), link.open(backend));
    assert_eq!(lane.ring.capabilities().backend, backend);
    for family in Family::BOTH {
        for payload in sizes.clone().map(noise) {
            wire.send(&family.inbound(PORT, &payload));
            assert_eq!(lane.receive(), family.inbound(PORT, &payload));
            lane.send(&family.outbound(&payload));
            assert_eq!(wire.receive(), family.outbound(&payload));
        }
    }
    let (counters, frames) = (lane.ring.counters(), 2 * sizes.count() as u64);
    assert_eq!(
        (counters.received_frames, counters.sent_frames),
        (frames, frames)
    );
    assert_eq!((counters.receive_drops, counters.send_drops), (0, 0));
}

fn frames_of_every_size_pass_both_ways(backend: Backend) {
    pass_both_ways(&Link::new(), backend, (0..300).chain(1430..=1440));
}

fn jumbo_frames_pass_both_ways(backend: Backend) {
    let mtu = if backend == Backend::Xdp { 3000 } else { 9000 };
    pass_both_ways(
        &Link::with_mtu(mtu as u32),
        backend,
        (1440..1490).chain([1, mtu - 60, 2]),
    );
}

fn order_holds_over_many_laps_of_the_queues(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    for burst in 0..50 {
        let payloads: Vec<_> = (0..101)
            .map(|n| noise((burst * 101 + n) * 7 % 700))
            .collect();
        for payload in &payloads {
            wire.send(&V4.inbound(PORT, payload));
        }
        for payload in &payloads {
            assert_eq!(&lane.receive().payload, payload);
            lane.commit(&V4.outbound(payload), None);
        }
        lane.ring.flush();
        for payload in &payloads {
            assert_eq!(&wire.receive().payload, payload);
        }
    }
    let counters = lane.ring.counters();
    assert!(
        counters.doorbells * 8 < counters.sent_frames,
        "not batched: {counters:?}"
    );
}

fn a_long_frame_is_cut_into_valid_segments(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    let Some(largest) = lane.ring.capabilities().segmentation else {
        return assert_eq!(backend, Backend::Xdp);
    };
    for (family, headers) in Family::BOTH.into_iter().zip([66, 86]) {
        for len in [1001, 3000, largest - headers].repeat(20) {
            let mut long = family.outbound(&noise(len));
            (long.flags, long.options) = (ACK | PSH | FIN, vec![1; 12]);
            lane.commit(&long, Some(1000));
            lane.ring.flush();
            for offset in (0..len).step_by(1000) {
                let mut piece = long.clone();
                piece.payload = long.payload[offset..len.min(offset + 1000)].to_vec();
                piece.sequence += offset as u32;
                piece.flags = if offset + 1000 < len { ACK } else { long.flags };
                assert_eq!(wire.receive(), piece);
            }
        }
    }
}

fn a_gathered_frame_is_whole_and_keeps_its_place(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    let longest = (lane.ring.capabilities().segmentation).map_or(1000, |largest| largest - 54);
    let short = V4.outbound(b"short");
    for len in [1000, longest / 2, longest] {
        for part in [100, 2849, 4096, len] {
            // Each differs from the last, whose bytes may still lie in the ring.
            let long = V4.outbound(&noise(part + len)[part..]);
            lane.commit(&short, None);
            lane.commit_gathered(&long, (len > 1000).then_some(1000), part);
            lane.send(&short);
            assert_eq!(wire.receive(), short);
            for piece in long.payload.chunks(1000) {
                assert_eq!(wire.receive().payload, piece);
            }
            assert_eq!(wire.receive(), short);
        }
    }
}

fn an_abandoned_reservation_sends_nothing(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    let (abandoned, _) = V4.outbound(b"abandoned").frame(NEAR_MAC, FAR_MAC, true);
    for _ in 0..10_000 {
        lane.ring.reserve().unwrap()[..abandoned.len()].copy_from_slice(&abandoned);
        lane.ring.flush();
    }
    lane.send(&V4.outbound(b"committed"));
    assert_eq!(wire.receive().payload, b"committed");
}

fn a_damaged_frame_is_not_called_verified(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    for family in Family::BOTH {
        let (mut frame, _) = family
            .inbound(PORT, b"one bit is wrong")
            .frame(FAR_MAC, NEAR_MAC, true);
        *frame.last_mut().unwrap() ^= 1;
        wire.send_frame(&frame);
        wait_until("the frame arrives", || {
            lane.ring
                .receive()
                .inspect(|received| assert!(!received.checksum_verified))
                .is_some()
        });
    }
}

fn an_armed_ring_fires_for_a_frame_and_then_falls_quiet(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    for _ in 0..200 {
        lane.ring.acknowledge();
        lane.ring.arm();
        assert_eq!(lane.try_receive(), None);
        assert!(!lane.fires_within(Duration::ZERO));
        wire.send(&V4.inbound(PORT, b"wake up"));
        assert!(lane.fires_within(PATIENCE));
        lane.ring.acknowledge();
        assert_eq!(lane.try_receive().unwrap().payload, b"wake up");
        lane.send(&V4.outbound(b"sending wakes nobody"));
    }
}

fn an_overflow_loses_only_the_newest_frames(backend: Backend) {
    const FLOOD: u32 = 6000;
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    for n in 0..FLOOD {
        wire.send(&V4.inbound(PORT, &n.to_be_bytes()));
    }
    // A card has dealt with the flood by the time that it sends this.
    lane.send(&V4.outbound(b"behind the flood"));
    assert_eq!(wire.receive().payload, b"behind the flood");
    let promised = lane.ring.capabilities().receive_burst / 1514;
    for n in 0..promised.min(200) as u32 {
        assert_eq!(lane.receive().payload, n.to_be_bytes());
    }
    while lane.try_receive().is_some() {}
    lane.exchange(&wire, b"after the flood");
    lane.ring.maintain().unwrap();
    let counters = lane.ring.counters();
    assert!(counters.received_frames >= promised as u64);
    // A verbs device does not say what an empty queue missed.
    if backend != Backend::Verbs {
        assert!(counters.receive_drops > 0);
        assert_eq!(
            counters.received_frames + counters.receive_drops,
            u64::from(FLOOD) + 1
        );
    }
}

fn a_frame_beyond_the_mtu_is_counted_and_dropped(backend: Backend) {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(backend));
    for len in [10, 1461, 20] {
        lane.commit(&V4.outbound(&noise(len)), None);
    }
    lane.ring.flush();
    assert_eq!(
        [wire.receive().payload, wire.receive().payload],
        [noise(10), noise(20)]
    );
    assert_eq!(lane.ring.counters().send_drops, 1);
}

fn the_ring_outlasts_a_link_that_goes_down(backend: Backend) {
    let link = Link::new();
    let (_, mut lane) = (link.wire(), link.open(backend));
    for (host, busy) in [(&link.near, true), (&link.near, false), (&link.far, true)] {
        host.sh("ip link set eth0 down");
        if busy {
            for _ in 0..3 {
                lane.send(&V4.outbound(b"into the void"));
            }
            assert_eq!(lane.receive_within(Duration::ZERO), None);
            assert_eq!(lane.ring.maintain(), Ok(()));
        }
        host.sh("ip link set eth0 up");
        for end in [&link.near, &link.far] {
            wait_until("the link is up", || {
                end.sh("ip link show eth0").contains("state UP")
            });
        }
        let wire = Wire::new(&link.far);
        lane.send(&V4.outbound(b"the first frame counts"));
        while wire.receive().payload != b"the first frame counts" {}
        lane.exchange(&wire, b"up again");
    }
}

fn a_deleted_interface_fails_the_ring_for_good(backend: Backend) {
    let link = Link::new();
    let mut lane = link.open(backend);
    link.near.sh("ip link delete eth0");
    wait_until("the ring fails", || lane.ring.maintain().is_err());
    if backend != Backend::Verbs {
        assert_eq!(lane.ring.maintain(), Err(RingFailure::InterfaceGone));
    }
    for _ in 0..3000 {
        lane.send(&V4.outbound(b"nobody listens"));
    }
    assert_eq!(lane.receive_within(Duration::ZERO), None);
    assert!(lane.ring.maintain().is_err());
}
