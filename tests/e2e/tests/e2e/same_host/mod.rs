//! Both ends on one host, through shared memory. No program here has a capability for the network
//! unless its test says so.

mod observing;
mod peers;
mod programs;
mod staying;

use std::process::Command;

use serde_json::Value;
use warmwire_e2e::{PORT, Stage};
use warmwire_harness::{
    Backend, PATIENCE, Process, TimeLimit, library, preload_unprivileged, run, time_limit,
};

use crate::{PEER, resume};

/// Enough round trips for a connection to move.
const TALK: &str = "talk 300";

/// The server's host of a stage, in which both ends run.
struct OneHost {
    stage: Stage,
    _limit: TimeLimit,
}

impl OneHost {
    fn new() -> Self {
        let (_limit, mut stage) = (time_limit(PATIENCE * 2), Stage::server_on(Backend::Kernel));
        stage.address = ([127, 0, 0, 1], PORT).into();
        Self { stage, _limit }
    }

    fn plain(&self, program: &str) -> Command {
        self.stage.server.command(program)
    }

    fn preloaded(&self, program: &str) -> Command {
        let mut command = self.plain(program);
        preload_unprivileged(&mut command);
        command
    }

    /// `program` with the library, as `nobody`.
    fn as_nobody(&mut self, program: &str) -> Command {
        let user = "setpriv --reuid=65534 --regid=65534 --clear-groups";
        self.stage.server.backend = Backend::Packet;
        let wrapper: Vec<_> = user.split(' ').collect();
        let mut command = self.stage.wrapped(&self.stage.server, &wrapper, "env");
        command.args(["-u", "WARMWIRE_BACKEND", program]);
        command
    }

    /// Starts `peer` as an echo server.
    fn serve(&self, mut peer: Command) -> Process {
        self.stage
            .serve(peer.args([&format!("listen [::]:{PORT}"), "serve"]))
    }

    /// Starts `peer` as a client that talks, and pauses before each of `steps`.
    fn call(&self, mut peer: Command, steps: &[&str]) -> Process {
        peer.args([
            &format!("connect {}", self.stage.address),
            TALK,
            "say talked",
        ]);
        let steps = steps.iter().enumerate();
        peer.args(
            steps.flat_map(|(nth, step)| {
                ["pause".into(), step.to_string(), format!("say step {nth}")]
            }),
        );
        let mut client = Process::spawn(peer.arg("pause"));
        client.wait_for_output("talked");
        client
    }

    /// A server and a client that [talks](Self::call) twice, both with the library.
    fn pair(&self) -> (Process, Process) {
        (
            self.serve(self.preloaded(PEER)),
            self.call(self.preloaded(PEER), &[TALK]),
        )
    }

    fn segments(&self) -> u64 {
        self.stage.server.tcp_counters().out_segs
    }

    /// The segments that the kernel sends during the client's step `nth`.
    fn segments_of_step(&self, client: &mut Process, nth: usize) -> u64 {
        let before = self.segments();
        resume(client);
        client.wait_for_output(&format!("step {nth}"));
        self.segments() - before
    }

    /// Proves who carries the client's step `nth`, which is a [`TALK`]. The kernel may still owe an
    /// acknowledgement or two.
    #[track_caller]
    fn assert_shared(&self, client: &mut Process, nth: usize, is_shared: bool) {
        let segments = self.segments_of_step(client, nth);
        assert!(
            if is_shared {
                segments <= 2
            } else {
                segments >= 600
            },
            "{segments} segments"
        );
    }
}

fn warmwire() -> Command {
    Command::new(library("warmwire"))
}

/// What `warmwire stat` says of a process.
fn stat(process: &Process) -> Value {
    let report = run(warmwire().args(["stat", "--json", &process.id().to_string()])).success();
    serde_json::from_str::<Value>(&report.stdout).expect("JSON")["processes"][0].take()
}
