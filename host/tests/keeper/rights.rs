//! The keeper acts only on what the asking process holds, whatever it is sent.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use warmwire_harness::wait_until;
use warmwire_host::handoff::RestoreError;
use warmwire_host::keeper::{Door, Privileges};
use warmwire_ring::{DatagramRule, PortRange};

use crate::checkpoint::{self, set};
use crate::handoff::{freeze, placement};
use crate::rig::*;

/// Only a ring makes one, so this gives its bytes: interface, rule, MAC, VLAN, port and queue pair.
fn device_rule(rule: impl serde::Serialize) -> Vec<u8> {
    let fields = (eth0().index, rule, [2u8; 6], None::<u16>, 1u8, 7u32);
    postcard::to_extend(&fields, Vec::new()).unwrap()
}

#[test]
fn a_verbs_rule_is_installed_only_for_ports_and_addresses_of_the_session() {
    with_session(|_, session| {
        let [(own, far), _] = FAMILIES;
        let not_a_device = std::fs::File::open("/dev/null").unwrap();
        let install = |rule| {
            let rule = postcard::from_bytes(&device_rule(rule)).unwrap();
            session.install(not_a_device.as_fd(), &rule).unwrap_err()
        };
        let block = session.reserve_ports(&eth0(), 4).unwrap();
        for foreign in [
            ports_rule(own, PortRange::single(22)),
            flow_rule(flow(FAMILIES[0], 22, 7000)),
        ] {
            assert_eq!(install(foreign).kind(), ErrorKind::PermissionDenied);
        }
        assert_eq!(
            install(ports_rule(far, block)).kind(),
            ErrorKind::AddrNotAvailable
        );
        assert_eq!(
            install(ports_rule(own, block)).raw_os_error(),
            Some(libc::ENOTTY)
        );
    });
}

#[test]
fn a_verbs_rule_for_udp_is_installed_only_for_a_group_or_a_socket_that_is_shown() {
    with_session(|_, session| {
        let [(own, far), _] = FAMILIES;
        let not_a_device = std::fs::File::open("/dev/null").unwrap();
        let socket = std::net::UdpSocket::bind("[::]:53").unwrap();
        let install = |sockets: &[BorrowedFd<'_>], rule: DatagramRule| {
            let rule = postcard::from_bytes(&device_rule(rule)).unwrap();
            (session.install_datagrams(not_a_device.as_fd(), sockets, &rule)).unwrap_err()
        };
        let port = |address, port| DatagramRule::Port {
            local: std::net::SocketAddr::new(address, port),
        };
        let (shown, group) = ([socket.as_fd()], [233, 252, 0, 1].into());
        for (sockets, rule, kind) in [
            (&[][..], port(own, 53), ErrorKind::PermissionDenied),
            (&shown, port(own, 54), ErrorKind::PermissionDenied),
            (&shown, port(far, 53), ErrorKind::AddrNotAvailable),
            (
                &shown,
                DatagramRule::Group { group: own },
                ErrorKind::InvalidInput,
            ),
        ] {
            assert_eq!(install(sockets, rule).kind(), kind, "{rule:?}");
        }
        // These get as far as the device.
        for (sockets, rule) in [
            (&shown[..], port(own, 53)),
            (&[], DatagramRule::Group { group }),
        ] {
            assert_eq!(install(sockets, rule).raw_os_error(), Some(libc::ENOTTY));
        }
    });
}

#[test]
fn rules_need_the_port_the_address_and_the_interface() {
    with_session(|net, session| {
        let (index, [(v4, far), (v6, _)]) = (eth0().index, FAMILIES);
        let silence = |index, address, port| {
            session.silence(index, &[ports_rule(address, PortRange::single(port))])
        };
        let assert_denied = |outcome| assert_fails(outcome, ErrorKind::PermissionDenied);
        assert_denied(silence(index, v4, 22));
        assert_denied(session.exempt(&[flow(FAMILIES[0], 22, 7000)]));
        assert_denied(session.silence(index, &[flow_rule(flow(FAMILIES[0], 22, 7000))]));

        let block = session.reserve_ports(&eth0(), 4).unwrap();
        assert_denied(silence(1, v4, block.first));
        assert_denied(session.silence(
            index,
            &[ports_rule(
                v4,
                PortRange {
                    first: block.first & !7,
                    len: 8,
                },
            )],
        ));
        assert_fails(
            session.silence(index, &[ports_rule(v4, PortRange { len: 3, ..block })]),
            ErrorKind::InvalidInput,
        );
        // All or none.
        assert_denied(session.silence(
            index,
            &[ports_rule(v4, block), ports_rule(v4, PortRange::single(22))],
        ));
        assert_answer(net, flow(FAMILIES[0], block.first, 7000), Answer::Refuses);

        session
            .hold(TcpListener::bind("127.0.0.1:81").unwrap().as_fd())
            .unwrap();
        assert_denied(silence(index, v4, 81));

        let elsewhere = socket(false);
        set(&elsewhere, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, 1);
        net::bind(&elsewhere, &std::net::SocketAddr::from(([0; 4], 82))).unwrap();
        session.hold(elsewhere.as_fd()).unwrap();
        assert_denied(silence(index, v4, 82));

        let hold = session
            .hold(TcpListener::bind("0.0.0.0:83").unwrap().as_fd())
            .unwrap();
        wait_until("the keeper is seen not to hold the socket", || {
            !net.client.is_listening(83)
        });
        silence(index, v4, 83).unwrap();
        assert_denied(silence(index, v6, 83));
        assert_fails(silence(index, far, 83), ErrorKind::AddrNotAvailable);
        session.release(hold);
        assert_denied(silence(index, v4, 83));
    });
}

#[test]
fn only_a_bound_tcp_socket_of_this_host_proves_anything() {
    with_session(|net, session| {
        let assert_refused =
            |fd: &dyn AsFd| assert_fails(session.hold(fd.as_fd()), ErrorKind::InvalidInput);
        assert_refused(&socket(false));
        assert_refused(&UdpSocket::bind("0.0.0.0:22").unwrap());
        assert_refused(&std::io::pipe().unwrap().0);
        assert_refused(
            &net.server
                .enter(|| TcpListener::bind("0.0.0.0:22"))
                .unwrap(),
        );
    });
}

#[test]
fn one_session_cannot_touch_the_connections_of_another() {
    on_client(|net| {
        let door = Door::launch(&launcher()).unwrap();
        let [owner, other, heir] = [(); 3].map(|()| door.enter().unwrap());
        let link = Link::new(net, &owner, FAMILIES[0].0);

        // An accepted socket proves its flow, not its listener's port.
        heir.hold(link.ours.as_fd()).unwrap();
        heir.exempt(&[link.flow]).unwrap();
        assert_fails(
            heir.exempt(&[flow(FAMILIES[0], link.flow.local.port(), 7000)]),
            ErrorKind::PermissionDenied,
        );

        let (snapshot, peer) = freeze(&owner, link);
        let outcome =
            unprivileged(|| other.restore(socket(false).as_fd(), &snapshot, &placement()));
        assert_eq!(outcome, Err(RestoreError::NotHeld));
        other.unsilence(0, &[flow_rule(snapshot.flow)]).unwrap();
        assert!(
            net.client
                .sh("nft list ruleset")
                .matches(&snapshot.flow.remote.port().to_string())
                .count()
                >= 2
        );

        let (mut ledger, heard) = (other.ledger(), checkpoint::info(&peer).tcpi_segs_in);
        ledger.record(snapshot.flow, eth0().index);
        drop((door, owner, other, heir));
        wait_until("the keeper has left", || net.client.processes().is_empty());
        assert_eq!(checkpoint::info(&peer).tcpi_segs_in, heard);
    });
}

#[test]
fn a_keeper_has_no_capability_that_its_program_gave_up() {
    on_client(|_| {
        let session = unprivileged(|| Door::launch(&launcher()))
            .unwrap()
            .enter()
            .unwrap();
        assert_eq!(
            session.privileges(),
            Privileges {
                net_admin: false,
                net_raw: false
            }
        );
        assert_fails(session.packet_socket(), ErrorKind::PermissionDenied);
    });
}

#[test]
fn a_packet_socket_comes_with_the_buffers_of_a_ring() {
    use rustix::net::sockopt::{socket_recv_buffer_size, socket_send_buffer_size};
    if !warmwire_harness::is_real_root() {
        return warmwire_harness::skip("a user namespace may not force buffer sizes");
    }
    with_session(|_, session| {
        let socket = unprivileged(|| session.packet_socket()).unwrap();
        let wanted = Ok(warmwire_ring::PACKET_BUFFER_BYTES);
        assert_eq!(socket_recv_buffer_size(&socket), wanted);
        assert_eq!(socket_send_buffer_size(&socket), wanted);
    });
}

fn copy_of(fd: RawFd) -> UnixStream {
    // SAFETY: the caller's door or session keeps it open.
    unsafe { BorrowedFd::borrow_raw(fd) }
        .try_clone_to_owned()
        .unwrap()
        .into()
}

fn send(socket: &UnixStream, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(descriptors)));
    net::sendmsg(
        socket,
        &[IoSlice::new(bytes)],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .unwrap();
}

#[test]
fn the_keeper_survives_any_bytes() {
    /// The first byte of the request that ends a session.
    const LEAVE: u8 = 8;
    on_client(|net| {
        let door = Door::launch(&launcher()).unwrap();
        let (bystander, mut random) = (door.enter().unwrap(), fastrand::Rng::with_seed(5));
        let (tcp, pipe) = (socket(false), std::io::pipe().unwrap().0);
        let descriptors = [tcp.as_fd(), pipe.as_fd()].repeat(4);
        let knock = concat!("warmwire ", env!("CARGO_PKG_VERSION")).as_bytes();
        for round in 0..300 {
            let garbage = noise(round, random.usize(..3) * random.usize(..500));
            send(
                &copy_of(door.descriptor()),
                if round % 3 == 0 { knock } else { &garbage },
                &descriptors[..random.usize(..8)],
            );
        }

        // Small numbers get past the lengths and tags, and so reach the checks behind them.
        let session = door.enter().unwrap();
        session.reserve_ports(&eth0(), 4096).unwrap();
        let mut line = copy_of(session.descriptor());
        for _ in 0..5000 {
            let mut request: Vec<u8> = (0..random.usize(..120))
                .map(|_| {
                    if random.u8(..8) == 0 {
                        random.u8(..)
                    } else {
                        random.u8(..2)
                    }
                })
                .collect();
            request.insert(0, (LEAVE + random.u8(1..32)) % 32);
            let framed = [&(request.len() as u32).to_ne_bytes()[..], &request].concat();
            let count = random.choice([0, 0, 1, 1, 2, 8]).unwrap();
            send(&line, &framed, &descriptors[..count]);
            let mut len = [0; 4];
            line.read_exact(&mut len).unwrap();
            line.read_exact(&mut vec![0; u32::from_ne_bytes(len) as usize])
                .unwrap();
        }
        session.packet_socket().unwrap();

        // A length that is never made good costs little, and an impossible one ends the session.
        line.write_all(&(1_u32 << 29).to_ne_bytes()).unwrap();
        let liar = door.enter().unwrap();
        copy_of(liar.descriptor()).write_all(&[0xff; 4]).unwrap();
        assert_fails(liar.packet_socket(), ErrorKind::BrokenPipe);

        bystander.reserve_ports(&eth0(), 1).unwrap();
        assert!(heap_of(keeper_of(&net.client)) < 2048);
    });
}
