//! Clients that connect from a port of their own.

use std::io::Write;
use std::net::TcpStream;

use warmwire_e2e::Stage;
use warmwire_e2e::servers::{curl, nginx};
use warmwire_e2e::traffic::{self, assert_pattern, pattern};
use warmwire_e2e::ufw::behind_ufw;
use warmwire_harness::{Backend, PATIENCE, Process, on_each_backend, run, time_limit, wait_until};

use crate::{peer, resume};

const OWN: u16 = 20_000;

on_each_backend!(
    curl_downloads_from_a_fixed_port,
    a_gateway_that_restarts_gets_its_port_again,
);

fn download(stage: &Stage) {
    const LEN: usize = 2_000_000;
    stage.write("file", pattern(LEN));
    let _nginx = nginx(stage);
    let mut curl = curl(stage, &stage.client, "file");
    curl.args([
        "--local-port",
        &OWN.to_string(),
        "--write-out",
        "%{local_port}",
    ]);
    let curl = run(curl.args(["--output", &stage.path("copy")])).success();
    assert_eq!((curl.stdout, &*curl.stderr), (OWN.to_string(), ""));
    assert_pattern(&stage.read("copy"), LEN);
    stage.assert_carried();
}

fn curl_downloads_from_a_fixed_port(backend: Backend) {
    download(&Stage::client_on(backend));
    download(&Stage::client_on(backend).over_ipv6());
}

#[test]
fn curl_downloads_from_a_fixed_port_behind_ufw() {
    let _limit = time_limit(PATIENCE * 2);
    let stage = || Stage::client_on(Backend::Packet);
    for stage in [stage(), stage().over_ipv6()] {
        behind_ufw(&stage.client, &[]);
        download(&stage);
    }
}

#[test]
fn a_fixed_port_does_not_get_past_the_firewall() {
    let _limit = time_limit(PATIENCE);
    let (ip, port) = (warmwire_harness::SERVER_V4, warmwire_e2e::PORT);
    for (hook, rule) in [
        (
            "output",
            format!("ip daddr {ip} tcp dport {port} counter drop"),
        ),
        (
            "input",
            format!("iif eth0 ip saddr {ip} tcp sport {port} counter drop"),
        ),
    ] {
        let stage = Stage::client_on(Backend::Packet);
        let _server = stage.listen();
        stage.client.sh(&format!(
            "nft 'add table inet t; add chain inet t c {{ type filter hook {hook} priority 0; }}
                  add rule inet t c {rule}'"
        ));
        let connect = format!("connect-from {OWN} {}", stage.address);
        let mut client = Process::spawn(&mut peer(&stage.client, &[&connect]));
        client.wait_until("the rule has dropped a segment", |_| {
            !(stage.client.sh("nft list table inet t")).contains("packets 0 ")
        });
        assert!(client.is_running());
        assert_eq!(stage.server.sh("ss -Htn state established"), "");
    }
}

/// Each run meets the TIME_WAIT of the one before, at one end or the other.
fn a_gateway_that_restarts_gets_its_port_again(backend: Backend) {
    const LEN: usize = 200_000;
    let stage = Stage::client_on(backend);
    let (server, file) = (stage.listen(), stage.write("file", pattern(LEN)));
    let address = format!("TCP:{},sourceport={OWN},reuseaddr", stage.address);
    for server_closes_first in [false, true, true, false] {
        let mut socat = stage.client.program("socat");
        match server_closes_first {
            true => socat.args(["-u", &address, &format!("CREATE:{}", stage.path("copy"))]),
            // It exits with the connection open, so that the kernel closes it.
            false => socat.args([
                "-u",
                &format!("OPEN:{file}"),
                &format!("{address},shut-none"),
            ]),
        };
        let socat = Process::spawn(&mut socat);
        let mut stream = traffic::accept(&server);
        assert_eq!(stream.peer_addr().unwrap().port(), OWN);
        match server_closes_first {
            true => stream.write_all(&pattern(LEN)).unwrap(),
            false => assert_pattern(&traffic::read_all(&stream).unwrap(), LEN),
        }
        drop(stream);
        assert_eq!(socat.wait().success().stderr, "");
        wait_until("the connection has ended", || {
            [&stage.client, &stage.server]
                .iter()
                .all(|end| (end.sh("ss -Htn state connected exclude time-wait")).is_empty())
        });
    }
    assert_pattern(&stage.read("copy"), LEN);
    stage.client.assert_began_offloaded();
}

/// A stopped process passes no frame on, so a rule that was left would silence the port.
#[test]
fn a_closed_socket_leaves_no_rule_behind() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let server = stage.listen();
    let connect = format!("connect-from {OWN} {}", stage.address);
    let mut client = peer(
        &stage.client,
        &[&connect, "say open", "pause", "close", "hang"],
    );
    let mut client = Process::spawn(&mut client);
    client.wait_for_output("open");
    let is_steered = || {
        stage
            .client
            .sh("cat /proc/net/unix")
            .contains("warmwire/1/port/")
    };
    assert!(is_steered());
    drop(traffic::accept(&server));
    resume(&mut client);
    wait_until("the port is given up", || !is_steered());
    stage.client.assert_began_offloaded();

    client.signal(libc::SIGSTOP);
    let listener = stage
        .client
        .enter(|| std::net::TcpListener::bind(("0.0.0.0", OWN)).unwrap());
    let to = (warmwire_harness::CLIENT_V4, OWN).into();
    let _caller = stage
        .server
        .enter(|| TcpStream::connect_timeout(&to, PATIENCE / 2).unwrap());
    traffic::accept(&listener);
}

#[test]
fn a_thread_connects_from_a_port_that_another_bound() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let _server = crate::listener(&stage, &["serve"]);
    let first = format!("connect {}", stage.address);
    let second = format!("connect-from-on-thread {OWN} {}", stage.address);
    let mut client = peer(&stage.client, &[&first, &second, "talk 100"]);
    run(client.env("WARMWIRE_LANES", "2")).success();
    stage.assert_carried();
}

#[test]
fn the_first_socket_of_a_cold_process_has_its_port_steered() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let _server = crate::listener(&stage, &["serve"]);
    let steps = |port| format!("connect-from {port} {}, talk 100", stage.address);
    let (child, parent) = (
        format!("fork {}", steps(OWN)),
        format!("repeat 1 {}", steps(OWN + 1)),
    );
    let mut client = peer(&stage.client, &[&child, "wait", &parent]);
    assert_eq!(
        run(client.env("WARMWIRE_PREWARM", "off")).success().stderr,
        ""
    );
    stage.assert_carried();
}
