//! The descriptor table against `close`, `dup`, `dup2` and hand-off.
//!
//! Capital letters are offloaded sockets, and small ones other files. The kernel fails any call that
//! reaches a placeholder, and each scenario ends with an audit, which lists the open files.

use rustix::io::Errno;

use crate::descriptors::{Description, Reason};
use crate::explore::{assert_caught, explore};
use crate::process::Process;
use crate::sys::kernel;
use crate::sys::thread::register;
use crate::world::Fault;

/// A call that holds the socket at `fd` and uses its descriptor. Gives the socket's name.
fn held_call(process: &Process, fd: i32) -> Option<char> {
    let socket = process.table.hold(fd)?;
    socket.check_descriptor();
    let is_released = process.lane.released.borrow().contains(&socket.name);
    assert!(!is_released, "a socket was released under a call");
    Some(socket.name)
}

fn call_beside_close_and_reuse() -> Option<char> {
    let process = Process::new();
    let fd = process.accept('A');
    let call = process.spawn(move |it| held_call(it, fd));
    process.close(fd);
    process.open('f');
    let held = call.join().unwrap();
    assert_eq!(process.audit(), "f");
    held
}

#[test]
fn a_held_socket_keeps_its_file_when_its_number_is_closed_and_reused() {
    assert_eq!(explore(4, call_beside_close_and_reuse), [None, Some('A')]);
}

#[test]
fn a_held_socket_keeps_its_file_when_dup2_takes_its_number() {
    let results = explore(4, || {
        let process = Process::new();
        let (a, b) = (process.accept('A'), process.accept('B'));
        let call = process.spawn(move |it| held_call(it, a));
        process.duplicate_onto(b, a).unwrap();
        let held = call.join().unwrap();
        assert_eq!(process.audit(), "BB");
        held
    });
    assert_eq!(results, [Some('A'), Some('B')]);
}

#[test]
fn a_socket_is_released_once_after_two_closes_and_a_call() {
    let results = explore(2, || {
        let process = Process::new();
        let first = process.accept('A');
        let second = process.duplicate(first).unwrap();
        let call = process.spawn(move |it| held_call(it, first));
        let closer = process.spawn(move |it| it.close(second));
        process.close(first);
        closer.join().unwrap();
        let held = call.join().unwrap();
        assert_eq!(process.audit(), "");
        held
    });
    assert_eq!(results, [None, Some('A')]);
}

#[test]
fn a_hand_off_finds_the_placeholder_while_the_number_is_closed_and_reused() {
    let results = explore(4, || {
        let process = Process::new();
        let fd = process.accept('A');
        let lane = process.spawn(|it| it.lane.hand_off('A', Reason::Rerouted));
        process.close(fd);
        process.accept('B');
        lane.join().unwrap();
        assert_eq!(process.audit(), "B");
        kernel::files().is_placeholder('A')
    });
    assert_eq!(results, [false, true]);
}

#[test]
fn a_hand_off_changes_the_entries_of_exactly_the_numbers_that_the_socket_has() {
    let results = explore(4, || {
        let process = Process::new();
        let first = process.accept('A');
        let second = process.duplicate(first).unwrap();
        let lane = process.spawn(|it| it.lane.hand_off('A', Reason::Rerouted));
        process.duplicate(first);
        process.close(second);
        lane.join().unwrap();
        assert_eq!(process.write(first), Some('A'));
        process.audit()
    });
    assert_eq!(results, ["A-A"]);
}

#[test]
fn a_file_that_outlives_its_socket_fails_rather_than_use_a_reused_number() {
    let results = explore(4, || {
        let process = Process::new();
        let fd = process.accept('A');
        let file = process.table.inspect(fd, |it| it.file().clone()).unwrap();
        let user = process.spawn(move |_| file.with_fd(kernel::identity).ok());
        process.close(fd);
        process.open('f');
        let found = user.join().unwrap();
        assert_eq!(process.audit(), "f");
        found
    });
    assert_eq!(results, [None, Some('A')]);
}

#[test]
fn a_number_that_is_reused_before_close_returns_belongs_to_the_new_socket() {
    let results = explore(4, || {
        let process = Process::new();
        let fd = process.accept('A');
        let other = process.spawn(|it| it.write(it.accept('B')));
        process.close(fd);
        assert_eq!(other.join().unwrap(), Some('B'));
        process.audit()
    });
    assert_eq!(results, ["-B", "B"]);
}

#[test]
fn a_write_beside_close_reaches_the_connection_or_fails() {
    for write in [Process::write, Process::write_slowly] {
        let results = explore(4, move || {
            let process = Process::new();
            let fd = process.accept('A');
            let writer = process.spawn(move |it| write(it, fd));
            process.close(fd);
            let reached = writer.join().unwrap();
            assert_eq!(process.audit(), "");
            reached
        });
        assert_eq!(results, [None, Some('A')]);
    }
}

#[test]
fn a_write_beside_dup2_reaches_the_old_file_or_the_new() {
    for (old, new) in [('A', 'B'), ('A', 'g'), ('f', 'B')] {
        for write in [Process::write, Process::write_slowly] {
            let results = explore(3, move || {
                let process = Process::new();
                let [target, source] = [old, new].map(|name| match name.is_uppercase() {
                    true => process.accept(name),
                    false => process.open(name),
                });
                let writer = process.spawn(move |it| write(it, target));
                process.duplicate_onto(source, target).unwrap();
                let reached = writer.join().unwrap();
                assert_eq!(process.audit(), format!("{new}{new}"));
                reached.unwrap()
            });
            assert_eq!(results, [old.min(new), old.max(new)]);
        }
    }
}

#[test]
fn a_write_beside_dup2_and_the_hand_off_of_either_socket_meets_no_placeholder() {
    for leaving in ['A', 'B'] {
        let results = explore(2, move || {
            let process = Process::new();
            let (a, b) = (process.accept('A'), process.accept('B'));
            let writer = process.spawn(move |it| it.write_slowly(a));
            let lane = process.spawn(move |it| it.lane.hand_off(leaving, Reason::Rerouted));
            process.duplicate_onto(b, a).unwrap();
            lane.join().unwrap();
            let reached = writer.join().unwrap();
            assert_eq!(process.audit(), "BB");
            reached
        });
        assert_eq!(results, [Some('A'), Some('B')]);
    }
}

#[test]
fn a_write_to_a_free_number_waits_once_dup2_has_filled_it() {
    let results = explore(4, || {
        let process = Process::new();
        let fd = process.accept('A');
        let is_open = |fd| kernel::identity(fd).is_ok();
        let writer = process.spawn(move |it| is_open(fd + 1).then(|| it.write(fd + 1)));
        process.duplicate_onto(fd, fd + 1).unwrap();
        let reached = writer.join().unwrap();
        assert_eq!(process.audit(), "AA");
        reached
    });
    assert_eq!(results, [None, Some(Some('A'))]);
}

#[test]
fn a_duplicate_outlives_a_close_of_its_source() {
    let dup: fn(&Process) -> bool = |it| it.duplicate(3).is_some();
    let dup2: fn(&Process) -> bool = |it| it.duplicate_onto(3, 4).is_ok();
    for (duplicate, expected) in [(dup, &["", "-A", "A"][..]), (dup2, &["", "-A"])] {
        let results = explore(4, move || {
            let process = Process::new();
            let fd = process.accept('A');
            let other = process.spawn(duplicate);
            process.close(fd);
            let has_succeeded = other.join().unwrap();
            let listing = process.audit();
            assert_eq!(listing.contains('A'), has_succeeded);
            listing
        });
        assert_eq!(results, expected);
    }
}

#[test]
fn two_calls_that_take_a_sockets_number_happen_one_after_the_other() {
    let close: fn(&Process) = |it| it.close(3);
    let dup2: fn(&Process) = |it| _ = it.duplicate_onto(5, 3).unwrap();
    for (take_number, expected) in [(close, ["-Bf", "BBf"]), (dup2, ["BBf", "fBf"])] {
        let results = explore(4, move || {
            let process = Process::new();
            let (a, b) = (process.accept('A'), process.accept('B'));
            process.open('f');
            let other = process.spawn(take_number);
            process.duplicate_onto(b, a).unwrap();
            other.join().unwrap();
            process.audit()
        });
        assert_eq!(results, expected);
    }
}

#[test]
fn a_failed_dup2_leaves_the_socket_at_its_number() {
    let results = explore(4, || {
        let process = Process::new();
        let (a, b) = (process.accept('A'), process.accept('B'));
        let writer = process.spawn(move |it| it.write(a));
        let source = process.table.hold(b);
        let refuse = |_| Err(Errno::BUSY);
        for fd in [a, b + 1] {
            let result = (process.table).replace(fd, source.as_ref(), refuse, |_| unreachable!());
            assert_eq!(result, Err(Errno::BUSY));
        }
        drop(source);
        let reached = writer.join().unwrap();
        assert_eq!(process.audit(), "AB");
        reached
    });
    assert_eq!(results, [Some('A')]);
}

#[test]
fn a_thread_asleep_on_a_number_is_woken_when_the_socket_loses_it() {
    let close: fn(&Process) = |it| it.close(3);
    let dup2: fn(&Process) = |it| _ = it.duplicate_onto(4, 3).unwrap();
    for take_number in [close, dup2] {
        let results = explore(3, move || {
            let (process, me) = (Process::new(), register());
            let fd = process.accept('A');
            process.open('f');
            let socket = process.table.hold(fd).unwrap();
            let other = process.spawn(take_number);
            let mut has_slept = false;
            while socket.file().fd_to_poll() == fd {
                me.sleep(Some(fd));
                has_slept |= me.waker.take_wake();
            }
            socket.check_descriptor();
            drop(socket);
            other.join().unwrap();
            assert!(!process.audit().contains('A'));
            has_slept
        });
        assert_eq!(results, [false, true]);
    }
}

#[test]
fn the_model_fails_without_the_private_copy() {
    let scenario = call_beside_close_and_reuse;
    assert_caught(Fault::NoPrivateCopy, "lost its file", scenario);
}
