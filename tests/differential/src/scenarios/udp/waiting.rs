//! Blocking, timeouts and signals; `poll`, `select` and `epoll`.

use std::thread;

use super::transfers::receive_batch;
use crate::probe::prelude::*;
use crate::probe::signal::Handler;
use crate::probe::udp::{OUR_PORT, PEER_PORT, Udp};
use crate::probe::waiting::{Blocked, lasting};

pub const SCENARIOS: &[Scenario] = &[
    udp_scenario!(each_wait_ends_with_a_datagram),
    udp_scenario!(a_blocked_reader_gets_what_a_late_one_would),
    udp_scenario!(each_way_not_to_block).per_family(),
    udp_scenario!(timeouts_expire).once(),
    udp_scenario!(a_signal_interrupts_or_restarts).once(),
    udp_scenario!(levels_and_edges).unconnected(),
    udp_scenario!(one_shots).once().uses_kernel(),
    udp_scenario!(a_wait_may_begin_before_the_bind)
        .per_family()
        .uses_kernel(),
    udp_scenario!(one_set_holds_udp_tcp_and_a_pipe).per_family(),
    udp_scenario!(a_closed_socket_leaves_its_set).once(),
    udp_scenario!(a_blocked_receive_outlives_its_number).once(),
    udp_scenario!(each_datagram_goes_to_one_of_many_threads).once(),
];

/// Which of reading, writing and exceptions `select` reports.
fn selected(socket: &Socket, wanted: [u64; 3], timeout: Option<timeval>) -> (Outcome, [u64; 3]) {
    let (mut sets, mut timeout) = (wanted.map(|bit| [bit << socket.fd]), timeout);
    let [read, write, except] = sets.each_mut().map(|set| set.as_mut_ptr());
    let timeout = timeout
        .as_mut()
        .map_or(std::ptr::null_mut(), std::ptr::from_mut);
    let outcome = call!(select(socket.fd + 1, read, write, except, timeout));
    (outcome, sets.map(|[set]| set >> socket.fd))
}

fn each_wait_ends_with_a_datagram(udp: Udp) {
    let flow = udp.flow();
    let (ours, send) = (&flow.ours, |_| flow.peer.write(b"wake"));
    let (set, now) = (Epoll::watching(ours, EPOLLIN), Some(timeval_millis(0)));
    see!(ours.poll(), selected(ours, [1; 3], now), set.ready());
    see!(while_blocked(|| ours.read(9), send));
    see!(while_blocked(|| ours.receive_from(9, 0), send));
    see!(
        while_blocked(|| ours.receive_message(9, 0, MSG_PEEK), send),
        ours.read(9)
    );
    see!(
        while_blocked(|| ours.poll_for(POLLIN, -1), send),
        ours.poll(),
        ours.read(9)
    );
    see!(
        while_blocked(|| selected(ours, [1, 0, 1], None), send),
        selected(ours, [1; 3], now),
        ours.read(9)
    );
    see!(
        while_blocked(|| set.wait(), send),
        ours.read(9),
        set.ready()
    );
    see!(
        while_blocked(|| set.poll_for(POLLIN, -1), send),
        ours.read(9),
        set.poll()
    );
}

/// With no watch on the socket, a datagram may skip its queue.
fn a_blocked_reader_gets_what_a_late_one_would(udp: Udp) {
    let (flow, other) = (udp.flow(), udp.bound(udp.socket.any(), OUR_PORT + 1));
    let (ours, stranger) = (&flow.ours, udp.peer(0));
    for bytes in [&b""[..], b"just fits", b"is too long"] {
        for flags in [0, MSG_TRUNC, MSG_PEEK] {
            let send = |_| {
                let elsewhere = Address::new(udp.wire.ours(), OUR_PORT + 1);
                stranger.send_to(b"other's", elsewhere, 0).must();
                udp.settle();
                flow.deliver(&[bytes, b"next"]);
            };
            see!(
                while_blocked(|| ours.receive_from(9, flags), send),
                ours.queued(),
                other.read(9)
            );
        }
    }
}

fn each_way_not_to_block(udp: Udp) {
    let flow = udp.flow();
    let ours = &flow.ours;
    let switch = |mut value: c_int| call!(ioctl(ours.fd, FIONBIO, &raw mut value));
    see!(
        ours.recv(9, MSG_DONTWAIT),
        ours.fcntl(F_SETFL, O_NONBLOCK),
        ours.read(9)
    );
    see!(
        switch(0),
        while_blocked(|| ours.read(9), |_| flow.peer.write(b"x"))
    );
    see!(
        switch(1),
        ours.receive_from(9, 0),
        receive_batch(&flow, 2, 0, None)
    );
    let kind = SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
    let other = Socket::from(call!(socket(udp.socket.domain(), kind, IPPROTO_UDP)));
    see!(
        other.read(9),
        other.poll(),
        other.bind(udp.name(udp.socket.any(), OUR_PORT + 1))
    );
    see!(
        other.read(9),
        other.fcntl(F_GETFL, 0),
        other.fcntl(F_GETFD, 0)
    );
}

fn timeouts_expire(udp: Udp) {
    let flow = udp.flow();
    let (ours, timeout) = (&flow.ours, timeval_millis(30));
    let set = Epoll::watching(ours, EPOLLIN);
    ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeout).must();
    see!(
        lasting(30, || ours.receive_from(9, 0)),
        lasting(30, || ours.poll_for(POLLIN, 30)),
        lasting(30, || selected(ours, [1, 0, 0], Some(timeout))),
        lasting(30, || set.wait_at_most(1, 30)),
    );
    flow.deliver(&[b"only one"]);
    see!(lasting(30, || receive_batch(&flow, 2, 0, None)));
}

fn a_signal_interrupts_or_restarts(udp: Udp) {
    let flow = udp.flow();
    let (ours, interrupt) = (&flow.ours, |blocked: Blocked| blocked.interrupt());
    let _handler = Handler::counting(SIGUSR1, 0);
    see!(while_blocked(|| ours.receive_from(9, 0), interrupt));
    see!(while_blocked(
        || receive_batch(&flow, 2, 0, None),
        interrupt
    ));
    let _handler = Handler::counting(SIGUSR1, SA_RESTART);
    let then_send = |blocked: Blocked| (blocked.interrupt(), blocked.wait(), flow.peer.write(b"x"));
    see!(while_blocked(|| ours.receive_from(9, 0), then_send));
    let set = Epoll::watching(ours, EPOLLIN);
    see!(while_blocked(|| set.wait(), interrupt));
    see!(while_blocked(|| selected(ours, [1, 0, 0], None), interrupt));
    ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeval_millis(1_000_000))
        .must();
    see!(while_blocked(|| ours.read(9), interrupt));
}

fn levels_and_edges(udp: Udp) {
    watch_in_each_way(udp, EPOLLIN | EPOLLET);
}

fn one_shots(udp: Udp) {
    watch_in_each_way(udp, EPOLLIN | EPOLLONESHOT);
}

/// The watch for `rearmed` is modified halfway.
fn watch_in_each_way(udp: Udp, rearmed: c_int) {
    let flow = udp.flow();
    let kinds = [EPOLLIN, EPOLLIN | EPOLLOUT, EPOLLIN | EPOLLET, rearmed];
    let sets = kinds.map(|events| Epoll::watching(&flow.ours, events));
    let ready = || sets.each_ref().map(Epoll::ready);
    see!(ready());
    for _ in 0..2 {
        flow.deliver(&[b"x"]);
        see!(ready(), ready());
    }
    see!(
        flow.ours.read(9),
        ready(),
        sets[3].modify(&flow.ours, kinds[3], 2),
        ready()
    );
    see!(flow.ours.read(9), ready());
    // An event that was not collected in time is withdrawn.
    flow.deliver(&[b"x"]);
    see!(flow.ours.read(9), ready());
    let writable = Epoll::watching(&flow.ours, EPOLLOUT | EPOLLET);
    see!(
        writable.ready(),
        writable.ready(),
        sets[0].add(&flow.ours, EPOLLIN, 1),
        sets[0].delete(&flow.ours)
    );
}

fn a_wait_may_begin_before_the_bind(udp: Udp) {
    let peer = udp.caller(PEER_PORT);
    let wake = |ours: &Socket| {
        ours.bind(udp.name(udp.socket.any(), OUR_PORT)).must();
        peer.write(b"wake").must();
    };
    let ours = udp.unbound();
    see!(
        while_blocked(|| ours.read(9), |_| wake(&ours)),
        ours.close()
    );
    let ours = udp.unbound();
    see!(
        while_blocked(|| ours.poll_for(POLLIN, -1), |_| wake(&ours)),
        ours.close()
    );
    let ours = udp.unbound();
    let set = Epoll::watching(&ours, EPOLLIN);
    see!(while_blocked(|| set.wait(), |_| wake(&ours)), ours.close());
    // Here the port is steered in the background, under the call.
    let ours = udp.unbound();
    ours.bind(udp.name(udp.socket.any(), 0)).must();
    let (to, sender) = (
        Address::new(udp.wire.ours(), ours.local().port()),
        udp.peer(0),
    );
    see!(while_blocked(
        || ours.read(9),
        |_| (ours.wait_until_offloaded(), sender.send_to(b"wake", to, 0))
    ));
}

fn one_set_holds_udp_tcp_and_a_pipe(udp: Udp) {
    let (flow, (reader, writer)) = (udp.flow(), Socket::pipe());
    let (stream, caller) = Net::new(udp.wire, End::Connecting).connection();
    let (set, members) = (
        Epoll::new(),
        [
            (&flow.ours, &flow.peer),
            (&stream, &caller),
            (&reader, &writer),
        ],
    );
    for (tag, (ours, _)) in (0..).zip(members) {
        set.add(ours, EPOLLIN, tag).must();
    }
    for (ours, theirs) in members {
        see!(
            while_blocked(|| set.wait(), |_| theirs.write(b"x")),
            ours.read(9)
        );
    }
    for (ours, theirs) in members {
        theirs.write(b"x").must();
        ours.wait_for(POLLIN);
    }
    see!(set.ready());
}

fn a_closed_socket_leaves_its_set(udp: Udp) {
    let flow = udp.flow();
    let (set, copy) = (
        Epoll::watching(&flow.ours, EPOLLIN),
        Socket::from(call!(dup(flow.ours.fd))),
    );
    flow.deliver(&[b"x"]);
    see!(flow.ours.close(), set.ready(), copy.close(), set.ready());
}

fn a_blocked_receive_outlives_its_number(udp: Udp) {
    let flow = udp.flow();
    let ours = Socket::borrowed(flow.ours.leak());
    let close_and_send = |_| (call!(close(ours.fd)), flow.peer.write(b"still heard"));
    see!(while_blocked(|| ours.receive_from(99, 0), close_and_send));
}

fn each_datagram_goes_to_one_of_many_threads(udp: Udp) {
    const THREADS: usize = 4;
    const COUNT: u32 = 2000;
    let flow = udp.flow();
    let echo = || loop {
        let datagram = flow.ours.receive_from(9, 0);
        if datagram.bytes.is_empty() {
            return;
        }
        flow.ours.send_to(&datagram.bytes, datagram.from, 0).must();
    };
    let mut echoed = Vec::new();
    thread::scope(|scope| {
        (0..THREADS).for_each(|_| _ = scope.spawn(echo));
        for first in (0..COUNT).step_by(20) {
            (first..first + 20).for_each(|nth| _ = flow.peer.write(&nth.to_be_bytes()).must());
            echoed.extend((0..20).map(|_| flow.peer.next().bytes));
        }
        flow.deliver(&[&b""[..]; THREADS]);
    });
    echoed.sort();
    see!(
        echoed.into_iter().eq((0..COUNT).map(u32::to_be_bytes)),
        flow.at_peer()
    );
}
