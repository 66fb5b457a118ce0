//! Which interfaces are offloaded, and which frames a listener gets from them.

use libc::ECONNREFUSED;
use warmwire_harness::Backend::{self, Kernel};
use warmwire_harness::{Pair, on_each_backend};

use crate::rig::*;

on_each_backend!(
    jumbo_frames_are_used,
    a_bridge_is_offloaded,
    a_macvlan_is_offloaded_beside_its_parent,
    a_tunnel_stays_on_the_kernel,
    an_interface_that_appears_is_offloaded,
    a_listener_hears_only_its_own_address_and_interface,
);

fn jumbo_frames_are_used(backend: Backend) {
    // An XDP frame is one page, and veth keeps a part of that.
    let fits_page = matches!(backend, Backend::Xdp | Backend::XdpMultiqueue);
    let mtu = if fits_page { 3400 } else { 9000 };
    let net = backend.pair();
    for host in [&net.client, &net.server] {
        host.sh(&format!("ip link set eth0 mtu {mtu}"));
    }
    let _server = Puppet::serving(&net.server, backend);
    let mut client = Puppet::start(&net.client, backend);
    for (target, headers) in [(V4, 52), (V6, 72)] {
        client.calls(target);
        client.must("stream 1000000");
        assert_eq!(client.must("mss"), (mtu - headers).to_string());
    }
    backend.assert_carried(net.client.tcp_counters());
    backend.assert_carried(net.server.tcp_counters());
}

/// The client host calls and is called, in bulk too, by a kernel peer.
fn assert_offloads_both_ways(net: &Pair, backend: Backend, own: &str, options: &str) {
    let mut far = Puppet::serving(&net.server, Kernel);
    let mut near = Puppet::serving(&net.client, backend);
    near.calls(&format!("{V4}{options}"));
    near.must("stream 500000");
    far.calls(own);
    far.must("stream 500000");
    backend.assert_carried(net.client.tcp_counters());
}

fn a_bridge_is_offloaded(backend: Backend) {
    let net = backend.pair();
    net.client.sh("
        ip link add bridge up type bridge; ip address flush eth0; ip link set eth0 master bridge
        ip address add 198.51.100.1/24 dev bridge");
    assert_offloads_both_ways(&net, backend, NEAR_V4, "");
}

fn a_macvlan_is_offloaded_beside_its_parent(backend: Backend) {
    let net = backend.pair();
    net.client.sysctl("net/ipv4/conf/all/arp_ignore", "1");
    net.client.sh("
        ip link add child link eth0 up type macvlan mode bridge
        ip address add 198.51.100.11/24 dev child
        ip route add 198.51.100.0/24 dev child table 7; ip rule add from 198.51.100.11 table 7");
    assert_offloads_both_ways(&net, backend, "198.51.100.11:7000", " from 198.51.100.11");
}

fn a_tunnel_stays_on_the_kernel(backend: Backend) {
    let net = backend.pair();
    for (host, own, other) in [(&net.client, 1, 2), (&net.server, 2, 1)] {
        host.sh(&format!(
            "ip link add tunnel up type vxlan id 1 dstport 4789 remote 198.51.100.{other} dev eth0
             ip address add 203.0.113.{own}/24 dev tunnel"
        ));
    }
    let _server = Puppet::serving(&net.server, backend);
    let mut client = Puppet::start(&net.client, backend);
    carried(&net.server, Kernel, || client.calls_on(Kernel, FAR_V4));
    client.logs("its interface is not offloaded");
    carried(&net.server, backend, || client.calls(V4));
}

fn an_interface_that_appears_is_offloaded(backend: Backend) {
    let net = backend.pair();
    let _server = Puppet::serving(&net.server, backend);
    let mut client = Puppet::start(&net.client, backend);
    // As each container's veth is, on its host.
    net.client.link("bare", &net.server, "bare", "");
    add_second_link(&net.client, &net.server);
    client.logs("offloading eth1");
    client.comes_to_reach(FAR_V4, &net.server, backend);
    assert!(!client.process.stderr().contains("bare"));
}

fn a_listener_hears_only_its_own_address_and_interface(backend: Backend) {
    let net = backend.pair();
    add_second_link(&net.client, &net.server);
    net.server.sh("ip address add 198.51.100.3/24 dev eth0");
    let mut server = Puppet::start(&net.server, backend);
    server.must(&format!("serve {V4}"));
    server.must("serve [::]:7001 dev eth1");
    let mut client = Puppet::start(&net.client, Kernel);
    for target in [V4, "203.0.113.2:7001", "[2001:db8:1::2]:7001"] {
        carried(&net.server, backend, || client.calls(target));
    }
    for target in ["198.51.100.3:7000", V6, FAR_V4, "198.51.100.2:7001"] {
        client.fails(&format!("connect {target}"), ECONNREFUSED);
    }
    // The right address, by the wrong interface.
    net.client.sh("ip route add 203.0.113.2 via 198.51.100.2");
    client.fails("connect 203.0.113.2:7001", ECONNREFUSED);
}

/// As happens when two interfaces share a subnet, and either answers ARP for both.
#[test]
fn answers_that_come_by_another_interface_reach_the_program() {
    side_by_side(|backend| {
        // With a lane there too, its answer may be seen before the SYN is given up.
        // That lane also takes the client, whose frames use eth1 both ways.
        for (interfaces, reason, acceptor) in [
            ("eth0", "its SYN got no answer", Kernel),
            ("eth0,eth1", "on another interface", backend),
        ] {
            let net = backend.pair();
            add_second_link(&net.client, &net.server);
            net.server.sh("ip route add 198.51.100.1 via 203.0.113.1");
            let mut far = Puppet::serving(&net.server, Kernel);
            let settings = [("WARMWIRE_INTERFACES", interfaces)];
            let mut near = Puppet::with(&net.client, backend, &settings);
            near.must(&format!("serve {ANY}"));
            near.must(&format!("connect {V4}"));
            near.talks_on(Kernel);
            near.logs(reason);
            carried(&net.client, acceptor, || far.calls(NEAR_V4));
        }
    });
}
