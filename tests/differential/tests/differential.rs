//! Each test runs one group of scenarios on the kernel and on every backend at once.

use std::process::Command;

use warmwire_differential::Trial;
use warmwire_harness::{Backend, is_real_root, skip};

fn trial(group: &str) -> Trial<'static> {
    Trial::new(env!("CARGO_BIN_EXE_probe"), group)
}

macro_rules! trials {
    ($($name:ident: $trial:expr;)+) => {$(
        #[test]
        fn $name() {
            $trial.judge();
        }
    )+};
}

trials! {
    ways_in: trial("ways_in");
    flags: trial("flags");
    closing: trial("closing");
    connecting: trial("connecting");
    source_ports: trial("source_ports");
    listening: trial("listening");
    descriptors: trial("descriptors");
    option_values: trial("option_values");
    option_effects: trial("option_effects");
    option_path: trial("option_path");
    option_reports: trial("option_reports");
    wire: trial("wire");
    polling: trial("polling");
    epoll: trial("epoll");
    signals: trial("signals");
    signals_while_spinning: trial("signals").with("WARMWIRE_SPIN_US", "forever").only_on(Backend::Packet);
    threads: trial("threads");
    threads_while_spinning: trial("threads").with("WARMWIRE_SPIN_US", "20000").only_on(Backend::Packet);
    threads_that_never_spin: trial("threads").with("WARMWIRE_SPIN_US", "0");
    invisibility: trial("invisibility");
    io_uring: trial("io_uring");
    own_malloc: Trial::new(env!("CARGO_BIN_EXE_probe-with-own-malloc"), "threads").only_on(Backend::Packet);
    bad_input: trial("bad_input");
    random_sequences: trial("random");
    stress: trial("stress");
    handoff_by_fork: trial("handoff::fork");
    handoff_by_exec: trial("handoff::exec");
    handoff_by_spawn: trial("handoff::spawn");
    handoff_by_calls: trial("handoff::calls");
    handoff_by_exit: trial("handoff::exit");
    handoff_under_blocked_threads: trial("handoff::blocked");
    handoff_by_ring_failure: trial("handoff::ring_failure")
        .with("SOFTVERBS_FAULT", "qp_error:5000")
        .with("SOFTVERBS_FAIL", "modify_qp:4+:EIO")
        .only_on(Backend::Verbs);
    handoff_at_random: trial("handoff::lossy").losing(20);
    take_over: trial("take_over");
    process_reused_numbers: trial("process::reused_numbers");
    process_hidden_closes: trial("process::hidden_closes");
    process_dup2_races: trial("process::dup2_races");
    process_fork_races: trial("process::fork_races");
    process_spawn_races: trial("process::spawn_races");
    process_signal_delivery: trial("process::signal_delivery");
    process_fatal_signals: trial("process::fatal_signals");
    process_dispositions: trial("process::dispositions");
    process_small_stacks: trial("process::small_stacks");
    process_stack_depth: trial("process::stack_depth");
    process_limits: trial("process::limits");
}

/// There the kernel refuses to force a buffer's size, among other things.
#[test]
fn handoff_at_random_in_a_user_namespace() {
    if !is_real_root() {
        return skip("handoff_at_random is already in a user namespace");
    }
    let mut test = Command::new("unshare");
    test.args(["--map-root-user", "--net"]);
    // `xdp` cannot run there.
    test.env("DIFFERENTIAL_BACKENDS", "packet,verbs");
    test.arg(std::env::current_exe().expect("our own path"));
    let output = test
        .args(["--exact", "handoff_at_random", "--nocapture"])
        .output();
    let output = output.expect("unshare is installed");
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    println!("{text}");
    assert!(output.status.success() && text.contains("1 passed"));
}
