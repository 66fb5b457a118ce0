//! What processes use of the machine, from `/proc`.

use std::fs;

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::plan::number_after;

/// The time that the threads of these processes have run.
pub fn cpu_seconds(processes: &[u32]) -> f64 {
    let threads = processes
        .iter()
        .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
    let accounts = threads
        .flatten()
        .flatten()
        .flat_map(|thread| fs::read_to_string(thread.path().join("schedstat")));
    accounts
        .map(|account| number_after(&account, "") / 1e9)
        .sum()
}

pub fn resident_kib(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process lives");
    number_after(&status, "VmRSS:")
}

/// Resident memory, in which a page that several processes map counts in proportion.
pub fn proportional_kib(pid: u32) -> f64 {
    let sums = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("the process lives");
    number_after(&sums, "\nPss:")
}

pub fn descriptors(pid: u32) -> f64 {
    fs::read_dir(format!("/proc/{pid}/fd"))
        .expect("the process lives")
        .count() as f64
}

/// Raises the soft limit, for the rows with thousands of connections.
pub fn allow_many_descriptors() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

pub fn machine() -> String {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = processors
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    format!("{model}, {cores} cores, Linux {}", release.trim())
}
