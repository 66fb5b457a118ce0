//! Servers that use each connection in a forked child, which takes it over from the kernel.

use std::fs::File;
use std::process::Command;

use warmwire_e2e::traffic::{assert_pattern, pattern};
use warmwire_e2e::ufw::behind_ufw;
use warmwire_e2e::{NOBODY, PORT, Stage, can_change_user};
use warmwire_harness::{Backend, Process, on_each_backend, run};

on_each_backend!(postgresql, rsync_daemon);

#[test]
fn postgresql_behind_ufw() {
    serve_pgbench(&behind_firewalls());
}

#[test]
fn rsync_daemon_behind_ufw() {
    serve_rsync(&behind_firewalls());
}

fn postgresql(backend: Backend) {
    serve_pgbench(&Stage::new(backend, backend));
}

fn rsync_daemon(backend: Backend) {
    serve_rsync(&Stage::server_on(backend));
}

fn behind_firewalls() -> Stage {
    let stage = Stage::new(Backend::Packet, Backend::Packet);
    behind_ufw(&stage.server, &[PORT]);
    behind_ufw(&stage.client, &[]);
    stage
}

/// The fewest segments that can have brought the client what it has received.
fn segments_received(stage: &Stage) -> u64 {
    let row = stage.client.sh("grep eth0: /proc/net/dev");
    let counts: Vec<u64> = row.split([' ', ':']).flat_map(str::parse).collect();
    counts[1].max(counts[0] / 1514)
}

/// Keeps an endless client running until the server's kernel has sent at most 5% of all segments.
/// Without the library, proves that it sends most of them; and so on `xdp`, where the parent has the queues.
#[track_caller]
fn assert_taken_over(stage: &Stage, client: &mut Command) {
    let count = || {
        (
            segments_received(stage),
            stage.server.tcp_counters().out_segs,
        )
    };
    let (before, mut client) = (count(), Process::spawn(client));
    let mut share = (0, 0);
    let takes_over = matches!(stage.server.backend, Backend::Packet | Backend::Verbs);
    client.wait_until("the server is offloaded", |_| {
        let now = count();
        let (all, kernel) = (now.0 - before.0, now.1 - before.1);
        share = (kernel, all);
        all > 4000 && (20 * kernel <= all || !takes_over)
    });
    println!("the kernel sent {} of {} segments", share.0, share.1);
    assert_eq!(2 * share.0 < share.1, takes_over);
    assert_eq!(client.stderr(), "");
}

/// With TLS, as Debian's package has it.
fn serve_pgbench(stage: &Stage) {
    if !can_change_user() {
        return;
    }
    let programs = (stage.server).sh("ls -dv /usr/lib/postgresql/*/bin | tail -1");
    let (programs, data) = (programs.trim(), stage.path("data"));
    // It refuses to run as root, so it gets the capabilities as a service would.
    let user = format!("setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups");
    let capable = format!(
        "{user} --inh-caps=+net_raw,+net_admin,+bpf,+ipc_lock \
         --ambient-caps=+net_raw,+net_admin,+bpf,+ipc_lock"
    );
    stage.server.sh(&format!(
        "cd /; install -d -o {NOBODY} '{data}'
         {user} {programs}/initdb --no-sync --no-locale -A trust -U test '{data}'
         cd '{data}'; echo 'hostssl all all 198.51.100.0/24 trust' >>pg_hba.conf
         {user} openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
             -subj /CN=test -keyout server.key -out server.crt 2>&1"
    ));
    let wrapper: Vec<_> = capable.split_whitespace().collect();
    let mut postgres = stage.wrapped(&stage.server, &wrapper, &format!("{programs}/postgres"));
    postgres.args(["-D", &data, "-h", &stage.ip(), "-p", &PORT.to_string()]);
    let mut postgres = stage.serve(postgres.args(["-F", "-l", "-k", ""]));
    postgres.wait_for_output("ready to accept connections");

    let database = format!("postgresql://test@{}/postgres", stage.address);
    let mut psql = stage.client.program(format!("{programs}/psql"));
    psql.args(["-XAt", &database, "-c", "select generate_series(1, 200000)"]);
    let rows: String = (1..=200_000).map(|n| format!("{n}\n")).collect();
    assert!(run(&mut psql).success().stdout == rows);
    stage
        .client
        .backend
        .assert_carried(stage.client.tcp_counters());

    let script = stage.write("script", "select 1");
    let mut pgbench = stage.client.program(format!("{programs}/pgbench"));
    assert_taken_over(
        stage,
        pgbench.args(["-n", "-c2", "-T100", "-f", &script, &database]),
    );
    stage.server.assert_began_offloaded();
    postgres.signal(libc::SIGINT);
    postgres.wait().success();
}

/// As Debian's unit starts it. Each child changes its root directory and becomes `nobody`.
fn serve_rsync(stage: &Stage) {
    const LEN: usize = 20_000_000;
    if !can_change_user() {
        return;
    }
    let (files, port) = (stage.path("files"), format!("--port={PORT}"));
    std::fs::create_dir(&files).unwrap();
    stage.write("files/pattern", pattern(LEN));
    (File::create(stage.path("files/endless")).and_then(|file| file.set_len(1 << 33))).unwrap();
    let module = format!("log file = /dev/stderr\nreverse lookup = no\n[files]\npath = {files}\n");
    let configuration = format!("--config={}", stage.write("rsyncd.conf", module));
    let mut daemon = stage.server.program("rsync");
    let _daemon =
        stage.serve_offloaded(daemon.args(["--daemon", "--no-detach", &port, &configuration]));

    let fetch = |name: &str| {
        let mut rsync = stage.client.program("rsync");
        rsync.args([
            "--sparse",
            &port,
            &format!("{}::files/{name}", stage.ip()),
            &stage.path(name),
        ]);
        rsync
    };
    run(&mut fetch("pattern")).success();
    assert_pattern(&stage.read("pattern"), LEN);
    assert_taken_over(stage, &mut fetch("endless"));
    stage.server.assert_began_offloaded();
}
