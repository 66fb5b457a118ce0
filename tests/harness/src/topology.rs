//! Hosts joined into small networks.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::{Host, take_cards};

/// The client's IPv4 address in every topology.
pub const CLIENT_V4: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
/// The client's IPv6 address in every topology.
pub const CLIENT_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
/// The server's IPv4 address in a [`Pair`].
pub const SERVER_V4: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
/// The server's IPv6 address in a [`Pair`].
pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2);

/// Two hosts on one veth pair, named `eth0` in both and left as `ip link add` makes it.
pub struct Pair {
    /// 198.51.100.1 and 2001:db8::1.
    pub client: Host,
    /// 198.51.100.2 and 2001:db8::2.
    pub server: Host,
}

impl Pair {
    /// A pair with one queue at each end.
    pub fn new() -> Self {
        Self::with_queues(1)
    }

    /// A pair with `queues` receive and transmit queues at each end.
    pub fn with_queues(queues: u32) -> Self {
        let (client, server) = (Host::new(), Host::new());
        client.link("eth0", &server, "eth0", &queue_options(queues));
        Self::addressed(client, server)
    }

    /// A pair that is joined by two of a guest's cards, in place of veth: see [`take_cards`].
    pub fn on_cards(model: &str, mtu: usize) -> Self {
        let (client, server) = (Host::new(), Host::new());
        take_cards(model, 0, [&client, &server], "eth0");
        for host in [&client, &server] {
            host.sh(&format!("ip link set eth0 mtu {mtu} up"));
        }
        client.wait_for_link("eth0");
        server.wait_for_link("eth0");
        Self::addressed(client, server)
    }

    fn addressed(client: Host, server: Host) -> Self {
        add_addresses(&client, "eth0", CLIENT_V4, CLIENT_V6);
        add_addresses(&server, "eth0", SERVER_V4, SERVER_V6);
        Self { client, server }
    }
}

impl Default for Pair {
    fn default() -> Self {
        Self::new()
    }
}

/// Two hosts, each with an `eth0` and a default route through a third.
pub struct Routed {
    /// 198.51.100.1 and 2001:db8::1.
    pub client: Host,
    /// Its interfaces are `to-client` and `to-server`; it is .254 and ::fe on both.
    pub router: Host,
    /// 203.0.113.2 and 2001:db8:1::2.
    pub server: Host,
}

impl Routed {
    /// The server's IPv4 address.
    pub const SERVER_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 2);
    /// The server's IPv6 address.
    pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 2);

    /// Makes the three hosts. Neither end knows its gateway's MAC address yet.
    pub fn new() -> Self {
        Self::with_queues(1)
    }

    /// The same, with `queues` receive and transmit queues on every interface.
    pub fn with_queues(queues: u32) -> Self {
        let (client, router, server) = (Host::new(), Host::new(), Host::new());
        router.sysctl("net/ipv4/ip_forward", "1");
        router.sysctl("net/ipv6/conf/all/forwarding", "1");
        for (host, side, v4, v6) in [
            (&client, "to-client", CLIENT_V4, CLIENT_V6),
            (&server, "to-server", Self::SERVER_V4, Self::SERVER_V6),
        ] {
            let gateway_v4 = Ipv4Addr::from_bits(v4.to_bits() & !0xff | 0xfe);
            let gateway_v6 = Ipv6Addr::from_bits(v6.to_bits() & !0xff | 0xfe);
            host.link("eth0", &router, side, &queue_options(queues));
            add_addresses(host, "eth0", v4, v6);
            add_addresses(&router, side, gateway_v4, gateway_v6);
            host.sh(&format!(
                "ip route add default via {gateway_v4}; ip route add default via {gateway_v6}"
            ));
        }
        Self {
            client,
            router,
            server,
        }
    }

    /// Makes the router drop, at random, `per_mille` of the TCP packets in each direction.
    /// Segmentation offload goes off at both ends, so that one drop loses one segment.
    pub fn lose(&self, per_mille: u32) {
        self.disable_segmentation();
        self.router.sh(&format!(
            "nft 'add table inet loss
                  add chain inet loss lossy {{ type filter hook forward priority 0; }}
                  flush chain inet loss lossy
                  add rule inet loss lossy meta l4proto tcp \
                      numgen random mod 1000 < {per_mille} counter drop'"
        ));
    }

    /// How many packets the router has dropped since [`lose`](Self::lose).
    pub fn lost(&self) -> u64 {
        let listing = self.router.sh("nft list chain inet loss lossy");
        let mut words = listing
            .split_whitespace()
            .skip_while(|&word| word != "packets");
        words
            .nth(1)
            .and_then(|count| count.parse().ok())
            .expect("the rule has a counter")
    }

    /// Makes both ends put nothing larger than the MTU on the wire.
    pub fn disable_segmentation(&self) {
        for host in [&self.client, &self.server] {
            host.sh("ethtool -K eth0 tso off gso off");
        }
    }
}

impl Default for Routed {
    fn default() -> Self {
        Self::new()
    }
}

fn add_addresses(host: &Host, interface: &str, v4: Ipv4Addr, v6: Ipv6Addr) {
    host.sh(&format!(
        "ip address add {v4}/24 dev {interface}; ip address add {v6}/64 dev {interface} nodad"
    ));
}

fn queue_options(queues: u32) -> String {
    match queues {
        1 => String::new(),
        _ => format!("numrxqueues {queues} numtxqueues {queues}"),
    }
}
