//! A small kernel. Each system call is one step, before which another thread may run.

mod files;
mod sleep;

pub use files::*;
pub use sleep::*;

use super::sync::Mutex;

#[derive(Default)]
pub struct Kernel {
    files: Mutex<Files>,
    sleepers: Sleepers,
}
