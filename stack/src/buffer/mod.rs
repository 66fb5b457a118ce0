//! The bytes of a stream, in pages from a pool that all connections share.

mod pages;
mod pool;
mod reassembly;

pub use pages::Pages;
pub use pool::{Pool, Priority};
pub use reassembly::Reassembly;
