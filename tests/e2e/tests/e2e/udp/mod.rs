//! UDP and multicast. The kernel's `Udp` and `Udp6` counters show who carried each datagram.

mod bad_input;
mod lifetime;
mod multicast;
mod programs;
mod settings;
mod steering;

use std::io::Write;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::Command;

use serde_json::Value;
use warmwire_e2e::{End, PORT, Stage, datagrams};
use warmwire_harness::{
    Backend, CLIENT_V4, CLIENT_V6, Process, SERVER_V4, SERVER_V6, once_free, wait_until,
};

/// The port of [`Puppet::settle`]'s markers.
const MARKER_PORT: u16 = PORT + 99;

/// A stage whose hosts know each other's MAC addresses, and have a route for IPv4's groups.
fn stage(client: Backend, server: Backend) -> Stage {
    let stage = Stage::new(client, server);
    let hosts = [
        (&stage.client, &stage.server, SERVER_V4, SERVER_V6),
        (&stage.server, &stage.client, CLIENT_V4, CLIENT_V6),
    ];
    for (here, there, v4, v6) in hosts {
        let link = there.sh("ip -brief link show eth0");
        let mac = link.split_whitespace().nth(2).expect("a MAC address");
        here.sh(&format!(
            "ip route add 233.252.0.0/24 dev eth0
             ip neighbour add {v4} lladdr {mac} dev eth0; ip neighbour add {v6} lladdr {mac} dev eth0"
        ));
    }
    stage
}

/// One stage for each family, on which only the server uses `backend`.
fn in_both_families(backend: Backend) -> impl Iterator<Item = Stage> {
    [false, true].into_iter().map(move |is_v6| {
        let stage = stage(Backend::Kernel, backend);
        if is_v6 { stage.over_ipv6() } else { stage }
    })
}

/// A kernel socket of the client host.
fn far_socket(stage: &Stage, port: u16) -> UdpSocket {
    let address = datagrams::any(stage.address.ip(), port);
    once_free(|| stage.client.enter(|| datagrams::bind(address, false)))
}

fn client_ip(stage: &Stage) -> IpAddr {
    if stage.address.is_ipv4() {
        CLIENT_V4.into()
    } else {
        CLIENT_V6.into()
    }
}

fn group(stage: &Stage, nth: u16) -> SocketAddr {
    (datagrams::group(stage.address.ip(), nth), PORT).into()
}

/// The server's wildcard address.
fn wildcard(stage: &Stage) -> SocketAddr {
    datagrams::any(stage.address.ip(), PORT)
}

/// Whether the end's rings take multicast. On `xdp` the kernel delivers it.
fn takes_multicast(end: &End) -> bool {
    end.offloads() && !end.backend.is_xdp()
}

/// Proves that the end's kernel has handled no datagram; or, without the library, that it has.
#[track_caller]
fn assert_carried(end: &End) {
    let counters = end.udp_counters();
    assert!(
        (counters.total() == 0) == end.offloads(),
        "not carried by {}: {counters:?}",
        end.backend
    );
}

/// A running `udp-puppet` of the server host.
struct Puppet {
    process: Process,
    answered: usize,
    /// The client's socket that sends markers, and where to.
    marker: Option<(UdpSocket, SocketAddr)>,
}

impl Puppet {
    const PROGRAM: &str = env!("CARGO_BIN_EXE_udp-puppet");

    fn start(stage: &Stage) -> Self {
        Self::spawn(&mut stage.server.program(Self::PROGRAM))
    }

    fn spawn(command: &mut Command) -> Self {
        Self {
            process: Process::spawn(command),
            answered: 0,
            marker: None,
        }
    }

    /// Gives orders, one to a line, and returns the last one's answer. The others must succeed.
    #[track_caller]
    fn ask(&mut self, orders: &str) -> String {
        let first = self.answered;
        self.answered += orders.lines().count();
        for order in orders.lines() {
            writeln!(self.process.stdin(), "{}", order.trim()).expect("the puppet is alive");
        }
        let answered = self.answered;
        self.process
            .wait_until(&format!("it answers {orders:.200}"), |process| {
                process.stdout().matches('\n').count() == answered
            });
        let output = self.process.stdout();
        let mut answers: Vec<_> = output.lines().skip(first).collect();
        let last = answers.pop().expect("an order");
        assert!(
            answers.iter().all(|it| it.starts_with("ok ")),
            "{answers:?}"
        );
        last.into()
    }

    /// The same, if the last succeeds too.
    #[track_caller]
    fn order(&mut self, orders: &str) -> String {
        let answer = self.ask(orders);
        let result = answer.strip_prefix("ok ");
        result
            .unwrap_or_else(|| panic!("{orders:.200}: {answer}"))
            .into()
    }

    #[track_caller]
    fn wait_until_offloaded(&mut self, socket: &str, is_offloaded: bool) {
        wait_until(&format!("offloaded is {is_offloaded} for {socket}"), || {
            self.order(&format!("{socket} offloaded")) == is_offloaded.to_string()
        });
    }

    /// Waits until what the client has sent has reached its sockets, by sending a marker behind it.
    /// Only one puppet of a host can.
    #[track_caller]
    fn settle(&mut self, stage: &Stage) {
        if self.marker.is_none() {
            let address = SocketAddr::new(stage.address.ip(), MARKER_PORT);
            self.order(&format!("marker bind {address}"));
            self.marker = Some((far_socket(stage, MARKER_PORT), address));
        }
        let (socket, address) = self.marker.as_ref().unwrap();
        datagrams::send(socket, *address, 0..1).unwrap();
        assert_eq!(self.order("marker receive 1"), "0..1");
    }

    /// What `warmwire stat` says of its UDP socket on `port`.
    #[track_caller]
    fn stat(&self, port: u16) -> Value {
        let report = crate::stat_of(self.process.id());
        let sockets = report["udp_sockets"].as_array().expect("a list");
        let suffix = format!(":{port}");
        let is_wanted = |it: &&Value| it["local"].as_str().is_some_and(|it| it.ends_with(&suffix));
        let found = sockets.iter().find(is_wanted);
        found
            .unwrap_or_else(|| panic!("no socket has port {port}: {report:#}"))
            .clone()
    }

    /// One of its lane's UDP counters.
    fn counted(&self, name: &str) -> u64 {
        crate::lanes(&self.process)[0]["udp"][name]
            .as_u64()
            .expect(name)
    }
}
