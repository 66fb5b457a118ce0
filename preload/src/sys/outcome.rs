//! The ways in which a call can end without a result.

use rustix::io::Errno;

/// Why a call has no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It is the kernel's to answer: make the real call.
    Kernel,
    /// It fails with this error.
    Error(Errno),
    /// It fails with `EPIPE`, and raises `SIGPIPE`.
    BrokenPipe,
    /// A signal or a cancellation ended the wait.
    Interrupted(Restart),
}

/// Whether `SA_RESTART` applies to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restart {
    IfAsked,
    Never,
}

pub type Outcome<T> = Result<T, Stop>;

impl From<Errno> for Stop {
    fn from(error: Errno) -> Self {
        Stop::Error(error)
    }
}
