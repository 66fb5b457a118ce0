//! Connections that come back from the kernel.

use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use super::handoff::{demote, pointers};
use crate::probe::child::{Companion, drop_privileges};
use crate::probe::counters::KernelActivity;
use crate::probe::net::is_preloaded;
use crate::probe::passing::{receive_descriptor, receive_unseen, send_descriptor, with_rights};
use crate::probe::prelude::*;
use crate::probe::waiting::lasting;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(it_comes_back_as_it_was).uses_kernel(),
    scenario!(it_goes_to_and_fro).uses_kernel(),
    scenario!(calls_on_a_candidate_act_as_the_kernels).uses_kernel(),
    scenario!(a_forked_child_gets_it).uses_kernel(),
    scenario!(a_grandchild_gets_it).once().uses_kernel(),
    scenario!(it_stays_while_another_process_holds_it)
        .once()
        .uses_kernel(),
    scenario!(it_stays_once_a_holder_is_out_of_sight)
        .once()
        .uses_kernel(),
    scenario!(a_worker_that_is_given_it_gets_it).uses_kernel(),
    scenario!(it_stays_while_its_sender_holds_it)
        .once()
        .uses_kernel(),
    scenario!(it_stays_if_it_came_through_a_stranger)
        .once()
        .uses_kernel(),
    scenario!(unread_bytes_come_along).uses_kernel(),
    scenario!(a_blocked_writer_goes_on).uses_kernel(),
    scenario!(blocked_readers_go_on).per_family().uses_kernel(),
    scenario!(a_failed_exec_loses_nothing).uses_kernel(),
    scenario!(it_comes_back_without_root).alone().uses_kernel(),
    scenario!(an_orphan_gets_it).once().uses_kernel(),
];

/// Has the kernel carry the connection, for a child that looks at it and ends.
pub fn lend(ours: &Socket) {
    Child::fork(|| drop(ours.recv(1, MSG_PEEK | MSG_DONTWAIT))).wait();
}

fn exchange(ours: &Socket, peer: &Socket) {
    ours.write(b"ping").must();
    assert_eq!(peer.recv(4, MSG_WAITALL).bytes, b"ping");
    peer.write(b"pong").must();
    assert_eq!(ours.recv(4, MSG_WAITALL).bytes, b"pong");
}

/// Repeats `work` until the library has the connection, and then proves that the kernel has no part.
#[track_caller]
fn until_taken_over(ours: &Socket, mut work: impl FnMut()) {
    until("it is taken over", || {
        (0..20).for_each(|_| work());
        ours.is_offloaded() || !is_preloaded()
    });
    let before = KernelActivity::now();
    (0..20).for_each(|_| work());
    assert_eq!(KernelActivity::now() == before, is_preloaded());
    ours.assert_offloaded();
}

#[track_caller]
fn talk_until_taken_over(ours: &Socket, peer: &Socket) {
    until_taken_over(ours, || exchange(ours, peer));
}

/// The same in a process that was given the connection. Its parent's XDP program may go on taking the
/// frames, and passing them to the kernel.
#[track_caller]
fn talk_as_heir(ours: &Socket, peer: &Socket) {
    match std::env::var("WARMWIRE_BACKEND").as_deref() {
        Ok("xdp") => (0..1000).for_each(|_| exchange(ours, peer)),
        _ => talk_until_taken_over(ours, peer),
    }
}

/// Talks for several times as long as a take-over needs.
fn talk_in_vain(ours: &Socket, peer: &Socket) {
    for _ in 0..100 {
        (0..10).for_each(|_| exchange(ours, peer));
        ours.poll_for(POLLIN, 1);
    }
    ours.assert_in_kernel();
}

fn end(ours: Socket, peer: &Socket) {
    see!(
        ours.write(b"last"),
        ours.close(),
        peer.recv(9, MSG_WAITALL),
        peer.read(9)
    );
}

fn it_comes_back_as_it_was(net: Net) {
    let (ours, peer) = net.connection_with(|ours| {
        ours.set(SOL_SOCKET, SO_REUSEADDR, 1).must();
        ours.set(SOL_SOCKET, SO_KEEPALIVE, 1).must();
        ours.set(SOL_TCP, TCP_NODELAY, 1).must();
    });
    let names = (ours.local(), ours.remote());
    lend(&ours);
    ours.assert_in_kernel();
    ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeval_millis(2000))
        .must();
    let copy = Socket::from(call!(dup(ours.fd)));
    talk_until_taken_over(&copy, &peer);
    see!(
        (ours.local(), ours.remote()) == names,
        ours.state(),
        ours.poll(),
        ours.error()
    );
    let options = [SO_REUSEADDR, SO_KEEPALIVE].map(|name| ours.get(SOL_SOCKET, name));
    see!(
        options,
        ours.get(SOL_TCP, TCP_NODELAY),
        ours.get(SOL_TCP, TCP_REPAIR)
    );
    see!(
        ours.get_bytes(SOL_SOCKET, SO_RCVTIMEO, 16),
        ours.connect(peer.local()),
        copy.close()
    );
    end(ours, &peer);
}

fn it_goes_to_and_fro(net: Net) {
    let (ours, peer) = net.connection();
    for _ in 0..3 {
        lend(&ours);
        ours.assert_in_kernel();
        talk_until_taken_over(&ours, &peer);
    }
    demote(&ours);
    talk_in_vain(&ours, &peer);
    end(ours, &peer);
}

fn calls_on_a_candidate_act_as_the_kernels(net: Net) {
    let (ours, peer) = net.connection();
    let holder = Companion::idle();
    lend(&ours);
    see!(
        ours.recv(9, MSG_DONTWAIT),
        ours.poll(),
        ours.state(),
        ours.remote() == Ok(peer.local())
    );
    peer.deliver(b"abcdef", &ours);
    see!(
        ours.unread(),
        ours.recv(2, MSG_PEEK),
        ours.recv(2, MSG_TRUNC).outcome,
        ours.read(9)
    );
    ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeval_millis(20))
        .must();
    peer.deliver(b"g", &ours);
    see!(
        lasting(15, || ours.recv(2, MSG_WAITALL)),
        lasting(15, || ours.read(9))
    );
    let set = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    see!(
        set.ready(),
        peer.write(b"h"),
        set.wait(),
        set.ready(),
        set.delete(&ours),
        ours.read(9)
    );
    drop(holder);
    peer.reset();
    ours.wait_for(POLLHUP);
    see!(
        ours.poll(),
        ours.read(9),
        ours.send(b"x", MSG_NOSIGNAL),
        ours.remote()
    );
}

fn a_forked_child_gets_it(net: Net) {
    let (ours, peer) = net.connection();
    let child = Child::fork(|| {
        ours.set(SOL_TCP, TCP_NODELAY, 1).must();
        talk_as_heir(&ours, &peer);
        ours.write(b"last").must();
    });
    see!(
        ours.close(),
        child.wait(),
        peer.recv(9, MSG_WAITALL),
        peer.read(9)
    );
}

fn a_grandchild_gets_it(net: Net) {
    let (ours, peer) = net.connection();
    let child = Child::fork(|| {
        let grandchild = Child::fork(|| talk_as_heir(&ours, &peer));
        call!(close(ours.fd)).must();
        see!(grandchild.wait());
    });
    drop(ours);
    see!(child.wait(), peer.read(9));
}

fn it_stays_while_another_process_holds_it(net: Net) {
    let (ours, peer) = net.connection();
    see!(Child::fork(|| talk_in_vain(&ours, &peer)).wait());
    let holder = Companion::idle();
    talk_in_vain(&ours, &peer);
    drop(holder);
    talk_until_taken_over(&ours, &peer);
    end(ours, &peer);
}

fn it_stays_once_a_holder_is_out_of_sight(net: Net) {
    let (ours, peer) = net.connection();
    let (gate, opener) = Socket::pipe();
    opener.fcntl(F_SETFD, FD_CLOEXEC).must();
    // It waits until its parent has talked, with the connection but without the library.
    let (gate_fd, fd) = (gate.fd, ours.fd);
    let script = format!("read -r _ <&{gate_fd}; read -r line <&{fd}; echo $line >&{fd}");
    let command = ["/bin/bash", "-c", &script].map(|word| CString::new(word).expect("no NUL"));
    let words = pointers(&command);
    let child = Child::fork(|| _ = call!(execve(words[0], words.as_ptr(), [NULL].as_ptr())));
    talk_in_vain(&ours, &peer);
    see!(
        opener.close(),
        peer.write(b"echo\n"),
        peer.recv(5, MSG_WAITALL),
        child.wait()
    );
}

/// Forks a child that does `work` with the connection that is sent to the returned socket.
fn worker(work: impl FnOnce(Socket, Socket)) -> (Child, Socket) {
    let (near, far) = Socket::unix_pair();
    let child = Child::fork(|| {
        let receive = || {
            far.wait_for(POLLIN);
            receive_descriptor(far.fd).expect("a descriptor").0
        };
        work(receive(), receive());
    });
    (child, near)
}

fn a_worker_that_is_given_it_gets_it(net: Net) {
    let (child, channel) = worker(|ours, peer| {
        talk_as_heir(&ours, &peer);
        see!(ours.get(SOL_TCP, TCP_NODELAY), ours.fcntl(F_GETFL, 0));
        // With Nagle's algorithm, the second would wait for an acknowledgement that never comes.
        peer.deafen();
        see!(ours.write(b"a"), ours.write(b"b"), ours.ioctl(0x894b));
        peer.hear();
        see!(peer.recv(2, MSG_WAITALL));
        end(ours, &peer);
    });
    let (ours, peer) = net.connection_with(|ours| _ = ours.set(SOL_TCP, TCP_NODELAY, 1));
    send_descriptor(&channel, &ours, "x");
    send_descriptor(&channel, &peer, "x");
    drop(ours);
    see!(child.wait());
}

fn it_stays_while_its_sender_holds_it(net: Net) {
    let (child, channel) = worker(|ours, peer| talk_in_vain(&ours, &peer));
    let (ours, peer) = net.connection();
    send_descriptor(&channel, &ours, "x");
    send_descriptor(&channel, &peer, "x");
    see!(child.wait());
    end(ours, &peer);
}

/// The library does not see the stranger's calls, which keep a copy.
fn it_stays_if_it_came_through_a_stranger(net: Net) {
    let (child, channel) = worker(|ours, peer| talk_in_vain(&ours, &peer));
    let ((ours, peer), (near, far)) = (net.connection(), Socket::unix_pair());
    send_descriptor(&near, &ours, "x");
    drop(ours);
    let copy = receive_unseen(&far);
    with_rights(copy.fd, "x", |message| {
        unseen!(SYS_sendmsg, channel.fd, &raw const message, 0)
    })
    .must();
    send_descriptor(&channel, &peer, "x");
    see!(child.wait());
    end(copy, &peer);
}

fn unread_bytes_come_along(net: Net) {
    const LEN: usize = 30_000;
    let (ours, peer) = net.connection();
    lend(&ours);
    peer.deliver(&pattern(0, LEN), &ours);
    until_taken_over(&ours, || {
        ours.write(b"x").must();
        peer.read(1);
    });
    see!(ours.unread(), ours.poll(), ours.receives_pattern(0, LEN));
    end(ours, &peer);
}

/// Its queue is never empty: some bytes are under way, and others unsent.
fn a_blocked_writer_goes_on(net: Net) {
    let (ours, peer) = net.connection_with(|ours| _ = ours.set(SOL_SOCKET, SO_SNDBUF, 30_000));
    peer.set(SOL_SOCKET, SO_RCVBUF, 30_000).must();
    lend(&ours);
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut sent = 0;
            while !is_done.load(SeqCst) {
                sent += ours.write(&pattern(sent, 7001)).must() as usize;
            }
            ours.shutdown(SHUT_WR).must();
            sent
        });
        let mut received = 0;
        let mut read = || {
            let bytes = peer.read(5000).bytes;
            assert!(bytes == pattern(received, bytes.len()), "at {received}");
            received += bytes.len();
            bytes.len()
        };
        until_taken_over(&ours, || (0..5).for_each(|_| _ = read()));
        is_done.store(true, SeqCst);
        while read() > 0 {}
        see!(writer.join().ok() == Some(received));
    });
}

fn blocked_readers_go_on(net: Net) {
    let waits: [&(dyn Fn(&Socket) -> String + Sync); 3] = [
        &|ours| format!("{:?}", ours.recv(9, MSG_PEEK)),
        &|ours| format!("{:?}", ours.poll_for(POLLIN, -1)),
        &|ours| format!("{:?}", Epoll::watching(ours, EPOLLIN).wait()),
    ];
    for wait in waits {
        let (ours, peer) = net.connection();
        lend(&ours);
        let work = |_| {
            until_taken_over(&ours, || {
                ours.write(b"x").must();
                peer.read(1);
            });
            peer.write(b"now")
        };
        see!(while_blocked(|| wait(&ours), work));
    }
}

fn a_failed_exec_loses_nothing(net: Net) {
    let ((ours, peer), listener) = (net.connection(), net.listener());
    let waiting = net.dial(&listener);
    listener.wait_for(POLLIN);
    ours.fcntl(F_SETFD, FD_CLOEXEC).must();
    listener.fcntl(F_SETFD, FD_CLOEXEC).must();
    let missing = c"/no/such/program".as_ptr();
    for _ in 0..3 {
        see!(call!(execv(missing, [missing, std::ptr::null()].as_ptr())));
    }
    // SAFETY: the list holds a C string and ends with null.
    let by_list = || unsafe { execl(missing, missing, NULL) };
    see!(Outcome::of(|| by_list().into()));
    talk_until_taken_over(&ours, &peer);
    talk_until_taken_over(&Socket::from(listener.accept()), &waiting);
    let before = KernelActivity::now();
    let (accepted, caller) = net.accept(&listener);
    let (connected, callee) = Net::new(net.family, End::Connecting).connection();
    exchange(&accepted, &caller);
    exchange(&connected, &callee);
    assert_eq!(KernelActivity::now() == before, is_preloaded());
}

fn it_comes_back_without_root(net: Net) {
    let listener = net.socket();
    listener.bind(Address::new(net.family.any(), 443)).must();
    listener.listen(1).must();
    let connections = [net.accept(&listener), net.connection()];
    // The software device steers with the caller's own privileges, so the keeper cannot help it.
    if std::env::var_os("WARMWIRE_VERBS_LIBRARY").is_none() {
        drop_privileges();
    }
    for (ours, peer) in connections {
        lend(&ours);
        talk_until_taken_over(&ours, &peer);
        demote(&ours);
        end(ours, &peer);
    }
}

/// The maker ends without closing it.
fn an_orphan_gets_it(net: Net) {
    let (gate, opener) = Socket::pipe();
    let maker = Child::fork(|| {
        let (ours, peer) = net.connection();
        Child::fork(|| {
            talk_until_taken_over(&ours, &peer);
            opener.write(b"done").must();
        });
        // SAFETY: takes no pointer.
        unsafe { _exit(0) };
    });
    see!(maker.wait(), opener.close(), gate.read(9));
}
