//! What a session can put in the tables.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use warmwire_ring::{DatagramRule, Diversion, PortRange, PortSlice, Rule};
use warmwire_stack::Flow;

use super::batch::Family;

/// What becomes of the packets that an item matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Action {
    /// They are dropped before the kernel's TCP or UDP sees them.
    Silence,
    /// They go to a [diverted ring](warmwire_ring::Diversion).
    Divert(Outlet),
}

/// The sending end of a [diversion](warmwire_ring::Diversion).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Outlet {
    pub(super) interface: u32,
    pub(super) ether_type: u16,
}

impl Outlet {
    /// The EtherType that its frames get.
    pub fn ether_type(self) -> u16 {
        self.ether_type
    }

    /// The interface whose frames it takes.
    pub fn interface(self) -> u32 {
        self.interface
    }
}

impl Action {
    pub(super) fn family(self) -> Family {
        match self {
            Action::Silence => Family::Inet,
            Action::Divert(_) => Family::Netdev,
        }
    }
}

/// Some packets, or an exception to a session's own [`Ports`](Item::Ports).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Item {
    Ports {
        interface: u32,
        address: IpAddr,
        local: PortRange,
        remote: PortSlice,
    },
    Flow(Flow),
    Exempt(Flow),
    Datagrams {
        interface: u32,
        rule: DatagramRule,
    },
}

impl Item {
    pub fn from_rules(interface: u32, rules: &[Rule]) -> Vec<Item> {
        let item = |rule: &Rule| match *rule {
            Rule::Ports {
                address,
                local,
                remote,
            } => Item::Ports {
                interface,
                address,
                local,
                remote,
            },
            Rule::Flow { local, remote } => Item::Flow(Flow { local, remote }),
        };
        rules.iter().map(item).collect()
    }

    pub fn from_datagram_rules(interface: u32, rules: &[DatagramRule]) -> Vec<Item> {
        // The keeper is sent no scope or flow label, and both sides must count the same items.
        let plain = |end: SocketAddr| SocketAddr::new(end.ip(), end.port());
        let rules = rules.iter().map(|rule| match *rule {
            DatagramRule::Port { local } => DatagramRule::Port {
                local: plain(local),
            },
            DatagramRule::Flow { local, remote } => DatagramRule::Flow {
                local: plain(local),
                remote: plain(remote),
            },
            other => other,
        });
        (rules.map(|rule| Item::Datagrams { interface, rule })).collect()
    }

    pub fn is_valid(&self) -> bool {
        match *self {
            Item::Ports {
                address,
                local,
                remote,
                ..
            } => {
                !address.is_unspecified()
                    && local.len.is_power_of_two()
                    && local.len <= 1 << 16
                    && local.first & !local.mask() == 0
                    && remote.value & !remote.mask == 0
            }
            Item::Flow(flow) | Item::Exempt(flow) => flow.local.is_ipv6() == flow.remote.is_ipv6(),
            Item::Datagrams { interface, .. } if interface <= Diversion::LOOPBACK => false,
            Item::Datagrams { rule, .. } => match rule {
                DatagramRule::Port { local } => is_unicast(local.ip()),
                DatagramRule::Flow { local, remote } => {
                    is_unicast(local.ip()) && local.is_ipv6() == remote.is_ipv6()
                }
                DatagramRule::Group { group } => group.is_multicast(),
                _ => false,
            },
        }
    }

    /// Whether it may be added for `action`. Multicast is never silenced.
    pub fn suits(&self, action: Action) -> bool {
        match (*self, action) {
            (Item::Datagrams { interface, .. }, Action::Divert(to)) => interface == to.interface,
            (Item::Datagrams { rule, .. }, _) => !matches!(rule, DatagramRule::Group { .. }),
            _ => true,
        }
    }
}

fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address == address.to_canonical()
}
