//! Interfaces, and whether a ring may serve them.

use std::net::IpAddr;

use warmwire_ring::{Interface, LayerKind, Stacking};

use super::address::Address;
use super::netlink::{Message, Value};

const IFLA_INET6_CONF: u16 = 2;
// Indices into IFLA_INET6_CONF, which is the interface's directory of IPv6 sysctls.
const DEVCONF_HOPLIMIT: usize = 1;
const DEVCONF_MTU6: usize = 2;
const DEVCONF_USE_TEMPADDR: usize = 10;

/// An interface of this network namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    /// Its identity. The MAC address is zero if it is not Ethernet.
    pub interface: Interface,
    /// It is switched on and has a carrier.
    pub up: bool,
    /// Its addresses in the kernel's order, without tentative and duplicate ones.
    pub addresses: Vec<IpAddr>,
    /// Why its traffic must stay on the kernel.
    pub unsuitable: Option<Unsuitable>,
}

/// Why an interface's traffic must stay on the kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsuitable {
    /// The loopback interface.
    #[error("it is the loopback interface")]
    Loopback,
    /// The kernel encapsulates or encrypts what it carries. Holds the driver's name.
    #[error("it is a tunnel ({})", .0.escape_debug())]
    Tunnel(String),
    /// InfiniBand, PPP and the like.
    #[error("it is not Ethernet")]
    NotEthernet,
    /// A VLAN that leaves the tags in its frames.
    #[error("it is a VLAN with reorder_hdr off, which leaves the tags in its frames")]
    Vlan,
    /// A team. The bonding driver's bonds are suitable.
    #[error("it is a team; only the bonding driver's bonds are offloaded")]
    Bond,
    /// A port of a bridge.
    #[error("it is a port of a bridge; offload the bridge instead")]
    BridgePort,
    /// A member of a VRF.
    #[error("it belongs to a VRF")]
    VrfMember,
    /// A member of a bond, or of any other master.
    #[error("it is a member of a bond or another device")]
    Member,
    /// The kernel keeps no neighbours for it.
    #[error("it has ARP switched off")]
    NoArp,
    /// A virtual device of a kind that we do not know to be plain Ethernet.
    #[error("devices of kind {} are not supported", .0.escape_debug())]
    Kind(String),
}

/// A link, with what routing needs to know about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub link: Link,
    /// Tentative ones too.
    pub addresses: Vec<Address>,
    pub ipv6: Ipv6Settings,
    /// Its frames pass other devices too.
    pub is_stacked: bool,
    pub stacking: Stacking,
    /// `IFF_*`. Routes follow the carrier only when `IFF_RUNNING` does, which is after `up`.
    flags: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ipv6Settings {
    pub mtu: u32,
    pub hop_limit: u8,
    pub prefers_temporary: bool,
}

impl Device {
    /// The device has no addresses yet.
    pub fn parse(message: Message<'_>) -> Option<Device> {
        let (header, attributes) = message.split::<16>()?;
        // A bridge describes its ports in messages of the same kind.
        if i32::from(header[0]) != libc::AF_UNSPEC {
            return None;
        }
        let header = Value(header);
        let (hardware, flags) = (header.u16_at(2)?, header.u32_at(8)?);
        let stacking = Stacking::parse(message)?;
        let interface = stacking.port.interface.clone();
        let has = |flag: i32| flags & flag as u32 != 0;
        let ipv6 = Ipv6Settings::parse(attributes, interface.mtu);
        let link = Link {
            interface,
            up: has(libc::IFF_UP) && has(libc::IFF_LOWER_UP) && !has(libc::IFF_DORMANT),
            addresses: Vec::new(),
            unsuitable: objection(hardware, attributes, stacking.kind)
                .or(has(libc::IFF_NOARP).then_some(Unsuitable::NoArp)),
        };
        let info = attributes.get(libc::IFLA_LINKINFO).unwrap_or_default();
        let kind = info.get(libc::IFLA_INFO_KIND).map(Value::name);
        Some(Device {
            is_stacked: kind.is_some_and(|kind| kind != b"veth"),
            link,
            addresses: Vec::new(),
            ipv6,
            stacking,
            flags,
        })
    }

    pub fn add(&mut self, address: Address) {
        self.addresses.push(address);
        if address.is_usable() && !self.link.addresses.contains(&address.local) {
            self.link.addresses.push(address.local);
        }
    }

    /// Compares all but the addresses.
    pub fn is_like(&self, other: &Device) -> bool {
        self.has_like_link(other) && self.ipv6 == other.ipv6 && self.flags == other.flags
    }

    /// Compares what a ring depends on, which includes a member's state in its bond.
    pub fn has_like_link(&self, other: &Device) -> bool {
        self.link.is_like(&other.link) && self.stacking == other.stacking
    }
}

impl Link {
    /// Whether someone gave it an address. Every interface that is up has a link-local one, such as
    /// the host's end of each container's veth.
    pub fn has_routable_address(&self) -> bool {
        let is_link_local =
            |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        !self.addresses.iter().all(is_link_local)
    }

    /// Compares all but the addresses.
    fn is_like(&self, other: &Link) -> bool {
        (&self.interface, self.up, &self.unsuitable)
            == (&other.interface, other.up, &other.unsuitable)
    }
}

impl Ipv6Settings {
    fn parse(attributes: Value<'_>, link_mtu: u32) -> Ipv6Settings {
        let sysctls = attributes
            .get(libc::IFLA_AF_SPEC)
            .and_then(|families| families.get(libc::AF_INET6 as u16)?.get(IFLA_INET6_CONF));
        let sysctl = |index: usize| sysctls?.u32_at(4 * index);
        Ipv6Settings {
            mtu: sysctl(DEVCONF_MTU6).unwrap_or(link_mtu),
            hop_limit: sysctl(DEVCONF_HOPLIMIT).unwrap_or(64) as u8,
            prefers_temporary: sysctl(DEVCONF_USE_TEMPADDR).is_some_and(|use_| use_ as i32 >= 2),
        }
    }
}

fn objection(hardware: u16, attributes: Value<'_>, layer: Option<LayerKind>) -> Option<Unsuitable> {
    let info = attributes.get(libc::IFLA_LINKINFO).unwrap_or_default();
    let kind = info.get(libc::IFLA_INFO_KIND).unwrap_or_default().text();
    let has_master = attributes.get(libc::IFLA_MASTER).is_some();
    Some(match kind.as_str() {
        _ if hardware == libc::ARPHRD_LOOPBACK => Unsuitable::Loopback,
        _ if has_master => match info.get(libc::IFLA_INFO_SLAVE_KIND).map(Value::name) {
            Some(b"bridge") => Unsuitable::BridgePort,
            Some(b"vrf") => Unsuitable::VrfMember,
            _ => Unsuitable::Member,
        },
        "team" => Unsuitable::Bond,
        "tun" | "vxlan" | "geneve" | "gre" | "gretap" | "ip6gre" | "ip6gretap" | "erspan"
        | "ip6erspan" | "ipip" | "sit" | "ip6tnl" | "vti" | "vti6" | "xfrm" | "wireguard"
        | "macsec" => Unsuitable::Tunnel(kind),
        _ if hardware != libc::ARPHRD_ETHER => Unsuitable::NotEthernet,
        // Hardware has no kind.
        "" | "veth" | "bridge" | "macvlan" => return None,
        _ => match layer {
            Some(LayerKind::Vlan(vlan)) if vlan.shows_tags => Unsuitable::Vlan,
            // Its packets pass the routes and firewall of its parent, and have no link header.
            Some(LayerKind::Ipvlan { is_routed: true }) => {
                Unsuitable::Kind("ipvlan in l3 or l3s mode".into())
            }
            Some(_) => return None,
            None => Unsuitable::Kind(kind),
        },
    })
}

/// On constructed messages, laid out as in linux/if_link.h: not every kernel has these drivers.
#[cfg(test)]
mod tests {
    use super::*;

    fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
        let len = 4 + value.len() as u16;
        let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    fn objection_to(hardware: u16, kind: Option<&str>, master: Option<&str>) -> Option<Unsuitable> {
        let text = |id, text: Option<&str>| {
            text.map_or(Vec::new(), |text| {
                attribute(id, format!("{text}\0").as_bytes())
            })
        };
        let info = [
            text(libc::IFLA_INFO_KIND, kind),
            text(libc::IFLA_INFO_SLAVE_KIND, master),
        ];
        let mut bytes = vec![0; 32];
        bytes[18..20].copy_from_slice(&hardware.to_ne_bytes());
        bytes.extend(text(libc::IFLA_IFNAME, Some("link0")));
        bytes.extend(attribute(libc::IFLA_MTU, &1500u32.to_ne_bytes()));
        bytes.extend(attribute(libc::IFLA_LINKINFO, &info.concat()));
        if master.is_some() {
            bytes.extend(attribute(libc::IFLA_MASTER, &9u32.to_ne_bytes()));
        }
        let len = bytes.len() as u32;
        bytes[..4].copy_from_slice(&len.to_ne_bytes());
        let message = Message::all_in(&bytes).next().unwrap();
        Device::parse(message).unwrap().link.unsuitable
    }

    #[test]
    fn teams_members_and_tunnels_stay_on_the_kernel() {
        use libc::{ARPHRD_ETHER, ARPHRD_INFINIBAND, ARPHRD_NONE};
        assert_eq!(objection_to(ARPHRD_ETHER, None, None), None);
        for (hardware, kind, master, wanted) in [
            (ARPHRD_ETHER, Some("team"), None, Unsuitable::Bond),
            (ARPHRD_ETHER, None, Some("bond"), Unsuitable::Member),
            (
                ARPHRD_ETHER,
                Some("veth"),
                Some("vrf"),
                Unsuitable::VrfMember,
            ),
            (
                ARPHRD_ETHER,
                Some("netkit"),
                None,
                Unsuitable::Kind("netkit".into()),
            ),
            (
                ARPHRD_NONE,
                Some("wireguard"),
                None,
                Unsuitable::Tunnel("wireguard".into()),
            ),
            (
                ARPHRD_INFINIBAND,
                Some("ipoib"),
                None,
                Unsuitable::NotEthernet,
            ),
        ] {
            assert_eq!(objection_to(hardware, kind, master), Some(wanted));
        }
    }
}
