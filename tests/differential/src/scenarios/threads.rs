//! Several threads on one socket or set.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::thread;

use crate::probe::prelude::*;
use crate::probe::waiting::Blocked;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(shutdown_wakes_everyone),
    scenario!(a_reset_wakes_a_sender).per_family(),
    scenario!(close_leaves_a_blocked_call_its_socket),
    scenario!(changes_reach_a_waiting_set),
    scenario!(removals_reach_a_waiting_set),
    scenario!(room_reaches_a_set_while_another_thread_sleeps).once(),
    scenario!(closing_a_set_leaves_its_successor_alone).once(),
    scenario!(each_byte_goes_to_one_reader).once(),
    scenario!(each_connection_goes_to_one_acceptor).once(),
    scenario!(each_shot_goes_to_one_waiter).once(),
    scenario!(an_exclusive_wake_is_not_lost).once(),
    scenario!(contention_gives_no_false_eagain).once(),
    scenario!(a_socket_outlives_its_threads).per_family(),
    scenario!(cancellation_ends_any_wait).once(),
];

fn shutdown_wakes_everyone(net: Net) {
    let (ours, peer) = net.connection();
    ours.jam(&peer);
    let set = Epoll::watching(&ours, EPOLLIN);
    let shut = |_| ours.shutdown(SHUT_RDWR);
    let with_waiter = |_| see!(while_blocked(|| set.wait(), shut));
    let with_poller = |_| see!(while_blocked(|| ours.poll_for(POLLIN, -1), with_waiter));
    let with_writer = |_| see!(while_blocked(|| ours.write(&[0; 70_000]), with_poller));
    see!(while_blocked(|| ours.read(9), with_writer));
}

fn a_reset_wakes_a_sender(net: Net) {
    let (ours, peer) = net.connection();
    ours.set(SOL_SOCKET, SO_SNDBUF, 32_768).must();
    let bytes = vec![0; 2_000_000];
    let sent = while_blocked(|| ours.write(&bytes), |_| peer.reset());
    see!(
        sent.count().map(|sent| sent < bytes.len()),
        ours.write(b"x"),
        ours.write(b"x")
    );
}

fn close_leaves_a_blocked_call_its_socket(net: Net) {
    let (ours, peer) = net.connection();
    let (fd, mut byte) = (ours.fd, 0_u8);
    let close = |_| {
        see!(ours.close(), peer.poll_for(POLLIN, 20));
        (Socket::pipe(), peer.write(b"x"))
    };
    see!(
        while_blocked(|| call!(read(fd, &raw mut byte, 1)), close),
        byte,
        peer.read(9)
    );
}

fn changes_reach_a_waiting_set(net: Net) {
    let ((ours, peer), (reader, writer)) = (net.connection(), Socket::pipe());
    let set = Epoll::new();
    see!(
        while_blocked(
            || set.wait(),
            |_| (set.add(&ours, EPOLLIN, 1), peer.write(b"x"))
        ),
        ours.read(9)
    );
    see!(while_blocked(
        || set.wait(),
        |_| set.modify(&ours, EPOLLOUT | EPOLLONESHOT, 2)
    ));
    see!(while_blocked(
        || set.wait(),
        |_| set.modify(&ours, EPOLLOUT | EPOLLONESHOT, 3)
    ));
    see!(while_blocked(
        || set.wait(),
        |_| (writer.write(b"x"), set.add(&reader, EPOLLIN, 4))
    ));
    let set = Epoll::new();
    see!(while_blocked(
        || set.wait(),
        |_| set.add(&ours, EPOLLOUT, 5)
    ));
    let set = Epoll::new();
    see!(while_blocked(
        || set.poll_for(POLLIN, -1),
        |_| set.add(&ours, EPOLLOUT, 6)
    ));
}

/// In shared memory, these bytes fill so small a buffer until the peer reads them.
fn room_reaches_a_set_while_another_thread_sleeps(net: Net) {
    let (ours, peer) = net.connection_with(|it| _ = it.set(SOL_SOCKET, SO_SNDBUF, 1).must());
    let (idle, idle_peer) = net.connection();
    let write = |sleeper: Blocked| {
        ours.write(&[0; 2000]).must();
        peer.wait_for_unread(2000);
        sleeper.wait();
        let set = Epoll::watching(&ours, EPOLLOUT);
        see!(while_blocked(|| set.wait(), |_| peer.read(2000)));
        idle_peer.write(b"x")
    };
    see!(while_blocked(|| idle.poll_for(POLLIN, -1), write));
}

fn removals_reach_a_waiting_set(net: Net) {
    let [
        (deleted, deleted_peer),
        (closed, closed_peer),
        (kept, kept_peer),
    ] = [(); 3].map(|()| net.connection());
    let set = Epoll::new();
    for (socket, tag) in [(&deleted, 1), (&closed, 2), (&kept, 3)] {
        set.add(socket, EPOLLIN, tag).must();
    }
    let remove = |blocked: Blocked| {
        see!(set.delete(&deleted), closed.close(), closed_peer.read(9));
        deleted_peer.deliver(b"x", &deleted);
        blocked.wait();
        kept_peer.write(b"x")
    };
    see!(while_blocked(|| set.wait(), remove));
}

fn closing_a_set_leaves_its_successor_alone(net: Net) {
    let ((ours, _peer), (other, _other_peer)) = (net.connection(), net.connection());
    let set = Epoll::watching(&ours, EPOLLIN);
    let (fd, mut successor) = (set.fd, None);
    let wait = || crate::probe::epoll::collect(|to| call!(epoll_wait(fd, to, 64, 200)));
    let replace = |_| {
        drop(set);
        successor = Some(Epoll::watching(&other, EPOLLOUT | EPOLLET));
    };
    // The kernel's wait runs out; the library's fails.
    see!(
        while_blocked(wait, replace).unwrap_or_default(),
        successor.map(|set| set.ready())
    );
}

/// Runs `work` on four threads beside `feed`, and adds up what they return.
fn crowd(work: impl Fn() -> usize + Sync, feed: impl FnOnce()) -> usize {
    thread::scope(|scope| {
        let workers = [(); 4].map(|()| scope.spawn(&work));
        feed();
        workers
            .map(|worker| worker.join().expect("a panic ends the process"))
            .iter()
            .sum()
    })
}

fn each_byte_goes_to_one_reader(net: Net) {
    let (ours, peer) = net.connection();
    let read = || {
        let reads = std::iter::repeat_with(|| ours.read(700).bytes);
        reads
            .take_while(|bytes| !bytes.is_empty())
            .flatten()
            .map(usize::from)
            .sum()
    };
    let feed = || {
        (0..300).for_each(|nth| _ = peer.write(&pattern(nth * 1000, 1000)));
        peer.shutdown(SHUT_WR).must();
    };
    see!(crowd(read, feed));
}

fn each_connection_goes_to_one_acceptor(net: Net) {
    let listener = net.listener();
    let serve = || {
        let callers = std::iter::repeat_with(|| Socket::from(listener.accept()).read(1).bytes);
        callers.take_while(|word| word == b"+").count()
    };
    let feed = || {
        for word in [b"+"; 100].into_iter().chain([b"."; 4]) {
            let peer = net.dial(&listener);
            peer.write(word).must();
            peer.read(1);
        }
    };
    see!(crowd(serve, feed));
}

fn each_shot_goes_to_one_waiter(net: Net) {
    let ((ours, peer), (stop, stopper)) = (net.connection(), Socket::pipe());
    let set = Epoll::watching(&ours, EPOLLIN | EPOLLONESHOT);
    set.add(&stop, EPOLLIN, 2).must();
    let serve = || {
        let shots = std::iter::repeat_with(|| set.wait().expect("epoll_wait")[0].0);
        let echo = |_| {
            ours.write(&ours.recv(1, MSG_DONTWAIT).bytes).must();
            set.modify(&ours, EPOLLIN | EPOLLONESHOT, 1).must();
        };
        shots.take_while(|&tag| tag == 1).map(echo).count()
    };
    let feed = || {
        (0..300).for_each(|_| drop((peer.write(b"x"), peer.read(1))));
        drop(stopper);
    };
    see!(crowd(serve, feed));
}

fn an_exclusive_wake_is_not_lost(net: Net) {
    let (listener, (stop, stopper)) = (net.listener().nonblocking(), Socket::pipe());
    let serve = || {
        let set = Epoll::watching(&listener, EPOLLIN | EPOLLEXCLUSIVE);
        set.add(&stop, EPOLLIN, 2).must();
        let wakes = std::iter::repeat_with(|| set.wait().expect("epoll_wait")[0].0);
        let accepted = wakes.take_while(|&tag| tag == 1).map(|_| listener.accept());
        accepted
            .filter(|outcome| !outcome.is(EAGAIN))
            .map(Socket::from)
            .count()
    };
    let feed = || {
        (0..100).for_each(|_| drop(net.dial(&listener).read(1)));
        drop(stopper);
    };
    see!(crowd(serve, feed));
}

fn contention_gives_no_false_eagain(net: Net) {
    let (ours, peer) = net.connection();
    ours.set(SOL_SOCKET, SO_SNDBUF, 200_000).must();
    peer.deliver(&pattern(0, 8000), &ours);
    let hammer = || {
        let both = |_| {
            [
                ours.recv(1, MSG_DONTWAIT).outcome,
                ours.send(b"x", MSG_DONTWAIT),
            ]
        };
        (0..2000)
            .flat_map(both)
            .filter(|outcome| outcome.count() == Some(1))
            .count()
    };
    see!(crowd(hammer, || drop(peer.recv(8000, MSG_WAITALL))));
}

fn a_socket_outlives_its_threads(net: Net) {
    fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| scope.spawn(work).join().expect("a panic ends the process"))
    }
    let listener = elsewhere(|| net.listener());
    let (ours, peer) = elsewhere(|| net.accept(&listener));
    peer.deafen();
    see!(
        elsewhere(|| ours.write(b"retransmitted")),
        elsewhere(|| ours.close())
    );
    peer.hear();
    see!(peer.recv(99, MSG_WAITALL));
}

/// A wait on a thread of C's kind. Cancellation unwinds through it, so it owns nothing.
struct Victim {
    way: usize,
    fds: [c_int; 3],
    id: AtomicI64,
    returned: AtomicBool,
}

mod cancellable {
    use libc::{c_int, c_void, pollfd};

    unsafe extern "C-unwind" {
        pub fn read(fd: c_int, to: *mut c_void, len: usize) -> isize;
        pub fn send(fd: c_int, from: *const c_void, len: usize, flags: c_int) -> isize;
        pub fn accept(fd: c_int, name: usize, len: usize) -> c_int;
        pub fn poll(entries: *mut pollfd, count: usize, timeout: c_int) -> c_int;
        pub fn epoll_wait(fd: c_int, to: *mut c_void, room: c_int, timeout: c_int) -> c_int;
    }
}

extern "C-unwind" fn wait_to_be_cancelled(victim: &Victim) -> usize {
    let [fd, listener, set] = victim.fds;
    let (mut buffer, mut entry) = (
        [0_u8; 70_000],
        pollfd {
            fd,
            events: POLLIN,
            revents: 0,
        },
    );
    victim.id.store(unseen!(SYS_gettid).must(), SeqCst);
    // SAFETY: every buffer is a live local of the size given.
    unsafe {
        match victim.way {
            0 => cancellable::read(fd, buffer.as_mut_ptr().cast(), 1),
            1 => cancellable::send(fd, buffer.as_ptr().cast(), buffer.len(), 0),
            2 => cancellable::accept(listener, NULL, NULL) as isize,
            3 => cancellable::poll(&raw mut entry, 1, -1) as isize,
            _ => cancellable::epoll_wait(set, buffer.as_mut_ptr().cast(), 1, -1) as isize,
        }
    };
    victim.returned.store(true, SeqCst);
    0
}

fn cancellation_ends_any_wait(net: Net) {
    let ((ours, peer), listener) = (net.connection(), net.listener());
    let set = Epoll::watching(&ours, EPOLLIN);
    let sent = ours.jam(&peer);
    for way in 0..5 {
        let victim = Victim {
            way,
            fds: [ours.fd, listener.fd, set.fd],
            id: AtomicI64::new(0),
            returned: AtomicBool::new(false),
        };
        let (mut thread, mut result) = (0, 0_isize);
        // SAFETY: the types differ only in what they promise, and C promises nothing.
        let start: extern "C" fn(*mut c_void) -> *mut c_void = unsafe {
            std::mem::transmute(wait_to_be_cancelled as extern "C-unwind" fn(&Victim) -> usize)
        };
        call!(pthread_create(
            &raw mut thread,
            NULL,
            start,
            &raw const victim
        ));
        until("it starts", || victim.id.load(SeqCst) != 0);
        Blocked {
            thread,
            id: victim.id.load(SeqCst),
        }
        .wait();
        call!(pthread_cancel(thread));
        call!(pthread_join(thread, &raw mut result));
        see!((way, result, victim.returned.load(SeqCst)));
    }
    see!(
        while_blocked(|| set.wait(), |_| peer.write(b"x")),
        ours.read(9)
    );
    // A cancelled call must not keep its sockets open.
    let address = net.address_of(&listener);
    see!(
        ours.close(),
        peer.drain(0, sent),
        listener.close(),
        net.peer_socket().connect(address)
    );
}
