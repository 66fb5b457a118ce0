//! Options and control messages.

use std::net::IpAddr;

use crate::probe::prelude::*;
use crate::probe::udp::{Control, Flow, OUR_PORT, Udp, our_interface};

pub const SCENARIOS: &[Scenario] = &[
    udp_scenario!(options_read_back),
    udp_scenario!(each_control_message_comes_when_asked_for),
    udp_scenario!(control_messages_are_cut_to_fit).unconnected(),
    udp_scenario!(options_set_the_header),
    udp_scenario!(control_messages_set_the_header),
    udp_scenario!(packet_info_chooses_the_source).unconnected(),
    udp_scenario!(bad_control_messages_are_refused)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_full_buffer_drops_the_newest_and_counts_them).unconnected(),
    udp_scenario!(a_datagram_needs_no_checksum_in_ipv4).once(),
    udp_scenario!(fragmenting_can_be_forbidden)
        .per_family()
        .uses_kernel(),
    udp_scenario!(a_socket_filter_is_obeyed)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_peek_offset_moves_on).once().uses_kernel(),
];

/// The options that ask for a control message, in IPv4 and IPv6.
const REQUESTS: [(c_int, c_int); 4] = [
    (IP_PKTINFO, IPV6_RECVPKTINFO),
    (IP_RECVTTL, IPV6_RECVHOPLIMIT),
    (IP_RECVTOS, IPV6_RECVTCLASS),
    (IP_RECVORIGDSTADDR, IPV6_RECVORIGDSTADDR),
];

fn set_header(udp: Udp, socket: &Socket, hops: c_int, class: c_int) -> [Outcome; 2] {
    [
        socket.set(udp.level(), udp.wire.pick(IP_TTL, IPV6_UNICAST_HOPS), hops),
        socket.set(udp.level(), udp.wire.pick(IP_TOS, IPV6_TCLASS), class),
    ]
}

/// A flow whose peer is told the hop limit and the class of what we send.
fn observed(udp: Udp) -> Flow {
    let flow = udp.flow();
    for (v4, v6) in [REQUESTS[1], REQUESTS[2]] {
        udp.enable(&flow.peer, v4, v6);
    }
    flow
}

fn options_read_back(udp: Udp) {
    let flow = udp.flow();
    flow.note_exchange();
    let general = [
        SO_TYPE,
        SO_DOMAIN,
        SO_PROTOCOL,
        SO_ACCEPTCONN,
        SO_ERROR,
        SO_RCVBUF,
        SO_SNDBUF,
        SO_REUSEADDR,
        SO_REUSEPORT,
        SO_BROADCAST,
        SO_RXQ_OVFL,
        SO_RCVLOWAT,
    ];
    let v4 = [
        IP_TTL,
        IP_TOS,
        IP_PKTINFO,
        IP_RECVERR,
        IP_MTU,
        IP_MTU_DISCOVER,
        IP_MULTICAST_TTL,
        IP_MULTICAST_LOOP,
        IP_MULTICAST_ALL,
    ];
    let v6 = [
        IPV6_V6ONLY,
        IPV6_UNICAST_HOPS,
        IPV6_TCLASS,
        IPV6_MTU,
        IPV6_MULTICAST_HOPS,
        IPV6_MULTICAST_IF,
    ];
    for (level, names) in [
        (SOL_SOCKET, &general[..]),
        (SOL_IP, &v4),
        (SOL_IPV6, &v6),
        (SOL_UDP, &[UDP_CORK, UDP_SEGMENT, UDP_GRO]),
        (SOL_TCP, &[TCP_NODELAY, TCP_INFO]),
    ] {
        names
            .iter()
            .for_each(|&name| see!((level, name, flow.ours.get(level, name))));
    }
    for (name, value) in [(SO_RCVBUF, 1), (SO_RCVBUF, 100_000), (SO_SNDBUF, 100_000)] {
        see!((
            flow.ours.set(SOL_SOCKET, name, value),
            flow.ours.get(SOL_SOCKET, name)
        ));
    }
    see!(flow.ours.set(SOL_TCP, TCP_NODELAY, 1));
    flow.note_exchange();
}

fn each_control_message_comes_when_asked_for(udp: Udp) {
    let flow = udp.flow();
    set_header(udp, &flow.peer, 33, 0xb9);
    // A dual-stack socket may ask in either family's terms.
    let v4 = REQUESTS.map(|(name, _)| (SOL_IP, name));
    let requests = v4
        .into_iter()
        .chain(REQUESTS.map(|(_, name)| (SOL_IPV6, name)));
    for value in [1, 0] {
        for (level, name) in requests.clone() {
            see!((level, name, flow.ours.set(level, name, value)));
            flow.deliver(&[b"x"]);
            see!(flow.ours.next());
        }
    }
    // What counts is the option at the time of the receive.
    flow.deliver(&[b"queued before"]);
    udp.enable(&flow.ours, IP_RECVTTL, IPV6_RECVHOPLIMIT);
    see!(flow.ours.next());
}

fn control_messages_are_cut_to_fit(udp: Udp) {
    let flow = udp.flow();
    for (v4, v6) in REQUESTS {
        udp.enable(&flow.ours, v4, v6);
    }
    flow.deliver(&[b"x"]);
    for room in [0, 15, 16, 20, 28, 32, 36, 40, 52, 56, 64, 80, 200] {
        see!((room, flow.ours.receive_message(9, room, MSG_PEEK)));
    }
}

fn options_set_the_header(udp: Udp) {
    let flow = observed(udp);
    see!(flow.send(b"default", 0), flow.peer.next());
    for (hops, class) in [(1, 0x10), (255, 0xb9), (256, 256), (-1, 0)] {
        see!(
            set_header(udp, &flow.ours, hops, class),
            flow.send(b"x", 0),
            flow.peer.next()
        );
    }
}

fn control_messages_set_the_header(udp: Udp) {
    let flow = observed(udp);
    let hops = Control::int(udp.level(), udp.wire.pick(IP_TTL, IPV6_HOPLIMIT), 7);
    let class = Control::int(udp.level(), udp.wire.pick(IP_TOS, IPV6_TCLASS), 0x2a);
    let both = [hops, class];
    for control in [&both[..1], &both[1..], &both, &[]] {
        see!(
            flow.ours.send_message(&[b"x"], flow.destination(), control),
            flow.peer.next()
        );
    }
}

/// The packet info that asks for this source address and interface.
fn packet_info(source: IpAddr, interface: c_int) -> Control {
    let interface = interface.to_ne_bytes();
    match source {
        IpAddr::V4(ip) => Control::new(
            SOL_IP,
            IP_PKTINFO,
            &[interface, ip.octets(), [0; 4]].concat(),
        ),
        IpAddr::V6(ip) => Control::new(
            SOL_IPV6,
            IPV6_PKTINFO,
            &[&ip.octets()[..], &interface].concat(),
        ),
    }
}

/// As a DNS server on the wildcard address answers.
fn packet_info_chooses_the_source(udp: Udp) {
    let flow = udp.flow();
    let (level, name) = udp
        .socket
        .pick((SOL_IP, IP_PKTINFO), (SOL_IPV6, IPV6_RECVPKTINFO));
    flow.ours.set(level, name, 1).must();
    flow.deliver(&[b"question"]);
    let question = flow.ours.next();
    see!(
        flow.ours
            .send_message(&[b"answer"], Some(question.from), &question.control),
        flow.peer.next()
    );
    for (source, interface) in [(udp.wire.ours(), 0), (udp.wire.any(), our_interface())] {
        let info = [packet_info(source, interface)];
        see!(
            flow.ours.send_message(&[b"x"], flow.destination(), &info),
            flow.peer.next()
        );
    }
}

fn bad_control_messages_are_refused(udp: Udp) {
    let (flow, level) = (udp.flow(), udp.level());
    let hops = udp.wire.pick(IP_TTL, IPV6_HOPLIMIT);
    for control in [
        Control::int(level, hops, 256),
        Control::int(level, hops, 0),
        Control::new(level, hops, &[1, 0]),
        Control::int(level, udp.wire.pick(IP_TOS, IPV6_TCLASS), 256),
        Control::int(level, udp.wire.pick(IP_PKTINFO, IPV6_PKTINFO), 0),
        Control::int(level, 999, 0),
        Control::int(SOL_SOCKET, 999, 0),
        Control::int(999, 1, 0),
        packet_info(udp.stranger(9), 0),
        packet_info(udp.wire.ours(), 999),
    ] {
        see!((
            &control,
            flow.ours
                .send_message(&[b"x"], flow.destination(), std::slice::from_ref(&control))
        ));
    }
    see!(flow.at_peer().len());
}

/// How many fit depends on what a datagram costs, which differs between drivers too.
fn a_full_buffer_drops_the_newest_and_counts_them(udp: Udp) {
    const SENT: usize = 200;
    let flow = udp.flow_with(|ours| _ = ours.set(SOL_SOCKET, SO_RCVBUF, 8192).must());
    let (other, caller) = (udp.bound(udp.socket.any(), OUR_PORT + 1), udp.peer(0));
    flow.ours.set(SOL_SOCKET, SO_RXQ_OVFL, 1).must();
    let mut dropped = 0;
    for _ in 0..2 {
        (0..SENT).for_each(|nth| flow.deliver(&[&pattern(nth, 500)]));
        caller
            .send_to(b"unharmed", Address::new(udp.wire.ours(), OUR_PORT + 1), 0)
            .must();
        let kept = flow.ours.queued();
        see!(other.next(), (2..=16_384 / 500 + 1).contains(&kept.len()));
        see!((kept.iter().enumerate()).all(|(nth, it)| it.bytes == pattern(nth, 500)));
        // Each carries the count at its arrival, unless that was zero.
        see!(kept.iter().map(|it| it.control.len()).max());
        dropped += (SENT - kept.len()) as u32;
        flow.deliver(&[b"afterwards"]);
        let counts: Vec<_> = (flow.ours.next().control.iter())
            .map(|it| (it.level, it.kind, it.data == dropped.to_ne_bytes()))
            .collect();
        let (mut memory, mut len) = ([0_u32; SK_MEMINFO_DROPS as usize + 1], 36_u32);
        call!(getsockopt(
            flow.ours.fd,
            SOL_SOCKET,
            SO_MEMINFO,
            memory.as_mut_ptr(),
            &raw mut len
        ))
        .must();
        see!(counts, memory[SK_MEMINFO_DROPS as usize] == dropped);
    }
}

fn a_datagram_needs_no_checksum_in_ipv4(udp: Udp) {
    let flow = udp.flow();
    flow.peer.set(SOL_SOCKET, SO_NO_CHECK, 1).must();
    flow.note_exchange();
}

fn fragmenting_can_be_forbidden(udp: Udp) {
    let (flow, most) = (udp.flow(), udp.most_in_a_frame());
    for mode in [
        IP_PMTUDISC_DO,
        IP_PMTUDISC_DONT,
        IP_PMTUDISC_PROBE,
        IP_PMTUDISC_WANT,
    ] {
        see!(flow.ours.set(
            udp.level(),
            udp.wire.pick(IP_MTU_DISCOVER, IPV6_MTU_DISCOVER),
            mode
        ));
        see!(
            [most, most + 1].map(|len| flow.send(&pattern(0, len), 0)),
            flow.at_peer()
        );
    }
}

fn a_socket_filter_is_obeyed(udp: Udp) {
    let flow = udp.flow();
    flow.deliver(&[b"before"]);
    flow.ours.deafen();
    flow.deliver(&[b"filtered"]);
    flow.ours.hear();
    flow.deliver(&[b"after"]);
    see!(flow.ours.queued());
}

fn a_peek_offset_moves_on(udp: Udp) {
    let flow = udp.flow();
    flow.deliver(&[b"first", b"second"]);
    see!(flow.ours.set(SOL_SOCKET, SO_PEEK_OFF, 0));
    see!(
        [(); 4].map(|()| flow.ours.recv(3, MSG_PEEK | MSG_DONTWAIT)),
        flow.ours.queued()
    );
}
