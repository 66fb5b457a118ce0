//! `exec`, which may fail. The kernel is given everything first, in such a way that it can be taken back.

use super::{Engine, Process, retire, spawn};
use crate::descriptors::Reason;
use crate::lane::Lane;
use crate::sys::thread;
use crate::transport::{Delivery, Event};

/// What the `exec` calls under way have set aside.
#[derive(Default)]
pub(super) struct Suspension {
    calls: u32,
    /// `None` if there is nothing to resume.
    lanes: Option<Vec<&'static Lane>>,
}

/// True if [`after_failure`] is due.
pub fn before() -> bool {
    let Some(process) = Process::current().filter(|process| process.is_self()) else {
        spawn::hand_off_inheritable(Delivery::Spawn);
        return false;
    };
    process.finish_warming();
    thread::current().begin_spawn();
    spawn::hand_off_inheritable(Delivery::Exec);
    process.local.before_end(Reason::Exec);
    let mut suspension = process.suspension.lock();
    suspension.calls += 1;
    if let Some(engine) = process.engine().filter(|_| suspension.lanes.is_none()) {
        suspension.lanes = suspend(engine);
        if suspension.lanes.is_none() {
            drop(suspension);
            retire::retire(process, Reason::Exec);
        }
    }
    true
}

/// Gives the lanes that it has closed, or `None` if something could not go to the kernel.
fn suspend(engine: &'static Engine) -> Option<Vec<&'static Lane>> {
    let (process, host) = (engine.process, engine.host);
    let _no_new_lane = engine.opening.lock();
    if !host.can_hand_off() || !host.set_open(false) {
        return None;
    }
    // Connections go first: without their listeners, each would need a rule of its own.
    process.tell(Event::Evacuate(Reason::FailedExec));
    process.tell(Event::Suspending);
    let lanes: Vec<_> = engine.lanes().collect();
    let is_stuck =
        |lane: &&Lane| process.any_usage(lane, |it| it.has_connections || it.is_draining);
    if lanes.iter().any(is_stuck) {
        return None;
    }
    (lanes.iter()).for_each(|lane| engine.close_lane(lane, Reason::FailedExec));
    host.keeper.may_vanish(true);
    Some(lanes)
}

pub fn after_failure() {
    thread::current().end_spawn();
    let Some(process) = Process::current() else {
        return;
    };
    let mut suspension = process.suspension.lock();
    // A signal handler may have forked meanwhile.
    suspension.calls = suspension.calls.saturating_sub(1);
    let is_last = suspension.calls == 0;
    let lanes = suspension.lanes.take_if(|_| is_last);
    let (Some(engine), Some(lanes)) = (process.engine(), lanes) else {
        return;
    };
    let _not_retiring = process.lineage.lock();
    if !process.is_forbidden() && engine.host.has_keeper() {
        engine.host.keeper.may_vanish(false);
        lanes.into_iter().for_each(Lane::reopen);
        engine.host.set_open(true);
        process.tell(Event::Resumed);
        engine.host.review_everything();
        thread::wake_all();
    }
}
