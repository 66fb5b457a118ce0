//! `dup2` onto a number that another thread, or the library, is using.

use std::thread;

use crate::probe::child::Companion;
use crate::probe::counters::KernelActivity;
use crate::probe::net::is_preloaded;
use crate::probe::prelude::*;
use crate::probe::racing::{EchoPeer, Progress, beside, rounds};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(no_write_is_lost_between_two_connections).once(),
    scenario!(no_write_is_lost_between_a_connection_and_a_pipe)
        .once()
        .hands_off(),
    scenario!(no_write_is_lost_when_each_connection_is_closed).once(),
    scenario!(traffic_goes_on_while_the_librarys_numbers_are_taken).alone(),
    scenario!(a_shared_listener_goes_on_while_the_librarys_numbers_are_taken)
        .alone()
        .uses_kernel(),
];

/// Above any number that these scenarios are given.
const HIGH: c_int = 200;

/// Writes numbered records to one number, onto which `swap` keeps putting other files. It passes
/// their far ends to its second argument. Each record must arrive once, at any of them.
fn write_during(swaps: usize, mut swap: impl FnMut(c_int, &mut dyn FnMut(Socket))) {
    let number = Socket { fd: HIGH };
    let write = |nth: usize| {
        let outcome = Socket::borrowed(HIGH).write(&nth.to_ne_bytes());
        assert!(outcome.count() == Some(8), "write {nth} gave {outcome:?}");
    };
    let mut readers = Vec::new();
    let mut read = |far| readers.push(thread::spawn(move || read_records(&far)));
    swap(HIGH, &mut read);
    let written = beside(1, write, |progress| {
        for _ in 0..swaps {
            swap(HIGH, &mut read);
            progress.wait_for_more(1);
        }
    });
    drop((number, swap));
    let records = readers
        .into_iter()
        .flat_map(|reader| reader.join().expect("a panic ends the process"));
    let mut records: Vec<_> = records.collect();
    records.sort_unstable();
    assert_eq!(records.len(), written, "records read, and written");
    see!(records.into_iter().eq(0..written));
}

fn read_records(far: &Socket) -> Vec<usize> {
    let reads = std::iter::repeat_with(|| far.read(1 << 16));
    let reads = reads.take_while(|read| read.outcome.must() > 0);
    let bytes = reads.map(|read| read.bytes).collect::<Vec<_>>().concat();
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&record| usize::from_ne_bytes(record))
        .collect()
}

fn alternate(pairs: [(Socket, Socket); 2]) {
    let (mut ours, mut far): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    write_during(2 * rounds(), move |number, read| {
        far.drain(..).for_each(read);
        for _ in 0..15 {
            ours.reverse();
            call!(dup2(ours[0].fd, number)).must();
        }
    });
}

fn no_write_is_lost_between_two_connections(net: Net) {
    alternate([net.connection(), net.connection()]);
}

fn no_write_is_lost_between_a_connection_and_a_pipe(net: Net) {
    let (reader, writer) = Socket::pipe();
    alternate([net.connection(), (writer, reader)]);
}

fn no_write_is_lost_when_each_connection_is_closed(net: Net) {
    write_during(rounds(), |number, read| {
        let (ours, peer) = net.connection();
        read(peer);
        call!(dup3(ours.fd, number, O_CLOEXEC)).must();
    });
}

/// The open numbers that are not the scenario's.
fn librarys_numbers() -> Vec<c_int> {
    let entries = std::fs::read_dir("/proc/self/fd")
        .expect("procfs")
        .flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.filter(|&fd| fd > HIGH).collect()
}

/// Again and again, puts a Unix socket on each of the library's numbers. The library must not
/// write to it, read from it or close it.
fn take_the_librarys_numbers(progress: &Progress) {
    let most = hard_limit(RLIMIT_NOFILE);
    set_limits(RLIMIT_NOFILE, most, most);
    // The verbs library keeps the numbers of its descriptors, so those cannot move.
    let uses_verbs = std::env::var("WARMWIRE_BACKEND").is_ok_and(|name| name == "verbs");
    let (trap, far) = Socket::unix_pair();
    far.write(b"not for the library").must();
    let inode = |file: &Socket| file.status().map(|status| status.st_ino);
    for _ in 0..rounds().div_ceil(4) {
        let copies = librarys_numbers()
            .into_iter()
            .map(|fd| call!(dup2(trap.fd, fd)));
        let copies = copies.filter(|copy| !(uses_verbs && copy.is(EBUSY)));
        let copies: Vec<_> = copies.map(Socket::from).collect();
        assert!(
            !(is_preloaded() && copies.is_empty()),
            "nothing was displaced"
        );
        progress.wait_for_more(8);
        for copy in copies {
            assert_eq!(inode(&copy), inode(&trap), "number {}", copy.fd);
            copy.close().must();
        }
    }
    see!(far.recv(99, MSG_DONTWAIT), trap.recv(99, MSG_DONTWAIT));
}

fn traffic_goes_on_while_the_librarys_numbers_are_taken(net: Net) {
    let peer = EchoPeer::start(net);
    let call = |nth| {
        let ours = net.socket();
        ours.connect(peer.address).must();
        ours.talk(nth, 10);
    };
    beside(2, call, take_the_librarys_numbers);
}

/// Workers divide the clients by locks on a file, and closing any copy of it frees them.
fn a_shared_listener_goes_on_while_the_librarys_numbers_are_taken(net: Net) {
    let (listener, before) = (net.listener().leak(), KernelActivity::now());
    let serve = move || {
        loop {
            let ours = Socket::from(Socket::borrowed(listener).accept());
            thread::spawn(move || ours.echo());
        }
    };
    let _sibling = Companion::fork(serve);
    thread::spawn(serve);
    let dial = || net.dial(&Socket::borrowed(listener));
    let lasting: Vec<_> = (0..16).map(|_| dial()).collect();
    let talk_on_each = || lasting.iter().for_each(|peer| peer.talk(0, 1));
    talk_on_each();
    let turn = |nth| (dial().talk(nth, 3), talk_on_each()).1;
    let total = beside(1, turn, take_the_librarys_numbers) + lasting.len();
    before.assert_offloaded_at_least(total / 2, total);
}
