//! What the caller's loop polls: frames, events, timers and paths.

use branches::unlikely;

use super::Stack;
use crate::queue::Queue;
use crate::wire::{Flags, HEADROOM};
use crate::{ConnectionId, Event, Flow, Instant, ListenerId, Path, PathUpdate, Transmit};

impl Stack {
    /// Whether [`poll_transmit`](Self::poll_transmit) may have a frame.
    #[inline]
    pub fn wants_transmit(&self) -> bool {
        !self.shared.transmit.is_empty() || !self.shared.replies.is_empty()
    }

    /// Writes the next frame at the start of `buffer`. Connections take turns.
    ///
    /// A short buffer gets a short segment. One of less than 128 bytes gets nothing.
    #[inline]
    pub fn poll_transmit(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        const { assert!(HEADROOM < 128) };
        if !self.wants_transmit() || buffer.len() < 128 {
            return None;
        }
        self.next_frame(now, buffer)
    }

    /// The payload that [`poll_transmit`](Self::poll_transmit) left out of its frame, as it does
    /// with [`gather`](crate::Offloads::gather) for one that has a segment size. Take it before any
    /// other call.
    pub fn take_payload(&mut self) -> Option<impl Iterator<Item = &[u8]>> {
        let (index, part) = self.shared.left_out.take()?;
        Some(self.connections.get(index as usize)?.payload(part))
    }

    /// Tries the usual case, a lone small message, before the general one.
    #[inline(never)]
    fn next_frame(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        let shared = &mut self.shared;
        if let Some(connection) = self.connections.get_mut(shared.transmit.first())
            && connection.has_small_message(now, buffer.len())
            && shared.replies.is_empty()
        {
            shared.transmit.pop();
            shared.counters.frames_out += 1;
            connection.transmitting = false;
            return connection.transmit_small_message(shared, now, buffer);
        }
        self.next_of_any_kind(now, buffer)
    }

    #[inline(never)]
    fn next_of_any_kind(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        if !self.shared.replies.is_empty() {
            return self.next_reply(buffer);
        }
        let shared = &mut self.shared;
        loop {
            let index = shared.transmit.pop()?;
            let connection = self.connections.get_mut(index as usize);
            let Some(connection) = connection.filter(|connection| connection.transmitting) else {
                continue;
            };
            let frame = connection.transmit(shared, now, buffer);
            if frame.is_some() && connection.has_more() {
                shared.transmit.push(index);
            } else {
                connection.transmitting = false;
            }
            if frame.is_some() {
                shared.counters.frames_out += 1;
                return frame;
            }
        }
    }

    #[inline(never)]
    fn next_reply(&mut self, buffer: &mut [u8]) -> Option<Transmit> {
        let (shared, frame) = (&mut self.shared, buffer.first_chunk_mut()?);
        let reply = shared.replies.pop_front()?;
        shared.counters.frames_out += 1;
        shared.counters.resets_out += u64::from(reply.header.flags.contains(Flags::RST));
        Some(reply.write(shared.mac, shared.offloads.checksum, frame))
    }

    /// Whether [`poll_event`](Self::poll_event) may have something.
    #[inline]
    pub fn may_have_events(&self) -> bool {
        !(self.shared.ready.is_empty() && self.acceptable.is_empty() && self.released.is_empty())
    }

    /// Whether either of [`wants_transmit`](Self::wants_transmit) and
    /// [`may_have_events`](Self::may_have_events) holds.
    #[inline(always)]
    pub fn has_output(&self) -> bool {
        let shared = &self.shared;
        !Queue::are_empty(&shared.transmit, &shared.ready)
            || shared.replies.len() | self.acceptable.len() | self.released.len() != 0
    }

    /// The next thing that the caller may need to act on.
    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        while let Some(index) = self.shared.ready.pop() {
            let connection = self.connections.get_mut(index as usize);
            if let Some(connection) = connection.filter(|connection| !connection.woken.is_empty()) {
                let woken = std::mem::take(&mut connection.woken);
                return Some(Event::Ready {
                    id: ConnectionId(index),
                    woken,
                });
            }
        }
        if self.acceptable.is_empty() && self.released.is_empty() {
            return None;
        }
        self.next_rare_event()
    }

    fn next_rare_event(&mut self) -> Option<Event> {
        while let Some(index) = self.acceptable.pop_front() {
            let listener = self.listeners.get_mut(index as usize);
            if listener.is_some_and(|listener| std::mem::take(&mut listener.announced)) {
                return Some(Event::Acceptable(ListenerId(index)));
            }
        }
        self.released.pop_front().map(Event::Released)
    }

    /// When to call [`handle_timers`](Self::handle_timers). It may turn out to be early.
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        Some(self.earliest()).filter(|&at| at != Instant::NEVER)
    }

    #[inline]
    fn earliest(&self) -> Instant {
        let earliest = self.shared.timers.earliest().min(self.shared.held_until);
        earliest.min(self.time_wait.earliest())
    }

    /// Whether [`next_deadline`](Self::next_deadline) has come.
    #[inline(always)]
    pub fn has_timers_due(&self, now: Instant) -> bool {
        debug_assert!(self.shared.quiet_until <= self.earliest());
        unlikely(self.shared.quiet_until <= now) && self.earliest() <= now
    }

    /// Runs the timers that are due.
    #[inline]
    pub fn handle_timers(&mut self, now: Instant) {
        if self.has_timers_due(now) {
            self.run_timers(now);
        }
    }

    fn run_timers(&mut self, now: Instant) {
        if self.shared.held_until <= now {
            self.release_acks(now);
        }
        while self.time_wait.earliest() <= now && self.time_wait.len() > 0 {
            self.end_oldest_time_wait();
        }
        let mut due = std::mem::take(&mut self.due);
        self.shared.timers.expire(now, &mut due);
        for index in due.drain(..) {
            if let Some(connection) = self.connections.get_mut(index as usize) {
                connection.on_timer(&mut self.shared, now);
                self.settle(now, index);
            }
        }
        self.due = due;
        self.shared.quiet_until = self.earliest();
    }

    /// The program is about to wait, so no data will come to carry the ACKs that were held for it.
    #[inline]
    pub fn release_acks(&mut self, _now: Instant) {
        while let Some(index) = self.shared.held.pop() {
            if let Some(connection) = self.connections.get_mut(index as usize) {
                connection.release_ack(&mut self.shared);
            }
        }
        self.shared.held_until = Instant::NEVER;
        self.shared.quiet_until = self.earliest();
    }

    /// Asks for the path of every flow, half-open and TIME_WAIT ones included.
    pub fn update_paths(
        &mut self,
        now: Instant,
        mut update: impl FnMut(&Flow, &Path) -> PathUpdate,
    ) {
        let mut unreachable = Vec::new();
        for (index, connection) in self.connections.iter_mut().filter(|entry| entry.1.hashed) {
            match update(&connection.flow(), &connection.path()) {
                PathUpdate::Keep => {}
                PathUpdate::Use(path) => connection.set_path(&mut self.shared, path),
                PathUpdate::Unreachable(failure) => {
                    connection.on_unreachable(&mut self.shared, failure);
                    unreachable.push(index as u32);
                }
            }
        }
        for index in unreachable {
            self.settle(now, index);
        }
        for time_wait in self.time_wait.iter_mut() {
            if let PathUpdate::Use(path) = update(&time_wait.key.flow(), &time_wait.path) {
                time_wait.path = path;
            }
        }
    }
}
