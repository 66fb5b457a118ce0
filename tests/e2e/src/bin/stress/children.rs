//! The ways in which a worker starts another process.

use std::io;
use std::process::Command;
use std::time::Duration;

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::calls;

#[derive(Clone, Copy, Debug)]
pub enum Spawn {
    Vfork,
    VforkAndCloseAll,
    Posix,
    System,
    ForkAndExec,
}

impl Spawn {
    pub const ALL: [Self; 5] = [
        Self::Vfork,
        Self::VforkAndCloseAll,
        Self::Posix,
        Self::System,
        Self::ForkAndExec,
    ];

    /// Runs a program that does nothing, to its end.
    pub fn run(self) -> io::Result<()> {
        wait(match self {
            Self::Vfork => calls::vfork_and_exec(false)?,
            Self::VforkAndCloseAll => calls::vfork_and_exec(true)?,
            Self::Posix => Pid::from_raw(Command::new("/bin/true").spawn()?.id() as i32),
            Self::ForkAndExec => calls::fork(|| calls::exec_true())?,
            Self::System => {
                return match calls::system() {
                    0 => Ok(()),
                    status => Err(io::Error::other(format!("the wait status is {status:#x}"))),
                };
            }
        })
    }
}

/// A child that holds every descriptor for a while, and uses none.
pub fn linger(time: Duration) -> io::Result<Pid> {
    calls::fork(|| std::thread::sleep(time))
}

/// Fails unless the child exits with 0.
pub fn wait(child: Pid) -> io::Result<()> {
    match calls::uninterrupted(|| waitpid(child, None))? {
        WaitStatus::Exited(_, 0) => Ok(()),
        status => Err(io::Error::other(format!("{status:?}"))),
    }
}
