//! What the end-to-end tests share. A [`Stage`] is two test hosts, each with the backend that its
//! programs use, and a directory for their files.

pub mod datagrams;
pub mod forge;
pub mod identity;
pub mod servers;
mod stage;
pub mod traffic;
pub mod ufw;
pub mod usage;

pub use stage::{End, NOBODY, PORT, Stage, can_change_user};
pub use warmwire_harness::skip;
