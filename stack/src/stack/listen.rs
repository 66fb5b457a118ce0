//! Listeners and their accept queues.

use std::collections::VecDeque;

use super::Stack;
use crate::connection::{Owner, Settings};
use crate::key::Key;
use crate::{
    ConnectionId, ExtraOptions, Flow, Instant, ListenAddress, ListenError, ListenerId, Options,
};

pub struct Listener {
    address: ListenAddress,
    pub backlog: usize,
    pub options: Settings,
    /// Each connection, and when it joined.
    queue: VecDeque<(u32, Instant)>,
    pub half_open: usize,
    pub stopped: bool,
    /// It is in `Stack::acceptable`.
    pub announced: bool,
    /// ACKs are checked for a cookie only until then, so at other times a guess cannot succeed.
    pub cookies_until: Instant,
}

impl Listener {
    /// As in Linux, the queue holds one more than the backlog.
    pub fn is_full(&self) -> bool {
        self.queue.len() > self.backlog
    }
}

/// Whether a listener takes IPv4, and IPv6.
fn families(address: &ListenAddress) -> (bool, bool) {
    let named = address.address.map(|ip| ip.is_ipv6());
    (
        address.ipv4 && named != Some(true),
        address.ipv6 && named != Some(false),
    )
}

impl Stack {
    fn listeners_on(&self, port: u16) -> impl Iterator<Item = (u32, &ListenAddress)> {
        let entries = self.ports.range((port, 0)..=(port, u32::MAX));
        entries.map(|&(_, index)| (index, &self.listeners[index as usize].address))
    }

    pub(super) fn listener_for(&self, key: &Key) -> Option<u32> {
        let matching = self.listeners_on(key.local_port()).filter(|(_, address)| {
            let family = if key.is_v6() {
                address.ipv6
            } else {
                address.ipv4
            };
            family && address.address.is_none_or(|ip| key.local == ip.into())
        });
        matching
            .max_by_key(|(_, address)| address.address.is_some())
            .map(|(index, _)| index)
    }

    /// Starts to answer SYNs for `address`.
    pub fn listen(
        &mut self,
        mut address: ListenAddress,
        backlog: usize,
        options: &Options,
    ) -> Result<ListenerId, ListenError> {
        address.address = address.address.map(|ip| ip.to_canonical());
        let (v4, v6) = families(&address);
        let clashes = |(_, other): (u32, &ListenAddress)| {
            let theirs = families(other);
            other.address == address.address && ((v4 && theirs.0) || (v6 && theirs.1))
        };
        if self.listeners_on(address.port).any(clashes) {
            return Err(ListenError::AddressInUse);
        }
        let index = self.listeners.insert(Listener {
            address,
            backlog,
            options: options.into(),
            queue: VecDeque::with_capacity(backlog.min(63) + 1),
            half_open: 0,
            stopped: false,
            announced: false,
            cookies_until: Instant::default(),
        }) as u32;
        self.ports.insert((address.port, index));
        Ok(ListenerId(index))
    }

    /// Changes the backlog, and the options of connections that are not yet in the queue.
    pub fn set_listener(&mut self, id: ListenerId, backlog: usize, options: &Options) {
        if let Some(listener) = self.listeners.get_mut(id.index()) {
            (listener.backlog, listener.options) = (backlog, listener.options.with(options));
        }
    }

    /// Changes the extra options of connections that are not yet in the queue.
    pub fn set_listener_extra_options(&mut self, id: ListenerId, extra: ExtraOptions) {
        if let Some(listener) = self.listeners.get_mut(id.index()) {
            listener.options.extra = extra;
        }
    }

    /// While `stopped`, new SYNs are foreign. Handshakes that have begun still finish.
    pub fn stop_opening(&mut self, id: ListenerId, stopped: bool) {
        if let Some(listener) = self.listeners.get_mut(id.index()) {
            listener.stopped = stopped;
        }
    }

    pub(super) fn enqueue(&mut self, now: Instant, id: u32, index: u32) {
        self.set_owner(index, Owner::Queued);
        self.shared.counters.passive_opens += 1;
        let listener = &mut self.listeners[id as usize];
        listener.queue.push_back((index, now));
        if !std::mem::replace(&mut listener.announced, true) {
            self.acceptable.push_back(id);
        }
    }

    /// The connection that has waited longest. As in Linux, it may have been reset meanwhile.
    pub fn accept(&mut self, _now: Instant, id: ListenerId) -> Option<ConnectionId> {
        let (index, _) = self.listeners.get_mut(id.index())?.queue.pop_front()?;
        let connection = &mut self.connections[index as usize];
        connection.owner = Owner::Program;
        if !connection.hashed {
            self.released.push_back(connection.flow());
        }
        Some(ConnectionId(index))
    }

    /// The length of the accept queue.
    #[inline]
    pub fn acceptable(&self, id: ListenerId) -> usize {
        self.listeners
            .get(id.index())
            .map_or(0, |listener| listener.queue.len())
    }

    /// The flow of the connection at `position` in the accept queue, whose head is 0.
    pub fn waiting_flow(&self, id: ListenerId, position: usize) -> Option<Flow> {
        let &(index, _) = self.listeners.get(id.index())?.queue.get(position)?;
        Some(self.connections[index as usize].flow())
    }

    /// When the head of the accept queue joined it.
    pub fn waiting_since(&self, id: ListenerId) -> Option<Instant> {
        Some(self.listeners.get(id.index())?.queue.front()?.1)
    }

    /// The handshakes that have begun and not ended.
    pub fn half_open(&self, id: ListenerId) -> usize {
        self.listeners
            .get(id.index())
            .map_or(0, |listener| listener.half_open)
    }

    /// Ends a listener, and resets its unaccepted connections. Half-open ones are only forgotten.
    pub fn close_listener(&mut self, now: Instant, id: ListenerId) {
        let Some(listener) = self.listeners.get(id.index()) else {
            return;
        };
        let half_open = (self.connections.iter())
            .filter(|(_, connection)| connection.owner == Owner::HalfOpen(id.0))
            .map(|(index, _)| index as u32)
            .take(listener.half_open);
        let rest: Vec<u32> = listener
            .queue
            .iter()
            .map(|entry| entry.0)
            .chain(half_open)
            .collect();
        for index in rest {
            let connection = &mut self.connections[index as usize];
            if connection.owner == Owner::Queued {
                connection.abort(&mut self.shared, now, None);
            }
            self.remove(index);
        }
        let listener = self.listeners.remove(id.index());
        self.ports.remove(&(listener.address.port, id.0));
    }
}
