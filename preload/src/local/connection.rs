//! One end of a connection that shares memory with its peer.
//!
//! Each direction moves to its ring, and back, by itself. The kernel's socket still has the last word
//! on the end of the stream and on errors, but is asked only when something may have happened to it.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{EPOLLERR, EPOLLHUP, EPOLLOUT, EPOLLPRI, EPOLLRDHUP, EPOLLWRNORM, MSG_PEEK};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use warmwire_host::settings::Spin;

use super::budget::Budgeted;
use super::followed::{Followed, Role};
use super::kernel_socket;
use super::meeting::Met;
use super::memory::Region;
use super::ring::{Corrupt, Reader, Step, Writer};
use super::socket::Slot;
use super::tap::Tap;
use crate::descriptors::Reason;
use crate::readiness::{READABLE, Waiters};
use crate::sys::kernel;
use crate::sys::settings::settings;
use crate::sys::sync::Arc;
use crate::transport::{Receiving, Sending};

pub const WRITABLE: u32 = (EPOLLOUT | EPOLLWRNORM) as u32;
pub const FAILED: u32 = (EPOLLERR | EPOLLHUP) as u32;
/// No more bytes will come from the kernel.
pub const ENDED: u32 = FAILED | EPOLLRDHUP as u32;
/// A long write is published in parts, so that the reader copies one while the writer copies the next.
pub const PART: usize = 32 << 10;
/// How often [`Connection::await_answer`] looks.
const QUICK_LOOKS: u32 = 64;
/// After `n` futile attempts in a row, it skips the next `2^n - 2`, up to this `n`.
const MOST_FUTILE: u8 = 7;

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

    #[inline(always)]
    fn finish(&mut self, step: Result<Step, Corrupt>) -> usize {
        let step = self.checked(step);
        if step.must_wake {
            self.wake_peer();
        }
        step.moved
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

    #[cold]
    fn follow_peer(&mut self) {
        if self.is_corrupt {
            return;
        }
        if self.is_marked && self.writer.has_reader() {
            self.unmark();
        }
        if self.writer.is_reader_leaving() {
            self.depart(Departure {
                reason: Reason::PeerLeft,
                is_for_good: self.writer.has_reader_left_for_good(),
            });
        } else if !self.writer.is_fresh() {
            self.flush();
        } else if self.writer.has_reader() {
            self.start_writing();
        }
    }

    pub fn unmark(&mut self) {
        if std::mem::take(&mut self.is_marked) {
            self.with_own_fd(|fd| kernel_socket::set_mark(fd, None));
        }
    }

    /// The ring never holds more than the kernel's socket could take back at once.
    fn start_writing(&mut self) {
        let is_client = self.followed.role == Role::Client;
        let terms = self.followed.with_fd(|fd| {
            let (sent, queued) = kernel_socket::bytes_written(fd, is_client)?;
            let size = kernel::get_int_option(fd, libc::SOL_SOCKET, libc::SO_SNDBUF).ok()? as usize;
            (queued <= size / 4).then_some((sent, size / 2))
        });
        if let Some((sent, limit)) = terms.flatten() {
            self.writer.start(sent, limit);
            // The peer may have yet to learn that we have joined.
            self.wake_peer();
        }
    }

    /// Moves our direction back to the kernel.
    pub fn reclaim(&mut self) {
        let must_wake = self.writer.reclaim();
        if self.checked(must_wake) {
            self.wake_peer();
        }
        self.flush();
    }

    /// Gives the kernel as many of the reclaimed bytes as it takes.
    fn flush(&mut self) {
        if self.writer.is_done() || self.is_corrupt {
            return;
        }
        let (writer, identity, mut must_wake) = (&mut self.writer, self.identity, false);
        let mut buffer = vec![0; PART];
        let mut send_all = |fd| {
            while !writer.is_done() {
                // A send would take the error that the program is due.
                let outcome = match kernel::is_ready(fd, 0) {
                    true => Err(Errno::PIPE),
                    false => kernel::send(fd, &[IoSlice::new(writer.unflushed(&mut buffer))], 0),
                };
                match outcome {
                    Ok(count) => must_wake |= writer.note_flushed(count),
                    Err(_) => return outcome,
                }
            }
            Ok(0)
        };
        let outcome = self
            .followed
            .file
            .with_fd(|fd| match kernel::identity(fd) == identity {
                true => match send_all(fd) {
                    Err(Errno::AGAIN) => kernel_socket::with_most_room(fd, || send_all(fd)),
                    outcome => outcome,
                },
                false => Err(Errno::BADF),
            });
        if must_wake {
            self.wake_peer();
        }
        if outcome.is_err_and(|error| error != Errno::AGAIN) {
            // The reader takes the rest from the ring, if it is still there.
            self.writer.abandon();
        }
    }

    /// Starts to move both directions back to the kernel.
    #[cold]
    pub fn depart(&mut self, departure: Departure) {
        if self
            .departure
            .is_some_and(|it| it.is_for_good || !departure.is_for_good)
        {
            return self.flush();
        }
        self.departure = Some(departure);
        let outcome = self.reader.leave(departure.is_for_good);
        self.checked(outcome);
        self.reclaim();
        // That reaches the peer's own thread, even while its program makes no call.
        let _ = net::shutdown(&self.channel, Shutdown::Write);
    }

    /// Whether the kernel has, or is sure to get, every byte that is unread.
    #[inline]
    pub fn is_over(&self) -> bool {
        let has_read_all = || match self.departure {
            Some(_) => self.reader.outstanding() == 0,
            None => self.reader.is_flushed(),
        };
        self.is_corrupt || (self.writer.is_done() && has_read_all())
    }

    /// Whether the peer has died, and left bytes in the ring that it can no longer flush.
    pub fn is_stranded(&mut self) -> bool {
        let has_ended = self.kernel_events() & ENDED != 0;
        self.refresh();
        has_ended && self.reader.outstanding() > 0
    }

    /// Makes the coming `close` act as it would if the kernel had the unread bytes.
    pub fn before_close(&mut self, reason: Reason) {
        self.refresh();
        if self.reader.unread() > 0 {
            self.with_own_fd(kernel_socket::reset_on_close);
        }
        self.depart(Departure::for_good(reason));
    }

    fn kernel_events(&mut self) -> u32 {
        let events = (self.followed.with_fd(kernel_socket::events)).unwrap_or(FAILED);
        self.has_kernel_news =
            events & (READABLE | ENDED | EPOLLPRI as u32) != 0 || self.is_corrupt;
        if events & FAILED != 0 && self.departure.is_none() {
            self.depart(Departure::for_good(Reason::Local));
        }
        events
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
        if self.writer.is_open() {
            let is_writable = self.writer.is_writable();
            match self.checked(is_writable) {
                true => events |= WRITABLE,
                false => self.wants_room = true,
            }
        }
        events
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

    /// Writes up to `most` bytes to the open ring.
    #[inline(always)]
    pub fn write(&mut self, buffers: &[IoSlice], most: usize) -> usize {
        let step = self.writer.write(buffers, most);
        let moved = self.finish(step);
        self.calls += 1;
        if let Some(tap) = &mut self.tap {
            tap.sent(buffers, moved);
        }
        if self.writer.is_reader_leaving() {
            self.refresh();
        }
        moved
    }

    /// Looks at an empty ring for a microsecond or two, with the connections locked. A prompt answer
    /// then costs no wait, whose setting up and ending take as long as the answer does.
    #[inline]
    pub fn await_answer(&mut self) {
        if self.skipped_looks > 0 {
            self.skipped_looks -= 1;
            return;
        }
        let spins = settings().spin != Spin::For(Duration::ZERO);
        for _ in 0..if spins { QUICK_LOOKS } else { 0 } {
            std::hint::spin_loop();
            if self.reader.refresh().is_err() || self.reader.available() > 0 {
                self.futile_looks = 0;
                return;
            }
        }
        self.futile_looks = MOST_FUTILE.min(self.futile_looks + 1);
        self.skipped_looks = (1 << self.futile_looks) - 2;
    }

    /// Consumes up to `most` bytes of the ring.
    #[inline(always)]
    pub fn read(&mut self, buffers: &mut [IoSliceMut], most: usize) -> usize {
        let step = self.reader.read(buffers, most);
        let moved = self.finish(step);
        self.calls += 1;
        if let Some(tap) = &mut self.tap {
            tap.received(buffers, moved);
        }
        moved
    }

    /// True when the call is over.
    pub fn send(&mut self, request: &mut Sending) -> rustix::io::Result<bool> {
        self.refresh();
        while self.may_write() {
            let len: usize = request.buffers.iter().map(|buffer| buffer.len()).sum();
            let moved = self.write(request.buffers, len.min(PART));
            if request.advance(moved) {
                return Ok(true);
            } else if moved == 0 && self.may_write() {
                self.wants_room = true;
                return Ok(false);
            }
        }
        match self.writer.is_fresh() || self.writer.is_done() || self.is_corrupt {
            true => self.followed.file.with_fd(|fd| request.on_kernel(fd)),
            false => Ok(false),
        }
    }

    /// True when the call is over.
    pub fn receive(&mut self, request: &mut Receiving) -> rustix::io::Result<bool> {
        let mut has_enough = false;
        // A short read tells an edge-triggered program that nothing is left, so go on until then.
        loop {
            self.refresh();
            let events = match self.reads_only_ring() {
                true => 0,
                false => self.kernel_events(),
            };
            // After the kernel, so that its end of stream comes after the writer's last bytes.
            self.refresh();
            if events & ENDED != 0 && self.kernel_unread() == 0 {
                self.reader.note_kernel_end();
            }
            if request.peeks() && self.reader.unread() > 0 && self.reader.available() == 0 {
                // One peek cannot see both the kernel's bytes and the ring's.
                self.depart(Departure::for_now(Reason::Call));
            }
            let available = if self.is_corrupt {
                0
            } else {
                self.reader.available()
            };
            let moved = if available > 0 && (request.peeks() || request.room() == 0) {
                let most = request.room();
                let seen = self.reader.peek(request.buffers, most);
                return Ok(request.advance(seen) || events & ENDED != 0);
            } else if available > 0 {
                let most = request.room().min(PART);
                self.read(request.buffers, most)
            } else if events & (READABLE | ENDED) == 0 && !self.is_corrupt {
                return Ok(has_enough);
            } else if request.received > 0 && !request.peeks() && self.kernel_unread() == 0 {
                // A call that has bytes to report leaves an error to the next one.
                return Ok(has_enough || events & ENDED != 0);
            } else {
                match self.read_kernel(request) {
                    Ok(0) => return Ok(true),
                    Ok(seen) if request.peeks() => {
                        return Ok(request.advance(seen) || events & ENDED != 0);
                    }
                    Err(Errno::AGAIN) => return Ok(has_enough),
                    outcome => outcome?,
                }
            };
            has_enough |= moved > 0 && request.advance(moved);
            if request.room() == 0 {
                return Ok(true);
            }
        }
    }

    /// `FIONREAD`.
    pub fn unread(&mut self) -> usize {
        self.refresh();
        if self.reads_only_ring() {
            return self.reader.unread();
        }
        let has_ended = self.kernel_events() & ENDED != 0;
        let in_kernel = self.kernel_unread();
        // After the kernel, so that bytes which are reclaimed meanwhile do not count twice.
        self.refresh();
        if has_ended && in_kernel == 0 {
            self.reader.note_kernel_end();
        }
        in_kernel + self.reader.unread()
    }

    pub fn kernel_unread(&self) -> usize {
        (self
            .followed
            .with_fd(|fd| kernel_socket::queue(fd, libc::FIONREAD)))
        .unwrap_or(0)
    }

    fn read_kernel(&mut self, request: &mut Receiving) -> rustix::io::Result<usize> {
        let flags = request.flags & MSG_PEEK;
        let count = self.followed.file.with_fd(|fd| match request.discards() {
            true => kernel::discard(fd, request.room(), flags),
            false => kernel::receive(fd, request.buffers, flags),
        })?;
        if !request.peeks() {
            self.reader.note_kernel_read(count);
        }
        Ok(count)
    }

    /// Whether [`tick`](Self::tick) has anything to watch.
    #[inline(always)]
    pub fn needs_ticks(&self) -> bool {
        self.writer.is_open() && (self.writer.is_spread() || self.wants_room)
    }

    /// Frees an idle ring's memory. One that is full or spread, and that nobody reads, goes back to the
    /// kernel, whose buffers are larger: two programs that both write before they read may rely on that.
    pub fn tick(&mut self) {
        if !self.needs_ticks() {
            return;
        }
        let queued = self.writer.queued();
        let now = (self.writer.written(), self.checked(queued));
        if std::mem::replace(&mut self.at_last_tick, now) != now {
            return;
        }
        match now.1 {
            0 => {
                let outcome = self.writer.trim();
                self.checked(outcome);
            }
            _ => self.depart(Departure::for_now(Reason::Stalled)),
        }
    }
}
