//! Round-trip time and the retransmission timeout (RFC 6298), in microseconds.

use branches::likely;

use crate::Instant;

const INITIAL_RTO: u32 = 1_000_000;
/// Linux's floor, which as there applies to the variance term, to leave room for a delayed ACK.
pub const MIN_RTO: u32 = 200_000;
pub const MAX_RTO: u32 = 120_000_000;
/// A minimum RTT older than this is replaced, as the path may have changed.
const MIN_LIFETIME: u32 = 300_000_000;

/// No timer is short enough to need samples more often than this.
const SAMPLE_INTERVAL: u32 = 100;

pub struct Rtt {
    /// Times eight; zero before the first sample.
    smoothed: u32,
    /// Times four.
    variance: u32,
    min: u32,
    rto: u32,
    min_expires: Instant,
    fresh_until: Instant,
}

impl Default for Rtt {
    fn default() -> Self {
        Self {
            smoothed: 0,
            variance: 0,
            min: 0,
            rto: INITIAL_RTO,
            min_expires: Instant::default(),
            fresh_until: Instant::default(),
        }
    }
}

impl Rtt {
    #[inline(always)]
    pub fn sample(&mut self, now: Instant, micros: u32) {
        let micros = micros.clamp(1, MAX_RTO);
        self.fresh_until = now.plus_micros(SAMPLE_INTERVAL);
        if self.smoothed == 0 {
            (self.smoothed, self.variance) = (micros * 8, micros * 2);
        } else {
            let mean = self.smoothed();
            self.variance = self.variance - self.variance / 4 + mean.abs_diff(micros);
            self.smoothed = self.smoothed - mean + micros;
        }
        if micros < self.min || now >= self.min_expires {
            (self.min, self.min_expires) = (micros, now.plus_micros(MIN_LIFETIME));
        }
        self.rto = (self.smoothed() + self.variance.max(MIN_RTO)).min(MAX_RTO);
    }

    #[inline(always)]
    pub fn is_fresh(&self, now: Instant) -> bool {
        now < self.fresh_until
    }

    /// RFC 6298, 5.7: the handshake timed out and gave no sample.
    pub fn assume_slow_path(&mut self) {
        self.rto = 3 * INITIAL_RTO;
    }

    #[inline]
    pub fn smoothed(&self) -> u32 {
        self.smoothed / 8
    }

    pub fn variance(&self) -> u32 {
        self.variance / 4
    }

    #[inline]
    pub fn min(&self) -> u32 {
        self.min
    }

    #[inline]
    pub fn rto(&self) -> u32 {
        self.rto
    }

    #[inline]
    pub fn backed_off(&self, times: u8) -> u32 {
        if likely(times == 0) {
            return self.rto;
        }
        (u64::from(self.rto) << times.min(16)).min(MAX_RTO.into()) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_follows_rfc_6298() {
        let mut rtt = Rtt::default();
        rtt.sample(Instant::default(), 400_000);
        assert_eq!(rtt.rto(), 1_200_000);
        rtt.sample(Instant::default(), 800_000);
        assert_eq!(
            (rtt.smoothed(), rtt.variance(), rtt.min()),
            (450_000, 250_000, 400_000)
        );
        assert_eq!(
            (rtt.backed_off(1), rtt.backed_off(200)),
            (2_900_000, MAX_RTO)
        );
    }
}
