//! The local ports that a lane connects from. One port serves many destinations.

use std::io;

use warmwire_ring::PortRange;
use warmwire_stack::{ConnectError, ConnectionId, State as Phase};

use super::{TcpLane, steering};
use crate::descriptors::Reason;
use crate::lane::Lane;

const FIRST_BLOCK: u32 = 256;
const LARGEST_BLOCK: u32 = 4096;
/// Leaves the kernel a quarter of its default range.
const MOST_PORTS: usize = 20_480;
const MOST_BLOCKS: usize = 48;
/// This many taken ports in a row mean that the destination has used about half of them.
const LOW_AFTER: usize = 5;
const RANDOM_TRIES: usize = 32;

pub(super) struct PortPool {
    /// Reserved from the kernel.
    pub blocks: Vec<PortRange>,
    /// Those that are steered, too.
    ports: Vec<u16>,
    random: fastrand::Rng,
    is_low: bool,
    /// The kernel had no block to give when last asked.
    pub is_exhausted: bool,
}

impl PortPool {
    pub fn new(seed: u64) -> Self {
        Self {
            blocks: Vec::new(),
            ports: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            is_low: true,
            is_exhausted: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ports.is_empty()
    }

    fn can_grow(&self) -> bool {
        !self.is_exhausted && self.ports.len() < MOST_PORTS && self.blocks.len() < MOST_BLOCKS
    }

    /// Offers ports to `connect` until it takes one. The pool must not be empty.
    pub fn find(
        &mut self,
        lane: &Lane,
        mut connect: impl FnMut(u16) -> Result<ConnectionId, ConnectError>,
    ) -> Result<ConnectionId, Reason> {
        let (count, mut index) = (self.ports.len(), 0);
        for tries in 0..RANDOM_TRIES + if self.can_grow() { 0 } else { count } {
            index = match tries {
                ..RANDOM_TRIES => self.random.usize(..count),
                _ => (index + 1) % count,
            };
            if tries == LOW_AFTER && self.can_grow() {
                self.is_low = true;
                lane.request_work();
            }
            match connect(self.ports[index]) {
                Ok(id) => return Ok(id),
                Err(ConnectError::FlowInUse) => {}
                Err(ConnectError::NoMemory) => return Err(Reason::Limit),
            }
        }
        Err(Reason::NoPorts)
    }
}

pub(super) fn grow(lane: &TcpLane) -> io::Result<()> {
    let mut rules = lane.rules.lock();
    let state = lane.lock_for_service();
    let held = state.ports.ports.len() as u32;
    if !state.ports.is_low || !state.ports.can_grow() || lane.is_closed() {
        return Ok(());
    }
    drop(state);
    let len = (held * 2).next_power_of_two();
    let reserved =
        (lane.host.keeper).reserve_ports(&lane.interface, len.clamp(FIRST_BLOCK, LARGEST_BLOCK));
    let grown = reserved.and_then(|block| {
        lane.lock_for_service().ports.blocks.push(block);
        let steered = steering::update(lane, &mut rules);
        steered.inspect_err(|_| _ = lane.lock_for_service().ports.blocks.pop())?;
        Ok(block)
    });
    let pool = &mut lane.lock_for_service().ports;
    (pool.is_low, pool.is_exhausted) = (false, grown.is_err());
    pool.ports.extend(grown?.ports());
    Ok(())
}

pub(super) fn free(lane: &TcpLane) {
    let mut state = lane.lock_for_service();
    let is_over = |(_, phase)| matches!(phase, Phase::TimeWait | Phase::Closed);
    if state.ports.blocks.is_empty() || !state.stack.flows().all(is_over) {
        return;
    }
    state.ports.ports.clear();
    let blocks = std::mem::take(&mut state.ports.blocks);
    drop(state);
    lane.remove_flow_rules();
    for block in blocks {
        lane.host.keeper.free_ports(&lane.interface, block);
    }
}
