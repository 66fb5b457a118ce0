//! A verbs device that fails in the middle of a transfer.

use warmwire_e2e::Stage;
use warmwire_harness::{Backend, PATIENCE, run, time_limit};

use crate::{caller, listener};

const STREAM_LEN: u64 = 5_000_000;
const LARGEST_PAYLOAD: u64 = 1460;

/// Two connections, one after the other, lose nothing to `fault`, and the log stays short.
fn transfer_despite(fault: &str) -> Stage {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Verbs);
    let _server = listener(&stage, &["serve"]);
    let again = format!("connect {}", stage.address);
    let stream = format!("stream {STREAM_LEN}");
    let mut client = caller(&stage, &["talk 40", &stream, &again, "talk 100"]);
    let stderr = run(client.env("SOFTVERBS_FAULT", fault)).success().stderr;
    assert!(stderr.lines().count() <= 5, "{stderr}");
    stage
}

#[test]
fn a_failed_queue_pair_is_recovered() {
    transfer_despite("qp_error:60").assert_carried();
}

#[test]
fn a_failed_completion_queue_loses_no_byte() {
    transfer_despite("cq_error:60").assert_carried();
}

#[test]
fn when_the_device_dies_the_kernel_takes_over() {
    let stage = transfer_despite("device_fatal:60");
    let counters = stage.client.tcp_counters();
    assert_eq!(counters.active_opens, 1, "only the second connection");
    // The second connection has too few rounds to account for these.
    let least = STREAM_LEN / LARGEST_PAYLOAD / 2;
    assert!(
        counters.out_segs > least,
        "the kernel did not carry the stream: {counters:?}"
    );
}
