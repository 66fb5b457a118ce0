//! `stress SEED SECONDS LISTEN PEER...`: threads connect, accept, send, receive, `dup2`, close,
//! fork, spawn and signal each other at random, and check every result against what the kernel
//! could give. The test of the same name is its peer.
//!
//! It prints "listening", and at the end its [`Totals`] and the length of its [`log`]. At the first wrong result, or when its
//! input ends, it shows what each thread did last and exits with 1.

mod calls;
mod children;
mod history;
mod log;
mod stream;
mod worker;

use std::io::Read;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use worker::Worker;

const WORKERS: usize = 4;

/// What the peer must have seen, and what the kernel's counters are compared with.
#[derive(Default)]
struct Totals {
    connections: AtomicUsize,
    stream_bytes: AtomicUsize,
}

/// What the workers share.
struct Run {
    start: Instant,
    length: Duration,
    /// `STRESS_LONGEST`: the most bytes that an ordinary connection echoes.
    longest: usize,
    listener: Socket,
    peers: Vec<SocketAddr>,
    /// Each worker's thread id, or zero before it starts.
    threads: [AtomicI32; WORKERS],
    totals: Totals,
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let number = |nth: usize| arguments[nth].parse::<u64>().expect("a number");
    let address = |text: &String| text.parse::<SocketAddr>().expect("an address");
    history::show_on_panic();
    thread::spawn(|| {
        let _ = std::io::stdin().read_to_end(&mut Vec::new());
        panic!("stopped by the test");
    });
    let run = Run {
        listener: listen(address(&arguments[2])).expect("listening"),
        peers: arguments[3..].iter().map(address).collect(),
        start: Instant::now(),
        length: Duration::from_secs(number(1)),
        longest: std::env::var("STRESS_LONGEST").map_or(10_000, |it| it.parse().expect("a number")),
        threads: Default::default(),
        totals: Totals::default(),
    };
    println!("listening");

    let mut random = fastrand::Rng::with_seed(number(0));
    let mut workers: Vec<_> = (0..WORKERS)
        .map(|index| Worker::new(&run, index, random.fork()))
        .collect();
    log::open();
    workers[0].replace_log();
    thread::scope(|scope| {
        for worker in workers {
            scope.spawn(|| worker.work());
        }
    });
    let Totals {
        connections,
        stream_bytes,
    } = &run.totals;
    println!(
        "{} {} {}",
        connections.load(Relaxed),
        stream_bytes.load(Relaxed),
        log::close()
    );
}

/// It is close-on-exec, since one that survives an `exec` stays on the kernel for good.
fn listen(address: SocketAddr) -> std::io::Result<Socket> {
    let listener = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    listener.bind(&address.into())?;
    listener.listen(128)?;
    Ok(listener)
}
