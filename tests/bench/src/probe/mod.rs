//! The programs that rows run inside the hosts, where no packaged tool measures the thing.
//!
//! They reach sockets through libc, which the library replaces. rustix goes past it, to the kernel.

mod calls;
mod churn;
mod clients;
mod echo;
mod epoll;
pub mod lifecycle;
mod ports;
mod process;
mod ring;
mod udp;

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::plan::{PORT, SERVER};

const MESSAGE: usize = 64;

#[derive(clap::Subcommand)]
pub enum Probe {
    Echo,
    EchoThreads {
        #[arg(default_value_t = PORT)]
        port: u16,
    },
    PingPong {
        port: u16,
        seconds: u64,
    },
    Sink,
    AfterSilence {
        count: usize,
    },
    Connects {
        server: IpAddr,
        count: usize,
    },
    Dial {
        server: IpAddr,
        count: u16,
        source: ports::Source,
    },
    Listens {
        count: u16,
    },
    Crowd {
        idle: usize,
        busy: usize,
        seconds: u64,
    },
    OnceBusy {
        count: usize,
    },
    EpollWait {
        idle: usize,
    },
    Threads {
        threads: usize,
        seconds: u64,
    },
    Senders {
        threads: usize,
        seconds: u64,
    },
    HandOff {
        count: usize,
    },
    TakeOver {
        count: usize,
        #[arg(long)]
        in_child: bool,
    },
    Fork {
        connections: usize,
    },
    IdleServer {
        port: u16,
        workers: usize,
    },
    Churn {
        server: IpAddr,
    },
    Exchange {
        peer_namespace: PathBuf,
    },
    Lifecycle {
        peer_namespace: PathBuf,
    },
    PassThrough,
    UdpExchange {
        groups: u16,
        peer_namespace: PathBuf,
    },
    UdpEcho,
    Queries {
        count: usize,
    },
    Publish {
        count: u32,
        rate: Option<f64>,
    },
    Subscribe {
        #[arg(long)]
        late: bool,
    },
    Ring {
        backend: String,
        traffic: ring::Traffic,
        role: ring::Role,
        verbs_library: Option<PathBuf>,
    },
}

impl Probe {
    pub fn run(self) {
        match self {
            Self::Echo => echo::with_epoll(),
            Self::EchoThreads { port } => echo::with_threads(port),
            Self::PingPong { port, seconds } => {
                clients::ping_pong(port, Duration::from_secs(seconds))
            }
            Self::Sink => echo::sink(),
            Self::AfterSilence { count } => clients::after_silence(count),
            Self::Connects { server, count } => clients::connects(server, count),
            Self::Dial {
                server,
                count,
                source,
            } => ports::dial(server, count, source),
            Self::Listens { count } => ports::listens(count),
            Self::Crowd {
                idle,
                busy,
                seconds,
            } => clients::crowd(idle, busy, Duration::from_secs(seconds)),
            Self::OnceBusy { count } => clients::once_busy(count),
            Self::EpollWait { idle } => clients::epoll_wait(idle),
            Self::Threads { threads, seconds } => {
                clients::threads(threads, Duration::from_secs(seconds))
            }
            Self::Senders { threads, seconds } => {
                clients::senders(threads, Duration::from_secs(seconds))
            }
            Self::HandOff { count } => process::hand_off(count),
            Self::TakeOver { count, in_child } => process::take_over(count, in_child),
            Self::Fork { connections } => process::fork(connections),
            Self::IdleServer { port, workers } => process::idle_server(port, workers),
            Self::Churn { server } => churn::run(server),
            Self::Exchange { peer_namespace } => calls::exchange(&peer_namespace),
            Self::Lifecycle { peer_namespace } => lifecycle::run(&peer_namespace),
            Self::PassThrough => calls::pass_through(),
            Self::UdpExchange {
                groups,
                peer_namespace,
            } => udp::exchange(&peer_namespace, groups),
            Self::UdpEcho => udp::echo(),
            Self::Queries { count } => udp::queries(count),
            Self::Publish { count, rate } => udp::publish(count, rate),
            Self::Subscribe { late } => udp::subscribe(late),
            Self::Ring {
                backend,
                traffic,
                role,
                verbs_library,
            } => ring::run(&backend, traffic, role, verbs_library),
        }
    }
}

/// A connection that the server has accepted and answered.
fn open() -> TcpStream {
    open_to(PORT)
}

fn open_to(port: u16) -> TcpStream {
    // The port pool grows in the background, and this program has one core.
    std::thread::sleep(Duration::from_micros(200));
    let stream = TcpStream::connect((SERVER, port)).expect("connect");
    stream.set_nodelay(true).expect("TCP_NODELAY");
    round_trip(&stream);
    stream
}

fn round_trip(mut stream: &TcpStream) {
    let mut message = [0; MESSAGE];
    stream.write_all(&message).expect("send");
    stream.read_exact(&mut message).expect("recv");
}

fn micros(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64 / 1e3
}
