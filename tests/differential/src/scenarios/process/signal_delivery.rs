//! Signals that find their thread inside a socket call change no mask and keep their order.

use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::thread;

use crate::probe::epoll::collect;
use crate::probe::prelude::*;
use crate::probe::racing::rounds;
use crate::probe::signal::{Handler, mask, set_of};
use crate::probe::waiting::Blocked;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(handlers_that_use_sockets_leave_the_mask_alone).alone(),
    scenario!(a_wait_with_its_own_mask_keeps_real_time_signals_in_order).once(),
    scenario!(a_blocked_call_keeps_real_time_signals_in_order).once(),
    scenario!(a_busy_thread_keeps_real_time_signals_in_order).once(),
];

static HANDLERS_SOCKET: AtomicI32 = AtomicI32::new(-1);
static TIMERS: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(std::ptr::null_mut()) }; 2];
static TICKS_LEFT: AtomicUsize = AtomicUsize::new(0);

/// The kernel's own word: bit 0 is signal 1.
fn blocked_signals() -> u64 {
    let mut bits = 0_u64;
    unseen!(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &raw mut bits, 8).must();
    bits
}

fn set_period(timer: &AtomicPtr<c_void>, tv_nsec: i64) {
    let period = timespec { tv_sec: 0, tv_nsec };
    let setting = itimerspec {
        it_interval: period,
        it_value: period,
    };
    call!(timer_settime(
        timer.load(SeqCst),
        0,
        &raw const setting,
        NULL
    ))
    .must();
}

extern "C" fn receive_on_tick(_: c_int) {
    // SAFETY: the location is this thread's own.
    let errno = unsafe { *__errno_location() };
    let (before, mut byte) = (blocked_signals(), 0_u8);
    let outcome = call!(recv(
        HANDLERS_SOCKET.load(SeqCst),
        &raw mut byte,
        1,
        MSG_DONTWAIT
    ));
    assert!(outcome.is(EAGAIN), "a handler's recv gave {outcome:?}");
    assert_eq!(blocked_signals(), before, "the mask inside a handler");
    // On a slow machine the handlers leave the thread no time, so it is they that stop the timers.
    if TICKS_LEFT.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) == Ok(1) {
        TIMERS.iter().for_each(|timer| set_period(timer, 0));
    }
    // SAFETY: as above.
    unsafe { *__errno_location() = errno };
}

fn handlers_that_use_sockets_leave_the_mask_alone(net: Net) {
    let ((ours, _peer), (other, _other_peer)) = (net.connection(), net.connection());
    HANDLERS_SOCKET.store(other.fd, SeqCst);
    TICKS_LEFT.store(1000 * rounds(), SeqCst);
    mask(SIG_BLOCK, SIGHUP);
    let before = blocked_signals();
    let signals = [SIGUSR1, SIGUSR2];
    let _handlers = signals.map(|signal| Handler::new(signal, SA_RESTART, receive_on_tick as _));
    for (signal, timer) in signals.into_iter().zip(&TIMERS) {
        let mut event = sigevent::zeroed();
        (event.sigev_notify, event.sigev_signo) = (SIGEV_SIGNAL, signal);
        call!(timer_create(
            CLOCK_MONOTONIC,
            &raw mut event,
            timer.as_ptr()
        ))
        .must();
    }
    // The periods differ, so that the signals meet at every distance from each other.
    set_period(&TIMERS[0], 50_021);
    set_period(&TIMERS[1], 53_338);
    let mut byte = 0_u8;
    let (fd, to) = (ours.fd, (&raw mut byte).cast());
    while TICKS_LEFT.load(SeqCst) > 0 {
        let mut calls = 0;
        // A bare loop, so that even unoptimised the thread is mostly inside the call.
        // SAFETY: the buffer is one live byte.
        while calls < 2000 && unsafe { recv(fd, to, 1, MSG_DONTWAIT) } < 0 {
            calls += 1;
        }
        assert_eq!(calls, 2000, "a recv succeeded");
        assert_eq!(blocked_signals(), before, "the thread's mask");
    }
    see!(blocked_signals() == before);
}

static HANDLED: AtomicUsize = AtomicUsize::new(0);

/// Signals are queued with the values 0, 1, 2 and so on.
extern "C" fn expect_next(_: c_int, info: &siginfo_t, _: *const c_void) {
    // SAFETY: the signal was queued with a value.
    let value = unsafe { info.si_value() }.sival_ptr as usize;
    assert_eq!(
        value,
        HANDLED.fetch_add(1, SeqCst),
        "a signal's value, and its turn"
    );
}

fn check_order() -> Handler {
    HANDLED.store(0, SeqCst);
    Handler::new(SIGRTMIN(), SA_SIGINFO | SA_RESTART, expect_next as _)
}

fn queue(target: Blocked, values: std::ops::Range<usize>) {
    for value in values {
        let value = sigval {
            sival_ptr: value as _,
        };
        // SAFETY: the thread is alive, and the value is not used as a pointer.
        let error = unsafe { pthread_sigqueue(target.thread, SIGRTMIN(), value) };
        assert_eq!(error, 0, "pthread_sigqueue");
    }
}

fn queue_in_bursts(target: Blocked) {
    const BURST: usize = 8;
    for end in (1..=rounds()).map(|burst| burst * BURST) {
        queue(target, end - BURST..end);
        until("every signal is handled", || HANDLED.load(SeqCst) == end);
    }
}

fn a_wait_with_its_own_mask_keeps_real_time_signals_in_order(net: Net) {
    let (ours, _peer) = net.connection();
    let (set, none) = (Epoll::watching(&ours, EPOLLIN), set_of(&[]));
    let (fd, none) = (ours.fd, &raw const none);
    let by_ppoll = || {
        let mut entry = pollfd {
            fd,
            events: POLLIN,
            revents: 0,
        };
        see!(call!(ppoll(&raw mut entry, 1, NULL, none)));
    };
    let by_pselect = || {
        let mut read = [1_u64 << fd];
        see!(call!(pselect(
            fd + 1,
            read.as_mut_ptr(),
            NULL,
            NULL,
            NULL,
            none
        )));
    };
    let by_epoll = || see!(collect(|to| call!(epoll_pwait(set.fd, to, 64, -1, none))));
    for wait in [&by_ppoll as &dyn Fn(), &by_pselect, &by_epoll] {
        let _handler = check_order();
        mask(SIG_BLOCK, SIGRTMIN());
        queue(Blocked::this_thread(), 0..4);
        wait();
        see!(HANDLED.load(SeqCst));
        mask(SIG_UNBLOCK, SIGRTMIN());
        see!(HANDLED.load(SeqCst));
    }
}

fn a_blocked_call_keeps_real_time_signals_in_order(net: Net) {
    let (_handler, (ours, peer)) = (check_order(), net.connection());
    let interrupt = |blocked| (queue_in_bursts(blocked), peer.write(b"x"));
    see!(
        while_blocked(|| ours.read(9), interrupt),
        HANDLED.load(SeqCst)
    );
}

fn a_busy_thread_keeps_real_time_signals_in_order(net: Net) {
    let (_handler, (ours, _peer)) = (check_order(), net.connection());
    let (busy, mut byte) = (Blocked::this_thread(), 0_u8);
    let sender = thread::spawn(move || queue_in_bursts(busy));
    while !sender.is_finished() {
        call!(recv(ours.fd, &raw mut byte, 1, MSG_DONTWAIT));
    }
    see!(HANDLED.load(SeqCst));
}
