//! The program's side of receiving, and readiness: Linux's `tcp_recvmsg` and `tcp_poll`.

use std::io::IoSliceMut;

use super::Connection;
use crate::buffer::Priority;
use crate::shared::Shared;
use crate::{Instant, IoError, Progress, ReadMode, Readiness, State};

impl Connection {
    #[inline(always)]
    pub fn receive(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        buffers: &mut [IoSliceMut],
        mode: ReadMode,
    ) -> Result<usize, IoError> {
        let unread = self.rx.unread as usize;
        if unread == 0 {
            return self.nothing_to_read();
        }
        let mut done = 0;
        for buffer in buffers {
            let len = buffer.len().min(unread - done);
            self.rx.pages.read(done, &mut buffer[..len]);
            done += len;
        }
        if mode == ReadMode::Consume {
            self.consume(shared, now, done as u32);
        }
        Ok(done)
    }

    pub fn discard(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        len: usize,
        mode: ReadMode,
    ) -> Result<usize, IoError> {
        if self.rx.unread == 0 {
            return self.nothing_to_read();
        }
        let len = len.min(self.rx.unread as usize);
        if mode == ReadMode::Consume {
            self.consume(shared, now, len as u32);
        }
        Ok(len)
    }

    /// In Linux's order: the peer's FIN hides an error, and an error hides a shutdown.
    #[inline]
    fn nothing_to_read(&mut self) -> Result<usize, IoError> {
        if self.rx.fin {
            Ok(0)
        } else if let Some(failure) = self.failure.take() {
            Err(IoError::Failed(failure))
        } else if self.rx.shut {
            Ok(0)
        } else if self.state == State::Closed {
            Err(IoError::NotConnected)
        } else {
            Err(IoError::WouldBlock)
        }
    }

    #[inline(always)]
    fn consume(&mut self, shared: &mut Shared, now: Instant, len: u32) {
        self.rx.unread -= len;
        if self.rx.unread == 0 && self.rx.reassembly.is_empty() {
            self.rx.pages.clear(&mut shared.pool);
            self.acknowledge_reading(shared, now);
        } else {
            self.rx.pages.advance(&mut shared.pool, len as usize);
        }
        self.after_reading(shared, now, len);
    }

    #[inline(always)]
    pub(super) fn after_reading(&mut self, shared: &mut Shared, now: Instant, len: u32) {
        self.tune_receive_buffer(shared, now, len);
        self.update_window(shared);
    }

    #[inline(always)]
    pub fn has_unread(&self) -> bool {
        self.rx.unread > 0
    }

    /// The low-water mark does not hold when no more can arrive until the program reads.
    #[inline(always)]
    fn is_readable(&self, shared: &Shared) -> bool {
        self.rx.unread > 0
            && (self.rx.unread >= self.options.receive_low_water
                || (self.remaining_window() <= self.rx.mss && self.free_window() <= self.rx.mss)
                || shared.pool.available(Priority::Backlog) == 0)
    }

    #[inline(always)]
    pub(super) fn wake_reader(&mut self, shared: &mut Shared) {
        if self.is_readable(shared) {
            self.wake(shared, Readiness::READABLE);
        }
    }

    #[inline]
    pub fn readiness(&mut self, shared: &Shared) -> Readiness {
        let mut ready = Readiness::empty();
        if (self.rx.shut && self.tx.shut) || self.state == State::Closed {
            ready |= Readiness::HANG_UP;
        }
        if self.rx.shut {
            ready |= Readiness::READABLE | Readiness::READ_CLOSED;
        }
        if !self.state.is_connecting() {
            if self.is_readable(shared) {
                ready |= Readiness::READABLE;
            }
            if self.tx.shut || self.is_writable() {
                ready |= Readiness::WRITABLE;
            } else {
                self.tx.wants_room = true;
            }
        }
        if self.failure.is_some() {
            ready |= Readiness::ERROR;
        }
        ready
    }

    #[inline]
    pub fn last_arrival(&self) -> Instant {
        self.rx.last_data
    }

    pub fn progress(&self) -> Progress {
        let received = self.rx.next.0.wrapping_sub(self.rx.fin.into());
        Progress {
            read: received.wrapping_sub(self.rx.unread),
            received,
            acknowledged: self.tx.unacknowledged.0,
            written: (self.tx.next + self.tx.unsent).0,
        }
    }
}
