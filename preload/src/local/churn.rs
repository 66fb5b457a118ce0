//! Following a connection costs a few microseconds, which a stream of short ones never repays. While
//! a process is in such a stream, and none of its connections gets busy, it follows only a sample.

use std::time::Duration;

use crate::sys::Instant;

/// A pause begins when this many connections have ended early within `WINDOW`.
const SAMPLE: u32 = 512;
const WINDOW: Duration = Duration::from_millis(250);
/// It ends after this long, or when no connection has come for `LULL`.
const PAUSE: Duration = Duration::from_secs(2);
const LULL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Churn {
    short: u32,
    first_short: Instant,
    last_arrival: Instant,
    paused_until: Instant,
}

impl Churn {
    /// Whether to follow a new connection.
    pub fn admits(&mut self, now: Instant) -> bool {
        if now >= std::mem::replace(&mut self.last_arrival, now) + LULL {
            self.paused_until = Instant::default();
        }
        now >= self.paused_until
    }

    /// A connection has been closed before it was busy.
    pub fn note_short(&mut self) {
        if self.short == 0 || self.last_arrival >= self.first_short + WINDOW {
            (self.short, self.first_short) = (0, self.last_arrival);
        }
        self.short += 1;
        if self.short == SAMPLE {
            (self.short, self.paused_until) = (0, self.last_arrival + PAUSE);
        }
    }

    pub fn note_busy(&mut self) {
        (self.short, self.paused_until) = (0, Instant::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 20,000 connections are followed, if they come so many microseconds apart.
    fn followed(churn: &mut Churn, gap: u64, end: impl Fn(&mut Churn, u64)) -> usize {
        let is_followed = |&nth: &u64| {
            let now = churn.last_arrival + Duration::from_micros(gap);
            churn.admits(now).then(|| end(churn, nth)).is_some()
        };
        (0..20_000).filter(is_followed).count()
    }

    #[test]
    fn a_quick_stream_of_short_connections_is_sampled_until_a_lull() {
        let mut churn = Churn::default();
        assert_eq!(followed(&mut churn, 150, |it, _| it.note_short()), 1024);
        assert!(churn.admits(churn.last_arrival + LULL));
    }

    #[test]
    fn all_are_followed_if_they_are_few_or_stay_open_or_some_get_busy() {
        let mixed = |churn: &mut Churn, nth| match nth % 500 {
            0 => churn.note_busy(),
            _ => churn.note_short(),
        };
        let new = Churn::default;
        assert_eq!(followed(&mut new(), 1000, |it, _| it.note_short()), 20_000);
        assert_eq!(followed(&mut new(), 50, |_, _| ()), 20_000);
        assert_eq!(followed(&mut new(), 50, mixed), 20_000);
    }
}
