//! A socket with its receive ring, and exchanging a small one for a large one.
//!
//! A ring cannot change its size without losing frames for an RCU grace period. So a second socket
//! takes over. For a moment both get each frame, and the second then discards what the first has.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use libc::sock_filter;
use rustix::io::Result;
use rustix::thread::{NanosleepRelativeResult, Timespec, nanosleep};

use super::instructions::{ACCEPT, REJECT};
use super::receive::{self, Receiver};
use super::socket::Socket;
use super::{LARGE_RING, PACKET_BUFFER_BYTES};
use crate::descriptor::Descriptor;
use crate::syscall;

/// A packet socket with its receive ring.
pub struct Inbox {
    pub(super) socket: Arc<Socket>,
    pub(super) receiver: Receiver,
}

impl Inbox {
    /// Gives a new packet socket a large ring, which waits for an RCU grace period. Any process that
    /// has the socket may do so.
    pub fn prepare(socket: BorrowedFd<'_>) -> io::Result<()> {
        syscall::set_option(socket, libc::SOL_PACKET, libc::PACKET_VNET_HDR, &1)?;
        attach(socket, &[REJECT])?;
        Ok(receive::make_ring(socket, LARGE_RING)?)
    }

    /// Gives the socket back on failure. That is [`InvalidInput`](io::ErrorKind::InvalidInput) until
    /// it has been [prepared](Self::prepare).
    pub fn map(socket: Descriptor) -> std::result::Result<Self, (Descriptor, io::Error)> {
        let receiver = match Receiver::map(socket.as_fd(), LARGE_RING) {
            Ok(receiver) => receiver,
            Err(error) => return Err((socket, error.into())),
        };
        let socket = Arc::new(Socket::of(socket));
        socket.grow_buffers(PACKET_BUFFER_BYTES);
        Ok(Self { socket, receiver })
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.descriptor().as_fd()
    }
}

/// The socket that takes a ring's frames, and the program by which it chooses them.
pub struct Intake(Mutex<(Arc<Socket>, Vec<sock_filter>)>);

impl Intake {
    /// For a socket that has no program, and so takes every frame.
    pub fn new(socket: &Arc<Socket>) -> Arc<Self> {
        Arc::new(Self(Mutex::new((Arc::clone(socket), vec![ACCEPT]))))
    }

    /// Replaces the program atomically.
    pub fn attach(&self, program: &[sock_filter]) -> Result<()> {
        let (socket, current) = &mut *self.lock();
        attach(socket.descriptor(), program)?;
        program.clone_into(current);
        Ok(())
    }

    /// Has `new` take the frames, and then the old socket take no more. On failure, `new` must be dropped.
    pub fn move_to(&self, new: &Arc<Socket>) -> Result<()> {
        let (socket, program) = &mut *self.lock();
        attach(new.descriptor(), program)?;
        // A frame that the new socket has just refused may have yet to reach the old one.
        await_frames_in_flight();
        attach(socket.descriptor(), &[REJECT])?;
        await_frames_in_flight();
        *socket = Arc::clone(new);
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, (Arc<Socket>, Vec<sock_filter>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The kernel takes about a microsecond to show a frame to both sockets.
fn await_frames_in_flight() {
    let mut left = Timespec {
        tv_sec: 0,
        tv_nsec: 100_000,
    };
    // Not libc's sleep, which is a cancellation point.
    while let NanosleepRelativeResult::Interrupted(rest) = nanosleep(&left) {
        left = rest;
    }
}

fn attach(socket: impl AsFd, program: &[sock_filter]) -> Result<()> {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_ptr().cast_mut(),
    };
    syscall::set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
}
