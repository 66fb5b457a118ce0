//! Which rules keep sockets on the kernel.

use std::io::Write;

use warmwire_harness::{Host, Process, is_real_root, time_limit};
use warmwire_host::network::Network;

use crate::rig::{LIMIT, follow, is_due, unprivileged};

/// Whether IPv4 and IPv6 are filtered.
type Verdict = [bool; 2];
const NEITHER: Verdict = [false, false];
const IPV4: Verdict = [true, false];
const IPV6: Verdict = [false, true];
const BOTH: Verdict = [true, true];

fn verdict(network: &Network) -> Verdict {
    [false, true].map(|ipv6| network.filtered(ipv6).is_some())
}

fn on_bare_host(test: impl FnOnce(&Host) + Send) {
    let _limit = time_limit(LIMIT);
    let host = Host::new();
    host.enter(|| test(&host));
}

/// A copy from before each script and one from after it must both come to its verdict.
fn judge(cases: impl IntoIterator<Item = (String, Verdict)>) {
    for (script, wanted) in cases {
        on_bare_host(|host| {
            let mut earlier = Network::open().unwrap();
            assert_eq!(verdict(&earlier), NEITHER);
            host.sh(&script);
            assert_eq!(earlier.refresh().firewall, wanted != NEITHER, "{script}");
            for network in [earlier, Network::open().unwrap()] {
                let reasons = [false, true].map(|ipv6| network.filtered(ipv6));
                assert_eq!(verdict(&network), wanted, "{script}: {reasons:?}");
                assert!(network.has_read_firewall());
            }
        });
    }
}

#[test]
fn nftables_rules_count_if_they_could_act_on_our_tcp() {
    let script = |rule| {
        format!(
            "nft 'table inet t {{
                chain dropping {{ drop; }}
                chain counting {{ counter; return; }}
                chain c {{ type filter hook input priority 0; {rule}; }}
            }}'"
        )
    };
    let cases = [
        ("counter", NEITHER),
        ("tcp dport 22 log accept", NEITHER),
        ("udp dport 53 drop", NEITHER),
        ("meta l4proto != tcp drop", NEITHER),
        ("icmp type echo-request drop", NEITHER),
        ("iif lo drop; iifname lo drop", NEITHER),
        ("ip daddr 127.0.0.0/8 drop; ip6 saddr ::1 drop", NEITHER),
        ("jump counting; udp dport 1 jump dropping", NEITHER),
        ("policy drop", BOTH),
        ("tcp dport 22 drop", BOTH),
        ("tcp dport { 22, 23 } reject", BOTH),
        ("meta l4proto != udp drop", BOTH),
        ("meta l4proto { tcp, udp } drop", BOTH),
        ("iif != lo drop", BOTH),
        ("iifname \"lo*\" drop", BOTH),
        ("ct state invalid drop", BOTH),
        ("limit rate over 1/second drop", BOTH),
        ("meta mark set 1", BOTH),
        ("tcp option maxseg size set 1000", BOTH),
        ("jump counting; goto dropping", BOTH),
        ("tcp dport vmap { 22 : drop }", BOTH),
        ("ip saddr 203.0.113.0/24 drop", IPV4),
        ("ip saddr != 127.0.0.1 drop", IPV4),
        ("ip saddr 126.0.0.0/7 drop", IPV4),
        ("ip saddr 127.0.0.0-203.0.113.1 drop", IPV4),
        ("ip6 saddr 2001:db8::/32 drop", IPV6),
    ];
    judge(cases.map(|(rule, verdict)| (script(rule), verdict)));
    if !is_real_root() {
        return warmwire_harness::skip("recent kernels refuse `ip dscp set` in a user namespace");
    }
    judge([(script("ip dscp set 1"), IPV4)]);
}

#[test]
fn nftables_chains_count_if_our_traffic_would_pass_them() {
    let cases = [
        (
            "inet",
            "chain c { type filter hook input priority 0; }",
            NEITHER,
        ),
        (
            "inet",
            "chain c { type filter hook forward priority 0; policy drop; }",
            NEITHER,
        ),
        (
            "inet",
            "flags dormant; chain c { type filter hook input priority 0; drop; }",
            NEITHER,
        ),
        (
            "arp",
            "chain c { type filter hook input priority 0; drop; }",
            NEITHER,
        ),
        (
            "netdev",
            "chain c { type filter hook ingress device lo priority 0; drop; }",
            NEITHER,
        ),
        (
            "netdev",
            "chain c { type filter hook ingress device eth0 priority 0; drop; }",
            BOTH,
        ),
        (
            "netdev",
            "chain c { type filter hook egress devices = { lo, eth0 } priority 0; drop; }",
            BOTH,
        ),
        (
            "bridge",
            "chain c { type filter hook input priority 0; drop; }",
            BOTH,
        ),
        (
            "ip",
            "chain c { type nat hook output priority 0; tcp dport 80 redirect to 15001; }",
            IPV4,
        ),
        (
            "ip6",
            "chain c { type nat hook postrouting priority 0; masquerade; }",
            IPV6,
        ),
    ];
    judge(cases.map(|(family, body, verdict)| {
        let link = "ip link add eth0 type veth peer name eth1";
        (
            format!("{link}; nft 'table {family} t {{ {body}; }}'"),
            verdict,
        )
    }));
}

/// What Docker puts in a container for its resolver.
const DOCKER: &str = "$4 -t nat -N DOCKER_OUTPUT; $4 -t nat -N DOCKER_POSTROUTING
    $4 -t nat -A OUTPUT -d 127.0.0.11/32 -j DOCKER_OUTPUT
    $4 -t nat -A POSTROUTING -d 127.0.0.11/32 -j DOCKER_POSTROUTING
    for p in tcp udp; do
      $4 -t nat -A DOCKER_OUTPUT -d 127.0.0.11/32 -p $p --dport 53 -j DNAT --to-destination 127.0.0.11:40000
      $4 -t nat -A DOCKER_POSTROUTING -s 127.0.0.11/32 -p $p --sport 40000 -j SNAT --to-source :53
    done";

fn judge_iptables(variant: &str) {
    let cases = [
        (
            "for t in filter nat mangle raw; do $4 -t $t -P OUTPUT ACCEPT; $6 -t $t -N c; done",
            NEITHER,
        ),
        (DOCKER, NEITHER),
        (
            "$4 -P FORWARD DROP; $4 -N unused; $4 -A unused -j DROP",
            NEITHER,
        ),
        (
            "$4 -A INPUT -p udp -j DROP; $6 -A INPUT ! -p tcp -j DROP",
            NEITHER,
        ),
        (
            "$4 -A INPUT -i lo -j DROP; $6 -A OUTPUT -o lo -j DROP",
            NEITHER,
        ),
        (
            "$4 -A INPUT -s 127.0.0.0/9 -j DROP; $6 -A INPUT -d ::1 -j DROP",
            NEITHER,
        ),
        (
            "$4 -A INPUT -p tcp; $4 -N c; $4 -A INPUT -j c; $4 -A c -p tcp -j ACCEPT",
            NEITHER,
        ),
        ("$4 -P INPUT DROP", IPV4),
        ("$6 -P OUTPUT DROP", IPV6),
        (
            "$4 -A INPUT -p tcp --dport 22 -j REJECT; $6 -A INPUT -p tcp -j DROP",
            BOTH,
        ),
        (
            "$4 -A INPUT ! -i lo -j DROP; $6 -A INPUT ! -s ::1 -j DROP",
            BOTH,
        ),
        (
            "$4 -A INPUT -i lo+ -j DROP; $6 -A INPUT ! -p udp -j DROP",
            BOTH,
        ),
        (
            "$4 -N c; $4 -N d; $4 -A INPUT -j c; $4 -A c -g d; $4 -A d -j DROP",
            IPV4,
        ),
        (
            "$4 -t nat -A OUTPUT -p tcp ! -d 127.0.0.1 -j REDIRECT --to-ports 15001",
            IPV4,
        ),
    ];
    judge(cases.map(|(script, verdict)| {
        let script = script.replace("$4", &format!("iptables-{variant} -w"));
        (
            script.replace("$6", &format!("ip6tables-{variant} -w")),
            verdict,
        )
    }));
}

#[test]
fn iptables_nft_is_judged() {
    judge_iptables("nft");
}

#[test]
fn legacy_iptables_is_judged() {
    judge_iptables("legacy");
}

#[test]
fn ipsec_policies_count_if_they_cover_tcp() {
    let cases = [
        (
            "dst 203.0.113.0/24 dir out tmpl proto esp mode transport",
            IPV4,
        ),
        ("src 2001:db8::/32 dir in action block", IPV6),
        ("dst 203.0.113.0/24 proto udp dir out action block", NEITHER),
        ("dst 203.0.113.0/24 dir fwd action block", NEITHER),
        ("dst 203.0.113.0/24 dir out action allow", NEITHER),
    ];
    judge(cases.map(|(policy, verdict)| (format!("ip xfrm policy add {policy}"), verdict)));
    judge([("ip xfrm policy setdefault in block".into(), BOTH)]);
}

const DROPPING: &str = "{ chain c { type filter hook input priority 0; tcp dport 22 drop; }; }";

#[test]
fn a_verdict_names_its_cause_and_ends_with_it() {
    on_bare_host(|host| {
        let mut network = Network::open().unwrap();
        for (add, remove, cause) in [
            (
                &*format!("nft 'table ip t {DROPPING}'"),
                "nft flush chain ip t c",
                r#"chain "c" of table ip "t""#,
            ),
            (
                "iptables-legacy -w -A INPUT -j DROP",
                "iptables-legacy -w -F",
                "INPUT of table filter",
            ),
            (
                "ip xfrm policy add dst 203.0.113.1 dir out action block",
                "ip xfrm policy flush",
                "IPsec policy",
            ),
        ] {
            host.sh(add);
            assert!(cause.contains("INPUT") || is_due(&network));
            assert!(network.refresh().firewall);
            let reason = network.filtered(false).unwrap().to_string();
            assert!(reason.contains(cause), "{reason}");
            assert!(!network.refresh().firewall);
            host.sh(remove);
            assert!(network.refresh().firewall);
            assert_eq!(verdict(&network), NEITHER);
        }
    });
}

/// Makes a table that a running `nft` owns, as the keeper does.
fn own_table(host: &Host, name: &str) -> Process {
    let mut nft = Process::spawn(host.command("nft").arg("-i"));
    let body = DROPPING.replacen('{', "{ flags owner;", 1);
    writeln!(nft.stdin(), "table inet {name} {body}").unwrap();
    nft.wait_until("its table exists", |_| {
        host.sh("nft list tables").contains(name)
    });
    nft
}

#[test]
fn only_owned_tables_with_our_name_are_ours() {
    on_bare_host(|host| {
        let mut network = Network::open().unwrap();
        let _ours = own_table(host, "warmwire_1");
        // Without privilege, any change that it took for another's would count.
        assert!(!unprivileged(host, || network.refresh()).firewall);
        assert_eq!(verdict(&Network::open().unwrap()), NEITHER);

        host.sh("nft add table inet warmwire_2");
        assert!(!network.refresh().firewall);
        host.sh(&format!("nft 'table inet warmwire_2 {DROPPING}'"));
        assert!(network.refresh().firewall);
    });
}

#[test]
fn anothers_table_stops_counting_when_its_owner_exits() {
    on_bare_host(|host| {
        let owner = own_table(host, "other");
        let mut network = Network::open().unwrap();
        assert_eq!(verdict(&network), BOTH);
        drop(owner);
        assert!(follow(&mut network, |it| verdict(it) == NEITHER).firewall);
    });
}

#[test]
fn a_rule_is_not_lost_in_a_flood_of_harmless_changes() {
    on_bare_host(|host| {
        host.sh(
            "nft 'table ip t { chain c { type filter hook input priority 0; }; chain idle { }; }'",
        );
        let mut network = Network::open().unwrap();
        host.sh(
            "for _ in $(seq 40); do yes 'add rule ip t idle counter' | head -600 | nft -f -; done
                 nft add rule ip t c drop",
        );
        assert!(network.refresh().firewall);
    });
}

#[test]
fn after_dropping_privilege_any_change_counts_and_a_child_inherits_the_verdict() {
    on_bare_host(|host| {
        host.sh(&DOCKER.replace("$4", "iptables-legacy -w"));
        let mut parent = Network::open().unwrap();
        let child_of =
            |parent: &Network| unprivileged(host, || Network::open_after(parent).unwrap());
        assert!(!unprivileged(host, || parent.refresh()).firewall);
        assert_eq!(verdict(&child_of(&parent)), NEITHER);
        assert!(child_of(&parent).has_read_firewall());

        host.sh("nft add table ip harmless");
        assert!(unprivileged(host, || parent.refresh()).firewall);
        let reason = parent.filtered(false).unwrap().to_string();
        assert!(reason.contains("CAP_NET_ADMIN"), "{reason}");
        assert_eq!(verdict(&child_of(&parent)), BOTH);
    });
}

#[test]
fn without_privilege_it_says_so_and_goes_by_connection_tracking() {
    on_bare_host(|host| {
        host.sh("nft 'table ip t { chain c { type filter hook output priority 0; ct state invalid drop; }; }'");
        let mut network = unprivileged(host, || Network::open().unwrap());
        assert!(!network.has_read_firewall());
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.send_to(b"", socket.local_addr().unwrap()).unwrap();
        unprivileged(host, || network.refresh());
        assert_eq!(verdict(&network), BOTH);
    });
}
