//! What is sent when: Nagle's rule (RFC 9293, 3.7.4), corking and the send buffer.

use warmwire_stack::{IoError, Readiness};

scripts! {
    fn a_small_segment_waits_for_the_last_small_one(s) {
        s.open();
        s.write(10);
        s.expect("P. 1:11");
        s.write(10);
        s.write(10);
        s.wait(100);
        s.inject(". 1 ack 11");
        s.expect("P. 11:31");
    }

    /// Minshall's variant.
    fn a_tail_does_not_wait_for_full_segments(s) {
        s.open();
        s.write(2010);
        s.expect_data(1..2011, 1000);
    }

    fn no_delay_releases_what_was_held(s) {
        s.open();
        s.write(10);
        s.expect("P. 1:11");
        s.write(10);
        s.expect_nothing();
        s.set(|options| options.no_delay = true);
        s.expect("P. 11:21");
        s.write(10);
        s.expect("P. 21:31");
    }

    fn a_cork_holds_only_the_partial_segment(s) {
        s.options.cork = true;
        s.open();
        s.write(1500);
        s.expect(". 1:1001");
        s.set(|options| options.cork = false);
        s.expect("P. 1001:1501");
    }

    fn a_push_passes_a_cork_only_with_no_delay(s) {
        s.options.cork = true;
        s.open();
        s.write(10);
        s.node.stack.push(s.id());
        s.expect_nothing();
        s.set(|options| options.no_delay = true);
        s.expect("P. 1:11");
        s.write(10);
        s.expect_nothing();
        s.node.stack.push(s.id());
        s.expect("P. 11:21");
    }

    fn a_record_shares_no_segment_with_later_bytes(s) {
        s.open();
        for len in [10, 1500, 20] {
            s.write(len);
            s.node.stack.end_record(s.id());
        }
        s.expect("P. 1:11");
        s.expect(". 11:1011");
        s.expect("P. 1011:1511");
        // Nagle's rule holds the last record until something follows it, or all is acknowledged.
        s.inject(". 1 ack 11");
        s.write(30);
        s.expect("P. 1511:1531");
        s.write(30);
        s.inject(". 1 ack 1531");
        s.expect("P. 1531:1591");
    }

    fn held_bytes_leave_in_the_end(s) {
        s.open();
        assert_eq!(s.try_write(10, true), Ok(10));
        s.expect_after(200..=320, ". 1:11");
    }

    fn the_socket_can_lower_the_mss(s) {
        s.options.max_segment = Some(500);
        s.listen(1);
        s.inject("S 0 mss 1000");
        s.expect("S. 0 ack 1 mss 500");
        s.inject(". 1 ack 1");
        s.accept();
        s.write(1000);
        s.expect_data(1..1001, 500);
    }

    fn the_class_and_hop_limit_reach_the_header(s) {
        s.open();
        s.set(|options| (options.traffic_class, options.hop_limit) = (0xbb, Some(9)));
        s.write(1);
        let segment = s.expect(". 1:2");
        assert_eq!((segment.traffic_class, segment.hop_limit), (0xb8, 9));
    }

    fn a_full_buffer_blocks_the_writer_until_acks_make_room(s) {
        s.options.send_buffer = Some(16_000);
        s.open();
        let taken = s.try_write(100_000, false).unwrap();
        assert!((8000..=16_000).contains(&taken), "{taken}");
        assert_eq!(s.try_write(1, false), Err(IoError::WouldBlock));
        s.drain();
        s.inject(". 1 ack 101");
        s.drain();
        assert_eq!((s.woken(), s.readiness()), (Readiness::empty(), Readiness::empty()));
        s.inject(". 1 ack 8001");
        s.drain();
        assert!(s.woken().contains(Readiness::WRITABLE));
    }

    fn the_card_gets_one_large_frame_to_cut_up(s) {
        s.configure(|config| {
            (config.offloads.checksum, config.offloads.segmentation) = (true, Some(65_535));
        });
        s.open();
        let before = s.counters().frames_out;
        s.write(9500);
        s.expect_data(1..9501, 1000);
        assert!(s.counters().frames_out - before <= 2);
    }
}
