//! Sending and receiving, by whichever of the ring and the kernel's socket has the stream.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use libc::MSG_PEEK;
use rustix::io::Errno;
use warmwire_host::settings::Spin;

use crate::descriptors::Reason;
use crate::local::kernel_socket;
use crate::local::ring::{Corrupt, Step};
use crate::readiness::READABLE;
use crate::sys::kernel;
use crate::sys::settings::settings;
use crate::transport::{Receiving, Sending};

use super::{Connection, Departure, ENDED, PART};

/// How often [`Connection::await_answer`] looks.
const QUICK_LOOKS: u32 = 64;
/// After `n` futile attempts in a row, it skips the next `2^n - 2`, up to this `n`.
const MOST_FUTILE: u8 = 7;

impl Connection {
    #[inline(always)]
    fn finish(&mut self, step: Result<Step, Corrupt>) -> usize {
        let step = self.checked(step);
        if step.must_wake {
            self.wake_peer();
        }
        step.moved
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
        if request.sent == 0 {
            self.take_error()?;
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
                    Ok(0) if request.received == 0 => return self.take_error().map(|()| true),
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
}
