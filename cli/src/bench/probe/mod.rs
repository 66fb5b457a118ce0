//! The hidden `warmwire probe`, which `warmwire bench` runs on each host.
//!
//! It reads an [`Order`] from its input, and starts itself again, with or without the library. Each
//! run of a [`Job`] prints an [`Outcome`]; an [`agent`] answers further requests. Everything ends
//! when the input does.

pub mod agent;
mod client;
mod launch;
mod server;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// How many connections a fresh process makes.
pub const CONNECTS: usize = 4;
const MESSAGE: usize = 64;
/// What iperf3 writes at a time.
const BLOCK: usize = 128 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// The task of one run
    #[arg(requires = "launched")]
    task: Option<String>,
    /// When it was launched, in nanoseconds of the monotonic clock
    launched: Option<u64>,
    /// Answer the requests of `bench verify`
    #[arg(long, conflicts_with = "task")]
    agent: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Order {
    Measure(Job),
    Agent {
        /// Its variables apply even if the library is not loaded.
        environment: Preload,
        preloaded: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub task: Task,
    pub preload: Option<Preload>,
    pub runs: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Preload {
    pub library: Option<PathBuf>,
    /// A later one replaces an earlier one of the same name.
    pub variables: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct Task {
    pub role: Role,
    pub addresses: [SocketAddr; 2],
    pub milliseconds: u64,
    pub spinning: bool,
    /// What must be true of each connection for the figures to count.
    pub offloaded: bool,
}

/// Three servers, each followed by its client.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Role {
    Accept,
    Connect,
    Echo,
    Ping,
    Sink,
    Stream,
}

/// A client's result. A server prints an empty one when it listens.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub values: Vec<f64>,
    pub start_up_ms: f64,
    pub resident_mib: f64,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    if arguments.agent {
        return agent::run();
    }
    let (Some(task), Some(launched)) = (&arguments.task, arguments.launched) else {
        return launch::run();
    };
    let start_up = monotonic().saturating_sub(Duration::from_nanos(launched));
    let task: Task = serde_json::from_str(task)?;
    // As text, so that a peer's broken pipe is not taken for that of our own output.
    perform(&task, start_up).map_err(|error| anyhow::anyhow!("{error:#}"))
}

fn perform(task: &Task, start_up: Duration) -> anyhow::Result<ExitCode> {
    let values = match task.role {
        Role::Accept => match server::accept(task)? {},
        Role::Echo => match server::echo(task)? {},
        Role::Sink => match server::sink(task)? {},
        Role::Connect => client::connect(task)?,
        Role::Ping => client::ping(task)?,
        Role::Stream => client::stream(task)?,
    };
    let start_up_ms = start_up.as_secs_f64() * 1e3;
    Outcome {
        values,
        start_up_ms,
        resident_mib: resident_mib()?,
    }
    .print()?;
    Ok(ExitCode::SUCCESS)
}

impl Role {
    fn is_server(self) -> bool {
        matches!(self, Self::Accept | Self::Echo | Self::Sink)
    }
}

impl Outcome {
    fn print(&self) -> anyhow::Result<()> {
        Ok(writeln!(io::stdout(), "{}", serde_json::to_string(self)?)?)
    }
}

impl Task {
    fn check_carrier(&self, stream: &TcpStream) -> anyhow::Result<()> {
        ensure!(
            !kernel_carries(stream) || !self.offloaded,
            "the connection was not offloaded; `warmwire doctor` on that host says why"
        );
        Ok(())
    }

    /// Fills `message`, unless the stream ends first.
    fn receive(&self, mut stream: &TcpStream, message: &mut [u8]) -> io::Result<bool> {
        let mut filled = 0;
        while filled < message.len() {
            match stream.read(&mut message[filled..]) {
                Ok(0) => return Ok(false),
                Ok(len) => filled += len,
                Err(error) if self.spinning && error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}

/// Asks the kernel itself, past libc: to it, an offloaded socket has no peer.
fn kernel_carries(stream: &TcpStream) -> bool {
    rustix::net::getpeername(stream).is_ok()
}

fn monotonic() -> Duration {
    clock_gettime(ClockId::Monotonic)
        .try_into()
        .unwrap_or_default()
}

fn resident_mib() -> anyhow::Result<f64> {
    let sizes = std::fs::read_to_string("/proc/self/statm")?;
    let pages: f64 = sizes.split(' ').nth(1).unwrap_or_default().parse()?;
    Ok(pages * rustix::param::page_size() as f64 / f64::from(1 << 20))
}
