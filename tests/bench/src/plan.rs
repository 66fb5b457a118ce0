//! The method that all rows share: fresh hosts, one core each, and contenders that take turns.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use warmwire_harness::{Backend, Host, Pair, Process, Routed, TcpCounters, run};

use crate::figure::Rounds;

/// Where every server listens.
pub const PORT: u16 = 7000;
/// [`warmwire_harness::SERVER_V4`], as an argument.
pub const SERVER: &str = "198.51.100.2";
/// Where feeds go.
pub const GROUP: Ipv4Addr = Ipv4Addr::new(233, 252, 0, 1);

#[derive(Clone)]
pub struct Plan {
    pub quick: bool,
    pub rounds: u32,
    pub chosen: Option<Backend>,
    pub variables: Vec<(String, String)>,
    /// The directory for plots and profiles.
    pub keep: PathBuf,
    pub record: bool,
}

/// Where a program runs.
#[derive(Clone, Copy)]
pub enum Core {
    Client,
    Server,
    /// Either of those two.
    Both,
}

impl Plan {
    pub fn backend(&self) -> Backend {
        self.chosen.unwrap_or(Backend::Packet)
    }

    /// For the rows that compare backends.
    pub fn backends(&self) -> Vec<Backend> {
        let all = self
            .chosen
            .map_or(vec![Backend::Packet, Backend::Xdp, Backend::Verbs], |one| {
                vec![one]
            });
        all.into_iter()
            .filter(|backend| backend.available())
            .collect()
    }

    /// The kernel, then warmwire.
    pub fn duel(&self) -> [Backend; 2] {
        [Backend::Kernel, self.backend()]
    }

    /// The length of one turn.
    pub fn seconds(&self) -> u32 {
        if self.quick { 1 } else { 2 }
    }

    /// A figure's name, which says so if the backend is not the usual one.
    pub fn name(&self, workload: &str) -> String {
        match self.backend() {
            Backend::Packet => workload.into(),
            other => format!("{}: {workload}", label(other)),
        }
    }

    /// Gives each contender a turn in every round. Returns, for each, the rounds of each quantity.
    pub fn alternate<C: Copy, const N: usize, const M: usize>(
        &self,
        contenders: [C; N],
        mut turn: impl FnMut(C) -> [f64; M],
    ) -> [[Rounds; M]; N] {
        let mut all: [[Rounds; M]; N] =
            std::array::from_fn(|_| std::array::from_fn(|_| Vec::new()));
        for _ in 0..self.rounds {
            for (contender, quantities) in contenders.iter().zip(&mut all) {
                for (rounds, value) in quantities.iter_mut().zip(turn(*contender)) {
                    rounds.push(value);
                }
            }
        }
        all
    }

    /// A program of `host`, carried by `backend`.
    pub fn command(
        &self,
        host: &Host,
        backend: Backend,
        core: Core,
        program: impl AsRef<OsStr>,
    ) -> Command {
        let mut command = host.preloaded(backend, program);
        command.envs(self.variables.iter().cloned());
        let cores = core.set();
        // SAFETY: the closure makes one system call, which is allowed after a fork.
        unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &cores)?)) };
        command
    }

    /// A process that never waits.
    pub fn hog(&self, host: &Host, core: Core) -> Process {
        let mut shell = self.command(host, Backend::Kernel, core, "sh");
        Process::spawn(shell.args(["-c", "while :; do :; done"]))
    }

    /// One of our own programs, with its arguments as words.
    pub fn probe(&self, host: &Host, backend: Backend, core: Core, words: &str) -> Command {
        let mut command = self.command(host, backend, core, this_program());
        command.arg("probe").args(words.split_whitespace());
        command
    }
}

impl Core {
    fn set(self) -> CpuSet {
        let allowed = sched_getaffinity(None).expect("sched_getaffinity");
        let cores: Vec<_> = (0..CpuSet::MAX_CPU)
            .filter(|&core| allowed.is_set(core))
            .collect();
        let mut set = CpuSet::new();
        if !matches!(self, Self::Server) {
            set.set(cores[0]);
        }
        if !matches!(self, Self::Client) {
            set.set(cores[cores.len() - 1]);
        }
        set
    }
}

pub fn this_program() -> PathBuf {
    std::env::current_exe().expect("/proc is mounted")
}

pub fn label(backend: Backend) -> String {
    match backend {
        Backend::Verbs => "verbs (modelled)".into(),
        other => other.to_string(),
    }
}

pub fn for_latency(command: &mut Command) -> &mut Command {
    command.env("WARMWIRE_PROFILE", "latency")
}

/// Two hosts whose kernels use CUBIC, and know each other's MAC address.
pub fn pair(backend: Backend) -> Pair {
    let net = backend.pair();
    for host in [&net.client, &net.server] {
        host.sh("ip route replace 198.51.100.0/24 dev eth0 congctl cubic");
    }
    net.client
        .enter(|| {
            let socket = std::net::UdpSocket::bind("0.0.0.0:0")?;
            socket.send_to(&[], (SERVER, PORT))
        })
        .expect("a datagram can be sent");
    net
}

/// The same, with a route for [`GROUP`].
pub fn multicast_pair(backend: Backend) -> Pair {
    let net = pair(backend);
    for host in [&net.client, &net.server] {
        host.sh(&format!("ip route add {GROUP} dev eth0"));
    }
    net
}

/// Like [`pair`], through a router.
pub fn routed(backend: Backend) -> Routed {
    let net = backend.routed();
    net.client
        .sh("ip route replace default via 198.51.100.254 congctl cubic");
    net.server
        .sh("ip route replace default via 203.0.113.254 congctl cubic");
    net
}

/// The numbers that a probe printed.
pub fn numbers<const N: usize>(command: &mut Command) -> [f64; N] {
    let output = run(command).success().stdout;
    let numbers: Vec<f64> = output.split_whitespace().flat_map(str::parse).collect();
    numbers
        .try_into()
        .unwrap_or_else(|_| panic!("expected {N} numbers: {output:?}"))
}

/// The number that follows `marker` in a tool's output.
pub fn number_after(output: &str, marker: &str) -> f64 {
    let word = output
        .split_once(marker)
        .and_then(|(_, rest)| rest.split_whitespace().next());
    word.and_then(|word| word.parse().ok())
        .unwrap_or_else(|| panic!("no number after {marker:?} in:\n{output}"))
}

/// Refuses a figure for which the host's kernel did the work. It may close each of the
/// `connections` that a program left open at its exit, and refuse what was still on its way.
#[track_caller]
pub fn assert_carried(backend: Backend, host: &Host, connections: u64) {
    let counters = host.tcp_counters();
    let closing = TcpCounters::CLOSING_SEGMENTS + 4 * connections;
    let offloaded = counters.active_opens + counters.passive_opens == 0
        && counters.out_segs <= closing + counters.out_rsts;
    assert!(
        offloaded == (backend != Backend::Kernel),
        "not carried by {backend}: {counters:?}"
    );
}
