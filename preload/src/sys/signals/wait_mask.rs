//! The signal mask that `ppoll` and its kin put in place while they wait.

use crate::sys::outcome::{Outcome, Restart, Stop};
use crate::sys::{kernel, thread};

#[derive(Default)]
pub struct WaitMask {
    wanted: Option<u64>,
    original: Option<u64>,
}

impl WaitMask {
    pub fn new(wanted: Option<u64>) -> Self {
        Self {
            wanted: wanted.map(|mask| mask & !kernel::GLIBC_SIGNALS),
            original: None,
        }
    }

    pub fn is_given(&self) -> bool {
        self.wanted.is_some()
    }

    /// Puts the mask in place, unless a signal has already ended the wait. If the mask would have
    /// blocked that signal, the call must begin again after its handler.
    pub fn apply(&mut self) -> Outcome<()> {
        if let (Some(wanted), None) = (self.wanted, self.original) {
            let (before, deferred) = (kernel::block_signals(), &thread::current().deferred);
            if deferred.is_pending() {
                let is_blocked = deferred.are_all_in(wanted);
                kernel::set_signal_mask(before);
                return match is_blocked {
                    true => Err(Stop::Interrupted(Restart::Always)),
                    false => Ok(()),
                };
            }
            self.original = Some(before);
            kernel::set_signal_mask(wanted);
        }
        Ok(())
    }

    /// Puts the caller's mask back, unless a signal that this one let through has yet to run.
    pub fn withdraw(&mut self) {
        if let Some(original) = self.original {
            let before = kernel::block_signals();
            if thread::current().deferred.is_pending() {
                thread::current().deferred.return_to(original);
                return kernel::set_signal_mask(before);
            }
            self.original = None;
            kernel::set_signal_mask(original);
        }
    }

    /// Puts the caller's mask back, once the call has left the library and handlers have run.
    pub fn restore(self) {
        if let Some(original) = self.original {
            kernel::set_signal_mask(original);
        }
    }
}
