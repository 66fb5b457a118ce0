//! The calls that a program makes on a connection. A void id reads as a closed connection.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;

use super::Stack;
use crate::connection::{Connection, Owner};
use crate::key::Key;
use crate::shared::Shared;
use crate::{
    ConnectError, ConnectionId, ExtraOptions, Failure, Flow, Info, Instant, IoError, Options, Path,
    Queued, ReadMode, Readiness, State,
};

impl Stack {
    #[inline(always)]
    pub(super) fn held(&self, id: ConnectionId) -> Option<&Connection> {
        let connection = self.connections.get(id.index());
        connection.filter(|connection| connection.owner == Owner::Program)
    }

    #[inline(always)]
    pub(super) fn held_mut(
        &mut self,
        id: ConnectionId,
    ) -> Result<(&mut Connection, &mut Shared), IoError> {
        #[cold]
        fn not_held<T>() -> Result<T, IoError> {
            Err(IoError::NotConnected)
        }
        match self.connections.get_mut(id.index()) {
            Some(found) if found.owner == Owner::Program => Ok((found, &mut self.shared)),
            _ => not_held(),
        }
    }

    /// Starts a handshake. A flow in TIME_WAIT is taken over if it had timestamps.
    pub fn connect(
        &mut self,
        now: Instant,
        flow: Flow,
        path: Path,
        options: &Options,
    ) -> Result<ConnectionId, ConnectError> {
        let key = Key::from(&flow);
        let hash = self.hasher.hash(&key);
        let guarded = self
            .time_wait
            .get(hash, &key)
            .is_some_and(|old| !old.timestamps);
        if guarded || self.find(hash, &key).is_some() {
            return Err(ConnectError::FlowInUse);
        }
        if self.is_full() {
            return Err(ConnectError::NoMemory);
        }
        let origin = self.claim_flow(now, hash, &key);
        let index = self.create(now, (key, origin), Owner::Program, path, &options.into());
        self.insert_hash(hash, index);
        self.connections[index as usize].connect(&mut self.shared, now);
        self.shared.counters.active_opens += 1;
        Ok(ConnectionId(index))
    }

    /// Forgets a closed connection that only waits, in TIME_WAIT or FIN_WAIT2, if it had timestamps.
    /// Linux does so for a bound socket that connects. False if the flow is still in use.
    pub fn vacate(&mut self, flow: &Flow) -> bool {
        let key = Key::from(flow);
        let hash = self.hasher.hash(&key);
        if let Some(index) = self.find(hash, &key) {
            let old = &self.connections[index as usize];
            let is_free = old.owner == Owner::Drained && old.has_timestamps();
            return is_free.then(|| self.remove(index)).is_some();
        }
        let is_free = (self.time_wait.get(hash, &key)).is_none_or(|old| old.timestamps);
        is_free.then(|| self.end_time_wait(hash, &key)).is_some()
    }

    /// Queues as much as there is room for. `more` is `MSG_MORE`.
    ///
    /// It would block while connecting. Like Linux, it takes the pending failure.
    #[inline]
    pub fn send(
        &mut self,
        now: Instant,
        id: ConnectionId,
        buffers: &[IoSlice],
        more: bool,
    ) -> Result<usize, IoError> {
        let (connection, shared) = self.held_mut(id)?;
        connection.send(shared, now, buffers, more)
    }

    /// Like [`send`](Self::send) if that would take all of `bytes`. Otherwise it changes nothing,
    /// and gives false.
    #[inline(always)]
    pub fn send_whole(&mut self, id: ConnectionId, bytes: &[u8], more: bool) -> bool {
        match self.held_mut(id) {
            Ok((connection, shared)) => connection.send_whole(shared, bytes, more),
            Err(_) => false,
        }
    }

    /// `MSG_EOR`, after a write and before it is transmitted: later bytes start a new segment.
    pub fn end_record(&mut self, id: ConnectionId) {
        if let Ok((connection, _)) = self.held_mut(id) {
            connection.end_record();
        }
    }

    /// Releases what `MSG_MORE` holds back, and with `no_delay` what a cork does. Linux does that
    /// whenever `TCP_NODELAY` is set or `TCP_CORK` cleared, even if neither changes.
    pub fn push(&mut self, id: ConnectionId) {
        if let Ok((connection, shared)) = self.held_mut(id) {
            connection.push(shared);
        }
    }

    /// How much [`send`](Self::send) would take now, at least.
    pub fn send_room(&self, id: ConnectionId) -> usize {
        self.held(id)
            .map_or(0, |connection| connection.send_room(&self.shared))
    }

    /// Reads what has arrived, whatever the low-water mark.
    ///
    /// Zero means the end of the stream, or empty buffers. As on Linux, a read into empty buffers
    /// fails like any other while there is nothing to read.
    #[inline(always)]
    pub fn receive(
        &mut self,
        now: Instant,
        id: ConnectionId,
        buffers: &mut [IoSliceMut],
        mode: ReadMode,
    ) -> Result<usize, IoError> {
        let (connection, shared) = self.held_mut(id)?;
        connection.receive(shared, now, buffers, mode)
    }

    /// Like [`receive`](Self::receive), but copies nothing (`MSG_TRUNC`).
    pub fn discard(
        &mut self,
        now: Instant,
        id: ConnectionId,
        len: usize,
        mode: ReadMode,
    ) -> Result<usize, IoError> {
        let (connection, shared) = self.held_mut(id)?;
        connection.discard(shared, now, len, mode)
    }

    /// As Linux's `shutdown`, which also gives up a handshake.
    pub fn shutdown(
        &mut self,
        now: Instant,
        id: ConnectionId,
        how: Shutdown,
    ) -> Result<(), IoError> {
        let (connection, shared) = self.held_mut(id)?;
        let result = connection.shutdown(shared, now, how);
        self.settle(now, id.0);
        result
    }

    /// Ends the id. What was written is still delivered; unread data causes a reset.
    pub fn close(&mut self, now: Instant, id: ConnectionId) {
        let crowded = self.draining + self.drained >= self.shared.limits.orphans;
        let Ok((connection, shared)) = self.held_mut(id) else {
            return;
        };
        (connection.owner, connection.woken) = (Owner::Draining, Readiness::empty());
        connection.close(shared, now);
        if crowded && connection.state != State::Closed {
            shared.counters.orphans_reset += 1;
            connection.abort(shared, now, None);
        }
        self.draining += 1;
        self.settle(now, id.0);
    }

    /// Ends the id and the connection, with a reset.
    pub fn abort(&mut self, now: Instant, id: ConnectionId) {
        if let Ok((connection, shared)) = self.held_mut(id) {
            connection.abort(shared, now, None);
            self.remove(id.0);
        }
    }

    /// Ends the id and the connection without telling the peer, as after a hand-off.
    pub fn forget(&mut self, id: ConnectionId) {
        if self.held(id).is_some() {
            self.remove(id.0);
        }
    }

    /// As Linux's `tcp_poll`: if it is not writable, an event will say when it is.
    #[inline]
    pub fn readiness(&mut self, id: ConnectionId) -> Readiness {
        let held = self.held_mut(id);
        held.map_or(Readiness::HANG_UP, |(connection, shared)| {
            connection.readiness(shared)
        })
    }

    /// The state, which is never TIME_WAIT.
    #[inline]
    pub fn state(&self, id: ConnectionId) -> State {
        self.held(id)
            .map_or(State::Closed, |connection| connection.state)
    }

    /// The two ends.
    pub fn flow(&self, id: ConnectionId) -> Flow {
        self.held(id)
            .map_or(Key::default(), |connection| connection.key)
            .flow()
    }

    /// `SO_ERROR`.
    pub fn take_failure(&mut self, id: ConnectionId) -> Option<Failure> {
        self.held_mut(id).ok()?.0.failure.take()
    }

    /// What `SO_ERROR` gives without a failure: an ICMP error that would have named a timeout's cause.
    pub fn take_soft_failure(&mut self, id: ConnectionId) -> Option<Failure> {
        self.held_mut(id).ok()?.0.soft_failure.take()
    }

    /// Whether a failure waits to be reported.
    #[inline]
    pub fn has_failure(&self, id: ConnectionId) -> bool {
        self.held(id)
            .is_some_and(|connection| connection.failure.is_some())
    }

    /// Whether the peer's FIN has arrived in order.
    pub fn has_peer_fin(&self, id: ConnectionId) -> bool {
        self.held(id).is_some_and(Connection::has_peer_fin)
    }

    /// Whether the handshake ever finished.
    #[inline]
    pub fn was_established(&self, id: ConnectionId) -> bool {
        self.held(id)
            .is_some_and(|connection| connection.established)
    }

    /// The bytes in its buffers.
    #[inline]
    pub fn queued(&self, id: ConnectionId) -> Queued {
        self.held(id).map(Connection::queued).unwrap_or_default()
    }

    /// `TCP_INFO`.
    pub fn info(&self, now: Instant, id: ConnectionId) -> Info {
        self.inspect(now, id, |connection| connection.info(now))
    }

    /// Its options.
    pub fn options(&self, id: ConnectionId) -> Options {
        self.held(id)
            .map(|connection| connection.options.to_options())
            .unwrap_or_default()
    }

    /// Replaces its options. Each change takes effect as Linux's `setsockopt` would have it.
    pub fn set_options(&mut self, now: Instant, id: ConnectionId, options: &Options) {
        if let Ok((connection, shared)) = self.held_mut(id) {
            connection.set_options(shared, now, &connection.options.with(options));
        }
    }

    /// Replaces its extra options. They shape the SYN too, if that has yet to leave.
    pub fn set_extra_options(&mut self, now: Instant, id: ConnectionId, extra: ExtraOptions) {
        if let Ok((connection, shared)) = self.held_mut(id)
            && connection.options.extra != extra
        {
            let mut options = connection.options;
            options.extra = extra;
            connection.set_options(shared, now, &options);
            connection.revise_unsent_syn(shared);
        }
    }

    /// Sets `TCP_QUICKACK`, which as on Linux lasts only until the traffic suggests otherwise.
    pub fn set_quick_ack(&mut self, _now: Instant, id: ConnectionId, quick: bool) {
        if let Ok((connection, shared)) = self.held_mut(id) {
            connection.set_quick_ack(shared, quick);
        }
    }

    /// Reads `TCP_QUICKACK`.
    pub fn quick_ack(&self, id: ConnectionId) -> bool {
        self.held(id).is_none_or(Connection::quick_ack)
    }

    /// When the newest data arrived.
    #[inline]
    pub fn last_arrival(&self, id: ConnectionId) -> Instant {
        self.held(id)
            .map(Connection::last_arrival)
            .unwrap_or_default()
    }

    pub(super) fn inspect<T>(
        &self,
        now: Instant,
        id: ConnectionId,
        read: impl FnOnce(&Connection) -> T,
    ) -> T {
        match self.held(id) {
            Some(connection) => read(connection),
            None => read(&Connection::void(&self.shared, now)),
        }
    }
}
