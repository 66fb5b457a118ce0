//! The handshake: RFC 9293, 3.5 and 3.10.7.3.

use warmwire_stack::{Failure, IoError, Readiness, State, Verdict};

scripts! {
    fn an_active_open_offers_every_option(s) {
        s.connect();
        let syn = s.expect("S 0 sackok ecr 0");
        assert_eq!(syn.mss, Some(1500 - s.family.header_len() as u16));
        assert!(syn.scale.is_some_and(|scale| scale <= 14));
        assert_eq!(s.try_write(1, false), Err(IoError::WouldBlock));
        assert_eq!(s.readiness(), Readiness::empty());
        s.wait(10);
        s.inject("S. 0 ack 1 mss 1000 sackok wscale 3 ts 77");
        s.expect(". 1 ack 1 ecr 77");
        assert!(s.woken().contains(Readiness::WRITABLE));
        let info = s.info();
        assert_eq!((info.state, info.sack, info.send_mss), (State::Established, true, 988));
        assert_eq!(info.send_window, 65_535, "a SYN's window is not scaled");
    }

    fn a_passive_open_offers_only_what_the_peer_did(s) {
        s.listen(1);
        s.inject("S 0");
        let answer = s.expect("S. 0 ack 1");
        assert_eq!((answer.scale, answer.sack_permitted, answer.timestamps), (None, false, None));
        s.inject(". 1 ack 1");
        s.accept();
        assert_eq!(s.info().send_mss, if s.flow.local.is_ipv4() { 536 } else { 1220 });
    }

    fn options_that_are_switched_off_are_neither_offered_nor_accepted(s) {
        s.configure(|config| {
            let defaults = &mut config.defaults;
            (defaults.sack, defaults.timestamps, defaults.window_scaling) = (false, false, false);
        });
        s.connect();
        let syn = s.expect("S 0");
        assert_eq!((syn.scale, syn.sack_permitted, syn.timestamps), (None, false, None));
        s.inject("S. 0 ack 1 sackok wscale 3 ts 5");
        assert_eq!(s.expect(". 1 ack 1").timestamps, None);
        assert_eq!((s.info().sack, s.info().window_scale), (false, None));
    }

    fn unknown_options_are_skipped(s) {
        s.listen(1);
        let mut syn = s.segment("S 0");
        syn.raw_options = vec![99, 5, 2, 4, 0, 2, 4, 2, 188, 4, 2, 0, 3, 3, 7];
        s.inject_segment(&syn);
        assert_eq!(s.expect("S. 0 ack 1 sackok").scale, None, "it follows the list's end");
        s.inject(". 1 ack 1");
        s.accept();
        assert_eq!(s.info().send_mss, 700);
    }

    /// CVE-2019-11479.
    fn a_tiny_mss_is_raised(s) {
        s.open_with("mss 1 ts 1 sackok");
        assert!(s.info().send_mss >= 36);
    }

    fn an_unanswered_syn_backs_off_and_times_out(s) {
        s.connect();
        s.expect("S 0");
        for seconds in [1, 2, 4, 8, 16, 32] {
            s.expect_after(seconds * 1000..=seconds * 1020, "S 0");
        }
        s.wait(62_000);
        assert_eq!(s.state(), State::SynSent);
        s.wait(4000);
        assert!(s.woken().contains(Readiness::ERROR));
        assert_eq!(s.failure(), Some(Failure::TimedOut));
    }

    fn the_socket_can_limit_its_syn_retries(s) {
        s.options.syn_retries = Some(1);
        s.connect();
        s.expect("S 0");
        assert_eq!(s.pass(3100).len(), 1);
        assert_eq!(s.failure(), Some(Failure::TimedOut));
    }

    fn a_reset_refuses_the_connection_only_if_it_acknowledges_the_syn(s) {
        s.connect();
        s.expect("S 0");
        for wrong in ["R 0", "R. 0 ack 0", "R. 0 ack 2"] {
            s.inject(wrong);
            assert_eq!(s.state(), State::SynSent);
        }
        s.inject("R. 0 ack 1");
        assert_eq!(s.try_read(1), Err(IoError::Failed(Failure::Refused)));
        assert_eq!(s.flow_state(), None);
    }

    /// RFC 9293, figure 9: the peer still has an old connection.
    fn a_wrong_ack_of_the_syn_is_reset(s) {
        s.connect();
        s.expect("S 0");
        s.inject(". 300 ack 100");
        s.expect("R 100");
        s.inject("S. 0 ack 0");
        s.expect("R 0");
        s.expect_after(0..=1020, "S 0");
        s.inject("S. 0 ack 1");
        s.expect(". 1 ack 1");
    }

    /// RFC 9293, figure 7.
    fn simultaneous_open_succeeds(s) {
        s.connect();
        s.expect("S 0");
        s.inject("S 0 mss 1000 sackok");
        s.expect("S. 0 ack 1");
        assert_eq!(s.state(), State::SynReceived);
        s.expect_after(900..=2100, "S. 0 ack 1");
        s.inject("S. 0 ack 1 mss 1000 sackok");
        assert!(s.drain().iter().all(|ack| (ack.seq, ack.ack) == (1, 1)));
        assert_eq!(s.state(), State::Established);
        s.write(10);
        s.expect("P. 1:11 ack 1");
    }

    fn a_reset_during_a_simultaneous_open_is_no_refusal(s) {
        s.connect();
        s.expect("S 0");
        s.inject("S 0 mss 1000");
        s.expect("S. 0 ack 1");
        s.inject("R 1");
        assert_eq!(s.failure(), Some(Failure::Reset));
    }

    fn a_repeated_syn_gets_the_same_answer(s) {
        s.listen(1);
        s.inject("S 0 mss 1000");
        s.expect("S. 0 ack 1");
        let first = s.own_syn;
        s.wait(600);
        s.inject("S 0 mss 1000");
        s.expect("S. 0 ack 1");
        assert_eq!(s.own_syn, first);
    }

    fn a_repeated_syn_ack_is_acknowledged_again(s) {
        s.connect();
        s.expect("S 0");
        s.inject("S. 0 ack 1");
        s.expect(". 1 ack 1");
        s.wait(1000);
        s.inject("S. 0 ack 1");
        s.expect(". 1 ack 1");
    }

    fn data_and_a_fin_may_finish_the_handshake(s) {
        s.listen(1);
        s.inject("S 0");
        s.expect("S. 0 ack 1");
        s.inject("F. 1:101 ack 1");
        s.expect_after(0..=50, ". 1 ack 102");
        s.accept();
        s.read(100);
        s.read(0);
    }

    fn data_on_a_syn_is_not_acknowledged(s) {
        s.listen(1);
        s.inject("S 0:100");
        s.expect("S. 0 ack 1");
    }

    fn a_wrong_ack_does_not_finish_or_end_the_handshake(s) {
        s.listen(1);
        s.inject("S 0");
        s.expect("S. 0 ack 1");
        s.inject(". 1 ack 2");
        s.expect("R 2");
        assert_eq!(s.node.stack.acceptable(s.listener()), 0);
        s.inject(". 1 ack 1");
        s.accept();
    }

    fn segments_for_nobody_are_left_to_the_kernel(s) {
        assert_eq!(s.inject("S 0"), Verdict::Foreign(s.flow));
        s.listen(1);
        for stray in [". 1 ack 1", "R 1", "S. 0 ack 1", "F. 1:50 ack 9", "- 1"] {
            assert_eq!(s.inject(stray), Verdict::Foreign(s.flow), "{stray}");
        }
    }

    fn closing_while_connecting_sends_nothing(s) {
        s.connect();
        s.expect("S 0");
        s.close();
        s.wait(5000);
        assert_eq!(s.flow_state(), None);
    }

    /// RFC 6298, 5.7.
    fn a_lost_syn_makes_the_first_timeout_three_seconds(s) {
        s.connect();
        s.expect("S 0");
        s.expect_after(1000..=1020, "S 0");
        s.wait(10);
        s.inject("S. 0 ack 1 mss 1000");
        s.expect(". 1 ack 1");
        s.write(10);
        s.expect(". 1:11");
        s.expect_after(3000..=3050, ". 1:11");
    }

    /// The peer's first ACK was lost, and its second still echoes the first SYN-ACK.
    fn a_stale_echo_is_not_taken_for_the_round_trip(s) {
        s.listen(1);
        s.inject("S 0 mss 1000 ts 1");
        let (first, _) = s.expect("S. 0 ack 1").timestamps.unwrap();
        s.pass(15_010);
        s.inject(&format!(". 1 ack 1 ecr {first}"));
        s.accept();
        assert_eq!(s.info().rto.as_secs(), 3);
    }

    fn the_answer_to_a_repeated_syn_lets_the_peer_time_it(s) {
        s.listen(1);
        s.inject("S 0 ts 1");
        s.expect("S. 0 ack 1 ecr 1");
        s.wait(600);
        s.inject("S 0 ts 601");
        s.expect("S. 0 ack 1 ecr 601");
    }
}
