//! Short cuts that spare the bytes a copy, or the connection its way through the queues.
//!
//! Each either does what the general calls would have done, or declines and leaves it to them.

use std::io::IoSliceMut;

use branches::likely;

use super::Stack;
use crate::wire::Plain;
use crate::{ConnectionId, Instant, Transmit};

impl Stack {
    /// [`handle_frame`](Self::handle_frame) and then [`receive`](Self::receive), if the frame has the
    /// connection's next unread bytes and they fit. No event says that it became readable.
    ///
    /// Sets `checksum_verified` if it has checked, so that nobody need do so again.
    #[inline(always)]
    pub fn read_frame(
        &mut self,
        now: Instant,
        id: ConnectionId,
        (frame, checksum_verified): (&[u8], &mut bool),
        buffer: &mut [u8],
    ) -> Option<usize> {
        let (connection, shared) = self.held_mut(id).ok()?;
        if likely(*checksum_verified) {
            return connection.read_frame(shared, now, frame, buffer);
        }
        // A copy, so that the caller's can stay in a register.
        let mut is_verified = false;
        let len = connection.verify_and_read_frame(shared, now, (frame, &mut is_verified), buffer);
        *checksum_verified = is_verified;
        len
    }

    /// [`handle_frame`](Self::handle_frame) for a frame with a verified checksum, of which the
    /// caller has only the `head`, followed by so many `missing` bytes. `fetch` is to fill the given
    /// part of the receive buffer with the frame from the given offset on. False if it was not
    /// called, or failed.
    pub fn handle_head(
        &mut self,
        now: Instant,
        (head, missing): (&[u8], usize),
        fetch: impl FnOnce(usize, &mut [IoSliceMut]) -> bool,
    ) -> bool {
        let Some((key, segment)) = Plain::parse_head(head, missing, &mut true) else {
            return false;
        };
        let Some(index) = self.find(self.hasher.hash(&key), &key) else {
            return false;
        };
        let fetch = |payload: &[u8], room: &mut [IoSliceMut]| {
            fetch(payload.as_ptr().addr() - head.as_ptr().addr(), room)
        };
        let connection = &mut self.connections[index as usize];
        let is_taken =
            connection.on_predicted_head(&mut self.shared, now, (segment, missing), fetch);
        self.shared.counters.frames_in += u64::from(is_taken);
        is_taken
    }

    /// [`send`](Self::send) and then [`poll_transmit`](Self::poll_transmit), if that would make one
    /// frame of just these bytes.
    #[inline(always)]
    pub fn send_frame(
        &mut self,
        now: Instant,
        id: ConnectionId,
        bytes: &[u8],
        frame: &mut [u8],
    ) -> Option<Transmit> {
        let (connection, shared) = self.held_mut(id).ok()?;
        let (tcp_offset, header_len) = connection.send_frame(shared, now, bytes, frame)?;
        Some(Transmit {
            len: usize::from(header_len.get()) + bytes.len(),
            tcp_offset: tcp_offset.into(),
            header_len: header_len.get().into(),
            segment_size: None,
        })
    }

    /// [`send`](Self::send) of up to 128 KiB, which `source` writes straight into the send buffer and
    /// counts. It declines unless there is room for the `most` that may come.
    pub fn send_from<E>(
        &mut self,
        id: ConnectionId,
        most: usize,
        source: impl FnOnce(&mut [IoSliceMut]) -> Result<usize, E>,
    ) -> Option<Result<usize, E>> {
        let (connection, shared) = self.held_mut(id).ok()?;
        connection.send_from(shared, most, source)
    }
}
