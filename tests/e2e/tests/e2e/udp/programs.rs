//! Debian's programs over UDP and multicast.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde_json::Value;
use warmwire_e2e::{End, PORT, can_change_user};
use warmwire_harness::{Backend, CLIENT_V4, Process, SERVER_V4, SERVER_V6, on_each_backend, run};

use super::{assert_carried, group, stage, takes_multicast};
use crate::program_source;

on_each_backend!(
    that carries_udp:
    sockperf_plays_ping_pong_by_unicast_and_multicast,
    iperf3_sends_both_ways,
    unbound_answers_queries,
    zeromq_publishes_over_epgm,
);

/// Like [`assert_carried`], where the kernel delivers multicast on `xdp`.
#[track_caller]
fn assert_multicast_carried(end: &End) {
    /// sockperf's server warms up with two datagrams above the MTU.
    const LONG: u64 = 2;
    let counters = end.udp_counters();
    let by_rings = (counters.in_datagrams == 0, counters.out_datagrams <= LONG);
    assert_eq!(
        by_rings,
        (takes_multicast(end), end.offloads()),
        "{counters:?}"
    );
}

fn sockperf_plays_ping_pong_by_unicast_and_multicast(backend: Backend) {
    // sockperf sleeps for seconds before it starts, so the two run side by side.
    let games = [false, true].map(|is_multicast| {
        let stage = stage(backend, backend);
        let address = if is_multicast {
            group(&stage, 1)
        } else {
            stage.address
        };
        let target = ["-i", &address.ip().to_string(), "-p", &PORT.to_string()].map(str::to_owned);
        let mut server =
            Process::spawn(stage.server.program("sockperf").arg("server").args(&target));
        server.wait_for_output("to block on socket");
        let mut client = stage.client.program("sockperf");
        client.args("ping-pong -m 64 -t 1 --mps 2000 --data-integrity".split(' '));
        (
            Process::spawn(client.args(&target)),
            server,
            stage,
            is_multicast,
        )
    });
    for (client, _server, stage, is_multicast) in games {
        let report = client.wait().success().stdout;
        let flawless =
            "# dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0";
        assert!(
            report.contains(flawless) && !report.contains("ERROR"),
            "{report}"
        );
        let check = if is_multicast {
            assert_multicast_carried
        } else {
            assert_carried
        };
        [&stage.client, &stage.server].into_iter().for_each(check);
    }
}

fn iperf3_sends_both_ways(backend: Backend) {
    let stage = stage(backend, backend);
    let port = ["--port", &PORT.to_string()].map(str::to_owned);
    let mut server = stage.server.program("iperf3");
    let mut server = stage.serve(server.args(["--server", "--forceflush"]).args(&port));
    for (test, direction) in [(1, None), (2, Some("--reverse"))] {
        server.wait_for_output(&format!("(test #{test})"));
        let mut client = stage.client.program("iperf3");
        client
            .args(["--client", &stage.ip()])
            .args(direction)
            .args(&port);
        // A default buffer holds them all, so none is lost however late its reader is.
        client.args("--udp --json --length 64 --blockcount 200 --bitrate 500K".split(' '));
        let report: Value = serde_json::from_str(&run(&mut client).success().stdout).unwrap();
        let stream = &report["end"]["streams"][0]["udp"];
        assert!(stream["packets"].as_u64() >= Some(200), "{stream}");
        assert!(
            stream["lost_packets"] == 0 && stream["out_of_order"] == 0,
            "{stream}"
        );
    }
    assert_carried(&stage.client);
    assert_carried(&stage.server);
}

/// It has Debian's defaults, so it shares its port by `SO_REUSEPORT` and drops root. On the wildcard
/// address it answers with packet info.
fn unbound_answers_queries(backend: Backend) {
    if !can_change_user() {
        return;
    }
    let named = format!("interface: {SERVER_V4}\n interface: {SERVER_V6}");
    for interfaces in [&named, "interface-automatic: yes"] {
        let stage = stage(Backend::Kernel, backend);
        let configuration = format!(
            "server:
                 {interfaces}
                 access-control: 198.51.100.0/24 allow
                 access-control: 2001:db8::/32 allow
                 directory: \"{}\"
                 use-syslog: no
                 local-zone: . refuse
                 local-data: \"feed.example. A 203.0.113.7\"",
            stage.path("")
        );
        let file = stage.write("unbound.conf", configuration);
        let mut unbound = Process::spawn(
            stage
                .server
                .program("unbound")
                .args(["-d", "-p", "-c", &file]),
        );
        unbound.wait_for_output("start of service");
        for server in [IpAddr::from(SERVER_V4), SERVER_V6.into()] {
            stage
                .client
                .enter(|| (0..100).for_each(|id| look_up((server, 53).into(), id)));
        }
        assert_carried(&stage.server);
    }
}

/// From a new port, as a resolver does.
fn look_up(server: SocketAddr, id: u8) {
    let socket = warmwire_e2e::datagrams::unbound(server.ip()).unwrap();
    socket.connect(server).unwrap();
    let header = [0, id, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    socket
        .send(&[&header[..], b"\x04feed\x07example\0\0\x01\0\x01"].concat())
        .unwrap();
    let mut answer = [0; 512];
    let len = socket.recv(&mut answer).unwrap();
    let answer = &answer[..len];
    assert!(
        answer.starts_with(&[0, id]) && answer.ends_with(&[203, 0, 113, 7]),
        "{answer:?}"
    );
}

fn zeromq_publishes_over_epgm(backend: Backend) {
    const MESSAGES: u64 = 500;
    let stage = stage(backend, backend);
    let start = |end: &End, role: &str, ip: Ipv4Addr| {
        // Given the interface's name, OpenPGM would ask DNS for the host's.
        let endpoint = format!("epgm://{ip};{}", group(&stage, 1));
        let mut python = end.program("/usr/bin/python3");
        python.args([
            &program_source("zeromq_epgm.py"),
            role,
            &endpoint,
            &MESSAGES.to_string(),
        ]);
        Process::spawn(&mut python)
    };
    let _publisher = start(&stage.client, "publish", CLIENT_V4);
    start(&stage.server, "subscribe", SERVER_V4)
        .wait()
        .success();
    let (publisher, subscriber) = (stage.client.udp_counters(), stage.server.udp_counters());
    println!("{publisher:?} {subscriber:?}");
    assert_eq!(
        publisher.out_datagrams < MESSAGES / 10,
        stage.client.offloads()
    );
    assert_eq!(
        subscriber.in_datagrams < MESSAGES / 10,
        takes_multicast(&stage.server)
    );
}
