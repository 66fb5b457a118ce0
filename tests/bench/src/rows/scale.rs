//! Many connections, routes and threads.

use std::io::Write;
use std::process::Command;
use std::time::Instant;

use warmwire_harness::{Backend, Pair, Process, Routed, library, run};

use crate::figure::Figure;
use crate::figure::Target::{AtLeast, AtMost};
use crate::plan::{
    Core, PORT, Plan, assert_carried, for_latency, number_after, numbers, pair, routed,
};
use crate::usage::resident_kib;

pub fn start_echo(plan: &Plan, net: &Pair, backend: Backend) -> Process {
    net.server.serve(
        &mut plan.probe(&net.server, backend, Core::Server, "echo"),
        PORT,
    )
}

pub fn idle_connections(plan: &Plan) -> Vec<Figure> {
    const IDLE: u32 = 14_950;
    let [[alone, _], [crowded, kib]] = plan.alternate([0, IDLE], |idle| {
        let (backend, net) = (plan.backend(), pair(plan.backend()));
        let server = start_echo(plan, &net, backend);
        let words = format!("crowd {idle} 50 {}", plan.seconds());
        let mut client =
            Process::spawn(&mut plan.probe(&net.client, backend, Core::Client, &words));
        let mut memory_at = |stage| {
            client.wait_for_output(stage);
            let kib = [client.id(), server.id()].map(resident_kib);
            writeln!(client.stdin()).expect("the probe waits");
            kib
        };
        let (before, after) = (memory_at("empty"), memory_at("full"));
        client.wait_for_output("rate");
        assert_carried(backend, &net.client, 0);
        assert_carried(backend, &net.server, 0);
        let growth = f64::max(after[0] - before[0], after[1] - before[1]);
        [
            number_after(&client.stdout(), "rate") / 1e3,
            growth / f64::from(idle.max(1)),
        ]
    });
    vec![
        Figure::new(
            plan.name("50 busy connections among 15,000"),
            "k/s",
            &crowded,
        )
        .beside("50 alone", &alone)
        .target(AtLeast(0.9)),
        Figure::new(
            plan.name("an idle connection, at the larger end"),
            "KiB",
            &kib,
        )
        .target(AtMost(2.0)),
    ]
}

pub fn stat(plan: &Plan) -> Vec<Figure> {
    let net = pair(plan.backend());
    let _server = start_echo(plan, &net, plan.backend());
    let mut client = Process::spawn(&mut plan.probe(
        &net.client,
        plan.backend(),
        Core::Client,
        "crowd 0 10000 0",
    ));
    client.wait_for_output("empty");
    let [[time]] = plan.alternate([()], |()| {
        let start = Instant::now();
        let table = run(Command::new(library("warmwire")).args(["stat", &client.id().to_string()]))
            .success()
            .stdout;
        let time = start.elapsed().as_secs_f64() * 1e3;
        assert!(
            table.contains("10000 of 10000 TCP sockets"),
            "some are missing"
        );
        [time]
    });
    vec![
        Figure::new(
            plan.name("warmwire stat on 10,000 connections"),
            "ms",
            &time,
        )
        .target(AtMost(200.0)),
    ]
}

pub fn epoll(plan: &Plan) -> Vec<Figure> {
    let [[few], [many]] = plan.alternate([10, 10_000], |idle| {
        let (backend, net) = (plan.backend(), pair(plan.backend()));
        let _server = start_echo(plan, &net, backend);
        let nanos = numbers(&mut plan.probe(
            &net.client,
            backend,
            Core::Client,
            &format!("epoll-wait {idle}"),
        ));
        assert_carried(backend, &net.client, idle);
        nanos
    });
    vec![
        Figure::new(
            plan.name("epoll_wait with 10,000 idle sockets"),
            "ns",
            &many,
        )
        .beside("with 10", &few)
        .target(AtMost(1.1)),
    ]
}

pub fn routes(plan: &Plan) -> Vec<Figure> {
    let [[one], [many]] = plan.alternate([0, 10_000], |routes| {
        let (backend, net) = (plan.backend(), routed(plan.backend()));
        // The documentation ranges have room for so many prefixes only in IPv6.
        net.client.sh(&format!(
            "seq {routes} | awk '{{ printf \"route add 2001:db8:1:%x::/64 via 2001:db8::fe\\n\", $1 }}' | ip -batch -"
        ));
        let mut server = plan.probe(&net.server, backend, Core::Server, "echo");
        let _server = net.server.serve(for_latency(&mut server), PORT);
        let words = format!("connects {} 2000", Routed::SERVER_V6);
        let median = numbers(for_latency(&mut plan.probe(&net.client, backend, Core::Client, &words)));
        assert_carried(backend, &net.client, 2000);
        median
    });
    vec![
        Figure::new(plan.name("connect with 10,000 IPv6 routes"), "us", &many)
            .beside("with one", &one)
            .target(AtMost(1.1)),
    ]
}

/// The peer is the kernel, and mostly asleep, so that each sender has a core.
pub fn lanes(plan: &Plan) -> Vec<Figure> {
    let [[one], [shared], [own]] =
        plan.alternate([(1, "1"), (2, "1"), (2, "2")], |(threads, lanes)| {
            let (backend, net) = (plan.backend(), pair(plan.backend()));
            let mut server = plan.probe(&net.server, Backend::Kernel, Core::Both, "sink");
            let _server = net.server.serve(&mut server, PORT);
            let words = format!("senders {threads} {}", plan.seconds());
            let mut client = plan.probe(&net.client, backend, Core::Both, &words);
            let [rate] = numbers(client.env("WARMWIRE_LANES", lanes));
            assert_carried(backend, &net.client, threads);
            [rate / 1e3]
        });
    [("one lane", shared), ("a lane each", own)]
        .map(|(lanes, rate)| {
            Figure::new(
                plan.name(&format!("2 sending threads, {lanes}")),
                "k/s",
                &rate,
            )
            .beside("one thread", &one)
        })
        .into()
}
