//! The model passes what a card would send, and catches what it must.

use std::process::Command;
use std::sync::LazyLock;

use warmwire_harness::connectx::CARDS;
use warmwire_harness::{Finished, Host, PATIENCE, Process, run, time_limit};

const MODEL: &str = env!("CARGO_BIN_EXE_with-connectx");
const CONNECTX_4_LX: &str = CARDS[0];
const CONNECTX_5: &str = CARDS[1];

static SENDER: LazyLock<&str> = LazyLock::new(|| {
    let program = concat!(env!("CARGO_TARGET_TMPDIR"), "/connectx-sender");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sender.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-Wall", "-Werror", "-pthread", "-o", program, source]);
    run(compiler.args(["-libverbs", "-lmlx5"])).success();
    program
});

/// Runs `sender.c` above the model, which has the given options besides the card.
fn send(card: &str, options: &[&str], case: &str) -> Finished {
    let _limit = time_limit(PATIENCE * 2);
    let host = Host::new();
    host.link("near", &host, "far", "");
    let mut model = host.command(MODEL);
    model.args(["--card", card, "--interfaces", "near"]);
    run(model.args(options).arg(*SENDER).args(case.split(' ')))
}

#[track_caller]
fn assert_sent(finished: Finished, payload: &str) {
    let finished = finished.success();
    assert_eq!(finished.stdout, format!("success\n{payload}\n"));
    assert_eq!(finished.stderr, "");
}

#[track_caller]
fn assert_rejected(finished: &Finished, cause: &str, output: &str) {
    let is_named = |line: &str| line.starts_with("with-connectx: rejected") && line.contains(cause);
    assert!(finished.stderr.lines().any(is_named), "{finished:?}");
    assert!(finished.stdout.ends_with(output), "{finished:?}");
    assert_eq!(finished.status.code(), Some(125));
}

const NOTHING_SENT: &str = "local QP operation error\n\n";

#[test]
fn libmlx5_sends_an_earlier_requests_bytes_for_tso_in_the_last_block() {
    let sent = send(CONNECTX_5, &["--unchecked"], "last-block").success();
    let (status, payload) = sent.stdout.split_once('\n').unwrap();
    assert_eq!(status, "success");
    assert!(payload.contains("earlier earlier"), "{payload}");
    assert!(!payload.contains("0123456789"), "{payload}");
    for card in CARDS {
        assert_rejected(&send(card, &[], "last-block"), "it is stale", NOTHING_SENT);
    }
}

#[test]
fn libmlx5_loses_18_bytes_of_tso_behind_an_inline_send_on_a_connectx_4() {
    let payload = "0123456789".repeat(30);
    let case = "behind-inline";
    assert_sent(send(CONNECTX_5, &[], case), &payload);
    assert_sent(send(CONNECTX_4_LX, &["--unchecked"], case), &payload[18..]);
    let cause = "describes 300 bytes of payload, and it carries 282";
    assert_rejected(&send(CONNECTX_4_LX, &[], case), cause, NOTHING_SENT);
}

#[test]
fn a_descriptor_written_by_hand_is_sent_once_its_doorbell_rings() {
    for card in CARDS {
        assert_sent(send(card, &[], "by-hand"), "by hand");
    }
    let unrung = send(CONNECTX_5, &[], "by-hand no-doorbell").success();
    assert_eq!(unrung.stdout, "no completion\n\n");
}

#[test]
fn each_malformed_descriptor_is_named_and_not_sent() {
    const UNREGISTERED: &str = "local protection error\n\n";
    for (change, cause, output) in [
        ("2 7", "it carries the index 7", NOTHING_SENT),
        ("3 8", "no opcode 0x8", NOTHING_SENT),
        ("3 14", "TSO needs a segment size", NOTHING_SENT),
        ("4 1", "another queue pair", NOTHING_SENT),
        ("7 0", "its 0 units", NOTHING_SENT),
        ("7 2", "its 2 units", NOTHING_SENT),
        ("7 5", "its 5 units", NOTHING_SENT),
        ("20 64", "not the flags 0x40", NOTHING_SENT),
        ("29 14", "and this card needs 18", NOTHING_SENT),
        ("48 128", "its 4 units", NOTHING_SENT),
        ("49 8", "too short or too long", NOTHING_SENT),
        ("51 0", "an empty pointer", NOTHING_SENT),
        ("50 16", "not registered", UNREGISTERED),
        ("52 1", "not registered", UNREGISTERED),
        ("unwritten", "index 0", "operation error\nby hand\n"),
        ("overfull", "more than the queue holds", "no completion\n\n"),
    ] {
        let finished = send(CONNECTX_4_LX, &[], &format!("by-hand {change}"));
        assert_rejected(&finished, cause, output);
    }
}

#[test]
fn an_overrun_completion_queue_raises_its_event() {
    assert_rejected(&send(CONNECTX_5, &[], "overrun"), "overrun", "CQ error\n");
}

#[test]
fn a_pair_and_a_rule_need_cap_net_raw_in_the_calling_thread() {
    let outcome = send(CONNECTX_5, &[], "unprivileged").success().stdout;
    assert_eq!(outcome, "pair 1, rule 1\npair 0, rule 0\n");
}

#[test]
fn the_program_keeps_its_status_and_signals_and_the_machine_its_dev() {
    let _limit = time_limit(PATIENCE * 2);
    let host = Host::new();
    let shell = |script| {
        let mut model = host.command(MODEL);
        Process::spawn(model.args(["sh", "-c", script]))
    };
    let had_nodes = std::fs::exists("/dev/connectx").unwrap();
    let mut waiting = shell("test -c /dev/infiniband/uverbs0 && echo ready >/dev/stdout && read x");
    waiting.wait_for_output("ready");
    assert_eq!(std::fs::exists("/dev/connectx").unwrap(), had_nodes);
    waiting.signal(libc::SIGTERM);
    waiting.wait_until("it ends", |_| host.processes().is_empty());
    assert_eq!(waiting.wait().status.code(), Some(128 + libc::SIGTERM));

    let daemon = shell("(sleep 0.1; echo late) & exit 3").wait();
    assert_eq!((daemon.status.code(), &*daemon.stdout), (Some(3), "late\n"));

    let missing = run(host.command(MODEL).arg("/no/such/program"));
    assert_eq!(missing.status.code(), Some(127));
    assert!(missing.stderr.contains("cannot run \"/no/such/program\""));
}
