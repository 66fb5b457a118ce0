//! Congestion control. Windows count segments, as Linux's do.

mod cubic;
mod hystart;
mod prr;
mod reno;

use cubic::Cubic;
use hystart::HyStart;
pub use prr::Prr;
use reno::Reno;

use crate::lazy::Lazy;
use crate::sequence::Seq;
use crate::{Congestion, Instant};

/// RFC 6928.
pub const INITIAL_WINDOW: u32 = 10;
const NO_THRESHOLD: u32 = 0x7fff_ffff;
/// Keeps the arithmetic in range; a gigabyte of full segments is fewer.
const MAX_WINDOW: u32 = 1 << 20;

/// What an ACK tells a controller.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub now: Instant,
    /// Segments newly delivered.
    pub delivered: u32,
    pub ack: Seq,
    pub send_next: Seq,
    /// In microseconds.
    pub sample: Option<u32>,
    pub min_rtt: u32,
}

/// What distinguishes one algorithm from another.
trait Controller {
    /// Congestion avoidance: how many segments must be delivered for `window` to grow by one.
    fn cost_of_growth(&mut self, window: u32, progress: &Progress) -> u32;

    /// The slow-start threshold after a congestion event.
    fn reduce(&mut self, window: u32) -> u32;

    /// What was learnt about the path no longer holds.
    fn forget(&mut self);
}

/// What only a connection that uses its window needs.
#[derive(Default)]
struct Growth {
    /// The most segments in flight up to `Window::used_at`, if they did not fill the window.
    peak: Option<u32>,
    hystart: HyStart,
    cubic: Cubic,
    reno: Reno,
}

pub struct Window {
    pub size: u32,
    pub threshold: u32,
    /// Segments delivered towards the next increase.
    credit: u32,
    /// The window was in use when this was SND.NXT. Only such a window grows (RFC 7661).
    pub used_at: Option<Seq>,
    choice: Congestion,
    growth: Lazy<Growth>,
}

impl Window {
    pub fn new(choice: Congestion) -> Self {
        Self {
            size: INITIAL_WINDOW,
            threshold: NO_THRESHOLD,
            credit: 0,
            used_at: None,
            choice,
            growth: Lazy::default(),
        }
    }

    pub fn switch(&mut self, choice: Congestion) {
        self.choice = choice;
        self.shrink();
    }

    pub fn has_grown(&self) -> bool {
        self.growth.get().is_some()
    }

    /// Forgets the curve, which means little after a long silence.
    pub fn shrink(&mut self) {
        self.growth = Lazy::default();
    }

    fn controller(&mut self) -> &mut dyn Controller {
        let growth = self.growth.make();
        match self.choice {
            Congestion::Cubic => &mut growth.cubic,
            Congestion::Reno => &mut growth.reno,
        }
    }

    /// The window has stopped the sender at `send_next`.
    #[inline(always)]
    pub fn note_full(&mut self, send_next: Seq) {
        self.used_at = Some(send_next);
        if let Some(growth) = self.growth.get_mut() {
            growth.peak = None;
        }
    }

    /// The window has room beside the `outstanding` segments. As in Linux, slow start still takes
    /// it to twice their number.
    #[inline(always)]
    pub fn note_use(&mut self, send_next: Seq, outstanding: u32) {
        if self.size < self.threshold.min(2 * outstanding) {
            let growth = self.growth.make();
            if self.used_at.is_none() || growth.peak.is_some_and(|peak| peak < outstanding) {
                (self.used_at, growth.peak) = (Some(send_next), Some(outstanding));
            }
        }
    }

    /// Slow start and congestion avoidance (RFC 5681, 3.1).
    pub fn grow(&mut self, progress: &Progress) {
        let Some(used_at) = self.used_at else { return };
        if progress.ack >= used_at {
            self.used_at = None;
        }
        let peak = self.growth.make().peak;
        if peak.is_some_and(|peak| self.size >= self.threshold.min(2 * peak)) {
            return;
        }
        let mut delivered = progress.delivered;
        if self.threshold == NO_THRESHOLD && self.choice == Congestion::Cubic {
            match self.growth.make().hystart.cost_of_growth(progress) {
                Some(cost) => return self.grow_by_credit(delivered, cost),
                None => self.threshold = self.size,
            }
        }
        if self.size < self.threshold {
            let growth = delivered.min(self.threshold - self.size);
            self.size = (self.size + growth).min(MAX_WINDOW);
            delivered -= growth;
        }
        if delivered > 0 {
            let size = self.size;
            let cost = self.controller().cost_of_growth(size, progress);
            self.grow_by_credit(delivered, cost);
        }
    }

    fn grow_by_credit(&mut self, delivered: u32, cost: u32) {
        // Cap the count carried over from when growth was slow, or the window would jump when
        // `cost`, the segments to deliver for one of growth, falls.
        self.credit = self.credit.min(cost) + delivered;
        self.size = (self.size + self.credit / cost).min(MAX_WINDOW);
        self.credit %= cost;
    }

    /// Sets the threshold for a congestion event. The caller brings the window down to it.
    pub fn reduce(&mut self) {
        let size = self.size;
        self.threshold = self.controller().reduce(size).max(2);
        self.credit = 0;
    }

    /// After a timeout (RFC 5681, 3.1).
    pub fn collapse(&mut self) {
        self.size = 1;
        self.credit = 0;
        self.controller().forget();
    }

    /// Halves the window for each timeout's worth of silence (RFC 2861).
    pub fn restart(&mut self, timeouts: u32) {
        if self.size > INITIAL_WINDOW {
            self.threshold = self.threshold.max(self.size / 4 * 3);
            self.size = (self.size >> timeouts.min(31)).max(INITIAL_WINDOW);
            self.growth.make().hystart = HyStart::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Delivers a full window in each of `rtts` (in milliseconds), and returns the window after each.
    fn run(window: &mut Window, rtts: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let (mut now, mut ack) = (Instant::default(), Seq(0));
        let round = |rtt: u32| {
            now = now.plus_micros(rtt * 1000);
            for _ in 0..window.size {
                ack += 1;
                let send_next = ack + window.size;
                window.note_full(send_next);
                window.grow(&Progress {
                    now,
                    delivered: 1,
                    ack,
                    send_next,
                    sample: Some(rtt * 1000),
                    min_rtt: rtt * 1000,
                });
            }
            window.size
        };
        rtts.into_iter().map(round).collect()
    }

    fn after_loss(choice: Congestion, size: u32) -> Window {
        let mut window = Window {
            size,
            ..Window::new(choice)
        };
        window.reduce();
        window.size = window.threshold;
        window
    }

    #[test]
    fn reno_halves_and_adds_one_a_round() {
        assert_eq!(
            run(&mut after_loss(Congestion::Reno, 100), [100; 3]),
            [51, 52, 53]
        );
    }

    #[test]
    fn cubic_regains_its_peak_at_the_time_that_the_rfc_gives() {
        // K is the cube root of 300 / 0.4: 9.1 s.
        let sizes = run(&mut after_loss(Congestion::Cubic, 1000), [100; 150]);
        assert!((950..970).contains(&sizes[45]), "{sizes:?}");
        assert!((995..=1001).contains(&sizes[90]), "{sizes:?}");
        assert!((1070..1095).contains(&sizes[149]), "{sizes:?}");
    }

    #[test]
    fn cubic_keeps_up_with_reno_on_a_short_path() {
        let sizes = run(&mut after_loss(Congestion::Cubic, 100), [1; 40]);
        assert!((88..=92).contains(&sizes[39]), "{sizes:?}");
    }

    #[test]
    fn slow_start_doubles_until_the_delay_rises() {
        let mut window = Window::new(Congestion::Cubic);
        let sizes = run(&mut window, [50, 50, 50].into_iter().chain([70; 10]));
        assert_eq!(sizes[..3], [20, 40, 80]);
        assert!(window.threshold < 1000, "{sizes:?}");
    }
}
