//! Socket options do what they say.

use std::time::{Duration, SystemTime};

use crate::probe::prelude::*;
use crate::probe::tap::Tap;
use crate::probe::waiting::lasting;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_receive_times_out).per_family(),
    scenario!(a_send_times_out).per_family(),
    scenario!(the_low_water_mark),
    scenario!(buffer_sizes_bound_what_is_queued),
    scenario!(nodelay_sends_what_nagle_holds),
    scenario!(uncorking_sends).per_family(),
    scenario!(maxseg_bounds_segments),
    scenario!(keepalive_finds_a_dead_peer).once(),
    scenario!(the_user_timeout_ends_retransmission).per_family(),
    scenario!(notsent_lowat_bounds_unsent_bytes).per_family(),
    scenario!(class_and_hop_limit_reach_the_wire),
    scenario!(marks_are_for_one_family).once(),
    scenario!(a_device_without_the_route)
        .per_family()
        .uses_kernel(),
    scenario!(receive_timestamps),
    scenario!(a_low_water_mark_above_the_first_window).per_family(),
];

fn a_receive_times_out(net: Net) {
    let (ours, peer) = net.connection();
    ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeval_millis(40))
        .must();
    see!(lasting(40, || ours.read(9)));
    peer.deliver(b"ab", &ours);
    see!(lasting(40, || ours.recv(9, MSG_WAITALL)));
    // A negative timeout is one that has already passed.
    see!(
        ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeval_millis(-1000)),
        ours.read(9)
    );
    ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeval_millis(0))
        .must();
    see!(while_blocked(|| ours.read(9), |_| peer.write(b"x")));
}

fn a_send_times_out(net: Net) {
    let (ours, peer) = net.connection();
    ours.set(SOL_SOCKET, SO_SNDBUF, 32_768).must();
    ours.set_value(SOL_SOCKET, SO_SNDTIMEO, timeval_millis(40))
        .must();
    let bytes = pattern(0, 2_000_000);
    see!(lasting(40, || ours
        .write(&bytes)
        .count()
        .map(|sent| sent < bytes.len())));
    ours.jam(&peer);
    see!(lasting(40, || ours.write(&bytes)));
}

fn the_low_water_mark(net: Net) {
    let (ours, peer) = net.connection();
    let set = Epoll::watching(&ours, EPOLLIN);
    ours.set(SOL_SOCKET, SO_RCVLOWAT, 5).must();
    peer.deliver(b"abc", &ours);
    see!(
        ours.poll(),
        set.ready(),
        ours.recv(1, 0),
        ours.recv(9, MSG_DONTWAIT | MSG_PEEK)
    );
    see!(while_blocked(|| ours.read(9), |_| peer.write(b"defgh")));
    peer.deliver(b"abc", &ours);
    see!(while_blocked(
        || set.wait(),
        |_| ours.set(SOL_SOCKET, SO_RCVLOWAT, 2)
    ));
    see!(ours.set(SOL_SOCKET, SO_RCVLOWAT, 5), set.ready());
    see!(
        while_blocked(|| ours.read(9), |_| peer.shutdown(SHUT_WR)),
        ours.poll()
    );
}

fn buffer_sizes_bound_what_is_queued(net: Net) {
    let (ours, peer) = net.connection_with(|ours| {
        ours.set(SOL_SOCKET, SO_SNDBUF, 20_000).must();
        ours.set(SOL_SOCKET, SO_RCVBUF, 20_000).must();
    });
    peer.set(SOL_SOCKET, SO_SNDBUF, 20_000).must();
    let (sent, received) = (ours.fill(&peer), peer.fill(&ours));
    // Linux doubles the size for its bookkeeping, and may overshoot by one large segment.
    let about_right = |len: c_int| (10_000..110_000).contains(&len);
    see!(
        ours.ioctl(SIOCOUTQ).map(about_right),
        ours.ioctl(SIOCINQ).map(about_right)
    );
    see!(
        peer.receives_pattern(0, sent),
        ours.receives_pattern(0, received)
    );
}

fn nodelay_sends_what_nagle_holds(net: Net) {
    let (ours, peer) = net.connection();
    peer.deafen();
    see!(ours.write(b"a"), ours.write(b"b"), ours.ioctl(SIOCOUTQNSD));
    see!(ours.set(SOL_TCP, TCP_NODELAY, 1), ours.ioctl(SIOCOUTQNSD));
    ours.reset();
}

fn uncorking_sends(net: Net) {
    let (ours, peer) = net.connection();
    ours.set(SOL_TCP, TCP_CORK, 1).must();
    // The cork pops by itself after 200 ms, so only a look before then shows anything.
    let (unsent, timing) = lasting(150, || (ours.write(b"abc"), ours.ioctl(SIOCOUTQNSD)).1);
    see!(unsent == Ok(3) || timing != "early");
    see!(
        ours.set(SOL_TCP, TCP_CORK, 0),
        ours.ioctl(SIOCOUTQNSD),
        peer.read(9)
    );
    see!(
        ours.set(SOL_TCP, TCP_CORK, 1),
        ours.write(b"def"),
        peer.read(9)
    );
}

fn maxseg_bounds_segments(net: Net) {
    let (ours, peer) = net.connection_with(|ours| {
        see!(
            ours.get(SOL_TCP, TCP_MAXSEG),
            ours.set(SOL_TCP, TCP_MAXSEG, 700)
        );
        see!(ours.get(SOL_TCP, TCP_MAXSEG));
    });
    see!(ours.get(SOL_TCP, TCP_MAXSEG), peer.get(SOL_TCP, TCP_MAXSEG));
    see!(
        ours.write(&pattern(0, 5000)),
        peer.receives_pattern(0, 5000)
    );
}

fn keepalive_finds_a_dead_peer(net: Net) {
    let [(alive, alive_peer), (dead, dead_peer)] = [(); 2].map(|()| net.connection());
    dead_peer.deafen();
    for ours in [&alive, &dead] {
        for name in [TCP_KEEPIDLE, TCP_KEEPINTVL] {
            ours.set(SOL_TCP, name, 1).must();
        }
        ours.set(SOL_SOCKET, SO_KEEPALIVE, 1).must();
    }
    dead.set(SOL_TCP, TCP_KEEPCNT, 1).must();
    let before = alive_peer.info().segments();
    see!(lasting(1500, || dead.read(9)), dead.poll(), dead.read(9));
    until("the live peer is probed", || {
        alive_peer.info().segments() > before
    });
    see!(alive.poll());
}

fn the_user_timeout_ends_retransmission(net: Net) {
    let (ours, peer) = net.connection();
    ours.set(SOL_TCP, TCP_USER_TIMEOUT, 100).must();
    peer.deafen();
    see!(lasting(100, || (ours.write(b"x"), ours.read(9))));
    see!(ours.poll(), ours.state(), ours.write(b"x"));
}

fn notsent_lowat_bounds_unsent_bytes(net: Net) {
    let (ours, peer) = net.connection();
    ours.set(SOL_SOCKET, SO_SNDBUF, 200_000).must();
    ours.set(SOL_TCP, TCP_NOTSENT_LOWAT, 10_000).must();
    let sent = ours.fill(&peer);
    see!(
        ours.ioctl(SIOCOUTQNSD).map(|unsent| unsent < 80_000),
        ours.poll()
    );
    let raise = |_| ours.set(SOL_TCP, TCP_NOTSENT_LOWAT, 1_000_000);
    see!(while_blocked(|| ours.poll_for(POLLOUT, -1), raise));
    see!(peer.receives_pattern(0, sent));
}

fn class_and_hop_limit_reach_the_wire(net: Net) {
    let (level, class, hops) = net.family.pick(
        (SOL_IP, IP_TOS, IP_TTL),
        (SOL_IPV6, IPV6_TCLASS, IPV6_UNICAST_HOPS),
    );
    let tap = Tap::new();
    let (ours, peer) = net.connection_with(|ours| {
        see!(ours.set(level, class, 0x28), ours.set(level, hops, 9));
    });
    let marking_of = |text: &[u8]| {
        ours.deliver(text, &peer);
        tap.find(|segment| segment.payload() == text).marking()
    };
    see!(marking_of(b"first"));
    see!(
        ours.set(level, class, 0xb8),
        ours.set(level, hops, -1),
        marking_of(b"second")
    );
}

fn marks_are_for_one_family(net: Net) {
    let (tap, listener) = (
        Tap::new(),
        Net {
            family: Family::V6,
            ..net
        }
        .listener(),
    );
    see!(
        listener.set(SOL_IP, IP_TOS, 0x28),
        listener.set(SOL_IPV6, IPV6_UNICAST_HOPS, 9)
    );
    for (family, text) in [(Family::V4, b"four"), (Family::V6, b"six.")] {
        let (ours, peer) = Net { family, ..net }.accept(&listener);
        ours.deliver(text, &peer);
        see!(tap.find(|segment| segment.payload() == text).marking());
    }
}

fn a_device_without_the_route(net: Net) {
    let (ours, listener) = (net.socket(), net.peer_listener());
    see!(ours.set_value(SOL_SOCKET, SO_BINDTODEVICE, *b"none"));
    see!(ours.set_value(SOL_SOCKET, SO_BINDTODEVICE, *b"lo"));
    ours.set_value(SOL_SOCKET, SO_SNDTIMEO, timeval_millis(40))
        .must();
    see!(ours.connect(listener.local()), listener.poll());

    let listener = net.socket();
    see!(
        listener.set_value(SOL_SOCKET, SO_BINDTODEVICE, *b"lo"),
        listener.listen(1)
    );
    see!(net.peer_socket().connect(net.address_of(&listener)));
}

fn receive_timestamps(net: Net) {
    let software = (SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE) as c_int;
    let now = || SystemTime::UNIX_EPOCH.elapsed().expect("a later time");
    for (name, value, unit) in [
        (SO_TIMESTAMP, 1, 1000),
        (SO_TIMESTAMPNS, 1, 1),
        (SO_TIMESTAMPING, software, 1),
    ] {
        let (ours, peer) = net.connection();
        see!(
            ours.set(SOL_SOCKET, name, value),
            ours.get(SOL_SOCKET, name)
        );
        let receive = |room: usize| {
            let (mut byte, mut control) = ([0], [0_u64; 16]);
            let parts = [vector_mut(&mut byte)];
            let mut header = message(&parts);
            (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), room);
            peer.deliver(b"x", &ours);
            call!(recvmsg(ours.fd, &raw mut header, 0)).must();
            (
                (
                    header.msg_controllen,
                    header.msg_flags,
                    control[0],
                    control[1],
                ),
                control,
            )
        };
        // The kernel starts to stamp packets a moment after it is first asked.
        until("a stamp comes", || receive(128).0.0 > 0);
        let before = now() - Duration::from_millis(2);
        let (header, control) = receive(128);
        let stamp = Duration::new(control[2], control[3] as u32 * unit);
        see!(
            header,
            (before..now() + Duration::from_millis(2)).contains(&stamp),
            &control[4..]
        );
        see!(receive(24).0, receive(8).0, receive(0).0);
        see!(ours.set(SOL_SOCKET, name, 0), receive(128).0);
    }
}

fn a_low_water_mark_above_the_first_window(net: Net) {
    let ((ours, peer), bytes) = (net.connection(), pattern(0, 600_000));
    ours.set(SOL_SOCKET, SO_RCVLOWAT, bytes.len() as c_int)
        .must();
    see!(while_blocked(
        || ours.poll_for(POLLIN, -1),
        |_| peer.write(&bytes)
    ));
    // Linux may call it readable while the window is full for a moment. A read that began then would
    // never be woken for the rest, which is below the mark.
    until("all has come", || ours.unread() == bytes.len());
    see!(ours.read(700_000));
}
