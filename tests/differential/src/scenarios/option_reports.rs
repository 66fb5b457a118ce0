//! Options that add to what a call reports: `TCP_INQ` and `SO_ZEROCOPY`.

use super::handoff::demote;
use crate::probe::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_receive_tells_what_is_left),
    scenario!(the_end_of_the_stream_counts_as_a_byte),
    scenario!(a_reset_counts_as_nothing).per_family(),
    scenario!(the_count_is_cut_to_the_room).once(),
    scenario!(the_count_follows_the_timestamp).once(),
    scenario!(each_message_of_a_batch_has_its_count).once(),
    scenario!(the_count_survives_a_hand_off).hands_off(),
    scenario!(zero_copy_costs_nothing_until_it_is_used),
    scenario!(a_zero_copy_send_is_completed).hands_off(),
];

/// The bytes, the flags, and the control messages as `int`s.
fn receive(ours: &Socket, len: usize, room: usize, flags: c_int) -> (Outcome, c_int, Vec<c_int>) {
    let (mut bytes, mut control) = (vec![0; len], [-7; 32]);
    let parts = [vector_mut(&mut bytes)];
    let mut header = message(&parts);
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), room);
    let outcome = call!(recvmsg(ours.fd, &raw mut header, flags));
    let used = outcome.count().map_or(0, |_| header.msg_controllen);
    (outcome, header.msg_flags, control[..used / 4].into())
}

fn counting(net: Net) -> (Socket, Socket) {
    net.connection_with(|ours| _ = ours.set(SOL_TCP, TCP_INQ, 1).must())
}

fn a_receive_tells_what_is_left(net: Net) {
    let (ours, peer) = counting(net);
    see!(receive(&ours, 9, 64, MSG_DONTWAIT));
    peer.deliver(&pattern(0, 5000), &ours);
    for (len, flags) in [(100, 0), (100, MSG_PEEK), (100, MSG_TRUNC), (0, 0)] {
        see!(receive(&ours, len, 64, flags));
    }
    see!(ours.set(SOL_TCP, TCP_INQ, 0), receive(&ours, 1, 64, 0));
    see!(ours.set(SOL_TCP, TCP_INQ, 1), receive(&ours, 9000, 64, 0));
    see!(while_blocked(
        || receive(&ours, 2, 64, 0),
        |_| peer.write(b"abcde")
    ));
}

fn the_end_of_the_stream_counts_as_a_byte(net: Net) {
    let (ours, peer) = counting(net);
    peer.deliver(b"abcde", &ours);
    peer.shutdown(SHUT_WR).must();
    ours.wait_for(POLLRDHUP);
    for len in [2, 3, 9, 9] {
        see!(receive(&ours, len, 64, 0));
    }
    let (ours, _peer) = counting(net);
    see!(ours.shutdown(SHUT_RD), receive(&ours, 9, 64, 0));
}

fn a_reset_counts_as_nothing(net: Net) {
    let (ours, peer) = counting(net);
    peer.deliver(b"abcde", &ours);
    peer.reset();
    ours.wait_for(POLLRDHUP);
    for len in [2, 3, 9, 9] {
        see!(receive(&ours, len, 64, 0));
    }
}

fn the_count_is_cut_to_the_room(net: Net) {
    let (ours, peer) = counting(net);
    peer.deliver(b"abcdefghi", &ours);
    for room in [0, 8, 16, 20, 24, 28] {
        see!(receive(&ours, 1, room, 0));
    }
}

fn the_count_follows_the_timestamp(net: Net) {
    let (ours, peer) = counting(net);
    ours.set(SOL_SOCKET, SO_TIMESTAMP, 1).must();
    let mut control = Vec::new();
    // The kernel starts to stamp packets a moment after it is first asked.
    until("a stamp comes", || {
        peer.deliver(b"x", &ours);
        control = receive(&ours, 1, 128, 0).2;
        control.len() > 6
    });
    see!(&control[..4], &control[8..]);
}

fn each_message_of_a_batch_has_its_count(net: Net) {
    let (ours, peer) = counting(net);
    peer.deliver(b"abcde", &ours);
    let (mut bytes, mut controls) = ([0; 2], [[0 as c_int; 6]; 2]);
    let parts = [vector_mut(&mut bytes)];
    let mut batch = controls.each_mut().map(|control| {
        let mut msg_hdr = message(&parts);
        (msg_hdr.msg_control, msg_hdr.msg_controllen) = (control.as_mut_ptr().cast(), 24);
        mmsghdr {
            msg_hdr,
            msg_len: 0,
        }
    });
    see!(call!(recvmmsg(ours.fd, batch.as_mut_ptr(), 2, 0, NULL)));
    see!(controls);
}

fn the_count_survives_a_hand_off(net: Net) {
    let (ours, peer) = counting(net);
    see!(while_blocked(
        || receive(&ours, 2, 64, 0),
        |_| (demote(&ours), peer.write(b"abcde"))
    ));
    ours.assert_in_kernel();
    see!(receive(&ours, 2, 64, 0));
}

fn zero_copy_costs_nothing_until_it_is_used(net: Net) {
    let (ours, peer) = net.connection_with(|it| _ = it.set(SOL_SOCKET, SO_ZEROCOPY, 1).must());
    see!(ours.write(b"abc"), peer.read(9));
    see!(ours.set(SOL_SOCKET, SO_ZEROCOPY, 0));
    see!(ours.send(b"def", MSG_ZEROCOPY), peer.read(9));
    ours.wait_for_acknowledgement(&peer);
    see!(ours.poll(), receive(&ours, 0, 128, MSG_ERRQUEUE));
}

fn a_zero_copy_send_is_completed(net: Net) {
    let (ours, peer) = net.connection_with(|it| _ = it.set(SOL_SOCKET, SO_ZEROCOPY, 1).must());
    see!(ours.write(&pattern(0, 3000)));
    for offset in [3000, 6000] {
        let bytes = pattern(offset, 3000);
        see!(ours.send(&bytes, MSG_ZEROCOPY));
        see!(peer.receives_pattern(2 * offset - 6000, 9000 - offset));
        ours.wait_for(POLLERR);
        // After the header: the error, its origin, and the first and last send that it covers.
        let (outcome, flags, control) = receive(&ours, 0, 128, MSG_ERRQUEUE);
        see!(
            outcome,
            flags,
            &control[2..5],
            control[5] & 0xff,
            &control[6..8]
        );
    }
}
