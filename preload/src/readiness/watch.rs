//! A socket's memberships of epoll sets.

use std::ffi::c_int;
use std::os::fd::RawFd;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLEXCLUSIVE, EPOLLONESHOT};
use rustix::io::{Errno, Result};
use smallvec::SmallVec;

use super::{EpollSet, Target, Waiting};
use crate::descriptors::File;
use crate::sys::sync::Arc;

/// What may accompany `EPOLLEXCLUSIVE`.
const EXCLUSIVE_BITS: c_int = libc::EPOLLIN
    | libc::EPOLLOUT
    | libc::EPOLLERR
    | libc::EPOLLHUP
    | libc::EPOLLWAKEUP
    | libc::EPOLLET
    | EPOLLEXCLUSIVE;

#[derive(Clone)]
pub struct Watch<Set = Arc<EpollSet>> {
    pub set: Set,
    /// The number that it was added under, which is part of its name in the set.
    pub fd: RawFd,
    pub events: u32,
    pub data: u64,
    /// False once a one-shot watch has fired.
    pub(super) is_armed: bool,
    /// Tells a watch from the one that it replaced, since any change re-arms it.
    revision: u32,
    /// Names its item in the ready list; zero while it has none.
    pub(super) ticket: u32,
}

/// One call of `epoll_ctl`. It borrows the set, since counting references takes locked instructions.
pub struct Change<'a> {
    pub operation: c_int,
    pub watch: Watch<&'a Arc<EpollSet>>,
}

impl<Set: AsRef<EpollSet>> Watch<Set> {
    pub fn new(set: Set, fd: RawFd, events: u32, data: u64) -> Self {
        Self {
            set,
            fd,
            events,
            data,
            is_armed: true,
            revision: 0,
            ticket: 0,
        }
    }

    pub fn is_in(&self, set: &EpollSet) -> bool {
        std::ptr::eq(self.set.as_ref(), set)
    }

    pub fn is_one_shot(&self) -> bool {
        self.events & EPOLLONESHOT as u32 != 0
    }

    fn has_name_of(&self, other: &Watch<impl AsRef<EpollSet>>) -> bool {
        self.is_in(other.set.as_ref()) && self.fd == other.fd
    }

    fn is_exclusive(&self) -> bool {
        self.events & EPOLLEXCLUSIVE as u32 != 0
    }
}

impl Change<'_> {
    /// Its watch, to keep.
    pub fn to_watch(&self) -> Watch {
        let watch = &self.watch;
        Watch::new(Arc::clone(watch.set), watch.fd, watch.events, watch.data)
    }

    /// Makes it in the kernel's set.
    pub fn apply_to_kernel(&self, file: &File) -> Result<()> {
        let Watch {
            fd, events, data, ..
        } = self.watch;
        file.with_exact(fd, || {
            self.watch.set.control(self.operation, fd, events, data)
        })
    }
}

/// The watches of one socket. They are either all in the kernel's sets or all on one source.
#[derive(Clone, Default)]
pub struct Watches(SmallVec<[Watch; 1]>);

impl Watches {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Like [`is_empty`](Self::is_empty) in one comparison, but false of a list that has been long.
    #[inline(always)]
    pub fn is_unused(&self) -> bool {
        !self.0.spilled() && self.0.is_empty()
    }

    /// The watches whose sets are still open.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Watch> {
        self.0.iter().filter(|watch| !watch.set.is_closed())
    }

    /// Whether a one-shot watch has fired. The kernel's sets cannot be given one in that state: they
    /// would still report a hang-up.
    pub fn has_spent(&self) -> bool {
        self.iter().any(|watch| !watch.is_armed)
    }

    /// Makes a change in the kernel's set, and remembers it.
    pub fn change_in_kernel(&mut self, change: &Change, file: &File) -> Result<()> {
        change.apply_to_kernel(file)?;
        let old = self.position(&change.watch).map(|at| self.0.remove(at));
        if change.operation != EPOLL_CTL_DEL {
            self.0.push(Watch {
                revision: old.map_or(0, |old| old.revision.wrapping_add(1)),
                ..change.to_watch()
            });
        }
        Ok(())
    }

    /// Makes a change on a source, as the kernel would. `events` are those that hold now.
    pub fn change_on_source(
        &mut self,
        change @ Change { operation, watch }: &Change,
        (target, events): (Target, u32),
        waiting: &mut Waiting,
    ) -> Result<()> {
        if *operation != EPOLL_CTL_DEL
            && watch.is_exclusive()
            && (*operation == EPOLL_CTL_MOD || watch.events & !(EXCLUSIVE_BITS as u32) != 0)
        {
            return Err(Errno::INVAL);
        }
        let at = match (*operation, self.position(watch)) {
            (EPOLL_CTL_ADD, None) => {
                waiting.ready.count_in(watch.set);
                self.0.push(change.to_watch());
                self.0.len() - 1
            }
            (EPOLL_CTL_MOD, Some(at)) if !self.0[at].is_exclusive() => {
                let old = &mut self.0[at];
                (old.events, old.data, old.is_armed) = (watch.events, watch.data, true);
                at
            }
            (EPOLL_CTL_DEL, Some(at)) => {
                waiting.ready.count_out(&self.0.remove(at));
                return Ok(());
            }
            (EPOLL_CTL_ADD, Some(_)) => return Err(Errno::EXIST),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, None) => return Err(Errno::NOENT),
            _ => return Err(Errno::INVAL),
        };
        (waiting.ready).offer(&mut self.0[at], target, events, &mut waiting.wakeups);
        Ok(())
    }

    /// Queues the watches that care for `events`, and wakes the threads that wait on their sets.
    #[inline(always)]
    pub fn notify(&mut self, target: Target, events: u32, waiting: &mut Waiting) {
        if !self.0.is_empty() {
            self.notify_each(target, events, waiting);
        }
    }

    #[inline(never)]
    fn notify_each(&mut self, target: Target, events: u32, waiting: &mut Waiting) {
        for watch in &mut self.0 {
            (waiting.ready).offer(watch, target, events, &mut waiting.wakeups);
        }
    }

    /// Puts the watches on a source. `events` are those that hold now.
    pub fn start(&mut self, target: Target, events: u32, waiting: &mut Waiting) {
        for watch in &self.0 {
            waiting.ready.count_in(&watch.set);
        }
        self.notify(target, events, waiting);
    }

    /// Takes the watches off their source.
    pub fn stop(&mut self, waiting: &mut Waiting) {
        for watch in &mut self.0 {
            waiting.ready.count_out(watch);
            watch.ticket = 0;
        }
    }

    /// Makes the watches on a source copies of `wanted`, and keeps the state of unchanged ones.
    pub fn replace<'a>(
        &mut self,
        wanted: impl Iterator<Item = &'a Watch>,
        (target, events): (Target, u32),
        waiting: &mut Waiting,
    ) {
        let old = std::mem::take(&mut self.0);
        old.iter().for_each(|watch| waiting.ready.count_out(watch));
        for watch in wanted {
            waiting.ready.count_in(&watch.set);
            let terms = |it: &Watch| (it.revision, it.events, it.data);
            let is_same = |old: &&Watch| old.has_name_of(watch) && terms(old) == terms(watch);
            let unchanged = old.iter().find(is_same);
            let mut watch = unchanged.unwrap_or(watch).clone();
            if unchanged.is_none() {
                (waiting.ready).offer(&mut watch, target, events, &mut waiting.wakeups);
            }
            self.0.push(watch);
        }
    }

    /// Adds the placeholder to the kernel's sets on the watches' terms, or removes it.
    pub fn mirror(&self, operation: c_int, file: &File) {
        for watch in self.iter() {
            let events = match watch.is_armed {
                true => watch.events,
                false => EPOLLONESHOT as u32,
            };
            let _ = file.with_number(watch.fd, |fd| {
                watch.set.mirror(operation, fd, events, watch.data);
                Ok(())
            });
        }
    }

    /// Has the kernel's sets report anew to the edge-triggered watches that wait for room.
    pub fn renew_write_edges(&self, file: &File) {
        const EDGE: u32 = libc::EPOLLET as u32;
        const WRITABLE: u32 = (libc::EPOLLOUT | libc::EPOLLWRNORM | libc::EPOLLWRBAND) as u32;
        for watch in (self.iter()).filter(|it| it.events & EDGE != 0 && it.events & WRITABLE != 0) {
            let operations: &[c_int] = match watch.is_exclusive() {
                true => &[EPOLL_CTL_DEL, EPOLL_CTL_ADD],
                false => &[EPOLL_CTL_MOD],
            };
            let _ = file.with_exact(watch.fd, || {
                for &operation in operations {
                    (watch.set).mirror(operation, watch.fd, watch.events, watch.data);
                }
                Ok(())
            });
        }
    }

    /// The same watches in a forked child, whose sets `set_of` gives.
    pub fn inherit(&self, set_of: &dyn Fn(&EpollSet) -> Option<Arc<EpollSet>>) -> Self {
        let inherit = |watch: &Watch| {
            Some(Watch {
                set: set_of(&watch.set)?,
                ..watch.clone()
            })
        };
        Self(self.iter().filter_map(inherit).collect())
    }

    #[inline]
    pub(super) fn with_ticket(&mut self, ticket: u32) -> Option<&mut Watch> {
        self.0.iter_mut().find(|watch| watch.ticket == ticket)
    }

    fn position(&mut self, like: &Watch<&Arc<EpollSet>>) -> Option<usize> {
        if self.0.iter().any(|watch| watch.set.is_closed()) {
            self.0.retain(|watch| !watch.set.is_closed());
        }
        self.0.iter().position(|watch| watch.has_name_of(like))
    }
}
