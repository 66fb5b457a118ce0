//! UDP and multicast.

mod addresses;
mod errors;
mod multicast;
mod options;
mod processes;
mod random;
mod timestamps;
mod transfers;
mod waiting;

pub use processes::resume;

use crate::probe::scenario::Scenario;

pub const GROUPS: [&[Scenario]; 9] = [
    addresses::SCENARIOS,
    errors::SCENARIOS,
    multicast::SCENARIOS,
    options::SCENARIOS,
    processes::SCENARIOS,
    random::SCENARIOS,
    timestamps::SCENARIOS,
    transfers::SCENARIOS,
    waiting::SCENARIOS,
];
