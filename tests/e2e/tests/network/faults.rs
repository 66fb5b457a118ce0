//! Links that go down, devices that vanish, and rules that do not fit.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use warmwire_harness::Backend::{self, Kernel};
use warmwire_harness::{Host, on_each_backend, wait_until};

use crate::rig::*;

on_each_backend!(
    a_device_that_vanishes_and_returns_is_offloaded_again,
    a_device_that_moves_away_takes_nothing_along,
);

/// The client's interface is switched off, so the server's loses its carrier.
#[test]
fn a_link_that_is_down_for_five_seconds_loses_no_byte() {
    side_by_side(|backend| {
        let net = backend.pair();
        let _server = Puppet::serving(&net.server, backend);
        let mut client = Puppet::start(&net.client, backend);
        client.calls(V4);
        // It is part of the way through whenever the link goes down.
        net.server
            .sh("tc qdisc add dev eth0 root tbf rate 1mbit burst 70kb limit 4mb");
        client.order("stream 20000000");
        net.client.sh(
            "until [ $(cat /sys/class/net/eth0/statistics/rx_bytes) -gt 50000 ]; do :; done
             ip link set eth0 down",
        );
        net.server.sh("tc qdisc delete dev eth0 root");
        sleep(Duration::from_secs(5));
        assert!(!client.has_answered(), "the transfer ended too early");
        net.client.sh("ip link set eth0 up");
        assert_eq!(client.answer(), "ok ");
        client.calls(V4);
        backend.assert_carried(net.client.tcp_counters());
        backend.assert_carried(net.server.tcp_counters());
    });
}

fn a_device_that_vanishes_and_returns_is_offloaded_again(backend: Backend) {
    let net = backend.pair();
    add_second_link(&net.client, &net.server);
    let mut far = Puppet::serving(&net.server, Kernel);
    let mut near = Puppet::serving(&net.client, backend);
    let before = ring_descriptors(&net.client);
    let sockets = || {
        let count = net
            .client
            .sh("awk '/^sockets/ { print $3 }' /proc/net/sockstat");
        count.trim().parse::<u32>().expect("a number")
    };
    // Each ring reserves 256 ports, with a socket for each.
    let most_sockets = sockets() + 128;
    assert_eq!(before > 0, backend != Kernel);
    for round in 1..=2 {
        near.calls(FAR_V4);
        net.client.sh("ip link delete eth1");
        near.logs_times("eth1 is no longer offloaded: the interface is gone", round);
        wait_until("the kernel is kept from resetting the connection", || {
            backend == Kernel || net.client.sh("nft list ruleset").contains("203.0.113.2")
        });
        near.fails(&format!("connect {FAR_V4}"), libc::ENETUNREACH);
        near.calls(V4);
        near.must("close");

        add_second_link(&net.client, &net.server);
        near.logs_times("offloading eth1", round + 1);
        // As a kernel connection would, it has outlived its interface.
        near.must("talk");
        near.must("close");
    }
    wait_until("the old rings are closed", || {
        ring_descriptors(&net.client) == before
    });
    wait_until("their ports are free", || sockets() < most_sockets);
    far.comes_to_reach("203.0.113.1:7000", &net.client, backend);
}

/// The packet sockets of a host, whoever holds them, and its processes' XDP sockets and BPF objects.
fn ring_descriptors(host: &Host) -> usize {
    let is_for_xdp = |path: &PathBuf| {
        let mut protocol = [0; 32];
        let _ = rustix::fs::getxattr(path, "system.sockprotoname", &mut protocol);
        let target = std::fs::read_link(path).unwrap_or_default();
        protocol.starts_with(b"XDP") || target.to_string_lossy().starts_with("anon_inode:bpf")
    };
    let tables = host.processes().into_iter();
    let tables = tables.flat_map(|id| std::fs::read_dir(format!("/proc/{id}/fd")));
    let paths = tables.flatten().flatten().map(|entry| entry.path());
    paths.filter(is_for_xdp).count() + host.sh("ss -H0n").lines().count()
}

fn a_device_that_moves_away_takes_nothing_along(backend: Backend) {
    let net = backend.pair();
    let elsewhere = Host::new();
    let _server = Puppet::serving(&net.server, Kernel);
    let mut client = Puppet::serving(&net.client, backend);
    client.calls(V4);
    let path = elsewhere.netns_path();
    net.client.sh(&format!("ip link set eth0 netns {path}"));
    client.logs("eth0 is no longer offloaded");
    wait_until("nothing is attached", || {
        traces(&elsewhere).is_empty() && net.client.sh("ss -H0n").is_empty()
    });
    client.calls_on(Kernel, "127.0.0.1:7000");
    client.process.wait().success();
    assert_nothing_is_left(&net.client);
}

#[test]
fn a_listener_whose_rules_do_not_fit_stays_on_the_kernel() {
    side_by_side(|backend| {
        // Each listener needs a rule for each address.
        let addresses = match backend {
            Kernel | Backend::XdpMultiqueue => return,
            Backend::Packet | Backend::Verbs => 60,
            Backend::Xdp => 1000,
        };
        let net = backend.pair();
        net.server.sh(&format!(
            "seq {addresses} | sed 's|.*|address add 2001:db8:9::& dev eth0 nodad|' | ip -batch -"
        ));
        let mut server = Puppet::with(&net.server, backend, &[("SOFTVERBS_MAX_RULES", "200")]);
        let is_full = |port: &u16| {
            server.must(&format!("serve [::]:{port}"));
            server.process.stderr().contains("stays on the kernel")
        };
        let full = (7000..7100).find(is_full).expect("a limit");
        let mut client = Puppet::start(&net.client, Kernel);
        for (port, carrier) in [(full - 1, backend), (full, Kernel)] {
            let target = format!("[2001:db8::2]:{port}");
            let before = net.server.tcp_counters();
            client.calls(&target);
            // A client that the kernel accepts is taken over, if one more rule fits.
            let counters = net.server.tcp_counters() - before;
            assert_eq!(counters.passive_opens, u64::from(carrier == Kernel));
            assert!(carrier == Kernel || counters.is_offloaded());
        }
        server.process.wait().success();
        assert_nothing_is_left(&net.server);
    });
}
