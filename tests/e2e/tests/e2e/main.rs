//! Real programs and faults, under the library. Most tests run on every backend, and once on the
//! plain kernel, which shows that the test itself is right.

mod bad_input;
mod bad_network;
mod cable;
mod confinement;
mod connectx;
mod descriptors;
mod device_faults;
mod exports;
mod fatal_signals;
mod floods;
mod forking_servers;
mod io_uring;
mod keeper;
mod limits;
mod listeners;
mod nginx_reload;
mod options;
mod pass_through;
mod port_pool;
mod prewarming;
mod ring_growth;
mod runtimes;
mod same_host;
mod servers;
mod services;
mod shared_listeners;
mod source_ports;
mod stress;
mod systemd;
mod take_over;
mod threads;
mod timestamps;
mod transfers;
mod udp;
mod unprivileged;
mod worker_pools;

use std::process::Command;

use serde_json::Value;
use warmwire_e2e::{End, Stage};
use warmwire_harness::{Process, library, run};

const PEER: &str = env!("CARGO_BIN_EXE_peer");

/// The `peer` program with these steps, on the end's backend.
fn peer(end: &End, steps: &[&str]) -> Command {
    let mut peer = end.program(PEER);
    peer.args(steps);
    peer
}

/// A `peer` in the client host that connects to the server, and then takes these steps.
fn caller(stage: &Stage, steps: &[&str]) -> Command {
    let mut peer = peer(&stage.client, &[&format!("connect {}", stage.address)]);
    peer.args(steps);
    peer
}

/// Starts a `peer` in the server host that listens, and then takes these steps.
fn listener(stage: &Stage, steps: &[&str]) -> Process {
    let listen = format!("listen {}", stage.address);
    let mut peer = Process::spawn(peer(&stage.server, &[&listen, "say listening"]).args(steps));
    peer.wait_for_output("listening");
    peer
}

/// Ends one `pause` of a `peer`.
fn resume(peer: &mut Process) {
    std::io::Write::write_all(peer.stdin(), b".").expect("the peer is alive");
}

/// What `warmwire stat` says of each lane of a process.
fn lanes(process: &Process) -> Vec<Value> {
    lanes_of(process.id())
}

fn lanes_of(process: u32) -> Vec<Value> {
    stat_of(process)["lanes"]
        .as_array()
        .expect("a list")
        .clone()
}

/// All that it says of a process.
fn stat_of(process: u32) -> Value {
    report_on(process)["processes"][0].clone()
}

/// The totals of a process's family, by outcome and reason.
fn totals_of(process: u32) -> Vec<Value> {
    let totals = &report_on(process)["families"][0]["by_reason"];
    totals.as_array().expect("a list").clone()
}

fn report_on(process: u32) -> Value {
    let mut stat = Command::new(library("warmwire"));
    let report = run(stat.args(["stat", "--json", &process.to_string()])).success();
    serde_json::from_str(&report.stdout).expect("JSON")
}

/// The path of a file in `programs/`.
fn program_source(name: &str) -> String {
    format!("{}/programs/{name}", env!("CARGO_MANIFEST_DIR"))
}
