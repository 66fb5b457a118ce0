//! Each listener group's queue on a lane, and the share of its clients that the lane answers.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::atomic::Ordering::SeqCst;

use warmwire_host::keeper::{self, Ledger};
use warmwire_stack::{ConnectionId, Flow, ListenAddress, ListenError, ListenerId, Options, Stack};

use super::{GroupPage, Slices, State};
use crate::lane::Port;
use crate::readiness::{READABLE, Target, Waiters, Waiting, Watch, Watches};
use crate::sys::sync::Arc;

pub struct AcceptQueue {
    pub group: u32,
    pub listener: ListenerId,
    pub address: ListenAddress,
    /// Other processes may hold the listener.
    is_shared: bool,
    /// The listener is bound to the interface, which then narrows the choice of route.
    pub is_bound: bool,
    /// The clients that should be steered here.
    pub wanted: Slices,
    /// Those whose SYNs we answer: the kernel is known not to see them.
    pub(super) answered: Slices,
    /// A stopped sibling's clients, which should be steered here too.
    pub(super) wanted_relay: Slices,
    /// Those whose frames may be in the ring for that reason.
    relayed: Slices,
    page: Arc<GroupPage>,
    waiters: Waiters,
    pub(super) watches: Watches,
    /// The ledger's entries for the queue, from its head: a crash ends these connections too.
    recorded: VecDeque<keeper::Entry>,
}

/// What a group asks of its queue.
pub struct QueueSettings<'a> {
    pub group: u32,
    pub address: ListenAddress,
    pub backlog: usize,
    pub options: &'a Options,
    pub page: &'a Arc<GroupPage>,
    pub is_shared: bool,
    pub is_bound: bool,
}

pub struct AcceptQueues {
    protocol: u8,
    all: Vec<AcceptQueue>,
}

impl AcceptQueue {
    /// Whether it listens on this local address and port.
    pub(super) fn serves(&self, ip: IpAddr, port: u16) -> bool {
        let ListenAddress { ipv4, ipv6, .. } = self.address;
        let is_wildcard_for_it = if ip.is_ipv4() { ipv4 } else { ipv6 };
        self.address.port == port
            && (self.address.address).map_or(is_wildcard_for_it, |own| own == ip)
    }

    /// Says which clients to answer once the lane is steered. True if that is a change.
    pub fn want(&mut self, slices: Slices) -> bool {
        self.answered.0 &= slices.0;
        std::mem::replace(&mut self.wanted, slices) != slices
    }

    /// Says which clients to relay to the kernel. If that is a change, the caller steers the lane
    /// and then calls [`finish_relay`](Self::finish_relay).
    pub fn want_relay(&mut self, slices: Slices) -> bool {
        self.relayed.0 |= slices.0;
        std::mem::replace(&mut self.wanted_relay, slices) != slices
    }

    pub fn finish_relay(&mut self) {
        self.relayed = self.wanted_relay;
    }
}

impl AcceptQueues {
    pub(super) fn new(protocol: u8) -> Self {
        let all = Vec::new();
        Self { protocol, all }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn get(&mut self, group: u32) -> Option<&mut AcceptQueue> {
        self.all.iter_mut().find(|queue| queue.group == group)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &AcceptQueue> {
        self.all.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut AcceptQueue> {
        self.all.iter_mut()
    }

    /// The queue that answers a SYN from `remote_port`, if any does.
    pub(super) fn taking(&self, listener: ListenerId, remote_port: u16) -> Option<&AcceptQueue> {
        let answered = |it: &AcceptQueue| Slices(it.answered.0 & !it.page.relayed().load(SeqCst));
        (self.iter()).find(|it| it.listener == listener && answered(it).contains(remote_port))
    }

    /// Whether a flow may belong to a stopped sibling.
    pub(super) fn relays(&self, flow: &Flow) -> bool {
        (self.iter()).any(|it| {
            it.relayed.contains(flow.remote.port()) && it.serves(flow.local.ip(), flow.local.port())
        })
    }

    /// Announces the newcomers to a queue. True if other processes share its listener.
    pub(super) fn announce(
        &mut self,
        listener: ListenerId,
        stack: &Stack,
        (ledger, interface): (&mut Ledger, u32),
        waiting: &mut Waiting,
    ) -> bool {
        let protocol = self.protocol;
        let Some(queue) = self.iter_mut().find(|queue| queue.listener == listener) else {
            return false;
        };
        while let Some(flow) = stack.waiting_flow(listener, queue.recorded.len()) {
            queue.recorded.push_back(ledger.record(flow, interface));
        }
        waiting.wakeups.take_from(&mut queue.waiters);
        (queue.watches).notify(target(protocol, queue.group), libc::EPOLLIN as u32, waiting);
        queue.is_shared
    }
}

fn target(protocol: u8, group: u32) -> Target {
    Target {
        protocol,
        is_listener: true,
        key: group,
    }
}

impl State {
    /// Opens a queue that answers no clients yet, or updates it.
    pub fn open_queue<'a>(
        &mut self,
        port: &mut Port,
        settings: &QueueSettings,
        watches: impl Iterator<Item = &'a Watch>,
    ) -> Result<(), ListenError> {
        let (group, backlog) = (settings.group, settings.backlog);
        match self.queues.get(group) {
            Some(queue) => (self.stack).set_listener(queue.listener, backlog, settings.options),
            None => self.queues.all.push(AcceptQueue {
                group,
                listener: (self.stack).listen(settings.address, backlog, settings.options)?,
                address: settings.address,
                is_shared: false,
                is_bound: false,
                wanted: Slices::default(),
                answered: Slices::default(),
                wanted_relay: Slices::default(),
                relayed: Slices::default(),
                page: Arc::clone(settings.page),
                waiters: Waiters::default(),
                watches: Watches::default(),
                recorded: VecDeque::with_capacity(backlog.min(63) + 1),
            }),
        }
        let events = if self.acceptable(group) > 0 {
            READABLE
        } else {
            0
        };
        let now = (target(self.queues.protocol, group), events);
        if let Some(queue) = self.queues.get(group) {
            (queue.is_shared, queue.is_bound) = (settings.is_shared, settings.is_bound);
            queue.watches.replace(watches, now, &mut port.waiting);
        }
        Ok(())
    }

    /// The stack's listener for a group, if it has a queue here.
    pub fn listener(&self, group: u32) -> Option<ListenerId> {
        let queue = self.queues.iter().find(|queue| queue.group == group);
        queue.map(|queue| queue.listener)
    }

    /// How many connections wait in a group's queue.
    pub fn acceptable(&self, group: u32) -> usize {
        (self.listener(group)).map_or(0, |listener| self.stack.acceptable(listener))
    }

    /// Has a group's next connection wake the calling thread.
    pub fn wait_for_client(&mut self, group: u32) {
        if let Some(queue) = self.queues.get(group) {
            queue.waiters.add_current();
        }
    }

    /// Takes the connection that has waited longest. The caller adds it to the ledger again.
    pub fn accept(&mut self, port: &Port, group: u32) -> Option<ConnectionId> {
        let queue = self.queues.get(group)?;
        if let Some(entry) = queue.recorded.pop_front() {
            self.connections.ledger.erase(entry);
        }
        self.stack.accept(port.now, queue.listener)
    }

    /// Gives the kernel a frame of a stopped sibling's slice, if it is a SYN or the kernel has its
    /// flow. The kernel would reset any other, which belongs to a connection of the sibling's.
    #[cold]
    pub(super) fn relay(&self, flow: &Flow, frame: &[u8], is_opening: bool) {
        let (host, interface) = (self.lane.host, self.lane.interface.index);
        if is_opening || (host.diag.lock().has_connection(flow, interface)).is_ok_and(|has| has) {
            let packet = frame
                .get(warmwire_ring::ETHERNET_HEADER..)
                .unwrap_or_default();
            if self.lane.admits(flow, packet, true) {
                let _ = host.keeper.forward(interface, packet);
            }
        }
    }

    /// Resets whatever still waits in a group's queue.
    pub fn close_queue(&mut self, port: &mut Port, group: u32) {
        for mut queue in self.queues.all.extract_if(.., |queue| queue.group == group) {
            queue.watches.stop(&mut port.waiting);
            self.stack.close_listener(port.now, queue.listener);
            (queue.recorded.into_iter()).for_each(|entry| self.connections.ledger.erase(entry));
            port.waiting.wakeups.take_from(&mut queue.waiters);
        }
    }
}
