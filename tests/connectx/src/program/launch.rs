//! Starting the program, passing signals on, and waiting for all its descendants.

use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::DeviceFiles;
use crate::options::Options;

const PASSED_ON: [Signal; 6] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

/// The signals that this process takes by waiting for them.
pub struct Signals {
    blocked: libc::sigset_t,
    original: libc::sigset_t,
}

impl Signals {
    /// Call it while the process has one thread.
    pub fn block() -> Self {
        // SAFETY: all zeroes is an empty set, and the calls write only to the two sets.
        unsafe {
            let (mut blocked, mut original) = (std::mem::zeroed(), std::mem::zeroed());
            for signal in PASSED_ON.into_iter().chain([Signal::CHILD]) {
                libc::sigaddset(&mut blocked, signal.as_raw());
            }
            libc::sigprocmask(libc::SIG_BLOCK, &blocked, &mut original);
            // If it were ignored, no child's status would be kept.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Self { blocked, original }
        }
    }

    /// Waits for a signal, and gives it if the program must have it too.
    fn wait(&self) -> Option<Signal> {
        // SAFETY: all zeroes is a valid `siginfo_t`, and the call writes only to it.
        let (number, info) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            (libc::sigwaitinfo(&self.blocked, &mut info), info)
        };
        // A terminal signals the whole process group, so the program has that one already.
        let signal = PASSED_ON.into_iter().find(|it| it.as_raw() == number);
        signal.filter(|_| info.si_code != libc::SI_KERNEL)
    }
}

/// Returns the program's status, as a shell would give it, once its last descendant has ended.
pub fn run(options: &Options, signals: &Signals) -> anyhow::Result<u8> {
    process::set_child_subreaper(Some(process::getpid()))?;
    let mut command = Command::new(&options.command[0]);
    command
        .args(&options.command[1..])
        .env("SYSFS_PATH", DeviceFiles::SYSFS)
        .env("CONNECTX_MODEL", options.card.name());
    // `scripts/with-connectx` has set it aside.
    if let Some(libraries) = std::env::var_os("CONNECTX_PRELOAD") {
        command
            .env("LD_PRELOAD", libraries)
            .env_remove("CONNECTX_PRELOAD");
    }
    let mask = signals.original;
    // SAFETY: the closure makes system calls only, which is allowed after a fork.
    unsafe {
        command.pre_exec(move || {
            libc::sigprocmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
            process::set_parent_process_death_signal(Some(Signal::KILL)).map_err(Into::into)
        })
    };
    let program = match command.spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            let name = &options.command[0];
            eprintln!("with-connectx: cannot run {name:?}: {error}");
            return Ok(126 + u8::from(error.kind() == ErrorKind::NotFound));
        }
    };
    let mut status = None;
    loop {
        match (process::wait(WaitOptions::NOHANG), status) {
            (Ok(Some((child, ended))), _) if child == program => {
                let killed = ended.terminating_signal().map(|signal| 128 + signal);
                status = ended.exit_status().or(killed).map(|status| status as u8);
            }
            (Ok(Some(_)), _) => {}
            (Ok(None), _) => match (signals.wait(), status) {
                (Some(signal), None) => process::kill_process(program, signal)?,
                (Some(_), Some(status)) => return Ok(status),
                (None, _) => {}
            },
            (Err(Errno::CHILD), Some(status)) => return Ok(status),
            (Err(error), _) => return Err(error.into()),
        }
    }
}
