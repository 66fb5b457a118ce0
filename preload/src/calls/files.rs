//! `sendfile` and `splice`. All but a file's cached pages go by way of a buffer of ours.
//!
//! We cannot hold the file as we hold the socket: closing a copy of it would drop the program's
//! record locks. So a call that may have waited checks that the number still has the same file.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, RawFd};

use libc::{POLLIN, POLLOUT, pollfd};
use rustix::fs::{FileType, OFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags, preadv2, pwritev2};

use super::blocking::{self, Operation};
use super::transfer::raise_sigpipe;
use super::{Held, with_socket};
use crate::descriptors::{ENTRIES, Reason};
use crate::readiness::{self, Condition, KernelFds, SourceSet, Timeout};
use crate::sys::kernel::{self, borrow};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::thread;
use crate::transport::Blocked;

const CHUNK: usize = 128 << 10;
/// The least that is read at once, so that a full socket still gets a send to block in.
const LEAST_CHUNK: usize = 4096;
/// The kernel's cap on one transfer.
const MOST_BYTES: usize = 0x7fff_f000;
/// For `preadv2`: the descriptor's own position.
const CURRENT: u64 = u64::MAX;

/// One of the program's files.
#[derive(Clone, Copy)]
struct Other {
    fd: RawFd,
    kind: FileType,
    identity: (u64, u64),
}

impl Other {
    fn at(fd: RawFd) -> Result<Self, Errno> {
        let status = rustix::fs::fstat(borrow(fd))?;
        Ok(Self {
            fd,
            kind: FileType::from_raw_mode(status.st_mode),
            identity: (status.st_dev, status.st_ino),
        })
    }

    fn check(self) -> Result<(), Errno> {
        (kernel::identity(self.fd) == Some(self.identity))
            .then_some(())
            .ok_or(Errno::BADF)
    }
}

/// For combinations that only the kernel can judge.
fn leave_to_kernel(from: RawFd, to: RawFd) -> Outcome<usize> {
    for fd in [from, to] {
        // A socket that is not connected has a placeholder which gives the right error.
        let _ = with_socket(fd, |Held { socket, .. }| {
            Ok(socket.is_unconnected() || socket.is_listener() || socket.hand_off(Reason::Call))
        });
    }
    Err(Stop::Kernel)
}

pub fn sendfile(
    socket: RawFd,
    fd: RawFd,
    mut offset: Option<&mut i64>,
    count: usize,
) -> Outcome<usize> {
    // Only a file that can be sent has a part in the page cache.
    let send_cached = |start: i64| {
        let start = u64::try_from(start)
            .ok()
            .filter(|_| (1..=CHUNK).contains(&count));
        let send =
            |start| with_socket(socket, |held| Ok(held.socket.send_cached(fd, start, count)));
        start.map(send) == Some(Ok(true))
    };
    if let Some(offset) = offset.as_deref_mut().filter(|offset| send_cached(**offset)) {
        *offset += count as i64;
        return Ok(count);
    }
    let file = Other::at(fd)?;
    match file.kind {
        FileType::RegularFile | FileType::BlockDevice => {}
        // It is refused before the socket is looked at.
        FileType::Fifo => return Err(Stop::Kernel),
        _ => return leave_to_kernel(fd, socket),
    }
    let start = match &offset {
        Some(offset) => u64::try_from(**offset).map_err(|_| Errno::INVAL)?,
        None => rustix::fs::tell(borrow(fd))?,
    };
    let count = (isize::try_from(count).map_err(|_| Errno::INVAL)? as usize).min(MOST_BYTES);
    let (sent, is_same_file) = with_socket(socket, |held| send_range(held, file, start, count))?;
    let end = start + sent as u64;
    match offset {
        Some(offset) => *offset = end as i64,
        None if is_same_file => _ = rustix::fs::seek(borrow(fd), SeekFrom::Start(end))?,
        None => {}
    }
    Ok(sent)
}

/// Gives the bytes sent, and whether the file still has its number.
fn send_range(held: Held, file: Other, start: u64, count: usize) -> Outcome<(usize, bool)> {
    if let Some(outcome) = held.socket.send_file(file.fd, start, count) {
        held.process.serve_same_host();
        return Ok((outcome?, true));
    }
    // A short call with an offset has had its try.
    let (mut buffer, mut sent, mut is_cached) = (Vec::new(), 0, count > CHUNK);
    let may_wait = !held.socket.file().is_nonblocking();
    loop {
        let room = match held.socket.send_room() {
            Err(Stop::Kernel) if sent > 0 => CHUNK,
            outcome => outcome?,
        };
        let len = (count - sent).min(CHUNK).min(room.max(LEAST_CHUNK));
        let at = start + sent as u64;
        is_cached = is_cached && held.socket.send_cached(file.fd, at, len);
        let step = match is_cached {
            true => Ok((len, len)),
            false => send_copy(held, (file.fd, at, len), &mut buffer, sent > 0),
        };
        let (read, taken) = match step {
            Err(stop) if sent == 0 => return Err(stop),
            step => step.unwrap_or_default(),
        };
        sent += taken;
        let is_over = read == 0 || taken < read || sent == count;
        thread::current().allow_pause();
        let may_have_waited = may_wait && (read > room || room == usize::MAX || sent > taken);
        let is_same_file = (is_over && !may_have_waited) || file.check().is_ok();
        if is_over || !is_same_file {
            return Ok((sent, is_same_file));
        }
    }
}

/// Gives how many bytes were read, and how many of them sent.
fn send_copy(
    held: Held,
    (file, start, len): (RawFd, u64, usize),
    buffer: &mut Vec<u8>,
    has_begun: bool,
) -> Outcome<(usize, usize)> {
    buffer.reserve(len);
    match rustix::io::pread(borrow(file), &mut buffer.spare_capacity_mut()[..len], start)? {
        ([], _) => Ok((0, 0)),
        (read, _) => Ok((
            read.len(),
            held.send_part(&mut [IoSlice::new(read)], 0, has_begun)?,
        )),
    }
}

pub fn splice(from: RawFd, to: RawFd, has_offsets: bool, len: usize, flags: u32) -> Outcome<usize> {
    let into_pipe = ENTRIES.is_claimed(from);
    let (socket, pipe) = if into_pipe { (from, to) } else { (to, from) };
    // The placeholder gives the right error, or zero.
    let pipe = Other::at(pipe).ok().filter(|it| it.kind == FileType::Fifo);
    let Some(pipe) = pipe.filter(|_| !has_offsets && len > 0 && flags & !0xf == 0) else {
        return Err(Stop::Kernel);
    };
    let pipe_waits = flags & libc::SPLICE_F_NONBLOCK == 0
        && !rustix::fs::fcntl_getfl(borrow(pipe.fd))?.contains(OFlags::NONBLOCK);
    let mut splice = Splice {
        pipe,
        into_pipe,
        flags,
        buffer: vec![0; len.min(CHUNK)],
        has_waited: false,
        result: None,
    };
    let outcome = with_socket(socket, |held| splice.run(held, pipe_waits));
    outcome.map_err(|stop| {
        if into_pipe {
            stop
        } else {
            raise_sigpipe(stop, 0)
        }
    })
}

struct Splice {
    pipe: Other,
    into_pipe: bool,
    flags: u32,
    buffer: Vec<u8>,
    has_waited: bool,
    /// The bytes moved. `None` after a step that the pipe was not ready for.
    result: Option<usize>,
}

/// A splice as it waits for its socket, which it reads if `READS`.
struct Step<'a, const READS: bool>(&'a mut Splice);

impl Splice {
    fn run(&mut self, held: Held, pipe_waits: bool) -> Outcome<usize> {
        loop {
            let has_begun = self.has_waited;
            let is_over = match self.into_pipe {
                true => blocking::run(held, &mut Step::<true>(self), true, has_begun)?,
                false => blocking::run(held, &mut Step::<false>(self), true, has_begun)?,
            };
            match self.result {
                Some(moved) => return Ok(moved),
                None if is_over && pipe_waits => self.has_waited = true,
                None => return Err(Errno::AGAIN.into()),
            }
            let mut pipe = Ready(self.pipe_events());
            readiness::until(&held.process.sources, &mut pipe, Timeout::of_socket(None))?;
        }
    }

    fn pipe_events(&self) -> pollfd {
        pollfd {
            fd: self.pipe.fd,
            events: if self.into_pipe { POLLOUT } else { POLLIN },
            revents: 0,
        }
    }

    fn is_pipe_ready(&self) -> Result<bool, Errno> {
        if self.has_waited {
            self.pipe.check()?;
        }
        Ok(kernel::is_ready(self.pipe.fd, self.pipe_events().events))
    }
}

impl<const READS: bool> Operation for Step<'_, READS> {
    const EVENTS: i16 = if READS { POLLIN } else { POLLOUT };

    fn on_socket(&mut self, held: Held, _: bool) -> Outcome<Option<Blocked>> {
        let splice = &mut *self.0;
        if !splice.is_pipe_ready()? {
            return held.socket.send_room().map(|_| None);
        }
        let (pipe, at_once) = (borrow(splice.pipe.fd), ReadWriteFlags::NOWAIT);
        let more = splice.flags & libc::SPLICE_F_MORE != 0;
        let outcome = match READS {
            true => held.socket.receive_into(&mut splice.buffer, &mut |bytes| {
                pwritev2(pipe, &[IoSlice::new(bytes)], CURRENT, at_once)
            }),
            // What is read from a pipe cannot be put back, so only what will be taken is read.
            false => held
                .socket
                .send_from(&mut splice.buffer, more, &mut |room| {
                    preadv2(pipe, &mut [IoSliceMut::new(room)], CURRENT, at_once)
                }),
        };
        match outcome {
            Ok(Ok(moved)) => splice.result = Some(moved),
            Ok(Err(blocked)) => {
                splice.has_waited = true;
                return Ok(Some(blocked));
            }
            Err(Stop::Error(Errno::AGAIN)) => {}
            // Pipes take `RWF_NOWAIT` only since Linux 6.4.
            Err(Stop::Error(Errno::OPNOTSUPP)) if held.socket.hand_off(Reason::Call) => {
                return Err(Stop::Kernel);
            }
            Err(stop) => return Err(stop),
        }
        Ok(None)
    }

    fn on_kernel(&mut self, held: Held) -> Outcome<bool> {
        let (splice, file) = (&mut *self.0, held.socket.file());
        if !splice.is_pipe_ready()? {
            return Ok(true);
        }
        if !file.with_fd(|fd| Ok(kernel::is_ready(fd, Self::EVENTS)))? {
            return Ok(false);
        }
        let copy = file.duplicate()?;
        let (socket, pipe) = (copy.as_raw_fd(), splice.pipe.fd);
        let (from, to) = if READS {
            (socket, pipe)
        } else {
            (pipe, socket)
        };
        let flags = splice.flags | libc::SPLICE_F_NONBLOCK;
        let arguments = [
            from as usize,
            0,
            to as usize,
            0,
            splice.buffer.len(),
            flags as usize,
        ];
        let thread = thread::current();
        // SAFETY: it takes no pointers but the two offsets, which are null.
        match thread.idle(|| unsafe { thread.deferred.syscall(libc::SYS_splice, arguments) }) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            outcome => splice.result = Some(outcome?),
        }
        Ok(true)
    }
}

/// One of the kernel's descriptors is ready.
struct Ready(pollfd);

impl Condition for Ready {
    type Found = ();

    fn check(&mut self, _: bool) -> Outcome<Option<()>> {
        Ok(kernel::is_ready(self.0.fd, self.0.events).then_some(()))
    }

    fn sources(&self) -> SourceSet {
        SourceSet::default()
    }

    fn kernel_fds(&self, fds: &mut KernelFds) {
        fds.push(self.0);
    }

    fn has_kernel_part(&self) -> bool {
        true
    }
}
