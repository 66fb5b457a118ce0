//! What keeps a connection within the host on the kernel.

use std::net::TcpStream;
use std::time::Duration;

use warmwire_e2e::PORT;
use warmwire_harness::{Backend, Process, run, wait_until};

use super::{OneHost, TALK, stat, warmwire};
use crate::{PEER, io_uring};

#[test]
fn a_peer_without_the_library_gets_ordinary_tcp() {
    let host = OneHost::new();
    let server = host.serve(host.plain(PEER));
    host.assert_shared(&mut host.call(host.preloaded(PEER), &[TALK]), 0, false);
    drop(server);
    let _server = host.serve(host.preloaded(PEER));
    host.assert_shared(&mut host.call(host.plain(PEER), &[TALK]), 0, false);
}

#[test]
fn either_end_can_switch_it_off_by_the_setting_or_the_rule_file() {
    let host = OneHost::new();
    let rules = |name, line: String| host.stage.write(name, line);
    let server_rule = rules("server", format!("use os tcp_server *:{PORT}\n"));
    let client_rule = rules("client", format!("use os tcp_client 127.0.0.1:{PORT}\n"));
    let other_rule = rules("other", "use os tcp_client *:1\n".into());
    let (on, off) = (
        ("WARMWIRE_RULES", &*other_rule),
        ("WARMWIRE_SAME_HOST", "0"),
    );
    for (server, client, is_shared) in [
        (on, on, true),
        (off, on, false),
        (on, off, false),
        (("WARMWIRE_RULES", &*server_rule), on, false),
        (on, ("WARMWIRE_RULES", &*client_rule), false),
    ] {
        let [server, client] = [server, client].map(|(name, value)| {
            let mut peer = host.preloaded(PEER);
            peer.env(name, value);
            peer
        });
        let _server = host.serve(server);
        host.assert_shared(&mut host.call(client, &[TALK]), 0, is_shared);
    }
}

fn add_rule(host: &OneHost, rule: &str) {
    host.stage.server.sh(&format!(
        "nft 'add table inet test
        add chain inet test input {{ type filter hook input priority 0; }}
        add rule inet test input {rule}'"
    ));
}

#[test]
fn a_rule_that_could_act_on_the_flow_keeps_it_on_the_kernel_or_sends_it_back() {
    let host = OneHost::new();
    let privileged = || host.stage.server.preloaded(Backend::Packet, PEER);
    add_rule(&host, "tcp dport 22 drop");
    let _server = host.serve(host.preloaded(PEER));
    let mut client = host.call(privileged(), &[TALK, TALK]);
    host.assert_shared(&mut client, 0, true);
    add_rule(
        &host,
        &format!("tcp dport {PORT} limit rate over 10000000/second drop"),
    );
    wait_until("it is back on the kernel", || {
        stat(&client)["sockets"][0]["reason"]
            .as_str()
            .is_some_and(|it| it.contains("firewall"))
    });
    host.assert_shared(&mut client, 1, false);
    host.assert_shared(&mut host.call(privileged(), &[TALK]), 0, false);
    let mut bypassing = privileged();
    bypassing.env("WARMWIRE_BYPASS_FIREWALL", "1");
    host.assert_shared(&mut host.call(bypassing, &[TALK]), 0, true);
}

const TRACKING_RULE: &str = "ct state invalid drop";

/// The thread that answers `warmwire stat` starts in the background.
fn wait_until_it_blames_tracking(process: &Process) {
    wait_until("`stat` gives the cause and the cure", || {
        let text = run(warmwire().args(["stat", &process.id().to_string()])).stdout;
        text.contains("the kernel tracks connections") && text.contains("WARMWIRE_BYPASS_FIREWALL")
    });
}

/// As on a host with Docker or ufw.
#[test]
fn a_sign_of_rules_that_cannot_be_read_keeps_it_on_the_kernel_and_both_ends_say_so() {
    let host = OneHost::new();
    add_rule(&host, TRACKING_RULE);
    let (server, mut client) = host.pair();
    host.assert_shared(&mut client, 0, false);
    wait_until_it_blames_tracking(&client);
    wait_until_it_blames_tracking(&server);
    drop(server);

    let bypassing = || {
        let mut peer = host.preloaded(PEER);
        peer.env("WARMWIRE_BYPASS_FIREWALL", "1");
        peer
    };
    let _server = host.serve(bypassing());
    host.assert_shared(&mut host.call(host.preloaded(PEER), &[TALK]), 0, false);
    host.assert_shared(&mut host.call(bypassing(), &[TALK]), 0, true);
}

#[test]
fn a_sign_that_appears_later_sends_it_back_once_it_is_used() {
    // One client waits for each answer, and the other never waits.
    for step in ["talk 1", "repeat 64 send 1"] {
        let (host, steps) = (OneHost::new(), [step; 50]);
        let mut server = host.preloaded(PEER);
        server.env("WARMWIRE_BYPASS_FIREWALL", "1");
        let _server = host.serve(server);
        let mut client = host.call(host.preloaded(PEER), &[&[TALK], &steps[..]].concat());
        host.assert_shared(&mut client, 0, true);
        add_rule(&host, TRACKING_RULE);
        // Another connection, for the kernel to track.
        let _other = (host.stage.server).enter(|| TcpStream::connect(host.stage.address).unwrap());
        // It looks at most four times a second.
        let has_left = (1..=steps.len()).any(|nth| {
            std::thread::sleep(Duration::from_millis(20));
            host.segments_of_step(&mut client, nth);
            stat(&client)["sockets"][0]["shared_memory"] != true
        });
        assert!(has_left, "{step}");
        wait_until_it_blames_tracking(&client);
    }
}

/// The kernel would answer the first touch of a page with `SIGBUS` once its commit limit is reached.
#[test]
fn strict_overcommit_keeps_it_on_the_kernel() {
    let host = OneHost::new();
    let _server = host.serve(host.preloaded(PEER));
    for (mode, is_shared) in [("1\n", true), ("2\n", false)] {
        // The setting is the whole machine's, so the client gets a mount namespace with a copy.
        let script = r#"mount --bind "$0" /proc/sys/vm/overcommit_memory && exec "$@""#;
        let mut client = host.preloaded("unshare");
        client.args(["-m", "sh", "-c", script, &host.stage.write("mode", mode)]);
        client.arg(PEER);
        host.assert_shared(&mut host.call(client, &[TALK]), 0, is_shared);
    }
}

#[test]
fn a_program_that_could_use_io_uring_unseen_stays_on_the_kernel() {
    if !io_uring::is_allowed() {
        return;
    }
    let (host, program) = (
        OneHost::new(),
        io_uring::build("uring-local", &["-l:liburing.a"]),
    );
    let _server = host.serve(host.preloaded(PEER));
    for is_trusted in [false, true] {
        let (before, mut client) = (host.segments(), host.preloaded(&program));
        client.env("WARMWIRE_TRUST_IO_URING", u8::from(is_trusted).to_string());
        run(client.args(["files", "call", "127.0.0.1", &PORT.to_string()])).success();
        // It makes a hundred round trips.
        assert_eq!(host.segments() - before < 200, is_trusted);
    }
}
