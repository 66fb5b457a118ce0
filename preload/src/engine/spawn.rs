//! Starting another program, which gets every descriptor that is not close-on-exec.
//!
//! While a spawn is under way, the child may copy the descriptor table at any moment. So a socket is
//! then handed off before it gains or loses an inheritable number.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, Ordering::*};
use std::time::Duration;

use super::{Open, Process};
use crate::descriptors::{Description, ENTRIES};
use crate::sys::sync::Arc;
use crate::sys::{self, kernel, thread};
use crate::transport::Delivery;

/// The longest that a `vfork` child waits for its parent's service thread.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A `vfork` child's request that its parent hand off some sockets.
pub(super) struct Request {
    /// Each of the child's numbers, with the identity of the file that it has there.
    files: Vec<(RawFd, (u64, u64))>,
    is_done: AtomicU32,
}

/// Before `posix_spawn` and its kin, whose child we do not see.
pub fn begin() {
    thread::current().begin_spawn();
    hand_off_inheritable(Delivery::Spawn);
}

/// Hands off the sockets that would survive an exec by the caller.
pub fn hand_off_inheritable(delivery: Delivery) {
    let Some(process) = Process::current() else {
        return;
    };
    let claimed = ENTRIES.iter().filter(|(_, entry)| entry.is_claimed());
    let fds = claimed.map(|(fd, _)| fd);
    let inheritable = fds.filter(|&fd| kernel::is_inheritable(fd));
    if process.is_self() {
        for fd in inheritable {
            (process.table).inspect(fd, |open| open.deliver(process, delivery));
        }
    } else {
        hand_off_for_vfork_child(process, inheritable);
    }
}

/// Has the parent hand off the sockets behind a `vfork` child's numbers.
///
/// The child must not do that itself. The descriptor table describes the parent's numbers, and the
/// library's own descriptors may have changed since the child got its copies.
pub fn hand_off_for_vfork_child(process: &Process, fds: impl Iterator<Item = RawFd>) {
    let files = fds.filter_map(|fd| Some((fd, kernel::identity(fd)?)));
    let request = Arc::new(Request {
        files: files.collect(),
        is_done: AtomicU32::new(0),
    });
    if request.files.is_empty() {
        return;
    }
    if let Some(engine) = process.engine().filter(|it| it.service.is_running()) {
        engine.service.requests.lock().push(Arc::clone(&request));
        engine.host.service.wake_now();
    } else if process.local.has_thread.load(Acquire) {
        process.same_host.requests.lock().push(Arc::clone(&request));
        process.local.alarm.signal();
    } else {
        // There are no lanes, so no socket's state is tied to the parent's own descriptors.
        return request.serve(process);
    }
    let deadline = sys::now() + TIMEOUT;
    while request.is_done.load(Acquire) == 0 && sys::now() < deadline {
        thread::current().idle(|| kernel::futex_wait(&request.is_done, 0, Some(TIMEOUT)));
    }
}

impl Request {
    pub fn serve(&self, process: &Process) {
        for &(fd, identity) in &self.files {
            let hand_off = |open: &Open| {
                if open.file().with_fd(|fd| Ok(kernel::identity(fd))) == Ok(Some(identity)) {
                    open.deliver(process, Delivery::Spawn);
                }
            };
            process.table.inspect(fd, hand_off);
        }
        self.is_done.store(1, Release);
        kernel::futex_wake(&self.is_done);
    }
}
