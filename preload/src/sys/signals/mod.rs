//! Keeps the program's signal handlers from running inside the library, and gives the library a
//! moment before a signal ends the process.
//!
//! The kernel calls one wrapper in place of every handler, and of every default action that ends
//! the process. `sigaction` hides that from the program.

mod actions;
mod deferred;
mod wait_mask;

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use actions::{
    KernelAction, guard_defaults, hide_wrapper, install, set_wrapper, unguard_defaults,
};
pub use deferred::Deferred;
use libc::{siginfo_t, ucontext_t};
pub use wait_mask::WaitMask;

use super::arch::syscall;
use super::{kernel, thread};

pub type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// These cannot wait unless another process sent them: returning from the handler would repeat the fault.
const FAULTS: u64 = bit(libc::SIGSEGV)
    | bit(libc::SIGBUS)
    | bit(libc::SIGFPE)
    | bit(libc::SIGILL)
    | bit(libc::SIGTRAP)
    | bit(libc::SIGSYS)
    | bit(libc::SIGABRT);

/// A signal's bit in a mask.
pub const fn bit(signal: c_int) -> u64 {
    1u64.wrapping_shl((signal as u32).wrapping_sub(1))
}

/// What the wrapper is to do with a signal.
pub enum Disposition {
    /// Nothing now: it comes again when the thread leaves the library.
    Deferred,
    Handle(Handler),
    /// Its default action ends the process.
    Fatal,
    Ignore,
}

/// # Safety
/// The arguments must be those that the wrapper was called with.
pub unsafe fn classify(signal: c_int, info: *mut siginfo_t, context: *mut c_void) -> Disposition {
    if let Some(thread) = thread::known() {
        // SAFETY: the caller's promise. A signal with such a code was sent, and names its sender.
        let is_sent =
            || unsafe { (*info).si_code <= 0 && (*info).si_pid() != kernel::process_id() };
        if thread.presence.is_inside() && (bit(signal) & FAULTS == 0 || is_sent()) {
            // SAFETY: the caller's promise.
            unsafe { thread.deferred.defer(info, context.cast()) };
            thread.waker.wake();
            return Disposition::Deferred;
        }
        if actions::flags(signal) & libc::SA_ONSTACK != 0 || actions::is_default(signal) {
            thread.known_stack.store(0, Relaxed);
        }
    }
    actions::take(signal)
}

/// Has the kernel take a signal's default action once the wrapper returns, so that the exit status
/// and a core dump show the original signal and registers.
///
/// # Safety
/// As for [`classify`].
pub unsafe fn take_default_action(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    kernel::block_signals();
    actions::exchange(signal, Some(&KernelAction::default()));
    // SAFETY: the caller's promise.
    unsafe {
        // After `sigsuspend`, the mask that comes back may block it.
        *mask_in(context.cast()) &= !bit(signal);
        if !send_to_self(signal, info) {
            let _ = syscall(
                libc::SYS_kill,
                [kernel::process_id(), signal].map(|n| n as usize),
            );
        }
    }
}

/// Runs the last `work` before a death. If that hangs, the kernel sends `SIGKILL` after `limit`.
pub fn with_time_limit(limit: Duration, work: impl FnOnce()) {
    // SAFETY: zeroes are a valid `sigevent`, and the calls get the structures that they expect.
    let timer = unsafe {
        let (mut event, mut timer) = (std::mem::zeroed::<libc::sigevent>(), 0 as c_int);
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
        let clock = libc::CLOCK_MONOTONIC as usize;
        let arguments = [clock, &raw const event as usize, &raw mut timer as usize];
        syscall(libc::SYS_timer_create, arguments).map(|_| {
            let schedule = [Duration::ZERO, limit].map(kernel::timespec);
            let arguments = [timer as usize, 0, &raw const schedule as usize];
            let _ = syscall(libc::SYS_timer_settime, arguments);
            timer as usize
        })
    };
    work();
    // A core dump may take longer.
    // SAFETY: it takes no pointer.
    let _ = timer.and_then(|timer| unsafe { syscall(libc::SYS_timer_delete, [timer]) });
}

/// After the process has sent itself `signal`. Without our guard, a fatal one would have ended it
/// within that call, whichever thread the kernel chose; so the caller takes it too.
pub fn die_if_fatal(signal: c_int) {
    if actions::is_guarded_default(signal) {
        let mask = kernel::block_signals();
        if mask & bit(signal) == 0 {
            kernel::signal_thread(kernel::thread_id(), signal);
        }
        kernel::set_signal_mask(mask);
    }
}

/// The mask that the thread gets when the handler returns.
///
/// # Safety
/// `context` must be valid.
unsafe fn mask_in(context: *mut ucontext_t) -> *mut u64 {
    // SAFETY: the caller's promise.
    unsafe { (&raw mut (*context).uc_sigmask).cast() }
}

/// Fails only if the queue of real-time signals is full.
fn send_to_self(signal: c_int, info: *const siginfo_t) -> bool {
    let [process, thread, signal] =
        [kernel::process_id(), kernel::thread_id(), signal].map(|n| n as usize);
    let arguments = [process, thread, signal, info as usize];
    // SAFETY: the kernel only reads `info`.
    unsafe { syscall(libc::SYS_rt_tgsigqueueinfo, arguments).is_ok() }
}
