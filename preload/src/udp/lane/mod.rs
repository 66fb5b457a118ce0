//! UDP on one lane: the sockets' endpoints, and the frames that reach them.

mod direct;
mod endpoint;
mod queue;
mod sorting;

use std::net::IpAddr;
use std::num::NonZeroU64;
use std::time::Duration;

pub use direct::reader;
pub use endpoint::{Endpoint, Letter, Path, StampRequest, Terms, Unsent, scatter};
pub use queue::Datagram;
use rustc_hash::{FxHashMap, FxHashSet};
use sorting::Sorting;
pub use sorting::{Member, Taker};
use warmwire_host::settings::Profile;
use warmwire_host::stats::UdpCounters;
use warmwire_ring::{Backend, DatagramRule, Received, Stamps};

use super::address::Ip;
use super::reassembly::Reassembly;
use super::wire::{self, Envelope, Fault, Header, Packet, Shape};
use crate::lane::{Guard, Lane, Port, Protocol, Ticket};
use crate::readiness::{Target, Waiting, Watches};
use crate::sys::settings::settings;
use crate::sys::{Instant, heap};

/// The most datagrams that wait for the end of a change of steering, which takes about a millisecond.
const MOST_DOUBTFUL: usize = 1 << 16;

pub type Locked = Guard<'static, Datagrams>;

pub struct Datagrams {
    pub lane: &'static Lane,
    /// Its index among the lane's protocols.
    protocol: u8,
    endpoints: Endpoints,
    pub sorting: Sorting,
    /// The rules whose frames the kernel does not see, each with its number of users.
    hidden: FxHashMap<DatagramRule, u32>,
    reassembly: Reassembly,
    /// The host's addresses, from which no IPv4 may come by the wire.
    own_addresses: FxHashSet<Ip>,
    /// The last source that was found sound.
    known_source: Option<Ip>,
    /// The next hops of the paths that have been made.
    pub hops: FxHashSet<IpAddr>,
    /// Committed frames are to leave when the lane is unlocked.
    pub needs_flush: bool,
    /// They order datagrams among those of the kernel. A poll's time is too late, however soon it comes.
    wants_arrival_times: bool,
}

/// When the lane took a frame in, and its stamps if the lane takes any.
type Arrival = (Instant, Option<Stamps>);

#[derive(Default)]
struct Endpoints {
    /// By their sockets' keys.
    all: Vec<Option<Box<Endpoint>>>,
    /// Those whose watches and waiters have yet to hear of a datagram.
    with_news: Vec<u32>,
    counters: UdpCounters,
}

impl Endpoints {
    #[inline(always)]
    fn get(&mut self, key: u32) -> Option<&mut Endpoint> {
        self.all.get_mut(key as usize)?.as_deref_mut()
    }

    #[inline(always)]
    fn deliver(&mut self, key: u32, header: &Header, arrived: Arrival, payload: &[u8]) {
        let Some(Some(endpoint)) = self.all.get_mut(key as usize) else {
            return;
        };
        if let Some(doubtful) = &mut endpoint.doubtful {
            self.counters.buffer_full += u64::from(!set_aside(doubtful, header, arrived, payload));
            return;
        }
        let limit = if heap::is_short() {
            0
        } else {
            endpoint.terms.receive_buffer
        };
        if !endpoint.queue.push(limit, header, arrived.0, payload) {
            self.counters.buffer_full += 1;
            return;
        }
        if let Some(stamps) = arrived.1 {
            endpoint.queue.stamp_last(stamps);
        }
        endpoint.has_answer = true;
        let is_unwatched = endpoint.waiters.is_empty() && endpoint.watches.is_empty();
        if !(endpoint.has_news || is_unwatched) {
            endpoint.has_news = true;
            self.with_news.push(key);
        }
    }
}

#[cold]
fn set_aside(list: &mut Vec<Datagram>, header: &Header, arrived: Arrival, payload: &[u8]) -> bool {
    let has_room = list.len() < MOST_DOUBTFUL && !heap::is_short();
    list.extend(has_room.then(|| Datagram {
        header: *header,
        arrived: arrived.0,
        stamps: arrived.1.unwrap_or_default(),
        drops: 0,
        payload: payload.to_vec(),
    }));
    has_room
}

impl Datagrams {
    pub fn new(lane: &'static Lane, protocol: u8) -> Self {
        Self {
            lane,
            protocol,
            endpoints: Endpoints::default(),
            sorting: Sorting::default(),
            hidden: FxHashMap::default(),
            reassembly: Reassembly::default(),
            own_addresses: FxHashSet::default(),
            known_source: None,
            hops: FxHashSet::default(),
            needs_flush: false,
            // Only `packet` knows them, and that profile does not keep the order anyway.
            wants_arrival_times: lane.capabilities.backend == Backend::Packet
                && settings().profile != Profile::Latency,
        }
    }

    #[inline(always)]
    pub fn endpoint(&mut self, key: u32) -> Option<&mut Endpoint> {
        self.endpoints.get(key)
    }

    pub fn endpoints(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.endpoints.all.iter_mut().flatten().map(|it| &mut **it)
    }

    pub fn add_endpoint(&mut self, key: u32, terms: Terms) {
        let all = &mut self.endpoints.all;
        all.resize_with(all.len().max(key as usize + 1), || None);
        all[key as usize] = Some(Box::new(Endpoint::new(terms)));
    }

    pub fn remove_endpoint(&mut self, key: u32) -> Option<Box<Endpoint>> {
        self.endpoints.all.get_mut(key as usize)?.take()
    }

    /// What an endpoint's watches are on. The kernel's sets report the socket too.
    pub fn target(&self, key: u32) -> Target {
        Target {
            protocol: self.protocol,
            is_listener: true,
            key,
        }
    }

    #[inline(always)]
    pub fn counters(&mut self) -> &mut UdpCounters {
        &mut self.endpoints.counters
    }

    /// Queues a datagram that was in doubt.
    pub fn deliver(&mut self, key: u32, datagram: &Datagram) {
        let arrived = (datagram.arrived, Some(datagram.stamps));
        (self.endpoints).deliver(key, &datagram.header, arrived, &datagram.payload);
    }

    pub fn note_hidden(&mut self, rules: &[DatagramRule]) {
        (rules.iter()).for_each(|rule| *self.hidden.entry(*rule).or_default() += 1);
    }

    /// Whether one of these rules hides frames for exactly so many sockets.
    pub fn has_rule_with_users(&self, rules: &[DatagramRule], users: u32) -> bool {
        (rules.iter()).any(|rule| self.hidden.get(rule).copied().unwrap_or(0) == users)
    }

    pub fn note_shown(&mut self, rules: &[DatagramRule]) {
        for rule in rules {
            match self.hidden.get_mut(rule) {
                Some(users @ 2..) => *users -= 1,
                _ => _ = self.hidden.remove(rule),
            }
        }
    }

    pub fn read_addresses(&mut self) {
        let network = self.lane.host.network.lock();
        let addresses = network.links().flat_map(|link| &link.addresses);
        self.own_addresses = addresses.map(|&ip| ip.into()).collect();
        self.known_source = None;
    }

    /// False for what the kernel calls a martian.
    #[inline(always)]
    fn is_sound(&mut self, source: Ip) -> bool {
        self.known_source == Some(source) || self.check_source(source)
    }

    #[inline(never)]
    fn check_source(&mut self, source: Ip) -> bool {
        let is_odd = match source.get() {
            IpAddr::V4(ip) => ip.is_broadcast() || ip.is_unspecified() || ip.is_loopback(),
            IpAddr::V6(ip) => ip.is_loopback(),
        };
        let is_own = source.is_v4() && self.own_addresses.contains(&source);
        let is_sound = !is_odd && !source.is_multicast() && !is_own;
        self.known_source = is_sound.then_some(source);
        is_sound
    }

    /// False if the frame is not UDP.
    #[inline(always)]
    fn take(&mut self, now: Arrival, received: Received) -> bool {
        match Packet::parse(received.frame) {
            Err(Fault::NotUdp) => return false,
            Err(fault) => self.count(fault),
            Ok(packet) if !self.is_sound(packet.envelope.source) => self.counters().no_socket += 1,
            Ok(packet) if packet.shape == Shape::Plain => {
                let is_verified = received.checksum_verified;
                self.sort(now, packet.envelope, packet.body, is_verified);
            }
            Ok(packet) => self.on_unusual(now, &packet, received.frame),
        }
        true
    }

    #[inline(always)]
    fn sort(&mut self, now: Arrival, envelope: Envelope, body: &[u8], is_verified: bool) {
        let (header, payload) = match wire::open(envelope, body, is_verified) {
            Ok(datagram) => datagram,
            Err(fault) => return self.count(fault),
        };
        let (to, from) = (header.destination(), header.source());
        let mut is_wanted = false;
        if to.ip.is_multicast() {
            for member in self.sorting.members(to.ip) {
                if member.takes(to.port, from) {
                    self.endpoints.deliver(member.key, &header, now, payload);
                    is_wanted = true;
                }
            }
        } else if let Some(key) = self.sorting.taker(to, from) {
            self.endpoints.deliver(key, &header, now, payload);
            is_wanted = true;
        }
        match is_wanted {
            true => self.counters().received += 1,
            false => self.on_unwanted(&header, payload),
        }
    }

    /// Another socket may have the port by now. If none has, the kernel tells the sender.
    #[cold]
    fn on_unwanted(&mut self, header: &Header, payload: &[u8]) {
        self.counters().no_socket += 1;
        let (local, remote) = (header.destination().get(), header.source().get());
        let rules = [
            DatagramRule::Port { local },
            DatagramRule::Flow { local, remote },
        ];
        if self.lane.hides_frames() || rules.iter().any(|rule| self.hidden.contains_key(rule)) {
            self.pass_to_kernel(header.envelope, &wire::rebuild(header, payload));
        }
    }

    #[cold]
    fn on_unusual(&mut self, now: Arrival, packet: &Packet, frame: &[u8]) {
        let envelope = packet.envelope;
        match packet.shape {
            // A card's rule cannot leave these out, and the kernel has the other fragments.
            _ if !envelope.destination.is_multicast() => {
                if self.lane.capabilities.steals {
                    self.pass_to_kernel(envelope, frame);
                }
            }
            _ if self.sorting.members(envelope.destination).is_empty() => {}
            Shape::Fragment(fragment) => {
                let time = Duration::from_nanos(now.0.as_nanos());
                let whole = self.reassembly.add(time, envelope, fragment, packet.body);
                (whole.into_iter()).for_each(|(first, body)| self.sort(now, first, &body, false));
            }
            _ => self.sort(now, envelope, packet.body, false),
        }
    }

    fn pass_to_kernel(&self, envelope: Envelope, frame: &[u8]) {
        if self.own_addresses.contains(&envelope.destination) {
            let (keeper, interface) = (&self.lane.host.keeper, self.lane.interface.index);
            let packet = &frame[wire::ETHERNET..];
            let _ = keeper.inject(interface, envelope.destination.get(), packet);
        }
    }

    #[cold]
    fn count(&mut self, fault: Fault) {
        match fault {
            Fault::Length => self.counters().bad_length += 1,
            Fault::Checksum => self.counters().bad_checksum += 1,
            Fault::NotUdp => {}
        }
    }
}

impl Protocol for Datagrams {
    #[inline(always)]
    fn receive(&mut self, now: Instant, received: Received) -> bool {
        self.take((now, None), received)
    }

    fn receive_stamped(
        &mut self,
        now: Instant,
        received: Received,
        stamps: Stamps,
        _: &mut Waiting,
    ) -> bool {
        self.take((now, Some(stamps)), received)
    }

    fn departed(&mut self, port: &mut Port, ticket: Ticket, hardware: NonZeroU64) {
        if let Some(endpoint) = self.endpoint(ticket.key)
            && (endpoint.errors).departed(ticket, hardware, endpoint.terms.receive_buffer)
        {
            self.announce_error(port, ticket.key);
        }
    }

    #[inline(always)]
    fn wants_arrival_times(&self) -> bool {
        self.wants_arrival_times
    }

    #[inline(always)]
    fn next_deadline(&self) -> Instant {
        Port::NEVER
    }

    fn run_timers(&mut self, _: Instant) {}

    #[inline(always)]
    fn has_output(&self) -> bool {
        self.needs_flush || !self.endpoints.with_news.is_empty()
    }

    /// A send commits its own frame.
    #[inline(always)]
    fn transmit(&mut self, _: &mut Port) {
        self.needs_flush = false;
    }

    #[inline(always)]
    fn announce(&mut self, port: &mut Port) {
        if !self.endpoints.with_news.is_empty() {
            self.announce_each(port);
        }
    }

    fn before_wait(&mut self, _: Instant) {}

    fn examine(&mut self, _: bool, key: u32) -> Option<(&mut Watches, u32)> {
        let endpoint = self.endpoint(key)?;
        let events = endpoint.events();
        Some((&mut endpoint.watches, events))
    }
}

impl Datagrams {
    /// Tells an endpoint's watches and waiters that its error queue has grown.
    pub fn announce_error(&mut self, port: &mut Port, key: u32) {
        let target = self.target(key);
        if let Some(endpoint) = self.endpoint(key) {
            let events = endpoint.error_events();
            endpoint.watches.notify(target, events, &mut port.waiting);
            port.waiting.wakeups.take_from(&mut endpoint.waiters);
        }
    }

    #[inline(never)]
    fn announce_each(&mut self, port: &mut Port) {
        for at in 0..self.endpoints.with_news.len() {
            let key = self.endpoints.with_news[at];
            let target = self.target(key);
            if let Some(endpoint) = self.endpoint(key) {
                let events = endpoint.events();
                endpoint.has_news = false;
                endpoint.watches.notify(target, events, &mut port.waiting);
                port.waiting.wakeups.take_from(&mut endpoint.waiters);
            }
        }
        self.endpoints.with_news.clear();
    }
}
