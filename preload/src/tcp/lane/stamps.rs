//! Timestamps of a connection's bytes: when they came, and when they left and were acknowledged.
//!
//! The stack knows nothing of them. On a lane that stamps, each frame is looked at here as well.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use libc::{SOF_TIMESTAMPING_OPT_ID, SOF_TIMESTAMPING_OPT_ID_TCP, SOF_TIMESTAMPING_TX_ACK};
use smallvec::SmallVec;
use warmwire_host::handoff::StampIds;
use warmwire_ring::{Outgoing, Received, Stamps};
use warmwire_stack::{ConnectionId, Progress, Readiness};

use super::{Connection, State};
use crate::lane::{Port, Protocol, Ticket};
use crate::readiness::Waiting;
use crate::sys::Instant;
use crate::transport::{
    Departing, ErrorQueue, Point, SendPoints, SentStamp, StampReport, Timestamps, looped_back,
};

/// Beyond this many unread segments, or unacknowledged writes, the newest share a stamp. So they do
/// on Linux, when it merges its buffers.
const MOST_MARKS: usize = 4096;
/// Linux's default for `tcp_rmem`.
const USUAL_RECEIVE_BUFFER: usize = 128 << 10;

/// The stamps of the bytes before `end`, back to those of the previous arrival.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    end: u32,
    stamps: Stamps,
}

/// A write that asked for stamps, which are those of the byte before `end`.
struct Write {
    end: u32,
    points: SendPoints,
    /// Set once it has been sent: the segment's data, which comes back with the last stamp.
    payload: Option<Vec<u8>>,
}

/// What a connection has once the program has asked it for any stamp.
#[derive(Default)]
pub struct Stamping {
    arrivals: VecDeque<Arrival>,
    /// Those of the last byte that a receive gave, if it came since the lane began to stamp.
    pub last_read: Option<Stamps>,
    /// In the order of the stream.
    writes: VecDeque<Write>,
    /// With `OPT_ID`: the sequence number of the byte whose id is zero.
    first_id: Option<u32>,
    queue: ErrorQueue,
}

/// Whether one sequence number is at or after another.
fn has_reached(sequence: u32, mark: u32) -> bool {
    sequence.wrapping_sub(mark) as i32 >= 0
}

impl Stamping {
    fn note_arrival(&mut self, progress: Progress, stamps: Stamps) {
        self.forget_read(progress);
        if self.arrivals.len() == MOST_MARKS {
            self.arrivals.pop_back();
        }
        let end = progress.received;
        self.arrivals.push_back(Arrival { end, stamps });
    }

    fn forget_read(&mut self, progress: Progress) {
        let read = (self.arrivals).partition_point(|it| has_reached(progress.read, it.end));
        self.arrivals.drain(..read);
    }

    /// For a receive that gave `count` bytes, from where `before` says.
    pub fn note_read(&mut self, before: Progress, count: usize) {
        self.forget_read(before);
        let end = before.read.wrapping_add(count as u32);
        let place = (self.arrivals).partition_point(|it| !has_reached(it.end, end));
        self.last_read = self.arrivals.get(place).map(|it| it.stamps);
    }

    fn note_write(&mut self, end: u32, mut points: SendPoints) {
        if self.writes.len() == MOST_MARKS
            && let Some(last) = self.writes.pop_back()
        {
            points = points.union(last.points);
        }
        self.writes.push_back(Write {
            end,
            points,
            payload: None,
        });
    }

    fn id_of(&self, write: &Write) -> u32 {
        (self.first_id).map_or(0, |first| write.end.wrapping_sub(1).wrapping_sub(first))
    }

    /// The stamps that a frame is to get, whose `payload` starts at sequence number `start`.
    fn departing(
        &mut self,
        wanted: Timestamps,
        (start, payload): (u32, &[u8]),
        frame: &[u8],
    ) -> SmallVec<[Departing; 1]> {
        let place = |end| (self.writes).partition_point(|it| has_reached(end, it.end));
        let (first, mut after) = (
            place(start),
            place(start.wrapping_add(payload.len() as u32)),
        );
        // As on Linux, writes that first leave in one segment get one stamp, with the id of the last.
        let unsent = (first..after).find(|&index| self.writes[index].payload.is_none());
        if let Some(unsent) = unsent {
            let merged = self.writes.drain(unsent..after - 1);
            let points = merged.fold(SendPoints::default(), |all, it| all.union(it.points));
            let write = &mut self.writes[unsent];
            write.points = write.points.union(points);
            write.payload = Some(looped_back(wanted, payload));
            after = unsent + 1;
        }
        let writes = self.writes.range(first..after);
        (writes.map(|it| Departing::new(wanted, it.points, self.id_of(it), frame))).collect()
    }

    /// True if the error queue has grown.
    fn note_acknowledged(&mut self, progress: Progress, stamps: Stamps, limit: usize) -> bool {
        let mut has_added = false;
        while let Some(write) = self.writes.front()
            && has_reached(progress.acknowledged, write.end)
        {
            let (id, is_wanted) = (self.id_of(write), write.points.has(SOF_TIMESTAMPING_TX_ACK));
            let payload = self.writes.pop_front().and_then(|it| it.payload);
            let stamp = SentStamp {
                point: Point::Acknowledged,
                id,
                stamps: Stamps {
                    hardware: None,
                    ..stamps
                },
                packet: payload.unwrap_or_default(),
            };
            has_added |= is_wanted && self.queue.push(stamp, limit);
        }
        has_added
    }
}

impl Connection {
    /// Whether the error queue has an entry.
    #[inline]
    pub fn has_sent_stamp(&self) -> bool {
        (self.stamping.as_ref()).is_some_and(|it| !it.queue.is_empty())
    }

    /// What a hand-off needs for the ids to go on.
    pub(super) fn stamp_ids(&self) -> Option<StampIds> {
        let (first, wanted) = (
            self.stamping.as_ref()?.first_id?,
            self.attributes.options().timestamps,
        );
        Some(StampIds {
            flags: wanted.flags(),
            is_new: wanted.timestamping_name() == libc::SO_TIMESTAMPING_NEW,
            first,
        })
    }

    /// With the program's options, and the limit on the error queue.
    fn stamping(&mut self) -> Option<(&mut Stamping, Timestamps, usize)> {
        let (stamping, options) = (self.stamping.as_deref_mut()?, self.attributes.options());
        let limit = options.stack.receive_buffer.unwrap_or(USUAL_RECEIVE_BUFFER);
        Some((stamping, options.timestamps, limit))
    }
}

impl State {
    /// Puts a connection's timestamp options into effect.
    #[cold]
    pub fn follow_timestamps(&mut self, port: &mut Port, key: u32) {
        let connection = &mut self.connections[key];
        let (id, wanted) = (connection.id, connection.attributes.options().timestamps);
        if !wanted.is_on() && connection.stamping.is_none() {
            return;
        }
        connection.fast_send_id = match wanted.send_points().is_empty() {
            true => id,
            false => ConnectionId::NONE,
        };
        let progress = self.stack.progress(id).unwrap_or_default();
        let first = match wanted.has(SOF_TIMESTAMPING_OPT_ID_TCP) {
            true => progress.written,
            false => progress.acknowledged,
        };
        let stamping = self.start_stamping(port, key);
        // Ids start again only when the flag is switched on.
        stamping.first_id =
            (wanted.has(SOF_TIMESTAMPING_OPT_ID)).then(|| stamping.first_id.unwrap_or(first));
    }

    fn start_stamping(&mut self, port: &mut Port, key: u32) -> &mut Stamping {
        let connection = &mut self.connections[key];
        port.start_stamping(connection.attributes.options().timestamps.wants_hardware());
        let id = connection.id;
        connection.stamping.get_or_insert_with(|| {
            // It may be of an earlier connection with this id.
            let received = self.stack.progress(id).map(|it| it.received);
            let newest = self.newest_arrivals.get(id.index()).copied().flatten();
            Box::new(Stamping {
                arrivals: (newest.into_iter().filter(|it| Some(it.end) == received)).collect(),
                ..Stamping::default()
            })
        })
    }

    /// Ends a call that has written bytes. `points` are those of its control message.
    #[inline]
    pub fn stamp_write(&mut self, port: &mut Port, key: u32, points: Option<SendPoints>) {
        if points.is_some() || self.connections[key].stamping.is_some() {
            self.note_write(port, key, points);
        }
    }

    #[inline(never)]
    fn note_write(&mut self, port: &mut Port, key: u32, points: Option<SendPoints>) {
        let connection = &self.connections[key];
        let points = points.unwrap_or(connection.attributes.options().timestamps.send_points());
        if let Some(progress) = self.stack.progress(connection.id)
            && !points.is_empty()
        {
            (self.start_stamping(port, key)).note_write(progress.written, points);
        }
    }

    /// Takes the oldest entry of a connection's error queue.
    pub fn take_sent_stamp(&mut self, key: u32) -> Option<StampReport> {
        let connection = &mut self.connections[key];
        Some(StampReport {
            is_v6: connection.attributes.v6,
            wanted: connection.attributes.options().timestamps,
            stamp: connection.stamping.as_mut()?.queue.pop()?,
        })
    }

    pub(super) fn take_stamped_frame(
        &mut self,
        now: Instant,
        (received, stamps): (Received, Stamps),
        waiting: &mut Waiting,
    ) -> bool {
        // The frame may end the connection, which then cannot be found.
        let id = self.stack.receiver_of(received.frame);
        let before = id.and_then(|id| self.stack.progress(id));
        let is_taken = self.receive(now, received);
        let Some((id, after)) = id.and_then(|id| Some((id, self.stack.progress(id)?))) else {
            return is_taken;
        };
        let has_data = before.is_some_and(|before| before.received != after.received);
        let connection = self.connections.get(self.connections.key_of(id));
        match connection.and_then(Connection::stamping) {
            Some((stamping, _, limit)) => {
                if has_data {
                    stamping.note_arrival(after, stamps);
                }
                if stamping.note_acknowledged(after, stamps, limit) {
                    self.wake_waiters(waiting, id, Readiness::ERROR);
                }
            }
            None if has_data => {
                if self.newest_arrivals.len() <= id.index() {
                    self.newest_arrivals.resize(id.index() + 1, None);
                }
                let end = after.received;
                self.newest_arrivals[id.index()] = Some(Arrival { end, stamps });
            }
            None => {}
        }
        is_taken
    }

    /// Commits a frame on a lane that stamps or is being captured.
    #[cold]
    #[inline(never)]
    pub(super) fn commit_observed(&mut self, port: &mut Port, layout: Outgoing) {
        let Some(room) = port.ring.reserve() else {
            return;
        };
        let data = (room.get(..layout.len)).and_then(|frame| self.stack.data_in(frame));
        let key = data.map(|data| self.connections.key_of(data.id));
        let stamping = key.and_then(|key| self.connections.get(key)?.stamping());
        let stamping = stamping.filter(|(stamping, ..)| !stamping.writes.is_empty());
        if layout.segment_size.is_some() {
            if stamping.is_none() && port.tap.is_none() {
                return self.commit_long(port, layout);
            }
            let payload = self.stack.take_payload().into_iter().flatten();
            layout.fill(room, &payload.collect::<SmallVec<[_; 20]>>());
        }
        if let Some(tap) = &port.tap {
            tap.sent(room, layout.len);
        }
        let (Some(data), Some(key), Some((stamping, wanted, limit))) = (data, key, stamping) else {
            return port.ring.commit(layout);
        };
        let frame = &room[..layout.len];
        let departing =
            stamping.departing(wanted, (data.start, &frame[layout.header_len..]), frame);
        port.ring.commit(layout);
        let mut has_added = false;
        for frame in departing {
            has_added |= stamping.queue.committed(port, key, frame, limit);
        }
        if has_added {
            self.wake_waiters(&mut port.waiting, data.id, Readiness::ERROR);
        }
    }

    pub(super) fn take_departure(&mut self, port: &mut Port, ticket: Ticket, time: NonZeroU64) {
        if let Some(connection) = self.connections.get(ticket.key)
            && let id = connection.id
            && let Some((stamping, _, limit)) = connection.stamping()
            && stamping.queue.departed(ticket, time, limit)
        {
            self.wake_waiters(&mut port.waiting, id, Readiness::ERROR);
        }
    }
}
