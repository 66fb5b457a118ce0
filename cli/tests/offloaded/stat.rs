//! `warmwire stat`, and the C API that must agree with it.

use std::io::{Read, Write};

use serde_json::{Value, json};
use warmwire_harness::{Backend, Process, is_real_root, library, on_each_backend, run, wait_until};

use crate::scene::{OFFLOADED, Scene, stat, warmwire};

/// The listener, the loopback connection, the idle socket, and the connections to the server.
fn sockets(report: &Value) -> &[Value] {
    report["sockets"].as_array().unwrap()
}

fn says(value: &Value, text: &str) -> bool {
    value.to_string().contains(text)
}

fn each_socket_is_shown_with_its_carrier(backend: Backend) {
    let scene = Scene::new(backend);
    let (client, mut streams) = scene.start(&mut scene.env(), 2);
    // The kernel does not list an idle socket.
    let first = if backend == Backend::Kernel { 2 } else { 3 };
    streams[0].write_all(b"unread").unwrap();
    wait_until("the bytes are queued", || {
        sockets(&stat(&client))[first]["receive_queue"] == 6
    });
    let report = stat(&client);
    let connection = &sockets(&report)[first];
    assert_eq!(
        (&connection["state"], &connection["remote"]),
        (&json!("ESTAB"), &json!("198.51.100.2:7000")),
        "{report:#}"
    );
    assert_eq!(
        connection["local"],
        streams[0].peer_addr().unwrap().to_string()
    );
    backend.assert_carried(scene.net.client.tcp_counters() - loopback_handshake(backend));
    if backend == Backend::Kernel {
        assert_eq!(client.stdout(), "warm 38 38 38\noffloaded 0 0 0 0 0\n");
        return assert!(says(&connection["reason"], "not loaded"), "{report:#}");
    }
    assert_eq!(client.stdout(), OFFLOADED);
    let offloaded: Vec<_> = sockets(&report)
        .iter()
        .map(|socket| socket["offloaded"] == true)
        .collect();
    assert_eq!(offloaded, [true, false, false, true, true], "{report:#}");
    let (listener, local) = (&sockets(&report)[0], &sockets(&report)[1]);
    assert_eq!(
        [
            &listener["state"],
            &listener["receive_queue"],
            &listener["send_queue"]
        ],
        [&json!("LISTEN"), &json!(1), &json!(9)]
    );
    assert!(
        says(&local["reason"], "this host")
            && local["rtt_us"].is_u64()
            && connection["rtt_us"].is_u64()
    );

    let lane = &report["lanes"][0];
    assert!(
        backend
            .to_string()
            .starts_with(lane["backend"].as_str().unwrap())
            && lane["interface"] == "eth0"
    );
    assert_eq!(lane["tcp"]["active_opens"], 2);
    assert!(lane["ring"]["received_frames"].as_u64() >= Some(3));
    let buckets = report["connects"].as_array().unwrap().iter();
    assert_eq!(
        buckets
            .map(|bucket| bucket["count"].as_u64().unwrap())
            .sum::<u64>(),
        2
    );
    assert!(says(&report["warm_up"], "eth0"), "{report:#}");
}
on_each_backend!(each_socket_is_shown_with_its_carrier);

fn loopback_handshake(backend: Backend) -> warmwire_harness::TcpCounters {
    let opens = u64::from(backend != Backend::Kernel);
    warmwire_harness::TcpCounters {
        active_opens: opens,
        passive_opens: opens,
        ..Default::default()
    }
}

#[test]
fn a_process_without_privilege_says_so() {
    let scene = Scene::new(Backend::Packet);
    let mut launcher = scene.net.client.command("setpriv");
    launcher
        .args(["--bounding-set", "-all"])
        .arg(library("warmwire"))
        .arg("run");
    let (client, _streams) = scene.start(launcher.env("WARMWIRE_LOG", "off"), 1);
    let report = stat(&client);
    assert!(says(&report["warnings"], "CAP_NET_RAW"), "{report:#}");
    assert!(
        says(&sockets(&report)[2]["reason"], "without offload"),
        "{report:#}"
    );
}

#[test]
fn a_hostile_name_is_escaped_in_every_format() {
    let scene = Scene::new(Backend::Packet);
    let hostile = scene.path("a\x1b[2J\n\"b");
    std::fs::rename(scene.path("sockets"), &hostile).unwrap();
    std::os::unix::fs::symlink(&hostile, scene.path("sockets")).unwrap();
    let mut launcher = scene.env();
    let (client, _streams) = scene.start(
        launcher.args(["sh", "-c", "exec \"$(readlink \"$0\")\" \"$@\""]),
        1,
    );
    let pid = client.id().to_string();
    let output = |option| run(&mut warmwire(&["stat", option, &pid])).success().stdout;
    assert!(
        output("--").starts_with(&format!("Process {pid} (a\\u{{1b}}[2J\\n\"b): 2 of 4")),
        "{}",
        output("--")
    );
    assert!(output("--summary").contains("this host"));
    assert_eq!(stat(&client)["name"], "a\x1b[2J\n\"b");
    let labels = format!("pid=\"{pid}\",process=\"a\\\\u{{1b}}[2J\\\\n\\\"b\"");
    let metrics = output("--prometheus");
    for sample in [
        format!("warmwire_sockets{{{labels},offloaded=\"true\",reason=\"\"}} 2"),
        format!("warmwire_connect_seconds_bucket{{{labels},le=\"+Inf\"}} 1"),
    ] {
        assert!(
            metrics.lines().any(|line| line == sample),
            "no {sample} in\n{metrics}"
        );
    }
}

#[test]
fn a_blocking_read_counts_its_spin_hits() {
    let scene = Scene::new(Backend::Packet);
    let (client, mut stream) = scene.start_perl(
        scene.env().env("WARMWIRE_SPIN_US", "1000000"),
        "syswrite $socket, $_ while sysread $socket, $_, 1",
    );
    wait_until("more than the connect has hit", || {
        stream.write_all(b"x").unwrap();
        stream.read_exact(&mut [0]).unwrap();
        stat(&client)["lanes"][0]["spin_hits"].as_u64().unwrap() > 2
    });
}

#[test]
fn a_watch_repeats_until_the_process_ends() {
    let scene = Scene::new(Backend::Packet);
    let (client, _streams) = scene.start(&mut scene.env(), 1);
    let mut watch = Process::spawn(&mut warmwire(&[
        "stat",
        "--json",
        "--watch=0.05",
        &client.id().to_string(),
    ]));
    watch.wait_until("it repeats", |watch| watch.stdout().lines().count() > 1);
    client.wait().success();
    assert!(watch.wait().stderr.contains("no such process"));
}

#[test]
fn a_forked_worker_has_statistics_of_its_own() {
    let scene = Scene::new(Backend::Packet);
    let mut launcher = scene.env();
    let script = "use IO::Socket; my $child = fork; if ($child) { print \"$child\\n\"; close STDOUT; wait; exit }
                  my $socket = IO::Socket::INET->new('198.51.100.2:7000') or die; print STDERR 'connected'; <STDIN>";
    let mut parent = Process::spawn(launcher.args(["perl", "-e", script]));
    parent.wait_until("the child connects", |parent| {
        parent.stderr().contains("connected") && !parent.stdout().is_empty()
    });
    let child = run(&mut warmwire(&["stat", parent.stdout().trim()]))
        .success()
        .stdout;
    assert!(child.contains("1 of 1 TCP sockets offloaded"), "{child}");
    assert_eq!(sockets(&stat(&parent)).len(), 0);
}

#[test]
fn another_user_may_not_look() {
    if !is_real_root() {
        return warmwire_harness::skip("changing user needs real root");
    }
    let scene = Scene::new(Backend::Packet);
    let (client, _streams) = scene.start(&mut scene.env(), 1);
    run(std::process::Command::new("install")
        .arg(library("warmwire"))
        .arg(scene.path("warmwire")))
    .success();
    let mut stranger = std::process::Command::new("setpriv");
    stranger.current_dir(&scene.directory).args([
        "--reuid",
        "65534",
        "./warmwire",
        "stat",
        &client.id().to_string(),
    ]);
    let refused = run(&mut stranger);
    assert!(
        refused.status.code() == Some(1) && refused.stderr.contains("permission denied"),
        "{refused:?}"
    );
}
