//! The signals that found their thread inside the library, and wait for it to leave.
//!
//! Further signals are blocked meanwhile, and so keep their order in the kernel's queue. There is
//! more than one only if the kernel started several handlers at once, each on top of the last.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_long};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

use libc::{siginfo_t, ucontext_t};

use super::{FAULTS, Handler, actions, bit, mask_in, send_to_self};
use crate::sys::{arch, kernel};

/// From here on, each instance of a signal is queued.
const FIRST_REAL_TIME: c_int = 32;
/// Any more go back to the end of the kernel's queue.
const MOST: usize = 8;

/// The signals that stay unblocked meanwhile.
const UNBLOCKABLE: u64 = FAULTS | kernel::GLIBC_SIGNALS | bit(libc::SIGKILL) | bit(libc::SIGSTOP);

#[derive(Clone, Copy)]
struct Arrival {
    info: siginfo_t,
    /// The mask that the signal found.
    mask: u64,
    /// The mask that its handler returns to.
    return_mask: u64,
}

pub struct Deferred {
    is_pending: AtomicBool,
    count: AtomicUsize,
    /// In the order in which their handlers are to run.
    arrivals: UnsafeCell<[Arrival; MOST]>,
}

// SAFETY: only its own thread uses `arrivals`, and only with signals blocked.
unsafe impl Sync for Deferred {}
// SAFETY: we never follow the pointers in a `siginfo_t`.
unsafe impl Send for Deferred {}

impl Default for Deferred {
    fn default() -> Self {
        // SAFETY: every field is plain data, for which zeroes mean that nothing is pending.
        unsafe { std::mem::zeroed() }
    }
}

impl Deferred {
    /// # Safety
    /// The arguments must be the kernel's own, and `self` the calling thread's.
    pub(super) unsafe fn defer(&self, info: *mut siginfo_t, context: *mut ucontext_t) {
        kernel::block_signals();
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_pending() && *mask_in(context) | UNBLOCKABLE == u64::MAX {
                // A fault signal has been sent while the others are blocked. It waits with them.
                send_to_self((*info).si_signo, info);
                return *mask_in(context) |= bit((*info).si_signo);
            }
        }
        let mut index = self.count.load(Relaxed);
        if index == MOST {
            index -= 1;
            let info = self.arrival(index).info;
            send_to_self(info.si_signo, &info);
        }
        // SAFETY: the caller's promise.
        unsafe {
            let (info, mask) = (*info, *mask_in(context));
            (*self.arrivals.get())[index] = Arrival {
                info,
                mask,
                return_mask: mask,
            };
            *mask_in(context) |= !UNBLOCKABLE;
            arch::interrupt_syscall(&mut (*context).uc_mcontext);
        }
        self.count.store(index + 1, Relaxed);
        self.is_pending.store(true, Release);
    }

    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.is_pending.load(Acquire)
    }

    /// Whether the signal that interrupted the call has `SA_RESTART`.
    pub fn restarts(&self) -> bool {
        let first = self.arrival(self.count.load(Relaxed).saturating_sub(1));
        actions::flags(first.info.si_signo) & libc::SA_RESTART != 0
    }

    /// Whether `mask` blocks every pending signal. Signals must be blocked.
    pub(super) fn are_all_in(&self, mask: u64) -> bool {
        (0..self.count.load(Relaxed)).all(|it| mask & bit(self.arrival(it).info.si_signo) != 0)
    }

    /// Makes a blocking system call that fails with `EINTR` once a signal is pending.
    ///
    /// # Safety
    /// As for [`arch::syscall`].
    pub unsafe fn syscall(&self, number: c_long, given: [usize; 6]) -> rustix::io::Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { arch::interruptible_syscall(number, given, &self.is_pending) }
    }

    /// Has the last handler return to `mask`, as it does after `ppoll`. Signals must be blocked.
    pub(super) fn return_to(&self, mask: u64) {
        let last = self.count.load(Relaxed).saturating_sub(1);
        // SAFETY: see `Sync` above.
        unsafe { (*self.arrivals.get())[last].return_mask = mask };
    }

    /// Drops the pending signals, if any, and gives the mask to go back to.
    pub fn discard(&self) -> Option<u64> {
        self.take().map(|last| self.arrival(last).mask)
    }

    /// Runs the pending signals' handlers. The thread must be outside.
    #[inline(always)]
    pub fn deliver(&self) {
        if self.is_pending() {
            self.deliver_all();
        }
    }

    #[cold]
    #[inline(never)]
    fn deliver_all(&self) {
        if let Some(last) = self.take() {
            self.deliver_up_to(last);
        }
    }

    /// The recursion copies every arrival before the first handler can call us again.
    fn deliver_up_to(&self, index: usize) {
        let Arrival {
            mut info,
            mut mask,
            return_mask,
        } = self.arrival(index);
        if index > 0 {
            self.deliver_up_to(index - 1);
            kernel::block_signals();
        }
        if info.si_signo < FIRST_REAL_TIME {
            // The kernel delivers it as if it had only just arrived.
            send_to_self(info.si_signo, &info);
        } else {
            // Sent again, it would come after later instances.
            mask = call_handler(&mut info, mask, return_mask);
        }
        kernel::set_signal_mask(mask);
    }

    /// Gives the index of the last arrival.
    fn take(&self) -> Option<usize> {
        self.is_pending.store(false, Relaxed);
        self.count.swap(0, AcqRel).checked_sub(1)
    }

    fn arrival(&self, index: usize) -> Arrival {
        // SAFETY: see `Sync` above.
        unsafe { (*self.arrivals.get())[index] }
    }
}

/// Calls a handler with the mask and on the stack that the kernel would. Gives the mask to go on with.
#[inline(never)]
fn call_handler(info: &mut siginfo_t, mask: u64, return_mask: u64) -> u64 {
    let signal = info.si_signo;
    let action = actions::exchange(signal, None).unwrap_or_default();
    if [libc::SIG_DFL, libc::SIG_IGN].contains(&action.handler) {
        send_to_self(signal, info);
        return mask;
    }
    let has = |flag: c_int| action.flags as c_int & flag != 0;
    let stack = kernel::signal_stack(None);
    let mut context = MaybeUninit::<ucontext_t>::zeroed();
    let context = context.as_mut_ptr();
    let own = if has(libc::SA_NODEFER) {
        0
    } else {
        bit(signal)
    };
    // SAFETY: the kernel has this address as a handler, and it gets a valid `siginfo_t` and context.
    // The alternate stack is in place and not in use. The context is never resumed.
    unsafe {
        libc::getcontext(context);
        (*context).uc_stack = stack;
        *mask_in(context) = return_mask;
        let handler = std::mem::transmute::<usize, Handler>(action.handler);
        let mut call = || {
            kernel::set_signal_mask(mask | action.mask | own);
            handler(signal, info, context.cast());
            kernel::block_signals();
        };
        if has(libc::SA_ONSTACK) && stack.ss_flags & (libc::SS_ONSTACK | libc::SS_DISABLE) == 0 {
            arch::on_stack((stack.ss_sp.addr() + stack.ss_size) & !15, call);
        } else {
            call();
        }
        *mask_in(context)
    }
}
