//! Options that change what is sent, and how the path's errors and losses are met.

use super::handoff::demote;
use crate::probe::net::socket_of_peer;
use crate::probe::prelude::*;
use crate::probe::tap::{Segment, Tap};
use crate::probe::waiting::lasting;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(each_mode_of_discovery_sets_its_flag),
    scenario!(some_modes_of_ipv6_ignore_a_smaller_path).once(),
    scenario!(an_icmp_error_fails_one_call),
    scenario!(an_icmp_error_is_for_one_family).per_family(),
    scenario!(a_thin_stream_does_not_back_off).once(),
    scenario!(the_clamp_bounds_the_window),
    scenario!(the_clamp_survives_a_hand_off).hands_off(),
    scenario!(a_negative_linger2_resets_after_the_fin).per_family(),
    scenario!(linger2_ends_the_wait_for_a_fin).once(),
];

/// The level, and its names for `IP_MTU_DISCOVER` and `IP_RECVERR`.
fn names(family: Family) -> (c_int, c_int, c_int) {
    family.pick(
        (SOL_IP, IP_MTU_DISCOVER, IP_RECVERR),
        (SOL_IPV6, IPV6_MTU_DISCOVER, IPV6_RECVERR),
    )
}

/// Has the peer's host send an ICMP message with this header, which quotes `segment`.
fn complain(net: Net, header: [u8; 8], segment: &Segment) {
    let mut error = [&header, &segment.packet()[..net.family.pick(28, 48)]].concat();
    // For ICMPv6 the kernel writes its own sum over this one.
    let words = error.as_chunks().0.iter();
    let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    error[2..4].copy_from_slice(&(!(sum % 0xffff) as u16).to_be_bytes());
    let protocol = net.family.pick(IPPROTO_ICMP, IPPROTO_ICMPV6);
    let icmp = socket_of_peer(net.family.domain(), SOCK_RAW, protocol);
    let address = Address::new(net.family.ours(), 0);
    unseen!(SYS_connect, icmp.fd, address.pointer(), address.len).must();
    icmp.write(&error).must();
}

/// Sends a segment that the peer does not acknowledge.
fn unanswered(ours: &Socket, peer: &Socket) -> Segment {
    let tap = Tap::new();
    peer.deafen();
    ours.write(b"lost").must();
    let port = ours.local().port();
    tap.find(|it| it.source_port() == port && it.payload() == b"lost")
}

fn report_unreachable(net: Net, segment: &Segment) {
    let [kind, code] = net.family.pick([3, 1], [1, 3]);
    complain(net, [kind, code, 0, 0, 0, 0, 0, 0], segment);
}

/// Returns once earlier ICMP messages have been acted on, since all take one way.
fn wait_for_icmp(net: Net) {
    let (level, _, errors) = names(net.family);
    let (ours, peer) = net.connection();
    ours.set(level, errors, 1).must();
    let segment = unanswered(&ours, &peer);
    until("the error shows", || {
        report_unreachable(net, &segment);
        ours.poll_for(0, 20).0 != 0
    });
    ours.reset();
}

fn each_mode_of_discovery_sets_its_flag(net: Net) {
    let (level, discover, _) = names(net.family);
    let may_fragment = |it: Segment| net.family == Family::V4 && it.packet()[6] & 0x40 == 0;
    let tap = Tap::new();
    let (ours, peer) =
        net.connection_with(|it| _ = it.set(level, discover, IP_PMTUDISC_DONT).must());
    let port = ours.local().port();
    ours.deliver(b"inherited", &peer);
    see!(may_fragment(tap.find(
        |it| it.source_port() == port && it.payload() == b"inherited"
    )));
    for mode in IP_PMTUDISC_DONT..=IP_PMTUDISC_OMIT {
        let text = format!("mode {mode}");
        ours.set(level, discover, mode).must();
        ours.deliver(text.as_bytes(), &peer);
        let segment = tap.find(|it| it.payload() == text.as_bytes());
        see!(mode, may_fragment(segment));
    }
}

fn some_modes_of_ipv6_ignore_a_smaller_path(mut net: Net) {
    net.family = Family::V6;
    for mode in [IPV6_PMTUDISC_INTERFACE, IPV6_PMTUDISC_OMIT] {
        let (ours, peer) = net.connection();
        ours.set(SOL_IPV6, IPV6_MTU_DISCOVER, mode).must();
        let [high, low] = 1300_u16.to_be_bytes();
        complain(
            net,
            [2, 0, 0, 0, 0, 0, high, low],
            &unanswered(&ours, &peer),
        );
        wait_for_icmp(net);
        see!(ours.info().path_mtu(), ours.get(SOL_TCP, TCP_MAXSEG));
        ours.reset();
    }
}

fn an_icmp_error_fails_one_call(net: Net) {
    let (level, _, errors) = names(net.family);
    let (ours, peer) = net.connection_with(|it| _ = it.set(level, errors, 1).must());
    let set = Epoll::watching(&ours, EPOLLIN);
    peer.deliver(b"abc", &ours);
    peer.wait_for_acknowledgement(&ours);
    let segment = unanswered(&ours, &peer);
    let fail = || {
        // The kernel makes a soft error of one that finds the socket in use.
        until("the error shows", || {
            report_unreachable(net, &segment);
            ours.poll_for(0, 100).0 != 0
        });
        wait_for_icmp(net);
    };
    fail();
    see!(ours.poll(), set.ready(), ours.recv(9, MSG_ERRQUEUE));
    see!(ours.read(9), ours.read(9), ours.poll());
    fail();
    see!(ours.write(b"x"), ours.write(b"y"));
    fail();
    see!(ours.error(), ours.error(), ours.state());
    see!(while_blocked(
        || ours.read(9),
        |_| report_unreachable(net, &segment)
    ));
    peer.hear();
    see!(peer.recv(5, MSG_WAITALL));
}

fn an_icmp_error_is_for_one_family(net: Net) {
    let (level, _, errors) = names(net.family.pick(Family::V6, Family::V4));
    let listener = Net {
        family: Family::V6,
        ..net
    }
    .listener();
    listener.set(level, errors, 1).must();
    let (ours, peer) = net.accept(&listener);
    report_unreachable(net, &unanswered(&ours, &peer));
    wait_for_icmp(net);
    see!(ours.poll(), ours.error(), ours.error());
    ours.reset();
}

fn a_thin_stream_does_not_back_off(net: Net) {
    let streams = [(0, 1), (1, 1), (1, 8000)].map(|(linear, len)| {
        let (ours, peer) = net.connection();
        ours.set(SOL_TCP, TCP_THIN_LINEAR_TIMEOUTS, linear).must();
        ours.set(SOL_TCP, TCP_NODELAY, 1).must();
        peer.deafen();
        ours.write(&pattern(0, len)).must();
        (ours, peer)
    });
    // `tcpi_retransmits` and `tcpi_backoff`.
    let (timeouts, backoff) = (2, 4);
    for (ours, _peer) in streams {
        let mut info = ours.info();
        until("it times out twice", || {
            info = ours.info();
            info.0[timeouts] >= 2
        });
        // Even a thin stream backs off after six timeouts, as it may on a stalled machine.
        see!(info.0[backoff] + 6 <= info.0[timeouts].max(6));
        ours.reset();
    }
}

fn clamped(net: Net) -> (Socket, Socket) {
    net.connection_with(|ours| {
        // Or Linux would raise the clamp as it tunes the buffer.
        ours.set(SOL_SOCKET, SO_RCVBUF, 100_000).must();
        for clamp in [1, 0, 6000] {
            see!(
                ours.set(SOL_TCP, TCP_WINDOW_CLAMP, clamp),
                ours.get(SOL_TCP, TCP_WINDOW_CLAMP)
            );
        }
    })
}

/// The largest window that the peer is offered while it sends a few small segments.
fn largest_window(ours: &Socket, peer: &Socket) -> u32 {
    let windows = (0..12).map(|_| {
        let offered = peer.info().send_window();
        peer.deliver(&[0; 500], ours);
        peer.wait_for_acknowledgement(ours);
        ours.read(500).outcome.must();
        offered
    });
    windows.max().expect("some windows")
}

fn the_clamp_bounds_the_window(net: Net) {
    let (ours, peer) = clamped(net);
    see!((3000..=6000).contains(&largest_window(&ours, &peer)));
    see!(
        ours.set(SOL_TCP, TCP_WINDOW_CLAMP, 0),
        ours.get(SOL_TCP, TCP_WINDOW_CLAMP)
    );
    // It bounds the window, and not the buffer.
    peer.deliver(&pattern(0, 20_000), &ours);
    see!(ours.receives_pattern(0, 20_000));

    let (ours, _peer) = net.connection();
    see!(ours.get(SOL_TCP, TCP_WINDOW_CLAMP).map(|it| it > 30_000));
}

fn the_clamp_survives_a_hand_off(net: Net) {
    let (ours, peer) = clamped(net);
    peer.deliver(&pattern(0, 400), &ours);
    demote(&ours);
    ours.assert_in_kernel();
    // Recent kernels replace it by themselves once full segments arrive.
    see!(
        ours.get(SOL_TCP, TCP_WINDOW_CLAMP),
        ours.receives_pattern(0, 400)
    );
}

fn a_negative_linger2_resets_after_the_fin(net: Net) {
    let (ours, peer) = net.connection();
    see!(ours.set(SOL_TCP, TCP_LINGER2, -1), ours.write(b"abc"));
    see!(ours.close());
    peer.wait_for_state(State::Closed);
    see!(peer.read(9), peer.read(9), peer.error());
}

/// Once the closed socket has stopped waiting, it answers a keepalive probe with a reset.
fn linger2_ends_the_wait_for_a_fin(net: Net) {
    let (ours, peer) = net.connection();
    ours.set(SOL_TCP, TCP_LINGER2, 1).must();
    for name in [TCP_KEEPIDLE, TCP_KEEPINTVL] {
        peer.set(SOL_TCP, name, 1).must();
    }
    peer.set(SOL_SOCKET, SO_KEEPALIVE, 1).must();
    let (_, timing) = lasting(30_000, || {
        see!(lasting(1000, || {
            ours.close().must();
            peer.wait_for_state(State::Closed)
        }))
    });
    // The default is a minute.
    see!(timing);
}
