//! gRPC and MariaDB under load, as their manuals and Debian's packages set them up.

use warmwire_e2e::{End, PORT, Stage, can_change_user};
use warmwire_harness::{Backend, Process, on_each_backend, run};

use crate::{io_uring, program_source};

on_each_backend!(grpc);

fn frames_received(end: &End) -> u64 {
    let table = end.sh("grep eth0: /proc/net/dev");
    let packets = table.split([' ', ':']).filter(|it| !it.is_empty()).nth(2);
    packets.and_then(|it| it.parse().ok()).expect(&table)
}

/// Proves that each kernel sent at most 5% of the frames that reached the other host during `load`.
/// Without the library, proves that the check can fail.
#[track_caller]
fn assert_mostly_offloaded(stage: &Stage, load: impl FnOnce()) {
    let ways = [
        (&stage.client, &stage.server),
        (&stage.server, &stage.client),
    ];
    let count = || ways.map(|(from, to)| (from.tcp_counters().out_segs, frames_received(to)));
    let before = count();
    load();
    for ((before, after), (end, _)) in before.into_iter().zip(count()).zip(ways) {
        let (kernel, all) = (after.0 - before.0, after.1 - before.1);
        println!("{}: the kernel sent {kernel} of {all}", end.backend);
        assert_eq!(20 * kernel <= all, end.offloads());
    }
}

fn load_grpc(stage: &Stage, calls: u32) {
    let python = |end: &End| {
        // Debian's own, which has its packages.
        let mut python = end.program("/usr/bin/python3");
        python.arg(program_source("grpc_echo.py"));
        python
    };
    let mut server = Process::spawn(python(&stage.server).args(["serve", &format!("[::]:{PORT}")]));
    server.wait_for_output("serving");
    assert_mostly_offloaded(stage, || {
        let arguments = ["call", &stage.address.to_string(), &calls.to_string()];
        let output = run(python(&stage.client).args(arguments)).success();
        assert_eq!(output.stdout, format!("{calls} calls\n"));
    });
}

fn grpc(backend: Backend) {
    let stage = Stage::new(backend, backend);
    load_grpc(&stage, 400);
    stage.client.assert_began_offloaded();
    stage.server.assert_began_offloaded();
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
    stage.server.sh(&format!(
        "install -d -o mysql -g mysql '{data}'
         mariadb-install-db --user=mysql --datadir='{data}' --skip-test-db --skip-name-resolve"
    ));
    let start = "CREATE DATABASE shop;
        CREATE USER clerk@'198.51.100.%' IDENTIFIED BY 'secret';
        GRANT ALL ON *.* TO clerk@'198.51.100.%';
        CREATE TABLE shop.orders (id SERIAL, note TEXT) ENGINE InnoDB;\n";
    let mut server = stage.wrapped(&stage.server, wrapper, "/usr/sbin/mariadbd");
    server.args(options).args([
        format!("--datadir={data}"),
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

fn load_mariadb(stage: &Stage, mut server: Process) {
    let client = |program: &str, arguments: &[&str]| {
        let mut client = stage.client.program(program);
        client.args(["-h", &stage.ip(), "-P", &PORT.to_string()]);
        run(client.args(["-uclerk", "-psecret"]).args(arguments)).success()
    };
    // The export makes InnoDB write its pages, through its ring if it has one.
    let write = "INSERT orders (note) SELECT REPEAT('x', 1000) FROM seq_1_to_2000;
        FLUSH TABLES orders FOR EXPORT; UNLOCK TABLES; SELECT COUNT(*) FROM orders";
    assert_eq!(client("mariadb", &["-Ne", write, "shop"]).stdout, "2000\n");
    assert_mostly_offloaded(stage, || {
        let query = "--query=SELECT note FROM orders WHERE id = 7";
        let load = ["--concurrency=2", "--number-of-queries=20000"];
        let report = client(
            "mariadb-slap",
            &[&load[..], &["--create-schema=shop", query]].concat(),
        );
        assert!(report.stdout.contains("queries per client: 10000"));
        assert!(!report.stderr.contains("Cannot run"), "{}", report.stderr);
    });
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
