//! What preloaded processes put in the way of the host's other traffic, and of its firewall.

use std::fs;

use warmwire_harness::Backend::{Kernel, Packet};
use warmwire_harness::{Host, Pair, is_real_root, skip, wait_until};

use crate::rig::*;

/// More than may bind packet sockets to the interface, so that the last ones are diverted.
const CROWD: u16 = 5;
const FIRST_PORT: u16 = 7001;

/// Unrelated processes on the client, each with a listener and a connection.
fn crowd(net: &Pair) -> Vec<Puppet<'_>> {
    let start = |n| {
        let mut puppet = Puppet::start(&net.client, Packet);
        puppet.must(&format!("serve [::]:{}", FIRST_PORT + n));
        puppet.calls([V4, V6][usize::from(n % 2)]);
        puppet
    };
    (0..CROWD).map(start).collect()
}

/// The netfilter hooks, the look-ups in their chains, and the packet sockets on `eth0`.
fn in_the_way(host: &Host) -> [usize; 3] {
    let ruleset = host.sh("nft list ruleset");
    let common = ruleset.split("chain ").filter(|it| it.contains(" hook "));
    let rules = common.map(|it| it.split("\n\t}").next().unwrap().matches("dport").count());
    let sockets = host.sh("ss -H0n");
    [
        ruleset.matches(" hook ").count(),
        rules.sum(),
        sockets.matches(":eth0").count(),
    ]
}

#[test]
fn more_processes_put_no_more_in_a_packets_way() {
    let net = Packet.pair();
    let mut far = Puppet::serving(&net.server, Kernel);
    let mut all = crowd(&net);
    if !is_real_root() && in_the_way(&net.client) == [1, 5, CROWD.into()] {
        return skip("this kernel diverts no frames in a user namespace");
    }
    assert_eq!(in_the_way(&net.client), [2, 10, 2]);
    all.extend((0..5).map(|_| Puppet::start(&net.client, Packet)));
    all[9].must("fork");
    all[9].calls(V4);
    assert_eq!(in_the_way(&net.client), [2, 10, 2]);

    // Only their own frames take the way through loopback.
    let mut plain = Puppet::start(&net.client, Kernel);
    plain.must("serve [::]:7008");
    let before = statistic(&net.client, "lo", "rx_packets");
    plain.calls(V4);
    far.calls("198.51.100.1:7008");
    assert_eq!(statistic(&net.client, "lo", "rx_packets"), before);
    for target in ["198.51.100.1:7005", "[2001:db8::1]:7005"] {
        carried(&net.client, Packet, || far.calls(target));
    }
    assert!(statistic(&net.client, "lo", "rx_packets") > before);
    for puppet in &mut all[3..5] {
        carried(&net.client, Packet, || puppet.must("stream 3000000"));
    }
    assert_eq!(net.client.tcp_counters().out_rsts, 0);
}

#[test]
fn a_saved_ruleset_loads_and_leaves_nothing_behind() {
    let net = Packet.pair();
    let mut far = Puppet::serving(&net.server, Kernel);
    let firewall = "table inet f {\n\tchain i {\n\t\ttype filter hook input priority filter; policy accept;\n\t}\n}\n";
    net.client.sh(&format!("nft -f - <<'END'\n{firewall}END"));
    let mut all = crowd(&net);
    let saved = net.client.sh("nft list ruleset");
    let load = || {
        net.client
            .sh(&format!("nft -f - <<'END'\nflush ruleset\n{saved}END"));
    };
    for change in [
        &load as &dyn Fn(),
        &|| drop(net.client.sh("nft flush ruleset")),
        &load,
    ] {
        change();
        all.iter_mut().for_each(Puppet::talks);
    }
    assert_eq!(net.client.tcp_counters().out_rsts, 0);

    drop(all);
    wait_until("they have gone", || net.client.processes().is_empty());
    load();
    assert_eq!(net.client.sh("nft list ruleset"), firewall);
    let mut heir = Puppet::start(&net.client, Kernel);
    heir.must("serve [::]:7005");
    far.calls("198.51.100.1:7005");
}

#[test]
fn a_diverted_process_that_is_killed_with_its_keeper_frees_its_port() {
    let net = Packet.pair();
    let mut far = Puppet::serving(&net.server, Kernel);
    let mut all = crowd(&net);
    let others = net.client.processes();
    let mut victim = Puppet::start(&net.client, Packet);
    victim.must("serve [::]:80");
    carried(&net.client, Packet, || far.calls("198.51.100.1:80"));
    let id = victim.process.id();
    let is_keeper = |pid: &u32| {
        let name = fs::read_to_string(format!("/proc/{pid}/comm"));
        !others.contains(pid) && name.is_ok_and(|it| it == "warmwire-keeper\n")
    };
    let keeper = net.client.processes().into_iter().find(is_keeper).unwrap();
    net.client.sh(&format!(
        "kill -STOP {id} {keeper}; kill -KILL {id} {keeper}"
    ));
    drop(victim);

    let mut heir = Puppet::start(&net.client, Kernel);
    heir.must("serve [::]:80");
    carried(&net.client, Kernel, || far.calls("198.51.100.1:80"));
    all.iter_mut().for_each(Puppet::talks);
}

#[test]
fn a_diverted_connection_goes_on_when_its_interface_is_renamed() {
    let net = Packet.pair();
    let _far = Puppet::serving(&net.server, Kernel);
    let mut all = crowd(&net);
    net.client.sh(
        "ip link set eth0 down; ip link set eth0 name wan; ip link set wan up
         ip address replace 2001:db8::1/64 dev wan nodad",
    );
    all[4].must("talk");
}

fn wake_ups(pid: u32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let count = |thread: fs::DirEntry| {
        let status = fs::read_to_string(thread.path().join("status")).ok()?;
        let mut lines = status.lines();
        let count = lines.find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"))?;
        count.trim().parse::<u64>().ok()
    };
    threads.filter_map(count).sum()
}

#[test]
fn a_parent_is_not_woken_by_the_connection_that_its_child_uses() {
    const TALKS: u64 = 50;
    let net = Packet.pair();
    let _far = Puppet::serving(&net.server, Kernel);
    let mut all: Vec<_> = (0..3).map(|_| Puppet::start(&net.client, Packet)).collect();
    // One that is bound to the interface, and one that is diverted.
    for index in [0, 2] {
        let puppet = &mut all[index];
        puppet.calls(V4);
        puppet.must("fork");
        // Each of the 40 round trips of a talk would wake the parent, or keep it ticking.
        wait_until("the parent sleeps through the child's talks", || {
            let before = wake_ups(puppet.process.id());
            (0..TALKS).for_each(|_| drop(puppet.must("talk")));
            wake_ups(puppet.process.id()) - before < TALKS
        });
    }
    assert_eq!(net.client.tcp_counters().out_rsts, 0);
}
