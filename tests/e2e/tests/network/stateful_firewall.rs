//! Connections that move between a ring and the kernel, behind a firewall that tracks them.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};

use socket2::{Domain, Socket, Type};
use warmwire_e2e::ufw::{behind_ufw, behind_ufw_after};
use warmwire_e2e::{Stage, can_change_user, traffic};
use warmwire_harness::Backend::{self, Kernel};
use warmwire_harness::{Host, PATIENCE, on_each_backend, wait_until};

use crate::firewall_tools::{comes_to_the_kernel, dial, load};
use crate::rig::*;

on_each_backend!(
    a_connection_goes_on_after_a_hand_off,
    what_was_written_before_exit_arrives,
    a_rule_that_cannot_be_judged_gets_to_see_an_open_connection,
    translation_to_and_from_a_listeners_port_works,
    a_limit_counts_handshakes_and_its_connections_are_taken_over,
    a_connection_that_was_taken_over_goes_back_whatever_became_of_its_entry,
    a_mark_that_rules_act_on_keeps_a_connection_on_the_kernel,
    the_peers_of_a_killed_server_learn_of_it,
    a_container_that_is_masqueraded_to_one_of_our_ports_gets_its_replies,
);

const LOOSE: &str = "net/netfilter/nf_conntrack_tcp_loose";

fn listen(host: &Host) -> TcpListener {
    host.enter(|| TcpListener::bind(ANY)).unwrap()
}

/// The peer speaks first, so that the firewall cannot learn of the connection from us.
fn a_connection_goes_on_after_a_hand_off(backend: Backend) {
    let net = backend.pair();
    let listener = listen(&net.server);
    behind_ufw(&net.client, &[]);
    for (loose, bypass, drops_root, target) in [
        ("1", "0", false, V4),
        ("0", "1", false, V6),
        ("0", "0", true, V4),
    ] {
        net.client.sysctl(LOOSE, loose);
        let settings = [("WARMWIRE_BYPASS_FIREWALL", bypass)];
        let mut client = Puppet::with(&net.client, backend, &settings);
        if drops_root && can_change_user() {
            client.must("drop-root");
        }
        let stream = carried(&net.client, backend, || {
            client.must(&format!("connect {target}"));
            client.must("echo");
            let stream = traffic::accept(&listener);
            traffic::talk(&stream, 40).map(|()| stream).unwrap()
        });
        client.must("fdopen");
        carried(&net.client, Kernel, || traffic::talk(&stream, 40).unwrap());
        traffic::stream_through(&stream, 1 << 20).unwrap();
        client.process.wait().success();
        assert_eq!(traffic::read_all(&stream).unwrap(), []);
        wait_until("it has left", || net.client.processes().is_empty());
    }
}

fn what_was_written_before_exit_arrives(backend: Backend) {
    const LEN: usize = 40_000;
    let net = backend.pair();
    let listener = listen(&net.server);
    rustix::net::sockopt::set_socket_recv_buffer_size(&listener, 4096).unwrap();
    behind_ufw(&net.client, &[]);
    net.client.sysctl(LOOSE, "0");
    net.client
        .sysctl("net/ipv4/tcp_wmem", "4096 1048576 4194304");
    let mut client = Puppet::start(&net.client, backend);
    for order in [V4, V6].map(|target| format!("connect {target}")) {
        client.must(&order);
        client.must(&format!("write {LEN}"));
    }
    client.must("close");
    client.process.wait().success();
    for _ in 0..2 {
        let stream = traffic::accept(&listener);
        traffic::assert_pattern(&traffic::read_all(&stream).unwrap(), LEN);
    }
    let opens = net.client.tcp_counters().active_opens;
    assert_eq!(opens == 0, backend != Kernel);
}

/// Frames that a ring steals and passes on would come by loopback, and evade the rule.
fn a_rule_that_cannot_be_judged_gets_to_see_an_open_connection(backend: Backend) {
    let net = backend.pair();
    let mut server = Puppet::serving(&net.server, Kernel);
    let mut client = Puppet::serving(&net.client, backend);
    client.calls(V4);
    server.calls(NEAR_V4);
    net.client.sh("nft 'table inet t { chain c {
        type filter hook input priority 0; iif lo accept
        tcp sport 7000 counter meta length 9999 drop
        tcp dport 7000 counter meta length 9999 drop
    }; }'");
    for (caller, rule) in [(&mut client, "sport"), (&mut server, "dport")] {
        wait_until("the rule sees the connection", || {
            caller.must("talk");
            let listing = net.client.sh("nft list table inet t");
            !listing.contains(&format!("{rule} 7000 counter packets 0 "))
        });
    }
    client.talks_on(Kernel);
    net.client.sh("nft delete table inet t");
    wait_until("new connections are offloaded again", || {
        let before = net.client.tcp_counters();
        client.must(&format!("connect {V4}"));
        (net.client.tcp_counters() - before).active_opens == u64::from(backend == Kernel)
    });
}

fn translation_to_and_from_a_listeners_port_works(backend: Backend) {
    let net = backend.pair();
    let mut server = Puppet::start(&net.server, backend);
    net.server.sh(
        "nat='iptables-nft -t nat -A PREROUTING -p tcp'
        $nat --dport 80 -j REDIRECT --to-ports 7000; $nat --dport 7001 -j REDIRECT --to-ports 7000",
    );
    server.must(&format!("serve {ANY}"));
    server.must("listen [::]:7001");
    for target in ["198.51.100.2:80", "198.51.100.2:7001"] {
        let stream = dial(&net.client, "198.51.100.1", target, PATIENCE).unwrap();
        carried(&net.server, Kernel, || traffic::talk(&stream, 400).unwrap());
        let peer = stream.local_addr().unwrap().port();
        comes_to_the_kernel(
            &net.server,
            format!("[::ffff:198.51.100.1]:{peer}").parse().unwrap(),
        );
    }
    let mut client = Puppet::start(&net.client, Kernel);
    carried(&net.server, backend, || client.calls(V4));
}

/// A bridge's ring gets a frame either before it is translated or after, as `br_netfilter` has it.
#[test]
fn translation_to_a_listeners_port_works_on_a_bridge() {
    let _limit = warmwire_harness::time_limit(PATIENCE * 2);
    let net = Backend::Packet.pair();
    net.server.sh(
        "ip address flush dev eth0; ip link add br0 type bridge; ip link set eth0 master br0
        ip address add 198.51.100.2/24 dev br0; ip link set br0 up
        iptables-nft -t nat -A PREROUTING -p tcp --dport 80 -j REDIRECT --to-ports 7000",
    );
    let mut server = Puppet::serving(&net.server, Backend::Packet);
    server.must("serve [::]:7001");
    let mut client = Puppet::start(&net.client, Kernel);
    carried(&net.server, Kernel, || client.calls("198.51.100.2:80"));
    carried(&net.server, Backend::Packet, || {
        client.calls("198.51.100.2:7001")
    });
}

/// Talks until the host's kernel has no part in it.
fn comes_to_a_ring(host: &Host, backend: Backend, stream: &TcpStream) {
    wait_until("the connection is taken over", || {
        let before = host.tcp_counters();
        traffic::talk(stream, 40).unwrap();
        ((host.tcp_counters() - before).out_segs == 0) == (backend != Kernel)
    });
}

fn is_tracked_as_open(host: &Host) -> bool {
    host.sh("conntrack -L -p tcp").contains("ESTABLISHED")
}

/// `ufw limit` rejects a client's sixth connection in 30 seconds.
fn a_limit_counts_handshakes_and_its_connections_are_taken_over(backend: Backend) {
    let stage = Stage::server_on(backend);
    behind_ufw_after(&stage.server, vec!["limit 7000".into()]);
    let mut server = Puppet::start(&stage.server, backend);
    if can_change_user() {
        server.must("drop-root");
    }
    server.must(&format!("serve {ANY}"));
    // All from one port, so each meets what the last has left in connection tracking.
    for _ in 0..5 {
        let stream = stage.connect_from(20_000);
        comes_to_a_ring(&stage.server, backend, &stream);
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(traffic::read_all(&stream).unwrap(), []);
        wait_until("its entry has ended", || !is_tracked_as_open(&stage.server));
    }
    assert_eq!(stage.server.tcp_counters().passive_opens, 5);
    let refusal = dial(&stage.client, "198.51.100.1", V4, PATIENCE).unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(libc::ECONNREFUSED));
}

fn a_connection_that_was_taken_over_goes_back_whatever_became_of_its_entry(backend: Backend) {
    let stage = Stage::server_on(backend);
    behind_ufw_after(&stage.server, vec!["limit 7000".into()]);
    stage.server.sysctl(LOOSE, "0");
    let _server = Puppet::serving(&stage.server, backend);
    for has_expired in [false, true] {
        let stream = stage.connect();
        comes_to_a_ring(&stage.server, backend, &stream);
        // Far beyond the window that the entry knows.
        traffic::stream_through(&stream, 4 << 20).unwrap();
        comes_to_a_ring(&stage.server, backend, &stream);
        if has_expired && backend != Kernel {
            stage.server.sh("conntrack -F");
        }
        let rule = "INPUT -p tcp -m length --length 77 -j DROP";
        stage.server.sh(&format!("iptables-nft -I {rule}"));
        comes_to_the_kernel(&stage.server, stream.local_addr().unwrap());
        carried(&stage.server, Kernel, || {
            traffic::talk(&stream, 40).unwrap()
        });
        stage.server.sh(&format!("iptables-nft -D {rule}"));
        comes_to_a_ring(&stage.server, backend, &stream);
    }
}

fn a_mark_that_rules_act_on_keeps_a_connection_on_the_kernel(backend: Backend) {
    let stage = Stage::server_on(backend);
    stage.server.sh("nft 'table inet t { chain c {
        type filter hook input priority 0
        ct state new tcp sport 20001 ct mark set 1
        ct state new tcp sport 20002 ct mark set 2
        ct mark 1 limit rate over 1000000/second drop
    }; }'");
    let _server = Puppet::serving(&stage.server, backend);
    let [limited, other] = [20_001, 20_002].map(|port| stage.connect_from(port));
    traffic::talk(&limited, 400).unwrap();
    comes_to_a_ring(&stage.server, backend, &other);
    carried(&stage.server, Kernel, || {
        traffic::talk(&limited, 40).unwrap()
    });
}

fn the_peers_of_a_killed_server_learn_of_it(backend: Backend) {
    let stage = Stage::server_on(backend);
    behind_ufw_after(&stage.server, vec!["limit 7000".into()]);
    let mut server = Puppet::serving(&stage.server, backend);
    let stream = stage.connect();
    comes_to_a_ring(&stage.server, backend, &stream);
    traffic::stream_through(&stream, 4 << 20).unwrap();
    server.process.signal(libc::SIGKILL);
    let end = traffic::read_all(&stream).map_err(|error| error.kind());
    assert!(
        matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)),
        "{end:?}"
    );
    wait_until("its entry has ended", || !is_tracked_as_open(&stage.server));
}

/// Masquerading keeps a source port even if a socket of the host has it.
fn a_container_that_is_masqueraded_to_one_of_our_ports_gets_its_replies(backend: Backend) {
    let (net, container) = (backend.pair(), Host::new());
    let listener = listen(&net.server);
    let mut client = Puppet::start(&net.client, backend);
    client.must(&format!("connect {V4}"));
    let ours = traffic::accept(&listener).peer_addr().unwrap().port();
    net.client.link("docker0", &container, "eth0", "");
    container.sh("ip address add 203.0.113.2/24 dev eth0; ip route add default via 203.0.113.1");
    net.client.sysctl("net/ipv4/ip_forward", "1");
    net.client.sh("ip address add 203.0.113.1/24 dev docker0");
    load(&net.client, "docker.iptables");
    let near: SocketAddr = ([203, 0, 113, 2], ours ^ 1).into();
    let stream = container.enter(|| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&near.into())?;
        socket.connect_timeout(&V4.parse::<SocketAddr>().unwrap().into(), PATIENCE)?;
        std::io::Result::Ok(traffic::bounded(socket.into()))
    });
    let (stream, far) = (stream.unwrap(), traffic::accept(&listener));
    assert_eq!(far.peer_addr().unwrap().port(), near.port());
    std::thread::spawn(move || traffic::echo(&far));
    traffic::talk(&stream, 40).unwrap();
    traffic::stream_through(&stream, 1 << 20).unwrap();
}
