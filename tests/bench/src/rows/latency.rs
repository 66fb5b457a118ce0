//! Connects and round trips, under the latency profile.

use std::process::Command;

use serde_json::Value;
use warmwire_harness::{Backend, Process, library, run};

use crate::figure::Target::{AtMost, AtMostMore};
use crate::figure::{Figure, Rounds};
use crate::plan::{
    Core, PORT, Plan, SERVER, assert_carried, for_latency, label, number_after, numbers, pair,
};

pub fn connect(plan: &Plan) -> Vec<Figure> {
    let report = warmwire_bench(plan, "connect");
    let rows = report["connect"].as_array().expect("a list");
    let (kernel, mut figures) = (&rows[0], Vec::new());
    for row in &rows[1..] {
        let name = row["name"]
            .as_str()
            .expect("a name")
            .trim_start_matches("warmwire ");
        let figure = |what: &str, unit, pointer| {
            Figure::new(format!("{name}: {what}"), unit, &rounds(row, pointer))
                .beside("kernel", &rounds(kernel, pointer))
        };
        let (warm, packet) = (row["cold"] == false, row["backend"] == "packet");
        figures
            .push(figure("first connect", "us", "/each_us/0").target(warm.then_some(AtMost(0.5))));
        figures
            .push(figure("later connects", "us", "/later_us").target(warm.then_some(AtMost(0.4))));
        if warm {
            figures.push(
                figure("start-up", "ms", "/start_up_ms").target(packet.then_some(AtMostMore(50.0))),
            );
            figures.push(
                figure("memory", "MiB", "/resident_mib").target(packet.then_some(AtMostMore(32.0))),
            );
        }
    }
    figures
}

/// One quantity of a contender in the command's report.
pub(super) fn rounds(row: &Value, pointer: &str) -> Rounds {
    let rounds = row.pointer(&format!("{pointer}/rounds")).expect(pointer);
    serde_json::from_value(rounds.clone()).expect("numbers")
}

/// Runs one workload of the command, which also draws it.
pub(super) fn warmwire_bench(plan: &Plan, workload: &str) -> Value {
    let backends: Vec<_> = plan.backends().iter().map(Backend::to_string).collect();
    let mut command = Command::new(library("warmwire"));
    command
        .args([
            "bench",
            workload,
            "--json",
            "--backend",
            &backends.join(","),
        ])
        .args(["--rounds", &plan.rounds.to_string(), "--svg"])
        .arg(plan.keep.join(format!("{workload}.svg")))
        .envs(plan.variables.iter().cloned());
    serde_json::from_str(&run(&mut command).success().stdout).expect("JSON")
}

#[derive(Clone, Copy)]
enum Contender {
    Blocking(Backend),
    SpinningKernel,
    BareRing(Backend),
}

pub fn round_trip(plan: &Plan) -> Vec<Figure> {
    if !plan.quick {
        // Only for the plot of the distribution.
        warmwire_bench(plan, "round-trip");
    }
    let mut figures = Vec::new();
    for backend in plan.backends() {
        let contenders = [
            Contender::Blocking(Backend::Kernel),
            Contender::SpinningKernel,
            Contender::BareRing(backend),
            Contender::Blocking(backend),
        ];
        let [
            [blocking, _],
            [spinning, spinning_p99],
            [ring, _],
            [median, p99],
        ] = plan.alternate(contenders, |contender| match contender {
            Contender::Blocking(backend) => sockperf(plan, backend, &[]),
            Contender::SpinningKernel => sockperf(plan, Backend::Kernel, &["--nonblocked"]),
            Contender::BareRing(backend) => bare_ring(plan, backend, "tcp"),
        });
        let figure = |what, rounds| {
            Figure::new(
                format!("{}: sockperf round trip, {what}", label(backend)),
                "us",
                rounds,
            )
        };
        let of_blocking = if backend == Backend::Xdp { 0.4 } else { 0.5 };
        figures.extend([
            figure("median", &median)
                .beside("kernel", &blocking)
                .target(AtMost(of_blocking)),
            figure("median", &median)
                .beside("spinning kernel", &spinning)
                .target(AtMost(0.6)),
            figure("p99", &p99)
                .beside("spinning kernel", &spinning_p99)
                .target(AtMost(0.6)),
            figure("median", &median)
                .beside("bare ring", &ring)
                .target(AtMost(1.25)),
        ]);
    }
    figures
}

pub(super) fn sockperf(plan: &Plan, backend: Backend, options: &[&str]) -> [f64; 2] {
    let net = pair(backend);
    let sockperf = |host, core, mode| {
        let mut command = plan.command(host, backend, core, "sockperf");
        for_latency(&mut command)
            .args([mode, "--tcp", "-i", SERVER, "-p", &PORT.to_string()])
            .args(options);
        command
    };
    let _server = net
        .server
        .serve(&mut sockperf(&net.server, Core::Server, "server"), PORT);
    let mut client = sockperf(&net.client, Core::Client, "ping-pong");
    let output = run(client.args(["-m", "64", "--full-rtt", "-t", "1"]))
        .success()
        .stdout;
    assert_carried(backend, &net.client, 1);
    assert_carried(backend, &net.server, 1);
    ["percentile 50.000 =", "percentile 99.000 ="].map(|marker| number_after(&output, marker))
}

/// The floor: the same frames with no protocol behind them. `traffic` is `tcp`, `udp` or `multicast`.
pub fn bare_ring(plan: &Plan, backend: Backend, traffic: &str) -> [f64; 2] {
    let net = backend.pair();
    let end = |host: &warmwire_harness::Host, core, role| {
        let mut command = plan.probe(
            host,
            Backend::Kernel,
            core,
            &format!("ring {backend} {traffic} {role}"),
        );
        if backend == Backend::Verbs {
            command.arg(library("libsoftverbs.so"));
        }
        command
    };
    for (host, number) in [(&net.client, 1), (&net.server, 2)] {
        // As under the library, the kernel drops its copy before its IP layer.
        host.sh(&format!(
            "ip link set eth0 address 02:00:00:00:00:0{number}
             nft 'add table netdev floor
                  add chain netdev floor silence {{ type filter hook ingress device eth0 priority 0; }}
                  add rule netdev floor silence meta l4proto {{ tcp, udp }} meta pkttype host drop'"
        ));
    }
    let mut server = Process::spawn(&mut end(&net.server, Core::Server, "answer"));
    server.wait_for_output("ready");
    numbers(&mut end(&net.client, Core::Client, "ask"))
}

pub fn silence(plan: &Plan) -> Vec<Figure> {
    let [[kernel], [ours]] = plan.alternate(plan.duel(), |backend| {
        let net = pair(backend);
        let mut server = plan.probe(&net.server, backend, Core::Server, "echo-threads");
        let _server = net.server.serve(for_latency(&mut server), PORT);
        let median = numbers(for_latency(&mut plan.probe(
            &net.client,
            backend,
            Core::Client,
            "after-silence 5",
        )));
        assert_carried(backend, &net.client, 0);
        assert_carried(backend, &net.server, 0);
        median
    });
    vec![
        Figure::new(plan.name("round trip after 0.5 s of silence"), "us", &ours)
            .beside("kernel", &kernel)
            .target(AtMost(0.5)),
    ]
}
