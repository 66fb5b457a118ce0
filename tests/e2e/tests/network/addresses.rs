//! Addresses that come late, and those that belong to another interface.

use warmwire_harness::Backend::{self, Kernel};
use warmwire_harness::{Process, on_each_backend, wait_until};

use crate::changes::hasten_neighbours;
use crate::rig::*;

on_each_backend!(
    a_program_that_starts_before_its_address_is_offloaded_later,
    a_program_that_dropped_root_before_its_address_is_offloaded_later,
    a_service_address_on_loopback_is_offloaded_and_answers_no_arp,
    a_listener_is_offloaded_on_the_one_address_that_it_names_among_many,
    another_interfaces_address_is_offloaded_for_listeners,
    with_two_uplinks_a_borrowed_source_is_taken_over,
);

fn a_program_that_starts_before_its_address_is_offloaded_later(backend: Backend) {
    let address = "ip address add 198.51.100.1/24 dev eth0";
    for (before, after) in [
        ("", address.to_owned()),
        (
            "ip link set eth0 down",
            format!("{address}; sleep 0.1; ip link set eth0 up"),
        ),
    ] {
        let net = backend.pair();
        net.client
            .sh(&format!("ip address flush eth0 scope global; {before}"));
        let mut far = Puppet::serving(&net.server, Kernel);
        let mut near = Puppet::serving(&net.client, backend);
        near.logs("staying on the kernel for now");
        net.client.sh(&after);
        net.client.wait_for_link("eth0");
        near.logs("offloading eth0");
        far.comes_to_reach(NEAR_V4, &net.client, backend);
        near.calls(V4);
    }
}

fn a_program_that_dropped_root_before_its_address_is_offloaded_later(backend: Backend) {
    if !warmwire_e2e::can_change_user() {
        return;
    }
    let net = backend.pair();
    net.client.sh("ip address flush eth0 scope global");
    let _far = Puppet::serving(&net.server, Kernel);
    let mut near = Puppet::start(&net.client, backend);
    near.must("drop-root");
    net.client.sh("ip address add 198.51.100.1/24 dev eth0");
    near.logs("offloading eth0");
    near.calls(V4);
}

#[test]
fn without_an_address_a_program_has_no_thread_and_no_keeper_until_its_first_socket() {
    let _limit = warmwire_harness::time_limit(warmwire_harness::PATIENCE);
    let net = Backend::Packet.pair();
    net.client.sh("ip address flush eth0 scope global");
    let _far = Puppet::serving(&net.server, Kernel);
    let mut near = Puppet::start(&net.client, Backend::Packet);
    let threads = |it: &Process| std::fs::read_dir(format!("/proc/{}/task", it.id()));
    assert_eq!(threads(&near.process).unwrap().count(), 1);
    assert_eq!(net.client.processes(), [near.process.id()]);
    net.client.sh("ip address add 198.51.100.1/24 dev eth0");
    near.calls(V4);
}

/// As behind a load balancer with direct server return.
fn a_service_address_on_loopback_is_offloaded_and_answers_no_arp(backend: Backend) {
    let net = backend.pair();
    net.server.sysctl("net/ipv4/conf/all/arp_ignore", "1");
    net.server.sysctl("net/ipv4/conf/all/arp_announce", "2");
    net.server.sh("
        ip address add 198.51.100.80 dev lo; ip address add 2001:db8::80 dev lo");
    net.client.sh("
        ip route add 198.51.100.80 via 198.51.100.2; ip route add 2001:db8::80 via 2001:db8::2");
    let mut client = Puppet::serving(&net.client, Kernel);
    let mut server = Puppet::serving(&net.server, backend);
    for (ip, service, peer) in [
        ("198.51.100.80", "198.51.100.80", NEAR_V4),
        ("2001:db8::80", "[2001:db8::80]", "[2001:db8::1]:7000"),
    ] {
        server.must(&format!("serve {service}:7001"));
        for port in [7000, 7001] {
            carried(&net.server, backend, || {
                client.calls(&format!("{service}:{port}"))
            });
        }
        assert_eq!(server.calls(&format!("{peer} from {ip}")), ip);
    }
    hasten_neighbours(&net.client);
    net.client.sh("ip route delete 198.51.100.80");
    client.fails("connect 198.51.100.80:7000", libc::EHOSTUNREACH);
}

fn a_listener_is_offloaded_on_the_one_address_that_it_names_among_many(backend: Backend) {
    let net = backend.pair();
    let many = "seq -f 'address add 203.0.113.%g dev lo' 250 | ip -batch -";
    net.server.sh(many);
    net.client
        .sh("ip route add 203.0.113.0/24 via 198.51.100.2");
    let mut client = Puppet::start(&net.client, Kernel);
    let mut server = Puppet::serving(&net.server, backend);
    server.must("serve 203.0.113.250:7001");
    for target in [V4, "203.0.113.1:7000", "203.0.113.250:7001"] {
        carried(&net.server, backend, || client.calls(target));
    }
    // A wildcard listener still hears the rest.
    client.calls("203.0.113.100:7000");
}

fn another_interfaces_address_is_offloaded_for_listeners(backend: Backend) {
    let net = backend.pair();
    add_second_link(&net.client, &net.server);
    net.client.sh("ip route add 203.0.113.2 via 198.51.100.2");
    let mut client = Puppet::start(&net.client, Kernel);
    let _server = Puppet::serving(&net.server, backend);
    let call = || carried(&net.server, backend, || client.calls(FAR_V4));
    leaving_by(&net.server, "eth0", call);
}

fn with_two_uplinks_a_borrowed_source_is_taken_over(backend: Backend) {
    let net = backend.pair();
    add_second_link(&net.client, &net.server);
    net.client.sh("ip address add 203.0.113.80 dev lo");
    net.server.sh("
        ip route add 203.0.113.80 via 198.51.100.1; ip route add 203.0.113.1 via 198.51.100.1");
    let _server = Puppet::serving(&net.server, Kernel);
    let mut client = Puppet::start(&net.client, backend);
    for (opens, source) in (1..).zip(["203.0.113.80", "203.0.113.1"]) {
        client.must(&format!("connect {V4} from {source}"));
        assert_eq!(net.client.tcp_counters().active_opens, opens);
        wait_until("it is taken over", || {
            let before = net.client.tcp_counters();
            client.must("talk");
            (net.client.tcp_counters() - before).is_offloaded() == (backend != Kernel)
        });
    }
}

#[test]
fn connections_go_on_when_the_peers_frames_move_to_another_interface() {
    side_by_side(|backend| {
        let net = backend.pair();
        add_second_link(&net.client, &net.server);
        let mut near = Puppet::serving(&net.client, backend);
        let mut far = [(); 2].map(|()| Puppet::start(&net.server, Kernel));
        far[0].must(&format!("serve {ANY}"));
        near.calls(V4);
        carried(&net.client, backend, || {
            far[0].calls(NEAR_V4);
            far[1].calls("[2001:db8::1]:7000")
        });
        near.logs("eth1 also steers the ports of other interfaces");
        net.server.sh("
            ip route add 198.51.100.1 via 203.0.113.1; ip route add 2001:db8::1 via 2001:db8:1::1");
        for puppet in far.iter_mut().chain([&mut near]) {
            leaving_by(&net.server, "eth1", || puppet.must("talk"));
            puppet.must("stream 300000");
        }
        near.logs_times("arrive on another interface", 3);
        assert_eq!(net.client.tcp_counters().out_rsts, 0);
    });
}
