//! Moving connections out of the stack and into it.

use super::Stack;
use crate::connection::Owner;
use crate::key::Key;
use crate::secret::Origin;
use crate::sequence::Seq;
use crate::{ConnectionId, Flow, ImportError, Instant, Path, Snapshot, State};

impl Stack {
    /// The connection's whole state. Changes nothing.
    pub fn export(&self, now: Instant, id: ConnectionId) -> Snapshot {
        self.inspect(now, id, |connection| connection.export(now))
    }

    /// Carries on a connection that was exported here or elsewhere.
    pub fn import(
        &mut self,
        now: Instant,
        snapshot: &Snapshot,
        path: Path,
    ) -> Result<ConnectionId, ImportError> {
        let key = Key::from(&snapshot.flow);
        let (hash, live) = (self.hasher.hash(&key), snapshot.state != State::Closed);
        if live && self.find(hash, &key).is_some() {
            return Err(ImportError::FlowInUse);
        }
        if self.is_full() {
            return Err(ImportError::NoMemory);
        }
        let origin = Origin {
            sequence: Seq(snapshot.send_unacknowledged),
            timestamp_offset: 0,
        };
        let index = self.create(
            now,
            (key, origin),
            Owner::Program,
            path,
            &(&snapshot.options).into(),
        );
        if let Err(error) = self.connections[index as usize].import(&mut self.shared, now, snapshot)
        {
            self.remove(index);
            return Err(error);
        }
        if live {
            self.end_time_wait(hash, &key);
            self.insert_hash(hash, index);
        } else {
            self.released.push_back(key.flow());
        }
        Ok(ConnectionId(index))
    }

    /// The connections that were closed and still have bytes or a FIN unacknowledged.
    pub fn orphans(&self) -> usize {
        self.draining
    }

    /// Exports and forgets the chosen ones among all closed connections, other than in TIME_WAIT.
    pub fn take_orphans(
        &mut self,
        now: Instant,
        mut choose: impl FnMut(&Flow) -> bool,
    ) -> Vec<Snapshot> {
        let orphans = self.connections.iter().filter(|entry| entry.1.is_orphan());
        let (indices, snapshots): (Vec<u32>, _) = (orphans.take(self.draining + self.drained))
            .filter(|(_, connection)| choose(&connection.flow()))
            .map(|(index, connection)| (index as u32, connection.export(now)))
            .unzip();
        for index in indices {
            self.remove(index);
        }
        snapshots
    }
}
