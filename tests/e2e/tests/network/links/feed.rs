//! A program in the client host that reads a multicast feed and answers unicast datagrams.

use std::net::UdpSocket;
use std::time::Duration;

use warmwire_e2e::datagrams;
use warmwire_harness::{PATIENCE, Pair, wait_until};

use super::cards::{Cards, assert_offloads};
use crate::rig::{Puppet, statistic};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_udp-puppet");
const GROUP: &str = "233.252.0.9";
const GROUP_MAC: &str = "01:00:5e:7c:00:09";
const ECHO: &str = "198.51.100.1:7002";
const BURST: u32 = 30;

pub struct Feed<'a> {
    net: &'a Pair,
    program: Puppet<'a>,
    sender: UdpSocket,
    next: u32,
}

impl<'a> Feed<'a> {
    pub fn open(net: &'a Pair, cards: Cards, interface: &str) -> Self {
        Self::open_towards(net, cards, interface, interface)
    }

    /// The same, where the server's interface has another name.
    pub fn open_towards(net: &'a Pair, cards: Cards, interface: &str, far: &str) -> Self {
        for (host, interface) in [(&net.client, interface), (&net.server, far)] {
            host.sh(&format!("ip route add 233.252.0.0/24 dev {interface}"));
        }
        let mut program = cards.start_program(&net.client, PROGRAM);
        assert_offloads(&program, interface, cards.backend());
        let join = format!("feed join {GROUP}");
        for order in [
            "feed bind 0.0.0.0:7001",
            &join,
            "echo bind 0.0.0.0:7002",
            "echo echo",
        ] {
            program.must(order);
        }
        for order in ["feed offloaded", "echo offloaded"] {
            wait_until("the socket is offloaded", || program.must(order) == "true");
        }
        let sender = net.server.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        Self {
            net,
            program,
            sender,
            next: 0,
        }
    }

    /// Waits until the program sends by `member`. Each datagram must then arrive exactly once, and
    /// none by the kernel.
    #[track_caller]
    pub fn flows_by(&mut self, member: &str) {
        let client = &self.net.client;
        wait_until("the answers leave by the member", || {
            let before = (
                statistic(client, member, "tx_packets"),
                client.udp_counters(),
            );
            self.echoes(Duration::from_secs(2))
                && statistic(client, member, "tx_packets") - before.0 >= BURST.into()
                && (client.udp_counters() - before.1).total() == 0
        });
        let filter = client.sh(&format!("ip maddress show dev {member}"));
        assert!(filter.contains(GROUP_MAC), "{filter}");

        let (before, numbers) = (client.udp_counters(), self.next..self.next + BURST);
        self.next = numbers.end;
        let group = format!("{GROUP}:7001").parse().unwrap();
        datagrams::send(&self.sender, group, numbers.clone()).unwrap();
        let received = self.program.must(&format!("feed receive {BURST}"));
        assert_eq!(received, format!("{numbers:?}"));
        assert!(self.echoes(PATIENCE), "an answer was lost or repeated");
        assert_eq!(self.program.must("feed drain"), "");
        let counters = client.udp_counters() - before;
        assert_eq!(counters.total(), 0, "{counters:?}");
    }

    /// Whether each datagram of a burst is answered once, in order.
    fn echoes(&self, limit: Duration) -> bool {
        let socket = self.net.server.enter(|| UdpSocket::bind("0.0.0.0:0"));
        let socket = socket.unwrap();
        socket.set_read_timeout(Some(limit)).unwrap();
        (0..BURST).all(|number| {
            datagrams::send(&socket, ECHO.parse().unwrap(), number..number + 1).unwrap();
            datagrams::receive(&socket, 1).unwrap() == [number]
        })
    }
}
