//! The sizes of a ring's queues and buffers.

use super::device::Device;
use super::vlan::Tag;
use crate::frame::CACHE_LINE;
use crate::{RingSize, frame};

/// Receive buffers go back to the device in groups of this many.
pub const REFILL: usize = 32;
/// Fewer receive buffers would not hold one TCP window.
const FEWEST_SLOTS: usize = 2 * REFILL;
/// The send buffer holds at least this many of the largest frames.
const FRAMES_IN_SEND_BUFFER: usize = 4;

/// The registered memory is the send buffer, followed by the receive slots.
#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub mtu: usize,
    /// The bytes of one receive buffer.
    pub slot: usize,
    /// A power of two.
    pub slots: usize,
    /// A power of two.
    pub send_bytes: usize,
    pub send_depth: usize,
    /// The longest frame that the device cuts up, if it does.
    pub segmentation: Option<usize>,
}

impl Plan {
    /// Plans from the wanted size down, halving each time, for when locked memory is short.
    pub fn descending(
        device: &Device,
        mtu: usize,
        size: RingSize,
    ) -> impl Iterator<Item = Self> + use<> {
        let bytes: usize = match size {
            RingSize::Small => 2 << 20,
            RingSize::Large => 8 << 20,
        };
        let deepest = (device.attributes.orig_attr.max_qp_wr as usize).max(FEWEST_SLOTS);
        let segmentation_limit = device.segmentation_limit().min(frame::LARGEST);
        let plain = frame::ETHERNET_HEADER + mtu;
        // An odd number of cache lines spreads the frames' headers over the whole cache.
        let slot = ((plain + Tag::LEN).div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        let least_send_bytes = (FRAMES_IN_SEND_BUFFER * slot).next_power_of_two();
        let largest_order = (bytes / slot).clamp(FEWEST_SLOTS, deepest).ilog2();
        (FEWEST_SLOTS.ilog2()..=largest_order)
            .rev()
            .map(move |order| {
                let slots = 1 << order;
                let send_bytes = (slots * slot / 8).next_power_of_two().max(least_send_bytes);
                let longest = segmentation_limit.min(send_bytes / FRAMES_IN_SEND_BUFFER);
                Self {
                    mtu,
                    slot,
                    slots,
                    send_bytes,
                    send_depth: (slots / 4).max(FEWEST_SLOTS),
                    segmentation: (longest > 2 * plain).then_some(longest),
                }
            })
    }

    pub fn bytes(&self) -> usize {
        self.send_bytes + self.slots * self.slot
    }

    pub fn largest_frame(&self) -> usize {
        self.segmentation
            .unwrap_or(frame::ETHERNET_HEADER + self.mtu)
    }
}
