//! The sessions of unrelated keepers share one table, and keep out of each other's way.

use std::collections::BTreeSet;
use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use warmwire_harness::{Pair, wait_until};
use warmwire_host::keeper::{Door, Outlet, Session};
use warmwire_ring::{
    Backend, Diversion, Opened, PortRange, RingConfig, Rule, SteerError, Steering, open_or_divert,
};

use crate::rig::*;

/// A session with a keeper of its own, which silences `port` and one flow to the next port.
fn tenant(port: u16) -> Session {
    let session = Door::launch(&launcher()).unwrap().enter().unwrap();
    for port in [port, port + 1] {
        let listener = TcpListener::bind(("::", port)).unwrap();
        session.hold(listener.as_fd()).unwrap();
        // Frees the port even if another test's fork has a copy of the listener.
        rustix::net::connect_unspec(listener).unwrap();
    }
    let rules = [
        ports_rule(FAMILIES[0].0, PortRange::single(port)),
        flow_rule(flow(FAMILIES[1], port + 1, 7000)),
    ];
    session.silence(eth0().index, &rules).unwrap();
    session
}

#[track_caller]
fn assert_tenant(net: &Pair, port: u16, answer: fn() -> Answer) {
    assert_answer(net, flow(FAMILIES[0], port, 7000), answer());
    assert_answer(net, flow(FAMILIES[1], port + 1, 7000), answer());
}

fn hooks(net: &Pair) -> usize {
    net.client.sh("nft list chains").matches(" hook ").count()
}

#[test]
fn keepers_that_start_at_once_share_one_hook() {
    on_client(|net| {
        let mut sessions: Vec<Session> = std::thread::scope(|scope| {
            let start = |n: u16| scope.spawn(move || tenant(80 + 2 * n));
            let threads: Vec<_> = (0..12).map(start).collect();
            threads.into_iter().map(|it| it.join().unwrap()).collect()
        });
        assert_eq!(hooks(net), 1);
        // They share a gate.
        sessions.remove(0).leave();
        assert_tenant(net, 80, || Answer::Refuses);
        assert_tenant(net, 82, || Answer::Nothing);
        sessions.iter().for_each(Session::leave);
        assert_eq!(tables(&net.client), "");
    });
}

#[test]
fn the_rules_of_a_process_that_dies_with_its_keeper_are_evicted() {
    on_client(|net| {
        let founder = tenant(80);
        let keeper = keeper_of(&net.client);
        let _survivor = tenant(82);
        signal(keeper as i32, libc::SIGKILL);
        // A newcomer sweeps, and must spare a process that has only lost its keeper.
        let _newcomer = tenant(84);
        assert_tenant(net, 80, || Answer::Nothing);
        drop(founder);
        wait_until("they are evicted", || {
            !net.client.sh("nft list ruleset").contains(" 80+1 ")
        });
        assert_tenant(net, 80, || Answer::Refuses);
        assert_tenant(net, 82, || Answer::Nothing);
        assert_eq!(hooks(net), 1);
    });
}

#[test]
fn a_table_whose_keepers_are_stopped_is_passed_over() {
    on_client(|net| {
        let first = tenant(80);
        let keeper = keeper_of(&net.client);
        signal(keeper as i32, libc::SIGSTOP);
        wait_until("every thread has stopped", || {
            let threads = std::fs::read_dir(format!("/proc/{keeper}/task")).unwrap();
            let mut ids = threads.map(|it| it.unwrap().file_name().into_string().unwrap());
            ids.all(|id| status(id.parse().unwrap(), "State").starts_with('T'))
        });
        let second = tenant(82);
        signal(keeper as i32, libc::SIGCONT);
        assert_eq!(hooks(net), 2);
        assert_tenant(net, 80, || Answer::Nothing);
        assert_tenant(net, 82, || Answer::Nothing);
        let theirs = [flow(FAMILIES[1], 81, 7000)];
        assert_eq!(second.carried(&theirs).unwrap(), theirs);
        [first, second].iter().for_each(Session::leave);
        assert_eq!(tables(&net.client), "");
    });
}

#[test]
fn a_caller_without_the_secret_gets_nothing() {
    on_client(|net| {
        let _session = tenant(80);
        let sockets = net.client.sh("ss -Hxa");
        let door = (sockets.split_whitespace()).find_map(|word| word.strip_prefix('@'));
        let caller = UnixDatagram::unbound().unwrap();
        (caller.connect_addr(&SocketAddr::from_abstract_name(door.unwrap()).unwrap())).unwrap();
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, passed) = (SendAncillaryBuffer::new(&mut space), [theirs.as_fd()]);
            assert!(control.push(SendAncillaryMessage::ScmRights(&passed)));
            sendmsg(
                &caller,
                &[IoSlice::new(&[0; 16])],
                &mut control,
                SendFlags::empty(),
            )
            .unwrap();
        }
        drop(theirs);
        assert_eq!(ours.read(&mut [0; 16]).unwrap(), 0);
    });
}

#[test]
fn a_flow_belongs_to_the_last_session_that_silenced_it() {
    on_client(|net| {
        let (first, second) = (tenant(80), tenant(80));
        let flows = [7000, 7001].map(|port| flow(FAMILIES[1], 81, port));
        first.unsilence(0, &[flow_rule(flows[0])]).unwrap();
        assert_eq!(first.carried(&flows).unwrap(), flows[..1]);
        first.leave();
        assert_tenant(net, 80, || Answer::Nothing);
        second.unsilence(0, &[flow_rule(flows[0])]).unwrap();
        assert_eq!(second.carried(&flows).unwrap(), []);
        assert_answer(net, flows[0], Answer::Refuses);
    });
}

#[test]
fn thousands_of_flows_leave_with_their_session() {
    on_client(|net| {
        let (busy, other) = (tenant(80), tenant(82));
        let flows: Vec<_> = (2000..7000)
            .map(|port| flow(FAMILIES[0], 81, port))
            .collect();
        let rules: Vec<_> = flows.iter().copied().map(flow_rule).collect();
        busy.silence(eth0().index, &rules).unwrap();
        assert_eq!(other.carried(&flows).unwrap(), flows);
        busy.leave();
        assert_eq!(other.carried(&flows).unwrap(), []);
        assert_tenant(net, 82, || Answer::Nothing);
    });
}

#[test]
fn later_sessions_get_an_outlet_or_are_told_to_bind() {
    on_client(|net| {
        let sessions = [80, 82, 84, 86].map(tenant);
        let outlets = sessions
            .each_ref()
            .map(|it| it.open_outlet(eth0().index).unwrap());
        let is_refused = net.client.sh("nft list sets").contains("undiverted");
        assert!(!is_refused || !warmwire_harness::is_real_root());
        assert_eq!(
            outlets.map(|it| it.is_some()),
            [false, false, !is_refused, !is_refused]
        );
    });
}

/// A diverted ring, whose rules the test sets through the session.
pub fn diverted_ring(session: &Session) -> (Outlet, Opened) {
    struct NoRules;
    impl Steering for NoRules {
        fn add(&mut self, _: &[Rule]) -> Result<(), SteerError> {
            Ok(())
        }
        fn remove(&mut self, _: &[Rule]) {}
    }
    let outlet = session.open_outlet(eth0().index).unwrap().unwrap();
    let diversion = || {
        Some(Diversion {
            ether_type: outlet.ether_type(),
            steering: Box::new(NoRules),
        })
    };
    let config = RingConfig {
        backend: Some(Backend::Packet),
        ..Default::default()
    };
    (
        outlet,
        open_or_divert(&eth0(), config, false, &diversion).unwrap(),
    )
}

#[test]
fn diverted_rings_whose_ports_overlap_each_get_the_frame_and_a_flow_goes_to_one() {
    if !warmwire_harness::is_real_root() {
        return warmwire_harness::skip("recent kernels divert no frames in a user namespace");
    }
    on_client(|net| {
        let sessions = [(); 4].map(|()| tenant(80));
        for bound in &sessions[..2] {
            assert_eq!(bound.open_outlet(eth0().index).unwrap(), None);
        }
        let [(old, mut old_ring), (new, mut new_ring)] =
            [2, 3].map(|n| diverted_ring(&sessions[n]));
        let port = [ports_rule(FAMILIES[0].0, PortRange::single(80))];
        sessions[2].divert(old, &port).unwrap();
        sessions[3].divert(new, &port).unwrap();
        let from = |port| flow(FAMILIES[0], 80, port);
        sessions[2].divert(old, &[flow_rule(from(7001))]).unwrap();
        sessions[2].exclude(old, &[from(7002)]).unwrap();
        for port in 7000..7004 {
            assert_answer(net, from(port), Answer::Nothing);
        }
        for (opened, wanted) in [
            (&mut old_ring, [7000, 7001, 7003]),
            (&mut new_ring, [7000, 7002, 7003]),
        ] {
            let mut seen = BTreeSet::new();
            wait_until("the last SYN has come", || {
                while let Some(received) = opened.ring.receive() {
                    assert_eq!(received.frame[12..14], [8, 0]);
                    seen.insert(u16::from_be_bytes([received.frame[34], received.frame[35]]));
                }
                seen.contains(&7003)
            });
            assert_eq!(seen, wanted.into());
        }
        net.client
            .sh("saved=$(nft list ruleset); printf 'flush ruleset\\n%s\\n' \"$saved\" | nft -f -");
        sessions[2].close_outlet(old);
        sessions[3].close_outlet(new);
        assert!(!tables(&net.client).contains("netdev"));
    });
}
