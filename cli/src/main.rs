//! The `warmwire` command. Each subcommand is a module with its `Arguments` and a `run`.

mod bench;
mod capture;
mod config;
mod doctor;
mod ethtool;
mod library;
mod manual;
mod program;
mod run;
mod stat;
mod table;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

const PROFILES: [&str; 4] = ["default", "latency", "throughput", "efficient"];

/// Run unmodified programs with their TCP offloaded, and see what happens to it
#[derive(Parser)]
#[command(
    name = "warmwire",
    version,
    after_help = "\
Examples:
  warmwire doctor                       what this host offers
  sudo warmwire run -- redis-server     offload a program
  sudo warmwire stat                    which sockets are offloaded, and why not

The exit status is 0 for success, 1 for failure and 2 for wrong usage."
)]
struct Invocation {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with the library preloaded
    Run(run::Arguments),
    /// Check this host, and say what would make offload work or work better
    Doctor(doctor::Arguments),
    /// Show each TCP and UDP socket of running processes, whether it is offloaded, and why not
    Stat(stat::Arguments),
    /// Record the frames of a running process for tcpdump or Wireshark
    Capture(capture::Arguments),
    /// Show each effective setting and where its value came from
    Config(config::Arguments),
    /// Measure connect, round trip and throughput beside the kernel, or verify each backend
    Bench(Box<bench::Arguments>),
    /// Print the path of the library, for LD_PRELOAD
    Library(library::Arguments),
    /// Print the completions for a shell
    Completions(manual::Completions),
    /// Write the man pages
    Manual(manual::Pages),
    #[command(hide = true)]
    Probe(bench::probe::Arguments),
}

fn main() -> ExitCode {
    let output = &mut io::BufWriter::new(io::stdout().lock());
    let outcome = match Invocation::parse().command {
        Command::Run(arguments) => Ok(run::run(&arguments)),
        Command::Doctor(arguments) => doctor::run(&arguments, output),
        Command::Stat(arguments) => stat::run(&arguments, output),
        Command::Capture(arguments) => capture::run(&arguments, output),
        Command::Config(arguments) => config::run(&arguments, output),
        Command::Bench(arguments) => bench::run(&arguments, output),
        Command::Library(_) => library::run(output),
        Command::Completions(arguments) => manual::completions(&arguments, output),
        Command::Manual(arguments) => manual::pages(&arguments),
        Command::Probe(arguments) => bench::probe::run(&arguments),
    };
    match outcome.and_then(|status| Ok(output.flush().map(|()| status)?)) {
        Ok(status) => status,
        Err(error) if reader_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            report(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// As in `warmwire config | head -1`, which is no failure.
fn reader_left(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Writes a line to standard error, if there is one.
fn report(message: impl std::fmt::Display) {
    let _ = writeln!(
        io::stderr(),
        "warmwire: {}",
        table::printable(&message.to_string())
    );
}

fn status(success: bool) -> ExitCode {
    if success {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
