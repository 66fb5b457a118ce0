//! The RDMA devices that a test's client host has. Each function runs a test with some.

use warmwire_harness::connectx::{self, CARDS};
use warmwire_harness::{Backend, Host, PATIENCE, library, run, time_limit};

use crate::rig::{PUPPET, Puppet};

/// The interfaces that have an RDMA device, if any have.
#[derive(Clone, Copy, PartialEq)]
pub struct Cards(Option<&'static str>);

const ON_EACH_PORT: &str = "eth0,eth1,eth2";
/// A card that aggregates its ports has one device, which belongs to their bond.
const ON_THE_BOND: &str = "bond0";

pub fn packet(test: fn(Cards)) {
    let _limit = time_limit(PATIENCE * 4);
    test(Cards(None));
}

pub fn verbs(test: fn(Cards)) {
    let _limit = time_limit(PATIENCE * 4);
    test(Cards(Some(ON_EACH_PORT)));
}

pub fn verbs_lag(test: fn(Cards)) {
    let _limit = time_limit(PATIENCE * 4);
    test(Cards(Some(ON_THE_BOND)));
}

pub fn connectx_4_lx(test: fn(Cards)) {
    on_model(CARDS[0], ON_EACH_PORT, test);
}

pub fn connectx_5(test: fn(Cards)) {
    on_model(CARDS[1], ON_EACH_PORT, test);
}

pub fn connectx_5_lag(test: fn(Cards)) {
    on_model(CARDS[1], ON_THE_BOND, test);
}

fn on_model(card: &str, interfaces: &'static str, test: fn(Cards)) {
    let _limit = time_limit(PATIENCE * 4);
    let options = ["--card", card, "--interfaces", interfaces];
    connectx::rerun(&options, || test(Cards(Some(interfaces))));
}

impl Cards {
    /// The one that `auto` takes on an interface that the devices can serve.
    pub fn backend(self) -> Backend {
        self.0.map_or(Backend::Packet, |_| Backend::Verbs)
    }

    /// Starts a program, which must offload `interface` with [`backend`](Self::backend).
    #[track_caller]
    pub fn start<'a>(self, host: &'a Host, interface: &str) -> Puppet<'a> {
        let program = self.start_any(host);
        assert_offloads(&program, interface, self.backend());
        program
    }

    pub fn start_any(self, host: &Host) -> Puppet<'_> {
        self.start_program(host, PUPPET)
    }

    /// `program` takes orders as `puppet` does.
    pub fn start_program<'a>(self, host: &'a Host, program: &str) -> Puppet<'a> {
        let mut command = host.preloaded(self.backend(), program);
        command.env("WARMWIRE_LOG", "debug").envs(self.settings());
        Puppet::spawn(host, self.backend(), &mut command)
    }

    /// What `warmwire doctor` says about one interface.
    pub fn doctor(self, host: &Host, backend: &str, interface: &str) -> String {
        let mut doctor = host.command(library("warmwire"));
        doctor.arg("doctor").envs(self.settings());
        if self.0.is_some() && !connectx::is_present() {
            doctor.env("WARMWIRE_VERBS_LIBRARY", library("libsoftverbs.so"));
        }
        doctor.env("WARMWIRE_BACKEND", backend);
        run(doctor.env("WARMWIRE_INTERFACES", interface)).stdout
    }

    fn settings(self) -> [(&'static str, &'static str); 3] {
        [
            ("WARMWIRE_BACKEND", "auto"),
            ("SOFTVERBS_CHARGES", "none"),
            ("SOFTVERBS_INTERFACES", self.0.unwrap_or("none")),
        ]
    }
}

#[track_caller]
pub fn assert_offloads(program: &Puppet, interface: &str, backend: Backend) {
    let line = format!("offloading {interface} with the {backend} backend");
    assert_says(&program.process.stderr(), &[&line]);
}

#[track_caller]
pub fn assert_says(output: &str, texts: &[&str]) {
    for text in texts {
        assert!(output.contains(text), "no {text:?} in:\n{output}");
    }
}
