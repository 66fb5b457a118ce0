//! `connect`, its failures, and the names of a socket.

use std::net::Ipv4Addr;

use crate::probe::net::bind_free_port;
use crate::probe::prelude::*;
use crate::probe::waiting::lasting;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_fresh_socket).per_family(),
    scenario!(both_ends_agree_on_names),
    scenario!(names_are_cut_to_fit),
    scenario!(a_nonblocking_connect).per_family(),
    scenario!(a_connect_in_progress).once(),
    scenario!(a_connect_times_out).per_family(),
    scenario!(shutdown_ends_a_connect)
        .per_family()
        .uses_kernel(),
    scenario!(a_refused_socket_is_reused)
        .per_family()
        .uses_kernel(),
    scenario!(a_refusal_without_blocking)
        .per_family()
        .uses_kernel(),
    scenario!(dissolving_a_connection).uses_kernel(),
    scenario!(bind_before_connect).per_family(),
    scenario!(binding_only_an_address_keeps_offload).per_family(),
    scenario!(a_port_in_use_cannot_be_bound),
    scenario!(a_mapped_address_is_ipv4).once(),
    scenario!(no_route).per_family(),
    scenario!(loopback_and_our_own_address)
        .per_family()
        .uses_kernel(),
    scenario!(fast_open_connects).per_family().uses_kernel(),
    scenario!(rapid_reconnects).per_family(),
    scenario!(nobody_has_the_address).once().uses_kernel(),
    scenario!(link_local_addresses_have_a_scope)
        .once()
        .uses_kernel(),
];

pub(super) fn exchange(ours: &Socket, peer: &Socket) -> impl std::fmt::Debug + use<> {
    let there = (ours.write(b"ping"), peer.read(9));
    peer.deliver(b"pong", ours);
    (
        there,
        ours.read(9),
        peer.remote().map(|name| name.port()) == Ok(ours.local().port()),
    )
}

fn a_fresh_socket(net: Net) {
    let ours = net.socket();
    see!(
        ours.poll(),
        ours.state(),
        ours.local(),
        ours.remote(),
        ours.read(9)
    );
    see!(
        ours.write(b"x"),
        ours.accept(),
        ours.ioctl(SIOCINQ),
        ours.ioctl(SIOCOUTQ)
    );
    see!(ours.error(), ours.shutdown(SHUT_RD), ours.poll());
    for flags in [SOCK_NONBLOCK, SOCK_CLOEXEC] {
        let ours = Socket::from(call!(socket(
            net.family.domain(),
            SOCK_STREAM | flags,
            IPPROTO_TCP
        )));
        see!(ours.fcntl(F_GETFL, 0), ours.fcntl(F_GETFD, 0));
    }
}

fn both_ends_agree_on_names(net: Net) {
    let (ours, peer) = net.connection();
    see!(
        Ok(ours.local()) == peer.remote(),
        ours.remote() == Ok(peer.local())
    );
    see!(ours.connect(peer.local()), ours.listen(1), ours.accept());
    see!(
        ours.bind(Address::new(net.family.any(), 0)),
        exchange(&ours, &peer)
    );
}

fn names_are_cut_to_fit(net: Net) {
    let (ours, _peer) = net.connection();
    for room in [0, 1, 6, 16, 28, 128] {
        let [local, remote] = names(
            ours.fd,
            Address {
                len: room,
                ..Address::room()
            },
        );
        see!(local.without_port(), remote.without_port());
    }
}

/// The socket's own name and its peer's, each read into a copy of `room`.
fn names(fd: std::os::fd::RawFd, room: Address) -> [Address; 2] {
    let [mut local, mut remote] = [room; 2];
    call!(getsockname(fd, &raw mut local.bytes, &raw mut local.len)).must();
    call!(getpeername(fd, &raw mut remote.bytes, &raw mut remote.len)).must();
    [local, remote]
}

fn a_nonblocking_connect(net: Net) {
    let (ours, listener) = (net.socket().nonblocking(), net.peer_listener());
    see!(ours.connect(listener.local()));
    ours.wait_for(POLLOUT);
    see!(ours.poll(), ours.error(), ours.connect(listener.local()));
    see!(
        ours.connect(listener.local()),
        exchange(&ours, &listener.accept_as_peer())
    );
}

fn a_connect_in_progress(net: Net) {
    let (ours, listener) = (net.socket().nonblocking(), net.peer_listener());
    listener.deafen();
    see!(
        ours.connect(listener.local()),
        ours.connect(listener.local())
    );
    see!(
        ours.poll(),
        ours.state(),
        ours.error(),
        ours.read(9),
        ours.write(b"x")
    );
    see!(ours.local().ip(), ours.remote(), ours.listen(1));
    see!(
        ours.ioctl(SIOCINQ),
        ours.ioctl(SIOCOUTQ),
        ours.fcntl(F_SETFL, 0)
    );
    see!(while_blocked(|| ours.write(b"first"), |_| listener.hear()));
    see!(listener.accept_as_peer().read(9));
}

fn a_connect_times_out(net: Net) {
    let (ours, listener) = (net.socket(), net.peer_listener());
    listener.deafen();
    ours.set_value(SOL_SOCKET, SO_SNDTIMEO, timeval_millis(40))
        .must();
    see!(lasting(40, || ours.connect(listener.local())), ours.state());
    see!(
        lasting(40, || ours.connect(listener.local())),
        ours.write(b"x")
    );

    let ours = net.socket();
    ours.set(SOL_TCP, TCP_USER_TIMEOUT, 100).must();
    see!(
        lasting(100, || ours.connect(listener.local())),
        ours.poll(),
        ours.error()
    );
}

fn shutdown_ends_a_connect(net: Net) {
    let (ours, listener) = (net.socket(), net.peer_listener());
    listener.deafen();
    let end = |_| see!(ours.shutdown(SHUT_RDWR));
    see!(while_blocked(|| ours.connect(listener.local()), end));
    see!(ours.state(), ours.poll(), ours.error(), ours.read(9));
}

fn a_refused_socket_is_reused(net: Net) {
    let (ours, closed) = (net.socket(), net.peer_port());
    see!(
        ours.connect(closed.local()),
        ours.poll(),
        ours.state(),
        ours.error()
    );
    see!(
        ours.local().ip(),
        ours.remote(),
        ours.read(9),
        ours.write(b"x")
    );
    see!(ours.connect(closed.local()));
    let peer = net.connect(&ours);
    see!(exchange(&ours, &peer), ours.poll());
}

fn a_refusal_without_blocking(net: Net) {
    let (closed, listener) = (net.peer_port(), net.peer_listener());
    for way in 0..4 {
        let ours = net.socket().nonblocking();
        see!(ours.connect(closed.local()));
        ours.wait_for(POLLOUT);
        see!(ours.poll(), ours.state(), ours.remote());
        match way {
            0 => see!(ours.error(), ours.error()),
            1 => see!(ours.read(9), ours.read(9)),
            2 => see!(ours.write(b"x"), ours.write(b"x")),
            _ => {}
        }
        see!(ours.poll(), ours.connect(listener.local()), ours.poll());
        see!(ours.connect(listener.local()));
        ours.wait_for(POLLOUT);
        see!(exchange(&ours, &listener.accept_as_peer()));
    }
}

fn dissolving_a_connection(net: Net) {
    let (ours, peer) = net.connection();
    peer.deliver(b"lost", &ours);
    let nowhere = Address::new(net.family.any(), 0).with_domain(AF_UNSPEC);
    see!(
        ours.connect(nowhere),
        peer.read(9),
        ours.state(),
        ours.poll()
    );
    see!(ours.remote(), ours.read(9), ours.read(9));
    let listener = net.peer_listener();
    see!(
        ours.connect(listener.local()),
        exchange(&ours, &listener.accept_as_peer())
    );
}

fn bind_before_connect(net: Net) {
    for ip in [net.family.any(), net.family.ours()] {
        for way in ["a port", "any port", "no port yet"] {
            let ours = net.socket();
            ours.set(
                SOL_IP,
                IP_BIND_ADDRESS_NO_PORT,
                (way == "no port yet").into(),
            );
            match way {
                "a port" => drop(bind_free_port(&ours, ip)),
                _ => see!(ours.bind(Address::new(ip, 0))),
            }
            let bound = ours.local();
            see!(
                way,
                bound.ip(),
                bound.port() == 0,
                ours.bind(Address::new(ip, 0)).status().is(EINVAL)
            );
            let listener = net.peer_listener();
            see!(ours.connect(listener.local()));
            let peer = listener.accept_as_peer();
            see!(
                ours.local().ip(),
                ours.local().port() == bound.port(),
                exchange(&ours, &peer)
            );
        }
    }
    see!(net.socket().bind(Address::new(net.family.theirs(), 0)));
}

fn binding_only_an_address_keeps_offload(net: Net) {
    for ip in [net.family.any(), net.family.ours()] {
        let ours = net.socket();
        see!(ours.bind(Address::new(ip, 0)));
        let peer = net.connect(&ours);
        see!(ours.local().ip(), exchange(&ours, &peer));
    }
}

fn a_port_in_use_cannot_be_bound(net: Net) {
    let (ours, peer) = net.connection();
    see!(net.socket().bind(ours.local().into()));

    let sharing = || {
        let socket = net.socket();
        socket.set(SOL_SOCKET, SO_REUSEADDR, 1).must();
        socket
    };
    let (first, second, listener) = (sharing(), sharing(), net.peer_listener());
    let port = bind_free_port(&first, net.family.ours());
    see!(second.bind(Address::new(net.family.ours(), port)));
    see!(
        first.connect(listener.local()),
        second.connect(listener.local())
    );
    see!(
        exchange(&first, &listener.accept_as_peer()),
        exchange(&ours, &peer)
    );
}

fn a_mapped_address_is_ipv4(net: Net) {
    let listener = net.peer_listener();
    let std::net::IpAddr::V4(ip) = listener.local().ip() else {
        unreachable!("runs over IPv4")
    };
    let mapped = Address::new(ip.to_ipv6_mapped().into(), listener.local().port());
    let ours = Socket::new(Family::V6);
    see!(
        ours.connect(mapped),
        ours.local().ip(),
        ours.remote().map(|name| name.ip())
    );
    ours.assert_offloaded();
    see!(
        exchange(&ours, &listener.accept_as_peer()),
        ours.get(SOL_TCP, TCP_MAXSEG)
    );

    let ours = Socket::new(Family::V6);
    ours.set(SOL_IPV6, IPV6_V6ONLY, 1).must();
    see!(ours.connect(mapped));
}

fn no_route(net: Net) {
    let far = net.family.pick("203.0.113.9", "2001:db8:9::9");
    let ours = net.socket();
    see!(ours.connect(Address::new(far.parse().expect("an address"), 80)));
    see!(ours.poll(), ours.error());
    if net.family == Family::V4 {
        see!(ours.connect(Address::new(Ipv4Addr::new(198, 51, 100, 255).into(), 80)));
    }
}

fn loopback_and_our_own_address(net: Net) {
    let listener = net.listener();
    for ip in [net.family.loopback(), net.family.ours(), net.family.any()] {
        let ours = net.socket();
        see!(ours.connect(Address::new(ip, listener.local().port())));
        see!(
            ours.local().ip(),
            exchange(&ours, &Socket::from(listener.accept()))
        );
    }
}

fn fast_open_connects(net: Net) {
    let (ours, listener) = (net.socket(), net.peer_listener());
    let to = Address::from(listener.local());
    see!(call!(sendto(
        ours.fd,
        c"early".as_ptr(),
        5,
        MSG_FASTOPEN,
        to.pointer(),
        to.len
    )));
    let peer = listener.accept_as_peer();
    see!(peer.read(9), exchange(&ours, &peer));
}

fn rapid_reconnects(net: Net) {
    let (theirs, ours) = (net.peer_listener(), net.listener());
    for round in 0..300 {
        let socket = net.socket();
        socket.connect(theirs.local()).must();
        let pairs = [(socket, theirs.accept_as_peer()), net.accept(&ours)];
        for (ours, peer) in pairs {
            let (first, second) = if round % 2 == 0 {
                (ours, peer)
            } else {
                (peer, ours)
            };
            drop(first);
            assert_eq!(second.read(9).outcome.count(), Some(0));
        }
    }
}

fn nobody_has_the_address(_: Net) {
    let sockets =
        [(Family::V4, "198.51.100.77"), (Family::V6, "2001:db8::77")].map(|(family, ip)| {
            let ours = Socket::new(family).nonblocking();
            see!(ours.connect(Address::new(ip.parse().expect("an address"), 80)));
            ours
        });
    for ours in sockets {
        ours.wait_for(POLLOUT);
        see!(ours.poll(), ours.error());
    }
}

fn link_local_addresses_have_a_scope(net: Net) {
    let net = Net {
        family: Family::V6,
        ..net
    };
    let listener = net.peer_socket();
    see!(listener.listen(4));
    let mut to = Address::new(
        "fe80::2".parse().expect("an address"),
        listener.local().port(),
    );
    see!(net.socket().connect(to));
    let link = call!(if_nametoindex(c"eth0".as_ptr())).must() as u32;
    to.bytes[24..28].copy_from_slice(&link.to_ne_bytes());
    let ours = net.socket();
    see!(ours.connect(to));
    ours.assert_offloaded();
    let peer = listener.accept_as_peer();
    for _ in 0..2 {
        let [local, remote] = names(ours.fd, Address::room());
        see!(
            [local, remote].map(|name| name.bytes[24..28] == link.to_ne_bytes()),
            exchange(&ours, &peer)
        );
        super::handoff::demote(&ours);
    }
}
