//! How a ring's memory is divided into chunks, one for each frame.

use super::driver::Driver;
use crate::error::Obstacle;
use crate::{RingSize, frame};

/// The kernel leaves this free at the start of each received chunk.
const HEADROOM: usize = 256;
/// A VLAN tag and the frame check sequence, for which drivers want room.
const SLACK: usize = 8;
/// The sizes that the kernel allows on every architecture.
const CHUNKS: [usize; 2] = [2048, 4096];
/// Drivers refill in batches of up to 64, and a burst must fit beside those.
const FEWEST_FRAMES: u32 = 256;

/// In zero-copy mode the NIC is told the size of its buffers, and igb, igc and ixgbe can only say it
/// in whole KiB. They round down, and cut longer frames short for every program on the host. A small
/// chunk would so hold 1,024 bytes; a large one holds this.
const ZERO_COPY_BUFFER: usize = (CHUNKS[1] - HEADROOM) / 1024 * 1024;
/// Those NICs may put a timestamp before the frame.
const TIMESTAMP: usize = 16;
pub const ZERO_COPY_MTU: u32 =
    (ZERO_COPY_BUFFER - TIMESTAMP - frame::ETHERNET_HEADER - SLACK) as u32;

/// How frames reach our memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The NIC writes them there, other programs' frames too.
    ZeroCopy,
    /// The driver runs the program, and copies.
    Copy,
    /// The kernel's receive path runs the program, and copies.
    Generic,
}

/// The chunks for sending come first, then those of each queue.
#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub mode: Mode,
    pub mtu: usize,
    pub chunk: usize,
    pub queues: u32,
    /// For each queue.
    pub receive_frames: u32,
    /// A power of two.
    pub send_frames: u32,
}

impl Plan {
    pub fn new(mtu: u32, driver: &Driver, size: RingSize, mode: Mode) -> Result<Self, Obstacle> {
        let (mtu, queues) = (mtu as usize, driver.receive_queues);
        let (chunk, held_by_nic) = match mode {
            Mode::ZeroCopy => (CHUNKS[1], driver.receive_ring),
            Mode::Copy | Mode::Generic => (Self::chunk_for(mtu)?, 0),
        };
        let bytes: usize = match size {
            RingSize::Small => 2 << 20,
            RingSize::Large => 8 << 20,
        };
        // One connection uses one queue, so each gets more than an even share.
        let frames = (bytes / chunk) as u32;
        let share: u32 = 1 << (2 * frames / queues).clamp(FEWEST_FRAMES, frames).ilog2();
        Ok(Self {
            mode,
            mtu,
            chunk,
            queues,
            // A driver that cannot fill its ring asks to be woken, at a system call for each poll.
            receive_frames: share.max(held_by_nic + FEWEST_FRAMES),
            send_frames: FEWEST_FRAMES.max(frames / 8),
        })
    }

    pub fn chunk_for(mtu: usize) -> Result<usize, Obstacle> {
        let overhead = HEADROOM + frame::ETHERNET_HEADER + SLACK;
        CHUNKS
            .into_iter()
            .find(|chunk| mtu + overhead <= *chunk)
            .ok_or_else(|| {
                Obstacle::new(
                    format!(
                        "an MTU of {mtu} does not fit in a frame, which holds {}",
                        CHUNKS[1] - overhead
                    ),
                    "lower the MTU, or choose another backend with WARMWIRE_BACKEND",
                )
            })
    }

    /// For when locked memory is short.
    pub fn halved(self) -> Option<Self> {
        (self.receive_frames > FEWEST_FRAMES).then_some(Self {
            receive_frames: FEWEST_FRAMES.max(self.receive_frames / 2),
            send_frames: FEWEST_FRAMES.max(self.send_frames / 2),
            ..self
        })
    }

    /// The length of a queue's fill ring, and of its receive ring.
    pub fn receive_ring(&self) -> u32 {
        self.receive_frames.next_power_of_two()
    }

    pub fn bytes(&self) -> usize {
        self.offset(self.send_frames + self.queues * self.receive_frames) as usize
    }

    pub fn send_chunks(&self) -> impl Iterator<Item = u64> {
        (0..self.send_frames).map(|index| self.offset(index))
    }

    pub fn receive_chunks(&self, queue: u32) -> impl Iterator<Item = u64> {
        let first = self.send_frames + queue * self.receive_frames;
        (first..first + self.receive_frames).map(|index| self.offset(index))
    }

    fn offset(&self, index: u32) -> u64 {
        u64::from(index) * self.chunk as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(queues: u32, receive_ring: u32, mode: Mode) -> Plan {
        let driver = Driver {
            receive_queues: queues,
            most_queues: queues,
            receive_ring,
            is_virtual: false,
        };
        Plan::new(1500, &driver, RingSize::Large, mode).unwrap()
    }

    #[test]
    fn zero_copy_buffers_fill_the_nics_rings_however_many_queues_there_are() {
        // The default rings of igb, mlx5 and ice, and the longest of ice.
        for ring in [256, 1024, 2048, 8160] {
            for queues in 1..=128 {
                let plan = plan(queues, ring, Mode::ZeroCopy);
                let frames = plan.receive_chunks(queues - 1).count() as u32;
                assert!(frames >= ring + FEWEST_FRAMES && frames <= plan.receive_ring());
                let last = plan.receive_chunks(queues - 1).last().unwrap();
                assert_eq!(last as usize + plan.chunk, plan.bytes());
            }
        }
    }

    #[test]
    fn copy_mode_spends_nothing_on_the_nics_rings() {
        assert_eq!(plan(64, 2048, Mode::Copy).receive_frames, FEWEST_FRAMES);
    }

    #[test]
    fn halving_ends_at_the_fewest_frames() {
        let plans =
            std::iter::successors(Some(plan(8, 2048, Mode::ZeroCopy)), |plan| plan.halved());
        let frames: Vec<_> = plans.map(|plan| plan.receive_frames).collect();
        assert_eq!(frames, [2304, 1152, 576, 288, 256]);
    }
}
