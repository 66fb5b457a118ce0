//! `select`, in terms of `poll`.

use std::cell::Cell;
use std::ffi::c_int;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, pollfd};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use smallvec::SmallVec;

use super::poll;
use crate::descriptors::ENTRIES;
use crate::engine::Process;
use crate::sys;
use crate::sys::outcome::Outcome;
use crate::sys::signals::WaitMask;

/// For reading, writing and exceptions: what to ask for, and what counts as ready.
const KINDS: [(i16, i16); 3] = [
    (POLLIN, POLLIN | POLLHUP | POLLERR),
    (POLLOUT, POLLOUT | POLLERR),
    (POLLPRI, POLLPRI),
];

/// The program's three sets. They may be the same memory; one that was not given is empty.
pub struct Sets<'a> {
    pub words: [&'a [Cell<u64>]; 3],
    pub count: usize,
}

impl Sets<'_> {
    /// Each descriptor that is in a set.
    pub fn members(&self) -> impl Iterator<Item = pollfd> {
        let word = |kind: usize, index: usize| self.words[kind].get(index).map_or(0, Cell::get);
        (0..self.count.div_ceil(64)).flat_map(move |index| {
            let words = [0, 1, 2].map(|kind| word(kind, index));
            let any = words[0] | words[1] | words[2];
            let rest = std::iter::successors(Some(any), |bits| Some(bits & bits.wrapping_sub(1)));
            let bits = rest.take_while(|&bits| bits != 0).map(u64::trailing_zeros);
            bits.filter(move |&bit| index * 64 + (bit as usize) < self.count)
                .map(move |bit| pollfd {
                    fd: (index * 64) as i32 + bit as i32,
                    events: (0..3)
                        .filter(|&kind| words[kind] >> bit & 1 != 0)
                        .map(|kind| KINDS[kind].0)
                        .sum(),
                    revents: 0,
                })
        })
    }
}

/// Counts the ready bits, and leaves what remains of `timeout`.
pub fn select(sets: &Sets, timeout: &mut Option<Duration>, mask: &mut WaitMask) -> Outcome<usize> {
    let mut fds: SmallVec<[pollfd; 16]> = sets.members().collect();
    poll::require_ours(fds.iter().map(|fd| fd.fd))?;
    let deadline = timeout.map(|timeout| sys::now() + timeout);
    let is_ready = |fd: &pollfd, (asked, counts): (i16, i16)| {
        fd.events & asked != 0 && fd.revents & counts != 0
    };
    loop {
        let polled = poll::poll(&mut fds, *timeout, mask);
        *timeout = deadline.map(|deadline| deadline.saturating_duration_since(sys::now()));
        if polled? == 0
            || fds.iter().any(|fd| {
                fd.revents & POLLNVAL != 0 || KINDS.iter().any(|&kind| is_ready(fd, kind))
            })
        {
            break;
        }
        // A hang-up ends a poll, but not a select that does not read.
        fds.retain(|fd| fd.revents == 0);
    }
    if fds.iter().any(|fd| fd.revents & POLLNVAL != 0) {
        return Err(Errno::BADF.into());
    }
    let mut ready = 0;
    for (words, kind) in sets.words.into_iter().zip(KINDS) {
        words.iter().for_each(|word| word.set(0));
        for fd in fds.iter().filter(|fd| is_ready(fd, kind)) {
            words[fd.fd as usize / 64].update(|word| word | 1 << (fd.fd % 64));
            ready += 1;
        }
    }
    Ok(ready)
}

/// The kernel stops at the end of its descriptor table, which ours have made long. A program that
/// passes its limit on open files as the count means no more than an `fd_set` holds.
pub fn clamp(count: c_int) -> c_int {
    let is_limit = count > libc::FD_SETSIZE as c_int
        && Process::current().is_some_and(|process| process.engine().is_some())
        && (getrlimit(Resource::Nofile).current).is_some_and(|limit| count as u64 >= limit);
    match is_limit && (ENTRIES.iter()).all(|(fd, _)| (fd as usize) < libc::FD_SETSIZE) {
        true => libc::FD_SETSIZE as c_int,
        false => count,
    }
}
