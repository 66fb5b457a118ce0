//! What scenarios are written with.

#[macro_use]
pub mod call;
#[macro_use]
pub mod transcript;
#[macro_use]
pub mod scenario;
pub mod address;
pub mod child;
pub mod choices;
pub mod counters;
pub mod epoll;
pub mod net;
pub mod passing;
pub mod pattern;
pub mod racing;
pub mod same_host;
pub mod signal;
pub mod socket;
pub mod stack;
pub mod stamps;
pub mod sys;
pub mod tap;
pub mod tcp_info;
pub mod udp;
pub mod waiting;

use std::str::FromStr;

/// Everything that a scenario commonly needs.
pub mod prelude {
    pub use super::address::{Address, Family};
    pub use super::call::{NULL, Outcome};
    pub use super::child::Child;
    pub use super::epoll::Epoll;
    pub use super::net::{End, Net};
    pub use super::pattern::pattern;
    pub use super::scenario::Scenario;
    pub use super::socket::{Events, Socket};
    pub use super::sys::*;
    pub use super::tcp_info::State;
    pub use super::transcript::note;
    pub use super::waiting::{until, while_blocked};
}

/// The probe's `main`. Its arguments are the names of scenarios.
pub fn run_probe() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        let name = thread.name().unwrap_or("a thread");
        transcript::line(&format!("{} {name} {panic}", transcript::FAILURE));
        sys::exit_unseen(1);
    }));
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if crate::scenarios::resume(&arguments) {
        return;
    }
    for name in &arguments {
        let mut all = crate::scenarios::all();
        let scenario = all.find(|scenario| scenario.name() == name);
        scenario.expect("the name of a scenario").run();
    }
}

/// The value of `DIFFERENTIAL_<name>`, if it is set.
pub fn setting<T: FromStr>(name: &str) -> Option<T> {
    let name = format!("DIFFERENTIAL_{name}");
    let text = std::env::var(&name).ok()?;
    let value = text.parse().ok();
    Some(value.unwrap_or_else(|| panic!("{name} cannot be {text:?}")))
}
