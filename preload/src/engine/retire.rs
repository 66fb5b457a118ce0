//! Giving things to the kernel before the process goes where the library cannot follow.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Engine, Open, Process};
use crate::descriptors::{ENTRIES, Entry, Reason, totals};
use crate::lane::Lane;
use crate::sys::{self, kernel, signals, thread};
use crate::transport::{Delivery, Event, Usage};

/// Without hand-off: how long an ending process waits for its peers to take the last bytes.
const DRAIN: Duration = Duration::from_secs(5);
/// How long after that its other threads stay paused, for the process to be gone.
const LAST_MOMENTS: Duration = Duration::from_secs(1);
/// The longest that a fatal signal waits for us. It covers a keeper that does not answer.
pub const DYING: Duration = Duration::from_secs(20);

/// The current process, unless the caller is a child that merely shares its memory.
fn own_process() -> Option<&'static Process> {
    Process::current().filter(|process| process.is_self())
}

/// Hands off the sockets that are neither listeners nor on a lane.
pub(super) fn hand_off_unconnected(process: &Process, reason: Reason) {
    for (fd, _) in ENTRIES.iter().filter(|(_, entry)| *entry == Entry::Open) {
        process.table.inspect(fd, |open| {
            let socket = open.own_socket().filter(|socket| !socket.is_listener())?;
            let is_delivered = reason == Reason::Fork && socket.note_delivery(Delivery::Fork);
            Some(is_delivered || socket.hand_off(reason))
        });
    }
}

/// Ends offloading in this process.
pub(super) fn retire(process: &'static Process, reason: Reason) {
    let was_open = process.forbid();
    // Lanes outlast an earlier retirement, or the keeper, if their connections could not leave.
    let engine = process.engine();
    let Some(engine) = engine.filter(|engine| was_open || engine.lanes().next().is_some()) else {
        if reason != Reason::Exit {
            process.tell(Event::Retiring(reason));
        }
        return;
    };
    withdraw(engine, reason);
    if engine.lanes().next().is_none() && reason != Reason::Exit {
        engine.service.stop(engine);
        process.children.dismiss_all();
        engine.statistics.close(&reason);
        signals::unguard_defaults();
    }
}

fn withdraw(engine: &'static Engine, reason: Reason) {
    let (process, host) = (engine.process, engine.host);
    let can_hand_off = host.can_hand_off();
    // Connections go first: without their listeners, each would need a rule of its own.
    process.tell(Event::Evacuate(reason));
    hand_off_unconnected(process, reason);
    process.placeholders.stop();
    process.tell(Event::Retiring(reason));
    let is_ending = matches!(reason, Reason::Exit | Reason::Exec);
    let any_lane =
        |test: fn(Usage) -> bool| (engine.all_lanes()).any(|it| process.any_usage(it, test));
    let is_stuck = any_lane(|usage| usage.has_connections);
    if is_ending && (is_stuck || any_lane(|usage| usage.is_draining)) {
        if !close_and_drain(engine, reason, can_hand_off) && host.has_keeper() {
            // A reset of ours may miss the peer's number. The keeper's, as after a crash, does not.
            return;
        }
    } else if is_stuck && !can_hand_off {
        return host.end_news_watch();
    }
    (engine.all_lanes()).for_each(|lane| engine.close_lane(lane, reason));
    if !is_ending {
        let is_done =
            |lane: &&Lane| !process.any_usage(lane, |it| it.has_connections || it.is_draining);
        engine.all_lanes().filter(is_done).for_each(Lane::drop_ring);
    }
    host.keeper.leave();
}

/// Closes what could not be handed off, and waits until it is delivered. False if it was not.
fn close_and_drain(engine: &'static Engine, reason: Reason, can_hand_off: bool) -> bool {
    let process = engine.process;
    if reason == Reason::Exec {
        engine.service.stop(engine);
    }
    // On Linux the other threads would never see their connections close, and a `SIGPIPE` of theirs
    // would cut the wait short.
    let paused = thread::pause_others();
    process.tell(Event::Ending);
    process.tell(Event::Evacuate(reason));
    let is_draining = || (engine.lanes()).any(|lane| process.any_usage(lane, |it| it.is_draining));
    let deadline = sys::now() + DRAIN;
    let mut is_delivered = true;
    while !can_hand_off && is_delivered && is_draining() {
        is_delivered = sys::now() <= deadline;
        kernel::sleep(Duration::from_micros(200));
    }
    if !is_delivered {
        tracing::warn!(
            "ending with bytes that the peer has not acknowledged; CAP_NET_ADMIN would let the kernel deliver them"
        );
    }
    paused.linger(LAST_MOMENTS);
    is_delivered
}

pub fn before_exit() {
    if let Some(process) = own_process().filter(|process| process.engine().is_some()) {
        retire(process, Reason::Exit);
    }
}

/// Before a signal's default action ends the process.
pub fn before_death() {
    if own_process().is_some_and(|process| process.engine().is_some()) {
        // Without us, the other threads would be gone already. One might call `exit`.
        thread::pause_others().linger(DYING);
        before_exit();
    }
}

/// Before something that may end the process without passing our hooks, such as `daemon`.
pub fn before_unseen_end(reason: Reason) {
    if let Some(process) = own_process() {
        // Or a take-over that is under way would put a connection on a lane again.
        let lasting = if reason == Reason::Fork {
            Reason::Clone
        } else {
            reason
        };
        hand_off_unconnected(process, lasting);
        process.tell(Event::Evacuate(reason));
    }
}

/// Before a child is made that no fork handler sees, and that can ask us for nothing.
pub fn before_bare_fork() {
    if let Some(process) = own_process() {
        process.placeholders.stop();
        for (fd, _) in ENTRIES.iter() {
            (process.table).inspect(fd, |open| open.hand_off(process, Reason::Clone));
        }
    }
}

/// Before a sandbox, another network namespace, or an interface that bypasses libc.
pub fn before_leaving(reason: Reason) {
    let Some(process) = Process::get().filter(|process| process.is_self()) else {
        return;
    };
    process.local.policy.switch_off();
    process.local.evacuate(reason);
    process.stop_same_host_thread();
    retire(process, reason);
    totals::end_offload(reason);
    for (fd, _) in ENTRIES.iter() {
        match process.table.hold(fd) {
            Some(Open::Epoll(epoll)) => epoll.claim(),
            Some(Open::Socket(socket)) if socket.is_listener() => {}
            Some(open) => _ = open.hand_off(process, reason),
            None => {}
        }
    }
    if !(ENTRIES.iter()).any(|(_, entry)| matches!(entry, Entry::Connected(_))) {
        // From here on, no hook makes a system call that the program did not ask for.
        for (fd, _) in ENTRIES.iter() {
            process.table.detach(fd, |_| ());
        }
        signals::unguard_defaults();
        Process::set_current(None);
    }
}

/// Stops the service thread for a call that needs a single thread, or that changes a thread's
/// privileges. True if [`restart_service_thread`] is due.
pub fn stop_service_thread() -> bool {
    let engine = own_process().and_then(Process::engine);
    engine.is_some_and(|engine| engine.service.stop(engine))
}

/// The new thread has the caller's privileges.
pub fn restart_service_thread() {
    if let Some(engine) = Process::current().and_then(Process::engine)
        && let Err(error) = engine.service.start(engine)
    {
        tracing::warn!(
            "cannot restart the service thread, so connections go to the kernel: {error}"
        );
        before_leaving(Reason::Sandbox);
    }
}

/// The process must end with the program's last thread.
pub fn before_thread_exit() {
    if let Some(engine) = own_process().and_then(Process::engine)
        && kernel::thread_id() == kernel::process_id()
    {
        engine.service.has_lost_main_thread.store(true, Relaxed);
        engine.host.service.wake_soon();
    }
}
