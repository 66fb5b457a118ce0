//! `pthread_cancel`, for threads that wait in our code instead of in a libc cancellation point.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::*};

use super::thread;

const ENABLED: c_int = 0;
const DISABLED: c_int = 1;

unsafe extern "C-unwind" {
    fn pthread_testcancel();
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Most programs never cancel a thread, and need not pay for the test.
static IN_USE: AtomicBool = AtomicBool::new(false);

/// Ends the wait of a thread that has just been cancelled.
pub fn notify(target: libc::pthread_t) {
    IN_USE.store(true, SeqCst);
    for thread in thread::all().filter(|thread| thread.is(target)) {
        thread.is_cancelled.store(true, SeqCst);
        thread.wake();
    }
}

/// A cancellation point. It unwinds, so the caller must hold nothing that needs dropping.
#[inline(always)]
pub fn test() {
    if branches::unlikely(IN_USE.load(Relaxed)) {
        // SAFETY: the frames between here and the program are `C-unwind` and own nothing.
        unsafe { pthread_testcancel() }
    }
}

/// Whether a cancellation is waiting for this thread to leave the library.
#[inline]
pub fn is_due() -> bool {
    IN_USE.load(SeqCst) && is_due_slowly()
}

#[cold]
fn is_due_slowly() -> bool {
    let state = swap_state(DISABLED);
    swap_state(state);
    state == ENABLED && thread::current().is_cancelled.swap(false, SeqCst)
}

/// Runs code that may reach one of libc's cancellation points, such as the verbs library.
pub fn shielded<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(c_int);
    impl Drop for Restore {
        fn drop(&mut self) {
            swap_state(self.0);
        }
    }
    let _restore = Restore(swap_state(DISABLED));
    body()
}

fn swap_state(state: c_int) -> c_int {
    let mut old = ENABLED;
    // SAFETY: `old` is valid. With deferred cancellation, the only kind under which socket calls
    // are allowed, this never unwinds.
    unsafe { pthread_setcancelstate(state, &mut old) };
    old
}
