//! Behind the rules of the usual tools, permitted connections are offloaded and the rest fare as on
//! the kernel.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use libc::{ECONNREFUSED, EHOSTUNREACH};
use socket2::{Domain, Socket, Type};
use warmwire_e2e::traffic;
use warmwire_e2e::ufw::behind_ufw;
use warmwire_harness::Backend::{self, Kernel};
use warmwire_harness::{Host, PATIENCE, on_each_backend, wait_until};
use warmwire_host::network::Network;

use crate::rig::*;

on_each_backend!(
    permitted_connections_are_offloaded,
    a_service_is_translated_and_one_without_endpoints_refused,
    a_ban_stops_one_client_and_leaves_the_others_offloaded,
    a_port_that_is_open_to_some_is_closed_to_the_others,
);

const NEAR_V6: &str = "[2001:db8::1]:7000";
/// Further addresses of the client.
const STRANGERS: [(&str, &str); 2] = [("198.51.100.3", V4), ("2001:db8::3", V6)];

/// Adds the rules of a file in `rulesets`.
pub fn load(host: &Host, file: &str) {
    let path = format!("{}/rulesets/{file}", env!("CARGO_MANIFEST_DIR"));
    match file.ends_with(".nft") {
        true => host.sh(&format!("nft -f '{path}'")),
        false => host.sh(&format!("iptables-nft-restore --noflush '{path}'")),
    };
}

fn add_strangers(client: &Host) {
    client.sh("ip address add 198.51.100.3/24 dev eth0
               ip address add 2001:db8::3/64 dev eth0 nodad preferred_lft 0");
}

/// A kernel connection from one of the client's addresses.
pub fn dial(client: &Host, from: &str, to: &str, patience: Duration) -> std::io::Result<TcpStream> {
    client.enter(|| {
        let to: SocketAddr = to.parse().unwrap();
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        socket.bind(&SocketAddr::new(from.parse().unwrap(), 0).into())?;
        socket.connect_timeout(&to.into(), patience)?;
        Ok(traffic::bounded(socket.into()))
    })
}

/// Waits until the host's kernel has a connection with `peer`.
pub fn comes_to_the_kernel(host: &Host, peer: SocketAddr) {
    wait_until("the kernel has the connection", || {
        !host.sh(&format!("ss -Htn 'dst {peer}'")).is_empty()
    });
}

fn permitted_connections_are_offloaded(backend: Backend) {
    let net = backend.pair();
    let mut peer = Puppet::serving(&net.client, Kernel);
    let chain = "add table inet t; add chain inet t c { type filter hook input priority 0";
    let nft = |rules: &str| drop(net.server.sh(&format!("nft '{chain}; {rules}; }}'")));
    let tools: [&dyn Fn(); 8] = [
        &|| behind_ufw(&net.server, &[7000]),
        &|| load(&net.server, "firewalld.nft"),
        &|| load(&net.server, "docker.iptables"),
        &|| load(&net.server, "kube-proxy.iptables"),
        &|| load(&net.server, "kube-proxy.nft"),
        &|| nft("iifname eth1 tcp dport 22 drop; tcp dport 23 drop"),
        &|| nft("policy drop; iifname { eth0, lo } accept"),
        &|| {
            behind_ufw(&net.server, &[7000]);
            let files = ["docker.iptables", "kube-proxy.iptables", "firewalld.nft"];
            files.iter().for_each(|file| load(&net.server, file));
        },
    ];
    for (number, tool) in tools.into_iter().enumerate() {
        println!("ruleset {number}");
        net.server.sh("nft flush ruleset");
        tool();
        let mut program = Puppet::serving(&net.server, backend);
        for (inward, outward) in [(V4, NEAR_V4), (V6, NEAR_V6)] {
            carried(&net.server, backend, || peer.calls(inward));
            program.calls(outward);
            program.must("close");
            peer.must("close");
        }
        program.process.wait().success();
        wait_until("it has left", || net.server.processes().is_empty());
    }
}

fn a_service_is_translated_and_one_without_endpoints_refused(backend: Backend) {
    let net = backend.pair();
    let _endpoint = Puppet::serving(&net.client, Kernel);
    net.server.sh("ip route add default via 198.51.100.1");
    let mut program = Puppet::start(&net.server, backend);
    for (file, chain) in [
        ("kube-proxy.iptables", "KUBE-"),
        ("kube-proxy.nft", "reject-chain"),
    ] {
        net.server.sh("nft flush ruleset");
        load(&net.server, file);
        program.calls_on(Kernel, "203.0.113.10:443");
        program.must("close");
        program.fails("connect 203.0.113.11:80", ECONNREFUSED);
        program.logs(chain);
        program.calls(NEAR_V4);
        program.must("close");
    }
}

/// The commands of fail2ban's actions `iptables`, `nftables` and `iptables-ipset`: to start, to ban
/// `$ip` and to lift that. `$six` is empty or `6`.
const JAILS: [[&str; 3]; 3] = [
    [
        "t=ip${six}tables; $t -w -N f2b-a; $t -w -A f2b-a -j RETURN
         $t -w -I INPUT -p tcp -m multiport --dports 7000,22 -j f2b-a",
        "ip${six}tables -w -I f2b-a 1 -s $ip -j REJECT",
        "ip${six}tables -w -D f2b-a -s $ip -j REJECT",
    ],
    [
        "nft \"add table inet f2b-table
         add chain inet f2b-table f2b-chain { type filter hook input priority -1; }
         add set inet f2b-table addr$six-set-a { type ipv${six:-4}_addr; }
         add rule inet f2b-table f2b-chain tcp dport { 7000 } ip$six saddr @addr$six-set-a reject\"",
        "nft add element inet f2b-table addr$six-set-a { $ip }",
        "nft delete element inet f2b-table addr$six-set-a { $ip }",
    ],
    [
        "ipset -exist create f2b-a$six hash:ip timeout 0 family inet$six
         ip${six}tables -w -I INPUT -p tcp --dport 7000 -m set --match-set f2b-a$six src -j REJECT",
        "ipset -exist add f2b-a$six $ip timeout 0",
        "ipset -exist del f2b-a$six $ip",
    ],
];

fn a_ban_stops_one_client_and_leaves_the_others_offloaded(backend: Backend) {
    let net = backend.pair();
    add_strangers(&net.client);
    behind_ufw(&net.server, &[7000]);
    let _server = Puppet::serving(&net.server, backend);
    let mut friend = Puppet::start(&net.client, Kernel);
    carried(&net.server, backend, || friend.calls(V4));
    let cases = [(0, 0), (1, 1), (2, 0)].map(|(jail, family)| (JAILS[jail], STRANGERS[family]));
    for ([start, ban, lift], (ip, target)) in cases {
        let six = if target == V6 { "6" } else { "" };
        let run = |script| net.server.sh(&format!("six={six} ip={ip}; {script}"));
        run(start);
        let mut open = carried(&net.server, backend, || {
            let open = dial(&net.client, ip, target, PATIENCE).unwrap();
            traffic::talk(&open, 40).map(|()| open).unwrap()
        });
        run(ban);
        comes_to_the_kernel(&net.server, open.local_addr().unwrap());
        let refusal = dial(&net.client, ip, target, PATIENCE).unwrap_err();
        assert_eq!(refusal.raw_os_error(), Some(ECONNREFUSED), "{ban}");
        open.write_all(b"x").unwrap();
        carried(&net.server, backend, || {
            friend.talks();
            friend.calls(target);
        });
        open.set_nonblocking(true).unwrap();
        let heard = open.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(heard, Err(ErrorKind::WouldBlock), "{ban}");

        run(lift);
        open.set_nonblocking(false).unwrap();
        open.read_exact(&mut [0]).unwrap();
        traffic::talk(&open, 3).unwrap();
    }
}

fn a_port_that_is_open_to_some_is_closed_to_the_others(backend: Backend) {
    let net = backend.pair();
    add_strangers(&net.client);
    net.server.sh("nft 'table inet t { chain c {
        type filter hook input priority 0; policy drop
        ct state established,related accept; iif lo accept; meta l4proto ipv6-icmp accept
        ip saddr 198.51.100.1 accept; ip6 saddr 2001:db8::1 accept
        limit rate 3/minute log
        tcp dport 7001 reject with tcp reset
        tcp dport 7002 reject with icmpx host-unreachable
    }; }'");
    let mut server = Puppet::serving(&net.server, backend);
    server.must("serve [::]:7001");
    server.must("serve [::]:7002");
    let mut friend = Puppet::start(&net.client, Kernel);
    for (ip, target) in STRANGERS {
        for (port, errno) in [("7001", ECONNREFUSED), ("7002", EHOSTUNREACH)] {
            let target = target.replace("7000", port);
            let refusal = dial(&net.client, ip, &target, PATIENCE).unwrap_err();
            assert_eq!(refusal.raw_os_error(), Some(errno), "{target}");
            carried(&net.server, backend, || friend.calls(&target));
        }
        let silence = dial(&net.client, ip, target, Duration::from_millis(200)).unwrap_err();
        assert_eq!(silence.kind(), ErrorKind::TimedOut);
        carried(&net.server, backend, || friend.calls(target));
    }
}

#[test]
fn the_usual_tools_leave_udp_on_an_open_port_to_the_rings() {
    let net = Kernel.pair();
    let judge = |local: &str, remote: Option<&str>| {
        net.server.enter(|| {
            let mut network = Network::open().unwrap();
            let eth0 = network.links().find(|it| it.interface.name == "eth0");
            let (index, remote) = (
                eth0.unwrap().interface.index,
                remote.map(|it| it.parse().unwrap()),
            );
            let outcome = network.judge_datagrams(index, local.parse().unwrap(), remote);
            outcome.map_err(|rule| rule.to_string())
        })
    };
    let open = [
        "198.51.100.2:7000",
        "[2001:db8::2]:7000",
        "233.252.0.1:7000",
        "[ff05::db8:0:1]:7000",
    ];
    load(&net.server, "docker.iptables");
    for local in open {
        assert_eq!(judge(local, None), Ok(()), "{local}");
    }
    behind_ufw(&net.server, &[7000]);
    for local in open {
        assert_eq!(judge(local, None), Ok(()), "{local}");
        let closed = judge(&local.replace("7000", "7001"), None);
        assert!(closed.unwrap_err().contains("drop"), "{local}");
    }
    // kube-proxy translates by the peer's address.
    load(&net.server, "kube-proxy.iptables");
    assert_eq!(judge(open[0], Some("198.51.100.1:7000")), Ok(()));
}
