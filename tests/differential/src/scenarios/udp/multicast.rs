//! Joining, leaving, filtering and sending to groups.

use std::net::{IpAddr, Ipv4Addr};

use crate::probe::prelude::*;
use crate::probe::udp::{Datagram, OUR_PORT, PEER_PORT, Udp, our_interface};

pub const SCENARIOS: &[Scenario] = &[
    udp_scenario!(a_member_hears_its_groups_until_it_leaves).receives_multicast(),
    udp_scenario!(the_older_options_join_too).receives_multicast(),
    udp_scenario!(a_socket_on_the_groups_address_hears_no_other).receives_multicast(),
    udp_scenario!(a_join_may_come_before_the_bind).receives_multicast(),
    udp_scenario!(only_the_named_sources_are_heard).receives_multicast(),
    udp_scenario!(a_source_is_blocked).receives_multicast(),
    udp_scenario!(each_member_gets_one_copy).receives_multicast(),
    udp_scenario!(a_blocked_member_leaves_the_others_their_copies).receives_multicast(),
    udp_scenario!(a_datagram_names_its_group).receives_multicast(),
    udp_scenario!(each_wait_ends_with_a_datagram).receives_multicast(),
    udp_scenario!(a_connected_member_hears_one_sender)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_wildcard_socket_hears_the_groups_of_others)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_whole_filter_is_set_and_read)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(datagrams_above_the_mtu_arrive_whole)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(nothing_is_lost_or_repeated_as_members_come_and_go)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(source_specific_joins_count_against_the_limit)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_group_is_joined_on_loopback_too)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(bad_requests_are_refused)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(sending_obeys_the_interface_and_the_ttl).unconnected(),
    udp_scenario!(the_loop_option_decides_who_hears_it_here)
        .unconnected()
        .uses_kernel(),
];

/// The peer's sender, from its own address and from another.
struct Feed {
    udp: Udp,
    senders: [Socket; 2],
}

impl Feed {
    fn new(udp: Udp) -> Self {
        let senders = Self::sources(udp).map(|source| udp.peer_at(source, PEER_PORT));
        senders
            .iter()
            .for_each(|sender| _ = udp.choose_interface(sender).must());
        Self { udp, senders }
    }

    fn sources(udp: Udp) -> [IpAddr; 2] {
        [udp.wire.theirs(), udp.stranger(9)]
    }

    fn send(&self, source: usize, group: u8, bytes: &[u8]) {
        let to = Address::new(self.udp.group(group), OUR_PORT);
        self.senders[source].send_to(bytes, to, 0).must();
    }

    /// Each source sends to groups 1 and 2. Gives what each socket then has.
    fn heard_by<const N: usize>(&self, sockets: [&Socket; N]) -> [Vec<String>; N] {
        for (source, group) in [(0, 1), (1, 1), (0, 2), (1, 2)] {
            self.send(source, group, format!("{source} to {group}").as_bytes());
            self.udp.settle();
        }
        // The ring may carry one group and the kernel the other.
        sockets.map(|socket| {
            let mut heard = texts(socket.queued());
            heard.sort();
            heard
        })
    }
}

fn texts(datagrams: Vec<Datagram>) -> Vec<String> {
    datagrams
        .iter()
        .map(|it| it.bytes.escape_ascii().to_string())
        .collect()
}

/// Waits until the rings carry the socket's groups, where they can.
fn wait_for_groups(socket: &Socket) {
    if std::env::var("WARMWIRE_BACKEND").is_ok_and(|name| name != "xdp") {
        socket.wait_until_offloaded();
    }
}

/// A socket on the shared wildcard port, which hears only the groups that it joins itself.
fn exclusive(udp: Udp) -> Socket {
    let socket = udp.sharing(SO_REUSEADDR, udp.socket.any());
    let all = udp.wire.pick(IP_MULTICAST_ALL, IPV6_MULTICAST_ALL);
    socket.set(udp.level(), all, 0).must();
    socket
}

fn member(udp: Udp, group: u8) -> Socket {
    let socket = exclusive(udp);
    udp.join(&socket, group);
    wait_for_groups(&socket);
    socket
}

/// Changes a membership of group 1.
fn change(udp: Udp, socket: &Socket, option: c_int, source: Option<IpAddr>) -> Outcome {
    let outcome = udp.change_group(socket, option, udp.group(1), source);
    wait_for_groups(socket);
    outcome
}

fn a_member_hears_its_groups_until_it_leaves(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), udp.bound(udp.socket.any(), OUR_PORT));
    see!(
        feed.heard_by([&ours]),
        change(udp, &ours, MCAST_JOIN_GROUP, None),
        feed.heard_by([&ours])
    );
    udp.join(&ours, 2);
    wait_for_groups(&ours);
    see!(feed.heard_by([&ours]));
    feed.send(0, 1, b"queued before");
    let other_port = Address::new(udp.group(1), OUR_PORT + 1);
    feed.senders[0]
        .send_to(b"another port", other_port, 0)
        .must();
    udp.settle();
    see!(
        change(udp, &ours, MCAST_LEAVE_GROUP, None),
        feed.heard_by([&ours])
    );
    see!(
        change(udp, &ours, MCAST_JOIN_GROUP, None),
        feed.heard_by([&ours]),
        ours.close()
    );
    // The memberships went with the socket.
    see!(feed.heard_by([&udp.bound(udp.socket.any(), OUR_PORT)]));
}

fn the_older_options_join_too(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), udp.bound(udp.socket.any(), OUR_PORT));
    let index = our_interface().to_ne_bytes();
    let bytes = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let [group, address, source] = [udp.group(1), udp.wire.ours(), udp.wire.theirs()].map(bytes);
    let any_source = [IP_ADD_MEMBERSHIP, IP_DROP_MEMBERSHIP];
    let requests = match udp.wire {
        Family::V4 => vec![
            (any_source, [&group[..], &address].concat()),
            (any_source, [&group[..], &[0; 4], &index].concat()),
            (
                [IP_ADD_SOURCE_MEMBERSHIP, IP_DROP_SOURCE_MEMBERSHIP],
                [group, address, source].concat(),
            ),
        ],
        Family::V6 => [index, [0; 4]]
            .map(|index| {
                (
                    [IPV6_ADD_MEMBERSHIP, IPV6_DROP_MEMBERSHIP],
                    [&group[..], &index].concat(),
                )
            })
            .into(),
    };
    for (options, request) in requests {
        for option in options {
            see!(call!(setsockopt(
                ours.fd,
                udp.level(),
                option,
                request.as_ptr(),
                request.len()
            )));
            wait_for_groups(&ours);
            see!(feed.heard_by([&ours]));
        }
    }
}

fn a_socket_on_the_groups_address_hears_no_other(udp: Udp) {
    let feed = Feed::new(udp);
    let sockets = [1, 2].map(|group| {
        let socket = udp.sharing(SO_REUSEADDR, udp.group(group));
        udp.join(&socket, group);
        wait_for_groups(&socket);
        socket
    });
    see!(feed.heard_by(sockets.each_ref()));
}

fn a_join_may_come_before_the_bind(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), udp.unbound());
    udp.join(&ours, 1);
    see!(ours.bind(udp.name(udp.socket.any(), OUR_PORT)));
    wait_for_groups(&ours);
    see!(feed.heard_by([&ours]));
}

fn only_the_named_sources_are_heard(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), udp.bound(udp.socket.any(), OUR_PORT));
    for option in [MCAST_JOIN_SOURCE_GROUP, MCAST_LEAVE_SOURCE_GROUP] {
        for source in Feed::sources(udp) {
            see!((
                change(udp, &ours, option, Some(source)),
                feed.heard_by([&ours])
            ));
        }
    }
}

fn a_source_is_blocked(udp: Udp) {
    let (feed, ours, other) = (Feed::new(udp), member(udp, 1), member(udp, 1));
    for option in [MCAST_BLOCK_SOURCE, MCAST_UNBLOCK_SOURCE] {
        for source in Feed::sources(udp) {
            see!((
                change(udp, &ours, option, Some(source)),
                feed.heard_by([&ours, &other])
            ));
        }
    }
}

fn each_member_gets_one_copy(udp: Udp) {
    let feed = Feed::new(udp);
    let [first, second, third] = [1, 1, 2].map(|group| member(udp, group));
    let specific = exclusive(udp);
    change(
        udp,
        &specific,
        MCAST_JOIN_SOURCE_GROUP,
        Some(udp.stranger(9)),
    )
    .must();
    see!(
        feed.heard_by([&first, &second, &third, &specific]),
        first.close()
    );
    see!(feed.heard_by([&second, &third, &specific]), second.close());
    see!(feed.heard_by([&third, &specific]));
    drop((third, specific));
    // Unlike unicast, it is not divided among these.
    let sharers = [(); 2].map(|()| udp.sharing(SO_REUSEPORT, udp.socket.any()));
    sharers.iter().for_each(|socket| udp.join(socket, 1));
    sharers.iter().for_each(wait_for_groups);
    see!(feed.heard_by(sharers.each_ref()));
}

fn a_blocked_member_leaves_the_others_their_copies(udp: Udp) {
    let feed = Feed::new(udp);
    let members = [1, 1].map(|group| member(udp, group));
    for (blocked, other) in [(0, 1), (1, 0), (0, 1)] {
        let send = |_| feed.send(0, 1, b"for both");
        see!(
            while_blocked(|| members[blocked].receive_from(9, 0), send),
            members[other].next()
        );
    }
}

fn a_datagram_names_its_group(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), member(udp, 1));
    udp.enable(&ours, IP_PKTINFO, IPV6_RECVPKTINFO);
    udp.enable(&ours, IP_RECVTTL, IPV6_RECVHOPLIMIT);
    feed.send(0, 1, b"x");
    see!(ours.next());
}

fn each_wait_ends_with_a_datagram(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), member(udp, 1));
    let (set, send) = (Epoll::watching(&ours, EPOLLIN | EPOLLET), |_| {
        feed.send(0, 1, b"wake")
    });
    see!(while_blocked(|| ours.receive_from(9, 0), send));
    see!(
        while_blocked(|| ours.poll_for(POLLIN, -1), send),
        ours.unread(),
        ours.read(9)
    );
    see!(
        while_blocked(|| set.wait(), send),
        set.ready(),
        ours.read(9)
    );
}

fn a_connected_member_hears_one_sender(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), udp.sharing(SO_REUSEADDR, udp.group(1)));
    udp.join(&ours, 1);
    see!(ours.connect(udp.theirs(PEER_PORT)), feed.heard_by([&ours]));
}

/// That is Linux's default, `IP_MULTICAST_ALL`.
fn a_wildcard_socket_hears_the_groups_of_others(udp: Udp) {
    let (feed, bystander) = (Feed::new(udp), udp.sharing(SO_REUSEADDR, udp.socket.any()));
    let ours = member(udp, 1);
    see!(feed.heard_by([&ours, &bystander]));
    // This member is on no port at all.
    let elsewhere = udp.unbound();
    udp.join(&elsewhere, 2);
    see!(
        feed.heard_by([&ours, &bystander]),
        ours.close(),
        feed.heard_by([&bystander])
    );
    see!(elsewhere.close(), feed.heard_by([&bystander]));
}

fn a_whole_filter_is_set_and_read(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), member(udp, 1));
    // A `struct group_filter`.
    let filter = |mode: c_int, sources: &[IpAddr]| {
        let mut bytes = (our_interface() as u64).to_ne_bytes().to_vec();
        bytes.extend(Address::new(udp.group(1), 0).bytes);
        bytes.extend(
            [mode, sources.len() as c_int]
                .map(c_int::to_ne_bytes)
                .as_flattened(),
        );
        bytes.extend(
            sources
                .iter()
                .flat_map(|&source| Address::new(source, 0).bytes),
        );
        bytes
    };
    let sources = Feed::sources(udp);
    for (mode, sources) in [
        (MCAST_INCLUDE, &sources[1..]),
        (MCAST_EXCLUDE, &sources[1..]),
        (MCAST_EXCLUDE, &[]),
        (MCAST_INCLUDE, &[]),
    ] {
        let (wanted, mut read) = (filter(mode, sources), filter(9, &[udp.wire.any(); 2]));
        let mut len = read.len() as socklen_t;
        see!(call!(setsockopt(
            ours.fd,
            udp.level(),
            MCAST_MSFILTER,
            wanted.as_ptr(),
            wanted.len()
        )));
        see!(call!(getsockopt(
            ours.fd,
            udp.level(),
            MCAST_MSFILTER,
            read.as_mut_ptr(),
            &raw mut len
        )));
        see!(len, read.starts_with(&wanted), feed.heard_by([&ours]));
    }
}

fn datagrams_above_the_mtu_arrive_whole(udp: Udp) {
    let (feed, members) = (Feed::new(udp), [member(udp, 1), member(udp, 1)]);
    for len in [
        udp.most_in_a_frame(),
        udp.most_in_a_frame() + 1,
        9001,
        65_507,
    ] {
        feed.send(0, 1, &pattern(0, len));
        udp.settle();
        see!(members.each_ref().map(Socket::queued));
    }
    let listener = udp.peer_at(udp.group(2), PEER_PORT);
    udp.join(&listener, 2);
    udp.choose_interface(&members[0]).must();
    see!(
        members[0].send_to(&pattern(0, 9001), udp.name(udp.group(2), PEER_PORT), 0),
        listener.next()
    );
}

/// Nothing here waits for the rings, so datagrams arrive while their way changes.
fn nothing_is_lost_or_repeated_as_members_come_and_go(udp: Udp) {
    let (feed, steady) = (Feed::new(udp), exclusive(udp));
    udp.join(&steady, 1);
    for round in 0..10 {
        let passing = exclusive(udp);
        udp.join(&passing, 1);
        for nth in 0..20 {
            feed.send(0, 1, format!("{round}.{nth}").as_bytes());
        }
        udp.settle();
        see!(texts(steady.queued()), texts(passing.queued()));
    }
}

/// Joins on `lo`, which no ring serves.
fn join_on_loopback(udp: Udp, socket: &Socket, group: u8) -> Outcome {
    let request = [
        &1_u64.to_ne_bytes()[..],
        &Address::new(udp.group(group), 0).bytes,
    ]
    .concat();
    call!(setsockopt(
        socket.fd,
        udp.level(),
        MCAST_JOIN_GROUP,
        request.as_ptr(),
        request.len()
    ))
}

/// `igmp_max_memberships` is 20.
fn source_specific_joins_count_against_the_limit(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), exclusive(udp));
    let source = Some(udp.wire.theirs());
    for group in 1..=23 {
        see!(match group % 7 {
            0 => join_on_loopback(udp, &ours, group),
            _ => udp.change_group(&ours, MCAST_JOIN_SOURCE_GROUP, udp.group(group), source),
        });
    }
    see!(feed.heard_by([&ours]));
    // That leaves the socket to the kernel.
    see!(ours.set(SOL_UDP, UDP_CORK, 1));
    (1..=23).for_each(|group| feed.send(0, group, &[group]));
    udp.settle();
    see!(texts(ours.queued()));
}

fn a_group_is_joined_on_loopback_too(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), member(udp, 1));
    see!(
        join_on_loopback(udp, &ours, 1),
        join_on_loopback(udp, &ours, 2)
    );
    udp.join(&ours, 2);
    see!(feed.heard_by([&ours]));
}

fn bad_requests_are_refused(udp: Udp) {
    let (feed, ours) = (Feed::new(udp), member(udp, 1));
    let (group, source) = (udp.group(1), Some(udp.wire.theirs()));
    let other_family = Udp::VARIANTS[udp.wire.pick(1, 0)].group(1);
    for (option, group, source) in [
        (MCAST_JOIN_GROUP, group, None),
        (MCAST_JOIN_GROUP, udp.wire.theirs(), None),
        (MCAST_JOIN_GROUP, other_family, None),
        (MCAST_LEAVE_GROUP, udp.group(2), None),
        (MCAST_UNBLOCK_SOURCE, group, source),
        (MCAST_BLOCK_SOURCE, udp.group(2), source),
        (MCAST_JOIN_SOURCE_GROUP, group, None),
    ] {
        see!((option, udp.change_group(&ours, option, group, source)));
    }
    let missing = [
        u32::from_ne_bytes(Ipv4Addr::new(233, 252, 0, 2).octets()),
        0,
        999,
    ];
    see!(
        ours.set_value(SOL_IP, IP_ADD_MEMBERSHIP, missing),
        ours.set(SOL_IP, IP_ADD_MEMBERSHIP, 0)
    );
    see!(
        ours.set_value(SOL_IP, IP_MULTICAST_IF, missing),
        ours.set(SOL_IP, IP_MULTICAST_TTL, 256)
    );
    // No route says where an IPv4 group is.
    see!(
        ours.send_to(b"x", udp.name(udp.group(3), PEER_PORT), 0),
        feed.heard_by([&ours])
    );
}

fn sending_obeys_the_interface_and_the_ttl(udp: Udp) {
    let (ours, listener) = (udp.bound(udp.socket.any(), OUR_PORT), udp.peer(PEER_PORT));
    let to = udp.name(udp.group(3), PEER_PORT);
    // An older kernel does not announce this host's members, so it must send what may loop back.
    if !warmwire_harness::is_linux_at_least(6, 13) {
        let option = udp.wire.pick(IP_MULTICAST_LOOP, IPV6_MULTICAST_LOOP);
        ours.set(udp.level(), option, 0).must();
    }
    udp.join(&listener, 3);
    udp.enable(&listener, IP_RECVTTL, IPV6_RECVHOPLIMIT);
    udp.enable(&listener, IP_PKTINFO, IPV6_RECVPKTINFO);
    see!(
        udp.choose_interface(&ours),
        ours.send_to(b"default", to, 0),
        listener.next()
    );
    for hops in [32, 255, -1] {
        see!(ours.set(
            udp.level(),
            udp.wire.pick(IP_MULTICAST_TTL, IPV6_MULTICAST_HOPS),
            hops
        ));
        see!(ours.send_to(b"x", to, 0), listener.next());
    }
    if let IpAddr::V4(address) = udp.wire.ours() {
        see!(ours.set_value(SOL_IP, IP_MULTICAST_IF, address.octets()));
        see!(ours.send_to(b"by address", to, 0), listener.next());
    }
    see!(ours.connect(to));
    ours.wait_until_offloaded();
    see!(ours.write(b"connected"), listener.next());
}

fn the_loop_option_decides_who_hears_it_here(udp: Udp) {
    let (ours, far) = (
        udp.bound(udp.socket.any(), OUR_PORT + 1),
        udp.peer(OUR_PORT),
    );
    udp.choose_interface(&ours).must();
    udp.join(&far, 1);
    let send = || {
        ours.send_to(b"x", udp.name(udp.group(1), OUR_PORT), 0)
            .must();
        udp.settle();
    };
    send();
    // This member comes after the sender has found that there is none.
    let near = member(udp, 1);
    for (looping, hops) in [(1, 1), (0, 1), (1, 0), (1, 1)] {
        see!(ours.set(
            udp.level(),
            udp.wire.pick(IP_MULTICAST_LOOP, IPV6_MULTICAST_LOOP),
            looping
        ));
        see!(ours.set(
            udp.level(),
            udp.wire.pick(IP_MULTICAST_TTL, IPV6_MULTICAST_HOPS),
            hops
        ));
        send();
        see!(near.queued(), far.queued());
    }
}
