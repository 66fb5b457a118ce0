//! The verbs control path is used before `main`, and not by `connect` or `accept`.

use std::process::Command;

use warmwire_e2e::Stage;
use warmwire_harness::{Backend, PATIENCE, Process, run, time_limit};

use crate::{listener, peer};

const LOG: &str = "verbs.log";

fn logged<'a>(stage: &Stage, command: &'a mut Command) -> &'a mut Command {
    command.env("SOFTVERBS_LOG", stage.write(LOG, ""))
}

/// The control-path calls between two marks, of any thread or just of the one that marked.
fn calls(stage: &Stage, from: &str, to: &str, any_thread: bool) -> Vec<String> {
    let log = String::from_utf8(stage.read(LOG)).unwrap();
    let lines: Vec<_> = log.lines().filter_map(|row| row.rsplit_once(' ')).collect();
    let find = |mark| lines.iter().position(|line| line.1 == mark).expect(mark);
    let (from, to) = (find(from), find(to));
    let counted = |line: &&(&str, &str)| any_thread || line.0 == lines[from].0;
    let between = lines[from + 1..to].iter().filter(counted);
    between.map(|line| line.1.to_owned()).collect()
}

fn connect_1000_times(prewarm: &str) -> Stage {
    let stage = Stage::client_on(Backend::Verbs);
    let _server = stage.listen();
    let connect = format!("connect {}", stage.address);
    // On a busy machine they may outrun the pool, and the kernel then makes some.
    let others = format!("repeat 999 connect-offloaded {}", stage.address);
    let steps = [
        "mark main",
        &connect,
        "expect-offloaded",
        "mark first",
        &others,
        "mark last",
    ];
    let mut client = peer(&stage.client, &steps);
    run(logged(&stage, &mut client).env("WARMWIRE_PREWARM", prewarm)).success();
    stage
}

#[test]
fn no_connect_from_the_first_to_the_thousandth_makes_a_control_path_call() {
    let _limit = time_limit(PATIENCE);
    let stage = connect_1000_times("auto");
    assert_eq!(calls(&stage, "main", "first", true), [""; 0]);
    // The service thread may add ports meanwhile.
    assert_eq!(calls(&stage, "first", "last", false), [""; 0]);
}

#[test]
fn a_new_threads_first_connect_finds_its_lane_warm() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Verbs);
    let _server = stage.listen();
    let threads = format!("repeat 2 thread connect {}", stage.address);
    let mut client = peer(&stage.client, &["mark main", &threads, "join", "mark done"]);
    run(logged(&stage, &mut client).env("WARMWIRE_LANES", "2")).success();
    stage.client.assert_began_offloaded();
    assert_eq!(calls(&stage, "main", "done", true), [""; 0]);
}

#[test]
fn without_prewarming_the_first_connect_pays_for_the_ring_and_the_rule() {
    let _limit = time_limit(PATIENCE);
    let calls = calls(&connect_1000_times("off"), "main", "first", true);
    for verb in ["create_qp", "reg_mr", "create_flow"] {
        assert!(calls.iter().any(|call| call == verb), "{calls:?}");
    }
}

#[test]
fn accept_makes_no_control_path_call() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::server_on(Backend::Verbs);
    let listen = format!("listen {}", stage.address);
    let mut server = peer(&stage.server, &[&listen, "mark listening", "say ready"]);
    server.args(["repeat 100 accept", "mark accepted"]);
    let mut server = Process::spawn(logged(&stage, &mut server));
    server.wait_for_output("ready");
    let _clients: Vec<_> = (0..100).map(|_| stage.connect()).collect();
    server.wait().success();
    assert_eq!(calls(&stage, "listening", "accepted", true), [""; 0]);
    stage.server.assert_began_offloaded();
}

#[test]
fn a_program_that_cannot_open_a_socket_opens_no_device() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Verbs);
    for (prewarm, opens) in [("auto", false), ("always", true)] {
        for tool in ["ls", "sed", "cat"] {
            let mut tool = stage.client.program(tool);
            tool.arg("--version").env("WARMWIRE_PREWARM", prewarm);
            run(logged(&stage, &mut tool)).success();
            assert_eq!(!stage.read(LOG).is_empty(), opens, "{prewarm}");
        }
    }
}

#[test]
fn a_device_that_refuses_masked_rules_still_offloads() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Verbs);
    let _server = listener(&stage, &["serve"]);
    let steps = format!("repeat 20 connect {}, talk 20, close", stage.address);
    run(peer(&stage.client, &[&steps]).env("SOFTVERBS_MASKS", "exact")).success();
    stage.assert_carried();
}
