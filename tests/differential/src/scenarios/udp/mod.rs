//! UDP and multicast.

mod addresses;
mod errors;
mod multicast;
mod options;
mod processes;
mod random;
mod transfers;
mod waiting;

pub use processes::resume;

use crate::probe::scenario::Scenario;

pub const GROUPS: [&[Scenario]; 8] = [
    addresses::SCENARIOS,
    errors::SCENARIOS,
    multicast::SCENARIOS,
    options::SCENARIOS,
    processes::SCENARIOS,
    random::SCENARIOS,
    transfers::SCENARIOS,
    waiting::SCENARIOS,
];
