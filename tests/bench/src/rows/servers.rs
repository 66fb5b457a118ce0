//! Real servers under their usual load generators.

use std::fs;

use tempfile::TempDir;
use warmwire_harness::{Backend, CLIENT_V4, Host, Pair, Process, run};

use crate::figure::Figure;
use crate::figure::Target::AtLeast;
use crate::plan::{Core, PORT, Plan, SERVER, assert_carried, number_after, pair};
use crate::usage::cpu_seconds;

const CLIENTS: u64 = 50;

/// What a load generator did.
pub struct Load {
    pub requests: f64,
    pub per_second: f64,
}

pub fn redis(plan: &Plan) -> Vec<Figure> {
    compare(plan, "Redis GET", 3.0, |net, client, server| {
        let _server = start_redis(plan, net, server);
        // It looks at the clock only four times a second, so a turn must not be short.
        load_redis(plan, net, client, CLIENTS, 200_000 * plan.seconds())
    })
}

/// Gives what [`per_cpu`] does.
pub fn load_redis(
    plan: &Plan,
    net: &Pair,
    backend: Backend,
    clients: u64,
    requests: u32,
) -> [f64; 2] {
    let benchmark = |test, requests: u32| {
        let mut command = plan.command(&net.client, backend, Core::Client, "redis-benchmark");
        command.args(["-h", SERVER, "-p", &PORT.to_string(), "--csv", "-t", test]);
        command.args(["-c", &clients.to_string(), "-n", &requests.to_string()]);
        run(&mut command).success().stdout
    };
    benchmark("set", 1000);
    per_cpu(net, || {
        let output = benchmark("get", requests).replace(['"', ','], " ");
        Load {
            requests: requests.into(),
            per_second: number_after(&output, "GET"),
        }
    })
}

pub fn start_redis(plan: &Plan, net: &Pair, backend: Backend) -> Process {
    let mut command = plan.command(&net.server, backend, Core::Server, "redis-server");
    command.args([
        "--port",
        &PORT.to_string(),
        "--protected-mode",
        "no",
        "--save",
        "",
    ]);
    let mut server = net.server.serve(&mut command, PORT);
    server.wait_for_output("Ready to accept");
    server
}

/// A directory with nginx's configuration and a page.
pub fn site() -> TempDir {
    let site = tempfile::tempdir().expect("a temporary directory");
    fs::write(site.path().join("index.html"), [b'x'; 600]).expect("the page");
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"));
    let configuration = format!(
        "daemon off; master_process off; user root; pid nginx.pid; error_log stderr;
         events {{ worker_connections 4096; }}
         http {{
             access_log off; keepalive_requests 100000000; sendfile on; open_file_cache max=16; {}
             server {{ listen {PORT} backlog=4096; root .; }}
         }}",
        temporary.concat()
    );
    fs::write(site.path().join("nginx.conf"), configuration).expect("the configuration");
    site
}

pub fn nginx(plan: &Plan) -> Vec<Figure> {
    let site = site();
    let variants = [
        ("nginx, kept alive", "keep-alive", 2.0),
        ("nginx, not kept alive", "close", 2.0),
    ];
    let figures = variants.map(|(name, connection, target)| {
        compare(plan, name, target, |net, client, server| {
            let _server = start_nginx(plan, &net.server, server, Core::Server, &site);
            per_cpu(net, || run_wrk(plan, net, client, CLIENTS, connection))
        })
    });
    figures.into_iter().flatten().collect()
}

/// HAProxy as Debian runs it, relaying to an nginx that shares wrk's host, core and backend.
pub fn haproxy(plan: &Plan) -> Vec<Figure> {
    let site = site();
    let configuration = format!(
        "global\n user nobody\n group nogroup\n nbthread 1\n maxconn 500
         defaults\n mode http\n timeout connect 5s\n timeout client 50s\n timeout server 50s
         frontend front\n bind :{PORT}\n default_backend back
         backend back\n server origin {CLIENT_V4}:{PORT}\n"
    );
    fs::write(site.path().join("haproxy.cfg"), configuration).expect("the configuration");
    let [kernel, ours] = plan.alternate(plan.duel(), |backend| {
        let net = pair(backend);
        // One process has the XDP queues, and wrk shares its host with nginx.
        let beside = match backend {
            Backend::Xdp | Backend::XdpMultiqueue => Backend::Packet,
            other => other,
        };
        let _origin = start_nginx(plan, &net.client, beside, Core::Client, &site);
        let mut haproxy = plan.command(&net.server, backend, Core::Server, "haproxy");
        haproxy
            .args(["-W", "-db", "-f"])
            .arg(site.path().join("haproxy.cfg"));
        let mut proxy = net.server.serve(&mut haproxy, PORT);
        proxy.wait_for_output("Loading success");
        // The worker warms at its first client.
        let mut curl = net.client.command("curl");
        run(curl.args(["-sf", &format!("http://{SERVER}:{PORT}/index.html")])).success();
        let before = net.server.tcp_counters();
        let load = run_wrk(plan, &net, beside, CLIENTS, "keep-alive");
        let kernels = (net.server.tcp_counters() - before).out_segs as f64;
        // Each request takes two segments of the proxy's.
        let is_offloaded = kernels < load.requests / 50.0;
        assert_eq!(
            is_offloaded,
            backend != Backend::Kernel,
            "{kernels} segments"
        );
        [load.per_second / 1e3]
    });
    let figure = Figure::new(plan.name("HAProxy, kept alive"), "k/s", &ours[0]);
    vec![figure.beside("kernel", &kernel[0]).target(AtLeast(1.5))]
}

pub fn start_nginx(
    plan: &Plan,
    host: &Host,
    backend: Backend,
    core: Core,
    site: &TempDir,
) -> Process {
    let mut nginx = plan.command(host, backend, core, "nginx");
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]);
    host.serve(nginx.arg(site.path()), PORT)
}

pub fn run_wrk(plan: &Plan, net: &Pair, backend: Backend, clients: u64, connection: &str) -> Load {
    let mut wrk = plan.command(&net.client, backend, Core::Client, "wrk");
    wrk.args([
        "-t1",
        &format!("-c{clients}"),
        &format!("-d{}s", plan.seconds()),
    ]);
    wrk.args(["-H", &format!("Connection: {connection}")]);
    wrk.arg(format!("http://{SERVER}:{PORT}/index.html"));
    parse_wrk(&run(&mut wrk).success().stdout)
}

pub fn parse_wrk(output: &str) -> Load {
    assert!(
        !output.contains("Socket errors") && !output.contains("Non-2xx"),
        "requests failed:\n{output}"
    );
    let total = output
        .lines()
        .find(|line| line.contains(" requests in "))
        .unwrap_or(output);
    Load {
        requests: number_after(total, ""),
        per_second: number_after(output, "Requests/sec:"),
    }
}

/// Thousands of requests for each second, and for each second of the server's CPU.
pub fn per_cpu(net: &Pair, load: impl FnOnce() -> Load) -> [f64; 2] {
    let processes = net.server.processes();
    let before = cpu_seconds(&processes);
    let Load {
        requests,
        per_second,
    } = load();
    [
        per_second / 1e3,
        requests / (cpu_seconds(&processes) - before) / 1e3,
    ]
}

/// `turn` gets the hosts, the client's backend and the server's.
fn compare(
    plan: &Plan,
    name: &str,
    target: f64,
    turn: impl Fn(&Pair, Backend, Backend) -> [f64; 2],
) -> Vec<Figure> {
    let [kernel, ours] = plan.duel();
    let ends = [(kernel, kernel), (ours, ours), (kernel, ours)];
    let [[kernel_rate, kernel_yield], [rate, _], [_, server_yield]] =
        plan.alternate(ends, |(client, server)| {
            let net = pair(server);
            let values = turn(&net, client, server);
            assert_carried(client, &net.client, 2 * CLIENTS);
            assert_carried(server, &net.server, 2 * CLIENTS);
            values
        });
    vec![
        Figure::new(plan.name(name), "k/s", &rate)
            .beside("kernel", &kernel_rate)
            .target(AtLeast(target)),
        Figure::new(
            plan.name(&format!("{name}, only the server preloaded")),
            "k/CPU s",
            &server_yield,
        )
        .beside("kernel", &kernel_yield),
    ]
}
