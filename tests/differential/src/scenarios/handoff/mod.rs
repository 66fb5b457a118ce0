//! Connections that go where the library cannot follow.

mod blocked;
mod calls;
mod exec;
mod exit;
mod fork;
mod lossy;
mod ring_failure;
mod spawn;
mod stage;

pub use calls::demote;
pub use spawn::{spawn, vfork_and_exec};
pub use stage::{pointers, resume};

use crate::probe::scenario::Scenario;

pub const GROUPS: [&[Scenario]; 8] = [
    blocked::SCENARIOS,
    calls::SCENARIOS,
    exec::SCENARIOS,
    exit::SCENARIOS,
    fork::SCENARIOS,
    lossy::SCENARIOS,
    ring_failure::SCENARIOS,
    spawn::SCENARIOS,
];
