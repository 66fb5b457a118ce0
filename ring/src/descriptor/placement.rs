//! Finding a descriptor number that the program is unlikely to want.

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

/// `FD_SETSIZE`. Going higher would only enlarge the table that every fork copies.
pub(super) const OUT_OF_THE_WAY: RawFd = 1024;

/// Duplicates `fd` to 1024 or beyond, or else to the highest free number above `floor`.
pub(super) fn duplicate_above(fd: BorrowedFd<'_>, floor: RawFd) -> Result<RawFd> {
    let duplicate = |lowest| fcntl_dupfd_cloexec(fd, lowest).map(IntoRawFd::into_raw_fd);
    duplicate(OUT_OF_THE_WAY).or_else(|_| {
        with_hard_limit(|limit| {
            (floor + 1..=OUT_OF_THE_WAY.min(limit - 1))
                .rev()
                .find_map(|lowest| duplicate(lowest).ok())
                .ok_or(Errno::MFILE)
        })
    })
}

/// Runs `action` with the soft descriptor limit lifted to the hard one, which it is told.
pub(super) fn with_hard_limit<T>(action: impl FnOnce(RawFd) -> T) -> T {
    let number = |limit: Option<u64>| limit.and_then(|n| n.try_into().ok()).unwrap_or(RawFd::MAX);
    let original = getrlimit(Resource::Nofile);
    let lifted = Rlimit {
        current: original.maximum,
        ..original
    };
    if lifted == original || prlimit(None, Resource::Nofile, lifted).is_err() {
        return action(number(original.current));
    }
    let result = action(number(lifted.current));
    // If another thread of the program set a limit meanwhile, that one stands.
    if let Ok(found) = prlimit(None, Resource::Nofile, original)
        && found != lifted
    {
        let _ = prlimit(None, Resource::Nofile, found);
    }
    result
}
