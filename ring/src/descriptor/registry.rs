//! The set of our descriptor numbers: a list that only grows, and a bitmap over it.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64};

/// The entry can be reused.
const UNUSED: RawFd = -1;
/// The entry has an owner but no descriptor. System calls refuse this number.
const RETIRED: RawFd = -2;
/// Numbers beyond the bitmap are looked up in the list.
const BITMAP_WORDS: usize = 1024;

static HEAD: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());
static LOWEST: AtomicI32 = AtomicI32::new(RawFd::MAX);
static BITMAP: [AtomicU64; BITMAP_WORDS] = [const { AtomicU64::new(0) }; BITMAP_WORDS];

/// Whether a descriptor can get another number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mobility {
    Free,
    Pinned,
}

/// One descriptor. Entries are reused and never freed, so readers need no lock.
#[derive(Debug, Default)]
pub(super) struct Entry {
    number: AtomicI32,
    pinned: AtomicBool,
    /// Keeps a move and a removal apart.
    changing: AtomicBool,
    next: AtomicPtr<Entry>,
}

#[inline]
pub(super) fn contains(fd: RawFd) -> bool {
    fd >= LOWEST.load(Relaxed)
        && match bit(fd) {
            Some((word, bit)) => word.load(Acquire) & bit != 0,
            None => find(fd).is_some(),
        }
}

/// The lowest number that has ever been ours, or the largest one if none has.
#[inline]
pub(super) fn lowest() -> RawFd {
    LOWEST.load(Relaxed)
}

pub(super) fn find(fd: RawFd) -> Option<&'static Entry> {
    live().find_map(|(entry, number)| (number == fd).then_some(entry))
}

pub(super) fn live() -> impl Iterator<Item = (&'static Entry, RawFd)> {
    entries()
        .map(|entry| (entry, entry.number()))
        .filter(|&(_, number)| number >= 0)
}

pub(super) fn insert(number: RawFd, mobility: Mobility) -> &'static Entry {
    let entry = entries()
        .find(|entry| {
            entry
                .number
                .compare_exchange(UNUSED, RETIRED, Acquire, Relaxed)
                .is_ok()
        })
        .unwrap_or_else(push);
    entry.pinned.store(mobility == Mobility::Pinned, Relaxed);
    entry.number.store(number, Release);
    mark(number);
    entry
}

impl Entry {
    #[inline]
    pub fn number(&self) -> RawFd {
        self.number.load(Acquire)
    }

    pub fn mobility(&self) -> Mobility {
        if self.pinned.load(Relaxed) {
            Mobility::Pinned
        } else {
            Mobility::Free
        }
    }

    /// Replaces the number by what `duplicate` gives, and says so, unless it is no longer `old`.
    pub fn renumber<E>(
        &self,
        old: RawFd,
        duplicate: impl FnOnce() -> Result<RawFd, E>,
    ) -> Result<bool, E> {
        self.change(|| {
            if self.number() != old {
                return Ok(false);
            }
            let new = duplicate()?;
            mark(new);
            self.number.store(new, Release);
            unmark(old);
            Ok(true)
        })
    }

    /// Gives up the entry, and returns the number that it held. Only its owner calls this, once.
    pub fn remove(&self) -> Option<RawFd> {
        let number = self.change(|| self.retire());
        self.number.store(UNUSED, Release);
        number
    }

    /// Forgets the number, but leaves the entry with its owner.
    pub fn retire(&self) -> Option<RawFd> {
        let number = self.number.swap(RETIRED, AcqRel);
        (number >= 0).then(|| {
            unmark(number);
            number
        })
    }

    /// After a fork, a thread that was changing the entry no longer exists.
    pub fn forget_other_threads(&self) {
        self.changing.store(false, Relaxed);
    }

    fn change<T>(&self, action: impl FnOnce() -> T) -> T {
        while self.changing.swap(true, Acquire) {
            rustix::thread::sched_yield();
        }
        let result = action();
        self.changing.store(false, Release);
        result
    }
}

fn entries() -> impl Iterator<Item = &'static Entry> {
    // SAFETY: the list holds only leaked boxes, published with release ordering.
    let follow = |link: &AtomicPtr<Entry>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&HEAD), move |entry| follow(&entry.next))
}

fn push() -> &'static Entry {
    let entry: &Entry = Box::leak(Box::new(Entry {
        number: RETIRED.into(),
        ..Entry::default()
    }));
    let _ = HEAD.fetch_update(AcqRel, Acquire, |head| {
        entry.next.store(head, Release);
        Some(ptr::from_ref(entry).cast_mut())
    });
    entry
}

#[inline]
fn bit(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    BITMAP
        .get(fd as usize / 64)
        .map(|word| (word, 1 << (fd % 64)))
}

fn mark(fd: RawFd) {
    LOWEST.fetch_min(fd, Relaxed);
    if let Some((word, bit)) = bit(fd) {
        word.fetch_or(bit, Release);
    }
}

fn unmark(fd: RawFd) {
    if let Some((word, bit)) = bit(fd) {
        word.fetch_and(!bit, Release);
    }
}
