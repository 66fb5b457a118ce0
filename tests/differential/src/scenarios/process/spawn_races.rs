//! One thread starts programs while others connect and talk on sockets that those inherit.

use std::ffi::CString;

use crate::probe::counters::KernelActivity;
use crate::probe::prelude::*;
use crate::probe::racing::{EchoPeer, beside, rounds};
use crate::scenarios::handoff::{pointers, spawn, vfork_and_exec};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(vfork_harms_no_connection).once().uses_kernel(),
    scenario!(vfork_with_close_range_harms_no_connection)
        .once()
        .uses_kernel(),
    scenario!(posix_spawn_harms_no_connection)
        .once()
        .uses_kernel(),
    scenario!(system_harms_no_connection).once().uses_kernel(),
    scenario!(popen_harms_no_connection).once().uses_kernel(),
    scenario!(fork_and_exec_harm_no_connection)
        .once()
        .uses_kernel(),
];

const THREADS: usize = 4;

/// `run` starts a program, waits for it, and tells whether it succeeded.
fn talk_beside(net: Net, run: impl Fn(&[CString]) -> bool) {
    let (peer, before) = (EchoPeer::start(net), KernelActivity::now());
    let call = |nth| {
        let ours = net.socket();
        ours.connect(peer.address).must();
        ours.talk(nth, 3);
    };
    let programs = rounds().div_ceil(3);
    let total = beside(THREADS, call, |progress| {
        for nth in 0..programs {
            assert!(run(&[c"/bin/true".into()]), "program {nth} failed");
            // At least half of these begin after the program has ended.
            progress.wait_for_more(2 * THREADS);
        }
    });
    before.assert_offloaded_at_least(programs, total);
}

fn succeeds(child: Child) -> bool {
    child.wait() == "exit status: 0"
}

fn vfork_harms_no_connection(net: Net) {
    talk_beside(net, |words| {
        succeeds(vfork_and_exec(pointers(words).as_ptr(), -1))
    });
}

fn vfork_with_close_range_harms_no_connection(net: Net) {
    talk_beside(net, |words| {
        succeeds(vfork_and_exec(pointers(words).as_ptr(), STDERR_FILENO))
    });
}

fn posix_spawn_harms_no_connection(net: Net) {
    talk_beside(net, |words| succeeds(spawn(words, std::ptr::null())));
}

fn system_harms_no_connection(net: Net) {
    talk_beside(net, |_| {
        call!(system(c"exit 0".as_ptr())).count() == Some(0)
    });
}

fn popen_harms_no_connection(net: Net) {
    talk_beside(net, |_| {
        let stream = call!(popen(c"exit 0".as_ptr(), c"r".as_ptr())).must();
        call!(pclose(stream)).count() == Some(0)
    });
}

fn fork_and_exec_harm_no_connection(net: Net) {
    talk_beside(net, |words| {
        let words = pointers(words);
        succeeds(Child::fork(|| {
            _ = call!(execv(words[0], words.as_ptr())).must()
        }))
    });
}
