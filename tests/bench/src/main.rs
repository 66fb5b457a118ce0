//! Measures each benchmark target between test hosts. `scripts/bench` builds and runs it.
//!
//! Like the harness, a row panics when it cannot measure; the other rows still run.

mod callgrind;
mod figure;
mod plan;
mod probe;
mod profile;
mod rows;
mod usage;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, ValueEnum};
use serde_json::json;
use warmwire_harness::Backend;

use plan::Plan;
use rows::ROWS;

/// Measure the benchmark targets between test hosts, with the kernel and warmwire taking turns.
#[derive(Parser)]
#[command(
    name = "scripts/bench",
    args_conflicts_with_subcommands = true,
    after_help = "The exit status is 1 if a row could not be measured, or if an instruction count \
                  rose by more than 5%. A missed target is only reported."
)]
struct Invocation {
    /// The rows to measure [default: all but endurance]
    #[arg(value_parser = PossibleValuesParser::new(ROWS.iter().map(|row| PossibleValue::new(row.name).help(row.about))))]
    rows: Vec<String>,
    /// One short round, for tuning
    #[arg(long)]
    quick: bool,
    /// How many times the contenders take turns [default: 3, or 1 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// The backend [default: packet, but all of them for connect and round-trip]
    #[arg(long)]
    backend: Option<Choice>,
    /// A variable for every preloaded program, such as WARMWIRE_SPIN_US=20
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    set: Vec<(String, String)>,
    /// Also write the figures of every round as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Leave connect.svg, round-trip.svg and the profiles here
    #[arg(long, value_name = "DIRECTORY")]
    keep: Option<PathBuf>,
    /// Run under `perf record`, and say whose code took each program's time. Name one row
    #[arg(long)]
    profile: bool,
    /// Make this run's instruction counts the baseline, or its functions the list of hot ones
    #[arg(long)]
    record: bool,
    #[command(subcommand)]
    inner: Option<Inner>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    Packet,
    Xdp,
    Verbs,
}

#[derive(clap::Subcommand)]
enum Inner {
    #[command(hide = true, subcommand)]
    Probe(probe::Probe),
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

fn main() -> std::io::Result<ExitCode> {
    let invocation = Invocation::parse();
    if let Some(Inner::Probe(probe)) = invocation.inner {
        probe.run();
        return Ok(ExitCode::SUCCESS);
    }
    let scratch = tempfile::tempdir()?;
    let keep = invocation.keep.unwrap_or_else(|| scratch.path().into());
    std::fs::create_dir_all(&keep)?;
    let plan = Plan {
        quick: invocation.quick,
        rounds: invocation
            .rounds
            .unwrap_or(if invocation.quick { 1 } else { 3 }),
        chosen: invocation.backend.map(|choice| match choice {
            Choice::Packet => Backend::Packet,
            Choice::Xdp => Backend::Xdp,
            Choice::Verbs => Backend::Verbs,
        }),
        variables: invocation.set,
        keep: keep.canonicalize()?,
        record: invocation.record,
    };
    if invocation.profile {
        return profile::run_again(&plan.keep.join("perf.data"));
    }
    usage::allow_many_descriptors();
    let (start, machine) = (Instant::now(), usage::machine());
    println!(
        "{machine}\nMedians of {} round(s), with their range.\n",
        plan.rounds
    );
    figure::print_heading();
    let (mut figures, mut failed) = (Vec::new(), Vec::new());
    for row in ROWS.iter().filter(|row| row.is_among(&invocation.rows)) {
        match catch_unwind(AssertUnwindSafe(|| (row.measure)(&plan))) {
            Ok(measured) => {
                measured.iter().for_each(figure::Figure::print);
                figures.extend(measured);
            }
            Err(_) => failed.push(row.name),
        }
    }
    let count = |verdict| {
        figures
            .iter()
            .filter(|figure| figure.met() == Some(verdict))
            .count()
    };
    println!(
        "\n{} targets met and {} missed, in {} s.",
        count(true),
        count(false),
        start.elapsed().as_secs()
    );
    if !failed.is_empty() {
        println!("Failed: {}.", failed.join(", "));
    }
    if let Some(path) = invocation.json {
        let listed: Vec<_> = figures.iter().map(figure::Figure::to_json).collect();
        let report = json!({ "machine": machine, "figures": listed, "failed": failed });
        std::fs::write(path, format!("{report:#}\n"))?;
    }
    let regressed = figures
        .iter()
        .any(|figure| figure.binding && figure.met() == Some(false));
    Ok(if failed.is_empty() && !regressed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
