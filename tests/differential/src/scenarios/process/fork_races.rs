//! `fork` in one thread while another opens and closes connections. Whatever socket the child
//! inherits is a real one, and stays the same one.

use std::collections::BTreeMap;

use crate::probe::child::Companion;
use crate::probe::counters::KernelActivity;
use crate::probe::prelude::*;
use crate::probe::racing::{EchoPeer, Progress, beside, rounds};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_child_holds_the_connection_that_was_accepted)
        .alone()
        .uses_kernel(),
    scenario!(a_child_holds_the_socket_that_was_opened)
        .alone()
        .uses_kernel(),
];

/// The exit status of a child that inherited a connection.
const HELD: c_int = 10;

/// The ports of each of these sockets that has a connection. One that has ended has no peer.
fn connections(sockets: &[c_int]) -> BTreeMap<c_int, Option<(u16, u16)>> {
    let sockets = sockets.iter().map(|&fd| Socket::borrowed(fd));
    let has_connection =
        |socket: &Socket| !socket.recv(1, MSG_PEEK | MSG_DONTWAIT).outcome.is(ENOTCONN);
    let ports = |socket: &Socket| Some((socket.local().port(), socket.remote().ok()?.port()));
    sockets
        .filter(|socket| has_connection(socket))
        .map(|socket| (socket.fd, ports(&socket)))
        .collect()
}

/// In the child. The parent writes to `signal` once it has been through more connections.
fn inspect(listener: Option<c_int>, signal: &Socket, looks_at_once: bool) -> c_int {
    let is_socket = |&fd: &c_int| {
        let status = Socket::borrowed(fd).status();
        status.is_some_and(|status| status.st_mode & S_IFMT == S_IFSOCK)
    };
    let sockets = (3..20).filter(|&fd| Some(fd) != listener).filter(is_socket);
    let sockets: Vec<_> = sockets.collect();
    let early = looks_at_once.then(|| connections(&sockets));
    signal.read(1).outcome.must();
    let late = connections(&sockets);
    for fd in &sockets {
        assert!(late.contains_key(fd), "the child's socket {fd} is dead");
        let Some(early) = &early else { continue };
        match (early.get(fd), late[fd]) {
            (None, _) => assert!(
                listener.is_none(),
                "the accepted socket {fd} was dead at first"
            ),
            (Some(Some(first)), Some(then)) => assert_eq!(*first, then, "the ports of socket {fd}"),
            _ => {}
        }
    }
    if sockets.is_empty() { 0 } else { HELD }
}

/// Returns how many connections were opened while no fork was under way.
fn fork_repeatedly(listener: Option<c_int>, progress: &Progress) -> usize {
    let (signal, signaller) = Socket::pipe();
    let (mut forks, mut held) = (0, 0);
    while forks < 2 * rounds() || held < rounds() / 10 {
        let child = Child::fork(|| {
            unseen!(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL).must();
            let status = inspect(listener, &signal, forks % 4 != 0);
            // SAFETY: takes no pointer.
            unsafe { _exit(status) }
        });
        progress.wait_for_more(3);
        signaller.write(b".").must();
        match child.wait().strip_prefix("exit status: ").map(str::parse) {
            Some(Ok(HELD)) => held += 1,
            Some(Ok(0)) => {}
            other => panic!("child {forks} ended with {other:?}"),
        }
        forks += 1;
    }
    forks
}

fn race(listener: Option<c_int>, turn: impl Fn(usize) + Sync, before: KernelActivity) {
    let mut undisturbed = 0;
    let total = beside(1, turn, |progress| {
        undisturbed = fork_repeatedly(listener, progress)
    });
    before.assert_offloaded_at_least(undisturbed, total);
}

fn a_child_holds_the_connection_that_was_accepted(net: Net) {
    let (listener, before) = (net.listener(), KernelActivity::now());
    let _clients = Companion::fork(|| {
        loop {
            // It does not wait for our close, which a child delays.
            let peer = net.dial(&listener);
            peer.write(&peer.read(99).bytes);
        }
    });
    let serve = |nth| Socket::from(listener.accept()).talk(nth, 1);
    race(Some(listener.fd), serve, before);
}

fn a_child_holds_the_socket_that_was_opened(net: Net) {
    let peer = EchoPeer::start(net);
    let call = |nth| {
        let ours = net.socket();
        ours.connect(peer.address).must();
        ours.talk(nth, 1);
    };
    race(None, call, KernelActivity::now());
}
