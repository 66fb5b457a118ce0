//! nginx replaces its workers again and again under load.

use std::thread;
use std::time::Duration;

use warmwire_e2e::servers::{flawless_requests, nginx_with};
use warmwire_e2e::{Stage, can_change_user, usage};
use warmwire_harness::{Backend, Process, on_each_backend};

on_each_backend!(reloads_under_load_fail_no_request_and_leak_nothing);

const WORKERS: usize = 2;

fn reloads_under_load_fail_no_request_and_leak_nothing(backend: Backend) {
    if !can_change_user() {
        return;
    }
    let stage = Stage::server_on(backend);
    stage.write("page", "hello\n");
    let directives = format!("user nobody nogroup; worker_processes {WORKERS};");
    let mut nginx = nginx_with(&stage, &directives, "");
    let mut workers = wait_for_new_workers(&mut nginx, &[]);

    // With keep-alive, wrk would count each connection that an old worker closes as an error.
    let mut wrk = stage.client.program("wrk");
    wrk.args("--threads 1 --connections 8 --duration 100s --timeout 100s".split(' '));
    wrk.args(["--header", "Connection: close"]);
    let mut wrk = Process::spawn(wrk.arg(format!("http://{}/page", stage.address)));

    let mut costs = Vec::new();
    for _ in 0..5 {
        nginx.signal(libc::SIGHUP);
        workers = wait_for_new_workers(&mut nginx, &workers);
        // On a loaded machine, a second's connections are too few to judge a share by.
        let opened = || stage.client.tcp_counters().active_opens;
        let enough = opened() + 1000;
        thread::sleep(Duration::from_secs(1));
        wrk.wait_until("the workers have had work", |_| opened() >= enough);
        costs.push(cost_beside_workers(&stage, &workers));
    }
    wrk.signal(libc::SIGINT);

    let requests = flawless_requests(&wrk.wait().success().stdout);
    let counters = stage.server.tcp_counters();
    println!("{requests} requests, {counters:?}, (descriptors, KiB): {costs:?}");
    assert_eq!(nginx.stderr(), "");
    // A worker that is kept off the CPU passes connections on, each at two segments or more.
    let is_offloaded = counters.passive_opens * 20 <= requests && counters.out_segs < requests;
    assert_eq!(is_offloaded, stage.server.offloads());

    let ((descriptors, memory), last) = (costs[1], costs[4]);
    assert!(last.0 <= descriptors && last.1 <= memory + 1024);
    nginx.signal(libc::SIGQUIT);
    nginx.wait().success();
    stage.server.assert_nothing_is_left();
}

pub fn wait_for_new_workers(nginx: &mut Process, old: &[u32]) -> Vec<u32> {
    let mut workers = Vec::new();
    nginx.wait_until("it has only new workers", |nginx| {
        workers = usage::children(nginx.id());
        workers.len() == WORKERS && !workers.iter().any(|worker| old.contains(worker))
    });
    workers
}

/// The descriptors and memory of the processes that outlive a reload: the master and the keeper.
fn cost_beside_workers(stage: &Stage, workers: &[u32]) -> (usize, u64) {
    let processes = stage.server.processes().into_iter();
    let lasting = processes.filter(|process| !workers.contains(process));
    lasting.fold((0, 0), |(descriptors, memory), process| {
        (
            descriptors + usage::descriptors(process),
            memory + usage::memory_kib(process),
        )
    })
}
