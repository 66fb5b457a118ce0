//! What the processes that hold a listener have in common.
//!
//! Each member has a slot, and some of the slices of clients. Both are record locks on an empty file, so the kernel arbitrates them and frees those
//! of a process that dies.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

use libc::{F_GETLK, F_SETLK, F_UNLCK, F_WRLCK};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::sockopt;
use warmwire_ring::descriptor::Descriptor;
use warmwire_stack::ListenAddress;

use super::rendezvous::{self, Meeting};
use crate::sys::{channel, kernel};
use crate::tcp::lane::Slices;

/// Where each kind of lock lies in the file.
const SLOTS: u32 = 0;
const SLICES: u32 = 64;
const ACCEPTING: u32 = 128;

/// Room for a few thousand connections.
const OVERFLOW_BYTES: usize = 2 << 20;

pub struct Share {
    /// Not empty once the group is withdrawn. Closing any copy of it frees all our locks.
    file: Descriptor,
    /// An eventfd that is written after each change. Nobody reads it, so it is watched edge-triggered.
    changed: Descriptor,
    /// The two ends of a queue of kernel sockets that wait to be accepted.
    overflow_in: Descriptor,
    overflow_out: Descriptor,
    /// Where unrelated processes with `SO_REUSEPORT` ask for all of these.
    rendezvous: Option<Descriptor>,
    is_shared: AtomicBool,
    /// Record locks do not exclude a process's own threads.
    is_accepting: AtomicBool,
}

impl Share {
    pub(super) fn new() -> io::Result<Share> {
        let (overflow_in, overflow_out) = channel::pair()?;
        let _ = sockopt::set_socket_send_buffer_size_force(&overflow_in, OVERFLOW_BYTES)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&overflow_in, OVERFLOW_BYTES));
        let changed = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Share::from_parts(
            [
                memfd_create("warmwire-listener", MemfdFlags::CLOEXEC)?,
                changed,
                overflow_in,
                overflow_out,
            ],
            None,
        )
    }

    /// The share of whoever already listens here with `SO_REUSEPORT`, or a new one.
    pub(super) fn find(address: &ListenAddress, device: Option<u32>) -> io::Result<Share> {
        match rendezvous::meet(address, device)? {
            Meeting::First(socket) => Ok(Share {
                rendezvous: Some(Descriptor::keep(socket)?),
                ..Share::new()?
            }),
            Meeting::Joined([file, changed, overflow_in, overflow_out, socket]) => {
                let share =
                    Share::from_parts([file, changed, overflow_in, overflow_out], Some(socket))?;
                share.mark_shared();
                Ok(share)
            }
        }
    }

    fn from_parts(
        [file, changed, overflow_in, overflow_out]: [OwnedFd; 4],
        rendezvous: Option<OwnedFd>,
    ) -> io::Result<Share> {
        Ok(Share {
            file: Descriptor::keep(file)?,
            changed: Descriptor::keep(changed)?,
            overflow_in: Descriptor::keep(overflow_in)?,
            overflow_out: Descriptor::keep(overflow_out)?,
            rendezvous: rendezvous.map(Descriptor::keep).transpose()?,
            is_shared: AtomicBool::new(false),
            is_accepting: AtomicBool::new(false),
        })
    }

    fn parts(&self) -> impl Iterator<Item = &Descriptor> {
        [
            &self.file,
            &self.changed,
            &self.overflow_in,
            &self.overflow_out,
        ]
        .into_iter()
        .chain(&self.rendezvous)
    }

    pub(super) fn has_locks_on(&self, fd: RawFd) -> bool {
        self.file.as_raw_fd() == fd
    }

    /// Lets in the processes that ask.
    pub(super) fn admit(&self) {
        if let Some(socket) = &self.rendezvous {
            let parts: Vec<BorrowedFd> = self.parts().map(AsFd::as_fd).collect();
            rendezvous::admit(socket.as_fd(), &parts, || _ = self.mark_shared());
        }
    }

    /// The descriptors that tell of a change or a newcomer.
    pub(super) fn watched(&self) -> impl Iterator<Item = RawFd> {
        [&self.changed]
            .into_iter()
            .chain(&self.rendezvous)
            .map(AsRawFd::as_raw_fd)
    }

    /// Notes that another process may hold the listener. True if that was known.
    pub(super) fn mark_shared(&self) -> bool {
        self.is_shared.swap(true, Relaxed)
    }

    pub(super) fn reuses_port(&self) -> bool {
        self.rendezvous.is_some()
    }

    pub(super) fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }

    /// Whether other processes may hold it, and only by holding the very same listener.
    pub(super) fn is_inherited_only(&self) -> bool {
        self.is_shared() && self.rendezvous.is_none()
    }

    /// The share in a forked child, which leaks the parent's. Adds the descriptors that it needs.
    pub(super) fn inherit(&self, descriptors: &mut Vec<RawFd>) -> Share {
        descriptors.extend(self.parts().map(AsRawFd::as_raw_fd));
        // SAFETY: a forked child neither uses nor drops its parent's listeners.
        let take = |descriptor: &Descriptor| unsafe { std::ptr::read(descriptor) };
        Share {
            file: take(&self.file),
            changed: take(&self.changed),
            overflow_in: take(&self.overflow_in),
            overflow_out: take(&self.overflow_out),
            rendezvous: self.rendezvous.as_ref().map(take),
            is_shared: AtomicBool::new(true),
            is_accepting: AtomicBool::new(false),
        }
    }

    pub(super) fn withdraw(&self) {
        let _ = rustix::fs::ftruncate(&self.file, 1);
        self.signal_change();
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        rustix::fs::fstat(&self.file).is_ok_and(|status| status.st_size > 0)
    }

    /// A bit for each slot that another process has.
    pub(super) fn other_slots(&self) -> u64 {
        let is_taken = |start, len| {
            self.is_shared()
                && kernel::record_lock(self.file.as_raw_fd(), F_GETLK, F_WRLCK, start, len)
                    != Ok(F_UNLCK)
        };
        let slots = (0..64).take_while(|&slot| is_taken(SLOTS + slot, 64 - slot));
        slots
            .filter(|&slot| is_taken(SLOTS + slot, 1))
            .fold(0, |slots, slot| slots | 1 << slot)
    }

    /// Takes a slot or leaves it. With all 64 taken, a process serves only the kernel's clients.
    pub(super) fn keep_slot(&self, slot: Option<u32>, is_wanted: bool) -> Option<u32> {
        let new = match (slot, is_wanted) {
            (None, true) => (0..64).find(|slot| self.set_lock(F_WRLCK, SLOTS + slot)),
            (Some(_), false) => None,
            _ => slot,
        };
        if let (Some(slot), None) = (slot, new) {
            self.set_lock(F_UNLCK, SLOTS + slot);
        }
        if new != slot {
            self.signal_change();
        }
        new
    }

    /// Gives those of `slices` that were free.
    pub(super) fn acquire(&self, slices: Slices) -> Slices {
        Slices(
            bits(slices)
                .filter(|slice| self.set_lock(F_WRLCK, SLICES + slice))
                .fold(0, |set, slice| set | 1 << slice),
        )
    }

    /// Locks again what nobody else can have taken.
    pub(super) fn retake(&self, slot: Option<u32>, slices: Slices) {
        if let Some(slot) = slot {
            self.set_lock(F_WRLCK, SLOTS + slot);
        }
        self.acquire(slices);
        // A thread may be asleep in `accept_alone`.
        if self.is_accepting.load(Relaxed) {
            self.set_lock(F_WRLCK, ACCEPTING);
        }
    }

    pub(super) fn release(&self, slices: Slices) {
        if bits(slices)
            .filter(|slice| self.set_lock(F_UNLCK, SLICES + slice))
            .count()
            > 0
        {
            self.signal_change();
        }
    }

    /// Runs `action` unless another thread or process is accepting from the kernel's queue.
    pub(super) fn accept_alone<T>(&self, action: impl FnOnce() -> T) -> Option<T> {
        if self.is_accepting.swap(true, Acquire) {
            return None;
        }
        let result = self.set_lock(F_WRLCK, ACCEPTING).then(action);
        self.set_lock(F_UNLCK, ACCEPTING);
        self.is_accepting.store(false, Release);
        result
    }

    /// Readable while a connection waits in the overflow.
    pub(super) fn overflow(&self) -> RawFd {
        self.overflow_out.as_raw_fd()
    }

    pub(super) fn has_room(&self) -> bool {
        kernel::is_ready(self.overflow_in.as_raw_fd(), libc::POLLOUT)
    }

    /// If the last holder leaves with the connection still queued, it is reset, as in Linux.
    pub(super) fn push(&self, socket: BorrowedFd) {
        let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
        if let Err(error) = channel::send(self.overflow_in.as_fd(), &[0], &[socket]) {
            tracing::info!("cannot pass a connection to a sibling: {error}");
        }
    }

    pub(super) fn pop(&self) -> rustix::io::Result<OwnedFd> {
        // Without a free number, receiving would drop the connection.
        drop(rustix::io::fcntl_dupfd_cloexec(&self.changed, 0)?);
        let (_, mut sockets) = channel::receive(self.overflow_out.as_fd(), &mut [0])?;
        let socket = sockets.pop().ok_or(rustix::io::Errno::CONNABORTED)?;
        sockopt::set_socket_linger(&socket, None)?;
        Ok(socket)
    }

    fn set_lock(&self, kind: i32, byte: u32) -> bool {
        kernel::record_lock(self.file.as_raw_fd(), F_SETLK, kind, byte, 1).is_ok()
    }

    fn signal_change(&self) {
        if self.is_shared() {
            let _ = rustix::io::write(&self.changed, &1u64.to_ne_bytes());
        }
    }
}

fn bits(slices: Slices) -> impl Iterator<Item = u32> {
    (0..Slices::COUNT).filter(move |slice| slices.0 >> slice & 1 != 0)
}
