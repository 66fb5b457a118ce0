//! A message straight from the program to a frame, or from a frame to the program.
//!
//! Each way is compiled twice from one source. The first copy is for the usual case, and the
//! compiler leaves out of it whatever the test for that case has settled.

use std::num::NonZeroU8;

use branches::{likely, unlikely};

use super::Connection;
use crate::Instant;
use crate::shared::Shared;
use crate::wire::{HEADROOM, Plain, Sum, Template};

/// Where a frame's TCP header and payload start. Unlike a whole `Transmit`, it fits in registers.
type Offsets = (u8, NonZeroU8);

impl Connection {
    /// Queues `bytes` and makes a frame of them in one step, if they would leave at once and alone.
    #[inline(never)]
    pub fn send_frame(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        bytes: &[u8],
        frame: &mut [u8],
    ) -> Option<Offsets> {
        let len = u32::from(u16::try_from(bytes.len()).ok()?);
        if unlikely(self.tx.unsent != 0)
            || unlikely(!self.is_way_clear(now, len, self.tx.buffered + len, frame.len()))
            || unlikely(!self.store_whole(shared, bytes))
        {
            return None;
        }
        shared.counters.frames_out += 1;
        let frame = &mut frame[..HEADROOM + bytes.len()];
        let is_usual = likely(!self.path.template.is_v6())
            && likely(self.extensions.timestamps)
            && likely(!self.extensions.ecn)
            && likely(shared.offloads.checksum);
        match is_usual {
            true => self.write_message(shared, now, bytes, frame),
            false => self.write_any_message(shared, now, bytes, frame),
        }
    }

    #[inline(never)]
    fn write_any_message(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        bytes: &[u8],
        frame: &mut [u8],
    ) -> Option<Offsets> {
        self.write_message(shared, now, bytes, frame)
    }

    /// The headers come first, since the compiler forgets what it knows at each call.
    #[inline(always)]
    fn write_message(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        bytes: &[u8],
        frame: &mut [u8],
    ) -> Option<Offsets> {
        let piece = self.next_piece(bytes.len() as u32, false);
        let layout = self.write_headers(shared, now, frame, piece)?;
        let payload = &mut frame[layout.header_len..][..bytes.len()];
        if shared.offloads.checksum {
            payload.copy_from_slice(bytes);
        } else {
            let sum = Sum::default().copy(0, payload, bytes);
            Template::finish(frame, &layout, sum);
        }
        self.count_written(bytes.len(), false);
        self.count_sent(shared, now, piece.len, 1, false);
        Some((
            layout.tcp_offset as u8,
            NonZeroU8::new(layout.header_len as u8)?,
        ))
    }

    /// Takes a frame whose checksum is verified, if its payload is the next to read and fits `buffer`.
    #[inline(never)]
    pub fn read_frame(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        frame: &[u8],
        buffer: &mut [u8],
    ) -> Option<usize> {
        match likely(Plain::is_usual(frame)) {
            true => self.read_message(shared, now, (frame, &mut true), buffer),
            false => self.verify_and_read_frame(shared, now, (frame, &mut true), buffer),
        }
    }

    /// The same for any frame. Notes it if it has verified the checksum.
    #[inline(never)]
    pub fn verify_and_read_frame(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        frame: (&[u8], &mut bool),
        buffer: &mut [u8],
    ) -> Option<usize> {
        self.read_message(shared, now, frame, buffer)
    }

    #[inline(always)]
    fn read_message(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        (frame, checksum_verified): (&[u8], &mut bool),
        buffer: &mut [u8],
    ) -> Option<usize> {
        if unlikely(self.has_unread()) {
            return None;
        }
        let (key, segment) = Plain::parse(frame, checksum_verified)?;
        if unlikely(key != self.key) {
            return None;
        }
        self.read_predicted(shared, now, segment, buffer)
    }
}
