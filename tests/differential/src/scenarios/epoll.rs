//! epoll, on one thread.

use crate::probe::epoll::collect;
use crate::probe::prelude::*;
use crate::probe::waiting::lasting;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(level_triggered),
    scenario!(edge_triggered),
    scenario!(reading_exactly_one_record_hides_nothing_behind_it).once(),
    scenario!(an_edge_when_room_returns).per_family(),
    scenario!(one_shot),
    scenario!(hang_ups_need_no_asking),
    scenario!(the_rules_of_control),
    scenario!(the_rules_of_exclusive),
    scenario!(registration_before_connect).per_family(),
    scenario!(a_shot_spent_before_connect_stays_spent)
        .per_family()
        .uses_kernel(),
    scenario!(registration_before_a_refusal)
        .per_family()
        .uses_kernel(),
    scenario!(registration_before_listen).per_family(),
    scenario!(registration_before_a_local_connect)
        .per_family()
        .uses_kernel(),
    scenario!(one_socket_in_several_sets),
    scenario!(membership_follows_the_open_file),
    scenario!(a_copy_of_the_set),
    scenario!(a_set_inside_a_set),
    scenario!(a_set_inside_poll),
    scenario!(a_set_of_sets_gets_its_first_socket_during_a_wait),
    scenario!(every_way_to_wait).once(),
    scenario!(nobody_starves).once(),
    scenario!(each_caller_is_an_edge).per_family(),
    scenario!(a_one_shot_listener).per_family(),
    scenario!(a_one_shot_listener_fires_once_for_local_and_remote_clients).uses_kernel(),
];

const ALL: c_int = EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLPRI;

fn level_triggered(net: Net) {
    let (ours, peer) = net.connection();
    let set = Epoll::watching(&ours, EPOLLIN | EPOLLRDHUP);
    see!(
        set.ready(),
        while_blocked(|| set.wait(), |_| peer.write(b"ab")),
        set.ready()
    );
    see!(ours.read(1), set.ready(), ours.read(1), set.ready());
    see!(
        set.modify(&ours, ALL | EPOLLWRNORM, u64::MAX),
        set.ready(),
        set.ready()
    );
    see!(
        set.modify(&ours, EPOLLRDHUP, 3),
        peer.shutdown(SHUT_WR),
        set.wait(),
        set.ready()
    );
    see!(set.delete(&ours), set.ready());
}

fn edge_triggered(net: Net) {
    let (ours, peer) = net.connection();
    let set = Epoll::watching(&ours, ALL | EPOLLET);
    see!(set.ready(), set.ready());
    for _ in 0..2 {
        peer.deliver(b"ab", &ours);
        see!(set.ready(), set.ready(), ours.read(1), set.ready());
    }
    see!(
        set.modify(&ours, ALL | EPOLLET, 2),
        set.ready(),
        set.ready()
    );
    ours.deliver(b"no edge", &peer);
    ours.wait_for_acknowledgement(&peer);
    see!(set.ready(), set.modify(&ours, EPOLLIN | EPOLLET, 3));
    // An edge whose cause has gone is not reported.
    peer.deliver(b"c", &ours);
    see!(ours.read(9), set.ready());
    see!(
        peer.shutdown(SHUT_WR),
        set.wait(),
        set.ready(),
        ours.read(9),
        set.ready()
    );
}

/// Such a read leaves the ring's later frames to the next call.
fn reading_exactly_one_record_hides_nothing_behind_it(net: Net) {
    let [(ours, peer), (other, its_peer)] = [net.connection(), net.connection()];
    let set = Epoll::watching(&other, EPOLLIN | EPOLLET);
    peer.set(SOL_TCP, TCP_NODELAY, 1).must();
    its_peer.set(SOL_TCP, TCP_NODELAY, 1).must();
    for round in 0..600_u32 {
        let records = [round.to_be_bytes(), round.to_le_bytes()];
        for record in &records {
            peer.write(record).must();
        }
        its_peer.write(b"behind").must();
        assert_eq!(ours.read(4).bytes, records[0]);
        match round % 3 {
            0 => assert_eq!(set.wait().unwrap().len(), 1),
            1 => ours.wait_for_unread(4),
            _ => {}
        }
        assert_eq!(ours.read(4).bytes, records[1]);
        assert_eq!(other.read(9).bytes, b"behind");
    }
    peer.write(b"last").must();
    peer.close().must();
    see!(ours.read(4), ours.read(4), set.ready());
}

fn an_edge_when_room_returns(net: Net) {
    let (ours, peer) = net.connection();

    let set = Epoll::watching(&ours, EPOLLOUT | EPOLLET);
    for _ in 0..2 {
        let sent = ours.jam(&peer);
        see!(
            set.ready(),
            while_blocked(|| set.wait(), |_| peer.receives_pattern(0, sent))
        );
    }
}

fn one_shot(net: Net) {
    let (ours, peer) = net.connection();
    let set = Epoll::watching(&ours, EPOLLIN | EPOLLONESHOT);
    for _ in 0..2 {
        peer.deliver(b"x", &ours);
        see!(set.ready(), set.ready());
    }
    see!(
        set.add(&ours, EPOLLIN, 2),
        set.modify(&ours, EPOLLIN | EPOLLONESHOT, 2),
        set.ready()
    );
    peer.reset();
    ours.wait_for(POLLHUP);
    see!(
        set.ready(),
        set.modify(&ours, EPOLLONESHOT, 3),
        set.ready(),
        set.ready()
    );
}

fn hang_ups_need_no_asking(net: Net) {
    let (ours, peer) = net.connection();
    let set = Epoll::watching(&ours, 0);
    peer.shutdown(SHUT_WR).must();
    ours.wait_for(POLLRDHUP);
    see!(set.ready(), while_blocked(|| set.wait(), |_| peer.reset()));
    see!(ours.error(), set.ready());
}

fn the_rules_of_control(net: Net) {
    let ((ours, _peer), set, (reader, _writer)) = (net.connection(), Epoll::new(), Socket::pipe());
    see!(
        set.modify(&ours, ALL, 1),
        set.delete(&ours),
        set.add(&ours, ALL, 1),
        set.add(&ours, ALL, 2)
    );
    see!(
        set.control(99, ours.fd, ALL, 1),
        set.add(&set, ALL, 1),
        set.ready()
    );
    see!(call!(epoll_ctl(set.fd, EPOLL_CTL_MOD, ours.fd, NULL)));
    see!(call!(epoll_ctl(-1, EPOLL_CTL_DEL, ours.fd, NULL)));
    see!(call!(epoll_ctl(ours.fd, EPOLL_CTL_DEL, set.fd, NULL)));
    see!(
        Epoll(reader).add(&ours, ALL, 1),
        set.delete(&ours),
        set.delete(&ours)
    );
    see!(set.read(9), set.write(b"12345678"), set.send(b"x", 0));
}

fn the_rules_of_exclusive(net: Net) {
    let ((ours, _peer), set) = (net.connection(), Epoll::new());
    for other in [EPOLLONESHOT, EPOLLRDHUP, EPOLLOUT | EPOLLET] {
        see!(set.add(&ours, EPOLLEXCLUSIVE | other, 1));
    }
    see!(
        set.ready(),
        set.modify(&ours, EPOLLIN, 1),
        set.delete(&ours),
        set.add(&ours, EPOLLIN, 1)
    );
    see!(set.modify(&ours, EPOLLIN | EPOLLEXCLUSIVE, 1));
}

fn registration_before_connect(net: Net) {
    for mode in [0, EPOLLET] {
        let ours = net.socket();
        let set = Epoll::watching(&ours, ALL | mode);
        see!(set.ready(), set.ready());
        let peer = net.connect(&ours);
        see!(set.ready(), set.ready(), set.add(&ours, ALL, 1));
        peer.deliver(b"x", &ours);
        see!(set.ready(), set.delete(&ours), set.ready());
    }
    let (ours, listener) = (net.socket().nonblocking(), net.peer_listener());
    let set = Epoll::watching(&ours, ALL);
    listener.deafen();
    see!(ours.connect(listener.local()), set.ready());
}

fn a_shot_spent_before_connect_stays_spent(net: Net) {
    let ours = net.socket();
    let set = Epoll::watching(&ours, ALL | EPOLLONESHOT);
    see!(set.ready());
    let listener = net.peer_listener();
    see!(ours.connect(listener.local()));
    see!(set.ready(), set.modify(&ours, ALL, 2), set.ready());
}

fn registration_before_a_refusal(net: Net) {
    let (ours, closed) = (net.socket().nonblocking(), net.peer_port());
    let set = Epoll::watching(&ours, ALL | EPOLLET);
    see!(
        set.ready(),
        ours.connect(closed.local()),
        set.wait(),
        ours.error()
    );
    see!(
        ours.connect(closed.local()),
        set.modify(&ours, ALL, 2),
        set.ready()
    );
}

fn registration_before_listen(net: Net) {
    let listener = net.socket();
    let set = Epoll::watching(&listener, ALL);
    see!(set.ready(), listener.listen(4), set.ready());
    see!(
        while_blocked(|| set.wait(), |_| net.dial(&listener)),
        set.ready()
    );
    see!(Socket::from(listener.accept()).fd > 0, set.ready());
}

fn registration_before_a_local_connect(net: Net) {
    let (ours, listener) = (net.socket(), net.listener());
    let set = Epoll::watching(&ours, EPOLLIN);
    see!(ours.connect(Address::new(net.family.loopback(), listener.local().port())));
    let other = Socket::from(listener.accept());
    see!(
        set.ready(),
        while_blocked(|| set.wait(), |_| other.write(b"x")),
        set.delete(&ours)
    );
}

fn one_socket_in_several_sets(net: Net) {
    let (ours, peer) = net.connection();
    let modes = [0, EPOLLET, EPOLLONESHOT, EPOLLOUT];
    let mut sets = Vec::from(modes.map(|mode| Epoll::watching(&ours, EPOLLIN | mode)));
    for _ in modes {
        peer.deliver(b"x", &ours);
        sets.iter().for_each(|set| see!(set.ready(), set.ready()));
        sets.remove(0);
    }
}

fn membership_follows_the_open_file(net: Net) {
    let (ours, peer) = net.connection();
    let (set, copy) = (
        Epoll::watching(&ours, EPOLLOUT),
        Socket::from(call!(dup(ours.fd))),
    );
    see!(set.delete(&copy), set.add(&copy, EPOLLOUT, 2), set.ready());
    let number = ours.fd;
    see!(
        ours.close(),
        set.ready(),
        set.control(EPOLL_CTL_DEL, number, 0, 0)
    );
    let (other, _other_peer) = net.connection();
    see!(set.add(&other, EPOLLOUT, 3), set.ready());
    see!(
        copy.close(),
        set.ready(),
        peer.read(9),
        other.close(),
        set.ready()
    );
}

fn a_copy_of_the_set(net: Net) {
    let (ours, peer) = net.connection();
    let set = Epoll::new();
    let copy = Epoll(Socket::from(call!(dup(set.fd))));
    see!(set.add(&ours, EPOLLIN, 1), set.0.close());
    see!(
        while_blocked(|| copy.wait(), |_| peer.write(b"x")),
        copy.delete(&ours)
    );
}

fn a_set_inside_a_set(net: Net) {
    for inner_first in [true, false] {
        let ((ours, peer), inner) = (net.connection(), Epoll::new());
        if inner_first {
            inner.add(&ours, EPOLLIN, 7).must();
        }
        let middle = Epoll::watching(&inner, EPOLLIN);
        let (outer, edge) = (
            Epoll::watching(&middle, EPOLLIN),
            Epoll::watching(&inner, EPOLLIN | EPOLLET),
        );
        see!(
            inner.add(&ours, EPOLLIN, 7),
            inner.add(&outer, EPOLLIN, 1),
            outer.ready()
        );
        see!(while_blocked(|| outer.wait(), |_| peer.write(b"x")));
        see!(
            edge.ready(),
            edge.ready(),
            middle.ready(),
            inner.ready(),
            outer.ready()
        );
        peer.deliver(b"y", &ours);
        see!(
            edge.ready(),
            ours.read(9),
            outer.ready(),
            middle.ready(),
            inner.ready()
        );
    }
}

fn a_set_inside_poll(net: Net) {
    let (ours, peer) = net.connection();
    let set = Epoll::watching(&ours, EPOLLIN);
    see!(
        set.poll(),
        while_blocked(|| set.poll_for(POLLIN, -1), |_| peer.write(b"x"))
    );
    see!(
        set.poll(),
        set.ready(),
        set.poll(),
        ours.read(9),
        set.poll()
    );
    see!(
        set.modify(&ours, EPOLLOUT | EPOLLET, 1),
        set.poll(),
        set.poll(),
        set.ready(),
        set.poll()
    );
}

fn every_way_to_wait(net: Net) {
    let ((ours, peer), (reader, writer)) = (net.connection(), Socket::pipe());
    let set = Epoll(Socket::from(call!(epoll_create(1))));
    let mut event = epoll_event {
        events: EPOLLIN as u32,
        u64: 1,
    };
    see!(syscall!(
        SYS_epoll_ctl,
        set.fd,
        EPOLL_CTL_ADD,
        ours.fd,
        &raw mut event
    ));
    see!(set.add(&reader, EPOLLIN, 2));
    for way in 0..5 {
        let wait = |timeout: i64| {
            let span = millis(timeout);
            collect(|to| match way {
                0 => call!(epoll_wait(set.fd, to, 64, timeout)),
                1 => call!(epoll_pwait(set.fd, to, 64, timeout, NULL)),
                2 => call!(epoll_pwait2(set.fd, to, 64, &raw const span, NULL)),
                3 => syscall!(SYS_epoll_pwait, set.fd, to, 64, timeout, NULL, 8),
                _ => syscall!(SYS_epoll_pwait2, set.fd, to, 64, &raw const span, NULL, 8),
            })
        };
        see!(way, lasting(25, || wait(25)));
        see!(
            while_blocked(|| wait(1_000_000), |_| peer.write(b"x")),
            ours.read(9)
        );
        see!(
            while_blocked(|| wait(1_000_000), |_| writer.write(b"x")),
            reader.read(9)
        );
        see!(writer.write(b"x"), wait(0), reader.read(9));
    }
}

fn nobody_starves(net: Net) {
    let set = Epoll::new();
    let pairs = (0..4).flat_map(|_| [net.connection(), Socket::unix_pair()]);
    let pairs: Vec<_> = pairs.collect();
    for ((ours, peer), tag) in pairs.iter().zip(0..) {
        peer.deliver(b"x", ours);
        set.add(ours, EPOLLIN, tag).must();
    }
    see!(set.ready());
    for room in [1, 3] {
        let turns = (0..32).flat_map(|_| set.wait_at_most(room, -1).expect("epoll_wait"));
        let tags: Vec<_> = turns.map(|event| event.0).collect();
        see!(tags.len(), (0..8).all(|tag| tags.contains(&tag)));
    }
}

fn each_caller_is_an_edge(net: Net) {
    let listener = net.listener();
    let set = Epoll::watching(&listener, EPOLLIN | EPOLLET);
    let _callers = [(); 3].map(|()| {
        let caller = net.dial(&listener);
        see!(set.wait(), set.ready());
        caller
    });
    see!(
        set.modify(&listener, EPOLLIN | EPOLLET, 1),
        set.ready(),
        set.ready()
    );
}

fn a_one_shot_listener(net: Net) {
    let listener = net.listener();
    let _early = net.dial(&listener);
    let set = Epoll::watching(&listener, EPOLLIN | EPOLLONESHOT);
    see!(set.wait(), set.ready());
    let _late = net.dial(&listener);
    for tag in 2..4 {
        see!(
            set.ready(),
            set.modify(&listener, EPOLLIN | EPOLLONESHOT, tag),
            set.wait()
        );
        see!(Socket::from(listener.accept()).write(b"x"));
    }
    see!(
        set.modify(&listener, EPOLLIN | EPOLLONESHOT, 4),
        set.ready()
    );
}

fn a_one_shot_listener_fires_once_for_local_and_remote_clients(net: Net) {
    let listener = net.listener();
    let set = Epoll::watching(&listener, EPOLLIN | EPOLLONESHOT);
    let dial = |is_local: bool| match is_local {
        true => {
            let caller = net.socket();
            caller.connect(listener.local()).must();
            caller
        }
        false => net.dial(&listener),
    };
    for first_is_local in [true, false] {
        let _first = dial(first_is_local);
        see!(set.wait());
        let _second = dial(!first_is_local);
        see!(set.ready());
        let rearm = |tag| set.modify(&listener, EPOLLIN | EPOLLONESHOT, tag);
        see!(rearm(2), set.wait(), set.ready());
        let accepted = [(); 2].map(|()| Socket::from(listener.accept()));
        let remote = accepted
            .iter()
            .find(|it| it.local().ip() == net.family.ours());
        remote.expect("one came from the peer").assert_offloaded();
        see!(rearm(3), set.ready());
    }
}

fn a_set_of_sets_gets_its_first_socket_during_a_wait(net: Net) {
    let ((ours, peer), inner) = (net.connection(), Epoll::new());
    let outer = Epoll::watching(&inner, EPOLLIN);
    peer.deliver(b"x", &ours);
    see!(while_blocked(
        || outer.wait(),
        |_| outer.add(&ours, EPOLLIN, 7)
    ));
}
