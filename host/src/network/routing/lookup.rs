//! One route look-up in the copy. It allocates nothing and makes no system call.
//!
//! It gives the kernel's answer or none: each case that it does not model ends in
//! [`Miss::AskKernel`].

use std::net::IpAddr;

use super::rule::{Action, Applies, Rule};
use super::table::Entry;
use super::{NoRoute, Protocol, Route, RouteQuery, Routing};
use crate::network::neighbour::{Neighbour, Neighbours};

/// The most that an IP header's length field can say.
const MAX_MTU: u32 = 65535;

/// Why a look-up gave no route.
pub enum Miss {
    /// There is certainly none for us.
    NoRoute(NoRoute),
    /// The copy cannot be sure.
    AskKernel,
}

impl From<NoRoute> for Miss {
    fn from(reason: NoRoute) -> Miss {
        Miss::NoRoute(reason)
    }
}

impl Routing {
    pub fn lookup(
        &self,
        query: &RouteQuery,
        protocol: Protocol,
        neighbours: &Neighbours,
    ) -> Result<Route, Miss> {
        let ipv6 = query.destination.is_ipv6();
        let is_foreign = |source| !ipv6 && !self.owns(source);
        if query.source.is_some_and(is_foreign) {
            return Err(Miss::AskKernel);
        }
        let (prefix_len, entry) = self.follow_rules(query, protocol)?;
        // Until a rule is added, the kernel searches the local and main tables as one, and a longer
        // prefix in the main one wins. Nothing tells whether that is still so.
        if entry.kind == libc::RTN_LOCAL && !ipv6 && prefix_len < 32 {
            return Err(Miss::AskKernel);
        }
        entry.carries_unicast()?;
        // IPv6 passes over a router that does not answer. IPv4 ignores one that is this host.
        if entry.gateway.is_some_and(|gateway| match ipv6 {
            true => neighbours.get((entry.interface, gateway)) == Neighbour::Failed,
            false => self.owns(gateway),
        }) {
            return Err(Miss::AskKernel);
        }
        let source = query.source.or(entry.preferred_source);
        let source = source.or_else(|| self.choose_source(query.destination, entry));
        let route = source.and_then(|source| self.route_by(entry, query.destination, source));
        route.ok_or(Miss::AskKernel)
    }

    /// Whether a look-up that has chosen this source would go the same way, were it given.
    pub fn ignores_source(&self, source: IpAddr) -> bool {
        let rules = &self.rules[usize::from(source.is_ipv6())];
        !rules.iter().any(Rule::selects_on_source) && self.owns(source)
    }

    /// The first rule, if any, that could send sockets with these addresses different ways.
    pub(super) fn per_socket_rule(
        &self,
        query: &RouteQuery,
        protocol: Protocol,
    ) -> Option<NoRoute> {
        let rules = &self.rules[usize::from(query.destination.is_ipv6())];
        let rule = rules
            .iter()
            .find(|rule| rule.applies(query, protocol) == Applies::PerSocket)?;
        Some(NoRoute::PerSocketRule {
            priority: rule.priority,
        })
    }

    /// Adds what the interface contributes. `None` if we do not know it.
    pub(super) fn route_by(&self, entry: &Entry, to: IpAddr, source: IpAddr) -> Option<Route> {
        let device = self.devices.get(&entry.interface)?;
        let link_mtu = device.link.interface.mtu;
        let (mtu, hop_limit) = match to {
            IpAddr::V4(_) => (link_mtu, self.default_ttl),
            IpAddr::V6(_) => (device.ipv6.mtu, device.ipv6.hop_limit),
        };
        Some(Route {
            interface: entry.interface,
            source,
            next_hop: entry.gateway.unwrap_or(to),
            mtu: entry.mtu.unwrap_or(mtu).min(link_mtu).min(MAX_MTU),
            hop_limit: entry.hop_limit.unwrap_or(hop_limit),
        })
    }

    pub fn owns(&self, address: IpAddr) -> bool {
        self.own_addresses.contains(&address)
    }

    fn follow_rules(&self, query: &RouteQuery, protocol: Protocol) -> Result<(u8, &Entry), Miss> {
        let rules = &self.rules[usize::from(query.destination.is_ipv6())];
        let mut resume_at = 0;
        for rule in rules {
            match rule.applies(query, protocol) {
                _ if rule.priority < resume_at => continue,
                Applies::No => continue,
                Applies::Yes => {}
                Applies::AskKernel | Applies::PerSocket => return Err(Miss::AskKernel),
            }
            match rule.action {
                Action::Lookup { table, suppress } => match self.search(table, query)? {
                    None => {}
                    Some((_, entry)) if entry.kind == libc::RTN_THROW => {}
                    Some((len, entry)) if suppress.is_some_and(|most| u32::from(len) <= most) => {
                        // The families differ on whether a refusal can be suppressed.
                        match entry.kind {
                            libc::RTN_UNICAST => continue,
                            _ => return Err(Miss::AskKernel),
                        }
                    }
                    Some(found) => return Ok(found),
                },
                Action::Goto(target) if rules.iter().any(|rule| rule.priority == target) => {
                    resume_at = target;
                }
                Action::Goto(_) | Action::Nothing => {}
                Action::Refuse => return Err(unrouted(query)),
            }
        }
        Err(unrouted(query))
    }

    fn search(&self, table: u32, query: &RouteQuery) -> Result<Option<(u8, &Entry)>, Miss> {
        let tables = &self.tables[usize::from(query.destination.is_ipv6())];
        for (len, entries) in tables.covering(table, query.destination) {
            let is_special = |entry: &Entry| {
                entry.source_specific
                    || (entry.tos != 0 && query.dscp() != 0)
                    // The families differ on whether a refusing route applies to a socket bound to
                    // an interface.
                    || (query.interface.is_some() && entry.refuses())
            };
            if entries.iter().any(is_special) {
                return Err(Miss::AskKernel);
            }
            let mut candidates = entries.iter().filter(|entry| {
                let on_interface = query.interface.is_none_or(|index| index == entry.interface);
                entry.tos == 0 && (on_interface || entry.opaque)
            });
            if let Some(best) = candidates.next() {
                let is_tied = candidates
                    .next()
                    .is_some_and(|next| next.metric == best.metric);
                let is_sure = !best.opaque && !is_tied;
                return if is_sure {
                    Ok(Some((len, best)))
                } else {
                    Err(Miss::AskKernel)
                };
            }
        }
        Ok(None)
    }
}

/// IPv4 takes a destination without a route to be on the link that the socket is bound to.
fn unrouted(query: &RouteQuery) -> Miss {
    match (query.destination, query.interface) {
        (IpAddr::V4(_), Some(_)) => Miss::AskKernel,
        _ => NoRoute::Unreachable.into(),
    }
}

impl Entry {
    fn refuses(&self) -> bool {
        use libc::{RTN_BLACKHOLE, RTN_PROHIBIT, RTN_THROW, RTN_UNREACHABLE};
        matches!(
            self.kind,
            RTN_BLACKHOLE | RTN_PROHIBIT | RTN_THROW | RTN_UNREACHABLE
        )
    }

    pub(super) fn carries_unicast(&self) -> Result<(), NoRoute> {
        match self.kind {
            libc::RTN_UNICAST if self.encapsulated => Err(NoRoute::Encapsulated),
            libc::RTN_UNICAST => Ok(()),
            libc::RTN_LOCAL | libc::RTN_ANYCAST => Err(NoRoute::Local),
            libc::RTN_BROADCAST | libc::RTN_MULTICAST => Err(NoRoute::NotUnicast),
            _ => Err(NoRoute::Unreachable),
        }
    }
}
