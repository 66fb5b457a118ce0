//! What a program has asked for with `SO_TIMESTAMP`, `SO_TIMESTAMPNS` and `SO_TIMESTAMPING`.

use std::ffi::c_int;
use std::num::NonZeroU64;

use libc::*;
use smallvec::SmallVec;
use warmwire_ring::Stamps;

/// The flags that ask for a stamp of what is sent. A control message replaces them for one call.
const SEND_POINTS: u32 = SOF_TIMESTAMPING_TX_SCHED
    | SOF_TIMESTAMPING_TX_SOFTWARE
    | SOF_TIMESTAMPING_TX_HARDWARE
    | SOF_TIMESTAMPING_TX_ACK;
/// A socket with any other flag is the kernel's.
const IMPLEMENTED: u32 = SEND_POINTS
    | SOF_TIMESTAMPING_RX_SOFTWARE
    | SOF_TIMESTAMPING_RX_HARDWARE
    | SOF_TIMESTAMPING_SOFTWARE
    | SOF_TIMESTAMPING_SYS_HARDWARE
    | SOF_TIMESTAMPING_RAW_HARDWARE
    | SOF_TIMESTAMPING_OPT_ID
    | SOF_TIMESTAMPING_OPT_ID_TCP
    | SOF_TIMESTAMPING_OPT_TSONLY
    | SOF_TIMESTAMPING_OPT_TX_SWHW
    | SOF_TIMESTAMPING_OPT_RX_FILTER;
const NANOS: u64 = 1_000_000_000;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Timestamps {
    /// `SO_TIMESTAMP` or `SO_TIMESTAMPNS`, which replace each other.
    simple: Option<Unit>,
    /// The option that was set last had its `_NEW` name. That holds for every message.
    is_new: bool,
    /// `SO_TIMESTAMPING`.
    flags: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Unit {
    Micros,
    Nanos,
}

/// The points at which one send is to be stamped, as `SOF_TIMESTAMPING_TX_*` flags.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct SendPoints(u32);

impl SendPoints {
    /// From a control message. `None` if it has a flag that we leave to the kernel.
    pub fn new(flags: u32) -> Option<Self> {
        (flags & !SEND_POINTS == 0).then_some(Self(flags))
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn flags(self) -> u32 {
        self.0
    }
}

/// A control message at `SOL_SOCKET`: its type and its words.
pub type StampMessage = (c_int, SmallVec<[u64; 6]>);

impl Timestamps {
    pub fn is_option(level: c_int, name: c_int) -> bool {
        let is_simple = matches!(
            name,
            SO_TIMESTAMP | SO_TIMESTAMP_NEW | SO_TIMESTAMPNS | SO_TIMESTAMPNS_NEW
        );
        (level == SOL_SOCKET && is_simple) || Self::is_timestamping(level, name)
    }

    pub fn is_timestamping(level: c_int, name: c_int) -> bool {
        level == SOL_SOCKET && matches!(name, SO_TIMESTAMPING | SO_TIMESTAMPING_NEW)
    }

    /// Follows an option that the kernel has accepted.
    pub fn set(&mut self, name: c_int, value: c_int) {
        let is_new = matches!(
            name,
            SO_TIMESTAMP_NEW | SO_TIMESTAMPNS_NEW | SO_TIMESTAMPING_NEW
        );
        match name {
            SO_TIMESTAMPING | SO_TIMESTAMPING_NEW => self.flags = value as u32,
            _ if value == 0 => return self.simple = None,
            SO_TIMESTAMP | SO_TIMESTAMP_NEW => self.simple = Some(Unit::Micros),
            _ => self.simple = Some(Unit::Nanos),
        }
        self.is_new = is_new;
    }

    /// False if only the kernel can serve the socket. See also
    /// [`Lane::withholds_stamps`](crate::lane::Lane::withholds_stamps).
    pub fn is_implemented(self) -> bool {
        self.flags & !IMPLEMENTED == 0
    }

    pub fn is_on(self) -> bool {
        self.simple.is_some() || self.flags != 0
    }

    pub fn flags(self) -> u32 {
        self.flags
    }

    pub fn has(self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Whether the card's stamps of arriving frames would be reported.
    pub fn wants_hardware(self) -> bool {
        self.reports(SOF_TIMESTAMPING_RAW_HARDWARE, SOF_TIMESTAMPING_RX_HARDWARE)
    }

    /// Whether an option would report the stamps of what is received.
    pub fn may_report_arrivals(self) -> bool {
        self.simple.is_some() || self.has(SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_RAW_HARDWARE)
    }

    /// Those of a send without a control message.
    pub fn send_points(self) -> SendPoints {
        SendPoints(self.flags & SEND_POINTS)
    }

    /// The name under which `SO_TIMESTAMPING` is set and reported.
    pub fn timestamping_name(self) -> c_int {
        match self.is_new {
            true => SO_TIMESTAMPING_NEW,
            false => SO_TIMESTAMPING,
        }
    }

    /// The messages that go with received data.
    pub fn of_arrival(self, stamps: Stamps) -> impl Iterator<Item = StampMessage> {
        let software = self.reports(SOF_TIMESTAMPING_SOFTWARE, SOF_TIMESTAMPING_RX_SOFTWARE);
        self.messages(stamps, software, self.wants_hardware())
    }

    /// The messages that go with an entry of the error queue.
    pub fn of_departure(self, mut stamps: Stamps) -> impl Iterator<Item = StampMessage> {
        if self.simple.is_some() {
            // Linux makes one up for a hardware stamp, since that message cannot be left out.
            stamps.software = stamps.software.or_else(crate::lane::wall_clock);
        }
        let software = self.has(SOF_TIMESTAMPING_SOFTWARE);
        self.messages(stamps, software, self.has(SOF_TIMESTAMPING_RAW_HARDWARE))
    }

    /// Without `OPT_RX_FILTER`, a socket is also shown the stamps that were taken for others.
    fn reports(self, clock: u32, receive_point: u32) -> bool {
        self.has(clock) && (self.has(receive_point) || !self.has(SOF_TIMESTAMPING_OPT_RX_FILTER))
    }

    fn messages(
        self,
        stamps: Stamps,
        shows_software: bool,
        shows_hardware: bool,
    ) -> impl Iterator<Item = StampMessage> {
        let simple = self.simple.zip(stamps.software).map(|(unit, time)| {
            let [seconds, nanos] = timespec_words(Some(time));
            let (name, fraction) = match (unit, self.is_new) {
                (Unit::Micros, false) => (SO_TIMESTAMP, nanos / 1000),
                (Unit::Micros, true) => (SO_TIMESTAMP_NEW, nanos / 1000),
                (Unit::Nanos, false) => (SO_TIMESTAMPNS, nanos),
                (Unit::Nanos, true) => (SO_TIMESTAMPNS_NEW, nanos),
            };
            (name, SmallVec::from_slice(&[seconds, fraction]))
        });
        let software = stamps.software.filter(|_| shows_software);
        let hardware = stamps.hardware.filter(|_| shows_hardware);
        let both = software.or(hardware).map(|_| {
            let times = [software, None, hardware].map(timespec_words);
            (self.timestamping_name(), times.as_flattened().into())
        });
        simple.into_iter().chain(both)
    }
}

fn timespec_words(time: Option<NonZeroU64>) -> [u64; 2] {
    time.map_or([0; 2], |time| [time.get() / NANOS, time.get() % NANOS])
}
