//! Rules keep exactly their segments from the kernel.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;

use warmwire_host::keeper::Door;
use warmwire_ring::{PortRange, PortSlice, Rule};

use crate::rig::*;

#[test]
fn a_block_is_silent_until_its_rule_is_removed_as_often_as_it_was_added() {
    with_session(|net, session| {
        let (index, block) = (eth0().index, session.reserve_ports(&eth0(), 256).unwrap());
        for family in FAMILIES {
            let rules = [ports_rule(family.0, block)];
            let probe = |port, answer| assert_answer(net, flow(family, port, 7000), answer);
            unprivileged(|| session.silence(index, &rules)).unwrap();
            session.silence(index, &rules).unwrap();
            probe(block.first - 1, Answer::Refuses);
            probe(block.first + 256, Answer::Refuses);
            probe(block.first, Answer::Nothing);
            // Loopback is another interface.
            assert_fails(
                TcpStream::connect((family.0, block.first)),
                ErrorKind::ConnectionRefused,
            );
            session.unsilence(index, &rules).unwrap();
            probe(block.first + 255, Answer::Nothing);
            session.unsilence(index, &rules).unwrap();
            probe(block.first, Answer::Refuses);
            session.unsilence(index, &rules).unwrap();
        }
    });
}

#[test]
fn slices_flows_and_exemptions_tell_peers_apart() {
    with_session(|net, session| {
        let listener = TcpListener::bind("[::]:80").unwrap();
        session.hold(listener.as_fd()).unwrap();
        for family in FAMILIES {
            let from = |port| flow(family, 80, port);
            let odd = PortSlice { value: 1, mask: 1 };
            let slice = Rule::Ports {
                address: family.0,
                local: PortRange::single(80),
                remote: odd,
            };
            session
                .silence(
                    eth0().index,
                    &[slice, flow_rule(from(7002)), flow_rule(from(7005))],
                )
                .unwrap();
            session
                .exempt(&[from(7003), from(7005), from(7007)])
                .unwrap();
            session.unexempt(&[from(7007)]).unwrap();
            for port in [7000, 7003] {
                assert_answer(net, from(port), Answer::Accepts);
            }
            for port in [7001, 7002, 7005, 7007] {
                assert_answer(net, from(port), Answer::Nothing);
            }
        }
        let listing = net.client.sh("nft list ruleset 2>&1");
        assert!(
            listing.contains("198.51.100.2 . 198.51.100.1 . 80 . 7003"),
            "{listing}"
        );
    });
}

#[test]
fn thousands_of_flows_go_in_and_out_in_one_call() {
    with_session(|net, session| {
        let block = session.reserve_ports(&eth0(), 1).unwrap();
        let family = FAMILIES[1];
        session
            .silence(eth0().index, &[ports_rule(family.0, block)])
            .unwrap();
        let flows: Vec<_> = (2000..7000)
            .map(|port| flow(family, block.first, port))
            .collect();
        session.exempt(&flows).unwrap();
        assert_answer(net, flows[4999], Answer::Refuses);
        session.unexempt(&flows).unwrap();
        assert_answer(net, flows[4999], Answer::Nothing);
    });
}

#[test]
fn the_tables_end_with_their_last_session() {
    on_client(|net| {
        let door = Door::launch(&launcher()).unwrap();
        let [first, second] = [(); 2].map(|()| {
            let session = door.enter().unwrap();
            let block = session.reserve_ports(&eth0(), 4).unwrap();
            session
                .silence(eth0().index, &[ports_rule(FAMILIES[0].0, block)])
                .unwrap();
            session
        });
        // A firewall's reload spares the shared one, and each session's marker.
        net.client.sh("nft flush ruleset");
        assert_eq!(tables(&net.client).matches("inet warmwire").count(), 3);
        first.leave();
        assert_eq!(tables(&net.client).lines().count(), 2);
        drop(second);
        warmwire_harness::wait_until("the table is gone", || tables(&net.client).is_empty());
    });
}
