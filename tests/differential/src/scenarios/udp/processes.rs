//! Sockets that go to another process, or to stdio, with datagrams in their queues.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;

use crate::probe::child::{Companion, drop_privileges};
use crate::probe::passing::{receive_descriptor, receive_unseen, send_descriptor};
use crate::probe::prelude::*;
use crate::probe::transcript::{END, line};
use crate::probe::udp::{Flow, OUR_PORT, PEER_PORT, Udp};
use crate::scenarios::handoff::{pointers, spawn, vfork_and_exec};

pub const SCENARIOS: &[Scenario] = &[
    udp_scenario!(a_forked_child_reads_the_queue).uses_kernel(),
    udp_scenario!(parent_and_child_take_turns).uses_kernel(),
    udp_scenario!(a_child_keeps_what_its_parent_closes)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_child_waits_in_an_inherited_set)
        .per_family()
        .uses_kernel(),
    udp_scenario!(an_idle_child_takes_nothing)
        .per_family()
        .uses_kernel(),
    udp_scenario!(a_child_has_sockets_of_its_own)
        .per_family()
        .uses_kernel(),
    udp_scenario!(a_spawned_program_reads_the_queue)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_passed_socket_keeps_its_queue).uses_kernel(),
    udp_scenario!(a_passed_socket_keeps_its_groups)
        .unconnected()
        .uses_kernel(),
    udp_scenario!(a_long_queue_is_passed_whole)
        .per_family()
        .uses_kernel(),
    udp_scenario!(a_blocked_receive_goes_on_after_passing)
        .per_family()
        .uses_kernel(),
    udp_scenario!(stdio_reads_the_queue).once().uses_kernel(),
    udp_scenario!(a_failed_exec_loses_nothing)
        .per_family()
        .uses_kernel(),
    udp_scenario!(exec_keeps_the_queue).alone().uses_kernel(),
    udp_scenario!(exec_without_the_library_or_root)
        .alone()
        .uses_kernel(),
    udp_scenario!(a_daemon_outlives_its_parent)
        .alone()
        .uses_kernel(),
];

const FINISH: &str = "finish-udp";
const FINISH_AND_END: &str = "finish-udp-and-end";

/// A flow with datagrams of several senders in its queue, each with its own hop limit.
fn loaded(udp: Udp) -> Flow {
    let flow = udp.flow();
    udp.enable(&flow.ours, IP_PKTINFO, IPV6_RECVPKTINFO);
    udp.enable(&flow.ours, IP_RECVTTL, IPV6_RECVHOPLIMIT);
    flow.deliver(&[b"first", b""]);
    if !udp.is_connected {
        let stranger = udp.peer_at(udp.stranger(9), PEER_PORT + 1);
        stranger
            .set(udp.level(), udp.wire.pick(IP_TTL, IPV6_UNICAST_HOPS), 9)
            .must();
        stranger
            .send_to(b"a stranger's", Address::new(udp.wire.ours(), OUR_PORT), 0)
            .must();
        udp.settle();
    }
    flow.deliver(&[&pattern(0, udp.most_in_a_frame()), b"last"]);
    flow
}

/// Reads a [`loaded`] queue, and shows that the socket still works.
fn finish(ours: &Socket, peer: &Socket) {
    let last = loop {
        let datagram = ours.next();
        see!(datagram);
        if datagram.bytes == b"last" {
            break datagram;
        }
    };
    see!(ours.queued(), peer.write(b"there"), ours.next());
    see!(ours.send_to(b"and back", last.from, 0), peer.next());
}

/// The arguments of a program that calls [`finish`].
fn command(mode: &str, flow: &Flow) -> Vec<CString> {
    let program = std::env::current_exe()
        .expect("our own path")
        .into_os_string();
    let words = [
        mode.into(),
        flow.ours.fd.to_string(),
        flow.peer.fd.to_string(),
    ];
    let words = [program.into_vec()]
        .into_iter()
        .chain(words.map(String::into_bytes));
    words
        .map(|word| CString::new(word).expect("no zero"))
        .collect()
}

/// Goes on in the new program, if these are the arguments from [`command`].
pub fn resume(arguments: &[String]) -> bool {
    let [mode, ours, peer] = arguments else {
        return false;
    };
    if !mode.starts_with(FINISH) {
        return false;
    }
    let [ours, peer] = [ours, peer].map(|word| Socket {
        fd: word.parse().expect("a number"),
    });
    finish(&ours, &peer);
    if mode == FINISH_AND_END {
        line(END);
    }
    true
}

/// Sends the socket to this process behind the library's back, as if to one without the library.
fn pass_unseen(socket: &Socket) -> Socket {
    let (near, far) = Socket::unix_pair();
    send_descriptor(&near, socket, "x");
    receive_unseen(&far)
}

fn a_forked_child_reads_the_queue(udp: Udp) {
    let flow = loaded(udp);
    see!(
        Child::fork(|| finish(&flow.ours, &flow.peer)).wait(),
        flow.ours.queued()
    );
    flow.note_exchange();
}

fn parent_and_child_take_turns(udp: Udp) {
    let (flow, (parent, child)) = (loaded(udp), Socket::unix_pair());
    let forked = Child::fork(|| {
        child.read(1);
        see!(flow.ours.next(), flow.send(b"the child's", 0));
    });
    see!(flow.ours.next());
    parent.write(b".").must();
    see!(forked.wait(), flow.peer.next());
    finish(&flow.ours, &flow.peer);
}

fn a_child_keeps_what_its_parent_closes(udp: Udp) {
    let (flow, (parent, child)) = (loaded(udp), Socket::unix_pair());
    let forked = Child::fork(|| {
        child.read(1);
        finish(&flow.ours, &flow.peer);
    });
    flow.ours.close().must();
    parent.write(b".").must();
    see!(forked.wait());
}

fn a_child_waits_in_an_inherited_set(udp: Udp) {
    let flow = loaded(udp);
    let set = Epoll::watching(&flow.ours, EPOLLIN);
    let wait_and_finish = || {
        see!(set.wait());
        finish(&flow.ours, &flow.peer);
    };
    see!(Child::fork(wait_and_finish).wait(), set.ready());
    see!(while_blocked(|| set.wait(), |_| flow.peer.write(b"x")));
}

fn an_idle_child_takes_nothing(udp: Udp) {
    let flow = loaded(udp);
    let idle = Companion::idle();
    finish(&flow.ours, &flow.peer);
    drop(idle);
    flow.note_exchange();
}

fn a_child_has_sockets_of_its_own(udp: Udp) {
    let serve = || {
        let (ours, peer) = (udp.unbound(), udp.caller(PEER_PORT));
        ours.bind(udp.name(udp.socket.any(), OUR_PORT)).must();
        let flow = Flow { udp, ours, peer };
        (0..10).for_each(|_| flow.note_exchange());
        // By now it is warming, but an interface takes only one XDP program.
        if std::env::var("WARMWIRE_BACKEND").is_ok_and(|name| name != "xdp") {
            flow.ours.wait_until_offloaded();
        }
        flow.note_exchange();
    };
    see!(Child::fork(serve).wait());
    // The child has given the port back.
    let (ours, peer) = (udp.unbound(), udp.caller(PEER_PORT));
    see!(
        ours.bind(udp.name(udp.socket.any(), OUR_PORT)),
        peer.write(b"x"),
        ours.next()
    );
}

fn a_spawned_program_reads_the_queue(udp: Udp) {
    let by_spawn = |words: &[CString]| spawn(words, std::ptr::null());
    let by_vfork = |words: &[CString]| vfork_and_exec(pointers(words).as_ptr(), -1);
    let by_fork = |words: &[CString]| {
        Child::fork(|| see!(call!(execv(words[0].as_ptr(), pointers(words).as_ptr()))))
    };
    for start in [by_spawn, by_vfork, by_fork] {
        let flow = loaded(udp);
        see!(start(&command(FINISH, &flow)).wait());
        flow.note_exchange();
    }
}

fn a_passed_socket_keeps_its_queue(udp: Udp) {
    let (near, far) = Socket::unix_pair();
    let receiver = Child::fork(|| {
        let [ours, peer] = [(); 2].map(|()| {
            far.wait_for(POLLIN);
            receive_descriptor(far.fd).expect("a descriptor").0
        });
        finish(&ours, &peer);
    });
    let flow = loaded(udp);
    for socket in [flow.ours, flow.peer] {
        send_descriptor(&near, &socket, "x");
    }
    see!(receiver.wait());
}

fn a_passed_socket_keeps_its_groups(udp: Udp) {
    let (flow, sender) = (udp.flow(), udp.peer(PEER_PORT + 1));
    udp.choose_interface(&sender).must();
    let send = |text: &[u8]| {
        sender
            .send_to(text, Address::new(udp.group(1), OUR_PORT), 0)
            .must();
        udp.settle();
    };
    udp.enable(&flow.ours, IP_RECVTTL, IPV6_RECVHOPLIMIT);
    udp.join(&flow.ours, 1);
    // It has read its own copy, and must not get another when ours are moved.
    let other = udp.unbound();
    flow.ours.set(SOL_SOCKET, SO_REUSEADDR, 1).must();
    other.set(SOL_SOCKET, SO_REUSEADDR, 1).must();
    other.bind(udp.name(udp.group(1), OUR_PORT)).must();
    udp.join(&other, 1);
    send(b"queued");
    see!(other.queued());
    let passed = pass_unseen(&flow.ours);
    flow.ours.close().must();
    send(b"afterwards");
    see!(passed.queued(), other.queued(), other.close());
    see!(udp.change_group(&passed, MCAST_LEAVE_GROUP, udp.group(1), None));
    send(b"too late");
    see!(passed.queued());
}

/// The kernel charges a datagram more than the library may.
fn a_long_queue_is_passed_whole(udp: Udp) {
    let flow = udp.flow();
    (0..200).for_each(|nth| flow.deliver(&[&pattern(nth, 64)]));
    let passed = pass_unseen(&flow.ours);
    udp.settle();
    let queued = passed.queued();
    see!(
        queued.len(),
        (queued.iter().enumerate()).all(|(nth, it)| it.bytes == pattern(nth, 64))
    );
    see!(passed.get(SOL_SOCKET, SO_RCVBUF));
}

fn a_blocked_receive_goes_on_after_passing(udp: Udp) {
    let flow = udp.flow();
    let pass_and_send = |_| (pass_unseen(&flow.ours), flow.peer.write(b"wake"));
    see!(while_blocked(
        || flow.ours.receive_from(9, 0),
        pass_and_send
    ));
}

fn stdio_reads_the_queue(udp: Udp) {
    let flow = udp.flow();
    flow.deliver(&[b"a line\n", b"another\n"]);
    let stream = call!(fdopen(flow.ours.leak(), c"r".as_ptr())).must();
    for _ in 0..2 {
        let mut text = [0_u8; 12];
        call!(fgets(text.as_mut_ptr(), text.len(), stream));
        see!(text.escape_ascii().to_string());
    }
    see!(call!(fclose(stream)));
}

fn a_failed_exec_loses_nothing(udp: Udp) {
    for flags in [0, FD_CLOEXEC] {
        let (flow, missing) = (loaded(udp), [CString::from(c"/no/such/program")]);
        flow.ours.fcntl(F_SETFD, flags).must();
        see!(call!(execv(
            missing[0].as_ptr(),
            pointers(&missing).as_ptr()
        )));
        finish(&flow.ours, &flow.peer);
    }
}

fn exec_keeps_the_queue(udp: Udp) {
    let flow = loaded(udp);
    let words = command(FINISH_AND_END, &flow);
    call!(execv(words[0].as_ptr(), pointers(&words).as_ptr())).must();
}

/// By descriptor, since the new user may not be able to reach the program's directory.
fn exec_without_the_library_or_root(_: Udp) {
    let flow = loaded(Udp::VARIANTS[1]);
    let words = command(FINISH_AND_END, &flow);
    let program = unseen!(SYS_openat, AT_FDCWD, words[0].as_ptr(), O_CLOEXEC).must();
    drop_privileges();
    call!(fexecve(program, pointers(&words).as_ptr(), [NULL].as_ptr())).must();
}

fn a_daemon_outlives_its_parent(udp: Udp) {
    let (flow, parent) = (loaded(udp), call!(getpid()));
    if call!(fork()).must() != 0 {
        std::process::exit(0);
    }
    until("the parent has ended", || call!(getppid()) != parent);
    finish(&flow.ours, &flow.peer);
}
