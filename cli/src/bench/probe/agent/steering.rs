//! A bare ring beside kernel listeners, to see which of the two gets each of a peer's SYNs.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::io::Errno;
use rustix::net::xdp::XdpOptionsFlags;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};
use warmwire_host::network::Network;
use warmwire_host::settings::Reading;
use warmwire_ring::{Backend, Opened, RingConfig, Rule};

/// How long to go on watching once every flow has arrived somewhere, in case it arrives twice.
const SETTLING_TIME: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The ports of a SYN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flow {
    pub from: u16,
    pub to: u16,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Arrivals {
    pub ring: BTreeSet<Flow>,
    pub kernel: BTreeSet<Flow>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RingInfo {
    /// `zero-copy` or `copy`, on `xdp`.
    pub mode: Option<String>,
    pub checksum_offload: bool,
    /// The longest frame that segmentation offload takes.
    pub segmentation_offload: Option<usize>,
    /// The kernel does not see steered frames.
    pub steals: bool,
    /// The file names of the verbs libraries in use, which include their versions.
    pub libraries: BTreeSet<String>,
}

pub struct Observer {
    opened: Opened,
    rule: Option<Rule>,
    listeners: Vec<TcpListener>,
}

impl Observer {
    pub fn open(interface: &str, backend: Backend) -> anyhow::Result<Self> {
        let network = Network::open().context("cannot read the host's network")?;
        let link = network
            .links()
            .find(|link| link.interface.name == interface);
        let config = RingConfig {
            backend: Some(backend),
            verbs_library: Reading::from_env().settings.verbs_library,
            ..RingConfig::default()
        };
        Ok(Self {
            opened: warmwire_ring::open(&link.context("the interface is gone")?.interface, config)?,
            rule: None,
            listeners: Vec::new(),
        })
    }

    pub fn info(&self) -> RingInfo {
        let capabilities = self.opened.ring.capabilities();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let files = maps.lines().filter_map(|line| line.rsplit('/').next());
        // libibverbs loads every provider that is installed, most as `libNAME-rdmav34.so`.
        let is_verbs = |name: &&str| name.contains("verbs.so") || name.starts_with("libmlx5");
        RingInfo {
            mode: (capabilities.backend == Backend::Xdp).then(|| self.xdp_mode().into()),
            checksum_offload: capabilities.checksum,
            segmentation_offload: capabilities.segmentation,
            steals: capabilities.steals,
            libraries: files.filter(is_verbs).map(String::from).collect(),
        }
    }

    fn xdp_mode(&self) -> &'static str {
        let options = self.opened.ring.descriptors().frames.first().map(|&fd| {
            // SAFETY: the ring keeps its sockets open, and outlives this call.
            sockopt::xdp_options(unsafe { BorrowedFd::borrow_raw(fd) })
        });
        match options {
            Some(Ok(flags)) if flags.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY) => "zero-copy",
            Some(Ok(_)) => "copy",
            _ => "unknown",
        }
    }

    /// Listening first also shows that no other program has the ports, whose frames the rule would take.
    pub fn steer(&mut self, ports: &[SocketAddr], rule: Option<Rule>) -> anyhow::Result<()> {
        for &address in ports {
            let listener = listen(address)?;
            listener.set_nonblocking(true)?;
            self.listeners.push(listener);
        }
        while self.opened.ring.receive().is_some() {}
        self.opened.steering.add(rule.as_slice())?;
        self.rule = rule;
        Ok(())
    }

    /// Ends the rule without a further request: a wrong one might have cut us off from the command.
    pub fn watch(&mut self, flows: usize, timeout: Duration) -> anyhow::Result<Arrivals> {
        let arrivals = self.collect(flows, timeout);
        self.opened.steering.remove(self.rule.take().as_slice());
        self.listeners.clear();
        arrivals
    }

    fn collect(&mut self, flows: usize, timeout: Duration) -> anyhow::Result<Arrivals> {
        let (mut arrivals, mut end) = (Arrivals::default(), Instant::now() + timeout);
        while Instant::now() < end {
            self.opened.ring.maintain()?;
            while let Some(received) = self.opened.ring.receive() {
                arrivals.ring.extend(parse_syn(received.frame));
            }
            for listener in &self.listeners {
                while let Ok((stream, peer)) = listener.accept() {
                    reset_on_close(&stream)?;
                    let (from, to) = (peer.port(), listener.local_addr()?.port());
                    arrivals.kernel.insert(Flow { from, to });
                }
            }
            if arrivals.ring.union(&arrivals.kernel).count() >= flows {
                end = end.min(Instant::now() + SETTLING_TIME);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(arrivals)
    }
}

pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; --port chooses other ports"))
}

/// Starts a kernel socket's handshake, and does not wait for it.
pub fn send_syn(from: IpAddr, to: IpAddr, flow: Flow) -> anyhow::Result<TcpStream> {
    let family = if to.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    let (from, to) = (
        SocketAddr::new(from, flow.from),
        SocketAddr::new(to, flow.to),
    );
    sockopt::set_socket_reuseaddr(&socket, true)?;
    reset_on_close(&socket)?;
    net::bind(&socket, &from).with_context(|| format!("cannot bind to {from}"))?;
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error).with_context(|| format!("cannot connect to {to}")),
    }
}

/// The next rule is tried with the same ports, so no connection may stay in TIME_WAIT.
fn reset_on_close(socket: impl AsFd) -> rustix::io::Result<()> {
    sockopt::set_socket_linger(socket, Some(Duration::ZERO))
}

/// A ring delivers only untagged TCP frames without IPv6 extension headers.
fn parse_syn(frame: &[u8]) -> Option<Flow> {
    const SYN: u8 = 0x02;
    let ip = frame.get(14..)?;
    let header_len = match ip.first()? {
        0x60..0x70 => 40,
        first => usize::from(first & 0x0f) * 4,
    };
    let tcp = ip.get(header_len..)?.first_chunk::<14>()?;
    (tcp[13] & SYN != 0).then(|| Flow {
        from: u16::from_be_bytes([tcp[0], tcp[1]]),
        to: u16::from_be_bytes([tcp[2], tcp[3]]),
    })
}
