//! What the kernel knows and owns: routes, neighbours, ports, hand-off, take-over and the keeper.

pub mod diag;
mod forward;
pub mod handoff;
pub mod icmp;
pub mod keeper;
pub mod network;
pub mod platform;
mod reject;
pub mod rules;
pub mod seccomp;
pub mod settings;
mod sockopt;
pub mod stats;
pub mod sysctl;
pub mod takeover;
