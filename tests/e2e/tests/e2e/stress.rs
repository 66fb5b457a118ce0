//! The peer and the judge of the `stress` program, whose threads use sockets, descriptors, children
//! and signals at random. `STRESS_SEED` and `STRESS_SECONDS` choose the run.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use socket2::SockRef;
use warmwire_e2e::identity::{Header, LOG_BYTE};
use warmwire_e2e::{End, PORT, Stage, traffic};
use warmwire_harness::{
    Backend, CLIENT_V4, CLIENT_V6, Host, PATIENCE, Process, SERVER_V4, SERVER_V6,
    preload_unprivileged, time_limit,
};

const STRESS: &str = env!("CARGO_BIN_EXE_stress");
/// A run in which no connection ends for this long has hung.
const STALL: Duration = Duration::from_secs(60);

/// `on_each_backend!` has a fixed time limit, and this test's depends on its length.
macro_rules! runs {
    ($($name:ident: $backend:ident),+) => {
        mod every_byte_reaches_its_own_stream {$(
            #[test]
            fn $name() {
                super::run(super::Backend::$backend);
            }
        )+}
    };
}

runs!(kernel: Kernel, packet: Packet, verbs: Verbs, xdp: Xdp, xdp_multiqueue: XdpMultiqueue);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// What the peer has seen.
#[derive(Default)]
struct Tally {
    /// Those that carried all that their header announced, and then ended cleanly.
    connections: AtomicUsize,
    log_bytes: AtomicUsize,
    failure: OnceLock<String>,
}

fn run(backend: Backend) {
    if backend.available() {
        let stage = Stage::client_on(backend);
        let peers = [SERVER_V4.into(), SERVER_V6.into()];
        let own = [CLIENT_V4.into(), CLIENT_V6.into()];
        let totals = (stage.server).enter(|| judge(stage.client.program(STRESS), PORT, own, peers));
        assert_shares(&stage.client, totals.0, totals.1);
    }
}

/// The judge is preloaded too, so this test runs itself again inside a host.
#[test]
fn every_byte_reaches_its_own_stream_in_shared_memory() {
    const INSIDE: &str = "STRESS_INSIDE";
    if std::env::var_os(INSIDE).is_some() {
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let mut command = Command::new(STRESS);
        command.env("STRESS_LONGEST", "300000");
        return println!(
            "stream bytes: {}",
            judge(command, PORT + 1, loopback, loopback).1
        );
    }
    let host = Host::new();
    let mut test = host.command(std::env::current_exe().expect("our own path"));
    test.args([
        "--exact",
        thread::current().name().expect("the test's name"),
        "--nocapture",
    ]);
    let output = preload_unprivileged(&mut test)
        .env(INSIDE, "1")
        .output()
        .expect("running");
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{text}");
    let bytes = text
        .split_once("stream bytes: ")
        .and_then(|it| it.1.lines().next()?.parse().ok());
    let (bytes, sent): (usize, _) = (bytes.expect(&text), bytes_sent(&host));
    // Nearly every byte is echoed, so the kernel alone would send twice as many.
    println!("the kernel sent {sent} bytes with headers, of {bytes} each way");
    assert!(sent < bytes / 2 * 3);
}

/// Plays the peer of `command`, which listens on `port` of its `own` addresses and connects to
/// `peers`. Gives the number of connections, and the bytes of their streams.
fn judge(mut command: Command, port: u16, own: [IpAddr; 2], peers: [IpAddr; 2]) -> (usize, usize) {
    let (seed, seconds) = (setting("STRESS_SEED", 0), setting("STRESS_SECONDS", 3));
    let _limit = time_limit(Duration::from_secs(seconds) + PATIENCE * 2);
    println!("STRESS_SEED={seed} STRESS_SECONDS={seconds}");
    let tally = Arc::new(Tally::default());
    let any = |port| SocketAddr::from((Ipv6Addr::UNSPECIFIED, port));
    let _listener = Listener::start(any(PORT), &tally);

    command.args([seed.to_string(), seconds.to_string(), any(port).to_string()]);
    command.args(peers.map(|peer| SocketAddr::new(peer, PORT).to_string()));
    let mut program = Process::spawn(&mut command);
    program.wait_for_output("listening");
    for ip in own {
        let tally = tally.clone();
        // A thread stays in the host of the one that starts it.
        thread::spawn(move || dial(SocketAddr::new(ip, port), &tally));
    }

    watch(&tally, "the program to end", || !program.is_running());
    let output = program.wait();
    let failure = tally.failure.get().map_or("nothing wrong", String::as_str);
    assert!(
        output.status.success() && tally.failure.get().is_none(),
        "the peer saw {failure}\nthe program ended with {}\n{}",
        output.status,
        output.stderr
    );
    let totals = output
        .stdout
        .split_whitespace()
        .flat_map(str::parse::<usize>);
    let [connections, stream_bytes, log_bytes] = totals.collect::<Vec<_>>()[..] else {
        panic!("no totals in {:?}", output.stdout);
    };
    watch(&tally, "every connection to end", || {
        tally.connections.load(SeqCst) >= connections
    });
    let seen = (tally.connections.load(SeqCst), tally.log_bytes.load(SeqCst));
    assert_eq!(
        tally.failure.get(),
        None,
        "with {seen:?} of {:?}",
        (connections, log_bytes)
    );
    assert_eq!(
        seen,
        (connections, log_bytes),
        "connections and bytes of the log"
    );
    (connections, stream_bytes)
}

/// Waits until `condition` holds or the peer sees a failure, of which a stall is one.
fn watch(tally: &Tally, what: &str, mut condition: impl FnMut() -> bool) {
    let mut progress = (0, Instant::now());
    while !condition() && tally.failure.get().is_none() {
        let ended = tally.connections.load(SeqCst);
        if ended > progress.0 {
            progress = (ended, Instant::now());
        } else if progress.1.elapsed() > STALL {
            let _ = tally
                .failure
                .set(format!("no progress while it waited for {what}"));
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Children send many connections to the kernel, but the library must open most of them and carry
/// a good part of their bytes. On the plain kernel, proves that both checks can fail.
fn assert_shares(end: &End, connections: usize, stream_bytes: usize) {
    let counters = end.tcp_counters();
    let opens = (counters.active_opens + counters.passive_opens) as usize;
    let sent = bytes_sent(end);
    let shares = format!(
        "the kernel opened {opens} of {connections} connections, \
         and sent {sent} bytes with headers, of {stream_bytes} without"
    );
    println!("{shares}");
    assert_eq!(opens < connections / 2, end.offloads(), "{shares}");
    assert_eq!(sent < stream_bytes / 4 * 3, end.offloads(), "{shares}");
}

fn bytes_sent(host: &Host) -> usize {
    let sent = host.sh("nstat -asz IpExtOutOctets Ip6OutOctets");
    sent.split_whitespace().flat_map(str::parse::<usize>).sum()
}

/// Accepts until it is dropped.
struct Listener(Arc<TcpListener>);

impl Listener {
    fn start(address: SocketAddr, tally: &Arc<Tally>) -> Self {
        let listener = Arc::new(TcpListener::bind(address).expect("listening"));
        rustix::net::listen(&*listener, 4096).expect("a longer queue");
        let (incoming, tally) = (listener.clone(), tally.clone());
        thread::spawn(move || {
            while let Ok((stream, _)) = incoming.accept() {
                serve_aside(stream, &tally);
            }
        });
        Self(listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = SockRef::from(&*self.0).shutdown(std::net::Shutdown::Both);
    }
}

/// Keeps a connection waiting for the program to accept, until the program has gone. One that is
/// lost here is missing from the count at the end.
fn dial(address: SocketAddr, tally: &Arc<Tally>) {
    while let Ok(stream) = TcpStream::connect_timeout(&address, PATIENCE) {
        let stream = traffic::bounded(stream);
        if !matches!(stream.peek(&mut [0]), Ok(1)) {
            return;
        }
        serve_aside(stream, tally);
    }
}

fn serve_aside(stream: TcpStream, tally: &Arc<Tally>) {
    let tally = tally.clone();
    thread::spawn(move || {
        let stream = traffic::bounded(stream);
        let peer = stream.peer_addr();
        match serve(&stream, &tally) {
            Ok(()) => _ = tally.connections.fetch_add(1, SeqCst),
            Err(error) => {
                _ = tally
                    .failure
                    .set(format!("on the connection with {peer:?}: {error}"))
            }
        }
    });
}

fn serve(mut stream: &TcpStream, tally: &Tally) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (port, mut bytes) = (stream.peer_addr()?.port(), [0; Header::LEN]);
    stream.read_exact(&mut bytes)?;
    let header = Header::decode(&bytes);
    if header.port != port {
        return Err(io::Error::other(format!("not its header: {bytes:02x?}")));
    }
    let mut offset = 0;
    follow(stream, header, &mut offset).map_err(|error| {
        io::Error::other(format!(
            "{}, after {offset} bytes: {error}",
            header.identity
        ))
    })?;
    if header.tail == Header::LOG {
        tally.log_bytes.fetch_add(offset, SeqCst);
    }
    // Nobody waits for our end of this stream, and a reset leaves no port in TIME_WAIT.
    if header.tail > 0 {
        SockRef::from(stream).set_linger(Some(Duration::ZERO))?;
    }
    Ok(())
}

/// Checks and echoes a stream to its end.
fn follow(mut stream: &TcpStream, header: Header, offset: &mut usize) -> io::Result<()> {
    let (is_log, len) = (header.tail == Header::LOG, header.echoed + header.tail);
    let mut buffer = vec![0; 1 << 15];
    loop {
        let bytes = match stream.read(&mut buffer) {
            Ok(0) if is_log || *offset == len => return Ok(()),
            Ok(0) => return Err(io::Error::other(format!("it ends, and not at {len}"))),
            Ok(count) => &buffer[..count],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        };
        if !is_log {
            header
                .identity
                .check(*offset, bytes)
                .map_err(io::Error::other)?;
        } else if let Some(at) = bytes.iter().position(|&byte| byte != LOG_BYTE) {
            let stray = &bytes[at..bytes.len().min(at + 16)];
            return Err(io::Error::other(format!("the log has {stray:02x?}")));
        }
        stream.write_all(&bytes[..bytes.len().min(header.echoed.saturating_sub(*offset))])?;
        *offset += bytes.len();
    }
}
