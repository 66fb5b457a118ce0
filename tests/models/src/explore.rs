//! Runs a scenario once for each schedule.

use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::sync::{Arc, Mutex};

use loom::thread::JoinHandle;

use crate::world::{self, Fault};

/// The library's code overflows loom's default stack when it is not optimised.
const STACK: usize = 1 << 15;
/// A scenario that takes more steps, or has more schedules, fails rather than run on.
const MOST_STEPS: usize = 5_000;
const MOST_SCHEDULES: usize = 5_000_000;

/// Tries every schedule that interrupts a running thread at most `preemptions` times. Gives the
/// scenario's distinct results, with which a test shows that its race went each way.
pub fn explore<T: Ord + Send + 'static>(
    preemptions: usize,
    scenario: impl Fn() -> T + Copy + Send + Sync + 'static,
) -> Vec<T> {
    run(preemptions, None, scenario)
}

/// Asserts that with `fault`, some schedule fails with a message that contains `expected`.
pub fn assert_caught<T: Ord + Send + 'static>(fault: Fault, expected: &str, scenario: fn() -> T) {
    let Err(panic) = catch_unwind(|| run(3, Some(fault), scenario)) else {
        panic!("no schedule failed with {fault:?}");
    };
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied());
    assert!(text.is_some_and(|text| text.contains(expected)), "{text:?}");
}

fn run<T: Ord + Send + 'static>(
    preemptions: usize,
    fault: Option<Fault>,
    scenario: impl Fn() -> T + Copy + Send + Sync + 'static,
) -> Vec<T> {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = MOST_STEPS;
    let seen = Arc::new(Mutex::new((0, BTreeSet::new())));
    let shared = Arc::clone(&seen);
    builder.check(move || {
        world::reset(fault);
        let result = spawn(scenario).join().unwrap();
        let (schedules, results) = &mut *shared.lock().unwrap();
        results.insert(result);
        *schedules += 1;
        assert!(*schedules <= MOST_SCHEDULES, "too many schedules");
    });
    let (schedules, results) = std::mem::take(&mut *seen.lock().unwrap());
    println!("{schedules} schedules");
    results.into_iter().collect()
}

/// Starts a thread of the model.
pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    struct Local<F>(F);
    // SAFETY: loom runs all of a model's threads as coroutines on the thread of the test.
    unsafe impl<F> Send for Local<F> {}

    let body = Local(body);
    let builder = loom::thread::Builder::new().stack_size(STACK);
    builder.spawn(move || { body }.0()).unwrap()
}
