//! Sending and receiving on a connection.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut, Read};
use std::os::fd::RawFd;
use std::time::Duration;

use branches::{likely, unlikely};
use libc::{
    MSG_DONTWAIT, MSG_EOR, MSG_ERRQUEUE, MSG_FASTOPEN, MSG_MORE, MSG_NOSIGNAL, MSG_OOB,
    MSG_ZEROCOPY,
};
use rustix::io::{Errno, ReadWriteFlags, Result as IoResult, preadv2};
use warmwire_stack::{ConnectionId, Failure, IoError, ReadMode, Readiness, Stack};

use super::{Carried, Connected, TcpSocket};
use crate::descriptors::{Entry, Reason};
use crate::lane::{Port, Reader};
use crate::readiness::SourceSet;
use crate::sys::outcome::{Attempt, Outcome, Stop};
use crate::sys::{Instant, kernel};
use crate::tcp::lane::{Connection, Locked, State};
use crate::transport::{Blocked, Receiving, Sending};

/// What the fast path of a send leaves to the general one.
const UNUSUAL: c_int = MSG_OOB | MSG_FASTOPEN | MSG_EOR | MSG_ZEROCOPY;

pub fn errno(failure: Failure) -> Errno {
    Errno::from_raw_os_error(failure.errno())
}

pub fn stop(error: IoError) -> Stop {
    Stop::Error(errno_of(error))
}

fn errno_of(error: IoError) -> Errno {
    match error {
        IoError::WouldBlock => Errno::AGAIN,
        IoError::Failed(failure) => errno(failure),
        IoError::NotConnected => Errno::NOTCONN,
    }
}

/// Has the connection's next event wake the calling thread.
pub(super) fn block(connected: &mut Connected, timeout: Option<Duration>) -> Blocked {
    connected.connection().waiters.add_current();
    Blocked {
        sources: SourceSet::of(connected.locked.lane.index),
        timeout,
        ..Blocked::default()
    }
}

fn block_sender(connected: &mut Connected) -> Blocked {
    let timeout = connected.attributes().options().send_timeout;
    block(connected, timeout)
}

fn block_receiver(connected: &mut Connected) -> Blocked {
    let timeout = connected.attributes().options().receive_timeout;
    block(connected, timeout)
}

/// `MSG_MORE` must not hold back the writes before it.
#[inline(always)]
fn before_write(state: &mut State, port: &mut Port, more: bool) {
    if more {
        port.commit_batch(state);
    }
}

/// The fast path: everything fits in the send buffer.
#[inline(always)]
pub fn try_send(locked: &mut Locked, key: u32, buffers: &[IoSlice], flags: c_int) -> Attempt {
    if let [buffer] = buffers {
        return try_send_one(locked, key, buffer, flags);
    }
    locked.poll_unless_fresh();
    let (state, port) = locked.parts();
    try_queue(state, port, key, buffers, flags)
}

#[inline(always)]
pub fn try_send_one(locked: &mut Locked, key: u32, buffer: &[u8], flags: c_int) -> Attempt {
    locked.poll_unless_fresh();
    let is_shared = locked.is_shared();
    let (state, port) = locked.parts();
    if likely(flags & (UNUSUAL | MSG_MORE) == 0)
        && let Some(frame) = state.frame_message(port, key, buffer)
    {
        match is_shared {
            true => port.send_unlocked(frame),
            false => port.ring.commit_and_flush(frame),
        }
        return Attempt::moved(buffer.len());
    }
    try_queue(state, port, key, &[IoSlice::new(buffer)], flags)
}

#[inline(never)]
fn try_queue(
    state: &mut State,
    port: &mut Port,
    key: u32,
    buffers: &[IoSlice],
    flags: c_int,
) -> Attempt {
    let (id, more) = (state.connections[key].fast_send_id, flags & MSG_MORE != 0);
    before_write(state, port, more);
    match buffers {
        _ if flags & UNUSUAL != 0 => Attempt::DECLINED,
        [buffer] if state.stack.send_whole(id, buffer, more) => Attempt::moved(buffer.len()),
        _ => try_send_part(state, port, key, buffers, more),
    }
}

/// A non-blocking call is over with whatever it could send.
#[inline(never)]
fn try_send_part(
    state: &mut State,
    port: &mut Port,
    key: u32,
    buffers: &[IoSlice],
    more: bool,
) -> Attempt {
    let connection = &state.connections[key];
    let (stack, id) = (&mut state.stack, connection.id);
    if connection.fast_send_id != id
        && let [buffer] = buffers
        && stack.send_whole(id, buffer, more)
    {
        state.stamp_write(port, key, None);
        return Attempt::moved(buffer.len());
    }
    if !connection.attributes.file.is_nonblocking() || stack.has_failure(id) {
        return Attempt::DECLINED;
    }
    // Without a failure to take, a send that is refused changes nothing.
    match stack.send(port.now, id, buffers, more) {
        Ok(0) => Attempt::moved(0),
        Ok(count) => {
            state.stamp_write(port, key, None);
            Attempt::moved(count)
        }
        Err(IoError::WouldBlock) => Attempt::failed(Errno::AGAIN),
        Err(_) => Attempt::DECLINED,
    }
}

/// The fast path: bytes wait, or the call is not to wait for them.
#[inline(always)]
pub fn try_receive(
    locked: &mut Locked,
    key: u32,
    buffers: &mut [IoSliceMut],
    flags: c_int,
) -> Attempt {
    if let [buffer] = buffers {
        return try_receive_one(locked, key, buffer, flags);
    }
    if !is_plain_receive(&locked.connections[key], flags) {
        return Attempt::DECLINED;
    }
    locked.poll();
    try_dequeue(locked.parts(), key, buffers, flags)
}

#[inline(always)]
pub fn try_receive_one(locked: &mut Locked, key: u32, buffer: &mut [u8], flags: c_int) -> Attempt {
    let connection = &locked.connections[key];
    if unlikely(!is_plain_receive(connection, flags)) {
        return Attempt::DECLINED;
    }
    let (id, is_watched) = (connection.id, !connection.attributes.watches.is_unused());
    let enough = Some(buffer.len());
    let Some((count, has_more)) = locked.poll_and_read(reader(id, buffer), enough) else {
        return try_dequeue(locked.parts(), key, &mut [IoSliceMut::new(buffer)], flags);
    };
    if is_watched {
        let (state, port) = locked.parts();
        state.note_read_directly(port, key);
    }
    match unlikely(has_more) {
        true => Attempt::moved(count + read_more(locked.parts(), id, &mut buffer[count..])),
        false => Attempt::moved(count),
    }
}

#[inline(always)]
fn is_plain_receive(connection: &Connection, flags: c_int) -> bool {
    let options = connection.attributes.options.as_ref();
    flags & !(MSG_DONTWAIT | MSG_NOSIGNAL) == 0
        && options.is_none_or(|options| options.stack.receive_low_water <= 1)
}

#[inline(always)]
fn reader(id: ConnectionId, buffer: &mut [u8]) -> impl Reader<State> {
    #[inline(always)]
    move |state: &mut State, now, frame: (&[u8], &mut bool)| {
        state.stack.read_frame(now, id, frame, buffer)
    }
}

/// A call that has bytes to report leaves an error to the next one.
#[inline(never)]
fn read_more(
    (State { stack, .. }, port): (&mut State, &mut Port),
    id: ConnectionId,
    rest: &mut [u8],
) -> usize {
    match stack.queued(id).unread {
        0 => 0,
        _ => (stack.receive(
            port.now,
            id,
            &mut [IoSliceMut::new(rest)],
            ReadMode::Consume,
        ))
        .unwrap_or(0),
    }
}

/// One turn of a waiting reader's spin.
#[inline(always)]
pub fn spin(socket: &TcpSocket, buffer: &mut [u8], has_slept: bool) -> Option<(Instant, usize)> {
    let entry @ Entry::Connected(to) = socket.file.entry() else {
        return None;
    };
    let lane = (socket.tcp.lane(to.lane())).filter(|lane| !lane.is_contended())?;
    let (now, count) = lane.with_lock_only(|locked| {
        let id = (socket.file.entry() == entry).then(|| locked.connections[to.key()].id)?;
        let mut count = locked.spin_and_read(reader(id, buffer), has_slept);
        let (state, port) = locked.parts();
        if let Some(count) = &mut count {
            state.note_read_directly(port, to.key());
            if has_slept {
                *count += read_more((state, port), id, &mut buffer[*count..]);
            }
        }
        Some((port.now, count.unwrap_or(0)))
    })?;
    if count == 0 {
        lane.postpone_tick(now);
    }
    Some((now, count))
}

#[inline(never)]
fn try_dequeue(
    (state, port): (&mut State, &mut Port),
    key: u32,
    buffers: &mut [IoSliceMut],
    flags: c_int,
) -> Attempt {
    let connection = &state.connections[key];
    let may_wait = || flags & MSG_DONTWAIT == 0 && !connection.attributes.file.is_nonblocking();
    match (state.stack).receive(port.now, connection.id, buffers, ReadMode::Consume) {
        Ok(count @ 1..) => Attempt::moved(count),
        Ok(0) => Attempt::DECLINED,
        Err(IoError::WouldBlock) if may_wait() => Attempt::DECLINED,
        Err(error) => Attempt::failed(errno_of(error)),
    }
}

pub fn send(socket: &TcpSocket, request: &mut Sending) -> Outcome<Option<Blocked>> {
    if request.flags & (MSG_OOB | MSG_FASTOPEN) != 0 {
        return socket.leave_for_call(Reason::Call);
    }
    // Only the kernel has an error queue for the completion.
    if request.flags & MSG_ZEROCOPY != 0 && socket.stage()?.attributes().options().zero_copy {
        return socket.leave_for_call(Reason::Call.naming("MSG_ZEROCOPY"));
    }
    let mut connected = match socket.carried()? {
        Carried::OnLane(connected) => connected,
        Carried::OnKernel(on_kernel) => return on_kernel.send(request),
    };
    let (id, more) = (connected.id, request.flags & MSG_MORE != 0);
    let (key, before) = (connected.key, request.sent);
    let may_wait = request.flags & MSG_DONTWAIT == 0 && !socket.file.is_nonblocking();
    let (state, port) = connected.locked.parts();
    before_write(state, port, more);
    // A call that has bytes to report leaves the error to the next one.
    while request.sent == 0 || !state.stack.has_failure(id) {
        match state.stack.send(port.now, id, request.buffers, more) {
            Ok(count) if request.advance(count) => {
                if request.flags & MSG_EOR != 0 && count > 0 {
                    state.stack.end_record(id);
                }
                break;
            }
            Ok(1..) => {}
            Ok(0) | Err(IoError::WouldBlock) => {
                if !may_wait && request.sent > before {
                    state.stamp_write(port, key, request.points);
                }
                return Ok(Some(block_sender(&mut connected)));
            }
            Err(error) => return Err(stop(error)),
        }
    }
    if request.sent > before {
        state.stamp_write(port, key, request.points);
    }
    Ok(None)
}

pub fn receive(socket: &TcpSocket, request: &mut Receiving) -> Outcome<Option<Blocked>> {
    let mut connected = match socket.carried()? {
        Carried::OnLane(connected) => connected,
        Carried::OnKernel(on_kernel) => return on_kernel.receive(request),
    };
    if request.flags & MSG_ERRQUEUE != 0 {
        let report = connected.locked.take_sent_stamp(connected.key);
        let packet = report.ok_or(Errno::AGAIN)?.stamp.packet;
        request.received = (&packet[..]).read_vectored(request.buffers).unwrap_or(0);
        return Ok(None);
    }
    if request.flags & MSG_OOB != 0 {
        drop(connected);
        return socket.leave_for_call(Reason::Urgent);
    }
    request.low_water = connected.attributes().options().stack.receive_low_water;
    let is_over = receive_some(&mut connected, request)?;
    Ok((!is_over).then(|| block_receiver(&mut connected)))
}

/// True when the call is over.
fn receive_some(connected: &mut Connected, request: &mut Receiving) -> Outcome<bool> {
    let (state, port) = connected.locked.parts();
    let (stack, id) = (&mut state.stack, connected.id);
    let has_ended = |stack: &mut Stack| {
        (stack.readiness(id)).intersects(Readiness::READ_CLOSED | Readiness::ERROR)
    };
    // A call that has bytes to report leaves the error to the next one.
    if (request.received > 0 || request.len == 0)
        && stack.queued(id).unread == 0
        && (request.len > 0 || !stack.has_failure(id))
    {
        return Ok(has_ended(stack));
    }
    let mode = match request.peeks() {
        true => ReadMode::Peek,
        false => ReadMode::Consume,
    };
    let stamping = state.connections[connected.key].stamping.as_deref_mut();
    let before = stamping.and_then(|it| Some((it, stack.progress(id)?)));
    let outcome = match request.discards() {
        true => stack.discard(port.now, id, request.room(), mode),
        false => stack.receive(port.now, id, request.buffers, mode),
    };
    if let (Some((stamping, before)), Ok(count @ 1..)) = (before, outcome) {
        stamping.note_read(before, count);
    }
    match outcome {
        Ok(count) => Ok(count == 0 || request.advance(count) || has_ended(stack)),
        Err(IoError::WouldBlock) => Ok(false),
        Err(error) => Err(stop(error)),
    }
}

/// Reads a part of a file straight into the send buffer, if all of it fits and is in the page cache.
pub(super) fn send_cached(mut connected: Connected, file: RawFd, start: u64, len: usize) -> bool {
    let id = connected.connection().fast_send_id;
    // The lane is locked, so the read must not wait for a disk.
    let read = |room: &mut [IoSliceMut]| match preadv2(
        kernel::borrow(file),
        room,
        start,
        ReadWriteFlags::NOWAIT,
    ) {
        Ok(count) if count == len => Ok(count),
        _ => Err(()),
    };
    matches!(connected.locked.stack.send_from(id, len, read), Some(Ok(_)))
}

pub(super) fn send_from(
    mut connected: Connected,
    buffer: &mut [u8],
    more: bool,
    source: &mut dyn FnMut(&mut [u8]) -> IoResult<usize>,
) -> Outcome<Result<usize, Blocked>> {
    let (state, port) = connected.locked.parts();
    before_write(state, port, true);
    let (stack, id) = (&mut state.stack, connected.id);
    match stack.send(port.now, id, &[], true) {
        Ok(_) | Err(IoError::WouldBlock) => {}
        Err(error) => return Err(stop(error)),
    }
    let len = buffer.len().min(stack.send_room(id));
    if len == 0 {
        return match stack.readiness(id).contains(Readiness::WRITABLE) {
            // The stack is out of memory.
            true => Err(Errno::OPNOTSUPP.into()),
            false => Ok(Err(block_sender(&mut connected))),
        };
    }
    let len = source(&mut buffer[..len])?;
    let sent = stack.send(port.now, id, &[IoSlice::new(&buffer[..len])], more);
    if matches!(sent, Ok(1..)) {
        state.stamp_write(port, connected.key, None);
    }
    Ok(Ok(sent.map_err(stop)?))
}

pub(super) fn receive_into(
    mut connected: Connected,
    buffer: &mut [u8],
    sink: &mut dyn FnMut(&[u8]) -> IoResult<usize>,
) -> Outcome<Result<usize, Blocked>> {
    let (state, port) = connected.locked.parts();
    let (stack, id) = (&mut state.stack, connected.id);
    match stack.receive(port.now, id, &mut [IoSliceMut::new(buffer)], ReadMode::Peek) {
        Ok(0) => Ok(Ok(0)),
        Ok(count) => {
            let taken = stack.discard(port.now, id, sink(&buffer[..count])?, ReadMode::Consume);
            Ok(Ok(taken.map_err(stop)?))
        }
        Err(IoError::WouldBlock) => Ok(Err(block_receiver(&mut connected))),
        Err(error) => Err(stop(error)),
    }
}
