//! Runs the probe on the kernel and on each backend, and compares what it prints.

mod comparison;
mod session;

use std::path::Path;
use std::thread;

use warmwire_harness::Backend;

use crate::probe::scenario::Scenario;
use crate::probe::setting;
use comparison::differences;
use session::Session;

/// One group of scenarios, and the conditions to run it under.
pub struct Trial<'a> {
    probe: &'a Path,
    scenarios: Vec<Scenario>,
    backends: Vec<Backend>,
    settings: Vec<(&'a str, &'a str)>,
    loss_per_mille: Option<u32>,
    same_host: Option<SameHost>,
}

/// How the probe runs when it is its own peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SameHost {
    /// Without the capability to open a ring, over loopback.
    WithoutRings,
    /// With rings open, over the host's own addresses.
    BesideRings,
}

impl<'a> Trial<'a> {
    /// The scenarios of the module named `group`, on every backend.
    pub fn new(probe: &'a str, group: &str) -> Self {
        let in_group = |name: &str| name.rsplit_once("::").is_some_and(|name| name.0 == group);
        let scenarios = crate::scenarios::all().filter(|scenario| in_group(scenario.name()));
        let scenarios: Vec<_> = scenarios.collect();
        assert!(!scenarios.is_empty(), "no scenario is in {group}");
        Self {
            probe: Path::new(probe),
            scenarios,
            backends: Backend::OFFLOADING.to_vec(),
            settings: Vec::new(),
            loss_per_mille: None,
            same_host: None,
        }
    }

    /// Sets a variable for the probe.
    pub fn with(mut self, name: &'a str, value: &'a str) -> Self {
        self.settings.push((name, value));
        self
    }

    /// Leaves out the other backends.
    pub fn only_on(mut self, backend: Backend) -> Self {
        self.backends = vec![backend];
        self
    }

    /// Puts both ends in the probe, so that shared memory carries its connections. It leaves out the
    /// scenarios whose names end as one of `except`.
    pub fn on_one_host(mut self, how: SameHost, except: &[&str]) -> Self {
        for name in except {
            let before = self.scenarios.len();
            self.scenarios
                .retain(|it| it.name().rsplit("::").next() != Some(name));
            assert!(self.scenarios.len() < before, "no scenario is named {name}");
        }
        self.same_host = Some(how);
        self.only_on(Backend::Packet)
    }

    /// Puts a router that loses packets between the hosts.
    pub fn losing(mut self, per_mille: u32) -> Self {
        self.loss_per_mille = Some(per_mille);
        self
    }

    /// Panics, showing the differences, unless each backend's transcript is the kernel's.
    pub fn judge(mut self) {
        if let Some(part) = setting::<String>("ONLY") {
            self.scenarios
                .retain(|scenario| scenario.name().contains(&part));
        }
        if let Some(names) = setting::<String>("BACKENDS") {
            // `kernel` compares the kernel with itself, which shows whether a scenario is stable.
            self.backends.push(Backend::Kernel);
            let chosen =
                |backend: &Backend| names.split(',').any(|name| name == backend.to_string());
            self.backends.retain(chosen);
        }
        let can_run = match self.scenarios.iter().any(Scenario::is_udp) {
            true => Backend::carries_udp,
            false => Backend::available,
        };
        self.backends.retain(|&backend| can_run(backend));
        if self.scenarios.is_empty() || self.backends.is_empty() {
            return warmwire_harness::skip("no scenario or no backend is left to run");
        }
        let trial = &self;
        let transcripts: Vec<_> = thread::scope(|scope| {
            let backends = [Backend::Kernel]
                .into_iter()
                .chain(trial.backends.iter().copied());
            let runs = backends.map(|backend| scope.spawn(move || Session::run(trial, backend)));
            let runs: Vec<_> = runs.collect();
            runs.into_iter()
                .map(|run| run.join().expect("the hosts work"))
                .collect()
        });
        if setting::<u8>("SHOW") == Some(1) {
            println!("{}", transcripts[0]);
        }
        let mut report = String::new();
        for (backend, transcript) in self.backends.iter().zip(&transcripts[1..]) {
            comparison::remarks(transcript).for_each(|remark| println!("{backend} {remark}"));
            report += &differences(&transcripts[0], transcript, &backend.to_string());
        }
        assert!(report.is_empty(), "\n{report}");
    }
}
