//! CUBIC (RFC 9438), in integers: the host program owns the floating-point environment.

use super::{Controller, Progress};
use crate::Instant;

/// 1 / C, for times in milliseconds: C is 0.4 segments per second cubed.
const MILLIS_CUBED_PER_SEGMENT: i64 = 2_500_000_000;
/// A pause in ACKs beyond this and four round trips is idleness, not part of the curve (5.8).
const IDLE_MICROS: u32 = 100_000;

#[derive(Default)]
pub struct Cubic {
    /// W_max.
    peak: u32,
    /// cwnd_prior.
    prior: u32,
    /// W_est, or zero before the epoch has begun.
    reno_window: u32,
    reno_credit: u32,
    /// K, in milliseconds.
    time_to_peak: u32,
    epoch: Instant,
    last_ack: Instant,
}

impl Cubic {
    fn begin_epoch(&mut self, window: u32, now: Instant) {
        self.peak = self.peak.max(window);
        let deficit = u64::from(self.peak - window);
        self.time_to_peak = cube_root(deficit * MILLIS_CUBED_PER_SEGMENT as u64);
        (self.reno_window, self.reno_credit) = (window, 0);
        (self.epoch, self.last_ack) = (now, now);
    }

    /// 4.3: alpha is 3(1 - beta)/(1 + beta) = 9/17 until the old window is regained, then 1.
    fn follow_reno(&mut self, window: u32, delivered: u32) {
        let regained = self.reno_window >= self.prior;
        let cost = if regained { window } else { window * 17 / 9 };
        self.reno_credit += delivered;
        self.reno_window = self.reno_window.saturating_add(self.reno_credit / cost);
        self.reno_credit %= cost;
    }
}

impl Controller for Cubic {
    fn cost_of_growth(&mut self, window: u32, progress: &Progress) -> u32 {
        let now = progress.now;
        if self.reno_window == 0 {
            self.begin_epoch(window, now);
        }
        let pause = now.micros_since(std::mem::replace(&mut self.last_ack, now));
        if pause > IDLE_MICROS.max(progress.min_rtt.saturating_mul(4)) {
            self.epoch = self.epoch.plus_micros(pause);
        }
        self.follow_reno(window, progress.delivered);

        // 4.2: aim for the curve's value one round trip from now.
        let millis = (i64::from(now.micros_since(self.epoch)) + i64::from(progress.min_rtt)) / 1000;
        let from_peak = (millis - i64::from(self.time_to_peak)).clamp(-1 << 20, 1 << 20);
        let curve = i64::from(self.peak) + from_peak.pow(3) / MILLIS_CUBED_PER_SEGMENT;
        match curve.max(self.reno_window.into()) - i64::from(window) {
            ..=0 => window * 100,
            // At most half as much again in a round trip.
            gap => (i64::from(window) / gap).max(2) as u32,
        }
    }

    fn reduce(&mut self, window: u32) -> u32 {
        // 4.7, fast convergence: after a peak below the last one, leave bandwidth to new flows.
        self.peak = if window < self.peak {
            window * 17 / 20
        } else {
            window
        };
        self.prior = window;
        self.reno_window = 0;
        window * 7 / 10
    }

    fn forget(&mut self) {
        (self.peak, self.reno_window) = (0, 0);
    }
}

fn cube_root(value: u64) -> u32 {
    (0..21).rev().fold(0, |root: u32, bit| {
        let tried = root | 1 << bit;
        if u64::from(tried).pow(3) <= value {
            tried
        } else {
            root
        }
    })
}
