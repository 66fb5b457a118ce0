//! How a lane's frames reach their peers, as routes and neighbours change.

use std::net::IpAddr;

use foldhash::{HashSet, HashSetExt};
use warmwire_host::network::{Neighbour, Network, NoRoute, Route, RouteQuery};
use warmwire_stack::{Failure, Flow, MacAddress, Path, PathUpdate, State as Phase};

use super::{Locked, addresses, hand_off};
use crate::descriptors::Reason;
use crate::lane::Lane;

pub(super) struct Paths {
    lane: &'static Lane,
    /// The index of the lane's interface.
    interface: u32,
    /// The local addresses that the rules cover.
    pub addresses: Vec<IpAddr>,
    /// The local addresses that the port pool's rules are for.
    pub sources: Vec<IpAddr>,
    /// The next hops in use, and those that were until the last [`update`].
    hops: HashSet<IpAddr>,
    /// A connection has a next hop that does not answer.
    has_failed_hop: bool,
    /// The stack's count of retransmission timeouts at the last [`check`].
    timeouts: u64,
}

impl Paths {
    pub fn new(lane: &'static Lane) -> Self {
        Self {
            lane,
            interface: lane.interface.index,
            addresses: Vec::new(),
            sources: Vec::new(),
            hops: HashSet::with_capacity(16),
            has_failed_hop: false,
            timeouts: 0,
        }
    }

    /// The path for a new connection. An unknown next hop is asked for.
    pub fn to(&mut self, network: &mut Network, route: &Route) -> Path {
        self.hops.insert(route.next_hop);
        let path = self.known_path(network, route);
        if path.next_hop.is_none() {
            network.resolve(self.interface, route.next_hop);
        }
        path
    }

    /// The path for answering a SYN, unless it is the kernel's to answer.
    pub fn back(&mut self, flow: &Flow, source_mac: MacAddress, is_bound: bool) -> Option<Path> {
        let mut network = self.lane.host.network.lock();
        let route = network.route(&self.query(flow, is_bound));
        let route = route
            .ok()
            .filter(|route| route.interface == self.interface)?;
        let mut path = self.to(&mut network, &route);
        // Whoever delivered the SYN can take the answer, until we know better.
        path.next_hop.get_or_insert(source_mac);
        Some(path)
    }

    fn resolve_hops(&self, network: &mut Network, is_due: impl Fn(Neighbour) -> bool) {
        if network.link(self.interface).is_some_and(|link| link.up) {
            for &hop in &self.hops {
                if is_due(network.neighbour(self.interface, hop)) {
                    network.resolve(self.interface, hop);
                }
            }
        }
    }

    fn known_path(&self, network: &Network, route: &Route) -> Path {
        Path {
            next_hop: match network.neighbour(self.interface, route.next_hop) {
                Neighbour::Known(mac) => Some(mac),
                Neighbour::Unknown | Neighbour::Failed => None,
            },
            mtu: route.mtu.min(self.lane.capabilities.mtu),
            hop_limit: route.hop_limit,
        }
    }

    /// Naming the interface without need would get past a route that refuses the peer.
    fn query(&self, flow: &Flow, is_bound: bool) -> RouteQuery {
        let is_scoped = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let is_tied = is_bound || is_scoped(flow.local.ip()) || is_scoped(flow.remote.ip());
        RouteQuery {
            source: Some(flow.local.ip()),
            interface: is_tied.then_some(self.interface),
            ..RouteQuery::to(flow.remote.ip())
        }
    }
}

/// Brings every connection's path up to date, and hands off those that now lead elsewhere.
///
/// With `confirm`, it has the kernel check each next hop, which sees none of our traffic.
pub(super) fn update(locked: &mut Locked, confirm: bool) {
    let (state, port) = locked.parts();
    let bound: HashSet<Flow> = (state.connections.iter())
        .filter(|connection| connection.attributes.options().device.is_some())
        .map(|connection| state.stack.flow(connection.id))
        .collect();
    let is_bound = |flow: &Flow| {
        let (ip, port) = (flow.local.ip(), flow.local.port());
        bound.contains(flow) || (state.queues.iter()).any(|it| it.is_bound && it.serves(ip, port))
    };
    let (mut moved, mut hops) = (HashSet::new(), HashSet::new());
    let (paths, mut network) = (&mut state.paths, state.lane.host.network.lock());
    state.stack.update_paths(port.now, |flow, old| {
        let route = match network.route(&paths.query(flow, is_bound(flow))) {
            Ok(route) if route.interface == paths.interface => route,
            Err(NoRoute::Unknown) => return PathUpdate::Keep,
            // Like the kernel, send nothing until the way comes back.
            Err(NoRoute::Unreachable) => {
                let next_hop = None;
                return change(old, Path { next_hop, ..*old });
            }
            _ => {
                moved.insert(*flow);
                return PathUpdate::Keep;
            }
        };
        hops.insert(route.next_hop);
        if network.neighbour(paths.interface, route.next_hop) == Neighbour::Failed {
            return PathUpdate::Unreachable(Failure::HostUnreachable);
        }
        let mut path = paths.known_path(&network, &route);
        path.next_hop = path.next_hop.or(old.next_hop);
        change(old, path)
    });
    let has_failed = |&hop: &IpAddr| network.neighbour(paths.interface, hop) == Neighbour::Failed;
    paths.has_failed_hop = hops.iter().any(has_failed);
    paths.hops.clear();
    paths.hops.extend(hops);
    paths.resolve_hops(&mut network, |known| confirm || known == Neighbour::Unknown);
    drop(network);
    if !moved.is_empty() {
        hand_off::flows(locked, Reason::Rerouted, |flow| moved.contains(flow));
    }
}

/// Doubts the paths if segments have gone unanswered, as the kernel would on retransmitting.
pub(super) fn check(locked: &mut Locked) {
    let (state, port) = locked.parts();
    let (paths, timeouts) = (&mut state.paths, state.stack.counters().timeouts);
    let has_timed_out = std::mem::replace(&mut paths.timeouts, timeouts) != timeouts;
    if !has_timed_out && !paths.has_failed_hop {
        return;
    }
    let mut network = state.lane.host.network.lock();
    paths.resolve_hops(&mut network, |known| {
        has_timed_out || known == Neighbour::Failed
    });
    let has_other_links = addresses::has_other_uplink(&network, paths.interface);
    drop(network);
    // The answer to a SYN may be arriving on another interface, where only the kernel receives it.
    if has_timed_out && has_other_links {
        let unanswered = state.connections.keys_where(|it| {
            it.is_connecting
                && state.stack.state(it.id) == Phase::SynSent
                && state.stack.info(port.now, it.id).timeouts > 0
        });
        for key in unanswered {
            state.hand_off(port, key, Reason::Unanswered);
        }
    }
}

fn change(old: &Path, new: Path) -> PathUpdate {
    if new == *old {
        PathUpdate::Keep
    } else {
        PathUpdate::Use(new)
    }
}
