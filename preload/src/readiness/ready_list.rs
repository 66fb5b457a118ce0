//! Each epoll set's ready list on one source.
//!
//! As in Linux, an event only queues a watch; `epoll_wait` then asks the socket what holds. A
//! removed watch leaves its item behind, which no longer matches any ticket.

use std::collections::VecDeque;

use libc::{EPOLLERR, EPOLLET, EPOLLHUP, epoll_event};
use smallvec::SmallVec;

use super::{EpollSet, OUR_MEMBER, Waiters, Watch, Watches};
use crate::sys::kernel::LazyEvent;

/// Reported whether the program asks for them or not.
const ALWAYS: u32 = (EPOLLERR | EPOLLHUP) as u32;

/// What a watch is on. Only the source's owner knows what `protocol` and `key` mean.
#[derive(Clone, Copy)]
pub struct Target {
    pub protocol: u8,
    /// The kernel's set, or another source, may report the same socket.
    pub is_listener: bool,
    pub key: u32,
}

/// The sockets of one source.
pub trait Watched {
    /// A target's watches and the events that hold for it, unless it is gone.
    fn examine(&mut self, target: Target) -> Option<(&mut Watches, u32)>;
}

/// The result of one `epoll_wait`, as it fills.
pub struct Collected<'a> {
    pub events: &'a mut [epoll_event],
    pub filled: usize,
    /// The indices of the events that the kernel may report too.
    pub listeners: SmallVec<[usize; 4]>,
}

pub struct ReadyLists {
    source: u8,
    by_set: Vec<ReadyList>,
    last_ticket: u32,
    /// Some list has far more items than watches. Only a set that nobody waits on gets that way.
    has_garbage: bool,
}

#[derive(Default)]
struct ReadyList {
    items: VecDeque<(Target, u32)>,
    waiters: Waiters,
    watches: usize,
    /// A member of the kernel's set that is readable while items wait, for those who ask the kernel.
    notifier: Option<LazyEvent>,
    is_signalled: bool,
}

impl ReadyList {
    fn signal(&mut self) {
        if let Some(notifier) = &self.notifier {
            // Every time, since an outer set may be edge-triggered.
            notifier.signal();
            self.is_signalled = true;
        }
    }

    fn clear_signal(&mut self) {
        if let (Some(notifier), true) = (&self.notifier, std::mem::take(&mut self.is_signalled)) {
            notifier.clear();
        }
    }

    /// Makes the kernel's set show this list's events.
    fn add_notifier(&mut self, set: &EpollSet) {
        let notifier = LazyEvent::default();
        if self.notifier.is_none()
            && let Some(fd) = notifier.descriptor()
        {
            set.mirror(libc::EPOLL_CTL_ADD, fd, libc::EPOLLIN as u32, OUR_MEMBER);
            self.notifier = Some(notifier);
            if !self.items.is_empty() {
                self.signal();
            }
        }
    }

    #[cold]
    fn review_notifier(&mut self, set: &EpollSet) {
        let is_needed = set.needs_notifier();
        if self.items.is_empty() || !is_needed {
            self.clear_signal();
        }
        let unneeded = self.notifier.take_if(|_| !is_needed);
        if let Some(fd) = unneeded.as_ref().and_then(LazyEvent::descriptor) {
            let _ = set.control(libc::EPOLL_CTL_DEL, fd, 0, 0);
        }
    }

    /// Drops the items that no longer hold, so that the notifier tells the truth.
    fn prune(&mut self, sockets: &mut dyn Watched) {
        self.items.retain(|&item| examine(sockets, item).is_some());
        if self.items.is_empty() {
            self.clear_signal();
        }
    }
}

impl ReadyLists {
    pub(super) fn new(source: u8) -> Self {
        Self {
            source,
            by_set: Vec::new(),
            last_ticket: 0,
            has_garbage: false,
        }
    }

    #[inline]
    fn of(&mut self, set: &EpollSet) -> &mut ReadyList {
        let key = set.key as usize;
        if self.by_set.len() <= key {
            self.by_set.resize_with(key + 1, ReadyList::default);
        }
        &mut self.by_set[key]
    }

    /// Queues `watch` if it cares for `events`.
    #[inline]
    pub(super) fn offer(
        &mut self,
        watch: &mut Watch,
        target: Target,
        events: u32,
        wakeups: &mut Waiters,
    ) {
        if !watch.is_armed || events & (watch.events | ALWAYS) == 0 || watch.set.is_closed() {
            return;
        }
        let is_new = watch.ticket == 0;
        if is_new {
            self.last_ticket = self.last_ticket.checked_add(1).unwrap_or(1);
            watch.ticket = self.last_ticket;
        }
        let list = self.of(&watch.set);
        if is_new {
            list.items.push_back((target, watch.ticket));
        }
        wakeups.take_from(&mut list.waiters);
        list.signal();
    }

    pub(super) fn count_in(&mut self, set: &EpollSet) {
        // This comes first, so that a set which closes now is sure to clear its list here.
        set.add_source(self.source);
        if set.is_closed() {
            return;
        }
        let list = self.of(set);
        list.watches += 1;
        if set.needs_notifier() {
            list.add_notifier(set);
        }
        let has_garbage = list.items.len() > 2 * list.watches + 64;
        self.has_garbage |= has_garbage;
    }

    pub(super) fn count_out(&mut self, watch: &Watch) {
        if !watch.set.is_closed() {
            let list = self.of(&watch.set);
            list.watches = list.watches.saturating_sub(1);
        }
    }

    /// Drops the items of removed watches, if there are many. Call it after adding watches.
    #[inline]
    pub fn tidy(&mut self, sockets: &mut dyn Watched) {
        if std::mem::take(&mut self.has_garbage) {
            (self.by_set.iter_mut()).for_each(|list| list.prune(sockets));
        }
    }

    /// Makes the kernel's set readable if an event waits here, and has the next one wake the caller.
    pub fn expose(&mut self, set: &EpollSet, sockets: &mut dyn Watched) {
        if !set.is_closed() {
            let list = self.of(set);
            list.add_notifier(set);
            list.prune(sockets);
            list.waiters.add_current();
        }
    }

    pub(super) fn forget(&mut self, set: &EpollSet, wakeups: &mut Waiters) {
        let mut list = std::mem::take(self.of(set));
        list.clear_signal();
        wakeups.take_from(&mut list.waiters);
    }

    /// Takes this source from a set that has no watch left on it, so that its waits no longer spin here.
    pub fn retire_if_unused(&mut self, set: &EpollSet, wakeups: &mut Waiters) {
        if self.of(set).watches == 0 {
            set.remove_source(self.source);
            self.forget(set, wakeups);
        }
    }

    /// Adds a set's events to `result`. If that stays empty, the next event wakes the caller.
    #[inline]
    pub fn collect(&mut self, set: &EpollSet, sockets: &mut dyn Watched, result: &mut Collected) {
        let list = self.of(set);
        for _ in 0..list.items.len() {
            if result.filled == result.events.len() {
                break;
            }
            let Some(item @ (target, _)) = list.items.pop_front() else {
                break;
            };
            let Some((watch, events)) = examine(sockets, item) else {
                continue;
            };
            watch.is_armed = !watch.is_one_shot();
            if !watch.is_armed || watch.events & EPOLLET as u32 != 0 {
                watch.ticket = 0;
            } else {
                list.items.push_back(item);
            }
            result.push(events, watch.data, target.is_listener);
        }
        if result.filled == 0 {
            list.waiters.add_current();
        }
        if list.notifier.is_some() {
            list.review_notifier(set);
        }
    }
}

impl Collected<'_> {
    #[inline]
    fn push(&mut self, events: u32, data: u64, is_listener: bool) {
        if is_listener {
            let mut reported = self.events[..self.filled].iter_mut();
            if let Some(same) = reported.find(|event| { event.u64 } == data) {
                same.events |= events;
                return;
            }
            self.listeners.push(self.filled);
        }
        self.events[self.filled] = epoll_event { events, u64: data };
        self.filled += 1;
    }
}

/// An item's watch and the events that hold for it. Takes its ticket if none do.
#[inline]
fn examine(
    sockets: &mut dyn Watched,
    (target, ticket): (Target, u32),
) -> Option<(&mut Watch, u32)> {
    let (watches, events) = sockets.examine(target)?;
    let watch = watches.with_ticket(ticket)?;
    let holding = events & (watch.events | ALWAYS);
    if holding == 0 || !watch.is_armed {
        watch.ticket = 0;
        return None;
    }
    Some((watch, holding))
}
