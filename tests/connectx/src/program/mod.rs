//! The program that runs above the model: what it sees, and how the model reaches into it.

mod caller;
mod files;
mod launch;
mod memory;
mod seccomp;

pub use caller::Caller;
pub use files::DeviceFiles;
pub use launch::{Signals, run};
pub use memory::Memory;
pub use seccomp::{Call, Listener, Notification};
