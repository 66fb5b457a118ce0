//! Lets `poll` notice that a socket was taken over while it asked the kernel.
//!
//! The kernel's socket then reports a hang-up that the connection has not had.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub struct TakeOvers(AtomicU64);

pub static TAKE_OVERS: TakeOvers = TakeOvers(AtomicU64::new(0));

impl TakeOvers {
    /// Comes before the kernel's socket changes, under the lock that [`Socket::poll`](super::Socket::poll) takes.
    pub fn begin(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    /// If this is the same before the sockets are polled and after the kernel is, its answer holds.
    #[inline]
    pub fn count(&self) -> u64 {
        self.0.load(SeqCst)
    }
}
