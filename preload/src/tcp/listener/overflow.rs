//! Passes unaccepted connections to whichever holder of the listener accepts next.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Group, Registry, queues};
use crate::sys::{self, Instant, kernel};
use crate::tcp::Tcp;
use crate::tcp::attributes::Attributes;
use crate::tcp::lane::{TcpLane, hand_off_unaccepted};

/// How long the kernel divides the clients before the slices are tried again.
const BALANCED: Duration = Duration::from_secs(60);
/// A member that has left connections waiting, and has accepted none for this long, gives up its share.
const ABSENT: Duration = Duration::from_secs(1);

/// Saves the connections that wait on lanes which have closed.
pub(super) fn evacuate(group: &Group, tcp: &Tcp, registry: &Registry) {
    let is_stranded =
        |lane: &&TcpLane| lane.is_closed() && lane.lock_for_service().listener(group.key).is_some();
    for lane in tcp.all_lanes().filter(is_stranded) {
        if let Some((_, listener)) = registry.members(group.key).next() {
            pass_all(group, lane, &listener.attributes);
        }
        queues::close(group, lane);
    }
}

pub(super) fn pass_all(group: &Group, lane: &TcpLane, listener: &Attributes) {
    pass(
        group,
        lane,
        listener,
        Instant::from_nanos(u64::MAX),
        usize::MAX,
    );
}

/// Passes on at `most` so many connections that have waited since before `cutoff`. Gives how many
/// went, and whether any remain.
fn pass(
    group: &Group,
    lane: &TcpLane,
    listener: &Attributes,
    cutoff: Instant,
    most: usize,
) -> (usize, bool) {
    let mut passed = 0;
    loop {
        let mut locked = lane.lock_for_service();
        let oldest = (locked.listener(group.key)).and_then(|id| locked.stack.waiting_since(id));
        let Some(since) = oldest else {
            return (passed, false);
        };
        if since >= cutoff || passed == most || !lane.host.can_hand_off() || !group.share.has_room()
        {
            return (passed, true);
        }
        let Some(socket) = hand_off_unaccepted(&mut locked, group.key, listener) else {
            return (passed, true);
        };
        group.share.push(socket.as_fd());
        passed += 1;
    }
}

/// Passes the connections that this process leaves waiting to its siblings.
pub fn pass_on_unaccepted(tcp: &Tcp) {
    let mut registry = tcp.listeners.lock();
    let now = sys::now().as_nanos();
    for lane in (tcp.lanes()).filter(|lane| lane.needs_ticks.swap(false, Relaxed)) {
        for group in registry.groups().iter().filter(|it| it.has_siblings()) {
            let Some((_, listener)) = registry.members(group.key).next() else {
                continue;
            };
            let is_drained = || !kernel::is_ready(group.share.overflow(), libc::POLLIN);
            let away = Duration::from_nanos(now.saturating_sub(group.accepted_at.load(Relaxed)));
            let (wait, most) = group.habits.terms(away, is_drained);
            let cutoff = Instant::from_nanos(now.saturating_sub(wait.as_nanos() as u64));
            let (passed, remain) = pass(group, lane, &listener.attributes, cutoff, most);
            lane.needs_ticks.fetch_or(remain, Relaxed);
            if passed > 0 && group.habits.note_passed() {
                (group.share).balance_until(Instant::from_nanos(now) + BALANCED);
                group.reconcile(tcp, &mut registry);
            } else if passed > 0 && now > group.accepted_at.load(Relaxed) + ABSENT.as_nanos() as u64
            {
                group.is_member.store(false, Relaxed);
                group.reconcile(tcp, &mut registry);
            }
        }
    }
}
