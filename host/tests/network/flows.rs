//! Compares the judgement of each flow with what the kernel does to it, on random rulesets.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use warmwire_harness::{Host, PATIENCE};
use warmwire_host::network::{Flow, Judgement, Network, Packets};

use crate::random_rules::{self, SERVER_PORTS};
use crate::rig::{address, index_of, on_host};

/// The interface, this host's address, and the peer's.
pub const PATHS: [(&str, &str, &str); 6] = [
    ("eth0", "198.51.100.1", "198.51.100.2"),
    ("eth0", "198.51.100.1", "198.51.100.130"),
    ("eth1", "203.0.113.1", "203.0.113.2"),
    ("eth0", "2001:db8::1", "2001:db8::2"),
    ("eth0", "2001:db8::1", "2001:db8::130"),
    ("eth1", "2001:db8:1::1", "2001:db8:1::2"),
];

/// If the judgement misses a rule that marks, this drops the packet.
pub const WITNESS: &str = "table inet witness {
    chain i { type filter hook input priority 900; meta l4proto tcp meta mark != 0 drop; }
    chain o { type filter hook postrouting priority 900; meta l4proto tcp meta mark != 0 drop; }
}";

#[derive(Debug, Default)]
struct Tally {
    flows: u32,
    accepted: u32,
    refused: u32,
    /// The kernel made these handshakes, though we would not.
    doubted: u32,
}

struct Bench<'a> {
    /// This host and its peer, with their listeners.
    hosts: [(&'a Host, [TcpListener; 3]); 2],
    network: Network,
    /// Client ports have been used up to here, so connection tracking knows no new flow.
    used: [u16; PATHS.len()],
    tally: Tally,
}

impl Bench<'_> {
    fn check_flows(&mut self, random: &mut Rng, rules: &str) {
        self.network.refresh();
        let mut attempts = Vec::new();
        for (path, (name, local, remote)) in PATHS.into_iter().enumerate() {
            for client in [0, 1, 0, 1] {
                let (server, nth) = (1 - client, random.usize(..SERVER_PORTS.len()));
                // The rules tell ports from 40000 to 40400 apart. Later ones are all alike.
                self.used[path] += 1;
                let used = self.used[path];
                let mut ports = [SERVER_PORTS[nth]; 2];
                ports[client] = 40_000 + used / 401 * 401 + used % 401 * 37 % 401;
                let ends =
                    [(address(local), ports[0]), (address(remote), ports[1])].map(SocketAddr::from);
                let flow = Flow {
                    local: ends[0],
                    remote: ends[1],
                };
                let packets = [Packets::Connecting, Packets::Accepting][client];
                let interface = index_of(&self.network, name);
                let judgement = self.network.judge(&flow, interface, packets, 0);
                let story = format!("{flow}, {packets:?}: {judgement:?}\n{rules}");
                let stream = self.hosts[client]
                    .0
                    .enter(|| dial(ends[client], ends[server]));
                self.tally.flows += 1;
                if judgement == Judgement::Accepted {
                    let outcome = converse(stream, &self.hosts[server].1[nth]);
                    outcome.unwrap_or_else(|error| panic!("the kernel says {error} to {story}"));
                    self.tally.accepted += 1;
                } else {
                    attempts.push((stream, judgement, story));
                }
            }
        }
        for (stream, judgement, story) in attempts {
            let is_connected = stream.peer_addr().is_ok();
            if let Judgement::Refused(..) = judgement {
                assert!(!is_connected, "the kernel connects {story}");
                self.tally.refused += 1;
            }
            self.tally.doubted += u32::from(is_connected);
            net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
        }
    }
}

/// Does not wait. A rule may refuse the SYN at once.
fn dial(from: SocketAddr, to: SocketAddr) -> TcpStream {
    let family = match from.ip() {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None).unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &from).unwrap();
    let _ = net::connect(&socket, &to);
    socket.into()
}

/// Fails unless the handshake, data and both FINs get through, with nothing translated or lost.
fn converse(client: TcpStream, listener: &TcpListener) -> std::io::Result<()> {
    let patience = Timespec::try_from(PATIENCE).unwrap();
    poll(&mut [PollFd::new(&client, PollFlags::OUT)], Some(&patience))?;
    client.peer_addr()?;
    client.set_nonblocking(false)?;
    let server = loop {
        if poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&patience))? == 0 {
            return Err(ErrorKind::TimedOut.into());
        }
        // Earlier attempts wait here too.
        let (server, peer) = listener.accept()?;
        if (peer.ip().to_canonical(), peer.port())
            == (client.local_addr()?.ip(), client.local_addr()?.port())
        {
            break server;
        }
    };
    for (mut from, mut to) in [(&client, &server), (&server, &client)] {
        let mut heard = Vec::new();
        to.set_read_timeout(Some(PATIENCE))?;
        from.write_all(&[7; 300])?;
        from.shutdown(Shutdown::Write)?;
        to.read_to_end(&mut heard)?;
        assert_eq!(heard, [7; 300]);
    }
    Ok(())
}

/// `SEEDS=100..200` chooses other seeds.
pub fn seeds(usual: &str) -> std::ops::Range<u64> {
    let seeds = std::env::var("SEEDS").unwrap_or(usual.into());
    let (first, last) = seeds.split_once("..").expect("SEEDS is a range");
    first.parse().unwrap()..last.parse().unwrap()
}

pub fn add_addresses(host: &Host, peer: &Host) {
    for (name, local, remote) in PATHS {
        for (end, ip) in [(host, local), (peer, remote)] {
            let rest = if ip.contains(':') { "64 nodad" } else { "24" };
            end.sh(&format!("ip address replace {ip}/{rest} dev {name}"));
        }
    }
}

fn compare(mut scripts: impl FnMut(&mut Rng) -> [String; 2] + Send) {
    on_host(|host, peer| {
        add_addresses(host, peer);
        let listen = |port| TcpListener::bind(("::", port)).unwrap();
        let mut bench = Bench {
            hosts: [host, peer].map(|it| (it, it.enter(|| SERVER_PORTS.map(listen)))),
            network: Network::open().unwrap(),
            used: Default::default(),
            tally: Tally::default(),
        };
        for listener in bench.hosts.iter().flat_map(|it| &it.1) {
            net::listen(listener, 4096).unwrap();
        }
        // With no rules yet. It also resolves the neighbours.
        bench.check_flows(&mut Rng::with_seed(0), "");
        bench.tally = Tally::default();
        for seed in seeds("0..16") {
            let mut random = Rng::with_seed(seed);
            let mut story = format!("seed {seed}:\n");
            let [rules, change] = scripts(&mut random);
            let rules = format!("nft -f - <<END\nflush ruleset\n{WITNESS}\nEND\n{rules}");
            for script in [rules, change] {
                story += &script;
                host.sh(&script);
                bench.check_flows(&mut random, &story);
            }
        }
        let tally = bench.tally;
        println!("{tally:?}");
        assert!(tally.accepted > 2 * tally.doubted, "{tally:?}");
        assert!(tally.accepted > tally.flows / 4, "{tally:?}");
        assert!(tally.refused > tally.flows / 20, "{tally:?}");
    });
}

#[test]
fn nftables_does_what_we_judge() {
    let script = |rules| format!("nft -f - <<'END'\n{rules}END\n");
    compare(|random| random_rules::nft(random).map(script));
}

#[test]
fn iptables_nft_does_what_we_judge() {
    compare(|random| random_rules::iptables(random, "nft"));
}

#[test]
fn legacy_iptables_does_what_we_judge() {
    compare(|random| random_rules::iptables(random, "legacy"));
}
