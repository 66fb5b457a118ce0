//! A `packet` ring that starts small, and grows while frames arrive.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use rustix::net::{AddressFamily, SocketType, socket};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use warmwire_harness::{PATIENCE, wait_until};
use warmwire_ring::descriptor::Descriptor;
use warmwire_ring::{Backend, Inbox, RingConfig, RingSize, open_to_grow};

use crate::rig::Family::V4;
use crate::rig::{Lane, Link, PORT, config};
use crate::segment::{Segment, noise};
use crate::wire::Wire;

fn open_small(link: &Link) -> Lane {
    let config = RingConfig {
        size: RingSize::Large,
        ..config(Backend::Packet)
    };
    Lane::new(open_to_grow(&link.interface(), (config, true), false, &|| None).unwrap())
}

fn large_inbox() -> Inbox {
    let socket = socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
    let unprepared = Inbox::map(Descriptor::keep(socket).unwrap());
    let (socket, error) = unprepared.err().expect("it has no ring yet");
    assert_eq!(error.kind(), std::io::ErrorKind::InvalidInput);
    Inbox::prepare(socket.as_fd()).unwrap();
    Inbox::map(socket).expect("it has a ring")
}

/// Gives the frames that the small ring still had.
fn grow(lane: &mut Lane, larger: Inbox) -> Vec<Segment> {
    assert!(lane.ring.begin_growth(larger).is_ok());
    let rest = std::iter::from_fn(|| lane.try_receive()).collect();
    assert!(lane.ring.finish_growth().is_some() && !lane.ring.can_grow());
    rest
}

/// Every seventh is too long for a slot.
fn numbered(sequence: u32) -> Segment {
    let len = if sequence.is_multiple_of(7) { 3000 } else { 10 };
    Segment {
        sequence,
        ..V4.inbound(PORT, &noise(len))
    }
}

fn lost_of_a_burst(lane: &mut Lane, wire: &Wire) -> u64 {
    const LEN: u64 = 3000;
    let before = lane.ring.counters();
    (0..LEN).for_each(|_| wire.send(&V4.inbound(PORT, b"burst")));
    let (mut kept, mut lost) = (0, 0);
    wait_until("each frame is received or counted as lost", || {
        kept += std::iter::from_fn(|| lane.try_receive()).count() as u64;
        lane.ring.maintain().unwrap();
        lost = lane.ring.counters().receive_drops - before.receive_drops;
        kept + lost == LEN
    });
    lost
}

#[test]
fn a_grown_ring_keeps_a_longer_burst_and_its_rules() {
    let link = Link::new();
    let (wire, mut lane) = (link.wire(), open_small(&link));
    assert!(lost_of_a_burst(&mut lane, &wire) > 0);
    grow(&mut lane, large_inbox());
    assert_eq!(lost_of_a_burst(&mut lane, &wire), 0);

    lane.steering.add(&[V4.port(PORT + 1)]).unwrap();
    let frames = [1, 2].map(|above| (V4.inbound(PORT + above, b""), above == 1));
    crate::steering::probe(&mut lane, &wire, frames);
    lane.exchange(&wire, b"grown");
}

#[test]
fn each_frame_of_a_stream_arrives_once_and_in_order_across_the_growth() {
    /// The sender stays within this many frames of the reader, so that no ring overflows.
    const WINDOW: u32 = 500;
    let everywhere = sched_getaffinity(None).unwrap();
    let link = Link::with_mtu(4000);
    let (wire, here) = (link.wire(), sched_getaffinity(None).unwrap());
    let is_other = |&cpu: &usize| everywhere.is_set(cpu) && !here.is_set(cpu);
    let other_cpu = (0..CpuSet::MAX_CPU).find(is_other);
    for _ in 0..10 {
        let (mut lane, larger) = (open_small(&link), large_inbox());
        let (read, is_over) = (AtomicU32::new(0), AtomicBool::new(false));
        let send = || {
            if let Some(cpu) = other_cpu {
                let mut there = CpuSet::new();
                there.set(cpu);
                sched_setaffinity(None, &there).unwrap();
            }
            let mut next = 0;
            while !is_over.load(Relaxed) {
                if next < read.load(Relaxed) + WINDOW {
                    wire.send(&numbered(next));
                    next += 1;
                } else {
                    std::thread::yield_now();
                }
            }
        };
        let mut got = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(send);
            let read_to = |lane: &mut Lane, got: &mut Vec<_>, end| {
                while got.len() < end
                    && let Some(segment) = lane.receive_within(PATIENCE)
                {
                    got.push(segment);
                    read.store(got.len() as u32, Relaxed);
                }
            };
            read_to(&mut lane, &mut got, 1000);
            got.extend(grow(&mut lane, larger));
            read.store(got.len() as u32, Relaxed);
            read_to(&mut lane, &mut got, 3000);
            is_over.store(true, Relaxed);
        });
        let wrong = (0..).zip(&got).find(|&(n, it)| *it != numbered(n));
        assert_eq!(wrong.map(|(n, it)| (n, it.sequence)), None);
        assert_eq!(got.len(), 3000);
    }
}
