//! The actions that the program has set, where the kernel has our wrapper instead.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering::*};

use libc::*;

use super::{Disposition, FAULTS, Handler, bit};
use crate::sys::arch::{signal_return, syscall};
use crate::sys::{kernel, thread};

const SA_RESTORER: c_int = 0x0400_0000;
/// The flags in which the kernel's action may differ from the program's.
const OUR_FLAGS: c_int = SA_SIGINFO | SA_RESETHAND | SA_ONSTACK | SA_RESTORER;

/// The signals whose default action ends the process, and that can be caught.
const FATAL: u64 = !(bit(SIGKILL)
    | bit(SIGSTOP)
    | bit(SIGTSTP)
    | bit(SIGTTIN)
    | bit(SIGTTOU)
    | bit(SIGCONT)
    | bit(SIGCHLD)
    | bit(SIGURG)
    | bit(SIGWINCH)
    | kernel::GLIBC_SIGNALS);

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct KernelAction {
    pub handler: usize,
    pub flags: u64,
    restorer: usize,
    pub mask: u64,
}

struct Action {
    handler: AtomicUsize,
    flags: AtomicI32,
}

/// Like the kernel's own table, it is the same in a forked child.
struct Actions {
    by_signal: [Action; 65],
    /// The signals whose default action goes through the wrapper.
    guarded: AtomicU64,
    wrapper: AtomicUsize,
}

static ACTIONS: Actions = Actions {
    by_signal: [const {
        Action {
            handler: AtomicUsize::new(SIG_DFL),
            flags: AtomicI32::new(0),
        }
    }; 65],
    guarded: AtomicU64::new(0),
    wrapper: AtomicUsize::new(0),
};

pub(super) fn flags(signal: c_int) -> c_int {
    ACTIONS.by_signal[signal as usize].flags.load(Relaxed)
}

pub(super) fn is_default(signal: c_int) -> bool {
    ACTIONS.by_signal[signal as usize].handler.load(Acquire) == SIG_DFL
}

pub(super) fn is_guarded_default(signal: c_int) -> bool {
    (1..=64).contains(&signal)
        && is_guarded(signal)
        && is_default(signal)
        && exchange(signal, None).is_some_and(|it| it.handler == ACTIONS.wrapper.load(Relaxed))
}

fn is_guarded(signal: c_int) -> bool {
    ACTIONS.guarded.load(Relaxed) & bit(signal) != 0
}

/// Gives the kernel's action, after which `new` takes its place.
pub(super) fn exchange(signal: c_int, new: Option<&KernelAction>) -> Option<KernelAction> {
    let mut old = KernelAction::default();
    let new = new.map_or(0, |new| ptr::from_ref(new) as usize);
    // SAFETY: both structures are the kernel's, with a mask of eight bytes.
    unsafe {
        syscall(
            SYS_rt_sigaction,
            [signal as usize, new, &raw mut old as usize, 8],
        )
        .ok()?
    };
    Some(old)
}

/// The program's action for a signal that has arrived. We apply `SA_RESETHAND` ourselves, so that
/// the default action that follows is guarded too.
pub(super) fn take(signal: c_int) -> Disposition {
    let action = &ACTIONS.by_signal[signal as usize];
    let resets = flags(signal) & SA_RESETHAND != 0 && !thread::is_vfork_child();
    let handler = match resets {
        true => action.handler.swap(SIG_DFL, AcqRel),
        false => action.handler.load(Acquire),
    };
    if resets && !is_guarded(signal) {
        unwrap_default(signal);
    }
    match handler {
        SIG_DFL if FATAL & bit(signal) != 0 => Disposition::Fatal,
        SIG_DFL | SIG_IGN => Disposition::Ignore,
        // SAFETY: the program installed it as a handler. One that takes a single argument ignores
        // the other two.
        _ => Disposition::Handle(unsafe { std::mem::transmute::<usize, Handler>(handler) }),
    }
}

/// Installs `new` through `real`, which takes an action and gives the old one, and hides `wrapper`.
pub fn install(
    signal: c_int,
    mut new: Option<sigaction>,
    wrapper: Handler,
    real: impl FnOnce(Option<&sigaction>) -> Option<sigaction>,
) -> Option<sigaction> {
    set_wrapper(wrapper);
    let Some(action) = ACTIONS.by_signal.get(signal as usize) else {
        return real(new.as_ref());
    };
    let (handler, flags) = (action.handler.load(Acquire), action.flags.load(Relaxed));
    let mut unwrapped = None;
    // A `vfork` child shares our table, but not the kernel's.
    if let Some(new) = new.as_mut().filter(|_| !thread::is_vfork_child()) {
        let is_default = new.sa_sigaction == SIG_DFL;
        if new.sa_sigaction != SIG_IGN && (!is_default || is_guarded(signal)) {
            // A call that we do not hook may have shown the wrapper to the program.
            if new.sa_sigaction != wrapper as usize {
                action.flags.store(new.sa_flags | SA_RESTORER, Relaxed);
                action.handler.store(new.sa_sigaction, Release);
            }
            new.sa_sigaction = wrapper as usize;
            new.sa_flags = wrapper_flags(new.sa_flags, is_default);
        } else {
            unwrapped = Some(new.sa_sigaction);
        }
    }
    let mut old = real(new.as_ref())?;
    if let Some(handler) = unwrapped {
        action.handler.store(handler, Release);
    }
    if old.sa_sigaction == wrapper as usize {
        old.sa_sigaction = handler;
        old.sa_flags = old.sa_flags & !OUR_FLAGS | flags & OUR_FLAGS;
        old.sa_restorer = old.sa_restorer.filter(|_| flags & SA_RESTORER != 0);
    }
    Some(old)
}

/// Turns the kernel's action into the one that the program set.
pub fn hide_wrapper(signal: c_int, old: &mut KernelAction) {
    if let Some(action) = ACTIONS.by_signal.get(signal as usize)
        && old.handler != SIG_DFL
        && old.handler == ACTIONS.wrapper.load(Relaxed)
    {
        let flags = action.flags.load(Relaxed);
        old.handler = action.handler.load(Acquire);
        old.flags = u64::from((old.flags as c_int & !OUR_FLAGS | flags & OUR_FLAGS) as u32);
        if flags & SA_RESTORER == 0 {
            old.restorer = 0;
        }
    }
}

/// A guard runs on the alternate stack, if there is one, because the usual one may have overflowed.
fn wrapper_flags(flags: c_int, is_default: bool) -> c_int {
    flags & !SA_RESETHAND | SA_SIGINFO | if is_default { SA_ONSTACK } else { 0 }
}

/// Names the function that [`guard_defaults`] installs.
pub fn set_wrapper(wrapper: Handler) {
    ACTIONS.wrapper.store(wrapper as usize, Relaxed);
}

/// Has the wrapper called before any default action ends the process.
pub fn guard_defaults() {
    // The kernel drops the signals for process 1 that it has no handler for, other than faults.
    let guarded = match kernel::process_id() {
        1 => FAULTS & !bit(SIGABRT),
        _ => FATAL,
    };
    let added = guarded & !ACTIONS.guarded.fetch_or(guarded, Relaxed);
    for signal in (1..=64).filter(|&signal| added & bit(signal) != 0) {
        let Some(old) = exchange(signal, None).filter(|old| old.handler == SIG_DFL) else {
            continue;
        };
        let action = &ACTIONS.by_signal[signal as usize];
        // Another thread may be installing a handler.
        let unless_handled = |handler| (handler <= SIG_IGN).then_some(SIG_DFL);
        if (action.handler.fetch_update(AcqRel, Acquire, unless_handled)).is_err() {
            continue;
        }
        action.flags.store(old.flags as c_int, Relaxed);
        let guard = KernelAction {
            handler: ACTIONS.wrapper.load(Relaxed),
            flags: u64::from((wrapper_flags(old.flags as c_int, true) | SA_RESTORER) as u32),
            restorer: signal_return as *const () as usize,
            mask: old.mask,
        };
        // Another thread may have installed a handler meanwhile.
        if let Some(theirs) = exchange(signal, Some(&guard)).filter(|it| it.handler != SIG_DFL) {
            exchange(signal, Some(&theirs));
        }
    }
}

/// Undoes [`guard_defaults`].
pub fn unguard_defaults() {
    let guarded = ACTIONS.guarded.swap(0, Relaxed);
    (1..=64)
        .filter(|&signal| guarded & bit(signal) != 0 && is_default(signal))
        .for_each(unwrap_default);
}

/// Gives the kernel the default action that the program believes to be in place.
fn unwrap_default(signal: c_int) {
    let wrapper = ACTIONS.wrapper.load(Relaxed);
    if let Some(mut action) = exchange(signal, None).filter(|it| it.handler == wrapper) {
        hide_wrapper(signal, &mut action);
        exchange(signal, Some(&action));
    }
}
