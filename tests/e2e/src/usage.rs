//! What processes cost, from `/proc`.

use std::fs;
use std::time::Duration;

/// The resident memory of a process that is its own, in KiB: not the files that it maps.
pub fn memory_kib(process: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).expect("a live process");
    let rows = status.lines().filter_map(|row| row.split_once(':'));
    rows.filter(|(name, _)| ["RssAnon", "RssShmem"].contains(name))
        .map(|(_, size)| first_number(size))
        .sum()
}

/// How many descriptors a process has open.
pub fn descriptors(process: u32) -> usize {
    let open = fs::read_dir(format!("/proc/{process}/fd"));
    open.expect("a live process").count()
}

/// The time that a process's living threads have spent on a CPU.
pub fn cpu_time(process: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{process}/task")).expect("a live process");
    let statistics = threads
        .flatten()
        .filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(statistics.map(|row| first_number(&row)).sum())
}

/// The children of a process.
pub fn children(process: u32) -> Vec<u32> {
    let is_child = |id: &u32| {
        let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{process}\n"))
    };
    let entries = fs::read_dir("/proc").expect("procfs").flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(is_child)
        .collect()
}

fn first_number(text: &str) -> u64 {
    let word = text.split_whitespace().next();
    word.and_then(|word| word.parse().ok()).expect("a number")
}

/// Whether every thread of a process has been stopped by a signal.
pub fn is_stopped(process: u32) -> bool {
    is_each_thread_in(process, "State:\tT")
}

/// Whether every thread of a process sleeps.
pub fn is_asleep(process: u32) -> bool {
    is_each_thread_in(process, "State:\tS")
}

fn is_each_thread_in(process: u32, state: &str) -> bool {
    let threads = fs::read_dir(format!("/proc/{process}/task")).expect("a live process");
    threads.flatten().all(|thread| {
        fs::read_to_string(thread.path().join("status")).is_ok_and(|it| it.contains(state))
    })
}
