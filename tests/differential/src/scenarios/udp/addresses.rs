//! Binding and connecting, and which socket gets a datagram.

use std::net::Ipv4Addr;

use crate::probe::prelude::*;
use crate::probe::udp::{OUR_PORT, PEER_PORT, Udp, our_interface};

pub const SCENARIOS: &[Scenario] = &[
    udp_scenario!(a_first_send_takes_a_port)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_connect_takes_a_port)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_port_that_the_kernel_chose_is_offloaded).unconnected(),
    udp_scenario!(one_socket_has_many_peers).unconnected(),
    udp_scenario!(a_connected_socket_hears_only_its_peer)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_socket_changes_its_peer)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_wildcard_socket_hears_loopback_too)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_dual_stack_socket_hears_both_families).once(),
    udp_scenario!(each_family_has_its_own_socket).once(),
    udp_scenario!(a_taken_port_is_refused).unconnected(),
    udp_scenario!(the_closest_match_gets_a_datagram)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(reuseport_gives_each_peer_to_one_socket)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_closed_socket_leaves_nothing_to_the_next).unconnected(),
    udp_scenario!(duplicates_share_the_queue),
    udp_scenario!(a_socket_is_bound_to_a_device)
        .per_family()
        .uses_kernel(),
    udp_scenario!(broadcast_needs_its_option)
        .once()
        .uses_kernel(),
    udp_scenario!(link_local_senders_have_a_scope)
        .once()
        .uses_kernel(),
];

/// Both of its addresses.
fn names(socket: &Socket) -> (String, Result<String, Outcome>) {
    let show = |address| Address::from(address).comparable();
    (show(socket.local()), socket.remote().map(show))
}

/// Has `peer` answer the next datagram, and notes both.
#[track_caller]
fn note_answer(ours: &Socket, peer: &Socket) {
    let question = peer.next();
    peer.send_to(b"answer", question.from, 0).must();
    let is_our_port = question.from.parsed().port() == ours.local().port();
    note(
        "an answer",
        (question, is_our_port, ours.next(), names(ours)),
    );
}

fn a_first_send_takes_a_port(udp: Udp) {
    let peer = udp.peer(PEER_PORT);
    // As a resolver does it, often enough to use up any ports that were made ready.
    for _ in 0..40 {
        let ours = udp.unbound();
        see!(
            names(&ours),
            ours.send_to(b"question", udp.theirs(PEER_PORT), 0)
        );
        note_answer(&ours, &peer);
        see!(ours.bind(udp.name(udp.socket.any(), OUR_PORT)));
    }
}

fn a_connect_takes_a_port(udp: Udp) {
    let (ours, peer) = (udp.unbound(), udp.peer(PEER_PORT));
    ours.set(SOL_SOCKET, SO_RCVBUF, 50_000).must();
    let (set, copy) = (
        Epoll::watching(&ours, EPOLLIN),
        Socket::from(call!(dup(ours.fd))),
    );
    let (ours, inode) = (ours.nonblocking(), copy.status().map(|it| it.st_ino));
    see!(
        ours.connect(udp.theirs(PEER_PORT)),
        names(&copy),
        ours.write(b"question")
    );
    note_answer(&copy, &peer);
    // Taking a port that was made ready must not cost the socket what it had.
    see!(
        ours.get(SOL_SOCKET, SO_RCVBUF),
        ours.fcntl(F_GETFL, 0),
        ours.status().map(|it| it.st_ino) == inode
    );
    peer.send_to(
        b"watched",
        Address::new(udp.wire.ours(), ours.local().port()),
        0,
    )
    .must();
    see!(set.wait(), ours.read(9), ours.read(9));
}

fn a_port_that_the_kernel_chose_is_offloaded(udp: Udp) {
    let (ours, peer) = (udp.bound(udp.socket.any(), 0), udp.peer(PEER_PORT));
    see!(ours.send_to(b"question", udp.theirs(PEER_PORT), 0));
    note_answer(&ours, &peer);
}

fn one_socket_has_many_peers(udp: Udp) {
    let ours = udp.bound(udp.wire.ours(), OUR_PORT);
    let peers: Vec<_> = (0..20).map(|nth| udp.caller(PEER_PORT + nth)).collect();
    for (nth, peer) in peers.iter().enumerate() {
        peer.write(&pattern(nth, 4)).must();
        let question = ours.next();
        ours.send_to(&question.bytes, question.from, 0).must();
        see!((question, peer.next()));
    }
}

fn a_connected_socket_hears_only_its_peer(udp: Udp) {
    let (flow, other) = (udp.flow(), udp.caller(PEER_PORT + 1));
    let stranger = udp.peer_at(udp.stranger(9), PEER_PORT + 2);
    other.write(b"queued before").must();
    udp.settle();
    see!(flow.ours.connect(udp.theirs(PEER_PORT)), names(&flow.ours));
    other.write(b"refused").must();
    stranger
        .send_to(b"refused", Address::new(udp.wire.ours(), OUR_PORT), 0)
        .must();
    flow.deliver(&[b"heard"]);
    see!(flow.ours.queued(), other.next());
    see!(
        flow.ours
            .send_to(b"elsewhere", udp.theirs(PEER_PORT + 1), 0),
        other.next()
    );
}

fn a_socket_changes_its_peer(udp: Udp) {
    let (flow, other) = (udp.flow(), udp.caller(PEER_PORT + 1));
    let nobody = udp.theirs(0).with_domain(AF_UNSPEC);
    for peer in [
        udp.theirs(PEER_PORT),
        udp.theirs(PEER_PORT + 1),
        nobody,
        udp.theirs(PEER_PORT),
    ] {
        see!(
            flow.ours.connect(peer),
            names(&flow.ours),
            flow.ours.write(b"to whom")
        );
        udp.settle();
        see!(flow.peer.queued(), other.queued());
        other.write(b"other").must();
        udp.settle();
        flow.deliver(&[b"first"]);
        udp.settle();
        see!(flow.ours.queued(), flow.peer.error(), other.error());
    }
    // The address that came with the peer goes with it.
    let ours = udp.unbound();
    see!(
        ours.connect(udp.theirs(PEER_PORT)),
        ours.connect(nobody),
        ours.local().ip(),
        ours.write(b"to whom")
    );
}

fn a_wildcard_socket_hears_loopback_too(udp: Udp) {
    let (flow, neighbour) = (udp.flow(), udp.unbound());
    let set = Epoll::watching(&flow.ours, EPOLLIN);
    for ip in [udp.wire.loopback(), udp.wire.ours()] {
        let send = || neighbour.send_to(b"from this host", udp.name(ip, OUR_PORT), 0);
        see!(
            send(),
            set.wait(),
            flow.ours.poll(),
            flow.ours.unread(),
            flow.ours.next()
        );
        let question = while_blocked(|| flow.ours.receive_from(99, 0), |_| send());
        see!(
            flow.ours.send_to(b"answer", question.from, 0),
            neighbour.next()
        );
        see!(
            while_blocked(|| set.wait(), |_| send()),
            flow.ours.next(),
            set.ready()
        );
        flow.note_exchange();
    }
}

fn a_dual_stack_socket_hears_both_families(_: Udp) {
    let (v6, mapped) = (Udp::VARIANTS[1], Udp::VARIANTS[2]);
    let (flow, v4_peer) = (v6.flow(), mapped.caller(PEER_PORT));
    flow.note_exchange();
    see!(v4_peer.write(b"over IPv4"), flow.ours.next());
    let plain = Address::new(Family::V4.theirs(), PEER_PORT);
    for to in [mapped.theirs(PEER_PORT), plain] {
        see!(flow.ours.send_to(b"back", to, 0), v4_peer.next());
    }
}

fn each_family_has_its_own_socket(v4: Udp) {
    let only_v6 = |ours: &Socket| _ = ours.set(SOL_IPV6, IPV6_V6ONLY, 1).must();
    let flows = [Udp::VARIANTS[1].flow_with(only_v6), v4.flow()];
    flows.iter().for_each(|flow| flow.deliver(&[b"once"]));
    see!(flows[0].ours.queued(), flows[1].ours.queued());
    see!(
        flows[0]
            .ours
            .send_to(b"x", Udp::VARIANTS[2].theirs(PEER_PORT), 0)
    );
}

fn a_taken_port_is_refused(udp: Udp) {
    let (flow, second) = (udp.flow(), udp.unbound());
    for ip in [udp.socket.any(), udp.wire.ours(), udp.stranger(9)] {
        see!(second.bind(udp.name(ip, OUR_PORT)));
    }
    see!(flow.ours.bind(udp.name(udp.socket.any(), OUR_PORT + 1)));
    drop(second);
    flow.note_exchange();
}

fn the_closest_match_gets_a_datagram(udp: Udp) {
    let peers = [PEER_PORT, PEER_PORT + 1].map(|port| udp.caller(port));
    let note_receivers = |sockets: &[Socket]| {
        for peer in &peers {
            peer.write(b"x").must();
            udp.settle();
            note(
                "who got it",
                sockets
                    .iter()
                    .map(|it| it.queued().len())
                    .collect::<Vec<_>>(),
            );
        }
    };
    let mut sockets = Vec::new();
    for ip in [
        udp.socket.any(),
        udp.wire.ours(),
        udp.socket.any(),
        udp.wire.ours(),
    ] {
        sockets.push(udp.sharing(SO_REUSEADDR, ip));
        note_receivers(&sockets);
    }
    sockets[1].connect(udp.theirs(PEER_PORT)).must();
    while !sockets.is_empty() {
        note_receivers(&sockets);
        sockets.remove(sockets.len() / 2);
    }
}

fn reuseport_gives_each_peer_to_one_socket(udp: Udp) {
    let mut sockets: Vec<_> = (0..3)
        .map(|_| udp.sharing(SO_REUSEPORT, udp.socket.any()))
        .collect();
    let peers: Vec<_> = (0..60).map(|nth| udp.caller(PEER_PORT + nth)).collect();
    while !sockets.is_empty() {
        for peer in peers.iter().chain(&peers) {
            peer.write(b"x").must();
        }
        udp.settle();
        // The hash has a secret, so only these properties compare.
        let senders = |socket: &Socket| -> Vec<_> {
            socket
                .queued()
                .iter()
                .map(|it| it.from.parsed().port())
                .collect()
        };
        let all: Vec<_> = sockets.iter().map(senders).collect();
        let has_both = |ports: &Vec<u16>, port| ports.iter().filter(|it| **it == port).count() == 2;
        see!(
            all.concat().len(),
            all.iter().all(|ports| !ports.is_empty()),
            all.iter()
                .all(|ports| ports.iter().all(|port| has_both(ports, *port))),
        );
        sockets.remove(0);
    }
}

fn a_closed_socket_leaves_nothing_to_the_next(udp: Udp) {
    for _ in 0..3 {
        let flow = udp.flow();
        see!(flow.ours.queued());
        flow.note_exchange();
        flow.deliver(&[b"never read"]);
    }
}

fn duplicates_share_the_queue(udp: Udp) {
    let mut flow = udp.flow();
    flow.deliver(&[b"one", b"two", b"three"]);
    let copy = Socket::from(flow.ours.fcntl(F_DUPFD_CLOEXEC, 100));
    see!(copy.next(), flow.ours.next());
    flow.ours = copy;
    see!(flow.ours.next());
    flow.note_exchange();
}

fn a_socket_is_bound_to_a_device(udp: Udp) {
    let flow = udp.flow();
    for device in [*b"lo\0\0", *b"eth0", [0; 4]] {
        see!(flow.ours.set_value(SOL_SOCKET, SO_BINDTODEVICE, device));
        flow.deliver(&[b"by eth0"]);
        udp.settle();
        see!(flow.ours.queued(), flow.peer.error());
    }
    flow.note_exchange();
}

fn broadcast_needs_its_option(udp: Udp) {
    let (ours, peer) = (udp.bound(udp.socket.any(), OUR_PORT), udp.peer(PEER_PORT));
    let everyone = Ipv4Addr::new(198, 51, 100, 255).into();
    let send = |port| ours.send_to(b"to all", Address::new(everyone, port), 0);
    see!(
        send(PEER_PORT),
        ours.set(SOL_SOCKET, SO_BROADCAST, 1),
        send(PEER_PORT),
        peer.next()
    );
    see!(send(OUR_PORT), ours.next());
    udp.enable(&ours, IP_PKTINFO, 0);
    peer.set(SOL_SOCKET, SO_BROADCAST, 1).must();
    see!(
        peer.send_to(b"to all", Address::new(everyone, OUR_PORT), 0),
        ours.next()
    );
    udp.settle();
    see!(
        ours.queued(),
        ours.set(SOL_SOCKET, SO_BROADCAST, 0),
        send(PEER_PORT)
    );
}

fn link_local_senders_have_a_scope(_: Udp) {
    let udp = Udp::VARIANTS[1];
    let (ours, peer) = (udp.bound(udp.socket.any(), OUR_PORT), udp.peer(PEER_PORT));
    let mut to = Address::new("fe80::2".parse().expect("an address"), PEER_PORT);
    to.bytes[24..28].copy_from_slice(&our_interface().to_ne_bytes());
    see!(ours.send_to(b"question", to, 0));
    // The link-local addresses that the kernels made differ between runs.
    let question = peer.next();
    see!(question.bytes, peer.send_to(b"answer", question.from, 0));
    let answer = ours.next();
    see!(answer.bytes, &answer.from.bytes[24..28]);
}
