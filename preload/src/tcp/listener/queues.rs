//! Spreads a group's clients over the lanes' accept queues.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::{Group, Registry};
use crate::readiness::SourceSet;
use crate::sys::thread;
use crate::tcp::Tcp;
use crate::tcp::lane::{QueueSettings, Slices, TcpLane};

/// Steers `slices` to the lanes. With several listeners, as threads make with `SO_REUSEPORT`, each
/// gets a lane of its own as far as there are enough. One that `relays` needs queues even without slices.
pub fn spread(
    group: &Group,
    tcp: &Tcp,
    registry: &mut Registry,
    slices: Slices,
    relays: bool,
) -> io::Result<()> {
    let keys: Vec<usize> = registry.members(group.key).map(|(key, _)| key).collect();
    let is_suitable = |lane: &&TcpLane| {
        (lane.capabilities.steals || lane.host.privileges.net_admin)
            && (group.device).is_none_or(|device| device == lane.interface.index)
    };
    let lanes: Vec<&TcpLane> = tcp.lanes().filter(is_suitable).collect();
    let mut plan = Vec::new();
    for lane in &lanes {
        let peers = || (lanes.iter()).filter(|peer| peer.interface.index == lane.interface.index);
        let rank = peers().take_while(|peer| peer.index != lane.index).count();
        let parts = peers().count().min(keys.len());
        let users = keys.iter().copied().skip(rank % parts.max(1));
        let users: Vec<usize> = users.step_by(parts.max(1)).collect();
        let is_open = lane.lock_for_service().listener(group.key).is_some();
        if !users.is_empty() && (is_open || (rank < parts && (slices.0 != 0 || relays))) {
            open(group, registry, lane, &users, is_open)?;
            let part = match rank < parts {
                true => Slices::part(rank as u32, parts as u32).0,
                false => 0,
            };
            plan.push((lane, Slices(slices.0 & part), users));
        }
    }
    for &key in &keys {
        let own = plan.iter().filter(|(_, _, users)| users.contains(&key));
        let lanes = SourceSet(own.fold(0, |set, (lane, ..)| set | 1 << lane.index));
        let before = std::mem::replace(&mut registry.listeners[key].lanes, lanes);
        if !lanes.without(before).is_empty() {
            // Threads that already wait on the listener do not know of its new lanes.
            thread::wake_all();
        }
    }
    // Every lane gives up its old slices before any takes new ones.
    for grows in [false, true] {
        let mut outcome = Ok(());
        for (lane, part, _) in &plan {
            let has_changed =
                (lane.lock_for_service().queues.get(group.key)).is_some_and(|queue| {
                    queue.want(Slices(if grows {
                        part.0
                    } else {
                        part.0 & queue.wanted.0
                    }))
                });
            if has_changed {
                outcome = outcome.and(lane.steer());
            }
        }
        outcome?;
    }
    Ok(())
}

/// Opens or updates the group's queue on a lane, for the listeners with the keys in `users`.
fn open(
    group: &Group,
    registry: &Registry,
    lane: &TcpLane,
    users: &[usize],
    is_open: bool,
) -> io::Result<()> {
    let listeners = || users.iter().map(|&key| &registry.listeners[key]);
    let first = &registry.listeners[users[0]].attributes;
    let settings = QueueSettings {
        group: group.key,
        address: group.address,
        backlog: listeners().filter_map(|listener| listener.backlog).sum(),
        page: &group.share.page,
        options: &first.options().stack,
        is_shared: group.share.is_shared(),
        is_bound: group.device.is_some(),
    };
    let watches = listeners().flat_map(|listener| listener.attributes.watches.iter());
    let mut locked = lane.lock_for_service();
    let (state, port) = locked.parts();
    (state.open_queue(port, &settings, watches)).map_err(io::Error::other)?;
    if let Some(listener) = state.listener(group.key) {
        // Those of IPv6 do not concern a handshake.
        (state.stack).set_listener_extra_options(listener, first.options().extra(false));
    }
    let has_shared_clients = settings.is_shared && state.acceptable(group.key) > 0;
    lane.needs_ticks.fetch_or(has_shared_clients, Relaxed);
    locked.tidy_ready_lists();
    drop(locked);
    if !is_open {
        lane.hold_port(group.address.port, &first.file)?;
    }
    Ok(())
}

/// Resets what still waits in the group's queue on a lane, and removes its rules.
pub fn close(group: &Group, lane: &TcpLane) {
    let mut locked = lane.lock_for_service();
    let (state, port) = locked.parts();
    state.close_queue(port, group.key);
    drop(locked);
    lane.steer_or_log();
}
