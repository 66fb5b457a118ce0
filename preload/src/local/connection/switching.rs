//! Moving each direction to its ring, and back to the kernel.

use std::io::IoSlice;
use std::os::fd::RawFd;

use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use crate::descriptors::Reason;
use crate::local::followed::Role;
use crate::local::kernel_socket;
use crate::sys::kernel;

use super::{Connection, Departure, ENDED, PART};

impl Connection {
    #[cold]
    pub(super) fn follow_peer(&mut self) {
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
                // A send takes the error that the program is due, which a hand-off could not pass on.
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
        self.owes_reset |= outcome == Err(Errno::CONNRESET);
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
        self.is_corrupt || (self.writer.is_done() && has_read_all() && !self.owes_reset)
    }

    /// Whether the peer has died, and left bytes in the ring that it can no longer flush.
    pub fn is_stranded(&mut self) -> bool {
        let has_ended = self.kernel_events() & ENDED != 0;
        self.refresh();
        has_ended && self.reader.outstanding() > 0
    }

    /// Makes the coming `close` act as it would if the kernel had the unread bytes. True if there are any.
    pub fn before_close(&mut self) -> bool {
        self.refresh();
        let has_unread = self.reader.outstanding() > 0;
        if has_unread {
            self.with_own_fd(kernel_socket::reset_on_close);
        }
        has_unread
    }

    /// Leaves for good, just before the socket's last number is closed.
    ///
    /// A peer that learned of it before the reset would flush, and that send could take its error. So the
    /// socket is let go first, and `filler` keeps the number. Unlike a disconnect, that spares an unseen holder.
    pub fn close(&mut self, filler: RawFd) {
        if self.before_close() {
            self.reclaim();
            self.with_own_fd(|fd| kernel::duplicate_onto(filler, fd, true));
        }
        self.depart(Departure::for_good(Reason::Local));
    }

    /// Whether it has work to do while the program is away: a ring to watch, or a flush to finish.
    #[inline(always)]
    pub fn needs_ticks(&self) -> bool {
        match self.writer.is_open() {
            true => self.writer.is_spread() || self.wants_room,
            false => !self.writer.is_fresh() && !self.writer.is_done(),
        }
    }

    /// Frees an idle ring's memory. One that is full or spread, and that nobody reads, goes back to the
    /// kernel, whose buffers are larger: two programs that both write before they read may rely on that.
    pub fn tick(&mut self) {
        if !(self.writer.is_open() && self.needs_ticks()) {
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
