//! How the service thread polls a lane while the program does not.
//!
//! It must not get in a busy program's way, so it does not sleep on a ring that the program polls.
//! It looks at the lane's heartbeat once a tick instead, and stops ticking when all is quiet.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use warmwire_host::settings::Spin;

use super::{Lane, TICK};
use crate::readiness::{KernelFds, Source};
use crate::sys::settings::settings;
use crate::sys::{self, Instant, kernel};

/// How long after the program's last poll the ticking stops.
const QUIET: Duration = Duration::from_millis(10);
/// How long the service thread sleeps on a ring after it found a frame there.
const FOLLOW: Duration = Duration::from_millis(10);

/// What the service thread remembers of a lane.
pub struct IdlePoller {
    pub lane: &'static Lane,
    heartbeat: u32,
    /// The program's waits that had ended, or slept, by the last look.
    waits: u64,
    program_polled_at: Instant,
    /// The lane's count of batches, if the program has not polled since.
    batches: Option<u32>,
    follows_until: Instant,
    /// Where the ring's descriptors are in the service thread's list.
    armed: Range<usize>,
}

impl IdlePoller {
    pub fn new(lane: &'static Lane) -> Self {
        Self {
            lane,
            heartbeat: lane.heartbeat(),
            waits: 0,
            program_polled_at: sys::now(),
            batches: None,
            follows_until: Instant::default(),
            armed: 0..0,
        }
    }

    /// Does the lane's work unless the program does. Gives the longest that the caller may sleep.
    pub fn before_sleep(&mut self, fds: &mut KernelFds) -> Duration {
        self.armed = 0..0;
        let (heartbeat, tick) = (self.lane.heartbeat(), &self.lane.tick);
        let has_polled = std::mem::replace(&mut self.heartbeat, heartbeat) != heartbeat;
        if has_polled {
            (self.program_polled_at, self.batches) = (sys::now(), None);
            // A wake-up for another cause must not put the tick off.
            if let Some(timer) = tick.running(self.program_polled_at)
                && !self.lane.needs_service()
            {
                fds.push(kernel::readable(timer));
                return Duration::MAX;
            }
        }
        let has_stopped_waiting = tick.stop(sys::now());
        if has_polled && !has_stopped_waiting {
            return self.await_tick(fds);
        }
        // Its holder has most likely lost its core, and waiting would only take more from it.
        if self.lane.state.is_held() {
            return TICK;
        }
        let mut guard = self.lane.ring().lock_for_service();
        let state = guard.state();
        state.is_unattended = false;
        let now = state.port.now;
        if (self.batches.replace(state.batches)).is_some_and(|before| before != state.batches) {
            self.follows_until = now + FOLLOW;
        }
        // Waking us would cost a latency-bound program its first exchange after a pause.
        let may_stop = settings().spin != Spin::Forever || self.lane.is_closed();
        let needs_ticks = || self.lane.needs_ticks.load(Relaxed) || self.lane.growth.is_due();
        let stops = may_stop && now > self.program_polled_at + QUIET && !needs_ticks();
        if state.port.waiting.pollers.is_empty() && (stops || now < self.follows_until) {
            let start = fds.len();
            state.arm(fds);
            self.armed = start..fds.len();
        }
        let timeout = state.unannounced().or_else(|| state.time_to_next_timer());
        let timeout = timeout.unwrap_or(Duration::MAX);
        if !stops || needs_ticks() {
            return timeout.min(TICK);
        }
        guard.leave_unattended();
        timeout
    }

    /// Lets a program that keeps waiting put the next tick off.
    fn await_tick(&mut self, fds: &mut KernelFds) -> Duration {
        let (lane, counts) = (self.lane, &self.lane.waits);
        let waits = counts.spin_hits.load(Relaxed) + counts.sleeps.load(Relaxed);
        let keeps_waiting = waits > std::mem::replace(&mut self.waits, waits) + 1;
        if keeps_waiting
            && !lane.needs_service()
            && let Some(timer) = lane.tick.start(self.program_polled_at)
        {
            fds.push(kernel::readable(timer));
            return Duration::MAX;
        }
        TICK
    }

    pub fn after_sleep(&self, fds: &KernelFds) {
        let events = (fds[self.armed.clone()].iter()).fold(0, |events, fd| events | fd.revents);
        // The frames are left to the next look, since the program may be back by now.
        if events != 0 && self.lane.must_acknowledge(events) {
            self.lane.ring().lock_for_service().state().acknowledge();
        }
    }
}
