//! The workloads. Each function measures one row and returns its figures.

mod bulk;
mod cable;
mod crowding;
mod endurance;
mod firewall;
mod instructions;
mod latency;
mod layout;
mod neighbours;
mod overhead;
mod ports;
mod same_host;
mod saturation;
mod scale;
mod servers;
mod simulation;
mod system_calls;
mod take_over;
mod udp;

use crate::figure::Figure;
use crate::plan::Plan;

pub struct Row {
    pub name: &'static str,
    pub about: &'static str,
    pub measure: fn(&Plan) -> Vec<Figure>,
}

impl Row {
    pub fn is_among(&self, names: &[String]) -> bool {
        match names {
            [] => self.name != "endurance",
            names => names.iter().any(|name| name == self.name),
        }
    }
}

const fn row(name: &'static str, about: &'static str, measure: fn(&Plan) -> Vec<Figure>) -> Row {
    Row {
        name,
        about,
        measure,
    }
}

#[rustfmt::skip]
pub static ROWS: &[Row] = &[
    row("connect", "First and later connects, and start-up", latency::connect),
    row("time-wait", "Connects beside 20,000 of a plain program's sockets in TIME_WAIT", ports::time_wait),
    row("fixed-port", "Connects from a port of the program's own, and what its bind costs", ports::fixed_port),
    row("kernel-connect", "Connects that the kernel must make, with and without the library", ports::kernel_connect),
    row("round-trip", "sockperf, beside the blocking and the spinning kernel and the bare ring", latency::round_trip),
    row("cable-round-trip", "Modelled, with frames in memory: sockperf, beside the bare ring and the spinning kernel", cable::round_trip),
    row("cable-connect", "Modelled, with frames in memory: first and later connects", cable::connect),
    row("silence", "A round trip after half a second of silence", latency::silence),
    row("udp-round-trip", "sockperf over UDP, beside the spinning kernel and the bare ring", udp::unicast_round_trip),
    row("multicast-round-trip", "The same through a multicast group", udp::multicast_round_trip),
    row("udp-feed", "The highest rate of a 64-byte feed without loss, and a burst of 10,000", udp::feed),
    row("resolver", "One query on each new UDP socket", udp::resolver),
    row("instructions", "callgrind's counts, checked against the recorded ones", instructions::count),
    row("system-calls", "Those inside each call of a connection's life, checked against their limits", system_calls::count),
    row("layout", "How many of the functions that the usual calls run are in preload/hot-functions.txt", layout::hot_functions),
    row("redis", "GET from 50 clients; both ends preloaded, and only the server", servers::redis),
    row("nginx", "A 600-byte page, kept alive and not", servers::nginx),
    row("saturation", "Only the server preloaded, with a quarter of a core and 900 clients: Redis and nginx", saturation::servers),
    row("haproxy", "HAProxy between wrk and nginx, kept alive", servers::haproxy),
    row("iperf3", "One stream", bulk::one_stream),
    row("iperf3-parallel", "Four streams", bulk::four_streams),
    row("loss", "One stream through a router that drops 0.1% and 1%", bulk::loss),
    row("sharing", "A tbf bottleneck, shared with a kernel flow", bulk::sharing),
    row("neighbours", "A plain stream of small frames beside 1 and 30 idle preloaded processes", neighbours::bulk_rate),
    row("memory", "What each of 16 idle servers and its keeper add", neighbours::memory),
    row("idle-connections", "15,000 connections, 50 of them busy", scale::idle_connections),
    row("epoll", "epoll_wait with 10 and 10,000 idle sockets", scale::epoll),
    row("routes", "Connects with one route and with 10,000", scale::routes),
    row("firewall", "Connects behind no rules, behind 5,000 services, and where the kernel must make them", firewall::connects),
    row("threads", "Eight busy threads on two cores", crowding::threads),
    row("hog", "The same beside a process that never waits", crowding::threads_beside_a_hog),
    row("processes", "30 busy processes on two cores", crowding::processes),
    row("lanes", "Two threads, with a lane each and with one for both", scale::lanes),
    row("shell", "A loop of commands that open no socket", overhead::shell),
    row("hand-off", "Giving a connection to the kernel", overhead::hand_off),
    row("take-over", "Lifting a busy connection out of the kernel", take_over::delay_and_pause),
    row("pgbench", "PostgreSQL, whose forked backends take their connections over", take_over::pgbench),
    row("crash", "How soon the peers of a killed process learn of it", overhead::crash),
    row("fork", "fork with 1,000 connections", overhead::fork),
    row("idle", "An idle server and its keeper", overhead::idle),
    row("stat", "warmwire stat on 10,000 connections", scale::stat),
    row("local-round-trip", "Both ends on one host: sockperf", same_host::round_trip),
    row("local-redis", "Both ends on one host: GET from 50 clients", same_host::redis),
    row("local-nginx", "Both ends on one host: a 600-byte page, kept alive", same_host::nginx),
    row("local-iperf3", "Both ends on one host: one stream", same_host::iperf3),
    row("local-crowded", "Both ends on one core, and eight pairs on two", same_host::crowded),
    row("local-overhead", "One host: a connection for each request, and only one end preloaded", same_host::overhead),
    row("local-memory", "One host: a connection that was busy and is idle", same_host::memory),
    row("simulation", "Goodput on simulated paths, and an idle connection's size", simulation::targets),
    row("million", "The engine's work with a million connections", simulation::million),
    row("endurance", "Ten minutes of churn and bulk with loss (30 s with --quick)", endurance::run),
];
