//! The devices between an interface that holds addresses and the ports that carry its frames.

use std::fmt;

use rustix::io::{Errno, Result};

use crate::Interface;
use crate::netlink::{Channel, Message, Request, Value};

// From `linux/if_link.h`, `linux/if_vlan.h` and `linux/if_bonding.h`.
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_FLAGS: u16 = 2;
const IFLA_VLAN_EGRESS_QOS: u16 = 3;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const VLAN_FLAG_REORDER_HDR: u32 = 1;
const IFLA_BOND_MODE: u16 = 1;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const IFLA_BOND_SLAVE_MII_STATUS: u16 = 2;
const IFLA_IPVLAN_MODE: u16 = 1;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;
/// The kernel's `MAX_NEST_DEV`.
const DEEPEST: usize = 8;

/// How an interface reaches the wire. It displays as `VLAN 7 on active-backup bond of eth0, eth1 (standby)`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Underlay {
    /// From the interface downwards. Empty if the interface is its own port.
    pub layers: Vec<Layer>,
    /// A bond's members, or else the one device below the layers. Empty if that is in another
    /// network namespace.
    pub ports: Vec<Port>,
}

/// An interface that passes its frames to others.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer {
    /// Its identity.
    pub interface: Interface,
    /// What it does to the frames.
    pub kind: LayerKind,
}

/// What a [`Layer`] does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerKind {
    /// It tags them.
    Vlan(Vlan),
    /// It chooses among its members.
    Bond(BondMode),
    /// It shares its parent's MAC address, and is told from it by IP address.
    Ipvlan {
        /// Its mode is `l3` or `l3s`: the parent routes its packets.
        is_routed: bool,
    },
}

/// A VLAN interface's settings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vlan {
    /// The tag's EtherType: that of 802.1Q or of 802.1ad.
    pub protocol: u16,
    /// The 12-bit identifier.
    pub id: u16,
    /// The priority code point that its `egress-qos-map` gives to sockets of priority 0.
    pub priority: u8,
    /// `reorder_hdr` is off, so packet sockets on the interface see tags.
    pub shows_tags: bool,
}

/// A bond's `mode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BondMode(u8);

/// A device at the bottom of an [`Underlay`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its identity.
    pub interface: Interface,
    /// The kernel takes its frames. False for a bond's standby member, and for one outside the
    /// active aggregator.
    pub is_active: bool,
    /// It has a carrier, and its bond's monitor agrees.
    pub is_up: bool,
}

/// One interface's place among the others. Shared with `warmwire-host`, which keeps a copy of each.
#[doc(hidden)]
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stacking {
    pub port: Port,
    pub kind: Option<LayerKind>,
    /// Set if it is in this network namespace.
    parent: Option<u32>,
    master: Option<u32>,
}

impl Underlay {
    /// Asks the kernel about an interface of the calling thread's network namespace.
    pub fn read(interface: u32) -> std::io::Result<Self> {
        let mut kernel = Channel::open(None)?;
        let mut header = [0; 16];
        header[4..8].copy_from_slice(&interface.to_ne_bytes());
        let mut all = ask(&mut kernel, Request::new(libc::RTM_GETLINK, 0, &header))?;
        // A host may have thousands of interfaces, and most are their own port.
        if all.iter().any(|it| it.kind.is_some()) {
            all = ask(&mut kernel, Request::dump(libc::RTM_GETLINK, &[0; 16]))?;
        }
        Ok(Self::among(interface, all.iter()).ok_or(Errno::NODEV)?)
    }

    #[doc(hidden)]
    pub fn among<'a>(
        interface: u32,
        all: impl Iterator<Item = &'a Stacking> + Clone,
    ) -> Option<Self> {
        let find = |index| all.clone().find(|it| it.port.interface.index == index);
        let (mut layers, mut device) = (Vec::new(), find(interface)?);
        let ports = loop {
            let Some(kind) = device.kind.filter(|_| layers.len() < DEEPEST) else {
                // Its own bond, if it has one, never sees the frames of a VLAN above it.
                let is_active = true;
                break vec![Port {
                    is_active,
                    ..device.port.clone()
                }];
            };
            let interface = device.port.interface.clone();
            let index = interface.index;
            layers.push(Layer { interface, kind });
            if let LayerKind::Bond(_) = kind {
                let members = all.clone().filter(|it| it.master == Some(index));
                let mut members: Vec<_> = members.map(|it| it.port.clone()).collect();
                members.sort_by_key(|it| it.interface.index);
                break members;
            }
            match device.parent.and_then(find) {
                Some(parent) => device = parent,
                None => break Vec::new(),
            }
        };
        Some(Self { layers, ports })
    }

    /// The bond among its layers, which is then the last.
    pub fn bond(&self) -> Option<(&Interface, BondMode)> {
        let Layer { interface, kind } = self.layers.last()?;
        match *kind {
            LayerKind::Bond(mode) => Some((interface, mode)),
            _ => None,
        }
    }
}

fn ask(kernel: &mut Channel, request: Request) -> Result<Vec<Stacking>> {
    let request = request.with(libc::IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS.to_ne_bytes());
    kernel.ask(request, Stacking::parse)
}

impl Stacking {
    /// Reads an `RTM_NEWLINK`.
    pub fn parse(message: Message<'_>) -> Option<Self> {
        let (header, attributes) = message.split::<16>()?;
        let (index, flags) = (Value(header).u32_at(4)?, Value(header).u32_at(8)?);
        let mac = (attributes.get(libc::IFLA_ADDRESS)).and_then(|mac| mac.0.try_into().ok());
        let interface = Interface {
            index,
            name: attributes.get(libc::IFLA_IFNAME)?.text(),
            mac: mac.unwrap_or_default(),
            mtu: attributes.get(libc::IFLA_MTU)?.u32()?,
        };
        let info = attributes.get(libc::IFLA_LINKINFO).unwrap_or_default();
        let membership = (info.get(libc::IFLA_INFO_SLAVE_KIND))
            .filter(|kind| kind.name() == b"bond")
            .and(info.get(libc::IFLA_INFO_SLAVE_DATA));
        // Zero is `BOND_STATE_ACTIVE`, and `BOND_LINK_UP`.
        let is_zero = |id| (membership.and_then(|it| it.get(id))).is_none_or(|it| it.0 == [0]);
        let has_carrier = flags & libc::IFF_LOWER_UP as u32 != 0;
        let is_elsewhere = attributes.get(libc::IFLA_LINK_NETNSID).is_some();
        let kind = LayerKind::parse(info);
        Some(Self {
            port: Port {
                interface,
                is_active: is_zero(IFLA_BOND_SLAVE_STATE),
                is_up: has_carrier && is_zero(IFLA_BOND_SLAVE_MII_STATUS),
            },
            kind,
            parent: (attributes.get(libc::IFLA_LINK).and_then(Value::u32))
                .filter(|_| kind.is_some() && !is_elsewhere),
            master: attributes.get(libc::IFLA_MASTER).and_then(Value::u32),
        })
    }
}

impl LayerKind {
    /// Reads an `IFLA_LINKINFO`.
    fn parse(info: Value<'_>) -> Option<Self> {
        let data = info.get(libc::IFLA_INFO_DATA)?;
        Some(match info.get(libc::IFLA_INFO_KIND)?.name() {
            b"vlan" => Self::Vlan(Vlan::parse(data)?),
            b"bond" => Self::Bond(BondMode(*data.get(IFLA_BOND_MODE)?.0.first()?)),
            b"ipvlan" => Self::Ipvlan {
                is_routed: data.get(IFLA_IPVLAN_MODE)?.u16_at(0)? != 0,
            },
            _ => return None,
        })
    }
}

impl Vlan {
    /// The EtherType of an 802.1Q tag.
    pub const DOT1Q: u16 = 0x8100;

    fn parse(data: Value<'_>) -> Option<Self> {
        // Each entry is a socket's priority, and then its code point.
        let map = data.get(IFLA_VLAN_EGRESS_QOS).unwrap_or_default();
        let entry = map.attributes().find(|(_, entry)| entry.u32() == Some(0));
        // The kernel leaves them out if none is set.
        let flags = data.get(IFLA_VLAN_FLAGS).map_or(Some(0), |it| it.u32())?;
        Some(Self {
            protocol: u16::from_be_bytes(data.get(IFLA_VLAN_PROTOCOL)?.bytes_at(0)?),
            id: data.get(IFLA_VLAN_ID)?.u16_at(0)?,
            priority: entry.and_then(|(_, it)| it.u32_at(4)).unwrap_or(0) as u8 & 7,
            shows_tags: flags & VLAN_FLAG_REORDER_HDR == 0,
        })
    }
}

impl BondMode {
    /// One member carries all frames.
    pub const ACTIVE_BACKUP: Self = Self(1);
    /// A static link aggregation.
    pub const BALANCE_XOR: Self = Self(2);
    /// `802.3ad`.
    pub const LACP: Self = Self(4);
}

impl fmt::Display for BondMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 7] = [
            "balance-rr",
            "active-backup",
            "balance-xor",
            "broadcast",
            "802.3ad",
            "balance-tlb",
            "balance-alb",
        ];
        match NAMES.get(usize::from(self.0)) {
            Some(name) => f.write_str(name),
            None => write!(f, "mode {}", self.0),
        }
    }
}

impl fmt::Display for Underlay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for layer in &self.layers {
            match layer.kind {
                LayerKind::Vlan(Vlan { protocol, id, .. }) if protocol != Vlan::DOT1Q => {
                    write!(f, "802.1ad VLAN {id} on ")
                }
                LayerKind::Vlan(Vlan { id, .. }) => write!(f, "VLAN {id} on "),
                LayerKind::Bond(mode) => write!(f, "{mode} bond of "),
                LayerKind::Ipvlan { .. } => f.write_str("ipvlan on "),
            }?;
        }
        for (nth, port) in self.ports.iter().enumerate() {
            let state = match (port.is_up, port.is_active) {
                (false, _) => " (down)",
                (true, false) => " (standby)",
                (true, true) => "",
            };
            let comma = if nth > 0 { ", " } else { "" };
            write!(f, "{comma}{}{state}", port.interface.name.escape_debug())?;
        }
        match (self.ports.is_empty(), self.bond()) {
            (false, _) => Ok(()),
            (true, Some(_)) => f.write_str("no members"),
            (true, None) => f.write_str("a device of another network namespace"),
        }
    }
}
