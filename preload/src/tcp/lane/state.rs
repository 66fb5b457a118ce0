//! TCP's state under a lane's lock, and a connection's life in it.

use std::net::{IpAddr, SocketAddr};

use warmwire_host::network::Route;
use warmwire_stack::{Config, ConnectionId, Flow, Offloads, Options, Readiness, Stack};

use super::accept_queues::AcceptQueues;
use super::arrivals::Arrivals;
use super::asymmetry::Held;
use super::chosen_ports::ChosenPorts;
use super::connections::{Connection, Connections};
use super::firewall;
use super::hand_off::{self, SpareDescriptor};
use super::paths::Paths;
use super::port_pool::PortPool;
use super::stamps::Arrival;
use super::unmatched::Unmatched;
use crate::descriptors::{Entry, Placeholders, Reason, Shortcut};
use crate::lane::{Lane, Port};
use crate::readiness::{Change, Target, Waiting};
use crate::sys::{Instant, heap};
use crate::tcp::Tcp;
use crate::tcp::attributes::Attributes;
use crate::tcp::options::Linger;
use crate::tcp::take_over::Candidates;

/// Connections for which memory is ready at the start.
const PREALLOCATED: usize = 64;

pub struct State {
    pub stack: Stack,
    pub connections: Connections,
    pub queues: AcceptQueues,
    pub lane: &'static Lane,
    /// TCP's index among the transports, and among the lane's protocols.
    transport: u8,
    protocol: u8,
    pub(super) placeholders: &'static Placeholders,
    pub(super) held: Held,
    pub(super) paths: Paths,
    pub(super) ports: PortPool,
    pub(super) chosen: ChosenPorts,
    pub(super) unmatched: Unmatched,
    pub(super) arrivals: Arrivals,
    pub(super) candidates: &'static Candidates,
    pub(super) firewall: firewall::Pending,
    pub(super) spare: SpareDescriptor,
    /// Connections that have a steering rule of their own.
    pub(super) flow_rules: usize,
    /// On a lane that stamps: the newest data of each of the stack's ids that has yet to ask.
    pub(super) newest_arrivals: Vec<Option<Arrival>>,
}

impl State {
    pub(super) fn new(
        lane: &'static Lane,
        tcp: &Tcp,
        protocol: u8,
        secret: [u8; 32],
        seed: [u8; 8],
    ) -> Self {
        let mut config = Config::new(lane.interface.mac, secret);
        config.defaults = lane.host.defaults.stack;
        config.offloads = Offloads {
            checksum: lane.capabilities.checksum,
            segmentation: lane.capabilities.segmentation,
            gather: true,
        };
        let most = &mut config.defaults.max_receive_buffer;
        *most = (*most).min(lane.capabilities.receive_burst);
        let mut stack = Stack::new(config, crate::sys::now());
        stack.reserve(PREALLOCATED);
        stack.guard_memory(heap::has_room);
        Self {
            stack,
            connections: Connections::new(lane.host.keeper.ledger(), PREALLOCATED),
            queues: AcceptQueues::new(protocol),
            lane,
            transport: tcp.index,
            protocol,
            placeholders: tcp.placeholders,
            held: Held::default(),
            paths: Paths::new(lane),
            ports: PortPool::new(u64::from_ne_bytes(seed)),
            chosen: ChosenPorts::default(),
            unmatched: Unmatched::default(),
            arrivals: Arrivals::default(),
            candidates: tcp.candidates,
            firewall: firewall::Pending::default(),
            spare: SpareDescriptor::new(),
            flow_rules: 0,
            newest_arrivals: Vec::new(),
        }
    }

    /// Starts a handshake from one of the pool's ports.
    pub fn connect(
        &mut self,
        now: Instant,
        route: &Route,
        remote: SocketAddr,
        options: &Options,
    ) -> Result<ConnectionId, Reason> {
        if !self.has_address(route.source) {
            return Err(Reason::NoPorts.naming("its source address is not steered yet"));
        }
        let path = self.paths.to(&mut self.lane.host.network.lock(), route);
        let mut verdict = Ok(());
        let found = self.ports.find(self.lane, self.connections.len(), |port| {
            let local = SocketAddr::new(route.source, port);
            let flow = Flow { local, remote };
            verdict = self.lane.may_connect(&flow);
            match self.unmatched.is_kernels(&flow) {
                // This error ends the search.
                _ if verdict.is_err() => Err(warmwire_stack::ConnectError::NoMemory),
                true => Err(warmwire_stack::ConnectError::FlowInUse),
                false => self.stack.connect(now, flow, path, options),
            }
        });
        verdict.and(found)
    }

    /// Whether the rules cover a local address.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.paths.addresses.contains(&address)
    }

    /// Gives a connection of the stack to the program.
    pub fn add(
        &mut self,
        port: &mut Port,
        id: ConnectionId,
        attributes: Attributes,
        is_connecting: bool,
    ) {
        if let Some(options) = &attributes.options {
            let extra = options.extra(self.stack.flow(id).remote.is_ipv6());
            self.stack.set_extra_options(port.now, id, extra);
        }
        let began = is_connecting.then_some(port.now);
        let key = self
            .connections
            .insert(Connection::new(id, attributes, began));
        let shortcut = Shortcut::new(self.transport, self.lane.index, key);
        // The SYN goes first: the rest is done while it travels.
        if !port.batch.is_open() {
            port.flush(self);
        }
        if self.connections[key].attributes.options.is_some() {
            self.follow_timestamps(port, key);
        }
        (self.connections[key].attributes.file).publish(Entry::Connected(shortcut));
        (self.connections).record(self.stack.flow(id), self.lane.interface.index);
        let (target, events) = (self.target(key), self.poll(key));
        (self.connections[key].attributes.watches).start(target, events, &mut port.waiting);
    }

    /// Takes a connection from the program, and wakes those who wait on it. The caller must end its
    /// id, and change its file's entry before unlocking.
    pub fn remove(&mut self, port: &mut Port, key: u32) -> Attributes {
        let mut connection = self.connections.remove(key);
        port.waiting.wakeups.take_from(&mut connection.waiters);
        connection.attributes.watches.stop(&mut port.waiting);
        connection.attributes
    }

    /// Like [`remove`](Self::remove), and ends the id as `close` does.
    pub fn close(&mut self, port: &mut Port, key: u32) -> Attributes {
        let id = self.connections[key].id;
        let attributes = self.remove(port, key);
        let linger = attributes.options().linger;
        // A reset discards what is unsent. Unread data causes one, now or when it comes.
        if linger == Linger::Reset || self.stack.queued(id).unread > 0 {
            port.commit_batch(self);
        }
        match linger {
            Linger::Reset => self.stack.abort(port.now, id),
            Linger::Off | Linger::Wait => self.stack.close(port.now, id),
        }
        port.commit_batch(self);
        attributes
    }

    /// Restores a connection into its placeholder. If that fails, it stays ours.
    pub fn hand_off(&mut self, port: &mut Port, key: u32, reason: Reason) -> bool {
        hand_off::connection(self, port, key, reason)
    }

    /// What `poll` says of a connection.
    #[inline]
    pub fn poll(&mut self, key: u32) -> u32 {
        events_of(&mut self.stack, &self.connections[key])
    }

    /// Like [`poll`](Self::poll), and has the connection's next event wake the calling thread.
    #[inline]
    pub fn poll_and_wait(&mut self, key: u32) -> u32 {
        self.connections[key].waiters.add_current();
        self.poll(key)
    }

    pub fn change_watch(
        &mut self,
        port: &mut Port,
        key: u32,
        change: &Change,
    ) -> rustix::io::Result<()> {
        let now = (self.target(key), self.poll(key));
        (self.connections[key].attributes.watches).change_on_source(change, now, &mut port.waiting)
    }

    /// The local ends of the connections that the program holds, ended ones included.
    pub(super) fn local_ends(&self) -> impl Iterator<Item = SocketAddr> {
        (self.connections.iter()).map(|connection| self.stack.flow(connection.id).local)
    }

    /// Whether a connection whose listener is gone still uses `address`, which may be a wildcard.
    pub fn has_connection_without_listener(&self, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        let covers =
            |own: IpAddr| own == ip || (ip.is_unspecified() && own.is_ipv4() == ip.is_ipv4());
        self.flow_rules > 0
            && (self.local_ends()).any(|own| own.port() == address.port() && covers(own.ip()))
    }

    #[inline(always)]
    pub fn wake_connection(&mut self, port: &mut Port, id: ConnectionId, woken: Readiness) {
        if let Some(connection) = self.wake_waiters(&mut port.waiting, id, woken)
            && connection.began.is_some()
            && self.stack.was_established(id)
        {
            (self.connections).note_established(self.connections.key_of(id), port.now);
        }
    }

    #[inline(always)]
    pub(super) fn wake_waiters(
        &mut self,
        waiting: &mut Waiting,
        id: ConnectionId,
        woken: Readiness,
    ) -> Option<&Connection> {
        let target = self.target(self.connections.key_of(id));
        let connection = self.connections.get(target.key)?;
        waiting.wakeups.take_from(&mut connection.waiters);
        (connection.attributes.watches).notify(target, poll_bits(woken), waiting);
        Some(connection)
    }

    #[inline]
    pub(super) fn target(&self, key: u32) -> Target {
        Target {
            protocol: self.protocol,
            is_listener: false,
            key,
        }
    }
}

#[inline]
pub(super) fn events_of(stack: &mut Stack, connection: &Connection) -> u32 {
    let events = poll_bits(stack.readiness(connection.id));
    match connection.has_sent_stamp() {
        true => events | libc::POLLERR as u32,
        false => events,
    }
}

/// The bits of `poll` and `epoll`, with `POLLRDNORM` and `POLLWRNORM`.
#[inline]
fn poll_bits(readiness: Readiness) -> u32 {
    let bits = readiness.bits();
    bits | (bits & (libc::POLLIN | libc::POLLOUT) as u32) << 6
}
