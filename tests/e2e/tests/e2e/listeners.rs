//! Listeners that several processes hold, or that change hands.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixListener;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use warmwire_e2e::{PORT, Stage, traffic};
use warmwire_harness::{Backend, Process, on_each_backend, wait_until};

use crate::forking_servers::ask;
use crate::{PEER, listener, peer, resume};

on_each_backend!(
    reuseport_workers_share_the_connections,
    reuseport_programs_started_apart_share_the_connections,
    a_reuseport_sibling_without_the_library_gets_its_clients,
    reuseport_siblings_in_pid_namespaces_of_their_own_get_their_clients,
    a_worker_keeps_its_share_when_dup2_displaces_our_descriptors,
    a_listener_on_one_address_beats_a_reuseport_wildcard,
    a_busy_worker_strands_no_connection,
    a_closing_worker_strands_no_connection,
    a_child_without_the_library_takes_a_listener_over,
    a_passed_listener_works_after_its_sender_is_killed,
    the_kernel_accepts_for_a_listener_from_a_plain_parent,
    a_killed_servers_port_can_be_used_again,
    a_server_restarts_while_its_last_connection_still_closes,
);

/// Connects until `workers` have divided the clients among them, and gives their names.
///
/// While their shares move, the kernel takes the clients in between. The division is final once the
/// 64 slices of remote ports are spread evenly and the kernel takes none.
pub fn await_workers(
    stage: &Stage,
    server: &mut Process,
    workers: usize,
    question: &str,
) -> BTreeSet<String> {
    let mut ports = (2048..30_000).step_by(2).cycle();
    let mut shares = BTreeMap::<String, usize>::new();
    server.wait_until("the workers have their shares", |_| {
        let is_kernel = stage.server.backend == Backend::Kernel;
        let before = stage.server.tcp_counters();
        shares.retain(|_, _| is_kernel);
        for port in ports.by_ref().take(64) {
            *shares
                .entry(ask(&stage.connect_from(port), question))
                .or_default() += 1;
        }
        let is_even = shares.values().all(|&share| share >= 64 / workers);
        let opens = (stage.server.tcp_counters() - before).passive_opens;
        shares.len() == workers && (is_kernel || (is_even && opens == 0))
    });
    shares.into_keys().collect()
}

/// Proves that all of `names` serve, offloaded.
pub fn assert_all_serve(stage: &Stage, server: &mut Process, names: &[&str]) {
    let serving = await_workers(stage, server, names.len(), "?");
    assert!(serving.iter().eq(names), "{serving:?}");
    let before = stage.server.tcp_counters();
    for _ in 0..50 {
        traffic::talk(&stage.connect(), 5).unwrap();
    }
    let counters = stage.server.tcp_counters() - before;
    stage.server.backend.assert_carried(counters);
}

fn reuseport_workers_share_the_connections(backend: Backend) {
    let stage = Stage::server_on(backend);
    let listen = format!("listen-reuseport {}", stage.address);
    let workers = ["a", "b"].map(|name| format!("fork {listen}, say ready, serve {name}"));
    let mut server = Process::spawn(peer(&stage.server, &[]).args(workers).arg("pause"));
    server.wait_for_output("ready\nready\n");
    assert_all_serve(&stage, &mut server, &["a", "b"]);
}

/// What a second program in the host uses: only one can own the XDP queues.
pub fn beside(backend: Backend) -> Backend {
    match backend {
        Backend::Xdp | Backend::XdpMultiqueue => Backend::Packet,
        other => other,
    }
}

fn start_reusing(stage: &Stage, backend: Backend, address: &str, name: &str) -> Process {
    let mut server = stage.server.preloaded(backend, PEER);
    server.args([&format!("listen-reuseport {address}"), "say ready"]);
    let mut server = Process::spawn(server.arg(format!("serve {name}")));
    server.wait_for_output("ready");
    server
}

fn a_worker_keeps_its_share_when_dup2_displaces_our_descriptors(backend: Backend) {
    for has_sibling in [false, true] {
        let stage = Stage::server_on(backend);
        let address = stage.address.to_string();
        let listen = format!("listen-reuseport {address}");
        let steps = [
            &listen,
            "say listening",
            "accept",
            "say accepted",
            "pause",
            "crowd",
            "say crowded",
            "serve a",
        ];
        let mut first = Process::spawn(&mut peer(&stage.server, &steps));
        first.wait_for_output("listening");
        let _client = stage.connect();
        first.wait_for_output("accepted");
        let start_second = || start_reusing(&stage, beside(backend), &address, "b");
        let second = has_sibling.then(start_second);
        resume(&mut first);
        first.wait_for_output("crowded");
        assert_all_serve(
            &stage,
            &mut second.unwrap_or_else(start_second),
            &["a", "b"],
        );
    }
}

fn reuseport_programs_started_apart_share_the_connections(backend: Backend) {
    let stage = Stage::server_on(backend);
    let first = start_reusing(&stage, backend, &stage.address.to_string(), "a");
    let mut second = start_reusing(&stage, beside(backend), &stage.address.to_string(), "b");
    assert_all_serve(&stage, &mut second, &["a", "b"]);
    let left = stage.server.processes().len() / 2;
    drop(first);
    second.wait_until("the first has gone", |_| {
        stage.server.processes().len() == left
    });
    (0..20).for_each(|_| assert_eq!(ask(&stage.connect(), "?"), "b"));
}

/// Proves that the kernel divides the clients between "a" and "b".
fn assert_both_serve(stage: &Stage) {
    wait_until("b has a client", || ask(&stage.connect(), "?") == "b");
    let names: BTreeSet<_> = (0..64).map(|_| ask(&stage.connect(), "?")).collect();
    assert!(names.iter().eq(["a", "b"]), "{names:?}");
}

fn a_reuseport_sibling_without_the_library_gets_its_clients(backend: Backend) {
    for is_first in [true, false] {
        let stage = Stage::server_on(backend);
        let address = stage.address.to_string();
        let start_plain = || start_reusing(&stage, Backend::Kernel, &address, "b");
        let plain = is_first.then(start_plain);
        let mut preloaded = start_reusing(&stage, backend, &address, "a");
        let plain = plain.unwrap_or_else(start_plain);
        assert_both_serve(&stage);
        drop(plain);
        assert_all_serve(&stage, &mut preloaded, &["a"]);
    }
}

/// As the containers of one pod are.
fn reuseport_siblings_in_pid_namespaces_of_their_own_get_their_clients(backend: Backend) {
    let stage = Stage::server_on(beside(backend));
    let start = |name| {
        let contain = ["unshare", "--pid", "--kill-child", "--mount-proc"];
        let mut server = stage.wrapped(&stage.server, &contain, PEER);
        server.args([&format!("listen-reuseport {}", stage.address), "say ready"]);
        let mut server = Process::spawn(server.arg(format!("serve {name}")));
        server.wait_for_output("ready");
        server
    };
    let mut first = start("a");
    assert_all_serve(&stage, &mut first, &["a"]);
    let _second = start("b");
    assert_both_serve(&stage);
}

fn a_listener_on_one_address_beats_a_reuseport_wildcard(backend: Backend) {
    for (wide, narrow) in Stage::placements(backend) {
        let stage = Stage::server_on(backend);
        let _narrow = start_reusing(&stage, narrow, &stage.address.to_string(), "narrow");
        assert_eq!(ask(&stage.connect(), "?"), "narrow");
        narrow.assert_carried(stage.server.tcp_counters());
        let _wide = start_reusing(&stage, beside(wide), &format!("[::]:{PORT}"), "wide");
        (0..10).for_each(|_| assert_eq!(ask(&stage.connect(), "?"), "narrow"));
    }
}

/// Connects clients that nobody accepts yet, until the backend has shaken hands with ten of them.
/// The kernel takes those that come while the workers' shares move.
fn queue_clients(stage: &Stage) -> Vec<TcpStream> {
    let before = stage.server.tcp_counters();
    let mut queued: Vec<_> = (0..19).map(|_| stage.connect()).collect();
    wait_until("the backend has queued clients", || {
        queued.push(stage.connect());
        let opens = (stage.server.tcp_counters() - before).passive_opens;
        match stage.server.backend {
            Backend::Kernel => opens >= 10,
            _ => queued.len() as u64 - opens >= 10,
        }
    });
    queued
}

fn a_busy_worker_strands_no_connection(backend: Backend) {
    let stage = Stage::server_on(backend);
    let busy = "fork accept, say accepted, hang";
    let steps = [busy, "pause", "fork say serving, serve sibling", "hang"];
    let mut server = listener(&stage, &steps);
    let _occupier = stage.connect();
    server.wait_for_output("accepted");
    let queued = queue_clients(&stage);
    queued.iter().for_each(|mut stream| {
        stream.write_all(b"?").unwrap();
    });
    resume(&mut server);
    server.wait_for_output("serving");
    for stream in queued {
        assert_eq!(ask(&stream, ""), "sibling");
        traffic::talk(&stream, 5).unwrap();
    }
    (0..20).for_each(|_| assert_eq!(ask(&stage.connect(), "?"), "sibling"));
}

fn a_closing_worker_strands_no_connection(backend: Backend) {
    let stage = Stage::server_on(backend);
    let leaver = "fork accept, say accepted, pause, close-listener, say closed";
    let mut server = listener(&stage, &[leaver, "wait", "serve sibling"]);
    let _occupier = stage.connect();
    server.wait_for_output("accepted");
    let queued = queue_clients(&stage);
    resume(&mut server);
    for stream in queued {
        assert_eq!(ask(&stream, "?"), "sibling");
    }
}

/// Waits until `server` has served a connection with its backend.
fn serve_one(stage: &Stage, server: &mut Process) {
    traffic::talk(&stage.connect(), 50).unwrap();
    server.wait_for_output("served");
    stage.assert_carried();
}

fn a_child_without_the_library_takes_a_listener_over(backend: Backend) {
    for ending in ["close-listener", "hang", "say leaving"] {
        let stage = Stage::server_on(backend);
        let heir = "spawn-without-library inherit-listener, say inherited, serve heir";
        let mut server = listener(
            &stage,
            &["accept", "echo", "say served", "pause", heir, ending],
        );
        serve_one(&stage, &mut server);
        resume(&mut server);
        wait_until("the heir runs", || server.stdout().contains("inherited"));
        let before = stage.server.tcp_counters();
        (0..10).for_each(|_| assert_eq!(ask(&stage.connect(), "?"), "heir"));
        assert_eq!((stage.server.tcp_counters() - before).passive_opens, 10);
    }
}

fn a_passed_listener_works_after_its_sender_is_killed(backend: Backend) {
    let stage = Stage::server_on(backend);
    let path = stage.path("socket");
    let channel = UnixListener::bind(&path).unwrap();
    let pass = format!("pass-listener {path}");
    let mut server = listener(&stage, &[&pass, "accept", "echo", "say served", "hang"]);
    let passed = receive_listener(&channel);
    traffic::talk(&stage.connect(), 50).unwrap();
    server.wait_for_output("served");
    drop(server);
    for _ in 0..10 {
        let client = stage.connect();
        let accepted = traffic::accept(&passed);
        assert_eq!(accepted.peer_addr().unwrap(), client.local_addr().unwrap());
    }
    assert_eq!(stage.server.tcp_counters().passive_opens, 11);
}

pub fn receive_listener(channel: &UnixListener) -> TcpListener {
    let (channel, _) = channel.accept().unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let data = &mut [IoSliceMut::new(&mut byte)];
    recvmsg(channel, data, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut rights)) => rights.next().unwrap().into(),
        _ => panic!("no descriptor came"),
    }
}

/// As with inetd or systemd's socket activation. Its other holders are unknown.
fn the_kernel_accepts_for_a_listener_from_a_plain_parent(backend: Backend) {
    let stage = Stage::server_on(backend);
    let socket = stage.listen();
    let mut server = peer(&stage.server, &["inherit-listener", "serve heir"]);
    let _server = Process::spawn_with_input(&mut server, std::os::fd::OwnedFd::from(socket));
    (0..10).for_each(|_| assert_eq!(ask(&stage.connect(), "?"), "heir"));
    assert_eq!(stage.server.tcp_counters().passive_opens, 10);
}

fn a_killed_servers_port_can_be_used_again(backend: Backend) {
    let stage = Stage::server_on(backend);
    for _ in 0..3 {
        let server = listener(&stage, &["serve"]);
        traffic::talk(&stage.connect(), 50).unwrap();
        drop(server);
    }
    stage.server.assert_began_offloaded();
    let plain = stage.listen();
    let _client = stage.connect();
    traffic::accept(&plain);
}

fn a_server_restarts_while_its_last_connection_still_closes(backend: Backend) {
    for steps in [&["accept", "close"][..], &["accept"]] {
        let stage = Stage::server_on(backend);
        let server = listener(&stage, steps);
        let _client = stage.connect();
        server.wait().success();
        stage.server.assert_began_offloaded();
        stage.listen();
    }
}

#[test]
fn connections_survive_a_rebalance_whose_rules_the_device_refuses() {
    let _limit = warmwire_harness::time_limit(warmwire_harness::PATIENCE);
    let stage = Stage::server_on(Backend::Verbs);
    let listen = format!("listen-reuseport {}", stage.address);
    let worker = || {
        let mut worker = peer(&stage.server, &[&listen, "say ready", "serve"]);
        let mut worker = Process::spawn(worker.env("SOFTVERBS_MASKS", "exact"));
        worker.wait_for_output("ready");
        worker
    };
    let mut first = worker();
    let streams: Vec<_> = (0..20).map(|_| stage.connect()).collect();
    let talk = || {
        streams
            .iter()
            .for_each(|stream| traffic::talk(stream, 3).unwrap())
    };
    talk();
    stage.assert_carried();
    let _second = worker();
    first.wait_for_output("stays on the kernel");
    talk();
    traffic::talk(&stage.connect(), 3).unwrap();
}
