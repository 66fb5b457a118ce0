//! Steered frames that belong to no connection of ours.
//!
//! They go to the kernel, which carries the connection or answers with a reset. Where the ring only
//! copies frames, a flow that the kernel does carry is then exempted from silencing, so that it
//! no longer depends on us.

use std::collections::HashMap;

use warmwire_stack::Flow;

use super::TcpLane;
use crate::lane::Lane;

const ETHERNET_HEADER: usize = 14;
/// Flows that wait for us to ask the kernel whether it has them. Any more wait for their next frame.
const MOST_UNCHECKED: usize = 1024;
/// Flows checked in one sweep.
const SWEEP: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Passage {
    Forwarded,
    Exempt,
}

#[derive(Default)]
pub(super) struct Unmatched {
    /// The flows on our ports that the kernel is known to carry.
    kernels: HashMap<Flow, Passage>,
    unchecked: Vec<Flow>,
    /// Where the next sweep starts.
    cursor: usize,
}

impl Unmatched {
    #[inline]
    pub fn is_kernels(&self, flow: &Flow) -> bool {
        !self.kernels.is_empty() && self.kernels.contains_key(flow)
    }

    #[cold]
    pub fn pass_on(&mut self, lane: &Lane, flow: Flow, frame: &[u8]) {
        let passage = self.kernels.get(&flow).copied();
        let is_silenced = lane.host.privileges.net_admin && passage != Some(Passage::Exempt);
        if !lane.capabilities.steals && !is_silenced {
            return;
        }
        let packet = frame.get(ETHERNET_HEADER..).unwrap_or_default();
        if let Err(error) = lane.host.keeper.forward(lane.interface.index, packet) {
            tracing::trace!("cannot pass a frame of {flow} to the kernel: {error}");
        }
        if passage.is_none() || !lane.capabilities.steals {
            self.check_later(lane, flow);
        }
    }

    pub fn note_handed_off(&mut self, lane: &Lane, flow: Flow) {
        self.kernels.insert(flow, Passage::Forwarded);
        if !lane.capabilities.steals {
            self.check_later(lane, flow);
        }
    }

    /// Forgets a flow that the kernel no longer carries, or that no rule of ours catches. True if it was exempt.
    pub fn forget(&mut self, flow: &Flow) -> bool {
        self.unchecked.retain(|other| other != flow);
        self.kernels.remove(flow) == Some(Passage::Exempt)
    }

    fn check_later(&mut self, lane: &Lane, flow: Flow) {
        if self.unchecked.len() < MOST_UNCHECKED && self.unchecked.last() != Some(&flow) {
            self.unchecked.push(flow);
            lane.request_work();
        }
    }
}

/// Lets the kernel see the flows that it turns out to carry.
pub(super) fn exempt_kernel_flows(lane: &TcpLane) {
    let mut flows = std::mem::take(&mut lane.lock_for_service().unmatched.unchecked);
    let mut seen = std::collections::HashSet::new();
    flows.retain(|flow| seen.insert(*flow) && kernel_has(lane, flow) == Some(true));
    if flows.is_empty() {
        return;
    }
    {
        // The kernel may hold an ended connection on a flow that we have since reused.
        let mut state = lane.lock_for_service();
        flows.retain(|flow| {
            !state.stack.knows(flow) && state.unmatched.kernels.get(flow) != Some(&Passage::Exempt)
        });
        state
            .unmatched
            .kernels
            .extend(flows.iter().map(|&flow| (flow, Passage::Forwarded)));
    }
    if !lane.capabilities.steals && !flows.is_empty() && lane.host.keeper.exempt(&flows).is_ok() {
        let mut state = lane.lock_for_service();
        state.drain();
        state
            .unmatched
            .kernels
            .extend(flows.iter().map(|&flow| (flow, Passage::Exempt)));
    }
}

/// Forgets the flows that the kernel is done with.
pub(super) fn forget_ended_flows(lane: &TcpLane) {
    let mut ended: Vec<(Flow, Passage)> = {
        let mut state = lane.lock_for_service();
        let unmatched = &mut state.unmatched;
        let start = if unmatched.cursor < unmatched.kernels.len() {
            unmatched.cursor
        } else {
            0
        };
        unmatched.cursor = start + SWEEP;
        unmatched
            .kernels
            .iter()
            .skip(start)
            .take(SWEEP)
            .map(|(&flow, &passage)| (flow, passage))
            .collect()
    };
    ended.retain(|(flow, _)| kernel_has(lane, flow) == Some(false));
    let exempt = ended
        .iter()
        .filter(|(_, passage)| *passage == Passage::Exempt);
    let exempt: Vec<Flow> = exempt.map(|&(flow, _)| flow).collect();
    if ended.is_empty() || (!exempt.is_empty() && lane.host.keeper.unexempt(&exempt).is_err()) {
        return;
    }
    let mut state = lane.lock_for_service();
    // The kernel has seen whatever waits in the ring, and may have answered a SYN.
    state.drain();
    for (flow, _) in ended {
        state.unmatched.kernels.remove(&flow);
    }
}

fn kernel_has(lane: &Lane, flow: &Flow) -> Option<bool> {
    lane.host
        .diag
        .lock()
        .has_connection(flow, lane.interface.index)
        .ok()
}
