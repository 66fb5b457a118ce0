//! Changes to the host reach connections that are open.

use warmwire_harness::Backend::{self, Kernel};
use warmwire_harness::{Host, on_each_backend, wait_until};

use crate::rig::*;

on_each_backend!(
    a_connection_follows_its_route,
    a_connection_follows_the_mtu,
    a_listener_follows_the_addresses,
    a_change_that_an_overrun_hid_is_found,
    a_new_mac_of_our_own_loses_no_connection,
    a_process_that_changes_its_namespace_leaves_the_old_rings,
);

fn a_connection_follows_its_route(backend: Backend) {
    let net = backend.pair();
    add_second_link(&net.client, &net.server);
    // A second gateway on the first link, with a MAC of its own.
    net.server.sh("
        ip address add 2001:db8:9::1 dev lo
        ip link add other link eth0 up type macvlan
        ip address add 2001:db8::3/128 dev other nodad
        ip route add 2001:db8::/64 dev other metric 2000");
    net.client.sh("ip route add 2001:db8:9::1 via 2001:db8::2");
    let _server = Puppet::serving(&net.server, Kernel);
    let mut client = Puppet::start(&net.client, backend);
    client.calls("[2001:db8:9::1]:7000");

    net.client
        .sh("ip route replace 2001:db8:9::1 via 2001:db8::3");
    wait_until("the other gateway gets the traffic", || {
        client.talks();
        statistic(&net.server, "other", "rx_packets") >= 40
    });

    net.client
        .sh("ip route replace 2001:db8:9::1 via 2001:db8:1::2");
    client.logs("moved to another interface");
    leaving_by(&net.client, "eth1", || client.talks_on(Kernel));
}

#[test]
fn a_connection_without_a_route_is_silent_until_it_has_one() {
    side_by_side(|backend| {
        let net = backend.pair();
        let _server = Puppet::serving(&net.server, Kernel);
        let mut client = Puppet::start(&net.client, backend);
        client.calls(V4);
        net.client.sh("ip route add blackhole 198.51.100.2");
        client.order("talk");
        wait_until("the connection stalls", || {
            let before = net.server.tcp_counters().in_segs;
            std::thread::sleep(std::time::Duration::from_millis(500));
            if client.has_answered() {
                client.answer();
                client.order("talk");
                return false;
            }
            net.server.tcp_counters().in_segs == before
        });
        net.client.sh("ip route delete blackhole 198.51.100.2");
        assert_eq!(client.answer(), "ok ");
        client.talks();
    });
}

fn a_connection_follows_the_mtu(backend: Backend) {
    let net = backend.pair();
    let _server = Puppet::serving(&net.server, Kernel);
    let mut client = Puppet::start(&net.client, backend);
    client.calls(V4);
    assert_eq!(client.must("mss"), "1448");
    carried(&net.client, backend, || {
        for host in [&net.server, &net.client] {
            host.sh("ip link set eth0 mtu 1300");
        }
        client.must("stream 300000");
        client.comes_to_mss(1248);
        net.client.sh("ip route add 198.51.100.2 dev eth0 mtu 1000");
        client.comes_to_mss(948);
        client.must("stream 300000");
    });
}

fn a_listener_follows_the_addresses(backend: Backend) {
    let net = backend.pair();
    let mut server = Puppet::serving(&net.server, backend);
    let mut client = Puppet::start(&net.client, Kernel);
    net.server.sh("ip address add 198.51.100.3/24 dev eth0");
    client.comes_to_reach("198.51.100.3:7000", &net.server, backend);
    // The client still has the MAC, so its frames go on arriving.
    net.server.sh("ip address delete 198.51.100.3/24 dev eth0");
    // The connection that is left on it must not stand in the way of other rules.
    server.must("serve [::]:7001");
    carried(&net.server, backend, || client.calls("198.51.100.2:7001"));
    let before = net.client.tcp_counters();
    client.order("connect 198.51.100.3:7000");
    wait_until("the SYN is repeated", || {
        client.has_answered() || (net.client.tcp_counters() - before).retrans_segs > 0
    });
    assert!(!client.has_answered());
}

fn a_change_that_an_overrun_hid_is_found(backend: Backend) {
    let net = backend.pair();
    let _server = Puppet::serving(&net.server, Kernel);
    let mut client = Puppet::start(&net.client, backend);
    client.calls(V4);
    client.races("ping", || {
        net.client.sh("
            seq 4000 | sed 's|.*|route add 2001:db8:9:&::/64 dev eth0|' | ip -batch -
            ip route add 198.51.100.2 dev eth0 mtu 1000");
    });
    client.answer();
    client.logs("notifications were lost");
    carried(&net.client, backend, || client.comes_to_mss(948));
}

fn a_new_mac_of_our_own_loses_no_connection(backend: Backend) {
    let net = backend.pair();
    let mut server = Puppet::start(&net.server, backend);
    server.must(&format!("listen {ANY}"));
    let [mut served, mut waiting] = [(); 2].map(|()| Puppet::start(&net.client, Kernel));
    server.order("accept");
    carried(&net.server, backend, || served.calls(V4));
    server.answer();
    waiting.must(&format!("connect {V4}"));

    net.server.sh("ip link set eth0 address 02:00:00:00:00:99");
    let keeps_ring = matches!(backend, Backend::Packet | Backend::Verbs);
    match keeps_ring {
        true => server.logs("following eth0 to its new MAC address"),
        false => server.logs_times("offloading eth0", 2),
    }
    net.client.sh("
        ip neigh flush dev eth0
        nft 'add table netdev old
             add chain netdev old mac { type filter hook ingress device eth0 priority 0; }
             add rule netdev old mac ether saddr != 02:00:00:00:00:99 drop'");
    match keeps_ring {
        true => carried(&net.server, backend, || served.must("talk")),
        false => served.must("talk"),
    };
    server.must("accept");
    waiting.must("talk");
    wait_until("the listener is offloaded again", || {
        let before = net.server.tcp_counters();
        server.order("accept");
        served.calls(V4);
        server.answer();
        (net.server.tcp_counters() - before).is_offloaded() == (backend != Kernel)
    });
}

#[test]
fn a_neighbours_new_mac_is_followed_whether_or_not_it_is_announced() {
    side_by_side(|backend| {
        let net = backend.pair();
        hasten_neighbours(&net.client);
        let _server = Puppet::serving(&net.server, Kernel);
        let mut client = Puppet::start(&net.client, backend);
        client.calls(V4);
        for (number, announces) in [(1, "1"), (2, "0")] {
            net.server
                .sysctl("net/ipv4/conf/eth0/arp_notify", announces);
            net.server.sh(&format!(
                "ip link set eth0 address 02:00:00:00:00:0{number}"
            ));
            client.talks();
        }
    });
}

#[test]
fn a_neighbour_that_only_we_use_is_confirmed() {
    side_by_side(|backend| {
        let net = backend.pair();
        hasten_neighbours(&net.client);
        let _server = Puppet::serving(&net.server, Kernel);
        let mut client = Puppet::start(&net.client, backend);
        client.calls(V4);
        // The server's own ARP requests would refresh the entry too.
        net.server
            .sh("ip neigh change 198.51.100.1 dev eth0 nud permanent");
        net.client
            .sysctl("net/ipv4/neigh/eth0/base_reachable_time_ms", "30000");
        net.client
            .sh("ip neigh change 198.51.100.2 dev eth0 nud stale");
        wait_until("the neighbour is reachable again", || {
            client.talks();
            let entry = net.client.sh("sleep 0.2; ip neigh show 198.51.100.2");
            entry.contains("REACHABLE")
        });
    });
}

/// Makes the kernel doubt and give up on neighbours in tenths of a second.
pub fn hasten_neighbours(host: &Host) {
    for family in ["ipv4", "ipv6"] {
        for (name, value) in [
            ("base_reachable_time_ms", "200"),
            ("delay_first_probe_time", "0"),
            ("retrans_time_ms", "100"),
        ] {
            host.sysctl(&format!("net/{family}/neigh/eth0/{name}"), value);
        }
    }
}

fn a_process_that_changes_its_namespace_leaves_the_old_rings(backend: Backend) {
    let (old, new) = (backend.pair(), backend.pair());
    let _servers = [&old, &new].map(|net| Puppet::serving(&net.server, Kernel));
    let mut client = Puppet::start(&old.client, backend);
    client.calls(V4);
    client.must(&format!("setns {}", new.client.netns_path()));
    client.talks_on(Kernel);
    carried(&new.client, Kernel, || {
        client.must(&format!("connect {V4}"));
        client.must("talk");
    });
    assert_eq!(old.server.tcp_counters().passive_opens, 1);
    wait_until("nothing is attached", || traces(&old.client).is_empty());
}
