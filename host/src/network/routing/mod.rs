//! The kernel's choice of route and source address, made from a copy of its tables.

mod kernel;
mod lookup;
mod rule;
mod source;
mod table;

use std::collections::BTreeMap;
use std::net::IpAddr;

use rustc_hash::FxHashSet;
use rustix::io::{Errno, Result};

use super::address::Address;
use super::link::Device;
use super::netlink::{Channel, Message, Request};
pub use kernel::{Answers, path_mtu};
pub use lookup::Miss;
use rule::Rule;
use source::Label;
use table::{Applied, Tables};

const FAMILIES: [u8; 2] = [libc::AF_INET as u8, libc::AF_INET6 as u8];
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;
const LOOPBACK_INDEX: u32 = 1;

/// What a socket brings to the choice of its route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouteQuery {
    /// The peer.
    pub destination: IpAddr,
    /// The address that the socket is bound to.
    pub source: Option<IpAddr>,
    /// The interface that the socket is bound to, or the scope of a link-local address.
    pub interface: Option<u32>,
    /// The type of service, or the traffic class.
    pub tos: u8,
}

impl RouteQuery {
    /// The query of an unbound socket.
    pub fn to(destination: IpAddr) -> RouteQuery {
        RouteQuery {
            destination,
            source: None,
            interface: None,
            tos: 0,
        }
    }

    /// The type of service without its ECN bits.
    fn dscp(&self) -> u8 {
        self.tos & !0b11
    }
}

/// What policy rules know as `ipproto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Protocol {
    Tcp = libc::IPPROTO_TCP as u8,
    Udp = libc::IPPROTO_UDP as u8,
}

/// The way to a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The index of the outgoing interface.
    pub interface: u32,
    /// The local address.
    pub source: IpAddr,
    /// The gateway, or else the destination. An IPv4 route can have an IPv6 gateway.
    pub next_hop: IpAddr,
    /// The largest IP packet.
    pub mtu: u32,
    /// The TTL or hop limit.
    pub hop_limit: u8,
}

/// Why a destination is left to the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoute {
    /// It is this host.
    #[error("the destination is this host")]
    Local,
    /// No route leads there, or one forbids it, or there is no source address for it.
    #[error("there is no route to the destination")]
    Unreachable,
    /// It is a broadcast or multicast address.
    #[error("the destination is not a unicast address")]
    NotUnicast,
    /// Its route wraps packets in MPLS, SRv6 or the like.
    #[error("the route encapsulates packets")]
    Encapsulated,
    /// Sockets with the same addresses could take different routes.
    #[error("policy rule {priority} selects on ports or users")]
    PerSocketRule {
        /// As `ip rule` shows it.
        priority: u32,
    },
    /// The kernel did not answer, or named an interface that it has yet to announce.
    #[error("the kernel's route could not be read")]
    Unknown,
}

/// What a notification meant for the copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Update {
    Nothing,
    Routes,
    /// The kernel may have changed more than it says: for one, it drops IPv4 routes silently with
    /// their link or source address.
    Outdated,
}

/// Links, addresses, rules and routes, which change together.
pub struct Routing {
    pub devices: BTreeMap<u32, Device>,
    own_addresses: FxHashSet<IpAddr>,
    /// For IPv4 and IPv6, in the order in which they apply.
    rules: [Vec<Rule>; 2],
    tables: [Tables; 2],
    labels: Vec<Label>,
    default_ttl: u8,
}

impl Routing {
    pub fn load(kernel: &mut Channel, default_ttl: u8) -> Result<Routing> {
        let devices = load_devices(kernel)?;
        let mut routing = Routing {
            own_addresses: devices
                .values()
                .flat_map(|d| &d.link.addresses)
                .copied()
                .collect(),
            devices,
            rules: Default::default(),
            tables: Default::default(),
            labels: optional(kernel.ask(Label::request(), Label::parse))?.unwrap_or_default(),
            default_ttl,
        };
        for (slot, family) in FAMILIES.into_iter().enumerate() {
            routing.rules[slot] = Rule::load(kernel, family, &routing.devices)?;
            routing.tables[slot] = Tables::load(kernel, family)?;
        }
        Ok(routing)
    }

    pub fn apply(&mut self, message: Message<'_>) -> Update {
        let is_old_news = match message.kind {
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                let family = message.payload.first();
                let Some(slot) = FAMILIES.iter().position(|known| Some(known) == family) else {
                    return Update::Nothing;
                };
                return match self.tables[slot].apply(message) {
                    Applied::Irrelevant => Update::Nothing,
                    Applied::Exactly => Update::Routes,
                    Applied::Ambiguous => Update::Outdated,
                };
            }
            // A router has advertised another MTU, say, which changes its routes too.
            libc::RTM_NEWLINK if message.payload.first() == Some(&(libc::AF_INET6 as u8)) => false,
            libc::RTM_NEWLINK => Device::parse(message).is_none_or(|new| {
                self.devices
                    .get(&new.link.interface.index)
                    .is_some_and(|old| old.is_like(&new))
            }),
            // Each router advertisement renews its addresses.
            libc::RTM_NEWADDR => Address::parse(message).is_none_or(|new| {
                self.devices
                    .get(&new.interface)
                    .is_some_and(|old| old.addresses.contains(&new))
            }),
            _ => false,
        };
        if is_old_news {
            Update::Nothing
        } else {
            Update::Outdated
        }
    }

    /// The gateways on an interface, those of the widest routes first.
    pub fn gateways(&self, interface: u32) -> Vec<IpAddr> {
        let mut found: Vec<_> = self
            .tables
            .iter()
            .flat_map(|t| t.gateways(interface))
            .collect();
        found.sort_unstable_by_key(|&(prefix_len, gateway)| (gateway, prefix_len));
        found.dedup_by_key(|(_, gateway)| *gateway);
        found.sort_unstable();
        found.into_iter().map(|(_, gateway)| gateway).collect()
    }
}

fn load_devices(kernel: &mut Channel) -> Result<BTreeMap<u32, Device>> {
    let brief = |request: Request| {
        request.with(libc::IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS.to_ne_bytes())
    };
    // The kernel announces some changes before it has finished them, and recent ones dump routes
    // without the lock that a change holds. A request for one link does wait for that lock.
    let mut loopback = [0; 16];
    loopback[4..8].copy_from_slice(&LOOPBACK_INDEX.to_ne_bytes());
    kernel.ask(brief(Request::new(libc::RTM_GETLINK, 0, &loopback)), |_| {
        None::<()>
    })?;

    let devices = kernel.ask(
        brief(Request::dump(libc::RTM_GETLINK, &[0; 16])),
        Device::parse,
    )?;
    let mut devices: BTreeMap<_, _> = devices
        .into_iter()
        .map(|device| (device.link.interface.index, device))
        .collect();
    for address in kernel.ask(Request::dump(libc::RTM_GETADDR, &[0; 8]), Address::parse)? {
        if let Some(device) = devices.get_mut(&address.interface) {
            device.add(address);
        }
    }
    Ok(devices)
}

/// `None` if the kernel was built without the thing asked for.
fn optional<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(Errno::OPNOTSUPP | Errno::AFNOSUPPORT) => Ok(None),
        other => other.map(Some),
    }
}
