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
    /// The signal counts as having come before the call.
    Always,
    IfAsked,
    Never,
}

pub type Outcome<T> = Result<T, Stop>;

impl From<Errno> for Stop {
    fn from(error: Errno) -> Self {
        Stop::Error(error)
    }
}

/// What a fast path made of a call. It fits a register, and reads as a system call's result.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Attempt(pub(super) isize);

impl Attempt {
    /// It has changed nothing, and the general path must serve the call.
    pub const DECLINED: Self = Self(isize::MIN);

    #[inline(always)]
    pub fn moved(count: usize) -> Self {
        Self(count as isize)
    }

    #[inline(always)]
    pub fn failed(error: Errno) -> Self {
        Self(-error.raw_os_error() as isize)
    }

    /// `None` if it was declined.
    #[inline(always)]
    pub fn result(self) -> Option<Result<usize, Errno>> {
        match self {
            Self(count @ 0..) => Some(Ok(count as usize)),
            Self::DECLINED => None,
            Self(error) => Some(Err(Errno::from_raw_os_error(-error as i32))),
        }
    }
}

impl Stop {
    /// For a call that only the kernel can serve, by whether it now has the socket.
    pub fn after_hand_off(has_gone: bool) -> Self {
        match has_gone {
            true => Self::Kernel,
            false => Errno::OPNOTSUPP.into(),
        }
    }
}
