//! Lifting a live connection out of a kernel socket, with `TCP_REPAIR`: a hand-off in reverse.
//!
//! The caller first keeps the peer's segments from the kernel. It then [freezes](Frozen::new) the
//! socket, reads a snapshot, and only when that is safe elsewhere [disconnects](Frozen::disconnect)
//! it. Nothing is sent. The socket keeps its port and its options, and can take the connection back.
//!
//! The kernel does not give out the congestion window, the round-trip time or bytes beyond a gap.

mod inspect;
mod mode;

use std::os::fd::BorrowedFd;

pub use inspect::{Live, inspect};
use libc::SOL_TCP;
pub(crate) use mode::Mode;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use thiserror::Error;
use warmwire_stack::{Fin, Options, Sighting, Snapshot, State, Timestamps};

use crate::handoff::repair::{Queue, Window};
use crate::keeper::Session;
use crate::sockopt;

/// How far from RCV.NXT a segment may lie whose timestamp we trust.
const NEAR: u32 = 1 << 25;

/// Why a connection stays in the kernel. It goes on there unharmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum TakeOverError {
    /// It has yet to open, or one direction has ended.
    #[error("it is not established in both directions")]
    NotEstablished,
    /// It has something that our TCP lacks.
    #[error("it uses {0}")]
    Unsupported(&'static str),
    /// A later moment may suit.
    #[error("{0}")]
    NotNow(&'static str),
    /// The kernel or the keeper refused a step.
    #[error("{}", std::io::Error::from(*.0))]
    System(#[from] Errno),
}

/// A connected socket in repair mode, which sends no new bytes. Dropping it lets the socket go on.
pub struct Frozen<'a> {
    socket: BorrowedFd<'a>,
    keeper: &'a Session,
    leave: Mode,
    /// The windows as they were, while the send window is closed.
    window: Option<Window>,
}

impl<'a> Frozen<'a> {
    /// Uses the keeper if this process lacks the capabilities. The session must hold the socket's
    /// port, and no other thread or process may use the socket meanwhile.
    pub fn new(socket: BorrowedFd<'a>, keeper: &'a Session) -> Result<Self, TakeOverError> {
        let leave = Mode::Leave {
            name: mode::name(socket)?,
            reuses_address: net::sockopt::socket_reuseaddr(socket)?,
        };
        let mut frozen = Self {
            socket,
            keeper,
            leave,
            window: None,
        };
        keeper.switch_repair(socket, Mode::Enter)?;
        let window = Window::from_bytes(sockopt::bytes(socket, SOL_TCP, libc::TCP_REPAIR_WINDOW)?);
        frozen.set(libc::TCP_REPAIR_WINDOW, &Window { send: 0, ..window })?;
        frozen.window = Some(window);
        Ok(frozen)
    }

    /// The connection's state. `seen` is a segment that the peer sent a moment ago.
    pub fn snapshot(&self, seen: Sighting, options: Options) -> Result<Snapshot, TakeOverError> {
        let (live, window) = (inspect(self.socket)?, self.window.ok_or(Errno::INVAL)?);
        let (receive_next, unread) = self.read_queue(Queue::Receive, live.unread)?;
        let (send_end, mut unacknowledged) = self.read_queue(Queue::Send, live.unacknowledged)?;
        self.set(libc::TCP_REPAIR_QUEUE, &(Queue::None as i32))?;
        let again = inspect(self.socket)?;
        if again.progress != live.progress || again.unsent != live.unsent {
            return Err(TakeOverError::NotNow("a segment came meanwhile"));
        }
        if (seen.sequence.wrapping_sub(receive_next) as i32).unsigned_abs() > NEAR {
            return Err(TakeOverError::NotNow(
                "the segment seen is far from the stream",
            ));
        }
        let timestamps = match (live.has_timestamps, seen.timestamp) {
            (false, _) => None,
            (true, None) => return Err(TakeOverError::NotNow("the segment seen has no timestamp")),
            (true, Some(recent)) => Some(Timestamps {
                now: self.get(libc::TCP_TIMESTAMP)?,
                recent,
            }),
        };
        let sent = (live.unacknowledged.checked_sub(live.unsent)).ok_or(Errno::RANGE)?;
        let unsent = unacknowledged.split_off(sent);
        Ok(Snapshot {
            flow: live.flow,
            state: State::Established,
            send_unacknowledged: send_end.wrapping_sub(live.unacknowledged as u32),
            unacknowledged,
            unsent,
            fin: Fin::None,
            receive_next,
            unread,
            out_of_order: Vec::new(),
            peer_fin: false,
            read_shut: false,
            failure: None,
            // In repair mode this is the peer's own figure.
            mss: self.get(libc::TCP_MAXSEG)? as u16,
            sack: live.has_sack,
            ecn: live.has_ecn,
            window_scale: live.window_scale,
            timestamps,
            send_window: window.send,
            max_send_window: window.max_send,
            send_wl1: window.send_wl1,
            receive_window: window.receive,
            receive_window_start: window.receive_start,
            options,
        })
    }

    /// Ends the kernel's part without a word to the peer. After an error it still has the connection.
    pub fn disconnect(mut self) -> Result<(), TakeOverError> {
        net::connect_unspec(self.socket)?;
        self.window = None;
        let _ = net::sockopt::socket_error(self.socket);
        Ok(())
    }

    /// The sequence number after a queue, and its `len` bytes.
    fn read_queue(&self, queue: Queue, len: usize) -> Result<(u32, Vec<u8>), TakeOverError> {
        self.set(libc::TCP_REPAIR_QUEUE, &(queue as i32))?;
        let end = self.get(libc::TCP_QUEUE_SEQ)?;
        let mut bytes = Vec::new();
        if len > 0 {
            // The first buffer of the send queue may start with bytes that are acknowledged.
            let room = len + (1 << 16) * usize::from(matches!(queue, Queue::Send));
            bytes.try_reserve_exact(room).or(Err(Errno::NOMEM))?;
            let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
            let (read, _) = net::recv(
                self.socket,
                rustix::buffer::spare_capacity(&mut bytes),
                flags,
            )?;
            if read < len || (read > len && read == bytes.capacity()) {
                return Err(TakeOverError::NotNow("a queue changed meanwhile"));
            }
            bytes.drain(..read - len);
        }
        Ok((end, bytes))
    }

    fn get(&self, name: i32) -> Result<u32, Errno> {
        sockopt::get(self.socket, SOL_TCP, name).map(|value| value as u32)
    }

    fn set<T>(&self, name: i32, value: &T) -> Result<(), Errno> {
        sockopt::set(self.socket, SOL_TCP, name, value)
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        if sockopt::get(self.socket, SOL_TCP, libc::TCP_REPAIR) != Ok(1) {
            return;
        }
        let _ = self.set(libc::TCP_REPAIR_QUEUE, &(Queue::None as i32));
        if let Some(window) = self.window {
            let _ = self.set(libc::TCP_REPAIR_WINDOW, &window);
        }
        if let Err(error) = self.keeper.switch_repair(self.socket, self.leave) {
            tracing::warn!("cannot take a socket out of repair mode: {error}");
        }
    }
}
