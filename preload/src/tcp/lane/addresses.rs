//! The local addresses that a lane serves.
//!
//! Like the kernel, it takes frames for any address of the host: one on `lo` for direct server return
//! or anycast, or another interface's. Only the kernel answers ARP, so that is as the host has set it.

use std::net::IpAddr;

use warmwire_host::network::{Link, Network, Route, Unsuitable};

use super::accept_queues::AcceptQueues;
use crate::descriptors::Reason;
use crate::lane::Lane;
use crate::sys::settings::settings;

/// Each address multiplies a lane's rules, and a host may have thousands. This many of other
/// interfaces are served, besides those that a listener names.
const MOST_FOREIGN: usize = 8;

/// What a lane's rules are to cover.
#[derive(Default)]
pub(super) struct Served {
    pub all: Vec<IpAddr>,
    /// Those of them that the port pool is for.
    pub sources: Vec<IpAddr>,
}

impl Served {
    pub fn new(network: &Network, lane: &Lane, queues: &AcceptQueues) -> Self {
        let Some(own) = network.link(lane.interface.index) else {
            return Self::default();
        };
        let mut served = Self {
            all: own.addresses.clone(),
            sources: own.addresses.clone(),
        };
        let is_named = |ip: IpAddr| queues.iter().any(|it| it.address.address == Some(ip));
        for (rank, (link, ip)) in foreign(network, lane).enumerate() {
            if (rank < MOST_FOREIGN || is_named(ip)) && !served.all.contains(&ip) {
                served.all.push(ip);
                (served.sources).extend((rank < MOST_FOREIGN && is_local(link)).then_some(ip));
            }
        }
        served
    }
}

/// The addresses that peers may reach through the lane's interface although it does not have them. Those on
/// `lo` and dummies come first.
fn foreign<'a>(network: &'a Network, lane: &Lane) -> impl Iterator<Item = (&'a Link, IpAddr)> {
    let (interface, backend) = (lane.interface.index, lane.capabilities.backend);
    let links = move |local: bool| {
        network.links().filter(move |link| {
            let is_apart = matches!(
                link.unsuitable,
                Some(Unsuitable::Tunnel(_) | Unsuitable::VrfMember)
            ) || network.would_intercept(interface, backend, link.interface.index);
            // IPVS keeps the addresses that it translates on a dummy that is down.
            link.up && !is_apart && link.interface.index != interface && is_local(link) == local
        })
    };
    let is_global = |ip: &&IpAddr| match ip {
        IpAddr::V4(ip) => !ip.is_loopback(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    };
    (links(true).chain(links(false)))
        .flat_map(move |link| (link.addresses.iter().filter(is_global)).map(move |&ip| (link, ip)))
}

/// Whether it only holds addresses, and leads nowhere.
fn is_local(link: &Link) -> bool {
    match &link.unsuitable {
        Some(Unsuitable::Kind(kind)) => kind == "dummy",
        other => *other == Some(Unsuitable::Loopback),
    }
}

/// Whether a peer's answers could arrive on another interface than this one.
pub(super) fn has_other_uplink(network: &Network, interface: u32) -> bool {
    let named = settings().interfaces.as_deref().unwrap_or_default();
    network.links().any(|link| {
        (link.interface.index != interface && link.up && !is_local(link))
            && (link.has_routable_address() || named.contains(&link.interface.name))
    })
}

/// Refuses a source address whose answers may well miss the ring. The kernel then connects, and
/// the connection is taken over if its frames do reach the ring.
pub fn check_source(network: &Network, lane: &Lane, route: &Route) -> Result<(), Reason> {
    let (interface, source) = (route.interface, route.source);
    if (network.link(interface)).is_none_or(|link| link.addresses.contains(&source)) {
        return Ok(());
    }
    match (foreign(network, lane).take(MOST_FOREIGN)).find(|&(_, ip)| ip == source) {
        Some((link, _)) if is_local(link) && !has_other_uplink(network, interface) => Ok(()),
        Some(_) => Err(Reason::NoPorts.naming("its source address belongs to another interface")),
        None => Err(Reason::Interface),
    }
}
