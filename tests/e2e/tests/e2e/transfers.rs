//! Everyday tools, as client and as server, against the kernel and against ourselves.

use std::io::{Read, Write};

use warmwire_e2e::servers::{curl, nginx, redis, redis_client};
use warmwire_e2e::traffic::{self, assert_pattern, pattern};
use warmwire_e2e::{PORT, Stage};
use warmwire_harness::{Backend, PATIENCE, Process, on_each_backend, run, time_limit, wait_until};

use crate::{caller, listener, peer};

on_each_backend!(
    curl_downloads_50_mb_from_nginx,
    curl_downloads_over_ipv6,
    curl_downloads_with_the_links_offloads_off,
    curl_downloads_through_a_gateway_that_was_never_resolved,
    socat_echoes_a_stream,
    sockperf_plays_ping_pong,
    iperf3_sends_both_ways,
    redis_answers_redis_cli,
    every_profile_carries_traffic,
    a_sender_that_exits_at_once_loses_nothing,
    rapid_reconnects_succeed,
);

fn download(stage: &Stage, len: usize) {
    stage.write("file", pattern(len));
    let _nginx = nginx(stage);
    let mut curl = curl(stage, &stage.client, "file");
    let curl = run(curl.args(["--output", &stage.path("copy")])).success();
    assert_eq!((&*curl.stdout, &*curl.stderr), ("", ""));
    assert_pattern(&stage.read("copy"), len);
    stage.assert_carried();
}

fn curl_downloads_50_mb_from_nginx(backend: Backend) {
    Stage::each(backend).for_each(|stage| download(&stage, 50_000_000));
}

fn curl_downloads_over_ipv6(backend: Backend) {
    Stage::each(backend).for_each(|stage| download(&stage.over_ipv6(), 5_000_000));
}

fn curl_downloads_with_the_links_offloads_off(backend: Backend) {
    for stage in Stage::each(backend) {
        for end in [&stage.client, &stage.server] {
            end.sh("ethtool -K eth0 rx off tx off sg off tso off gso off gro off");
        }
        download(&stage, 5_000_000);
    }
}

fn curl_downloads_through_a_gateway_that_was_never_resolved(backend: Backend) {
    download(
        &Stage::routed(backend.routed(), backend, backend),
        1_000_000,
    );
}

fn socat_echoes_a_stream(backend: Backend) {
    const LEN: usize = 5_000_000;
    for stage in Stage::each(backend) {
        // socat writes to its own pipe, which has room for a page whenever it polls writable.
        let mut server = stage.server.program("socat");
        server.args(["-b4096", "-t100", &format!("TCP-LISTEN:{PORT}"), "PIPE"]);
        let _server = stage.serve_offloaded(&mut server);
        let (file, copy) = (stage.write("file", pattern(LEN)), stage.path("copy"));
        let mut client = stage.client.program("socat");
        client.args(["-t100", &format!("OPEN:{file}!!CREATE:{copy}")]);
        // The server must not exit first, which would leave its last bytes to the kernel.
        run(client.arg(format!("TCP:{},shut-none,readbytes={LEN}", stage.address))).success();
        assert_pattern(&stage.read("copy"), LEN);
        stage.assert_carried();
    }
}

fn sockperf_plays_ping_pong(backend: Backend) {
    // sockperf sleeps for seconds before it starts, so the placements run side by side.
    let play = |stage: Stage| {
        let target = ["--tcp", "-i", &stage.ip(), "-p", &PORT.to_string()].map(str::to_owned);
        let server =
            stage.serve_offloaded(stage.server.program("sockperf").arg("server").args(&target));
        let mut client = stage.client.program("sockperf");
        client.args("ping-pong -m 64 -t 1 --mps 2000 --data-integrity".split(' '));
        (Process::spawn(client.args(&target)), server, stage)
    };
    for (client, _server, stage) in Stage::each(backend).map(play).collect::<Vec<_>>() {
        let report = client.wait().success().stdout;
        assert!(report.contains("[Total Run]"), "{report}");
        assert!(!report.contains("ERROR"), "{report}");
        stage.assert_carried();
    }
}

fn iperf3_sends_both_ways(backend: Backend) {
    for stage in Stage::each(backend) {
        let port = ["--port", &PORT.to_string()].map(str::to_owned);
        let mut server = stage.server.program("iperf3");
        let mut server = stage.serve(server.args(["--server", "--forceflush"]).args(&port));
        for (test, direction) in [(1, "--parallel=2"), (2, "--reverse")] {
            // It makes a new listener for each test.
            server.wait_for_output(&format!("(test #{test})"));
            let mut client = stage.client.program("iperf3");
            client.args(["--client", &stage.ip(), "--bytes=20M", direction]);
            let report = run(client.args(&port)).success().stdout;
            assert!(report.contains("iperf Done"), "{report}");
        }
        stage.assert_carried_many(5);
    }
}

fn redis_answers_redis_cli(backend: Backend) {
    for stage in Stage::each(backend) {
        let _redis = redis(&stage);
        let mut count = redis_client(&stage, "redis-cli");
        let answers = run(count.args(["-r", "500", "incr", "n"])).success().stdout;
        let expected: String = (1..=500).map(|n| format!("{n}\n")).collect();
        assert_eq!(answers, expected);
        stage.assert_carried();
    }
}

fn every_profile_carries_traffic(backend: Backend) {
    let stage = Stage::client_on(backend);
    let _server = listener(&stage, &["serve"]);
    for profile in ["default", "latency", "throughput", "efficient"] {
        let mut client = caller(&stage, &["talk 100", "stream 1000000"]);
        let client = run(client.env("WARMWIRE_PROFILE", profile)).success();
        assert_eq!(client.stderr, "");
    }
    stage.assert_carried_many(4);
}

fn a_sender_that_exits_at_once_loses_nothing(backend: Backend) {
    // More than the receiver's window, and less than the two ends buffer between them.
    const LEN: usize = 30_000;
    for ending in ["close", "say leaving it open"] {
        let stage = Stage::client_on(backend);
        let listener = stage.listen();
        rustix::net::sockopt::set_socket_recv_buffer_size(&listener, 8192).unwrap();
        stage
            .client
            .sysctl("net/ipv4/tcp_wmem", "4096 131072 4194304");
        run(&mut caller(&stage, &[&format!("send {LEN}"), ending])).success();
        let received = traffic::read_all(&traffic::accept(&listener)).unwrap();
        assert_pattern(&received, LEN);
        stage.client.assert_began_offloaded();
    }
}

fn rapid_reconnects_succeed(backend: Backend) {
    for stage in Stage::each(backend) {
        // The server closes first and keeps TIME_WAIT, and the client has few ports to come from.
        stage
            .client
            .sysctl("net/ipv4/ip_local_port_range", "40960 41215");
        let _server = listener(&stage, &["repeat 1000 accept, send 10, close", "pause"]);
        let steps = format!("repeat 1000 connect {}, receive 10, close", stage.address);
        run(&mut peer(&stage.client, &[&steps])).success();
        stage.assert_carried();
    }
}

#[test]
fn a_woken_reader_gets_all_that_came_while_it_slept() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let server = stage.listen();
    let script = format!(
        "import socket; s = socket.create_connection(('{}', {PORT})); s.send(b'?'); print(s.recv(99)); s.recv(1)",
        stage.ip()
    );
    let mut client = Process::spawn(stage.client.program("python3").args(["-uc", &script]));
    let mut stream = traffic::accept(&server);
    stream.set_nodelay(true).unwrap();
    stream.read_exact(&mut [0]).unwrap();
    let stat = format!("/proc/{}/stat", client.id());
    let is_in = |state| std::fs::read_to_string(&stat).unwrap().contains(state);
    wait_until("it sleeps", || is_in(") S "));
    client.signal(libc::SIGSTOP);
    wait_until("it has stopped", || is_in(") T "));
    // On veth, a frame is in the ring when its write returns.
    for part in ["head, ", "body"] {
        stream.write_all(part.as_bytes()).unwrap();
    }
    client.signal(libc::SIGCONT);
    client.wait_for_output("\n");
    assert_eq!(client.stdout(), "b'head, body'\n");
    stage.assert_carried();
}
