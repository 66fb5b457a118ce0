//! Sockets among the rest of a process: its descriptor numbers, children, signals, stacks and limits.

mod dispositions;
mod dup2_races;
mod fatal_signals;
mod fork_races;
mod hidden_closes;
mod limits;
mod reused_numbers;
mod signal_delivery;
mod small_stacks;
mod spawn_races;
mod stack_depth;

pub use dispositions::resume;

use crate::probe::scenario::Scenario;

pub const GROUPS: [&[Scenario]; 11] = [
    dispositions::SCENARIOS,
    dup2_races::SCENARIOS,
    fatal_signals::SCENARIOS,
    fork_races::SCENARIOS,
    hidden_closes::SCENARIOS,
    limits::SCENARIOS,
    reused_numbers::SCENARIOS,
    signal_delivery::SCENARIOS,
    small_stacks::SCENARIOS,
    spawn_races::SCENARIOS,
    stack_depth::SCENARIOS,
];
