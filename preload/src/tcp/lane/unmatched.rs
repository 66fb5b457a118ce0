//! Steered frames that belong to no connection of ours.
//!
//! They go to the kernel, which carries the connection or answers with a reset. Where the ring only
//! copies frames, a flow that the kernel does carry is then exempted from silencing, so that it
//! no longer depends on us, and excluded from the ring, so that it no longer wakes us. It stays so while
//! another process has taken it over.

use std::collections::{HashMap, HashSet};

use warmwire_ring::ETHERNET_HEADER;
use warmwire_stack::Flow;

use super::TcpLane;
use crate::lane::Lane;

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
        if lane.admits(&flow, packet, passage.is_some())
            && let Err(error) = lane.host.keeper.forward(lane.interface.index, packet)
        {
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
    let unchecked = std::mem::take(&mut lane.lock_for_service().unmatched.unchecked);
    let unchecked: HashSet<Flow> = unchecked.into_iter().collect();
    let (mut flows, mut missing): (Vec<Flow>, Vec<Flow>) =
        (unchecked.into_iter()).partition(|flow| kernel_has(lane, flow) == Some(true));
    if !missing.is_empty() && !lane.capabilities.steals {
        // Another process may have taken a flow over since we handed it off. Strangers are not worth asking.
        let state = lane.lock_for_service();
        missing.retain(|flow| state.unmatched.kernels.get(flow) == Some(&Passage::Forwarded));
        drop(state);
        flows.extend(carried_by_a_process(lane, &missing));
    }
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
    if !lane.capabilities.steals && !flows.is_empty() && lane.leave_to_kernel(&flows) {
        let mut state = lane.lock_for_service();
        state.drain();
        state
            .unmatched
            .kernels
            .extend(flows.iter().map(|&flow| (flow, Passage::Exempt)));
    }
}

/// Forgets the flows that neither the kernel nor another process carries any longer.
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
    let exempt = (ended.iter()).filter(|(_, passage)| *passage == Passage::Exempt);
    let mut exempt: Vec<Flow> = exempt.map(|&(flow, _)| flow).collect();
    let taken_over: HashSet<Flow> = carried_by_a_process(lane, &exempt).into_iter().collect();
    exempt.retain(|flow| !taken_over.contains(flow));
    ended.retain(|(flow, _)| !taken_over.contains(flow));
    if ended.is_empty() || (!exempt.is_empty() && !reclaim(lane, &exempt)) {
        return;
    }
    let mut state = lane.lock_for_service();
    // The kernel has seen whatever waits in the ring, and may have answered a SYN.
    state.drain();
    for (flow, _) in ended {
        state.unmatched.kernels.remove(&flow);
    }
}

/// Ends exemptions. A SYN that comes meanwhile is passed on, since the kernel may no longer see it.
fn reclaim(lane: &TcpLane, flows: &[Flow]) -> bool {
    let note = |passage| {
        let mut state = lane.lock_for_service();
        (state.unmatched.kernels).extend(flows.iter().map(|&flow| (flow, passage)));
    };
    note(Passage::Forwarded);
    let outcome = lane.reclaim(flows);
    outcome.inspect_err(|_| note(Passage::Exempt)).is_ok()
}

fn carried_by_a_process(lane: &Lane, flows: &[Flow]) -> Vec<Flow> {
    match flows {
        [] => Vec::new(),
        _ => lane.host.keeper.carried(flows).unwrap_or_default(),
    }
}

/// Masquerading may have given one of our ports to a container's connection, which needs an exemption
/// too: its frames can be too long to pass on.
fn kernel_has(lane: &Lane, flow: &Flow) -> Option<bool> {
    let (host, interface) = (lane.host, lane.interface.index);
    let has_socket = host.diag.lock().has_connection(flow, interface).ok()?;
    let is_translated = || {
        let entry = host.network.lock().tracked(&host.keeper, flow);
        entry.is_ok_and(|entry| entry.is_some_and(|it| it.is_translated))
    };
    Some(has_socket || (!lane.capabilities.steals && is_translated()))
}
