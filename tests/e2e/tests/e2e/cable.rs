//! The software device's cable, on which frames cost no system call, as on a card.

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

/// How many of a client's round trips made no system call.
fn round_trips_without_calls(has_cable: bool) -> usize {
    let stage = Stage::new(Backend::Verbs, Backend::Verbs);
    let cable = if has_cable {
        stage.path("cable")
    } else {
        String::new()
    };
    let _server = server(&stage, &cable, &["accept", "echo-spinning"]);
    let strace = ["strace", "-e", TRACED, "-o", &stage.path("calls")];
    let mut client = stage.wrapped(&stage.client, &strace, PEER);
    client.arg(format!("connect {}", stage.address));
    client.arg(format!("talk-spinning {ROUND_TRIPS}"));
    client.env("WARMWIRE_PROFILE", "latency");
    run(client.env("SOFTVERBS_CABLE", &cable)).success();
    stage.assert_carried();

    let calls = String::from_utf8(stage.read("calls")).unwrap();
    let marks: Vec<_> = calls.lines().map(|it| it.starts_with("getsid(")).collect();
    assert_eq!(marks.iter().filter(|&&it| it).count(), ROUND_TRIPS + 1);
    marks.windows(2).filter(|pair| pair[0] && pair[1]).count()
}

#[test]
fn a_round_trip_makes_no_system_call() {
    let _limit = time_limit(PATIENCE * 2);
    // Now and then a service thread has armed its ring, and must be woken.
    let free = round_trips_without_calls(true);
    assert!(free > ROUND_TRIPS / 2, "only {free} of {ROUND_TRIPS}");
    assert_eq!(round_trips_without_calls(false), 0);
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
