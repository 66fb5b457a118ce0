//! Runs the exchange and the feed handler on two test hosts. `scripts/tick-to-trade` builds and runs it.

use std::process::Command;

use clap::Parser;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use warmwire_harness::{Backend, Process, SERVER_V4};

const GROUP: &str = "233.252.0.1";
const PORT: u16 = 7000;
/// Each contender's orders are spread over this many turns, so that all meet the same noise.
const TURNS: u64 = 3;

/// Time a feed handler from a multicast tick to its TCP order, with and without the library.
#[derive(Parser)]
#[command(name = "scripts/tick-to-trade")]
struct Arguments {
    /// How many orders each contender sends in each of its three turns
    #[arg(long, default_value_t = 3000, value_parser = clap::value_parser!(u64).range(50..=100_000))]
    orders: u64,
}

struct Contender {
    name: &'static str,
    backend: Backend,
    spins: bool,
}

const CONTENDERS: [Contender; 3] = [
    Contender {
        name: "kernel",
        backend: Backend::Kernel,
        spins: false,
    },
    Contender {
        name: "kernel, spinning",
        backend: Backend::Kernel,
        spins: true,
    },
    Contender {
        name: "warmwire",
        backend: Backend::Packet,
        spins: false,
    },
];

fn main() {
    let orders = Arguments::parse().orders;
    let mut times = CONTENDERS.map(|_| Vec::new());
    for _ in 0..TURNS {
        for (contender, times) in CONTENDERS.iter().zip(&mut times) {
            times.extend(turn(contender, orders));
        }
    }
    println!(
        "Tick to trade over a veth pair, in microseconds, of {} orders each\n",
        TURNS * orders
    );
    println!(
        "{:<18} {:>7} {:>7} {:>7}",
        "HANDLER ON", "MEDIAN", "P90", "P99"
    );
    for (contender, mut times) in CONTENDERS.iter().zip(times) {
        times.sort_unstable();
        let [median, p90, p99] =
            [50, 90, 99].map(|percent| times[times.len() * percent / 100] as f64 / 1e3);
        println!("{:<18} {median:>7.1} {p90:>7.1} {p99:>7.1}", contender.name);
    }
}

/// Gives the nanoseconds of each order. The exchange always spins on the kernel's sockets.
fn turn(contender: &Contender, orders: u64) -> Vec<u64> {
    let (net, backend) = (contender.backend.pair(), contender.backend);
    for host in [&net.client, &net.server] {
        host.sh(&format!("ip route add {GROUP} dev eth0"));
    }
    let program = |name| {
        std::env::current_exe()
            .expect("/proc is mounted")
            .with_file_name(name)
    };
    let addresses = [format!("{GROUP}:{PORT}"), format!("{SERVER_V4}:{PORT}")];

    let mut exchange = net.server.command(program("exchange"));
    let exchange = on_core(0, exchange.args(&addresses).arg(orders.to_string()));
    net.server.wait_for_listener(PORT);
    let mut handler = net.client.preloaded(backend, program("feed-handler"));
    handler
        .env("WARMWIRE_PROFILE", "latency")
        .args(&addresses)
        .args(contender.spins.then_some("--spin"));
    let handler = on_core(1, &mut handler);

    let times = exchange.wait().success().stdout;
    let flawless = format!(
        "{} ticks, 0 missed, {orders} orders, {orders} fills\n",
        2 * orders
    );
    assert_eq!(handler.wait().success().stdout, flawless);
    // The library would still work if it left everything to the kernel, so ask the kernel.
    backend.assert_carried(net.client.tcp_counters());
    let by_kernel = net.client.udp_counters().in_datagrams;
    assert_eq!(
        by_kernel == 0,
        backend != Backend::Kernel,
        "the kernel delivered {by_kernel} ticks"
    );
    times
        .lines()
        .map(|line| line.parse().expect("a number"))
        .collect()
}

/// Starts a program on the `nth` of our cores, or on the last.
fn on_core(nth: usize, command: &mut Command) -> Process {
    let allowed = sched_getaffinity(None).expect("sched_getaffinity");
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let mut chosen = CpuSet::new();
    chosen.set(cores.take(nth + 1).last().expect("a core"));
    // The program inherits this thread's cores.
    sched_setaffinity(None, &chosen).expect("sched_setaffinity");
    let process = Process::spawn(command);
    sched_setaffinity(None, &allowed).expect("sched_setaffinity");
    process
}
