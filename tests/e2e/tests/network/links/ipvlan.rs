//! ipvlan interfaces, which have their parent's MAC address.

use warmwire_harness::Backend::{Kernel, Packet};
use warmwire_harness::{Host, Pair};

use super::cards::{Cards, assert_offloads, assert_says};
use super::feed::Feed;
use super::{Session, joined_by};
use crate::rig::*;

in_a_guest! {
    an_ipvlan_is_offloaded_beside_its_parent: packet, verbs;
    a_container_reaches_the_network_and_its_sibling: packet;
    a_feed_arrives_on_an_ipvlan: packet;
    a_routed_ipvlan_stays_on_the_kernel: packet;
}

/// Only the server has addresses.
fn without_client_addresses() -> Pair {
    let net = joined_by(&["eth0"]);
    net.server.sh("
        ip address add 198.51.100.2/24 dev eth0; ip address add 2001:db8::2/64 dev eth0 nodad
        ip address add 203.0.113.2/24 dev eth0");
    net
}

/// A new host with an ipvlan of the `parent`'s `eth0`.
fn container(parent: &Host, number: u8) -> Host {
    let host = Host::new();
    let netns = host.netns_path();
    parent.sh(&format!(
        "ip link add link eth0 name ipvl0 netns {netns} type ipvlan mode l2"
    ));
    host.sh(&format!(
        "ip link set ipvl0 up
         ip address add 198.51.100.{number}/24 dev ipvl0
         ip address add 2001:db8::{number}/64 dev ipvl0 nodad"
    ));
    host
}

/// The client has the usual addresses on `ipvl0`, and 203.0.113.1 on its parent.
fn beside_its_parent() -> Pair {
    let net = without_client_addresses();
    net.client.sh("
        ip address add 203.0.113.1/24 dev eth0
        ip link add ipvl0 link eth0 up type ipvlan mode l2
        ip address add 198.51.100.1/24 dev ipvl0; ip address add 2001:db8::1/64 dev ipvl0 nodad");
    net
}

fn a_feed_arrives_on_an_ipvlan(cards: Cards) {
    let net = beside_its_parent();
    Feed::open_towards(&net, cards, "ipvl0", "eth0").flows_by("eth0");
}

fn an_ipvlan_is_offloaded_beside_its_parent(cards: Cards) {
    let net = beside_its_parent();
    let mut session = Session::open(&net, cards, "eth0");
    assert_offloads(&session.near, "ipvl0", Packet);
    session.streams_through(|| ());
    session.near.calls(FAR_V4);
    carried(&net.client, Packet, || {
        session.far.calls("203.0.113.1:7000")
    });
    let report = cards.doctor(&net.client, "auto", "ipvl0");
    assert_says(&report, &["ipvl0: packet", "ipvlan on eth0"]);
    if cards.backend() != Packet {
        assert_says(
            &report,
            &["not verbs: a card cannot reach an ipvlan's peers"],
        );
    }
}

fn a_container_reaches_the_network_and_its_sibling(cards: Cards) {
    let Pair { client, server } = without_client_addresses();
    let (parent, client) = (&client, container(&client, 1));
    let (net, sibling) = (Pair { client, server }, container(parent, 3));
    let mut session = Session::open(&net, cards, "ipvl0");
    session.streams_through(|| ());
    let mut neighbour = cards.start(&sibling, "ipvl0");
    neighbour.must(&format!("serve {ANY}"));
    for target in ["198.51.100.3:7000", "[2001:db8::3]:7000"] {
        carried(&sibling, Packet, || {
            session.near.calls(target);
            session.near.must("stream 300000")
        });
    }
    session.near.must("fdopen");
    session.near.talks_on(Kernel);
}

fn a_routed_ipvlan_stays_on_the_kernel(cards: Cards) {
    let net = without_client_addresses();
    net.client.sh("
        ip link add ipvl0 link eth0 up type ipvlan mode l3s
        ip address add 198.51.100.1/24 dev ipvl0");
    let report = cards.doctor(&net.client, "auto", "ipvl0");
    assert_says(
        &report,
        &["ipvl0: stays on the kernel", "ipvlan in l3 or l3s mode"],
    );
}
