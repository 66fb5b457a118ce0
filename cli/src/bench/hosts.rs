//! The two hosts of a measurement.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::RealHosts;

const TEST_SERVERS: [Ipv4Addr; 2] = [
    Ipv4Addr::new(198, 51, 100, 2),
    Ipv4Addr::new(198, 51, 100, 3),
];

pub struct Hosts {
    pub client: Host,
    pub server: Host,
    /// Where the two servers listen.
    pub addresses: [SocketAddr; 2],
}

pub enum Host {
    /// This machine, as it is.
    Here,
    /// A network namespace with no name, which ends with this process.
    Test(Arc<File>),
    /// The words that run a command there, and the command that starts warmwire.
    Remote(Vec<String>, String),
}

/// Gets the right to make test hosts, from a user namespace if need be. Call it while the process
/// has one thread.
pub fn gain_privilege() -> anyhow::Result<()> {
    if geteuid().is_root() && new_namespace().is_ok() {
        return Ok(());
    }
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let enter = || {
        // SAFETY: the descriptor table stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))
    };
    enter().context("test hosts need root or a user namespace, which this system refuses: use sudo")
}

impl Hosts {
    /// The hosts that the user named, or else two new test hosts.
    pub fn new(named: &RealHosts) -> anyhow::Result<Self> {
        match &named.server {
            Some(server) => Self::real(named, server),
            None => Self::test(named.port),
        }
    }

    fn real(named: &RealHosts, server: &str) -> anyhow::Result<Self> {
        let (first, second) = match named.address[..] {
            [only] => (only, only),
            [first, second] => (first, second),
            _ => anyhow::bail!("--address takes one address or two"),
        };
        let remote = |host: &str| {
            ensure!(!host.starts_with('-'), "{host:?} is not the name of a host");
            let words = named.shell.split_whitespace().chain([host]);
            Ok(Host::Remote(
                words.map(String::from).collect(),
                named.remote_command.clone(),
            ))
        };
        ensure!(!named.shell.trim().is_empty(), "--shell is empty");
        Ok(Self {
            client: named.client.as_deref().map_or(Ok(Host::Here), remote)?,
            server: remote(server)?,
            addresses: on_ports([first, second], named.port),
        })
    }

    /// Two namespaces on a veth pair, where the kernel has CUBIC and every offload.
    fn test(port: u16) -> anyhow::Result<Self> {
        let make = || {
            new_namespace()
                .map(Arc::new)
                .context("cannot make a network namespace")
        };
        let (near, far) = (make()?, make()?);
        let far_path = format!("/proc/{}/fd/{}", std::process::id(), far.as_raw_fd());
        let (client, server) = (Host::Test(near), Host::Test(far));
        client.sh(&format!(
            "ip link add eth0 type veth peer name eth0 netns {far_path}"
        ))?;
        let servers = TEST_SERVERS.map(|address| address.to_string()).join(" ");
        for (host, addresses) in [(&client, "198.51.100.1"), (&server, &servers)] {
            host.sh(&format!(
                "for address in {addresses}; do ip address add $address/24 dev eth0 noprefixroute; done
                 ip link set lo up
                 ip link set eth0 up
                 ip route add 198.51.100.0/24 dev eth0 congctl cubic"
            ))?;
        }
        for host in [&client, &server] {
            host.sh("for _ in $(seq 500); do
                     ip link show eth0 | grep -q 'state UP' && exit
                     sleep 0.01
                 done
                 echo 'the link stayed down' >&2; exit 1")?;
        }
        Ok(Self {
            client,
            server,
            addresses: on_ports(TEST_SERVERS.map(IpAddr::V4), port),
        })
    }
}

impl Host {
    /// `warmwire probe`, on this host.
    pub fn probe(&self) -> anyhow::Result<Command> {
        if let Self::Remote(shell, warmwire) = self {
            let mut command = Command::new(&shell[0]);
            command.args(&shell[1..]).arg(format!("{warmwire} probe"));
            return Ok(command);
        }
        let mut command = Command::new(std::env::current_exe()?);
        self.confine(command.arg("probe"));
        Ok(command)
    }

    fn confine(&self, command: &mut Command) {
        if let Self::Test(namespace) = self {
            let namespace = Arc::clone(namespace);
            // SAFETY: the closure makes one system call, which is allowed after a fork.
            unsafe {
                command.pre_exec(move || Ok(move_into_link_name_space(namespace.as_fd(), None)?))
            };
        }
    }

    fn sh(&self, script: &str) -> anyhow::Result<()> {
        let mut command = Command::new("sh");
        let path = std::env::var("PATH").unwrap_or_default();
        command
            .args(["-ec", script])
            .env("PATH", path + ":/usr/sbin:/sbin:/usr/bin:/bin");
        self.confine(&mut command);
        let output = command.output().context("cannot run sh in a test host")?;
        ensure!(
            output.status.success(),
            "cannot set up the test hosts, which takes iproute2: {}",
            String::from_utf8_lossy(&output.stderr)
                .trim()
                .escape_debug()
        );
        Ok(())
    }
}

fn on_ports([first, second]: [IpAddr; 2], port: u16) -> [SocketAddr; 2] {
    [(first, port).into(), (second, port + 1).into()]
}

fn new_namespace() -> std::io::Result<File> {
    let make = || {
        // SAFETY: the descriptor table stays shared, and only this short-lived thread moves.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        File::open("/proc/thread-self/ns/net")
    };
    std::thread::spawn(make).join().expect("it cannot panic")
}
