//! A socket's transmit timestamps, on their way to `MSG_ERRQUEUE`.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU64;

use libc::*;
use warmwire_ring::{ETHERNET_HEADER, Stamps};

use super::{SendPoints, Timestamps};
use crate::lane::{Port, Ticket, wall_clock};

/// About what Linux charges to the receive buffer for an entry, beside its packet.
const OVERHEAD: usize = 832;
/// The card never answers for a frame that a reset has lost, so the oldest are given up.
const MOST_AWAITED: usize = 4096;

/// `SCM_TSTAMP_*`.
#[derive(Clone, Copy)]
pub enum Point {
    Sent = 0,
    Scheduled = 1,
    Acknowledged = 2,
}

pub struct SentStamp {
    pub point: Point,
    /// Zero without `OPT_ID`.
    pub id: u32,
    pub stamps: Stamps,
    /// Empty with `OPT_TSONLY`.
    pub packet: Vec<u8>,
}

/// An entry, and what `recvmsg` needs to know of its socket.
pub struct StampReport {
    pub stamp: SentStamp,
    pub wanted: Timestamps,
    /// The socket is `AF_INET6`, so its messages have IPv6's form whatever the packet.
    pub is_v6: bool,
}

impl StampReport {
    /// The frame's source address, if a frame comes back. An acknowledgement's stamp has only the data.
    pub fn source(&self) -> Option<Ipv6Addr> {
        let packet = self.stamp.packet.get(ETHERNET_HEADER..)?;
        match (self.stamp.point, packet.first()? >> 4) {
            (Point::Acknowledged, _) => None,
            (_, 4) => Some(Ipv4Addr::from(*packet.get(12..)?.first_chunk::<4>()?).to_ipv6_mapped()),
            _ => Some(Ipv6Addr::from(*packet.get(8..)?.first_chunk::<16>()?)),
        }
    }
}

/// A frame that is about to be committed, and the stamps that it is to get.
pub struct Departing {
    wanted: Timestamps,
    points: SendPoints,
    id: u32,
    time: Option<NonZeroU64>,
    packet: Vec<u8>,
}

impl Departing {
    /// Reads the clock. A commit may send at once, so a later reading could follow the peer's answer.
    pub fn new(wanted: Timestamps, points: SendPoints, id: u32, frame: &[u8]) -> Self {
        Self {
            wanted,
            points,
            id,
            packet: looped_back(wanted, frame),
            time: wall_clock(),
        }
    }
}

/// What comes back with a stamp.
pub fn looped_back(wanted: Timestamps, packet: &[u8]) -> Vec<u8> {
    match wanted.has(SOF_TIMESTAMPING_OPT_TSONLY) {
        true => Vec::new(),
        false => packet.to_vec(),
    }
}

/// A method that gives true has added an entry: the caller must wake the socket with `POLLERR`.
/// `limit` is the socket's `SO_RCVBUF`. As on Linux, a stamp that does not fit is dropped.
#[derive(Default)]
pub struct ErrorQueue {
    entries: VecDeque<SentStamp>,
    charged: usize,
    /// Entries that lack only the card's stamp, in the order of their frames.
    awaited: VecDeque<(Ticket, SentStamp)>,
}

impl ErrorQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn push(&mut self, stamp: SentStamp, limit: usize) -> bool {
        let charged = self.charged + OVERHEAD + stamp.packet.len();
        let fits = charged < limit;
        if fits {
            self.charged = charged;
            self.entries.push_back(stamp);
        }
        fits
    }

    pub fn pop(&mut self) -> Option<SentStamp> {
        let stamp = self.entries.pop_front()?;
        self.charged -= OVERHEAD + stamp.packet.len();
        Some(stamp)
    }

    /// Comes between the frame's commit and the ring's next use. `key` comes back in the [`Ticket`].
    pub fn committed(&mut self, port: &mut Port, key: u32, frame: Departing, limit: usize) -> bool {
        let entry = |point, software| SentStamp {
            point,
            id: frame.id,
            stamps: Stamps {
                software,
                hardware: None,
            },
            packet: frame.packet.clone(),
        };
        let mut has_added = frame.points.has(SOF_TIMESTAMPING_TX_SCHED)
            && self.push(entry(Point::Scheduled, frame.time), limit);
        let ticket = (frame.points.has(SOF_TIMESTAMPING_TX_HARDWARE))
            .then(|| port.stamp_departure(key))
            .flatten();
        if let Some(ticket) = ticket {
            if self.awaited.len() == MOST_AWAITED {
                self.awaited.pop_front();
            }
            self.awaited.push_back((ticket, entry(Point::Sent, None)));
        }
        // The card's stamp replaces that of software, unless the program wants both.
        if frame.points.has(SOF_TIMESTAMPING_TX_SOFTWARE)
            && (ticket.is_none() || frame.wanted.has(SOF_TIMESTAMPING_OPT_TX_SWHW))
        {
            has_added |= self.push(entry(Point::Sent, frame.time), limit);
        }
        has_added
    }

    /// Takes the card's stamp, if the ticket is this socket's.
    pub fn departed(&mut self, ticket: Ticket, hardware: NonZeroU64, limit: usize) -> bool {
        let place = self.awaited.iter().position(|(it, _)| *it == ticket);
        // The members of a bond answer in any order.
        let found = place.and_then(|place| self.awaited.remove(place));
        found.is_some_and(|(_, mut stamp)| {
            stamp.stamps.hardware = Some(hardware);
            self.push(stamp, limit)
        })
    }
}
