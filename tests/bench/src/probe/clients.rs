//! Clients of the echo servers.

use std::io::{Read, Write, stdin};
use std::net::{IpAddr, TcpStream};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use super::epoll::Epoll;
use super::{MESSAGE, micros, open, open_to, round_trip};
use crate::figure::{median, quantile};
use crate::plan::PORT;

/// Prints the median, in microseconds.
pub fn after_silence(count: usize) {
    let stream = open();
    (0..100).for_each(|_| round_trip(&stream));
    let times = (0..count).map(|_| {
        thread::sleep(Duration::from_millis(500));
        micros(|| round_trip(&stream))
    });
    println!("{}", median(&times.collect::<Vec<_>>()));
}

/// Prints the median, in microseconds.
pub fn connects(server: IpAddr, count: usize) {
    let times = (0..count).map(|_| {
        let mut stream = None;
        let time = micros(|| stream = TcpStream::connect((server, PORT)).ok());
        round_trip(&stream.expect("connect"));
        time
    });
    println!("{}", median(&times.collect::<Vec<_>>()));
}

/// Pauses before and after it opens the idle connections, and at the end.
pub fn crowd(idle: usize, busy: usize, length: Duration) {
    let mut epoll = Epoll::new();
    let mut streams = Vec::with_capacity(busy + idle);
    for (count, stage) in [(busy, "empty"), (idle, "full")] {
        for _ in 0..count {
            let stream = open();
            epoll.add(&stream, streams.len());
            streams.push(stream);
        }
        pause(stage);
    }
    let mut message = [0; MESSAGE];
    for stream in &mut streams[..busy] {
        stream.write_all(&message).expect("send");
    }
    let (start, mut answers) = (Instant::now(), 0);
    while start.elapsed() < length {
        for key in epoll.wait(-1) {
            streams[key].read_exact(&mut message).expect("recv");
            streams[key].write_all(&message).expect("send");
            answers += 1;
        }
    }
    pause(&format!(
        "rate {}",
        f64::from(answers) / start.elapsed().as_secs_f64()
    ));
}

/// Prints the nanoseconds of a call that finds one socket ready.
pub fn epoll_wait(idle: usize) {
    const BATCH: u32 = 1000;
    let mut epoll = Epoll::new();
    let mut streams: Vec<_> = (0..=idle).map(|_| open()).collect();
    streams
        .iter()
        .enumerate()
        .for_each(|(key, stream)| epoll.add(stream, key));
    streams[0].write_all(&[0; MESSAGE]).expect("send");
    assert!(epoll.wait(-1).eq([0]));
    let batches =
        (0..300).map(|_| micros(|| (0..BATCH).for_each(|_| assert!(epoll.wait(0).eq([0])))));
    println!(
        "{}",
        median(&batches.collect::<Vec<_>>()) * 1e3 / f64::from(BATCH)
    );
}

/// Prints round trips a second, and their p99 in microseconds.
pub fn threads(threads: usize, length: Duration) {
    let connected = Barrier::new(threads);
    let play = || {
        let stream = open();
        connected.wait();
        let (start, mut times) = (Instant::now(), Vec::new());
        while start.elapsed() < length {
            times.push(micros(|| round_trip(&stream)));
        }
        times
    };
    let times: Vec<f64> = thread::scope(|scope| {
        let players: Vec<_> = (0..threads).map(|_| scope.spawn(play)).collect();
        players
            .into_iter()
            .flat_map(|player| player.join().expect("no panic"))
            .collect()
    });
    println!(
        "{} {}",
        times.len() as f64 / length.as_secs_f64(),
        quantile(&times, 0.99)
    );
}

/// Pauses once it has connected, and then prints its round trips a second.
pub fn ping_pong(port: u16, length: Duration) {
    let stream = open_to(port);
    pause("connected");
    let start = Instant::now();
    let trips = std::iter::repeat_with(|| round_trip(&stream));
    let count = trips.take_while(|()| start.elapsed() < length).count();
    println!("rate {}", count as f64 / length.as_secs_f64());
}

/// Says how far the probe has come, and waits for a line from the row.
fn pause(stage: &str) {
    println!("{stage}");
    (stdin().read_line(&mut String::new())).expect("the row's signal");
}

/// Prints the messages a second that all threads send, each on a connection of its own.
pub fn senders(threads: usize, length: Duration) {
    let connected = Barrier::new(threads);
    let send = || {
        let mut stream = open();
        connected.wait();
        let (start, mut sent) = (Instant::now(), 0);
        while start.elapsed() < length {
            stream.write_all(&[0; 1000]).expect("send");
            sent += 1;
        }
        f64::from(sent) / length.as_secs_f64()
    };
    let rate: f64 = thread::scope(|scope| {
        let senders: Vec<_> = (0..threads).map(|_| scope.spawn(send)).collect();
        let rates = senders
            .into_iter()
            .map(|sender| sender.join().expect("no panic"));
        rates.sum()
    });
    println!("{rate}");
}

/// Opens a few connections and then `count` more, each of which is busy for a while, with small
/// messages and with large ones. Pauses after each lot.
pub fn once_busy(count: usize) {
    let mut streams = Vec::with_capacity(count + 4);
    let mut large = vec![0; 100_000];
    for (count, stage) in [(4, "few"), (count, "many")] {
        for _ in 0..count {
            let mut stream = open();
            (0..300).for_each(|_| round_trip(&stream));
            stream.write_all(&large).expect("send");
            stream.read_exact(&mut large).expect("recv");
            streams.push(stream);
        }
        pause(stage);
    }
}
