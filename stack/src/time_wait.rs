//! Flows in TIME_WAIT (RFC 9293, 3.6.1), and when one may be used again (RFC 6191).

use slab::Slab;

use crate::connection::route;
use crate::key::Key;
use crate::secret::Origin;
use crate::sequence::Seq;
use crate::table::Table;
use crate::wire::{Flags, Header, Reply, Segment, Timestamp};
use crate::{Instant, Path};

/// Linux's `TCP_TIMEWAIT_LEN`, and its `tcp_invalid_ratelimit`, in microseconds.
const DURATION: u32 = 60_000_000;
const INVALID_INTERVAL: u32 = 500_000;
const NONE: u32 = u32::MAX;

/// All that is left of a connection.
#[derive(Clone, Copy, Debug)]
pub struct TimeWaitState {
    pub key: Key,
    pub path: Path,
    pub hop_limit: Option<u8>,
    pub traffic_class: u8,
    pub send_next: Seq,
    pub receive_next: Seq,
    pub window: u16,
    pub timestamps: bool,
    pub timestamp_offset: u32,
    pub recent_timestamp: u32,
    /// The clock when the connection ended.
    pub last_tick: u32,
    pub quiet_until: Instant,
}

/// What a segment means to a flow in TIME_WAIT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    Ignore,
    Acknowledge,
    /// The peer missed our ACK: send it again, and wait afresh.
    Restart,
    /// A SYN that cannot be an old duplicate.
    Reopen,
    Reset,
}

impl TimeWaitState {
    pub fn ack(&self, now: Instant) -> Option<Reply> {
        let header = Header {
            seq: self.send_next,
            ack: self.receive_next,
            flags: Flags::ACK,
            window: self.window,
            timestamp: self.timestamps.then(|| Timestamp {
                value: now.ticks().wrapping_add(self.timestamp_offset),
                echo: self.recent_timestamp,
            }),
            ..Header::default()
        };
        Reply::new(
            self.key,
            route(&self.path, self.hop_limit, self.traffic_class),
            header,
        )
    }

    pub fn react(&mut self, now: Instant, segment: &Segment) -> Reaction {
        let stamp = segment.timestamp.filter(|_| self.timestamps);
        let age = stamp.map_or(0, |stamp| {
            self.recent_timestamp.wrapping_sub(stamp.value) as i32
        });
        let bare = segment.end() == segment.seq;
        if segment.has(Flags::RST) {
            // A reset ends TIME_WAIT, as on Linux and against RFC 1337: the peer has forgotten the
            // flow.
            let exact = segment.seq == self.receive_next && age <= 0;
            return if exact {
                Reaction::Reset
            } else {
                Reaction::Ignore
            };
        }
        if segment.is_opening() && (age < 0 || (age == 0 && segment.seq > self.receive_next)) {
            return Reaction::Reopen;
        }
        if segment.has(Flags::FIN) && segment.end() == self.receive_next && age <= 0 {
            self.recent_timestamp = stamp.map_or(self.recent_timestamp, |stamp| stamp.value);
            return Reaction::Restart;
        }
        if bare && segment.seq == self.receive_next {
            return Reaction::Ignore;
        }
        if bare || segment.has(Flags::SYN) {
            if now < self.quiet_until {
                return Reaction::Ignore;
            }
            self.quiet_until = now.plus_micros(INVALID_INTERVAL);
        }
        Reaction::Acknowledge
    }

    /// Numbers for a new connection that the old one's duplicates cannot be taken for.
    pub fn successor(&self, now: Instant, fresh: Origin) -> Origin {
        let beyond = self.send_next + 0xffff + 2;
        let same_tick = now.ticks() == self.last_tick;
        Origin {
            sequence: fresh.sequence.max(beyond),
            timestamp_offset: self.timestamp_offset.wrapping_add(same_tick.into()),
        }
    }
}

struct Entry {
    state: TimeWaitState,
    expires: Instant,
    older: u32,
    newer: u32,
}

/// All waits are equally long, so a list in order of arrival is the timer.
pub struct TimeWait {
    entries: Slab<Entry>,
    table: Table,
    oldest: u32,
    newest: u32,
    earliest: Instant,
}

impl TimeWait {
    pub fn new() -> Self {
        Self {
            entries: Slab::new(),
            table: Table::default(),
            oldest: NONE,
            newest: NONE,
            earliest: Instant::NEVER,
        }
    }

    pub fn reserve(&mut self, flows: usize) {
        self.entries.reserve(flows);
        self.table.reserve(flows);
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn earliest(&self) -> Instant {
        self.earliest
    }

    pub fn oldest(&self) -> Option<&TimeWaitState> {
        self.entries
            .get(self.oldest as usize)
            .map(|entry| &entry.state)
    }

    fn index(&self, hash: u32, key: &Key) -> Option<u32> {
        (self.table).find(hash, |index| self.entries[index as usize].state.key == *key)
    }

    pub fn get(&self, hash: u32, key: &Key) -> Option<&TimeWaitState> {
        self.index(hash, key)
            .map(|index| &self.entries[index as usize].state)
    }

    pub fn get_mut(&mut self, hash: u32, key: &Key) -> Option<&mut TimeWaitState> {
        self.index(hash, key)
            .map(|index| &mut self.entries[index as usize].state)
    }

    pub fn insert(&mut self, now: Instant, hash: u32, state: TimeWaitState) {
        let expires = now.plus_micros(DURATION);
        let entry = Entry {
            state,
            expires,
            older: self.newest,
            newer: NONE,
        };
        let index = self.entries.insert(entry) as u32;
        match self.entries.get_mut(self.newest as usize) {
            Some(older) => older.newer = index,
            None => (self.oldest, self.earliest) = (index, expires),
        }
        self.newest = index;
        self.table.insert(hash, index);
    }

    pub fn restart(&mut self, now: Instant, hash: u32, key: &Key) {
        if let Some(state) = self.remove(hash, key) {
            self.insert(now, hash, state);
        }
    }

    pub fn remove(&mut self, hash: u32, key: &Key) -> Option<TimeWaitState> {
        let index = self.index(hash, key)?;
        self.table.remove(hash, index);
        let Entry {
            state,
            older,
            newer,
            ..
        } = self.entries.remove(index as usize);
        match self.entries.get_mut(older as usize) {
            Some(older) => older.newer = newer,
            None => self.oldest = newer,
        }
        match self.entries.get_mut(newer as usize) {
            Some(newer) => newer.older = older,
            None => self.newest = older,
        }
        let oldest = self.entries.get(self.oldest as usize);
        self.earliest = oldest.map_or(Instant::NEVER, |entry| entry.expires);
        Some(state)
    }

    pub fn iter(&self) -> impl Iterator<Item = &TimeWaitState> {
        self.entries.iter().map(|(_, entry)| &entry.state)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut TimeWaitState> {
        self.entries.iter_mut().map(|(_, entry)| &mut entry.state)
    }
}
