//! Keeps a program on `verbs` when it drops `CAP_NET_RAW`, which each queue pair and rule needs.

use std::sync::atomic::Ordering::Relaxed;

use warmwire_ring::Backend;

use super::interfaces::{Opening, may_open_rings};
use super::{Engine, Open, Process};
use crate::descriptors::{ENTRIES, Reason};
use crate::lane::Lane;
use crate::sys::settings::settings;

impl Engine {
    /// A server may drop its privileges before it listens. A verbs lane then gets rules only through
    /// the keeper. One that cannot, if still unused, makes way for one on `packet`.
    pub fn before_listen(&'static self) {
        let is_powerless = |lane: &&Lane| {
            lane.capabilities.backend == Backend::Verbs
                && !lane.delegates_rules
                && !may_open_rings()
                && !(self.process).any_usage(lane, |it| it.has_listeners || it.has_connections)
        };
        for lane in self.lanes().filter(is_powerless).collect::<Vec<_>>() {
            match self.open_lane(&lane.interface, Opening::SPARE) {
                Ok(()) => self.close_lane(lane, Reason::Steering),
                Err(obstacle) => tracing::info!("cannot replace a verbs lane: {obstacle}"),
            }
        }
    }
}

/// Whether a forked child that is about to lose the right to open lanes on `verbs` should open them
/// now. That is slow, so it is done only for a child that has a listener, or if `verbs` was named.
pub(super) fn must_open_before_drop(process: &Process) -> bool {
    let ancestor = process.lineage.lock().host;
    let is_listener = |open: &Open| matches!(open, Open::Socket(socket) if socket.is_listener());
    let has_listener = || {
        (ENTRIES.iter()).any(|(fd, _)| process.table.hold(fd).is_some_and(|it| is_listener(&it)))
    };
    ancestor.is_some_and(|host| host.has_used_verbs.load(Relaxed))
        && (settings().backend == Some(Backend::Verbs) || has_listener())
        && may_open_rings()
        // It may have changed its root directory first.
        && rustix::fs::stat(c"/dev/infiniband").is_ok()
}

/// Whether the user must be told that a lane is not on `verbs`. A library that stands in for
/// libibverbs never serves a process without privileges, so there it takes `WARMWIRE_REQUIRE` too.
pub(super) fn insists_on_verbs() -> bool {
    let settings = settings();
    settings.backend == Some(Backend::Verbs)
        && (settings.require || settings.verbs_library.is_none())
}
