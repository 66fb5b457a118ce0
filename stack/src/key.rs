//! A flow in the form that is quickest to read from a frame, hash and compare.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::Flow;

/// An IPv6 or v4-mapped address, as it lies in memory on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address(pub [u64; 2]);

impl Address {
    #[inline]
    pub fn v4([a, b, c, d]: [u8; 4]) -> Self {
        let mapped = u64::from(u32::from_le_bytes([a, b, c, d])) << 32 | 0xffff_0000;
        Self([0, mapped])
    }

    #[inline]
    pub fn v6(octets: [u8; 16]) -> Self {
        let bits = u128::from_le_bytes(octets);
        Self([bits as u64, (bits >> 64) as u64])
    }

    #[inline]
    pub fn octets(self) -> [u8; 16] {
        (u128::from(self.0[1]) << 64 | u128::from(self.0[0])).to_le_bytes()
    }

    #[inline]
    pub fn is_v6(self) -> bool {
        self.0[0] != 0 || self.0[1] as u32 != 0xffff_0000
    }

    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.octets()).to_canonical()
    }
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self::v4(ip.octets()),
            IpAddr::V6(ip) => Self::v6(ip.octets()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct Key {
    pub local: Address,
    pub remote: Address,
    /// The remote port in the high half, the local port in the low.
    pub ports: u32,
}

impl PartialEq for Key {
    /// Word by word, so that a key just read from a frame stays in registers.
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let differ = |a: Address, b: Address| (a.0[0] ^ b.0[0]) | (a.0[1] ^ b.0[1]);
        differ(self.local, other.local)
            | differ(self.remote, other.remote)
            | u64::from(self.ports ^ other.ports)
            == 0
    }
}

impl Key {
    #[inline]
    pub fn is_v6(&self) -> bool {
        self.local.is_v6()
    }

    #[inline]
    pub fn local_port(&self) -> u16 {
        self.ports as u16
    }

    #[inline]
    pub fn remote_port(&self) -> u16 {
        (self.ports >> 16) as u16
    }

    /// The bytes of IP and TCP header in a segment without options.
    pub fn header_len(&self) -> u32 {
        if self.is_v6() { 60 } else { 40 }
    }

    pub fn flow(&self) -> Flow {
        Flow {
            local: SocketAddr::new(self.local.ip(), self.local_port()),
            remote: SocketAddr::new(self.remote.ip(), self.remote_port()),
        }
    }
}

impl From<&Flow> for Key {
    fn from(flow: &Flow) -> Self {
        Self {
            local: flow.local.ip().into(),
            remote: flow.remote.ip().into(),
            ports: u32::from(flow.remote.port()) << 16 | u32::from(flow.local.port()),
        }
    }
}
