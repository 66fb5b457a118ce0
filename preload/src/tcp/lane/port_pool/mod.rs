//! The local ports that a lane connects from. One port serves many destinations.
//!
//! `connect` only takes ports that are at hand. The service thread [grows](grow) the pool ahead of
//! need, and [trims](trim) it afterwards.

mod sizing;
mod usage;

pub(super) use sizing::{free, give_up, grow, trim};
use warmwire_ring::PortRange;
use warmwire_stack::{ConnectError, ConnectionId};

use crate::descriptors::Reason;
use crate::lane::Lane;

/// The next port is any of this many. Connections that begin together, and often end together, then
/// share a block.
const SHUFFLE: usize = 256;
/// The ports that one `connect` tries.
const TRIES: usize = 64;
/// This many taken ports in a row mean that the destination has used half of them or more.
const CROWDED_AFTER: usize = 12;
/// A prime above any pool's size, so that steps of it visit every port.
const STRIDE: usize = 40_507;

pub(super) struct PortPool {
    /// The blocks that `connect` draws on, oldest first.
    offered: Vec<PortRange>,
    /// Parts of former blocks, which go back to the kernel as their connections end.
    draining: Vec<PortRange>,
    /// The offered ports that are steered. Those before `next` were taken most recently.
    ports: Vec<u16>,
    next: usize,
    random: fastrand::Rng,
    demand: Demand,
    /// The size that the pool began with, and returns to.
    standby: u32,
    /// The sweeps since it was last short of ports, and since it was last within its quota.
    quiet_sweeps: u8,
    sweeps_over_quota: u8,
}

/// What `connect` tells the service thread.
struct Demand {
    /// The service thread is to see whether the pool should grow.
    is_due: bool,
    /// That is so once the lane has this many connections.
    due_at: usize,
    /// The ports that the busiest destination had left when it last looked.
    room: usize,
    /// Ports were taken by flows that the count misses, such as the kernel's.
    is_crowded: bool,
    /// No more ports can be had before the next sweep.
    is_exhausted: bool,
    has_connected: bool,
}

impl PortPool {
    pub fn new(seed: u64) -> Self {
        Self {
            offered: Vec::new(),
            draining: Vec::new(),
            ports: Vec::new(),
            next: 0,
            random: fastrand::Rng::with_seed(seed),
            demand: Demand {
                is_due: true,
                due_at: 0,
                room: 0,
                is_crowded: false,
                is_exhausted: false,
                has_connected: false,
            },
            standby: 0,
            quiet_sweeps: 0,
            sweeps_over_quota: 0,
        }
    }

    /// All that are reserved from the kernel.
    pub fn blocks(&self) -> impl Iterator<Item = PortRange> {
        self.offered.iter().chain(&self.draining).copied()
    }

    /// Offers ports to `connect` until it takes one. The lane has `connections` already.
    pub fn find(
        &mut self,
        lane: &Lane,
        connections: usize,
        mut connect: impl FnMut(u16) -> Result<ConnectionId, ConnectError>,
    ) -> Result<ConnectionId, Reason> {
        self.demand.has_connected = true;
        if connections >= self.demand.due_at {
            self.demand.announce(lane);
        }
        let count = self.ports.len();
        let mut index = if self.next < count { self.next } else { 0 };
        if count > 0 {
            let other = self.random.usize(index..count.min(index + SHUFFLE));
            self.ports.swap(index, other);
        }
        for tries in 1..=count.min(TRIES) {
            match connect(self.ports[index]) {
                Ok(id) => {
                    self.next = index + 1;
                    return Ok(id);
                }
                Err(ConnectError::FlowInUse) => index = (index + STRIDE) % count,
                Err(ConnectError::NoMemory) => return Err(Reason::Limit),
            }
            if tries == CROWDED_AFTER.min(count) && !self.demand.is_crowded {
                self.demand.is_crowded = true;
                self.demand.announce(lane);
            }
        }
        if count == 0 {
            self.demand.announce(lane);
        }
        Err(Reason::NoPorts)
    }
}

impl Demand {
    fn announce(&mut self, lane: &Lane) {
        if !self.is_due && !self.is_exhausted {
            self.is_due = true;
            lane.request_work();
        }
    }

    /// Plans the next look for when a quarter of `room` may be gone.
    fn look_again(&mut self, connections: usize, room: usize) {
        (self.room, self.due_at) = (room, connections + room / 4);
    }
}
