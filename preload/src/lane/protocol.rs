//! What a transport puts on a lane, and what the lane gives it.

use std::num::NonZeroU64;

use warmwire_ring::{Outgoing, Received, Ring, Stamps};

use super::batch::Batch;
use super::stamping::Stamping;
use super::{Tap, Ticket};
use crate::readiness::{Waiting, Watches};
use crate::sys::Instant;

/// A transport's state on one lane. Every method runs under the lane's lock.
pub trait Protocol: Send + 'static {
    /// Takes a frame. False if it is of another protocol.
    fn receive(&mut self, now: Instant, frame: Received) -> bool;

    /// Has the ring [scatter](Ring::scatter) a long frame with a verified checksum, given its start
    /// and how many bytes follow. False if it wants the frame whole, or not at all.
    fn receive_long(&mut self, _now: Instant, _head: (&[u8], usize), _ring: &mut dyn Ring) -> bool {
        false
    }

    /// Takes the place of [`receive`](Self::receive) after [`Port::start_stamping`]. There is always a
    /// software stamp.
    fn receive_stamped(
        &mut self,
        now: Instant,
        frame: Received,
        _stamps: Stamps,
        _waiting: &mut Waiting,
    ) -> bool {
        self.receive(now, frame)
    }

    /// The card's answer to [`Port::stamp_departure`]. Every protocol is shown every ticket.
    fn departed(&mut self, _port: &mut Port, _ticket: Ticket, _hardware: NonZeroU64) {}

    /// Whether it wants each frame's own time of arrival as `now`, and not the poll's.
    #[inline(always)]
    fn wants_arrival_times(&self) -> bool {
        false
    }

    /// [`Port::NEVER`] if it has no timer.
    fn next_deadline(&self) -> Instant;

    #[inline(always)]
    fn has_timers_due(&self, now: Instant) -> bool {
        self.next_deadline() <= now
    }

    fn run_timers(&mut self, now: Instant);

    /// Whether [`transmit`](Self::transmit) or [`announce`](Self::announce) has anything to do.
    fn has_output(&self) -> bool;

    /// Whether its output may wait for the end of a [`Batch`].
    #[inline(always)]
    fn is_batched(&self) -> bool {
        false
    }

    /// Commits frames to the ring, which the lane then flushes.
    fn transmit(&mut self, port: &mut Port);

    /// [`transmit`](Self::transmit), and then a flush of the ring.
    #[inline(always)]
    fn transmit_and_flush(&mut self, port: &mut Port) {
        self.transmit(port);
        port.ring.flush();
    }

    /// Tells watches and waiting threads what has happened.
    fn announce(&mut self, port: &mut Port);

    /// A thread is about to wait, so nothing should be held back for its reply.
    fn before_wait(&mut self, now: Instant);

    /// As [`Watched::examine`](crate::readiness::Watched::examine).
    fn examine(&mut self, is_listener: bool, key: u32) -> Option<(&mut Watches, u32)>;
}

/// Offered a frame and whether its checksum is verified, it takes the payload for the program and
/// counts it, or declines.
pub trait Reader<P>: FnOnce(&mut P, Instant, (&[u8], &mut bool)) -> Option<usize> {}

impl<P, F: FnOnce(&mut P, Instant, (&[u8], &mut bool)) -> Option<usize>> Reader<P> for F {}

/// What the protocols of a lane share.
pub struct Port {
    pub ring: Box<dyn Ring>,
    /// The time when the lane was last polled.
    pub now: Instant,
    pub waiting: Waiting,
    pub batch: Batch,
    /// Set while a capture runs.
    pub tap: Option<Box<Tap>>,
    /// Frames are captured or stamped. One test keeps both out of the fast path.
    pub is_observed: bool,
    pub(super) stamping: Stamping,
    /// A committed frame is to leave once the lane is unlocked.
    pub(super) sends_unlocked: bool,
}

impl Port {
    pub const NEVER: Instant = Instant::from_nanos(u64::MAX);

    /// Sends and announces a protocol's output now, rather than when the lane is unlocked.
    #[inline(never)]
    pub fn flush<P: Protocol + ?Sized>(&mut self, protocol: &mut P) {
        protocol.transmit_and_flush(self);
        protocol.announce(self);
    }

    /// Commits a lone frame on a [shared](super::Guard::is_shared) lane. Its system call takes
    /// microseconds, and whoever it wakes may take the caller's core, so the lane is unlocked first.
    #[inline(never)]
    pub fn send_unlocked(&mut self, frame: Outgoing) {
        self.ring.commit(frame);
        self.sends_unlocked = true;
    }

    /// Makes frames of the output that a [`Batch`] may be holding, so that what the caller does next
    /// cannot withhold or discard it. The frames still leave with the batch.
    #[inline(always)]
    pub fn commit_batch<P: Protocol>(&mut self, protocol: &mut P) {
        #[inline(never)]
        fn commit<P: Protocol>(port: &mut Port, protocol: &mut P) {
            protocol.transmit(port);
        }
        if self.batch.is_open() {
            commit(self, protocol);
        }
    }
}

/// For those who lock a lane only for its ring.
impl Protocol for () {
    fn receive(&mut self, _: Instant, _: Received) -> bool {
        false
    }

    fn next_deadline(&self) -> Instant {
        Port::NEVER
    }

    fn run_timers(&mut self, _: Instant) {}

    fn has_output(&self) -> bool {
        false
    }

    fn transmit(&mut self, _: &mut Port) {}

    fn announce(&mut self, _: &mut Port) {}

    fn before_wait(&mut self, _: Instant) {}

    fn examine(&mut self, _: bool, _: u32) -> Option<(&mut Watches, u32)> {
        None
    }
}
