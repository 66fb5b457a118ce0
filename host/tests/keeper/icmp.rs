//! ICMP errors about TCP or a datagram's size, and no others, reach a process that has dropped its privileges.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::os::fd::BorrowedFd;

use warmwire_harness::{PATIENCE, Routed, time_limit, wait_until};
use warmwire_host::keeper::Door;
use warmwire_host::network::{Network, RouteQuery};

use crate::rig::*;

#[test]
fn only_errors_that_quote_tcp_are_passed_on() {
    with_session(|net, session| {
        let listener = unprivileged(|| session.icmp()).unwrap();
        assert_eq!(listener.descriptors().len(), 2);
        net.server.sh(
            "nft 'add table inet t; add chain inet t in { type filter hook input priority 0; }
                            add rule inet t in tcp dport 7000 reject with icmpx port-unreachable'",
        );
        for (local, remote) in FAMILIES {
            let udp = UdpSocket::bind((local, 0)).unwrap();
            udp.connect((remote, 7000)).unwrap();
            udp.send(b"x").unwrap();
            assert_fails(udp.recv(&mut [0]), ErrorKind::ConnectionRefused);
            listener.drain(|icmp| assert_ne!(icmp.v6, remote.is_ipv6(), "{icmp:?}"));

            assert_fails(
                TcpStream::connect((remote, 7000)),
                ErrorKind::ConnectionRefused,
            );
            let mut seen = Vec::new();
            wait_until("the error arrives", || {
                listener.drain(|icmp| seen.push((icmp.v6, icmp.message.to_vec())));
                !seen.is_empty()
            });
            let (v6, message) = &seen[0];
            let (kind, quoted_port) = if *v6 {
                ([1, 4], 8 + 40 + 2)
            } else {
                ([3, 3], 8 + 20 + 2)
            };
            assert_eq!((*v6, &message[..2]), (remote.is_ipv6(), &kind[..]));
            assert_eq!(message[quoted_port..][..2], 7000_u16.to_be_bytes());
        }
    });
}

#[test]
fn a_datagram_that_is_too_big_is_reported_and_lowers_the_path_mtu() {
    let _limit = time_limit(2 * PATIENCE);
    let net = Routed::new();
    let (v4, v6) = (Routed::SERVER_V4, Routed::SERVER_V6);
    net.router.sh(&format!(
        "ip route add {v4} dev to-server mtu lock 1300; ip route add {v6} dev to-server mtu lock 1300"
    ));
    net.client.enter(|| {
        let session = Door::launch(&launcher()).unwrap().enter().unwrap();
        let (listener, mut network) = (
            unprivileged(|| session.icmp()).unwrap(),
            Network::open().unwrap(),
        );
        for remote in [IpAddr::from(v4), v6.into()] {
            let (udp, query) = (UdpSocket::bind("[::]:0").unwrap(), RouteQuery::to(remote));
            udp.set_read_timeout(Some(PATIENCE)).unwrap();
            udp.connect((remote, 7000)).unwrap();
            udp.send(b"x").unwrap();
            assert_fails(udp.recv(&mut [0]), ErrorKind::ConnectionRefused);
            // That error has not even woken us.
            for fd in listener.descriptors() {
                // SAFETY: the listener keeps it open.
                let socket = unsafe { BorrowedFd::borrow_raw(fd) };
                assert_eq!(rustix::io::ioctl_fionread(socket), Ok(0));
            }
            assert_eq!(network.path_mtu(&query), Some(1500));

            udp.send(&[0; 1400]).unwrap();
            assert_eq!(
                udp.recv(&mut [0]).unwrap_err().raw_os_error(),
                Some(libc::EMSGSIZE)
            );
            let mut destinations = Vec::new();
            listener.drain_all(|icmp| panic!("{icmp:?}"), |it| destinations.push(it));
            assert_eq!(destinations, [remote]);
            assert_eq!(network.path_mtu(&query), Some(1300));
        }
    });
}
