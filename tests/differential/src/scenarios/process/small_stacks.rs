//! Socket calls on the stacks of the smallest threads, and of coroutines.

use crate::probe::prelude::*;
use crate::probe::stack::{Stack, on_smallest_thread};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(the_smallest_thread_can_talk).per_family(),
    scenario!(the_smallest_thread_of_a_forked_child_can_talk)
        .once()
        .hands_off(),
    scenario!(a_coroutine_can_talk).per_family(),
    scenario!(a_coroutine_of_a_forked_child_can_talk)
        .once()
        .hands_off(),
];

type Runner = fn(&mut (dyn FnMut() + Send));

/// It has 4 KiB for the library, and as much for this unoptimised program.
fn on_coroutine(work: &mut (dyn FnMut() + Send)) {
    Stack::new(8192).run(work);
}

fn on<T: Send>(run: Runner, work: impl FnOnce() -> T + Send) -> T {
    let (mut work, mut result) = (Some(work), None);
    run(&mut || result = work.take().map(|work| work()));
    result.expect("it has run")
}

fn talk(net: Net, run: Runner) {
    let theirs = net.peer_listener();
    let (address, ours) = (theirs.local(), on(run, || net.socket()));
    see!(on(run, || ours.connect(address)));
    let connected = (ours, theirs.accept_as_peer());

    let listener = on(run, || net.listener());
    let peer = net.dial(&listener);
    let accepted = (Socket::from(on(run, || listener.accept())), peer);

    for (ours, peer) in [connected, accepted] {
        ours.assert_offloaded();
        see!(
            on(run, || ours.poll_for(POLLIN, 5)),
            on(run, || ours.write(b"question"))
        );
        see!(
            peer.read(99),
            peer.write(b"answer"),
            on(run, || ours.read(99))
        );
        see!(on(run, || ours.close()), peer.read(99));
    }
    see!(on(run, || listener.close()));
}

fn the_smallest_thread_can_talk(net: Net) {
    talk(net, on_smallest_thread);
}

fn the_smallest_thread_of_a_forked_child_can_talk(net: Net) {
    see!(Child::fork(|| talk(net, on_smallest_thread)).wait());
}

fn a_coroutine_can_talk(net: Net) {
    talk(net, on_coroutine);
}

fn a_coroutine_of_a_forked_child_can_talk(net: Net) {
    see!(Child::fork(|| talk(net, on_coroutine)).wait());
}
