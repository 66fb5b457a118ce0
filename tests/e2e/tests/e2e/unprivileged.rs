//! With `CAP_NET_RAW` but no `CAP_NET_ADMIN`, there is no hand-off, and offload only on request. Only
//! `packet` can show it: XDP and the software verbs device need that capability themselves.

use std::process::Command;

use warmwire_e2e::{End, Stage, traffic};
use warmwire_harness::{Backend, PATIENCE, Process, run, time_limit};

use crate::{PEER, listener};

fn limited(stage: &Stage, end: &End, steps: &[&str]) -> Command {
    let wrapper = ["setpriv", "--bounding-set=-net_admin", "--inh-caps=-all"];
    let mut peer = stage.wrapped(end, &wrapper, PEER);
    peer.args(steps);
    peer
}

/// A client that connects, and then takes these steps.
fn limited_caller(stage: &Stage, steps: &[&str]) -> Command {
    let mut peer = limited(
        stage,
        &stage.client,
        &[&format!("connect {}", stage.address)],
    );
    peer.args(steps);
    peer
}

#[test]
fn clients_are_offloaded_listeners_work_and_one_line_states_the_limit() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::new(Backend::Packet, Backend::Packet);
    let steps = [&format!("listen {}", stage.address), "serve"];
    let server = stage.serve(&mut limited(&stage, &stage.server, &steps));
    let client = run(&mut limited_caller(&stage, &["stream 1000000"])).success();
    for stderr in [client.stderr, server.stderr()] {
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        assert!(stderr.contains("CAP_NET_ADMIN"), "{stderr}");
    }
    Backend::Packet.assert_carried(stage.client.tcp_counters());
}

/// `program` as root in a container with Docker's default capabilities, and these settings.
fn in_docker(stage: &Stage, end: &End, settings: &[&str], program: &str) -> Command {
    let capabilities = "--bounding-set=-all,+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,\
        +setuid,+setpcap,+net_bind_service,+net_raw,+sys_chroot,+mknod,+audit_write,+setfcap";
    let mut command = stage.wrapped(end, &["setpriv", capabilities, "--inh-caps=-all"], "env");
    command
        .args(["-u", "WARMWIRE_BACKEND"])
        .args(settings)
        .arg(program);
    command
}

/// Its client and its server both use their connection in a forked child.
#[test]
fn rsync_works_with_dockers_default_capabilities_and_one_line_says_why_it_is_not_offloaded() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::new(Backend::Packet, Backend::Packet);
    let (root, bytes) = (stage.path(""), traffic::pattern(1_000_000));
    stage.write("original", &bytes);
    let settings = format!("use chroot = no\nuid = 0\ngid = 0\n[files]\npath = {root}\n");
    let settings = format!("--config={}", stage.write("rsyncd.conf", settings));
    let mut server = in_docker(&stage, &stage.server, &[], "rsync");
    let port = format!("--port={}", stage.address.port());
    server.args(["--daemon", "--no-detach", &settings, &port]);
    let server = stage.serve(server.arg(format!("--log-file={root}log")));
    let mut client = in_docker(&stage, &stage.client, &[], "rsync");
    client.arg(format!("rsync://{}/files/original", stage.address));
    let client = run(client.arg(stage.path("copy"))).success();
    assert!(stage.read("copy") == bytes);
    for stderr in [client.stderr, server.stderr()] {
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        for word in ["staying on the kernel", "CAP_NET_ADMIN", "WARMWIRE_BACKEND"] {
            assert!(stderr.contains(word), "{stderr}");
        }
    }
    Backend::Kernel.assert_carried(stage.client.tcp_counters());
}

#[test]
fn either_setting_asks_for_offload_without_hand_off() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let _server = listener(&stage, &["serve"]);
    for (setting, carrier) in [
        ("WARMWIRE_BACKEND=packet", Backend::Packet),
        ("WARMWIRE_REQUIRE=1", Backend::Packet),
        ("WARMWIRE_BACKEND=auto", Backend::Kernel),
    ] {
        let before = stage.client.tcp_counters();
        let mut client = in_docker(&stage, &stage.client, &[setting], PEER);
        run(client.args([&format!("connect {}", stage.address), "talk 50"])).success();
        carrier.assert_carried(stage.client.tcp_counters() - before);
    }
}

#[test]
fn exit_waits_until_the_peer_has_everything() {
    const LEN: usize = 5_000_000;
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let server = stage.listen();
    let client = Process::spawn(&mut limited_caller(&stage, &[&format!("send {LEN}")]));
    traffic::assert_pattern(&traffic::read_all(&traffic::accept(&server)).unwrap(), LEN);
    client.wait().success();
    stage.assert_carried();
}

#[test]
fn exit_does_not_wait_for_ever_on_a_peer_that_never_reads() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let server = stage.listen();
    rustix::net::sockopt::set_socket_recv_buffer_size(&server, 2048).unwrap();
    run(&mut limited_caller(&stage, &["send 10000"])).success();
    let cut_short = traffic::read_all(&traffic::accept(&server)).unwrap_err();
    assert_eq!(cut_short.kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
fn a_child_gets_an_error_and_the_parent_keeps_the_connection() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let _server = listener(&stage, &["serve"]);
    let steps = ["talk 50", "fork talk 1", "wait", "talk 50"];
    let output = run(&mut limited_caller(&stage, &steps)).success();
    assert_eq!(output.stdout, "[1]\n");
    assert!(output.stderr.contains("peer: talk 1: "));
    stage.assert_carried();
}
