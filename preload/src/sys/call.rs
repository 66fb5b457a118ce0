//! The way into the library and out again.
//!
//! Our code runs on a stack of its own, since the caller's may be small. Signal handlers, `SIGPIPE`
//! and cancellation all happen on the way out, where no lock is held and no destructor is pending:
//! a handler may call us again, or `longjmp` away.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use branches::{likely, unlikely};
use rustix::io::Errno;

use super::outcome::{Attempt, Outcome, Restart, Stop};
use super::thread::{self, Thread};
use super::{arch, cancel, kernel};

/// Runs `body` for a hook. Gives libc's return value with `errno` set, or `None` for the real call.
#[inline(always)]
pub fn call(body: impl FnMut() -> Outcome<usize>) -> Option<isize> {
    serve::<false>(body)
}

/// Like [`call`], for a function that is a cancellation point.
#[inline(always)]
pub fn cancellable(body: impl FnMut() -> Outcome<usize>) -> Option<isize> {
    serve::<true>(body)
}

/// Runs the fast path of a call that is a cancellation point, which never runs in a `vfork` child.
/// Gives libc's return value with `errno` set, or else what `slowly` makes of the call.
///
/// # Safety
/// The arguments must be what `path` expects, and it must not unwind.
#[inline(always)]
pub unsafe fn fast<A, R: From<isize>>(
    path: arch::Callee<A, Attempt>,
    arguments: &mut A,
    slowly: impl FnOnce(&A) -> R,
) -> R {
    let Some(thread) = thread::known().filter(|it| likely(!it.presence.is_inside())) else {
        return slowly(arguments);
    };
    cancel::test();
    let saved = thread.errno().get();
    thread.enter();
    let top = thread.known_stack.load(Relaxed);
    let attempt = match unlikely(top == 0) {
        true => Attempt::DECLINED,
        // SAFETY: as in `run`; the rest is the caller's promise.
        false => unsafe { arch::call_on_stack(arguments, path, top) },
    };
    thread.errno().set(saved);
    thread.presence.leave();
    if attempt.0 >= 0 && !thread.deferred.is_pending() {
        return attempt.0.into();
    }
    finish_fast(thread, attempt).map_or_else(|| slowly(arguments), R::from)
}

#[cold]
#[inline(never)]
fn finish_fast(thread: &Thread, attempt: Attempt) -> Option<isize> {
    // To a declined call, this is a signal that came just before it.
    thread.deferred.deliver();
    Some(attempt.result()?.map_or_else(
        |error| {
            thread.errno().set(error.raw_os_error());
            -1
        },
        |count| count as isize,
    ))
}

/// Keeps a fast path from unwinding. A panic becomes `EIO`.
#[inline(always)]
pub fn caught(path: impl FnOnce() -> Attempt) -> Attempt {
    catch_unwind(AssertUnwindSafe(path)).unwrap_or(Attempt::failed(Errno::IO))
}

/// Makes a real call whose failure is not the program's.
pub fn keeping_errno<T>(real: impl FnOnce() -> T) -> T {
    let errno = thread::current().errno();
    let saved = errno.get();
    let result = real();
    errno.set(saved);
    result
}

/// Runs `body` beside a real call, leaving `errno` alone. Does nothing if already inside.
pub fn aside<T>(body: impl FnOnce() -> T) -> Option<T> {
    let thread = outside()?;
    let result = enclose(thread, || Ok(cancel::shielded(body)));
    thread.deferred.deliver();
    result.ok()
}

/// Comes inside, until [`resume`], to make a real call that signal handlers must not interrupt.
pub fn suspend<T>(body: impl FnOnce() -> T) -> Option<T> {
    let thread = outside()?;
    let saved = thread.errno().get();
    thread.enter();
    let result = run(thread, || Ok(cancel::shielded(body))).ok();
    thread.errno().set(saved);
    if result.is_none() {
        resume(|| ());
    }
    result
}

/// Runs `body` and goes outside again, after a [`suspend`] that gave a result.
pub fn resume(body: impl FnOnce()) {
    let saved = thread::current().errno().get();
    let _ = run(thread::current(), || {
        cancel::shielded(body);
        Ok(())
    });
    // In a forked child, `body` has given the thread another record.
    let thread = thread::current();
    thread.errno().set(saved);
    thread.presence.leave();
    thread.deferred.deliver();
}

#[inline(always)]
fn outside() -> Option<&'static Thread> {
    Some(thread::current()).filter(|thread| !thread.presence.is_inside())
}

#[inline(always)]
fn serve<const CANCELLABLE: bool>(mut body: impl FnMut() -> Outcome<usize>) -> Option<isize> {
    loop {
        let thread = outside()?;
        if CANCELLABLE {
            cancel::test();
        }
        let stop = match enclose(thread, &mut body) {
            Ok(value) => {
                thread.deferred.deliver();
                return Some(value as isize);
            }
            Err(stop) => stop,
        };
        let restarts = !thread.deferred.is_pending()
            || stop == Stop::Interrupted(Restart::Always)
            || (stop == Stop::Interrupted(Restart::IfAsked) && thread.deferred.restarts());
        thread.deferred.deliver();
        let error = match stop {
            Stop::Kernel => return None,
            Stop::Error(error) => error,
            Stop::BrokenPipe => {
                kernel::signal_thread(kernel::thread_id(), libc::SIGPIPE);
                Errno::PIPE
            }
            Stop::Interrupted(_) if restarts => continue,
            Stop::Interrupted(_) => {
                cancel::test();
                Errno::INTR
            }
        };
        thread.errno().set(error.raw_os_error());
        return Some(-1);
    }
}

#[inline(always)]
fn enclose<T>(thread: &Thread, body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let errno = thread.errno();
    let saved = errno.get();
    thread.enter();
    let outcome = run(thread, body);
    errno.set(saved);
    thread.presence.leave();
    outcome
}

/// Runs `body` on our stack. It turns a panic into `EIO`.
#[inline(always)]
fn run<T>(thread: &Thread, body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let caught = || catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Stop::Error(Errno::IO)));
    match thread.known_stack.load(Relaxed) {
        0 => run_from_unknown_stack(thread, caught),
        // SAFETY: the stack is this thread's, which uses it only while inside, and only here.
        top => unsafe { arch::on_stack(top, caught) },
    }
}

/// The caller may be a handler on the alternate signal stack. Once we had left that stack, the
/// kernel would start the next handler at its top, over the caller's frames. So it is switched off.
#[cold]
#[inline(never)]
fn run_from_unknown_stack<T>(thread: &Thread, body: impl FnOnce() -> T) -> T {
    if thread.stack == 0 {
        return stay(body);
    }
    let mut alternate = kernel::signal_stack(None);
    if alternate.ss_flags & libc::SS_ONSTACK == 0 {
        if !thread.is_in_vfork() {
            thread.known_stack.store(thread.stack, Relaxed);
        }
        // SAFETY: as in `run`.
        return unsafe { arch::on_stack(thread.stack, body) };
    }
    let mut mask = kernel::block_signals();
    let guarded = || {
        alternate.ss_flags = libc::SS_DISABLE;
        kernel::signal_stack(Some(&alternate));
        kernel::set_signal_mask(mask);
        let result = body();
        mask = kernel::block_signals();
        alternate.ss_flags = 0;
        kernel::signal_stack(Some(&alternate));
        result
    };
    // SAFETY: as in `run`.
    let result = unsafe { arch::on_stack(thread.stack, guarded) };
    kernel::set_signal_mask(mask);
    result
}

/// Runs `body` on the caller's stack. Inlined, its frame would be part of every caller's.
#[inline(never)]
fn stay<T>(body: impl FnOnce() -> T) -> T {
    body()
}
