//! A connection that other processes hold too, after a `fork` or by `SCM_RIGHTS`.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::OFlags;
use rustix::net::{AddressFamily, sockopt};
use warmwire_stack::Congestion;

use super::{Stage, TcpSocket};
use crate::descriptors::{Entry, File, Reason, Reuse};
use crate::sys::kernel;
use crate::sys::sync::Arc;
use crate::tcp::Tcp;
use crate::tcp::attributes::Attributes;
use crate::tcp::take_over::Candidate;
use crate::tcp::take_over::loan::{self, Loan};

/// Counts the child in. True if the socket is a candidate. The lanes count for their own connections.
pub fn before_fork(socket: &TcpSocket) -> bool {
    let Ok(Stage::OnKernel(mut on_kernel)) = socket.stage() else {
        return false;
    };
    if on_kernel.get().is_lent {
        on_kernel.leave(Some(Reason::Passed));
        return false;
    }
    let is_counted = (socket.tcp.candidates).add_heir(&mut on_kernel.get().attributes);
    if !is_counted {
        on_kernel.leave(Some(Reason::Memory));
    }
    is_counted
}

/// The connection as a forked child has it: a candidate, once its parent has handed it off.
///
/// # Safety
/// The caller must be that child, and have one thread.
pub unsafe fn inherit(socket: &TcpSocket, tcp: &'static Tcp) -> Option<Arc<TcpSocket>> {
    let slot = socket.candidate();
    let (old, needs_rule_check, loan) = match socket.file.entry() {
        Entry::Connected(shortcut) => {
            // SAFETY: the caller's promise.
            let state = unsafe { socket.tcp.lane(shortcut.lane())?.as_inherited() };
            (&state.connections[shortcut.key()].attributes, false, None)
        }
        _ => (slot.as_ref()).map(|it| (&it.attributes, it.needs_rule_check, it.loan))?,
    };
    let (file, has_watches) = (
        Arc::new(socket.file.inherit()),
        old.watches.iter().next().is_some(),
    );
    let attributes = Attributes {
        options: old.options.clone(),
        holders: (old.holders.as_ref()).map(|holders| Box::new(holders.inherit(has_watches))),
        ..Attributes::new(Arc::clone(&file), old.v6, Reuse::Never)
    };
    let mut candidate = Candidate::new(attributes, Reason::Fork);
    (candidate.needs_rule_check, candidate.loan) = (needs_rule_check, loan);
    let heir = TcpSocket::new(tcp, file);
    *heir.candidate.lock() = Some(candidate);
    heir.is_inherited.store(true, Relaxed);
    Some(heir)
}

/// See [`Socket::lend`](crate::transport::Socket::lend).
pub fn lend(socket: &TcpSocket, channel: u64) -> bool {
    if !matches!(socket.stage(), Ok(Stage::Connected(_) | Stage::OnKernel(_))) {
        return false;
    }
    socket.leave(Reason::Lent);
    let Ok(Stage::OnKernel(mut on_kernel)) = socket.stage() else {
        return false;
    };
    let candidate = on_kernel.get();
    let options = candidate.attributes.options();
    // The receiver needs the first two before it reads the options back, and cannot read the others.
    let is_plain = (options.receive_timeout, options.send_timeout) == (None, None)
        && options.stack.max_segment.is_none()
        && options.extra(false).window_clamp.is_none()
        && options.stack.congestion == Congestion::default();
    let is_lent = is_plain
        && candidate.can_be_served()
        && candidate.loan.is_none()
        && !candidate.needs_rule_check
        && socket.tcp.candidates.is_alone(&candidate.attributes)
        && socket.file.with_fd(|fd| Ok(loan::lend(fd, channel))) == Ok(true);
    candidate.is_lent = is_lent;
    is_lent
}

/// The receiver's side of [`lend`]. The caller must install the socket.
pub fn borrow(tcp: &'static Tcp, fd: RawFd, channel: RawFd) -> Option<Arc<TcpSocket>> {
    let loan = Loan::take(fd, channel)?;
    let v6 = sockopt::socket_domain(kernel::borrow(fd)) == Ok(AddressFamily::INET6);
    let file = Arc::new(File::new(fd, false, tcp.placeholders.forks()));
    read_flags(&file);
    let attributes = Attributes::new(Arc::clone(&file), v6, Reuse::Never);
    let mut candidate = Candidate::new(attributes, Reason::Lent);
    candidate.loan = Some(loan);
    let socket = TcpSocket::new(tcp, file);
    *socket.candidate.lock() = Some(candidate);
    Some(socket)
}

pub fn read_flags(file: &File) {
    if let Ok(flags) = file.with_fd(|fd| rustix::fs::fcntl_getfl(kernel::borrow(fd))) {
        file.set_nonblocking(flags.contains(OFlags::NONBLOCK));
    }
}

/// Tells the other holders of a change to the socket's options, flags or epoll watches.
#[inline]
pub fn note_change(socket: &TcpSocket) {
    let has_forked = socket.file.born != socket.tcp.placeholders.forks();
    if (has_forked || socket.is_inherited.load(Relaxed))
        && let Ok(mut stage) = socket.stage()
        && let Some(holders) = &mut stage.attributes().holders
    {
        holders.note_change();
    }
}
