//! Messages with descriptors, between preloaded processes. Nothing here blocks.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Result;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

const SPACE: usize = rustix::cmsg_space!(ScmRights(8));

pub fn pair() -> Result<(OwnedFd, OwnedFd)> {
    net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )
}

pub fn send(channel: BorrowedFd, message: &[u8], fds: &[BorrowedFd]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    net::sendmsg(
        channel,
        &[IoSlice::new(message)],
        &mut control,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )
    .map(drop)
}

/// Gives the message's length, which is zero once the other end is closed, and its descriptors.
pub fn receive(channel: BorrowedFd, message: &mut [u8]) -> Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = net::recvmsg(
        channel,
        &mut [IoSliceMut::new(message)],
        &mut control,
        RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC,
    )?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Ok((received.bytes, fds))
}

/// Waits until `fd` is readable or hung up, whatever signals arrive. False if the time ran out.
pub fn wait_for_answer(fd: BorrowedFd, timeout: std::time::Duration) -> bool {
    use std::os::fd::AsRawFd;
    let deadline = super::now() + timeout;
    loop {
        let left = deadline.saturating_duration_since(super::now());
        match super::kernel::poll(&mut [super::kernel::readable(fd.as_raw_fd())], Some(left)) {
            Ok(0) if !left.is_zero() => {}
            outcome => return outcome == Ok(1),
        }
    }
}
