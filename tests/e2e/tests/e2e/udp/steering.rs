//! Datagrams that keep coming while a port moves between the kernel and a ring.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use warmwire_e2e::{PORT, Stage, datagrams, skip};
use warmwire_harness::{Backend, Process, on_each_backend};

use super::{Puppet, far_socket, stage, wildcard};

on_each_backend!(
    that carries_udp:
    siblings_get_each_datagram_once_between_them,
    an_unread_timestamp_repeats_nothing,
    a_sibling_that_closes_is_no_rival,
);

const BUFFER: usize = 32 << 20;

/// Has a stream arrive while another process's socket leaves the port, so that `sockets` are steered.
fn assert_each_arrives_once(stage: &Stage, sockets: &[&str], preparation: &str) {
    const MOST: u32 = 30_000;
    if stage.server.backend == Backend::Verbs {
        return skip(
            "unlike a card, the software device copies a flow for a moment before it steals it",
        );
    }
    let address = wildcard(stage);
    // Of equals, the kernel picks the last to bind. So this one gets nothing.
    let rival = stage
        .server
        .enter(|| datagrams::bind(address, true))
        .unwrap();
    let (mut puppet, sender) = (Puppet::start(stage), far_socket(stage, 0));
    for socket in sockets {
        let granted = puppet.order(&format!(
            "{socket} share {address}\n{socket} buffer {BUFFER}"
        ));
        if granted != (2 * BUFFER).to_string() {
            return skip("a buffer beyond net.core.rmem_max needs real root");
        }
    }
    puppet.order(preparation);
    puppet.settle(stage);
    let is_over = AtomicBool::new(false);
    let count = thread::scope(|scope| {
        let stream = scope.spawn(|| {
            let numbers = (0..MOST).take_while(|_| !is_over.load(Relaxed));
            let send = |&number: &u32| {
                datagrams::send(&sender, stage.address, number..number + 1).unwrap();
                thread::sleep(Duration::from_micros(50));
            };
            numbers.inspect(send).count() as u32
        });
        drop(rival);
        for socket in sockets {
            puppet.wait_until_offloaded(socket, stage.server.offloads());
        }
        is_over.store(true, Relaxed);
        stream.join().unwrap()
    });
    puppet.settle(stage);
    let mut numbers = Vec::new();
    for socket in sockets {
        for run in puppet.order(&format!("{socket} drain")).split_whitespace() {
            let (first, end) = run.split_once("..").unwrap();
            numbers.extend(first.parse::<u32>().unwrap()..end.parse().unwrap());
        }
    }
    numbers.sort();
    assert_eq!(
        datagrams::as_runs(&numbers),
        datagrams::as_runs(&Vec::from_iter(0..count))
    );
}

fn siblings_get_each_datagram_once_between_them(backend: Backend) {
    assert_each_arrives_once(
        &stage(Backend::Kernel, backend),
        &["first", "second"],
        "ping",
    );
}

fn an_unread_timestamp_repeats_nothing(backend: Backend) {
    let orders = format!("feed stamp-sends\nfeed send 127.0.0.1:{} 0 1", PORT + 1);
    assert_each_arrives_once(&stage(Backend::Kernel, backend), &["feed"], &orders);
}

/// The service thread looks for rivals ten times a second, and so meets it while it is being closed.
fn a_sibling_that_closes_is_no_rival(backend: Backend) {
    let stage = stage(Backend::Kernel, backend);
    let (mut puppet, address) = (Puppet::start(&stage), wildcard(&stage));
    puppet.order(&format!("first share {address}\nsecond share {address}"));
    let mut strace = Command::new("strace");
    strace.args(["--inject=close:delay_enter=400ms:when=1", "-p"]);
    let mut strace = Process::spawn(strace.arg(puppet.process.id().to_string()));
    strace.wait_until("it is attached", |it| it.stderr().contains("attached"));
    let is_offloaded = puppet.order("second close\nfirst offloaded");
    assert_eq!(is_offloaded, stage.server.offloads().to_string());
    strace.wait_until("it has delayed the call", |it| {
        it.stderr().contains("(DELAYED)")
    });
}
