//! What can go wrong, in words that a user can act on.

use std::io;

use rustix::io::Errno;

use crate::{Backend, Interface};

/// Why a backend cannot serve an interface. Displays as one line: cause, then cure.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{backend} backend on {}: {cause}; {cure}", interface.escape_debug())]
pub struct OpenError {
    /// The backend that was tried.
    pub backend: Backend,
    /// The name of the interface.
    pub interface: String,
    /// What stood in the way.
    pub cause: String,
    /// What the user can do about it.
    pub cure: &'static str,
}

/// Why rules were not added. The rules that were there before still hold.
#[derive(Debug, thiserror::Error)]
pub enum SteerError {
    /// The rule describes no set of frames.
    #[error("invalid steering rule: {0}")]
    Invalid(&'static str),
    /// The backend has no room for them.
    #[error(
        "the {backend} backend has no room for more than its {held} steering rules; use fewer ports"
    )]
    Full {
        /// The backend that is full.
        backend: Backend,
        /// How many rules it holds.
        held: usize,
    },
    /// The kernel or the device said no.
    #[error("the {backend} backend was refused a steering rule: {source}; {cure}")]
    Refused {
        /// The backend that asked.
        backend: Backend,
        /// The answer.
        source: io::Error,
        /// What the user can do about it.
        cure: &'static str,
    },
}

/// A ring that will never carry a frame again. It stays safe to call.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RingFailure {
    /// The interface was deleted or moved to another namespace.
    #[error("the interface is gone")]
    InterfaceGone,
    /// The device failed, and could not be recovered.
    #[error("the device failed: {0}")]
    Device(String),
}

/// An [`OpenError`] that does not yet know its backend and interface.
#[derive(Debug)]
pub(crate) struct Obstacle {
    cause: String,
    cure: &'static str,
    errno: Option<Errno>,
}

impl Obstacle {
    pub fn new(cause: impl Into<String>, cure: &'static str) -> Self {
        Self {
            cause: cause.into(),
            cure,
            errno: None,
        }
    }

    pub fn is(&self, errno: Errno) -> bool {
        self.errno == Some(errno)
    }

    /// Replaces the usual cure for `errno`, where the failed step knows a better one.
    pub fn cure_for(self, errno: Errno, cure: &'static str) -> Self {
        if self.is(errno) {
            Self { cure, ..self }
        } else {
            self
        }
    }

    /// Replaces the usual cure, whatever the errno.
    #[cfg(feature = "verbs")]
    pub fn cured_by(self, cure: &'static str) -> Self {
        Self { cure, ..self }
    }

    /// Names the part of the interface that the cause is about.
    #[cfg(feature = "verbs")]
    pub fn concerning(self, part: &str) -> Self {
        let cause = format!("{part}: {}", self.cause);
        Self { cause, ..self }
    }

    pub fn locate(self, backend: Backend, interface: &Interface) -> OpenError {
        OpenError {
            backend,
            interface: interface.name.clone(),
            cause: self.cause,
            cure: self.cure,
        }
    }
}

impl std::fmt::Display for Obstacle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.cause)
    }
}

/// Names the step that an operating system error stopped.
pub(crate) trait Context<T> {
    fn context(self, step: &str) -> Result<T, Obstacle>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, step: &str) -> Result<T, Obstacle> {
        self.map_err(|error| {
            let error = error.into();
            let errno = Errno::from_io_error(&error);
            let cure = match errno {
                Some(Errno::PERM | Errno::ACCESS) => "run as root or with CAP_NET_RAW",
                Some(Errno::MFILE | Errno::NFILE) => "raise the limit on open files (ulimit -n)",
                Some(Errno::NOMEM | Errno::NOBUFS) => "free some memory",
                Some(Errno::NODEV | Errno::NXIO) => "check that the interface exists (ip link)",
                _ => ANOTHER_BACKEND,
            };
            Obstacle {
                cause: format!("{step}: {error}"),
                cure,
                errno,
            }
        })
    }
}

pub(crate) const LOCKED_MEMORY: &str =
    "raise the limit on locked memory (ulimit -l) or give CAP_IPC_LOCK";

/// The cure of last resort.
pub(crate) const ANOTHER_BACKEND: &str = "choose another backend with WARMWIRE_BACKEND";
