//! `warmwire stat` and `warmwire capture`, on a process with rings and on one without.

use std::process::Command;

use warmwire_harness::{Backend, Process, run};

use super::{OneHost, TALK, stat, warmwire};
use crate::PEER;

fn clients(host: &OneHost) -> [Command; 2] {
    let mut with_rings = host.stage.server.preloaded(Backend::Packet, PEER);
    with_rings.env("WARMWIRE_REQUIRE", "all");
    [host.preloaded(PEER), with_rings]
}

#[test]
fn stat_shows_shared_memory_and_counts_the_move() {
    let host = OneHost::new();
    let _server = host.serve(host.preloaded(PEER));
    for client in clients(&host) {
        let mut client = host.call(client, &[TALK]);
        host.assert_shared(&mut client, 0, true);
        // The thread that answers starts in the background.
        warmwire_harness::wait_until("it answers", || {
            stat(&client)["sockets"][0]["shared_memory"] == true
        });
        assert_eq!(stat(&client)["sockets"][0]["offloaded"], true);
        let text = run(warmwire().args(["stat", &client.id().to_string()]))
            .success()
            .stdout;
        assert!(
            text.contains("yes: shared memory") && !text.contains("Warning"),
            "{text}"
        );
        assert!(
            text.contains("1 left to kernel, 0 handed off, 1 taken over"),
            "{text}"
        );
    }
}

#[test]
fn tcpdump_reads_a_capture_of_both_directions() {
    for (address, shown) in [
        ("127.0.0.1:7000", "127.0.0.1.7000"),
        ("[::1]:7000", "::1.7000"),
    ] {
        let mut host = OneHost::new();
        host.stage.address = address.parse().unwrap();
        let _server = host.serve(host.preloaded(PEER));
        for client in clients(&host) {
            let (mut client, file) = (host.call(client, &["talk 3"]), host.stage.path("trace"));
            warmwire_harness::wait_until("it answers", || {
                stat(&client)["sockets"][0]["shared_memory"] == true
            });
            let mut capture = Process::spawn(warmwire().args([
                "capture",
                "-c6",
                "-w",
                &file,
                &client.id().to_string(),
            ]));
            capture.wait_for_output("capturing");
            host.segments_of_step(&mut client, 0);
            capture.wait().success();
            let text = host
                .stage
                .server
                .sh(&format!("tcpdump -Z root -vnAr - < '{file}'"));
            let count = |part: &str| text.matches(part).count();
            let seen = [
                format!("> {shown}"),
                format!("{shown} >"),
                format!("{:063}", 2),
                "bad cksum".into(),
            ];
            assert_eq!(seen.map(|part| count(&part)), [3, 3, 2, 0], "{text}");
        }
    }
}
