//! Finds the functions that the usual calls run, which the linker then puts side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use warmwire_harness::{Backend, Host, Process, library, run};

use super::servers::site;
use crate::callgrind;
use crate::figure::Figure;
use crate::figure::Target::AtLeast;
use crate::plan::{Core, PORT, Plan, SERVER, pair, this_program};

const LIST: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../preload/hot-functions.txt"
);
const HEADING: &str = "# The linker puts these first, in this order. `scripts/bench layout --record` renews the list.\n";

/// What runs outside these, such as warming and `listen`, is left out.
const HOOKS: &str = "socket connect accept accept4 close shutdown setsockopt getsockopt ioctl \
                     recv read recvfrom send write writev sendto sendfile64 \
                     epoll_ctl epoll_wait poll select";

/// A generic function's instances have one name, and the cold ones would spread the hot functions out.
const MOST_NAMESAKES: usize = 8;

struct Workload {
    name: &'static str,
    backend: Backend,
    profile: &'static str,
    is_on_one_host: bool,
    hooks: &'static str,
    /// How often one program must call a function for it to count.
    least_calls: f64,
    /// Command lines, which run in a directory with nginx's site.
    server: String,
    clients: Vec<String>,
    /// What a server that does not listen prints when it is ready.
    greeting: Option<&'static str>,
}

/// A function goes with the first that runs it, so each workload finds its own in few places.
fn workloads() -> Vec<Workload> {
    let probe = |words: &str| format!("probe {words}");
    let usual = |name, server, clients| Workload {
        name,
        backend: Backend::Packet,
        profile: "default",
        is_on_one_host: false,
        hooks: HOOKS,
        least_calls: 50.0,
        server,
        clients,
        greeting: None,
    };
    let connects = |name, backend| Workload {
        backend,
        profile: "latency",
        // The first connect is the one that finds the caches cold.
        least_calls: 1.0,
        ..usual(
            name,
            probe("echo-threads"),
            vec![probe(&format!("connects {SERVER} 20"))],
        )
    };
    let blocking = |name| usual(name, probe("echo-threads"), vec![probe("threads 1 1")]);
    let nginx = |name| {
        let wrk = |connection| {
            format!("wrk -t1 -c8 -d1s -H Connection:{connection} http://{SERVER}:{PORT}/index.html")
        };
        let server = "nginx -e stderr -c nginx.conf -p .".into();
        usual(name, server, vec![wrk("keep-alive"), wrk("close")])
    };
    let on_one_host = |workload| Workload {
        is_on_one_host: true,
        ..workload
    };
    vec![
        Workload {
            hooks: "socket connect",
            // An endless spin would add the rehearsal's functions, and more connects those that restock.
            profile: "default",
            clients: vec![probe(&format!("connects {SERVER} 2"))],
            ..connects("A client's connects", Backend::Packet)
        },
        blocking("Blocking calls"),
        connects("Accepts and closes", Backend::Packet),
        connects("Connects on verbs", Backend::Verbs),
        nginx("nginx"),
        usual(
            "Bulk",
            format!("iperf3 -s -p {PORT}"),
            vec![format!("iperf3 -c {SERVER} -p {PORT} -t 1")],
        ),
        on_one_host(blocking("Blocking calls on one host")),
        on_one_host(nginx("nginx on one host")),
        Workload {
            greeting: Some("to block on socket"),
            ..usual(
                "UDP",
                format!("sockperf server -i {SERVER} -p {PORT}"),
                vec![format!(
                    "sockperf ping-pong -i {SERVER} -p {PORT} -t 1 --mps 2000"
                )],
            )
        },
        Workload {
            greeting: Some("ready"),
            ..usual("UDP queries", probe("udp-echo"), vec![probe("queries 100")])
        },
    ]
}

pub fn hot_functions(plan: &Plan) -> Vec<Figure> {
    let (mut list, mut found) = (String::from(HEADING), BTreeSet::new());
    let (namesakes, mut last) = (namesakes(), String::new());
    for workload in workloads() {
        list += &format!("\n# {}\n", workload.name);
        for name in trace(plan, &workload) {
            if found.insert(name.clone()) {
                *match namesakes.get(&name) > Some(&MOST_NAMESAKES) {
                    true => &mut last,
                    false => &mut list,
                } += &(name + "\n");
            }
        }
    }
    list += &format!("\n# Names that many functions share\n{last}");
    if plan.record {
        fs::write(LIST, list).expect(LIST);
    }
    let recorded = fs::read_to_string(LIST).expect(LIST);
    let listed = recorded.lines().filter(|&it| found.contains(it)).count();
    let share = 100.0 * listed as f64 / found.len() as f64;
    vec![
        Figure::new(
            "functions of the usual calls that are listed as hot",
            "%",
            &[share],
        )
        .target(AtLeast(90.0)),
    ]
}

/// How many of the library's functions each line of the list could stand for.
fn namesakes() -> BTreeMap<String, usize> {
    let mut nm = Command::new("nm");
    let symbols = run(nm.arg("-j").arg(library("libwarmwire.so"))).success();
    let mut counts = BTreeMap::new();
    for symbol in symbols.stdout.lines() {
        *counts.entry(callgrind::pattern(symbol)).or_default() += 1;
    }
    counts
}

/// The library's functions that ran at either end.
fn trace(plan: &Plan, workload: &Workload) -> BTreeSet<String> {
    let (net, site) = (pair(workload.backend), site());
    let profiles = tempfile::tempdir().expect("a temporary directory");
    let command = |host, core, line| {
        traced(
            plan,
            workload,
            (host, core),
            line,
            [site.path(), profiles.path()],
        )
    };
    let mut server = Process::spawn(&mut command(&net.server, Core::Server, &workload.server));
    match workload.greeting {
        Some(greeting) => server.wait_for_output(greeting),
        None => net.server.wait_for_listener(PORT),
    }
    let near = match workload.is_on_one_host {
        true => &net.server,
        false => &net.client,
    };
    for line in &workload.clients {
        run(&mut command(near, Core::Client, line)).success();
    }
    server.signal(libc::SIGTERM);
    server.wait();
    let files = fs::read_dir(&profiles).expect("the profiles").flatten();
    let names: BTreeSet<_> = files
        .flat_map(|file| callgrind::functions(&fs::read_to_string(file.path()).expect("a profile")))
        .filter_map(|(name, calls)| (calls >= workload.least_calls).then_some(name))
        .collect();
    assert!(
        !names.is_empty(),
        "{}: the library did not run",
        workload.name
    );
    names
}

fn traced(
    plan: &Plan,
    workload: &Workload,
    (host, core): (&Host, Core),
    line: &str,
    [site, profiles]: [&Path; 2],
) -> Command {
    let mut valgrind = plan.command(host, workload.backend, core, "valgrind");
    callgrind::coverage(&mut valgrind, workload.hooks.split_whitespace(), profiles)
        .env("WARMWIRE_PROFILE", workload.profile)
        .current_dir(site)
        .args(line.starts_with("probe").then(this_program))
        .args(line.split_whitespace());
    valgrind
}
