//! What a test can set and read.

mod counts;
mod injection;
mod settings;

pub use counts::{Counter, process_count, thread_count};
pub use injection::FaultKind;
pub use settings::{Charges, Oversize, Settings};
