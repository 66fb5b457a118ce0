//! The `packet` ring's ways around a copy, and around its caller's lock.

use std::io::IoSliceMut;

use warmwire_harness::wait_until;
use warmwire_ring::Backend::Packet;

use crate::rig::Family::V4;
use crate::rig::{FAR_MAC, Link, NEAR_MAC, PORT};
use crate::segment::noise;

#[test]
fn a_long_frame_shows_its_head_and_is_then_scattered_or_received_whole() {
    let link = Link::with_mtu(65_000);
    let (wire, mut lane) = (link.wire(), link.open(Packet));
    let (long, short) = (V4.inbound(PORT, &noise(30_000)), V4.inbound(PORT, b"short"));
    let (frame, layout) = long.frame(FAR_MAC, NEAR_MAC, true);
    ([&long, &long, &short].iter()).for_each(|segment| wire.send(segment));

    wait_until("one is here", || lane.ring.receive_head().is_some());
    let head = lane.ring.receive_head().unwrap();
    assert_eq!(head.start.frame, &frame[..frame.len() - head.missing]);
    assert!(head.missing > 0);
    let mut payload = vec![0; 30_000];
    let mut parts: Vec<_> = payload.chunks_mut(4096).map(IoSliceMut::new).collect();
    assert!(lane.ring.scatter(layout.header_len, &mut parts));
    assert!(payload == long.payload);

    wait_until("the next is here", || lane.ring.receive_head().is_some());
    assert_eq!(lane.receive(), long);
    assert!(!lane.ring.scatter(0, &mut []), "a short frame is not taken");
    assert_eq!(lane.receive(), short);
    assert_eq!(lane.ring.counters().receive_drops, 0);
}

#[test]
fn a_lone_frame_is_left_to_the_caller_and_a_batch_is_sent_at_once() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Packet));
    let [lone, first, second] = [b"1", b"2", b"3"].map(|text| V4.outbound(text));
    lane.commit(&lone, None);
    let parcel = lane.ring.detach().unwrap();
    assert!(!lane.ring.has_unsent());
    lane.commit(&first, None);
    lane.commit(&second, None);
    assert!(lane.ring.detach().is_none());
    parcel.send();
    assert_eq!([(); 3].map(|()| wire.receive()), [first, second, lone]);
}

#[test]
fn a_parcel_that_the_interface_refuses_is_counted() {
    let link = Link::new();
    let mut lane = link.open(Packet);
    lane.commit(&V4.outbound(b"lost"), None);
    let parcel = lane.ring.detach().unwrap();
    link.near.sh("ip link set eth0 down");
    parcel.send();
    lane.ring.maintain().unwrap();
    assert_eq!(lane.ring.counters().send_drops, 1);
}
