//! What each worker did last, for the message of a failure.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::{WORKERS, calls};

const KEPT: usize = 10;

static HISTORIES: [Mutex<VecDeque<String>>; WORKERS] =
    [const { Mutex::new(VecDeque::new()) }; WORKERS];

/// Call it before the action, so that the last line of a thread that hangs says where.
pub fn record(worker: usize, action: String) {
    let mut history = HISTORIES[worker].lock().expect("a panic ends the process");
    if history.len() == KEPT {
        history.pop_front();
    }
    history.push_back(action);
}

/// Makes a panic on any thread show the histories and end the process.
pub fn show_on_panic() {
    let parent = std::process::id();
    std::panic::set_hook(Box::new(move |panic| {
        let mut text = format!("{panic}\n");
        if std::process::id() == parent {
            for (worker, history) in HISTORIES.iter().enumerate() {
                for action in history.lock().iter().flat_map(|history| history.iter()) {
                    text += &format!("  worker {worker}: {action}\n");
                }
            }
        } else {
            // Other threads may have held the locks at the fork.
            text.insert_str(0, "a forked child ");
        }
        let _ = calls::write(libc::STDERR_FILENO, text.as_bytes());
        calls::exit_unseen(1);
    }));
}
