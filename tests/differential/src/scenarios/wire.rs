//! What the peer sees on the wire.

use super::handoff::demote;
use crate::probe::net::socket_of_peer;
use crate::probe::prelude::*;
use crate::probe::tap::{Segment, Tap};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(repeating_an_option_sends_what_is_held),
    scenario!(a_record_shares_no_segment_with_later_bytes),
    scenario!(timestamps_are_echoed_after_a_hand_off).hands_off(),
    scenario!(a_closed_listener_resets_no_half_open_connection).per_family(),
    scenario!(host_unreachable_ends_a_half_open_connection).once(),
];

fn repeating_an_option_sends_what_is_held(net: Net) {
    for (cork, flags, name, value) in [
        (1, 0, TCP_NODELAY, 1),
        (0, MSG_MORE, TCP_NODELAY, 1),
        (0, MSG_MORE, TCP_CORK, 0),
    ] {
        let (ours, peer) = net.connection();
        ours.set(SOL_TCP, TCP_NODELAY, 1).must();
        ours.set(SOL_TCP, TCP_CORK, cork).must();
        see!(ours.send(b"held", flags), ours.set(SOL_TCP, name, value));
        see!(ours.ioctl(SIOCOUTQNSD), peer.read(9));
    }
}

fn a_record_shares_no_segment_with_later_bytes(net: Net) {
    let (ours, peer) = net.connection();
    let (tap, port) = (Tap::new(), ours.local().port());
    ours.set(SOL_TCP, TCP_CORK, 1).must();
    see!(
        ours.send(b"one", MSG_EOR),
        ours.send(b"two", MSG_EOR),
        ours.write(b"three")
    );
    see!(ours.set(SOL_TCP, TCP_CORK, 0), peer.recv(11, MSG_WAITALL));
    let sent = tap.segments().filter(|it| it.source_port() == port);
    let mut payloads: Vec<_> = sent.map(|it| it.payload().to_vec()).collect();
    payloads.retain(|payload| !payload.is_empty());
    // A tail-loss probe may repeat the last.
    payloads.dedup();
    see!(payloads);
}

fn timestamps_are_echoed_after_a_hand_off(net: Net) {
    let (ours, peer) = net.connection();
    let (tap, port) = (Tap::new(), ours.local().port());
    peer.deliver(b"question", &ours);
    peer.wait_for_acknowledgement(&ours);
    demote(&ours);
    ours.assert_in_kernel();
    ours.deliver(b"answer", &peer);
    let question = tap.find(|it| it.destination_port() == port && it.payload() == b"question");
    let answer = tap.find(|it| it.source_port() == port && it.payload() == b"answer");
    // A repeated question has a later timestamp.
    see!(answer.timestamps().1.wrapping_sub(question.timestamps().0) < 60_000);
}

/// Has the peer start a handshake that it never ends. Gives its socket, SYN and our answer.
fn half_open(net: Net, listener: &Socket, tap: &Tap) -> (Socket, Segment, Segment) {
    let (peer, address) = (net.peer_port().nonblocking(), net.address_of(listener));
    let port = peer.local().port();
    peer.deafen();
    unseen!(SYS_connect, peer.fd, address.pointer(), address.len);
    let syn = tap.find(|it| it.source_port() == port);
    (peer, syn, tap.find(|it| it.destination_port() == port))
}

fn a_closed_listener_resets_no_half_open_connection(net: Net) {
    let ((ours, peer), listener, tap) = (net.connection(), net.listener(), Tap::new());
    let (caller, ..) = half_open(net, &listener, &tap);
    see!(listener.close());
    // A reset would have left before this. One that answers a repeated SYN has the number 0.
    ours.deliver(b"later", &peer);
    let port = caller.local().port();
    let mut answers = tap.segments().filter(|it| it.destination_port() == port);
    see!(answers.any(|it| it.is_reset() && it.sequence() != 0));
}

/// A connection that had survived would answer the same SYN with the same number.
fn host_unreachable_ends_a_half_open_connection(net: Net) {
    let (listener, tap) = (net.listener(), Tap::new());
    let (caller, syn, first) = half_open(net, &listener, &tap);
    let mut error = [&[3, 1, 0, 0, 0, 0, 0, 0], &first.packet()[..28]].concat();
    let words = error.as_chunks().0.iter();
    let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    error[2..4].copy_from_slice(&(!(sum % 0xffff) as u16).to_be_bytes());
    let icmp = socket_of_peer(AF_INET, SOCK_RAW, IPPROTO_ICMP);
    let address = net.address_of(&listener);
    unseen!(SYS_connect, icmp.fd, address.pointer(), address.len).must();
    icmp.write(&error).must();
    let port = caller.local().port();
    until("the SYN opens a new connection", || {
        tap.replay(&syn);
        (tap.segments())
            .any(|it| it.destination_port() == port && it.sequence() != first.sequence())
    });
    see!(listener.poll());
}
