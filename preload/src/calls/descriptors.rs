//! Closing, duplicating and controlling descriptors.

use std::ffi::c_int;
use std::ops::RangeInclusive;
use std::os::fd::{IntoRawFd, RawFd};

use rustix::fs::OFlags;
use rustix::io::{Errno, FdFlags, Result};
use rustix::process::{Resource, getrlimit};
use warmwire_ring::descriptor as own;

use super::{hold, own_process};
use crate::descriptors::{Description, ENTRIES, Entries, Entry, Reason};
use crate::engine::{Open, Process};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::pause::Paused;
use crate::sys::{kernel, thread};

const PLAIN_FLAGS: OFlags = OFlags::NONBLOCK.union(OFlags::RDWR);

/// Makes the kernel carry whatever `fd` is. False if a connection could not be handed off.
pub fn hand_off(fd: RawFd, reason: Reason) -> bool {
    hold(fd).map_or(true, |(process, open)| open.hand_off(process, reason))
}

/// For a number that the kernel has just given out: whatever had it was closed without libc.
pub fn note_new(fd: RawFd) {
    if let Some(process) = own_process() {
        process.table.note_foreign(fd, None);
    }
}

/// A child that is being spawned may already have a copy of `fd`, which must go on working.
fn keep_for_spawn(process: &Process, fd: RawFd) {
    if thread::is_any_spawning() && ENTRIES.is_claimed(fd) && kernel::is_inheritable(fd) {
        (process.table).inspect(fd, |open| open.hand_off(process, Reason::Exec));
    }
}

pub fn close(fd: RawFd) -> Outcome<usize> {
    // A `vfork` child closes only its own copy.
    let process = own_process().ok_or(Stop::Kernel)?;
    keep_for_spawn(process, fd);
    let closed = (process.table).close(fd, |open| open.before_last_close(process));
    Ok(closed.ok_or(Stop::Kernel)??)
}

/// Does our part of closing every descriptor in `range`.
pub fn close_all(range: RangeInclusive<u32>) {
    for (fd, _) in ENTRIES
        .iter()
        .filter(|(fd, _)| range.contains(&(*fd as u32)))
    {
        let _ = close(fd);
    }
}

/// Before libc closes `fd` by itself, as `fclose` does.
pub fn before_close_by_libc(fd: RawFd) {
    hand_off(fd, Reason::Stdio);
    if let Some(process) = own_process() {
        detach(process, fd);
    }
}

/// Forgets a number that the caller is about to close or replace.
fn detach(process: &Process, fd: RawFd) {
    (process.table).detach(fd, |open| open.before_last_close(process));
}

/// `dup`, or `F_DUPFD` if there is a `lowest` number.
pub fn duplicate(fd: RawFd, lowest: Option<c_int>, close_on_exec: bool) -> Outcome<usize> {
    let make = |fd| match lowest {
        Some(lowest) => kernel::duplicate_from(fd, lowest, close_on_exec),
        None => kernel::duplicate(kernel::borrow(fd), false).map(IntoRawFd::into_raw_fd),
    };
    let Ok((process, open)) = hold(fd) else {
        let (process, new) = (own_process().ok_or(Stop::Kernel)?, make(fd)?);
        process.table.note_foreign(new, kernel_reason(fd));
        return Ok(new as usize);
    };
    if !close_on_exec && thread::is_any_spawning() {
        open.hand_off(process, Reason::Exec);
    }
    let new = process.table.duplicate(&open, make)?;
    if let Some(reason) = Entries::objection(new) {
        open.hand_off(process, reason);
    }
    Ok(new as usize)
}

fn kernel_reason(fd: RawFd) -> Option<Reason> {
    match ENTRIES.get(fd) {
        Entry::Kernel(reason) => Some(reason),
        _ => None,
    }
}

/// `dup2` and `dup3`, for two different numbers.
pub fn duplicate_onto(old: RawFd, new: RawFd, close_on_exec: bool) -> Outcome<usize> {
    let limit = getrlimit(Resource::Nofile).current;
    if limit.is_some_and(|limit| u64::from(new as u32) >= limit) {
        return Err(Stop::Kernel);
    }
    let source = ENTRIES.is_claimed(old).then(|| hold(old).ok()).flatten();
    let source = source.map(|(_, open)| open);
    if thread::is_vfork_child() || (source.is_none() && !kernel::is_open(old)) {
        return Err(Stop::Kernel);
    }
    // A thread that warms the process uses low numbers for a moment.
    if let Some(process) = Process::current().filter(|process| process.may_be_warming()) {
        process.finish_warming();
    }
    // One of our threads may be using that number, or be about to take it.
    let paused = (own::is_near_kept(new) && !ENTRIES.is_known(new)).then(thread::pause_others);
    // A listener that rejoins its group after the move may open a descriptor, and get the same number.
    while let Some(paused) = paused.as_ref().filter(|_| own::is_kept(new)) {
        move_own_descriptor(new, paused)?;
    }
    let process = Process::current().ok_or(Stop::Kernel)?;
    keep_for_spawn(process, new);
    if source.is_none() && !ENTRIES.is_claimed(new) && paused.is_none() {
        // The real call may block, as it closes the kernel's file.
        detach(process, new);
        process.table.note_foreign(new, kernel_reason(old));
        return Err(Stop::Kernel);
    }
    let replace = |was_ours: bool| {
        let Some(source) = &source else {
            return kernel::duplicate_onto(old, new, close_on_exec);
        };
        let is_inherited = !close_on_exec && thread::is_any_spawning();
        // Stdio, or a call that has already passed our hook, would find the placeholder there.
        let is_in_use = !was_ours && kernel::is_open(new);
        let reason = (Entries::objection(new))
            .or(is_inherited.then_some(Reason::Exec))
            .or(is_in_use.then_some(Reason::Replaced));
        reason.map(|reason| source.hand_off(process, reason));
        (source.file()).with_fd(|fd| kernel::duplicate_onto(fd, new, close_on_exec))
    };
    let on_last = |open: &Open| open.before_last_close(process);
    Ok((process.table).replace(new, source.as_ref(), replace, on_last)?)
}

/// Our part of `dup2` once the library has stepped aside, and no thread of ours is left.
pub fn vacate(fd: RawFd) -> Result<()> {
    let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::BUSY);
    own::vacate(fd).map(drop).map_err(errno)
}

/// Frees a number for the program. No thread may be using our descriptor, or asleep on it, meanwhile.
#[cold]
fn move_own_descriptor(fd: RawFd, paused: &Paused) -> Result<()> {
    thread::recall_sleepers(paused);
    let mut outcome = Ok(());
    if let Some(process) = Process::current() {
        process.while_moving(fd, &mut || outcome = vacate(fd));
    }
    outcome
}

/// Makes `fd` survive an exec.
pub fn make_inheritable(fd: RawFd) -> Outcome<usize> {
    own_process().ok_or(Stop::Kernel)?;
    if thread::is_any_spawning() {
        hand_off(fd, Reason::Exec);
    }
    rustix::io::fcntl_setfd(kernel::borrow(fd), FdFlags::empty())?;
    Ok(0)
}

/// Changes the file status flags by the program's own call, `change`. `new` are all the flags that
/// it sets, if the caller knows them.
pub fn change_flags(
    fd: RawFd,
    new: Option<OFlags>,
    change: impl FnOnce(RawFd) -> Result<usize>,
) -> Outcome<usize> {
    let (process, open) = hold(fd)?;
    // An ancestor that carried it would not know of the change.
    let (file, socket) = (open.file(), open.socket(process));
    let (result, flags) = file.with_fd(|fd| {
        let result = change(fd)?;
        // The kernel may ignore any other flag.
        let plain = new.filter(|&new| PLAIN_FLAGS.contains(new));
        let flags = plain.map_or_else(|| rustix::fs::fcntl_getfl(kernel::borrow(fd)), Ok)?;
        file.set_nonblocking(flags.contains(OFlags::NONBLOCK));
        Ok((result, flags))
    })?;
    if let Some(socket) = socket {
        if !PLAIN_FLAGS.contains(flags) {
            socket.note_altered();
        }
        socket.note_flags_changed();
    }
    if flags.bits() & libc::O_ASYNC as u32 != 0 {
        open.hand_off(process, Reason::Call);
    }
    Ok(result)
}
