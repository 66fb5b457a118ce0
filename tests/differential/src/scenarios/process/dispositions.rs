//! Whatever handlers the library installs, the program and its children see only their own.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;

use crate::probe::prelude::*;
use crate::probe::signal::{Handler, caught, count_signal, is_masked, mask};
use crate::probe::transcript::section;
use crate::scenarios::handoff::pointers;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(every_action_is_as_it_was_inherited).alone(),
    scenario!(actions_of_fatal_signals_read_back).alone(),
    scenario!(ignored_fatal_signals_do_nothing).alone(),
    scenario!(ignored_signals_stay_ignored_across_exec).alone(),
];

/// The argument that makes a new probe note its actions.
const REPORT: &str = "--report-actions";

/// Does what a scenario here asks of a new probe, if these are its arguments.
pub fn resume(arguments: &[String]) -> bool {
    let is_asked = arguments == [REPORT];
    if is_asked {
        note_every_action();
    }
    is_asked
}

fn kind(handler: sighandler_t) -> &'static str {
    match handler {
        SIG_DFL => "default",
        SIG_IGN => "ignored",
        SIG_ERR => "an error",
        _ if handler == count_signal as *const () as sighandler_t => "our handler",
        _ => "another handler",
    }
}

fn action(number: c_int) -> Result<String, Outcome> {
    let mut action = sigaction::zeroed();
    let outcome = call!(sigaction(number, NULL, &raw mut action));
    let is_member =
        |&other: &c_int| call!(sigismember(&raw const action.sa_mask, other)).count() == Some(1);
    let masked: Vec<_> = (1..=SIGRTMAX()).filter(is_member).collect();
    let (kind, flags) = (kind(action.sa_sigaction), action.sa_flags);
    outcome.giving(format!("{kind}, flags {flags:#x}, masking {masked:?}"))
}

fn note_every_action() {
    for number in 1..=SIGRTMAX() {
        see!((number, action(number), is_masked(number)));
    }
}

fn every_action_is_as_it_was_inherited(net: Net) {
    note_every_action();
    let _connection = net.connection();
    note_every_action();
    see!(Child::fork(note_every_action).wait());
}

fn actions_of_fatal_signals_read_back(net: Net) {
    let _connection = net.connection();
    let counting = count_signal as *const () as sighandler_t;
    for number in [SIGTERM, SIGINT, SIGPIPE, SIGABRT, SIGSEGV, SIGRTMIN()] {
        section(&format!("signal {number}"));
        for handler in [SIG_DFL, counting, SIG_IGN, SIG_DFL, SIG_DFL] {
            let previous = call!(signal(number, handler)).must();
            see!(kind(previous as sighandler_t), action(number));
        }
        for flags in [
            SA_RESETHAND,
            SA_RESETHAND | SA_SIGINFO | SA_NODEFER,
            SA_ONSTACK,
        ] {
            let _handler = Handler::counting(number, flags);
            see!(
                action(number),
                call!(raise(number)),
                caught(),
                action(number)
            );
        }
        let _default = Handler::new(number, SA_RESTART | SA_SIGINFO, SIG_DFL as _);
        see!(action(number));
    }
}

fn ignored_fatal_signals_do_nothing(net: Net) {
    let (ours, peer) = net.connection();
    for number in [SIGTERM, SIGHUP, SIGABRT] {
        // To ignore a signal also discards it where it is pending.
        mask(SIG_BLOCK, number);
        call!(raise(number)).must();
        call!(signal(number, SIG_IGN));
        call!(signal(number, SIG_DFL));
        mask(SIG_UNBLOCK, number);
        let _ignored = Handler::new(number, 0, SIG_IGN as _);
        see!(while_blocked(
            || ours.read(9),
            |blocked| (blocked.signal(number), blocked.wait(), peer.write(b"x"))
        ));
    }
}

fn ignored_signals_stay_ignored_across_exec(net: Net) {
    drop(net.connection());
    let _actions = [
        Handler::new(SIGHUP, 0, SIG_IGN as _),
        Handler::new(SIGTERM, 0, SIG_IGN as _),
        Handler::new(SIGQUIT, SA_RESTART, SIG_DFL as _),
        Handler::counting(SIGINT, SA_RESTART),
    ];
    mask(SIG_BLOCK, SIGALRM);
    let program = std::env::current_exe()
        .expect("our own path")
        .into_os_string();
    let words = [program.into_vec(), REPORT.into()].map(|word| CString::new(word).expect("no NUL"));
    let (words, no_variables) = (pointers(&words), [NULL]);
    let (path, words) = (words[0], words.as_ptr());
    section("with the library");
    see!(Child::fork(|| see!(call!(execv(path, words)))).wait());
    section("without it");
    see!(Child::fork(|| see!(call!(execve(path, words, no_variables.as_ptr())))).wait());
}
