//! The memory that all holders of a listener share. It is here, below the listeners, because
//! a lane consults it for each SYN.

use std::sync::atomic::AtomicU64;

use crate::sys::shared_words::SharedWords;

const SLOTS: usize = 64;
const INODES_AT: usize = 512;

pub type GroupWords = SharedWords<1024>;

pub struct GroupPage(pub GroupWords);

impl GroupPage {
    /// Zero, or one more than the index of the reason for which no process may steer any more.
    pub fn withdrawn(&self) -> &AtomicU64 {
        &self.0[0]
    }

    /// Until when the kernel divides the clients, in nanoseconds of the monotonic clock.
    pub fn balanced_until(&self) -> &AtomicU64 {
        &self.0[1]
    }

    /// The slices whose SYNs a sibling may have given to the kernel. Their owner must not answer any.
    #[inline]
    pub fn relayed(&self) -> &AtomicU64 {
        &self.0[2]
    }

    /// Counts the times that the lock on the kernel's queue was taken.
    pub fn accept_turns(&self) -> &AtomicU64 {
        &self.0[3]
    }

    /// Counts the entries that were ever written to [`inodes`](Self::inodes).
    pub fn inodes_written(&self) -> &AtomicU64 {
        &self.0[4]
    }

    /// By slot: a count that rises while the member runs.
    pub fn heartbeats(&self) -> &[AtomicU64] {
        &self.0[SLOTS..][..SLOTS]
    }

    /// By slot: the slices that the member keeps from the kernel.
    pub fn steered(&self) -> &[AtomicU64] {
        &self.0[2 * SLOTS..][..SLOTS]
    }

    /// The copies of the listener that were given out, and that no preloaded process has claimed.
    pub fn deliveries(&self) -> &[AtomicU64] {
        &self.0[3 * SLOTS..INODES_AT]
    }

    /// The holders' latest listeners. Each new one takes the oldest's place.
    pub fn inodes(&self) -> &[AtomicU64] {
        &self.0[INODES_AT..]
    }
}
