//! Making and closing a session's packet sockets, which waits for RCU, so that its process need not.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use warmwire_ring::Inbox;

use super::worker;
use crate::keeper::protocol::Refusal;

const MAX_OUTLIVED: usize = 128;
/// Of all sessions together. Beyond it, the session's own thread or its process does the waiting.
const MAX_THREADS: usize = 128;
/// How long a process is given to close its copy of a socket that is buried.
const WAKE: Duration = Duration::from_millis(100);

static THREADS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

#[derive(Default)]
pub struct Sockets {
    outlived: Vec<OwnedFd>,
}

/// A client that has dropped root could not raise the buffers beyond `net.core.rmem_max` itself.
pub fn packet_socket() -> Result<OwnedFd, Refusal> {
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
    // The kernel doubles what it is told. Where we may not, the ring takes what it can get.
    let half = warmwire_ring::PACKET_BUFFER_BYTES / 2;
    let _ = net::sockopt::set_socket_recv_buffer_size_force(&socket, half);
    let _ = net::sockopt::set_socket_send_buffer_size_force(&socket, half);
    Ok(socket)
}

/// A packet socket that is about to get a large ring.
pub fn large_ring() -> Result<OwnedFd, Refusal> {
    let socket = packet_socket()?;
    let copy = rustix::io::fcntl_dupfd_cloexec(&socket, 0)?;
    if !in_background(copy, |copy| _ = Inbox::prepare(copy.as_fd())) {
        let _ = Inbox::prepare(socket.as_fd());
    }
    Ok(socket)
}

impl Sockets {
    pub fn outlive(&mut self, socket: OwnedFd) -> Result<(), Refusal> {
        check_family(&socket)?;
        if self.outlived.len() >= MAX_OUTLIVED {
            return Err(Refusal::TooMany);
        }
        self.outlived.push(socket);
        Ok(())
    }

    pub fn let_go(&mut self, socket: &OwnedFd) {
        let inode = |fd: &OwnedFd| rustix::fs::fstat(fd).map(|status| status.st_ino);
        self.outlived.retain(|copy| inode(copy) != inode(socket));
    }

    pub fn bury(&mut self, socket: OwnedFd) -> Result<(), Refusal> {
        if net::sockopt::socket_domain(&socket)? != AddressFamily::PACKET {
            return Err(Refusal::Malformed);
        }
        self.let_go(&socket);
        in_background(socket, |_socket| std::thread::sleep(WAKE));
        Ok(())
    }
}

fn in_background(socket: OwnedFd, work: fn(OwnedFd)) -> bool {
    let mut threads = THREADS.lock().unwrap_or_else(PoisonError::into_inner);
    threads.retain(|thread| !thread.is_finished());
    let spawn = || worker::spawn([socket], move |[socket]| work(socket));
    let thread = (threads.len() < MAX_THREADS).then(spawn).flatten();
    thread.map(|thread| threads.push(thread)).is_some()
}

/// Anything else, such as the session's own line, could keep the keeper alive.
fn check_family(socket: &OwnedFd) -> Result<(), Refusal> {
    match net::sockopt::socket_domain(socket)? {
        AddressFamily::PACKET | AddressFamily::NETLINK => Ok(()),
        _ => Err(Refusal::Malformed),
    }
}
