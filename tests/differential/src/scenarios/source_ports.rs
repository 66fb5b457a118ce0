//! Connecting from a port that the program has chosen.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use super::connecting::exchange;
use super::handoff::demote;
use crate::probe::child::{Child, drop_privileges};
use crate::probe::net::{bind_free_port, with_peers_sysctl};
use crate::probe::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_fixed_port_is_offloaded).per_family(),
    scenario!(a_looked_up_port_is_offloaded).per_family(),
    scenario!(an_ipv6_socket_calls_ipv4_from_its_port).once(),
    scenario!(a_port_that_connect_once_chose_can_be_bound).per_family(),
    scenario!(a_refused_socket_keeps_its_port).per_family(),
    scenario!(a_refused_socket_keeps_its_address).per_family(),
    scenario!(a_port_in_time_wait_is_not_drawn_again)
        .once()
        .uses_kernel(),
    scenario!(sockets_share_a_port_but_not_a_flow).per_family(),
    scenario!(an_ended_connection_leaves_its_flow).per_family(),
    scenario!(reconnecting_at_once).per_family(),
    scenario!(time_wait_without_timestamps_keeps_its_flow).per_family(),
    scenario!(a_bound_socket_refuses_clients_until_it_listens).per_family(),
    scenario!(listening_on_a_port_that_has_a_connection).per_family(),
    scenario!(a_hand_off_keeps_the_port)
        .per_family()
        .hands_off(),
    scenario!(reuse_port_is_shared).per_family().uses_kernel(),
    scenario!(the_kernel_has_the_flow)
        .per_family()
        .uses_kernel(),
    scenario!(the_kernel_shares_the_port)
        .per_family()
        .uses_kernel(),
    scenario!(another_process_shares_the_port)
        .per_family()
        .uses_kernel(),
    scenario!(a_local_peer_is_the_kernels)
        .per_family()
        .uses_kernel(),
    scenario!(after_dropping_privileges).alone().uses_kernel(),
];

fn sharing(net: Net) -> Socket {
    let socket = net.socket();
    socket.set(SOL_SOCKET, SO_REUSEADDR, 1).must();
    socket
}

/// A socket with `SO_REUSEADDR` on a new port.
fn first_sharer(net: Net) -> (Socket, Address) {
    let socket = sharing(net);
    let port = bind_free_port(&socket, net.family.ours());
    (socket, Address::new(net.family.ours(), port))
}

#[track_caller]
fn sharer(net: Net, own: Address) -> Socket {
    let socket = sharing(net);
    socket.bind(own).must();
    socket
}

/// A socket with `SO_REUSEADDR` that the library knows nothing of.
fn kernel_socket(net: Net) -> Socket {
    let socket = Socket::from(unseen!(SYS_socket, net.family.domain(), SOCK_STREAM, 0));
    socket.set(SOL_SOCKET, SO_REUSEADDR, 1).must();
    socket
}

#[track_caller]
fn kernel_sharer(net: Net, own: Address) -> Socket {
    let socket = kernel_socket(net);
    socket.bind(own).must();
    socket
}

/// Connects, proves that offloaded, and gives the peer's socket.
#[track_caller]
fn call(ours: &Socket, listener: &Socket) -> Socket {
    ours.connect(listener.local()).must();
    ours.assert_offloaded();
    listener.accept_as_peer()
}

/// Ends a connection so that `first` is left in TIME_WAIT.
fn close_in_turn(first: Socket, second: Socket) {
    drop(first);
    assert_eq!(second.read(9).outcome.count(), Some(0));
    second.shutdown(SHUT_WR).must();
    second.wait_for_state(State::Closed);
}

fn a_fixed_port_is_offloaded(net: Net) {
    for (ip, low_port) in [(net.family.any(), 701), (net.family.ours(), 702)] {
        let ours = net.socket();
        let port = bind_free_port(&ours, ip);
        let peer = net.connect(&ours);
        see!(
            ours.local().ip(),
            ours.local().port() == port,
            exchange(&ours, &peer)
        );
        see!(net.socket().bind(Address::new(ip, port)));

        let (ours, listener) = (net.socket().nonblocking(), net.peer_listener());
        see!(
            ours.bind(Address::new(ip, low_port)),
            ours.connect(listener.local())
        );
        ours.wait_for(POLLOUT);
        ours.assert_offloaded();
        let peer = listener.accept_as_peer();
        see!(ours.local(), exchange(&ours, &peer));
        ours.reset();
    }
    // None of their placeholders may come back.
    see!([(); 4].map(|()| net.socket()).map(|socket| socket.local()));
}

fn a_looked_up_port_is_offloaded(net: Net) {
    for ip in [net.family.any(), net.family.ours()] {
        let ours = net.socket();
        see!(ours.bind(Address::new(ip, 0)));
        let port = ours.local().port();
        let peer = net.connect(&ours);
        see!(
            port != 0,
            ours.local().port() == port,
            exchange(&ours, &peer)
        );
    }
}

fn an_ipv6_socket_calls_ipv4_from_its_port(net: Net) {
    let mapped = |ip: IpAddr| match ip {
        IpAddr::V4(ip) => IpAddr::from(ip.to_ipv6_mapped()),
        IpAddr::V6(_) => unreachable!("runs over IPv4"),
    };
    for ip in [
        Family::V6.any(),
        mapped(net.family.ours()),
        mapped(net.family.any()),
    ] {
        let (ours, listener) = (Socket::new(Family::V6), net.peer_listener());
        let (port, to) = (bind_free_port(&ours, ip), listener.local());
        see!(ours.connect(SocketAddr::new(mapped(to.ip()), to.port())));
        ours.assert_offloaded();
        let peer = listener.accept_as_peer();
        see!(
            ours.local().ip(),
            ours.local().port() == port,
            exchange(&ours, &peer)
        );
    }
    let ours = Socket::new(Family::V6);
    let to = net.peer_listener().local();
    bind_free_port(&ours, Family::V6.ours());
    ours.set(SOL_SOCKET, SO_REUSEADDR, 1).must();
    see!(ours.connect(SocketAddr::new(mapped(to.ip()), to.port())));
}

fn a_port_that_connect_once_chose_can_be_bound(net: Net) {
    let (ours, _peer) = net.connection();
    let own = ours.local();
    ours.reset();
    let ours = net.socket();
    see!(ours.bind(own.into()));
    let peer = net.connect(&ours);
    see!(ours.local() == own, exchange(&ours, &peer));
    let (ours, peer) = net.connection();
    see!(exchange(&ours, &peer));
}

fn a_refused_socket_keeps_its_port(net: Net) {
    let (ours, closed) = (first_sharer(net).0, net.peer_port());
    let own = ours.local();
    see!(ours.connect(closed.local()), ours.connect(closed.local()));
    see!(
        ours.local() == own,
        ours.bind(Address::new(net.family.ours(), 0))
    );
    unseen!(SYS_listen, closed.fd, 4).must();
    let peer = call(&ours, &closed);
    see!(ours.local() == own, exchange(&ours, &peer));
}

fn a_refused_socket_keeps_its_address(net: Net) {
    let (own, closed) = (Address::new(net.family.ours(), 0), net.peer_port());
    let [ours, rebound] = [(); 2].map(|()| net.socket());
    for socket in [&ours, &rebound] {
        see!(socket.bind(own), socket.connect(closed.local()));
    }
    see!(ours.local().ip(), rebound.bind(own));
    let peer = net.connect(&ours);
    see!(ours.local().ip(), exchange(&ours, &peer));
}

/// Drawn blindly from the kernel's 7,000, so many ports would have about four repeats.
fn a_port_in_time_wait_is_not_drawn_again(net: Net) {
    const COUNT: usize = 240;
    let listener = net.peer_listener();
    let use_port = |_| {
        let ours = net.socket();
        ours.bind(Address::new(net.family.ours(), 0)).must();
        let port = ours.local().port();
        ours.connect(listener.local()).must();
        close_in_turn(ours, listener.accept_as_peer());
        port
    };
    see!(BTreeSet::from_iter((0..COUNT).map(use_port)).len() == COUNT);
}

fn sockets_share_a_port_but_not_a_flow(net: Net) {
    let (first, own) = first_sharer(net);
    let (second, listeners) = (sharer(net, own), [net.peer_listener(), net.peer_listener()]);
    let first_peer = call(&first, &listeners[0]);
    see!(
        second.connect(listeners[0].local()),
        second.poll(),
        second.error()
    );
    see!(sharer(net, own).nonblocking().connect(listeners[0].local()));
    let second_peer = call(&second, &listeners[1]);
    see!(
        exchange(&first, &first_peer),
        exchange(&second, &second_peer)
    );
    drop(first);
    see!(exchange(&second, &second_peer));
}

fn an_ended_connection_leaves_its_flow(net: Net) {
    let ((old, own), listener) = (first_sharer(net), net.peer_listener());
    call(&old, &listener).reset();
    old.wait_for_state(State::Closed);
    let new = sharer(net, own);
    let peer = call(&new, &listener);
    see!(old.read(9), exchange(&new, &peer));
    drop(old);
    see!(exchange(&new, &peer));
}

fn reconnecting_at_once(net: Net) {
    let ((mut ours, own), listener) = (first_sharer(net), net.peer_listener());
    for round in 0..40 {
        let peer = call(&ours, &listener);
        assert_eq!(peer.write(b"x").count(), ours.read(1).outcome.count());
        match round % 4 {
            0 => close_in_turn(ours, peer),
            1 => close_in_turn(peer, ours),
            2 => ours.reset(),
            _ => {
                // The peer has our FIN, and never closes.
                ours.shutdown(SHUT_WR).must();
                peer.wait_for(POLLIN);
                peer.write(b"x").must();
                ours.read(1).outcome.must();
                ours.wait_for_state(State::FinWait2);
                drop(ours);
                unseen!(
                    SYS_setsockopt,
                    peer.fd,
                    SOL_TCP,
                    TCP_REPAIR,
                    &1 as *const c_int,
                    4
                )
                .must();
            }
        }
        ours = sharer(net, own);
    }

    // Without `SO_REUSEADDR`, only TIME_WAIT is in the way.
    for closes_first in [false, true] {
        let ours = net.socket();
        let own = Address::new(net.family.any(), bind_free_port(&ours, net.family.any()));
        let peer = call(&ours, &listener);
        match closes_first {
            true => close_in_turn(ours, peer),
            false => close_in_turn(peer, ours),
        }
        see!(net.socket().bind(own), sharing(net).bind(own));
    }
}

fn time_wait_without_timestamps_keeps_its_flow(net: Net) {
    with_peers_sysctl("ipv4/tcp_timestamps", "0", || {
        let ((ours, own), listener) = (first_sharer(net), net.peer_listener());
        let peer = call(&ours, &listener);
        close_in_turn(ours, peer);
        let ours = sharer(net, own);
        see!(ours.connect(listener.local()));
        let peer = net.connect(&ours);
        see!(exchange(&ours, &peer));
    });
}

fn a_bound_socket_refuses_clients_until_it_listens(net: Net) {
    for ip in [net.family.any(), net.family.ours()] {
        let server = sharing(net);
        bind_free_port(&server, ip);
        let to = net.address_of(&server);
        see!(unseen!(
            SYS_connect,
            net.peer_socket().fd,
            to.pointer(),
            to.len
        ));
        see!(server.listen(4));
        let (ours, peer) = net.accept(&server);
        see!(exchange(&ours, &peer));
    }
}

fn listening_on_a_port_that_has_a_connection(net: Net) {
    let (caller, own) = first_sharer(net);
    let called = net.connect(&caller);
    let server = sharer(net, own);
    see!(server.listen(4));
    let (ours, peer) = net.accept(&server);
    see!(exchange(&ours, &peer), exchange(&caller, &called));
    drop(server);
    see!(exchange(&ours, &peer), exchange(&caller, &called));
}

fn a_hand_off_keeps_the_port(net: Net) {
    for ip in [net.family.any(), net.family.ours()] {
        let (ours, listener) = (sharing(net), net.peer_listener());
        let own = Address::new(ip, bind_free_port(&ours, ip));
        let (peer, sibling) = (call(&ours, &listener), sharer(net, own));
        let (name, siblings_peer) = (ours.local(), net.connect(&sibling));
        peer.deliver(b"unread", &ours);
        demote(&ours);
        see!(ours.local() == name, ours.read(9), exchange(&ours, &peer));
        see!(sharer(net, own).connect(listener.local()));
        see!(exchange(&sibling, &siblings_peer));
        drop(sibling);
        see!(exchange(&ours, &peer), ours.get(SOL_SOCKET, SO_REUSEADDR));
    }
}

fn reuse_port_is_shared(net: Net) {
    let sockets = [(); 3].map(|()| net.socket());
    (sockets.iter()).for_each(|it| _ = it.set(SOL_SOCKET, SO_REUSEPORT, 1).must());
    let [first, second, third] = &sockets;
    let own = Address::new(net.family.ours(), bind_free_port(first, net.family.ours()));
    let listener = net.peer_listener();
    see!(
        first.connect(listener.local()),
        second.bind(own),
        third.bind(own)
    );
    let (first_peer, second_peer) = (listener.accept_as_peer(), net.connect(second));
    see!(
        third.connect(listener.local()),
        third.connect(second_peer.local())
    );
    see!(exchange(first, &first_peer), exchange(second, &second_peer));
}

fn the_kernel_has_the_flow(net: Net) {
    let connection = || {
        let (kernels, listener) = (kernel_socket(net), net.peer_listener());
        let own = Address::new(
            net.family.ours(),
            bind_free_port(&kernels, net.family.ours()),
        );
        kernels.connect(listener.local()).must();
        (kernels, listener.accept_as_peer(), own, listener)
    };
    let (kernels, peer, own, listener) = connection();
    see!(
        sharer(net, own).connect(listener.local()),
        exchange(&kernels, &peer)
    );
    for timestamps in ["1", "0"] {
        with_peers_sysctl("ipv4/tcp_timestamps", timestamps, || {
            let (kernels, peer, own, listener) = connection();
            close_in_turn(kernels, peer);
            let ours = sharer(net, own);
            see!(timestamps, ours.connect(listener.local()));
            if ours.remote().is_ok() {
                ours.assert_offloaded();
                see!(exchange(&ours, &listener.accept_as_peer()));
            }
        });
    }
}

fn the_kernel_shares_the_port(net: Net) {
    let (ours, own) = first_sharer(net);
    let (peer, listener) = (net.connect(&ours), net.peer_listener());
    let kernels = kernel_sharer(net, own);
    see!(
        kernels.connect(listener.local()),
        exchange(&kernels, &listener.accept_as_peer())
    );
    let server = kernel_sharer(net, own);
    see!(server.listen(4));
    for _ in 0..2 {
        let client = net.dial(&server);
        see!(
            exchange(&server.accept_as_peer(), &client),
            exchange(&ours, &peer)
        );
    }
}

fn another_process_shares_the_port(net: Net) {
    let (ours, own) = first_sharer(net);
    let listeners = [net.peer_listener(), net.peer_listener()];
    let peer = call(&ours, &listeners[0]);
    let child = Child::fork(|| {
        see!(sharer(net, own).connect(listeners[0].local()));
        let second = sharer(net, own);
        see!(second.connect(listeners[1].local()));
        see!(exchange(&second, &listeners[1].accept_as_peer()));
        let server = sharer(net, own);
        see!(server.listen(4));
        for _ in 0..2 {
            let client = net.dial(&server);
            see!(exchange(&Socket::from(server.accept()), &client));
        }
    });
    see!(child.wait(), exchange(&ours, &peer));
    ours.assert_offloaded();
}

fn a_local_peer_is_the_kernels(net: Net) {
    let listener = net.listener();
    for ip in [net.family.loopback(), net.family.ours()] {
        let ours = net.socket();
        let port = bind_free_port(&ours, net.family.any());
        see!(ours.connect(Address::new(ip, listener.local().port())));
        see!(
            ours.local().port() == port,
            exchange(&ours, &Socket::from(listener.accept()))
        );
    }
}

fn after_dropping_privileges(net: Net) {
    let (listener, low) = (net.peer_listener(), net.socket());
    see!(low.bind(Address::new(net.family.any(), 703)));
    drop_privileges();
    let high = net.socket();
    see!(high.bind(Address::new(net.family.any(), 704)));
    bind_free_port(&high, net.family.any());
    // The keeper cannot add a rule to the software verbs device. The model of a card shows that.
    let adds_rules = std::env::var("WARMWIRE_BACKEND").as_deref() != Ok("verbs");
    for (ours, is_steered) in [(low, true), (high, adds_rules)] {
        see!(ours.connect(listener.local()));
        if is_steered {
            ours.assert_offloaded();
        }
        let peer = listener.accept_as_peer();
        see!(exchange(&ours, &peer));
        demote(&ours);
        see!(exchange(&ours, &peer));
        ours.reset();
    }
}
