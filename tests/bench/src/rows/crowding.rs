//! More busy threads or processes than there are cores.

use warmwire_harness::Process;

use crate::figure::Figure;
use crate::figure::Target::{AtLeast, AtMost};
use crate::plan::{Core, PORT, Plan, assert_carried, number_after, numbers, pair};

const THREADS: u64 = 8;
/// Half of them are clients.
const PROCESSES: u16 = 30;

pub fn threads(plan: &Plan) -> Vec<Figure> {
    let names = [
        "8 threads at each end on two cores",
        "8 threads at each end, p99",
    ];
    busy_threads(plan, names, false)
}

pub fn threads_beside_a_hog(plan: &Plan) -> Vec<Figure> {
    let names = [
        "8 threads at each end beside a CPU hog",
        "8 threads at each end beside a CPU hog, p99",
    ];
    busy_threads(plan, names, true)
}

fn busy_threads(plan: &Plan, [name, p99_name]: [&str; 2], has_hog: bool) -> Vec<Figure> {
    let [[kernel_rate, kernel_p99], [rate, p99]] = plan.alternate(plan.duel(), |backend| {
        let net = pair(backend);
        let probe = |host, words: &str| plan.probe(host, backend, Core::Both, words);
        let _server = (net.server).serve(&mut probe(&net.server, "echo-threads"), PORT);
        let _hog = has_hog.then(|| plan.hog(&net.server, Core::Both));
        let words = format!("threads {THREADS} {}", plan.seconds());
        let [rate, p99] = numbers(&mut probe(&net.client, &words));
        assert_carried(backend, &net.client, THREADS);
        assert_carried(backend, &net.server, THREADS);
        [rate / 1e3, p99]
    });
    vec![
        Figure::new(plan.name(name), "k/s", &rate)
            .beside("kernel", &kernel_rate)
            .target(AtLeast(1.0)),
        Figure::new(plan.name(p99_name), "us", &p99)
            .beside("kernel", &kernel_p99)
            .target(AtMost(2.0)),
    ]
}

/// Each client has a server of its own, and all start together.
pub fn processes(plan: &Plan) -> Vec<Figure> {
    let [[kernel], [ours]] = plan.alternate(plan.duel(), |backend| {
        let net = pair(backend);
        let probe = |host, words: String| plan.probe(host, backend, Core::Both, &words);
        let ports = PORT..PORT + PROCESSES / 2;
        let serve = |port| {
            (net.server).serve(
                &mut probe(&net.server, format!("echo-threads {port}")),
                port,
            )
        };
        let _servers: Vec<_> = ports.clone().map(serve).collect();
        let call = |port| {
            let words = format!("ping-pong {port} {}", plan.seconds());
            let mut client = Process::spawn(&mut probe(&net.client, words));
            client.wait_for_output("connected");
            client
        };
        let mut clients: Vec<_> = ports.map(call).collect();
        for client in &mut clients {
            std::io::Write::write_all(client.stdin(), b"\n").expect("the client waits");
        }
        let rate = |client: Process| number_after(&client.wait().success().stdout, "rate");
        let total: f64 = clients.into_iter().map(rate).sum();
        assert_carried(backend, &net.client, PROCESSES.into());
        assert_carried(backend, &net.server, PROCESSES.into());
        [total / 1e3]
    });
    let name = plan.name(&format!("{PROCESSES} busy processes on two cores"));
    vec![
        Figure::new(name, "k/s", &ours)
            .beside("kernel", &kernel)
            .target(AtLeast(1.0)),
    ]
}
