//! Real programs on the real libibverbs and libmlx5, above the model of a ConnectX.

use std::io::Write;

use serde_json::Value;
use warmwire_e2e::servers::{curl, nginx, nginx_with, redis, redis_client};
use warmwire_e2e::traffic::{self, assert_pattern, pattern};
use warmwire_e2e::{NOBODY, Stage, can_change_user, usage};
use warmwire_harness::Backend::Verbs;
use warmwire_harness::{Process, connectx, on_each_connectx, run};

use crate::listeners::assert_all_serve;
use crate::{lanes_of, listener, peer, resume, totals_of};

on_each_connectx!(
    curl_downloads_from_nginx,
    redis_gives_back_values_of_every_size,
    connect_and_accept_send_no_command_to_the_kernel,
    nginx_workers_that_drop_root_stay_on_verbs_through_a_reload,
    a_server_that_drops_root_before_it_listens_stays_on_verbs,
    workers_that_inherit_a_listener_and_drop_root_get_verbs_unasked,
    a_child_that_drops_root_and_then_connects_stays_on_verbs,
    a_child_forked_without_privilege_says_that_it_runs_on_packet,
    a_client_that_drops_root_and_then_binds_stays_on_verbs,
);

#[track_caller]
fn assert_on_verbs(process: u32) {
    let lanes = lanes_of(process);
    assert!(
        lanes.len() == 1 && lanes[0]["backend"] == "verbs",
        "{lanes:?}"
    );
    assert_eq!(lanes[0]["ring"]["recoveries"], 0);
}

fn curl_downloads_from_nginx() {
    const LEN: usize = 20_000_000;
    for stage in Stage::each(Verbs).chain([Stage::new(Verbs, Verbs).over_ipv6()]) {
        stage.write("file", pattern(LEN));
        let nginx = nginx(&stage);
        let mut curl = curl(&stage, &stage.client, "file");
        let curl = run(curl.args(["--output", &stage.path("copy")])).success();
        assert_eq!((&*curl.stderr, &*nginx.stderr()), ("", ""));
        assert_pattern(&stage.read("copy"), LEN);
        stage.assert_carried();
        if stage.server.offloads() {
            assert_on_verbs(nginx.id());
        }
    }
    let tso_requests = connectx::retired(&connectx::log(), "tso_requests");
    assert!(tso_requests.iter().sum::<u64>() > 0);
}

fn redis_gives_back_values_of_every_size() {
    let text = |len: usize| (0..len).map(move |at| char::from(b'a' + ((at * at + len) % 26) as u8));
    let values: Vec<String> = (1..300).map(|n| text(n * n).collect()).collect();
    let commands = values.iter().map(|value| format!("set k {value}\nget k\n"));
    let answers = values.iter().map(|value| format!("OK\n{value}\n"));
    let (commands, answers): (String, String) = (commands.collect(), answers.collect());
    for stage in Stage::each(Verbs) {
        let redis = redis(&stage);
        let input = std::fs::File::open(stage.write("commands", &commands)).unwrap();
        let client = Process::spawn_with_input(&mut redis_client(&stage, "redis-cli"), input);
        assert!(client.wait().success().stdout == answers, "a value differs");
        stage.assert_carried();
        if stage.server.offloads() {
            assert_on_verbs(redis.id());
        }
    }
}

fn connect_and_accept_send_no_command_to_the_kernel() {
    let stage = Stage::new(Verbs, Verbs);
    let _server = listener(&stage, &["serve"]);
    let mut client = peer(&stage.client, &["say warm", "pause"]);
    client.args([
        &format!("connect {}", stage.address),
        "talk 100",
        "say done",
        "pause",
    ]);
    let mut client = Process::spawn(&mut client);
    client.wait_for_output("warm");
    let before = connectx::log();
    resume(&mut client);
    client.wait_for_output("done");
    assert_eq!(connectx::log(), before);
    stage.assert_carried();
}

#[track_caller]
fn assert_unprivileged(process: u32) {
    for thread in std::fs::read_dir(format!("/proc/{process}/task"))
        .unwrap()
        .flatten()
    {
        // It may have ended meanwhile.
        if let Ok(status) = std::fs::read_to_string(thread.path().join("status")) {
            assert!(status.contains(&format!("\nUid:\t{NOBODY}\t")), "{status}");
            assert!(status.contains("\nCapPrm:\t0000000000000000\n"), "{status}");
        }
    }
}

fn nginx_workers_that_drop_root_stay_on_verbs_through_a_reload() {
    const LEN: usize = 100_000;
    const SEGMENTS_OF_A_DOWNLOAD: u64 = LEN as u64 / 1448 + 4;
    if !can_change_user() {
        return;
    }
    let stage = Stage::server_on(Verbs);
    stage.write("file", pattern(LEN));
    let mut nginx = nginx_with(&stage, "user nobody nogroup; worker_processes 2;", "");
    let mut ports = (2048..30_000).step_by(2);
    // One client from each of the 64 slices of remote ports. Gives what the kernel counted.
    let mut download_from_every_slice = || {
        let before = stage.server.tcp_counters();
        for port in ports.by_ref().take(64) {
            let mut stream = stage.connect_from(port);
            stream.write_all(b"GET /file\r\n").unwrap();
            assert_pattern(&traffic::read_all(&stream).unwrap(), LEN);
        }
        stage.server.tcp_counters() - before
    };
    let mut workers = Vec::new();
    for _ in 0..2 {
        workers = crate::nginx_reload::wait_for_new_workers(&mut nginx, &workers);
        // The kernel takes the clients that come while the workers divide the slices.
        nginx.wait_until("both workers have their shares", |_| {
            let has_served = |&worker: &u32| {
                lanes_of(worker)
                    .iter()
                    .any(|it| it["ring"]["sent_bytes"].as_u64() > Some(LEN as u64))
            };
            download_from_every_slice().passive_opens == 0 && workers.iter().all(has_served)
        });
        // A client whose worker gets no CPU for 8 ms is passed to the other, through the kernel.
        let passed_on = || -> u64 {
            let is_it =
                |it: &Value| it["outcome"] == "left_to_kernel" && it["reason"] == "overflow";
            let totals = totals_of(workers[0]).into_iter().filter(is_it);
            totals.map(|it| it["count"].as_u64().unwrap()).sum()
        };
        let before = passed_on();
        let mut counters = download_from_every_slice();
        let passed = passed_on() - before;
        println!("{counters:?}, after {:?}", totals_of(workers[0]));
        assert!(passed < 32, "{passed} of 64 were passed on");
        counters.out_segs = (counters.out_segs).saturating_sub(passed * SEGMENTS_OF_A_DOWNLOAD);
        Verbs.assert_carried(counters);
        for &worker in &workers {
            assert_unprivileged(worker);
            assert_on_verbs(worker);
        }
        nginx.signal(libc::SIGHUP);
    }
    assert_eq!(nginx.stderr(), "");
}

fn a_server_that_drops_root_before_it_listens_stays_on_verbs() {
    if !can_change_user() {
        return;
    }
    let stage = Stage::server_on(Verbs);
    let listen = format!("listen {}", stage.address);
    let mut server = peer(
        &stage.server,
        &["drop-root", &listen, "say ready", "serve a"],
    );
    let mut server = Process::spawn(server.env("WARMWIRE_REQUIRE", "1"));
    server.wait_for_output("ready");
    assert_all_serve(&stage, &mut server, &["a"]);
    assert_unprivileged(server.id());
    assert_on_verbs(server.id());
    assert_eq!(server.stderr(), "");
}

fn workers_that_inherit_a_listener_and_drop_root_get_verbs_unasked() {
    if !can_change_user() {
        return;
    }
    let stage = Stage::server_on(Verbs);
    let workers = ["a", "b"].map(|name| format!("fork drop-root, say ready, serve {name}"));
    let mut server = peer(&stage.server, &[&format!("listen {}", stage.address)]);
    server
        .args(workers)
        .arg("hang")
        .env_remove("WARMWIRE_BACKEND");
    let mut server = Process::spawn(&mut server);
    server.wait_for_output("ready\nready\n");
    assert_all_serve(&stage, &mut server, &["a", "b"]);
    for worker in usage::children(server.id()) {
        assert_unprivileged(worker);
        assert_on_verbs(worker);
    }
    assert_eq!(server.stderr(), "");
}

/// Starts a client whose child talks to the server, with a step before the fork and one after it.
fn start_forking_client(stage: &Stage, before: &str, after: &str) -> (Process, u32) {
    let child = format!(
        "fork {after}, connect {}, stream 1000000, say done, hang",
        stage.address
    );
    let mut client = peer(&stage.client, &[before, &child, "hang"]);
    let mut client = Process::spawn(client.env("WARMWIRE_REQUIRE", "1"));
    client.wait_for_output("done");
    stage.assert_carried();
    let child = usage::children(client.id())[0];
    assert_unprivileged(child);
    (client, child)
}

fn a_child_that_drops_root_and_then_connects_stays_on_verbs() {
    if !can_change_user() {
        return;
    }
    let stage = Stage::client_on(Verbs);
    let _server = listener(&stage, &["serve"]);
    let (client, child) = start_forking_client(&stage, "say forking", "drop-root");
    assert_on_verbs(child);
    assert_eq!(client.stderr(), "");
}

fn a_child_forked_without_privilege_says_that_it_runs_on_packet() {
    if !can_change_user() {
        return;
    }
    let stage = Stage::client_on(Verbs);
    let _server = listener(&stage, &["serve"]);
    let (client, child) = start_forking_client(&stage, "drop-root", "say forked");
    assert_eq!(lanes_of(child)[0]["backend"], "packet");
    let warning = client.stderr();
    assert!(
        warning.contains("in place of verbs") && warning.contains("CAP_NET_RAW"),
        "{warning}"
    );
}

fn a_client_that_drops_root_and_then_binds_stays_on_verbs() {
    if !can_change_user() {
        return;
    }
    let stage = Stage::client_on(Verbs);
    let _server = listener(&stage, &["serve"]);
    let connect = format!("connect-from 20000 {}", stage.address);
    let steps = ["drop-root", &connect, "talk 100", "say done", "hang"];
    let mut client = Process::spawn(&mut peer(&stage.client, &steps));
    client.wait_for_output("done");
    assert_unprivileged(client.id());
    assert_on_verbs(client.id());
    stage.assert_carried();
}
