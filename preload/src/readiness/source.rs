//! What a waiting thread needs from whatever brings its events, such as a lane.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::{Collected, EpollSet, KernelFds, Pollers, ReadyLists, Role, Waiters};
use crate::sys::Instant;

/// A [`SourceSet`] has a bit for each. The index of one that has failed is not reused.
const MOST_SOURCES: usize = 64;

/// Something that must be polled for its events to happen. It keeps a [`Waiting`] under its lock.
pub trait Source: Sync {
    /// Takes in what has arrived, unless another thread wants the lock. Gives the time if it did.
    fn poll(&self) -> Option<Instant>;

    /// Polls, sends what was held back for a reply, and gives the calling thread a role.
    /// Also says whether the source is [crowded](Pollers::is_crowded), and gives the time.
    fn start_waiting(&self) -> (Role, bool, Instant);

    /// Runs `action` under the source's lock, without polling.
    fn with_waiting(&self, action: &mut dyn FnMut(&mut Waiting));

    /// Adds the descriptors that its next event will make ready. Gives the longest safe sleep.
    fn arm(&self, fds: &mut KernelFds) -> Option<Duration>;

    /// Clears the `events` that those descriptors reported, and polls.
    fn acknowledge(&self, events: i16);

    /// Whether there is anything to clear, so that another poll cannot take the place of that.
    fn must_acknowledge(&self, _events: i16) -> bool {
        true
    }

    /// Polls, and moves an epoll set's events into `collected`.
    fn collect(&self, set: &EpollSet, collected: &mut Collected);

    /// Polls, and does [`ReadyLists::expose`].
    fn expose(&self, set: &EpollSet);

    /// A number that changes whenever one of the program's threads polls.
    fn heartbeat(&self) -> u32;

    fn counts(&self) -> &WaitCounts;
}

/// Who waits on one source.
pub struct Waiting {
    pub pollers: Pollers,
    pub ready: ReadyLists,
    /// The source wakes these after unlocking, so that they do not run into the lock.
    pub wakeups: Waiters,
}

impl Waiting {
    pub fn new(source: u8) -> Self {
        Self {
            pollers: Pollers::new(),
            ready: ReadyLists::new(source),
            wakeups: Waiters::default(),
        }
    }
}

/// One process's sources, by index.
pub struct Sources {
    all: [OnceLock<&'static dyn Source>; MOST_SOURCES],
    count: AtomicUsize,
}

impl Sources {
    pub const MOST: usize = MOST_SOURCES;

    pub fn new() -> Self {
        Self {
            all: [const { OnceLock::new() }; MOST_SOURCES],
            count: AtomicUsize::new(0),
        }
    }

    /// Adds the source that `make` builds from its index, if there is room.
    pub fn add<S: Source>(&self, make: impl FnOnce(u8) -> S) -> Option<&'static S> {
        let index = self.count.fetch_add(1, Relaxed);
        let slot = self.all.get(index)?;
        let source = &*Box::leak(Box::new(make(index as u8)));
        slot.get_or_init(|| source);
        Some(source)
    }

    pub fn is_full(&self) -> bool {
        self.count.load(Relaxed) >= MOST_SOURCES
    }

    #[inline]
    pub fn of(&self, set: SourceSet) -> impl Iterator<Item = &'static dyn Source> {
        set.filter_map(|index| self.all[usize::from(index)].get().copied())
    }
}

/// A set of sources. It iterates over their indices.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct SourceSet(pub u64);

impl SourceSet {
    #[inline]
    pub fn of(index: u8) -> Self {
        Self(1 << index)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl std::ops::BitOrAssign for SourceSet {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl Iterator for SourceSet {
    type Item = u8;

    #[inline]
    fn next(&mut self) -> Option<u8> {
        let index = (self.0 != 0).then(|| self.0.trailing_zeros())?;
        self.0 &= self.0 - 1;
        Some(index as u8)
    }
}

/// How the waits on a source went. Plain stores, so threads that share one may lose a count.
#[derive(Default)]
pub struct WaitCounts {
    pub spin_hits: AtomicU64,
    pub sleeps: AtomicU64,
}

#[inline]
pub(super) fn count(total: &AtomicU64) {
    total.store(total.load(Relaxed) + 1, Relaxed);
}
