//! `warmwire stat`: the sockets and lanes of running processes.

mod json;
mod kernel;
mod process;
mod prometheus;
mod text;
mod udp;

use std::collections::HashSet;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use warmwire_host::stats::ObserveError;

use process::Process;
pub use process::why_silent;

/// How long a process gets to answer. A healthy one takes milliseconds.
pub const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  warmwire stat
  warmwire stat $(pidof redis-server) --watch
  warmwire stat --json | jq '.processes[].sockets[] | select(.reason)'
  warmwire stat --prometheus > warmwire.prom")]
pub struct Arguments {
    /// The processes [default: all that use the library and that you may see]
    pid: Vec<u32>,
    /// Repeat until interrupted, every second or as given
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true,
          default_missing_value = "1", value_parser = interval)]
    watch: Option<Duration>,
    /// Count the sockets rather than list them
    #[arg(long, conflicts_with_all = ["json", "prometheus"])]
    summary: bool,
    /// Print JSON, with every counter; with --watch, one line each time
    #[arg(long)]
    json: bool,
    /// Print Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.05..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("expected 0.05 to 86400 seconds")
}

pub fn run(arguments: &Arguments, output: &mut impl Write) -> anyhow::Result<ExitCode> {
    loop {
        let (processes, errors) = gather(&arguments.pid);
        if arguments.prometheus {
            prometheus::write(output, &processes)?;
        } else if arguments.json {
            let report = json::Listing::of(&processes);
            let text = match arguments.watch {
                Some(_) => serde_json::to_string(&report)?,
                None => serde_json::to_string_pretty(&report)?,
            };
            writeln!(output, "{text}")?;
        } else {
            if arguments.watch.is_some() && io::stdout().is_terminal() {
                write!(output, "\x1b[H\x1b[2J")?;
            }
            if processes.is_empty() && errors.is_empty() {
                writeln!(
                    output,
                    "No process that you may see uses warmwire. `warmwire stat PID` says why one does not."
                )?;
            }
            for (nth, process) in processes.iter().enumerate() {
                write!(output, "{}", if nth > 0 { "\n" } else { "" })?;
                text::write(output, process, arguments.summary)?;
            }
            for (totals, _) in process::families(&processes) {
                text::write_totals(output, totals)?;
            }
        }
        output.flush()?;
        errors.iter().for_each(crate::report);
        match arguments.watch {
            Some(interval) if arguments.pid.is_empty() || !processes.is_empty() => {
                std::thread::sleep(interval)
            }
            _ => return Ok(crate::status(errors.is_empty())),
        }
    }
}

fn gather(named: &[u32]) -> (Vec<Process>, Vec<anyhow::Error>) {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut pids = match named {
        [] => entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect(),
        named => named.to_vec(),
    };
    pids.sort_unstable();
    pids.dedup();
    let (mut processes, mut errors) = (Vec::new(), Vec::new());
    for pid in pids {
        match Process::observe(pid, !named.is_empty()) {
            Ok(process) => processes.push(process),
            Err(ObserveError::Gone | ObserveError::Denied | ObserveError::NoSegment)
                if named.is_empty() => {}
            Err(error) => errors.push(anyhow!("process {pid}: {error}")),
        }
    }
    if named.is_empty() {
        // A dormant process has nothing to show but its family's totals.
        let family = |process: &Process| process.totals.as_ref().map(|it| it.identity);
        let mut shown: HashSet<_> = (processes.iter().filter(|it| !it.is_dormant))
            .map(family)
            .collect();
        processes.retain(|process| !process.is_dormant || shown.insert(family(process)));
    }
    (processes, errors)
}
