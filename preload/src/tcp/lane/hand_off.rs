//! Gives live connections to the kernel.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{SocketFlags, sockopt};
use warmwire_host::handoff::{Placement, StampIds};
use warmwire_ring::descriptor::{self, Descriptor};
use warmwire_stack::{ConnectionId, Flow, Snapshot};

use super::{Locked, State};
use crate::descriptors::{Reason, tcp_socket, totals};
use crate::lane::Port;
use crate::sys::sync::Arc;
use crate::sys::{heap, kernel};
use crate::tcp::attributes::Attributes;

/// Each takes a descriptor from the program for a moment.
const ORPHANS_AT_ONCE: usize = 32;

/// A descriptor that makes room for a socket when the program has used up all others.
pub(super) struct SpareDescriptor(Option<Descriptor>);

impl SpareDescriptor {
    pub fn new() -> Self {
        let file = eventfd(0, EventfdFlags::CLOEXEC).ok();
        Self(file.and_then(|file| Descriptor::keep(file).ok()))
    }

    fn socket(&mut self, v6: bool) -> Option<OwnedFd> {
        let make = || descriptor::make_past_soft_limit(|| tcp_socket(v6, SocketFlags::CLOEXEC));
        make().ok().or_else(|| {
            drop(self.0.take()?);
            make().ok()
        })
    }

    fn refill(&mut self) {
        if self.0.is_none() {
            *self = Self::new();
        }
    }
}

/// Restores a connection into its placeholder. If that fails, it stays ours.
pub(super) fn connection(state: &mut State, port: &mut Port, key: u32, reason: Reason) -> bool {
    let connection = &mut state.connections[key];
    connection.attributes.alter_placeholder();
    let (id, file) = (connection.id, Arc::clone(&connection.attributes.file));
    let ids = connection.stamp_ids();
    let snapshot = export(state, port, id);
    if file.with_fd(|fd| Ok(restore(state, &snapshot, kernel::borrow(fd), ids))) != Ok(true) {
        return false;
    }
    state.stack.forget(id);
    totals::handed_off(reason);
    let mut attributes = state.remove(port, key);
    attributes.release_source_port();
    attributes.watches.mirror(libc::EPOLL_CTL_ADD, &file);
    state.candidates.receive_from_lane(attributes, reason);
    true
}

/// Hands off the chosen flows, those that the program has closed included.
pub(super) fn flows(locked: &mut Locked, reason: Reason, mut choose: impl FnMut(&Flow) -> bool) {
    let (state, port) = locked.parts();
    for key in (state.connections).keys_where(|it| choose(&state.stack.flow(it.id))) {
        let it = &state.connections[key];
        let is_private = it.attributes.file.born == state.placeholders.forks();
        if reason == Reason::Exit && is_private && state.stack.state(it.id).is_connecting() {
            // Nobody will use it again, and the kernel would only start another handshake.
            state.close(port, key).file.leave_to_kernel(reason);
        } else {
            connection(state, port, key, reason);
        }
    }
    port.flush(state);
    if state.lane.host.can_hand_off() {
        while some_orphans(state, port, &mut choose) {}
        state.spare.refill();
    }
}

/// Takes an orphan from the stack only once it has a socket. True if there are more to take.
fn some_orphans(state: &mut State, port: &Port, mut choose: impl FnMut(&Flow) -> bool) -> bool {
    let (mut sockets, mut is_cut_short) = (Vec::new(), false);
    let snapshots = state.stack.take_orphans(port.now, |flow| {
        // The snapshots of several might not fit in memory at once.
        let most = if heap::is_short() { 1 } else { ORPHANS_AT_ONCE };
        if is_cut_short || !choose(flow) {
            return false;
        }
        let socket = (sockets.len() < most).then(|| state.spare.socket(flow.local.is_ipv6()));
        let socket = socket.flatten();
        is_cut_short = socket.is_none();
        sockets.extend(socket);
        !is_cut_short
    });
    if is_cut_short && sockets.is_empty() {
        tracing::warn!("cannot open a socket to hand closed connections to the kernel");
        return false;
    }
    for (snapshot, socket) in snapshots.iter().zip(sockets) {
        // Or it would keep a restarted server from its port.
        let _ = sockopt::set_socket_reuseaddr(&socket, true);
        restore(state, snapshot, socket.as_fd(), None);
    }
    is_cut_short
}

/// Makes a kernel socket of the connection that has waited longest in a group's queue.
pub fn hand_off_unaccepted(
    locked: &mut Locked,
    group: u32,
    listener: &Attributes,
) -> Option<OwnedFd> {
    let (state, port) = locked.parts();
    let socket = tcp_socket(listener.v6, SocketFlags::CLOEXEC).ok()?;
    let id = state.accept(port, group)?;
    (state.connections).record(state.stack.flow(id), state.lane.interface.index);
    listener.options().replay(socket.as_raw_fd());
    let snapshot = export(state, port, id);
    if !restore(state, &snapshot, socket.as_fd(), None) {
        state.stack.abort(port.now, id);
        return None;
    }
    state.stack.forget(id);
    Some(socket)
}

fn export(state: &mut State, port: &mut Port, id: ConnectionId) -> Snapshot {
    // The kernel would not know that an acknowledgement is owed.
    state.stack.release_acks(port.now);
    port.flush(state);
    state.stack.export(port.now, id)
}

fn restore(
    state: &mut State,
    snapshot: &Snapshot,
    socket: BorrowedFd,
    ids: Option<StampIds>,
) -> bool {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    let (lane, flow) = (state.lane, snapshot.flow);
    let placement = Placement {
        interface: lane.interface.index,
    };
    let restore = || (lane.host.keeper).restore_with_ids(socket, snapshot, &placement, ids);
    let outcome = super::firewall::with_tracking(state, snapshot, restore);
    match &outcome {
        Ok(()) => {
            state.unmatched.note_handed_off(lane, flow);
            if state.flow_rules > 0 || state.arrivals.has(&flow) {
                lane.request_work();
            }
        }
        Err(error) if lane.host.privileges.net_admin && !HAS_WARNED.swap(true, Relaxed) => {
            tracing::warn!("cannot hand {flow} to the kernel: {error}");
        }
        Err(error) => tracing::debug!("cannot hand {flow} to the kernel: {error}"),
    }
    outcome.is_ok()
}
