//! The way to a destination: its route, its next hop, and whether a ring may take it.

use std::net::{IpAddr, SocketAddr};

use warmwire_host::network::{Neighbour, Route, RouteQuery};

use super::State;
use super::binding::obey;
use super::stamps::stamps_datagrams;
use crate::lane::Host;
use crate::transport::Overrides;
use crate::udp::UdpLane;
use crate::udp::address::{End, Ip};
use crate::udp::lane::{Letter, Path};
use crate::udp::wire::{self, Envelope, Template};

/// A server's peers choose its destinations, so there is a limit, at which all are forgotten.
const MOST_WAYS: usize = 4096;

/// What the choice between the kernel and a lane depends on. The port is zero unless a rule tells ports apart.
pub type Way = (Ip, u16, Overrides);

/// Why the kernel sends a datagram.
enum Detour {
    /// It sends the next as well: to this port, or to any.
    Lasting(Option<u16>),
    /// It holds the datagram while it finds the next hop.
    Passing,
}

impl State {
    pub fn forget_paths(&mut self) {
        self.ways.clear();
        for lane in self.own_lanes() {
            let mut locked = lane.attached().lock_for_service();
            (locked.endpoint(self.key).into_iter()).for_each(|it| it.forget_paths());
        }
    }

    /// What is known of the way for a datagram. The inner `None` is the kernel.
    pub(super) fn known_way(&self, letter: &Letter) -> Option<Option<&'static UdpLane>> {
        let way = |port| self.ways.get(&(letter.to.ip, port, letter.overrides));
        let lane = way(0).or_else(|| way(letter.to.port))?;
        Some(lane.and_then(|index| self.udp.lane(index)))
    }

    /// Gives a lane a path for this datagram. `None` if the kernel must send it.
    pub(super) fn make_path(&mut self, host: &Host, letter: &Letter) -> Option<&'static UdpLane> {
        let (lane, port) = match self.find_path(host, letter) {
            Ok((lane, path, next_hop)) => {
                self.add_endpoint(lane);
                let mut locked = lane.attached().lock_only();
                locked.endpoint(self.key)?.add_path(path);
                locked.hops.extend(next_hop);
                (Some(lane), path.port)
            }
            Err(Detour::Lasting(port)) => (None, port),
            Err(Detour::Passing) => return None,
        };
        if self.ways.len() == MOST_WAYS {
            self.ways.clear();
        }
        let way = (letter.to.ip, port.unwrap_or(0), letter.overrides);
        self.ways.insert(way, lane.map(|lane| lane.index));
        lane
    }

    fn find_path(
        &mut self,
        host: &Host,
        letter: &Letter,
    ) -> Result<(&'static UdpLane, Path, Option<IpAddr>), Detour> {
        let (to, overrides) = (letter.to, letter.overrides);
        let (is_v6, is_group) = (!to.ip.is_v4(), to.ip.is_multicast());
        let family = *self.options.family(is_v6);
        let mut port = Some(to.port).filter(|_| !host.rules.for_datagrams().is_empty());
        if self.place.peer != Some(to) {
            obey(host.rules.forbid_sender(to.get())).map_err(|_| Detour::Lasting(port))?;
        }
        if self.place.local.is_none() && self.sent.kernel > 0 {
            self.read_place();
        }
        let query = self.query(host, letter).ok_or(Detour::Lasting(port))?;
        let route = self.route(host, &query).ok_or(Detour::Lasting(port))?;
        let lane = self
            .udp
            .lane_on(route.interface)
            .ok_or(Detour::Lasting(port))?;
        let loops = is_group && self.loops_back();
        if loops
            && self
                .udp
                .local_members
                .lock()
                .has(route.interface, query.destination)
        {
            return Err(Detour::Lasting(port));
        }
        let hops = if is_group {
            family.group_hops.or(Some(1))
        } else {
            family.hops
        };
        let hops = overrides.hops.or(hops).unwrap_or(route.hop_limit);
        let local = self.ensure_port().ok_or(Detour::Passing)?;
        // Such a datagram must not leave the host, and such a socket cannot send it.
        if hops == 0 || (!is_v6 && self.place.is_v6_only) || (is_v6 && local.is_ipv4()) {
            return Err(Detour::Lasting(port));
        }
        let source = SocketAddr::new(route.source, local.port());
        let judge =
            |port| host.judge_datagrams(route.interface, source, Some((to.ip.get(), port).into()));
        if judge(0).is_err() {
            port = Some(to.port);
            judge(to.port).map_err(|_| Detour::Lasting(port))?;
        }
        let next_mac = match is_group {
            true => wire::group_mac(to.ip),
            false => match host
                .network
                .lock()
                .neighbour(route.interface, route.next_hop)
            {
                Neighbour::Known(mac) => mac,
                Neighbour::Unknown | Neighbour::Failed => return Err(Detour::Passing),
            },
        };
        let envelope = Envelope {
            source: route.source.into(),
            destination: to.ip,
            hops,
            class: query.tos,
        };
        let macs = [next_mac, lane.interface.mac];
        let template = Template::new(macs, envelope, local.port(), family.may_fragment);
        let is_narrow = self.udp.narrow.lock().contains(&query.destination);
        let limits = [
            Some(lane.capabilities.mtu),
            self.options.mtu.filter(|_| is_v6),
            is_narrow.then(|| host.path_mtu(&query)).flatten(),
        ];
        let mtu = limits
            .into_iter()
            .flatten()
            .fold(route.mtu, u32::min)
            .min(65_535) as usize;
        let path = Path {
            destination: to.ip,
            port,
            overrides,
            longest_payload: (mtu + wire::ETHERNET).saturating_sub(template.len()),
            template,
            needs_socket: loops || stamps_datagrams(self.options.timestamps.send_points()),
        };
        Ok((lane, path, (!is_group).then_some(route.next_hop)))
    }

    /// `None` if only the kernel can judge the addresses.
    fn query(&self, host: &Host, Letter { to, overrides, .. }: &Letter) -> Option<RouteQuery> {
        let (is_v6, is_group) = (!to.ip.is_v4(), to.ip.is_multicast());
        let family = self.options.family(is_v6);
        let bound = self.place.local.map(|local| local.ip());
        let bound = bound.filter(|ip| !ip.is_unspecified() && !ip.is_multicast());
        let for_group = self.options.group_source.filter(|_| is_group && !is_v6);
        let source = (overrides.source.map(|ip| ip.to_canonical()))
            .or(bound)
            .or(for_group.map(IpAddr::V4));
        let named = [
            overrides.interface,
            self.place.device,
            family.group_interface * u32::from(is_group),
        ];
        if named[0] != 0 && ![0, named[0]].contains(&named[1]) {
            return None;
        }
        let network = host.network.lock();
        let holder = |ip: IpAddr| network.links().find(|link| link.addresses.contains(&ip));
        if source.is_some_and(|ip| ip.is_ipv6() != is_v6 || holder(ip).is_none()) {
            return None;
        }
        // `IP_MULTICAST_IF` may name an interface by its address.
        let by_address = for_group.and_then(|ip| Some(holder(ip.into())?.interface.index));
        Some(RouteQuery {
            destination: to.ip.get(),
            source,
            interface: named.into_iter().find(|&index| index != 0).or(by_address),
            tos: overrides.class.unwrap_or(family.class),
        })
    }

    fn route(&self, host: &Host, query: &RouteQuery) -> Option<Route> {
        if !query.destination.is_multicast() {
            return host.route_datagrams(query).ok();
        }
        // A group whose scope is one interface never leaves it.
        let is_inside = matches!(query.destination, IpAddr::V6(ip) if ip.octets()[1] & 0xf < 2);
        host.catch_up();
        host.network
            .lock()
            .route_to_group(query)
            .filter(|_| !is_inside)
    }

    /// Linux heeds the option of the socket's own family, also for a mapped address.
    fn loops_back(&self) -> bool {
        !self.options.family(self.is_v6).avoids_loop
    }

    /// Forgets the paths that depend on this host's members, if those have changed.
    pub(super) fn follow_local_members(&mut self, to: End) {
        if to.ip.is_multicast() && self.loops_back() {
            let revision = self.udp.local_members.lock().revision();
            if std::mem::replace(&mut self.members_seen, revision) != revision {
                self.forget_paths();
            }
        }
    }
}
