//! The biased lock. Loom fails any two accesses to its value that are not ordered.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use loom::cell::Cell;
use loom::thread::JoinHandle;

use crate::explore::{assert_caught, explore, spawn};
use crate::sys::biased::{Biased, BiasedGuard};
use crate::sys::thread::{Thread, register};
use crate::world::{Fault, world};

/// The calls in a row that earn the bias.
const STREAK: u32 = 16;

type Counter = Rc<Biased<Cell<u32>>>;

/// A lock that `user` has taken `calls` times.
fn counter(user: &'static Thread, calls: u32) -> Counter {
    let counter = Rc::new(Biased::new(Cell::new(0), true));
    for call in 0..calls {
        assert_eq!(counter.lock(&user.holder).is_by_bias(), call >= STREAK);
    }
    counter
}

fn add(guard: BiasedGuard<Cell<u32>>) {
    guard.set(guard.get() + 1);
    guard.unlock();
}

fn add_elsewhere(counter: &Counter) -> JoinHandle<()> {
    let (counter, thread) = (Rc::clone(counter), register());
    spawn(move || add(counter.lock(&thread.holder)))
}

/// Gives the count, and how often a bias was revoked.
fn finish(counter: &Counter, me: &'static Thread, others: Vec<JoinHandle<()>>) -> (u32, u32) {
    others.into_iter().for_each(|it| it.join().unwrap());
    assert!(!counter.is_contended() && !counter.is_held());
    let revocations = world().heavy_fences.get();
    (counter.lock(&me.holder).get(), revocations)
}

fn two_calls_against_one(earlier_calls: u32) -> (u32, u32) {
    let owner = register();
    let counter = counter(owner, earlier_calls);
    let other = add_elsewhere(&counter);
    add(counter.lock(&owner.holder));
    add(counter.lock(&owner.holder));
    finish(&counter, owner, vec![other])
}

fn revocation() -> (u32, u32) {
    two_calls_against_one(STREAK)
}

#[test]
fn no_update_is_lost_while_the_bias_is_revoked() {
    assert_eq!(explore(4, revocation), [(3, 1)]);
}

#[test]
fn no_update_is_lost_while_the_bias_is_granted() {
    let results = explore(4, || two_calls_against_one(STREAK - 1));
    assert_eq!(results, [(3, 0), (3, 1)]);
}

#[test]
fn a_second_contender_waits_for_the_owner_too() {
    let results = explore(2, || {
        let (owner, visitor) = (register(), register());
        let counter = counter(owner, STREAK);
        let shared = Rc::clone(&counter);
        let unbiased = spawn(move || add(shared.lock_unbiased(&visitor.holder)));
        let other = add_elsewhere(&counter);
        add(counter.lock(&owner.holder));
        finish(&counter, owner, vec![unbiased, other]).0
    });
    assert_eq!(results, [3]);
}

#[test]
fn a_bias_that_returns_after_an_unbiased_call_still_excludes() {
    let results = explore(3, || {
        let (owner, visitor) = (register(), register());
        let counter = counter(owner, STREAK);
        let shared = Rc::clone(&counter);
        let visit = move || add(shared.lock_unbiased(&visitor.holder));
        let other = spawn(move || (0..2).for_each(|_| visit()));
        (0..2).for_each(|_| add(counter.lock(&owner.holder)));
        finish(&counter, owner, vec![other])
    });
    assert_eq!(results, [(4, 1), (4, 2)]);
}

#[test]
fn only_the_thread_that_forgoes_the_bias_has_to_earn_it_again() {
    let results = explore(1, || {
        let (owner, visitor) = (register(), register());
        let counter = counter(owner, STREAK);
        let is_by_bias = || counter.lock(&owner.holder).is_by_bias();
        [visitor, owner].map(|thread| {
            counter.lock_unbiased(&thread.holder).forgo_bias();
            [is_by_bias(), is_by_bias()]
        })
    });
    assert_eq!(results, [[[false, true], [false, false]]]);
}

#[test]
fn a_thread_that_holds_two_locks_excludes_others_from_both() {
    for contended in [0, 1] {
        let results = explore(4, move || {
            let owner = register();
            let counters = [counter(owner, STREAK), counter(owner, STREAK)];
            let other = add_elsewhere(&counters[contended]);
            let outer = counters[0].lock(&owner.holder);
            add(counters[1].lock(&owner.holder));
            add(outer);
            finish(&counters[contended], owner, vec![other]).0
        });
        assert_eq!(results, [2]);
    }
}

#[test]
fn taking_a_lock_twice_panics_whether_held_by_bias_or_by_mutex() {
    for earlier_calls in [0, STREAK] {
        let results = explore(2, move || {
            let owner = register();
            let counter = counter(owner, earlier_calls);
            let other = add_elsewhere(&counter);
            let guard = counter.lock(&owner.holder);
            let again = catch_unwind(AssertUnwindSafe(|| drop(counter.lock(&owner.holder))));
            let message = again.err().and_then(|it| it.downcast::<&str>().ok());
            add(guard);
            (
                message.map(|it| *it),
                finish(&counter, owner, vec![other]).0,
            )
        });
        let message = "a thread took a lock that it already holds";
        assert_eq!(results, [(Some(message), 2)]);
    }
}

#[test]
fn the_model_fails_without_either_fence() {
    assert_caught(Fault::NoLightFence, "Causality violation", revocation);
    assert_caught(Fault::NoHeavyFence, "Causality violation", revocation);
}
