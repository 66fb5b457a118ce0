//! What the firewall and the routes mean for UDP.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use fastrand::Rng;
use rustix::net::{self, RecvFlags};
use warmwire_harness::{Host, PATIENCE};
use warmwire_host::network::{Network, NoRoute, RouteQuery};

use crate::flows::{PATHS, WITNESS, add_addresses, seeds};
use crate::random_rules::{self, SERVER_PORTS};
use crate::rig::{address, follow, index_of, on_host};

/// Three fragments, in either family.
const LONG: usize = 4000;
const GROUPS: [&str; 2] = ["233.252.0.1", "ff05::db8:0:1"];

/// The judgement on `eth0`, of ends such as `198.51.100.1:53`. An empty `remote` is any.
fn judge(network: &mut Network, local: &str, remote: &str) -> Result<(), String> {
    network.refresh();
    let remote = (!remote.is_empty()).then(|| remote.parse().unwrap());
    let outcome =
        network.judge_datagrams(index_of(network, "eth0"), local.parse().unwrap(), remote);
    outcome.map_err(|why| why.to_string())
}

#[track_caller]
fn assert_names(outcome: Result<(), String>, words: &str) {
    assert!(
        outcome.as_ref().is_err_and(|why| why.contains(words)),
        "{outcome:?}"
    );
}

#[test]
fn only_rules_that_could_match_count_and_each_change_is_noticed() {
    for variant in ["nft", "legacy"] {
        on_host(|host, _| {
            let network = &mut Network::open().unwrap();
            let apply = |network: &mut Network, rule: &str| {
                let version = network.firewall_version();
                host.sh(&format!("iptables-{variant} -w {rule}"));
                follow(network, |it| it.firewall_version() != version);
            };
            // Docker's, with a port of each protocol published.
            for rule in [
                "-t nat -N DOCKER",
                "-t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER",
                "-t nat -A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER",
                "-t nat -A POSTROUTING -s 203.0.113.0/24 ! -o docker0 -j MASQUERADE",
                "-t nat -A DOCKER ! -i docker0 -p tcp --dport 8080 -j DNAT --to 203.0.113.2:5000",
                "-t nat -A DOCKER ! -i docker0 -p udp --dport 5353 -j DNAT --to 203.0.113.2:53",
                "-t nat -A PREROUTING -p udp --dport 500 -j DNAT --to 203.0.113.2",
                "-A INPUT -p tcp -j DROP",
                "-A INPUT -i eth1 -j DROP",
                "-A INPUT -p udp --dport 5001 -j DROP",
                "-A OUTPUT -p udp -d 198.51.100.7 -j REJECT",
            ] {
                apply(network, rule);
            }
            let peer = "198.51.100.2:7000";
            assert_eq!(judge(network, "198.51.100.1:5000", peer), Ok(()));
            assert_eq!(
                judge(network, "198.51.100.1:5000", "233.252.0.1:5001"),
                Ok(())
            );
            assert_eq!(judge(network, "233.252.0.1:5000", ""), Ok(()));
            assert_names(judge(network, "198.51.100.1:5000", ""), "OUTPUT");
            assert_names(judge(network, "198.51.100.1:5001", peer), "may drop UDP");
            assert_names(judge(network, "233.252.0.1:5001", ""), "INPUT");
            assert_names(judge(network, "198.51.100.1:5353", peer), "DOCKER");
            assert_names(
                judge(network, "198.51.100.1:53", peer),
                "translate UDP to its port",
            );
            apply(network, "-D OUTPUT 1");
            assert_eq!(judge(network, "198.51.100.1:5000", ""), Ok(()));
            assert_names(judge(network, "[::ffff:198.51.100.1]:5353", ""), "DOCKER");
            assert_names(judge(network, "198.51.100.1:0", ""), "may translate UDP");
            apply(network, "-R INPUT 3 -p udp --dport 5000 -j DROP");
            assert_names(judge(network, "198.51.100.1:5000", ""), "INPUT");
            apply(
                network,
                "-R INPUT 3 -m pkttype --pkt-type multicast -j DROP",
            );
            assert_eq!(judge(network, "198.51.100.1:5000", ""), Ok(()));
            assert_names(judge(network, "233.252.0.1:5000", ""), "INPUT");
        });
    }
}

#[test]
fn a_stateful_firewall_passes_only_the_ports_that_it_opens() {
    on_host(|host, _| {
        host.sh("nft 'add table inet t
                      add chain inet t in { type filter hook input priority 0; policy drop; }
                      add rule inet t in ct state established,related accept
                      add rule inet t in udp dport 53 accept
                      add rule inet t in ip6 saddr 2001:db8::2 udp sport 123 accept
                      add rule inet t in udp dport 54 limit rate 1000/second accept'");
        let network = &mut Network::open().unwrap();
        assert_eq!(judge(network, "[2001:db8::1]:53", ""), Ok(()));
        assert_eq!(
            judge(network, "[2001:db8::1]:40000", "[2001:db8::2]:123"),
            Ok(())
        );
        assert_names(judge(network, "[2001:db8::1]:54", ""), "drops by default");
        // The answers would need an entry, and a ring's query makes none.
        assert_names(
            judge(network, "[2001:db8::1]:40000", "[2001:db8::2]:53"),
            "drops by default",
        );
    });
}

#[test]
fn a_group_is_judged_by_the_rules_that_its_fragments_meet() {
    let nft = |hook: &str, rules: &str| {
        format!(
            "nft 'table inet t {{ chain c {{ type filter hook {hook} priority 0; {rules}; }}; }}'"
        )
    };
    let only_its_port = "udp dport 7000 accept; meta l4proto udp drop";
    let legacy = |rule: &str| format!("for v in ip ip6; do ${{v}}tables-legacy -w {rule}; done");
    let cases = [
        (
            nft("prerouting", "ip frag-off & 0x1fff != 0 drop"),
            [false, true],
        ),
        (nft("prerouting", "exthdr frag exists drop"), [true, false]),
        (nft("input", "frag more-fragments 1 drop"), [true, false]),
        (nft("prerouting", "udp dport 7001 drop"), [true, true]),
        (nft("prerouting", only_its_port), [false, false]),
        (nft("input", only_its_port), [true, false]),
        (
            nft(
                "prerouting",
                &format!("ct state invalid drop; {only_its_port}"),
            ),
            [true, true],
        ),
        (
            legacy("-A INPUT -p udp --dport 7000 -j ACCEPT")
                + ";"
                + &legacy("-A INPUT -p udp -j DROP"),
            [true, false],
        ),
        (
            "iptables-legacy -w -t raw -A PREROUTING -f -j DROP".into(),
            [false, true],
        ),
    ];
    for (script, expected) in cases {
        on_host(|host, peer| {
            peer.sh("ip address add 198.51.100.2/24 dev eth0; ip address add 2001:db8::2/64 dev eth0 nodad");
            host.sh(&script);
            let mut network = Network::open().unwrap();
            for ((group, sender), must) in GROUPS
                .into_iter()
                .zip(["198.51.100.2", "2001:db8::2"])
                .zip(expected)
            {
                let [local, remote] = [group, sender].map(|ip| SocketAddr::new(address(ip), 7000));
                let outcome = network.judge_datagrams(index_of(&network, "eth0"), local, None);
                let has_passed = passes(
                    &bind(peer, remote, "eth0"),
                    &bind(host, local, "eth0"),
                    LONG,
                    must,
                );
                assert_eq!(
                    [outcome.is_ok(), has_passed],
                    [must; 2],
                    "{group}: {script}"
                );
            }
        });
    }
}

#[test]
fn an_ipsec_policy_for_udp_counts_for_udp_alone() {
    on_host(|host, _| {
        let network = &mut Network::open().unwrap();
        let version = network.firewall_version();
        host.sh("ip xfrm policy add dir out src 0.0.0.0/0 dst 198.51.100.2 proto udp dport 1701 action block");
        follow(network, |it| it.firewall_version() != version);
        assert_eq!(network.filtered(false), None);
        assert_names(judge(network, "198.51.100.1:5000", ""), "IPsec policy");
        assert_names(
            judge(network, "198.51.100.1:5000", "198.51.100.2:1701"),
            "IPsec policy",
        );
        assert_eq!(
            judge(network, "198.51.100.1:5000", "198.51.100.2:1702"),
            Ok(())
        );
    });
}

#[test]
fn policy_rules_tell_udp_from_tcp() {
    on_host(|host, _| {
        host.sh("ip route add default via 198.51.100.2; ip route add default via 2001:db8::2
                 ip route add default via 198.51.100.3 table 7; ip route add default via 2001:db8::3 table 7
                 ip route add 203.0.113.128/25 table 7 nexthop via 198.51.100.4 nexthop via 198.51.100.4
                 ip rule add pref 10 ipproto udp table 7; ip -6 rule add pref 10 ipproto udp table 7
                 ip rule add pref 5 to 203.0.113.9 ipproto udp dport 53 table 7");
        let mut network = Network::open().unwrap();
        for (to, tcp, udp) in [
            ("203.0.113.1", "198.51.100.2", "198.51.100.3"),
            // The kernel is asked about this one.
            ("203.0.113.129", "198.51.100.2", "198.51.100.4"),
            ("2001:db8:9::1", "2001:db8::2", "2001:db8::3"),
        ] {
            let query = RouteQuery::to(address(to));
            assert_eq!(network.route(&query).unwrap().next_hop, address(tcp));
            assert_eq!(
                network.route_datagrams(&query).unwrap().next_hop,
                address(udp)
            );
            let kernels = host.sh(&format!("ip route get {to} ipproto udp"));
            assert!(kernels.contains(&format!("via {udp} ")), "{kernels}");
        }
        let query = RouteQuery::to(address("203.0.113.9"));
        assert_eq!(
            network.route_datagrams(&query),
            Err(NoRoute::PerSocketRule { priority: 5 })
        );
        assert!(network.route(&query).is_ok());
    });
}

#[derive(Debug, Default)]
struct Tally {
    flows: u32,
    accepted: u32,
    accepted_groups: u32,
    /// The kernel passed these, though we would not.
    doubted: u32,
}

fn bind(host: &Host, end: SocketAddr, name: &str) -> UdpSocket {
    host.enter(|| {
        let family =
            [net::AddressFamily::INET, net::AddressFamily::INET6][usize::from(end.is_ipv6())];
        let flags = net::SocketFlags::CLOEXEC;
        let socket = net::socket_with(family, net::SocketType::DGRAM, flags, None).unwrap();
        // Another test's fork may still have a copy of an earlier socket. The newest one receives.
        net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &end).unwrap();
        let index = net::netdevice::name_to_index(&socket, name).unwrap();
        match end.ip() {
            IpAddr::V4(group) if group.is_multicast() => {
                let any = &std::net::Ipv4Addr::UNSPECIFIED;
                net::sockopt::set_ip_add_membership_with_ifindex(&socket, &group, any, index)
            }
            IpAddr::V6(group) if group.is_multicast() => {
                net::sockopt::set_ipv6_add_membership(&socket, &group, index)
            }
            IpAddr::V4(_) => net::sockopt::set_ip_multicast_loop(&socket, false),
            IpAddr::V6(_) => net::sockopt::set_ipv6_multicast_loop(&socket, false)
                .and(net::sockopt::set_ipv6_multicast_if(&socket, index)),
        }
        .unwrap();
        let socket = UdpSocket::from(socket);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    })
}

/// Whether a datagram gets through untranslated. Only one that `must` is waited for.
fn passes(from: &UdpSocket, to: &UdpSocket, len: usize, must: bool) -> bool {
    let (source, flags) = (
        from.local_addr().unwrap(),
        if must {
            RecvFlags::empty()
        } else {
            RecvFlags::DONTWAIT
        },
    );
    from.send_to(&[7; LONG][..len], to.local_addr().unwrap())
        .is_ok()
        && net::recvfrom(to, &mut [0; 2 * LONG], flags).is_ok_and(|(found, _, sender)| {
            (found, sender.and_then(|it| it.try_into().ok())) == (len, Some(source))
        })
}

fn check_flows(
    hosts: [&Host; 2],
    network: &mut Network,
    (random, tally): (&mut Rng, &mut Tally),
    rules: &str,
) {
    network.refresh();
    for (name, local, remote) in PATHS {
        let (interface, group) = (
            index_of(network, name),
            GROUPS[usize::from(local.contains(':'))],
        );
        // Who sends first, and to what.
        for (sender, to) in [(0, remote), (1, local), (0, group), (1, group)] {
            tally.flows += 1;
            // The rules tell ports from 40000 to 40400 apart. No flow comes twice in 401 rounds.
            let round = tally.flows / (4 * PATHS.len() as u32);
            let mut ends = [local, remote]
                .map(|ip| SocketAddr::new(address(ip), 40_000 + (round * 37 % 401) as u16));
            ends[1 - sender] = (
                address(to),
                SERVER_PORTS[random.usize(..SERVER_PORTS.len())],
            )
                .into();
            let mut judge = |remote| network.judge_datagrams(interface, ends[0], remote).is_ok();
            let for_any_peer = !ends[1].ip().is_multicast() && judge(None);
            let is_accepted = judge(Some(ends[1]));
            let story = format!("{ends:?} from {sender}\n{rules}");
            assert!(is_accepted || !for_any_peer, "{story}");
            let sockets = [0, 1].map(|nth| bind(hosts[nth], ends[nth], name));
            let (from, back) = (&sockets[sender], &sockets[1 - sender]);
            // A ring gets the fragments of a group, and of nothing else.
            let last = if ends[0].ip().is_multicast() {
                LONG
            } else {
                300
            };
            let has_passed = [300, 10, last].into_iter().all(|len| {
                passes(from, back, len, is_accepted)
                    && (to == group || passes(back, from, len, is_accepted))
            });
            assert!(
                has_passed || !is_accepted,
                "the kernel does not pass {story}"
            );
            tally.accepted += u32::from(is_accepted);
            tally.accepted_groups += u32::from(is_accepted && to == group);
            tally.doubted += u32::from(has_passed && !is_accepted);
        }
    }
}

/// `scripts` are those for TCP.
fn compare(mut scripts: impl FnMut(&mut Rng) -> [String; 2] + Send) {
    on_host(|host, peer| {
        add_addresses(host, peer);
        let (mut network, mut tally) = (Network::open().unwrap(), Tally::default());
        // With no rules yet. It also resolves the neighbours.
        check_flows(
            [host, peer],
            &mut network,
            (&mut Rng::with_seed(0), &mut tally),
            "",
        );
        assert_eq!(tally.accepted, tally.flows);
        for seed in seeds("0..8") {
            let (mut random, mut story) = (Rng::with_seed(seed), format!("seed {seed}:\n"));
            let [rules, change] = scripts(&mut random);
            let rules = format!(
                "conntrack -F 2>&1\nnft -f - <<END\nflush ruleset\n{WITNESS}\nEND\n{rules}"
            );
            for script in [rules, change].map(|it| random_rules::for_udp(&it)) {
                story += &script;
                host.sh(&script);
                check_flows(
                    [host, peer],
                    &mut network,
                    (&mut random, &mut tally),
                    &story,
                );
            }
        }
        println!("{tally:?}");
        assert!(tally.accepted > 2 * tally.doubted, "{tally:?}");
        assert!(tally.accepted_groups > tally.flows / 8, "{tally:?}");
        assert!(
            tally.accepted + tally.doubted < tally.flows * 19 / 20,
            "{tally:?}"
        );
    });
}

#[test]
fn nftables_passes_the_datagrams_that_we_would() {
    let script = |rules| format!("nft -f - <<'END'\n{rules}END\n");
    compare(|random| random_rules::nft(random).map(script));
}

#[test]
fn iptables_nft_passes_the_datagrams_that_we_would() {
    compare(|random| random_rules::iptables(random, "nft"));
}

#[test]
fn legacy_iptables_passes_the_datagrams_that_we_would() {
    compare(|random| random_rules::iptables(random, "legacy"));
}
