//! Messages with descriptors over a Unix stream socket: a length, then that many bytes.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;

/// The kernel's `SCM_MAX_FD`.
const MOST_DESCRIPTORS: usize = 253;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS));
/// Far above the buffers of any connection.
const LONGEST: usize = 1 << 30;
/// Memory is taken as bytes arrive, not as the length promises.
const STEP: usize = 256 * 1024;

/// How long a session waits for its keeper.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// Waits until a socket may be ready, or gives up.
pub trait Wait {
    fn wait(&mut self, socket: BorrowedFd<'_>, events: PollFlags) -> Result<()>;
}

/// Waits [`PATIENCE`] in all. Time in which this process was stopped hardly counts, since the keeper
/// may have been stopped with it.
pub struct Patience(Duration);

impl Default for Patience {
    fn default() -> Self {
        Patience(PATIENCE)
    }
}

impl Wait for Patience {
    fn wait(&mut self, socket: BorrowedFd<'_>, events: PollFlags) -> Result<()> {
        let (start, slice) = (
            Instant::now(),
            Timespec {
                tv_sec: 1,
                tv_nsec: 0,
            },
        );
        match poll(&mut [PollFd::new(&socket, events)], Some(&slice)) {
            Ok(1..) => return Ok(()),
            Ok(0) | Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
        let spent = start.elapsed().min(Duration::from_secs(1));
        self.0 = self.0.checked_sub(spent).ok_or(Errno::TIMEDOUT)?;
        Ok(())
    }
}

#[derive(Default)]
pub struct Message {
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
    /// Some descriptors found no free number, or were too many.
    pub lost_descriptors: bool,
}

pub fn send(
    socket: impl AsFd,
    value: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
    wait: &mut impl Wait,
) -> Result<()> {
    let mut bytes = postcard::to_extend(value, vec![0; 4]).map_err(|_| Errno::INVAL)?;
    let len = bytes.len() - 4;
    if len > LONGEST {
        return Err(Errno::MSGSIZE);
    }
    bytes[..4].copy_from_slice(&(len as u32).to_ne_bytes());
    let mut sent = send_some(&socket, &bytes, descriptors, wait)?;
    while sent < bytes.len() {
        sent += send_some(&socket, &bytes[sent..], &[], wait)?;
    }
    Ok(())
}

pub fn send_some(
    socket: impl AsFd,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
    wait: &mut impl Wait,
) -> Result<usize> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(Errno::TOOMANYREFS);
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    loop {
        match net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => wait.wait(socket.as_fd(), PollFlags::OUT)?,
            other => return other,
        }
    }
}

/// Fails with `EPIPE` once the other end has hung up.
pub fn receive(socket: impl AsFd, wait: &mut impl Wait) -> Result<Message> {
    let (mut message, mut len) = (Message::default(), [0; 4]);
    wait.wait(socket.as_fd(), PollFlags::IN)?;
    fill(&socket, &mut len, &mut message, wait)?;
    let len = u32::from_ne_bytes(len) as usize;
    if len > LONGEST {
        return Err(Errno::MSGSIZE);
    }
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let start = bytes.len();
        let step = STEP.min(len - start);
        bytes.try_reserve(step).map_err(|_| Errno::NOMEM)?;
        bytes.resize(start + step, 0);
        fill(&socket, &mut bytes[start..], &mut message, wait)?;
    }
    Ok(Message { bytes, ..message })
}

fn fill(
    socket: impl AsFd,
    mut buffer: &mut [u8],
    message: &mut Message,
    wait: &mut impl Wait,
) -> Result<()> {
    while !buffer.is_empty() {
        match receive_some(&socket, buffer, message) {
            Ok(0) | Err(Errno::CONNRESET) => return Err(Errno::PIPE),
            Ok(len) => buffer = &mut buffer[len..],
            Err(Errno::AGAIN | Errno::INTR) => wait.wait(socket.as_fd(), PollFlags::IN)?,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Reads once, without waiting, and adds the descriptors to `message`.
pub fn receive_some(socket: impl AsFd, buffer: &mut [u8], message: &mut Message) -> Result<usize> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = part {
            message.descriptors.extend(descriptors);
        }
    }
    message.lost_descriptors |= received.flags.contains(ReturnFlags::CTRUNC)
        || message.descriptors.len() > MOST_DESCRIPTORS;
    message.descriptors.truncate(MOST_DESCRIPTORS);
    Ok(received.bytes)
}
