//! Half-close, resets, linger and pending errors.

use crate::probe::prelude::*;
use crate::probe::waiting::lasting;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(we_close_first),
    scenario!(the_peer_closes_first),
    scenario!(both_close_at_once).per_family(),
    scenario!(shutting_down_reading),
    scenario!(data_after_a_full_shutdown_resets),
    scenario!(closing_with_unread_bytes_resets),
    scenario!(that_reset_is_reported_once_to_whichever_call_comes).once(),
    scenario!(that_reset_outlasts_a_hand_off)
        .once()
        .uses_kernel(),
    scenario!(data_after_close_resets),
    scenario!(a_reset_is_reported_once),
    scenario!(bytes_before_a_reset),
    scenario!(writing_to_a_closed_peer),
    scenario!(close_delivers_what_is_queued),
    scenario!(linger_zero_resets),
    scenario!(linger_waits_for_the_peer)
        .per_family()
        .uses_kernel(),
    scenario!(linger_gives_up).once().uses_kernel(),
];

fn look(ours: &Socket) -> impl std::fmt::Debug {
    (
        ours.state(),
        ours.poll(),
        ours.ioctl(SIOCINQ),
        ours.remote().map(drop),
    )
}

fn we_close_first(net: Net) {
    let (ours, peer) = net.connection();
    see!(look(&ours), ours.write(b"bye"), ours.shutdown(SHUT_WR));
    see!(peer.recv(9, MSG_WAITALL));
    ours.wait_for_acknowledgement(&peer);
    see!(look(&ours), ours.shutdown(SHUT_WR), ours.write(b"x"));
    peer.deliver(b"more", &ours);
    see!(look(&ours), ours.read(2));
    drop(peer);
    ours.wait_for(POLLRDHUP);
    see!(
        look(&ours),
        ours.error(),
        ours.read(9),
        ours.read(9),
        look(&ours)
    );
    see!(
        ours.shutdown(SHUT_RDWR),
        ours.write(b"x"),
        ours.local().ip()
    );
}

fn the_peer_closes_first(net: Net) {
    let (ours, peer) = net.connection();
    peer.deliver(b"bye", &ours);
    peer.shutdown(SHUT_WR).must();
    ours.wait_for(POLLRDHUP);
    see!(look(&ours), ours.read(9), ours.read(9), look(&ours));
    see!(
        ours.write(b"more"),
        peer.read(9),
        ours.shutdown(SHUT_WR),
        peer.read(9)
    );
    ours.wait_for_state(State::Closed);
    see!(
        look(&ours),
        ours.error(),
        ours.read(9),
        ours.shutdown(SHUT_RD)
    );
}

fn both_close_at_once(net: Net) {
    let (ours, peer) = net.connection();
    peer.deafen();
    see!(ours.shutdown(SHUT_WR), look(&ours), ours.ioctl(SIOCOUTQ));
    peer.shutdown(SHUT_WR).must();
    ours.wait_for(POLLRDHUP);
    see!(look(&ours), ours.read(9));
    peer.hear();
    ours.wait_for_state(State::Closed);
    see!(look(&ours), ours.error(), peer.read(9));
}

fn shutting_down_reading(net: Net) {
    let (ours, peer) = net.connection();
    peer.deliver(b"early", &ours);
    see!(
        ours.shutdown(SHUT_RD),
        look(&ours),
        ours.read(9),
        ours.read(9)
    );
    peer.deliver(b"late", &ours);
    see!(
        ours.read(9),
        ours.read(9),
        ours.write(b"x"),
        peer.read(9),
        look(&ours)
    );
}

fn data_after_a_full_shutdown_resets(net: Net) {
    let (ours, peer) = net.connection();
    see!(
        ours.shutdown(SHUT_RDWR),
        peer.read(9),
        ours.poll(),
        peer.write(b"x")
    );
    peer.wait_for(POLLHUP);
    ours.wait_for_state(State::Closed);
    see!(peer.error(), look(&ours), ours.read(9), ours.read(9));
}

fn closing_with_unread_bytes_resets(net: Net) {
    let (ours, peer) = net.connection();
    peer.deliver(b"unread", &ours);
    see!(ours.close(), peer.read(9), peer.read(9));
}

/// In shared memory, the reset races with the peer's giving those bytes to the kernel.
fn that_reset_is_reported_once_to_whichever_call_comes(net: Net) {
    for round in 0..90 {
        let (ours, peer) = net.connection();
        peer.deliver(b"unread", &ours);
        ours.close().must();
        see!(peer.wait_for(POLLHUP), peer.poll());
        match round % 3 {
            0 => see!(peer.read(9)),
            1 => see!(peer.send(b"x", MSG_NOSIGNAL)),
            _ => see!(peer.error()),
        };
        see!(peer.poll(), peer.read(9));
    }
}

/// In shared memory, a thread that gave those bytes to the kernel would take the error.
fn that_reset_outlasts_a_hand_off(net: Net) {
    for _ in 0..300 {
        let (ours, peer) = net.connection();
        peer.deliver(&[0; 20_000], &ours);
        ours.close().must();
        peer.wait_for(POLLHUP);
        see!(peer.shutdown(SHUT_RD), peer.send(b"x", MSG_NOSIGNAL));
    }
}

fn data_after_close_resets(net: Net) {
    let (ours, peer) = net.connection();
    see!(ours.close(), peer.read(9), peer.write(b"x"));
    peer.wait_for(POLLHUP);
    see!(peer.error());
}

fn a_reset_is_reported_once(net: Net) {
    let takers: [fn(&Socket) -> String; 5] = [
        |ours| format!("{:?}", ours.read(9)),
        |ours| format!("{:?}", ours.recv(9, MSG_PEEK)),
        |ours| format!("{:?}", ours.write(b"x")),
        |ours| format!("{:?}", ours.shutdown(SHUT_WR)),
        |ours| ours.error().to_owned(),
    ];
    for take in takers {
        let (ours, peer) = net.connection();
        peer.reset();
        ours.wait_for(POLLHUP);
        see!(
            look(&ours),
            take(&ours),
            look(&ours),
            take(&ours),
            ours.error()
        );
    }
}

fn bytes_before_a_reset(net: Net) {
    let (ours, peer) = net.connection();
    peer.deliver(b"last", &ours);
    peer.reset();
    ours.wait_for(POLLHUP);
    see!(
        look(&ours),
        ours.read(2),
        ours.read(9),
        ours.read(9),
        ours.read(9)
    );
}

fn writing_to_a_closed_peer(net: Net) {
    let (ours, peer) = net.connection();
    drop(peer);
    see!(ours.read(9), ours.write(b"x"));
    ours.wait_for(POLLHUP);
    see!(
        look(&ours),
        ours.read(9),
        ours.write(b"x"),
        look(&ours),
        ours.error()
    );
}

fn close_delivers_what_is_queued(net: Net) {
    let (ours, peer) = net.connection_with(|ours| {
        ours.set(SOL_SOCKET, SO_SNDBUF, 100_000).must();
    });
    let sent = ours.fill(&peer);
    see!(ours.close(), peer.drain(0, sent));
}

fn linger_zero_resets(net: Net) {
    let (ours, peer) = net.connection_with(|ours| {
        ours.set_value(SOL_SOCKET, SO_LINGER, [1, 0]).must();
    });
    ours.deliver(b"abc", &peer);
    see!(ours.close());
    peer.wait_for(POLLHUP);
    see!(peer.read(9), peer.read(9));
}

fn lingering(net: Net, seconds: c_int) -> (Socket, Socket, usize) {
    let (ours, peer) = net.connection();
    ours.set(SOL_SOCKET, SO_SNDBUF, 32_768).must();
    ours.set_value(SOL_SOCKET, SO_LINGER, [1, seconds]).must();
    let sent = ours.fill(&peer);
    (ours, peer, sent)
}

fn linger_waits_for_the_peer(net: Net) {
    let (ours, peer, sent) = lingering(net, 1000);
    // A lingering close blocks even on a non-blocking socket.
    let close = || (ours.nonblocking().close(), peer.state());
    see!(while_blocked(close, |_| see!(peer.drain(0, sent))));
}

fn linger_gives_up(net: Net) {
    let (ours, peer, sent) = lingering(net, 1);
    see!(lasting(1000, || ours.close()), peer.drain(0, sent));
}
