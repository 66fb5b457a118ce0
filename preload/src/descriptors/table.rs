//! The descriptor table: which open socket or epoll set each number refers to.
//!
//! A number changes only under the lock of its shard, which is held from before the kernel's table
//! changes until ours has too. A shard's lock comes before every other lock, and no thread holds two.

use std::os::fd::RawFd;

use rustix::io::Result;

use super::{ENTRIES, Entry, File, Reason};
use crate::sys::sync::{Arc, Mutex, MutexGuard};
use crate::sys::{kernel, thread};

/// Calls on different numbers should rarely wait for each other.
const SHARDS: usize = 64;

/// A counted reference to what Linux calls an open file description. Dropping the last one closes
/// the socket or set, so the caller must hold none of the locks of the layers above.
pub trait Description: Clone {
    fn file(&self) -> &Arc<File>;

    /// Whether there is another reference: another number, or a call under way.
    fn is_shared(&self) -> bool;
}

pub struct Table<T> {
    shards: [Shard<T>; SHARDS],
}

#[repr(align(64))]
struct Shard<T>(Mutex<Vec<Option<T>>>);

/// One number, locked.
struct Slot<'a, T> {
    fd: RawFd,
    shard: MutexGuard<'a, Vec<Option<T>>>,
}

impl<T: Description> Slot<'_, T> {
    fn get(&self) -> Option<&T> {
        self.shard.get(self.fd as usize / SHARDS)?.as_ref()
    }

    fn take(&mut self) -> Option<T> {
        self.shard.get_mut(self.fd as usize / SHARDS)?.take()
    }

    /// The slot must be empty.
    fn put(&mut self, description: T) {
        let index = self.fd as usize / SHARDS;
        if self.shard.len() <= index {
            self.shard.resize_with(index + 1, || None);
        }
        description.file().add_number(self.fd);
        self.shard[index] = Some(description);
    }

    /// Empties the slot of a number that no longer refers to its file.
    fn clear(&mut self) {
        if let Some(stale) = self.take() {
            stale.file().forget_number(self.fd);
        }
        ENTRIES.set(self.fd, Entry::Foreign);
    }
}

impl<T: Description> Table<T> {
    pub fn new() -> Self {
        Self {
            shards: std::array::from_fn(|_| Shard(Mutex::new(Vec::new()))),
        }
    }

    fn slot(&self, fd: RawFd) -> Slot<'_, T> {
        let shard = self.shards[fd as usize % SHARDS].0.lock();
        Slot { fd, shard }
    }

    /// What `fd` refers to, if it is ours. It stays open for as long as the caller holds it.
    #[inline]
    pub fn hold(&self, fd: RawFd) -> Option<T> {
        let ours = |description: &&T| description.file().entry().is_claimed();
        self.slot(fd).get().filter(ours).cloned()
    }

    /// Runs `action` while `fd` cannot change. Unlike a hold, this never outlasts a `close`.
    pub fn inspect<R>(&self, fd: RawFd, action: impl FnOnce(&T) -> R) -> Option<R> {
        self.slot(fd).get().map(action)
    }

    /// Makes a new file's numbers refer to it. Whatever had them was closed without libc.
    pub fn install(&self, description: &T) {
        for fd in description.file().numbers() {
            let mut slot = self.slot(fd);
            slot.clear();
            slot.put(description.clone());
        }
    }

    /// Replaces what `fd` refers to by what `convert` makes of it, which must have the same file in
    /// the kernel. False if that declines, or if another number or a call refers to it too.
    pub fn convert(&self, fd: RawFd, convert: impl FnOnce(&T) -> Option<T>) -> bool {
        let mut slot = self.slot(fd);
        let Some(new) = slot.get().filter(|old| !old.is_shared()).and_then(convert) else {
            return false;
        };
        (slot.take().into_iter()).for_each(|old| old.file().forget_number(fd));
        slot.put(new);
        true
    }

    /// Records that the kernel has just given out `fd`: for a socket that it carries for `reason`,
    /// or else for a file that is not ours.
    pub fn note_foreign(&self, fd: RawFd, reason: Option<Reason>) {
        let mut slot = self.slot(fd);
        slot.clear();
        if let Some(reason) = reason {
            ENTRIES.set(fd, Entry::Kernel(reason));
        }
    }

    /// Gives `description` the number that `duplicate` makes from one of its descriptors.
    pub fn duplicate(
        &self,
        description: &T,
        duplicate: impl FnOnce(RawFd) -> Result<RawFd>,
    ) -> Result<RawFd> {
        let fd = description.file().with_fd(duplicate)?;
        let mut slot = self.slot(fd);
        slot.clear();
        slot.put(description.clone());
        Ok(fd)
    }

    /// Closes `fd`. `on_last` runs first if it is the file's last number. Gives `None` if the kernel
    /// carries the file: the caller then makes the real call, which may block.
    pub fn close(&self, fd: RawFd, on_last: impl FnOnce(&T)) -> Option<Result<usize>> {
        let mut slot = self.slot(fd);
        let mut result = None;
        if let Some(description) = slot.take() {
            let file = Arc::clone(description.file());
            if file.remove_number(fd, || description.is_shared()) {
                on_last(&description);
            }
            if description.is_shared() {
                thread::wake_all();
            }
            drop(description);
            file.forget_number(fd);
            result = file.entry().is_claimed().then(|| kernel::close(fd));
        }
        ENTRIES.set(fd, Entry::Foreign);
        result
    }

    /// Makes `fd` refer to `source`, or to a file that is not ours, by the system call in `replace`.
    /// That is told whether every call on `fd` came to us until now. `on_last` runs afterwards if
    /// `fd` was the old file's last number.
    pub fn replace(
        &self,
        fd: RawFd,
        source: Option<&T>,
        replace: impl FnOnce(bool) -> Result<usize>,
        on_last: impl FnOnce(&T),
    ) -> Result<usize> {
        let mut slot = self.slot(fd);
        let (before, old) = (ENTRIES.get(fd), slot.take());
        let was_last = (old.as_ref()).is_some_and(|old| old.file().remove_number(fd, || true));
        if source.is_some() {
            // Calls wait for the lock, rather than find the placeholder.
            ENTRIES.set(fd, Entry::Open);
        }
        let result = replace(
            old.as_ref()
                .is_some_and(|old| old.file().entry().is_claimed()),
        );
        match (&result, source, &old) {
            // A real `close` of this number may be under way, so the file must not rely on it.
            (Ok(_), Some(new), _) if !new.file().entry().is_claimed() => {
                ENTRIES.set(fd, new.file().entry())
            }
            (Ok(_), Some(new), _) | (Err(_), _, Some(new)) => slot.put(new.clone()),
            (Ok(_), None, _) => ENTRIES.set(fd, Entry::Foreign),
            (Err(_), _, None) => ENTRIES.set(fd, before),
        }
        if let Some(old) = old.filter(|_| result.is_ok()) {
            if was_last {
                on_last(&old);
            }
            if old.is_shared() {
                thread::wake_all();
            }
        }
        result
    }

    /// Forgets `fd` without closing it. A call that holds its file goes on with a private copy.
    pub fn detach(&self, fd: RawFd, on_last: impl FnOnce(&T)) {
        let _ = self.replace(fd, None, |_| Ok(0), on_last);
    }

    /// Fills a forked child's table from its parent's, which it leaves alone: dropping those
    /// descriptions would close the parent's sockets. `inherit` is called once for each.
    pub fn inherit_from(&self, parent: &Self, mut inherit: impl FnMut(&T) -> Option<T>) {
        for (fd, _) in ENTRIES.iter().filter(|(_, entry)| entry.is_claimed()) {
            parent.inspect(fd, |old| {
                let numbers = old.file().numbers();
                if !old.file().is_lowest_number(fd) {
                    return;
                }
                match inherit(old) {
                    Some(new) => self.install(&new),
                    None => numbers.iter().for_each(|&fd| self.note_foreign(fd, None)),
                }
            });
        }
    }
}
