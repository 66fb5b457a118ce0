//! What the transport needs to know of the kernel's connection, and the few things that it does to it.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::*;
use rustix::io::{Errno, Result};
use warmwire_host::network::Flow;

use crate::descriptors::Reason;
use crate::sys::kernel::{self, borrow};

// Offsets in `struct tcp_info`.
const BYTES_ACKED: usize = 120;
const BYTES_RECEIVED: usize = 128;
const NOTSENT_BYTES: usize = 144;
const BYTES_SENT: usize = 200;
const BYTES_RETRANS: usize = 208;
const ESTABLISHED: u8 = 1;

/// Options that ask for more than a stream of bytes, each with its default.
const SPECIAL: [(c_int, c_int, c_int, &str); 11] = [
    (SOL_SOCKET, SO_PROTOCOL, IPPROTO_TCP, "SO_PROTOCOL"),
    (SOL_SOCKET, SO_RCVLOWAT, 1, "SO_RCVLOWAT"),
    (SOL_SOCKET, SO_TIMESTAMP, 0, "SO_TIMESTAMP"),
    (SOL_SOCKET, SO_TIMESTAMPNS, 0, "SO_TIMESTAMPNS"),
    // It reads as set for `SO_TIMESTAMPNS_NEW` too.
    (SOL_SOCKET, SO_TIMESTAMP_NEW, 0, "SO_TIMESTAMP_NEW"),
    (SOL_SOCKET, SO_TIMESTAMPING, 0, "SO_TIMESTAMPING"),
    (SOL_SOCKET, SO_PEEK_OFF, -1, "SO_PEEK_OFF"),
    (SOL_SOCKET, SO_MAX_PACING_RATE, -1, "SO_MAX_PACING_RATE"),
    (IPPROTO_TCP, TCP_INQ, 0, "TCP_INQ"),
    (IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 0, "TCP_FASTOPEN_CONNECT"),
    (IPPROTO_TCP, TCP_ULP, 0, "TCP_ULP"),
];

/// What setting an option means for a connection in shared memory.
#[derive(PartialEq, Eq)]
pub enum Effect {
    /// It concerns only the kernel's connection, or a timeout.
    None,
    /// The kernel may no longer be able to take back what the ring holds.
    Resizes,
    /// Only the kernel can obey it.
    Special,
}

pub fn effect_of(level: c_int, name: c_int) -> Effect {
    match (level, name) {
        (SOL_SOCKET, SO_SNDBUF | SO_SNDBUFFORCE) => Effect::Resizes,
        (
            SOL_SOCKET,
            SO_RCVBUF | SO_RCVBUFFORCE | SO_RCVTIMEO | SO_SNDTIMEO | SO_KEEPALIVE | SO_LINGER
            | SO_REUSEADDR | SO_REUSEPORT | SO_PRIORITY | SO_BUSY_POLL | SO_INCOMING_CPU
            | SO_ZEROCOPY,
        )
        | (
            IPPROTO_TCP,
            TCP_NODELAY
            | TCP_CORK
            | TCP_QUICKACK
            | TCP_MAXSEG
            | TCP_KEEPIDLE
            | TCP_KEEPINTVL
            | TCP_KEEPCNT
            | TCP_USER_TIMEOUT
            | TCP_SYNCNT
            | TCP_CONGESTION
            | TCP_NOTSENT_LOWAT
            | TCP_THIN_LINEAR_TIMEOUTS
            | TCP_DEFER_ACCEPT
            | TCP_LINGER2,
        )
        | (
            IPPROTO_IP,
            IP_TOS | IP_TTL | IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT | IP_MTU_DISCOVER | IP_RECVERR,
        )
        | (
            IPPROTO_IPV6,
            IPV6_TCLASS | IPV6_UNICAST_HOPS | IPV6_V6ONLY | IPV6_MTU_DISCOVER | IPV6_RECVERR,
        ) => Effect::None,
        _ => Effect::Special,
    }
}

pub fn option_reason(level: c_int, name: c_int) -> Reason {
    match SPECIAL.iter().find(|it| (it.0, it.1) == (level, name)) {
        Some(special) => Reason::SocketOption.naming(special.3),
        None => Reason::SocketOption.naming(format_args!("level {level}, option {name}")),
    }
}

/// Looks for an option that the socket got unseen, from its listener or before it connected.
pub fn check_options(fd: RawFd) -> std::result::Result<(), Reason> {
    let is_set = |&&(level, name, default, _): &&(c_int, c_int, c_int, &str)| {
        kernel::get_int_option(fd, level, name).is_ok_and(|value| value != default)
    };
    (SPECIAL.iter().find(is_set)).map_or(Ok(()), |it| Err(option_reason(it.0, it.1)))
}

pub fn flow(fd: RawFd) -> Result<Flow> {
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let remote = rustix::net::getpeername(borrow(fd))?.ok_or(Errno::NOTCONN)?;
    Ok(Flow {
        local: plain(rustix::net::getsockname(borrow(fd))?.try_into()?),
        remote: plain(remote.try_into()?),
    })
}

/// Everything that holds for the socket now, as `poll` has it.
pub fn events(fd: RawFd) -> u32 {
    let mut fds = [pollfd {
        events: POLLIN | POLLRDNORM | POLLOUT | POLLWRNORM | POLLPRI | POLLRDHUP,
        ..kernel::readable(fd)
    }];
    let _ = kernel::poll(&mut fds, Some(Duration::ZERO));
    fds[0].revents as u32
}

pub fn queue(fd: RawFd, request: c_ulong) -> usize {
    (kernel::queue_length(fd, request).and_then(Result::ok)).map_or(0, |len| len as usize)
}

struct Info([u8; BYTES_RETRANS + 8]);

impl Info {
    fn of(fd: RawFd) -> Option<Self> {
        let mut bytes = [0; BYTES_RETRANS + 8];
        let len = kernel::get_option(fd, IPPROTO_TCP, TCP_INFO, &mut bytes).ok()?;
        (len == bytes.len()).then_some(Self(bytes))
    }

    fn long(&self, at: usize) -> u64 {
        (self.0[at..].first_chunk()).map_or(0, |bytes| u64::from_ne_bytes(*bytes))
    }
}

/// How many bytes the connection's holders have read, ever. `None` once it has begun to close,
/// since a FIN counts as a byte.
pub fn bytes_read(fd: RawFd) -> Option<u64> {
    let mut before = Info::of(fd)?.long(BYTES_RECEIVED);
    // The peer may be sending meanwhile.
    for _ in 0..16 {
        let (unread, info) = (queue(fd, FIONREAD), Info::of(fd)?);
        if std::mem::replace(&mut before, info.long(BYTES_RECEIVED)) == before {
            return (before.checked_sub(unread as u64)).filter(|_| info.0[0] == ESTABLISHED);
        }
    }
    None
}

/// How many bytes they have written, ever, and how many of those the socket still holds.
///
/// The kernel has two accounts of that. One includes a SYN, and the other is too high after a
/// segment was dropped on its way out. So there is an answer only if they agree.
pub fn bytes_written(fd: RawFd, is_client: bool) -> Option<(u64, usize)> {
    let (queued, info) = (queue(fd, TIOCOUTQ), Info::of(fd)?);
    let unsent = info.long(NOTSENT_BYTES) & u64::from(u32::MAX);
    let by_sending = (info.long(BYTES_SENT) + unsent).checked_sub(info.long(BYTES_RETRANS))?;
    let by_acknowledgements = info.long(BYTES_ACKED) + queued as u64;
    (by_acknowledgements == by_sending + u64::from(is_client)).then_some((by_sending, queued))
}

/// Shows `mark` to every process of this network namespace, or with `None` takes it away.
///
/// Of the values that only a socket's holder can set and that anyone can read, only the limit on its
/// pacing rate is wide enough. A mark has its top bit set, so it is no limit.
pub fn set_mark(fd: RawFd, mark: Option<u64>) -> Result<()> {
    let rate = mark.unwrap_or(u64::MAX);
    kernel::set_option(fd, SOL_SOCKET, SO_MAX_PACING_RATE, &rate.to_ne_bytes())
}

/// Runs `action` while the socket takes as many bytes as the kernel lets it.
pub fn with_most_room<T>(fd: RawFd, action: impl FnOnce() -> T) -> T {
    let get = |level, name| kernel::get_int_option(fd, level, name).unwrap_or(0);
    let set =
        |level, name, value: c_int| _ = kernel::set_option(fd, level, name, &value.to_ne_bytes());
    let (size, low_water) = (
        get(SOL_SOCKET, SO_SNDBUF),
        get(IPPROTO_TCP, TCP_NOTSENT_LOWAT),
    );
    // A buffer that has tuned itself is larger than any that may be asked for.
    let is_small = size < 1 << 20;
    if is_small {
        set(SOL_SOCKET, SO_SNDBUF, c_int::MAX / 2);
    }
    set(IPPROTO_TCP, TCP_NOTSENT_LOWAT, c_int::MAX);
    let result = action();
    set(IPPROTO_TCP, TCP_NOTSENT_LOWAT, low_water);
    if is_small {
        set(SOL_SOCKET, SO_SNDBUF, size / 2);
    }
    result
}

/// Resets the connection. Both ends then get `ECONNRESET`.
pub fn reset(fd: RawFd) {
    let _ = rustix::net::connect_unspec(borrow(fd));
}

/// Makes the last `close` reset the connection, as it does when bytes are unread.
pub fn reset_on_close(fd: RawFd) {
    let _ = rustix::net::sockopt::set_socket_linger(borrow(fd), Some(Duration::ZERO));
}
