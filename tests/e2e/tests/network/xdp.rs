//! What only `xdp` does, seen from whole programs.

use warmwire_harness::Backend::{self, Kernel, Packet, Xdp, XdpMultiqueue};
use warmwire_harness::{PATIENCE, Pair, time_limit, wait_until};

use crate::rig::*;

const AUTO: [(&str, &str); 1] = [("WARMWIRE_BACKEND", "auto")];

fn on(backend: Backend, test: impl FnOnce(&Pair)) {
    let _limit = time_limit(PATIENCE);
    if backend.available() {
        let net = backend.pair();
        let _server = Puppet::serving(&net.server, Kernel);
        test(&net);
        assert_nothing_is_left(&net.client);
    }
}

#[test]
fn a_second_process_leaves_the_first_its_program() {
    on(Xdp, |net| {
        let mut first = Puppet::start(&net.client, Xdp);
        first.calls(V4);
        let attached = traces(&net.client);

        let mut insistent = Puppet::start(&net.client, Xdp);
        insistent.calls_on(Kernel, V4);
        insistent.logs("staying on the kernel: xdp backend on eth0: another XDP program");
        assert_eq!(traces(&net.client), attached);

        let mut second = Puppet::with(&net.client, Packet, &AUTO);
        second.calls(V4);
        second.logs("passed over the xdp backend on eth0");
        second.logs("with the packet backend");
        first.talks();
    });
}

#[test]
fn a_frame_that_does_not_fit_is_named() {
    on(Xdp, |net| {
        for host in [&net.client, &net.server] {
            host.sh("ip link set eth0 mtu 9000");
        }
        let reason = "xdp backend on eth0: an MTU of 9000 does not fit";
        let mut insistent = Puppet::start(&net.client, Xdp);
        insistent.calls_on(Kernel, V4);
        insistent.logs(reason);
        assert_eq!(traces(&net.client), "");

        let mut client = Puppet::with(&net.client, Packet, &AUTO);
        client.calls(V4);
        client.logs(reason);
        client.logs("with the packet backend");
    });
}

#[test]
fn connections_on_every_queue_are_served() {
    on(XdpMultiqueue, |net| {
        let _server = Puppet::serving(&net.client, XdpMultiqueue);
        let mut client = Puppet::start(&net.server, Kernel);
        for _ in 0..64 {
            client.must(&format!("connect {NEAR_V4}"));
            client.must("stream 3000");
        }
        XdpMultiqueue.assert_carried(net.client.tcp_counters());
        let statistics = net.client.sh("ethtool -S eth0");
        let is_used = |line: &&str| line.contains("_xdp_redirect:") && !line.ends_with(" 0");
        assert_eq!(
            statistics.lines().filter(is_used).count(),
            4,
            "{statistics}"
        );
    });
}

#[test]
fn a_new_queue_sends_connections_to_the_kernel() {
    on(XdpMultiqueue, |net| {
        for host in [&net.server, &net.client] {
            host.sh("ethtool -L eth0 tx 1");
        }
        net.client.sh("ethtool -L eth0 rx 1");
        let mut client = Puppet::start(&net.client, XdpMultiqueue);
        client.calls(V4);
        net.client.sh("ethtool -L eth0 rx 4");
        net.server.sh("ethtool -L eth0 tx 4");
        for _ in 0..16 {
            client.must(&format!("connect {V4}"));
            client.must("talk");
        }
        client.logs("it has gained a receive queue");
        warmwire_harness::wait_until("the program is gone", || {
            !traces(&net.client).contains("xdp")
        });
        for _ in 0..16 {
            client.must("close");
        }
        client.talks_on(Kernel);
    });
}

#[test]
fn the_queues_are_free_after_an_exit_and_after_a_kill() {
    on(XdpMultiqueue, |net| {
        for is_killed in [false, true, false] {
            let mut client = Puppet::start(&net.client, XdpMultiqueue);
            client.calls(V4);
            assert!(traces(&net.client).contains("xdp"));
            if is_killed {
                client.process.signal(libc::SIGKILL);
            }
            client.process.wait();
            assert!(!traces(&net.client).contains("xdp"));
        }
    });
}

#[test]
fn the_driver_has_received_a_frame_before_main() {
    on(Xdp, |net| {
        Puppet::start(&net.client, Kernel).calls_on(Kernel, V4);
        // The client knows the server, which learns the client again only from being asked.
        net.client
            .sh("ip neighbour change 198.51.100.2 dev eth0 nud permanent");
        net.server.sh("ip -4 neighbour flush all");
        let _client = Puppet::start(&net.client, Xdp);
        wait_until("the server has answered a request", || {
            net.server
                .sh("ip -4 neighbour")
                .contains("198.51.100.1 dev eth0 lladdr")
        });
    });
}
