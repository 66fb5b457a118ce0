//! What keeps datagrams on the kernel: the rule file, `WARMWIRE_UDP` and the firewall.

use std::net::SocketAddr;

use warmwire_e2e::{PORT, Stage, datagrams, traffic};
use warmwire_harness::{Backend, CLIENT_V4, PATIENCE, on_each_backend, time_limit};

use super::{Puppet, far_socket, group, stage};

on_each_backend!(that carries_udp: a_firewall_rule_is_obeyed_from_when_it_is_added);

/// Has the client's socket on `far_port` exchange ten datagrams each way with the puppet's on `port`.
/// Gives how many of them the server's kernel received and sent.
fn exchange(stage: &Stage, puppet: &mut Puppet, port: u16, far_port: u16) -> [u64; 2] {
    let (far, before) = (far_socket(stage, far_port), stage.server.udp_counters());
    datagrams::send(&far, SocketAddr::new(stage.address.ip(), port), 0..10).unwrap();
    assert_eq!(puppet.order(&format!("{port} receive 10")), "0..10");
    puppet.order(&format!("{port} send {CLIENT_V4}:{far_port} 0 10"));
    assert_eq!(
        datagrams::as_runs(&datagrams::receive(&far, 10).unwrap()),
        "0..10"
    );
    let counted = stage.server.udp_counters() - before;
    [counted.in_datagrams, counted.out_datagrams]
}

fn reason(puppet: &Puppet, port: u16) -> String {
    puppet.stat(port)["reason"].to_string()
}

#[test]
fn each_udp_line_of_the_rule_file_acts() {
    if !Backend::Packet.carries_udp() {
        return;
    }
    let _limit = time_limit(PATIENCE);
    let stage = stage(Backend::Kernel, Backend::Packet);
    let rules = "use os udp_receiver *:7001
                 use os udp_sender 198.51.100.0/24:7101
                 use os udp_connect 198.51.100.1:7102
                 use os udp_receiver 233.252.0.2:*
                 use vma udp_receiver *:*";
    let mut command = stage.server.program(Puppet::PROGRAM);
    let mut puppet =
        Puppet::spawn(command.env("WARMWIRE_RULES", stage.write("libvma.conf", rules)));
    for port in 7000..7004 {
        puppet.order(&format!("{port} bind 0.0.0.0:{port}"));
    }
    assert_eq!(exchange(&stage, &mut puppet, 7000, 7100), [0, 0]);

    assert_eq!(exchange(&stage, &mut puppet, 7001, 7100)[0], 10);
    assert!(
        reason(&puppet, 7001).contains("line 1"),
        "{}",
        reason(&puppet, 7001)
    );

    assert_eq!(exchange(&stage, &mut puppet, 7000, 7101), [0, 10]);

    puppet.order("7002 connect 198.51.100.1:7102\n7003 connect 198.51.100.1:7103");
    assert_eq!(exchange(&stage, &mut puppet, 7002, 7102), [10, 10]);
    assert!(
        reason(&puppet, 7002).contains("line 3"),
        "{}",
        reason(&puppet, 7002)
    );
    puppet.wait_until_offloaded("7003", true);
    assert_eq!(exchange(&stage, &mut puppet, 7003, 7103), [0, 0]);

    for (nth, by_kernel) in [(1, 0), (2, 10)] {
        let (feed, before) = (group(&stage, nth), stage.server.udp_counters());
        puppet.order(&format!("7000 join {}", feed.ip()));
        if by_kernel == 0 {
            puppet.wait_until_offloaded("7000", true);
        }
        datagrams::send(&far_socket(&stage, 0), feed, 0..10).unwrap();
        assert_eq!(puppet.order("7000 receive 10"), "0..10");
        assert_eq!(
            (stage.server.udp_counters() - before).in_datagrams,
            by_kernel
        );
    }
}

#[test]
fn with_udp_switched_off_only_tcp_is_offloaded() {
    if !Backend::Packet.carries_udp() {
        return;
    }
    let _limit = time_limit(PATIENCE);
    let stage = stage(Backend::Kernel, Backend::Packet);
    let mut puppet = Puppet::spawn(
        stage
            .server
            .program(Puppet::PROGRAM)
            .env("WARMWIRE_UDP", "0"),
    );
    puppet.order(&format!(
        "{PORT} bind {0}\nsession serve-tcp {0}",
        stage.address
    ));
    assert_eq!(exchange(&stage, &mut puppet, PORT, 7100), [10, 10]);
    assert!(
        reason(&puppet, PORT).contains("WARMWIRE_UDP"),
        "{}",
        reason(&puppet, PORT)
    );
    // The library holds no port of its own.
    assert_eq!(stage.server.sh("ss -Huan").lines().count(), 1);
    traffic::talk(&stage.connect(), 100).unwrap();
    stage.assert_carried();
}

fn a_firewall_rule_is_obeyed_from_when_it_is_added(backend: Backend) {
    let stage = stage(Backend::Kernel, backend);
    let offloads = stage.server.offloads();
    let by_kernel = if offloads { [0, 0] } else { [10, 10] };
    let mut puppet = Puppet::start(&stage);
    let (banned, feed) = (far_socket(&stage, 7666), group(&stage, 1));
    puppet.order(&format!(
        "{PORT} bind 0.0.0.0:{PORT}\n{PORT} join {}",
        feed.ip()
    ));
    assert_eq!(exchange(&stage, &mut puppet, PORT, 7100), by_kernel);
    stage.server.sh(&format!(
        "nft 'add table inet site
              add chain inet site in {{ type filter hook input priority 0; }}
              add chain inet site out {{ type filter hook output priority 0; }}
              add rule inet site in udp sport 7666 udp dport {PORT} drop
              add rule inet site out udp sport {PORT} udp dport 7666 drop'"
    ));
    // First the socket that was open then, and then a new one.
    for _ in 0..2 {
        warmwire_harness::wait_until("the library has seen the rule", || {
            !offloads || reason(&puppet, PORT).contains("firewall")
        });
        for to in [stage.address, feed] {
            datagrams::send(&banned, to, 0..10).unwrap();
        }
        puppet.settle(&stage);
        assert_eq!(puppet.order(&format!("{PORT} drain")), "");
        let refused = format!("errno {}", libc::EPERM);
        assert_eq!(
            puppet.ask(&format!("{PORT} send {CLIENT_V4}:7666 0 1")),
            refused
        );
        exchange(&stage, &mut puppet, PORT, 7100);
        puppet.order(&format!(
            "{PORT} close\n{PORT} bind 0.0.0.0:{PORT}\n{PORT} join {}",
            feed.ip()
        ));
    }
    // The rules cannot match another port.
    puppet.order("7001 bind 0.0.0.0:7001");
    assert_eq!(exchange(&stage, &mut puppet, 7001, 7100), by_kernel);
}
