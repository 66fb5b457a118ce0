//! A `packet` ring is small until frames come in a burst.

use warmwire_e2e::{Stage, traffic};
use warmwire_harness::{Backend, PATIENCE, Process, time_limit, wait_until};

use crate::{listener, peer};

const SMALL: u64 = 1280 << 10;
const LARGE: u64 = 8 << 20;

/// The sizes of the rings that a process has mapped.
fn rings(process: &Process) -> Vec<u64> {
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", process.id())).unwrap();
    let size = |row: &str| {
        let (start, end) = row.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    let sockets = maps.lines().filter(|row| row.contains("socket:["));
    sockets.map(|row| size(row).unwrap()).collect()
}

fn grows_under_a_stream(steps: &[&str]) {
    let _limit = time_limit(PATIENCE * 2);
    let stage = Stage::server_on(Backend::Packet);
    // Otherwise a burst is a few long frames.
    stage.client.sh("ethtool -K eth0 tso off gso off");
    let mut server = listener(&stage, steps);
    server.wait_for_output("serving");
    let stream = stage.connect();
    traffic::talk(&stream, 100).unwrap();
    assert_eq!(rings(&server), [SMALL]);
    wait_until("the ring has grown", || {
        traffic::stream_through(&stream, 2_000_000).unwrap();
        rings(&server) == [LARGE]
    });
    traffic::talk(&stream, 100).unwrap();
    traffic::talk(&stage.connect(), 100).unwrap();
    stage.assert_carried();
    wait_until("the small ring is closed", || {
        stage.server.sh("ss -H0n").lines().count() == 1
    });
    drop(server);
    stage.server.assert_nothing_is_left();
}

#[test]
fn a_ring_grows_under_a_stream_and_loses_no_byte() {
    grows_under_a_stream(&["say serving", "serve"]);
}

#[test]
fn so_does_that_of_a_process_that_has_dropped_root() {
    if warmwire_e2e::can_change_user() {
        grows_under_a_stream(&["drop-root", "say serving", "serve"]);
    }
}

#[test]
fn the_latency_profile_starts_with_a_large_ring() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::server_on(Backend::Packet);
    let listen = format!("listen {}", stage.address);
    let mut server = peer(&stage.server, &[&listen, "say listening", "pause"]);
    let mut server = Process::spawn(server.env("WARMWIRE_PROFILE", "latency"));
    server.wait_for_output("listening");
    assert_eq!(rings(&server), [LARGE]);
}
