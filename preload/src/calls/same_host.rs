//! Gives the `local` transport each connection whose peer turns out to be on this host.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use rustix::net::SocketFlags;

use super::{kernel_tcp, own_process};
use crate::descriptors::{Description, ENTRIES, Entries, File, Reason, totals};
use crate::engine::{Open, Process};
use crate::readiness::Watches;
use crate::sys::kernel;
use crate::sys::sync::Arc;
use crate::transport::Socket;

fn is_followed(process: &Process, peer: SocketAddr) -> bool {
    process.follows_same_host() && process.local.policy.is_own(peer.ip())
}

/// Comes before `connect`. A socket is made before anyone knows which transport it needs.
#[inline]
pub(super) fn before_connect(fd: RawFd, peer: SocketAddr) {
    match own_process().filter(|process| process.engine().is_some()) {
        Some(process) if is_followed(process, peer) => {
            let make = |file, watches| process.local.adopt_unconnected(file, watches);
            if process.local.admits() {
                convert(process, fd, peer, make);
            }
        }
        Some(process) => process.local.note_remote_peer(),
        None => {}
    }
}

/// For a connection that another transport has accepted from the kernel, and installed.
pub(super) fn after_install(process: &'static Process, fd: RawFd, peer: SocketAddr) -> bool {
    is_followed(process, peer)
        && convert(process, fd, peer, |file, _| {
            process.local.adopt_accepted(file)
        })
}

fn convert(
    process: &Process,
    fd: RawFd,
    peer: SocketAddr,
    make: impl FnOnce(File, Watches) -> Arc<dyn Socket>,
) -> bool {
    process.table.convert(fd, |open| {
        let watches = open.own_socket()?.release(peer)?;
        Some(Open::Socket(make(open.file().inherit(), watches)))
    })
}

/// For a TCP connection that the kernel has accepted with these flags. False if the caller has yet to
/// record it.
pub(super) fn adopt(
    process: &'static Process,
    fd: RawFd,
    peer: SocketAddr,
    flags: SocketFlags,
) -> bool {
    let is_followed = is_followed(process, peer) && Entries::objection(fd).is_none();
    if is_followed && !process.local.admits() {
        totals::left_to_kernel(Reason::Local);
        process.table.note_foreign(fd, Some(Reason::Local));
    } else if is_followed {
        let file = File::new(fd, flags.contains(SocketFlags::NONBLOCK), u64::MAX);
        (process.table).install(&Open::Socket(process.local.adopt_accepted(file)));
    } else if !process.local.policy.is_own(peer.ip()) {
        process.local.note_remote_peer();
    }
    is_followed
}

/// Comes after the real `accept` has given `fd`. False as for [`adopt`].
pub fn after_accept(listener: RawFd, fd: RawFd, flags: i32, peer: Option<SocketAddr>) -> bool {
    let process = Process::get().and(own_process());
    let Some(process) = process.filter(|it| it.local.policy.is_on()) else {
        return false;
    };
    let ask = || {
        rustix::net::getpeername(kernel::borrow(fd))
            .ok()??
            .try_into()
            .ok()
    };
    let flags = SocketFlags::from_bits_retain(flags as u32);
    peer.or_else(ask).is_some_and(|peer| {
        (ENTRIES.is_known(listener) || kernel_tcp::is_tcp(fd)) && adopt(process, fd, peer, flags)
    })
}
