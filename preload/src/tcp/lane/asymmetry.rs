//! Connections whose peer's frames move to another of our interfaces.
//!
//! The kernel would answer those frames with a reset. So the lane of that interface steers them too,
//! and the service thread then hands the connection to the kernel, which receives on any interface.
//! A listener's rules cover other interfaces' addresses anyway; a port pool's are mirrored here.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use warmwire_ring::{PortSlice, Rule};
use warmwire_stack::{Flow, Verdict};

use super::{TcpLane, hand_off};
use crate::descriptors::Reason;
use crate::lane::Lane;
use crate::tcp::Tcp;

/// In bytes. Frames beyond it are dropped, and their senders repeat them.
const MOST_HELD: usize = 256 << 10;
/// Leaves a `packet` ring's filter room for its own rules.
const MOST_MIRRORED: usize = 64;

/// Unmatched frames that may belong to a connection on another interface's lane.
#[derive(Default)]
pub(super) struct Held {
    /// The process has such a lane.
    is_needed: bool,
    frames: Vec<(Flow, Vec<u8>)>,
    bytes: usize,
}

impl Held {
    /// Keeps a frame for [`find_owners`]. False if there is nobody to ask.
    pub fn take(&mut self, lane: &Lane, flow: Flow, frame: &[u8]) -> bool {
        if self.is_needed && self.bytes < MOST_HELD {
            self.bytes += frame.len();
            self.frames.push((flow, frame.into()));
            lane.request_work();
        }
        self.is_needed
    }
}

/// A lane's part in mirroring. Locked before any lane.
#[derive(Default)]
pub(super) struct Mirror {
    /// Its own pool is mirrored, since it has had a connection that lasted until a sweep.
    is_lasting: bool,
    /// What it steers for the other lanes.
    rules: BTreeSet<Rule>,
}

fn elsewhere<'a>(tcp: &'a Tcp, lane: &'a TcpLane) -> impl Iterator<Item = &'a TcpLane> {
    (tcp.lanes()).filter(|other| other.interface.index != lane.interface.index)
}

/// Tells each lane whether another interface has one.
pub fn note_lanes(tcp: &Tcp) {
    for lane in tcp.lanes() {
        lane.lock_for_service().held.is_needed = elsewhere(tcp, lane).next().is_some();
    }
}

/// Gives a lane's held frames to the connections that they belong to, and hands those off. The rest
/// go to the kernel.
pub fn find_owners(tcp: &Tcp, lane: &TcpLane) {
    let mut frames = {
        let held = &mut lane.lock_for_service().held;
        held.bytes = 0;
        std::mem::take(&mut held.frames)
    };
    if frames.is_empty() {
        return;
    }
    for owner in elsewhere(tcp, lane) {
        let mut locked = owner.lock_for_service();
        let (state, port) = locked.parts();
        let mut moved = HashSet::new();
        frames.retain(|(flow, frame)| {
            if !state.stack.knows(flow) {
                return true;
            }
            moved.insert(*flow);
            // The stack has checked the sum. A handshake, for one, cannot go on without the frame.
            lane.host.is_filtered(flow.local.is_ipv6())
                || state.stack.handle_frame(port.now, frame, true) != Verdict::Taken
        });
        if !moved.is_empty() {
            hand_off::flows(&mut locked, Reason::Asymmetric, |flow| moved.contains(flow));
            frames.retain(|(flow, _)| !locked.stack.knows(flow));
        }
    }
    let mut state = lane.lock_for_service();
    for (flow, frame) in frames {
        state.dispose_of(flow, &frame);
    }
}

/// Has one lane of each interface steer the lasting pools of the others, for their own addresses.
/// Short-lived programs are spared that.
pub fn mirror_pools(tcp: &Tcp) {
    let mut pools = Vec::new();
    for lane in tcp
        .lanes()
        .filter(|lane| elsewhere(tcp, lane).next().is_some())
    {
        let mut mirror = lane.mirror.lock();
        let state = lane.lock_for_service();
        mirror.is_lasting |= !state.connections.is_empty();
        let network = lane.host.network.lock();
        let link = network
            .link(lane.interface.index)
            .filter(|_| mirror.is_lasting);
        for &address in link.iter().flat_map(|link| &link.addresses) {
            let rule = |local| Rule::Ports {
                address,
                local,
                remote: PortSlice::ALL,
            };
            if !matches!(address, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
                let rules = state.ports.blocks().map(rule);
                pools.extend(rules.map(|rule| (lane.interface.index, rule)));
            }
        }
    }
    let mut served = HashSet::new();
    for lane in tcp
        .lanes()
        .filter(|lane| served.insert(lane.interface.index))
    {
        let others = pools.iter().filter(|it| it.0 != lane.interface.index);
        set_mirrored(lane, others.map(|it| it.1).take(MOST_MIRRORED).collect());
    }
}

pub(super) fn set_mirrored(lane: &TcpLane, mut wanted: BTreeSet<Rule>) {
    let rules = &mut lane.mirror.lock().rules;
    if lane.is_closed() || !lane.host.privileges.net_admin {
        wanted.clear();
    }
    if lane
        .remove_rules(&Vec::from_iter(&*rules - &wanted))
        .is_ok()
    {
        rules.retain(|rule| wanted.contains(rule));
    }
    let (name, new) = (&lane.interface.name, Vec::from_iter(&wanted - rules));
    match lane.add_rules(&new) {
        Ok(()) if new.is_empty() => {}
        Ok(()) => {
            rules.extend(new);
            tracing::debug!("{name} also steers the ports of other interfaces");
        }
        Err(error) => tracing::debug!("{name} cannot steer other interfaces' ports: {error}"),
    }
}
