//! Descriptor passing, stdio, and options that the library lacks.

use super::stage::{Situation, Stage};
use crate::probe::child::drop_privileges;
use crate::probe::passing::{receive_descriptor, send_descriptor, with_rights};
use crate::probe::prelude::*;
use crate::probe::signal::{Handler, caught};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(passed_by_sendmsg).once().uses_kernel(),
    scenario!(passed_by_sendmmsg_and_syscall)
        .once()
        .uses_kernel(),
    scenario!(opened_as_a_stream).once().uses_kernel(),
    scenario!(stdio_reads_and_writes).uses_kernel(),
    scenario!(dprintf_writes).uses_kernel(),
    scenario!(copied_onto_a_standard_stream).uses_kernel(),
    scenario!(created_as_a_standard_stream)
        .per_family()
        .uses_kernel(),
    scenario!(given_an_unsupported_option).once().uses_kernel(),
    scenario!(unsupported_options_take_effect).uses_kernel(),
    scenario!(an_unsupported_option_set_beforehand)
        .per_family()
        .uses_kernel(),
    scenario!(sigurg_arrives).uses_kernel(),
    scenario!(sigio_arrives).uses_kernel(),
    scenario!(epoll_membership_survives).uses_kernel(),
    scenario!(given_an_unsupported_option_without_root)
        .alone()
        .uses_kernel(),
    scenario!(an_ipv4_connection_on_an_ipv6_socket)
        .once()
        .uses_kernel(),
    scenario!(buffers_that_have_grown_are_restored_whole)
        .per_family()
        .uses_kernel(),
];

/// Sets an option that only the kernel implements, and that changes nothing visible.
pub fn demote(ours: &Socket) {
    ours.set(SOL_IP, IP_MINTTL, 1).must();
}

/// Replaces each socket with a copy that has been through a Unix socket.
fn pass(mut stage: Stage, send: impl Fn(&Socket, &Socket)) {
    let (sender, receiver) = Socket::unix_pair();
    for staged in &mut stage.0 {
        send(&sender, &staged.ours);
        staged.ours = receive_descriptor(receiver.fd).expect("it was sent").0;
    }
    stage.finish();
}

fn passed_by_sendmsg(_: Net) {
    pass(Stage::new(), |channel, ours| {
        send_descriptor(channel, ours, "x")
    });
}

fn passed_by_sendmmsg_and_syscall(_: Net) {
    pass(Stage::brief(), |channel, ours| {
        let send = |msg_hdr| {
            let mut batch = mmsghdr {
                msg_hdr,
                msg_len: 0,
            };
            call!(sendmmsg(channel.fd, &raw mut batch, 1, 0))
        };
        see!(with_rights(ours.fd, "x", send));
    });
    pass(Stage::brief(), |channel, ours| {
        see!(with_rights(ours.fd, "x", |header| syscall!(
            SYS_sendmsg,
            channel.fd,
            &raw const header,
            0
        )));
    });
}

fn opened_as_a_stream(_: Net) {
    let stage = Stage::new();
    for ours in stage.ours() {
        let copy = call!(dup(ours.fd)).must();
        let stream = call!(fdopen(copy, c"r+".as_ptr())).must();
        call!(fclose(stream)).must();
    }
    stage.finish();
}

fn stdio_reads_and_writes(net: Net) {
    let (ours, peer) = net.connection();
    peer.deliver(b"a line\n", &ours);
    let stream = call!(fdopen(ours.leak(), c"r+".as_ptr())).must();
    let mut text = [0_u8; 8];
    see!(call!(fgets(text.as_mut_ptr(), 8, stream)).status(), text);
    see!(
        call!(fputs(c"reply".as_ptr(), stream)),
        call!(fclose(stream)),
        peer.recv(9, MSG_WAITALL)
    );
}

fn dprintf_writes(net: Net) {
    let format = c"%d %s %.1f %d %d %d %d".as_ptr();
    for checked in [false, true] {
        let (ours, peer) = net.connection();
        ours.write(b"first ").must();
        // SAFETY: the arguments are those that the format names.
        see!(unsafe {
            match checked {
                false => dprintf(ours.fd, format, 1, c"two".as_ptr(), 3.5, 4, 5, 6, 7),
                true => __dprintf_chk(ours.fd, 1, format, 1, c"two".as_ptr(), 3.5, 4, 5, 6, 7),
            }
        });
        see!(ours.close(), peer.recv(99, MSG_WAITALL));
    }
}

fn copied_onto_a_standard_stream(net: Net) {
    for standard in 0..3 {
        let ((ours, peer), saved) = (net.connection(), Socket::from(call!(dup(standard))));
        call!(dup2(ours.fd, standard)).must();
        // As stdio would, from inside libc.
        let written = unseen!(SYS_write, standard, c"abc".as_ptr(), 3);
        call!(dup2(saved.fd, standard)).must();
        see!(written, ours.close(), peer.recv(9, MSG_WAITALL));
    }
}

fn created_as_a_standard_stream(net: Net) {
    let (theirs, listener) = (net.peer_listener(), net.listener());
    let (caller, saved) = (net.dial(&listener), Socket::from(call!(dup(0))));
    call!(close(0)).must();
    let ours = net.socket();
    see!(
        ours.fd,
        ours.connect(theirs.local()),
        unseen!(SYS_write, 0, c"abc".as_ptr(), 3)
    );
    see!(theirs.accept_as_peer().read(9), ours.close());
    see!(
        listener.accept(),
        unseen!(SYS_write, 0, c"def".as_ptr(), 3),
        caller.read(9)
    );
    call!(dup2(saved.fd, 0)).must();
}

fn demote_and_finish(stage: Stage) {
    for staged in &stage.0 {
        demote(&staged.ours);
        if ![Situation::Ended, Situation::Reset].contains(&staged.situation) {
            staged.ours.assert_in_kernel();
        }
    }
    stage.finish();
}

fn given_an_unsupported_option(_: Net) {
    demote_and_finish(Stage::new());
}

fn given_an_unsupported_option_without_root(_: Net) {
    let stage = Stage::new();
    drop_privileges();
    demote_and_finish(stage);
}

fn unsupported_options_take_effect(net: Net) {
    let (ours, peer) = net.connection();
    peer.deliver(b"abcdef", &ours);
    see!(
        ours.set(SOL_SOCKET, SO_PEEK_OFF, 2),
        ours.recv(2, MSG_PEEK),
        ours.recv(2, MSG_PEEK)
    );

    let (ours, peer) = net.connection();
    see!(
        ours.set(SOL_SOCKET, SO_OOBINLINE, 1),
        peer.send(b"!", MSG_OOB)
    );
    ours.wait_for(POLLPRI);
    see!(ours.ioctl(SIOCATMARK), ours.read(9));

    let (ours, peer) = net.connection();
    see!(
        ours.set(SOL_SOCKET, SO_ZEROCOPY, 1),
        ours.send(b"abc", MSG_ZEROCOPY),
        peer.read(9)
    );
    ours.wait_for_acknowledgement(&peer);
    ours.wait_for(POLLERR);

    // This is refused by a socket that is not connected.
    see!(net.connection().0.set_value(SOL_TCP, TCP_ULP, *b"tls"));

    // The program's own filter must outlast the one that guards a restore.
    let (ours, peer) = net.connection();
    ours.deafen();
    see!(
        peer.write(b"x"),
        ours.poll_for(POLLIN, 20),
        ours.hear(),
        ours.read(9)
    );
}

fn an_unsupported_option_set_beforehand(net: Net) {
    let (ours, theirs, listener) = (net.socket(), net.peer_listener(), net.listener());
    demote(&ours);
    demote(&listener);
    see!(ours.connect(theirs.local()));
    let _peer = net.dial(&listener);
    for ours in [ours, Socket::from(listener.accept())] {
        ours.assert_in_kernel();
        see!(ours.get(SOL_IP, IP_MINTTL));
    }
}

fn sigurg_arrives(net: Net) {
    let _handler = Handler::counting(SIGURG, SA_RESTART);
    let (ours, peer) = net.connection();
    see!(
        ours.fcntl(F_SETOWN, std::process::id() as c_int),
        peer.send(b"ab!", MSG_OOB)
    );
    until("SIGURG arrives", || caught() > 0);
    ours.wait_for(POLLPRI);
    see!(ours.recv(9, MSG_OOB), ours.read(9));
}

fn sigio_arrives(net: Net) {
    let _handler = Handler::counting(SIGIO, SA_RESTART);
    for by_ioctl in [false, true] {
        let (ours, peer) = net.connection();
        see!(ours.fcntl(F_SETOWN, std::process::id() as c_int));
        match by_ioctl {
            true => see!(ours.ioctl(FIOASYNC)),
            false => see!(ours.fcntl(F_SETFL, O_ASYNC)),
        }
        caught();
        peer.write(b"x").must();
        until("SIGIO arrives", || caught() > 0);
        see!(ours.read(9), ours.fcntl(F_SETFL, 0));
    }
}

fn epoll_membership_survives(net: Net) {
    let (ours, peer) = net.connection();
    let sets = [0, EPOLLET, EPOLLONESHOT].map(|mode| Epoll::watching(&ours, EPOLLIN | mode));
    let look = || sets.each_ref().map(Epoll::ready);
    peer.deliver(b"x", &ours);
    see!(sets[2].ready());
    demote(&ours);
    see!(look(), look(), ours.read(9), look());
    peer.deliver(b"y", &ours);
    see!(
        look(),
        sets[2].modify(&ours, EPOLLIN, 2),
        sets[0].delete(&ours),
        look()
    );
    see!(sets[1].add(&ours, EPOLLIN, 3), ours.close(), look());
}

fn an_ipv4_connection_on_an_ipv6_socket(net: Net) {
    let listener = Net {
        family: Family::V6,
        ..net
    }
    .listener();
    let (ours, peer) = net.accept(&listener);
    peer.deliver(b"unread", &ours);
    demote(&ours);
    ours.assert_in_kernel();
    see!(
        ours.local().ip(),
        ours.remote().map(|name| name.ip()),
        ours.read(9)
    );
    see!(
        ours.write(b"x"),
        peer.read(9),
        listener.close(),
        peer.write(b"y"),
        ours.read(9)
    );
}

fn buffers_that_have_grown_are_restored_whole(net: Net) {
    let ((ours, peer), bytes) = (net.connection(), pattern(0, 8 << 20));
    for (from, to) in [(&ours, &peer), (&peer, &ours)] {
        see!(while_blocked(
            || to.recv(bytes.len(), MSG_WAITALL).bytes == bytes,
            |_| from.write(&bytes)
        ));
    }
    let (sent, received) = (ours.fill(&peer), peer.fill(&ours));
    demote(&ours);
    ours.assert_in_kernel();
    see!(
        ours.shutdown(SHUT_WR),
        peer.drain(0, sent),
        peer.shutdown(SHUT_WR),
        ours.drain(0, received)
    );
}
