//! A connection that other processes hold too, after a `fork`.

use std::sync::atomic::Ordering::Relaxed;

use super::{Stage, TcpSocket};
use crate::descriptors::{Entry, Reason, Reuse};
use crate::sys::sync::Arc;
use crate::tcp::Tcp;
use crate::tcp::attributes::Attributes;
use crate::tcp::take_over::Candidate;

/// Counts the child in. True if the socket is a candidate. The lanes count for their own connections.
pub fn before_fork(socket: &TcpSocket) -> bool {
    let Ok(Stage::OnKernel(mut on_kernel)) = socket.stage() else {
        return false;
    };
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
    let (old, needs_rule_check) = match socket.file.entry() {
        Entry::Connected(shortcut) => {
            // SAFETY: the caller's promise.
            let state = unsafe { socket.tcp.lane(shortcut.lane())?.as_inherited() };
            (&state.connections[shortcut.key()].attributes, false)
        }
        _ => (slot.as_ref()).map(|it| (&it.attributes, it.needs_rule_check))?,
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
    candidate.needs_rule_check = needs_rule_check;
    let heir = TcpSocket::new(tcp, file);
    *heir.candidate.lock() = Some(candidate);
    heir.is_inherited.store(true, Relaxed);
    Some(heir)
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
