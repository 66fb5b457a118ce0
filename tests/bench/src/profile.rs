//! `--profile`: whose code takes the time of each program in a run.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::process::{Command, ExitCode};

use crate::plan::this_program;

/// Programs with less of all samples than this only set the hosts up.
const LEAST_SHARE: f64 = 0.02;
const FUNCTIONS_SHOWN: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Owner {
    Library,
    /// Mostly copies and the clock, for the library or for the program.
    Libc,
    Device,
    Program,
    Kernel,
}

impl Owner {
    fn of(object: &str) -> Self {
        match object.rsplit('/').next().unwrap_or(object) {
            "libwarmwire.so" => Self::Library,
            "libsoftverbs.so" => Self::Device,
            "libc.so.6" | "[vdso]" => Self::Libc,
            name if name.starts_with('[') || name.ends_with(".ko") => Self::Kernel,
            _ => Self::Program,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Library => "library",
            Self::Libc => "libc",
            Self::Device => "software device",
            Self::Program => "program",
            Self::Kernel => "kernel",
        }
    }
}

#[derive(Debug, PartialEq)]
struct Sample<'a> {
    command: &'a str,
    process: u32,
    core: u32,
    function: &'a str,
    owner: Owner,
}

impl<'a> Sample<'a> {
    /// From `COMMAND PID [CORE] ADDRESS FUNCTION (OBJECT)`.
    fn parse(line: &'a str) -> Option<Self> {
        let (who, rest) = line.split_once(" [")?;
        let (command, process) = who.trim().rsplit_once(' ')?;
        let (core, rest) = rest.split_once(']')?;
        let (function, object) = rest.trim().split_once(' ')?.1.rsplit_once(" (")?;
        Some(Self {
            command: command.trim(),
            process: process.parse().ok()?,
            core: core.parse().ok()?,
            function,
            owner: Owner::of(object.strip_suffix(')')?),
        })
    }
}

/// Repeats this invocation under `perf record`, which follows only its descendants.
pub fn run_again(data: &Path) -> io::Result<ExitCode> {
    let cure = |error| io::Error::other(format!("cannot run perf: {error}; install linux-perf"));
    let status = Command::new("perf")
        .args(["record", "--quiet", "--no-buildid", "--sample-cpu"])
        .args(["--event=cpu-clock", "--freq=2999", "--output"])
        .args([data, &this_program()])
        .args(std::env::args_os().skip(1).filter(|it| it != "--profile"))
        .status()
        .map_err(cure)?;
    if !status.success() {
        return Ok(ExitCode::FAILURE);
    }
    let script = Command::new("perf")
        .args(["script", "--fields=comm,pid,cpu,ip,sym,dso", "--input"])
        .arg(data)
        .output()?;
    let lines = String::from_utf8_lossy(&script.stdout);
    let samples: Vec<_> = lines.lines().filter_map(Sample::parse).collect();
    if samples.is_empty() {
        let errors = String::from_utf8_lossy(&script.stderr);
        return Err(io::Error::other(format!("perf gave no samples: {errors}")));
    }
    print(&samples);
    Ok(ExitCode::SUCCESS)
}

fn print(samples: &[Sample]) {
    let mut is_preloaded = HashMap::<u32, bool>::new();
    for sample in samples {
        *is_preloaded.entry(sample.process).or_default() |= sample.owner == Owner::Library;
    }
    let mut ends = BTreeMap::<_, Vec<_>>::new();
    for sample in samples {
        let end = (is_preloaded[&sample.process], sample.core, sample.command);
        ends.entry(end).or_default().push(sample);
    }
    ends.retain(|_, own| own.len() as f64 >= LEAST_SHARE * samples.len() as f64);
    println!("\nClients run on the first core and servers on the last. Spinning counts as time.");
    for ((is_preloaded, core, command), own) in ends {
        let how = if is_preloaded { "preloaded" } else { "plain" };
        let owners = shares(&own, |sample| sample.owner).into_iter();
        let owners = owners.map(|(owner, share)| format!("{} {share:.0}%", owner.name()));
        let (count, owners) = (own.len(), Vec::from_iter(owners).join(", "));
        println!("\n{command}, {how}, on core {core} ({count} samples): {owners}");
        let functions = shares(&own, |sample| (sample.owner, sample.function));
        for ((owner, function), share) in functions.into_iter().take(FUNCTIONS_SHOWN) {
            println!("  {share:5.1}%  {:15}  {function}", owner.name());
        }
    }
}

/// The percentage of the samples that has each key, the largest first.
fn shares<'a, K: Ord>(samples: &[&Sample<'a>], key: impl Fn(&Sample<'a>) -> K) -> Vec<(K, f64)> {
    let mut shares = BTreeMap::new();
    for sample in samples {
        *shares.entry(key(sample)).or_default() += 100.0 / samples.len() as f64;
    }
    let mut shares: Vec<(K, f64)> = shares.into_iter().collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_may_hold_spaces_and_brackets() {
        let line = "   a worker   71 [001]   7f31 <[T] as A>::f (x) (/lib/libwarmwire.so)";
        let expected = Sample {
            command: "a worker",
            process: 71,
            core: 1,
            function: "<[T] as A>::f (x)",
            owner: Owner::Library,
        };
        assert_eq!(Sample::parse(line), Some(expected));
        let kernel = Sample::parse("sh 7 [000] ffff8 schedule ([kernel.kallsyms])");
        assert_eq!(kernel.unwrap().owner, Owner::Kernel);
    }
}
