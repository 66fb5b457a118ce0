//! Copies of a descriptor, the ways to close one, and its number.

use crate::probe::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(every_way_to_copy),
    scenario!(copies_share_their_flags),
    scenario!(a_copy_made_before_connect).per_family(),
    scenario!(copying_over_a_socket_closes_it),
    scenario!(every_way_to_close).per_family(),
    scenario!(close_range_can_only_mark),
    scenario!(fionbio_and_the_queue_lengths),
    scenario!(a_closed_number_means_something_else),
    scenario!(a_close_past_libc_shows_when_the_number_returns).per_family(),
    scenario!(a_new_socket_has_no_past)
        .per_family()
        .uses_kernel(),
    scenario!(numbers_are_the_lowest_free).alone(),
    scenario!(closing_everything_harms_nothing).alone(),
    scenario!(every_number_can_be_taken).alone(),
    scenario!(nearly_every_number_can_be_a_socket).alone(),
];

const HIGH: c_int = 300;

fn every_way_to_copy(net: Net) {
    let ways: [fn(c_int) -> Outcome; 9] = [
        |fd| call!(dup(fd)),
        |fd| call!(dup2(fd, HIGH)),
        |fd| call!(dup3(fd, HIGH + 1, O_CLOEXEC)),
        |fd| call!(fcntl(fd, F_DUPFD, HIGH)),
        |fd| call!(fcntl(fd, F_DUPFD_CLOEXEC, HIGH)),
        // SAFETY: takes no pointer.
        |fd| Outcome::of(|| unsafe { fcntl64(fd, F_DUPFD, HIGH) }.into()),
        |fd| syscall!(SYS_dup, fd),
        |fd| syscall!(SYS_dup3, fd, HIGH, 0),
        |fd| syscall!(SYS_fcntl, fd, F_DUPFD, HIGH),
    ];
    let (mut ours, peer) = net.connection();
    see!(
        call!(dup2(ours.fd, ours.fd)).status(),
        call!(dup3(ours.fd, ours.fd, 0))
    );
    for copy in ways {
        ours = Socket::from(copy(ours.fd));
        see!((
            ours.fcntl(F_GETFD, 0),
            peer.write(b"a"),
            ours.read(9),
            ours.write(b"b"),
            peer.read(9)
        ));
    }
    see!(ours.close(), peer.read(9));
}

fn copies_share_their_flags(net: Net) {
    let (ours, peer) = net.connection();
    let copy = Socket::from(call!(dup(ours.fd))).nonblocking();
    see!(
        ours.fcntl(F_GETFL, 0),
        ours.read(9),
        copy.fcntl(F_SETFD, FD_CLOEXEC)
    );
    see!(
        ours.fcntl(F_GETFD, 0),
        ours.ioctl(FIOCLEX),
        ours.fcntl(F_GETFD, 0)
    );
    see!(
        copy.set(SOL_TCP, TCP_NODELAY, 1),
        ours.get(SOL_TCP, TCP_NODELAY)
    );
    see!(copy.shutdown(SHUT_WR), ours.write(b"x"), peer.read(9));
}

fn a_copy_made_before_connect(net: Net) {
    let ours = net.socket();
    let copy = Socket::from(call!(dup(ours.fd)));
    let peer = net.connect(&ours);
    see!(
        ours.close(),
        copy.write(b"x"),
        peer.read(9),
        copy.close(),
        peer.read(9)
    );
}

fn copying_over_a_socket_closes_it(net: Net) {
    let ((first, first_peer), (second, second_peer)) = (net.connection(), net.connection());
    see!(
        call!(dup2(-1, first.fd)),
        first.write(b"a"),
        first_peer.read(9)
    );
    see!(
        call!(dup2(second.fd, first.fd)).status(),
        first_peer.read(9)
    );
    see!(first.write(b"b"), second_peer.read(9), second.close());
    let (reader, writer) = Socket::pipe();
    see!(
        call!(dup3(writer.fd, first.fd, 0)).status(),
        second_peer.read(9)
    );
    see!(first.write(b"c"), reader.read(9), first.send(b"d", 0));
}

fn every_way_to_close(net: Net) {
    let ways: [fn() -> Outcome; 5] = [
        || call!(close_range(HIGH, HIGH, 0)),
        || call!(close_range(HIGH - 1, u32::MAX, 0)),
        || syscall!(SYS_close_range, HIGH, u32::MAX, 0),
        || syscall!(SYS_close, HIGH),
        || {
            // SAFETY: no descriptor this high has an owner.
            unsafe { closefrom(HIGH) };
            Outcome::of(|| 0)
        },
    ];
    for close in ways {
        let (ours, peer) = net.connection();
        call!(dup2(ours.fd, HIGH)).must();
        drop(ours);
        see!(close(), peer.read(9), call!(write(HIGH, c"x".as_ptr(), 1)));
    }
}

fn close_range_can_only_mark(net: Net) {
    let (ours, peer) = net.connection();
    see!(call!(close_range(ours.fd, ours.fd, CLOSE_RANGE_CLOEXEC)));
    see!(
        call!(close_range(ours.fd, ours.fd, 1 << 20)),
        call!(close_range(ours.fd, 0, 0))
    );
    see!(ours.fcntl(F_GETFD, 0), ours.write(b"x"), peer.read(9));
}

fn fionbio_and_the_queue_lengths(net: Net) {
    let (ours, peer) = net.connection();
    let [on, off] = [&1, &0].map(std::ptr::from_ref::<c_int>);
    see!(
        call!(ioctl(ours.fd, FIONBIO, on)),
        ours.fcntl(F_GETFL, 0),
        ours.read(9)
    );
    see!(call!(ioctl(ours.fd, FIONBIO, off)), ours.fcntl(F_GETFL, 0));
    see!(
        while_blocked(|| ours.read(2), |_| peer.write(b"abcde")),
        ours.ioctl(FIONREAD)
    );
    peer.deafen();
    see!(
        ours.write(b"abc"),
        ours.ioctl(SIOCOUTQ),
        ours.ioctl(SIOCOUTQNSD)
    );
    // Nagle's algorithm holds these back.
    see!(
        ours.write(b"de"),
        ours.ioctl(SIOCOUTQ),
        ours.ioctl(SIOCOUTQNSD)
    );
    ours.reset();
}

fn a_closed_number_means_something_else(net: Net) {
    let (ours, _peer) = net.connection();
    let (file, fd) = (Socket::unix_pair(), ours.fd);
    drop(ours);
    let reused = Socket::from(file.0.fcntl(F_DUPFD, fd));
    see!(
        reused.fd == fd,
        reused.write(b"x"),
        file.1.read(9),
        reused.poll()
    );
}

fn a_close_past_libc_shows_when_the_number_returns(net: Net) {
    // More than the library has in stock.
    let pairs: Vec<_> = (0..20).map(|_| net.connection()).collect();
    let mut held = Vec::new();
    for (ours, peer) in pairs {
        let fd = ours.leak();
        unseen!(SYS_close, fd).must();
        let sets: Vec<_> = (0..4).map(|_| Epoll::new()).collect();
        see!((
            sets.iter().any(|set| set.fd == fd),
            peer.read(9),
            net.socket().get(SOL_SOCKET, SO_TYPE)
        ));
        held.push((peer, sets));
    }
}

/// The library uses the kernel's sockets again.
fn a_new_socket_has_no_past(net: Net) {
    let set = Epoll::new();
    let pasts: [&dyn Fn(&Socket) -> Outcome; 8] = [
        &|old| set.add(old, EPOLLOUT, 1),
        &|old| old.set(SOL_TCP, TCP_NODELAY, 1),
        &|old| old.fcntl(F_SETFL, O_NONBLOCK),
        &|old| old.fcntl(F_SETFL, O_APPEND),
        &|old| old.fcntl(F_SETSIG, SIGUSR1),
        &|old| call!(ioctl(old.fd, FIONBIO, std::ptr::from_ref(&1))),
        &|old| old.bind(Address::new(net.family.ours(), 0)),
        &|old| old.shutdown(SHUT_RD),
    ];
    for past in pasts {
        for connects in [false, true] {
            let (old, listener) = (net.socket(), net.peer_listener());
            let outcome = past(&old);
            if connects && outcome.count().is_some() {
                old.connect(listener.local());
            }
            drop(old);
            let new = net.socket();
            see!((
                set.ready(),
                new.local(),
                new.poll(),
                new.get(SOL_TCP, TCP_NODELAY)
            ));
            see!((
                new.fcntl(F_GETFL, 0),
                new.fcntl(F_GETFD, 0),
                new.fcntl(F_GETSIG, 0)
            ));
        }
    }
}

fn numbers_are_the_lowest_free(net: Net) {
    let listener = net.listener();
    let mut held = Vec::new();
    for _ in 0..4 {
        held.extend([net.connection(), net.accept(&listener), Socket::pipe()]);
        held.push((Epoll::watching(&held[0].0, EPOLLIN).0, net.socket()));
        see!(held[0].0.poll_for(POLLIN, 2));
        held.remove(1);
    }
    see!(
        held.iter()
            .map(|pair| (pair.0.fd, pair.1.fd))
            .collect::<Vec<_>>()
    );
}

fn works(net: Net) -> impl std::fmt::Debug {
    [End::Connecting, End::Accepting].map(|end| {
        let (ours, peer) = Net { end, ..net }.connection();
        while_blocked(|| ours.read(9), |_| peer.write(b"x"))
    })
}

fn limit_descriptors(count: c_int) {
    set_limits(RLIMIT_NOFILE, count as rlim_t, count as rlim_t);
}

fn descriptor_limit() -> c_int {
    call!(sysconf(_SC_OPEN_MAX)).must().min(70_000) as c_int
}

fn closing_everything_harms_nothing(net: Net) {
    see!(works(net), call!(close_range(3, u32::MAX, 0)), works(net));
    // SAFETY: nothing above the standard streams has an owner.
    unsafe { closefrom(3) };
    see!(works(net));
    let closed = (3..descriptor_limit()).filter(|&fd| call!(close(fd)).count().is_some());
    see!(closed.count(), works(net));
}

fn every_number_can_be_taken(net: Net) {
    let (ours, peer) = net.connection();
    let (reader, writer) = Socket::pipe();
    let is_refused =
        |&fd: &c_int| call!(dup2(reader.fd, fd)).is(EBUSY) || call!(close(fd)).must() != 0;
    // The verbs library keeps the numbers of its descriptors, so those few cannot move.
    let uses_verbs = std::env::var("WARMWIRE_BACKEND").is_ok_and(|name| name == "verbs");
    see!((20..descriptor_limit()).filter(is_refused).count() <= if uses_verbs { 8 } else { 0 });
    see!(
        while_blocked(|| ours.read(9), |_| peer.write(b"x")),
        works(net)
    );
    see!(writer.close(), reader.read(9));
}

fn nearly_every_number_can_be_a_socket(net: Net) {
    const LIMIT: c_int = 400;
    limit_descriptors(LIMIT);
    let (theirs, listener) = (net.peer_listener(), net.listener());
    let waiting = net.dial(&listener);
    let mut held = Vec::new();
    let failure = loop {
        let outcome = call!(socket(net.family.domain(), SOCK_STREAM, 0));
        if outcome.count().is_none() {
            break outcome;
        }
        held.push(Socket::from(outcome));
    };
    see!(
        failure,
        held.len() > LIMIT as usize * 9 / 10,
        listener.accept()
    );
    see!(held[0].connect(theirs.local()));
    held.pop();
    see!(
        Socket::from(listener.accept()).write(b"kept"),
        waiting.read(9)
    );
}
