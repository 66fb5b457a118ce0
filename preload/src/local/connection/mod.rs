//! One end of a connection that shares memory with its peer.
//!
//! Each direction moves to its ring, and back, by itself. The kernel's socket still has the last word
//! on the end of the stream and on errors, but is asked only when something may have happened to it.

mod switching;
mod transfer;

use std::os::fd::RawFd;

use libc::{EPOLLERR, EPOLLHUP, EPOLLOUT, EPOLLPRI, EPOLLRDHUP, EPOLLWRNORM};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::descriptors::Reason;
use crate::local::budget::Budgeted;
use crate::local::followed::Followed;
use crate::local::kernel_socket;
use crate::local::meeting::Met;
use crate::local::memory::Region;
use crate::local::ring::{Corrupt, Reader, Writer};
use crate::local::socket::Slot;
use crate::local::tap::Tap;
use crate::readiness::{READABLE, Waiters};
use crate::sys::kernel;
use crate::sys::shared_futex::SharedFutex;
use crate::sys::sync::Arc;

pub const WRITABLE: u32 = (EPOLLOUT | EPOLLWRNORM) as u32;
pub const FAILED: u32 = (EPOLLERR | EPOLLHUP) as u32;
/// No more bytes will come from the kernel.
pub const ENDED: u32 = FAILED | EPOLLRDHUP as u32;
/// A long write is published in parts, so that the reader copies one while the writer copies the next.
pub const PART: usize = 32 << 10;

pub struct Connection {
    pub writer: Writer<Region>,
    pub reader: Reader<Region>,
    /// The writer's activity when its waiters were last told.
    pub announced: u64,
    /// The kernel's socket may have bytes, an end or an error to report.
    pub has_kernel_news: bool,
    /// The program has found the ring full.
    pub wants_room: bool,
    /// It is polled. Otherwise the peer has been asked for a wake-up.
    pub is_active: bool,
    /// It has been used since idle connections were last looked for.
    pub was_used: bool,
    /// The calls that it has served.
    pub calls: u64,
    pub departure: Option<Departure>,
    /// A flush has taken the socket's `ECONNRESET`, which the program has yet to get.
    pub owes_reset: bool,
    pub waiters: Waiters,
    pub followed: Box<Followed>,
    /// Where that goes back to.
    pub slot: Arc<Slot>,
    pub channel: Budgeted,
    pub tap: Option<Box<Tap>>,
    /// What had been written, and what of it was unread, at the last tick.
    at_last_tick: (u64, usize),
    identity: Option<(u64, u64)>,
    futile_looks: u8,
    skipped_looks: u8,
    is_marked: bool,
    pub is_corrupt: bool,
}

/// Why a connection is on its way back to the kernel.
#[derive(Clone, Copy)]
pub struct Departure {
    pub reason: Reason,
    pub is_for_good: bool,
}

impl Departure {
    pub fn for_now(reason: Reason) -> Self {
        let is_for_good = false;
        Self {
            reason,
            is_for_good,
        }
    }

    pub fn for_good(reason: Reason) -> Self {
        let is_for_good = true;
        Self {
            reason,
            is_for_good,
        }
    }
}

impl Connection {
    pub fn new(met: Met, followed: Box<Followed>, slot: Arc<Slot>) -> Self {
        Self {
            writer: Writer::new(met.outgoing),
            reader: Reader::join(met.incoming, met.bytes_read),
            announced: 0,
            has_kernel_news: true,
            wants_room: false,
            is_active: false,
            was_used: true,
            calls: 0,
            departure: None,
            owes_reset: false,
            waiters: Waiters::default(),
            identity: followed.with_fd(kernel::identity).flatten(),
            followed,
            slot,
            channel: met.channel,
            tap: None,
            at_last_tick: (0, 0),
            futile_looks: 0,
            skipped_looks: 0,
            is_marked: met.is_marked,
            is_corrupt: false,
        }
    }

    /// Whether the rings alone know what a receive would give.
    #[inline(always)]
    pub fn reads_only_ring(&self) -> bool {
        self.reader.is_open() && !self.has_kernel_news
    }

    #[inline(always)]
    pub fn may_write(&self) -> bool {
        self.writer.is_open() && !self.is_corrupt
    }

    /// False once the peer has closed or reset the connection, which the next send must report.
    #[inline(always)]
    pub fn is_reader_there(&mut self) -> bool {
        self.writer.look_at_reader().is_ok() && !self.writer.is_reader_leaving()
    }

    /// Whether a change of its state may show only on the kernel's socket.
    #[inline]
    pub fn needs_kernel(&self) -> bool {
        !(self.reads_only_ring() && self.writer.is_open())
    }

    /// Like [`Followed::with_fd`], for an action that would harm a file which has taken the number.
    fn with_own_fd<T>(&self, action: impl FnOnce(RawFd) -> T) -> Option<T> {
        let checked = |fd| (kernel::identity(fd) == self.identity).then(|| action(fd));
        self.followed.with_fd(checked).flatten()
    }

    /// The value of a step on a ring. If the peer has damaged that, it resets the connection.
    #[inline(always)]
    pub fn checked<T: Default>(&mut self, outcome: Result<T, Corrupt>) -> T {
        outcome.unwrap_or_else(|Corrupt| {
            self.reset();
            T::default()
        })
    }

    #[cold]
    fn reset(&mut self) {
        if !std::mem::replace(&mut self.is_corrupt, true) {
            tracing::warn!("a connection is reset: {}", Reason::Corrupt);
            self.with_own_fd(kernel_socket::reset);
            self.departure = Some(Departure::for_good(Reason::Corrupt));
            self.has_kernel_news = true;
        }
    }

    /// A full channel means that the peer has wake-ups to spare.
    #[inline(never)]
    fn wake_peer(&self) {
        let _ = net::send(
            &self.channel,
            &[0],
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        );
    }

    pub fn take_wake_ups(&self) {
        let _ = net::recv(&self.channel, &mut [0; 64], RecvFlags::DONTWAIT);
    }

    /// Reads what the peer has done, and does what follows from that.
    #[inline]
    pub fn refresh(&mut self) {
        let outcome = self.reader.refresh().and(self.writer.look_at_reader());
        self.checked(outcome);
        if !self.writer.is_open() || self.writer.is_reader_leaving() {
            self.follow_peer();
        }
    }

    fn kernel_events(&mut self) -> u32 {
        let events = (self.followed.with_fd(kernel_socket::events)).unwrap_or(FAILED);
        self.has_kernel_news =
            events & (READABLE | ENDED | EPOLLPRI as u32) != 0 || self.is_corrupt;
        if events & FAILED != 0 && self.departure.is_none() {
            self.depart(Departure::for_good(Reason::Local));
        }
        events | if self.owes_reset { EPOLLERR as u32 } else { 0 }
    }

    /// Gives the error that is [owed](Self::owes_reset), once.
    pub fn take_error(&mut self) -> Result<(), Errno> {
        match std::mem::take(&mut self.owes_reset) {
            true => Err(Errno::CONNRESET),
            false => Ok(()),
        }
    }

    /// What holds now, as `poll` has it.
    #[inline]
    pub fn events(&mut self) -> u32 {
        self.refresh();
        let mut events = 0;
        if self.needs_kernel() {
            events = self.kernel_events();
            self.refresh();
            if events & FAILED == 0 && !(self.writer.is_fresh() || self.writer.is_done()) {
                events &= !WRITABLE;
            }
        }
        if self.reader.available() > 0 {
            events |= READABLE;
        }
        if self.writer.is_open() && (self.is_writable() || self.want_room()) {
            events |= WRITABLE;
        }
        events
    }

    #[inline]
    fn is_writable(&mut self) -> bool {
        let is_writable = self.writer.is_writable();
        self.checked(is_writable)
    }

    /// Has its waiters told once the ring has room. True if it has by now.
    fn want_room(&mut self) -> bool {
        self.wants_room = true;
        // Nobody polls it, and it was armed for reading alone.
        !self.is_active && {
            self.writer.arm();
            self.is_writable()
        }
    }

    /// Whether its waiters have something to be told.
    #[inline(always)]
    pub fn has_news(&mut self) -> bool {
        self.reader.activity() != self.announced
            || self.is_corrupt
            || (self.wants_room
                && (!self.writer.is_open() || self.writer.is_writable() != Ok(false)))
    }

    /// Asks the peer for a wake-up. False if there is news already.
    pub fn arm(&mut self) -> bool {
        self.reader.arm();
        if self.wants_room {
            self.writer.arm();
        }
        !self.has_news()
    }

    /// For a thread that waits for nothing but the next bytes.
    pub fn arm_futex(&self) -> Option<SharedFutex> {
        let is_empty = self.reads_only_ring() && self.reader.available() == 0;
        let armed = (is_empty && self.departure.is_none()).then(|| self.reader.arm_futex())?;
        armed.map(|(word, value)| SharedFutex::new(word, value))
    }
}
