//! A lane's part in lifting a connection out of the kernel.
//!
//! The flow is first steered to the ring, and nothing more happens until one of its frames is seen
//! there: it might arrive by another interface, or another process's ring might steal it. Only then is
//! the kernel silenced. The connection keeps that rule for as long as it is on the lane.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::BorrowedFd;

use warmwire_host::keeper::Hold;
use warmwire_host::network::Route;
use warmwire_host::takeover::{Frozen, TakeOverError};
use warmwire_ring::Received;
use warmwire_stack::{ConnectionId, Flow};

use super::steering::{flow_rule, is_live};
use super::{Locked, TcpLane};
use crate::lane::Protocol;
use crate::sys::sync::MutexGuard;
use crate::sys::{kernel, thread};
use crate::tcp::attributes::Attributes;
use crate::transport::TAKE_OVERS;

/// Each takes a steering rule, of which listeners and the port pool must find enough left.
const MOST: usize = 1024;

#[derive(Default)]
pub(super) struct Installed(HashMap<Flow, FlowRule>);

struct FlowRule {
    /// The keeper's permission to silence the flow, and to hand it off again.
    hold: Hold,
    is_silenced: bool,
}

/// A flow for which the kernel is silenced, and whose frames wait. Dropping it ends that.
pub struct Lift<'a> {
    lane: &'a TcpLane,
    installed: Option<MutexGuard<'a, Installed>>,
    flow: Flow,
    has_succeeded: bool,
    was_exempt: bool,
}

impl TcpLane {
    /// Steers a kernel socket's flow to the ring. The kernel still carries it.
    pub fn expect(&self, flow: Flow, socket: BorrowedFd) -> io::Result<()> {
        remove_unused_rules(self);
        let is_covered = self.rules.lock().covers(&flow);
        let mut installed = self.take_overs.lock();
        if installed.0.len() >= MOST || installed.0.contains_key(&flow) || self.is_closed() {
            return Err(io::Error::other("the lane has no rule to spare"));
        }
        let hold = self.host.keeper.hold(socket)?;
        let is_silenced = false;
        installed.0.insert(flow, FlowRule { hold, is_silenced });
        (self.lock_for_service().arrivals).expect(flow, is_covered || self.hides_frames());
        let steered = self.steer_only(&flow_rule(&flow));
        steered.inspect_err(|_| remove(self, &mut installed, &[flow]))
    }

    /// Whether a frame of an expected flow has come.
    pub fn has_seen(&self, flow: &Flow) -> bool {
        self.lock_for_service().arrivals.seen(flow).is_some()
    }

    /// Undoes [`expect`](Self::expect).
    pub fn stop_expecting(&self, flow: &Flow) {
        let mut installed = self.take_overs.lock();
        if installed.0.get(flow).is_some_and(|rule| !rule.is_silenced) {
            remove(self, &mut installed, &[*flow]);
        }
    }

    /// Silences the kernel for an expected flow, which stands still until the lift is over.
    pub fn begin_lift(&self, flow: Flow) -> io::Result<Lift<'_>> {
        let mut lift = Lift {
            lane: self,
            installed: Some(self.take_overs.lock()),
            flow,
            has_succeeded: false,
            was_exempt: false,
        };
        let rule = (lift.installed.as_mut()).and_then(|installed| installed.0.get_mut(&flow));
        let rule = rule.ok_or_else(|| io::Error::other("the lane has closed"))?;
        self.lock_for_service().arrivals.hold(&flow);
        self.silence_only(&flow_rule(&flow))?;
        rule.is_silenced = true;
        Ok(lift)
    }
}

impl Lift<'_> {
    /// Moves the connection onto the lane, or else gives its attributes back.
    pub fn finish(
        &mut self,
        attributes: Attributes,
        route: &Route,
    ) -> Result<(), Box<(Attributes, TakeOverError)>> {
        let mut locked = self.lane.lock_for_service();
        let id = match self.import(&mut locked, &attributes, route) {
            Ok(id) => id,
            Err(error) => return Err(Box::new((attributes, error))),
        };
        self.has_succeeded = true;
        let (state, port) = locked.parts();
        self.was_exempt = state.unmatched.forget(&self.flow);
        for (frame, checksum_verified) in state.arrivals.take_held(&self.flow) {
            let frame = &frame;
            let received = Received {
                frame,
                checksum_verified,
            };
            state.receive(port.now, received);
        }
        state.add(port, id, attributes, false);
        locked.tidy_ready_lists();
        Ok(())
    }

    fn import(
        &self,
        locked: &mut Locked,
        attributes: &Attributes,
        route: &Route,
    ) -> Result<ConnectionId, TakeOverError> {
        let (host, file, (state, port)) = (self.lane.host, &attributes.file, locked.parts());
        // Whoever ends the process, or starts another, locks the lane after it has said so.
        if !host.is_open() || self.lane.is_closed() || thread::is_any_spawning() {
            return Err(TakeOverError::NotNow("the process is ending or spawning"));
        }
        let unseen = TakeOverError::NotNow("no frame has come");
        let seen = state.arrivals.seen(&self.flow).ok_or(unseen)?;
        let path = state.paths.to(&mut host.network.lock(), route);
        if path.next_hop.is_none() {
            return Err(TakeOverError::NotNow("the next hop is unknown"));
        }
        let options = attributes.options().towards(self.flow.remote);
        TAKE_OVERS.begin();
        attributes.watches.mirror(libc::EPOLL_CTL_DEL, file);
        let lift = |socket| {
            let frozen = Frozen::new(socket, &host.keeper)?;
            let snapshot = frozen.snapshot(seen, options)?;
            let id = (state.stack.import(port.now, &snapshot, path).ok())
                .ok_or(TakeOverError::NotNow("the stack has no room for it"))?;
            let is_same = snapshot.flow == self.flow;
            let outcome = is_same.then(|| frozen.disconnect());
            (outcome.unwrap_or(Err(TakeOverError::NotEstablished)))
                .inspect_err(|_| state.stack.forget(id))?;
            Ok(id)
        };
        let outcome = file.with_fd(|fd| Ok(lift(kernel::borrow(fd))));
        (outcome.unwrap_or_else(|error| Err(error.into())))
            .inspect_err(|_| attributes.watches.mirror(libc::EPOLL_CTL_ADD, file))
    }
}

impl Drop for Lift<'_> {
    fn drop(&mut self) {
        let (lane, flows) = (self.lane, [self.flow]);
        if let Some(mut installed) = self.installed.take().filter(|_| !self.has_succeeded) {
            let held = lane.lock_for_service().arrivals.take_held(&self.flow);
            remove(lane, &mut installed, &flows);
            let mut state = lane.lock_for_service();
            for (frame, _) in held {
                state.unmatched.pass_on(lane, self.flow, &frame);
            }
        }
        if self.was_exempt {
            let _ = lane.reclaim(&flows);
        }
    }
}

/// Removes the rules of connections that have ended or gone back, and all others of a closed lane.
pub(super) fn remove_unused_rules(lane: &TcpLane) {
    let mut installed = lane.take_overs.lock();
    if installed.0.is_empty() {
        return;
    }
    let state = lane.lock_for_service();
    let live =
        (state.stack.flows()).filter(|&(flow, phase)| is_live(phase) && state.arrivals.has(&flow));
    // An ended connection may yet be handed off, which takes the keeper's permission.
    let held = (state.connections.iter()).map(|connection| state.stack.flow(connection.id));
    let used: HashSet<Flow> = (live.map(|(flow, _)| flow))
        .chain(held.filter(|flow| state.arrivals.has(flow)))
        .collect();
    drop(state);
    let unused = (installed.0.iter())
        .filter(|(flow, rule)| (rule.is_silenced || lane.is_closed()) && !used.contains(flow));
    let unused: Vec<Flow> = unused.map(|(flow, _)| *flow).collect();
    remove(lane, &mut installed, &unused);
}

fn remove(lane: &TcpLane, installed: &mut Installed, flows: &[Flow]) {
    let is_silenced = |flow: &&Flow| installed.0.get(flow).is_some_and(|rule| rule.is_silenced);
    let (silenced, steered): (Vec<&Flow>, Vec<&Flow>) = flows.iter().partition(is_silenced);
    let rules = |flows: Vec<&Flow>| Vec::from_iter(flows.into_iter().map(flow_rule));
    if let Err(error) = lane.remove_rules(&rules(silenced)) {
        return tracing::debug!("cannot give connections back to the kernel: {error}");
    }
    lane.unsteer_only(&rules(steered));
    let mut state = lane.lock_for_service();
    state.drain();
    for flow in flows {
        state.arrivals.forget(flow);
    }
    drop(state);
    for rule in flows.iter().filter_map(|flow| installed.0.remove(flow)) {
        lane.host.keeper.release(rule.hold);
    }
}
