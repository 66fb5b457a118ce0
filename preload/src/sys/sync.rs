//! The primitives under our locks. The concurrency models replace this module with their own.

pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
pub use std::sync::{Arc, MutexGuard};
use std::sync::{PoisonError, TryLockError};
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::{MembarrierCommand, membarrier};

use super::kernel;

/// The numbers that the descriptor table covers: Linux's default for `fs.nr_open`.
pub const DESCRIPTORS: usize = 1 << 20;

/// A mutex that ignores poisoning, since a caught panic must not stop the program's other sockets.
#[derive(Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Spins for about as long as two frames take to send, which costs less than a sleep and a wake-up.
    pub fn lock_patiently(&self) -> MutexGuard<'_, T> {
        let attempt = |_| {
            (0..4).for_each(|_| std::hint::spin_loop());
            self.try_lock()
        };
        (0..100).find_map(attempt).unwrap_or_else(|| self.lock())
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// The free half of an asymmetric fence. Paired with [`heavy_fence`], it acts as a full one.
#[inline(always)]
pub fn light_fence() {
    compiler_fence(SeqCst);
}

/// Makes every other thread of the process run a full fence. False if the kernel refused, and it
/// waited instead.
#[cold]
pub fn heavy_fence() -> bool {
    let fence = || membarrier(MembarrierCommand::PrivateExpedited);
    let outcome = match fence() {
        Err(Errno::PERM) if register_heavy_fence() => fence(),
        outcome => outcome,
    };
    if outcome.is_err() {
        // A sandbox has taken the call away. No store stays in a core's buffer for this long.
        kernel::sleep(Duration::from_millis(10));
    }
    outcome.is_ok()
}

/// Readies [`heavy_fence`]. This takes milliseconds once the process has a second thread.
pub fn register_heavy_fence() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

/// One turn of a loop that waits for another thread, which may need our core.
pub fn back_off(turn: u32) {
    match turn.checked_sub(200) {
        None => std::hint::spin_loop(),
        // One that has lost its core to a third may be away for milliseconds.
        Some(sleeps) => kernel::sleep(Duration::from_micros(20 + u64::from(sleeps.min(22).pow(2)))),
    }
}
