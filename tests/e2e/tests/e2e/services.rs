//! gRPC and MariaDB under load, as their manuals and Debian's packages set them up.

use std::process::Command;

use warmwire_e2e::ufw::behind_ufw;
use warmwire_e2e::{End, PORT, Stage, can_change_user};
use warmwire_harness::{Backend, Finished, Process, on_each_backend, run};

use crate::{io_uring, program_source};

on_each_backend!(grpc);

fn frames_received(end: &End) -> u64 {
    let table = end.sh("grep eth0: /proc/net/dev");
    let packets = table.split([' ', ':']).filter(|it| !it.is_empty()).nth(2);
    packets.and_then(|it| it.parse().ok()).expect(&table)
}

/// For the client and the server: the segments that its kernel sent, and the frames that came from it.
fn sent(stage: &Stage) -> [(u64, u64); 2] {
    let ways = [
        (&stage.client, &stage.server),
        (&stage.server, &stage.client),
    ];
    ways.map(|(from, to)| (from.tcp_counters().out_segs, frames_received(to)))
}

/// Whether each end's kernel has sent at most 5% since `before`.
fn is_mostly_offloaded(before: [(u64, u64); 2], now: [(u64, u64); 2]) -> [bool; 2] {
    [0, 1].map(|end| {
        let (kernel, all) = (now[end].0 - before[end].0, now[end].1 - before[end].1);
        all >= 200 && 20 * kernel <= all
    })
}

/// Runs a client to its end. Without the library, proves that the check can fail.
#[track_caller]
fn run_offloaded(stage: &Stage, client: &mut Command) -> Finished {
    let before = sent(stage);
    let (finished, now) = (run(client).success(), sent(stage));
    println!("by the kernel, and in all: {before:?}, then {now:?}");
    let expected = [stage.client.offloads(), stage.server.offloads()];
    assert_eq!(is_mostly_offloaded(before, now), expected);
    finished
}

fn behind_firewalls() -> Stage {
    let stage = Stage::new(Backend::Packet, Backend::Packet);
    behind_ufw(&stage.server, &[PORT]);
    behind_ufw(&stage.client, &[]);
    stage
}

fn grpc_program(end: &End) -> Command {
    // Debian's own, which has its packages.
    let mut python = end.program("/usr/bin/python3");
    python.arg(program_source("grpc_echo.py"));
    python
}

fn grpc_server(stage: &Stage) -> Process {
    let mut server = grpc_program(&stage.server);
    let mut server = Process::spawn(server.args(["serve", &format!("[::]:{PORT}")]));
    server.wait_for_output("serving");
    server
}

fn grpc_client(stage: &Stage, calls: u32) -> Command {
    let mut client = grpc_program(&stage.client);
    client.args(["call", &stage.address.to_string(), &calls.to_string()]);
    client
}

fn grpc(backend: Backend) {
    let stage = Stage::new(backend, backend);
    let _server = grpc_server(&stage);
    let output = run_offloaded(&stage, &mut grpc_client(&stage, 800));
    assert_eq!(output.stdout, "800 calls\n");
    stage.client.assert_began_offloaded();
    stage.server.assert_began_offloaded();
}

#[test]
fn grpc_behind_ufw() {
    let stage = behind_firewalls();
    let _server = grpc_server(&stage);
    let output = run_offloaded(&stage, &mut grpc_client(&stage, 800));
    assert_eq!(output.stdout, "800 calls\n");
}

/// As Debian's unit starts it, with the capabilities that our drop-in adds.
const AS_SERVICE: &[&str] = &[
    "setpriv",
    "--reuid=mysql",
    "--regid=mysql",
    "--clear-groups",
    "--inh-caps=+net_raw,+net_admin,+bpf,+ipc_lock",
    "--ambient-caps=+net_raw,+net_admin,+bpf,+ipc_lock",
];

/// MariaDB with the package's configuration, but for its paths and address.
fn mariadb(stage: &Stage, wrapper: &[&str], options: &[&str]) -> Process {
    let data = stage.path("data");
    // A server that starts deletes the temporary tables that it finds, so none may share `/tmp`.
    let temporary = stage.path("tmp");
    stage.server.sh(&format!(
        "install -d -o mysql -g mysql '{data}' '{temporary}'
         mariadb-install-db --user=mysql --datadir='{data}' --tmpdir='{temporary}' \
             --skip-test-db --skip-name-resolve"
    ));
    let start = "CREATE DATABASE shop;
        CREATE USER clerk@'198.51.100.%' IDENTIFIED BY 'secret';
        GRANT ALL ON *.* TO clerk@'198.51.100.%';
        CREATE TABLE shop.orders (id SERIAL, note TEXT) ENGINE InnoDB;\n";
    let mut server = stage.wrapped(&stage.server, wrapper, "/usr/sbin/mariadbd");
    server.args(options).args([
        format!("--datadir={data}"),
        format!("--tmpdir={temporary}"),
        format!("--socket={data}/socket"),
        format!("--pid-file={data}/pid"),
        format!("--init-file={}", stage.write("start.sql", start)),
        format!("--bind-address={}", stage.ip()),
        format!("--port={PORT}"),
    ]);
    let mut server = Process::spawn(&mut server);
    server.wait_for_output("ready for connections");
    server
}

fn mariadb_client(stage: &Stage, program: &str) -> Command {
    let mut client = stage.client.program(program);
    client.args([
        "-h",
        &stage.ip(),
        "-P",
        &PORT.to_string(),
        "-uclerk",
        "-psecret",
    ]);
    client
}

/// The export makes InnoDB write its pages, through its ring if it has one.
fn write_orders(stage: &Stage) {
    let write = "INSERT orders (note) SELECT REPEAT('x', 1000) FROM seq_1_to_2000;
        FLUSH TABLES orders FOR EXPORT; UNLOCK TABLES; SELECT COUNT(*) FROM orders";
    let output = run(mariadb_client(stage, "mariadb").args(["-Ne", write, "shop"])).success();
    assert_eq!(output.stdout, "2000\n");
}

fn slap(stage: &Stage, queries: u32) -> Command {
    let mut slap = mariadb_client(stage, "mariadb-slap");
    slap.args(["--concurrency=2", "--create-schema=shop"]);
    slap.arg("--query=SELECT note FROM orders WHERE id = 7");
    slap.arg(format!("--number-of-queries={queries}"));
    slap
}

fn load_mariadb(stage: &Stage, mut server: Process) {
    write_orders(stage);
    let report = run_offloaded(stage, &mut slap(stage, 4000));
    assert!(report.stdout.contains("queries per client: 2000"));
    assert!(!report.stderr.contains("Cannot run"), "{}", report.stderr);
    server.signal(libc::SIGTERM);
    server.wait().success();
}

#[test]
fn mariadb_with_io_uring() {
    if can_change_user() && io_uring::is_allowed() {
        let stage = Stage::new(Backend::Packet, Backend::Packet);
        let server = mariadb(&stage, AS_SERVICE, &[]);
        let files = stage.server.sh(&format!("ls -l /proc/{}/fd", server.id()));
        assert!(files.contains("[io_uring]"), "{}", server.stderr());
        load_mariadb(&stage, server);
    }
}

#[test]
fn mariadb_that_drops_root_and_has_no_native_aio() {
    if can_change_user() {
        let stage = Stage::new(Backend::Packet, Backend::Packet);
        let options = ["--user=mysql", "--innodb-use-native-aio=0"];
        load_mariadb(&stage, mariadb(&stage, &["env"], &options));
    }
}

#[test]
fn mariadb_behind_ufw() {
    if can_change_user() {
        let stage = behind_firewalls();
        load_mariadb(&stage, mariadb(&stage, AS_SERVICE, &[]));
    }
}
