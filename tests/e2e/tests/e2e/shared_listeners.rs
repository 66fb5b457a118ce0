//! Listeners that reach another program, and workers that stop or are busy.

use std::io::Write;
use std::os::unix::net::UnixListener;

use rustix::process::{Pid, Signal, kill_process};
use warmwire_e2e::{Stage, traffic, usage};
use warmwire_harness::{Backend, PATIENCE, Process, on_each_backend, wait_until};

use crate::forking_servers::ask;
use crate::listeners::{assert_all_serve, await_workers, beside, receive_listener};
use crate::{PEER, listener, peer, resume};

on_each_backend!(
    spawned_workers_divide_the_clients,
    workers_listen_on_a_socket_that_their_master_only_bound,
    a_passed_listener_is_offloaded_and_keeps_its_options,
    a_holder_without_the_library_beside_one_with_it_gets_every_client,
    the_others_serve_a_stopped_workers_clients,
    workers_that_serve_one_client_at_a_time_leave_none_waiting,
);

/// Only one program can own the XDP queues, so those that it starts use `packet`.
fn spawning(stage: &Stage, steps: &str) -> String {
    format!("spawn-on {} {steps}", beside(stage.server.backend))
}

fn spawned_workers_divide_the_clients(backend: Backend) {
    let stage = Stage::server_on(backend);
    let [a, b] =
        ["a", "b"].map(|name| spawning(&stage, &format!("inherit-listener, serve {name}")));
    let mut server = listener(&stage, &[&a, &b, "hang"]);
    assert_all_serve(&stage, &mut server, &["a", "b"]);
}

fn workers_listen_on_a_socket_that_their_master_only_bound(backend: Backend) {
    let stage = Stage::server_on(backend);
    let bind = format!("bind {}", stage.address);
    let spawned = spawning(&stage, "inherit-listener, listen-again, say ready, serve a");
    let steps = [
        &bind,
        "fork listen-again, say ready, serve b",
        &spawned,
        "hang",
    ];
    let mut server = Process::spawn(&mut peer(&stage.server, &steps));
    server.wait_for_output("ready\nready\n");
    let names = stage.server.sh("cat /proc/net/unix");
    assert!(
        !names.contains("warmwire/1/port/"),
        "the master has the port"
    );
    assert_all_serve(&stage, &mut server, &["a", "b"]);
}

fn a_passed_listener_is_offloaded_and_keeps_its_options(backend: Backend) {
    let stage = Stage::server_on(backend);
    let path = stage.path("socket");
    let receive = format!("receive-listener {path}");
    let steps = [
        &receive,
        "say received",
        "accept",
        "say-options",
        "serve heir",
    ];
    let mut heir = Process::spawn(stage.server.preloaded(beside(backend), PEER).args(steps));
    heir.wait_for_output("waiting");
    let pass = format!("pass-listener {path}");
    let mut sender = listener(
        &stage,
        &[
            "set-options",
            &pass,
            "pause",
            "close-listener",
            "say closed",
            "hang",
        ],
    );
    heir.wait_for_output("received");
    resume(&mut sender);
    sender.wait_for_output("closed");
    let ruled = || {
        backend == Backend::Kernel || stage.server.sh("nft list ruleset").contains("dport 7000 ")
    };
    wait_until("the heir steers", ruled);
    let _first = stage.connect();
    heir.wait_for_output("no delay true, keepalive 77s, send buffer 60000, timeout 5s\n");
    assert_all_serve(&stage, &mut heir, &["heir"]);
}

fn a_holder_without_the_library_beside_one_with_it_gets_every_client(backend: Backend) {
    let stage = Stage::server_on(backend);
    let path = stage.path("socket");
    let channel = UnixListener::bind(&path).unwrap();
    let busy = spawning(&stage, "inherit-listener, accept, say accepted, hang");
    let mut server = listener(&stage, &[&format!("pass-listener {path}"), &busy, "hang"]);
    let plain = receive_listener(&channel);
    let _occupier = stage.connect();
    server.wait_for_output("accepted");
    for _ in 0..64 {
        let client = stage.connect();
        let accepted = traffic::accept(&plain);
        assert_eq!(accepted.peer_addr().unwrap(), client.local_addr().unwrap());
    }
    assert_eq!(stage.server.tcp_counters().passive_opens, 65);
}

fn the_others_serve_a_stopped_workers_clients(backend: Backend) {
    let stage = Stage::server_on(backend);
    let workers = ["fork serve a", "fork serve b", "fork serve c", "hang"];
    let mut server = listener(&stage, &workers);
    await_workers(&stage, &mut server, 3, "?");
    let old: Vec<_> = (0..64).map(|_| stage.connect()).collect();
    let names: Vec<_> = old.iter().map(|stream| ask(stream, "?")).collect();
    let first = usage::children(server.id()).into_iter().min().unwrap();
    let send = |signal| kill_process(Pid::from_raw(first as i32).unwrap(), signal).unwrap();
    send(Signal::STOP);
    wait_until("all its threads have stopped", || usage::is_stopped(first));

    // Each slice of ports has a client. Those that come before the stop is noticed repeat their SYN.
    let round = |first: u16| -> Vec<_> {
        let serve = |port| {
            let stream = stage.connect_from(port);
            assert_ne!(ask(&stream, "?"), "a");
            traffic::talk(&stream, 3).unwrap();
            stream
        };
        (first..).step_by(2).take(64).map(serve).collect()
    };
    let during = round(31_000);
    // Its own connections must not be reset meanwhile.
    let stalled = old.iter().zip(&names).filter(|(_, name)| *name == "a");
    let stalled: Vec<_> = stalled.map(|(stream, _)| stream).collect();
    assert!(!stalled.is_empty() || backend == Backend::Kernel);
    (stalled.iter().copied()).for_each(|mut stream| stream.write_all(b"still here\n").unwrap());
    let later = round(31_200);

    send(Signal::CONT);
    (stalled.iter()).for_each(|stream| assert_eq!(ask(stream, ""), "still here"));
    await_workers(&stage, &mut server, 3, "?");
    for stream in old.iter().chain(&during).chain(&later) {
        traffic::talk(stream, 3).unwrap();
    }
}

/// All but one of the workers stay busy, so most clients arrive at a worker that cannot take them.
fn workers_that_serve_one_client_at_a_time_leave_none_waiting(backend: Backend) {
    const WORKERS: usize = 4;
    let stage = Stage::server_on(backend);
    let workers = ["a", "b", "c", "d"].map(|name| format!("fork serve-in-turn {name}"));
    let mut steps: Vec<&str> = workers.iter().map(String::as_str).collect();
    steps.push("hang");
    let mut server = listener(&stage, &steps);
    await_workers(&stage, &mut server, WORKERS, "?");
    let mut open = std::collections::VecDeque::new();
    // The kernel then hands each client to an idle worker at once.
    wait_until("the kernel divides the clients", || {
        let before = stage.server.tcp_counters();
        for _ in 0..20 {
            if open.len() == WORKERS {
                open.pop_front();
            }
            let stream = stage.connect();
            // One that is left behind as the slices are given up would wait for their return, a minute later.
            stream.set_read_timeout(Some(PATIENCE / 4)).unwrap();
            ask(&stream, "?");
            open.push_back(stream);
        }
        (stage.server.tcp_counters() - before).passive_opens == 20
    });
}
