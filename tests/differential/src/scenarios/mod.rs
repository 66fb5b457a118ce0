//! The scenarios, one group to a module.

mod bad_input;
mod busy_loops;
mod closing;
mod connecting;
mod descriptors;
mod epoll;
mod flags;
pub mod handoff;
mod invisibility;
mod io_uring;
mod listening;
mod option_effects;
mod option_path;
mod option_reports;
mod option_values;
mod polling;
mod process;
mod random;
mod signals;
mod source_ports;
mod stress;
mod take_over;
mod threads;
mod timestamps;
mod udp;
mod ways_in;
mod wire;

use crate::probe::scenario::Scenario;

pub fn all() -> impl Iterator<Item = Scenario> {
    let groups = [
        bad_input::SCENARIOS,
        busy_loops::SCENARIOS,
        closing::SCENARIOS,
        connecting::SCENARIOS,
        descriptors::SCENARIOS,
        epoll::SCENARIOS,
        flags::SCENARIOS,
        invisibility::SCENARIOS,
        io_uring::SCENARIOS,
        listening::SCENARIOS,
        option_effects::SCENARIOS,
        option_path::SCENARIOS,
        option_reports::SCENARIOS,
        option_values::SCENARIOS,
        polling::SCENARIOS,
        random::SCENARIOS,
        signals::SCENARIOS,
        source_ports::SCENARIOS,
        stress::SCENARIOS,
        take_over::SCENARIOS,
        threads::SCENARIOS,
        timestamps::SCENARIOS,
        ways_in::SCENARIOS,
        wire::SCENARIOS,
    ];
    let groups = groups.into_iter().chain(handoff::GROUPS);
    groups
        .chain(process::GROUPS)
        .chain(udp::GROUPS)
        .flatten()
        .copied()
}

/// Goes on with a scenario that started this program, if these are its arguments.
pub fn resume(arguments: &[String]) -> bool {
    handoff::resume(arguments) || process::resume(arguments) || udp::resume(arguments)
}
