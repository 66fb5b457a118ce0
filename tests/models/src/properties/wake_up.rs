//! Sleep and wake-up. A lost wake-up leaves the sleeper asleep, which loom reports as a deadlock.

use std::os::fd::RawFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use crate::explore::{assert_caught, explore, spawn};
use crate::sys::kernel;
use crate::sys::sync::AtomicU32;
use crate::sys::thread::register;
use crate::sys::waker::Waker;
use crate::world::Fault;

const FUTEX: Option<RawFd> = None;
const POLL: Option<RawFd> = Some(3);

/// Leaves out the pause barrier, whose fence would hide a missing one here.
fn sleep(waker: &Waker, fd: Option<RawFd>) {
    let mut fds: SmallVec<[_; 2]> = fd.map(kernel::readable).into_iter().collect();
    waker.sleep(&mut fds, None, |call| call()).unwrap();
    assert_eq!(fds.len(), usize::from(fd.is_some()));
}

/// Waits as `readiness::until` does, for `threads` that each announce `changes` changes. It sleeps
/// in each of `ways` by turns. Gives whether it slept.
fn wait_for(threads: u32, changes: u32, ways: [Option<RawFd>; 2]) -> bool {
    let waker = &register().waker;
    let done = Rc::new(AtomicU32::new(0));
    let start = |_| {
        let done = Rc::clone(&done);
        spawn(move || {
            for _ in 0..changes {
                done.fetch_add(1, Relaxed);
                waker.wake();
            }
        })
    };
    let others: Vec<_> = (0..threads).map(start).collect();
    let mut sleeps = 0;
    while !(waker.take_wake() && done.load(Relaxed) == threads * changes) {
        sleep(waker, ways[sleeps % 2]);
        sleeps += 1;
    }
    others.into_iter().for_each(|it| it.join().unwrap());
    sleeps > 0
}

#[test]
fn no_wake_up_is_lost_on_the_futex_in_poll_or_between_the_two() {
    for ways in [[FUTEX, FUTEX], [POLL, POLL], [FUTEX, POLL], [POLL, FUTEX]] {
        assert_eq!(explore(3, move || wait_for(1, 2, ways)), [false, true]);
    }
}

#[test]
fn a_waker_that_leaves_the_system_call_to_another_is_not_lost() {
    for ways in [[FUTEX, POLL], [POLL, FUTEX]] {
        assert_eq!(explore(2, move || wait_for(2, 1, ways)), [false, true]);
    }
}

#[test]
fn a_thread_without_an_eventfd_still_wakes() {
    let results = explore(3, || {
        kernel::refuse_events();
        wait_for(1, 1, [POLL, POLL])
    });
    assert_eq!(results, [false, true]);
}

#[test]
fn a_thread_that_woke_itself_does_not_sleep() {
    let results = explore(0, || {
        let waker = &register().waker;
        waker.prepare();
        waker.wake_self();
        sleep(waker, FUTEX);
        sleep(waker, POLL);
        [waker.take_wake(), waker.take_wake()]
    });
    assert_eq!(results, [[true, false]]);
}

#[test]
fn the_model_fails_without_sequential_consistency() {
    assert_caught(Fault::WeakSeqCst, "deadlock", || wait_for(1, 1, [FUTEX; 2]));
    assert_caught(Fault::WeakSeqCst, "deadlock", || wait_for(1, 1, [POLL; 2]));
}
