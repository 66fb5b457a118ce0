//! Sockets that reach the process by `exec` or `SCM_RIGHTS`.

use std::os::fd::RawFd;

use rustix::fs::{Dir, Mode, OFlags};

use super::{hold, own_process};
use crate::descriptors::{Description, ENTRIES, Entries, Entry, Reason};
use crate::engine::{Open, Process};
use crate::sys::{cancel, kernel};
use crate::transport::{Arrival, Delivery};

/// The numbers to try where `/proc` is missing. Listeners are passed on low ones.
const WITHOUT_PROC: RawFd = 256;

/// Adopts the listeners that the program starts with.
pub fn inherited() {
    if let Some(process) = Process::get() {
        (open_numbers().into_iter()).for_each(|fd| adopt(process, fd, || Arrival::Inherited));
    }
}

/// Adopts `fd`, which has just come over `channel`, if it is a listener or a lent connection.
/// After a peek, the same socket will come again under another number.
pub fn received(fd: RawFd, channel: RawFd, is_peek: bool) {
    let peer = || kernel::peer_process(channel);
    if let Some(process) = Process::get().and(own_process()) {
        let mut transports = process.transports.into_iter();
        if let Some(socket) = transports.find_map(|it| it.adopt_connection(fd, channel)) {
            let open = Open::Socket(socket);
            process.table.install(&open);
            let objection = Entries::objection(fd).or(is_peek.then_some(Reason::Passed));
            objection.map(|reason| open.hand_off(process, reason));
            return;
        }
        cancel::shielded(|| adopt(process, fd, || Arrival::Message { peer: peer() }));
    }
}

/// Before `fd` is sent over `channel`.
pub fn before_sending(fd: RawFd, channel: RawFd) {
    if let Ok((process, open)) = hold(fd) {
        let socket = open.socket(process).zip(kernel::identity(channel));
        if socket.is_some_and(|(socket, (_, inode))| socket.lend(inode)) {
            return;
        }
        let peer = kernel::peer_process(channel);
        open.deliver(process, Delivery::Message { peer });
    }
}

fn open_numbers() -> Vec<RawFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match rustix::fs::open(c"/proc/self/fd", flags, Mode::empty()).and_then(Dir::new) {
        Ok(entries) => (entries.map_while(Result::ok))
            .filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
            .collect(),
        Err(_) => (0..WITHOUT_PROC).collect(),
    }
}

fn adopt(process: &'static Process, fd: RawFd, arrival: impl FnOnce() -> Arrival) {
    let Some(transport) = (process.transports.into_iter()).find(|it| it.can_adopt(fd)) else {
        return;
    };
    if Entries::objection(fd) == Some(Reason::Limit) || process.warm().is_none() {
        return;
    }
    if let Some(known @ Open::Socket(socket)) = &find_copy(process, fd) {
        let _ = process.table.duplicate(known, |_| Ok(fd));
        return socket.note_arrival(arrival());
    }
    (process.engine().into_iter()).for_each(|engine| engine.before_listen());
    match transport.adopt(fd, arrival()) {
        Ok(socket) => process.table.install(&Open::Socket(socket)),
        Err(reason) => {
            process.table.note_foreign(fd, Some(reason));
            reason.log(format_args!("socket {fd}"));
        }
    }
}

/// The same listener, if the process has it under another number.
fn find_copy(process: &Process, fd: RawFd) -> Option<Open> {
    let identity = kernel::identity(fd);
    let candidates = ENTRIES.iter().filter(|(_, entry)| *entry == Entry::Open);
    (candidates.filter_map(|(other, _)| process.table.hold(other))).find(|open| {
        matches!(open, Open::Socket(socket) if socket.is_listener())
            && open.file().with_fd(|fd| Ok(kernel::identity(fd))) == Ok(identity)
    })
}
