//! Programs that forbid themselves new threads, or change one thread's privileges.

use std::fs;

use warmwire_e2e::{PORT, Stage, can_change_user, traffic, usage};
use warmwire_harness::{Backend, CLIENT_V4, Process, on_each_backend};

use crate::{listener, peer};

on_each_backend!(
    haproxy_with_a_user_is_offloaded,
    a_worker_that_forbids_new_threads_is_offloaded,
    our_thread_is_confined_like_the_programs_without_being_replaced,
);

/// The soft and the hard `RLIMIT_NPROC`.
fn thread_limits(process: u32) -> Vec<String> {
    let limits = fs::read_to_string(format!("/proc/{process}/limits")).unwrap();
    let row = (limits.lines()).find_map(|row| row.strip_prefix("Max processes"));
    let words = row.expect("a row").split_whitespace();
    words.take(2).map(str::to_owned).collect()
}

/// What each thread may do.
fn privileges(process: u32) -> Vec<Vec<String>> {
    let of_thread = |thread: fs::DirEntry| {
        let status = fs::read_to_string(thread.path().join("status")).unwrap();
        let names = ["Uid", "Gid", "Groups", "Cap", "NoNewPrivs"];
        let rows = (status.lines()).filter(|row| names.iter().any(|name| row.starts_with(name)));
        rows.map(str::to_owned).collect()
    };
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    threads.map(|thread| of_thread(thread.unwrap())).collect()
}

/// As Debian sets it up, and as one process. Each of its threads sets `no_new_privs` and then the limit.
fn haproxy_with_a_user_is_offloaded(backend: Backend) {
    if !can_change_user() {
        return;
    }
    for mode in ["-W", "-db"] {
        let stage = Stage::server_on(backend);
        let origin = format!("{CLIENT_V4}:{PORT}");
        let mut echo = peer(&stage.client, &[&format!("listen {origin}"), "serve"]);
        let _origin = stage.client.serve(&mut echo, PORT);
        let root = stage.path("empty");
        fs::create_dir(&root).unwrap();
        let configuration = format!(
            "global\n chroot {root}\n user nobody\n group nogroup\n nbthread 4\n maxconn 100
             listen relay\n bind :{PORT}\n server origin {origin}
             timeout connect 100s\n timeout client 100s\n timeout server 100s\n"
        );
        let file = stage.write("haproxy.cfg", configuration);
        let mut haproxy = stage.server.program("haproxy");
        let mut haproxy = stage.serve_offloaded(haproxy.args([mode, "-f", &file]));
        let mut worker = haproxy.id();
        if mode == "-W" {
            haproxy.wait_for_output("Loading success");
            worker = usage::children(worker)[0];
        }
        haproxy.wait_until("every thread is confined", |_| {
            let is_confined = |rows: &Vec<String>| rows.contains(&"NoNewPrivs:\t1".to_owned());
            thread_limits(worker) == ["0", "0"] && privileges(worker).iter().all(is_confined)
        });
        haproxy.wait_until("the worker has the listener", |haproxy| {
            let before = stage.server.tcp_counters();
            let stream = stage.connect();
            traffic::talk(&stream, 1).unwrap();
            assert!(!haproxy.stderr().contains("service thread"));
            !stage.server.offloads() || (stage.server.tcp_counters() - before).passive_opens == 0
        });
        let before = stage.server.tcp_counters();
        for _ in 0..8 {
            let stream = stage.connect();
            traffic::talk(&stream, 20).unwrap();
            traffic::stream_through(&stream, 200_000).unwrap();
        }
        backend.assert_carried(stage.server.tcp_counters() - before);
    }
}

fn a_worker_that_forbids_new_threads_is_offloaded(backend: Backend) {
    if !can_change_user() {
        return;
    }
    let stage = Stage::client_on(backend);
    let _server = listener(&stage, &["serve"]);
    for call in ["setrlimit", "prlimit", "syscall"] {
        let worker = format!(
            "fork drop-root, forbid-threads {call}, connect {}, talk 50, say done, hang",
            stage.address
        );
        let mut parent = Process::spawn(&mut peer(&stage.client, &[&worker, "wait"]));
        parent.wait_for_output("done");
        assert_eq!(thread_limits(usage::children(parent.id())[0]), ["0", "0"]);
        stage.assert_carried();
    }
}

fn our_thread_is_confined_like_the_programs_without_being_replaced(backend: Backend) {
    if !can_change_user() {
        return;
    }
    let stage = Stage::server_on(backend);
    let steps = ["forbid-threads setrlimit", "confine-thread", "say confined"];
    let mut server = listener(&stage, &[&steps[..], &["accept", "echo"]].concat());
    server.wait_for_output("confined");
    let threads = privileges(server.id());
    assert_eq!(threads.len(), 1 + usize::from(stage.server.offloads()));
    assert!(threads[0].contains(&"CapPrm:\t0000000000000400".to_owned()));
    assert_eq!(threads.first(), threads.last());
    traffic::talk(&stage.connect(), 50).unwrap();
    server.wait().success();
    stage.assert_carried();
}
