//! Reserves a pool's ports ahead of need, and gives the surplus back.
//!
//! A port that is reserved and has no connection is *spare*. Every spare port counts against a quota
//! that the whole host shares.

use std::io;

use warmwire_host::keeper::Need;
use warmwire_ring::PortRange;
use warmwire_stack::State as Phase;

use super::PortPool;
use super::usage::Usage;
use crate::descriptors::Reason;
use crate::sys::sync::MutexGuard;
use crate::tcp::lane::steering::{self, Installed};
use crate::tcp::lane::{State, TcpLane};

/// What a pool begins with, unless the host has many pools.
const STANDBY: u32 = 256;
/// The most ports that a pool wants ahead of its busiest destination.
const MOST_ROOM: u32 = 4096;
const MOST_PORTS: u32 = 20_480;
/// Each block costs a rule for each address.
const MOST_OFFERED: usize = 128;
const MOST_DRAINING: usize = 64;
/// A pool that is within its quota keeps its size for this many sweeps, in case the burst repeats.
const QUIET_SWEEPS: u8 = 4;
/// After this many sweeps over the quota, connections that pin spare ports go to the kernel.
const SWEEPS_OVER_QUOTA: u8 = 6;

fn usage(state: &State) -> Usage {
    // An ended connection has left the stack's table, but may yet be handed off from its port.
    let ended = (state.connections.iter())
        .filter(|it| matches!(state.stack.state(it.id), Phase::Closed | Phase::TimeWait))
        .map(|it| state.stack.flow(it.id));
    Usage::count(
        &state.ports.offered,
        state.stack.occupied_flows().chain(ended),
    )
}

fn size(blocks: impl IntoIterator<Item = PortRange>) -> u32 {
    blocks.into_iter().map(|block| block.len).sum()
}

/// Adds ports if `connect` may soon need them. Only a rule that is refused is an error.
pub fn grow(lane: &TcpLane) -> io::Result<()> {
    let mut rules = lane.rules.lock();
    let mut state = lane.lock_for_service();
    if !state.ports.demand.is_due || lane.is_closed() {
        return Ok(());
    }
    let (usage, connections) = (usage(&state), state.connections.len());
    let pool = &mut state.ports;
    let offered = pool.ports.len() as u32;
    let least = if pool.demand.is_crowded {
        offered / 2
    } else {
        0
    };
    let busiest = (usage.busiest as u32).clamp(least, offered);
    let (room, wanted_room) = (offered - busiest, (8 * busiest).clamp(STANDBY, MOST_ROOM));
    if 4 * room > 3 * wanted_room {
        pool.demand.is_due = false;
        pool.demand.look_again(connections, room as usize);
        return Ok(());
    }
    let request = Request {
        len: (wanted_room - room)
            .next_multiple_of(STANDBY)
            .min(MOST_PORTS.saturating_sub(size(pool.blocks()))),
        most_blocks: MOST_OFFERED.saturating_sub(pool.offered.len()),
        spare: usage.spare_in(pool.blocks()),
        need: if pool.demand.has_connected {
            Need::Busy
        } else {
            Need::Standby
        },
    };
    drop(state);

    let mut blocks = request.send(lane);
    let steered = offer(lane, &mut rules, &blocks);
    if steered.is_err() {
        give_back(lane, std::mem::take(&mut blocks));
    }
    let added = size(blocks.iter().copied());
    if added < request.len {
        set_spare(lane, request.spare + added, request.need);
    }
    let mut state = lane.lock_for_service();
    let (pool, room) = (&mut state.ports, room + added);
    pool.ports.extend(blocks.iter().flat_map(PortRange::ports));
    pool.quiet_sweeps = 0;
    if request.need == Need::Standby {
        pool.standby = room;
    }
    let demand = &mut pool.demand;
    demand.look_again(connections, room as usize);
    demand.is_due = false;
    demand.is_crowded &= added == 0;
    // With room left, connections will use spare ports up, and so free some of the quota.
    demand.is_exhausted = added == 0 && room < 4 && request.need == Need::Busy;
    steered
}

struct Request {
    len: u32,
    most_blocks: usize,
    /// The ports that the pool has to spare already.
    spare: u32,
    need: Need,
}

impl Request {
    /// Gives what the quota and the kernel allow, which may be nothing.
    fn send(&self, lane: &TcpLane) -> Vec<PortRange> {
        let granted = set_spare(lane, self.spare + self.len, self.need);
        let len = match self.len.min(granted.saturating_sub(self.spare)) {
            // What is left over would come in small blocks.
            len @ STANDBY.. => len - len % STANDBY,
            len => len,
        };
        let name = &lane.interface.name;
        if len == 0 || self.most_blocks == 0 {
            tracing::debug!(
                "no more ports for {name}: the pool is at its limit or the host's quota"
            );
            return Vec::new();
        }
        let blocks = (lane.host.keeper).reserve_for_pool(&lane.interface, len, self.most_blocks);
        (blocks.inspect_err(|error| tracing::info!("no more ports for {name}: {error}")))
            .unwrap_or_default()
    }
}

/// Steers new blocks. The first call also steers a lane that has none.
fn offer(lane: &TcpLane, rules: &mut Installed, blocks: &[PortRange]) -> io::Result<()> {
    let mut state = lane.lock_for_service();
    if blocks.is_empty() && !state.paths.addresses.is_empty() {
        return Ok(());
    }
    let before = state.ports.offered.len();
    state.ports.offered.extend(blocks);
    drop(state);
    steering::update(lane, rules)
        .inspect_err(|_| lane.lock_for_service().ports.offered.truncate(before))
}

/// Gives surplus ports back. It is due once a sweep.
pub fn trim(lane: &TcpLane) {
    let mut state = lane.lock_for_service();
    let connections = state.connections.len();
    let demand = &mut state.ports.demand;
    (demand.is_crowded, demand.is_exhausted) = (false, false);
    demand.due_at = demand.due_at.min(connections + demand.room / 4);
    if size(state.ports.blocks()) <= state.ports.standby && state.ports.draining.is_empty() {
        return;
    }
    let spare = usage(&state).spare_in(state.ports.blocks());
    let spare = spare.max(state.ports.standby);
    drop(state);
    let granted = set_spare(lane, spare, Need::Busy);

    let rules = lane.rules.lock();
    let mut state = lane.lock_for_service();
    let usage = usage(&state);
    let pool = &mut state.ports;
    pool.quiet_sweeps = pool.quiet_sweeps.saturating_add(1);
    pool.sweeps_over_quota = match spare > granted {
        true => pool.sweeps_over_quota.saturating_add(1),
        false => 0,
    };
    let needed = pool.standby.max(1) + 3 * usage.busiest as u32;
    let is_over_quota = spare > granted;
    let may_shrink = pool.quiet_sweeps > QUIET_SWEEPS || is_over_quota;
    let mut kept = &pool.offered[..];
    while let [older @ .., _] = kept
        && may_shrink
        && (size(older.iter().copied()) >= needed
            || (is_over_quota && usage.spare_in(kept.iter().copied()) > granted))
    {
        kept = older;
    }
    let kept = kept.len();
    pool.withdraw(&usage, connections, |index, _| index >= kept);
    let must_evict = pool.sweeps_over_quota > SWEEPS_OVER_QUOTA;
    drop(state);
    let spare = shed(lane, rules, &usage, None);
    if must_evict {
        evict(lane, &usage, spare.saturating_sub(granted));
    }
}

/// Frees one port for the program to bind, unless a connection has it. The pool may then be short.
pub fn give_up(lane: &TcpLane, port: u16) -> bool {
    if !(lane.lock_for_service().ports.blocks()).any(|block| block.contains(port)) {
        return false;
    }
    let rules = lane.rules.lock();
    let mut state = lane.lock_for_service();
    let (usage, connections) = (usage(&state), state.connections.len());
    if usage.has(port) {
        return false;
    }
    (state.ports).withdraw(&usage, connections, |_, block| block.contains(port));
    state.ports.demand.is_due = true;
    drop(state);
    shed(lane, rules, &usage, Some(port));
    true
}

impl PortPool {
    /// Stops offering the chosen blocks.
    fn withdraw(
        &mut self,
        usage: &Usage,
        connections: usize,
        choose: impl Fn(usize, PortRange) -> bool,
    ) {
        let (mut indices, before) = (0.., self.offered.len());
        let is_chosen = |block: &mut _| indices.next().is_some_and(|index| choose(index, *block));
        self.draining.extend(self.offered.extract_if(.., is_chosen));
        if self.offered.len() < before {
            self.ports = self.offered.iter().flat_map(PortRange::ports).collect();
            let room = usage.spare_in(self.offered.iter().copied());
            self.demand.look_again(connections, room as usize);
        }
    }
}

/// Gives back the unused parts of the draining blocks, and `wanted` at any cost in rules. Gives the
/// number of ports that stay spare.
fn shed(
    lane: &TcpLane,
    mut rules: MutexGuard<Installed>,
    usage: &Usage,
    wanted: Option<u16>,
) -> u32 {
    let state = lane.lock_for_service();
    let (offered, draining) = (state.ports.offered.clone(), state.ports.draining.clone());
    let standby = state.ports.standby;
    drop(state);
    let mut division = usage.divide(&draining, MOST_DRAINING);
    wanted.into_iter().for_each(|port| division.cut_out(port));
    let spare = usage.spare_in(offered.into_iter().chain(division.kept.iter().copied()));
    if division.unused.is_empty() {
        return spare;
    }
    lane.lock_for_service().ports.draining = division.kept;
    // If the parts' rules are refused, their connections are handed off, and the old rules go.
    if let Err(error) = steering::update(lane, &mut rules) {
        tracing::info!("cannot steer what is left of a block of ports: {error}");
    }
    drop(rules);
    give_back(lane, division.unused);
    set_spare(lane, spare.max(standby), Need::Busy);
    spare
}

/// Hands off the connections of the emptiest draining blocks, which the next sweep then frees.
fn evict(lane: &TcpLane, usage: &Usage, mut excess: u32) {
    let mut blocks = lane.lock_for_service().ports.draining.clone();
    blocks.sort_by_key(|&block| (usage.used_in([block]) << 12) / block.len);
    for block in blocks {
        if excess == 0 || !lane.host.can_hand_off() {
            break;
        }
        lane.hand_off_flows(Reason::NoPorts, |flow| block.contains(flow.local.port()));
        excess = excess.saturating_sub(usage.spare_in([block]));
    }
}

/// Gives a closed lane's ports back, once no connection needs them for its hand-off.
pub fn free(lane: &TcpLane) {
    let mut state = lane.lock_for_service();
    let is_over = |(_, phase)| matches!(phase, Phase::TimeWait | Phase::Closed);
    if state.ports.blocks().next().is_none() || !state.stack.flows().all(is_over) {
        return;
    }
    let pool = &mut state.ports;
    pool.ports.clear();
    let blocks = pool
        .offered
        .drain(..)
        .chain(pool.draining.drain(..))
        .collect();
    drop(state);
    lane.remove_flow_rules();
    give_back(lane, blocks);
    set_spare(lane, 0, Need::Standby);
}

fn give_back(lane: &TcpLane, blocks: Vec<PortRange>) {
    (blocks.into_iter()).for_each(|block| lane.host.keeper.free_ports(&lane.interface, block));
}

/// Gives how many spare ports the pool may have. Without a keeper it can neither take nor free any.
fn set_spare(lane: &TcpLane, wanted: u32, need: Need) -> u32 {
    (lane.host.keeper.set_spare_ports(lane.index, wanted, need)).unwrap_or(wanted)
}
