//! Bounds on waiting.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// How long the harness waits for any one thing. Generous, since tests pass on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The guard of [`time_limit`].
#[must_use = "the limit ends when this is dropped"]
pub struct TimeLimit {
    _cancel: mpsc::Sender<()>,
}

/// Unless the guard is dropped in time, names the test, kills the processes of every host and
/// exits. A stuck thread cannot be failed alone.
pub fn time_limit(limit: Duration) -> TimeLimit {
    let (cancel, cancelled) = mpsc::channel();
    let test = thread::current().name().unwrap_or("a test").to_owned();
    thread::spawn(move || {
        if cancelled.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            // `eprintln!` would be captured, and lost with the process.
            let _ = writeln!(std::io::stderr(), "{test} ran past its limit of {limit:?}");
            crate::namespace::exit_leaving_nothing(101);
        }
    });
    TimeLimit { _cancel: cancel }
}

/// Polls until `condition` holds. Panics, naming `what`, after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(
        holds_within(PATIENCE, condition),
        "gave up waiting until {what}"
    );
}

/// Binds an address that the test may have used before. A child that another test is starting holds
/// a copy of each of our sockets until its `exec`, so closing one does not free its port at once.
#[track_caller]
pub fn once_free<T>(mut bind: impl FnMut() -> io::Result<T>) -> T {
    let mut outcome = bind();
    wait_until("the address is free", || {
        let is_in_use = (outcome.as_ref()).is_err_and(|it| it.kind() == io::ErrorKind::AddrInUse);
        if is_in_use {
            outcome = bind();
        }
        !is_in_use
    });
    outcome.expect("binding")
}

pub(crate) fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
    true
}
