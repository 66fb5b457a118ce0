//! Receive and transmit timestamps, the error queue and `SIOCGSTAMP`.

use std::time::Duration;

use crate::probe::prelude::*;
use crate::probe::stamps::{Stamped, span};
use crate::probe::udp::{Control, Flow, OUR_PORT, PEER_PORT, Udp};

pub const SCENARIOS: &[Scenario] = &[
    udp_scenario!(each_datagram_has_its_own_stamp).unconnected(),
    udp_scenario!(stamps_come_before_other_messages).unconnected(),
    udp_scenario!(each_member_of_a_group_has_the_stamp).receives_multicast(),
    udp_scenario!(a_send_is_stamped_at_each_point),
    udp_scenario!(the_frame_comes_back_with_its_stamp).unconnected(),
    udp_scenario!(ids_count_the_stamped_datagrams).unconnected(),
    udp_scenario!(the_kernels_sends_keep_their_ids_and_places).uses_kernel(),
    udp_scenario!(an_icmp_error_shares_the_queue).uses_kernel(),
    udp_scenario!(a_stamp_wakes_those_who_wait).once(),
    udp_scenario!(a_receive_sleeps_beside_an_unread_stamp)
        .once()
        .uses_kernel(),
    udp_scenario!(the_last_arrival_can_be_asked_for)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(hardware_stamps_are_never_made_up).once(),
    udp_scenario!(other_requests_take_effect_in_the_kernel)
        .once()
        .uses_kernel(),
    udp_scenario!(a_late_reader_gets_both_queues_in_order)
        .unconnected()
        .uses_kernel(),
];

const RECEIVE: u32 = SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE;
const SCHEDULED: u32 = SOF_TIMESTAMPING_TX_SCHED;
const SENT: u32 = SOF_TIMESTAMPING_TX_SOFTWARE;
const NUMBERED: u32 =
    SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_TSONLY;

/// The kernel starts to stamp packets a moment after it is first asked, and goes on while the peer lives.
fn flow_with_stamping_peer(udp: Udp) -> Flow {
    let flow = udp.flow();
    flow.peer.set_timestamping(RECEIVE).must();
    until("a stamp comes", || {
        flow.send(b"x", 0).must();
        (flow.peer.recv_stamped(1, 0)).is_ok_and(|it| !it.control.is_empty())
    });
    flow
}

fn stamping(udp: Udp, flags: u32) -> Flow {
    udp.flow_with(|ours| _ = ours.set_timestamping(flags).must())
}

fn ids(flow: &Flow) -> Vec<(&'static str, u32)> {
    flow.udp.settle();
    (flow.ours.queued_stamps().iter().map(Stamped::point_and_id)).collect()
}

fn send_asking(flow: &Flow, kind: c_int, value: u32) -> Outcome {
    let control = Control::int(SOL_SOCKET, kind, value as c_int);
    (flow.ours).send_message(&[b"asked"], flow.destination(), &[control])
}

fn each_datagram_has_its_own_stamp(udp: Udp) {
    let flow = flow_with_stamping_peer(udp);
    for (name, value) in [
        (SO_TIMESTAMP, 1),
        (SO_TIMESTAMPNS_NEW, 1),
        (SO_TIMESTAMPING, RECEIVE),
        (SO_TIMESTAMP, 0),
        (SO_TIMESTAMPING_NEW, RECEIVE),
    ] {
        see!(flow.ours.set(SOL_SOCKET, name, value as c_int));
        let arrivals = [&b"one"[..], b""].map(|bytes| span(|| flow.deliver(&[bytes])));
        for (arrival, flags) in [(0, MSG_PEEK), (0, 0), (1, 0)] {
            let got = flow.ours.recv_stamped(9, flags).expect("a datagram");
            see!(&got, arrivals[arrival].contains(&got.time()));
        }
    }
    flow.ours.set_timestamping(0).must();
    flow.deliver(&[b"plain"]);
    see!(flow.ours.recv_stamped(9, 0));
}

fn stamps_come_before_other_messages(udp: Udp) {
    let flow = flow_with_stamping_peer(udp);
    udp.enable(&flow.ours, IP_RECVTTL, IPV6_RECVHOPLIMIT);
    flow.ours.set(SOL_SOCKET, SO_TIMESTAMPNS, 1).must();
    for room in [512, 40, 24] {
        flow.deliver(&[b"x"]);
        see!(flow.ours.recv_with_control(9, room, 0));
    }
}

fn each_member_of_a_group_has_the_stamp(udp: Udp) {
    let (flow, port) = (flow_with_stamping_peer(udp), 7001);
    let members = [(); 2].map(|()| {
        let member = udp.unbound();
        member.set(SOL_SOCKET, SO_REUSEADDR, 1).must();
        member.set(SOL_SOCKET, SO_TIMESTAMPNS, 1).must();
        member.bind(udp.name(udp.socket.any(), port)).must();
        udp.join(&member, 1);
        member
    });
    if !std::env::var("WARMWIRE_BACKEND").is_ok_and(|name| name == "xdp") {
        members.iter().for_each(Socket::wait_until_offloaded);
    }
    let sender = udp.peer(PEER_PORT + 1);
    udp.choose_interface(&sender).must();
    let arrival = span(|| {
        sender
            .send_to(b"tick", Address::new(udp.group(1), port), 0)
            .must();
        members.iter().for_each(|member| member.wait_for(POLLIN));
    });
    let times = members.map(|member| member.recv_stamped(9, 0).expect("a tick").time());
    see!(arrival.contains(&times[0]), times[0] == times[1]);
    drop(flow);
}

fn a_send_is_stamped_at_each_point(udp: Udp) {
    let flow = stamping(udp, NUMBERED | SCHEDULED | SENT | SOF_TIMESTAMPING_TX_ACK);
    see!(flow.ours.recv_stamped(9, MSG_ERRQUEUE), flow.ours.poll());
    for bytes in [&b"one"[..], b"", b"three"] {
        let whole = span(|| see!(flow.send(bytes, 0), flow.peer.next()));
        see!(flow.ours.poll());
        let stamps = flow.ours.queued_stamps();
        see!(&stamps, stamps.iter().all(|it| whole.contains(&it.time())));
    }
    see!(flow.ours.poll(), flow.ours.recv(9, MSG_ERRQUEUE));
}

fn the_frame_comes_back_with_its_stamp(udp: Udp) {
    let flow = stamping(udp, SOF_TIMESTAMPING_SOFTWARE | SENT);
    (0..3).for_each(|_| _ = flow.send(b"a quote", 0).must());
    let stamp = flow.ours.next_stamp();
    see!(
        &stamp,
        stamp.bytes.ends_with(b"a quote"),
        &stamp.bytes[12..14]
    );
    udp.settle();
    see!(flow.ours.recv_stamped(5, MSG_ERRQUEUE));
    see!(flow.ours.recv(5, MSG_ERRQUEUE).outcome, flow.ours.poll());
}

fn ids_count_the_stamped_datagrams(udp: Udp) {
    let flow = stamping(udp, NUMBERED);
    see!(
        flow.send(b"a", 0),
        send_asking(&flow, SO_TIMESTAMPING, SENT)
    );
    see!(
        flow.send(b"b", 0),
        send_asking(&flow, SO_TIMESTAMPING, SCHEDULED)
    );
    see!(ids(&flow), flow.ours.set_timestamping(NUMBERED | SENT));
    see!(flow.send(b"c", 0), send_asking(&flow, SO_TIMESTAMPING, 0));
    see!(flow.send(b"d", 0), ids(&flow));
    let (parts, to) = ([vector(b"e")], udp.theirs(PEER_PORT));
    let mut msg_hdr = message(&parts);
    (msg_hdr.msg_name, msg_hdr.msg_namelen) = (to.pointer().cast_mut().cast(), to.len);
    let mut batch = [mmsghdr {
        msg_hdr,
        msg_len: 0,
    }; 3];
    see!(
        call!(sendmmsg(flow.ours.fd, batch.as_mut_ptr(), 3, 0)),
        ids(&flow)
    );
    see!(
        flow.ours.set_timestamping(SENT),
        flow.send(b"f", 0),
        ids(&flow)
    );
    see!(
        flow.ours.set_timestamping(NUMBERED | SENT),
        flow.send(b"g", 0),
        ids(&flow)
    );
}

/// The kernel sends a datagram that needs fragments, and refuses one that is too long.
fn the_kernels_sends_keep_their_ids_and_places(udp: Udp) {
    let flow = stamping(udp, NUMBERED | SCHEDULED | SENT);
    for lens in [&[1, 1, 3000, 1][..], &[3000, 70_000, 1, 3000, 3000, 1]] {
        for &len in lens {
            see!(flow.send(&pattern(0, len), 0));
            // An answer spares the next send the look for an error, which would find the stamps.
            flow.deliver(&[b"answer"]);
        }
        see!(ids(&flow));
    }
    flow.ours.wait_until_offloaded();
}

fn an_icmp_error_shares_the_queue(udp: Udp) {
    let mut flow = stamping(udp, NUMBERED | SENT);
    udp.enable(&flow.ours, IP_RECVERR, IPV6_RECVERR);
    flow.send(b"heard", 0).must();
    udp.settle();
    flow.peer = udp.caller(PEER_PORT + 1);
    flow.send(b"refused", 0).must();
    udp.settle();
    let entries = flow.ours.queued_stamps();
    // With a software stamp or without, as the host has it.
    let errors = entries.iter().map(|it| &it.control[it.control.len() - 1]);
    see!(errors.collect::<Vec<_>>(), flow.ours.poll());
}

fn a_stamp_wakes_those_who_wait(udp: Udp) {
    let flow = stamping(udp, NUMBERED | SENT);
    let ours = &flow.ours;
    let sets = [0, EPOLLET].map(|mode| Epoll::watching(ours, EPOLLIN | mode));
    let look = || sets.each_ref().map(Epoll::ready);
    see!(while_blocked(
        || ours.poll_for(0, -1),
        |_| flow.send(b"a", 0)
    ));
    see!(
        look(),
        look(),
        ours.poll(),
        ours.error(),
        ours.recv(9, MSG_DONTWAIT)
    );
    see!(ours.set(SOL_SOCKET, SO_SELECT_ERR_QUEUE, 1), ours.poll());
    see!(ids(&flow), look(), ours.poll());
    for set in &sets {
        see!(
            while_blocked(|| set.wait(), |_| flow.send(b"b", 0)),
            ids(&flow)
        );
    }
}

fn the_last_arrival_can_be_asked_for(udp: Udp) {
    let flow = flow_with_stamping_peer(udp);
    let ask = |request: c_ulong, unit: u64| {
        let mut time = [0_u64; 2];
        let outcome = call!(ioctl(flow.ours.fd, request, time.as_mut_ptr()));
        outcome.giving(Duration::from_secs(time[0]) + Duration::from_nanos(time[1] * unit))
    };
    see!(ask(0x8906, 1000));
    for (request, unit) in [
        (0x8906, 1000),
        (0x8907, 1),
        (0x8010_8906, 1000),
        (0x8010_8907, 1),
    ] {
        let arrivals = [1, 1, 3000].map(|len| span(|| flow.deliver(&[&pattern(0, len)])));
        for arrival in arrivals {
            flow.ours.recv(1, 0).outcome.must();
            see!(ask(request, unit).map(|time| arrival.contains(&time)));
        }
    }
    flow.ours.wait_until_offloaded();
}

fn hardware_stamps_are_never_made_up(udp: Udp) {
    let flow = flow_with_stamping_peer(udp);
    let hardware =
        SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_TX_HARDWARE | SOF_TIMESTAMPING_RAW_HARDWARE;
    for software in [0, RECEIVE | SENT] {
        flow.ours.set_timestamping(hardware | software).must();
        flow.send(b"x", 0).must();
        flow.deliver(&[b"y"]);
        see!(flow.ours.recv_stamped(9, 0), flow.ours.queued_stamps());
    }
}

fn other_requests_take_effect_in_the_kernel(udp: Udp) {
    const SCM_TS_OPT_ID: c_int = 81;
    let flow = stamping(udp, NUMBERED | SENT);
    see!(send_asking(&flow, SCM_TS_OPT_ID, 77), ids(&flow));
    drop(flow);
    let flow = udp.flow();
    flow.ours.set(SOL_IP, IP_PKTINFO, 1).must();
    see!(flow.ours.set_timestamping(SENT | SOF_TIMESTAMPING_OPT_CMSG));
    see!(flow.send(b"x", 0), flow.ours.next_stamp().control.len());
}

/// Only a `packet` ring knows when a frame came.
fn a_late_reader_gets_both_queues_in_order(udp: Udp) {
    let flow = flow_with_stamping_peer(udp);
    let is_exact = std::env::var("WARMWIRE_BACKEND").map_or(true, |name| name == "packet");
    let bytes = pattern(0, 3000);
    for lateness in [200, 0].repeat(50) {
        // Both come between two polls.
        flow.ours.poll();
        for len in [5_usize, 3000] {
            unseen!(SYS_write, flow.peer.fd, bytes.as_ptr(), len).must();
        }
        std::thread::sleep(Duration::from_micros(lateness));
        let lens = [(); 2].map(|()| flow.ours.next().bytes.len());
        see!(lens == [5, 3000] || !is_exact);
    }
}

fn a_receive_sleeps_beside_an_unread_stamp(udp: Udp) {
    let (flow, near) = (stamping(udp, SENT | NUMBERED), udp.unbound());
    let loopback = udp
        .wire
        .pick("127.0.0.1", "::1")
        .parse()
        .expect("an address");
    // The kernel sends this one, and so has its stamp.
    flow.send(&pattern(0, 2000), 0).must();
    flow.ours.wait_for(0);
    let by_ring = || flow.peer.write(b"far");
    let by_kernel = || near.send_to(b"near", udp.name(loopback, OUR_PORT), 0);
    for send in [&by_ring as &dyn Fn() -> Outcome, &by_kernel] {
        see!(while_blocked(
            || flow.ours.read(9),
            |blocked| (blocked.wait_until_idle(), send())
        ));
    }
    see!(ids(&flow));
}
