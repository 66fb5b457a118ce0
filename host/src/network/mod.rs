//! The host's links, addresses, routes, neighbours and firewall, kept current from netlink.
//!
//! `docs/network.md` describes the behaviour and its limits.

mod address;
mod firewall;
mod groups;
mod link;
mod neighbour;
mod own;
mod routing;
mod socket;

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use warmwire_ring::descriptor::Descriptor;
pub(crate) use warmwire_ring::netlink;
use warmwire_ring::{Backend, LayerKind, Underlay};

use crate::keeper::Session;
pub use firewall::conntrack::Tracked;
pub use firewall::{Filtering, Judgement, Packets, Rejection};
pub(crate) use firewall::{Firewall, Ruleset, conntrack};
pub use groups::LocalMembers;
pub use link::{Link, Unsuitable};
pub use neighbour::Neighbour;
use neighbour::Neighbours;
use netlink::{Channel, Subscription};
pub use own::own_addresses;
use routing::{Answers, Miss, Protocol, Routing, Update};
pub use routing::{NoRoute, Route, RouteQuery};
pub use warmwire_stack::Flow;

const RTNLGRP_NEXTHOP: u32 = 32;
const GROUPS: [u32; 12] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_IFINFO,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
    RTNLGRP_NEXTHOP,
];

/// How often we look at what sends no notifications, and repeat a read that failed.
const TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 500_000_000,
};

/// What a [`Network::refresh`] found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// A link came, went, or changed in anything but its addresses.
    pub links: bool,
    /// A link's usable addresses changed.
    pub addresses: bool,
    /// [`Network::route`] may answer differently. Set whenever one of the above is.
    pub routes: bool,
    /// [`Network::neighbour`] may answer differently.
    pub neighbours: bool,
    /// [`Network::filtered`] answers differently. [`Network::firewall_version`] tells of any change.
    pub firewall: bool,
}

/// A copy of what the kernel knows about one network namespace.
///
/// It changes only in [`refresh`](Self::refresh), which is due whenever one of the
/// [`descriptors`](Self::descriptors) polls as readable or in error.
pub struct Network {
    kernel: Channel,
    notifications: Subscription,
    ticker: Descriptor,
    routing: Routing,
    answers: Answers,
    neighbours: Neighbours,
    firewall: Firewall,
    default_ttl: u8,
    // These two stay set until a new dump has succeeded.
    routing_outdated: bool,
    neighbours_outdated: bool,
}

impl Network {
    /// Reads the calling thread's network namespace.
    pub fn open() -> io::Result<Network> {
        Network::open_with(None)
    }

    /// Like [`open`](Self::open), for a forked child. Where it lacks the privilege to read the
    /// firewall, it takes over `parent`'s copy. It uses none of `parent`'s descriptors.
    pub fn open_after(parent: &Network) -> io::Result<Network> {
        Network::open_with(Some(&parent.firewall))
    }

    fn open_with(inherited: Option<&Firewall>) -> io::Result<Network> {
        // Subscribe first, so that no change falls between the dumps and the notifications.
        let notifications = Subscription::open(None, &GROUPS)?;
        let mut kernel = Channel::open(None)?;
        let default_ttl = crate::sysctl::default_ttl();
        Ok(Network {
            routing: Routing::load(&mut kernel, default_ttl)?,
            neighbours: Neighbours::load(&mut kernel)?,
            firewall: Firewall::open(inherited)?,
            ticker: start_ticker()?,
            answers: Answers::default(),
            kernel,
            notifications,
            default_ttl,
            routing_outdated: false,
            neighbours_outdated: false,
        })
    }

    /// What to poll for `POLLIN`. One of them is a timer that fires twice a second.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let own = [self.notifications.as_fd(), self.ticker.as_fd()];
        own.into_iter()
            .chain(self.firewall.descriptors())
            .map(|fd| fd.as_raw_fd())
            .collect()
    }

    /// The descriptors whose last close waits out an RCU grace period, of 10 ms or more, if anyone
    /// has just deleted something from nftables. While another process holds copies, neither
    /// dropping this nor exiting waits.
    pub fn slow_to_close(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.firewall.netfilter_sockets()
    }

    /// Whether the kernel has announced something that [`refresh`](Self::refresh) has yet to take
    /// in. One system call, and no allocation.
    pub fn has_news(&self) -> bool {
        let mut firewall = self.firewall.descriptors();
        let routes = self.notifications.as_fd();
        let mut watched = [Some(routes), firewall.next(), firewall.next()]
            .map(|fd| PollFd::from_borrowed_fd(fd.unwrap_or(routes), PollFlags::IN));
        poll(&mut watched, Some(&Timespec::default())) != Ok(0)
    }

    /// The descriptors that [`has_news`](Self::has_news) asks. A refresh may add one, but replaces none.
    pub fn news_descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(self.notifications.as_fd()).chain(self.firewall.descriptors())
    }

    /// Takes in what has changed, without waiting for more. It also looks at legacy iptables, which
    /// announces nothing, so call it before opening a port.
    pub fn refresh(&mut self) -> Changes {
        self.refresh_through(None)
    }

    /// The same, with a keeper that reads the firewall for a process that may not. The first such
    /// call may add to the [`descriptors`](Self::descriptors).
    pub fn refresh_through(&mut self, keeper: Option<&Session>) -> Changes {
        let _ = rustix::io::read(&self.ticker, &mut [0; 8]);
        let mut changes = Changes::default();
        self.apply_notifications(&mut changes);
        if self.routing_outdated {
            self.reload_routing(&mut changes);
        }
        if self.neighbours_outdated
            && let Ok(neighbours) = Neighbours::load(&mut self.kernel)
        {
            changes.neighbours |= neighbours != self.neighbours;
            (self.neighbours, self.neighbours_outdated) = (neighbours, false);
        }
        if changes.routes {
            self.answers.forget();
        }
        changes.firewall = self.firewall.refresh(keeper);
        changes
    }

    /// Every interface, in the order of their indices.
    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.routing.devices.values().map(|device| &device.link)
    }

    /// Whether it is among the addresses of any of the [`links`](Self::links).
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.routing.owns(address)
    }

    /// The interface with this index.
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.routing.devices.get(&index).map(|device| &device.link)
    }

    /// The VLANs, bond and ports below an interface. They change with [`Changes::links`].
    pub fn underlay(&self, index: u32) -> Option<Underlay> {
        Underlay::among(index, self.routing.devices.values().map(|it| &it.stacking))
    }

    /// Whether a ring on `interface`, given rules for the addresses of `other`, could take frames
    /// that the kernel would deliver on `other`. It must then have no such rules.
    ///
    /// An ipvlan's frames pass its parent as the parent's own do. So do a VLAN's, to a backend that
    /// cannot insist on untagged frames.
    pub fn would_intercept(&self, interface: u32, backend: Backend, other: u32) -> bool {
        let devices = &self.routing.devices;
        let (Some(own), Some(other)) = (devices.get(&interface), devices.get(&other)) else {
            return false;
        };
        interface != other.link.interface.index
            && own.link.interface.mac == other.link.interface.mac
            && match (own.stacking.kind, other.stacking.kind) {
                (_, Some(LayerKind::Ipvlan { .. })) => true,
                (Some(LayerKind::Vlan(_)), _) => false,
                _ => backend != Backend::Packet && other.is_stacked,
            }
    }

    /// The route that a kernel TCP socket would take. No allocation and no system call, unless the
    /// copy cannot be sure; then the kernel is asked, and its answer kept until something changes.
    pub fn route(&mut self, query: &RouteQuery) -> Result<Route, NoRoute> {
        let query = canonical(query);
        check_addresses(&query)?;
        let copied = (self.routing).lookup(&query, Protocol::Tcp, &self.neighbours);
        let is_final = !self.routing_outdated
            && (copied.as_ref()).is_ok_and(|route| self.routing.ignores_source(route.source));
        let route = self.confirm(copied, &query, Protocol::Tcp)?;
        // An IPv4 `connect` looks again once it has a source, since rules may select on that.
        if query.source.is_none() && query.destination.is_ipv4() && !is_final {
            let source = Some(route.source);
            return self.lookup(&RouteQuery { source, ..query }, Protocol::Tcp);
        }
        Ok(route)
    }

    /// The same for a UDP socket's `sendto`, which looks only once. A connected socket has a source.
    pub fn route_datagrams(&mut self, query: &RouteQuery) -> Result<Route, NoRoute> {
        let query = canonical(query);
        check_addresses(&query)?;
        self.lookup(&query, Protocol::Udp)
    }

    /// The largest IP packet that UDP can send to a destination or group, by what the kernel has
    /// learnt of the path from ICMP. It asks the kernel each time. `None` if there is no route.
    pub fn path_mtu(&mut self, query: &RouteQuery) -> Option<u32> {
        routing::path_mtu(&mut self.kernel, &canonical(query), &self.routing)
    }

    /// How many times [`route`](Self::route) had to ask the kernel.
    pub fn kernel_lookups(&self) -> u64 {
        self.answers.asked
    }

    /// The gateways of the routes through an interface, those of the widest routes first.
    pub fn gateways(&self, interface: u32) -> Vec<IpAddr> {
        self.routing.gateways(interface)
    }

    /// What the kernel knows of a next hop.
    pub fn neighbour(&self, interface: u32, address: IpAddr) -> Neighbour {
        self.neighbours.get((interface, address))
    }

    /// An IPv4 neighbour whose MAC address is known: a gateway, if there is such a one.
    pub fn known_neighbour(&self, interface: u32) -> Option<(Ipv4Addr, [u8; 6])> {
        let mut all = (self.gateways(interface).into_iter()).chain(self.neighbours.on(interface));
        all.find_map(
            |address| match (address, self.neighbour(interface, address)) {
                (IpAddr::V4(address), Neighbour::Known(mac)) if mac[0] & 1 == 0 => {
                    Some((address, mac))
                }
                _ => None,
            },
        )
    }

    /// Asks the kernel to find a next hop, or to confirm a stale one, and forgets that it failed.
    /// A later [`refresh`](Self::refresh) brings the outcome. It needs no privilege.
    pub fn resolve(&mut self, interface: u32, address: IpAddr) {
        if let Err(error) = self
            .neighbours
            .resolve(&mut self.kernel, (interface, address))
        {
            tracing::debug!("cannot resolve {address} on interface {interface}: {error}");
        }
    }

    /// The first rule or policy that could act on any TCP traffic of this family. For one flow, ask
    /// [`judge`](Self::judge).
    pub fn filtered(&self, ipv6: bool) -> Option<&Filtering> {
        self.firewall.verdict(ipv6)
    }

    /// Whether this process, or the parent that it took over from, could read the firewall. If not,
    /// [`filtered`](Self::filtered) rests on indirect signs, and can miss a stateless one.
    pub fn has_read_firewall(&self) -> bool {
        self.firewall.was_read()
    }

    fn lookup(&mut self, query: &RouteQuery, protocol: Protocol) -> Result<Route, NoRoute> {
        let copied = self.routing.lookup(query, protocol, &self.neighbours);
        self.confirm(copied, query, protocol)
    }

    /// The copy's answer, or the kernel's where that is in doubt.
    fn confirm(
        &mut self,
        copied: Result<Route, Miss>,
        query: &RouteQuery,
        protocol: Protocol,
    ) -> Result<Route, NoRoute> {
        match copied {
            Ok(route) if !self.routing_outdated => Ok(route),
            Err(Miss::NoRoute(reason)) if !self.routing_outdated => Err(reason),
            _ => self
                .answers
                .get(query, protocol, &self.routing, &mut self.kernel),
        }
    }

    fn apply_notifications(&mut self, changes: &mut Changes) {
        let drained = self.notifications.drain(|message| match message.kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH | libc::RTM_GETNEIGH => {
                if let Some((key, before)) = self.neighbours.apply(message) {
                    changes.neighbours = true;
                    // The kernel's choice among routers depends on which of them answer.
                    let states = [before, self.neighbours.get(key)];
                    changes.routes |= states.contains(&Neighbour::Failed);
                }
            }
            _ if self.routing_outdated => {}
            _ => match self.routing.apply(message) {
                Update::Nothing => {}
                Update::Routes => changes.routes = true,
                Update::Outdated => self.routing_outdated = true,
            },
        });
        if drained.is_err() {
            tracing::debug!("netlink notifications were lost; reading the tables again");
            (self.routing_outdated, self.neighbours_outdated) = (true, true);
        }
    }

    fn reload_routing(&mut self, changes: &mut Changes) {
        changes.routes = true;
        let routing = match Routing::load(&mut self.kernel, self.default_ttl) {
            Ok(routing) => routing,
            Err(error) => return tracing::debug!("cannot read the routes for now: {error}"),
        };
        let old = std::mem::replace(&mut self.routing, routing).devices;
        self.routing_outdated = false;
        let before = || old.values().map(|device| &device.link);
        changes.links = old.len() != self.routing.devices.len()
            || (old.values().zip(self.routing.devices.values()))
                .any(|(old, new)| !old.has_like_link(new));
        changes.addresses = !addresses_of(before()).eq(addresses_of(self.links()));
    }
}

fn addresses_of<'a>(links: impl Iterator<Item = &'a Link>) -> impl Iterator<Item = (u32, IpAddr)> {
    links.flat_map(|link| {
        link.addresses
            .iter()
            .map(|&address| (link.interface.index, address))
    })
}

fn canonical(query: &RouteQuery) -> RouteQuery {
    RouteQuery {
        destination: query.destination.to_canonical(),
        source: (query.source.map(|a| a.to_canonical())).filter(|a| !a.is_unspecified()),
        interface: query.interface.filter(|&index| index != 0),
        tos: query.tos,
    }
}

/// Rejects the addresses that can be refused without looking at a routing table.
fn check_addresses(query: &RouteQuery) -> Result<(), NoRoute> {
    match query.destination {
        to if to.is_loopback() || to.is_unspecified() => Err(NoRoute::Local),
        to if to.is_multicast() => Err(NoRoute::NotUnicast),
        IpAddr::V4(to) if to.is_broadcast() => Err(NoRoute::NotUnicast),
        IpAddr::V6(to) if to.is_unicast_link_local() && query.interface.is_none() => {
            Err(NoRoute::Unreachable)
        }
        to if query
            .source
            .is_some_and(|a| a.is_ipv6() != to.is_ipv6() || a.is_loopback()) =>
        {
            Err(NoRoute::Unreachable)
        }
        _ => Ok(()),
    }
}

fn start_ticker() -> rustix::io::Result<Descriptor> {
    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
    let ticker = socket::keep(time::timerfd_create(TimerfdClockId::Monotonic, flags)?)?;
    let schedule = Itimerspec {
        it_interval: TICK,
        it_value: TICK,
    };
    time::timerfd_settime(&ticker, TimerfdTimerFlags::empty(), &schedule)?;
    Ok(ticker)
}
