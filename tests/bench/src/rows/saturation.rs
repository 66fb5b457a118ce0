//! Only the server is preloaded, and it has more requests than it can serve.
//!
//! One core of kernel clients cannot saturate a whole core of server. So the server gets a quarter of
//! one, beside a hog, and enough clients to fill each of its time slices.

use rustix::process::{Pid, setpriority_process};
use warmwire_harness::{Backend, Pair, Process};

use super::servers::{load_redis, per_cpu, run_wrk, site, start_nginx, start_redis};
use crate::figure::Figure;
use crate::figure::Target::AtLeast;
use crate::plan::{Core, Plan, assert_carried, pair};

const CLIENTS: u64 = 900;
/// The scheduler gives it a third of the hog's weight.
const NICENESS: i32 = 5;

pub fn servers(plan: &Plan) -> Vec<Figure> {
    let (site, requests) = (site(), 100_000 * plan.seconds());
    let nginx = |net: &Pair, backend| start_nginx(plan, &net.server, backend, Core::Server, &site);
    let wrk = |net: &Pair, connection| {
        per_cpu(net, || {
            run_wrk(plan, net, Backend::Kernel, CLIENTS, connection)
        })
    };
    vec![
        compare(
            plan,
            "Redis GET",
            |net, backend| start_redis(plan, net, backend),
            |net| load_redis(plan, net, Backend::Kernel, CLIENTS, requests),
        ),
        compare(plan, "nginx, kept alive", nginx, |net| {
            wrk(net, "keep-alive")
        }),
        compare(plan, "nginx, not kept alive", nginx, |net| {
            wrk(net, "close")
        }),
    ]
}

fn compare(
    plan: &Plan,
    name: &str,
    start: impl Fn(&Pair, Backend) -> Process,
    load: impl Fn(&Pair) -> [f64; 2],
) -> Figure {
    let [[_, kernel], [_, ours]] = plan.alternate(plan.duel(), |backend| {
        let net = pair(backend);
        let server = start(&net, backend);
        setpriority_process(Pid::from_raw(server.id() as i32), NICENESS).expect("a lower priority");
        // In the clients' host, so that its time does not count as the server's.
        let _hog = plan.hog(&net.client, Core::Server);
        let values = load(&net);
        assert_carried(backend, &net.server, 2 * CLIENTS);
        values
    });
    let name = plan.name(&format!("{name}, only the server preloaded, saturated"));
    (Figure::new(name, "k/CPU s", &ours).beside("kernel", &kernel)).target(AtLeast(1.2))
}
