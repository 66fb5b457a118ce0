//! The system calls inside each call of a connection's life, as strace sees them.

use std::collections::BTreeMap;
use std::fs;

use warmwire_harness::{Backend, run};

use crate::figure::Target::AtMost;
use crate::figure::{Figure, quantile};
use crate::plan::{Core, Plan, assert_carried, for_latency, pair, this_program};
use crate::probe::lifecycle::{CONNECTIONS, MARK, TURNS};

/// A frame costs no system call on a card, and the clock none on most machines.
const NOT_COUNTED: [&str; 3] = ["sendto(", "sendmmsg(", "clock_gettime("];

pub fn count(plan: &Plan) -> Vec<Figure> {
    let (net, path) = (pair(Backend::Packet), plan.keep.join("strace.lifecycle"));
    let mut strace = plan.command(&net.client, Backend::Packet, Core::Client, "strace");
    for_latency(&mut strace)
        .arg("-o")
        .args([&path, &this_program()]);
    run(strace
        .args(["probe", "lifecycle"])
        .arg(net.server.netns_path()))
    .success();
    assert_carried(Backend::Packet, &net.client, 2 * CONNECTIONS as u64);
    let trace = fs::read_to_string(path).expect("a trace");
    let counts = parse(&trace);
    let limits = [
        ("socket", 1, 1.0),
        ("connect", 1, if has_input_flag() { 0.0 } else { 1.0 }),
        ("close", 1, 1.0),
        ("accept", 1, 1.0),
        ("setsockopt", 1, 0.0),
        ("epoll_ctl", 1, 0.0),
        ("epoll_wait", TURNS, 0.1),
        ("recv", 1, 0.0),
        ("send", 1, 0.0),
        ("close after accept", 1, 1.0),
    ];
    let figure = |(call, times, most): (&str, usize, f64)| {
        // Under strace, many calls come late enough to meet the service thread.
        let count = quantile(&counts[call], 0.1) / times as f64;
        Figure::new(format!("{call}, lowest decile"), "system calls", &[count])
            .target(AtMost(most))
            .binding()
    };
    limits.map(figure).into()
}

/// Whether the library can use io_uring to learn of route changes.
fn has_input_flag() -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    read("/proc/self/status").contains("\nSeccomp:\t0")
        && read("/proc/sys/kernel/io_uring_disabled").trim() == "0"
}

/// For each name, the number of system calls after each of its marks.
fn parse(trace: &str) -> BTreeMap<&str, Vec<f64>> {
    let mut counts = BTreeMap::<_, Vec<_>>::new();
    for part in trace.split(MARK).skip(1) {
        let name = part.split('"').next().unwrap_or_default();
        let is_counted = |line: &&str| !NOT_COUNTED.iter().any(|it| line.starts_with(it));
        // The first and last lines are halves of marks.
        let calls = part.lines().filter(is_counted).count().saturating_sub(2);
        counts.entry(name).or_default().push(calls as f64);
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_between_marks_are_counted_without_those_that_send_frames() {
        let trace = format!(
            "brk(0) = 0\naccess(\"{MARK}close\", F_OK) = -1\nsendto(3) = 9\nclose(4) = 0\n\
             access(\"{MARK}\", F_OK) = -1\nbrk(0) = 0\n"
        );
        assert_eq!(parse(&trace)["close"], [1.0]);
    }
}
