//! Rules keep exactly their datagrams from the kernel, or divert them.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SocketType, ipproto, sockopt};
use rustix::thread::CapabilitySet;
use warmwire_harness::{
    CLIENT_V4, Host, PATIENCE, Pair, SERVER_V4, is_real_root, skip, wait_until,
};
use warmwire_host::keeper::{Door, Session};
use warmwire_ring::{DatagramRule, Opened};

use crate::rig::*;
use crate::tenancy::diverted_ring;

const PORT: u16 = 5000;
/// Three fragments, in either family.
const LONG: usize = 4000;
const GROUPS: [&str; 2] = ["233.252.0.1", "ff05::db8:0:1"];
const TRACKING: &str =
    "nft 'add table inet t; add chain inet t in { type filter hook input priority 0; }
                             add rule inet t in ct state invalid drop'";

fn port(address: IpAddr, port: u16) -> DatagramRule {
    let local = (address, port).into();
    DatagramRule::Port { local }
}

fn flow_from((local, remote): (IpAddr, IpAddr), remote_port: u16) -> DatagramRule {
    let (local, remote) = ((local, PORT).into(), (remote, remote_port).into());
    DatagramRule::Flow { local, remote }
}

fn both_ports() -> [DatagramRule; 2] {
    FAMILIES.map(|(local, _)| port(local, PORT))
}

fn bind(address: impl std::net::ToSocketAddrs) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn new_session() -> Session {
    Door::launch(&launcher()).unwrap().enter().unwrap()
}

/// Sends `len` bytes from `peer`, and returns once the calling thread's kernel has dealt with them.
fn send(peer: &Host, (local, remote): (IpAddr, IpAddr), from: u16, to: SocketAddr, len: usize) {
    let follower = bind((local, 0));
    let sender = peer.enter(|| {
        let family = [AddressFamily::INET, AddressFamily::INET6][usize::from(remote.is_ipv6())];
        let socket = net::socket_with(family, SocketType::DGRAM, net::SocketFlags::CLOEXEC, None);
        UdpSocket::from(socket.unwrap())
    });
    // Another test's fork may still have a copy of the last sender.
    sockopt::set_socket_reuseaddr(&sender, true).unwrap();
    net::bind(&sender, &SocketAddr::new(remote, from)).unwrap();
    // On one processor, frames keep their order. The thread stays there for later calls.
    let mut one = rustix::thread::CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &one).unwrap();
    sender.send_to(&noise(1, len), to).unwrap();
    sender.send_to(b"", follower.local_addr().unwrap()).unwrap();
    follower.recv(&mut [0]).unwrap();
}

fn has_received(socket: &UdpSocket, len: usize) -> bool {
    let mut bytes = vec![0; 2 * LONG];
    let found = net::recv(socket, &mut bytes[..], RecvFlags::DONTWAIT);
    found
        .map(|(found, _)| assert!(bytes[..found] == noise(1, len)))
        .is_ok()
}

/// Whether the kernel gives `socket` a datagram from the server.
fn arrives(
    net: &Pair,
    socket: &UdpSocket,
    family: (IpAddr, IpAddr),
    from: u16,
    len: usize,
) -> bool {
    let to = SocketAddr::new(family.0, socket.local_addr().unwrap().port());
    send(&net.server, family, from, to, len);
    has_received(socket, len)
}

fn heard(net: &Pair, socket: &UdpSocket) -> [bool; 2] {
    FAMILIES.map(|family| arrives(net, socket, family, 7000, 64))
}

fn reload_ruleset(net: &Pair) {
    (net.client)
        .sh("saved=$(nft list ruleset); printf 'flush ruleset\\n%s\\n' \"$saved\" | nft -f -");
}

#[test]
fn a_port_is_silent_until_its_rule_is_removed_as_often_as_it_was_added() {
    with_session(|net, session| {
        let (index, socket, neighbour) = (eth0().index, bind(("::", PORT)), bind(("::", PORT + 1)));
        let (sockets, rules) = ([socket.as_fd()], both_ports());
        unprivileged(|| session.silence_datagrams(index, &sockets, &rules)).unwrap();
        session.silence_datagrams(index, &sockets, &rules).unwrap();
        reload_ruleset(net);
        assert_eq!(heard(net, &socket), [false; 2]);
        assert_eq!(heard(net, &neighbour), [true; 2]);
        for family in FAMILIES {
            assert_answer(net, flow(family, PORT, 7000), Answer::Refuses);
            // Loopback is another interface.
            bind((family.0, 0)).send_to(b"x", (family.0, PORT)).unwrap();
            assert_eq!(socket.recv(&mut [0]).unwrap(), 1);
        }
        session.unsilence_datagrams(index, &rules).unwrap();
        assert_eq!(heard(net, &socket), [false; 2]);
        session.unsilence_datagrams(index, &rules).unwrap();
        assert_eq!(heard(net, &socket), [true; 2]);
        session.unsilence_datagrams(index, &rules).unwrap();
    });
}

#[test]
fn the_keeper_closes_the_socket_and_the_kernel_neither_counts_nor_answers() {
    with_session(|net, session| {
        let socket = bind(("::", PORT));
        (session.silence_datagrams(eth0().index, &[socket.as_fd()], &both_ports())).unwrap();
        let (keeper, inode) = (
            keeper_of(&net.client),
            rustix::fs::fstat(&socket).unwrap().st_ino,
        );
        let open = net.client.sh(&format!("ls -l /proc/{keeper}/task/*/fd"));
        assert!(
            open.contains("socket:[") && !open.contains(&format!("[{inode}]")),
            "{open}"
        );
        drop(socket);
        wait_until("the port is free", || net.client.sh("ss -Huna").is_empty());
        let counted = || {
            let all = net.client.sh("nstat -asz UdpNoPorts Udp6NoPorts UdpInErrors Udp6InErrors IcmpOutDestUnreachs Icmp6OutDestUnreachs");
            let values = all
                .lines()
                .filter_map(|it| it.split_whitespace().nth(1)?.parse::<u32>().ok());
            values.sum::<u32>()
        };
        for (to, expected) in [(PORT, 0), (PORT + 1, 4)] {
            for family in FAMILIES {
                send(&net.server, family, 7000, (family.0, to).into(), 64);
            }
            assert_eq!(counted(), expected);
        }
    });
}

#[test]
fn flows_addresses_and_interfaces_are_told_apart() {
    with_session(|net, session| {
        net.client.link("eth1", &net.server, "eth1", "");
        let socket = bind(("::", PORT));
        let silence = |name, rules: &[DatagramRule]| {
            (session.silence_datagrams(interface(name).index, &[socket.as_fd()], rules)).unwrap()
        };
        net.client.sh("ip address add 198.51.100.9/24 dev eth0");
        silence("eth1", &both_ports());
        silence("eth0", &[port([198, 51, 100, 9].into(), PORT)]);
        silence("eth0", &FAMILIES.map(|family| flow_from(family, 7001)));
        // Otherwise the server might learn eth0's address at eth1.
        net.client.sysctl("net/ipv4/conf/all/arp_ignore", "1");
        for family in FAMILIES {
            assert!(arrives(net, &socket, family, 7000, 64));
            assert!(!arrives(net, &socket, family, 7001, 64));
        }
        reload_ruleset(net);
    });
}

#[test]
fn fragments_reach_the_socket_with_and_without_connection_tracking() {
    with_session(|net, session| {
        let socket = bind(("::", PORT));
        let rules = [both_ports(), FAMILIES.map(|family| flow_from(family, 7000))].concat();
        (session.silence_datagrams(eth0().index, &[socket.as_fd()], &rules)).unwrap();
        for firewall in ["true", TRACKING] {
            net.client.sh(firewall);
            for family in FAMILIES {
                assert!(arrives(net, &socket, family, 7000, LONG));
                assert!(!arrives(net, &socket, family, 7000, 1400));
            }
        }
    });
}

/// The lengths of the datagrams to [`PORT`] in a ring, where a fragment counts as none.
fn drain(opened: &mut Opened) -> Vec<usize> {
    let mut lengths = Vec::new();
    while let Some(received) = opened.ring.receive() {
        let (frame, v6) = (received.frame, received.frame[14] >> 4 == 6);
        assert_eq!(frame[12..14], if v6 { [0x86, 0xdd] } else { [8, 0] });
        let is_whole = if v6 {
            frame[20] == 17
        } else {
            frame[20] & 0x3f | frame[21] == 0
        };
        lengths.push(if is_whole {
            frame.len() - if v6 { 62 } else { 42 }
        } else {
            0
        });
    }
    lengths
}

/// Sends 64 bytes to [`PORT`] over IPv4, in a frame with a VLAN tag.
fn send_tagged(net: &Pair, to: [u8; 6], tag: u16) {
    let mut ip = [
        &[0x45, 0, 0, 92, 0, 0, 0, 0, 64, 17, 0, 0][..],
        &SERVER_V4.octets(),
        &CLIENT_V4.octets(),
    ]
    .concat();
    smoltcp::wire::Ipv4Packet::new_unchecked(&mut ip).fill_checksum();
    let [link, udp] = [&[0x8100, tag, 0x0800][..], &[7000, PORT, 72, 0]]
        .map(|words| Vec::from_iter(words.iter().flat_map(|it| it.to_be_bytes())));
    let frame = [&to[..], &[2; 6], &link, &ip, &udp, &noise(1, 64)].concat();
    net.server.enter(|| {
        let socket = net::socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
        // SAFETY: zeroes are valid for it.
        let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
        (address.sll_family, address.sll_ifindex) = (libc::AF_PACKET as u16, eth0().index as i32);
        let (name, len) = ((&raw const address).cast(), size_of_val(&address) as u32);
        // SAFETY: the frame and the address are as long as stated.
        let sent = unsafe {
            libc::sendto(
                socket.as_raw_fd(),
                frame.as_ptr().cast(),
                frame.len(),
                0,
                name,
                len,
            )
        };
        assert_eq!(sent, frame.len() as isize);
    });
}

#[test]
fn on_a_bridge_each_datagram_goes_either_to_the_ring_or_to_the_socket() {
    with_session(|net, session| {
        let [(v4, _), (v6, _)] = FAMILIES;
        net.client.sh(&format!(
            "ip address flush dev eth0; ip link add br0 type bridge mcast_snooping 0
             ip link set eth0 master br0; ip link set br0 up
             ip address add {v4}/24 dev br0; ip address add {v6}/64 dev br0 nodad"
        ));
        net.client.wait_for_link("br0");
        let (bridge, socket) = (interface("br0"), bind(("::", PORT)));
        let config = warmwire_ring::RingConfig {
            backend: Some(warmwire_ring::Backend::Packet),
            ..Default::default()
        };
        let mut opened = warmwire_ring::open(&bridge, config).unwrap();
        opened.steering.add_datagrams(&both_ports()).unwrap();
        (session.silence_datagrams(bridge.index, &[socket.as_fd()], &both_ports())).unwrap();
        reload_ruleset(net);
        // A tag that holds only a priority is none. So the socket gets only the long datagram.
        send_tagged(net, bridge.mac, 0xa000);
        wait_until("the ring has it", || drain(&mut opened) == [64]);
        assert!(arrives(net, &socket, FAMILIES[0], 7000, LONG));
        for firewall in ["true", TRACKING] {
            net.client.sh(firewall);
            for filters in [0, 1] {
                net.client.sh(&format!(
                    "for it in /proc/sys/net/bridge/bridge-nf-call-ip*tables; do
                         if [ -e $it ]; then echo {filters} >$it; fi
                     done"
                ));
                for (family, len) in FAMILIES.into_iter().flat_map(|it| [(it, 64), (it, LONG)]) {
                    let is_kernels = arrives(net, &socket, family, 7000, len);
                    let expected = if is_kernels { vec![] } else { vec![len] };
                    assert_eq!(
                        drain(&mut opened),
                        expected,
                        "{family:?} {filters} {firewall}"
                    );
                    assert!(!is_kernels || len == LONG);
                }
            }
        }
    });
}

#[test]
fn only_a_socket_that_is_bound_there_proves_the_right() {
    with_session(|net, session| {
        let (index, [v4, v6]) = (eth0().index, FAMILIES);
        let refuses = |sockets: &[BorrowedFd<'_>], rule| {
            let outcome = session.silence_datagrams(index, sockets, &[rule]);
            assert_fails(outcome, ErrorKind::PermissionDenied);
        };
        let (only_v4, tcp) = (
            bind(("0.0.0.0", PORT)),
            TcpListener::bind(("::", PORT)).unwrap(),
        );
        session.hold(tcp.as_fd()).unwrap();
        let foreign = net.server.enter(|| bind(("::", PORT)));
        let raw = net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::UDP)).unwrap();
        refuses(&[], port(v4.0, PORT));
        refuses(&[tcp.as_fd(), foreign.as_fd()], port(v4.0, PORT));
        refuses(&[raw.as_fd()], port(v4.0, 17));
        refuses(&[only_v4.as_fd()], port(v4.0, PORT + 1));
        refuses(&[only_v4.as_fd()], port(v6.0, PORT));
        refuses(
            &[bind(("127.0.0.1", PORT + 2)).as_fd()],
            port(v4.0, PORT + 2),
        );
        let on_loopback = bind(("::", PORT + 3));
        let name = c"lo".as_ptr().cast();
        let fd = on_loopback.as_raw_fd();
        // SAFETY: the name has three bytes.
        let outcome =
            unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name, 3) };
        assert_eq!(outcome, 0);
        refuses(&[on_loopback.as_fd()], port(v4.0, PORT + 3));

        let sockets = [only_v4.as_fd()];
        let silence =
            |index, rules: &[DatagramRule]| session.silence_datagrams(index, &sockets, rules);
        // A wildcard gives no right to what passes through, and the good rule fails with the bad one.
        assert_fails(
            silence(index, &[port(v4.0, PORT), port(v4.1, PORT)]),
            ErrorKind::AddrNotAvailable,
        );
        assert_fails(silence(1, &[port(v4.0, PORT)]), ErrorKind::InvalidInput);
        for address in ["0.0.0.0", GROUPS[0]] {
            assert_fails(
                silence(index, &[port(address.parse().unwrap(), PORT)]),
                ErrorKind::InvalidInput,
            );
        }
        let crowd = [only_v4.as_fd(); 251];
        assert_fails(
            session.silence_datagrams(index, &crowd, &[port(v4.0, PORT)]),
            ErrorKind::InvalidInput,
        );
        assert!(arrives(net, &only_v4, v4, 7000, 64));

        only_v4.connect((v4.1, 7000)).unwrap();
        refuses(&sockets, port(v4.0, PORT));
        refuses(&sockets, flow_from(v4, 7001));
        session
            .silence_datagrams(index, &crowd[1..], &[flow_from(v4, 7000)])
            .unwrap();
        assert!(!arrives(net, &only_v4, v4, 7000, 64));
        // The right ended with that request.
        refuses(&[], flow_from(v4, 7000));
    });
}

#[test]
fn silencing_needs_cap_net_admin() {
    on_client(|_| {
        let session = without(CapabilitySet::NET_ADMIN, new_session);
        let socket = bind(("::", PORT));
        let outcome = session.silence_datagrams(eth0().index, &[socket.as_fd()], &both_ports());
        assert!(outcome.unwrap_err().to_string().contains("CAP_NET_ADMIN"));
    });
}

#[test]
fn a_port_has_one_session_and_is_free_when_that_leaves_or_crashes() {
    on_client(|net| {
        let (index, socket, other) = (eth0().index, bind(("::", PORT)), bind(("::", PORT + 1)));
        let sockets = [socket.as_fd(), other.as_fd()];
        let silence = |it: &Session| it.silence_datagrams(index, &sockets, &both_ports());
        let [first, second, last] = [(); 3].map(|()| new_session());
        let own = FAMILIES.map(|(local, _)| port(local, PORT + 1));
        silence(&first).unwrap();
        let both = [own, both_ports()].concat();
        assert_fails(
            last.silence_datagrams(index, &sockets, &both),
            ErrorKind::AddrInUse,
        );
        last.unsilence_datagrams(index, &both_ports()).unwrap();
        assert_eq!(
            [heard(net, &socket), heard(net, &other)],
            [[false; 2], [true; 2]]
        );
        last.silence_datagrams(index, &sockets, &own).unwrap();
        first.leave();
        assert_eq!(heard(net, &socket), [true; 2]);
        silence(&second).unwrap();
        (second.silence_datagrams(index, &sockets, &FAMILIES.map(|it| flow_from(it, 7000))))
            .unwrap();
        drop(second);
        wait_until("the keeper has cleaned up", || {
            heard(net, &socket) == [true; 2]
        });
        assert_eq!(heard(net, &other), [false; 2]);
    });
}

#[test]
fn rules_outlive_the_keeper_and_pass_on_when_the_process_dies_too() {
    on_client(|net| {
        let (index, socket, first) = (eth0().index, bind(("::", PORT)), new_session());
        let (keeper, second) = (keeper_of(&net.client), new_session());
        first
            .silence_datagrams(index, &[socket.as_fd()], &both_ports())
            .unwrap();
        signal(keeper as i32, libc::SIGKILL);
        wait_until("it has ended", || !net.client.processes().contains(&keeper));
        first
            .unsilence_datagrams(index, &both_ports()[..1])
            .unwrap();
        assert_eq!(heard(net, &socket), [true, false]);
        drop(first);
        wait_until("the marker has gone", || {
            tables(&net.client).lines().count() == 2
        });
        second
            .silence_datagrams(index, &[socket.as_fd()], &both_ports())
            .unwrap();
        second.evict_the_dead();
        assert_eq!(heard(net, &socket), [false; 2]);
    });
}

#[test]
fn diverted_rings_take_their_ports_and_flows_and_each_get_a_copy_of_a_group() {
    if !is_real_root() {
        return skip("recent kernels divert no frames in a user namespace");
    }
    on_client(|net| {
        let (index, sessions) = (eth0().index, [(); 4].map(|()| new_session()));
        for bound in &sessions[..2] {
            assert_eq!(bound.open_outlet(index).unwrap(), None);
        }
        let [(one, mut first), (other, mut second)] = [2, 3].map(|n| diverted_ring(&sessions[n]));
        let socket = bind(("::", PORT));
        let sockets = [socket.as_fd()];
        assert_fails(
            sessions[2].divert_datagrams(one, &[], &both_ports()),
            ErrorKind::PermissionDenied,
        );
        sessions[2]
            .divert_datagrams(one, &sockets, &both_ports())
            .unwrap();
        (sessions[3].divert_datagrams(other, &sockets, &FAMILIES.map(|it| flow_from(it, 7001))))
            .unwrap();
        let groups = GROUPS.map(|group| DatagramRule::Group {
            group: group.parse().unwrap(),
        });
        sessions[2].divert_datagrams(one, &[], &groups).unwrap();
        sessions[3].divert_datagrams(other, &[], &groups).unwrap();
        sessions[3].silence_datagrams(index, &[], &groups).unwrap();
        socket
            .join_multicast_v4(&GROUPS[0].parse().unwrap(), &CLIENT_V4)
            .unwrap();
        socket
            .join_multicast_v6(&GROUPS[1].parse().unwrap(), index)
            .unwrap();
        reload_ruleset(net);

        // Loopback queues a diverted frame behind the one that `send` waits for, so that goes twice.
        let mut check =
            |family: (IpAddr, IpAddr), from, to: IpAddr, len, is_kernels, rings: [&[usize]; 2]| {
                send(&net.server, family, from, (to, PORT).into(), len);
                send(&net.server, family, from, (family.0, 9).into(), 0);
                assert_eq!(has_received(&socket, len), is_kernels, "{to} {len}");
                assert_eq!([drain(&mut first), drain(&mut second)], rings, "{to} {len}");
            };
        let cases = || {
            FAMILIES
                .into_iter()
                .zip(GROUPS.map(|it| it.parse::<IpAddr>().unwrap()))
        };
        for (family, group) in cases() {
            check(family, 7000, family.0, 64, false, [&[64], &[]]);
            check(family, 7001, family.0, 65, false, [&[], &[65]]);
            check(family, 7000, family.0, LONG, true, [&[], &[]]);
            check(family, 7000, group, 66, true, [&[66], &[66]]);
            check(family, 7000, group, LONG, true, [&[0; 3], &[0; 3]]);
        }
        sessions[2]
            .undivert_datagrams(one, &[groups, both_ports()].concat())
            .unwrap();
        for (family, group) in cases() {
            check(family, 7000, family.0, 64, true, [&[], &[]]);
            check(family, 7000, group, 66, true, [&[], &[66]]);
        }
        sessions[3].leave();
        for (family, group) in cases() {
            check(family, 7001, family.0, 64, true, [&[], &[]]);
            check(family, 7000, group, 66, true, [&[], &[]]);
        }
        sessions[2].close_outlet(one);
        assert!(!tables(&net.client).contains("netdev"));
    });
}
