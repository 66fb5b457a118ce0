//! The software device's cable, on which frames cost no system call, as on a card.

use std::time::Duration;

use warmwire_e2e::Stage;
use warmwire_harness::{Backend, PATIENCE, Process, run, time_limit};

use crate::{PEER, caller, peer, resume};

const ROUND_TRIPS: usize = 200;
/// A thread that loses its core meets the service thread at the lane's lock, and on some machines
/// the clock costs a call.
const TRACED: &str = "trace=!futex,membarrier,clock_gettime";

fn server(stage: &Stage, cable: &str, steps: &[&str]) -> Process {
    let listen = format!("listen {}", stage.address);
    let mut server = peer(&stage.server, &[&listen, "say listening"]);
    server.env("WARMWIRE_PROFILE", "latency").args(steps);
    let mut server = Process::spawn(server.env("SOFTVERBS_CABLE", cable));
    server.wait_for_output("listening");
    server
}

/// The system calls in a client's round trips, and how long those round trips took.
fn calls_in_round_trips(has_cable: bool) -> (Vec<String>, Duration) {
    let stage = Stage::new(Backend::Verbs, Backend::Verbs);
    let cable = if has_cable {
        stage.path("cable")
    } else {
        String::new()
    };
    let _server = server(&stage, &cable, &["accept", "echo-spinning"]);
    let path = stage.path("calls");
    let strace = ["strace", "-ttt", "-y", "-e", TRACED, "-o", &path];
    let mut client = stage.wrapped(&stage.client, &strace, PEER);
    client.arg(format!("connect {}", stage.address));
    client.arg(format!("talk-spinning {ROUND_TRIPS}"));
    client.env("WARMWIRE_PROFILE", "latency");
    run(client.env("SOFTVERBS_CABLE", &cable)).success();
    stage.assert_carried();

    let trace = String::from_utf8(stage.read("calls")).unwrap();
    let lines: Vec<_> = trace.lines().filter_map(|it| it.split_once(' ')).collect();
    let is_mark = |&at: &usize| lines[at].1.starts_with("getpriority(");
    let marks: Vec<_> = (0..lines.len()).filter(is_mark).collect();
    assert_eq!(marks.len(), ROUND_TRIPS + 1);
    let (first, last) = (marks[0], marks[ROUND_TRIPS]);
    let time = |at: usize| Duration::from_secs_f64(lines[at].0.parse().unwrap());
    let calls = (first..last).filter(|at| !is_mark(at));
    (
        calls.map(|at| lines[at].1.to_owned()).collect(),
        time(last).saturating_sub(time(first)),
    )
}

/// Whether it wakes a service thread: the server's, in place of a card's interrupt, or our own.
fn is_wake_up(call: &str) -> bool {
    (call.starts_with("sendto(") && call.contains("/cable."))
        || (call.starts_with("write(") && call.contains("[eventfd]"))
}

#[test]
fn a_round_trip_makes_no_system_call() {
    let _limit = time_limit(PATIENCE * 2);
    let (calls, time) = calls_in_round_trips(true);
    assert!(calls.iter().all(|it| is_wake_up(it)), "{calls:#?}");
    // A service thread arms its ring only when the program has been off its core for 2 ms.
    let most = 4 + time.as_millis() as usize;
    assert!(calls.len() <= most, "in {time:?}: {calls:#?}");

    let (calls, _) = calls_in_round_trips(false);
    let sends = calls.iter().filter(|it| !is_wake_up(it)).count();
    assert!(sends >= ROUND_TRIPS, "{calls:#?}");
}

#[test]
fn sleepers_are_woken_and_a_stream_arrives_whole() {
    let _limit = time_limit(PATIENCE * 2);
    let stage = Stage::new(Backend::Verbs, Backend::Verbs);
    let on_cable = |mut command: std::process::Command| {
        command.env("SOFTVERBS_CABLE", stage.path("cable"));
        Process::spawn(command.env("WARMWIRE_SPIN_US", "0"))
    };
    let listen = format!("listen {}", stage.address);
    let mut server = on_cable(peer(&stage.server, &[&listen, "say listening", "serve"]));
    server.wait_for_output("listening");
    let client = on_cable(caller(&stage, &["talk 500", "stream 20000000"]));
    client.wait().success();
    stage.assert_carried();
}

#[test]
fn a_killed_devices_frames_reach_its_kernel_again() {
    let _limit = time_limit(PATIENCE * 2);
    let stage = Stage::new(Backend::Verbs, Backend::Verbs);
    let server = server(&stage, &stage.path("cable"), &["serve"]);
    let again = format!("connect {}", stage.address);
    let mut client = caller(&stage, &["talk 10", "say talked", "pause", &again]);
    let mut client = Process::spawn(client.env("SOFTVERBS_CABLE", stage.path("cable")));
    client.wait_for_output("talked");
    drop(server);
    stage.server.assert_nothing_is_left();
    resume(&mut client);
    let errors = client.wait().stderr;
    assert!(errors.contains("Connection refused"), "{errors}");
}
