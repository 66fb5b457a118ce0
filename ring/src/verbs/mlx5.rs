//! Steering clear of two faults in libmlx5, which builds some TSO requests wrongly.
//!
//! - A request whose headers run past the end of the send queue gets its payload pointer 32 bytes
//!   too far on. The card then sends whatever an earlier request left in the pointer's place. That
//!   happens in the queue's last 64-byte block, and with headers of over 98 bytes in the one before.
//! - On a ConnectX-4, a request that follows an inline one in a chain loses its first 18 bytes.
//!
//! Either way the checksums are valid, so the peer accepts the wrong bytes. The transmitter therefore
//! starts a new chain at each TSO request. If its headers would wrap, the frame's first segment goes
//! ahead as an ordinary send, in enough pieces to fill two blocks.

use rustix::io::Result;

use super::abi::{self, Zeroed};
use super::handle::{Handle, check};
use super::vlan::Tag;
use crate::frame;

/// With this many pointers, an ordinary send takes two blocks on every card.
pub const PIECES: usize = 3;
const BLOCK: u32 = 64;
/// Where the headers start in a TSO request.
const HEADERS_OFFSET: u32 = 30;

/// Where the provider will write a pair's next send request.
pub struct SendCursor {
    /// The blocks filled so far: a big-endian counter in the doorbell record.
    filled: *const u32,
    /// A power of two.
    blocks: u32,
}

// SAFETY: the counter is only read, and only by the thread that posts.
unsafe impl Send for SendCursor {}
// SAFETY: as above.
unsafe impl Sync for SendCursor {}

impl SendCursor {
    /// # Safety
    /// `init_obj` must be that of the pair's provider, and the pair must outlive the result's use.
    pub unsafe fn of(pair: &Handle<abi::Qp>, init_obj: abi::InitObj) -> Result<Self> {
        let (mut objects, mut shown) = (abi::DirectObjects::zeroed(), abi::DirectQp::zeroed());
        (objects.r#in, objects.out) = (pair.get(), &raw mut shown);
        // SAFETY: the caller's promise. With an empty `comp_mask`, it writes only fields that we have.
        check(unsafe { init_obj(&mut objects, abi::MLX5DV_OBJ_QP) })?;
        Ok(Self {
            filled: shown.dbrec.wrapping_add(abi::MLX5_SND_DBR),
            blocks: shown.sq_wqe_cnt,
        })
    }

    /// Whether a TSO request posted now would have its headers run past the queue's end.
    #[inline]
    pub fn would_wrap(&self, header_len: u16) -> bool {
        // SAFETY: the record lives as long as the pair.
        let filled = u32::from_be(unsafe { self.filled.read_volatile() });
        let blocks_left = self.blocks - (filled & (self.blocks - 1));
        HEADERS_OFFSET + u32::from(header_len) > blocks_left * BLOCK
    }
}

/// Turns the `headers` of a frame with `payload` bytes into those of its first `segment` bytes, and
/// writes those of the remainder to `rest`. The card computes every checksum afresh.
pub fn split_headers(
    headers: &mut [u8],
    rest: &mut [u8],
    tcp_offset: usize,
    (segment, payload): (u16, u16),
) {
    const FIN_AND_PSH: u8 = 0x09;
    const CWR: u8 = 0x80;
    fn field<const N: usize>(bytes: &mut [u8], at: usize) -> &mut [u8; N] {
        bytes[at..].first_chunk_mut().expect("inside the headers")
    }
    rest.copy_from_slice(headers);
    let tag = Tag::len_in(headers);
    let ip = frame::ETHERNET_HEADER + tag;
    let (length_at, counted_from) = match frame::is_ipv6(&headers[tag..]) {
        true => (ip + 4, ip + frame::IPV6_HEADER),
        false => {
            let identification = field(rest, ip + 4);
            *identification = (u16::from_be_bytes(*identification).wrapping_add(1)).to_be_bytes();
            (ip + 2, ip)
        }
    };
    let counted = (headers.len() - counted_from) as u16;
    *field(headers, length_at) = (counted + segment).to_be_bytes();
    *field(rest, length_at) = (counted + payload - segment).to_be_bytes();
    let sequence = field(rest, tcp_offset + 4);
    *sequence = (u32::from_be_bytes(*sequence).wrapping_add(segment.into())).to_be_bytes();
    headers[tcp_offset + frame::TCP_FLAGS_OFFSET] &= !FIN_AND_PSH;
    rest[tcp_offset + frame::TCP_FLAGS_OFFSET] &= !CWR;
}
