//! The route and the source address are the kernel's.

use warmwire_harness::Backend::{self, Kernel};
use warmwire_harness::{Host, on_each_backend, wait_until};

use crate::rig::*;

on_each_backend!(
    metrics_rules_and_sources_decide_as_in_the_kernel,
    policy_can_send_the_hosts_own_address_over_the_wire,
    link_local_and_mapped_addresses_work,
    a_route_that_was_just_changed_is_obeyed,
    a_client_that_routes_refuse_gets_no_answer,
);

fn metrics_rules_and_sources_decide_as_in_the_kernel(backend: Backend) {
    let net = backend.pair();
    add_second_link(&net.client, &net.server);
    net.server
        .sh("for n in 1 2 3 4 5 6; do ip address add 2001:db8:9::$n dev lo; done");
    net.server.sh("ip address add 203.0.113.130 dev lo");
    net.client.sh("
        ip address add 198.51.100.11/24 dev eth0
        ip address add 2001:db8:1::11/64 dev eth1 nodad preferred_lft 0
        ip route add 203.0.113.130 via 198.51.100.2 src 198.51.100.11 mtu 1300
        ip route add 2001:db8:9::1 via 2001:db8::2 metric 20
        ip route add 2001:db8:9::1 via 2001:db8:1::2 metric 10
        ip route add 2001:db8:9::2 via 2001:db8:1::2
        ip route add 2001:db8:9::2 via 2001:db8::2 table 7
        ip -6 rule add to 2001:db8:9::2 table 7
        ip route add 2001:db8:9::3 via 2001:db8::2
        ip route add 2001:db8:9::3 via 2001:db8:1::2 table 8
        ip -6 rule add from 2001:db8:1::11 table 8
        ip nexthop add id 1 via 2001:db8:1::2 dev eth1
        ip route add 2001:db8:9::4 nhid 1
        ip route add 2001:db8:9::5 via 2001:db8:1::2 src 2001:db8::1");
    let _server = Puppet::serving(&net.server, Kernel);
    let mut client = Puppet::start(&net.client, backend);
    for (target, interface, source) in [
        (V4, "eth0", "198.51.100.1"),
        (
            "198.51.100.2:7000 from 198.51.100.11",
            "eth0",
            "198.51.100.11",
        ),
        ("[2001:db8:9::1]:7000", "eth1", "2001:db8:1::1"),
        ("[2001:db8:9::1]:7000 dev eth0", "eth0", "2001:db8::1"),
        ("[2001:db8:9::2]:7000", "eth0", "2001:db8::1"),
        ("[2001:db8:9::3]:7000", "eth0", "2001:db8::1"),
        (
            "[2001:db8:9::3]:7000 from 2001:db8:1::11",
            "eth1",
            "2001:db8:1::11",
        ),
        // The copy leaves next-hop objects to the kernel.
        ("[2001:db8:9::4]:7000", "eth1", "2001:db8:1::1"),
        ("203.0.113.130:7000", "eth0", "198.51.100.11"),
    ] {
        let chosen = leaving_by(&net.client, interface, || client.calls(target));
        assert_eq!(chosen, source, "{target}");
    }
    assert_eq!(client.must("mss"), "1248");
    // The answers to another interface's address would not reach the ring.
    let source = client.calls_on(Kernel, "[2001:db8:9::5]:7000");
    assert_eq!(source, "2001:db8::1");
}

/// Two ports of one host with a cable between them, as in a loop test.
fn policy_can_send_the_hosts_own_address_over_the_wire(backend: Backend) {
    let host = Host::new();
    host.link("eth0", &host, "eth1", "");
    accept_any_path(&host);
    host.sysctl("net/ipv4/conf/all/accept_local", "1");
    host.sh("
        ip address add 198.51.100.1/32 dev eth0; ip address add 198.51.100.2/32 dev eth1
        ip route add 198.51.100.2 dev eth0 src 198.51.100.1 table 7
        ip route add 198.51.100.1 dev eth1 src 198.51.100.2 table 7
        ip rule add priority 10 iif lo table 7
        ip rule add priority 20 table local; ip rule delete priority 0");
    let mut both = Puppet::serving(&host, backend);
    let source = leaving_by(&host, "eth0", || both.calls(V4));
    assert_eq!(source, "198.51.100.1");
}

fn link_local_and_mapped_addresses_work(backend: Backend) {
    let net = backend.pair();
    net.server.sh("ip address add fe80::2/64 dev eth0 nodad");
    let index = |host: &Host| host.sh("ip -o link show eth0 | cut -d: -f1");
    let (near, far) = (index(&net.client), index(&net.server));
    let mut server = Puppet::start(&net.server, backend);
    let mut client = Puppet::start(&net.client, backend);
    server.must(&format!("listen {ANY}"));
    for (target, source, scope) in [
        (V6.to_owned(), "2001:db8::1", String::new()),
        (
            "[::ffff:198.51.100.2]:7000".into(),
            "::ffff:198.51.100.1",
            String::new(),
        ),
        (
            format!("[fe80::2%{}]:7000", near.trim()),
            "fe80::",
            format!("%{}", far.trim()),
        ),
    ] {
        server.order("accept");
        let local = carried(&net.server, backend, || client.calls(&target));
        assert!(local.starts_with(source), "{local}");
        let peer = server.answer();
        assert!(peer.starts_with(&format!("ok [{local}{scope}]:")), "{peer}");
    }
    client.fails("connect [fe80::2]:7000", libc::EINVAL);
}

fn a_route_that_was_just_changed_is_obeyed(backend: Backend) {
    let net = backend.pair();
    let _server = Puppet::serving(&net.server, Kernel);
    let mut client = Puppet::start(&net.client, backend);
    let connect = format!("connect {V4}");
    for round in 10..14 {
        client.races(&connect, || {
            _ = net.client.sh("ip route replace prohibit 198.51.100.2")
        });
        assert_eq!(client.answer(), format!("errno {}", libc::EACCES));
        let change = format!(
            "ip address add 198.51.100.{round}/24 dev eth0
             ip route replace 198.51.100.2 dev eth0 src 198.51.100.{round}"
        );
        // `connect` does not wait for a new address to be steered, so the kernel may make this one.
        client.races(&connect, || _ = net.client.sh(&change));
        assert_eq!(client.answer(), format!("ok 198.51.100.{round}"));
        client.must("talk");
        wait_until("the new address is steered", || {
            let before = net.client.tcp_counters();
            client.must(&connect);
            backend == Kernel || (net.client.tcp_counters() - before).active_opens == 0
        });
        let back = "ip route replace 198.51.100.2 dev eth0 src 198.51.100.1";
        carried(&net.client, backend, || {
            client.races(&connect, || _ = net.client.sh(back));
            assert_eq!(client.answer(), "ok 198.51.100.1");
            client.must("talk");
        });
    }
}

fn a_client_that_routes_refuse_gets_no_answer(backend: Backend) {
    let net = backend.pair();
    let _server = Puppet::serving(&net.server, backend);
    let mut client = Puppet::start(&net.client, Kernel);
    // The server would not answer ARP either.
    let mac = net.server.sh("ip -br link show eth0 | awk '{print $3}'");
    net.client
        .sh(&format!("ip neigh add 198.51.100.2 dev eth0 lladdr {mac}"));
    net.server.sh("ip route add blackhole 198.51.100.1");
    client.order(&format!("connect {V4}"));
    wait_until("the SYN is repeated", || {
        client.has_answered() || net.client.tcp_counters().retrans_segs > 0
    });
    assert!(!client.has_answered());
}
