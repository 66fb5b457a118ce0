//! Servers whose workers share a listener, set up as Debian or their manuals do it, under wrk.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use warmwire_e2e::servers::flawless_requests;
use warmwire_e2e::ufw::behind_ufw;
use warmwire_e2e::{PORT, Stage, can_change_user, usage};
use warmwire_harness::{
    Backend, CLIENT_V4, PATIENCE, Process, TcpCounters, time_limit, wait_until,
};

use crate::{peer, program_source};

/// `xdp` is left out: only one process has its queues, and these servers have several.
macro_rules! with_and_without_ufw {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            with_and_without_ufw!(@ $test: packet Packet false, verbs Verbs false, ufw Packet true);
        }
    )+};
    (@ $test:ident: $($name:ident $backend:ident $ufw:literal),+) => {$(
        #[test]
        fn $name() {
            let _limit = super::time_limit(super::PATIENCE * 2);
            if super::can_change_user() {
                super::$test(&super::stage(super::Backend::$backend, $ufw));
            }
        }
    )+};
}

with_and_without_ufw!(
    haproxy_stays_offloaded_through_reloads,
    uvicorn_workers_are_offloaded,
    gunicorn_threads_are_offloaded,
    apache_prefork_is_offloaded,
    a_socket_activated_server_is_offloaded,
);

fn stage(backend: Backend, has_ufw: bool) -> Stage {
    let stage = Stage::server_on(backend);
    if has_ufw {
        behind_ufw(&stage.server, &[PORT]);
    }
    stage.write("page", "hello\n");
    stage
}

/// wrk on the plain kernel, whose counters therefore show every segment.
struct Load<'a> {
    stage: &'a Stage,
    wrk: Process,
    before: [TcpCounters; 2],
}

fn segments(counters: TcpCounters) -> u64 {
    counters.in_segs + counters.out_segs
}

impl<'a> Load<'a> {
    fn start(stage: &'a Stage, connection: &str) -> Self {
        let before = [&stage.client, &stage.server].map(|end| end.tcp_counters());
        let mut wrk = stage.client.program("wrk");
        wrk.args("--threads 1 --connections 8 --duration 200s --timeout 200s".split(' '));
        wrk.args(["--header", &format!("Connection: {connection}")]);
        let wrk = Process::spawn(wrk.arg(format!("http://{}/page", stage.address)));
        Self { stage, wrk, before }
    }

    fn go_on_for(&mut self, more_segments: u64) {
        let count = || segments(self.stage.client.tcp_counters());
        let enough = count() + more_segments;
        (self.wrk).wait_until("the server has had work", |_| count() >= enough);
    }

    /// Proves that no request failed. Gives what the client's kernel and the server's counted.
    #[track_caller]
    fn finish(mut self) -> [TcpCounters; 2] {
        let all = self.stage.client.tcp_counters() - self.before[0];
        let kernels = self.stage.server.tcp_counters() - self.before[1];
        self.wrk.signal(libc::SIGINT);
        let requests = flawless_requests(&self.wrk.wait().success().stdout);
        let share = 100.0 - 100.0 * segments(kernels) as f64 / segments(all) as f64;
        println!("{requests} requests, {share:.2}% offloaded; client {all:?}; server {kernels:?}");
        [all, kernels]
    }

    /// Also proves that the server's kernel had at most 5% of the segments, and gives its counters.
    /// What the workers' start costs depends on the machine's speed, so the load goes on until that
    /// is made up for.
    #[track_caller]
    fn assert_offloaded(mut self) -> TcpCounters {
        let (stage, [client, server]) = (self.stage, self.before);
        self.wrk
            .wait_until("the kernel's share is under 4.8%", |_| {
                let kernels = segments(stage.server.tcp_counters() - server);
                kernels * 21 <= segments(stage.client.tcp_counters() - client)
            });
        let [all, kernels] = self.finish();
        assert!(segments(kernels) * 20 <= segments(all));
        kernels
    }
}

/// Starts a server, and waits for `count` lines with `text`.
fn start(command: &mut Command, count: usize, text: &str) -> Process {
    let mut server = Process::spawn(command);
    server.wait_until("it is ready", |it| {
        (it.stdout() + &it.stderr()).matches(text).count() >= count
    });
    server
}

fn python(stage: &Stage, program: &str) -> Command {
    let mut command = stage.server.program(program);
    command.env("PYTHONDONTWRITEBYTECODE", "1");
    command.current_dir(program_source(""));
    command
}

/// Debian's `global` and `defaults`, and its unit's command line.
fn haproxy_stays_offloaded_through_reloads(stage: &Stage) {
    let (root, origin) = (stage.path(""), format!("{CLIENT_V4}:{PORT}"));
    let mut http = peer(&stage.client, &[&format!("listen {origin}"), "serve-http"]);
    let _origin = stage.client.serve(&mut http, PORT);
    std::fs::create_dir(stage.path("jail")).unwrap();
    // Without the last option, an old worker closes idle connections under the client's next request.
    let configuration = format!(
        "global\n chroot {root}jail\n user nobody\n group nogroup\n daemon\n maxconn 500
             stats socket {root}admin.sock mode 660 level admin
         defaults\n mode http\n timeout connect 100s\n timeout client 100s\n timeout server 100s
             option idle-close-on-response
         frontend front\n bind :{PORT}\n default_backend back
         backend back\n server origin {origin}\n"
    );
    let file = stage.write("haproxy.cfg", configuration);
    let mut haproxy = stage.server.program("haproxy");
    haproxy.args(["-Ws", "-f", &file, "-p", &stage.path("haproxy.pid")]);
    let mut haproxy = start(
        haproxy.args(["-S", &stage.path("master.sock")]),
        1,
        "Loading success",
    );
    let mut load = Load::start(stage, "keep-alive");
    for reload in 1..=3 {
        load.go_on_for(40_000);
        haproxy.signal(libc::SIGUSR2);
        haproxy.wait_until("the old worker has gone", |it| {
            it.stderr().matches("exited with code 0").count() == reload
        });
    }
    load.go_on_for(40_000);
    load.assert_offloaded();
    assert!(!haproxy.stderr().contains("warmwire"));
    assert_new_clients_skip_the_kernel(stage);
}

/// Short connections are offloaded only if the workers have divided the listener among them.
fn assert_new_clients_skip_the_kernel(stage: &Stage) {
    let mut load = Load::start(stage, "close");
    load.go_on_for(5_000);
    let [all, kernels] = load.finish();
    assert!(kernels.passive_opens * 20 <= all.active_opens);
}

fn uvicorn_workers_are_offloaded(stage: &Stage) {
    let mut uvicorn = python(stage, "uvicorn");
    uvicorn.args([
        "hello:asgi",
        "--host",
        "0.0.0.0",
        "--port",
        &PORT.to_string(),
    ]);
    uvicorn.args(["--workers", "2", "--no-access-log"]);
    let _uvicorn = start(&mut uvicorn, 2, "startup complete");
    wait_until("it listens", || !stage.server.sh("ss -Htl").is_empty());
    let mut load = Load::start(stage, "keep-alive");
    load.go_on_for(15_000);
    load.assert_offloaded();
    assert_new_clients_skip_the_kernel(stage);
}

fn gunicorn_threads_are_offloaded(stage: &Stage) {
    let mut gunicorn = python(stage, "gunicorn");
    gunicorn.args(["hello:wsgi", "--bind", &format!("0.0.0.0:{PORT}")]);
    gunicorn.args(["--workers", "2", "--threads", "4"]);
    let _gunicorn = start(&mut gunicorn, 2, "Booting worker");
    let mut load = Load::start(stage, "keep-alive");
    load.go_on_for(15_000);
    load.assert_offloaded();
}

/// Debian's `apache2.conf` and `mpm_prefork.conf`.
fn apache_prefork_is_offloaded(stage: &Stage) {
    let root = stage.path("");
    let modules = ["mpm_prefork", "authz_core"]
        .map(|it| format!("LoadModule {it}_module /usr/lib/apache2/modules/mod_{it}.so\n"))
        .concat();
    let configuration = format!(
        "{modules}ServerName server\nServerRoot {root}\nDocumentRoot {root}\nDefaultRuntimeDir {root}
         PidFile apache.pid\nErrorLog \"|/bin/cat\"\nUser nobody\nGroup nogroup\nListen {PORT}
         KeepAlive On\nMaxKeepAliveRequests 100\nKeepAliveTimeout 100
         StartServers 5\nMinSpareServers 5\nMaxSpareServers 10\nMaxRequestWorkers 150\n"
    );
    let file = stage.write("apache2.conf", configuration);
    let mut apache = stage.server.program("apache2");
    let _apache = start(
        apache.args(["-DFOREGROUND", "-f", &file]),
        1,
        "resuming normal",
    );
    let mut load = Load::start(stage, "keep-alive");
    load.go_on_for(60_000);
    load.assert_offloaded();
}

/// As under systemd, the manager keeps its copy of the listener.
fn a_socket_activated_server_is_offloaded(stage: &Stage) {
    let listener = stage.listen();
    let mut manager = stage.server.program("sh");
    let unit = "LISTEN_FDS=1 LISTEN_PID=$$ exec gunicorn hello:wsgi --threads 4 3<&0 </dev/null";
    manager.args(["-c", unit]).current_dir(program_source(""));
    manager.env("PYTHONDONTWRITEBYTECODE", "1");
    let copy = std::os::fd::OwnedFd::from(listener.try_clone().unwrap());
    let mut gunicorn = Process::spawn_with_input(&mut manager, copy);
    gunicorn.wait_for_output("Booting worker");
    let mut load = Load::start(stage, "keep-alive");
    load.go_on_for(15_000);
    assert!(load.assert_offloaded().passive_opens >= 8);
}

#[test]
fn nginx_stays_offloaded_after_a_binary_upgrade() {
    let _limit = time_limit(PATIENCE * 2);
    if !can_change_user() {
        return;
    }
    let stage = stage(Backend::Packet, false);
    let root = stage.path("");
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {root}temporary;"))
        .concat();
    // The new binary gets only the variables that `env` names.
    let configuration = format!(
        "user nobody nogroup; worker_processes 2; env LD_PRELOAD; pid {root}nginx.pid; events {{}}
         http {{ {temporary} access_log off; server {{ listen {PORT}; root {root}; }} }}"
    );
    let file = stage.write("nginx.conf", configuration);
    let mut nginx = stage.server.program("/usr/sbin/nginx");
    let _daemon = Process::spawn(nginx.args(["-e", &stage.path("log"), "-c", &file]));
    let wait_for_master = |old: Option<u32>| {
        let read = || {
            std::fs::read_to_string(stage.path("nginx.pid"))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let is_new = |id: &u32| Some(*id) != old && usage::children(*id).len() == 2;
        wait_until("a new master has its workers", || {
            read().filter(is_new).is_some()
        });
        read().unwrap()
    };
    let send = |id: u32, signal| kill_process(Pid::from_raw(id as i32).unwrap(), signal).unwrap();
    let old = wait_for_master(None);
    let mut load = Load::start(&stage, "close");
    load.go_on_for(5_000);
    send(old, Signal::USR2);
    wait_for_master(Some(old));
    send(old, Signal::QUIT);
    wait_until("the old master has gone", || {
        !stage.server.processes().contains(&old)
    });
    load.go_on_for(5_000);
    load.finish();
    assert_new_clients_skip_the_kernel(&stage);
}
