//! Programs that start under a tight limit. They work, and are offloaded unless a line says why not.

use std::net::{SocketAddr, TcpStream};

use warmwire_e2e::{End, PORT, Stage, traffic};
use warmwire_harness::{Backend, CLIENT_V4, Process, on_each_backend, run};

use crate::{PEER, listener};

on_each_backend!(
    a_program_that_starts_with_few_descriptors_works,
    a_program_that_starts_with_little_address_space_works,
    a_program_that_may_write_no_file_works,
);

/// Connects and accepts under each limit. The first is generous, and must not prevent offload.
fn works_under(backend: Backend, limits: &[String]) {
    let stage = Stage::client_on(backend);
    let _server = listener(&stage, &["serve"]);
    let ours = SocketAddr::from((CLIENT_V4, PORT));
    let (connect, listen) = (
        format!("connect {}", stage.address),
        format!("listen {ours}"),
    );
    for (nth, limit) in limits.iter().enumerate() {
        println!("prlimit {limit}");
        let limited = || stage.wrapped(&stage.client, &["prlimit", limit], PEER);
        carried_or_explained(&stage.client, nth == 0, || {
            run(limited().args([&connect, "talk 50", "close"]))
                .success()
                .stderr
        });
        carried_or_explained(&stage.client, nth == 0, || {
            let mut server =
                Process::spawn(limited().args([&listen, "say listening", "accept", "echo"]));
            server.wait_for_output("listening");
            let stream = stage.server.enter(|| TcpStream::connect(ours)).unwrap();
            traffic::talk(&traffic::bounded(stream), 50).unwrap();
            server.wait().success().stderr
        });
    }
}

/// `work` runs a program with one connection, and returns its standard error.
#[track_caller]
fn carried_or_explained(end: &End, must_offload: bool, work: impl FnOnce() -> String) {
    let before = end.tcp_counters();
    let stderr = work();
    let counters = end.tcp_counters() - before;
    println!("{counters:?} {stderr}");
    if must_offload || !stderr.starts_with("warmwire") {
        end.backend.assert_carried(counters);
    }
    end.assert_nothing_is_left();
}

fn a_program_that_starts_with_few_descriptors_works(backend: Backend) {
    // The server needs the standard three, its listener and its connection.
    let limits = [1024, 64, 32, 24, 16, 8, 5].map(|count| format!("--nofile={count}"));
    works_under(backend, &limits);
}

/// Its standard error is a file too, so a line of the log would raise `SIGXFSZ`.
fn a_program_that_may_write_no_file_works(backend: Backend) {
    let stage = Stage::server_on(backend);
    let mut server = stage.wrapped(&stage.server, &["prlimit", "--fsize=0"], PEER);
    server.env("WARMWIRE_LOG", "debug");
    let server = stage.serve(server.args([&format!("listen {}", stage.address), "accept", "echo"]));
    traffic::talk(&stage.connect(), 50).unwrap();
    server.wait().success();
}

fn a_program_that_starts_with_little_address_space_works(backend: Backend) {
    let limits = [4096_u64, 64, 32, 24, 20].map(|mebibytes| format!("--as={}", mebibytes << 20));
    works_under(backend, &limits);
}
