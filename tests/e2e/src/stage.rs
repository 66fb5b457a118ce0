//! Two hosts, and which of them use the library.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use warmwire_harness::{
    Backend, Host, PATIENCE, Pair, Process, Routed, SERVER_V4, SERVER_V6, TcpCounters, run, skip,
    wait_until,
};

use crate::traffic;

/// Where servers listen. Each test has its own hosts, so one port does for all.
pub const PORT: u16 = 7000;
/// The user and group of programs that drop root.
pub const NOBODY: u32 = 65534;

/// A host and the backend of its programs.
pub struct End {
    host: Host,
    /// What [`End::program`] runs on.
    pub backend: Backend,
}

/// A client, a server and their files.
pub struct Stage {
    /// The host that connects.
    pub client: End,
    /// The host that listens.
    pub server: End,
    /// Where the server listens.
    pub address: SocketAddr,
    address_v6: IpAddr,
    router: Option<Host>,
    directory: TempDir,
}

impl Stage {
    /// Two hosts on one link. If both backends offload, they must be the same.
    pub fn new(client: Backend, server: Backend) -> Self {
        Self::on(offloading(client, server).pair(), client, server)
    }

    /// The same, on a link of the caller's.
    pub fn on(pair: Pair, client: Backend, server: Backend) -> Self {
        let hosts = [(pair.client, client), (pair.server, server)];
        Self::assemble(hosts, None, SERVER_V4.into(), SERVER_V6.into())
    }

    /// Two hosts with a router between them.
    pub fn routed(net: Routed, client: Backend, server: Backend) -> Self {
        let hosts = [(net.client, client), (net.server, server)];
        let (v4, v6) = (Routed::SERVER_V4.into(), Routed::SERVER_V6.into());
        Self::assemble(hosts, Some(net.router), v4, v6)
    }

    /// Only the client uses `backend`.
    pub fn client_on(backend: Backend) -> Self {
        Self::new(backend, Backend::Kernel)
    }

    /// Only the server uses `backend`.
    pub fn server_on(backend: Backend) -> Self {
        Self::new(Backend::Kernel, backend)
    }

    /// The backends of client and server: `backend` against the kernel, both ways, and itself.
    pub fn placements(backend: Backend) -> Vec<(Backend, Backend)> {
        let kernel = Backend::Kernel;
        let mut all = vec![(backend, kernel), (kernel, backend), (backend, backend)];
        all.dedup();
        all
    }

    /// A fresh stage for each of the [`placements`](Self::placements).
    pub fn each(backend: Backend) -> impl Iterator<Item = Self> {
        let placements = Self::placements(backend).into_iter();
        placements.map(|(client, server)| Self::new(client, server))
    }

    fn assemble(hosts: [(Host, Backend); 2], router: Option<Host>, v4: IpAddr, v6: IpAddr) -> Self {
        let [client, server] = hosts.map(|(host, backend)| End { host, backend });
        println!("client on {}, server on {}", client.backend, server.backend);
        let directory = TempDir::with_prefix("warmwire-e2e-").expect("a temporary directory");
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).expect("our directory");
        Self {
            client,
            server,
            address: SocketAddr::new(v4, PORT),
            address_v6: v6,
            router,
            directory,
        }
    }

    /// The same stage, with [`address`](Self::address) in IPv6.
    pub fn over_ipv6(mut self) -> Self {
        self.address.set_ip(self.address_v6);
        self
    }

    /// The server's IP address, as an argument.
    pub fn ip(&self) -> String {
        self.address.ip().to_string()
    }

    /// The router of a [`routed`](Self::routed) stage.
    pub fn router(&self) -> &Host {
        self.router.as_ref().expect("a routed stage")
    }

    /// The path of a file in the stage's directory, which every user can read.
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.directory.path().display())
    }

    /// Writes a file and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::write(&path, contents).expect("writing a test's file");
        path
    }

    /// Reads a file.
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("reading {name}: {error}"))
    }

    /// Starts a server and waits until it listens.
    #[track_caller]
    pub fn serve(&self, command: &mut Command) -> Process {
        self.server.serve(command, PORT)
    }

    /// Like [`serve`](Self::serve), but also waits for the library's rules. The kernel's listener
    /// comes before them, and takes any client that is quicker.
    #[track_caller]
    pub fn serve_offloaded(&self, command: &mut Command) -> Process {
        let mut server = self.serve(command.env("WARMWIRE_LOG", "info"));
        if self.server.offloads() {
            server.wait_for_output(&format!("offloading the listener on port {PORT}"));
        }
        server
    }

    /// A kernel connection from the client host to the server.
    pub fn connect(&self) -> TcpStream {
        let connect = || TcpStream::connect_timeout(&self.address, PATIENCE);
        traffic::bounded(self.client.enter(connect).expect("connecting"))
    }

    /// Like [`connect`](Self::connect), from a port of the caller's choice.
    pub fn connect_from(&self, port: u16) -> TcpStream {
        use socket2::{Domain, Socket, Type};
        let connect = || {
            let socket = Socket::new(Domain::for_address(self.address), Type::STREAM, None)?;
            let mut local = socket.local_addr()?.as_socket().expect("an IP address");
            local.set_port(port);
            socket.set_reuse_address(true)?;
            socket.bind(&local.into())?;
            socket.connect_timeout(&self.address.into(), PATIENCE)?;
            std::io::Result::Ok(socket.into())
        };
        traffic::bounded(self.client.enter(connect).expect("connecting"))
    }

    /// A kernel listener in the server host.
    pub fn listen(&self) -> TcpListener {
        let listen = || TcpListener::bind(self.address);
        let listener = warmwire_harness::once_free(|| self.server.enter(listen));
        rustix::net::listen(&listener, 4096).expect("a longer queue");
        listener
    }

    /// `wrapper... env SETTINGS program`: the library enters only after a wrapper such as `setpriv`
    /// has done its work. It comes from a copy, since the build may be closed to other users.
    pub fn wrapped(&self, end: &End, wrapper: &[&str], program: &str) -> Command {
        let mut command = end.command(wrapper[0]);
        command.args(&wrapper[1..]).arg("env").current_dir("/");
        for (name, value) in end.backend.preload(&mut Command::new(program)).get_envs() {
            let (name, value) = (name.display(), value.unwrap_or_default());
            let value = match Path::new(value).file_name().and_then(OsStr::to_str) {
                Some(file) if file.ends_with(".so") => self.copy_library(file),
                _ => value.display().to_string(),
            };
            command.arg(format!("{name}={value}"));
        }
        command.arg(program);
        command
    }

    fn copy_library(&self, file: &str) -> String {
        let copy = self.path(file);
        if !Path::new(&copy).exists() {
            fs::copy(warmwire_harness::library(file), &copy).expect("copying a library");
        }
        copy
    }

    /// Proves that each end's backend carried the traffic.
    #[track_caller]
    pub fn assert_carried(&self) {
        self.assert_carried_many(0);
    }

    /// The same, after a program has exited and left the close of `connections` to the kernel.
    /// That also refuses whatever its peers were still sending.
    #[track_caller]
    pub fn assert_carried_many(&self, connections: u64) {
        /// A window probe when the socket is restored, the FIN, and the ACK of the peer's.
        const SEGMENTS_TO_CLOSE: u64 = 4;
        for end in [&self.client, &self.server] {
            let mut counters = end.tcp_counters();
            println!("{}: {counters:?}", end.backend);
            let closing = match connections {
                0 => 0,
                _ => connections * SEGMENTS_TO_CLOSE + counters.out_rsts,
            };
            counters.out_segs = counters.out_segs.saturating_sub(closing);
            end.backend.assert_carried(counters);
        }
    }
}

fn offloading(client: Backend, server: Backend) -> Backend {
    if client == Backend::Kernel {
        server
    } else {
        client
    }
}

impl End {
    /// A command that runs in this host, on its backend.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        self.host.preloaded(self.backend, program)
    }

    /// Whether this end's programs load the library.
    pub fn offloads(&self) -> bool {
        self.backend != Backend::Kernel
    }

    /// Proves that the kernel made no handshake, though it may have taken connections over.
    #[track_caller]
    pub fn assert_began_offloaded(&self) {
        self.backend.assert_carried(TcpCounters {
            out_segs: 0,
            ..self.tcp_counters()
        });
    }

    /// Waits until no process, firewall rule, XDP program or reserved port is left.
    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        wait_until("no process is left", || self.processes().is_empty());
        assert_eq!(self.sh("nft list ruleset"), "");
        assert_eq!(self.sh("ss -Htln; ss -H0n"), "");
        wait_until("no XDP program is left", || {
            !self.sh("ip link show eth0").contains("xdp")
        });
    }
}

impl Deref for End {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// Whether programs can become [`NOBODY`]. If not, says that the test is skipped.
pub fn can_change_user() -> bool {
    let user = format!("--reuid={NOBODY}");
    let able = run(Command::new("setpriv").args([&user, "--clear-groups", "true"]))
        .status
        .success();
    if !able {
        skip("this user namespace has only one user (see subuid(5))");
    }
    able
}
