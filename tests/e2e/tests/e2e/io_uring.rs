//! Programs with liburing: offloaded while the ring leaves their sockets alone, and whole if not.

use std::process::Command;
use std::sync::LazyLock;

use warmwire_e2e::{End, PORT, Stage, skip, traffic};
use warmwire_harness::{Backend, Process, on_each_backend, run};

use crate::{program_source, resume};

on_each_backend!(a_ring_for_files_ends_no_offload, a_ring_for_sockets_works);

static LINKED: LazyLock<String> = LazyLock::new(|| build("uring", &["-luring"]));

pub fn build(name: &str, options: &[&str]) -> String {
    let program = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-O2", "-o", &program, &program_source("uring.c")]);
    run(cc.args(options)).success();
    program
}

pub fn is_allowed() -> bool {
    let is_allowed = run(&mut Command::new(&*LINKED)).status.success();
    if !is_allowed {
        skip("this machine forbids io_uring");
    }
    is_allowed
}

fn command(stage: &Stage, end: &End, words: &[&str], role: &str) -> Command {
    let mut command = end.program(words[0]);
    command.args(&words[1..]).env("WARMWIRE_LOG", "debug");
    command.args([role, &stage.ip(), &PORT.to_string()]);
    command
}

fn serve(stage: &Stage, words: &[&str]) -> Process {
    let mut server = Process::spawn(&mut command(stage, &stage.server, words, "serve"));
    server.wait_for_output("listening");
    server
}

/// Gives the client's log.
fn call(stage: &Stage, words: &[&str]) -> String {
    let mut client = command(stage, &stage.client, words, "call");
    run(&mut client).success().stderr
}

/// Runs the client against a plain server.
fn client_alone(backend: Backend, words: &[&str]) -> (Stage, String) {
    let stage = Stage::client_on(backend);
    let _server = serve(&stage, &[&LINKED, "files"]);
    let log = call(&stage, words);
    (stage, log)
}

fn a_ring_for_files_ends_no_offload(backend: Backend) {
    if !is_allowed() {
        return;
    }
    let ways = ["files", "files by-hand", "files registered update wait"];
    let count = if backend == Backend::Packet { 3 } else { 1 };
    for way in &ways[..count] {
        client_alone(backend, &[&LINKED, way]).0.assert_carried();
    }
}

fn a_ring_for_sockets_works(backend: Backend) {
    if !is_allowed() {
        return;
    }
    let (stage, words) = (Stage::new(backend, backend), [&*LINKED, "plain"]);
    let _server = serve(&stage, &words);
    call(&stage, &words);
    stage.client.assert_began_offloaded();
}

#[test]
fn every_way_to_a_socket_is_noticed() {
    if !is_allowed() {
        return;
    }
    let inline = build("uring-inline", &["-DINLINE", "-luring"]);
    for (program, way, cause) in [
        (&*LINKED, "wait", "a request on a socket"),
        (&*LINKED, "by-hand", "a request on a socket"),
        (&*LINKED, "registered", "a registered socket"),
        (&*LINKED, "registered update", "a registered socket"),
        (&*LINKED, "sqpoll", "SQPOLL"),
        (&*LINKED, "sqpoll by-hand", "SQPOLL"),
        (&inline, "by-hand", "without libc or liburing.so"),
    ] {
        let log = client_alone(Backend::Packet, &[program, way]).1;
        assert!(log.contains(cause), "{way}: {log}");
    }
}

#[test]
fn a_program_with_liburing_inside_it_is_offloaded_only_on_trust() {
    if !is_allowed() {
        return;
    }
    let program = build("uring-static", &["-l:liburing.a"]);
    let (stage, log) = client_alone(Backend::Packet, &[&program, "plain"]);
    // Before its version 2.2, liburing calls libc's `syscall`.
    let is_seen = log.contains("a request on a socket");
    assert!(is_seen || stage.client.tcp_counters().active_opens == 1);
    for (program, way) in [(&program, "files"), (&LINKED, "files sqpoll")] {
        let words = ["env", "WARMWIRE_TRUST_IO_URING=1", program, way];
        client_alone(Backend::Packet, &words).0.assert_carried();
    }
}

/// The dynamic loader binds its calls to our hooks, and would not find liburing after them.
#[test]
fn a_plug_in_finds_its_own_liburing() {
    if !is_allowed() {
        return;
    }
    let load = "import ctypes, sys
words = [word.encode() for word in sys.argv[1:]]
sys.exit(ctypes.CDLL(sys.argv[1]).main(len(words), (ctypes.c_char_p * len(words))(*words)))";
    let plug_in = build("uring.so", &["-shared", "-fPIC", "-luring"]);
    let words = |way| ["python3", "-c", load, &plug_in, way];
    let files = client_alone(Backend::Packet, &words("files")).0;
    files.assert_carried();
    let sockets = client_alone(Backend::Packet, &words("plain")).0;
    sockets.client.assert_began_offloaded();
}

#[test]
fn a_client_that_comes_before_the_first_accept_is_served() {
    if !is_allowed() {
        return;
    }
    let stage = Stage::server_on(Backend::Packet);
    let mut server = serve(&stage, &[&LINKED, "paused"]);
    let client = stage.connect();
    resume(&mut server);
    traffic::stream_through(&client, 100_000).unwrap();
}
