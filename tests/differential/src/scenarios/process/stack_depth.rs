//! No call uses more than 4 KiB of its caller's stack. Each is made on a painted stack of its own.

// The probe's own `ioctl` is a wrapper, whose frame would count.
use libc::ioctl as ioctl_itself;

use crate::probe::call::errno_name;
use crate::probe::net::bind_free_port;
use crate::probe::passing::with_rights;
use crate::probe::prelude::*;
use crate::probe::signal::count_signal;
use crate::probe::stack::Stack;
use crate::probe::transcript::{FAILURE, line, section};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(the_paint_shows_a_deep_call).once(),
    scenario!(offloaded_calls_are_shallow).once(),
    scenario!(the_first_calls_of_a_forked_child_are_shallow)
        .once()
        .hands_off(),
    scenario!(calls_that_hand_off_are_shallow)
        .alone()
        .hands_off(),
];

const MOST: usize = 4096;
/// Enough that a deep call is measured and does not crash.
const ROOM: usize = 512 << 10;
/// How long calls wait in vain, so that they reach the code that sleeps.
const WAIT_MILLIS: i64 = 10;

/// Like `call!`, but notes the error if there is one, and fails if the call goes too deep.
macro_rules! shallow {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut stack = Stack::new(ROOM);
        let (function, arguments) = ($function as *const (), [$($argument as usize),*]);
        // SAFETY: as for `call!`.
        judge(stringify!($function), unsafe { stack.measure(function, &arguments) })
    }};
}

#[track_caller]
fn judge(name: &str, (result, depth): (usize, usize)) -> usize {
    let errno = std::io::Error::last_os_error()
        .raw_os_error()
        .unwrap_or_default();
    // The comparison stops at a section's first failure, and every deep call should show.
    section(&format!(
        "{name} on line {}",
        std::panic::Location::caller().line()
    ));
    note(name, (result as c_int == -1).then(|| errno_name(errno)));
    if depth > MOST {
        line(&format!("{FAILURE} {name} used {depth} bytes of the stack"));
    }
    result
}

fn descriptor(result: usize) -> Socket {
    Socket::from(Outcome::of(|| (result as c_int).into()))
}

fn the_paint_shows_a_deep_call(_: Net) {
    extern "C" fn deep() {
        std::hint::black_box(&mut [0_u8; MOST]);
    }
    // SAFETY: it takes no argument.
    let (_, depth) = unsafe { Stack::new(ROOM).measure(deep as _, &[]) };
    assert!((MOST + 1..4 * MOST).contains(&depth), "{depth}");
}

fn open_by_connect(net: Net) -> (Socket, Socket) {
    let listener = net.peer_listener();
    let address = Address::from(listener.local());
    let ours = descriptor(shallow!(socket(net.family.domain(), SOCK_STREAM, 0)));
    shallow!(connect(ours.fd, address.pointer(), address.len));
    ours.assert_offloaded();
    (ours, listener.accept_as_peer())
}

fn open_by_accept(net: Net) {
    let listener = descriptor(shallow!(socket(net.family.domain(), SOCK_STREAM, 0)));
    bind_free_port(&listener, net.family.any());
    shallow!(listen(listener.fd, 8));
    let timeout = timeval_millis(WAIT_MILLIS);
    shallow!(setsockopt(
        listener.fd,
        SOL_SOCKET,
        SO_RCVTIMEO,
        &raw const timeout,
        size_of::<timeval>()
    ));
    shallow!(accept4(listener.fd, NULL, NULL, 0));
    let _peer = net.dial(&listener);
    listener.wait_for(POLLIN);
    let mut name = Address::room();
    let ours = descriptor(shallow!(accept(
        listener.fd,
        &raw mut name.bytes,
        &raw mut name.len
    )));
    ours.assert_offloaded();
    shallow!(close(listener.leak()));
    let (unbound, any) = (net.socket(), Address::new(net.family.any(), 0));
    shallow!(bind(unbound.fd, any.pointer(), any.len));
}

fn send_in_every_way(ours: &Socket, peer: &Socket) {
    const LEN: usize = 1000;
    let (fd, bytes) = (ours.fd, pattern(0, LEN));
    let (from, vectors) = (bytes.as_ptr(), [vector(&bytes)]);
    let mut batch = mmsghdr {
        msg_hdr: message(&vectors),
        msg_len: 0,
    };
    let (file, (reader, writer), mut offset) = (Socket::file(), Socket::pipe(), 0_i64);
    see!(file.write(&bytes), writer.write(&bytes));
    shallow!(write(fd, from, LEN));
    shallow!(send(fd, from, LEN, 0));
    shallow!(sendto(fd, from, LEN, 0, NULL, 0));
    shallow!(writev(fd, vectors.as_ptr(), 1));
    shallow!(sendmsg(fd, &raw const batch.msg_hdr, 0));
    shallow!(sendmmsg(fd, &raw mut batch, 1, 0));
    shallow!(syscall(SYS_write, fd, from, LEN));
    shallow!(sendfile(fd, file.fd, &raw mut offset, LEN));
    shallow!(splice(reader.fd, NULL, fd, NULL, LEN, 0));
    see!(peer.recv(9 * LEN, MSG_WAITALL));
}

fn receive_in_every_way(ours: &Socket, peer: &Socket) {
    const LEN: usize = 1000;
    let (fd, mut bytes) = (ours.fd, [0; LEN]);
    let vectors = [vector_mut(&mut bytes)];
    let (to, (_reader, writer)) = (vectors[0].iov_base, Socket::pipe());
    let mut batch = mmsghdr {
        msg_hdr: message(&vectors),
        msg_len: 0,
    };
    peer.write(&pattern(0, 7 * LEN)).must();
    shallow!(recv(fd, to, LEN, MSG_WAITALL));
    ours.wait_for_unread(6 * LEN);
    shallow!(read(fd, to, LEN));
    shallow!(recvfrom(fd, to, LEN, 0, NULL, NULL));
    shallow!(readv(fd, vectors.as_ptr(), 1));
    shallow!(recvmsg(fd, &raw mut batch.msg_hdr, 0));
    shallow!(recvmmsg(fd, &raw mut batch, 1, 0, NULL));
    shallow!(splice(fd, NULL, writer.fd, NULL, LEN, 0));
    ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeval_millis(WAIT_MILLIS))
        .must();
    shallow!(recv(fd, to, LEN, 0));
}

fn wait_in_every_way(ours: &Socket) {
    let (fd, (reader, _writer)) = (ours.fd, Socket::pipe());
    let (time, mask) = (millis(WAIT_MILLIS), sigset_t::zeroed());
    let (time, mask) = (&raw const time, &raw const mask);
    let mut entries = [fd, reader.fd].map(|fd| pollfd {
        fd,
        events: POLLIN,
        revents: 0,
    });
    shallow!(poll(entries.as_mut_ptr(), 2, WAIT_MILLIS));
    shallow!(ppoll(entries.as_mut_ptr(), 2, time, mask));
    let (mut sets, mut timeout) = ([[0_u64; 16]; 2], timeval_millis(WAIT_MILLIS));
    sets.iter_mut()
        .for_each(|set| set[0] = 1 << fd | 1 << reader.fd);
    shallow!(select(
        FD_SETSIZE,
        &raw mut sets[0],
        NULL,
        NULL,
        &raw mut timeout
    ));
    shallow!(pselect(64, &raw mut sets[1], NULL, NULL, time, mask));
    let set = descriptor(shallow!(epoll_create1(0)));
    let mut events = [epoll_event {
        events: EPOLLIN as u32,
        u64: 0,
    }; 64];
    let events = events.as_mut_ptr();
    shallow!(epoll_ctl(set.fd, EPOLL_CTL_ADD, fd, events));
    shallow!(epoll_ctl(set.fd, EPOLL_CTL_ADD, reader.fd, events));
    shallow!(epoll_wait(set.fd, events, 64, WAIT_MILLIS));
    shallow!(epoll_pwait(set.fd, events, 64, WAIT_MILLIS, mask));
    shallow!(epoll_ctl(set.fd, EPOLL_CTL_DEL, fd, NULL));
    shallow!(close(set.leak()));
}

fn ask_and_close(ours: Socket) {
    let (fd, mut room, on) = (ours.fd, Address::room(), 1);
    let (to, len) = (&raw mut room.bytes, &raw mut room.len);
    shallow!(setsockopt(fd, SOL_TCP, TCP_NODELAY, &raw const on, 4));
    shallow!(getsockopt(fd, SOL_TCP, TCP_INFO, to, len));
    shallow!(getsockname(fd, to, len));
    shallow!(getpeername(fd, to, len));
    shallow!(ioctl_itself(fd, FIONREAD, to));
    shallow!(fcntl64(fd, F_SETFL, O_NONBLOCK));
    let copy = descriptor(shallow!(dup(fd))).leak();
    shallow!(dup2(fd, copy));
    shallow!(dup3(fd, copy, O_CLOEXEC));
    shallow!(close_range(copy, copy, 0));
    shallow!(shutdown(fd, SHUT_WR));
    shallow!(close(ours.leak()));
}

fn offloaded_calls_are_shallow(net: Net) {
    let (ours, peer) = open_by_connect(net);
    open_by_accept(net);
    send_in_every_way(&ours, &peer);
    receive_in_every_way(&ours, &peer);
    wait_in_every_way(&ours);
    ask_and_close(ours);
    shallow!(signal(SIGUSR1, count_signal as *const ()));
    shallow!(sigaction(
        SIGUSR1,
        std::ptr::from_ref(&sigaction::zeroed()),
        NULL
    ));
}

/// The first socket warms the library.
fn the_first_calls_of_a_forked_child_are_shallow(net: Net) {
    see!(Child::fork(|| drop(open_by_connect(net))).wait());
    see!(Child::fork(|| open_by_accept(net)).wait());
}

fn calls_that_hand_off_are_shallow(net: Net) {
    let hands_off = |call: &dyn Fn(c_int)| {
        let (ours, peer) = net.connection();
        peer.deliver(b"unread", &ours);
        call(ours.fd);
        see!(ours.read(99));
    };
    let on = 1;
    hands_off(&|fd| _ = shallow!(setsockopt(fd, SOL_IP, IP_MINTTL, &raw const on, 4)));
    hands_off(&|fd| {
        let stream = shallow!(fdopen(call!(dup(fd)).must(), c"r".as_ptr()));
        shallow!(fclose(stream));
    });
    hands_off(&|fd| {
        let (sender, _receiver) = Socket::unix_pair();
        with_rights(fd, "x", |message| {
            Outcome::of(|| shallow!(sendmsg(sender.fd, &raw const message, 0)) as i64)
        });
    });
    hands_off(&|fd| {
        let mut stack = Stack::new(ROOM);
        // SAFETY: it takes no argument.
        let forked = unsafe { stack.measure(fork as _, &[]) };
        if forked.0 as pid_t == 0 {
            judge("fork, in the child,", forked);
            shallow!(write(fd, c"x".as_ptr(), 1));
            exit_unseen(0);
        }
        see!(Child(forked.0 as pid_t).wait());
        judge("fork", forked);
    });
    let (words, none) = ([c"/bin/true".as_ptr(), std::ptr::null()], [NULL]);
    hands_off(&|_| {
        let mut id = 0;
        shallow!(posix_spawn(
            &raw mut id,
            words[0],
            NULL,
            NULL,
            words.as_ptr(),
            none.as_ptr()
        ));
        see!(Child(id).wait());
    });
    hands_off(&|_| _ = shallow!(system(c"exit 0".as_ptr())));
    // This comes last, since it ends offload.
    hands_off(&|_| {
        _ = shallow!(execve(
            c"/no/such/program".as_ptr(),
            words.as_ptr(),
            none.as_ptr()
        ))
    });
}
