//! A process that a signal ends with bytes still queued. Its peers get them all and a clean end of
//! stream, and its parent gets the kernel's wait status.

use std::path::PathBuf;
use std::{fs, thread};

use crate::probe::prelude::*;
use crate::probe::signal::{Handler, mask};
use crate::probe::transcript::section;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(by_each_default_action).once().hands_off(),
    scenario!(by_abort).once().hands_off(),
    scenario!(by_a_signal_that_finds_it_in_a_call)
        .once()
        .hands_off(),
    scenario!(by_a_broken_pipe).once().hands_off(),
    scenario!(after_a_handler_has_had_its_turn)
        .once()
        .hands_off(),
    scenario!(by_a_fault).once().hands_off(),
];

/// More than the peer's buffer holds, and less than ours.
const LEN: usize = 60_000;

/// A directory for one core dump.
struct Cores(PathBuf);

impl Cores {
    fn new() -> Self {
        let path = std::env::temp_dir().join(format!("warmwire-core-{}", std::process::id()));
        fs::create_dir_all(&path).expect("a temporary directory");
        Self(path)
    }

    /// Lets this process dump the start of a core, unless that would go anywhere else.
    fn allow(&self) {
        /// This limit also stops a dump to a program.
        const NO_DUMP: rlim_t = 1;
        let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap_or_default();
        let is_local = !pattern.contains(['/', '|', '@']);
        let limit = if is_local { 8192 } else { NO_DUMP }.min(hard_limit(RLIMIT_CORE));
        set_limits(RLIMIT_CORE, limit, limit);
        std::env::set_current_dir(&self.0).expect("it was just made");
    }
}

impl Drop for Cores {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Undoes what Rust's runtime or the test's parent has set, and leaves other signals untouched.
fn restore_default(number: c_int) {
    let mut action = sigaction::zeroed();
    call!(sigaction(number, NULL, &raw mut action)).must();
    if action.sa_sigaction != SIG_DFL {
        call!(signal(number, SIG_DFL));
    }
}

/// A child writes to two connections, closes one, and gives the other to `die`.
fn dies(net: Net, title: &str, die: impl FnOnce(&Socket)) {
    section(title);
    let (listener, cores) = (net.peer_listener(), Cores::new());
    listener.set(SOL_SOCKET, SO_RCVBUF, 16_384).must();
    let child = Child::fork(|| {
        let [open, closed] = [(); 2].map(|()| {
            let ours = net.socket();
            ours.set(SOL_SOCKET, SO_SNDBUF, 200_000).must();
            ours.connect(listener.local()).must();
            ours.assert_offloaded();
            assert_eq!(ours.write(&pattern(0, LEN)).count(), Some(LEN));
            ours
        });
        drop(closed);
        cores.allow();
        die(&open);
    });
    see!(child.wait());
    drop(cores);
    let [open, closed] = [(); 2].map(|()| listener.accept_as_peer());
    see!(open.drain(0, LEN), closed.drain(0, LEN));
}

fn by_each_default_action(net: Net) {
    let ending = [
        SIGHUP, SIGINT, SIGUSR1, SIGUSR2, SIGPIPE, SIGALRM, SIGTERM, SIGSTKFLT,
    ];
    let rare = [SIGVTALRM, SIGPROF, SIGIO, SIGPWR, SIGRTMIN(), SIGRTMAX()];
    let dumping = [
        SIGQUIT, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGXCPU, SIGXFSZ, SIGSYS,
    ];
    for number in [&ending[..], &rare, &dumping].concat() {
        dies(net, &format!("signal {number}"), |_| {
            restore_default(number);
            call!(kill(std::process::id(), number));
        });
    }
}

extern "C" fn return_at_once(_: c_int) {}

fn by_abort(net: Net) {
    dies(net, "abort", |_| std::process::abort());
    dies(net, "abort on another thread", |_| {
        let _ = thread::spawn(std::process::abort).join();
    });
    dies(net, "abort with its signal blocked", |_| {
        mask(SIG_BLOCK, SIGABRT);
        std::process::abort();
    });
    // For these two, `abort` restores the default action from inside libc.
    dies(net, "abort with a handler that returns", |_| {
        let _handler = Handler::new(SIGABRT, 0, return_at_once as _);
        std::process::abort();
    });
    dies(net, "abort with its signal ignored", |_| {
        let _handler = Handler::new(SIGABRT, 0, SIG_IGN as _);
        std::process::abort();
    });
}

fn by_a_signal_that_finds_it_in_a_call(net: Net) {
    let set_alarm = || {
        let timer = itimerval {
            it_interval: timeval_millis(0),
            it_value: timeval_millis(10),
        };
        unseen!(SYS_setitimer, ITIMER_REAL, &raw const timer, NULL).must();
    };
    dies(net, "blocked", |ours| {
        set_alarm();
        ours.read(9);
    });
    dies(net, "busy", |ours| {
        set_alarm();
        while ours.recv(9, MSG_DONTWAIT).outcome.is(EAGAIN) {}
    });
    dies(net, "with other threads busy and blocked", |ours| {
        thread::scope(|scope| {
            scope.spawn(|| while ours.recv(9, MSG_DONTWAIT).outcome.is(EAGAIN) {});
            while_blocked(|| ours.read(9), |_| call!(raise(SIGTERM)));
        });
    });
}

fn by_a_broken_pipe(net: Net) {
    dies(net, "a pipe", |_| {
        restore_default(SIGPIPE);
        let (reader, writer) = Socket::pipe();
        drop(reader);
        writer.write(b"x");
    });
    dies(net, "the connection itself", |ours| {
        restore_default(SIGPIPE);
        ours.shutdown(SHUT_WR).must();
        ours.write(b"x");
    });
}

fn after_a_handler_has_had_its_turn(net: Net) {
    extern "C" fn raise_again(number: c_int) {
        call!(signal(number, SIG_DFL));
        call!(raise(number));
    }
    dies(net, "SA_RESETHAND", |_| {
        let _handler = Handler::new(SIGTERM, SA_RESETHAND, return_at_once as _);
        see!(call!(raise(SIGTERM)));
        see!(call!(raise(SIGTERM)));
    });
    dies(net, "a handler that raises its signal again", |_| {
        let _handler = Handler::new(SIGTERM, 0, raise_again as _);
        see!(call!(raise(SIGTERM)));
    });
    dies(net, "a signal that was blocked", |_| {
        mask(SIG_BLOCK, SIGTERM);
        see!(call!(kill(std::process::id(), SIGTERM)));
        mask(SIG_UNBLOCK, SIGTERM);
    });
}

fn by_a_fault(net: Net) {
    dies(net, "a null pointer", |_| {
        restore_default(SIGSEGV);
        // SAFETY: nothing is mapped there, so the process ends.
        unsafe { std::arch::asm!("mov byte ptr [{}], 0", in(reg) NULL) };
    });
    // SAFETY: the process ends.
    dies(net, "an illegal instruction", |_| unsafe {
        std::arch::asm!("ud2")
    });
}
