//! Frames: reading, writing and checksums.

mod checksum;
mod icmp;
mod options;
mod plain;
mod reply;
mod segment;
mod template;
#[allow(unsafe_code)]
mod vector;

pub use checksum::Sum;
pub use icmp::{IcmpError, Report};
pub use options::{Offer, OptionBytes, TIMESTAMP_LEN, Timestamp};
pub use plain::Plain;
pub use reply::Reply;
pub use segment::Segment;
pub use template::{HEADROOM, Header, Route, Template};

const ETHERNET: usize = 14;
const IPV4: [u8; 2] = [0x08, 0x00];
const IPV6: [u8; 2] = [0x86, 0xdd];
const TCP: u8 = 6;

bitflags::bitflags! {
    /// The TCP header's control bits.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        const FIN = 0x01;
        const SYN = 0x02;
        const RST = 0x04;
        const PSH = 0x08;
        const ACK = 0x10;
        const URG = 0x20;
        const ECE = 0x40;
        const CWR = 0x80;
    }
}

/// The `N` bytes at `AT` of a header.
#[inline(always)]
fn field<const AT: usize, const N: usize, const LEN: usize>(header: &[u8; LEN]) -> [u8; N] {
    const { assert!(AT + N <= LEN) };
    let mut bytes = [0; N];
    bytes.copy_from_slice(&header[AT..AT + N]);
    bytes
}
