//! One test host.

use std::ffi::OsStr;
use std::process::Command;

use crate::namespace::Namespace;
use crate::{Backend, Process, TcpCounters, UdpCounters, run, wait_until};

/// One network namespace with its loopback up. Dropping it kills every process inside.
pub struct Host {
    namespace: Namespace,
}

impl Host {
    /// Makes a host whose IPv6 addresses are usable as soon as they are added.
    pub fn new() -> Self {
        let namespace = Namespace::new().unwrap_or_else(|error| {
            panic!("cannot make a network namespace: {error}; be root, or use scripts/test")
        });
        let host = Self { namespace };
        host.sysctl("net/ipv6/conf/default/accept_dad", "0");
        host.sh("ip link set lo up");
        host
    }

    /// A command that runs inside this host, with no `WARMWIRE_` setting inherited.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let path = std::env::var("PATH").unwrap_or_default();
        command.env("PATH", format!("/usr/sbin:/usr/bin:/sbin:/bin:{path}"));
        for (name, _) in std::env::vars_os() {
            let lower = name.to_string_lossy().to_lowercase();
            if lower.starts_with("warmwire_") || lower.ends_with("_proxy") {
                command.env_remove(name);
            }
        }
        self.namespace.confine(&mut command);
        command
    }

    /// A command that runs inside this host, on `backend`.
    pub fn preloaded(&self, backend: Backend, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(program);
        backend.preload(&mut command);
        command
    }

    /// Starts a server of this host and waits until it listens on `port`. Choose a port below
    /// 32768: the library reserves its own from the ephemeral range.
    #[track_caller]
    pub fn serve(&self, command: &mut Command, port: u16) -> Process {
        let mut server = Process::spawn(command);
        server.wait_until(&format!("it listens on port {port}"), |_| {
            self.is_listening(port)
        });
        server
    }

    /// Waits until something in this host listens on `port`.
    #[track_caller]
    pub fn wait_for_listener(&self, port: u16) {
        wait_until(&format!("port {port} has a listener"), || {
            self.is_listening(port)
        });
    }

    /// Whether a TCP socket listens on `port`. Asks the kernel's table, and so opens no connection.
    pub fn is_listening(&self, port: u16) -> bool {
        const LISTEN: &str = "0A";
        let port = format!(":{port:04X}");
        (self.proc_net("tcp") + &self.proc_net("tcp6"))
            .lines()
            .any(|row| {
                let columns: Vec<_> = row.split_whitespace().collect();
                columns[1].ends_with(&port) && columns[3] == LISTEN
            })
    }

    /// Runs a script with `sh -e` and returns what it printed. Panics if it fails.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        run(self.command("sh").args(["-ec", script]))
            .success()
            .stdout
    }

    /// Runs a closure on a thread inside this host. Sockets made there stay in the host.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| {
            let inside = scope.spawn(|| {
                self.namespace
                    .move_this_thread()
                    .expect("entering a test host");
                work()
            });
            inside
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Writes a file below `/proc/sys`, such as `net/ipv4/ip_forward`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.enter(|| std::fs::write(format!("/proc/sys/{name}"), value))
            .unwrap_or_else(|error| panic!("setting {name}: {error}"));
    }

    /// What this host's kernel has counted so far.
    pub fn tcp_counters(&self) -> TcpCounters {
        TcpCounters::parse(&self.proc_net("snmp"))
    }

    /// The same for UDP.
    pub fn udp_counters(&self) -> UdpCounters {
        self.enter(UdpCounters::of_this_thread)
    }

    /// The ids of the processes in this host, apart from the test itself.
    pub fn processes(&self) -> Vec<u32> {
        let ids = self.namespace.processes().into_iter();
        ids.map(|pid| pid.as_raw_nonzero().get().unsigned_abs())
            .collect()
    }

    /// The namespace, as `ip link ... netns` takes it.
    pub fn netns_path(&self) -> String {
        self.namespace.path()
    }

    /// Joins `name` here to `peer_name` in `peer` with a veth pair, and waits until it is up.
    /// `options`, such as `numrxqueues 4 numtxqueues 4`, apply to both ends.
    pub fn link(&self, name: &str, peer: &Host, peer_name: &str, options: &str) {
        let netns = peer.netns_path();
        self.sh(&format!(
            "ip link add {name} {options} type veth peer name {peer_name} {options} netns {netns}
             ip link set {name} up"
        ));
        peer.sh(&format!("ip link set {peer_name} up"));
        self.wait_for_link(name);
        peer.wait_for_link(peer_name);
    }

    /// Waits until an interface that was set up can be used.
    pub fn wait_for_link(&self, name: &str) {
        // The link-local address comes last of all that the kernel does for a new link.
        let show = format!("ip -6 address show dev {name} scope link -tentative");
        wait_until("the link is up", || self.sh(&show).contains("state UP"));
    }

    pub(crate) fn proc_net(&self, name: &str) -> String {
        self.enter(|| std::fs::read_to_string(format!("/proc/thread-self/net/{name}")))
            .unwrap_or_else(|error| panic!("reading /proc/net/{name}: {error}"))
    }
}

impl Default for Host {
    fn default() -> Self {
        Self::new()
    }
}
