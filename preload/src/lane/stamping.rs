//! Timestamps of a lane's frames. A lane takes none until a socket asks.

use std::num::NonZeroU64;
use std::os::fd::BorrowedFd;

use libc::{SOF_TIMESTAMPING_RX_HARDWARE, SOF_TIMESTAMPING_TX_HARDWARE};
use warmwire_ring::ioctl::{self, Question};
use warmwire_ring::{Received, Stamps};

use super::guard::Protocols;
use super::{Lane, Port, Protocol, Tap};
use crate::sys::{self, Instant};

#[derive(Default)]
pub(super) struct Stamping {
    is_on: bool,
    has_hardware: bool,
    /// Counts the departures that the card was asked to stamp.
    serial: u32,
}

/// Names a frame whose departure the card will stamp.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    /// The protocol's key for the socket. Another protocol, or a later socket, may have it too.
    pub key: u32,
    serial: u32,
}

impl Ticket {
    fn token(self) -> u64 {
        u64::from(self.key) << 32 | u64::from(self.serial)
    }

    fn from_token(token: u64) -> Self {
        Self {
            key: (token >> 32) as u32,
            serial: token as u32,
        }
    }
}

impl Port {
    /// From now on, frames come by [`Protocol::receive_stamped`].
    pub fn start_stamping(&mut self, with_hardware: bool) {
        (self.stamping.is_on, self.is_observed) = (true, true);
        if with_hardware && !std::mem::replace(&mut self.stamping.has_hardware, true) {
            self.ring.start_hardware_stamps();
        }
    }

    /// Asks the card to stamp the frame that was just committed. [`Protocol::departed`] has the answer.
    pub fn stamp_departure(&mut self, key: u32) -> Option<Ticket> {
        self.start_stamping(true);
        let serial = self.stamping.serial.wrapping_add(1);
        self.stamping.serial = serial;
        let ticket = Ticket { key, serial };
        self.ring.stamp_departure(ticket.token()).then_some(ticket)
    }

    /// The `now` with which a protocol gets the frame that the ring has just given.
    #[inline(always)]
    pub(super) fn time_for<P: Protocol + ?Sized>(&self, protocol: &P, now: Instant) -> Instant {
        match protocol.wants_arrival_times() {
            true => self.arrival().min(now),
            false => now,
        }
    }

    /// When that frame came, on the monotonic clock.
    #[inline(never)]
    fn arrival(&self) -> Instant {
        (self.ring.received_stamps().software).map_or(Self::NEVER, |stamp| {
            let (now, wall) = sys::now_and_wall_nanos();
            let age = wall.saturating_sub(stamp.get());
            Instant::from_nanos(now.as_nanos().saturating_sub(age))
        })
    }

    pub fn set_tap(&mut self, tap: Option<Box<Tap>>) {
        self.is_observed = tap.is_some() || self.stamping.is_on;
        self.tap = tap;
    }
}

impl Lane {
    /// Whether the kernel could give a hardware stamp that these `SO_TIMESTAMPING` flags ask for, and
    /// the ring cannot. Any socket serves to ask the driver.
    pub fn withholds_stamps(&self, flags: u32, socket: BorrowedFd) -> bool {
        let bit = |is_lacking: bool, flag: u32| if is_lacking { flag } else { 0 };
        let lacking = bit(!self.hardware_stamps.receive, SOF_TIMESTAMPING_RX_HARDWARE)
            | bit(!self.hardware_stamps.transmit, SOF_TIMESTAMPING_TX_HARDWARE);
        let ask = || {
            let name = self.interface.name.as_bytes();
            ioctl::ethtool(socket, name, Question::Timestamping).map_or(0, |answer| answer.0[1])
        };
        flags & lacking != 0 && self.driver_stamps.get_or_init(ask) & flags & lacking != 0
    }
}

/// Sorts what the ring has just given, on a lane that stamps or is being captured.
#[cold]
#[inline(never)]
pub(super) fn take_observed<P: Protocol>(
    own: &mut P,
    protocols: &mut Protocols,
    port: &mut Port,
    received: Received,
) {
    if received.frame.is_empty() {
        while let Some(departure) = port.ring.take_departure() {
            let (ticket, time) = (Ticket::from_token(departure.token), departure.hardware);
            own.departed(port, ticket, time);
            protocols.each_other(own, |other| other.departed(port, ticket, time));
        }
        return;
    }
    if let Some(tap) = &port.tap {
        tap.received(received.frame);
    }
    let stamps = (port.stamping.is_on).then(|| with_software(port.ring.received_stamps()));
    let mut offer = |protocol: &mut dyn Protocol| {
        let now = port.time_for(protocol, port.now);
        match stamps {
            Some(stamps) => protocol.receive_stamped(now, received, stamps, &mut port.waiting),
            None => protocol.receive(now, received),
        }
    };
    let mut is_taken = offer(own);
    protocols.each_other(own, |other| is_taken = is_taken || offer(other));
}

/// Where the ring does not know when a frame came, software first saw it now.
fn with_software(stamps: Stamps) -> Stamps {
    Stamps {
        software: stamps.software.or_else(wall_clock),
        ..stamps
    }
}

/// A software stamp for this moment.
pub fn wall_clock() -> Option<NonZeroU64> {
    NonZeroU64::new(sys::wall_nanos())
}
