//! An echo server and its client in each language runtime: those whose calls the library sees,
//! and those that must simply keep working.

use std::process::Command;
use std::sync::LazyLock;

use warmwire_e2e::servers::{certificate, nginx};
use warmwire_e2e::traffic::{assert_pattern, pattern};
use warmwire_e2e::{End, PORT, Stage};
use warmwire_harness::{Backend, Process, on_each_backend, run};

use crate::program_source;

on_each_backend!(
    python_asyncio_with_tls,
    node,
    java_nio,
    tokio,
    node_with_io_uring_works,
    go_stays_on_the_kernel,
    a_static_program_stays_on_the_kernel,
);

/// Where compiled programs go.
const BUILT: &str = env!("CARGO_TARGET_TMPDIR");
/// How many each client makes.
const CONNECTIONS: u64 = 4;

fn echo(stage: &Stage, words: &[&str]) {
    echo_with(Stage::serve, stage, words);
}

fn echo_with(serve: fn(&Stage, &mut Command) -> Process, stage: &Stage, words: &[&str]) {
    let command = |end: &End, role: &str| {
        let mut command = end.program(words[0]);
        command.args(&words[1..]);
        command.args([role, &stage.ip(), &PORT.to_string()]);
        command
    };
    let mut server = serve(stage, &mut command(&stage.server, "serve"));
    run(&mut command(&stage.client, "call")).success();
    assert!(server.is_running());
}

fn echoes_offloaded(stage: &Stage, words: &[&str]) {
    echo_with(Stage::serve_offloaded, stage, words);
    stage.assert_carried_many(CONNECTIONS);
}

fn python_asyncio_with_tls(backend: Backend) {
    let stage = Stage::new(backend, backend);
    let (certificate, key) = certificate(&stage);
    let script = program_source("asyncio_tls.py");
    echoes_offloaded(&stage, &["python3", &script, &certificate, &key]);
}

fn node(backend: Backend) {
    let words = ["node", &program_source("echo.js")];
    echoes_offloaded(&Stage::new(backend, backend), &words);
}

fn java_nio(backend: Backend) {
    static COMPILED: LazyLock<()> = LazyLock::new(|| {
        run(Command::new("javac").args(["-d", BUILT, &program_source("Echo.java")])).success();
    });
    *COMPILED;
    let words = ["java", "-XX:-UsePerfData", "-cp", BUILT, "Echo"];
    echoes_offloaded(&Stage::new(backend, backend), &words);
}

fn tokio(backend: Backend) {
    for stage in Stage::each(backend) {
        echoes_offloaded(&stage, &[env!("CARGO_BIN_EXE_tokio-echo")]);
    }
}

/// With this variable, libuv 1.45 and later send `epoll_ctl` through io_uring.
fn node_with_io_uring_works(backend: Backend) {
    let script = program_source("echo.js");
    let words = ["env", "UV_USE_IO_URING=1", "node", &script];
    echo(&Stage::new(backend, backend), &words);
}

/// Linked to libc, so that the library is loaded and warms up, but sees no socket.
fn go_stays_on_the_kernel(backend: Backend) {
    static PROGRAM: LazyLock<String> = LazyLock::new(|| {
        let program = format!("{BUILT}/go-echo");
        let mut go = Command::new("go");
        go.env("GOCACHE", format!("{BUILT}/go-cache"));
        go.env("CGO_ENABLED", "1");
        run(go.args(["build", "-o", &program, &program_source("echo.go")])).success();
        program
    });
    let stage = Stage::new(backend, backend);
    echo(&stage, &["env", "WARMWIRE_PREWARM=always", &PROGRAM]);
    assert_eq!(stage.client.tcp_counters().active_opens, 1);
    assert_eq!(stage.server.tcp_counters().passive_opens, 1);
}

/// The kernel client shares its host with an offloading shell, which started it.
fn a_static_program_stays_on_the_kernel(backend: Backend) {
    const LEN: usize = 1_000_000;
    let stage = Stage::new(backend, backend);
    stage.write("file", pattern(LEN));
    let _nginx = nginx(&stage);
    let (copy, address) = (stage.path("copy"), stage.address);
    let script = format!("busybox wget -q -O '{copy}' http://{address}/file && echo fetched");
    run(stage.client.program("bash").args(["-c", &script])).success();
    assert_pattern(&stage.read("copy"), LEN);
    assert_eq!(stage.client.tcp_counters().active_opens, 1);
    backend.assert_carried(stage.server.tcp_counters());
}
