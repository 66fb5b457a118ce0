//! The stack: its tables, and the calls that the outside makes.

mod direct;
mod drive;
mod input;
mod lifecycle;
mod listen;
mod opening;
mod progress;
mod socket;
mod transfer;

use std::collections::{BTreeSet, VecDeque};

use listen::Listener;
use slab::Slab;

use crate::connection::Connection;
use crate::key::Key;
use crate::recovery::Scoreboard;
use crate::secret::{Secret, TableHasher};
use crate::shared::Shared;
use crate::table::Table;
use crate::time_wait::TimeWait;
use crate::{Config, Counters, Flow, Instant, State};

/// The most connections that [`Stack::reserve`] allocates queue entries and the like for.
const MAX_BUSY: usize = 4096;
/// The most pages that [`Stack::reserve`] touches: 4 MiB.
const MAX_PREALLOCATED_PAGES: usize = 1024;

/// Any number of TCP connections and listeners behind one Ethernet address.
///
/// # Calling contract
///
/// - Time never runs backwards from one call to the next.
/// - Give it every incoming frame with [`handle_frame`](Self::handle_frame), and call
///   [`handle_timers`](Self::handle_timers) once [`next_deadline`](Self::next_deadline) has come.
/// - After any call that takes `&mut self`, drain [`poll_transmit`](Self::poll_transmit) and
///   [`poll_event`](Self::poll_event). Both may be put off to the end of a batch, but data leaves
///   only through `poll_transmit`: a reset discards what was not yet polled.
/// - Before waiting, call [`release_acks`](Self::release_acks) and drain `poll_transmit` again.
/// - An id is void after the call that ends it. A void id never causes a panic, but it may name a
///   newer connection or listener.
pub struct Stack {
    shared: Shared,
    connections: Slab<Connection>,
    table: Table,
    /// A hint: the connection that the last frame was for.
    latest: usize,
    hasher: TableHasher,
    secret: Secret,
    time_wait: TimeWait,
    listeners: Slab<Listener>,
    /// Each listener's port and index.
    ports: BTreeSet<(u16, u32)>,
    /// Listeners with an event to report. Entries may be stale.
    acceptable: VecDeque<u32>,
    released: VecDeque<Flow>,
    /// Scratch space for the timers that are due.
    due: Vec<u32>,
    half_open: usize,
    draining: usize,
    drained: usize,
}

impl Stack {
    /// A stack with no connections.
    pub fn new(config: Config, now: Instant) -> Self {
        let secret = Secret::new(&config.secret);
        Self {
            shared: Shared::new(&config, now),
            connections: Slab::new(),
            table: Table::default(),
            latest: 0,
            hasher: secret.table_hasher(),
            secret,
            time_wait: TimeWait::new(),
            listeners: Slab::new(),
            ports: BTreeSet::new(),
            acceptable: VecDeque::new(),
            released: VecDeque::new(),
            due: Vec::new(),
            half_open: 0,
            draining: 0,
            drained: 0,
        }
    }

    /// Allocates and touches the memory for this many more connections and their first buffers.
    pub fn reserve(&mut self, connections: usize) {
        let shared = &mut self.shared;
        let count = connections.min(shared.limits.connections);
        self.connections.reserve_exact(count);
        let touch = |_| {
            self.connections
                .insert(Connection::void(shared, Instant::default()))
        };
        let touched: Vec<usize> = (0..count).map(touch).collect();
        shared.timers.reserve(self.connections.len());
        for index in touched.into_iter().rev() {
            self.connections.remove(index);
        }
        self.table.reserve(count);
        let count = count.min(MAX_BUSY);
        shared
            .boards
            .resize_with(count.max(shared.boards.len()), Scoreboard::preallocated);
        shared
            .pool
            .preallocate(count.saturating_mul(2).min(MAX_PREALLOCATED_PAGES));
        shared.transmit.reserve(count);
        shared.ready.reserve(count);
        shared.held.reserve(count);
        shared.replies.reserve(count.min(64));
        self.released.reserve(count.min(64));
        self.acceptable.reserve(1);
        self.due.reserve(count);

        self.time_wait.reserve(count.min(shared.limits.time_wait));
    }

    /// Has the stack ask `has_room` before it allocates that many bytes for buffers or connections.
    ///
    /// After a refusal it takes no more connections than it has room for, and its buffers stop
    /// growing within 260 KiB: segments are dropped and sends would block. Call this again to let
    /// the buffers grow once more.
    pub fn guard_memory(&mut self, has_room: fn(usize) -> bool) {
        self.shared.pool.has_room = has_room;
        self.shared.pool.restore_caps();
    }

    /// Every flow that incoming frames can reach, half-open and TIME_WAIT ones included.
    pub fn flows(&self) -> impl Iterator<Item = (Flow, State)> {
        let connections = self.connections.iter().map(|(_, connection)| connection);
        let live = connections.filter(|connection| connection.hashed);
        let waiting = self
            .time_wait
            .iter()
            .map(|time_wait| (time_wait.key.flow(), State::TimeWait));
        live.map(|connection| (connection.flow(), connection.state))
            .chain(waiting)
    }

    /// Those of the [`flows`](Self::flows) that [`connect`](Self::connect) refuses.
    pub fn occupied_flows(&self) -> impl Iterator<Item = Flow> {
        let connections = self.connections.iter().map(|(_, connection)| connection);
        let live = connections.filter(|connection| connection.hashed);
        let guarded = self.time_wait.iter().filter(|it| !it.timestamps);
        (live.map(Connection::flow)).chain(guarded.map(|time_wait| time_wait.key.flow()))
    }

    /// Whether [`flows`](Self::flows) lists this one.
    pub fn knows(&self, flow: &Flow) -> bool {
        let key = Key::from(flow);
        let hash = self.hasher.hash(&key);
        self.find(hash, &key).is_some() || self.time_wait.get(hash, &key).is_some()
    }

    /// Totals since the stack was made.
    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// The bytes that count against [`Limits::buffer_memory`](crate::Limits::buffer_memory).
    pub fn buffer_memory(&self) -> usize {
        self.shared.pool.used()
    }

    #[inline(always)]
    fn find(&self, hash: u32, key: &Key) -> Option<u32> {
        let at = |index: u32| self.connections.get(index as usize);
        (self.table).find(hash, |index| {
            at(index).is_some_and(|found| found.key == *key)
        })
    }
}
