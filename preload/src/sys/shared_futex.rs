//! Sleeping on a word that another process has mapped too.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::arch::syscall;
use super::{kernel, thread};

/// The low half of a word, and the value that it had. The word may be unmapped by the time of the
/// wait, which then ends at once or by its timeout.
#[derive(Clone, Copy)]
pub struct SharedFutex {
    address: usize,
    expected: u32,
}

impl SharedFutex {
    pub fn new(word: &AtomicU64, expected: u64) -> Self {
        Self {
            address: word.as_ptr().addr(),
            expected: expected as u32,
        }
    }

    /// A signal ends it, but [`Thread::wake`](thread::Thread::wake) does not. The caller holds no lock.
    pub fn wait(self, timeout: Duration) {
        let (thread, timeout) = (thread::current(), kernel::timespec(timeout));
        let (operation, timeout) = (libc::FUTEX_WAIT as usize, &raw const timeout as usize);
        let arguments = [
            self.address,
            operation,
            self.expected as usize,
            timeout,
            0,
            0,
        ];
        // SAFETY: the kernel only reads the word, and the timeout is valid.
        let _ = thread.idle(|| unsafe { thread.deferred.syscall(libc::SYS_futex, arguments) });
    }

    pub fn wake_all(word: &AtomicU64) {
        let (operation, all) = (libc::FUTEX_WAKE as usize, i32::MAX as usize);
        // SAFETY: the kernel does not touch the word.
        let _ = unsafe { syscall(libc::SYS_futex, [word.as_ptr().addr(), operation, all]) };
    }
}
