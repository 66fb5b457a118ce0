//! Fork beside calls that change descriptors. The child's table must agree with its kernel's, and
//! show each call as either done or not begun.

use crate::descriptors::Reason;
use crate::explore::{assert_caught, explore};
use crate::process::Process;
use crate::sys::thread::register;
use crate::world::Fault;

/// Gives the child's open files. The parent starts with the sockets `A` and `B` at 3 and 4.
fn fork_beside(call: fn(&Process)) -> String {
    let (process, me, other) = (Process::new(), register(), register());
    process.accept('A');
    process.accept('B');
    let other = process.spawn(move |it| other.call(|| call(it)));
    let listing = process.fork(me);
    other.join().unwrap();
    process.audit();
    listing
}

fn children(call: fn(&Process)) -> Vec<String> {
    explore(3, move || fork_beside(call))
}

#[test]
fn a_child_sees_all_of_a_close_or_none() {
    assert_eq!(children(|it| it.close(3)), ["-B", "AB"]);
}

#[test]
fn a_child_sees_all_of_an_accept_or_none() {
    assert_eq!(children(|it| _ = it.accept('C')), ["AB", "ABC"]);
}

#[test]
fn a_child_sees_all_of_a_dup_or_none() {
    assert_eq!(children(|it| _ = it.duplicate(3)), ["AB", "ABA"]);
}

#[test]
fn a_child_sees_all_of_a_dup2_or_none() {
    assert_eq!(children(|it| _ = it.duplicate_onto(4, 3)), ["AB", "BB"]);
}

#[test]
fn a_child_claims_a_socket_only_if_it_was_not_handed_off() {
    assert_eq!(children(|it| it.lane.hand_off('A', Reason::Call)), ["AB"]);
}

#[test]
fn the_model_fails_if_the_pause_has_no_fence() {
    let scenario = || fork_beside(|it| _ = it.accept('C'));
    assert_caught(Fault::NoHeavyFence, "the tables disagree", scenario);
}
