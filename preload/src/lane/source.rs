//! A lane as something to wait on.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use warmwire_host::settings::Profile;

use super::Lane;
use crate::readiness::{Collected, EpollSet, KernelFds, Role, Source, WaitCounts, Waiting};
use crate::sys::Instant;
use crate::sys::settings::settings;

impl Source for Lane {
    fn poll(&self) -> Option<Instant> {
        let now = (!self.is_contended()).then(|| self.ring().lock().port().now)?;
        self.postpone_tick(now);
        Some(now)
    }

    fn start_waiting(&self) -> (Role, bool, Instant) {
        let mut guard = self.ring().lock();
        guard.state().before_wait();
        let port = guard.port();
        let pollers = &mut port.waiting.pollers;
        let (role, is_crowded, now) = (pollers.join(), pollers.is_crowded(port.now), port.now);
        drop(guard);
        self.postpone_tick(now);
        (role, is_crowded, now)
    }

    fn with_waiting(&self, action: &mut dyn FnMut(&mut Waiting)) {
        action(&mut self.ring().lock_only().port().waiting);
    }

    fn arm(&self, fds: &mut KernelFds) -> Option<Duration> {
        let mut guard = self.ring().lock_only();
        guard.state().arm(fds);
        guard.state().unannounced()
    }

    fn acknowledge(&self, events: i16) {
        let mut guard = self.ring().lock();
        if self.must_acknowledge(events) {
            guard.state().acknowledge();
        }
    }

    /// A packet socket has nothing to clear but its errors.
    fn must_acknowledge(&self, events: i16) -> bool {
        events != libc::POLLIN || self.capabilities.steals
    }

    fn collect(&self, set: &EpollSet, collected: &mut Collected) {
        let mut guard = self.ring().lock_only();
        guard.state().end_turn(&mut ());
        let mut guard = guard.polled();
        let state = guard.state();
        (state.port.waiting.ready).collect(set, &mut state.protocols, collected);
        // Once offloading has ended, there may be no service thread to send what a turn holds.
        if collected.filled > 1 && settings().profile != Profile::Latency && self.host.is_open() {
            state.begin_turn(collected.filled);
        }
    }

    fn expose(&self, set: &EpollSet) {
        let mut guard = self.ring().lock();
        let state = guard.state();
        state.port.waiting.ready.expose(set, &mut state.protocols);
    }

    fn heartbeat(&self) -> u32 {
        self.heartbeat.load(Relaxed)
    }

    fn counts(&self) -> &WaitCounts {
        &self.waits
    }
}
