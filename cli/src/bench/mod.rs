//! `warmwire bench`: connect, round trip and throughput beside the kernel, and [`verify`].
//!
//! The command only directs. On each host a [`probe`] does the measuring, so that test hosts and
//! real ones run the same code.

mod contender;
mod environment;
mod hosts;
mod measure;
mod plot;
pub mod probe;
mod results;
mod running;
mod sample;
mod verify;

pub use environment::is_above_card_model;

use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{ValueEnum, value_parser};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(after_help = "\
Examples:
  warmwire bench
  warmwire bench connect --backend packet,xdp --svg connect.svg
  warmwire bench --server root@far --address 198.51.100.2 --json
  warmwire bench verify

Without --server it makes two test hosts in network namespaces, which needs no root.
The exit status is 1 if a measurement failed or was not offloaded.")]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// What to measure [default: all three]
    #[arg(value_enum)]
    workloads: Vec<Workload>,
    /// The backends to compare with the kernel
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "auto",
          value_parser = ["auto", "verbs", "xdp", "packet"])]
    backend: Vec<String>,
    /// The profile [default: latency, but default for throughput]
    #[arg(long, value_parser = crate::PROFILES)]
    profile: Option<String>,
    /// How many times the contenders take turns
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// Fresh processes in each turn of `connect`
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u32).range(1..=1000))]
    processes: u32,
    /// The length of each turn of `round-trip` and `throughput`
    #[arg(long, value_name = "MS", default_value_t = 500, value_parser = value_parser!(u64).range(1..=60_000))]
    milliseconds: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also draw the results
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    libraries: Libraries,
    #[command(flatten, next_help_heading = "Real hosts")]
    real: RealHosts,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check that each backend carries every byte intact and steers the right frames
    Verify(verify::Arguments),
}

#[derive(clap::Args)]
struct Libraries {
    /// The library to use, on both hosts [default: each host's own]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// A library to load in place of libibverbs [default on test hosts: the software device]
    #[arg(long, value_name = "FILE")]
    verbs_library: Option<PathBuf>,
}

#[derive(clap::Args)]
struct RealHosts {
    /// Run the servers on this host, as ssh names it
    #[arg(long, value_name = "HOST", requires = "address")]
    server: Option<String>,
    /// Run the clients on this host [default: this one]
    #[arg(long, value_name = "HOST", requires = "server")]
    client: Option<String>,
    /// The server's address on the network to measure; `connect` alternates between two
    #[arg(
        long,
        value_name = "IP[,IP]",
        value_delimiter = ',',
        requires = "server"
    )]
    address: Vec<IpAddr>,
    /// The servers listen on this port and the next; `verify` uses up to 12 ports from here
    #[arg(long, default_value_t = 7400, value_parser = value_parser!(u16).range(1..65535))]
    port: u16,
    /// Runs a command on a host, given the host and the command
    #[arg(long, value_name = "COMMAND", default_value = "ssh")]
    shell: String,
    /// How to start warmwire there, such as 'sudo warmwire'
    #[arg(long, value_name = "COMMAND", default_value = "warmwire")]
    remote_command: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Workload {
    /// socket() plus connect(), four times in each of many fresh processes
    Connect,
    /// 64 bytes there and back
    RoundTrip,
    /// One stream
    Throughput,
}

pub fn run(arguments: &Arguments, output: &mut impl Write) -> anyhow::Result<ExitCode> {
    if let Some(Command::Verify(arguments)) = &arguments.command {
        return verify::run(arguments, output);
    }
    // A path that cannot be written should not cost a whole run.
    let drawing = arguments
        .svg
        .as_ref()
        .map(|path| std::fs::File::create(path).with_context(|| format!("cannot write {path:?}")));
    let drawing = drawing.transpose()?;
    let results = measure::all(arguments)?;
    if arguments.json {
        writeln!(output, "{:#}", serde_json::to_value(&results)?)?;
    } else {
        results.write_tables(output)?;
    }
    if let Some(mut file) = drawing {
        file.write_all(plot::draw(&results)?.as_bytes())
            .context("cannot write the plot")?;
    }
    output.flush()?;
    results.failures.iter().for_each(crate::report);
    Ok(crate::status(results.failures.is_empty()))
}
