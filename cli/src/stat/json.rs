//! Processes, for scripts.

use std::net::SocketAddr;

use serde::Serialize;
use serde_json::{Map, Value, json};
use warmwire_host::stats::{Carrier, Lane, Outcome, Step, Totals};

use super::process::{Process, families, reason, state};
use super::udp::{self, Udp};

#[derive(Serialize)]
pub struct Listing<'a> {
    processes: Vec<Entry<'a>>,
    families: Vec<Value>,
}

#[derive(Serialize)]
struct Entry<'a> {
    pid: u32,
    name: &'a str,
    family: Option<u64>,
    warnings: &'a [String],
    sockets: Vec<Socket<'a>>,
    udp_sockets: Value,
    lanes: Value,
    warm_up: &'a [Step],
    connects: Value,
}

#[derive(Serialize)]
struct Socket<'a> {
    fd: i32,
    offloaded: bool,
    reason: Option<&'a str>,
    lane: Option<u8>,
    shared_memory: bool,
    state: &'static str,
    local: Option<SocketAddr>,
    remote: Option<SocketAddr>,
    receive_queue: u64,
    send_queue: u64,
    rtt_us: Option<u32>,
    retransmits: Option<u32>,
}

impl<'a> Listing<'a> {
    pub fn of(processes: &'a [Process]) -> Self {
        Self {
            processes: processes.iter().map(entry).collect(),
            families: families(processes).into_iter().map(family).collect(),
        }
    }
}

fn entry(process: &Process) -> Entry<'_> {
    let report = &process.report;
    let sockets = report.sockets.iter().map(|socket| Socket {
        fd: socket.fd,
        offloaded: reason(socket).is_none(),
        reason: reason(socket),
        lane: process.lane_of(socket).map(|lane| lane.index),
        shared_memory: socket.carrier == Carrier::SHARED_MEMORY,
        state: state(socket),
        local: socket.local,
        remote: socket.remote,
        receive_queue: socket.receive_queue,
        send_queue: socket.send_queue,
        rtt_us: socket.rtt_us,
        retransmits: socket.retransmits,
    });
    let buckets = report
        .connects
        .buckets()
        .map(|(bound, count)| json!({ "up_to_us": bound, "count": count }));
    Entry {
        pid: process.pid,
        name: &process.name,
        family: process.totals.as_ref().map(|totals| totals.identity),
        warnings: &report.warnings,
        sockets: sockets.collect(),
        udp_sockets: process.udp.sockets.iter().map(udp::json::socket).collect(),
        lanes: (report.lanes.iter().map(|it| lane(it, &process.udp))).collect(),
        warm_up: &report.warm_up,
        connects: buckets.collect(),
    }
}

fn family((totals, members): (&Totals, Vec<u32>)) -> Value {
    let sums = (Outcome::ALL.iter()).map(|&it| (it.code().to_owned(), totals.sum(it).into()));
    let explained = totals
        .list
        .iter()
        .filter(|it| it.outcome != Outcome::Offloaded);
    let reasons = explained.map(|total| {
        json!({
            "outcome": total.outcome.code(),
            "reason": total.cause.code,
            "name": Some(&total.cause.name).filter(|name| !name.is_empty()),
            "meaning": total.cause.text,
            "count": total.count,
        })
    });
    json!({
        "family": totals.identity,
        "founder": totals.founder,
        "name": totals.founder_name,
        "pids": members,
        "connections": sums.collect::<Map<_, _>>(),
        "by_reason": reasons.collect::<Value>(),
    })
}

fn lane(lane: &Lane, udp: &Udp) -> Value {
    let by_name = |counters: &[(String, u64)]| -> Map<_, _> {
        counters
            .iter()
            .map(|(name, count)| (name.clone(), Value::from(*count)))
            .collect()
    };
    json!({
        "index": lane.index,
        "interface": lane.interface,
        "backend": lane.backend,
        "spin_hits": lane.spin_hits,
        "sleeps": lane.sleeps,
        "ring": by_name(&lane.ring),
        "tcp": by_name(&lane.tcp),
        "udp": udp.counters_of(lane.index).map(udp::json::counters),
    })
}
