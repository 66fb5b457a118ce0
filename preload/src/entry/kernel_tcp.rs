//! What goes with the real `socket`, `connect`, `listen` and `accept`.
//!
//! Once the library has stepped aside, these only count, which needs no system call. The exception is
//! a call that `WARMWIRE_REQUIRE=all` may refuse.

use std::ffi::c_int;
use std::net::SocketAddr;

use rustix::io::Result;

use super::opening::made;
use super::{fail, is_claimed, startup};
use crate::calls::{connection, kernel_tcp, same_host};
use crate::descriptors::{ENTRIES, Origin, totals};
use crate::engine;
use crate::sys::call::aside;
use crate::sys::settings::settings;

/// Takes note of the result of `socket`, whoever made it.
pub(super) fn note_socket(fd: c_int, domain: c_int, kind: c_int, protocol: c_int) {
    let is_stream = kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM;
    match connection::is_internet(domain) && is_stream && matches!(protocol, 0 | libc::IPPROTO_TCP)
    {
        true => Origin::NewTcp.record(fd),
        false => Origin::NotTcp.record(fd),
    }
}

fn requires_all() -> bool {
    startup::is_done() && settings().require_all
}

/// Whether `fd` is a TCP socket that has neither connected nor listened. Where a call may fail for
/// that, the kernel is asked.
fn is_unused(fd: c_int) -> bool {
    match requires_all() && engine::is_active() {
        true => aside(|| kernel_tcp::is_unused(fd)) == Some(true),
        false => Origin::of(fd) == Origin::NewTcp,
    }
}

/// Gives the result of a `connect` that is refused, or `None` for the real call.
pub(super) fn before_connect(
    fd: c_int,
    peer: impl FnOnce() -> Option<SocketAddr>,
) -> Option<isize> {
    if is_claimed(fd) {
        // The library follows it for a take-over, and has counted it.
        Origin::UsedTcp.record(fd);
        return None;
    }
    if !startup::is_done() || !is_unused(fd) {
        return None;
    }
    let peer = peer()?;
    if !engine::is_active() && (!requires_all() || peer.ip().to_canonical().is_loopback()) {
        count_after_the_end();
    } else if let Some(failure) = refusal(|| kernel_tcp::before_connect(fd, peer)) {
        return Some(failure);
    }
    Origin::UsedTcp.record(fd);
    None
}

/// Runs `listen`, which is ours or the real one, and gives its result unless it is refused.
pub(super) fn around_listen(fd: c_int, listen: impl FnOnce() -> isize) -> isize {
    let is_checked = requires_all() && is_unused(fd);
    let result = listen();
    let check = || refusal(|| kernel_tcp::check_listener(fd));
    let result = (result == 0 && is_checked)
        .then(check)
        .flatten()
        .unwrap_or(result);
    if result == 0 && Origin::of(fd) == Origin::NewTcp {
        Origin::UsedTcp.record(fd);
    }
    result
}

/// Takes note of the real `accept`'s result, and gives it back.
pub(super) fn accepted(
    listener: c_int,
    fd: c_int,
    flags: c_int,
    peer: impl FnOnce() -> Option<SocketAddr>,
) -> isize {
    let origin = Origin::of(listener);
    if fd < 0 || (origin == Origin::NotTcp && !ENTRIES.is_known(listener)) {
        made(fd);
    } else if startup::is_done()
        && engine::is_active()
        && aside(|| same_host::after_accept(listener, fd, flags, peer())) == Some(true)
    {
        Origin::UsedTcp.record(fd);
    } else if engine::is_active() && (ENTRIES.is_used() || totals::descriptor().is_some()) {
        aside(|| kernel_tcp::note_accepted(listener, fd));
    } else if origin != Origin::Unknown {
        count_after_the_end();
    }
    fd as isize
}

fn refusal(check: impl FnOnce() -> Result<()>) -> Option<isize> {
    fail(aside(check)?.err()?.raw_os_error())
}

fn count_after_the_end() {
    if let Some(reason) = totals::why_ended() {
        totals::left_to_kernel(reason);
    }
}
