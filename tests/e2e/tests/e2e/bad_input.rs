//! When offload is impossible or a setting is wrong, the program runs, and one line says why.

use std::process::Command;

use warmwire_e2e::Stage;
use warmwire_harness::{Backend, PATIENCE, library, run, time_limit};

use crate::{PEER, caller, listener};

/// The client works on the kernel, with one line that has all of `words`; or, if offload is
/// required, does not start.
fn falls_back(backend: Backend, client: impl Fn(&Stage) -> Command, words: &[&str]) {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(backend);
    let _server = listener(&stage, &["serve"]);
    let steps = format!("repeat 3 connect {}, talk 20", stage.address);
    let client = || {
        let mut client = client(&stage);
        client.args(["say started", &steps]);
        client
    };

    let output = run(&mut client()).success();
    assert_eq!(output.stdout, "started\n");
    assert_one_line(&output.stderr, words);
    assert_eq!(stage.client.tcp_counters().active_opens, 3);

    let output = run(client().env("WARMWIRE_REQUIRE", "1"));
    assert!(output.status.code().is_some_and(|code| code != 0));
    assert_eq!(output.stdout, "");
    for word in words {
        assert!(output.stderr.contains(word), "{}", output.stderr);
    }
}

#[track_caller]
fn assert_one_line(stderr: &str, words: &[&str]) {
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
    assert!(stderr.starts_with("warmwire"), "{stderr}");
    for word in words {
        assert!(stderr.contains(word), "no {word:?} in: {stderr}");
    }
}

fn with(name: &str, value: &str) -> impl Fn(&Stage) -> Command {
    move |stage| {
        let mut client = stage.client.program(PEER);
        client.env(name, value);
        client
    }
}

#[test]
fn a_kernel_that_calls_itself_too_old() {
    let client = |stage: &Stage| stage.wrapped(&stage.client, &["setarch", "--uname-2.6"], PEER);
    falls_back(
        Backend::Packet,
        client,
        &["this is Linux 2.6", "needs Linux 5.14"],
    );
}

#[test]
#[ignore = "needs a guest: scripts/test-guests 5.10"]
fn linux_5_10() {
    let words = ["this is Linux 5.10", "needs Linux 5.14"];
    for backend in [Backend::Packet, Backend::Xdp] {
        falls_back(backend, |stage| stage.client.program(PEER), &words);
    }
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let report = run(stage.client.command(library("warmwire")).arg("doctor"));
    assert_eq!(report.status.code(), Some(1));
    assert!(
        words.iter().all(|word| report.stdout.contains(word)),
        "{}",
        report.stdout
    );
}

#[test]
fn no_privilege() {
    let powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"];
    for backend in [Backend::Packet, Backend::Verbs, Backend::Xdp] {
        let client = |stage: &Stage| stage.wrapped(&stage.client, &powerless, PEER);
        falls_back(backend, client, &["CAP_NET_RAW"]);
    }
}

#[test]
fn no_such_interface() {
    let client = with("WARMWIRE_INTERFACES", "eth7");
    falls_back(
        Backend::Packet,
        client,
        &["interface", "WARMWIRE_INTERFACES"],
    );
}

#[test]
fn no_verbs_device() {
    let client = with("SOFTVERBS_INTERFACES", "none");
    falls_back(Backend::Verbs, client, &["eth0", "device"]);
}

#[test]
fn no_verbs_library() {
    let client = with("WARMWIRE_VERBS_LIBRARY", "/nowhere/libibverbs.so");
    falls_back(Backend::Verbs, client, &["/nowhere/libibverbs.so"]);
}

#[test]
fn a_refused_rule() {
    let client = with("SOFTVERBS_FAIL", "create_flow:1+:EOPNOTSUPP");
    falls_back(Backend::Verbs, client, &["eth0", "rule"]);
}

#[test]
fn too_little_locked_memory() {
    let client = with("SOFTVERBS_MEMLOCK", "4096");
    falls_back(Backend::Verbs, client, &["ulimit -l"]);
}

/// What an offloaded client with this variable writes to stderr.
fn stderr_with(name: &str, value: &str) -> String {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let _server = listener(&stage, &["serve"]);
    let output = run(caller(&stage, &["talk 100"]).env(name, value)).success();
    assert_eq!(output.stdout, "");
    stage.assert_carried();
    output.stderr
}

#[test]
fn a_bad_setting_is_named_with_its_valid_values_and_the_default_is_used() {
    let words = ["WARMWIRE_PROFILE", "fastest", "latency", "efficient"];
    assert_one_line(&stderr_with("WARMWIRE_PROFILE", "fastest"), &words);
    let words = ["WARMWIRE_SPIN_US", "forever"];
    assert_one_line(&stderr_with("WARMWIRE_SPIN_US", "-1\nsecond line"), &words);
}

#[test]
fn letter_case_and_surrounding_spaces_do_not_matter() {
    assert_eq!(stderr_with("WARMWIRE_BACKEND", "  PacKet "), "");
}

#[test]
fn the_default_backend_needs_no_setting_and_no_rdma_device() {
    assert_eq!(stderr_with("WARMWIRE_BACKEND", ""), "");
}

#[test]
fn requiring_offload_changes_nothing_where_it_works() {
    assert_eq!(stderr_with("WARMWIRE_REQUIRE", "1"), "");
}

#[test]
fn the_fullest_log_goes_to_stderr_and_not_to_stdout() {
    assert!(stderr_with("WARMWIRE_LOG", "trace").contains("eth0"));
}

#[test]
fn a_log_file_that_cannot_be_opened_is_named() {
    let stderr = stderr_with("WARMWIRE_LOG_FILE", "/nowhere/log");
    assert_one_line(&stderr, &["/nowhere/log"]);
}
