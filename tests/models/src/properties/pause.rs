//! Pausing the other threads. Active threads read a cell that a pauser writes, so loom fails any
//! schedule in which the two are not ordered.

use std::rc::Rc;
use std::time::Duration;

use loom::cell::Cell;
use loom::thread::JoinHandle;

use crate::explore::{assert_caught, explore, spawn};
use crate::sys::now;
use crate::sys::sync::Mutex;
use crate::sys::thread::{Thread, recall_sleepers, register};
use crate::world::{Fault, world};

/// Two of the sleeps of a thread that waits for a lingering pause.
const LINGER: Duration = Duration::from_micros(45);

/// Counts the pauses.
type Pauses = Rc<Cell<u32>>;

fn start<T: Send + 'static>(
    pauses: &Pauses,
    body: impl FnOnce(&'static Thread, &Pauses) -> T + 'static,
) -> JoinHandle<T> {
    let (thread, pauses) = (register(), Rc::clone(pauses));
    spawn(move || body(thread, &pauses))
}

fn pause(thread: &Thread, pauses: &Pauses) -> u32 {
    thread.call(|| {
        let _paused = thread.pause_others();
        pauses.replace(pauses.get() + 1)
    })
}

fn two_calls_beside_a_pause() -> [u32; 2] {
    let (me, pauses) = (register(), Pauses::default());
    let other = start(&pauses, |it, pauses| {
        [(); 2].map(|()| it.call(|| pauses.get()))
    });
    pause(me, &pauses);
    other.join().unwrap()
}

#[test]
fn no_call_runs_during_a_pause() {
    let results = explore(4, two_calls_beside_a_pause);
    assert_eq!(results, [[0, 0], [0, 1], [1, 1]]);
}

#[test]
fn a_thread_that_waited_out_one_pause_obeys_the_next() {
    let results = explore(4, || {
        let (me, pauses) = (register(), Pauses::default());
        let other = start(&pauses, |it, pauses| it.call(|| pauses.get()));
        pause(me, &pauses);
        pause(me, &pauses);
        other.join().unwrap()
    });
    assert_eq!(results, [0, 1, 2]);
}

#[test]
fn two_threads_that_pause_each_other_take_turns() {
    let results = explore(3, || {
        let (me, pauses) = (register(), Pauses::default());
        let other = start(&pauses, pause);
        let order = (pause(me, &pauses), other.join().unwrap());
        assert_eq!(now(), Duration::ZERO, "one waited for the other in vain");
        order
    });
    assert_eq!(results, [(0, 1), (1, 0)]);
}

#[test]
fn a_thread_that_stays_inside_lets_a_pause_begin() {
    let results = explore(3, || {
        let (me, pauses) = (register(), Pauses::default());
        let other = start(&pauses, |it, pauses| {
            it.call(|| {
                let before = pauses.get();
                world().threads.barrier.obey(&it.presence);
                assert!(it.presence.is_inside());
                (before, pauses.get())
            })
        });
        pause(me, &pauses);
        other.join().unwrap()
    });
    assert_eq!(results, [(0, 0), (0, 1), (1, 1)]);
}

#[test]
fn a_thread_that_starts_during_a_pause_waits() {
    let results = explore(3, || {
        let (me, pauses) = (register(), Pauses::default());
        let shared = Rc::clone(&pauses);
        let other = spawn(move || {
            let no_pause = world().threads.barrier.exclude();
            let thread = register();
            drop(no_pause);
            thread.call(|| shared.get())
        });
        pause(me, &pauses);
        other.join().unwrap()
    });
    assert_eq!(results, [0, 1]);
}

#[test]
fn a_sleeper_that_wakes_during_a_pause_leaves_poll_and_waits() {
    for fd in [None, Some(3)] {
        let results = explore(3, move || {
            let (me, pauses) = (register(), Pauses::default());
            let sleeper = start(&pauses, move |it, pauses| {
                it.call(|| {
                    let before = pauses.get();
                    it.sleep(fd);
                    (before, pauses.get())
                })
            });
            me.call(|| {
                let paused = me.pause_others();
                recall_sleepers(&paused);
                pauses.set(1);
            });
            sleeper.join().unwrap()
        });
        assert_eq!(results, [(0, 1), (1, 1)]);
    }
}

#[test]
fn a_lingering_pause_holds_others_until_its_time_is_up() {
    let results = explore(3, || {
        let (me, pauses) = (register(), Pauses::default());
        let other = start(&pauses, |it, pauses| it.call(|| (pauses.get(), now())));
        me.call(|| {
            let paused = me.pause_others();
            pauses.set(1);
            paused.linger(LINGER);
        });
        other.join().unwrap()
    });
    assert_eq!(results, [(0, Duration::ZERO), (1, LINGER)]);
}

#[test]
fn a_pause_that_follows_a_lingering_one_holds_even_if_that_ran_out() {
    let results = explore(3, || {
        let (me, pauses) = (register(), Pauses::default());
        let other = start(&pauses, |it, pauses| it.call(|| pauses.get()));
        me.call(|| {
            let paused = me.pause_others();
            pauses.set(1);
            paused.linger(LINGER / 3);
        });
        loom::thread::yield_now();
        pause(me, &pauses);
        other.join().unwrap()
    });
    assert_eq!(results, [0, 1, 2]);
}

#[test]
fn a_threads_next_pause_ends_its_lingering_one_at_once() {
    let results = explore(3, || {
        let (me, pauses) = (register(), Pauses::default());
        me.call(|| me.pause_others().linger(LINGER));
        pause(me, &pauses);
        start(&pauses, |it, _| it.call(now)).join().unwrap()
    });
    assert_eq!(results, [Duration::ZERO]);
}

#[test]
fn a_thread_whose_pause_ran_out_does_not_end_anothers() {
    let results = explore(3, || {
        let (me, pauses) = (register(), Pauses::default());
        me.call(|| me.pause_others().linger(Duration::ZERO));
        let other = start(&pauses, |it, pauses| {
            it.call(|| {
                let paused = it.pause_others();
                pauses.set(pauses.get() + 1);
                paused.linger(LINGER);
            })
        });
        let result = (pause(me, &pauses), now());
        other.join().unwrap();
        result
    });
    assert_eq!(results, [(0, Duration::ZERO), (1, LINGER)]);
}

#[test]
fn a_thread_ends_its_own_lingering_pause_and_no_other() {
    let results = explore(3, || {
        let (me, barrier) = (register(), &world().threads.barrier);
        me.call(|| me.pause_others().linger(LINGER));
        assert!(barrier.is_paused_by(&me.presence));
        let other = register();
        let pauser = spawn(move || {
            other.call(|| other.pause_others().linger(LINGER));
            now()
        });
        barrier.end_lingering(&me.presence);
        assert!(!barrier.is_paused_by(&me.presence));
        let began = pauser.join().unwrap();
        barrier.end_lingering(&me.presence);
        assert!(barrier.is_paused_by(&other.presence));
        began == Duration::ZERO
    });
    assert_eq!(results, [false, true]);
}

#[test]
fn a_pause_gives_way_if_an_active_thread_waits_for_a_paused_one() {
    let results = explore(1, || {
        let (me, pauses) = (register(), Pauses::default());
        // It stands for a lock of the program's, such as its allocator's.
        let lock = Rc::new(Mutex::new(()));
        let (shared, held) = (Rc::clone(&lock), lock.lock());
        let waiter = start(&pauses, move |it, _| it.call(|| drop(shared.lock())));
        let pauser = start(&pauses, pause);
        loom::thread::yield_now();
        me.call(|| pauses.get());
        drop(held);
        waiter.join().unwrap();
        pauser.join().unwrap();
        // Only a pauser that gave way has slept.
        now() > Duration::ZERO
    });
    assert_eq!(results, [false, true]);
}

#[test]
fn the_model_fails_without_either_fence() {
    for fault in [Fault::NoLightFence, Fault::NoHeavyFence] {
        assert_caught(fault, "Causality violation", two_calls_beside_a_pause);
    }
}
