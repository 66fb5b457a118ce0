//! Listeners: the accept queue, half-open connections and SYN cookies (RFC 4987).

use std::time::Duration;

use warmwire_simulation::script::Script;
use warmwire_simulation::wire::icmp::Complaint;
use warmwire_stack::{Event, Verdict};

fn only_cookies(s: &mut Script) {
    s.configure(|config| config.limits.half_open = 0);
    s.listen(8);
}

scripts! {
    fn an_unanswered_syn_ack_is_repeated_five_times(s) {
        s.listen(1);
        s.inject("S 0");
        s.expect("S. 0 ack 1");
        for seconds in [1, 2, 4, 8, 16] {
            s.expect_after(seconds * 1000..=seconds * 1020, "S. 0 ack 1");
        }
        s.wait(33_000);
        assert_eq!(s.flow_state(), None);
        assert_eq!(s.events(), []);
    }

    fn a_reset_removes_a_half_open_connection(s) {
        s.listen(1);
        s.inject("S 0");
        s.expect("S. 0 ack 1");
        s.inject("R 2000000");
        assert_eq!(s.node.stack.half_open(s.listener()), 1);
        s.inject("R 1");
        assert_eq!(s.node.stack.half_open(s.listener()), 0);
        s.wait(5000);
    }

    /// Linux queues one more than the backlog.
    fn a_full_accept_queue_ignores_syns_until_there_is_room(s) {
        s.listen(1);
        for client in [1, 2] {
            s.flow = s.family.client(client);
            s.inject("S 0");
            s.expect("S. 0 ack 1");
            s.inject(". 1 ack 1");
            assert_eq!(s.events(), [Event::Acceptable(s.listener())]);
        }
        s.flow = s.family.client(3);
        s.inject("S 0");
        s.wait(1000);
        assert_eq!(s.counters().listen_drops, 1);
        s.node.stack.accept(s.node.now, s.listener()).unwrap();
        s.inject("S 0");
        s.expect("S. 0 ack 1");
    }

    fn closing_the_listener_resets_what_was_not_accepted(s) {
        s.listen(1);
        s.inject("S 0");
        s.expect("S. 0 ack 1");
        s.inject(". 1 ack 1");
        s.node.stack.close_listener(s.node.now, s.listener());
        s.expect("R. 1 ack 1");
        assert_eq!((s.events(), s.flow_state()), (vec![], None));
    }

    fn closing_the_listener_forgets_a_half_open_connection_in_silence(s) {
        s.listen(1);
        s.inject("S 0");
        s.expect("S. 0 ack 1");
        s.node.stack.close_listener(s.node.now, s.listener());
        s.wait(5000);
        assert_eq!(s.inject(". 1 ack 1"), Verdict::Foreign(s.flow));
    }

    /// Linux's `tcp_req_err`, and its callers for each family.
    fn some_icmp_errors_remove_a_half_open_connection(s) {
        s.listen(8);
        for (client, (complaint, in_v4, in_v6)) in (0..).zip([
            (Complaint::NetworkUnreachable, true, false),
            (Complaint::HostUnreachable, true, false),
            (Complaint::TimeExceeded, true, false),
            (Complaint::PortUnreachable, false, true),
            (Complaint::TooBig(1300), false, false),
        ]) {
            s.flow = s.family.client(client);
            s.inject("S 0");
            s.expect("S. 0 ack 1");
            s.complain(1, complaint);
            assert!(s.flow_state().is_some());
            s.complain(0, complaint);
            let is_fatal = if s.flow.local.is_ipv4() { in_v4 } else { in_v6 };
            assert_eq!(s.flow_state().is_none(), is_fatal, "{complaint:?}");
        }
    }

    fn a_listener_that_stops_opening_finishes_its_handshakes(s) {
        s.listen(4);
        s.inject("S 0");
        s.expect("S. 0 ack 1");
        s.node.stack.stop_opening(s.listener(), true);
        s.inject(". 1 ack 1");
        s.accept();
        s.flow = s.family.client(1);
        assert_eq!(s.inject("S 0"), Verdict::Foreign(s.flow));
    }

    fn deferred_accept_waits_for_data(s) {
        s.options.defer_accept = Some(Duration::from_secs(5));
        s.listen(1);
        s.inject("S 0");
        s.expect("S. 0 ack 1");
        s.inject(". 1 ack 1");
        assert_eq!(s.node.stack.acceptable(s.listener()), 0);
        s.inject("P. 1:11 ack 1");
        s.expect(". 1 ack 11");
        s.accept();
        s.read(10);
    }

    fn a_cookie_holds_no_state_and_keeps_the_options(s) {
        only_cookies(s);
        s.inject("S 0 mss 1460 sackok wscale 5 ts 9");
        s.expect("S. 0 ack 1 sackok ecr 9");
        assert_eq!(s.flow_state(), None);
        s.wait(30_000);
        s.inject("P. 1:101 ack 1 win 100");
        s.expect(". 1 ack 101");
        s.accept();
        s.read(100);
        let info = s.info();
        assert_eq!((info.sack, info.timestamps, info.send_window), (true, true, 3200));
        assert!((1200..=1448).contains(&info.send_mss));
    }

    fn a_cookie_never_raises_the_mss_of_an_ordinary_peer(s) {
        only_cookies(s);
        for (client, mss) in (0..).zip([536, 1000, 1220, 1380, 1459]) {
            s.flow = s.family.client(client);
            s.inject(&format!("S 0 mss {mss}"));
            s.expect("S. 0 ack 1");
            s.inject(". 1 ack 1");
            s.accept();
            assert!(s.info().send_mss <= mss);
        }
    }

    /// The first segment is lost. Taking the second for the first would drop bytes unnoticed.
    fn a_cookie_fits_only_the_first_byte(s) {
        only_cookies(s);
        s.inject("S 0 mss 1460");
        s.expect("S. 0 ack 1");
        for seq in 2..20 {
            assert_eq!(s.inject(&format!(". {seq}:100 ack 1")), Verdict::Foreign(s.flow));
        }
    }

    fn a_guessed_or_stale_cookie_opens_nothing(s) {
        only_cookies(s);
        s.inject("S 0 mss 1460");
        s.expect("S. 0 ack 1");
        for guess in (0..32).map(|bit| 1 + (1_i64 << bit)) {
            assert_eq!(s.inject(&format!(". 1 ack {guess}")), Verdict::Foreign(s.flow));
        }
        s.wait(300_000);
        assert_eq!(s.inject(". 1 ack 1"), Verdict::Foreign(s.flow));
    }

    fn without_cookies_syns_beyond_the_cap_are_dropped(s) {
        s.configure(|config| (config.limits.half_open, config.defaults.syn_cookies) = (0, false));
        s.listen(8);
        s.inject("S 0");
        assert_eq!(s.counters().listen_drops, 1);
    }
}
