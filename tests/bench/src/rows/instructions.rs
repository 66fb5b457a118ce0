//! The fast path under callgrind, whose counts hardly depend on the machine's load.

use std::collections::BTreeMap;
use std::fs;

use warmwire_harness::{Backend, run};

use crate::callgrind::{self, Cost};
use crate::figure::Target::{AtMost, AtMostMore};
use crate::figure::{Figure, median, quantile};
use crate::plan::{Core, Plan, assert_carried, for_latency, multicast_pair, this_program};

const BASELINE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/instructions.json");

/// For each architecture, the count of each path.
type Baseline = BTreeMap<String, BTreeMap<String, f64>>;

pub fn count(plan: &Plan) -> Vec<Figure> {
    let calls = profile(plan, Backend::Packet, "exchange");
    let packet = typical(&calls);
    let verbs = typical(&profile(plan, Backend::Verbs, "exchange"));
    let [bare, hooked] = [Backend::Kernel, Backend::Packet]
        .map(|backend| typical(&profile(plan, backend, "pass-through")));
    let mut figures = vec![
        Figure::new(
            "64-byte recv plus send",
            "instructions",
            &[packet.instructions],
        )
        .target(AtMost(1200.0)),
        Figure::new(
            "64-byte recv plus send",
            "allocations",
            &[packet.allocations],
        )
        .target(AtMost(0.0)),
        Figure::new(
            "64-byte recv plus send",
            "locked instructions",
            &[packet.locked],
        )
        .target(AtMost(0.0)),
        Figure::new(
            "64-byte recv plus send on verbs",
            "system calls of ours",
            &[verbs.system_calls],
        )
        .target(AtMost(0.0)),
        Figure::new(
            "write to a descriptor that is not ours",
            "instructions",
            &[hooked.instructions],
        )
        .beside("without", &[bare.instructions])
        .target(AtMostMore(20.0)),
    ];

    let [one_group, many_groups] =
        [("1", "one group"), ("1000", "1,000 IPv6 groups")].map(|(groups, name)| {
            let calls = profile(plan, Backend::Packet, &format!("udp-exchange {groups}"));
            let (name, cost) = (
                format!("64-byte recvfrom plus sendto, {name}"),
                typical(&calls),
            );
            figures.extend([
                Figure::new(&name, "instructions", &[cost.instructions]).target(AtMost(700.0)),
                Figure::new(&name, "allocations", &[cost.allocations]).target(AtMost(0.0)),
            ]);
            calls
        });

    let counts = [
        ("recv plus send, lowest decile", lowest_decile(&calls)),
        (
            "recvfrom plus sendto, one group, lowest decile",
            lowest_decile(&one_group),
        ),
        (
            "recvfrom plus sendto, 1,000 groups, lowest decile",
            lowest_decile(&many_groups),
        ),
        ("passed-through write", hooked.instructions),
    ];
    let mut baseline: Baseline =
        serde_json::from_slice(&fs::read(BASELINE).expect(BASELINE)).expect(BASELINE);
    let recorded = baseline.entry(std::env::consts::ARCH.into()).or_default();
    if plan.record {
        *recorded = counts.map(|(path, count)| (path.into(), count)).into();
    }
    for (path, count) in counts {
        match recorded.get(path) {
            Some(&before) => figures.push(
                Figure::new(path, "instructions", &[count])
                    .beside("recorded", &[before])
                    .target(AtMost(1.05))
                    .binding(),
            ),
            None => {
                eprintln!("No count is recorded for `{path}` on this architecture: use --record.")
            }
        }
    }
    if plan.record {
        fs::write(
            BASELINE,
            serde_json::to_string_pretty(&baseline).expect("JSON") + "\n",
        )
        .expect(BASELINE);
    }
    figures
}

/// A tick of the clock adds a few percent to a call, and load decides how many calls meet one.
fn lowest_decile(calls: &[Cost]) -> f64 {
    let instructions: Vec<_> = (calls.iter().map(|it| it.instructions - it.periodic)).collect();
    quantile(&instructions, 0.1)
}

/// `words` are a probe's name and its arguments.
fn profile(plan: &Plan, backend: Backend, words: &str) -> Vec<Cost> {
    let (net, words) = (multicast_pair(backend), Vec::from_iter(words.split(' ')));
    let probe = words[0];
    let (program, path) = (
        this_program(),
        plan.keep
            .join(format!("callgrind.{}.{backend}", words.join("-"))),
    );
    let mut valgrind = plan.command(&net.client, backend, Core::Client, "valgrind");
    callgrind::options(
        for_latency(&mut valgrind),
        &format!("measured_{}", probe.replace('-', "_")),
        &path,
    )
    .arg(&program)
    .arg("probe")
    .args(&words);
    if probe.ends_with("exchange") {
        valgrind.arg(net.server.netns_path());
    }
    run(&mut valgrind).success();
    match probe {
        "exchange" => assert_carried(backend, &net.client, 1),
        "udp-exchange" => super::udp::assert_carried(backend, &net.client),
        _ => {}
    }
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    callgrind::parse(&fs::read_to_string(path).expect("a profile"), &name)
}

/// The median call, which leaves out the few that met the service thread.
fn typical(calls: &[Cost]) -> Cost {
    let middle = |of: fn(&Cost) -> f64| median(&calls.iter().map(of).collect::<Vec<_>>());
    Cost {
        instructions: middle(|cost| cost.instructions),
        periodic: middle(|cost| cost.periodic),
        locked: middle(|cost| cost.locked),
        system_calls: middle(|cost| cost.system_calls),
        allocations: middle(|cost| cost.allocations),
    }
}
