//! Connects on a busy host, from the program's own port, and through the kernel.

use std::io::Write;

use warmwire_harness::{Backend, Pair, Process};

use crate::figure::Figure;
use crate::figure::Target::AtMost;
use crate::plan::{Core, PORT, Plan, SERVER, for_latency, numbers, pair};

const CONNECTS: u64 = 2000;

fn start_echo(plan: &Plan, net: &Pair) -> Process {
    let mut server = plan.probe(&net.server, plan.backend(), Core::Server, "echo");
    net.server.serve(for_latency(&mut server), PORT)
}

/// Gives the times of an offloaded `connect` and of its `bind`.
fn dial(plan: &Plan, net: &Pair, count: u64, source: &str) -> [f64; 2] {
    let words = format!("dial {SERVER} {count} {source}");
    let mut client = plan.probe(&net.client, plan.backend(), Core::Client, &words);
    let before = net.client.tcp_counters();
    let times = numbers(for_latency(&mut client));
    let counters = net.client.tcp_counters() - before;
    assert!(counters.is_offloaded(), "not offloaded: {counters:?}");
    times
}

pub fn time_wait(plan: &Plan) -> Vec<Figure> {
    let [[idle, _], [busy, _]] = plan.alternate([0, 20_000], |sockets| {
        let net = pair(plan.backend());
        let _server = start_echo(plan, &net);
        if sockets > 0 {
            let words = format!("dial {SERVER} {sockets} any");
            numbers::<2>(&mut plan.probe(&net.client, Backend::Kernel, Core::Client, &words));
            let left = net.client.sh("ss -Htn state time-wait | wc -l");
            assert_eq!(left.trim(), sockets.to_string(), "see tcp_max_tw_buckets");
        }
        dial(plan, &net, CONNECTS, "any")
    });
    vec![
        Figure::new(plan.name("connect beside 20,000 in TIME_WAIT"), "us", &busy)
            .beside("idle host", &idle)
            .target(AtMost(1.2)),
    ]
}

pub fn fixed_port(plan: &Plan) -> Vec<Figure> {
    let contenders = [(CONNECTS, "any"), (CONNECTS, "fixed"), (200, "fresh")];
    let [[any, _], [fixed, rebind], [fresh, bind]] =
        plan.alternate(contenders, |(count, source)| {
            let net = pair(plan.backend());
            let _server = start_echo(plan, &net);
            dial(plan, &net, count, source)
        });
    let [[kernel_bind, kernel_both], [server_bind, both]] =
        plan.alternate(plan.duel(), |backend| {
            let net = pair(backend);
            numbers(&mut plan.probe(&net.server, backend, Core::Server, "listens 30"))
        });
    let connect = |name, rounds| {
        (Figure::new(plan.name(name), "us", rounds).beside("any port", &any)).target(AtMost(1.2))
    };
    let call =
        |name, rounds, kernel| Figure::new(plan.name(name), "us", rounds).beside("kernel", kernel);
    vec![
        connect("connect from a fixed port", &fixed),
        connect("connect from a newly bound port", &fresh),
        call("bind to that fixed port again", &rebind, &kernel_bind),
        call("bind to a new port", &bind, &kernel_bind),
        call("a server's bind", &server_bind, &kernel_bind),
        call("a server's bind and listen", &both, &kernel_both),
    ]
}

/// Why the kernel must make a connection.
#[derive(Clone, Copy)]
enum Cause {
    Loopback,
    RuleFile,
}

pub fn kernel_connect(plan: &Plan) -> Vec<Figure> {
    let causes = [
        (Cause::Loopback, "connect to loopback"),
        (Cause::RuleFile, "connect that the rule file leaves alone"),
    ];
    let figure = |(cause, name)| {
        let [[kernel], [ours]] =
            plan.alternate(plan.duel(), |backend| by_kernel(plan, backend, cause));
        (Figure::new(plan.name(name), "us", &ours).beside("without", &kernel)).target(AtMost(1.15))
    };
    causes.map(figure).into()
}

fn by_kernel(plan: &Plan, backend: Backend, cause: Cause) -> [f64; 1] {
    let net = pair(plan.backend());
    let (host, address) = match cause {
        Cause::Loopback => (&net.client, "127.0.0.1"),
        Cause::RuleFile => (&net.server, SERVER),
    };
    let _server = host.serve(
        &mut plan.probe(host, Backend::Kernel, Core::Server, "echo"),
        PORT,
    );
    let words = format!("dial {address} {CONNECTS} any");
    let mut client = plan.probe(&net.client, backend, Core::Client, &words);
    let mut rules = tempfile::NamedTempFile::new().expect("a temporary file");
    match cause {
        Cause::Loopback => {}
        Cause::RuleFile => {
            writeln!(rules, "use os tcp_client {SERVER}:{PORT}").expect("our file");
            client.env("WARMWIRE_RULES", rules.path());
        }
    }
    let [connect, _] = numbers(&mut client);
    assert_eq!(net.client.tcp_counters().active_opens, CONNECTS);
    [connect]
}
