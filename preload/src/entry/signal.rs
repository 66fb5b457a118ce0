//! Installing signal handlers, and cancelling threads.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libc::{SA_NODEFER, SA_RESETHAND, SA_RESTART, SIG_ERR, pthread_t, sighandler_t, siginfo_t};

use super::{fail, memory};
use crate::descriptors::Reason;
use crate::engine::{self, retire};
use crate::sys::call::aside;
use crate::sys::signals::{self, Disposition, bit};
use crate::sys::{cancel, kernel};

/// The signals for which `siginterrupt` has switched restarting off.
static INTERRUPTING: AtomicU64 = AtomicU64::new(0);

/// What the kernel calls in place of the program's handlers, and of fatal default actions.
pub(super) unsafe extern "C-unwind" fn wrapper(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: these are the kernel's own arguments.
    unsafe {
        match signals::classify(signal, info, context) {
            Disposition::Deferred | Disposition::Ignore => {}
            Disposition::Handle(handler) => handler(signal, info, context),
            Disposition::Fatal => {
                kernel::block_signals();
                if engine::has_warmed() {
                    signals::with_time_limit(retire::DYING, || _ = aside(retire::before_death));
                }
                signals::take_default_action(signal, info, context);
            }
        }
    }
}

/// If `SIGABRT` does not end the process, `abort` restores its default action past our hooks.
fn before_abort(_: usize) {
    let action = install(libc::SIGABRT, None);
    if engine::has_warmed() && action.is_some_and(|it| it.sa_sigaction != libc::SIG_DFL) {
        aside(|| retire::before_unseen_end(Reason::Exit));
    }
}

preludes! {
    abort, __assert_fail, __assert_perror_fail => before_abort;
}

fn blank() -> libc::sigaction {
    // SAFETY: zeroes are the default action, with no flags and an empty mask.
    unsafe { std::mem::zeroed() }
}

fn install(signal: c_int, new: Option<libc::sigaction>) -> Option<libc::sigaction> {
    signals::install(signal, new, wrapper, |new| {
        let mut old = blank();
        // SAFETY: both structures are valid.
        (unsafe { sigaction::real(signal, new.map_or(std::ptr::null(), |new| new), &mut old) } == 0)
            .then_some(old)
    })
}

fn install_simple(signal: c_int, handler: sighandler_t, flags: c_int) -> Option<sighandler_t> {
    if handler == SIG_ERR {
        return fail(libc::EINVAL).map(|_| SIG_ERR);
    }
    let mut action = blank();
    (action.sa_sigaction, action.sa_flags) = (handler, flags);
    if flags & SA_NODEFER == 0 {
        // SAFETY: the mask is valid, and a bad number is refused.
        unsafe { libc::sigaddset(&mut action.sa_mask, signal) };
    }
    Some(install(signal, Some(action)).map_or(SIG_ERR, |old| old.sa_sigaction))
}

fn install_bsd(signal: c_int, handler: sighandler_t) -> Option<sighandler_t> {
    install_simple(
        signal,
        handler,
        if INTERRUPTING.load(Relaxed) & bit(signal) == 0 {
            SA_RESTART
        } else {
            0
        },
    )
}

hooks! {
    fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int where true => {
        Some(install(signal, memory::read(new).ok()).map_or(-1, |previous| {
            let _ = memory::write(old, previous);
            0
        }))
    }
    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t where true => {
        install_bsd(signal, handler)
    }
    fn bsd_signal(signal: c_int, handler: sighandler_t) -> sighandler_t where true => {
        install_bsd(signal, handler)
    }
    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t where true => {
        install_simple(signal, handler, SA_RESETHAND | SA_NODEFER)
    }
    fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t where true => {
        install_simple(signal, handler, SA_RESETHAND | SA_NODEFER)
    }
    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t where true => {
        let before = install(signal, None);
        let previous = sigset::real(signal, handler);
        // libc has installed the bare handler, and may have found our wrapper.
        install(signal, install(signal, None));
        Some(before.filter(|_| previous != SIG_ERR && previous > 2).map_or(previous, |before| before.sa_sigaction))
    }
    fn siginterrupt(signal: c_int, interrupts: c_int) -> c_int where true => {
        Some(install(signal, None).and_then(|mut action| {
            if interrupts == 0 {
                INTERRUPTING.fetch_and(!bit(signal), Relaxed);
                action.sa_flags |= SA_RESTART;
            } else {
                INTERRUPTING.fetch_or(bit(signal), Relaxed);
                action.sa_flags &= !SA_RESTART;
            }
            install(signal, Some(action))
        }).map_or(-1, |_| 0))
    }
    fn kill(process: c_int, signal: c_int) -> c_int where engine::has_warmed() => {
        let result = kill::real(process, signal);
        if result == 0 && (process == 0 || process == kernel::process_id()) {
            signals::die_if_fatal(signal);
        }
        Some(result)
    }
    fn pthread_cancel(thread: pthread_t) -> c_int where true => {
        let result = pthread_cancel::real(thread);
        if engine::is_active() {
            aside(|| cancel::notify(thread));
        }
        Some(result)
    }
}
