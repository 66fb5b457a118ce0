//! The TCP sockets that the kernel connects, listens on and accepts from by itself. They are counted,
//! and with `WARMWIRE_REQUIRE=all` refused.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use rustix::io::{Errno, Result};

use super::{descriptors, own_process};
use crate::descriptors::{ENTRIES, Entry, Origin, Reason, totals};
use crate::engine::{Open, Process};
use crate::sys::settings::{self, settings};
use crate::sys::{heap, kernel};

/// `tcpi_state` of a socket that neither connects nor listens.
const TCP_CLOSE: u8 = 7;

/// Whether the kernel says that `fd` is a TCP socket that neither connects nor listens.
pub fn is_unused(fd: RawFd) -> bool {
    let mut state = [0];
    is_tcp(fd)
        && kernel::get_option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, &mut state).is_ok()
        && state == [TCP_CLOSE]
}

pub(super) fn is_tcp(fd: RawFd) -> bool {
    let option = |name| kernel::get_int_option(fd, libc::SOL_SOCKET, name);
    option(libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP)
        && option(libc::SO_TYPE) == Ok(libc::SOCK_STREAM)
}

/// Comes before the real `connect` of an unused socket that the library does not follow.
pub fn before_connect(fd: RawFd, peer: SocketAddr) -> Result<()> {
    let (reason, ip) = (reason_for(fd), peer.ip().to_canonical());
    let is_local = || {
        let engine = Process::current().and_then(Process::engine);
        ip.is_loopback() || ip.is_unspecified() || engine.is_some_and(|it| it.is_local(ip))
    };
    if settings().require_all && !is_permitted(reason) && !is_local() {
        return Err(refuse(format_args!("connect to {peer}"), reason));
    }
    totals::left_to_kernel(if ip.is_loopback() {
        Reason::Local
    } else {
        reason
    });
    Ok(())
}

/// With `WARMWIRE_REQUIRE=all`: undoes a socket's first `listen` if its clients would stay on the kernel.
pub fn check_listener(fd: RawFd) -> Result<()> {
    let obstacle = |open: &Open| match open {
        Open::Socket(socket) => socket.listener_obstacle(),
        _ => None,
    };
    let reason = match ENTRIES.is_claimed(fd) {
        true => own_process().and_then(|process| obstacle(&process.table.hold(fd)?)),
        false => Some(reason_for(fd)),
    };
    // The kernel only makes these clients' handshakes.
    let passing = [
        Reason::FirewallHandshake,
        Reason::Balanced,
        Reason::UnknownHolder,
        Reason::UnknownSibling,
    ];
    let is_lasting = |&reason: &Reason| !passing.contains(&reason) && !is_permitted(reason);
    let Some(reason) = reason.filter(is_lasting) else {
        return Ok(());
    };
    let bound = SocketAddr::try_from(rustix::net::getsockname(kernel::borrow(fd))?)?;
    if bound.ip().to_canonical().is_loopback() {
        return Ok(());
    }
    // Linux takes this to mean that a listener is to stop.
    let stop = |held: super::Held| held.socket.shutdown(std::net::Shutdown::Read);
    let _ = super::with_socket(fd, stop);
    let _ = rustix::net::shutdown(kernel::borrow(fd), rustix::net::Shutdown::Read);
    Err(refuse(format_args!("listen on {bound}"), reason))
}

/// Comes after the real `accept` has given `fd`.
pub fn note_accepted(listener: RawFd, fd: RawFd) {
    if let (Entry::Kernel(reason), Some(process)) = (ENTRIES.get(listener), own_process()) {
        process.table.note_foreign(fd, Some(reason));
        return totals::left_to_kernel(reason);
    }
    descriptors::note_new(fd);
    if Origin::of(listener) == Origin::Unknown {
        match is_tcp(listener) {
            true => Origin::UsedTcp.record(listener),
            false => Origin::NotTcp.record(listener),
        }
    }
    if Origin::of(listener) != Origin::NotTcp {
        totals::left_to_kernel(reason_for(listener));
    }
}

/// Why the kernel carries a TCP socket that is not ours.
fn reason_for(fd: RawFd) -> Reason {
    let is_open = (Process::current().and_then(Process::engine)).map(|engine| engine.is_open());
    match (ENTRIES.get(fd), is_open, totals::why_ended()) {
        (Entry::Kernel(reason), ..) | (_, None | Some(false), Some(reason)) => reason,
        (_, Some(false), None) => Reason::NoOffload,
        _ if heap::is_short() => Reason::Memory,
        _ => Reason::Unseen,
    }
}

/// No card could carry the first, and the operator has asked for the second.
fn is_permitted(reason: Reason) -> bool {
    [Reason::Local, Reason::Rule].contains(&reason)
}

/// Gives the error with which a firewall refuses a `connect`.
fn refuse(call: std::fmt::Arguments, reason: Reason) -> Errno {
    settings::start_log();
    tracing::error!("cannot {call} without the kernel, and WARMWIRE_REQUIRE is all: {reason}");
    totals::refused(reason);
    Errno::PERM
}
