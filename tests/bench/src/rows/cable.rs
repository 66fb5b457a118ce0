//! The library's own share: on the software device's cable, a frame costs no system call.

use tempfile::TempDir;
use warmwire_harness::Backend;

use super::latency::{bare_ring, rounds, sockperf, warmwire_bench};
use crate::figure::Figure;
use crate::figure::Target::{AtMost, AtMostMore};
use crate::plan::Plan;

const LABEL: &str = "cable (modelled)";

/// The plan with a new cable, which lasts as long as the directory.
fn on_cable(plan: &Plan) -> (Plan, TempDir) {
    // On a disk, writeback would make the cable's pages fault again and again.
    let directory = tempfile::tempdir_in("/dev/shm").expect("a directory in /dev/shm");
    let file = directory.path().join("cable").display().to_string();
    let mut plan = plan.clone();
    plan.chosen = Some(Backend::Verbs);
    plan.variables.push(("SOFTVERBS_CABLE".into(), file));
    (plan, directory)
}

#[derive(Clone, Copy)]
enum Contender {
    SpinningKernel,
    BareRing,
    Library,
}

pub fn round_trip(plan: &Plan) -> Vec<Figure> {
    use Contender::*;
    let [[kernel, kernel_p99], [ring, ring_p99], [median, p99]] =
        plan.alternate([SpinningKernel, BareRing, Library], |contender| {
            let (plan, _directory) = on_cable(plan);
            match contender {
                SpinningKernel => sockperf(&plan, Backend::Kernel, &["--nonblocked"]),
                BareRing => bare_ring(&plan, Backend::Verbs, "tcp"),
                Library => sockperf(&plan, Backend::Verbs, &[]),
            }
        });
    let figure = |what, rounds| {
        Figure::new(
            format!("{LABEL}: sockperf round trip, {what}"),
            "us",
            rounds,
        )
    };
    vec![
        (figure("median", &median).beside("bare ring", &ring)).target(AtMostMore(0.4)),
        (figure("median", &median).beside("spinning kernel", &kernel)).target(AtMost(0.15)),
        figure("p99", &p99).beside("bare ring", &ring_p99),
        figure("p99", &p99).beside("spinning kernel", &kernel_p99),
    ]
}

pub fn connect(plan: &Plan) -> Vec<Figure> {
    let (mut plan, _directory) = on_cable(plan);
    // Its plot must not replace that of the `connect` row.
    plan.keep.push("cable");
    std::fs::create_dir_all(&plan.keep).expect("a directory for the plot");
    let report = warmwire_bench(&plan, "connect");
    let (kernel, ours) = (&report["connect"][0], &report["connect"][1]);
    assert!(
        ours["backend"] == "verbs" && ours["cold"] == false,
        "{ours}"
    );
    let figure = |what, pointer, most| {
        Figure::new(format!("{LABEL}: {what}"), "us", &rounds(ours, pointer))
            .beside("kernel", &rounds(kernel, pointer))
            .target(AtMost(most))
    };
    vec![
        figure("first connect", "/each_us/0", 0.2),
        figure("later connects", "/later_us", 0.15),
    ]
}
