//! The software device's cable, which passes steered frames through memory.

use std::cell::RefCell;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use warmwire_harness::{Host, PATIENCE};
use warmwire_ring::{Backend, DatagramRule, Interface, Opened, Outgoing, RingConfig, RingSize};

use crate::datagram::Datagram;
use crate::rig::{FAR_MAC, Family, Lane, Link, PORT, config, ports};
use crate::software_device::{count, set};
use crate::udp::to_port;
use crate::wire::Wire;

/// The far end's port in [`Family::inbound`] and [`Family::outbound`].
const FAR_PORT: u16 = 5000;

thread_local! {
    static FILE: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
}

/// Runs a test whose rings, and whose [`Link::wire`], are on one cable.
pub fn with_cable(test: impl FnOnce()) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("cable");
    set("CABLE", file.to_str().unwrap());
    FILE.set(Some(file));
    test();
    FILE.take();
    set("CABLE", "");
}

/// A device of the far host. It sends frames as they are, and steals what is for [`FAR_PORT`].
pub struct FarEnd(Lane);

impl FarEnd {
    /// `None` unless the test has a cable.
    pub fn open(host: &Host, mtu: u32) -> Option<Self> {
        let file = FILE.with_borrow(Clone::clone)?;
        let listing = host.sh("ip -o link show eth0");
        let interface = Interface {
            index: listing.split(':').next().unwrap().parse().unwrap(),
            name: "eth0".into(),
            mac: FAR_MAC,
            mtu,
        };
        let config = RingConfig {
            size: RingSize::Large,
            ..config(Backend::Verbs)
        };
        Some(host.enter(|| {
            set("CABLE", file.to_str().unwrap());
            set("CHARGES", "none");
            set("OFFLOADS", "none");
            let Opened {
                ring, mut steering, ..
            } = warmwire_ring::open(&interface, config).unwrap();
            for local in Family::BOTH.map(|family| family.far(FAR_PORT)) {
                steering.add(&[ports(local.ip(), FAR_PORT, 1)]).unwrap();
                (steering.add_datagrams(&[DatagramRule::Port { local }])).unwrap();
            }
            Self(Lane { ring, steering })
        }))
    }

    pub fn send(&mut self, frame: &[u8]) {
        self.0.write(frame);
        self.0.ring.commit(Outgoing {
            len: frame.len(),
            tcp_offset: 0,
            header_len: 0,
            segment_size: None,
        });
        self.0.ring.flush();
    }

    /// The next frame of the device's, or `None` once `socket` has one.
    pub fn receive_before(&mut self, socket: BorrowedFd<'_>) -> Option<Vec<u8>> {
        let (ring, deadline) = (&mut self.0.ring, Instant::now() + PATIENCE);
        loop {
            ring.acknowledge();
            ring.arm();
            if let Some(received) = ring.receive() {
                return Some(received.frame.to_vec());
            }
            // SAFETY: the ring outlives the poll.
            let channel = unsafe { BorrowedFd::borrow_raw(ring.descriptors().frames[0]) };
            let mut set = [socket, channel].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let limit = deadline.saturating_duration_since(Instant::now());
            let ready = poll(&mut set, Some(&limit.try_into().unwrap())).unwrap();
            assert!(ready > 0, "no frame arrives");
            if !set[0].revents().is_empty() {
                return None;
            }
        }
    }
}

#[test]
fn stolen_frames_take_the_cable_and_all_others_the_interface() {
    with_cable(|| {
        let link = Link::new();
        let (wire, mut lane) = (link.wire(), link.open(Backend::Verbs));
        let interface = Wire::new(&link.near);
        let next_on_interface = || {
            interface.receive_from(FAR_MAC, |frame| {
                Datagram::parse(frame, false).map(|datagram| datagram.destination)
            })
        };
        for family in Family::BOTH {
            let (local, before) = (family.near(53), count(c"cable_sends"));
            let rules = [DatagramRule::Port { local }];
            lane.steering.add_datagrams(&rules).unwrap();
            wire.send_frame(&to_port(family, 53).inbound());
            assert_eq!(lane.receive_datagram(), to_port(family, 53));
            wire.send(&family.inbound(PORT, b"there"));
            assert_eq!(lane.receive().payload, b"there");
            lane.send(&family.outbound(b"back"));
            assert_eq!(wire.receive().payload, b"back");
            assert_eq!(count(c"cable_sends") - before, 3);

            wire.send_frame(&to_port(family, 54).inbound());
            assert_eq!(next_on_interface(), family.near(54));
            lane.steering.remove_datagrams(&rules);
            wire.send_frame(&to_port(family, 53).inbound());
            assert_eq!(next_on_interface(), local);
            assert_eq!(count(c"cable_sends") - before, 3);
        }
        assert_eq!(lane.receive_within(Duration::ZERO), None);
    });
}

#[test]
fn every_device_whose_rule_matches_gets_the_frame_and_a_closed_ones_port_is_used_again() {
    with_cable(|| {
        let link = Link::new();
        let (wire, mut first) = (link.wire(), link.open(Backend::Verbs));
        // More than the cable has ports.
        for round in 0..17u8 {
            let mut second = link.open(Backend::Verbs);
            wire.send(&Family::V4.inbound(PORT, &[round]));
            assert_eq!(first.receive().payload, [round]);
            assert_eq!(second.receive().payload, [round]);
            wire.send(&Family::V4.inbound(PORT, b"left unread"));
            assert_eq!(first.receive().payload, b"left unread");
        }
        assert_eq!(count(c"cable_sends"), 2 * 17);
    });
}

#[test]
fn a_file_that_is_no_cable_is_refused_and_left_alone() {
    with_cable(|| {
        let file = FILE.with_borrow(Clone::clone).unwrap();
        std::fs::write(&file, "notes").unwrap();
        assert!(Link::new().try_open(config(Backend::Verbs)).is_err());
        assert_eq!(std::fs::read(&file).unwrap(), b"notes");
    });
}
