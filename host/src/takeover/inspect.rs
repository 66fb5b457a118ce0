//! What any holder can learn of a connected socket, without disturbing it.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::{self, SocketAddrAny};
use warmwire_stack::{Flow, State, WindowScale};

use super::TakeOverError;
use crate::sockopt;

// The bits of `tcpi_options`.
const TIMESTAMPS: u8 = 1;
const SACK: u8 = 2;
const WINDOW_SCALE: u8 = 4;
const ECN: u8 = 8;
const MICROSECOND_TIMESTAMPS: u8 = 64;

// Offsets in `struct tcp_info`. An older kernel leaves the later fields zero.
const OPTIONS: usize = 5;
const SCALES: usize = 6;
const BYTES_ACKED_AND_RECEIVED: usize = 120;
const NOT_SENT_BYTES: usize = 144;
/// More than one only with Accurate ECN, whose header bits mean other things than RFC 3168's.
const ECN_MODE: usize = 276;

/// A connection that our TCP could carry on.
#[derive(Clone, Copy, Debug)]
pub struct Live {
    /// Its two ends, with v4-mapped addresses as IPv4 and without scopes.
    pub flow: Flow,
    /// Bytes that the program has yet to read.
    pub unread: usize,
    /// Bytes that the peer has yet to acknowledge, sent or not.
    pub unacknowledged: usize,
    pub(super) unsent: usize,
    /// Changes with each byte that arrives or is acknowledged.
    pub(super) progress: [u8; 16],
    pub(super) has_timestamps: bool,
    pub(super) has_sack: bool,
    pub(super) has_ecn: bool,
    pub(super) window_scale: Option<WindowScale>,
}

/// Looks at a connection, and says why if it cannot be taken over now.
pub fn inspect(socket: BorrowedFd<'_>) -> Result<Live, TakeOverError> {
    let info: [u8; ECN_MODE + 4] = sockopt::bytes(socket, libc::SOL_TCP, libc::TCP_INFO)?;
    let word = |at: usize| u32::from_ne_bytes([info[at], info[at + 1], info[at + 2], info[at + 3]]);
    let has = |option: u8| info[OPTIONS] & option != 0;
    let mut events = [PollFd::new(&socket, PollFlags::PRI | PollFlags::RDHUP)];
    poll(&mut events, Some(&Timespec::default()))?;
    let events = events[0].revents();
    if events.contains(PollFlags::PRI) {
        return Err(TakeOverError::Unsupported("urgent data"));
    } else if info[0] != State::Established as u8 || !events.is_empty() {
        return Err(TakeOverError::NotEstablished);
    } else if has(MICROSECOND_TIMESTAMPS) {
        return Err(TakeOverError::Unsupported("timestamps in microseconds"));
    } else if has(ECN) && word(ECN_MODE) > 1 {
        return Err(TakeOverError::Unsupported("Accurate ECN"));
    }
    let unread = rustix::io::ioctl_fionread(socket)? as usize;
    // The first figure is the memory of what was received. The peer may believe all of it delivered.
    if unread == 0 && sockopt::get(socket, libc::SOL_SOCKET, libc::SO_MEMINFO)? != 0 {
        return Err(TakeOverError::NotNow("bytes wait beyond a gap"));
    }
    // SAFETY: this request writes one `int`.
    let unacknowledged =
        unsafe { ioctl(socket, Getter::<{ libc::TIOCOUTQ as Opcode }, u32>::new()) }?;
    let peer = net::getpeername(socket)?.ok_or(TakeOverError::NotEstablished)?;
    Ok(Live {
        flow: Flow {
            local: plain(net::getsockname(socket)?)?,
            remote: plain(peer)?,
        },
        unread,
        unacknowledged: unacknowledged as usize,
        unsent: word(NOT_SENT_BYTES) as usize,
        progress: std::array::from_fn(|index| info[BYTES_ACKED_AND_RECEIVED + index]),
        has_timestamps: has(TIMESTAMPS),
        has_sack: has(SACK),
        has_ecn: has(ECN),
        window_scale: has(WINDOW_SCALE).then_some(WindowScale {
            send: info[SCALES] & 0xf,
            receive: info[SCALES] >> 4,
        }),
    })
}

fn plain(name: SocketAddrAny) -> rustix::io::Result<SocketAddr> {
    let name = SocketAddr::try_from(name)?;
    Ok(SocketAddr::new(name.ip().to_canonical(), name.port()))
}
