//! Addresses of both families in one shape, which is cheap to compare and to hash.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

/// An IPv6 address, or an IPv4-mapped one, in network order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ip([u64; 2]);

/// The last eight bytes of an IPv4-mapped address start with these.
const MAPPED: u64 = u64::from_le_bytes([0, 0, 0xff, 0xff, 0, 0, 0, 0]);

impl Ip {
    #[inline(always)]
    pub fn v4(octets: [u8; 4]) -> Self {
        Self([0, MAPPED | u64::from(u32::from_le_bytes(octets)) << 32])
    }

    #[inline(always)]
    pub fn v6(octets: [u8; 16]) -> Self {
        let bits = u128::from_le_bytes(octets);
        Self([bits as u64, (bits >> 64) as u64])
    }

    #[inline(always)]
    pub fn octets(self) -> [u8; 16] {
        (u128::from(self.0[0]) | u128::from(self.0[1]) << 64).to_le_bytes()
    }

    #[inline(always)]
    pub fn is_v4(self) -> bool {
        self.0[0] == 0 && self.0[1] as u32 == MAPPED as u32
    }

    #[inline(always)]
    pub fn as_v4(self) -> Option<Ipv4Addr> {
        (self.is_v4()).then(|| ((self.0[1] >> 32) as u32).to_le_bytes().into())
    }

    #[inline(always)]
    pub fn is_multicast(self) -> bool {
        (self.as_v4()).map_or(self.0[0] as u8 == 0xff, |ip| ip.is_multicast())
    }

    pub fn is_link_local(self) -> bool {
        Ipv6Addr::from(self.octets()).is_unicast_link_local()
    }

    /// An IPv4 address is given as one.
    #[inline]
    pub fn get(self) -> IpAddr {
        (self.as_v4()).map_or_else(|| IpAddr::from(self.octets()), IpAddr::V4)
    }
}

impl From<IpAddr> for Ip {
    #[inline(always)]
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self::v4(ip.octets()),
            IpAddr::V6(ip) => Self::v6(ip.octets()),
        }
    }
}

/// An address and a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct End {
    pub ip: Ip,
    pub port: u16,
}

impl End {
    /// As rules and routes have it: IPv4 as such, and with no scope.
    pub fn get(self) -> SocketAddr {
        SocketAddr::new(self.ip.get(), self.port)
    }

    /// As a socket of that family reports it, for a datagram that came by `interface`.
    #[inline(always)]
    pub fn for_socket(self, is_v6: bool, interface: u32) -> SocketAddr {
        match self.ip.as_v4() {
            Some(ip) if !is_v6 => (ip, self.port).into(),
            _ => {
                let scope = if self.ip.is_link_local() {
                    interface
                } else {
                    0
                };
                SocketAddrV6::new(self.ip.octets().into(), self.port, 0, scope).into()
            }
        }
    }
}

impl From<SocketAddr> for End {
    #[inline(always)]
    fn from(address: SocketAddr) -> Self {
        Self {
            ip: address.ip().into(),
            port: address.port(),
        }
    }
}

/// The interface that an IPv6 address names, where the kernel heeds it.
#[inline(always)]
pub fn scope_of(address: &SocketAddr) -> u32 {
    match address {
        SocketAddr::V6(address) if address.scope_id() != 0 => {
            let ip = address.ip();
            let is_link_group = ip.is_multicast() && ip.octets()[1] & 0xf <= 2;
            address.scope_id() * u32::from(is_link_group || ip.is_unicast_link_local())
        }
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_keeps_its_kind_and_shows_in_its_sockets_family() {
        for text in [
            "198.51.100.7",
            "233.252.0.1",
            "2001:db8::1",
            "ff05::db8:0:1",
        ] {
            let ip: IpAddr = text.parse().unwrap();
            assert_eq!(Ip::from(ip).get(), ip);
            assert_eq!(Ip::from(ip).is_multicast(), ip.is_multicast());
        }
        let shown = |text: &str, is_v6| {
            let end = End::from(text.parse::<SocketAddr>().unwrap());
            end.for_socket(is_v6, 3).to_string()
        };
        assert_eq!(shown("[::ffff:198.51.100.7]:9", false), "198.51.100.7:9");
        assert_eq!(shown("198.51.100.7:9", true), "[::ffff:198.51.100.7]:9");
        assert_eq!(shown("[fe80::1]:9", true), "[fe80::1%3]:9");
    }
}
