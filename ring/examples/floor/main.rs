//! Each backend's floor: frames bounced between two bare rings, with no protocol stack, as JSON.
//!
//! `cargo run --release -p warmwire-ring --example floor -- [ROUND_TRIPS] [tcp|udp|multicast] [BACKEND...]`
//!
//! It makes two test hosts and runs itself in each, on a processor of its own.

mod player;

use std::io::{BufRead, BufReader};
use std::process::{Child, ExitCode, Stdio};
use std::time::Instant;

use serde_json::{Value, json};
use warmwire_harness::{Host, PATIENCE, is_real_root, time_limit};
use warmwire_ring::Backend;

use player::{INTERFACE, Role, Traffic};

const USAGE: &str =
    "usage: floor [ROUND_TRIPS, 1 to 10000000] [tcp|udp|multicast] [packet] [xdp] [verbs]";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let role = arguments.iter().find_map(|word| Role::named(word));
    let (mut round_trips, mut backends) = (100_000, Vec::new());
    let traffic = arguments.iter().find_map(|word| Traffic::named(word));
    let traffic = traffic.unwrap_or(Traffic::Tcp);
    let is_unread = |word: &&String| Role::named(word).is_none() && *word != traffic.name();
    for word in arguments.iter().filter(is_unread) {
        match (word.parse(), serde_json::from_value::<Backend>(json!(word))) {
            (Ok(count @ 1..=10_000_000), _) => round_trips = count,
            (_, Ok(backend)) => backends.push(backend),
            _ => {
                eprintln!("cannot use {word:?}\n{USAGE}");
                return ExitCode::from(2);
            }
        }
    }
    if backends.is_empty() {
        backends = vec![Backend::Packet, Backend::Xdp, Backend::Verbs];
    }
    match role {
        Some(role) => player::play(role, backends[0], traffic, round_trips),
        None => {
            let results = backends
                .iter()
                .map(|&backend| (backend.to_string(), measure(backend, traffic, round_trips)));
            println!("{:#}", Value::Object(results.collect()));
        }
    }
    ExitCode::SUCCESS
}

fn measure(backend: Backend, traffic: Traffic, round_trips: usize) -> Value {
    if backend == Backend::Xdp && !is_real_root() {
        return json!({ "skipped": "needs real root" });
    }
    if (backend, traffic) == (Backend::Xdp, Traffic::Multicast) {
        return json!({ "skipped": "xdp leaves multicast to the kernel" });
    }
    let _limit = time_limit(PATIENCE * 2);
    let (client, server) = (Host::new(), Host::new());
    client.link(INTERFACE, &server, INTERFACE, "");
    let start = |host: &Host, role: Role| {
        let mac = role.mac().map(|byte| format!("{byte:02x}")).join(":");
        host.sh(&format!("ip link set {INTERFACE} address {mac}"));
        host.command(std::env::current_exe().expect("this program's path"))
            .args([
                role.name(),
                traffic.name(),
                &backend.to_string(),
                &round_trips.to_string(),
            ])
            .stdout(Stdio::piped())
            .spawn()
            .expect("starting a player")
    };
    let mut echo = start(&server, Role::Echo);
    report_of(&mut echo);
    let mut ping = start(&client, Role::Ping);
    let mut report = report_of(&mut ping);
    let reported = Instant::now();
    assert!(ping.wait().expect("the player's status").success());
    report["exit_ms"] = json!(reported.elapsed().as_micros() as f64 / 1e3);
    report["modelled"] = json!(backend == Backend::Verbs);
    assert!(echo.wait().expect("the player's status").success());
    report
}

fn report_of(player: &mut Child) -> Value {
    let mut line = String::new();
    let mut output = BufReader::new(player.stdout.as_mut().expect("a pipe"));
    output
        .read_line(&mut line)
        .expect("reading a player's report");
    serde_json::from_str(&line).expect("the player failed; see its message")
}
