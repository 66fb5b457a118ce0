//! UDP and multicast, under the latency profile.

use warmwire_harness::{Backend, Host, Process, run};

use super::latency::bare_ring;
use crate::figure::Figure;
use crate::figure::Target::{AtLeast, AtMost};
use crate::plan::{
    Core, GROUP, PORT, Plan, SERVER, for_latency, multicast_pair, number_after, numbers,
};

const BURST: u32 = 10_000;
/// The length of one feed, at the highest rates about half a second.
const FEED: u32 = 100_000;

#[derive(Clone, Copy)]
enum Contender {
    SpinningKernel,
    BareRing,
    Warmwire,
}

pub fn unicast_round_trip(plan: &Plan) -> Vec<Figure> {
    round_trip(plan, "udp", SERVER)
}

pub fn multicast_round_trip(plan: &Plan) -> Vec<Figure> {
    if plan.backend().is_xdp() {
        eprintln!("On xdp the kernel delivers multicast, so there is no ring to measure.");
        return Vec::new();
    }
    round_trip(plan, "multicast", &GROUP.to_string())
}

fn round_trip(plan: &Plan, traffic: &str, address: &str) -> Vec<Figure> {
    let contenders = [
        Contender::SpinningKernel,
        Contender::BareRing,
        Contender::Warmwire,
    ];
    let [[spinning, spinning_p99], [ring, _], [median, p99]] =
        plan.alternate(contenders, |contender| match contender {
            Contender::SpinningKernel => sockperf(plan, Backend::Kernel, address),
            Contender::BareRing => bare_ring(plan, plan.backend(), traffic),
            Contender::Warmwire => sockperf(plan, plan.backend(), address),
        });
    let figure = |what, rounds| {
        Figure::new(
            plan.name(&format!("sockperf {traffic} round trip, {what}")),
            "us",
            rounds,
        )
    };
    vec![
        figure("median", &median)
            .beside("spinning kernel", &spinning)
            .target(AtMost(0.8)),
        figure("median", &median)
            .beside("bare ring", &ring)
            .target(AtMost(1.15)),
        figure("p99", &p99).beside("spinning kernel", &spinning_p99),
    ]
}

fn sockperf(plan: &Plan, backend: Backend, address: &str) -> [f64; 2] {
    let net = multicast_pair(backend);
    let sockperf = |host, core, mode| {
        let mut command = plan.command(host, backend, core, "sockperf");
        for_latency(&mut command)
            .args([mode, "-i", address, "-p", &PORT.to_string()])
            .args((backend == Backend::Kernel).then_some("--nonblocked"));
        command
    };
    let mut server = Process::spawn(&mut sockperf(&net.server, Core::Server, "server"));
    server.wait_for_output("to block on socket");
    let mut client = sockperf(&net.client, Core::Client, "ping-pong");
    let output = run(client.args(["-m", "64", "--full-rtt", "-t", "1"]))
        .success()
        .stdout;
    assert_carried(backend, &net.client);
    assert_carried(backend, &net.server);
    ["percentile 50.000 =", "percentile 99.000 ="].map(|marker| number_after(&output, marker))
}

/// Refuses a figure for which the host's kernel did the work. It may have sent the few datagrams
/// that went before the next hop was known.
#[track_caller]
pub fn assert_carried(backend: Backend, host: &Host) {
    const FEW: u64 = 16;
    let counters = host.udp_counters();
    assert!(
        (counters.total() <= FEW) == (backend != Backend::Kernel),
        "not carried by {backend}: {counters:?}"
    );
}

pub fn feed(plan: &Plan) -> Vec<Figure> {
    let mut kernels_rate = 0.0;
    let [[kernel, _, kernel_kept], [ours, lost, kept]] = plan.alternate(plan.duel(), |backend| {
        let rate = lossless_rate(plan, backend);
        let lost = if backend == Backend::Kernel {
            kernels_rate = rate;
            0.0
        } else {
            f64::from(FEED) - send_feed(plan, backend, FEED, Some(kernels_rate), "").1
        };
        [
            rate / 1e3,
            lost,
            send_feed(plan, backend, BURST, None, "--late").1,
        ]
    });
    let figure = |what, unit, rounds| Figure::new(plan.name(what), unit, rounds);
    vec![
        figure(
            "64-byte feed, lost at the kernel's lossless rate",
            "datagrams",
            &lost,
        )
        .target(AtMost(0.0)),
        // On veth the sender's core runs the receiver's driver too, so it may be the limit.
        figure("64-byte feed, highest lossless rate", "thousand/s", &ours)
            .beside("kernel", &kernel),
        figure("an unread burst of 10,000, kept", "datagrams", &kept)
            .beside("kernel", &kernel_kept)
            .target(AtLeast(1.0)),
    ]
}

/// Begins as fast as the sender can, and slows by a quarter until nothing is lost.
fn lossless_rate(plan: &Plan, backend: Backend) -> f64 {
    let mut limit = None;
    for _ in 0..6 {
        let (rate, received) = send_feed(plan, backend, FEED, limit, "");
        if received == f64::from(FEED) {
            return rate;
        }
        limit = Some(rate * 0.75);
    }
    panic!("{backend} loses datagrams at every rate down to {limit:?} a second");
}

/// From a kernel socket. Gives the rate that it reached, and how many datagrams arrived.
fn send_feed(
    plan: &Plan,
    backend: Backend,
    count: u32,
    rate: Option<f64>,
    options: &str,
) -> (f64, f64) {
    let net = multicast_pair(backend);
    let mut subscriber = plan.probe(
        &net.server,
        backend,
        Core::Server,
        &format!("subscribe {options}"),
    );
    let mut subscriber = Process::spawn(for_latency(&mut subscriber));
    subscriber.wait_for_output("ready");
    let words = format!(
        "publish {count} {}",
        rate.map_or(String::new(), |rate| rate.to_string())
    );
    let [rate] = numbers(&mut plan.probe(&net.client, Backend::Kernel, Core::Client, &words));
    let received = number_after(&subscriber.wait().success().stdout, "ready");
    if !backend.is_xdp() {
        assert_carried(backend, &net.server);
    }
    (rate, received)
}

/// The library may leave such a socket to the kernel, so this asks for no proof of offload.
pub fn resolver(plan: &Plan) -> Vec<Figure> {
    const PROCESSES: usize = 9;
    let [[kernel_first, kernel_later], [first, later]] = plan.alternate(plan.duel(), |backend| {
        let net = multicast_pair(backend);
        let mut server =
            Process::spawn(&mut plan.probe(&net.server, Backend::Kernel, Core::Server, "udp-echo"));
        server.wait_for_output("ready");
        let client = || plan.probe(&net.client, backend, Core::Client, "queries 500");
        let times = [(); PROCESSES].map(|()| numbers::<2>(for_latency(&mut client())));
        [0, 1].map(|which| crate::figure::median(&times.map(|pair| pair[which])))
    });
    let figure = |what, ours, kernel| {
        Figure::new(plan.name(what), "us", ours)
            .beside("kernel", kernel)
            .target(AtMost(1.0))
    };
    vec![
        figure("a resolver's first query", &first, &kernel_first),
        figure(
            "its later queries, each on a new socket",
            &later,
            &kernel_later,
        ),
    ]
}
