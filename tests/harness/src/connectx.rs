//! Running a test above the model of a ConnectX card, and so on the real libibverbs and libmlx5.

use std::process::Command;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::{Process, library, skip};

/// The cards that the model has, as its `--card` option names them.
pub const CARDS: [&str; 2] = ["connectx-4-lx", "connectx-5"];

/// How far the model's clock is ahead of the system's.
pub const CLOCK_AHEAD: Duration = Duration::from_secs(37);

/// Whether this process runs above the model. [`Backend::Verbs`](crate::Backend::Verbs) then uses it.
pub fn is_present() -> bool {
    std::env::var_os("CONNECTX_MODEL").is_some()
}

/// Runs the calling test again, in a new process above the model with these options, and there
/// calls `test`. Fails if that fails, if the model rejects anything, or if the model was not used.
/// The caller sets the time limit.
///
/// Gives the model's log in the first process, and `None` in the second or if the test skipped.
#[track_caller]
pub fn rerun(options: &[&str], test: impl FnOnce()) -> Option<String> {
    if is_present() {
        test();
        return None;
    }
    let file = memfd_create("log", MemfdFlags::CLOEXEC).expect("memfd_create");
    let number = std::os::fd::AsRawFd::as_raw_fd(&file);
    let path = format!("/proc/{}/fd/{number}", std::process::id());
    let mut model = Command::new(library("with-connectx"));
    model.args(options).args(["--log", &path]);
    model.env("CONNECTX_TEST_LOG", &path);
    model.arg(std::env::current_exe().expect("this executable"));
    let thread = std::thread::current();
    model.args(["--exact", thread.name().expect("a test's thread")]);
    let mut model = Process::spawn(model.arg("--include-ignored"));
    while model.is_running() {
        std::thread::sleep(Duration::from_millis(20));
    }
    let finished = model.wait().success();
    if let Some((_, rest)) = finished.stdout.split_once(" ... ignored, ") {
        skip(rest.lines().next().unwrap_or_default());
        return None;
    }
    assert!(finished.stdout.contains(" 1 passed"), "{finished:?}");
    let log = std::fs::read_to_string(path).expect("the model's log");
    assert!(log.contains("create_qp"), "the model was not used: {log}");
    Some(log)
}

/// The model's log so far, in the second process of [`rerun`].
pub fn log() -> String {
    let path = std::env::var_os("CONNECTX_TEST_LOG").expect("a test that `rerun` started");
    std::fs::read_to_string(path).expect("the model's log")
}

/// The values of `name=` in the lines that a log has for retired queue pairs.
pub fn retired(log: &str, name: &str) -> Vec<u64> {
    let lines = log.lines().filter(|line| line.starts_with("retired "));
    let fields = lines.flat_map(|line| line.split(' '));
    fields
        .filter_map(|field| field.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
        .collect()
}

/// Turns each named `fn()` into a module of tests with a time limit: one above each card.
#[macro_export]
macro_rules! on_each_connectx {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::on_each_connectx!(@ super::$test);
        }
    )+};
    (@ $test:expr) => {
        $crate::on_each_connectx!(@ $test, connectx_4_lx, 0);
        $crate::on_each_connectx!(@ $test, connectx_5, 1);
    };
    (@ $test:expr, $name:ident, $card:literal) => {
        #[test]
        fn $name() {
            let _limit = $crate::time_limit($crate::PATIENCE * 2);
            $crate::connectx::rerun(&["--card", $crate::connectx::CARDS[$card]], $test);
        }
    };
}
