//! What a session can put in the tables.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use warmwire_ring::{PortRange, PortSlice, Rule};
use warmwire_stack::Flow;

use super::batch::Family;

/// What becomes of the segments that an item matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Action {
    /// They are dropped before the kernel's TCP sees them.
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

/// Some segments, or an exception to a session's own [`Ports`](Item::Ports).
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
        }
    }
}
