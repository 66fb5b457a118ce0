//! Keeps the service thread in a program that confines itself, and confines that thread alike.
//!
//! `RLIMIT_NPROC` may forbid any new thread. So ours starts before the limit falls, and afterwards
//! changes its own privileges instead of being replaced.

use std::ffi::c_long;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySets, set_capabilities};

use super::{Open, Process, retire, verbs_privileges};
use crate::descriptors::ENTRIES;
use crate::sys::arch::syscall;
use crate::sys::objects::{self, Program};

/// The limit counts all of a user's threads. One below this is meant to forbid new ones.
const FEW_THREADS: u64 = 64;
const FEW_DESCRIPTORS: u64 = 8;

/// A change of privileges that the kernel applies only to the calling thread.
#[derive(Clone, Copy)]
pub struct PrivilegeChange(Change);

#[derive(Clone, Copy)]
enum Change {
    Call(c_long, [usize; 5]),
    Capabilities(CapabilitySets),
}

impl PrivilegeChange {
    /// # Safety
    /// The call must write no memory, and what it reads must stay valid while this value is used.
    pub unsafe fn call(number: c_long, arguments: [usize; 5]) -> Self {
        Self(Change::Call(number, arguments))
    }

    /// To the caller's capabilities. `capset` itself cannot be repeated, as it may name its thread.
    pub fn to_own_capabilities() -> Option<Self> {
        let sets = rustix::thread::capabilities(None).ok()?;
        Some(Self(Change::Capabilities(sets)))
    }

    /// Makes the change on the calling thread. False if the kernel refuses.
    pub(super) fn apply(self) -> bool {
        match self.0 {
            // SAFETY: the promise made to `call`.
            Change::Call(number, arguments) => unsafe { syscall(number, arguments).is_ok() },
            Change::Capabilities(sets) => set_capabilities(None, sets).is_ok(),
        }
    }
}

/// Gives the service thread a change that the caller has just made. If it cannot make that, a new
/// thread with the caller's privileges replaces it.
pub fn after_privilege_change(change: Option<PrivilegeChange>) {
    let process = Process::current().filter(|process| process.is_self());
    if let Some(engine) = process.and_then(Process::engine)
        && !change.is_some_and(|change| engine.service.repeat(engine, change))
        && retire::stop_service_thread()
    {
        retire::restart_service_thread();
    }
}

/// Warms a process that is about to lose the privileges for that, if it has put it off.
pub fn before_privilege_drop() {
    let Some(process) = Process::current().filter(|it| it.engine().is_none() && it.is_self())
    else {
        return;
    };
    let lineage = *process.lineage.lock();
    if (lineage.awaits_address && lineage.door.is_none())
        || verbs_privileges::must_open_before_drop(process)
    {
        process.warm();
    }
}

/// Warms a process that is about to set `RLIMIT_NPROC` to `limit`, if it may not be able to later.
/// A login sets a generous limit on its way to `exec`, and should not pay for that.
pub fn before_thread_limit(limit: u64) {
    let Some(process) = Process::get().filter(|it| it.engine().is_none() && it.is_self()) else {
        return;
    };
    // A sandbox, such as sshd's, forbids new descriptors first. It has no use for rings.
    if getrlimit(Resource::Nofile)
        .maximum
        .is_some_and(|most| most < FEW_DESCRIPTORS)
    {
        return;
    }
    let is_socket = |open: Open| !matches!(open, Open::Epoll(_));
    let has_socket =
        || (ENTRIES.iter()).any(|(fd, _)| process.table.hold(fd).is_some_and(is_socket));
    let may_open_one = || {
        let has_warm_ancestor = process.lineage.lock().host.is_some();
        has_warm_ancestor || matches!(objects::survey(), Program::Networked)
    };
    if (limit < FEW_THREADS && may_open_one()) || (limit != libc::RLIM_INFINITY && has_socket()) {
        process.warm();
    }
}
