//! Signals that meet a waiting call, and socket calls made by handlers.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};

use crate::probe::epoll::collect;
use crate::probe::prelude::*;
use crate::probe::signal::{Handler, caught, count_signal, is_masked, mask, set_of};
use crate::probe::waiting::Blocked;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_signal_interrupts).per_family(),
    scenario!(sa_restart_restarts).per_family(),
    scenario!(some_waits_never_restart).once(),
    scenario!(a_partial_transfer_returns_its_count).once(),
    scenario!(an_interrupted_connect_goes_on).once(),
    scenario!(ignored_and_masked_signals_do_not_interrupt).once(),
    scenario!(a_wait_with_its_own_mask).once(),
    scenario!(a_signal_that_a_wait_masks_never_ends_it).once(),
    scenario!(actions_read_back).once(),
    scenario!(a_handler_gets_its_information).once(),
    scenario!(a_handler_uses_the_socket_that_waits).once(),
    scenario!(handlers_send_amid_sends).once(),
    scenario!(handlers_connect_amid_malloc).once(),
    scenario!(a_process_signal_is_left_for_the_program).once(),
];

fn a_signal_interrupts(net: Net) {
    let _handler = Handler::counting(SIGUSR1, 0);
    let ((ours, peer), listener) = (net.connection(), net.listener());
    let interrupt = |blocked: Blocked| blocked.interrupt();
    see!(while_blocked(|| ours.read(9), interrupt));
    see!(while_blocked(|| listener.accept(), interrupt));
    ours.jam(&peer);
    see!(while_blocked(|| ours.write(&[0; 70_000]), interrupt));
}

fn sa_restart_restarts(net: Net) {
    let _handler = Handler::counting(SIGUSR1, SA_RESTART);
    let ((ours, peer), listener) = (net.connection(), net.listener());
    let interrupt = |blocked: Blocked| (blocked.interrupt(), blocked.wait());
    see!(while_blocked(
        || ours.read(9),
        |blocked| (interrupt(blocked), peer.write(b"x"))
    ));
    let accept = || Socket::from(listener.accept()).poll_for(POLLOUT, 0);
    see!(while_blocked(accept, |blocked| (
        interrupt(blocked),
        net.dial(&listener)
    )));
}

fn some_waits_never_restart(net: Net) {
    let _handler = Handler::counting(SIGUSR1, SA_RESTART);
    let (ours, _peer) = net.connection();
    let (set, interrupt) = (Epoll::watching(&ours, EPOLLIN), |blocked: Blocked| {
        blocked.interrupt()
    });
    let poll = || {
        let mut entry = pollfd {
            fd: ours.fd,
            events: POLLIN,
            revents: 0,
        };
        call!(poll(&raw mut entry, 1, -1))
    };
    let select = || {
        let mut read = [1_u64 << ours.fd; 1];
        (
            call!(select(ours.fd + 1, read.as_mut_ptr(), NULL, NULL, NULL)),
            read[0] >> ours.fd,
        )
    };
    see!(
        while_blocked(poll, interrupt),
        while_blocked(select, interrupt)
    );
    see!(while_blocked(|| set.wait(), interrupt));
    ours.set_value(SOL_SOCKET, SO_RCVTIMEO, timeval_millis(1_000_000))
        .must();
    see!(while_blocked(|| ours.read(9), interrupt));
}

fn a_partial_transfer_returns_its_count(net: Net) {
    let _handler = Handler::counting(SIGUSR1, SA_RESTART);
    let (ours, peer) = net.connection();
    peer.deliver(b"abc", &ours);
    see!(while_blocked(
        || ours.recv(9, MSG_WAITALL),
        |blocked| blocked.interrupt()
    ));
    ours.set(SOL_SOCKET, SO_SNDBUF, 32_768).must();
    let bytes = pattern(0, 2_000_000);
    let sent = while_blocked(|| ours.write(&bytes), |blocked| blocked.interrupt()).must() as usize;
    see!(sent < bytes.len(), ours.close(), peer.drain(0, sent));
}

fn an_interrupted_connect_goes_on(net: Net) {
    let _handler = Handler::counting(SIGUSR1, 0);
    let (ours, listener) = (net.socket(), net.peer_listener());
    let connect = || ours.connect(listener.local());
    listener.deafen();
    see!(
        while_blocked(connect, |blocked| blocked.interrupt()),
        ours.state()
    );
    let _handler = Handler::counting(SIGUSR1, SA_RESTART);
    see!(
        while_blocked(connect, |blocked| (blocked.interrupt(), listener.hear())),
        connect()
    );
}

fn ignored_and_masked_signals_do_not_interrupt(net: Net) {
    let _handlers = (
        Handler::counting(SIGUSR1, 0),
        Handler::new(SIGUSR2, 0, SIG_IGN as _),
    );
    let (ours, peer) = net.connection();
    let read = || {
        mask(SIG_BLOCK, SIGUSR1);
        let read = (ours.read(9), caught());
        mask(SIG_UNBLOCK, SIGUSR1);
        (read, caught())
    };
    let pester = |blocked: Blocked| {
        for signal in [SIGUSR1, SIGUSR2, SIGCHLD, SIGWINCH] {
            blocked.signal(signal);
            blocked.wait();
        }
        peer.write(b"x")
    };
    see!(while_blocked(read, pester));
}

fn a_wait_with_its_own_mask(net: Net) {
    let _handler = Handler::counting(SIGUSR1, SA_RESTART);
    let (ours, peer) = net.connection();
    let set = Epoll::watching(&ours, EPOLLIN);
    let wait = |way, masked: &[c_int]| {
        let masked = set_of(masked);
        let mut entry = pollfd {
            fd: ours.fd,
            events: POLLIN,
            revents: 0,
        };
        let (mut read, masked) = ([1_u64 << ours.fd], &raw const masked);
        match way {
            0 => format!("{:?}", call!(ppoll(&raw mut entry, 1, NULL, masked))),
            1 => format!(
                "{:?}",
                call!(pselect(
                    ours.fd + 1,
                    read.as_mut_ptr(),
                    NULL,
                    NULL,
                    NULL,
                    masked
                ))
            ),
            _ => format!(
                "{:?}",
                collect(|to| call!(epoll_pwait(set.fd, to, 64, -1, masked)))
            ),
        }
    };
    for way in 0..3 {
        mask(SIG_BLOCK, SIGUSR1);
        call!(raise(SIGUSR1)).must();
        see!(wait(way, &[]), caught(), is_masked(SIGUSR1));
        see!(while_blocked(
            || (wait(way, &[]), is_masked(SIGUSR1)),
            |blocked| blocked.interrupt()
        ));
        // What is ready comes before a pending signal.
        peer.deliver(b"x", &ours);
        call!(raise(SIGUSR1)).must();
        see!(wait(way, &[]), caught(), ours.read(9));
        mask(SIG_UNBLOCK, SIGUSR1);
        see!(caught());
        let in_vain = |blocked: Blocked| {
            blocked.signal(SIGUSR1);
            blocked.wait();
            see!(caught(), peer.write(b"x"));
        };
        see!(
            while_blocked(|| (wait(way, &[SIGUSR1]), caught()), in_vain),
            ours.read(9)
        );
    }
}

/// The signals come at every moment of the call, also before its mask is in place.
fn a_signal_that_a_wait_masks_never_ends_it(net: Net) {
    let _handler = Handler::counting(SIGUSR1, 0);
    let ((ours, _peer), masked) = (net.connection(), set_of(&[SIGUSR1]));
    let set = Epoll::watching(&ours, EPOLLIN);
    let mut entry = pollfd {
        fd: ours.fd,
        events: POLLIN,
        revents: 0,
    };
    let at_once = timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    let masked = &raw const masked;
    let (waiter, done) = (Blocked::this_thread(), AtomicBool::new(false));
    let interrupted = std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..2000 {
                waiter.signal(SIGUSR1);
                std::thread::sleep(std::time::Duration::from_micros(20));
            }
            done.store(true, SeqCst);
        });
        let (mut interrupted, mut event) = (0, epoll_event { events: 0, u64: 0 });
        while !done.load(SeqCst) {
            let polled = call!(ppoll(&raw mut entry, 1, &raw const at_once, masked));
            let waited = call!(epoll_pwait(set.fd, &raw mut event, 1, 0, masked));
            interrupted += usize::from(polled.is(EINTR)) + usize::from(waited.is(EINTR));
        }
        interrupted
    });
    see!(interrupted, caught() > 0);
}

fn actions_read_back(net: Net) {
    let _connection = net.connection();
    let current = || {
        let mut action = sigaction::zeroed();
        call!(sigaction(SIGUSR1, NULL, &raw mut action)).must();
        let ours = action.sa_sigaction == count_signal as *const () as usize;
        (ours, action.sa_sigaction == SIG_DFL, action.sa_flags)
    };
    for flags in [0, SA_RESTART | SA_ONSTACK, SA_NODEFER, SA_RESETHAND] {
        let _handler = Handler::counting(SIGUSR1, flags);
        see!(current(), call!(raise(SIGUSR1)), caught(), current());
    }
    let counting = count_signal as *const ();
    see!(call!(signal(SIGUSR1, counting)), current());
    see!(call!(signal(SIGUSR1, SIG_DFL)).count() == Some(counting as usize));
    see!(
        call!(signal(SIGKILL, counting)),
        call!(signal(0, counting)),
        call!(signal(99, counting))
    );
}

fn a_handler_gets_its_information(net: Net) {
    extern "C" fn handler(signal: c_int, info: &siginfo_t, context: *const c_void) {
        // SAFETY: the signal was queued with a value.
        let value = unsafe { info.si_value() }.sival_ptr as usize;
        see!((
            signal,
            info.si_code,
            value,
            context.is_null(),
            is_masked(signal)
        ));
    }
    let (ours, _peer) = net.connection();
    for flags in [0, SA_NODEFER, SA_RESETHAND] {
        let _handler = Handler::new(SIGUSR1, SA_SIGINFO | flags, handler as _);
        // SAFETY: the thread is alive, and the value is not used as a pointer.
        let queue = |blocked: Blocked| unsafe {
            pthread_sigqueue(blocked.thread, SIGUSR1, sigval { sival_ptr: 77 as _ })
        };
        see!(while_blocked(|| (ours.read(9), is_masked(SIGUSR1)), queue));
    }
}

static HANDLERS_SOCKET: AtomicI32 = AtomicI32::new(-1);
static HANDLERS_BYTES: AtomicUsize = AtomicUsize::new(0);

extern "C" fn send_a_byte(_: c_int) {
    // SAFETY: the location is this thread's own.
    let errno = unsafe { *__errno_location() };
    let sent = call!(send(
        HANDLERS_SOCKET.load(SeqCst),
        c"!".as_ptr(),
        1,
        MSG_DONTWAIT
    ));
    HANDLERS_BYTES.fetch_add(sent.count().unwrap_or(0), SeqCst);
    // SAFETY: as above.
    unsafe { *__errno_location() = errno };
}

fn a_handler_uses_the_socket_that_waits(net: Net) {
    let _handler = Handler::new(SIGUSR1, SA_RESTART, send_a_byte as _);
    let (ours, peer) = net.connection();
    HANDLERS_SOCKET.store(ours.fd, SeqCst);
    let answer =
        |blocked: Blocked| see!(blocked.signal(SIGUSR1), peer.read(9), peer.write(b"answer"));
    see!(while_blocked(|| ours.read(9), answer));
}

fn handlers_send_amid_sends(net: Net) {
    let _handler = Handler::new(SIGUSR1, SA_RESTART, send_a_byte as _);
    let (ours, peer) = net.connection();
    HANDLERS_SOCKET.store(ours.fd, SeqCst);
    HANDLERS_BYTES.store(0, SeqCst);
    let (sender, done, mut sent) = (Blocked::this_thread(), AtomicBool::new(false), 0);
    let received = std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut received = Vec::new();
            loop {
                if !done.load(SeqCst) {
                    sender.signal(SIGUSR1);
                }
                match peer.read(4096).bytes {
                    bytes if bytes.is_empty() => return received,
                    bytes => received.extend(bytes),
                }
            }
        });
        while HANDLERS_BYTES.load(SeqCst) < 300 {
            sent += ours.write(b"-").must() as usize;
        }
        done.store(true, SeqCst);
        ours.shutdown(SHUT_WR).must();
        reader.join().expect("a panic ends the process")
    });
    let count = |wanted| received.iter().filter(|&&byte| byte == wanted).count();
    see!(
        count(b'-') == sent,
        count(b'!') == HANDLERS_BYTES.load(SeqCst)
    );
}

/// Socket calls are safe in a handler, so they must not wait for the allocator's lock.
fn handlers_connect_amid_malloc(net: Net) {
    static PEER: OnceLock<Address> = OnceLock::new();
    extern "C" fn visit(_: c_int) {
        let ours = Socket::new(Family::V4);
        ours.connect(*PEER.wait()).must();
        ours.write(&[0; 9000]).must();
        ours.poll_for(POLLIN, -1);
    }
    let _handler = Handler::new(SIGUSR1, SA_RESTART, visit as _);
    let listener = net.peer_listener();
    PEER.get_or_init(|| listener.local().into());
    let (allocator, done) = (Blocked::this_thread(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let visit = |_| {
                allocator.signal(SIGUSR1);
                listener
                    .accept_as_peer()
                    .recv(9000, MSG_WAITALL)
                    .bytes
                    .len()
            };
            see!((0..40).map(visit).sum::<usize>());
            done.store(true, SeqCst);
        });
        while !done.load(SeqCst) {
            std::hint::black_box([2000, 70_000].map(Vec::<u8>::with_capacity));
        }
    });
}

fn a_process_signal_is_left_for_the_program(net: Net) {
    let (ours, peer) = net.connection();
    // Were another thread open to it, it would end the process.
    mask(SIG_BLOCK, SIGTERM);
    call!(kill(std::process::id(), SIGTERM)).must();
    see!(peer.write(b"x"), ours.read(9), ours.poll_for(POLLIN, 20));
    let (wanted, now) = (set_of(&[SIGTERM]), millis(0));
    see!(call!(sigtimedwait(&raw const wanted, NULL, &raw const now)));
    mask(SIG_UNBLOCK, SIGTERM);
}
