//! Keeps a lane's open connections in line with the firewall and with connection tracking.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use warmwire_stack::{Flow, PathUpdate, Snapshot, State as Phase};

use super::{State, TcpLane, hand_off};
use crate::descriptors::Reason;
use crate::lane::{Host, Lane};

/// What a lane still has to do.
#[derive(Default)]
pub(super) struct Pending {
    /// The flows that the rules no longer leave to us.
    affected: HashMap<Flow, Reason>,
    /// Flows that were taken over and have ended.
    ended: Vec<Flow>,
}

impl Pending {
    pub fn note_released(&mut self, lane: &Lane, flow: &Flow) {
        if lane.host.firewall.tracked.lock().contains_key(flow) {
            self.ended.push(*flow);
            lane.request_work();
        }
    }
}

impl TcpLane {
    /// The local addresses that its rules cover.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.lock_for_service().paths.addresses.clone()
    }

    /// Hands off the connections whose packets the rules may now drop or alter.
    pub fn follow_firewall(&self) {
        let mut locked = self.lock_for_service();
        let (state, port) = locked.parts();
        state.firewall.affected.clear();
        if self.host.obeys_firewall() {
            state.stack.update_paths(port.now, |flow, _| {
                (state.firewall.affected)
                    .extend(self.may_keep(flow).err().map(|reason| (*flow, reason)));
                PathUpdate::Keep
            });
        }
        drop(locked);
        self.hand_off_affected();
    }

    /// Call it before an ended flow's rule goes: its entry would make the port's next connection look
    /// established to the firewall.
    pub(super) fn forget_ended_entries(&self) {
        let ended = std::mem::take(&mut self.lock_for_service().firewall.ended);
        (ended.iter()).for_each(|flow| forget(self.host, flow, self.interface.index));
    }

    /// One that still waits to be accepted goes in a later sweep.
    pub(super) fn hand_off_affected(&self) {
        let mut locked = self.lock_for_service();
        let mut affected = std::mem::take(&mut locked.firewall.affected);
        if affected.is_empty() {
            return;
        }
        let reasons: HashMap<usize, Reason> =
            affected.values().map(|&it| (it.index(), it)).collect();
        for (index, reason) in reasons {
            let is_its = |flow: &Flow| affected.get(flow).is_some_and(|it| it.index() == index);
            hand_off::flows(&mut locked, reason, is_its);
        }
        affected.retain(|flow, _| locked.stack.knows(flow));
        locked.firewall.affected = affected;
    }
}

/// Runs `restore` with connection tracking ready for the connection. A stateful firewall would
/// otherwise take its next packet for a new or an invalid one.
pub(super) fn with_tracking<E>(
    state: &State,
    snapshot: &Snapshot,
    restore: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    let (host, flow) = (state.lane.host, snapshot.flow);
    let known = host.firewall.tracked.lock().remove(&flow);
    let mut entry = known.unwrap_or_default();
    entry.is_passive |= snapshot.state == Phase::SynReceived
        || (state.queues.iter()).any(|queue| queue.serves(flow.local.ip(), flow.local.port()));
    host.catch_up();
    if let Err(error) = (host.network.lock()).resume_tracking(&host.keeper, snapshot, entry) {
        tracing::debug!("cannot tell connection tracking of {flow}: {error}");
    }
    restore().inspect_err(|_| _ = host.firewall.tracked.lock().insert(flow, entry))
}

/// Deletes the entries of the connections that were taken over, and that the program has closed. They
/// would stay for days, and count against limits on connections.
pub fn forget_closed<'a>(host: &Host, lanes: impl Iterator<Item = &'a TcpLane>) {
    let mut closed: HashSet<Flow> = host.firewall.tracked.lock().keys().copied().collect();
    if closed.is_empty() {
        return;
    }
    let mut interface = 0;
    for lane in lanes {
        let state = lane.lock_for_service();
        for connection in state.connections.iter() {
            closed.remove(&state.stack.flow(connection.id));
        }
        interface = lane.interface.index;
    }
    (closed.iter()).for_each(|flow| forget(host, flow, interface));
}

/// Unless the kernel has the connection: it may be about to be taken over.
fn forget(host: &Host, flow: &Flow, interface: u32) {
    let is_kernels = host.diag.lock().has_connection(flow, interface);
    if is_kernels.is_ok_and(|is| !is) && host.firewall.tracked.lock().remove(flow).is_some() {
        let _ = host.network.lock().end_tracking(&host.keeper, flow);
    }
}
