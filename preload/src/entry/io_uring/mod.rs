//! io_uring, which reaches sockets without a call that we could serve.
//!
//! We read each request before the kernel does. The first that names a socket or epoll set of ours
//! ends offload for the process, since a program that uses a ring for one connection does so for
//! the next. So does a ring whose requests we might not see.

mod liburing;
mod mapped;
mod queue;

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::*};

use mapped::Parameters;
use queue::Queue;

use super::datagram::is_datagram;
use super::{is_claimed, memory, process};
use crate::calls::descriptors;
use crate::descriptors::{ENTRIES, Reason};
use crate::engine;
use crate::sys::call::aside;
use crate::sys::io_uring;
use crate::sys::settings::settings;

const SETUP_SQPOLL: u32 = 1 << 1;
/// Up to `IORING_SETUP_CQE_MIXED`. Later flags change how the kernel finds a request.
const KNOWN_SETUP_FLAGS: u32 = (1 << 19) - 1;
const ENTER_REGISTERED_RING: u32 = 1 << 4;

/// Set once everything has been given to the kernel.
static HAS_LEFT: AtomicBool = AtomicBool::new(false);

fn is_watching() -> bool {
    engine::is_active() && !HAS_LEFT.load(Acquire)
}

#[cold]
fn leave(cause: &'static str) {
    let reason = aside(|| Reason::IoUring.naming(cause));
    process::before_leaving(reason.unwrap_or(Reason::IoUring));
    HAS_LEFT.store(true, Release);
}

fn before_setup(flags: u32, through_liburing: bool) {
    if !is_watching() {
        return;
    }
    io_uring::expect();
    let blind_spot = aside(|| {
        if flags & SETUP_SQPOLL != 0 && !settings().trust_io_uring {
            Some("SQPOLL; see WARMWIRE_TRUST_IO_URING")
        } else if flags & !KNOWN_SETUP_FLAGS != 0 {
            Some("a setup flag that the library does not know")
        } else if !engine::could_hand_off() {
            Some("without CAP_NET_ADMIN")
        } else {
            io_uring::find_blind_spot(through_liburing)
        }
    });
    if let Some(cause) = blind_spot.flatten() {
        leave(cause);
    }
}

/// Makes an `io_uring_setup` call, whose result is negative if it fails.
pub(super) unsafe fn setup(
    parameters: usize,
    through_liburing: bool,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: see the hooks.
    let read = || unsafe { memory::read(parameters as *const Parameters) };
    if let Ok(wanted) = read() {
        before_setup(wanted.flags, through_liburing);
    }
    let fd = real();
    if let (0.., true, Ok(granted)) = (fd, is_watching(), read()) {
        aside(|| mapped::note_unmapped(fd, granted));
    }
    fd
}

/// Before `io_uring_enter`.
pub(super) unsafe fn before_enter(fd: c_int, to_submit: u32, flags: u32) {
    if to_submit == 0 || !is_watching() || !ENTRIES.is_used() {
        return;
    }
    let queue = (flags & ENTER_REGISTERED_RING == 0).then(|| aside(|| mapped::find(fd)));
    match queue.flatten().flatten() {
        // SAFETY: a program that submits has the queue mapped.
        Some(queue) => unsafe { review(&queue, queue.published()) },
        None => leave("a ring whose requests the library cannot find"),
    }
}

/// Looks at the requests in these slots, which the kernel has yet to see.
unsafe fn review(queue: &Queue, mut slots: impl Iterator<Item = u32>) {
    // SAFETY: see the hooks.
    if slots.any(|slot| unsafe { queue.request(slot).may_name(stays_ours) }) {
        leave("a request on a socket or epoll set");
    }
}

/// Before `io_uring_register`.
pub(super) unsafe fn before_register(fd: c_int, operation: u32, argument: usize, count: u32) {
    const USE_REGISTERED_RING: u32 = 1 << 31;
    const FILES: u32 = 2;
    const FILES_UPDATE: u32 = 6;
    const FILES2: u32 = 13;
    const FILES_UPDATE2: u32 = 14;
    const RESIZE_RINGS: u32 = 33;
    /// `IORING_REGISTER_QUERY`.
    const LAST_KNOWN: u32 = 35;
    // SAFETY: see the hooks. Each structure has at least as many words as are read of it.
    unsafe {
        let word = |index| memory::read((argument as *const usize).wrapping_add(index));
        let word = |index| word(index).unwrap_or(0);
        match operation & !USE_REGISTERED_RING {
            FILES => before_registering(argument, count),
            FILES_UPDATE => before_registering(word(1), count),
            FILES2 => before_registering(word(2), word(0) as u32),
            FILES_UPDATE2 => before_registering(word(1), word(3) as u32),
            RESIZE_RINGS if operation == RESIZE_RINGS => _ = aside(|| mapped::forget(fd)),
            known if known <= LAST_KNOWN && known != RESIZE_RINGS => {}
            _ if is_watching() => leave("a registration that the library does not know"),
            _ => {}
        }
    }
}

/// Later requests name a registered file by its index, so it has to be the kernel's by then.
unsafe fn before_registering(files: usize, count: u32) {
    // SAFETY: see the hooks.
    let files = unsafe { memory::array(files as *const c_int, count as usize) };
    if is_watching() && files.unwrap_or_default().iter().any(|&fd| stays_ours(fd)) {
        leave("a registered socket or epoll set");
    }
}

/// Whether a request on `fd` ends offload. A UDP socket goes to the kernel alone.
fn stays_ours(fd: c_int) -> bool {
    if is_datagram(fd) {
        aside(|| descriptors::hand_off(fd, Reason::IoUring));
    }
    is_claimed(fd)
}
