//! Event loops that are busy enough for the library to hold output, and to ask the kernel less often.

use super::handoff::demote;
use crate::probe::net::is_preloaded;
use crate::probe::prelude::*;
use crate::probe::tap::Tap;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_turns_writes_share_a_segment).once(),
    scenario!(a_write_arrives_when_the_loop_turns_away).per_family(),
    scenario!(a_write_arrives_before_a_wait_for_its_answer).once(),
    scenario!(no_ending_discards_a_write).once(),
    scenario!(no_option_withholds_an_earlier_write).once(),
    scenario!(a_write_survives_a_hand_off).once().hands_off(),
    scenario!(quiet_kernel_members_are_still_heard).once(),
];

/// More than a loop needs to regain its credit after the longest absence.
const TURNS: usize = 1500;

/// A set in which two connections are always writable.
struct Loop {
    set: Epoll,
    pairs: [(Socket, Socket); 2],
}

impl Loop {
    fn new(net: Net) -> Self {
        let (set, pairs) = (Epoll::new(), [net.connection(), net.connection()]);
        for (ours, _) in &pairs {
            ours.set(SOL_TCP, TCP_NODELAY, 1).must();
            set.add(ours, EPOLLOUT, 1).must();
        }
        Self { set, pairs }
    }

    /// Returns at the start of a turn.
    fn run(&self) {
        let (ours, peer) = &self.pairs[0];
        for _ in 0..TURNS {
            self.set.wait().unwrap();
            ours.write(b"x").must();
        }
        self.set.wait().unwrap();
        peer.recv(TURNS, MSG_WAITALL).outcome.must();
        self.set.wait().unwrap();
    }
}

fn a_turns_writes_share_a_segment(net: Net) {
    let (busy, tap) = (Loop::new(net), Tap::new());
    let (ours, peer) = &busy.pairs[1];
    until("most turns send one segment", || {
        busy.run();
        tap.segments().for_each(drop);
        for _ in 0..20 {
            busy.set.wait().unwrap();
            ours.write(b"head").must();
            ours.write(b"body").must();
        }
        busy.set.wait().unwrap();
        assert_eq!(peer.recv(160, MSG_WAITALL).bytes, b"headbody".repeat(20));
        let merged = tap.segments().filter(|it| it.payload() == b"headbody");
        !is_preloaded() || merged.count() > 10
    });
}

fn a_write_arrives_when_the_loop_turns_away(net: Net) {
    let busy = Loop::new(net);
    let (ours, peer) = &busy.pairs[1];
    busy.run();
    ours.write(b"last").must();
    see!(peer.read(9));
}

fn a_write_arrives_before_a_wait_for_its_answer(net: Net) {
    let busy = Loop::new(net);
    let (ours, peer) = &busy.pairs[1];
    std::thread::scope(|scope| {
        scope.spawn(|| peer.write(&peer.read(9).bytes).must());
        busy.run();
        ours.write(b"question").must();
        see!(ours.read(9));
    });
}

fn no_ending_discards_a_write(net: Net) {
    let busy = Loop::new(net);
    for (linger, has_unread) in [([0, 0], false), ([1, 0], false), ([0, 0], true)] {
        let (ours, peer) = net.connection();
        ours.set_value(SOL_SOCKET, SO_LINGER, linger).must();
        if has_unread {
            peer.deliver(b"unread", &ours);
        }
        busy.run();
        ours.write(b"last").must();
        ours.close().must();
        see!(peer.read(9), peer.read(9));
    }
}

fn no_option_withholds_an_earlier_write(net: Net) {
    let busy = Loop::new(net);
    let (ours, peer) = &busy.pairs[1];
    busy.run();
    ours.write(b"one").must();
    ours.send(b"more", MSG_MORE).must();
    // An acknowledgement may release the second write too.
    see!(ours.ioctl(SIOCOUTQNSD).is_ok_and(|unsent| unsent <= 4));
    see!(ours.write(b"."), peer.recv(8, MSG_WAITALL));
    busy.run();
    ours.write(b"two").must();
    ours.set(SOL_TCP, TCP_CORK, 1).must();
    see!(ours.ioctl(SIOCOUTQNSD), peer.read(9));
}

fn a_write_survives_a_hand_off(net: Net) {
    let (busy, (ours, peer)) = (Loop::new(net), net.connection());
    busy.run();
    ours.write(b"before").must();
    demote(&ours);
    ours.assert_in_kernel();
    see!(ours.write(b"after"), peer.recv(11, MSG_WAITALL));
}

fn quiet_kernel_members_are_still_heard(net: Net) {
    let (busy, counter) = (Loop::new(net), Socket::from(call!(eventfd(0, 0))));
    let is_reported = || busy.set.wait().unwrap().iter().any(|event| event.0 == 2);
    busy.set.add(&counter, EPOLLIN, 2).must();
    busy.run();
    counter.write(&1_u64.to_ne_bytes()).must();
    until(
        "the counter is reported beside the connections",
        is_reported,
    );
    see!(is_reported(), counter.read(8));

    // With nothing else to report, not even the first call may miss it.
    for (ours, _) in &busy.pairs {
        busy.set.modify(ours, EPOLLIN, 1).must();
    }
    for timeout in [0, -1] {
        (0..TURNS).for_each(|_| assert!(busy.set.ready().unwrap().is_empty()));
        counter.write(&1_u64.to_ne_bytes()).must();
        see!(busy.set.wait_at_most(64, timeout), counter.read(8));
    }
}
