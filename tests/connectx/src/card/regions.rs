//! Registered memory, and the pointers into it that descriptors hold.

use std::collections::BTreeMap;
use std::ops::Range;

pub struct Region {
    pub domain: u32,
    /// The addresses by which descriptors name it.
    pub addresses: Range<u64>,
    /// Where the first of those is in the program.
    pub start: u64,
    pub is_writable: bool,
}

/// By key.
pub type Regions = BTreeMap<u32, Region>;

/// `struct mlx5_wqe_data_seg`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub len: u32,
    pub key: u32,
    pub address: u64,
}

impl Pointer {
    pub fn parse(unit: &[u8; 16]) -> Self {
        let bits = u128::from_be_bytes(*unit);
        Self {
            len: (bits >> 96) as u32,
            key: (bits >> 64) as u32,
            address: bits as u64,
        }
    }

    /// Where the bytes are in the program, if a queue of `domain` may use them so.
    pub fn resolve(&self, regions: &Regions, domain: u32, to_write: bool) -> Option<u64> {
        let region = regions.get(&self.key)?;
        let offset = self.address.checked_sub(region.addresses.start)?;
        let is_allowed = region.domain == domain
            && (region.is_writable || !to_write)
            && self.address.checked_add(self.len.into())? <= region.addresses.end;
        is_allowed.then(|| region.start + offset)
    }
}

impl std::fmt::Display for Pointer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { len, key, address } = self;
        write!(f, "{len} bytes at {address:#x} under key {key:#x}")
    }
}
