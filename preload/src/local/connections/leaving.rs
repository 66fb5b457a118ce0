//! The ways out of shared memory: a close, a hand-off, a peer that leaves, the firewall, and the ticks.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL};

use crate::descriptors::{Entry, Reason, totals};
use crate::local::connection::{Connection, Departure};
use crate::local::{TICK, stand_in};
use crate::readiness::Watches;
use crate::sys::kernel::{self, Descriptor};
use crate::sys::sync::Arc;
use crate::sys::{self, Instant};

use super::Connections;

/// The longest that a call waits for peers to give back what their rings hold. One that is stopped
/// does so when it goes on.
const PATIENCE: Duration = Duration::from_millis(500);
/// While connections are in use, the firewall is looked at this often. Nothing announces its signs to a
/// process that may not read it, and a timer would wake an idle pair.
const FIREWALL_PERIOD: Duration = Duration::from_millis(250);
/// A program that never waits reads the clock for that once in this many calls.
const CALLS_PER_CLOCK: u64 = 64;

impl Connections {
    /// Takes a connection out. Its watches are then in no set.
    fn remove(&mut self, key: u32) -> Connection {
        let mut connection = self.all.0.remove(key as usize);
        if connection.is_active {
            self.active.retain(|&active| active != key);
        }
        connection.unmark();
        // The channel's own members go when it is closed, unless a child still has a copy.
        let forget =
            |set: &Descriptor, fd| kernel::epoll_control(set.as_raw_fd(), EPOLL_CTL_DEL, fd, 0, 0);
        let _ = forget(&self.events, connection.channel.as_raw_fd());
        let _ = forget(&self.departures, connection.channel.as_raw_fd());
        connection.followed.with_fd(|fd| forget(&self.events, fd));
        connection.followed.watches.stop(&mut self.waiting);
        (self.waiting.wakeups).take_from(&mut connection.waiters);
        connection
    }

    /// Gives a connection back to the kernel.
    #[cold]
    pub(super) fn release(&mut self, key: u32) {
        let connection = self.remove(key);
        let has_paid = self.local.note_stay(connection.calls);
        let departure = (connection.departure).unwrap_or(Departure::for_good(Reason::Local));
        let (mut followed, reason) = (connection.followed, departure.reason);
        totals::handed_off(reason);
        followed.watches.mirror(EPOLL_CTL_ADD, &followed.file);
        self.retire_sets(&followed.watches);
        if departure.is_for_good {
            return followed.leave_to_kernel(reason);
        }
        followed.note_return(self.local, reason, has_paid);
        let file = Arc::clone(&followed.file);
        let mut slot = connection.slot.lock();
        *slot = Some(followed);
        file.publish(Entry::Open);
    }

    /// Comes before the kernel's socket is closed. What that could not take stays in the peer's
    /// mapping, as after a kill.
    pub fn close(&mut self, key: u32) {
        let mut connection = self.remove(key);
        connection.close(self.events.as_raw_fd());
        self.local.note_stay(connection.calls);
        self.retire_sets(&connection.followed.watches);
        (connection.followed.file).publish(Entry::Kernel(Reason::Local));
    }

    /// Lets the sets that have no other watch here go back to the kernel's own `epoll_wait`.
    fn retire_sets(&mut self, watches: &Watches) {
        for watch in watches.iter() {
            (self.waiting.ready).retire_if_unused(&watch.set, &mut self.waiting.wakeups);
        }
    }

    /// Starts to move a connection back to the kernel.
    pub fn depart(&mut self, key: u32, departure: Departure) {
        self.get(key).depart(departure);
        self.announce(key, 0);
    }

    /// Moves connections back to the kernel, and waits until that has their unread bytes. False if
    /// one has to stay.
    #[cold]
    pub fn hand_off(&mut self, keys: &[u32], departure: Departure) -> bool {
        keys.iter().for_each(|&key| self.depart(key, departure));
        let deadline = sys::now() + PATIENCE;
        let mut left = keys.to_vec();
        loop {
            // The peer may be this very process, or be waiting for us in the same way.
            self.ask_kernel(sys::now());
            left.retain(|&key| self.contains(key) && !self.try_release(key));
            if left.is_empty() || sys::now() >= deadline {
                break;
            }
            let mut fds = [kernel::readable(self.events.as_raw_fd())];
            let _ = kernel::poll(&mut fds, Some(Duration::from_millis(1)));
        }
        left.retain(|&key| {
            let connection = self.get(key);
            let must_stay = !connection.writer.is_done() || connection.is_stranded();
            if !must_stay {
                tracing::warn!(
                    "a peer on this host does not answer; its last bytes come when it goes on, and are lost if it is killed first"
                );
                self.release(key);
            }
            must_stay
        });
        left.is_empty()
    }

    fn try_release(&mut self, key: u32) -> bool {
        let connection = self.get(key);
        // The kernel cannot be given it back.
        connection.owes_reset = false;
        if connection.is_stranded() {
            let (events, connection) = (&self.events, &mut self.all.0[key as usize]);
            if !stand_in::replace(connection, events.as_raw_fd()) {
                return false;
            }
        } else if !connection.is_over() {
            return false;
        }
        self.release(key);
        true
    }

    /// Serves the peers that have left or died, while the program may be making no call.
    pub fn serve_departures(&mut self) {
        self.take_events(self.departures.as_raw_fd());
    }

    /// Sends the connections that a rule could now act on back to the kernel.
    pub fn review_firewall(&mut self) {
        for key in self.keys_where(|_| true) {
            if let Some(flow) = self.get(key).followed.flow
                && let Err(reason) = self.local.policy.judge(&flow)
            {
                self.depart(key, Departure::for_good(reason));
            }
        }
    }

    /// Counts a send or receive. Any connection may be gone afterwards.
    #[inline(always)]
    pub fn count_transfer(&mut self) {
        self.transfers += 1;
        if self.transfers.is_multiple_of(CALLS_PER_CLOCK) {
            self.watch_firewall(sys::now());
        }
    }

    #[inline(never)]
    pub(super) fn watch_firewall(&mut self, now: Instant) {
        let (transfers, time) = self.at_firewall_look;
        if self.transfers != transfers && now >= time + FIREWALL_PERIOD {
            self.at_firewall_look = (self.transfers, now);
            if self.local.policy.refresh_firewall() {
                self.review_firewall();
            }
        }
    }

    /// True if another tick is needed.
    pub fn tick(&mut self) -> bool {
        for key in self.keys_where(|it| it.needs_ticks() || it.departure.is_some()) {
            self.get(key).tick();
            self.announce(key, 0);
        }
        self.all.0.iter().any(|(_, it)| it.needs_ticks())
    }

    /// Does the ticks of a process that has no thread for them. Gives the time until the next.
    pub fn tick_in_passing(&mut self) -> Option<Duration> {
        if !self.local.needs_ticks() || self.local.has_thread.load(Relaxed) {
            return None;
        }
        let now = sys::now();
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.local.needs_ticks.store(self.tick(), Relaxed);
        }
        Some(self.next_tick.saturating_duration_since(now))
    }
}
