//! What the processes that hold a listener have in common.
//!
//! Each member has a slot, and some of the slices of clients. Both are record locks on a file, so the
//! kernel arbitrates them and frees those of a process that dies. The file holds the [`GroupPage`].

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

use libc::{F_GETLK, F_RDLCK, F_SETLK, F_UNLCK, F_WRLCK};
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::sockopt;
use warmwire_ring::descriptor::Descriptor;

use super::deliveries::{Deliveries, Ids};
use super::rendezvous::{self, Meeting, Name};
use crate::descriptors::Reason;
use crate::sys::sync::{Arc, Mutex};
use crate::sys::{self, Instant, channel, kernel};
use crate::tcp::lane::{GroupPage, GroupWords, Slices};
use crate::transport::{Arrival, Delivery};

/// Where each kind of lock lies in the file.
const SLOTS: u32 = 0;
const SLICES: u32 = 64;
const ACCEPTING: u32 = 128;
/// Those who relay a slice share this lock.
const RELAYS: u32 = 192;

/// A process that holds the lock on the kernel's queue for this long has been stopped.
const LONGEST_TURN: Duration = Duration::from_millis(100);

/// Room for a few thousand connections.
const OVERFLOW_BYTES: usize = 2 << 20;

pub struct Share {
    /// Closing any copy of it frees all our locks.
    file: Descriptor,
    pub page: Arc<GroupPage>,
    /// An eventfd that is written after each change. Nobody reads it, so it is watched edge-triggered.
    changed: Descriptor,
    /// The two ends of a queue of kernel sockets that wait to be accepted.
    overflow_in: Descriptor,
    overflow_out: Descriptor,
    /// Where processes that did not get them by `fork` ask for all of these.
    rendezvous: Option<Descriptor>,
    /// Other sockets may have its address.
    reuses_port: bool,
    is_shared: AtomicBool,
    /// Record locks do not exclude a process's own threads.
    is_accepting: AtomicBool,
    /// The turn on the kernel's queue that we last found under way, and when we first did.
    refused: Mutex<Option<(u64, Instant)>>,
}

impl Share {
    pub(super) fn new(name: &Name, rendezvous: Option<OwnedFd>) -> io::Result<Share> {
        let (overflow_in, overflow_out) = channel::pair()?;
        let _ = sockopt::set_socket_send_buffer_size_force(&overflow_in, OVERFLOW_BYTES)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&overflow_in, OVERFLOW_BYTES));
        let changed = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Share::from_parts(
            [
                GroupWords::file("warmwire-listener")?,
                changed,
                overflow_in,
                overflow_out,
            ],
            name,
            rendezvous,
        )
    }

    /// The share of whoever already has this name, or a new one.
    pub(super) fn find(name: &Name) -> io::Result<Share> {
        match rendezvous::meet(name)? {
            Meeting::First(socket) => Share::new(name, Some(socket)),
            Meeting::Joined([file, changed, overflow_in, overflow_out, socket]) => {
                let parts = [file, changed, overflow_in, overflow_out];
                let share = Share::from_parts(parts, name, Some(socket))?;
                share.mark_shared();
                Ok(share)
            }
        }
    }

    fn from_parts(
        [file, changed, overflow_in, overflow_out]: [OwnedFd; 4],
        name: &Name,
        rendezvous: Option<OwnedFd>,
    ) -> io::Result<Share> {
        Ok(Share {
            page: Arc::new(GroupPage(GroupWords::map(&file)?)),
            reuses_port: matches!(name, Name::Address(..)),
            refused: Mutex::default(),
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
        self.reuses_port
    }

    pub(super) fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }

    /// Whether other processes may hold it, and only by holding the very same listener.
    pub(super) fn is_inherited_only(&self) -> bool {
        self.is_shared() && !self.reuses_port
    }

    /// The share in a forked child, which leaks the parent's. Adds the descriptors that it needs.
    pub(super) fn inherit(&self, descriptors: &mut Vec<RawFd>) -> Share {
        descriptors.extend(self.parts().map(AsRawFd::as_raw_fd));
        // SAFETY: a forked child neither uses nor drops its parent's listeners.
        let take = |descriptor: &Descriptor| unsafe { std::ptr::read(descriptor) };
        Share {
            file: take(&self.file),
            page: Arc::clone(&self.page),
            reuses_port: self.reuses_port,
            refused: Mutex::default(),
            changed: take(&self.changed),
            overflow_in: take(&self.overflow_in),
            overflow_out: take(&self.overflow_out),
            rendezvous: self.rendezvous.as_ref().map(take),
            is_shared: AtomicBool::new(true),
            is_accepting: AtomicBool::new(false),
        }
    }

    /// Leaves all new clients to the kernel, for good. Any other reason outweighs an unknown holder,
    /// which alone would let connections be taken over.
    pub(super) fn withdraw(&self, reason: Reason) {
        let word = |reason: Reason| reason.kind().index() as u64 + 1;
        let _ = self.page.withdrawn().fetch_update(SeqCst, SeqCst, |old| {
            (old == 0 || old == word(Reason::UnknownHolder)).then_some(word(reason))
        });
        self.signal_change();
    }

    /// Has the kernel divide the clients until then.
    pub(super) fn balance_until(&self, time: Instant) {
        self.page.balanced_until().store(time.as_nanos(), Relaxed);
        self.signal_change();
    }

    /// Why no process may steer the listener, if that is so.
    pub(super) fn obstacle(&self) -> Option<Reason> {
        match self.page.withdrawn().load(SeqCst).checked_sub(1) {
            Some(index) => Some(*Reason::ALL.get(index as usize).unwrap_or(&Reason::Passed)),
            None if !Deliveries(self.page.deliveries()).is_empty() => Some(Reason::UnknownHolder),
            None => None,
        }
    }

    /// Notes that a copy of the listener is about to leave this process.
    pub(super) fn deliver(&self, delivery: Delivery) {
        self.mark_shared();
        match Deliveries(self.page.deliveries()).add(delivery, kernel::process_id()) {
            true => self.signal_change(),
            false => self.withdraw(Reason::UnknownHolder),
        }
    }

    /// Notes that this process's `exec` has failed.
    pub(super) fn cancel_exec(&self) {
        if Deliveries(self.page.deliveries()).strike_execs(kernel::process_id()) {
            self.signal_change();
        }
    }

    /// Notes that a copy has reached this process. False if no preloaded process sent it here.
    pub(super) fn claim(&self, arrival: Arrival) -> bool {
        self.mark_shared();
        let was_expected = Deliveries(self.page.deliveries()).claim(arrival, Ids::current());
        self.signal_change();
        was_expected
    }

    /// Notes that a holder has this listener. Holders repeat that, since old entries are written over.
    pub(super) fn note_inode(&self, inode: u64) {
        if !self.knows_inode(inode) {
            let (inodes, turn) = (self.page.inodes(), self.page.inodes_written());
            inodes[turn.fetch_add(1, SeqCst) as usize % inodes.len()].store(inode, SeqCst);
        }
    }

    pub(super) fn knows_inode(&self, inode: u64) -> bool {
        let written = self.page.inodes_written().load(SeqCst) as usize;
        (self.page.inodes().iter().take(written)).any(|it| it.load(SeqCst) == inode)
    }

    /// A bit for each slot that another process has.
    pub(super) fn other_slots(&self) -> u64 {
        let is_taken = |start: u32, len| {
            self.is_shared()
                && kernel::record_lock(
                    self.file.as_raw_fd(),
                    F_GETLK,
                    F_WRLCK,
                    u64::from(start),
                    len,
                )
                .map(|lock| lock.l_type.into())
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
            self.page.steered()[slot as usize].store(0, Relaxed);
            self.set_lock(F_UNLCK, SLOTS + slot);
        }
        if new != slot {
            self.signal_change();
        }
        new
    }

    /// Gives those of `slices` that were free.
    pub(super) fn acquire(&self, slices: Slices) -> Slices {
        self.set_locks(F_WRLCK, SLICES, slices)
    }

    /// Locks again what nobody else can have taken.
    pub(super) fn retake(&self, slot: Option<u32>, slices: Slices, relays: Slices) {
        self.lock_relays(relays);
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
        if self.set_locks(F_UNLCK, SLICES, slices).0 != 0 {
            self.signal_change();
        }
    }

    /// Gives those of `slices` that may be relayed now: their owner is not taking them back.
    pub(super) fn lock_relays(&self, slices: Slices) -> Slices {
        self.set_locks(F_RDLCK, RELAYS, slices)
    }

    pub(super) fn unlock_relays(&self, slices: Slices) {
        if self.set_locks(F_UNLCK, RELAYS, slices).0 != 0 {
            self.signal_change();
        }
    }

    /// Runs `action` on those of `slices` that no other process relays, and lets none begin meanwhile.
    pub(super) fn without_relays(&self, slices: Slices, action: impl FnOnce(Slices)) {
        let free = self.set_locks(F_WRLCK, RELAYS, slices);
        action(free);
        self.set_locks(F_UNLCK, RELAYS, free);
    }

    /// Runs `action` unless another thread or process is accepting from the kernel's queue.
    pub(super) fn accept_alone<T>(&self, action: impl FnOnce() -> T) -> Option<T> {
        if self.is_accepting.swap(true, Acquire) {
            return None;
        }
        let is_locked = self.set_lock(F_WRLCK, ACCEPTING);
        if is_locked {
            self.page.accept_turns().fetch_add(1, Relaxed);
        }
        let result = (is_locked || self.is_turn_stuck()).then(action);
        if is_locked {
            self.set_lock(F_UNLCK, ACCEPTING);
        }
        self.is_accepting.store(false, Release);
        if result.is_none() {
            // The caller will try again at once, and the lock's holder may be waiting for this core.
            rustix::thread::sched_yield();
        }
        result
    }

    fn is_turn_stuck(&self) -> bool {
        let (turn, now) = (self.page.accept_turns().load(Relaxed), sys::now());
        let mut refused = self.refused.lock();
        refused.take_if(|(known, _)| *known != turn);
        now > refused.get_or_insert((turn, now)).1 + LONGEST_TURN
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

    /// Sets one lock for each slice, from byte `first` on. Gives the slices for which that worked.
    fn set_locks(&self, kind: i32, first: u32, slices: Slices) -> Slices {
        let done = bits(slices).filter(|slice| self.set_lock(kind, first + slice));
        Slices(done.fold(0, |set, slice| set | 1 << slice))
    }

    fn set_lock(&self, kind: i32, byte: u32) -> bool {
        kernel::record_lock(self.file.as_raw_fd(), F_SETLK, kind, byte.into(), 1).is_ok()
    }

    pub(super) fn signal_change(&self) {
        if self.is_shared() {
            let _ = rustix::io::write(&self.changed, &1u64.to_ne_bytes());
        }
    }
}

fn bits(slices: Slices) -> impl Iterator<Item = u32> {
    (0..Slices::COUNT).filter(move |slice| slices.0 >> slice & 1 != 0)
}
