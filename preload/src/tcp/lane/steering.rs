//! Works out which steering rules TCP needs on a lane, and changes them without losing a frame.
//!
//! New rules come before old ones go, and SYNs are answered only after the ring has been emptied
//! of frames that the kernel saw too.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::net::IpAddr;

use warmwire_host::keeper::Hold;
use warmwire_ring::{PortRange, PortSlice, Rule};
use warmwire_stack::{Flow, State as Phase};

use super::addresses::Served;
use super::{Locked, State, TcpLane, hand_off};
use crate::descriptors::{File, Reason};
use crate::sys::kernel;

/// Connections that get a rule each after their listener's is gone. The rest are handed off.
const MOST_FLOW_RULES: usize = 128;

#[derive(Default)]
pub(super) struct Installed {
    rules: BTreeSet<Rule>,
    /// The keeper's permission to silence and steer each port that the program has bound.
    holds: Vec<(u16, Hold)>,
}

impl Installed {
    pub fn covers(&self, flow: &Flow) -> bool {
        covers(&self.rules, flow)
    }

    pub fn hold_port(&mut self, lane: &TcpLane, port: u16, socket: &File) -> io::Result<()> {
        if lane.host.privileges.net_admin || lane.delegates_rules {
            let hold = socket.with_fd(|fd| Ok(lane.host.keeper.hold(kernel::borrow(fd))))??;
            self.holds.push((port, hold));
        }
        Ok(())
    }
}

pub(super) fn update(lane: &TcpLane, installed: &mut Installed) -> io::Result<()> {
    let host = lane.host;
    let mut state = lane.lock_for_service();
    let served = match lane.is_closed() {
        true => Served::default(),
        false => Served::new(&host.network.lock(), lane, &state.queues),
    };
    let addresses = served.all;
    state.paths.sources = served.sources;
    (state.paths.addresses).retain(|address| addresses.contains(address));
    let has_gained = state.paths.addresses.len() < addresses.len();
    let (mut rules, mut uncovered) = plan(&state, &addresses);
    if uncovered.len() > MOST_FLOW_RULES {
        uncovered.sort_by_key(|flow| !installed.rules.contains(&flow_rule(flow)));
        let excess: HashSet<&Flow> = uncovered[MOST_FLOW_RULES..].iter().collect();
        hand_off::flows(&mut state, Reason::ListenerLeft, |flow| {
            excess.contains(flow)
        });
        // Those that could not go, such as half-open ones, need a rule all the same.
        uncovered = plan(&state, &addresses).1;
    }
    let planned: Vec<_> = (state.queues.iter())
        .map(|queue| (queue.group, queue.wanted))
        .collect();
    let ports: Vec<u16> = (state.queues.iter().map(|queue| queue.address.port))
        .chain(state.chosen.ends().map(|end| end.port()))
        .chain(uncovered.iter().map(|flow| flow.local.port()))
        // An ended connection needs no rule, but may yet be handed off.
        .chain(state.local_ends().map(|end| end.port()))
        .collect();
    state.flow_rules = uncovered.len();
    drop(state);

    if has_gained && lane.capabilities.steals && host.privileges.net_admin {
        // If an address goes and comes back, the kernel must not reset its connections.
        host.keeper.show_addresses(lane.interface.index, &addresses);
    }
    rules.extend(uncovered.iter().map(flow_rule));
    let new = Vec::from_iter(&rules - &installed.rules);
    let added = lane.add_rules(&new);
    match added {
        Ok(()) => installed.rules.extend(new),
        Err(_) => rules = do_without(&mut lane.lock_for_service(), &rules, &installed.rules),
    }
    match lane.remove_rules(&Vec::from_iter(&installed.rules - &rules)) {
        Ok(()) => installed.rules.retain(|rule| rules.contains(rule)),
        Err(error) => tracing::debug!("cannot give ports back to the kernel: {error}"),
    }
    for (_, hold) in (installed.holds).extract_if(.., |(port, _)| !ports.contains(port)) {
        host.keeper.release(hold);
    }

    let mut state = lane.lock_for_service();
    state.drain();
    added?;
    state.paths.addresses = addresses;
    for (group, steered) in planned {
        if let Some(queue) = state.queues.get(group) {
            queue.answered.0 = steered.0 & queue.wanted.0;
        }
    }
    Ok(())
}

/// The rules for the port pool, chosen ports and listeners, and the live flows that those miss.
fn plan(state: &State, addresses: &[IpAddr]) -> (BTreeSet<Rule>, Vec<Flow>) {
    let (mut rules, blocks) = (BTreeSet::new(), Vec::from_iter(state.ports.blocks()));
    for &address in addresses {
        let rule = |local, remote| Rule::Ports {
            address,
            local,
            remote,
        };
        if state.paths.sources.contains(&address) {
            rules.extend(blocks.iter().map(|&block| rule(block, PortSlice::ALL)));
        }
        let chosen = state.chosen.ends().filter(|end| end.ip() == address);
        rules.extend(chosen.map(|end| rule(PortRange::single(end.port()), PortSlice::ALL)));
        for queue in (state.queues.iter()).filter(|it| it.serves(address, it.address.port)) {
            let port = PortRange::single(queue.address.port);
            let masks = [queue.wanted, queue.wanted_relay].map(|slices| slices.masks());
            rules.extend(masks.into_iter().flatten().map(|it| rule(port, it)));
        }
    }
    let is_covered = |flow: &Flow| {
        let (ip, port, remote) = (flow.local.ip(), flow.local.port(), flow.remote.port());
        addresses.contains(&ip)
            && ((state.queues.iter()).any(|it| it.serves(ip, port) && it.wanted.contains(remote))
                || (state.paths.sources.contains(&ip) && blocks.iter().any(|it| it.contains(port)))
                || state.chosen.has(flow.local))
    };
    let live = state.stack.flows().filter(|&(_, phase)| is_live(phase));
    let needs_rule = |flow: &Flow| !is_covered(flow) && !state.arrivals.has(flow);
    let uncovered = live.map(|(flow, _)| flow).filter(needs_rule);
    (rules, uncovered.collect())
}

/// After new rules were refused, hands off the flows that counted on them. Gives the rules to keep:
/// those still wanted, and old ones for the program's connections that could not go.
fn do_without(
    locked: &mut Locked,
    wanted: &BTreeSet<Rule>,
    installed: &BTreeSet<Rule>,
) -> BTreeSet<Rule> {
    let (mut kept, refused) = (wanted & installed, wanted - installed);
    let state = &mut **locked;
    for queue in state.queues.iter_mut() {
        let port = PortRange::single(queue.address.port);
        let is_for_queue = |rule: &Rule| {
            matches!(rule, Rule::Ports { address, local, .. }
                if *local == port && state.paths.addresses.contains(address))
        };
        if refused.iter().any(is_for_queue) {
            queue.answered.0 = 0;
        }
    }
    let is_unsteered = |flow: &Flow| covers(&refused, flow) && !covers(&kept, flow);
    hand_off::flows(locked, Reason::Steering, is_unsteered);
    let stuck: Vec<Flow> = (locked.connections.iter())
        .filter(|connection| is_live(locked.stack.state(connection.id)))
        .map(|connection| locked.stack.flow(connection.id))
        .filter(is_unsteered)
        .collect();
    // So that the sweep tries again.
    locked.flow_rules = locked.flow_rules.max(stuck.len());
    let is_needed = |rule: &&Rule| stuck.iter().any(|flow| covers([*rule], flow));
    kept.extend(installed.iter().filter(is_needed));
    kept
}

pub(super) fn is_live(phase: Phase) -> bool {
    !matches!(phase, Phase::TimeWait | Phase::Closed)
}

fn covers<'a>(rules: impl IntoIterator<Item = &'a Rule>, flow: &Flow) -> bool {
    (rules.into_iter()).any(|rule| rule.matches(flow.local, flow.remote))
}

pub(super) fn flow_rule(flow: &Flow) -> Rule {
    Rule::Flow {
        local: flow.local,
        remote: flow.remote,
    }
}
