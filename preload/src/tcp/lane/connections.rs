//! The connections that the program holds on a lane.

use std::collections::hash_map::Entry as Slot;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

use foldhash::{HashMap, HashMapExt};
use slab::Slab;
use warmwire_host::keeper::{self, Ledger};
use warmwire_host::stats::Histogram;
use warmwire_stack::{ConnectionId, Flow};

use super::stamps::Stamping;
use crate::readiness::Waiters;
use crate::sys::Instant;
use crate::tcp::attributes::Attributes;

const NO_KEY: u32 = u32::MAX;

pub struct Connection {
    pub id: ConnectionId,
    /// The same, unless writes are stamped. Then it names no connection, which turns the fast path away.
    pub fast_send_id: ConnectionId,
    pub stamping: Option<Box<Stamping>>,
    pub attributes: Attributes,
    pub waiters: Waiters,
    /// No `connect` has reported the handshake's outcome yet.
    pub is_connecting: bool,
    /// When `connect` began, until the handshake ends.
    pub(super) began: Option<Instant>,
}

impl Connection {
    pub(super) fn new(id: ConnectionId, attributes: Attributes, began: Option<Instant>) -> Self {
        Self {
            id,
            fast_send_id: id,
            stamping: None,
            attributes,
            waiters: Waiters::default(),
            is_connecting: began.is_some(),
            began,
        }
    }
}

pub struct Connections {
    slab: Slab<Connection>,
    /// The key of each of the stack's ids.
    keys: Vec<u32>,
    /// The flows whose peers the keeper must reset if we crash.
    pub(super) ledger: Ledger,
    /// The ledger's entries, counted: a flow can be reused before the stack reports its release.
    recorded: HashMap<Flow, (keeper::Entry, u32)>,
    pub connect_times: Histogram,
}

impl Connections {
    pub(super) fn new(ledger: Ledger, capacity: usize) -> Self {
        let mut connections = Self {
            slab: Slab::with_capacity(capacity),
            keys: vec![NO_KEY; capacity],
            ledger,
            recorded: HashMap::with_capacity(capacity),
            connect_times: Histogram::default(),
        };
        // Touches the tables' pages, so that the first connections do not fault.
        let flows = (0..capacity as u16).map(|port| {
            let end = SocketAddr::from(([0; 4], port));
            Flow {
                local: end,
                remote: end,
            }
        });
        flows.clone().for_each(|flow| connections.record(flow, 0));
        flows.for_each(|flow| connections.release(&flow));
        connections
    }

    pub fn len(&self) -> usize {
        self.slab.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slab.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.slab.iter().map(|(_, connection)| connection)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut Connection)> {
        (self.slab.iter_mut()).map(|(key, connection)| (key as u32, connection))
    }

    pub fn keys_where(&self, mut choose: impl FnMut(&Connection) -> bool) -> Vec<u32> {
        let chosen = self.slab.iter().filter(|(_, it)| choose(it));
        chosen.map(|(key, _)| key as u32).collect()
    }

    #[inline]
    pub(super) fn get(&mut self, key: u32) -> Option<&mut Connection> {
        self.slab.get_mut(key as usize)
    }

    /// Gives a key that no connection has if the program does not hold this one.
    #[inline]
    pub(super) fn key_of(&self, id: ConnectionId) -> u32 {
        self.keys.get(id.index()).copied().unwrap_or(NO_KEY)
    }

    pub(super) fn insert(&mut self, connection: Connection) -> u32 {
        let index = connection.id.index();
        if self.keys.len() <= index {
            self.keys.resize(index + 1, NO_KEY);
        }
        self.keys[index] = self.slab.insert(connection) as u32;
        self.keys[index]
    }

    pub(super) fn remove(&mut self, key: u32) -> Connection {
        let connection = self.slab.remove(key as usize);
        self.keys[connection.id.index()] = NO_KEY;
        connection
    }

    #[inline(never)]
    pub(super) fn note_established(&mut self, key: u32, now: Instant) {
        if let Some(began) = self[key].began.take() {
            (self.connect_times).record(now.saturating_duration_since(began).as_micros() as u64);
        }
    }

    /// Adds a flow to the ledger.
    pub(super) fn record(&mut self, flow: Flow, interface: u32) {
        let record = || (self.ledger.record(flow, interface), 0);
        self.recorded.entry(flow).or_insert_with(record).1 += 1;
    }

    #[inline(never)]
    pub(super) fn release(&mut self, flow: &Flow) {
        if let Slot::Occupied(mut slot) = self.recorded.entry(*flow) {
            slot.get_mut().1 -= 1;
            if slot.get().1 == 0 {
                self.ledger.erase(slot.remove().0);
            }
        }
    }
}

impl Index<u32> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, key: u32) -> &Connection {
        &self.slab[key as usize]
    }
}

impl IndexMut<u32> for Connections {
    #[inline]
    fn index_mut(&mut self, key: u32) -> &mut Connection {
        &mut self.slab[key as usize]
    }
}
