//! Each test runs one group of scenarios on the kernel and on every backend at once.

use std::process::Command;

use warmwire_differential::SameHost::{BesideRings, WithoutRings};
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
    timestamps: trial("timestamps");
    wire: trial("wire");
    polling: trial("polling");
    epoll: trial("epoll");
    busy_loops: trial("busy_loops");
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

trials! {
    udp_transfers: trial("udp::transfers");
    udp_addresses: trial("udp::addresses");
    udp_options: trial("udp::options");
    udp_errors: trial("udp::errors");
    udp_waiting: trial("udp::waiting");
    udp_waiting_while_spinning: trial("udp::waiting").with("WARMWIRE_SPIN_US", "forever").only_on(Backend::Packet);
    udp_timestamps: trial("udp::timestamps");
    udp_processes: trial("udp::processes");
    udp_multicast: trial("udp::multicast");
    udp_random: trial("udp::random");
}

trials! {
    same_host_ways_in: trial("ways_in").on_one_host(WithoutRings, &[]);
    same_host_flags: trial("flags").on_one_host(WithoutRings, &[]);
    same_host_closing: trial("closing").on_one_host(BesideRings, &[]);
    same_host_descriptors: trial("descriptors").on_one_host(WithoutRings, &[]);
    same_host_polling: trial("polling").on_one_host(BesideRings, &[]);
    same_host_epoll: trial("epoll").on_one_host(BesideRings, &[]);
    same_host_signals: trial("signals").on_one_host(WithoutRings, &[]);
    same_host_threads: trial("threads").on_one_host(WithoutRings, &[]);
    same_host_bad_input: trial("bad_input").on_one_host(WithoutRings, &[]);
    same_host_random: trial("random").with("DIFFERENTIAL_SEQUENCES", "100").on_one_host(WithoutRings, &[]);
    same_host_stress: trial("stress").on_one_host(WithoutRings, &[]);
    same_host_option_effects: trial("option_effects").on_one_host(BesideRings, &[
        // Shared memory holds nothing back, and the other two look at the wire.
        "uncorking_sends", "class_and_hop_limit_reach_the_wire", "marks_are_for_one_family",
    ]);
    // That scenario's peer is a neighbour on the link.
    same_host_connecting: trial("connecting").on_one_host(WithoutRings, &["link_local_addresses_have_a_scope"]);
    same_host_invisibility: trial("invisibility").on_one_host(WithoutRings, &[]);
    same_host_process_dispositions: trial("process::dispositions").on_one_host(WithoutRings, &[]);
    same_host_process_limits: trial("process::limits").on_one_host(WithoutRings, &[]);
    same_host_listening: trial("listening").on_one_host(WithoutRings, &[]);
    same_host_handoff_fork: trial("handoff::fork").on_one_host(BesideRings, &[]);
    same_host_handoff_exec: trial("handoff::exec").on_one_host(WithoutRings, &[]);
    same_host_handoff_spawn: trial("handoff::spawn").on_one_host(WithoutRings, &[]);
    same_host_handoff_calls: trial("handoff::calls").on_one_host(WithoutRings, &[]);
    same_host_handoff_exit: trial("handoff::exit").on_one_host(WithoutRings, &[]);
    same_host_handoff_blocked: trial("handoff::blocked").on_one_host(WithoutRings, &[]);
    same_host_process_reused_numbers: trial("process::reused_numbers").on_one_host(WithoutRings, &[]);
    same_host_process_hidden_closes: trial("process::hidden_closes").on_one_host(WithoutRings, &[]);
    same_host_process_dup2_races: trial("process::dup2_races").on_one_host(WithoutRings, &[]);
    same_host_process_signal_delivery: trial("process::signal_delivery").on_one_host(WithoutRings, &[]);
    same_host_process_fatal_signals: trial("process::fatal_signals").on_one_host(WithoutRings, &[]);
    same_host_process_small_stacks: trial("process::small_stacks").on_one_host(WithoutRings, &[]);
    same_host_process_stack_depth: trial("process::stack_depth").on_one_host(WithoutRings, &[]);
    same_host_process_fork_races: trial("process::fork_races").on_one_host(WithoutRings, &[]);
    same_host_process_spawn_races: trial("process::spawn_races").on_one_host(WithoutRings, &[]);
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
