//! A socket in `TCP_REPAIR` mode, and the program's options that the repair disturbs.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::fs::{self, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{self, SendFlags};
use warmwire_stack::{Flow, Snapshot, State};

use super::{RestoreError, Step};
use crate::forward::raw::scoped;
use crate::sockopt;

const SO_BUF_LOCK: i32 = 72;
const TCPOPT_MSS: u32 = 2;
const TCPOPT_WINDOW: u32 = 3;
const TCPOPT_SACK_PERM: u32 = 4;
const TCPOPT_TIMESTAMP: u32 = 8;

/// The values of `TCP_REPAIR`.
#[derive(Clone, Copy)]
pub enum Mode {
    On = 1,
    /// Also sends a window probe, which the peer answers with its ACK and window.
    OffAndProbe = 0,
    Off = -1,
}

/// The values of `TCP_REPAIR_QUEUE`.
#[derive(Clone, Copy)]
pub enum Queue {
    None = 0,
    Receive = 1,
    /// While this is chosen, the kernel marks data and FINs as sent without sending them.
    Send = 2,
}

/// `struct tcp_repair_window`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Window {
    pub send_wl1: u32,
    pub send: u32,
    pub max_send: u32,
    pub receive: u32,
    pub receive_start: u32,
}

impl Window {
    pub fn from_bytes(bytes: [u8; size_of::<Window>()]) -> Self {
        let word = |index: usize| u32::from_ne_bytes(bytes.as_chunks().0[index]);
        Self {
            send_wl1: word(0),
            send: word(1),
            max_send: word(2),
            receive: word(3),
            receive_start: word(4),
        }
    }
}

/// One of a socket's two buffers.
#[derive(Clone, Copy)]
pub struct Buffer {
    option: i32,
    forced: i32,
    lock: i32,
}

impl Buffer {
    pub const SEND: Buffer = Buffer {
        option: libc::SO_SNDBUF,
        forced: libc::SO_SNDBUFFORCE,
        lock: 1,
    };
    pub const RECEIVE: Buffer = Buffer {
        option: libc::SO_RCVBUF,
        forced: libc::SO_RCVBUFFORCE,
        lock: 2,
    };
}

/// Dropping it puts the program's options back, and unless it was [finished](Self::finish), silently
/// disconnects the socket.
pub struct Repair<'a> {
    pub socket: BorrowedFd<'a>,
    /// The flow in this socket's address family, so v4-mapped for IPv4 on an `AF_INET6` socket.
    local: SocketAddr,
    remote: SocketAddr,
    is_bound: bool,
    reuses_address: bool,
    /// The names and values of the TCP options to put back.
    borrowed: Vec<(i32, i32)>,
    /// The sizes that the program chose, and which buffers it left to the kernel.
    resized: Vec<(Buffer, i32)>,
    buffer_locks: Option<i32>,
    finished: bool,
}

impl<'a> Repair<'a> {
    pub fn begin(
        socket: BorrowedFd<'a>,
        flow: &Flow,
        interface: u32,
    ) -> std::result::Result<Self, RestoreError> {
        let name = net::getsockname(socket).and_then(SocketAddr::try_from);
        let (Ok(name), Ok(state)) = (name, sockopt::tcp_state(socket)) else {
            return Err(RestoreError::WrongSocket);
        };
        let spell = |end: SocketAddr| match end {
            SocketAddr::V4(end) if name.is_ipv6() => (end.ip().to_ipv6_mapped(), end.port()).into(),
            _ => scoped(end, interface),
        };
        let (local, remote) = (spell(flow.local), spell(flow.remote));
        let is_bound = name.port() != 0;
        if state != State::Closed as u8
            || local.is_ipv6() != name.is_ipv6()
            || is_bound && name.port() != local.port()
        {
            return Err(RestoreError::WrongSocket);
        }
        let reuses_address =
            net::sockopt::socket_reuseaddr(socket).map_err(Step::Repair.failed())?;
        match sockopt::set(socket, SOL_TCP, libc::TCP_REPAIR, &(Mode::On as i32)) {
            Err(Errno::PERM) => return Err(RestoreError::NotPermitted),
            other => other.map_err(Step::Repair.failed())?,
        }
        Ok(Repair {
            socket,
            local,
            remote,
            is_bound,
            reuses_address,
            borrowed: Vec::new(),
            resized: Vec::new(),
            buffer_locks: None,
            finished: false,
        })
    }

    pub fn switch(&self, mode: Mode) -> Result<()> {
        self.set(libc::TCP_REPAIR, &(mode as i32))
    }

    pub fn choose(&self, queue: Queue) -> Result<()> {
        self.set(libc::TCP_REPAIR_QUEUE, &(queue as i32))
    }

    /// Sets the sequence number of a queue's first byte.
    pub fn start_at(&self, queue: Queue, sequence: u32) -> Result<()> {
        self.choose(queue)?;
        self.set(libc::TCP_QUEUE_SEQ, &sequence)
    }

    /// Sets a TCP option until the repair ends, and then to `afterwards`.
    pub fn borrow_option(&mut self, name: i32, value: i32, afterwards: i32) -> Result<()> {
        self.set(name, &value)?;
        self.borrowed.push((name, afterwards));
        Ok(())
    }

    /// Lets a buffer take `bytes` of payload, or as many as we may.
    pub fn make_room(&mut self, buffer: Buffer, bytes: usize) -> Result<()> {
        // The kernel doubles what it is told, and the second half is for its own overhead.
        let wanted = bytes.min(i32::MAX as usize / 2) as i32;
        let size = sockopt::get(self.socket, SOL_SOCKET, buffer.option)?;
        if size / 2 >= wanted {
            return Ok(());
        }
        if self.buffer_locks.is_none() {
            self.buffer_locks = sockopt::get(self.socket, SOL_SOCKET, SO_BUF_LOCK).ok();
        }
        if self
            .buffer_locks
            .is_some_and(|locks| locks & buffer.lock != 0)
        {
            self.resized.push((buffer, size / 2));
        }
        self.resize(buffer, wanted)
    }

    fn resize(&self, buffer: Buffer, size: i32) -> Result<()> {
        sockopt::set(self.socket, SOL_SOCKET, buffer.forced, &size)
            .or_else(|_| sockopt::set(self.socket, SOL_SOCKET, buffer.option, &size))
    }

    /// In repair mode the port may be one that other sockets have.
    pub fn bind(&self) -> Result<()> {
        if self.is_bound {
            Ok(())
        } else {
            net::bind(self.socket, &self.local)
        }
    }

    /// In repair mode this sends nothing, and the connection is established at once.
    pub fn connect(&self) -> Result<()> {
        net::connect(self.socket, &self.remote)?;
        // A socket that was bound to the wildcard gets its address from the route.
        if self.is_bound
            && SocketAddr::try_from(net::getsockname(self.socket)?)?.ip() != self.local.ip()
        {
            return Err(Errno::ADDRNOTAVAIL);
        }
        Ok(())
    }

    /// Starts a real handshake with the peer.
    pub fn start_connecting(&self) -> Result<()> {
        self.connect_without_waiting(self.remote)
    }

    /// Starts a handshake that this host refuses: nothing can listen on port 0.
    pub fn get_refused(&self) -> Result<()> {
        let mut nobody = self.local;
        nobody.set_port(0);
        self.connect_without_waiting(nobody)
    }

    fn connect_without_waiting(&self, to: SocketAddr) -> Result<()> {
        self.switch(Mode::Off)?;
        let flags = fs::fcntl_getfl(self.socket)?;
        fs::fcntl_setfl(self.socket, flags | OFlags::NONBLOCK)?;
        let outcome = net::connect(self.socket, &to);
        let _ = fs::fcntl_setfl(self.socket, flags);
        match outcome {
            Err(Errno::INPROGRESS) => Ok(()),
            other => other,
        }
    }

    /// Sets what the handshake agreed on.
    pub fn negotiate(&self, snapshot: &Snapshot) -> Result<()> {
        // Always set, since `connect` has chosen a scale of its own.
        let scale = snapshot.window_scale.unwrap_or_default();
        let mut options = vec![
            [TCPOPT_MSS, snapshot.mss.into()],
            [
                TCPOPT_WINDOW,
                u32::from(scale.send) | u32::from(scale.receive) << 16,
            ],
        ];
        options.extend(snapshot.sack.then_some([TCPOPT_SACK_PERM, 0]));
        options.extend(snapshot.timestamps.map(|_| [TCPOPT_TIMESTAMP, 0]));
        self.set(libc::TCP_REPAIR_OPTIONS, &options[..])?;
        snapshot.timestamps.map_or(Ok(()), |clocks| {
            // An odd value asks for a clock in microseconds, and ours must not step back.
            self.set(libc::TCP_TIMESTAMP, &(clocks.now.wrapping_add(1) & !1))
        })
    }

    pub fn set_window(&self, window: Window) -> Result<()> {
        self.set(libc::TCP_REPAIR_WINDOW, &window)
    }

    /// Writes all of `bytes`, without waiting.
    pub fn write(&self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            match net::send(
                self.socket,
                bytes,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(0) | Err(Errno::AGAIN) => return Err(Errno::NOBUFS),
                Ok(len) => bytes = &bytes[len..],
                Err(Errno::INTR) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Sends what the window allows.
    pub fn push(&self) -> Result<()> {
        let corked = sockopt::get(self.socket, SOL_TCP, libc::TCP_CORK)?;
        self.set(libc::TCP_CORK, &0)?;
        self.set(libc::TCP_CORK, &corked)
    }

    /// Keeps the connection. Repair mode must be off.
    pub fn finish(mut self) {
        self.finished = true;
    }

    fn set<T: ?Sized>(&self, name: i32, value: &T) -> Result<()> {
        sockopt::set(self.socket, SOL_TCP, name, value)
    }
}

impl Drop for Repair<'_> {
    fn drop(&mut self) {
        if !self.finished {
            let _ = self.switch(Mode::On);
            let _ = net::connect_unspec(self.socket);
            let _ = net::sockopt::socket_error(self.socket);
            let _ = self.switch(Mode::Off);
        }
        for &(name, value) in &self.borrowed {
            let _ = self.set(name, &value);
        }
        for &(buffer, size) in &self.resized {
            let _ = self.resize(buffer, size);
        }
        if let Some(locks) = self.buffer_locks {
            let _ = sockopt::set(self.socket, SOL_SOCKET, SO_BUF_LOCK, &locks);
        }
        // Leaving repair mode clears it.
        if self.reuses_address {
            let _ = net::sockopt::set_socket_reuseaddr(self.socket, true);
        }
    }
}
