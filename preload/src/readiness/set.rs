//! What we know of the program's epoll sets.
//!
//! The kernel's set holds everything but offloaded connections, whose placeholders would report a
//! hang-up. Those are watches on the sources.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering::*};

use rustix::io::Result;
use slab::Slab;

use super::kernel_checks::KernelChecks;
use super::one_shot::OneShots;
use super::{SourceSet, Sources};
use crate::descriptors::File;
use crate::sys::sync::{Arc, Mutex};
use crate::sys::{kernel, thread};

/// The data of our own members of a kernel set. No pointer or small number looks like it.
pub const OUR_MEMBER: u64 = 0xa77a_3b1e_c0de_be4c;
/// A count of kernel members that stands for "unknown".
const MANY: i32 = 1 << 30;

pub struct EpollSet {
    /// Its index in each source's ready lists.
    pub key: u32,
    /// Tells it from other sets that have had its key.
    pub serial: u64,
    pub file: Arc<File>,
    /// A socket drops its watch on a closed set when it next meets it.
    is_closed: AtomicBool,
    /// The sources on which it has, or has had, a watch.
    sources: AtomicU64,
    /// It has lost a source, so a thread of ours may be waiting on it with none.
    has_lost_source: AtomicBool,
    /// Never too low. A member that is closed is not counted out.
    kernel_members: AtomicI32,
    /// It is inside another set, or has been polled.
    is_exposed: AtomicBool,
    /// It has another set inside.
    pub has_inner_sets: AtomicBool,
    /// Threads in the real `epoll_wait`, which they entered when it had no watch.
    pub real_waiters: AtomicU32,
    /// Alternates, so that neither side starves when there are more events than room.
    pub kernel_first: AtomicBool,
    pub kernel_checks: KernelChecks,
    pub(super) one_shots: OneShots,
}

/// One process's sets.
#[derive(Default)]
pub struct EpollSets {
    sets: Mutex<Slab<Arc<EpollSet>>>,
    made: AtomicU64,
}

impl EpollSets {
    pub fn add(&self, file: Arc<File>) -> Arc<EpollSet> {
        let mut sets = self.sets.lock();
        let entry = sets.vacant_entry();
        let set = Arc::new(EpollSet {
            key: entry.key() as u32,
            serial: self.made.fetch_add(1, Relaxed),
            file,
            is_closed: AtomicBool::new(false),
            sources: AtomicU64::new(0),
            has_lost_source: AtomicBool::new(false),
            kernel_members: AtomicI32::new(0),
            is_exposed: AtomicBool::new(false),
            has_inner_sets: AtomicBool::new(false),
            real_waiters: AtomicU32::new(0),
            kernel_first: AtomicBool::new(false),
            kernel_checks: KernelChecks::default(),
            one_shots: OneShots::default(),
        });
        Arc::clone(entry.insert(set))
    }

    /// A forked child's record of one of its parent's sets. It has no watches yet.
    pub fn inherit(&self, parents: &EpollSet) -> Arc<EpollSet> {
        let set = self.add(Arc::new(parents.file.inherit()));
        set.kernel_members.store(MANY, Relaxed);
        (set.is_exposed).store(parents.is_exposed.load(Relaxed), Relaxed);
        (set.has_inner_sets).store(parents.has_inner_sets.load(Relaxed), Relaxed);
        set
    }

    pub fn get(&self, key: u32) -> Option<Arc<EpollSet>> {
        self.sets.lock().get(key as usize).cloned()
    }

    pub fn close(&self, set: &EpollSet, sources: &Sources) {
        set.is_closed.store(true, SeqCst);
        set.file.drop_copy();
        for source in sources.of(set.sources()) {
            source.with_waiting(&mut |waiting| waiting.ready.forget(set, &mut waiting.wakeups));
        }
        self.sets.lock().remove(set.key as usize);
    }

    /// Another process may now add members behind our back.
    pub fn note_fork(&self) {
        for (_, set) in &*self.sets.lock() {
            set.kernel_members.store(MANY, SeqCst);
        }
    }

    /// Exposes every set that has been before. Only the kernel knows which is inside which.
    pub fn expose_inner(&self, sources: &Sources) -> SourceSet {
        let is_exposed = |set: &&Arc<EpollSet>| set.is_exposed.load(Relaxed);
        let sets = self.sets.lock();
        let exposed = sets.iter().map(|(_, set)| set).filter(is_exposed);
        SourceSet(exposed.fold(0, |all, set| all | set.expose(sources).0))
    }
}

impl EpollSet {
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    #[inline]
    pub fn sources(&self) -> SourceSet {
        SourceSet(self.sources.load(SeqCst))
    }

    pub fn has_had_source(&self) -> bool {
        !self.sources().is_empty() || self.has_lost_source.load(SeqCst)
    }

    /// Notes that the set is waited on through the kernel, and makes the kernel's answer true.
    pub fn expose(&self, sources: &Sources) -> SourceSet {
        self.is_exposed.store(true, SeqCst);
        let own = self.sources();
        sources.of(own).for_each(|source| source.expose(self));
        own
    }

    /// Notes a watch on a source.
    pub(super) fn add_source(&self, source: u8) {
        let bit = SourceSet::of(source).0;
        if self.sources().0 & bit == 0
            && (self.sources.fetch_or(bit, SeqCst) != 0
                || self.has_inner_sets.load(SeqCst)
                || self.has_lost_source.load(SeqCst))
        {
            // A thread may be waiting on other sources, or inner sets, alone.
            thread::wake_all();
        }
    }

    pub(super) fn remove_source(&self, source: u8) {
        self.has_lost_source.store(true, SeqCst);
        self.sources.fetch_and(!SourceSet::of(source).0, SeqCst);
    }

    /// Whether anyone learns of its events from the kernel's set.
    pub(super) fn needs_notifier(&self) -> bool {
        self.is_exposed.load(SeqCst) || self.real_waiters.load(SeqCst) != 0
    }

    #[inline]
    pub fn has_kernel_members(&self) -> bool {
        self.kernel_members.load(Relaxed) > 0
    }

    /// Changes the kernel's set. A socket's file is locked before a set's.
    pub fn control(&self, operation: c_int, fd: RawFd, events: u32, data: u64) -> Result<()> {
        let adds = i32::from(operation == libc::EPOLL_CTL_ADD);
        self.kernel_members.fetch_add(adds, SeqCst);
        let outcome =
            (self.file).with_fd(|set| kernel::epoll_control(set, operation, fd, events, data));
        self.kernel_checks.note_activity();
        let gone = match outcome {
            Ok(()) => i32::from(operation == libc::EPOLL_CTL_DEL),
            Err(_) => adds,
        };
        // Members that are added and closed, never removed, must not wrap the count.
        let _ = self.kernel_members.fetch_update(SeqCst, SeqCst, |count| {
            Some(if count > MANY / 2 { MANY } else { count - gone })
        });
        outcome
    }

    /// Like [`control`](Self::control), for changes that the program did not ask for.
    pub fn mirror(&self, operation: c_int, fd: RawFd, events: u32, data: u64) {
        if let Err(error) = self.control(operation, fd, events, data) {
            tracing::debug!("cannot change an epoll set for descriptor {fd}: {error}");
        }
    }
}
