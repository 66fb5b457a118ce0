//! VLANs above one port.

use std::net::UdpSocket;

use warmwire_e2e::datagrams;
use warmwire_harness::Backend::{Kernel, Packet};
use warmwire_harness::Pair;

use super::cards::{Cards, assert_offloads, assert_says};
use super::feed::{self, Feed};
use super::{Session, add_addresses, joined_by};
use crate::rig::*;

in_a_guest! {
    a_vlan_and_its_parent_each_carry_their_own: packet, verbs, connectx_4_lx, connectx_5;
    a_parent_leaves_alone_a_vlan_that_is_not_offloaded: packet, verbs;
    a_feed_arrives_on_a_vlan: packet, verbs, connectx_5;
    a_parent_leaves_alone_the_datagrams_of_such_a_vlan: packet, verbs;
    diverted_rings_tell_a_vlan_from_its_parent: packet;
    other_tags_fall_back_to_packet: verbs;
    what_is_refused_is_named: packet;
}

const PARENT_V4: &str = "203.0.113.2:7000";
const NEAR_PARENT_V4: &str = "203.0.113.1:7000";

/// The hosts have the usual addresses on `vlan0`, and 203.0.113.1 and .2 on its parent.
fn on_a_vlan(options: &str) -> Pair {
    let net = joined_by(&["eth0"]);
    for (host, number) in [(&net.client, 1), (&net.server, 2)] {
        host.sh(&format!(
            "ip link add vlan0 link eth0 up type vlan id 1234 {options}
             ip address add 203.0.113.{number}/24 dev eth0"
        ));
    }
    add_addresses(&net, "vlan0");
    net
}

fn a_vlan_and_its_parent_each_carry_their_own(cards: Cards) {
    let net = on_a_vlan("egress-qos-map 0:5");
    // A service address, which both interfaces serve.
    net.client.sh("ip address add 2001:db8:9::1 dev lo");
    net.server.sh("
        ip route add 2001:db8:9::1 via 2001:db8::1
        nft 'add table netdev switch
             add chain netdev switch port { type filter hook ingress device eth0 priority 0; }
             add rule netdev switch port vlan id 1234 vlan pcp != 5 meta l4proto tcp drop'");
    net.client.sh("ip route add 2001:db8::2 dev vlan0");
    let mut session = Session::open(&net, cards, "vlan0");
    assert_offloads(&session.near, "eth0", cards.backend());
    session.streams_through(|| ());
    assert_eq!(session.near.must("mss"), "1428");
    let Session { near, far, .. } = &mut session;
    carried(&net.client, cards.backend(), || {
        near.must("sizes 1400 1428");
        leaving_by(&net.server, "vlan0", || near.calls(V4));
        near.must("stream 300000");
        near.calls(PARENT_V4);
        far.calls(NEAR_PARENT_V4);
        far.calls("[2001:db8:9::1]:7000");
    });
    near.calls(V4);
    near.must("fdopen");
    near.talks_on(Kernel);
    let report = cards.doctor(&net.client, "auto", "vlan0");
    let title = format!("vlan0: {}", cards.backend());
    assert_says(&report, &[&title, "VLAN 1234 on eth0", "eth0: veth"]);
}

/// A listener's rules on the parent cover the host's other addresses too.
fn a_parent_leaves_alone_a_vlan_that_is_not_offloaded(cards: Cards) {
    let xdp = (cards.backend() == Packet).then_some(warmwire_harness::Backend::Xdp);
    for backend in xdp.into_iter().chain([cards.backend()]) {
        // The connections of one round would keep the port from the next.
        let net = on_a_vlan("");
        let mut far = Puppet::start(&net.server, Kernel);
        let mut near = Puppet::with(&net.client, backend, &[("WARMWIRE_INTERFACES", "eth0")]);
        near.must(&format!("serve {ANY}"));
        carried(&net.client, backend, || far.calls(NEAR_PARENT_V4));
        carried(&net.client, Kernel, || far.calls(NEAR_V4));
        near.process.wait().success();
    }
}

fn a_feed_arrives_on_a_vlan(cards: Cards) {
    let net = on_a_vlan("");
    Feed::open(&net, cards, "vlan0").flows_by("eth0");
}

/// The parent's ring serves an address on `lo`, but must not take a VLAN's for one like it.
fn a_parent_leaves_alone_the_datagrams_of_such_a_vlan(cards: Cards) {
    let net = on_a_vlan("");
    net.client.sh("ip address add 203.0.113.9/32 dev lo");
    let sender = net.server.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let mut command = net.client.preloaded(cards.backend(), feed::PROGRAM);
    command.envs([
        ("WARMWIRE_INTERFACES", "eth0"),
        ("SOFTVERBS_CHARGES", "none"),
    ]);
    let mut near = Puppet::spawn(&net.client, cards.backend(), &mut command);
    for (address, by_kernel) in [("203.0.113.9:7000", 0), (NEAR_V4, 10)] {
        near.must(&format!("socket bind {address}"));
        let before = net.client.udp_counters();
        datagrams::send(&sender, address.parse().unwrap(), 0..10).unwrap();
        assert_eq!(near.must("socket receive 10"), "0..10");
        assert_eq!(near.must("socket drain"), "");
        assert_eq!((net.client.udp_counters() - before).in_datagrams, by_kernel);
    }
}

fn diverted_rings_tell_a_vlan_from_its_parent(cards: Cards) {
    let net = on_a_vlan("");
    let _bound = [(); 2].map(|()| cards.start(&net.client, "vlan0"));
    let mut session = Session::open(&net, cards, "vlan0");
    (session.near).logs_times("the firewall will divert our frames", 2);
    session.streams_through(|| ());
    session.near.calls(PARENT_V4);
    carried(&net.client, Packet, || session.far.calls(NEAR_PARENT_V4));
}

fn other_tags_fall_back_to_packet(cards: Cards) {
    let net = on_a_vlan("protocol 802.1ad");
    for host in [&net.client, &net.server] {
        host.sh("ip link add inner link vlan0 up mtu 1496 type vlan id 7");
    }
    net.client
        .sh("ip address add 2001:db8:1::1/64 dev inner nodad");
    net.server
        .sh("ip address add 2001:db8:1::2/64 dev inner nodad");
    let _server = Puppet::serving(&net.server, Kernel);
    let mut client = cards.start(&net.client, "eth0");
    for (name, target) in [("vlan0", V4), ("inner", FAR_V6)] {
        assert_offloads(&client, name, Packet);
        client.logs(&format!(
            "verbs backend on {name}: its rules match only a single 802.1Q tag"
        ));
        client.calls(target);
        carried(&net.client, Packet, || client.must("stream 300000"));
    }
    let report = cards.doctor(&net.client, "auto", "inner");
    let ports = "VLAN 7 on 802.1ad VLAN 1234 on eth0";
    assert_says(&report, &["inner: packet", "a single 802.1Q tag", ports]);
}

fn what_is_refused_is_named(cards: Cards) {
    let net = on_a_vlan("");
    let report = cards.doctor(&net.client, "xdp", "vlan0");
    let cause = "not xdp: it has no queues of its own (VLAN 1234 on eth0)";
    assert_says(&report, &["vlan0: stays on the kernel", cause]);

    let mut session = Session::open(&net, cards, "vlan0");
    net.client.sh("ip link set vlan0 type vlan reorder_hdr off");
    let cause = "it is a VLAN with reorder_hdr off";
    (session.near).logs(&format!("vlan0 is no longer offloaded: {cause}"));
    session.near.talks_on(Kernel);
    session.far.must("talk");
    assert_says(&cards.doctor(&net.client, "auto", "vlan0"), &[cause]);
}
