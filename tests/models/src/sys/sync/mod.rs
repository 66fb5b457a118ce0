//! The primitives under the library's locks, built on loom's.
//!
//! While a failure unwinds, they leave loom alone. It would switch threads in a destructor, and the
//! second panic would abort every test.

mod atomic;
mod mutex;

pub use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

pub use atomic::{AtomicBool, AtomicPool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use loom::sync::atomic::fence;
pub use mutex::{Mutex, MutexGuard};

use crate::world::{Fault, has_fault, world};

pub const DESCRIPTORS: usize = 10;

/// Both halves of the asymmetric fence are full fences here. That also orders two light fences,
/// which the real ones do not.
pub fn light_fence() {
    if !has_fault(Fault::NoLightFence) {
        fence(SeqCst);
    }
}

pub fn heavy_fence() -> bool {
    world().heavy_fences.update(|count| count + 1);
    if !has_fault(Fault::NoHeavyFence) {
        fence(SeqCst);
    }
    true
}

pub fn back_off(_turn: u32) {
    loom::thread::yield_now();
}
