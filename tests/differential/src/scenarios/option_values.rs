//! Socket options read back, and are inherited, as on Linux.

use crate::probe::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(usual_options_reach_the_kernel_but_not_the_next_socket).hands_off(),
    scenario!(defaults),
    scenario!(values_set_on_a_connection),
    scenario!(values_set_beforehand),
    scenario!(a_later_change_to_a_listener_is_inherited).per_family(),
    scenario!(structures_and_names).uses_kernel(),
    scenario!(defaults_end_no_offload),
    scenario!(short_buffers),
    scenario!(tcp_info_tells_the_story),
];

macro_rules! options {
    ($($level:ident $name:ident $values:expr;)+) => {
        &[$((stringify!($name), $level, $name, &$values)),+]
    };
}

/// The last value of each is valid, and differs from the default.
const INTEGERS: &[(&str, c_int, c_int, &[c_int])] = options! {
    SOL_SOCKET SO_REUSEADDR [0, 7];
    SOL_SOCKET SO_KEEPALIVE [0, -1];
    SOL_SOCKET SO_SNDBUF [0, -1, 1 << 30, 50_000];
    SOL_SOCKET SO_RCVBUF [0, -1, 1 << 30, 60_000];
    SOL_SOCKET SO_RCVLOWAT [0, -1, 1 << 30, 3];
    SOL_SOCKET SO_SNDLOWAT [5];
    SOL_SOCKET SO_PRIORITY [0, 5];
    SOL_SOCKET SO_BUSY_POLL [-1, 0];
    SOL_SOCKET SO_TIMESTAMP [0, 1];
    SOL_SOCKET SO_TIMESTAMPNS [0, 1];
    SOL_TCP TCP_NODELAY [0, 2];
    SOL_TCP TCP_CORK [0, 1];
    SOL_TCP TCP_KEEPIDLE [0, 40_000, 77];
    SOL_TCP TCP_KEEPINTVL [0, 40_000, 11];
    SOL_TCP TCP_KEEPCNT [0, 128, 4];
    SOL_TCP TCP_SYNCNT [0, 128, 3];
    SOL_TCP TCP_USER_TIMEOUT [-1, 90_000];
    SOL_TCP TCP_NOTSENT_LOWAT [-1, 20_000];
    SOL_TCP TCP_INQ [0, 2, 1];
    SOL_TCP TCP_THIN_LINEAR_TIMEOUTS [0, 2, 1];
    SOL_TCP TCP_THIN_DUPACK [0, 2, 1];
    SOL_TCP TCP_LINGER2 [-5, 0, 9000, 17];
    SOL_SOCKET SO_ZEROCOPY [0, 2, 1];
    SOL_SOCKET SO_NO_CHECK [0, 1];
    SOL_SOCKET SO_RXQ_OVFL [0, 1];
    SOL_IP IP_MTU_DISCOVER [6, 0, 5, 2];
    SOL_IP IP_RECVERR [0, 3];
    SOL_IP IP_RECVORIGDSTADDR [0, 1];
    SOL_IP IP_MULTICAST_LOOP [1, 0];
    SOL_IPV6 IPV6_MTU_DISCOVER [6, 0, 5, 2];
    SOL_IPV6 IPV6_RECVERR [0, 3];
    SOL_IP IP_TOS [0xff, 0x10];
    SOL_IP IP_TTL [0, 256, -1, 33];
    SOL_IPV6 IPV6_TCLASS [256, -1, 0x20];
    SOL_IPV6 IPV6_UNICAST_HOPS [256, -1, 44];
};

fn read_all(ours: &Socket, with_buffers: bool) {
    for &(label, level, name, _) in INTEGERS {
        // Their defaults grow with the traffic.
        if with_buffers || !label.ends_with("BUF") {
            note(label, ours.get(level, name));
        }
    }
}

fn set_all(ours: &Socket) {
    for &(label, level, name, values) in INTEGERS {
        for &value in values {
            note(
                label,
                (value, ours.set(level, name, value), ours.get(level, name)),
            );
        }
    }
}

fn defaults(net: Net) {
    let (ours, _peer) = net.connection_with(|fresh| read_all(fresh, true));
    read_all(&ours, false);
    let is_modest = |size| (16_384..=1 << 20).contains(&size);
    see!([SO_SNDBUF, SO_RCVBUF].map(|name| ours.get(SOL_SOCKET, name).map(is_modest)));
    for name in [
        SO_TYPE,
        SO_DOMAIN,
        SO_PROTOCOL,
        SO_ERROR,
        SO_ACCEPTCONN,
        SO_OOBINLINE,
    ] {
        see!((
            name,
            ours.get(SOL_SOCKET, name),
            ours.set(SOL_SOCKET, name, 0)
        ));
    }
    see!(
        ours.get(SOL_TCP, TCP_MAXSEG),
        ours.get(SOL_TCP, TCP_QUICKACK)
    );
    see!(ours.get(SOL_IP, IP_MTU), ours.get(SOL_IPV6, IPV6_MTU));
    see!(
        ours.get(SOL_IPV6, IPV6_V6ONLY),
        ours.set(SOL_IPV6, IPV6_V6ONLY, 1)
    );
    see!(ours.get_bytes(SOL_IP, IP_OPTIONS, 8));
    see!(
        ours.get_bytes(SOL_SOCKET, SO_PEERNAME, 2),
        ours.get_bytes(SOL_SOCKET, SO_PEERNAME, 99)
    );
    see!(
        ours.set(SOL_TCP, TCP_FASTOPEN, 5),
        ours.set(SOL_TCP, TCP_FASTOPEN_CONNECT, 1)
    );
}

/// Sets each plain option of each level to what a new socket has.
fn defaults_end_no_offload(net: Net) {
    // These read back as something else than they set, or are answered from the connection.
    let left_out = [
        (SOL_SOCKET, SO_SNDBUF),
        (SOL_SOCKET, SO_RCVBUF),
        (SOL_SOCKET, SO_BUF_LOCK),
        (SOL_TCP, TCP_CONGESTION),
        (SOL_TCP, TCP_ULP),
        (SOL_IPV6, IPV6_ADDRFORM),
    ];
    let new = net.peer_socket();
    let set_defaults = |ours: &Socket| {
        let mut accepted = Vec::new();
        for level in [SOL_SOCKET, SOL_TCP, SOL_IP, SOL_IPV6] {
            // Netfilter's options start at 64 on the levels of IP.
            let last = if level == SOL_IP { 63 } else { 79 };
            let is_netfilter = |name| level == SOL_IPV6 && matches!(name, 64 | 65 | 68 | 69);
            for name in (1..=last).filter(|&it| !left_out.contains(&(level, it))) {
                let (mut value, mut len) = ([0_u8; 32], 32 as socklen_t);
                let (to, room) = (value.as_mut_ptr(), &raw mut len);
                if !is_netfilter(name)
                    && call!(getsockopt(new.fd, level, name, to, room)).count() == Some(0)
                    && (4..=8).contains(&len)
                    && call!(setsockopt(ours.fd, level, name, to, len)).count() == Some(0)
                {
                    accepted.push((level, name));
                }
            }
        }
        assert!(accepted.contains(&(SOL_SOCKET, SO_MAX_PACING_RATE)));
        see!(accepted);
        see!(
            ours.set(SOL_SOCKET, SO_MAX_PACING_RATE, -1),
            ours.set(SOL_SOCKET, SO_BUF_LOCK, 0),
            ours.set(SOL_IPV6, IPV6_MTU, 0),
            ours.set_value(SOL_SOCKET, SO_BINDTODEVICE, [0_u8; 0])
        );
    };
    let (ours, peer) = net.connection_with(set_defaults);
    set_defaults(&ours);
    ours.assert_offloaded();
    see!(ours.write(b"abc"), peer.read(9));
}

fn values_set_on_a_connection(net: Net) {
    let (ours, peer) = net.connection();
    set_all(&ours);
    for value in [0, 1] {
        see!(
            ours.set(SOL_TCP, TCP_QUICKACK, value),
            ours.get(SOL_TCP, TCP_QUICKACK)
        );
    }
    see!(
        ours.set(SOL_TCP, TCP_MAXSEG, 1),
        ours.set(SOL_TCP, TCP_MAXSEG, 40_000)
    );
    see!(peer.write(b"abc"), ours.read(9));
}

fn values_set_beforehand(net: Net) {
    let (ours, peer) = net.connection_with(set_all);
    read_all(&ours, true);
    see!(peer.write(b"abc"), ours.read(9));
}

fn a_later_change_to_a_listener_is_inherited(net: Net) {
    let listener = net.listener();
    set_all(&listener);
    read_all(&net.accept(&listener).0, true);
}

fn structures_and_names(net: Net) {
    let (ours, peer) = net.connection_with(|ours| {
        see!(ours.set_value(SOL_SOCKET, SO_LINGER, [5, 9]));
        see!(ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeval_millis(70_500)));
        see!(ours.set_value(SOL_SOCKET, SO_SNDTIMEO, timeval_millis(80_500)));
        see!(ours.set_value(SOL_TCP, TCP_CONGESTION, *b"reno"));
        see!(ours.set_value(SOL_SOCKET, SO_BINDTODEVICE, *b"eth0"));
    });
    for name in [SO_LINGER, SO_RCVTIMEO, SO_SNDTIMEO, SO_BINDTODEVICE] {
        see!(ours.get_bytes(SOL_SOCKET, name, 16));
    }
    see!(ours.get_bytes(SOL_TCP, TCP_CONGESTION, 20));
    see!(ours.set_value(SOL_TCP, TCP_CONGESTION, *b"none such"));
    see!(ours.set_value(SOL_TCP, TCP_CONGESTION, *b"reno\0"));
    see!(ours.set_value(SOL_SOCKET, SO_RCVTIMEO, [0_i64, 1_000_000]));
    see!(ours.write(b"x"), peer.read(9));
}

fn short_buffers(net: Net) {
    let (ours, _peer) = net.connection();
    ours.set(SOL_TCP, TCP_NODELAY, 1).must();
    for room in [0, 1, 3, 8] {
        see!(
            ours.get_bytes(SOL_TCP, TCP_NODELAY, room),
            ours.get_bytes(SOL_TCP, TCP_MAXSEG, room)
        );
        see!(
            ours.get_bytes(SOL_SOCKET, SO_ERROR, room),
            ours.get_bytes(SOL_IP, IP_TTL, room)
        );
    }
    see!(
        ours.get_bytes(SOL_TCP, TCP_INFO, 0),
        ours.get_bytes(SOL_TCP, TCP_INFO, 2)
    );
    see!(
        ours.set_value(SOL_TCP, TCP_NODELAY, 0_u8),
        ours.set_value(SOL_SOCKET, SO_LINGER, 1)
    );
    see!(
        ours.set_value(SOL_IP, IP_TTL, 9_u8),
        ours.get(SOL_IP, IP_TTL)
    );
    see!(
        ours.set_value(SOL_TCP, TCP_NODELAY, 0_u64),
        ours.get(SOL_TCP, TCP_NODELAY)
    );
}

fn tcp_info_tells_the_story(net: Net) {
    let (ours, peer) = net.connection();
    // Linux counts the SYN.
    let opening = ours.info().bytes_acknowledged();
    peer.deliver(&pattern(0, 3000), &ours);
    ours.deliver(&pattern(0, 5000), &peer);
    ours.wait_for_acknowledgement(&peer);
    let info = ours.info();
    // Timestamps, selective acknowledgements and window scaling.
    see!(info.state(), info.options() & 7, info.rtt() > 0);
    see!(info.send_mss(), info.advertised_mss(), info.path_mtu());
    see!(
        info.bytes_received(),
        info.bytes_acknowledged() - opening,
        info.unacknowledged(),
        info.unsent()
    );
    see!(info.segments() > 2, info.send_window() > 0);
}

fn usual_options_reach_the_kernel_but_not_the_next_socket(net: Net) {
    let usual = [
        (SOL_TCP, TCP_NODELAY, 1),
        (SOL_TCP, TCP_CORK, 1),
        (SOL_SOCKET, SO_KEEPALIVE, 1),
        (SOL_TCP, TCP_KEEPIDLE, 32767),
        (SOL_TCP, TCP_KEEPINTVL, 32767),
        (SOL_TCP, TCP_KEEPCNT, 127),
    ];
    let read = |socket: &Socket| usual.map(|(level, name, _)| socket.get(level, name));
    for hands_off in [false, true] {
        let (ours, _peer) = net.connection();
        for (level, name, most) in usual {
            see!(ours.set(level, name, most), ours.set(level, name, most + 1));
        }
        if hands_off {
            super::handoff::demote(&ours);
            see!(read(&ours));
        }
        see!(ours.close(), read(&net.socket()));
    }
}
