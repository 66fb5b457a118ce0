//! Keeping the tables in step with each connection's state and owner.

use super::Stack;
use crate::connection::{Connection, Owner, Parameters, Settings};
use crate::key::Key;
use crate::secret::Origin;
use crate::{Instant, Path, State};

impl Stack {
    pub(super) fn is_full(&self) -> bool {
        let count = self.connections.len();
        // The table doubles, and those beside it are smaller.
        let can_grow = || (self.shared.pool.has_room)(3 * count.max(1) * size_of::<Connection>());
        count >= self.shared.limits.connections.min(u32::MAX as usize)
            || (count == self.connections.capacity() && !can_grow())
    }

    /// Makes a connection that is not in the flow table yet.
    pub(super) fn create(
        &mut self,
        now: Instant,
        (key, origin): (Key, Origin),
        owner: Owner,
        path: Path,
        options: &Settings,
    ) -> u32 {
        let entry = self.connections.vacant_entry();
        let index = entry.key() as u32;
        let parameters = Parameters {
            index,
            key,
            owner,
            path,
            options,
            origin,
        };
        let board = self.shared.boards.pop().unwrap_or_default();
        entry.insert(Connection::new(&self.shared, now, parameters, board));
        self.count(owner, 1);
        index
    }

    pub(super) fn insert_hash(&mut self, hash: u32, index: u32) {
        self.connections[index as usize].hashed = true;
        self.table.insert(hash, index);
    }

    fn count(&mut self, owner: Owner, change: isize) {
        let total = match owner {
            Owner::Program | Owner::Queued => return,
            Owner::Draining => &mut self.draining,
            Owner::Drained => &mut self.drained,
            Owner::HalfOpen(listener) => {
                let own = &mut self.listeners[listener as usize].half_open;
                *own = own.wrapping_add_signed(change);
                &mut self.half_open
            }
        };
        *total = total.wrapping_add_signed(change);
    }

    pub(super) fn set_owner(&mut self, index: u32, owner: Owner) {
        let old = std::mem::replace(&mut self.connections[index as usize].owner, owner);
        self.count(old, -1);
        self.count(owner, 1);
    }

    /// Acts on what the last call did to a connection.
    #[inline(never)]
    pub(super) fn settle(&mut self, now: Instant, index: u32) {
        let connection = &mut self.connections[index as usize];
        match (connection.state, connection.owner) {
            (State::TimeWait, _) => self.enter_time_wait(now, index),
            (State::Closed, Owner::Program | Owner::Queued) => self.withdraw(index),
            (State::Closed, _) => self.remove(index),
            (State::FinWait2, Owner::Draining) => {
                self.set_owner(index, Owner::Drained);
                self.connections[index as usize].await_fin(&mut self.shared, now);
                self.settle(now, index);
            }
            (state, Owner::HalfOpen(listener)) if !state.is_connecting() => {
                self.enqueue(now, listener, index);
            }
            _ => {}
        }
    }

    /// Takes it out of the table, and says under which hash it was there.
    fn unhash(&mut self, index: u32) -> Option<u32> {
        let connection = &mut self.connections[index as usize];
        let hash =
            std::mem::take(&mut connection.hashed).then(|| self.hasher.hash(&connection.key))?;
        self.table.remove(hash, index);
        Some(hash)
    }

    /// Takes it out of the flow table. One that was never accepted has no release to report yet.
    fn withdraw(&mut self, index: u32) {
        if self.unhash(index).is_some() {
            let connection = &self.connections[index as usize];
            if !matches!(connection.owner, Owner::HalfOpen(_) | Owner::Queued) {
                self.released.push_back(connection.flow());
            }
        }
    }

    pub(super) fn remove(&mut self, index: u32) {
        self.withdraw(index);
        let connection = &mut self.connections[index as usize];
        connection.dismantle(&mut self.shared);
        let owner = connection.owner;
        self.connections.remove(index as usize);
        self.count(owner, -1);
    }

    fn enter_time_wait(&mut self, now: Instant, index: u32) {
        let connection = &mut self.connections[index as usize];
        let time_wait = connection.time_wait_state(&mut self.shared, now);
        connection.end(&mut self.shared, None);
        let orphan = connection.is_orphan();
        if let Some(hash) = self.unhash(index) {
            self.time_wait.insert(now, hash, time_wait);
            self.shared.note_deadline(self.time_wait.earliest());
        }
        if self.time_wait.len() > self.shared.limits.time_wait {
            self.shared.counters.time_wait_overflows += 1;
            self.end_oldest_time_wait();
        }
        if orphan {
            self.remove(index);
        }
    }

    pub(super) fn end_oldest_time_wait(&mut self) {
        if let Some(key) = self.time_wait.oldest().map(|time_wait| time_wait.key) {
            self.end_time_wait(self.hasher.hash(&key), &key);
        }
    }

    pub(super) fn end_time_wait(&mut self, hash: u32, key: &Key) {
        if self.time_wait.remove(hash, key).is_some() {
            self.released.push_back(key.flow());
        }
    }

    /// The numbers for a new connection, which takes the flow over if it is in TIME_WAIT.
    pub(super) fn claim_flow(&mut self, now: Instant, hash: u32, key: &Key) -> Origin {
        let fresh = self.secret.origin(now, key);
        let Some(time_wait) = self.time_wait.remove(hash, key) else {
            return fresh;
        };
        self.shared.counters.time_wait_reuses += 1;
        self.released.push_back(key.flow());
        time_wait.successor(now, fresh)
    }
}
