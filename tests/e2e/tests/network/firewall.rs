//! Preloading opens no port that the firewall had closed, and skips no translation.

use libc::ECONNREFUSED;
use warmwire_e2e::{Stage, can_change_user, skip};
use warmwire_harness::Backend::{self, Kernel};
use warmwire_harness::{Host, PATIENCE, on_each_backend, run, time_limit, wait_until};

use crate::rig::*;

on_each_backend!(
    a_closed_port_stays_closed_unless_the_user_says_otherwise,
    rules_that_come_and_go_are_followed,
    a_service_meshs_redirection_is_not_skipped,
    harmless_rules_do_not_count,
);

const REASON: &str = "WARMWIRE_BYPASS_FIREWALL";

fn close_port(host: &Host, hook: &str) {
    host.sh(&format!(
        "nft 'add table inet wall; add chain inet wall gate {{ type filter hook {hook} priority 0; }}
              add rule inet wall gate tcp dport 7000 tcp flags & (syn|ack) == syn reject with tcp reset'"
    ));
}

fn open_port(host: &Host) {
    host.sh("nft delete table inet wall");
}

fn a_closed_port_stays_closed_unless_the_user_says_otherwise(backend: Backend) {
    let net = backend.pair();
    close_port(&net.server, "input");
    let mut server = Puppet::serving(&net.server, backend);
    server.must("serve [::]:7001");
    let mut client = Puppet::start(&net.client, Kernel);
    for target in [V4, V6] {
        client.fails(&format!("connect {target}"), ECONNREFUSED);
    }
    carried(&net.server, backend, || client.calls("198.51.100.2:7001"));
    server.logs("gate");
    server.logs(REASON);
    server.process.wait().success();

    if backend != Kernel {
        net.server
            .sh("nft add rule inet wall gate tcp dport 7002 drop");
        let mut server = Puppet::with(&net.server, backend, &[(REASON, "1")]);
        server.must("serve [::]:7002");
        carried(&net.server, backend, || client.calls("198.51.100.2:7002"));
    }
}

fn rules_that_come_and_go_are_followed(backend: Backend) {
    let net = backend.pair();
    let mut server = Puppet::serving(&net.server, backend);
    let mut client = Puppet::start(&net.client, backend);
    let connect = format!("connect {V4}");
    let refused = format!("errno {ECONNREFUSED}");
    for _ in 0..2 {
        client.races(&connect, || close_port(&net.client, "output"));
        assert_eq!(client.answer(), refused);
        open_port(&net.client);
        client.calls(V4);
    }
    server.races("ping", || {
        close_port(&net.server, "input");
        client.order(&connect);
    });
    assert_eq!(client.answer(), refused);
    server.logs(REASON);
    open_port(&net.server);
    carried(&net.server, backend, || client.talks());
    client.comes_to_reach(V4, &net.server, backend);
}

fn a_service_meshs_redirection_is_not_skipped(backend: Backend) {
    let net = backend.pair();
    let mut proxy = Puppet::start(&net.client, Kernel);
    proxy.must("serve 127.0.0.1:15001");
    let mut client = Puppet::start(&net.client, backend);
    net.client
        .sh("iptables-nft -t nat -A OUTPUT -p tcp --dport 7000 -j REDIRECT --to-ports 15001");
    client.calls_on(Kernel, V4);
    client.logs(REASON);
    assert_eq!(net.server.tcp_counters().in_segs, 0);
    // The other family has no rules.
    let _server = Puppet::serving(&net.server, Kernel);
    client.calls(V6);
}

fn harmless_rules_do_not_count(backend: Backend) {
    let net = backend.pair();
    let _server = Puppet::serving(&net.server, Kernel);
    net.client.sh("
        nft 'add table inet empty; add chain inet empty c { type filter hook input priority 0; }'
        nat='iptables-nft -t nat'; $nat -N DOCKER_OUTPUT; $nat -N DOCKER_POSTROUTING
        $nat -A OUTPUT -d 127.0.0.11 -j DOCKER_OUTPUT
        $nat -A POSTROUTING -d 127.0.0.11 -j DOCKER_POSTROUTING
        $nat -A DOCKER_OUTPUT -d 127.0.0.11 -p tcp --dport 53 -j DNAT --to 127.0.0.11:40000
        $nat -A DOCKER_POSTROUTING -s 127.0.0.11 -p tcp --sport 40000 -j SNAT --to :53");
    let mut client = Puppet::start(&net.client, backend);
    client.calls(V4);
    assert!(!client.process.stderr().contains(REASON));
}

#[test]
fn an_ipsec_policy_keeps_sockets_on_the_kernel() {
    side_by_side(|backend| {
        let net = backend.pair();
        let _server = Puppet::serving(&net.server, Kernel);
        let mut client = Puppet::start(&net.client, backend);
        client.calls(V4);
        let policy = "xfrm policy add dst 198.51.100.2 dir out action block";
        if !run(net.client.command("ip").args(policy.split(' ')))
            .status
            .success()
        {
            return skip("the kernel has no IPsec");
        }
        client.fails(&format!("connect {V4}"), libc::EPERM);
        client.logs("IPsec");
    });
}

#[test]
fn a_legacy_rule_that_is_added_later_is_found() {
    side_by_side(|backend| {
        let net = backend.pair();
        let _server = Puppet::serving(&net.server, Kernel);
        let mut client = Puppet::start(&net.client, backend);
        client.calls(V4);
        let rule = "-w -A OUTPUT -p udp -j ACCEPT";
        let added = run(net.client.command("iptables-legacy").args(rule.split(' ')));
        if !added.status.success() {
            return skip("legacy iptables does not work here");
        }
        net.client
            .sh("iptables-legacy -w -A OUTPUT -p tcp --dport 7000 -j REJECT");
        client.logs("chain OUTPUT of table filter");
        client.fails(&format!("connect {V4}"), ECONNREFUSED);
        client.calls(V6);
    });
}

/// As nginx's workers are.
#[test]
fn a_worker_that_dropped_root_follows_the_firewall() {
    if !can_change_user() {
        return;
    }
    side_by_side(|backend| {
        let net = backend.pair();
        let mut worker = Puppet::start(&net.server, backend);
        for order in ["fork", "drop-root", &format!("serve {ANY}")] {
            worker.must(order);
        }
        let mut client = Puppet::start(&net.client, Kernel);
        // The parent has the XDP queues, and passes the rest to the worker's packet socket.
        client.comes_to_reach(V4, &net.server, backend);
        close_port(&net.server, "input");
        client.fails(&format!("connect {V4}"), ECONNREFUSED);
        worker.logs("the listener on port 7000 goes to the kernel");
        open_port(&net.server);
        client.comes_to_reach(V4, &net.server, backend);
    });
}

#[test]
fn a_process_that_cannot_read_the_firewall_offloads_and_says_so_once() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let _server = Puppet::serving(&stage.server, Kernel);
    for (bypass, lines) in [("0", 1), ("1", 0)] {
        let wrapper = [
            "setpriv",
            "--bounding-set=-net_admin",
            "--inh-caps=-net_admin",
        ];
        let mut command = stage.wrapped(&stage.client, &wrapper, PUPPET);
        let mut client = Puppet::spawn(&stage.client, Backend::Packet, command.env(REASON, bypass));
        for order in ["ping", "fork"] {
            client.must(order);
            client.calls(V4);
            client.must("close");
        }
        let stderr = client.process.wait().success().stderr;
        let warnings = stderr.matches("the firewall cannot be read").count();
        assert_eq!(warnings, lines, "{stderr}");
        wait_until("it has left", || stage.client.processes().is_empty());
    }
}
