//! Errors from ICMP, and calls that make no sense.

use crate::probe::prelude::*;
use crate::probe::udp::{Flow, OUR_PORT, PEER_PORT, Udp};

pub const SCENARIOS: &[Scenario] = &[
    udp_scenario!(a_refusal_is_reported_once),
    udp_scenario!(a_refusal_comes_before_queued_datagrams),
    udp_scenario!(a_refusal_wakes_a_waiting_call).unconnected(),
    udp_scenario!(the_error_queue_has_the_details).uses_kernel(),
    udp_scenario!(a_closed_port_refuses_the_peer).unconnected(),
    udp_scenario!(bad_destinations).uses_kernel(),
    udp_scenario!(bad_flags_and_buffers).uses_kernel(),
    udp_scenario!(calls_for_streams).uses_kernel(),
    udp_scenario!(shutting_down).uses_kernel(),
    udp_scenario!(datagrams_from_an_address_of_our_own)
        .unconnected()
        .uses_kernel(),
];

/// Closes the peer's socket.
fn abandon(flow: &mut Flow) {
    flow.peer = flow.udp.caller(PEER_PORT + 1);
}

/// Only a connected socket learns of it.
fn a_refusal_is_reported_once(udp: Udp) {
    let mut flow = udp.flow();
    abandon(&mut flow);
    let ours = &flow.ours;
    let provoke = || {
        flow.send(b"x", 0).must();
        udp.settle();
    };
    provoke();
    see!(
        ours.poll(),
        ours.recv(9, MSG_DONTWAIT),
        ours.poll(),
        ours.recv(9, MSG_DONTWAIT)
    );
    provoke();
    see!(ours.error(), ours.error());
    provoke();
    see!(flow.send(b"x", 0));
    udp.settle();
    see!(ours.error());
}

fn a_refusal_comes_before_queued_datagrams(udp: Udp) {
    let mut flow = udp.flow();
    flow.deliver(&[b"queued"]);
    abandon(&mut flow);
    flow.send(b"x", 0).must();
    udp.settle();
    see!(flow.ours.poll(), flow.ours.queued());
}

fn a_refusal_wakes_a_waiting_call(udp: Udp) {
    let ours = Udp {
        is_connected: true,
        ..udp
    }
    .flow()
    .ours;
    let (set, provoke) = (Epoll::watching(&ours, EPOLLIN), |_| ours.write(b"x").must());
    see!(while_blocked(|| ours.read(9), provoke));
    see!(
        while_blocked(|| ours.poll_for(POLLIN, -1), provoke),
        ours.error()
    );
    see!(
        while_blocked(|| set.wait(), provoke),
        ours.error(),
        set.ready()
    );
}

fn the_error_queue_has_the_details(udp: Udp) {
    let mut flow = udp.flow();
    udp.enable(&flow.ours, IP_RECVERR, IPV6_RECVERR);
    abandon(&mut flow);
    let take = || flow.ours.receive_message(99, 256, MSG_ERRQUEUE);
    see!(take(), flow.send(b"refused", 0));
    flow.ours.wait_for(0);
    see!(
        flow.ours.poll(),
        take(),
        flow.ours.poll(),
        take(),
        flow.ours.error()
    );
    see!(flow.send(b"again", 0));
    flow.ours.wait_for(0);
    see!(
        flow.ours.recv(9, MSG_DONTWAIT),
        flow.ours.poll(),
        take(),
        flow.ours.poll()
    );
}

fn a_closed_port_refuses_the_peer(udp: Udp) {
    let flow = udp.flow();
    flow.note_exchange();
    let Flow { ours, peer, .. } = flow;
    see!(ours.close(), peer.write(b"too late"), peer.next());
}

fn bad_destinations(udp: Udp) {
    let flow = udp.flow();
    let good = udp.theirs(PEER_PORT);
    let unrouted = udp
        .wire
        .pick("203.0.113.1", "2001:db8:1::1")
        .parse()
        .expect("an address");
    // The first leaves the destination in any cache.
    for to in [
        good,
        udp.theirs(0),
        udp.name(unrouted, PEER_PORT),
        Address { len: 0, ..good },
        Address { len: 1, ..good },
        Address { len: 15, ..good },
        Address { len: 24, ..good },
        Address { len: 128, ..good },
        Address { len: 129, ..good },
        good.with_domain(AF_UNSPEC),
        good.with_domain(AF_UNIX),
        Address::new(Family::V6.theirs(), OUR_PORT),
    ] {
        see!((to.len, flow.ours.send_to(b"x", to, 0), flow.at_peer().len()));
    }
    see!(
        flow.ours.connect(udp.name(unrouted, PEER_PORT)),
        flow.ours.connect(Address { len: 3, ..good })
    );
    flow.note_exchange();
}

fn bad_flags_and_buffers(udp: Udp) {
    let flow = udp.flow();
    let ours = &flow.ours;
    for flags in [
        MSG_OOB,
        MSG_EOR,
        MSG_CONFIRM,
        MSG_DONTROUTE,
        MSG_PEEK,
        MSG_FASTOPEN,
    ] {
        see!((flags, flow.send(b"x", flags), flow.at_peer().len()));
    }
    flow.deliver(&[b"one", b"two"]);
    see!(
        ours.recv(9, MSG_ERRQUEUE),
        ours.recv(9, MSG_OOB | MSG_DONTWAIT)
    );
    see!(ours.send_message(&[&b"x"[..]; 1025], flow.destination(), &[]));
    see!(
        call!(sendmsg(ours.fd, NULL, 0)),
        call!(recvmsg(ours.fd, NULL, 0)),
        ours.queued()
    );
    flow.note_exchange();
}

fn calls_for_streams(udp: Udp) {
    let flow = udp.flow();
    flow.deliver(&[b"kept"]);
    see!(
        flow.ours.listen(1),
        flow.ours.accept(),
        flow.ours.ioctl(SIOCATMARK)
    );
    see!(call!(lseek(flow.ours.fd, 0, SEEK_SET)), flow.ours.queued());
    flow.note_exchange();
}

/// It takes effect even where it fails with `ENOTCONN`, and programs use it to wake a reader.
fn shutting_down(udp: Udp) {
    for how in [SHUT_RD, SHUT_WR, SHUT_RDWR] {
        let flow = udp.flow();
        let ours = &flow.ours;
        flow.deliver(&[b"before"]);
        see!((
            how,
            ours.shutdown(how),
            ours.poll(),
            ours.read(9),
            ours.recv(9, MSG_DONTWAIT)
        ));
        flow.deliver(&[b"after"]);
        see!(ours.read(9), flow.send(b"x", MSG_NOSIGNAL), flow.at_peer());
    }
    for how in [SHUT_RD, SHUT_RDWR] {
        let flow = udp.flow();
        see!(while_blocked(
            || flow.ours.read(9),
            |_| flow.ours.shutdown(how)
        ));
    }
}

/// IPv4 drops them. In IPv6 two hosts may well have `fe80::1`.
fn datagrams_from_an_address_of_our_own(udp: Udp) {
    let (flow, namesake) = (udp.flow(), udp.peer_at(udp.wire.ours(), PEER_PORT + 1));
    udp.join(&flow.ours, 1);
    udp.choose_interface(&namesake).must();
    for ip in [udp.wire.ours(), udp.group(1)] {
        see!(namesake.send_to(b"x", Address::new(ip, OUR_PORT), 0));
        udp.settle();
        see!(flow.ours.queued());
    }
}
