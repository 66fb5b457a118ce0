//! What idle preloaded processes cost a program that has nothing to do with them.

use warmwire_harness::{Backend, Host, Process, SERVER_V4};

use super::bulk;
use crate::figure::Figure;
use crate::figure::Target::{AtLeast, AtMostMore};
use crate::plan::{Core, PORT, Plan, pair};
use crate::usage::proportional_kib;

#[derive(Clone, Copy)]
enum Company {
    /// So many servers, each with its own keeper.
    Unrelated(u16),
    /// One server with so many forked workers.
    Workers(u16),
}

pub fn bulk_rate(plan: &Plan) -> Vec<Figure> {
    use Company::{Unrelated, Workers};
    let companies = [Unrelated(0), Unrelated(1), Unrelated(30), Workers(30)];
    let [[alone], [one], [thirty], [workers]] = plan.alternate(companies, |company| {
        let net = pair(plan.backend());
        for host in [&net.client, &net.server] {
            host.sh("ip link set eth0 gso_max_segs 1; ethtool -K eth0 tso off gso off gro off");
        }
        let _idle = gather(plan, plan.backend(), &net.server, company);
        bulk::alone(plan, Backend::Kernel, &net.client, &net.server, SERVER_V4)
    });
    let figure = |company: &str, rate: &[f64], least| {
        let name = format!("plain iperf3 in 1,500-byte frames beside {company}");
        Figure::new(plan.name(&name), "Gbit/s", rate)
            .beside("alone", &alone)
            .target(AtLeast(least))
    };
    vec![
        figure("1 idle process", &one, 0.85),
        figure("30 idle processes", &thirty, 0.75),
        figure("30 idle workers", &workers, 0.75),
    ]
}

pub fn memory(plan: &Plan) -> Vec<Figure> {
    const SERVERS: u16 = 16;
    let [[without], [with]] = plan.alternate(plan.duel(), |backend| {
        let net = pair(backend);
        let _idle = gather(plan, backend, &net.server, Company::Unrelated(SERVERS));
        let all = net.server.processes().into_iter().map(proportional_kib);
        [all.sum::<f64>() / 1024.0 / f64::from(SERVERS)]
    });
    vec![
        Figure::new(plan.name("an idle server with its keeper"), "MiB", &with)
            .beside("without", &without)
            .target(AtMostMore(4.0)),
    ]
}

/// Returns once each process waits for clients on a ring.
fn gather(plan: &Plan, backend: Backend, host: &Host, company: Company) -> Vec<Process> {
    let (servers, workers) = match company {
        Company::Unrelated(servers) => (servers, 0),
        Company::Workers(workers) => (1, workers),
    };
    let start = |n| {
        let words = format!("idle-server {} {workers}", PORT + 1000 + n);
        let mut server = Process::spawn(&mut plan.probe(host, backend, Core::Both, &words));
        server.wait_until("all are ready", |it| {
            it.stdout().lines().count() == usize::from(workers.max(1))
        });
        server
    };
    let all: Vec<_> = (0..servers).map(start).collect();
    if backend == Backend::Packet {
        let rings = host.sh("ss -H0n").lines().count();
        assert_eq!(rings, usize::from(servers + workers), "not all have a ring");
    }
    all
}
