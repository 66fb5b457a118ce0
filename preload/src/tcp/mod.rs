//! TCP on the lanes. This is the only layer that touches the TCP stack.
//!
//! Locks are taken in this order: an unconnected socket, the listeners, a listener group, a lane's
//! rules, its take-overs, a candidate for take-over, a lane, the network.

mod attributes;
mod cache_warming;
mod claims;
mod deferred_options;
mod events;
mod info;
mod lane;
mod listener;
mod options;
mod read_back;
mod rule_file;
mod socket;
mod source_port;
mod take_over;

use std::cell::Cell;
use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};

use branches::likely;
use lane::{Locked, TcpLane};
use rustix::net::SocketFlags;
use smallvec::SmallVec;
use socket::TcpSocket;
use warmwire_host::network::{Route, RouteQuery};
use warmwire_host::stats::{self, Histogram};

use crate::descriptors::{ENTRIES, File, Placeholders, Reason, Shortcut};
use crate::lane::{Host, Lane};
use crate::readiness::{Change, SourceSet, Sources, Watches};
use crate::sys::outcome::{Attempt, Outcome};
use crate::sys::sync::{Arc, Mutex};
use crate::sys::usually;
use crate::transport::{Arrival, Event, Socket, Transport, Usage};

pub struct Tcp {
    /// Its place among the process's transports.
    index: u8,
    placeholders: &'static Placeholders,
    /// Set once the process warms. A forked child may hold listeners before that.
    host: OnceLock<&'static Host>,
    /// By their index as sources.
    lanes: [OnceLock<TcpLane>; Sources::MOST],
    attached: AtomicU64,
    listeners: Mutex<listener::Registry>,
    scratch: Mutex<Option<Box<cache_warming::Scratch>>>,
    source_ports: source_port::SourcePorts,
    /// How many threads have connected.
    connecting_threads: AtomicUsize,
    candidates: &'static take_over::Candidates,
}

impl Tcp {
    pub fn new(index: u8, placeholders: &'static Placeholders) -> Self {
        Self {
            index,
            placeholders,
            host: OnceLock::new(),
            lanes: [const { OnceLock::new() }; Sources::MOST],
            attached: AtomicU64::new(0),
            listeners: Mutex::default(),
            scratch: Mutex::default(),
            source_ports: Default::default(),
            connecting_threads: AtomicUsize::new(0),
            candidates: Box::leak(Box::default()),
        }
    }

    fn host(&self) -> Option<&'static Host> {
        self.host.get().copied()
    }

    /// The host, while new sockets may be offloaded.
    fn open_host(&self) -> Option<&'static Host> {
        self.host().filter(|host| host.is_open())
    }

    #[inline(always)]
    fn lane(&self, index: u8) -> Option<&TcpLane> {
        self.lanes[usize::from(index) % Sources::MOST].get()
    }

    fn lanes_in(&self, set: SourceSet) -> impl Iterator<Item = &TcpLane> {
        set.filter_map(|index| self.lane(index))
    }

    /// With the closed ones, which may hold connections that could not be handed off.
    fn all_lanes(&self) -> impl Iterator<Item = &TcpLane> {
        self.lanes_in(SourceSet(self.attached.load(Acquire)))
    }

    /// The lanes that take connections.
    fn lanes(&self) -> impl Iterator<Item = &TcpLane> {
        self.all_lanes().filter(|lane| !lane.is_closed())
    }

    /// The calling thread's lane towards a peer.
    fn route(&self, peer: SocketAddr, query: &RouteQuery) -> Result<(&TcpLane, Route), Reason> {
        let host = self.open_host().ok_or(Reason::NoOffload)?;
        let route = host.route(query)?;
        let lanes = self.lanes();
        let lanes: SmallVec<[_; 16]> = lanes
            .filter(|lane| lane.interface.index == route.interface)
            .collect();
        if lanes.is_empty() {
            return Err(Reason::Interface);
        }
        let lane = self.thread_lane(&lanes);
        rule_file::check_client(host, peer, route.source)?;
        lane::check_source(&host.network.lock(), lane, &route)?;
        Ok((lane, route))
    }

    /// The calling thread's lane, among those of one interface.
    fn thread_lane<'a>(&self, lanes: &[&'a TcpLane]) -> &'a TcpLane {
        match lanes {
            [only] => only,
            _ => lanes[self.thread_rank() % lanes.len()],
        }
    }

    /// Numbers threads in the order of their first connects.
    fn thread_rank(&self) -> usize {
        thread_local!(static RANK: Cell<Option<usize>> = const { Cell::new(None) });
        let rank = (RANK.get()).unwrap_or_else(|| self.connecting_threads.fetch_add(1, Relaxed));
        RANK.set(Some(rank));
        rank
    }

    /// Runs a fast path on the connection behind `fd`, with its lane locked. `action` must poll it.
    #[inline(always)]
    fn follow(
        &self,
        fd: RawFd,
        to: Shortcut,
        action: impl FnOnce(&mut Locked) -> Attempt,
    ) -> Attempt {
        let Some(lane) = self.lane(to.lane()) else {
            return Attempt::DECLINED;
        };
        lane.with_lock_only(
            #[inline(always)]
            |locked| match ENTRIES.leads_to(fd, to) {
                true => action(locked),
                false => Attempt::DECLINED,
            },
        )
    }

    /// The same for a lane's one busy thread. `None` for another.
    #[inline(always)]
    fn follow_by_bias(
        &self,
        fd: RawFd,
        to: Shortcut,
        action: impl FnOnce(&mut Locked) -> Attempt,
    ) -> Option<Attempt> {
        usually(self.lane(to.lane()))?.with_bias(
            #[inline(always)]
            |locked| match likely(ENTRIES.leads_to(fd, to)) {
                true => action(locked),
                false => Attempt::DECLINED,
            },
        )
    }

    /// [`Transport::try_send`] of one buffer, for a lane's one busy thread.
    #[inline(always)]
    pub fn try_send_one(
        &self,
        fd: RawFd,
        to: Shortcut,
        buffer: &[u8],
        flags: c_int,
    ) -> Option<Attempt> {
        self.follow_by_bias(
            fd,
            to,
            #[inline(always)]
            |locked| socket::try_send_one(locked, to.key(), buffer, flags),
        )
    }

    /// Like [`try_send_one`](Self::try_send_one).
    #[inline(always)]
    pub fn try_receive_one(
        &self,
        fd: RawFd,
        to: Shortcut,
        buffer: &mut [u8],
        flags: c_int,
    ) -> Option<Attempt> {
        self.follow_by_bias(
            fd,
            to,
            #[inline(always)]
            |locked| socket::try_receive_one(locked, to.key(), buffer, flags),
        )
    }
}

impl Transport for Tcp {
    fn serves(&self, domain: c_int, kind: c_int, protocol: c_int) -> bool {
        is_tcp(domain, kind, protocol)
    }

    fn open(&'static self, domain: c_int, flags: SocketFlags) -> Outcome<Arc<dyn Socket>> {
        Ok(TcpSocket::open(self, domain == libc::AF_INET6, flags)?)
    }

    fn can_adopt(&self, fd: RawFd) -> bool {
        listener::is_for_serving(fd)
    }

    fn adopt(&'static self, fd: RawFd, arrival: Arrival) -> Result<Arc<dyn Socket>, Reason> {
        Ok(TcpSocket::adopt(self, fd, arrival)?)
    }

    fn adopt_connection(&'static self, fd: RawFd, channel: RawFd) -> Option<Arc<dyn Socket>> {
        Some(socket::borrow(self, fd, channel)?)
    }

    fn try_send(&self, fd: RawFd, to: Shortcut, buffers: &[IoSlice], flags: c_int) -> Attempt {
        self.follow(
            fd,
            to,
            #[inline(always)]
            |locked| socket::try_send(locked, to.key(), buffers, flags),
        )
    }

    fn try_receive(
        &self,
        fd: RawFd,
        to: Shortcut,
        buffers: &mut [IoSliceMut],
        flags: c_int,
    ) -> Attempt {
        self.follow(
            fd,
            to,
            #[inline(always)]
            |locked| socket::try_receive(locked, to.key(), buffers, flags),
        )
    }

    fn try_poll(&self, fd: RawFd, to: Shortcut, polled: &mut SourceSet) -> Option<u32> {
        let (lane, source) = (self.lane(to.lane())?, SourceSet::of(to.lane()));
        let mut locked = match source.without(*polled).is_empty() {
            true => lane.lock_only(),
            false => lane.lock(),
        };
        *polled |= source;
        ENTRIES
            .leads_to(fd, to)
            .then(|| locked.poll_and_wait(to.key()))
    }

    fn try_change_watch(&self, fd: RawFd, to: Shortcut, change: &Change) -> Option<Outcome<()>> {
        // A frame that is still in the ring will tell the watch itself.
        let mut locked = self.lane(to.lane())?.lock_only();
        let (state, port) = locked.parts();
        if !ENTRIES.leads_to(fd, to) || state.connections[to.key()].attributes.holders.is_some() {
            return None;
        }
        let outcome = state.change_watch(port, to.key(), change);
        locked.tidy_ready_lists();
        Some(outcome.map_err(Into::into))
    }

    fn attach(&self, lane: &'static Lane) -> io::Result<()> {
        let new = TcpLane::attach(lane, self)?;
        let new = self.lanes[usize::from(lane.index)].get_or_init(|| new);
        self.attached.fetch_or(SourceSet::of(lane.index).0, AcqRel);
        lane::asymmetry::note_lanes(self);
        new.grow_port_pool()
    }

    fn handle(&self, event: Event) {
        events::handle(self, event);
    }

    fn hand_off(&self, reason: Reason, choose: &dyn Fn(&File, &Watches) -> bool) -> bool {
        let refusals = self.all_lanes().filter(|lane| {
            !lane.hand_off(reason, |state| {
                (state.connections)
                    .keys_where(|it| choose(&it.attributes.file, &it.attributes.watches))
            })
        });
        refusals.count() == 0
    }

    fn usage(&self, lane: &Lane) -> Usage {
        self.lane(lane.index).map_or(Usage::default(), |lane| {
            let state = lane.lock_for_service();
            Usage {
                has_connections: !state.connections.is_empty(),
                has_listeners: !state.queues.is_empty(),
                is_draining: state.stack.orphans() > 0,
            }
        })
    }

    fn while_moving(&self, fd: RawFd, action: &mut dyn FnMut()) {
        listener::while_moving(self, fd, action);
    }

    fn warm_peer(&self, peer: SocketAddr) -> Result<(), Reason> {
        let interface = match peer {
            SocketAddr::V6(peer) if peer.ip().is_unicast_link_local() => Some(peer.scope_id()),
            _ => None,
        };
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let query = RouteQuery {
            interface,
            ..RouteQuery::to(peer.ip())
        };
        let (lane, route) = self.route(peer, &query)?;
        (lane.host.network.lock()).resolve(route.interface, route.next_hop);
        Ok(())
    }

    fn report(&self, lane: &Lane, report: &mut stats::Lane, connects: &mut Histogram) {
        if let Some(state) = self.lane(lane.index).map(TcpLane::lock_for_service) {
            connects.merge(&state.connections.connect_times);
            let counters = state.stack.counters().iter();
            report.tcp = counters.map(|(name, count)| (name.into(), count)).collect();
        }
    }
}

/// `kind` has no flags.
pub fn is_tcp(domain: c_int, kind: c_int, protocol: c_int) -> bool {
    matches!(domain, libc::AF_INET | libc::AF_INET6)
        && kind == libc::SOCK_STREAM
        && matches!(protocol, 0 | libc::IPPROTO_TCP)
}
