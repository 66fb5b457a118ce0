//! Both ends on one host, without privileges, beside the kernel's loopback.

use std::fs;
use std::process::Command;

use warmwire_harness::{Backend, Host, Process, preload_unprivileged, run, wait_until};

use super::bulk::rate;
use super::servers::{parse_wrk, site};
use crate::figure::Figure;
use crate::figure::Target::{self, AtLeast, AtMost};
use crate::plan::{Core, PORT, Plan, SERVER, number_after, this_program};

/// Which of the two programs have the library.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Preloaded {
    Neither,
    Server,
    Both,
}

/// One turn's host.
struct Scene<'a> {
    plan: &'a Plan,
    host: Host,
    preloaded: Preloaded,
    /// The client's and the server's.
    cores: [Core; 2],
}

const APART: [Core; 2] = [Core::Client, Core::Server];

impl<'a> Scene<'a> {
    fn new(plan: &'a Plan, preloaded: Preloaded, cores: [Core; 2]) -> Self {
        let host = Host::new();
        host.sh(&format!(
            "ip address add {SERVER}/32 dev lo
            ip route replace local {SERVER} dev lo table local src {SERVER} congctl cubic"
        ));
        Self {
            plan,
            host,
            preloaded,
            cores,
        }
    }

    fn command(&self, is_server: bool, program: &str, words: &str) -> Command {
        let core = self.cores[usize::from(is_server)];
        let mut command = self
            .plan
            .command(&self.host, Backend::Kernel, core, program);
        if self.preloaded == Preloaded::Both || (is_server && self.preloaded == Preloaded::Server) {
            preload_unprivileged(&mut command);
        }
        command.args(words.split_whitespace());
        command
    }

    fn serve(&self, program: &str, words: &str, port: u16) -> Process {
        self.host
            .serve(&mut self.command(true, program, words), port)
    }

    fn ask(&self, program: &str, words: &str) -> String {
        run(&mut self.command(false, program, words))
            .success()
            .stdout
    }

    /// Refuses a figure unless shared memory carried the work just when both ends had the library.
    /// The kernel needs at least one segment for each of the `messages`.
    fn assert_carried(&self, messages: f64) {
        let segments = self.host.tcp_counters().out_segs as f64;
        assert!(
            (segments < messages / 4.0) == (self.preloaded == Preloaded::Both),
            "the kernel sent {segments} segments for {messages} messages"
        );
    }
}

fn compare(
    plan: &Plan,
    (name, unit, target): (&str, &'static str, Target),
    (preloaded, cores): (Preloaded, [Core; 2]),
    turn: impl Fn(&Scene) -> f64,
) -> Figure {
    let [[kernel], [ours]] = plan.alternate([Preloaded::Neither, preloaded], |preloaded| {
        [turn(&Scene::new(plan, preloaded, cores))]
    });
    (Figure::new(format!("same host: {name}"), unit, &ours).beside("loopback", &kernel))
        .target(target)
}

/// Gives sockperf's report for each pair.
fn ping_pong(scene: &Scene, pairs: u16) -> Vec<String> {
    let ports = PORT..PORT + pairs;
    let serve = |port| {
        scene.serve(
            "sockperf",
            &format!("server --tcp -i {SERVER} -p {port}"),
            port,
        )
    };
    let _servers: Vec<_> = ports.clone().map(serve).collect();
    // It sizes its tables by the rate, and ends if that is exceeded. Filling them takes a core.
    let terms = format!(
        "-m 64 --full-rtt -t 1 --mps {}",
        3_000_000 / u32::from(pairs)
    );
    let start = |port| {
        let words = format!("ping-pong --tcp -i {SERVER} -p {port} {terms}");
        Process::spawn(&mut scene.command(false, "sockperf", &words))
    };
    let clients: Vec<_> = ports.map(start).collect();
    let reports: Vec<_> = clients
        .into_iter()
        .map(|it| it.wait().success().stdout)
        .collect();
    scene.assert_carried(
        reports
            .iter()
            .map(|it| number_after(&it.replace(';', " "), "SentMessages="))
            .sum(),
    );
    reports
}

/// Thousands of round trips a second, in all.
fn ping_pong_rate(scene: &Scene, pairs: u16) -> f64 {
    let rate = |report: &String| {
        let valid = report
            .split_once("[Valid Duration]")
            .expect("a report")
            .1
            .replace(';', " ");
        number_after(&valid, "SentMessages=") / number_after(&valid, "RunTime=") / 1e3
    };
    ping_pong(scene, pairs).iter().map(rate).sum()
}

pub fn round_trip(plan: &Plan) -> Vec<Figure> {
    let terms = ("sockperf round trip", "us", AtMost(0.05));
    vec![compare(plan, terms, (Preloaded::Both, APART), |scene| {
        number_after(&ping_pong(scene, 1)[0], "percentile 50.000 =")
    })]
}

/// Thousands of requests a second.
fn redis_rate(scene: &Scene) -> f64 {
    let mut server = scene.command(
        true,
        "redis-server",
        &format!("--port {PORT} --protected-mode no --save"),
    );
    let _server = scene.host.serve(server.arg(""), PORT);
    let benchmark = |test, requests: u64| {
        let words = format!("-h {SERVER} -p {PORT} -c 50 --csv -t {test} -n {requests}");
        scene
            .ask("redis-benchmark", &words)
            .replace(['"', ','], " ")
    };
    benchmark("set", 100);
    // A short trial sets the length, since a busy machine may be fifty times slower.
    let get = |requests| number_after(&benchmark("get", requests), "GET");
    let requests = (get(20_000) * f64::from(scene.plan.seconds())).max(100_000.0);
    let rate = get(requests as u64) / 1e3;
    scene.assert_carried(requests);
    rate
}

pub fn redis(plan: &Plan) -> Vec<Figure> {
    let terms = ("Redis GET", "k/s", AtLeast(8.0));
    vec![compare(plan, terms, (Preloaded::Both, APART), redis_rate)]
}

/// Thousands of requests a second.
fn nginx_rate(scene: &Scene, connection: &str) -> f64 {
    let site = site();
    let words = format!("-e stderr -c nginx.conf -p {}", site.path().display());
    let _server = scene.serve("nginx", &words, PORT);
    let seconds = scene.plan.seconds();
    let words = format!("-t1 -c50 -d{seconds}s http://{SERVER}:{PORT}/index.html -H");
    let mut wrk = scene.command(false, "wrk", &words);
    let load = parse_wrk(
        &run(wrk.arg(format!("Connection: {connection}")))
            .success()
            .stdout,
    );
    if connection != "close" {
        scene.assert_carried(load.requests);
    }
    load.per_second / 1e3
}

pub fn nginx(plan: &Plan) -> Vec<Figure> {
    let terms = ("nginx, kept alive", "k/s", AtLeast(4.0));
    vec![compare(plan, terms, (Preloaded::Both, APART), |it| {
        nginx_rate(it, "keep-alive")
    })]
}

pub fn iperf3(plan: &Plan) -> Vec<Figure> {
    let terms = ("iperf3, one stream", "Gbit/s", AtLeast(1.5));
    vec![compare(plan, terms, (Preloaded::Both, APART), |scene| {
        let _server = scene.serve("iperf3", &format!("-s -p {PORT}"), PORT);
        let words = format!("--json -c {SERVER} -p {PORT} -t {}", plan.seconds());
        let rate = rate(Process::spawn(&mut scene.command(false, "iperf3", &words)));
        scene.assert_carried(rate * 1e9 / 8.0 * f64::from(plan.seconds()) / 65536.0);
        rate
    })]
}

pub fn crowded(plan: &Plan) -> Vec<Figure> {
    let terms = |name| (name, "k/s", AtLeast(1.0));
    let (one_core, two_cores) = (
        (Preloaded::Both, [Core::Client; 2]),
        (Preloaded::Both, [Core::Both; 2]),
    );
    vec![
        compare(plan, terms("sockperf on one core"), one_core, |it| {
            ping_pong_rate(it, 1)
        }),
        compare(plan, terms("Redis GET on one core"), one_core, redis_rate),
        compare(
            plan,
            terms("eight sockperf pairs on two cores"),
            two_cores,
            |it| ping_pong_rate(it, 8),
        ),
    ]
}

pub fn overhead(plan: &Plan) -> Vec<Figure> {
    let terms = |name| (name, "k/s", AtLeast(0.95));
    let (both, server) = ((Preloaded::Both, APART), (Preloaded::Server, APART));
    vec![
        compare(
            plan,
            terms("nginx, a connection for each request"),
            both,
            |it| nginx_rate(it, "close"),
        ),
        compare(
            plan,
            terms("nginx, only the server preloaded"),
            server,
            |it| nginx_rate(it, "keep-alive"),
        ),
        compare(
            plan,
            terms("sockperf, only the server preloaded"),
            server,
            |it| ping_pong_rate(it, 1),
        ),
    ]
}

/// What both ends use for a connection that was busy and is idle, beyond the same on the kernel:
/// their proportional sets, which count shared pages once, and their page tables.
pub fn memory(plan: &Plan) -> Vec<Figure> {
    const CONNECTIONS: u32 = 200;
    let [[kernel], [ours]] = plan.alternate([Preloaded::Neither, Preloaded::Both], |preloaded| {
        let (scene, probe) = (Scene::new(plan, preloaded, APART), this_program());
        let probe = probe.to_str().expect("a plain path");
        let server = scene.serve(probe, "probe echo", PORT);
        let words = format!("probe once-busy {CONNECTIONS}");
        let mut client = Process::spawn(&mut scene.command(false, probe, &words));
        let mut kib = |stage: &str| {
            client.wait_for_output(stage);
            let ends = [server.id(), client.id()];
            let read =
                |file| ends.map(|id| fs::read_to_string(format!("/proc/{id}/{file}")).expect(file));
            let sum = |file, field| {
                read(file)
                    .iter()
                    .map(|it| number_after(it, field))
                    .sum::<f64>()
            };
            let mut last = f64::MAX;
            wait_until("the rings are trimmed", || {
                std::thread::sleep(std::time::Duration::from_millis(200));
                let now = sum("smaps_rollup", "\nPss:") + sum("status", "VmPTE:");
                std::mem::replace(&mut last, now) <= now
            });
            std::io::Write::write_all(client.stdin(), b"\n").expect("the probe lives");
            last
        };
        let (before, after) = (kib("few"), kib("many"));
        scene.assert_carried(f64::from(CONNECTIONS) * 300.0);
        [(after - before) / f64::from(CONNECTIONS)]
    });
    let extra: Vec<_> = ours
        .iter()
        .zip(kernel)
        .map(|(ours, kernel)| ours - kernel)
        .collect();
    vec![
        Figure::new("same host: an idle connection, both ends", "KiB", &extra).target(AtMost(16.0)),
    ]
}
