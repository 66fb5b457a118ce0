//! Bonds, with and without a VLAN on top, as they fail over.

use warmwire_harness::Backend::{Kernel, Packet};
use warmwire_harness::{Host, Pair, take_cards, wait_until};

use super::cards::{Cards, assert_offloads, assert_says};
use super::feed::Feed;
use super::{Session, add_addresses, joined_by, rings};
use crate::rig::*;

in_a_guest! {
    a_vlan_on_real_cards_fails_over: packet;
    a_bond_fails_over: packet, verbs, verbs_lag;
    a_vlan_on_a_bond_fails_over: packet, verbs, verbs_lag, connectx_4_lx, connectx_5_lag;
    a_failover_may_change_the_bonds_mac: packet, verbs, connectx_5;
    a_failover_may_change_the_members_macs: packet, verbs;
    a_feed_outlives_a_failover: packet, verbs, verbs_lag, connectx_4_lx;
    a_feed_follows_the_bonds_mac: packet, verbs;
    lacp_outlives_each_member: packet, verbs, verbs_lag;
    members_come_and_go: packet, verbs;
    a_diverted_ring_fails_over: packet;
    the_other_modes_are_offloaded_on_packet: verbs;
    a_member_without_a_device_is_named: verbs;
}

const MEMBERS: [&str; 2] = ["eth0", "eth1"];

fn add_bond(host: &Host, options: &str) {
    host.sh(&format!(
        "ip link add bond0 type bond miimon 50 {options}
         for name in eth0 eth1; do ip link set $name down; ip link set $name master bond0; done
         ip link set bond0 up"
    ));
}

/// Makes the client's two links a bond, and the server's a hub, from which the standby member gets
/// every frame too. Both are named `bond0`.
fn active_backup(net: Pair, options: &str) -> Pair {
    net.server.sh("
        ip link add bond0 up type bridge ageing_time 0 mcast_snooping 0
        for name in eth0 eth1; do
            ip link set $name master bond0 up
            ip link set $name type bridge_slave learning off isolated on
        done");
    // The peer must hear of a new MAC address, although the first announcement may come too soon.
    let announcing = "num_grat_arp 5 peer_notify_delay 100";
    add_bond(
        &net.client,
        &format!("mode active-backup {announcing} {options}"),
    );
    MEMBERS.iter().for_each(|name| wait_for_member(&net, name));
    net.client
        .sh("ip link set bond0 type bond active_slave eth0");
    net
}

fn wait_for_member(net: &Pair, name: &str) {
    let show = format!("ip -d link show {name}");
    wait_until("the member is up", || {
        net.client.sh(&show).contains("mii_status UP") && net.server.sh(&show).contains("state UP")
    });
}

fn with_vlan(net: Pair) -> Pair {
    for host in [&net.client, &net.server] {
        host.sh("ip link add vlan0 link bond0 up type vlan id 100");
    }
    add_addresses(&net, "vlan0");
    net
}

fn without_vlan(net: Pair) -> Pair {
    add_addresses(&net, "bond0");
    net
}

/// Each with the member that is then active: on command, with both links alive, and back as the
/// active one goes down.
const FAILOVERS: [(&str, &str); 2] = [
    ("ip link set bond0 type bond active_slave eth1", "eth1"),
    ("ip link set eth1 down", "eth0"),
];

#[track_caller]
fn fail_over_and_back(session: &mut Session) {
    let client = &session.net.client;
    let before = rings(client);
    for (command, active) in FAILOVERS {
        session.streams_through(|| _ = client.sh(command));
        wait_until("the traffic has moved", || {
            let before = statistic(client, active, "tx_packets");
            session.near.talks();
            statistic(client, active, "tx_packets") - before >= 40
        });
    }
    session.near.calls(V4);
    carried(client, Packet, || session.far.calls(NEAR_V4));
    assert_eq!(rings(client), before, "a ring was opened or closed");
    let log = session.near.process.stderr();
    assert_eq!(log.matches(" with the ").count(), 1, "{log}");
}

/// One member is an igb and the other a virtio-net, which differ in who handles the tags.
fn a_vlan_on_real_cards_fails_over(cards: Cards) {
    let (client, server) = (Host::new(), Host::new());
    for (model, name) in ["igb", "virtio"].into_iter().zip(MEMBERS) {
        take_cards(model, 0, [&client, &server], name);
    }
    let net = with_vlan(active_backup(
        Pair { client, server },
        "fail_over_mac active",
    ));
    fail_over_and_back(&mut Session::open(&net, cards, "vlan0"));
}

fn a_bond_fails_over(cards: Cards) {
    let net = without_vlan(active_backup(joined_by(&MEMBERS), ""));
    let mut session = Session::open(&net, cards, "bond0");
    let report = cards.doctor(&net.client, "auto", "bond0");
    let title = format!("bond0: {}", cards.backend());
    assert_says(
        &report,
        &[&title, "active-backup bond of eth0, eth1 (standby)"],
    );
    fail_over_and_back(&mut session);
    session.near.must("fdopen");
    session.near.talks_on(Kernel);
    let report = cards.doctor(&net.client, "xdp", "bond0");
    assert_says(
        &report,
        &[
            "bond0: stays on the kernel",
            "no queues of its own",
            "eth1 (down)",
        ],
    );
}

fn a_vlan_on_a_bond_fails_over(cards: Cards) {
    let net = with_vlan(active_backup(joined_by(&MEMBERS), ""));
    fail_over_and_back(&mut Session::open(&net, cards, "vlan0"));
}

fn a_failover_may_change_the_bonds_mac(cards: Cards) {
    let net = with_vlan(active_backup(joined_by(&MEMBERS), "fail_over_mac active"));
    // Like a switch with port security, or a card with spoof checking.
    for name in MEMBERS {
        let mac = net.client.sh(&format!("ip -brief link show {name}"));
        let mac = mac.split_whitespace().nth(2).expect("a MAC address");
        net.server.sh(&format!(
            "nft 'add table netdev switch
                  add chain netdev switch {name} {{ type filter hook ingress device {name} priority 0; }}
                  add rule netdev switch {name} ether saddr != {mac} drop'"
        ));
    }
    let mut session = Session::open(&net, cards, "vlan0");
    fail_over_and_back(&mut session);
    (session.near).logs_times("following vlan0 to its new MAC address", 2);
}

fn a_failover_may_change_the_members_macs(cards: Cards) {
    let net = without_vlan(active_backup(joined_by(&MEMBERS), "fail_over_mac follow"));
    fail_over_and_back(&mut Session::open(&net, cards, "bond0"));
}

fn a_feed_outlives_a_failover(cards: Cards) {
    feed_through_failovers(cards, "");
}

fn a_feed_follows_the_bonds_mac(cards: Cards) {
    feed_through_failovers(cards, "fail_over_mac active");
}

fn feed_through_failovers(cards: Cards, options: &str) {
    let net = with_vlan(active_backup(joined_by(&MEMBERS), options));
    let mut feed = Feed::open(&net, cards, "vlan0");
    let before = rings(&net.client);
    feed.flows_by("eth0");
    for (command, active) in FAILOVERS {
        net.client.sh(command);
        feed.flows_by(active);
    }
    assert_eq!(rings(&net.client), before, "a ring was opened or closed");
}

fn lacp_outlives_each_member(cards: Cards) {
    let net = joined_by(&MEMBERS);
    for host in [&net.client, &net.server] {
        add_bond(
            host,
            "mode 802.3ad lacp_rate fast xmit_hash_policy layer3+4",
        );
    }
    let wait_for_both = || {
        wait_until("both members collect and distribute", || {
            [&net.client, &net.server].iter().all(|host| {
                let members = host.sh("ip -d link show master bond0");
                members.matches("collecting,distributing").count() == 4
            })
        })
    };
    wait_for_both();
    for host in [&net.client, &net.server] {
        host.sh("ip link add vlan0 link bond0 up type vlan id 100");
    }
    add_addresses(&net, "vlan0");
    let mut session = Session::open(&net, cards, "vlan0");
    let before = rings(&net.client);
    let received = || MEMBERS.map(|name| statistic(&net.client, name, "rx_packets"));
    for name in MEMBERS {
        // The peer's hash spreads new connections over the members.
        let mut has_carried = [false; 2];
        wait_until("each member has brought a connection's frames", || {
            let before = received();
            session.near.calls(V4);
            for (nth, now) in received().into_iter().enumerate() {
                has_carried[nth] |= now - before[nth] >= 40;
            }
            has_carried == [true; 2]
        });
        session.streams_through(|| _ = net.server.sh(&format!("ip link set {name} down")));
        session.streams_through(|| _ = net.server.sh(&format!("ip link set {name} up")));
        wait_for_both();
    }
    assert_eq!(rings(&net.client), before, "a ring was opened or closed");
}

fn members_come_and_go(cards: Cards) {
    let net = without_vlan(active_backup(joined_by(&["eth0", "eth1", "eth2"]), ""));
    let mut session = Session::open(&net, cards, "bond0");
    net.server
        .sh("ip link set eth2 master bond0; ip link set eth2 type bridge_slave isolated on");
    for change in [
        "ip link set eth2 down; ip link set eth2 master bond0",
        "ip link delete eth0",
        "ip link delete eth1",
    ] {
        net.client.sh(change);
        // On `verbs` the ring is replaced, and the kernel carries its connections meanwhile.
        session.near.must("talk");
        session.far.must("talk");
        (session.far).comes_to_reach(NEAR_V4, &net.client, cards.backend());
    }
    leaving_by(&net.client, "eth2", || session.near.calls(V4));
}

fn a_diverted_ring_fails_over(cards: Cards) {
    let net = with_vlan(active_backup(joined_by(&MEMBERS), "fail_over_mac active"));
    let _bound = [(); 2].map(|()| cards.start(&net.client, "vlan0"));
    let mut session = Session::open(&net, cards, "vlan0");
    session.near.logs("the firewall will divert our frames");
    fail_over_and_back(&mut session);
}

fn the_other_modes_are_offloaded_on_packet(cards: Cards) {
    for mode in ["balance-rr", "broadcast", "balance-tlb", "balance-alb"] {
        let net = joined_by(&MEMBERS);
        net.server.sh("
            ip link add bond0 up type bridge
            for name in eth0 eth1; do
                ip link set $name master bond0; ip link set $name type bridge_slave isolated on
            done");
        add_bond(&net.client, &format!("mode {mode}"));
        MEMBERS.iter().for_each(|name| wait_for_member(&net, name));
        let net = without_vlan(net);
        let _server = Puppet::serving(&net.server, Kernel);
        let mut client = cards.start_any(&net.client);
        client.logs(&format!(
            "verbs backend on bond0: it does not follow a {mode} bond"
        ));
        assert_offloads(&client, "bond0", Packet);
        client.calls(V4);
        carried(&net.client, Packet, || client.must("stream 100000"));
    }
}

fn a_member_without_a_device_is_named(cards: Cards) {
    let net = without_vlan(active_backup(joined_by(&["eth0", "eth1", "other"]), ""));
    net.client
        .sh("ip link set other down; ip link set other master bond0");
    let report = cards.doctor(&net.client, "auto", "bond0");
    assert_says(
        &report,
        &["bond0: packet", "not verbs: its port other: no RDMA device"],
    );
}
