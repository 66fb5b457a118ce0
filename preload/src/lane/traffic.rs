//! Sorts the ring's frames to the protocols, and runs their timers.
//!
//! Each function takes the protocol of the lock's holder as `own`, and calls it directly. It reaches
//! the lane's other protocols through their trait objects.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use branches::{likely, unlikely};
use warmwire_ring::{Head, Received, Ring};

use super::batch::Batch;
use super::guard::Protocols;
use super::stamping::{self, Stamping};
use super::{Port, Protocol, Reader};
use crate::readiness::{KernelFds, Target, Waiting, Watched, Watches};
use crate::sys::sync::Arc;
use crate::sys::{self, Instant, kernel, usually};

/// The most frames that one call takes in, so that a flood cannot keep it from returning.
const BUDGET: usize = 256;
const DRAIN_BUDGET: usize = 1 << 16;
/// Acknowledgements go out after this many frames, to keep the peer sending. A small ring then grows.
const BURST: usize = 32;
/// How soon to try a full transmit queue again, since no descriptor announces room in it.
const RETRY: Duration = Duration::from_micros(50);
/// A send this soon after a poll does not poll again. No peer can tell.
const FRESH_NANOS: u64 = 1000;
/// How often a waiting reader looks at the ring for each look at the clock.
const LOOKS: usize = 8;

/// All that the lane's lock protects.
pub(super) struct State {
    pub port: Port,
    pub protocols: Protocols,
    /// The service thread sleeps without a timer, and must be woken by whoever uses the lane.
    pub is_unattended: bool,
    /// The last poll may have left frames in the ring.
    has_backlog: bool,
    polled_at: Instant,
    /// Changes whenever frames are taken from the ring.
    pub batches: u32,
    has_burst: Arc<AtomicBool>,
}

impl State {
    pub fn new(ring: Box<dyn Ring>, index: u8, has_burst: Arc<AtomicBool>) -> Self {
        Self {
            port: Port {
                ring,
                now: sys::now(),
                waiting: Waiting::new(index),
                batch: Batch::new(),
                tap: None,
                is_observed: false,
                stamping: Stamping::default(),
                sends_unlocked: false,
            },
            protocols: Protocols::default(),
            is_unattended: false,
            has_backlog: false,
            polled_at: Instant::default(),
            batches: 0,
            has_burst,
        }
    }

    /// Handles what has arrived and what has expired.
    #[inline(always)]
    pub fn poll<P: Protocol>(&mut self, own: &mut P) {
        self.port.now = sys::now();
        self.poll_ring(own);
    }

    /// The same before a send, which has little to learn if the last poll was a moment ago.
    #[inline(always)]
    pub fn poll_unless_fresh<P: Protocol>(&mut self, own: &mut P) {
        self.port.now = sys::now();
        if self.port.now.as_nanos() > self.polled_at.as_nanos() + FRESH_NANOS {
            self.poll_ring(own);
        }
    }

    /// Polls, and lets `read` have the first frame instead of the protocols. Gives what that made of
    /// it, and whether more frames followed.
    ///
    /// A reader that has got `enough` leaves those to the next call, but never twice in a row.
    #[inline(always)]
    pub fn poll_and_read<P: Protocol>(
        &mut self,
        own: &mut P,
        read: impl Reader<P>,
        enough: Option<usize>,
    ) -> Option<(usize, bool)> {
        self.port.now = sys::now();
        let Some(head) = self.next_head() else {
            self.end_poll(own, false);
            return None;
        };
        let Some(count) = usually(self.offer(own, head, read)) else {
            self.poll_again(own);
            return None;
        };
        // A timer must not fire while the ring may hold the ACK that it waits for.
        if Some(count) == enough && !self.has_backlog && !self.has_timers_due(own) {
            self.has_backlog = true;
            return Some((count, false));
        }
        Some((count, self.poll_ring(own)))
    }

    /// The same for a reader that has been waiting. Unless it `has_slept`, it gets its bytes without
    /// another look at the ring.
    #[inline(always)]
    pub fn spin_and_read<P: Protocol>(
        &mut self,
        own: &mut P,
        read: impl Reader<P>,
        has_slept: bool,
    ) -> Option<usize> {
        self.port.now = sys::now();
        let Some(head) = (0..LOOKS).find_map(|_| self.next_head()) else {
            self.end_poll(own, false);
            return None;
        };
        let count = self.offer(own, head, read);
        match count {
            Some(_) if !has_slept => self.end_poll(own, true),
            _ => self.poll_again(own),
        }
        count
    }

    #[inline(always)]
    fn offer<P: Protocol>(
        &mut self,
        own: &mut P,
        Head { start, missing }: Head,
        read: impl Reader<P>,
    ) -> Option<usize> {
        let (frame, mut checksum_verified) = (start.frame, start.checksum_verified);
        // The start of a long frame is too short for its own headers, and so is declined.
        if likely(!self.port.is_observed)
            && let Some(count) = read(own, self.port.now, (frame, &mut checksum_verified))
        {
            return Some(count);
        }
        self.sort_and_announce(own, frame, checksum_verified, missing);
        None
    }

    /// It takes a [`Head`] in parts, so that the caller need not copy one.
    #[inline(never)]
    fn sort_and_announce<P: Protocol>(
        &mut self,
        own: &mut P,
        frame: &[u8],
        checksum_verified: bool,
        missing: usize,
    ) {
        let start = Received {
            frame,
            checksum_verified,
        };
        self.sort(own, Head { start, missing });
        self.announce(own);
    }

    #[inline(never)]
    fn poll_again<P: Protocol>(&mut self, own: &mut P) {
        self.poll_ring(own);
    }

    /// Ends a poll that has come to `head`.
    #[inline(never)]
    fn take_rest<P: Protocol>(&mut self, own: &mut P, head: Head) {
        self.sort(own, head);
        let has_backlog = self.take_frames(own, BUDGET);
        self.end_poll(own, has_backlog);
    }

    /// True if there were frames.
    #[inline(always)]
    fn poll_ring<P: Protocol>(&mut self, own: &mut P) -> bool {
        let head = self.next_head();
        let has_frames = unlikely(head.is_some());
        match head {
            Some(head) => self.take_rest(own, head),
            None => self.end_poll(own, false),
        }
        has_frames
    }

    #[inline(always)]
    fn end_poll<P: Protocol>(&mut self, own: &mut P, has_backlog: bool) {
        (self.has_backlog, self.polled_at) = (has_backlog, self.port.now);
        run_due_timers(own, &mut self.port);
        (self.protocols).each_other(own, |it| run_due_timers(it, &mut self.port));
    }

    #[inline(always)]
    fn has_timers_due<P: Protocol>(&mut self, own: &mut P) -> bool {
        let (now, mut is_due) = (self.port.now, false);
        (self.protocols).each_other(own, |it| is_due |= it.has_timers_due(now));
        is_due || own.has_timers_due(now)
    }

    pub fn drain<P: Protocol>(&mut self, own: &mut P) {
        self.take_frames(own, DRAIN_BUDGET);
    }

    /// True if the budget ran out before the frames did.
    #[inline(always)]
    fn take_frames<P: Protocol>(&mut self, own: &mut P, budget: usize) -> bool {
        let is_spent = self.take_frame(own) && self.take_many_frames(own, budget);
        self.announce(own);
        is_spent
    }

    /// Ends a run of frames.
    #[inline(always)]
    fn announce<P: Protocol>(&mut self, own: &mut P) {
        self.batches = self.batches.wrapping_add(1);
        own.announce(&mut self.port);
        (self.protocols).each_other(own, |other| other.announce(&mut self.port));
    }

    #[inline(never)]
    fn take_many_frames<P: Protocol>(&mut self, own: &mut P, budget: usize) -> bool {
        let mut taken = 2;
        while taken < budget && self.take_frame(own) {
            taken += 1;
            if taken % BURST == 0 {
                self.has_burst.store(true, Relaxed);
                own.transmit(&mut self.port);
                (self.protocols).each_other(own, |other| other.transmit(&mut self.port));
                self.port.ring.flush();
                self.port.now = sys::now();
            }
        }
        taken == budget
    }

    #[inline(always)]
    fn take_frame<P: Protocol>(&mut self, own: &mut P) -> bool {
        self.next_head().map(|head| self.sort(own, head)).is_some()
    }

    /// The caller must be done with the frame before the ring is next asked for one, or armed.
    #[inline(always)]
    fn next_head<'a>(&mut self) -> Option<Head<'a>> {
        let head = self.port.ring.receive_head()?;
        // SAFETY: the frame lies in the ring's buffers, and is ours until then. No protocol that has
        // a frame does either, or is lent the ring.
        Some(unsafe { std::mem::transmute::<Head, Head<'a>>(head) })
    }

    #[inline(always)]
    fn sort<P: Protocol>(&mut self, own: &mut P, head: Head) {
        match head.missing {
            0 => self.sort_whole(own, head.start),
            _ => self.sort_long(own, head),
        }
    }

    #[inline(never)]
    fn sort_long<P: Protocol>(&mut self, own: &mut P, Head { start, missing }: Head) {
        let port = &mut self.port;
        let is_plain = start.checksum_verified && !port.is_observed;
        // A copy, since the protocols are lent the ring.
        if let Some(headers) = start
            .frame
            .first_chunk::<128>()
            .copied()
            .filter(|_| is_plain)
        {
            let head = (&headers[..], missing + start.frame.len() - headers.len());
            let mut is_taken = own.receive_long(port.now, head, &mut *port.ring);
            (self.protocols).each_other(own, |it| {
                is_taken = is_taken || it.receive_long(port.now, head, &mut *port.ring);
            });
            if is_taken {
                return;
            }
        }
        if let Some(whole) = port.ring.receive() {
            // SAFETY: as in `next_head`.
            let whole = unsafe { std::mem::transmute::<Received, Received>(whole) };
            self.sort_whole(own, whole);
        }
    }

    #[inline(always)]
    fn sort_whole<P: Protocol>(&mut self, own: &mut P, received: Received) {
        let (now, port) = (self.port.now, &mut self.port);
        if port.is_observed {
            stamping::take_observed(own, &mut self.protocols, port, received);
        } else if !own.receive(port.time_for(own, now), received) {
            let mut is_taken = false;
            (self.protocols).each_other(own, |it| {
                is_taken = is_taken || it.receive(port.time_for(it, now), received);
            });
        }
    }

    pub fn before_wait(&mut self) {
        self.end_turn(&mut ());
        self.release_held();
    }

    fn release_held(&mut self) {
        let now = self.port.now;
        (self.protocols.iter()).for_each(|protocol| protocol.before_wait(now));
    }

    /// Readies the ring for a sleeper, and adds the descriptors to sleep on.
    pub fn arm(&mut self, fds: &mut KernelFds) {
        self.port.ring.arm();
        self.poll(&mut ());
        self.interrupt_turn(&mut ());
        self.release_held();
        (self.port.ring).each_frames_descriptor(&mut |fd| fds.push(kernel::readable(fd)));
    }

    /// Clears what woke a sleeper. Arming is one-shot, and another may still be asleep.
    pub fn acknowledge(&mut self) {
        self.port.ring.acknowledge();
        if !self.port.waiting.pollers.is_empty() {
            self.port.ring.arm();
        }
        self.poll(&mut ());
    }

    /// How soon to come back for frames, in either direction, that no descriptor will announce.
    pub fn unannounced(&mut self) -> Option<Duration> {
        self.flush(&mut ());
        self.port.ring.flush();
        let has_output = self.protocols.iter().any(|protocol| protocol.has_output());
        match self.has_backlog {
            true => Some(Duration::ZERO),
            false => (has_output || self.port.ring.has_unsent()).then_some(RETRY),
        }
    }

    pub fn time_to_next_timer(&mut self) -> Option<Duration> {
        let deadlines = (self.protocols.iter()).map(|protocol| protocol.next_deadline());
        let next = deadlines.min().filter(|&next| next != Port::NEVER)?;
        Some(next.saturating_duration_since(self.port.now))
    }
}

#[inline(always)]
fn run_due_timers<P: Protocol + ?Sized>(protocol: &mut P, port: &mut Port) {
    #[cold]
    fn run<P: Protocol + ?Sized>(protocol: &mut P, port: &mut Port, now: Instant) {
        protocol.run_timers(now);
        protocol.announce(port);
    }
    if protocol.has_timers_due(port.now) {
        run(protocol, port, port.now);
    }
}

impl Watched for Protocols {
    #[inline]
    fn examine(&mut self, target: Target) -> Option<(&mut Watches, u32)> {
        let protocol = self.iter().nth(target.protocol.into())?;
        protocol.examine(target.is_listener, target.key)
    }
}
