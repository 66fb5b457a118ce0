//! A process near its limit on memory or on descriptors. The library may leave sockets to the
//! kernel, but no call fails for its sake.

use std::hint::black_box;

use crate::probe::counters::KernelActivity;
use crate::probe::prelude::*;
use crate::probe::racing::EchoPeer;
use crate::probe::transcript::section;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(eight_mebibytes_of_address_space_are_enough)
        .alone()
        .uses_kernel(),
    scenario!(almost_no_address_space_is_enough)
        .alone()
        .uses_kernel(),
    scenario!(a_child_with_little_address_space_can_talk)
        .alone()
        .uses_kernel(),
    scenario!(a_child_with_few_descriptors_can_talk)
        .alone()
        .uses_kernel(),
    scenario!(the_last_descriptor_can_be_a_socket)
        .alone()
        .uses_kernel(),
];

/// Together, far more than the room that is left.
const CONNECTIONS: usize = 200;
const LEN: usize = 100_000;

/// Leaves `room` bytes to map. The probe's own heap and stack grow first, so it needs none of it.
fn limit_address_space(room: rlim_t) {
    call!(mallopt(M_MMAP_MAX, 0));
    call!(mallopt(M_TRIM_THRESHOLD, c_int::MAX));
    black_box((Vec::<u8>::with_capacity(4 << 20), &mut [0_u8; 256 << 10]));
    let sizes = std::fs::read_to_string("/proc/self/statm").expect("procfs");
    let pages = sizes
        .split(' ')
        .next()
        .and_then(|pages| pages.parse::<rlim_t>().ok());
    let limit = pages.expect("a number") * call!(sysconf(_SC_PAGESIZE)).must() as rlim_t + room;
    set_limits(RLIMIT_AS, limit, limit);
}

/// A connection that either the library or the kernel may carry.
fn any_connection(net: Net, nth: usize, ours: &Socket, theirs: &Socket) -> (Socket, Socket) {
    if nth.is_multiple_of(2) {
        let peer = net.dial(ours);
        return (Socket::from(ours.accept()), peer);
    }
    let socket = net.socket();
    socket.connect(theirs.local()).must();
    (socket, theirs.accept_as_peer())
}

/// Sends what fits of the pattern from `sent` on, and returns how far that got.
fn send_more(ours: &Socket, sent: usize) -> usize {
    let outcome = ours.send(&pattern(sent, LEN - sent), MSG_DONTWAIT);
    sent + if outcome.is(EAGAIN) {
        0
    } else {
        outcome.must() as usize
    }
}

/// Half of the connections are older than the limit, and so begin offloaded.
fn transfer_within(net: Net, room: rlim_t) {
    let (listener, theirs, before) = (net.listener(), net.peer_listener(), KernelActivity::now());
    let open = |nth| any_connection(net, nth, &listener, &theirs);
    let mut pairs: Vec<_> = (0..CONNECTIONS / 2).map(open).collect();
    before.assert_no_handshake_since();
    limit_address_space(room);
    pairs.extend((0..CONNECTIONS / 2).map(open));

    for (_, peer) in &pairs {
        peer.set(SOL_SOCKET, SO_SNDBUF, 2 * LEN as c_int).must();
        assert_eq!(peer.write(&pattern(0, LEN)).count(), Some(LEN));
    }
    // Nothing has been read, so all that arrives meanwhile must be stored or dropped.
    see!(listener.poll_for(POLLIN, 100));
    see!(
        pairs
            .iter()
            .filter(|(ours, _)| ours.receives_pattern(0, LEN))
            .count()
    );

    let sent: Vec<_> = pairs.iter().map(|(ours, _)| send_more(ours, 0)).collect();
    for ((ours, peer), mut sent) in pairs.iter().zip(sent) {
        let mut received = 0;
        while received < LEN {
            assert!(
                peer.receives_pattern(received, sent - received),
                "wrong bytes"
            );
            received = sent;
            ours.wait_for(POLLOUT);
            sent = send_more(ours, sent);
        }
    }
    let (ours, peers): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    drop(ours);
    see!(
        peers
            .iter()
            .filter(|peer| peer.read(9).outcome.count() == Some(0))
            .count()
    );
}

fn eight_mebibytes_of_address_space_are_enough(net: Net) {
    transfer_within(net, 8 << 20);
}

fn almost_no_address_space_is_enough(net: Net) {
    transfer_within(net, 16 << 10);
}

/// Connects, talks and waits, with one descriptor at a time.
fn call_twice(net: Net, peer: &EchoPeer) {
    for nth in 0..2 {
        let ours = net.socket();
        see!(ours.connect(peer.address));
        ours.talk(nth, 5);
        see!(ours.poll_for(POLLIN, 5), ours.close());
    }
}

/// Runs a child under each limit. The first is generous, and proves that a child can offload.
fn children_talk(net: Net, limits: &[rlim_t], set_limit: fn(rlim_t)) {
    let peer = EchoPeer::start(net);
    for (nth, &limit) in limits.iter().enumerate() {
        section(&format!("a limit of {limit}"));
        let before = KernelActivity::now();
        see!(Child::fork(|| (set_limit(limit), call_twice(net, &peer)).1).wait());
        if nth == 0 {
            before.assert_no_handshake_since();
        }
    }
}

fn a_child_with_little_address_space_can_talk(net: Net) {
    let rooms = [4 << 30, 32 << 20, 8 << 20, 1 << 20, 128 << 10, 0];
    children_talk(net, &rooms, limit_address_space);
}

fn a_child_with_few_descriptors_can_talk(net: Net) {
    let limits = [1024, 32, 24, 16, 12, 8, 5, 4];
    children_talk(net, &limits, |limit| {
        set_limits(RLIMIT_NOFILE, limit, limit)
    });
}

fn the_last_descriptor_can_be_a_socket(net: Net) {
    const LIMIT: rlim_t = 32;
    let (peer, listener) = (EchoPeer::start(net), net.listener());
    let ((old, old_peer), waiting) = (net.accept(&listener), net.dial(&listener));
    set_limits(RLIMIT_NOFILE, LIMIT, LIMIT);
    let opens = std::iter::repeat_with(|| call!(eventfd(0, 0)));
    let mut fillers: Vec<_> = opens
        .take_while(|open| !open.is(EMFILE))
        .map(Socket::from)
        .collect();
    see!(
        fillers.len(),
        old.write(b"old"),
        old_peer.read(9),
        old.poll_for(POLLIN, 5)
    );
    see!(
        call!(socket(net.family.domain(), SOCK_STREAM, 0)),
        listener.accept()
    );
    fillers.pop();
    call_twice(net, &peer);
    see!(
        Socket::from(listener.accept()).write(b"kept"),
        waiting.read(9)
    );
    old.assert_offloaded();
}
