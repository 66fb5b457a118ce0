//! TCP's receive and transmit timestamps, and its error queue.

use std::collections::HashSet;

use super::handoff::demote;
use crate::probe::net::is_preloaded;
use crate::probe::prelude::*;
use crate::probe::stamps::{Stamped, span, wall_time};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(each_option_has_its_message).once(),
    scenario!(a_stamp_is_that_of_the_last_byte_read).per_family(),
    scenario!(data_from_before_accept_is_stamped).per_family(),
    scenario!(a_write_is_stamped_at_each_point),
    scenario!(the_packet_comes_back_with_its_stamp).per_family(),
    scenario!(ids_count_bytes_from_when_they_were_asked_for).per_family(),
    scenario!(ids_need_a_connection).once(),
    scenario!(writes_that_share_a_segment_share_a_stamp).once(),
    scenario!(a_long_write_has_one_stamp).per_family(),
    scenario!(every_way_of_sending_is_stamped).once(),
    scenario!(a_repeated_segment_is_stamped_again).once(),
    scenario!(a_control_message_stamps_one_call).per_family(),
    scenario!(bad_control_messages_are_refused)
        .once()
        .hands_off(),
    scenario!(a_stamp_wakes_those_who_wait).once(),
    scenario!(an_entry_is_cut_to_the_room).once(),
    scenario!(unread_stamps_are_bounded).once(),
    scenario!(hardware_stamps_are_never_made_up).once(),
    scenario!(ids_survive_a_hand_off).hands_off(),
    scenario!(ids_survive_a_hand_off_without_root)
        .alone()
        .hands_off(),
    scenario!(other_flags_take_effect_in_the_kernel)
        .once()
        .hands_off(),
];

const RECEIVE: u32 = SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE;
const SCHEDULED: u32 = SOF_TIMESTAMPING_TX_SCHED;
const SENT: u32 = SOF_TIMESTAMPING_TX_SOFTWARE;
const ACKED: u32 = SOF_TIMESTAMPING_TX_ACK;
const NUMBERED: u32 =
    SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_TSONLY;

/// The kernel starts to stamp packets a moment after it is first asked, and goes on while this lives.
fn kernel_that_stamps(net: Net) -> (Socket, Socket) {
    let (ours, peer) = net.connection();
    peer.set_timestamping(RECEIVE).must();
    until("a stamp comes", || {
        ours.deliver(b"x", &peer);
        (peer.recv_stamped(1, 0)).is_ok_and(|it| !it.control.is_empty())
    });
    (ours, peer)
}

fn stamping(net: Net, flags: u32) -> (Socket, Socket) {
    let (ours, peer) = net.connection();
    ours.set(SOL_TCP, TCP_NODELAY, 1).must();
    ours.set_timestamping(flags).must();
    (ours, peer)
}

/// Empties the error queue once all is acknowledged. A slow machine may have repeated a segment.
fn settled(ours: &Socket, peer: &Socket) -> Vec<Stamped> {
    ours.wait_for_acknowledgement(peer);
    // The kernel shows the acknowledgement a moment before its stamp, but holds a lock for both.
    ours.info();
    let mut seen = HashSet::new();
    let mut stamps = ours.queued_stamps();
    stamps.retain(|it| seen.insert(it.point_and_id()));
    stamps
}

fn ids(ours: &Socket, peer: &Socket) -> Vec<(&'static str, u32)> {
    (settled(ours, peer).iter().map(Stamped::point_and_id)).collect()
}

fn each_option_has_its_message(net: Net) {
    let (_on, (ours, peer)) = (kernel_that_stamps(net), net.connection());
    let filtered = SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_RX_FILTER;
    for (name, value) in [
        (SO_TIMESTAMP_NEW, 1),
        (SO_TIMESTAMPNS_NEW, 1),
        (SO_TIMESTAMPING, RECEIVE),
        (SO_TIMESTAMP, 1),
        (SO_TIMESTAMPING_NEW, RECEIVE),
        (SO_TIMESTAMPNS, 0),
        (SO_TIMESTAMPING, SOF_TIMESTAMPING_RX_SOFTWARE),
        (SO_TIMESTAMPING, SOF_TIMESTAMPING_SOFTWARE),
        (SO_TIMESTAMPING, filtered),
        (SO_TIMESTAMPING, 0),
    ] {
        see!(ours.set(SOL_SOCKET, name, value as c_int));
        let arrival = span(|| peer.deliver(b"x", &ours));
        let got = ours.recv_stamped(1, 0).expect("the byte");
        see!(
            &got,
            got.control.is_empty() || arrival.contains(&got.time())
        );
    }
}

fn a_stamp_is_that_of_the_last_byte_read(net: Net) {
    let (_on, (ours, peer)) = (kernel_that_stamps(net), stamping(net, RECEIVE));
    let first = span(|| peer.deliver(b"abc", &ours));
    let stamp = |len, flags| ours.recv_stamped(len, flags).expect("bytes").time();
    see!(
        first.contains(&stamp(1, MSG_PEEK)),
        first.contains(&stamp(1, 0))
    );
    let second = span(|| peer.deliver(b"def", &ours));
    // The kernel may merge the two segments, under the later stamp.
    see!((*first.start()..=*second.end()).contains(&stamp(2, MSG_PEEK)));
    if is_preloaded() {
        assert!(first.contains(&stamp(2, MSG_PEEK)));
    }
    see!(second.contains(&stamp(3, MSG_PEEK)), ours.read(3));
    see!(second.contains(&stamp(9, 0)));
    peer.shutdown(SHUT_WR).must();
    see!(ours.recv_stamped(9, 0));
}

fn data_from_before_accept_is_stamped(net: Net) {
    let (_on, listener) = (kernel_that_stamps(net), net.listener());
    listener.set_timestamping(RECEIVE | SENT).must();
    let peer = net.dial(&listener);
    let arrival = span(|| {
        peer.write(b"early").must();
        until("it is acknowledged", || peer.ioctl(SIOCOUTQ) == Ok(0));
    });
    let ours = Socket::from(listener.accept());
    let got = ours.recv_stamped(9, 0).expect("the bytes");
    see!(&got, arrival.contains(&got.time()));
    see!(ours.write(b"x"), ours.next_stamp().point_and_id());
}

fn a_write_is_stamped_at_each_point(net: Net) {
    let (ours, peer) = stamping(net, NUMBERED | SCHEDULED | SENT | ACKED);
    see!(ours.get_bytes(SOL_SOCKET, SO_TIMESTAMPING, 8));
    see!(ours.get_bytes(SOL_SOCKET, SO_TIMESTAMPING_NEW, 8));
    see!(
        ours.recv_stamped(9, MSG_ERRQUEUE),
        ours.write(b""),
        ours.poll()
    );
    for len in [1, 100] {
        let mut stamps = Vec::new();
        let whole = span(|| {
            ours.write(&pattern(0, len)).must();
            stamps = settled(&ours, &peer);
        });
        let times: Vec<_> = stamps.iter().map(Stamped::time).collect();
        see!(
            stamps,
            times.is_sorted(),
            times.iter().all(|it| whole.contains(it))
        );
    }
    see!(
        ours.set_timestamping(0),
        ours.write(b"x"),
        ids(&ours, &peer)
    );
}

fn the_packet_comes_back_with_its_stamp(net: Net) {
    let (ours, peer) = stamping(net, SOF_TIMESTAMPING_SOFTWARE | SCHEDULED | SENT | ACKED);
    ours.set(SOL_SOCKET, SO_TIMESTAMPNS, 1).must();
    ours.write(b"an order").must();
    for stamp in settled(&ours, &peer) {
        see!(
            &stamp,
            stamp.bytes.ends_with(b"an order"),
            stamp.bytes.get(12..14)
        );
    }
}

fn ids_count_bytes_from_when_they_were_asked_for(net: Net) {
    for from_last_write in [0, SOF_TIMESTAMPING_OPT_ID_TCP] {
        let (ours, peer) = net.connection();
        ours.deliver(b"earlier", &peer);
        ours.wait_for_acknowledgement(&peer);
        see!(ours.send(b"held", MSG_MORE));
        see!(ours.set_timestamping(NUMBERED | SENT | from_last_write));
        see!(ours.write(b"abc"), ids(&ours, &peer));
        see!(
            ours.set_timestamping(NUMBERED | ACKED),
            ours.write(b"de"),
            ids(&ours, &peer)
        );
        see!(ours.set_timestamping(SOF_TIMESTAMPING_OPT_TSONLY | SENT));
        see!(ours.write(b"fg"), settled(&ours, &peer));
        see!(
            ours.set_timestamping(NUMBERED | SENT),
            ours.write(b"hi"),
            ids(&ours, &peer)
        );
    }
}

fn ids_need_a_connection(net: Net) {
    see!(net.socket().set_timestamping(NUMBERED));
    see!(net.listener().set_timestamping(NUMBERED));
    let (ours, peer) = net.connection();
    see!(ours.set_timestamping(SOF_TIMESTAMPING_OPT_ID_TCP));
    see!(ours.set_timestamping(NUMBERED | 1 << 30));
    see!(ours.set_value(SOL_SOCKET, SO_TIMESTAMPING, 1_u8));
    peer.reset();
    ours.wait_for_state(State::Closed);
    see!(ours.set_timestamping(NUMBERED), ours.set_timestamping(SENT));
}

fn writes_that_share_a_segment_share_a_stamp(net: Net) {
    let (ours, peer) = stamping(net, NUMBERED | SENT | ACKED);
    see!(
        ours.send(b"ab", MSG_MORE),
        ours.send(b"cd", MSG_MORE),
        ours.poll()
    );
    see!(ours.write(b"ef"), ids(&ours, &peer));
}

fn a_long_write_has_one_stamp(net: Net) {
    let (ours, peer) = stamping(net, NUMBERED | SENT | ACKED);
    for len in [5000, 3_000_000] {
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| peer.receives_pattern(0, len));
            see!(ours.write(&pattern(0, len)), reader.join().ok());
        });
        see!(ids(&ours, &peer));
    }
    // A call that takes only a part is stamped at the end of that.
    let (ours, peer) = stamping(net, 0);
    peer.set(SOL_SOCKET, SO_RCVBUF, 50_000).must();
    ours.set(SOL_SOCKET, SO_SNDBUF, 20_000).must();
    (ours.set_value(SOL_SOCKET, SO_SNDTIMEO, timeval_millis(20))).must();
    for flags in [MSG_DONTWAIT, 0] {
        ours.set_timestamping(0).must();
        ours.set_timestamping(NUMBERED | ACKED).must();
        let sent = ours.send(&pattern(0, 3_000_000), flags).must() as usize;
        see!(sent < 3_000_000, peer.receives_pattern(0, sent));
        see!(ids(&ours, &peer) == [("acked", sent as u32 - 1)]);
    }
}

fn every_way_of_sending_is_stamped(net: Net) {
    let (ours, peer) = stamping(net, NUMBERED | SENT);
    let parts = [vector(b"ab"), vector(b"cd")];
    see!(call!(writev(ours.fd, parts.as_ptr(), 2)), ids(&ours, &peer));
    see!(ours.send_with(b"ef", &[]), ids(&ours, &peer));
    see!(ours.send(b"gh", MSG_EOR), ids(&ours, &peer));
    let (file, mut offset) = (Socket::file(), 0_i64);
    file.write(b"a file").must();
    see!(
        call!(sendfile(ours.fd, file.fd, &raw mut offset, 6)),
        ids(&ours, &peer)
    );
    let ours = ours.nonblocking();
    see!(call!(writev(ours.fd, parts.as_ptr(), 2)), ids(&ours, &peer));
}

fn a_repeated_segment_is_stamped_again(net: Net) {
    let (ours, peer) = stamping(net, NUMBERED | SENT | ACKED);
    peer.deafen();
    ours.write(b"lost").must();
    let [first, second] = [(); 2].map(|()| ours.next_stamp());
    see!(&first, &second, first.time() < second.time());
    peer.hear();
    see!(ids(&ours, &peer));
}

fn a_control_message_stamps_one_call(net: Net) {
    let (ours, peer) = net.connection();
    let ask = |flags| [(SO_TIMESTAMPING, flags)];
    // With no option, there is an entry but no time in it.
    see!(ours.send_with(b"a", &ask(SENT)), settled(&ours, &peer));
    ours.set_timestamping(NUMBERED).must();
    see!(ours.write(b"b"), ids(&ours, &peer));
    see!(
        ours.send_with(b"c", &ask(SCHEDULED | ACKED)),
        ids(&ours, &peer)
    );
    ours.set_timestamping(NUMBERED | SENT).must();
    see!(ours.send_with(b"d", &ask(0)), ids(&ours, &peer));
    let two = [(SO_TIMESTAMPING, SCHEDULED), (SO_TIMESTAMPING_NEW, ACKED)];
    see!(ours.send_with(b"e", &two), ids(&ours, &peer));
    see!(ours.write(b"f"), ids(&ours, &peer), peer.read(9));
}

fn bad_control_messages_are_refused(net: Net) {
    const SCM_TS_OPT_ID: c_int = 81;
    for message in [(SO_TIMESTAMPING, RECEIVE), (SCM_TS_OPT_ID, 7)] {
        let (ours, peer) = stamping(net, NUMBERED | SENT);
        see!(ours.send_with(b"a", &[message]), ours.write(b"b"));
        see!(ids(&ours, &peer), peer.read(9));
    }
}

fn a_stamp_wakes_those_who_wait(net: Net) {
    let (ours, peer) = stamping(net, NUMBERED | ACKED);
    let sets = [0, EPOLLET].map(|mode| Epoll::watching(&ours, EPOLLIN | mode));
    let look = || sets.each_ref().map(Epoll::ready);
    see!(while_blocked(|| ours.poll_for(0, -1), |_| ours.write(b"a")));
    see!(
        look(),
        look(),
        ours.poll(),
        ours.error(),
        ours.recv(9, MSG_DONTWAIT)
    );
    see!(ids(&ours, &peer), look(), ours.poll());
    for set in &sets {
        see!(
            while_blocked(|| set.wait(), |_| ours.write(b"b")),
            ids(&ours, &peer)
        );
    }
    // A blocked receive is not ended by one.
    see!(while_blocked(
        || ours.read(9),
        |_| (ours.write(b"c"), ours.wait_for(0), peer.write(b"reply"))
    ));
}

fn an_entry_is_cut_to_the_room(net: Net) {
    let (ours, peer) = stamping(net, SOF_TIMESTAMPING_SOFTWARE | ACKED);
    let queue_one = || {
        ours.write(b"abcdef").must();
        ours.wait_for_acknowledgement(&peer);
        ours.wait_for(0);
    };
    for (len, room) in [(2, 512), (0, 512), (9, 90), (9, 64), (9, 20), (9, 0)] {
        queue_one();
        see!(ours.recv_with_control(len, room, MSG_ERRQUEUE), ours.poll());
    }
    for flags in [0, MSG_PEEK, MSG_WAITALL] {
        queue_one();
        see!(ours.recv(4, MSG_ERRQUEUE | flags), ours.poll());
    }
}

fn unread_stamps_are_bounded(net: Net) {
    let (ours, peer) = stamping(net, NUMBERED | SENT);
    ours.set(SOL_SOCKET, SO_RCVBUF, 8192).must();
    (0..100).for_each(|_| ours.deliver(b"x", &peer));
    let kept = ids(&ours, &peer);
    see!((5..50).contains(&kept.len()), &kept[..5]);
    see!(ours.write(b"x"), ids(&ours, &peer));
}

fn hardware_stamps_are_never_made_up(net: Net) {
    let hardware =
        SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_TX_HARDWARE | SOF_TIMESTAMPING_RAW_HARDWARE;
    let _on = kernel_that_stamps(net);
    for software in [0, RECEIVE | SENT] {
        let (ours, peer) = stamping(net, hardware | software | SOF_TIMESTAMPING_OPT_TSONLY);
        let start = wall_time();
        peer.deliver(b"x", &ours);
        see!(ours.recv_stamped(1, 0), ours.write(b"y"));
        let stamps = settled(&ours, &peer);
        see!(&stamps, stamps.iter().all(|it| it.time() >= start));
    }
}

fn ids_survive_a_hand_off(net: Net) {
    hand_off_between_writes(net, || {});
}

fn ids_survive_a_hand_off_without_root(net: Net) {
    hand_off_between_writes(net, crate::probe::child::drop_privileges);
}

fn hand_off_between_writes(net: Net, before: fn()) {
    let (ours, peer) = net.connection();
    ours.deliver(b"uncounted", &peer);
    let flags = NUMBERED | SOF_TIMESTAMPING_OPT_ID_TCP | SENT | ACKED;
    ours.set(SOL_SOCKET, SO_TIMESTAMPING_NEW, flags as c_int)
        .must();
    see!(ours.write(&pattern(0, 700)), settled(&ours, &peer));
    before();
    demote(&ours);
    ours.assert_in_kernel();
    see!(ours.get_bytes(SOL_SOCKET, SO_TIMESTAMPING_NEW, 8));
    see!(ours.write(b"abc"), settled(&ours, &peer), peer.unread());
}

fn other_flags_take_effect_in_the_kernel(net: Net) {
    let (ours, peer) = stamping(net, NUMBERED | SENT);
    see!(ours.write(b"abc"), ids(&ours, &peer));
    see!(ours.set_timestamping(NUMBERED | SENT | SOF_TIMESTAMPING_OPT_STATS));
    ours.assert_in_kernel();
    ours.write(b"def").must();
    let stamp = ours.next_stamp();
    see!(stamp.point_and_id(), stamp.control.len());
}
