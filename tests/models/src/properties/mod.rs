//! The tests, one file for each mechanism.

mod biased_lock;
mod fork;
mod pause;
mod shared_ring;
mod table;
mod wake_up;
