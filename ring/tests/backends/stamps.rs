//! When frames came and went: by the system's clock on `packet`, and by the card's on the model.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use warmwire_harness::connectx::{self, CLOCK_AHEAD};
use warmwire_harness::{PATIENCE, on_each_connectx, time_limit, wait_until};
use warmwire_ring::Backend::{Packet, Verbs};
use warmwire_ring::{Departure, HardwareStamps, Stamps};

use crate::rig::{Family, Lane, Link, PORT};
use crate::segment::noise;

on_each_connectx!(
    the_card_stamps_each_arrival,
    the_card_stamps_the_departures_that_it_is_asked_to,
);

/// The times, by the system's clock, at which `action` began and ended.
fn span(action: impl FnOnce()) -> RangeInclusive<Duration> {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap();
    let start = now();
    action();
    start..=now()
}

fn time(stamp: Option<NonZeroU64>) -> Duration {
    Duration::from_nanos(stamp.expect("a stamp").get())
}

/// Takes the answers for all stamped frames, as the ring's protocol says.
fn departures(lane: &mut Lane) -> Vec<Departure> {
    let mut all = Vec::new();
    wait_until("the card has answered", || {
        if let Some(received) = lane.ring.receive() {
            assert!(received.frame.is_empty());
            all.extend(std::iter::from_fn(|| lane.ring.take_departure()));
        }
        !lane.ring.has_unsent()
    });
    all
}

#[test]
fn a_packet_ring_knows_when_a_frame_came_and_claims_no_card_for_it() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Packet));
    lane.ring.start_hardware_stamps();
    let arrival = span(|| {
        wire.send(&Family::V4.inbound(PORT, b"early"));
        assert!(lane.fires_within(PATIENCE));
    });
    lane.receive();
    let stamps = lane.ring.received_stamps();
    assert!(arrival.contains(&time(stamps.software)));
    assert_eq!(stamps.hardware, None);
    lane.commit(&Family::V4.outbound(b"late"), None);
    assert!(!lane.ring.stamp_departure(1));
}

fn the_card_stamps_each_arrival() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    lane.exchange(&wire, b"unasked");
    assert_eq!(lane.ring.received_stamps(), Stamps::default());
    lane.ring.start_hardware_stamps();
    assert_eq!(lane.ring.received_stamps(), Stamps::default());
    // More than one poll takes.
    let burst: Vec<_> = (0..50)
        .map(|len| Family::V4.inbound(PORT, &noise(len)))
        .collect();
    let mut times = Vec::new();
    let arrival = span(|| {
        burst.iter().for_each(|segment| wire.send(segment));
        for segment in &burst {
            assert_eq!(lane.receive(), *segment);
            times.push(time(lane.ring.received_stamps().hardware) - CLOCK_AHEAD);
        }
    });
    assert!(times.is_sorted_by(|earlier, later| earlier < later));
    assert!(times.iter().all(|time| arrival.contains(time)));
}

fn the_card_stamps_the_departures_that_it_is_asked_to() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    // Inline, by pointer and cut into segments; and in all, more than the queue holds.
    for round in 0..300 {
        let mut answers = Vec::new();
        let departure = span(|| {
            for (token, len) in [(0, 10), (1, 10), (2, 1000), (3, 1000), (4, 2000)] {
                let segment_size = (len > 1000).then_some(1000);
                lane.commit(&Family::V4.outbound(&noise(len)), segment_size);
                assert!(token % 2 == 1 || lane.ring.stamp_departure(round + token));
            }
            lane.ring.flush();
            answers = departures(&mut lane);
        });
        let tokens: Vec<_> = answers.iter().map(|it| it.token - round).collect();
        assert_eq!(tokens, [0, 2, 4]);
        let is_right =
            |it: &Departure| departure.contains(&(time(Some(it.hardware)) - CLOCK_AHEAD));
        assert!(answers.iter().all(is_right));
        (0..6).for_each(|_| _ = wire.receive());
    }
    // A frame that is refused must not borrow the stamp of the one before it.
    lane.commit(&Family::V4.outbound(b"fits"), None);
    lane.commit(&Family::V4.outbound(&noise(5000)), None);
    assert!(!lane.ring.stamp_departure(0));
}

fn a_ring_works_without_stamps() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), link.open(Verbs));
    assert_eq!(lane.ring.hardware_stamps(), HardwareStamps::default());
    lane.ring.start_hardware_stamps();
    lane.exchange(&wire, b"unstamped");
    assert_eq!(lane.ring.received_stamps(), Stamps::default());
    lane.commit(&Family::V4.outbound(b"unstamped"), None);
    assert!(!lane.ring.stamp_departure(0));
}

#[test]
fn a_card_without_a_clock_gives_no_stamps() {
    let _limit = time_limit(PATIENCE * 2);
    connectx::rerun(&["--clock", "none"], a_ring_works_without_stamps);
}

#[test]
fn a_card_that_cannot_count_ticks_gives_no_stamps() {
    let _limit = time_limit(PATIENCE * 2);
    connectx::rerun(&["--clock", "real-time-only"], a_ring_works_without_stamps);
}
