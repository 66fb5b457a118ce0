//! The congestion window: RFC 5681, RFC 6928, RFC 7661 and CUBIC (RFC 9438).

use warmwire_simulation::script::Script;
use warmwire_stack::Congestion;

/// A sender with endless data, whose peer acknowledges each segment after 100 ms.
struct Rounds {
    acknowledged: u32,
    sent: u32,
}

impl Rounds {
    fn start(s: &mut Script, congestion: Congestion) -> Self {
        (s.options.congestion, s.options.send_buffer) = (congestion, Some(2_000_000));
        s.open();
        let mut rounds = Self {
            acknowledged: 1,
            sent: 1,
        };
        rounds.refill(s);
        rounds
    }

    fn refill(&mut self, s: &mut Script) {
        let _ = s.try_write(900_000, false);
        self.sent = s
            .drain()
            .iter()
            .map(|segment| segment.end())
            .fold(self.sent, u32::max);
    }

    /// Returns the segments in flight afterwards.
    fn round(&mut self, s: &mut Script) -> u32 {
        s.wait(100);
        let end = self.sent;
        while self.acknowledged < end {
            self.acknowledged = end.min(self.acknowledged + 1000);
            s.inject(&format!(". 1 ack {}", self.acknowledged));
            self.refill(s);
        }
        (self.sent - self.acknowledged) / 1000
    }

    /// The first segment of a round is lost and repaired.
    fn lose_one(&mut self, s: &mut Script) {
        s.wait(100);
        let (hole, end) = (self.acknowledged, self.sent);
        for edge in (hole + 2000..=end).step_by(1000) {
            s.inject(&format!(". 1 ack {hole} sack {}:{edge}", hole + 1000));
            self.refill(s);
        }
        self.acknowledged = end;
        self.round(s);
    }
}

scripts! {
    fn slow_start_doubles_a_window_of_ten(s) {
        let mut rounds = Rounds::start(s, Congestion::Cubic);
        assert_eq!(rounds.sent, 10_001);
        assert_eq!([(); 3].map(|()| rounds.round(s)), [20, 40, 80]);
    }

    fn reno_halves_and_then_adds_one_segment_a_round(s) {
        let mut rounds = Rounds::start(s, Congestion::Reno);
        rounds.round(s);
        rounds.round(s);
        rounds.lose_one(s);
        assert_eq!(s.info().slow_start_threshold, 20);
        let windows = [(); 11].map(|()| rounds.round(s));
        assert!((9..=10).contains(&(windows[10] - windows[0])), "{windows:?}");
    }

    /// From 160 segments: K = ∛(160 × 0.3 / 0.4) = 4.9 s, or 49 rounds.
    fn cubic_keeps_seven_tenths_and_levels_off_at_its_old_window(s) {
        let mut rounds = Rounds::start(s, Congestion::Cubic);
        assert_eq!([(); 4].map(|()| rounds.round(s))[3], 160);
        rounds.lose_one(s);
        assert_eq!(s.info().slow_start_threshold, 112);
        let windows = [(); 90].map(|()| rounds.round(s));
        for round in [10, 25, 49, 70, 89] {
            let expected = 160.0 + 0.4 * ((round + 1) as f64 / 10.0 - 4.93).powi(3);
            let error = f64::from(windows[round]) - expected;
            assert!(error.abs() <= 6.0, "{expected} in round {round}: {windows:?}");
        }
    }

    /// Savage's ACK division.
    fn acks_for_single_bytes_do_not_grow_the_window(s) {
        Rounds::start(s, Congestion::Reno);
        for ack in 2..500 {
            s.inject(&format!(". 1 ack {ack}"));
            s.drain();
        }
        assert!(s.info().congestion_window <= 11);
    }

    fn a_window_that_is_not_used_does_not_grow(s) {
        s.open();
        for end in (1001..100_000).step_by(1000) {
            s.write(1000);
            s.drain();
            s.wait(100);
            s.inject(&format!(". 1 ack {end}"));
        }
        assert_eq!(s.info().congestion_window, 10);
    }

    /// Linux's `tcp_is_cwnd_limited`, for full segments and for small ones.
    fn slow_start_takes_a_window_to_twice_its_use(s) {
        s.options.no_delay = true;
        let cases = [(5, 10), (6, 12), (9, 18)].into_iter();
        let cases = cases.flat_map(|(segments, window)| [1000, 10].map(|len| (segments, len, window)));
        for (client, (segments, len, window)) in (0..).zip(cases) {
            s.flow = s.family.client(client);
            s.open();
            for _ in 0..segments {
                s.write(len as usize);
                s.drain();
            }
            s.wait(100);
            (1..=segments).for_each(|nth| _ = s.inject(&format!(". 1 ack {}", 1 + nth * len)));
            assert_eq!(s.info().congestion_window, window, "{segments} of {len} bytes");
        }
    }

    fn congestion_avoidance_grows_only_a_full_window(s) {
        let mut rounds = Rounds::start(s, Congestion::Reno);
        rounds.round(s);
        rounds.lose_one(s);
        let mut end = rounds.sent;
        while s.info().unacknowledged > 0 {
            s.inject(&format!(". 1 ack {end}"));
            end = s.drain().last().map_or(end, |segment| segment.end());
        }
        let window = s.info().congestion_window;
        for _ in 0..5 {
            s.write((window as usize - 1) * 1000);
            end = s.drain().last().unwrap().end();
            s.inject(&format!(". 1 ack {end}"));
        }
        assert_eq!(s.info().congestion_window, window);
    }

    /// RFC 5681, 4.1.
    fn an_idle_connection_starts_again_from_ten(s) {
        s.options.send_buffer = Some(200_000);
        s.open();
        s.write(10_000);
        s.drain();
        s.wait(100);
        s.inject(". 1 ack 10001");
        assert_eq!(s.info().congestion_window, 20);
        s.wait(5000);
        s.write(20_000);
        assert_eq!(s.drain().len(), 10);
    }
}
