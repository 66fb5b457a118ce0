//! Sorts the ring's frames to the protocols, runs their timers, and decides when to flush.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use warmwire_ring::Ring;

use super::Port;
use super::guard::Protocols;
use crate::readiness::{KernelFds, Target, Waiting, Watched, Watches};
use crate::sys::{self, Instant, kernel};

/// The most frames that one call takes in, so that a flood cannot keep it from returning.
const BUDGET: usize = 256;
const DRAIN_BUDGET: usize = 1 << 16;
/// Acknowledgements go out after this many frames, to keep the peer sending.
const BURST: usize = 32;
/// How soon to try a full transmit queue again, since no descriptor announces room in it.
const RETRY: Duration = Duration::from_micros(50);
const NEVER: Instant = Instant::from_nanos(u64::MAX);

/// All that the lane's lock protects.
pub(super) struct State {
    pub port: Port,
    pub protocols: Protocols,
    /// No protocol has an earlier deadline.
    next_deadline: Instant,
    /// A protocol other than the guard's own may have output.
    pub needs_flush: bool,
    /// The service thread sleeps without a timer, and must be woken by whoever uses the lane.
    pub is_unattended: bool,
    /// The last poll left frames in the ring.
    has_backlog: bool,
    /// Changes whenever frames are taken from the ring.
    pub batches: u32,
}

impl State {
    pub fn new(ring: Box<dyn Ring>, index: u8) -> Self {
        Self {
            port: Port {
                ring,
                now: sys::now(),
                waiting: Waiting::new(index),
                tap: None,
            },
            protocols: Protocols::default(),
            next_deadline: NEVER,
            needs_flush: false,
            is_unattended: false,
            has_backlog: false,
            batches: 0,
        }
    }

    /// Handles what has arrived and what has expired.
    #[inline(always)]
    pub fn poll(&mut self) {
        self.port.now = sys::now();
        self.has_backlog = self.take_frame() && self.take_frames(BUDGET);
        if self.next_deadline <= self.port.now {
            self.run_timers();
        }
    }

    pub fn drain(&mut self) {
        self.take_frames(DRAIN_BUDGET);
    }

    /// True if the budget ran out before the frames did.
    #[inline(never)]
    fn take_frames(&mut self, budget: usize) -> bool {
        let mut taken = 1;
        while taken < budget && self.take_frame() {
            taken += 1;
            if taken % BURST == 0 {
                self.transmit();
                self.port.now = sys::now();
            }
        }
        self.batches = self.batches.wrapping_add(1);
        self.announce();
        taken == budget
    }

    #[inline(always)]
    fn take_frame(&mut self) -> bool {
        let port = &mut self.port;
        let Some(received) = port.ring.receive() else {
            return false;
        };
        if let Some(tap) = &port.tap {
            tap.received(received.frame);
        }
        (self.protocols.iter()).any(|protocol| protocol.receive(port.now, received));
        true
    }

    #[inline(never)]
    fn run_timers(&mut self) {
        let now = self.port.now;
        for protocol in self.protocols.iter() {
            if protocol.next_deadline().is_some_and(|due| due <= now) {
                protocol.run_timers(now);
            }
        }
        self.next_deadline = NEVER;
        self.announce();
    }

    fn transmit(&mut self) {
        (self.protocols.iter()).for_each(|protocol| protocol.transmit(&mut self.port));
        self.port.ring.flush();
    }

    #[inline(always)]
    fn announce(&mut self) {
        for protocol in self.protocols.iter() {
            let after = protocol.announce(&mut self.port);
            self.needs_flush |= after.has_output;
            self.next_deadline = self.next_deadline.min(after.deadline.unwrap_or(NEVER));
        }
    }

    #[inline(always)]
    pub fn note_deadline(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = deadline.filter(|&deadline| deadline < self.next_deadline) {
            self.next_deadline = deadline;
        }
    }

    /// Sends and announces whatever the lock's holder has caused.
    #[inline(never)]
    pub fn flush(&mut self) {
        self.needs_flush = false;
        // This runs in a destructor, where a second panic would abort the program.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            self.transmit();
            self.announce();
        }));
    }

    pub fn before_wait(&mut self) {
        let now = self.port.now;
        for protocol in self.protocols.iter() {
            protocol.before_wait(now);
            self.needs_flush |= protocol.has_output();
        }
    }

    /// Readies the ring for a sleeper, and adds the descriptors to sleep on.
    pub fn arm(&mut self, fds: &mut KernelFds) {
        self.port.ring.arm();
        self.poll();
        self.before_wait();
        let descriptors = self.port.ring.descriptors().frames;
        fds.extend(descriptors.into_iter().map(kernel::readable));
    }

    /// Clears what woke a sleeper. Arming is one-shot, and another may still be asleep.
    pub fn acknowledge(&mut self) {
        self.port.ring.acknowledge();
        if !self.port.waiting.pollers.is_empty() {
            self.port.ring.arm();
        }
        self.poll();
    }

    /// How soon to come back for frames, in either direction, that no descriptor will announce.
    pub fn unannounced(&mut self) -> Option<Duration> {
        self.flush();
        match self.has_backlog {
            true => Some(Duration::ZERO),
            false => (self.needs_flush || self.port.ring.has_unsent()).then_some(RETRY),
        }
    }

    pub fn time_to_next_timer(&mut self) -> Option<Duration> {
        let deadlines = (self.protocols.iter()).filter_map(|protocol| protocol.next_deadline());
        Some(deadlines.min()?.saturating_duration_since(self.port.now))
    }
}

impl Watched for Protocols {
    #[inline]
    fn examine(&mut self, target: Target) -> Option<(&mut Watches, u32)> {
        let protocol = self.iter().nth(target.protocol.into())?;
        protocol.examine(target.is_listener, target.key)
    }
}
