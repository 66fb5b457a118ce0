//! The effective user, without a system call each time.

use std::sync::atomic::{AtomicU64, Ordering::*};

use rustix::process::{Uid, geteuid};

/// The low half is the user.
const IS_KNOWN: u64 = 1 << 32;
const IS_UNTRACKED: u64 = 1 << 33;
/// The bits from here on count changes, so that an answer from before one is never stored after it.
const CHANGE: u64 = 1 << 34;

static STATE: AtomicU64 = AtomicU64::new(0);

#[inline]
pub fn effective() -> Uid {
    let state = STATE.load(Acquire);
    if state & (IS_KNOWN | IS_UNTRACKED) == IS_KNOWN {
        return Uid::from_raw(state as u32);
    }
    let user = geteuid();
    let known = state | IS_KNOWN | u64::from(user.as_raw());
    if state & IS_UNTRACKED == 0 {
        let _ = STATE.compare_exchange(state, known, AcqRel, Relaxed);
    }
    user
}

/// Comes after a call that may have changed the user of all threads.
pub fn note_change() {
    let forget = |state: u64| Some((state & !(IS_UNTRACKED - 1)).wrapping_add(CHANGE));
    let _ = STATE.fetch_update(AcqRel, Acquire, forget);
}

/// Comes before a call after which threads may differ, or the user may change unseen.
pub fn stop_tracking() {
    STATE.fetch_or(IS_UNTRACKED, AcqRel);
}
