//! Whether every io_uring request of the program will pass one of our hooks.
//!
//! Requests lie in memory that the program shares with the kernel. We can read them when it calls
//! liburing's shared library or `syscall()`, but not if it enters the kernel by itself.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::arch;
use super::objects::{self, Object};
use super::settings::settings;

/// liburing's functions that submit. Each is hooked.
const SUBMITTING: [&[u8]; 8] = [
    b"io_uring_enter",
    b"io_uring_enter2",
    b"io_uring_submit",
    b"io_uring_submit_and_get_events",
    b"io_uring_submit_and_wait",
    b"io_uring_submit_and_wait_min_timeout",
    b"io_uring_submit_and_wait_reg",
    b"io_uring_submit_and_wait_timeout",
];

const OWN_CALLS: &str = "without libc or liburing.so; see WARMWIRE_TRUST_IO_URING";

static IS_EXPECTED: AtomicBool = AtomicBool::new(false);

/// Whether the process has a ring, or has loaded liburing.
pub fn is_expected() -> bool {
    IS_EXPECTED.load(Relaxed)
}

pub fn expect() {
    IS_EXPECTED.store(true, Relaxed);
}

pub(super) fn is_liburing(object: &Object) -> bool {
    object.file_name().starts_with(b"liburing")
}

fn enters_by_itself(object: &Object) -> bool {
    let enters = |code| arch::has_system_call(code, libc::SYS_io_uring_enter as u32);
    !settings().trust_io_uring && object.code().any(enters)
}

/// Whether the executable could set a ring up and use it unseen, as with liburing linked statically.
pub fn is_built_in() -> bool {
    static FOUND: OnceLock<bool> = OnceLock::new();
    *FOUND.get_or_init(|| {
        let mut found = false;
        objects::each(|it| found |= it.file_name().is_empty() && enters_by_itself(&it));
        found
    })
}

/// Why we might miss requests on a ring that is being set up, through liburing or not.
pub fn find_blind_spot(through_liburing: bool) -> Option<&'static str> {
    /// How many objects had been loaded when we last found none. Reading their code is slow.
    static CLEAR_AT: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
    let clear_at = &CLEAR_AT[usize::from(through_liburing)];
    let (mut loaded, mut found, mut imports_submit) = (0, None, false);
    objects::each(|object| {
        loaded = object.loaded_so_far();
        if loaded == clear_at.load(Relaxed) || found.is_some() || object.is_ours() {
            return;
        }
        if is_liburing(&object) {
            // Its `struct io_uring` has another layout.
            found = (object.file_name().starts_with(b"liburing.so.1")).then_some("liburing 0.x");
            return;
        }
        let mut may_have_a_ring = false;
        for name in object.imports().map(|name| name.to_bytes()) {
            may_have_a_ring |= name.starts_with(b"io_uring_") || name == b"syscall";
            if SUBMITTING.contains(&name) {
                imports_submit = true;
            } else if name.starts_with(b"io_uring_submit") {
                found = Some("a function of liburing that the library does not know");
            }
        }
        if may_have_a_ring && enters_by_itself(&object) {
            found = Some(OWN_CALLS);
        }
    });
    let is_vouched_for = loaded == clear_at.load(Relaxed) || settings().trust_io_uring;
    if through_liburing && !imports_submit && !is_vouched_for {
        found = found.or(Some(OWN_CALLS));
    }
    if found.is_none() {
        clear_at.store(loaded, Relaxed);
    }
    found
}
