//! Where placeholders come from.
//!
//! Making and freeing a kernel socket costs as much as our whole handshake. So a few are made ahead,
//! and one that the program has not altered is used again: we keep a copy, and lend duplicates. A
//! placeholder is reused only if no other process can hold it.

use std::os::fd::{IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::*;

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Resource, Uid, getrlimit};

use super::File;
use crate::sys::kernel::{self, Descriptor};
use crate::sys::sync::{Arc, AtomicU64, AtomicUsize, Mutex};
use crate::sys::{thread, user};

/// Made ahead, for IPv4 and for IPv6.
const AHEAD: [usize; 2] = [8, 4];
/// A family that is down to this many is topped up to that many.
const LOW: usize = 2;
const TOPPED_UP: usize = 24;
/// Each takes a few microseconds, for which the program's next event may have to wait.
const AT_ONCE: usize = 4;
/// Copies at any time, lent or not. They count against the program's limit on open files.
const MOST: usize = 128;
const SHARE_OF_LIMIT: u64 = 64;

/// Whether a socket's placeholder can be used again.
#[derive(Default)]
pub enum Reuse {
    /// It can, once we have made a copy.
    Possible,
    Lent(Spare),
    /// It has an option, a port or a connection.
    #[default]
    Never,
}

pub struct Spare {
    socket: Descriptor,
    /// The kernel goes by a socket's maker, as for `SO_REUSEPORT`.
    owner: Uid,
    _counted: Arc<()>,
}

#[derive(Default)]
pub struct Placeholders {
    spares: Mutex<Spares>,
    forks: AtomicU64,
    /// The address of the thread that has run a family low, or zero.
    restocker: AtomicUsize,
}

#[derive(Default)]
struct Spares {
    /// By family. Each says whether it is non-blocking.
    free: [Vec<(Spare, bool)>; 2],
    /// The families that have run low, and have yet to be topped up.
    wanted: [bool; 2],
    /// Zero while no spares are kept.
    most: usize,
    /// Each spare has a reference.
    counter: Arc<()>,
}

impl Placeholders {
    /// A TCP socket at the lowest free number, as `socket` gives. The caller must install the file.
    pub fn obtain(&self, v6: bool, flags: SocketFlags) -> Result<(Arc<File>, Reuse)> {
        let (socket, reuse) = match self.lend(v6, flags) {
            // The spares must not cost the program its last descriptors.
            Err(Errno::MFILE) if self.drop_spares() => (tcp_socket(v6, flags)?, Reuse::Possible),
            outcome => outcome?,
        };
        let is_nonblocking = flags.contains(SocketFlags::NONBLOCK);
        let file = File::new(socket.into_raw_fd(), is_nonblocking, self.forks());
        Ok((Arc::new(file), reuse))
    }

    fn lend(&self, v6: bool, flags: SocketFlags) -> Result<(OwnedFd, Reuse)> {
        let spare = self.take_spare(usize::from(v6));
        let Some((spare, was_nonblocking)) = spare.filter(|(it, _)| it.owner == user::effective())
        else {
            return Ok((tcp_socket(v6, flags)?, Reuse::Possible));
        };
        if was_nonblocking != flags.contains(SocketFlags::NONBLOCK) {
            rustix::io::ioctl_fionbio(&spare.socket, !was_nonblocking)?;
        }
        match kernel::duplicate(&spare.socket, flags.contains(SocketFlags::CLOEXEC)) {
            Ok(socket) => Ok((socket, Reuse::Lent(spare))),
            Err(_) => {
                drop(spare);
                Ok((tcp_socket(v6, flags)?, Reuse::Possible))
            }
        }
    }

    fn take_spare(&self, family: usize) -> Option<(Spare, bool)> {
        let mut spares = self.spares.lock();
        let spare = spares.free[family].pop()?;
        if spares.free[family].len() <= LOW && spares.has_room() {
            spares.wanted[family] = true;
            self.restocker.store(thread::address(), Relaxed);
        }
        Some(spare)
    }

    /// Makes a few more spares, if the calling thread has run them low. It has nothing else to do.
    ///
    /// Each has the lowest free number for a moment. So no other thread may make them: the program
    /// may count on that number, or `dup2` onto it.
    #[inline]
    pub fn top_up(&self) {
        if self.restocker.load(Relaxed) == thread::address() {
            self.restock();
        }
    }

    #[cold]
    fn restock(&self) {
        let mut spares = self.spares.lock();
        let Some(family) = spares.wanted.iter().position(|&it| it) else {
            return self.restocker.store(0, Relaxed);
        };
        let count = TOPPED_UP.min(spares.free[family].len() + AT_ONCE);
        drop(spares);
        self.make_spares(family, count);
        spares = self.spares.lock();
        spares.wanted[family] = (count..TOPPED_UP).contains(&spares.free[family].len());
    }

    /// Makes each without the lock, for which the program would wait.
    fn make_spares(&self, family: usize, count: usize) {
        let lacks = |spares: &Spares| spares.free[family].len() < count && spares.has_room();
        while lacks(&self.spares.lock()) {
            let owner = user::effective();
            let made = tcp_socket(family == 1, SocketFlags::CLOEXEC);
            let Some(socket) = made.ok().and_then(|it| Descriptor::keep(it).ok()) else {
                return;
            };
            let mut spares = self.spares.lock();
            if lacks(&spares) {
                let spare = spares.count(socket, owner);
                spares.free[family].push((spare, false));
            }
        }
    }

    /// Takes back the placeholder of a socket that is being closed. `undo` resets its options.
    pub fn recycle(
        &self,
        file: &File,
        reuse: Reuse,
        v6: bool,
        undo: impl FnOnce(i32) -> Result<()>,
    ) {
        if file.born != self.forks() || thread::is_any_spawning() {
            return;
        }
        let mut spares = self.spares.lock();
        let spare = file.with_fd(|fd| {
            let spare = match reuse {
                Reuse::Lent(spare) if spares.most > 0 => spare,
                Reuse::Possible if spares.has_room() => {
                    let owner = Uid::from_raw(rustix::fs::fstat(kernel::borrow(fd))?.st_uid);
                    let copy = Descriptor::keep(kernel::duplicate(kernel::borrow(fd), true)?);
                    spares.count(copy.map_err(|_| Errno::MFILE)?, owner)
                }
                _ => return Err(Errno::NOSPC),
            };
            undo(fd).map(|()| spare)
        });
        spares.free[usize::from(v6)].extend(spare.map(|spare| (spare, file.is_nonblocking())));
    }

    /// Starts to keep spares.
    pub fn start(&self) {
        let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        self.spares.lock().most = MOST.min((limit / SHARE_OF_LIMIT) as usize);
        (0..2).for_each(|family| self.make_spares(family, AHEAD[family]));
    }

    /// Stops keeping spares, before another process gets copies of them that it will not close.
    pub fn stop(&self) {
        self.spares.lock().most = 0;
        self.drop_spares();
    }

    /// True if there were any.
    fn drop_spares(&self) -> bool {
        let free = std::mem::take(&mut self.spares.lock().free);
        free.iter().any(|family| !family.is_empty())
    }

    /// How many times the process has forked.
    #[inline]
    pub fn forks(&self) -> u64 {
        self.forks.load(Acquire)
    }

    /// Notes that a child is about to get every placeholder. Gives the new count of forks.
    pub fn note_fork(&self) -> u64 {
        self.forks.fetch_add(1, AcqRel) + 1
    }
}

impl Spares {
    fn has_room(&self) -> bool {
        Arc::strong_count(&self.counter) <= self.most
    }

    fn count(&self, socket: Descriptor, owner: Uid) -> Spare {
        Spare {
            socket,
            owner,
            _counted: Arc::clone(&self.counter),
        }
    }
}

/// A new TCP socket of the kernel's, not a spare.
pub fn tcp_socket(v6: bool, flags: SocketFlags) -> Result<OwnedFd> {
    let family = if v6 {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    };
    socket_with(family, SocketType::STREAM, flags, None)
}
