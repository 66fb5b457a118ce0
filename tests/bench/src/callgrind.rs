//! Counts what each call of one function costs, or finds the functions that some calls run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use crate::plan::number_after;

/// What TCP does once in 100 µs. Under valgrind, the machine's speed decides how many calls meet it.
const PERIODIC: [&str; 2] = ["::measure_and_grow", "::end_tuning_period"];

/// The cost of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Outside the probe itself and the software verbs device.
    pub instructions: f64,
    /// Those of them that are [`PERIODIC`].
    pub periodic: f64,
    /// Locked instructions in the library.
    pub locked: f64,
    /// The library's, apart from reading the clock, which is a system call only under valgrind.
    pub system_calls: f64,
    pub allocations: f64,
}

/// Makes a `valgrind` command write one part of `profile` for each call of `function`.
pub fn options<'a>(valgrind: &'a mut Command, function: &str, profile: &Path) -> &'a mut Command {
    valgrind
        .args([
            "--quiet",
            "--tool=callgrind",
            "--fair-sched=yes",
            "--collect-bus=yes",
            "--collect-systime=yes",
        ])
        .args([
            "--combine-dumps=yes",
            "--compress-strings=no",
            "--compress-pos=no",
        ])
        .arg(format!("--toggle-collect={function}"))
        .arg(format!("--dump-after={function}"))
        .arg(format!("--callgrind-out-file={}", profile.display()))
}

/// Makes a `valgrind` command leave a profile in `directory`, of what runs inside these functions.
pub fn coverage<'a, 'b>(
    valgrind: &'a mut Command,
    functions: impl Iterator<Item = &'b str>,
    directory: &Path,
) -> &'a mut Command {
    valgrind
        .args(["--quiet", "--tool=callgrind", "--fair-sched=yes"])
        .args([
            "--demangle=no",
            "--compress-strings=no",
            "--compress-pos=no",
        ])
        .args(functions.map(|function| format!("--toggle-collect={function}")))
        .arg(format!("--callgrind-out-file={}/%p", directory.display()))
}

/// The library's functions that ran in such a profile, and how often each was called.
pub fn functions(profile: &str) -> BTreeMap<String, f64> {
    let (mut ran, mut calls) = (BTreeSet::new(), BTreeMap::<_, f64>::new());
    let (mut is_ours, mut name, mut callee) = (false, "", "");
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        match line.split_once('=') {
            Some(("ob", path)) => is_ours = path.ends_with("/libwarmwire.so"),
            Some(("fn", symbol)) => name = symbol,
            Some(("cfn", symbol)) => callee = symbol,
            Some(("calls", counts)) => {
                *calls.entry(pattern(callee)).or_default() += number_after(counts, "");
                // The next line has the callee's inclusive cost.
                lines.next();
            }
            // An address stands in for a missing name.
            None if line.starts_with(|c: char| c.is_ascii_digit())
                && is_ours
                && !name.starts_with("0x") =>
            {
                ran.insert(pattern(name));
            }
            _ => {}
        }
    }
    calls.retain(|name, _| ran.contains(name));
    calls
}

/// A symbol with `*` for its hash, which differs between builds, and without callgrind's mark of a recursion.
pub fn pattern(symbol: &str) -> String {
    let symbol = symbol.split('\'').next().unwrap_or(symbol);
    match symbol.rsplit_once("17h") {
        Some((path, _)) => format!("{path}17h*"),
        None => symbol.into(),
    }
}

/// The calls in a profile. `probe` is the file name of the measuring program.
pub fn parse(profile: &str, probe: &str) -> Vec<Cost> {
    let parts = profile
        .split("\npart: ")
        .filter(|part| part.contains("Trigger: --dump-after"));
    parts.map(|part| parse_part(part, probe)).collect()
}

fn parse_part(part: &str, probe: &str) -> Cost {
    let mut cost = Cost::default();
    let (mut events, mut object, mut file, mut callee) = (Vec::new(), "", "", "");
    let mut lines = part.lines().skip(1);
    while let Some(line) = lines.next() {
        if let Some(names) = line.strip_prefix("events: ") {
            events = names.split(' ').collect();
        }
        match line.split_once('=') {
            Some(("ob", path)) => object = path.rsplit('/').next().unwrap_or(path),
            Some(("fn", name)) => file = name,
            Some(("cfn", name)) => callee = name,
            Some(("calls", counts)) => {
                if object != "libsoftverbs.so"
                    && ["malloc", "calloc", "realloc", "posix_memalign"].contains(&callee)
                {
                    cost.allocations += number_after(counts, "");
                }
                // The next line has the callee's inclusive cost.
                lines.next();
            }
            None if line.starts_with(|c: char| c.is_ascii_digit()) => {
                let values = line.split(' ').skip(1).flat_map(str::parse::<f64>);
                for (&event, value) in events.iter().zip(values) {
                    let ours = object == "libwarmwire.so";
                    match event {
                        "Ir" if object != probe && object != "libsoftverbs.so" => {
                            cost.instructions += value;
                            if PERIODIC.iter().any(|name| file.ends_with(name)) {
                                cost.periodic += value;
                            }
                        }
                        "Ge" if ours => cost.locked += value,
                        "sysCount" if ours && !file.contains("clock_gettime") => {
                            cost.system_calls += value
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    cost
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_librarys_functions_that_ran_are_counted() {
        let profile = "ob=/a/probe\nfn=main\n3 7\ncfn=send\ncalls=4 9\n3 160\ncfn=main\ncalls=1 3\n3 7\n\
                       cfn=bind\ncalls=1 9\n3 0\nob=/a/libwarmwire.so\nfn=bind\ncfn=send\ncalls=1 9\n3 40\n\
                       fn=send\n9 100\ncfn=_ZN4poll17h0123456789abcdefE.llvm.7'2\ncalls=2 5\n9 60\n\
                       fn=_ZN4poll17h0123456789abcdefE.llvm.7'2\n5 60\n";
        let expected = [("_ZN4poll17h*".into(), 2.0), ("send".into(), 5.0)];
        assert_eq!(functions(profile), expected.into());
    }

    #[test]
    fn own_costs_are_summed_without_the_probe_or_inclusive_lines() {
        let profile = "version: 1\npart: 1\ndesc: Trigger: --dump-after=measured\n\
                       events: Ir Ge sysCount sysTime\n\
                       ob=/a/probe\nfn=measured\n3 7\ncfn=send\ncalls=1 9\n3 500 2 1\n\
                       ob=/a/libwarmwire.so\nfn=send\n9 100 2 1\ncfn=malloc\ncalls=2 0\n9 40\n\
                       fn=tcp::measure_and_grow\n5 60\n\
                       ob=/lib/libc.so.6\nfn=malloc\n0 40\ntotals: 147\n\
                       part: 2\ndesc: Trigger: Program termination\n";
        let expected = Cost {
            instructions: 200.0,
            periodic: 60.0,
            locked: 2.0,
            system_calls: 1.0,
            allocations: 2.0,
        };
        assert_eq!(parse(profile, "probe"), [expected]);
    }
}
