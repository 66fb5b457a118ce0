//! Prefixes, and the addresses of this host.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::netlink::Message;

/// `IFA_FLAGS`, which has room for more flags than the header.
const IFA_FLAGS: u16 = 8;

/// The `AF_*` number, as netlink headers hold it.
pub fn family_of(address: IpAddr) -> u8 {
    (if address.is_ipv6() {
        libc::AF_INET6
    } else {
        libc::AF_INET
    }) as u8
}

/// The unspecified address of a family, if it is one of the two that we serve.
pub fn unspecified(family: u8) -> Option<IpAddr> {
    match family.into() {
        libc::AF_INET => Some(Ipv4Addr::UNSPECIFIED.into()),
        libc::AF_INET6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    }
}

/// The address from the top bit down, so that prefixes work alike in both families.
pub fn bits_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// The leading bits of an address. Its user keeps the families apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Prefix {
    /// Not a `u128`, whose alignment would double the size.
    bits: [u64; 2],
    pub len: u8,
}

impl Prefix {
    pub fn new(address: IpAddr, len: u8) -> Prefix {
        let bits = bits_of(address) & !u128::MAX.checked_shr(len.into()).unwrap_or(0);
        Prefix {
            bits: [(bits >> 64) as u64, bits as u64],
            len,
        }
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.len == 0 || Prefix::new(address, self.len) == self
    }
}

impl Hash for Prefix {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.bits[0]);
        hasher.write_u64(self.bits[1] ^ u64::from(self.len));
    }
}

/// An address on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub interface: u32,
    pub local: IpAddr,
    /// On a point-to-point address, the peer's.
    pub subnet: Prefix,
    /// `RT_SCOPE_*`: the greater, the narrower.
    pub scope: u8,
    flags: u32,
}

impl Address {
    pub fn parse(message: Message<'_>) -> Option<Address> {
        let (&[family, len, flags, scope, index @ ..], attributes) = message.split::<8>()?;
        unspecified(family)?;
        let address = |kind| attributes.get(kind)?.address();
        let local = address(libc::IFA_LOCAL).or(address(libc::IFA_ADDRESS))?;
        Some(Address {
            interface: u32::from_ne_bytes(index),
            local,
            subnet: Prefix::new(address(libc::IFA_ADDRESS).unwrap_or(local), len),
            scope,
            flags: attributes
                .get(IFA_FLAGS)
                .and_then(|all| all.u32())
                .unwrap_or(flags.into()),
        })
    }

    /// Whether any of these `IFA_F_*` flags is set.
    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// Duplicate address detection has passed, or does not apply.
    pub fn is_usable(&self) -> bool {
        !self.has(libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED)
    }
}
