//! The receive window: what to offer (RFC 9293, 3.8.6.2.2), and growing it with the path.

use branches::{likely, unlikely};

use super::{Connection, Due, Settings};
use crate::shared::Shared;

use crate::{Defaults, Instant, State};

/// The middle value of Linux's `tcp_rmem`.
const INITIAL_BUFFER: usize = 128 << 10;
/// Half of Linux's `SOCK_MIN_RCVBUF`.
const LEAST_BUFFER: usize = 1152;
/// The shortest and, while the round trip is unknown, the assumed period of tuning.
const LEAST_PERIOD: u32 = 100;
const ASSUMED_PERIOD: u32 = 100_000;

/// Dynamic right-sizing: the buffer follows what the program reads in a round trip.
#[derive(Default)]
pub struct Tuning {
    period_ends: Instant,
    read: u32,
    /// The most that was read in one period.
    best: u32,
    /// The round trip by echoed timestamps, since a pure receiver has no other samples.
    rtt: u32,
    last_echo: u32,
}

/// Linux keeps half of `SO_RCVBUF` for its own overhead.
fn fixed_buffer(defaults: &Defaults, options: &Settings) -> Option<usize> {
    let bytes = (options.receive_buffer()? / 2).max(LEAST_BUFFER);
    Some(bytes.min(defaults.max_receive_buffer))
}

fn clamp(options: &Settings) -> u32 {
    options.extra.window_clamp.map_or(u32::MAX, u32::from)
}

fn largest_window(defaults: &Defaults, options: &Settings) -> usize {
    let bytes = fixed_buffer(defaults, options).unwrap_or(defaults.max_receive_buffer);
    bytes.min(clamp(options) as usize)
}

pub fn initial_window(defaults: &Defaults, options: &Settings) -> u16 {
    largest_window(defaults, options).min(0xffff) as u16
}

pub fn receive_scale(defaults: &Defaults, options: &Settings) -> u8 {
    let bytes = largest_window(defaults, options);
    bytes.ilog2().saturating_sub(15).min(14) as u8
}

impl Connection {
    pub(super) fn size_receive_buffer(&mut self, shared: &Shared) {
        let low_water = 2 * self.options.receive_low_water as usize;
        let tuned = (self.rx.limit as usize).max(INITIAL_BUFFER).max(low_water);
        let bytes = fixed_buffer(&shared.defaults, &self.options).unwrap_or(tuned);
        let scale = self.extensions.scale.receive;
        let bytes = bytes
            .max(1 << scale)
            .min(shared.defaults.max_receive_buffer);
        self.rx.limit = bytes as u32;
        self.rx.largest_field = (clamp(&self.options) >> scale).clamp(1, 0xffff) as u16;
    }

    /// The window that the buffer has room for, with silly-window avoidance.
    #[inline(always)]
    pub(super) fn free_window(&self) -> u32 {
        let (rx, scale) = (&self.rx, self.extensions.scale.receive);
        let free = rx.limit.saturating_sub(rx.unread);
        if unlikely(free < rx.mss) {
            return self.small_window(free);
        }
        (free >> scale).min(rx.largest_field.into()) << scale
    }

    #[inline(always)]
    fn small_window(&self, free: u32) -> u32 {
        let scale = self.extensions.scale.receive;
        if free < self.rx.limit / 2 {
            0
        } else {
            (free >> scale).min(self.rx.largest_field.into()) << scale
        }
    }

    /// What the peer believes that it may still send.
    #[inline(always)]
    pub(super) fn remaining_window(&self) -> u32 {
        (self.rx.offered).saturating_sub(self.rx.next - self.rx.acknowledged)
    }

    /// The window field of a segment that is being sent.
    #[inline(always)]
    pub(super) fn advertise(&mut self, shared: &Shared) -> u16 {
        let scale = self.extensions.scale.receive;
        let mut window = self.free_window();
        if likely(self.rx.next + window >= self.rx.edge) {
            self.rx.edge = self.rx.next + window;
        } else {
            window = self.round_window(shared, self.rx.edge - self.rx.next);
        }
        (self.rx.acknowledged, self.rx.offered) = (self.rx.next, window);
        (window >> scale) as u16
    }

    /// A scaled window cannot always express the right edge that was offered before, so it is
    /// rounded up. Small segments could then move the edge on without end, so past a bound it is
    /// rounded down, and data up to the old edge is still accepted (RFC 7323, 2.4).
    #[inline(always)]
    fn round_window(&mut self, shared: &Shared, promised: u32) -> u32 {
        let (rx, scale) = (&mut self.rx, self.extensions.scale.receive);
        let up = promised.next_multiple_of(1 << scale).min(0xffff << scale);
        let bound = (2 * rx.limit).min(shared.defaults.max_receive_buffer as u32);
        if rx.unread + up > bound {
            return promised.min(up) >> scale << scale;
        }
        rx.edge = rx.edge.max(rx.next + up);
        up
    }

    /// Tells the peer of new room once that doubles its window, as Linux does.
    #[inline(always)]
    pub(super) fn update_window(&mut self, shared: &mut Shared) {
        let doubled = 2 * self.remaining_window();
        // A SYN cannot offer more, and a first request should not cost an ACK for that.
        let largest = if self.rx.offered == 0xffff {
            0xffff
        } else {
            self.rx.limit
        };
        if doubled <= largest
            && self.free_window() >= doubled.max(1)
            && matches!(
                self.state,
                State::Established | State::FinWait1 | State::FinWait2
            )
        {
            self.owe(shared, Due::ACK);
        }
    }

    #[inline(never)]
    pub(super) fn on_large_segment(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        len: u32,
        echo: u32,
    ) {
        self.schedule_trim(shared, now);
        // A merged frame is longer than any of its segments.
        self.rx.mss = len.min(self.largest_incoming());

        if std::mem::replace(&mut self.rx.tuning.last_echo, echo) != echo
            && let Some(sample) = self.rtt_since(now, echo)
        {
            // The clock is coarse and the peer may have paused, so trust low samples more.
            let (rtt, sample) = (&mut self.rx.tuning.rtt, sample - 1000);
            *rtt = sample.min(*rtt + sample / 8);
        }
    }

    #[inline(always)]
    pub(super) fn tune_receive_buffer(&mut self, shared: &Shared, now: Instant, read: u32) {
        self.rx.tuning.read = self.rx.tuning.read.saturating_add(read);
        if unlikely(now >= self.rx.tuning.period_ends) {
            self.end_tuning_period(shared, now);
        }
    }

    #[inline(never)]
    fn end_tuning_period(&mut self, shared: &Shared, now: Instant) {
        let (limit, tuning) = (&mut self.rx.limit, &mut self.rx.tuning);
        let period = match self.rtt.smoothed().max(tuning.rtt) {
            0 => ASSUMED_PERIOD,
            rtt => rtt.max(LEAST_PERIOD),
        };
        tuning.period_ends = now.plus_micros(period);
        // What is still unread shows that the program, not the window, is the limit.
        let read = std::mem::take(&mut tuning.read).saturating_sub(self.rx.unread);
        if read > tuning.best && self.options.receive_buffer().is_none() {
            // Twice the rate, for loss recovery; and as much again if the sender is in slow start.
            let growth = (read - tuning.best).min(read / 2);
            let wanted = 2 * read as usize + 4 * growth as usize;
            *limit = (*limit).max(wanted.min(shared.defaults.max_receive_buffer) as u32);
            tuning.best = read;
        }
    }
}
