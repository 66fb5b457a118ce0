//! Makes a one-shot watch on a listener fire once.
//!
//! Such a watch has several parts: the kernel's listener and the overflow in the kernel's set, and a
//! copy on each lane. Whichever fires first spends the others. The kernel reports only a member's
//! data, so that is how its events are told.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use libc::{EPOLL_CTL_MOD, EPOLLONESHOT, epoll_event};

use super::{EpollSet, Watch};
use crate::descriptors::File;
use crate::sys::sync::{Arc, Mutex, MutexGuard};

/// One set's one-shot watches on listeners.
#[derive(Default)]
pub struct OneShots {
    has_any: AtomicBool,
    /// Comes after the listeners' lock, and before any lane's.
    watches: Mutex<Vec<OneShot>>,
}

struct OneShot {
    file: Arc<File>,
    fd: RawFd,
    overflow: RawFd,
    data: u64,
    is_armed: bool,
}

/// While it lives, no other thread collects the set's events or re-arms a watch.
pub struct Locked<'a> {
    set: &'a EpollSet,
    watches: MutexGuard<'a, Vec<OneShot>>,
}

impl EpollSet {
    #[inline]
    pub fn has_one_shots(&self) -> bool {
        self.one_shots.has_any.load(SeqCst)
    }

    pub fn lock_one_shots(&self) -> Locked<'_> {
        let watches = self.one_shots.watches.lock();
        Locked { set: self, watches }
    }
}

impl Locked<'_> {
    /// Notes a listener's watch that has been added or changed, and so armed.
    pub fn arm(&mut self, watch: &Watch, file: &Arc<File>, overflow: RawFd) {
        self.forget(watch, file);
        if watch.is_one_shot() {
            self.watches.push(OneShot {
                file: Arc::clone(file),
                fd: watch.fd,
                overflow,
                data: watch.data,
                is_armed: true,
            });
        }
    }

    /// Call it before the kernel's set gains a one-shot watch, which may fire at once.
    pub fn expect(&self) {
        self.set.one_shots.has_any.store(true, SeqCst);
    }

    pub fn forget(&mut self, watch: &Watch, file: &Arc<File>) {
        (self.watches).retain(|it| it.fd != watch.fd || !Arc::ptr_eq(&it.file, file));
    }

    /// Spends the watches that `events` report, and drops their second reports. Gives how many events
    /// are left. Those at the indices in `from_lanes` are listeners' for certain.
    pub fn settle(&mut self, events: &mut [epoll_event], from_lanes: &[usize]) -> usize {
        let mut kept = 0;
        for index in 0..events.len() {
            let (event, data) = (events[index], events[index].u64);
            let (mut is_known, mut fires) = (false, false);
            for watch in self.watches.iter_mut().filter(|watch| watch.data == data) {
                is_known = true;
                if std::mem::take(&mut watch.is_armed) {
                    fires = true;
                    watch.disarm(self.set);
                }
            }
            // The kernel's parts of a spent watch are silent, so a later event is another member's.
            let is_repeat = || {
                events[..kept]
                    .iter()
                    .any(|it| ({ it.u64 }, { it.events }) == (data, event.events))
            };
            if !is_known || fires || !(from_lanes.contains(&index) || is_repeat()) {
                events[kept] = event;
                kept += 1;
            }
        }
        kept
    }
}

impl OneShot {
    fn disarm(&self, set: &EpollSet) {
        let disarm = |fd| set.control(EPOLL_CTL_MOD, fd, EPOLLONESHOT as u32, self.data);
        let _ = self.file.with_exact(self.fd, || disarm(self.fd));
        let _ = disarm(self.overflow);
    }
}
