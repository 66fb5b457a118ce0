//! Each call that moves datagrams, and their sizes.

use crate::probe::prelude::*;
use crate::probe::socket::Received;
use crate::probe::udp::{Control, Flow, PEER_PORT, Udp};

pub const SCENARIOS: &[Scenario] = &[
    udp_scenario!(each_way_to_send),
    udp_scenario!(each_way_to_receive),
    udp_scenario!(sizes_that_fit_a_frame),
    udp_scenario!(truncation_and_peeking),
    udp_scenario!(empty_datagrams_and_fionread),
    udp_scenario!(a_short_room_for_the_sender).unconnected(),
    udp_scenario!(batches_are_sent),
    udp_scenario!(batches_are_received),
    udp_scenario!(datagrams_above_the_mtu_arrive_whole).uses_kernel(),
    udp_scenario!(parts_are_joined_into_one_datagram).uses_kernel(),
    udp_scenario!(one_send_is_cut_into_segments)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(the_peers_segments_arrive_apart).unconnected(),
    udp_scenario!(files_are_sent).unconnected().uses_kernel(),
];

fn each_way_to_send(udp: Udp) {
    let flow = udp.flow();
    let (ours, to) = (&flow.ours, udp.theirs(PEER_PORT));
    let parts = [&b"wri"[..], b"", b"tev"].map(vector);
    see!(
        ours.write(b"write"),
        ours.send(b"send", MSG_DONTWAIT | MSG_NOSIGNAL),
        call!(writev(ours.fd, parts.as_ptr(), 3)),
        call!(writev(ours.fd, parts.as_ptr(), 0)),
        call!(sendto(ours.fd, c"nameless".as_ptr(), 8, 0, NULL, 0)),
        ours.send_to(b"sendto", to, 0),
        syscall!(
            SYS_sendto,
            ours.fd,
            c"syscall".as_ptr(),
            7,
            0,
            to.pointer(),
            to.len
        ),
        ours.send_message(&[b"send", b"", b"msg"], Some(to), &[]),
        ours.send_message(&[b"nameless"], None, &[]),
        ours.send_message(&[], Some(to), &[]),
        ours.send_message(&[&b"x"[..]; 1024], Some(to), &[]),
    );
    flow.at_peer().iter().for_each(|datagram| see!(datagram));
}

fn each_way_to_receive(udp: Udp) {
    let flow = udp.flow();
    let (ours, fd) = (&flow.ours, flow.ours.fd);
    flow.deliver(&[
        b"read", b"recv", b"readv", b"from", b"message", b"checked", b"syscall", b"all",
    ]);
    let readv = |to: *mut u8| {
        let parts = [(0, 2), (2, 0), (2, 18)].map(|(at, iov_len)| iovec {
            iov_base: to.wrapping_add(at).cast(),
            iov_len,
        });
        call!(readv(fd, parts.as_ptr(), 3))
    };
    see!(
        ours.read(20),
        ours.recv(20, 0),
        Received::by(20, readv),
        ours.receive_from(20, 0),
        ours.receive_message(20, 64, 0),
        Received::by(20, |to| call!(__recvfrom_chk(
            fd, to, 20, 20, 0, NULL, NULL
        ))),
        Received::by(20, |to| syscall!(SYS_recvfrom, fd, to, 20, 0, NULL, NULL)),
        ours.recv(20, MSG_WAITALL),
        ours.recv(20, MSG_DONTWAIT),
    );
}

fn sizes_that_fit_a_frame(udp: Udp) {
    let (flow, most) = (udp.flow(), udp.most_in_a_frame());
    // Ethernet pads the shortest, and an odd length ends the checksum with half a word.
    for len in [
        0,
        1,
        2,
        3,
        17,
        18,
        19,
        63,
        64,
        65,
        511,
        1001,
        most - 1,
        most,
    ] {
        flow.deliver(&[&pattern(len, len)]);
        see!((
            len,
            flow.ours.next(),
            flow.send(&pattern(0, len), 0),
            flow.peer.next()
        ));
    }
}

fn truncation_and_peeking(udp: Udp) {
    let flow = udp.flow();
    for flags in [0, MSG_TRUNC, MSG_PEEK, MSG_PEEK | MSG_TRUNC] {
        for room in [0, 4, 10, 11] {
            flow.deliver(&[b"0123456789", b"abcdefghij", b"last"]);
            let ours = &flow.ours;
            see!((
                flags,
                room,
                ours.recv(room, flags),
                ours.receive_message(room, 0, flags)
            ));
            see!(ours.queued().len());
        }
    }
    flow.deliver(&[b"kept by an empty read", b"cut"]);
    see!(
        flow.ours.read(0),
        flow.ours.read(4),
        flow.ours.read(2),
        flow.ours.queued()
    );
}

fn empty_datagrams_and_fionread(udp: Udp) {
    let flow = udp.flow();
    let ours = &flow.ours;
    see!(ours.ioctl(SIOCINQ), ours.poll());
    flow.deliver(&[b"", b"12345", b"", b"123"]);
    for _ in 0..4 {
        see!((ours.ioctl(SIOCINQ), ours.poll(), ours.receive_from(9, 0)));
    }
    see!(
        ours.ioctl(SIOCINQ),
        ours.poll(),
        flow.send(b"", 0),
        ours.write(b"")
    );
    see!(flow.at_peer(), ours.ioctl(SIOCOUTQ));
}

fn a_short_room_for_the_sender(udp: Udp) {
    let flow = udp.flow();
    for len in [0, 1, 4, 15, 16, 27, 28, 128] {
        flow.deliver(&[b"x"]);
        let mut from = Address {
            len,
            ..Address::room()
        };
        let (name, len) = (&raw mut from.bytes, &raw mut from.len);
        let received = Received::by(9, |to| call!(recvfrom(flow.ours.fd, to, 9, 0, name, len)));
        see!((received, from.len, &from.bytes[..32]));
    }
}

fn batches_are_sent(udp: Udp) {
    let (flow, other) = (udp.flow(), udp.peer(PEER_PORT + 1));
    let send = |names: &[Option<Address>]| {
        let bytes = pattern(0, names.len());
        let vectors: Vec<_> = (0..names.len())
            .map(|len| [vector(&bytes[..len])])
            .collect();
        let mut batch = vec![mmsghdr::zeroed(); names.len()];
        for ((entry, name), vectors) in batch.iter_mut().zip(names).zip(&vectors) {
            (entry.msg_hdr, entry.msg_len) = (message(vectors), 99);
            if let Some(name) = name {
                entry.msg_hdr.msg_name = name.pointer().cast_mut().cast();
                entry.msg_hdr.msg_namelen = name.len;
            }
        }
        let outcome = call!(sendmmsg(flow.ours.fd, batch.as_mut_ptr(), batch.len(), 0));
        (
            outcome,
            batch.iter().map(|entry| entry.msg_len).collect::<Vec<_>>(),
        )
    };
    let (usual, elsewhere) = (flow.destination(), Some(udp.theirs(PEER_PORT + 1)));
    let bad = Some(udp.theirs(0));
    see!(
        send(&[usual, elsewhere, usual]),
        flow.at_peer(),
        other.queued()
    );
    see!(
        send(&[usual, bad, usual]),
        send(&[bad, usual]),
        send(&[]),
        flow.at_peer()
    );
    let many = send(&[usual; 100]);
    see!(
        many,
        flow.at_peer().iter().map(|it| it.bytes.len()).eq(0..100)
    );
}

fn batches_are_received(udp: Udp) {
    let flow = udp.flow();
    flow.deliver(&[b"one", b"", b"cut at eight bytes", b"four", b"five"]);
    see!(
        receive_batch(&flow, 0, 0, None),
        receive_batch(&flow, 2, MSG_PEEK, None),
        receive_batch(&flow, 3, 0, None),
        receive_batch(&flow, 4, MSG_WAITFORONE, None),
        receive_batch(&flow, 4, MSG_DONTWAIT, None),
    );
    flow.deliver(&[b"one", b"cut at eight bytes", b"three"]);
    // The kernel looks at the timeout only after each datagram.
    see!(
        receive_batch(&flow, 4, 0, Some(millis(0))),
        receive_batch(&flow, 4, MSG_DONTWAIT | MSG_TRUNC, None)
    );
    flow.deliver(&[b"early"]);
    see!(while_blocked(
        || receive_batch(&flow, 2, 0, None),
        |_| flow.peer.write(b"late")
    ));
    see!(while_blocked(
        || receive_batch(&flow, 2, MSG_WAITFORONE, None),
        |_| flow.peer.write(b"only")
    ));
}

/// `recvmmsg` into buffers of eight bytes.
pub fn receive_batch(
    flow: &Flow,
    count: usize,
    flags: c_int,
    mut timeout: Option<timespec>,
) -> (Outcome, Vec<String>) {
    let (mut rooms, mut names) = (vec![[b'.'; 8]; count], vec![Address::room(); count]);
    let vectors: Vec<_> = rooms.iter_mut().map(|room| [vector_mut(room)]).collect();
    let mut batch = vec![mmsghdr::zeroed(); count];
    for ((entry, name), vectors) in batch.iter_mut().zip(&mut names).zip(&vectors) {
        entry.msg_hdr = message(vectors);
        entry.msg_hdr.msg_name = (&raw mut name.bytes).cast();
        entry.msg_hdr.msg_namelen = name.len;
    }
    let timeout = timeout
        .as_mut()
        .map_or(std::ptr::null_mut(), std::ptr::from_mut);
    let outcome = call!(recvmmsg(
        flow.ours.fd,
        batch.as_mut_ptr(),
        count,
        flags,
        timeout
    ));
    let describe = |nth: usize| {
        let mmsghdr { msg_hdr, msg_len } = batch[nth];
        let from = Address {
            len: msg_hdr.msg_namelen,
            ..names[nth]
        }
        .comparable();
        format!(
            "{msg_len} {} {from} {:#x}",
            rooms[nth].escape_ascii(),
            msg_hdr.msg_flags
        )
    };
    (
        outcome,
        (0..outcome.count().unwrap_or(0)).map(describe).collect(),
    )
}

fn datagrams_above_the_mtu_arrive_whole(udp: Udp) {
    let (flow, most) = (udp.flow(), udp.wire.pick(65_507, 65_527));
    for len in [udp.most_in_a_frame() + 1, 3000, 9001, most] {
        flow.peer.send(&pattern(1, len), 0).must();
        flow.ours.wait_for(POLLIN);
        see!((
            flow.ours.unread(),
            flow.ours.next(),
            flow.send(&pattern(2, len), 0),
            flow.peer.next()
        ));
    }
    see!(
        flow.send(&pattern(0, most + 1), 0),
        flow.send(&pattern(0, 70_000), 0)
    );
    // The kernel and the ring each keep their own order.
    flow.deliver(&[b"small", &pattern(0, 5000), b"smaller"]);
    let mut mixed = [(); 3].map(|()| flow.ours.next());
    mixed.sort_by_key(|datagram| datagram.bytes.len());
    see!(mixed, flow.ours.queued());
    // What `FIONREAD` and a peek show is what comes next, whatever arrives meanwhile.
    for lens in [[5000, 5], [5, 5000]] {
        flow.deliver(&[&pattern(0, lens[0])]);
        see!(flow.ours.unread(), flow.ours.recv(1, MSG_PEEK | MSG_TRUNC));
        flow.deliver(&[&pattern(0, lens[1])]);
        see!(flow.ours.next(), flow.ours.next());
    }
}

fn parts_are_joined_into_one_datagram(udp: Udp) {
    let flow = udp.flow();
    see!(
        flow.send(b"one ", MSG_MORE),
        flow.send(b"two ", MSG_MORE),
        flow.at_peer()
    );
    see!(flow.send(b"three", 0), flow.at_peer());
    see!(
        flow.ours.set(SOL_UDP, UDP_CORK, 1),
        flow.send(b"cor", 0),
        flow.send(b"ked", 0),
        flow.at_peer()
    );
    see!(flow.ours.set(SOL_UDP, UDP_CORK, 0), flow.at_peer());
    flow.note_exchange();
}

fn one_send_is_cut_into_segments(udp: Udp) {
    let flow = udp.flow();
    let size = Control::new(SOL_UDP, UDP_SEGMENT, &100_u16.to_ne_bytes());
    see!(
        flow.ours
            .send_message(&[&pattern(0, 250)], flow.destination(), &[size]),
        flow.at_peer()
    );
    see!(
        flow.ours.set(SOL_UDP, UDP_SEGMENT, 300),
        flow.send(&pattern(0, 700), 0),
        flow.at_peer()
    );
}

/// Over veth they come as one long frame.
fn the_peers_segments_arrive_apart(udp: Udp) {
    let flow = udp.flow();
    flow.peer.set(SOL_UDP, UDP_SEGMENT, 1000).must();
    flow.deliver(&[&pattern(0, 3500)]);
    see!(flow.ours.queued());
}

fn files_are_sent(udp: Udp) {
    let (flow, file) = (udp.flow(), Socket::file());
    flow.ours.connect(udp.theirs(PEER_PORT)).must();
    file.write(&pattern(0, 900)).must();
    let mut offset: off_t = 100;
    see!(
        call!(sendfile(flow.ours.fd, file.fd, &raw mut offset, 500)),
        offset,
        flow.at_peer()
    );
    let (reader, writer) = Socket::pipe();
    writer.write(b"spliced").must();
    see!(
        call!(splice(reader.fd, NULL, flow.ours.fd, NULL, 7, 0)),
        flow.at_peer()
    );
    flow.note_exchange();
}
