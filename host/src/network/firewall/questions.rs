//! What a [`Network`] can be asked about the firewall.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use warmwire_stack::{Fin, Flow, Snapshot, State};

use super::conntrack::{Order, Tracked};
use super::packet::Device;
use super::{Filtering, Judgement, Packets};
use crate::keeper::Session;
use crate::network::{Network, NoRoute, Route, RouteQuery};

impl Network {
    /// Whether any packet meets a rule. If not, every judgement is [`Judgement::Accepted`].
    pub fn has_firewall(&self) -> bool {
        !self.firewall.ruleset.is_empty()
    }

    /// A number that grows whenever a [`refresh`](Self::refresh) finds that the rules have changed.
    pub fn firewall_version(&self) -> u64 {
        self.firewall.version
    }

    /// What keeps every flow of a family on the kernel, such as rules that cannot be read.
    pub fn firewall_barrier(&self, ipv6: bool) -> Option<&Filtering> {
        self.firewall.barriers[usize::from(ipv6)].as_ref()
    }

    /// What the firewall would do to a flow's packets on an interface. `mark` is its
    /// [connection's](Tracked::mark). Findings are cached until the rules change.
    pub fn judge(&mut self, flow: &Flow, interface: u32, packets: Packets, mark: u32) -> Judgement {
        if !self.has_firewall() {
            return Judgement::Accepted;
        }
        let Some(device) = self.device(interface) else {
            return gone();
        };
        // The look-up needs all of the network, and is seldom made.
        let ruleset = std::mem::take(&mut self.firewall.ruleset);
        let mut judge = std::mem::take(&mut self.firewall.judge);
        let judgement = judge.flow(&ruleset, (flow, mark), device, packets, || match packets {
            Packets::Connecting => Some(interface),
            _ => self.route_back(flow.local.ip(), flow.remote.ip(), interface, Network::route),
        });
        (self.firewall.ruleset, self.firewall.judge) = (ruleset, judge);
        judgement
    }

    /// The same for all clients of a local address and port. [`Judgement::Accepted`] means that
    /// some are, and that [`judge`](Self::judge) can tell them from those that are refused. If it
    /// `forwards`, their packets must also get through loopback.
    pub fn judge_listener(
        &mut self,
        local: SocketAddr,
        interface: u32,
        forwards: bool,
    ) -> Judgement {
        match self.device(interface) {
            _ if !self.has_firewall() => Judgement::Accepted,
            Some(device) => {
                (self.firewall.judge).listener(&self.firewall.ruleset, local, device, forwards)
            }
            None => gone(),
        }
    }

    /// Fails unless the firewall and IPsec would pass every datagram between two ends untouched, in
    /// both directions, whether or not connection tracking knows the flow.
    ///
    /// A `local` group is only received, and a `remote` one is only sent to. `None` stands for any
    /// unicast peer, an unspecified address for any unicast one, and port 0 for any port.
    pub fn judge_datagrams(
        &mut self,
        interface: u32,
        local: SocketAddr,
        remote: Option<SocketAddr>,
    ) -> Result<(), Filtering> {
        if !self.has_firewall() {
            return Ok(());
        }
        let device = self.device(interface).ok_or_else(interface_gone)?;
        let ruleset = std::mem::take(&mut self.firewall.ruleset);
        let mut judge = std::mem::take(&mut self.firewall.datagrams);
        let outcome = judge.ends(&ruleset, device, (local, remote), |local, remote| {
            self.route_back(local, remote, interface, Network::route_datagrams)
        });
        (self.firewall.ruleset, self.firewall.datagrams) = (ruleset, judge);
        outcome
    }

    /// A flow's entry in connection tracking, if the rules use that.
    pub fn tracked(&mut self, keeper: &Session, flow: &Flow) -> io::Result<Option<Tracked>> {
        self.track(keeper, flow, Order::Find)
    }

    /// Has connection tracking accept a connection that is about to be restored, as if it had seen
    /// all of it. An entry that must be created is like `tracked`.
    pub fn resume_tracking(
        &mut self,
        keeper: &Session,
        snapshot: &Snapshot,
        tracked: Tracked,
    ) -> io::Result<()> {
        // The kernel sends a SYN of its own.
        if snapshot.state == State::SynSent {
            return Ok(());
        }
        let has_ended = matches!(snapshot.state, State::Closed | State::TimeWait);
        let order = Order::Mend {
            tracked,
            is_closing: has_ended || snapshot.fin >= Fin::Sent,
        };
        self.track(keeper, &snapshot.flow, order).map(drop)
    }

    /// Deletes the entry of a connection whose end the kernel did not see.
    pub fn end_tracking(&mut self, keeper: &Session, flow: &Flow) -> io::Result<()> {
        self.track(keeper, flow, Order::Forget).map(drop)
    }

    fn track(
        &mut self,
        keeper: &Session,
        flow: &Flow,
        order: Order,
    ) -> io::Result<Option<Tracked>> {
        if !self.firewall.ruleset.tracks() {
            return Ok(None);
        }
        match self.firewall.track(flow, order) {
            Err(Errno::PERM) => keeper.track(flow, order),
            other => Ok(other?),
        }
    }

    fn device(&self, interface: u32) -> Option<Device> {
        let device = self.routing.devices.get(&interface)?;
        let name = &device.link.interface.name;
        Some(Device::new(interface, name, device.is_stacked))
    }

    /// A route by another interface may be one of several paths, so it leaves the question open.
    fn route_back(
        &mut self,
        local: IpAddr,
        remote: IpAddr,
        interface: u32,
        route: fn(&mut Network, &RouteQuery) -> Result<Route, NoRoute>,
    ) -> Option<u32> {
        let is_scoped = matches!(remote, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let query = RouteQuery {
            source: (!local.is_multicast()).then_some(local),
            interface: is_scoped.then_some(interface),
            ..RouteQuery::to(remote)
        };
        match route(self, &query) {
            Ok(route) => (route.interface == interface).then_some(interface),
            Err(NoRoute::Unreachable) => Some(0),
            Err(_) => None,
        }
    }
}

fn gone() -> Judgement {
    Judgement::Kernel(interface_gone())
}

fn interface_gone() -> Filtering {
    Filtering("its interface is gone".into())
}
