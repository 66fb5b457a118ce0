//! iperf3 on a clean link, a lossy one and a shared one.

use std::net::Ipv4Addr;
use std::process::Command;

use serde_json::Value;
use warmwire_harness::{Backend, Host, Process, Routed, SERVER_V4};

use crate::figure::Figure;
use crate::figure::Target::{AtLeast, Between};
use crate::plan::{Core, PORT, Plan, assert_carried, pair, routed};

pub fn one_stream(plan: &Plan) -> Vec<Figure> {
    clean_link(plan, 1, "iperf3, one stream")
}

pub fn four_streams(plan: &Plan) -> Vec<Figure> {
    clean_link(plan, 4, "iperf3, four streams")
}

fn clean_link(plan: &Plan, streams: u64, name: &str) -> Vec<Figure> {
    let [[kernel], [ours]] = plan.alternate(plan.duel(), |backend| {
        let net = pair(backend);
        transfer(
            plan,
            backend,
            [&net.client, &net.server],
            SERVER_V4,
            streams,
        )
    });
    vec![
        Figure::new(plan.name(name), "Gbit/s", &ours)
            .beside("kernel", &kernel)
            .target(AtLeast(1.0)),
    ]
}

pub fn loss(plan: &Plan) -> Vec<Figure> {
    let figures = [(1, "0.1%"), (10, "1%")].map(|(per_mille, share)| {
        let [[kernel], [ours]] = plan.alternate(plan.duel(), |backend| {
            let net = routed(backend);
            net.lose(per_mille);
            let rate = alone(plan, backend, &net.client, &net.server, Routed::SERVER_V4);
            assert!(net.lost() > 0, "the router dropped nothing");
            rate
        });
        Figure::new(
            plan.name(&format!("iperf3, {share} lost each way")),
            "Gbit/s",
            &ours,
        )
        .beside("kernel", &kernel)
        .target(AtLeast(1.0))
    });
    figures.into()
}

pub fn sharing(plan: &Plan) -> Vec<Figure> {
    let [[share]] = plan.alternate([plan.backend()], |backend| {
        let net = routed(backend);
        net.disable_segmentation();
        net.router
            .sh("tc qdisc add dev to-server root tbf rate 200mbit burst 32kb latency 5ms");
        let flows = [(backend, PORT), (Backend::Kernel, PORT + 1)];
        let _servers = flows.map(|(backend, port)| serve(plan, backend, &net.server, port));
        let clients = flows.map(|(backend, port)| {
            Process::spawn(&mut client(
                plan,
                backend,
                &net.client,
                Routed::SERVER_V4,
                port,
                3 * plan.seconds(),
            ))
        });
        let [ours, kernel] = clients.map(rate);
        // iperf3 makes two connections.
        assert_eq!(
            net.client.tcp_counters().active_opens,
            2,
            "only one flow is the kernel's"
        );
        [100.0 * ours / (ours + kernel)]
    });
    vec![
        Figure::new(
            plan.name("share of 200 Mbit/s beside a kernel flow"),
            "%",
            &share,
        )
        .target(Between(35.0, 65.0)),
    ]
}

pub(super) fn alone(
    plan: &Plan,
    backend: Backend,
    near: &Host,
    far: &Host,
    address: Ipv4Addr,
) -> [f64; 1] {
    transfer(plan, backend, [near, far], address, 1)
}

fn transfer(
    plan: &Plan,
    backend: Backend,
    [near, far]: [&Host; 2],
    address: Ipv4Addr,
    streams: u64,
) -> [f64; 1] {
    let _server = serve(plan, backend, far, PORT);
    let mut client = client(plan, backend, near, address, PORT, plan.seconds());
    let rate = rate(Process::spawn(client.args(["-P", &streams.to_string()])));
    // The sender's kernel may inherit a buffer's worth at exit, so only the receiver's is a proof.
    assert_carried(backend, far, 1 + streams);
    assert_eq!(
        near.tcp_counters().active_opens == 0,
        backend != Backend::Kernel,
        "not carried by {backend}"
    );
    [rate]
}

fn serve(plan: &Plan, backend: Backend, host: &Host, port: u16) -> Process {
    host.serve(
        plan.command(host, backend, Core::Server, "iperf3")
            .args(["-s", "-p", &port.to_string()]),
        port,
    )
}

fn client(
    plan: &Plan,
    backend: Backend,
    host: &Host,
    address: Ipv4Addr,
    port: u16,
    seconds: u32,
) -> Command {
    let mut command = plan.command(host, backend, Core::Client, "iperf3");
    command.args([
        "--json",
        "-c",
        &address.to_string(),
        "-p",
        &port.to_string(),
        "-t",
        &seconds.to_string(),
    ]);
    command
}

/// Gbit/s, as the receiver counted them.
pub fn rate(client: Process) -> f64 {
    let output = client.wait().success().stdout;
    let report: Value = serde_json::from_str(&output).expect("JSON");
    let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
    bits.unwrap_or_else(|| panic!("iperf3 failed: {}", report["error"])) / 1e9
}
