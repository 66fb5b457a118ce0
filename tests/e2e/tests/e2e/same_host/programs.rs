//! Real programs, judged by the kernel's `OutSegs`. On loopback a request costs two segments or more.

use std::process::Command;

use warmwire_e2e::{NOBODY, PORT, can_change_user};
use warmwire_harness::{Process, run};

use super::OneHost;
use crate::program_source;

/// Proves that the kernel sent under 5% of the segments that so many exchanges would take.
#[track_caller]
fn assert_mostly_shared(host: &OneHost, before: u64, exchanges: u64) {
    let segments = host.segments() - before;
    println!("the kernel sent {segments} segments for {exchanges} exchanges");
    assert!(20 * segments < 2 * exchanges);
}

#[test]
fn redis_is_shared_also_after_bgsave() {
    let (host, port) = (OneHost::new(), PORT.to_string());
    let mut redis = host.preloaded("redis-server");
    let mut redis =
        (host.stage).serve(redis.args(["--port", &port, "--dir", &host.stage.path("")]));
    let cli = |words: &[&str]| {
        run(host.plain("redis-cli").args(["-p", &port]).args(words))
            .success()
            .stdout
    };
    let mut benchmark = host.preloaded("redis-benchmark");
    benchmark.args(["-p", &port, "-q", "-c", "10", "-n", "1000000000"]);
    let mut benchmark = Process::spawn(benchmark.args(["incr", "n"]));
    let count = || cli(&["get", "n"]).trim().parse::<u64>().unwrap_or(0);
    let mut goes_on_for = |more| {
        let (before, start) = (host.segments(), count());
        benchmark.wait_until("it has gone on", |_| count() >= start + more);
        (before, count() - start)
    };
    for _ in 0..2 {
        goes_on_for(10_000);
        let (before, requests) = goes_on_for(50_000);
        assert_mostly_shared(&host, before, requests);
        let saves = redis.stdout().matches("terminated with success").count();
        cli(&["bgsave"]);
        redis.wait_until("it has saved", |it| {
            it.stdout().matches("terminated with success").count() > saves
        });
    }
    assert_eq!(redis.stderr(), "");
}

#[test]
fn nginx_in_front_of_uvicorn_is_shared_on_both_sides() {
    const REQUESTS: u64 = 2000;
    if !can_change_user() {
        return;
    }
    let host = OneHost::new();
    let mut uvicorn = host.preloaded("uvicorn");
    uvicorn
        .current_dir(program_source(""))
        .env("PYTHONDONTWRITEBYTECODE", "1");
    let uvicorn = (host.stage.server).serve(uvicorn.args(["hello:asgi", "--no-access-log"]), 8000);
    let root = host.stage.path("");
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {root}temporary;"));
    let configuration = format!(
        "daemon off; pid {root}nginx.pid; error_log stderr warn; user nobody nogroup; events {{}}
        http {{
            {} access_log off; keepalive_requests {REQUESTS};
            upstream application {{ server 127.0.0.1:8000; keepalive 8; keepalive_requests {REQUESTS}; }}
            server {{
                listen {PORT};
                location / {{
                    proxy_pass http://application;
                    proxy_http_version 1.1;
                    proxy_set_header Connection \"\";
                }}
            }}
        }}",
        temporary.concat()
    );
    let file = host.stage.write("nginx.conf", configuration);
    let nginx = (host.stage).serve(host.preloaded("nginx").args(["-e", "stderr", "-c", &file]));
    let script = format!(
        "import http.client
connection = http.client.HTTPConnection('127.0.0.1', {PORT})
for _ in range({REQUESTS}):
    connection.request('GET', '/')
    assert int(connection.getresponse().read()) == {}",
        uvicorn.id()
    );
    let before = host.segments();
    run(host.preloaded("python3").args(["-c", &script])).success();
    assert_mostly_shared(&host, before, 2 * REQUESTS);
    assert_eq!(nginx.stderr(), "");
}

#[test]
fn postgresql_behind_pgbouncer_is_shared_on_both_sides() {
    const TRANSACTIONS: u64 = 5000;
    if !can_change_user() {
        return;
    }
    let mut host = OneHost::new();
    let programs = (host.stage.server).sh("ls -dv /usr/lib/postgresql/*/bin | tail -1");
    let (programs, data) = (programs.trim(), host.stage.path("data"));
    host.stage.server.sh(&format!(
        "cd /; install -d -o {NOBODY} '{data}'
        setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups \
            {programs}/initdb --no-sync --no-locale -A trust -U test '{data}'"
    ));
    let mut postgres = host.as_nobody(&format!("{programs}/postgres"));
    let mut postgres =
        (host.stage.server).serve(postgres.args(["-D", &data, "-F", "-k", ""]), 5432);
    postgres.wait_for_output("ready to accept connections");

    let users = host.stage.write("users", "\"test\" \"\"\n");
    let configuration = format!(
        "[databases]\npostgres = host=127.0.0.1\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {PORT}\n\
         unix_socket_dir =\nauth_type = trust\nauth_file = {users}\npool_mode = transaction\n"
    );
    let file = host.stage.write("pgbouncer.ini", configuration);
    let mut pgbouncer = host.as_nobody("pgbouncer");
    let _pgbouncer = host.stage.serve(pgbouncer.arg(file));

    let database = format!("postgresql://test@{}/postgres", host.stage.address);
    let tool = |name: &str| -> Command { host.preloaded(&format!("{programs}/{name}")) };
    let (before, script) = (host.segments(), host.stage.write("script", "select 1"));
    let count = format!("-t{TRANSACTIONS}");
    run(tool("pgbench").args(["-n", "-c2", &count, "-f", &script, &database])).success();
    assert_mostly_shared(&host, before, 2 * 2 * TRANSACTIONS);
    let rows: String = (1..=200_000).map(|n| format!("{n}\n")).collect();
    let query = ["-XAt", &database, "-c", "select generate_series(1, 200000)"];
    assert!(run(tool("psql").args(query)).success().stdout == rows);
    postgres.signal(libc::SIGINT);
    postgres.wait().success();
}
