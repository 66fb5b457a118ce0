//! `socket`, `connect`, `listen` and `accept`.
//!
//! The first two are never inlined, so that the linker can place them by name.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};

use rustix::io::{Errno, FdFlags};
use rustix::net::SocketFlags;

use super::blocking::{self, Operation};
use super::{Held, descriptors, own_process, same_host, with_socket};
use crate::descriptors::{Description, Entries, Entry, Reason, totals};
use crate::engine::{Open, Process};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::sync::Arc;
use crate::sys::{cancel, heap, kernel, thread};
use crate::transport::{Accepted, Blocked, NewSocket, Socket, Transport, accept_from_kernel};

const FLAGS: c_int = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;

/// Whether any transport might serve it. This is all that other sockets pay.
pub fn is_internet(domain: c_int) -> bool {
    matches!(domain, libc::AF_INET | libc::AF_INET6)
}

#[inline(never)]
pub fn socket(domain: c_int, kind: c_int, protocol: c_int) -> Outcome<usize> {
    let process = Process::get().and(own_process()).ok_or(Stop::Kernel)?;
    let serves = |it: &&dyn Transport| it.serves(domain, kind & !FLAGS, protocol);
    let mut transport = process
        .transports
        .into_iter()
        .find(serves)
        .ok_or(Stop::Kernel)?;
    if kind & !FLAGS == libc::SOCK_DGRAM {
        // One query is not worth warming for. A busy socket sees to that.
        if process.is_forbidden() {
            return Err(Stop::Kernel);
        }
    } else if process.warm().is_none() {
        let local = Some(process.local as &dyn Transport).filter(serves);
        transport = local
            .filter(|_| process.follows_same_host() && process.local.admits())
            .ok_or(Stop::Kernel)?;
    }
    if heap::is_short() {
        return Err(Stop::Kernel);
    }
    let flags = SocketFlags::from_bits_retain((kind & FLAGS) as u32);
    let made_with = for_now(flags);
    Ok(install(
        process,
        transport.open(domain, made_with)?,
        made_with,
        flags,
    ) as usize)
}

/// During a spawn, a new socket must not be inheritable until it has been handed off.
fn for_now(flags: SocketFlags) -> SocketFlags {
    match thread::is_any_spawning() {
        true => flags | SocketFlags::CLOEXEC,
        false => flags,
    }
}

/// Gives the program a new socket that was made with the flags that [`for_now`] gave.
fn install(
    process: &Process,
    socket: Arc<dyn Socket>,
    made_with: SocketFlags,
    flags: SocketFlags,
) -> RawFd {
    let open = Open::Socket(socket);
    let fd = open.file().fd_to_poll();
    process.table.install(&open);
    if let Some(reason) = Entries::objection(fd) {
        open.hand_off(process, reason);
    }
    if made_with != flags {
        open.hand_off(process, Reason::Exec);
        let _ = rustix::io::fcntl_setfd(kernel::borrow(fd), FdFlags::empty());
    }
    fd
}

pub fn listen(fd: RawFd, backlog: c_int) -> Outcome<()> {
    with_socket(fd, |held| {
        cancel::shielded(|| {
            (held.process.engine().into_iter()).for_each(|engine| engine.before_listen());
            held.socket.listen(backlog)
        })
    })
}

/// `peer` is `None` if it is not a whole internet address. `has_begun` is set once the handshake
/// is under way.
#[inline(never)]
pub fn connect(fd: RawFd, peer: Option<SocketAddr>, has_begun: &mut bool) -> Outcome<()> {
    (peer.into_iter()).for_each(|peer| same_host::before_connect(fd, peer));
    with_socket(fd, |held| {
        let is_first = held.socket.connect(peer)?;
        *has_begun |= is_first;
        if is_first {
            totals::offloaded();
        }
        if is_first && held.socket.file().is_nonblocking() {
            return Err(Errno::INPROGRESS.into());
        }
        match blocking::run(held, &mut Handshake, true, true)? {
            true => Ok(()),
            false if is_first => Err(Errno::INPROGRESS.into()),
            false => Err(Errno::ALREADY.into()),
        }
    })
}

struct Handshake;

impl Operation for Handshake {
    const EVENTS: i16 = libc::POLLOUT;

    fn on_socket(&mut self, held: Held, _: bool) -> Outcome<Option<Blocked>> {
        held.socket.finish_connect()
    }

    fn on_kernel(&mut self, held: Held) -> Outcome<bool> {
        Ok(held.socket.file().with_fd(|fd| {
            if !kernel::is_ready(fd, libc::POLLOUT) {
                return Ok(false);
            }
            rustix::net::sockopt::socket_error(kernel::borrow(fd))?.map(|()| true)
        })?)
    }
}

/// Gives the new descriptor, once `deliver` has taken the peer's address.
pub fn accept(
    fd: RawFd,
    flags: c_int,
    deliver: impl FnOnce(SocketAddr) -> Result<(), Errno>,
) -> Outcome<usize> {
    if flags & !FLAGS != 0 {
        return Err(Stop::Kernel);
    }
    let (accepted, peer) = with_socket(fd, |held| {
        if held.socket.is_listener() {
            // A forked child may be using the listener for the first time.
            held.process.warm();
        }
        let mut accepting = Accepting {
            flags: SocketFlags::from_bits_retain(flags as u32),
            result: None,
        };
        blocking::run(held, &mut accepting, true, false)?;
        Ok(accepting.result.ok_or(Errno::AGAIN)?)
    })?;
    deliver(peer).inspect_err(|_| {
        if descriptors::close(accepted) == Err(Stop::Kernel) {
            let _ = kernel::close(accepted);
        }
    })?;
    Ok(accepted as usize)
}

struct Accepting {
    flags: SocketFlags,
    result: Option<(RawFd, SocketAddr)>,
}

impl Accepting {
    fn finish(
        &mut self,
        process: &'static Process,
        Accepted { socket, peer }: Accepted,
        made_with: SocketFlags,
    ) {
        let fd = match socket {
            NewSocket::Offloaded(socket) => {
                totals::offloaded();
                install(process, socket, made_with, self.flags)
            }
            NewSocket::Candidate(socket, reason) => {
                let fd = install(process, socket, made_with, self.flags);
                if !same_host::after_install(process, fd, peer) {
                    totals::left_to_kernel(reason);
                    reason.log(format_args!("socket {fd}"));
                }
                fd
            }
            NewSocket::Kernel(socket, _)
                if made_with == self.flags
                    && same_host::adopt(process, socket.as_raw_fd(), peer, self.flags) =>
            {
                socket.into_raw_fd()
            }
            NewSocket::Kernel(socket, reason) => {
                let is_local = peer.ip().to_canonical().is_loopback();
                let reason = if is_local { Reason::Local } else { reason };
                totals::left_to_kernel(reason);
                if made_with != self.flags {
                    let _ = rustix::io::fcntl_setfd(&socket, FdFlags::empty());
                }
                let fd = socket.into_raw_fd();
                process.table.note_foreign(fd, Some(reason));
                reason.log(format_args!("socket {fd}"));
                fd
            }
        };
        self.result = Some((fd, peer));
    }
}

impl Operation for Accepting {
    const EVENTS: i16 = libc::POLLIN;

    fn on_socket(&mut self, held: Held, thorough: bool) -> Outcome<Option<Blocked>> {
        let flags = for_now(self.flags);
        let outcome = held.socket.accept(flags, thorough)?;
        Ok((outcome.map(|accepted| self.finish(held.process, accepted, flags))).err())
    }

    fn on_kernel(&mut self, held: Held) -> Outcome<bool> {
        let file = held.socket.file();
        if !file.with_fd(|fd| Ok(kernel::is_ready(fd, libc::POLLIN)))? {
            return Ok(false);
        }
        let (socket, peer) = match accept_from_kernel(file, self.flags) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            outcome => outcome?,
        };
        let reason = match file.entry() {
            Entry::Kernel(reason) => reason,
            _ => Reason::KernelAccepted,
        };
        let socket = NewSocket::Kernel(socket, reason);
        self.finish(held.process, Accepted { socket, peer }, self.flags);
        Ok(true)
    }
}

/// `warmwire_v1_warm_peer`.
pub fn warm_peer(peer: SocketAddr) -> Outcome<usize> {
    let process = Process::get().filter(|process| process.warm().is_some());
    let transports = process.iter().flat_map(|process| process.transports);
    match transports.filter(|it| it.warm_peer(peer).is_ok()).count() {
        0 => Err(Errno::OPNOTSUPP.into()),
        _ => Ok(0),
    }
}

/// `warmwire_v1_is_offloaded`.
pub fn is_offloaded(fd: RawFd) -> bool {
    let is_offloaded = |open: &Open| open.own_socket().is_some_and(Socket::is_offloaded);
    own_process().and_then(|process| process.table.inspect(fd, is_offloaded)) == Some(true)
}
