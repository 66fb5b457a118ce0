//! Reads back the options of a socket that another program made.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, RawFd};

use libc::*;
use rustix::net::SocketFlags;
use smallvec::SmallVec;

use crate::descriptors::{Reason, tcp_socket};
use crate::lane::Host;
use crate::sys::kernel;
use crate::tcp::attributes::Attributes;
use crate::tcp::options::{self, Context, Effect};
use crate::transport::OptionName;

const SO_MEMINFO: c_int = 55;
const SO_NETNS_COOKIE: c_int = 71;
const SO_BUF_LOCK: c_int = 72;
const IP_LOCAL_PORT_RANGE: c_int = 51;
const TCP_TX_DELAY: c_int = 37;
const TCP_RTO_MAX_MS: c_int = 44;
const TCP_RTO_MIN_US: c_int = 45;
const TCP_DELACK_MAX_US: c_int = 46;

/// The options that can be read, and that bear on accepted connections, whether we have them or not.
#[rustfmt::skip]
const READABLE: [(c_int, &[c_int]); 4] = [
    (SOL_SOCKET, &[
        SO_REUSEADDR, SO_REUSEPORT, SO_KEEPALIVE, SO_SNDBUF, SO_RCVBUF, SO_RCVLOWAT, SO_RCVTIMEO,
        SO_SNDTIMEO, SO_LINGER, SO_BINDTOIFINDEX, SO_TIMESTAMP, SO_TIMESTAMPNS, SO_TIMESTAMPING,
        SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_NEW, SO_TIMESTAMPING_NEW,
        SO_OOBINLINE, SO_ZEROCOPY, SO_DONTROUTE, SO_MARK, SO_MAX_PACING_RATE, SO_PEEK_OFF,
        SO_BUSY_POLL, SO_LOCK_FILTER, SO_SELECT_ERR_QUEUE, SO_TXTIME,
    ]),
    (IPPROTO_TCP, &[
        TCP_NODELAY, TCP_CORK, TCP_MAXSEG, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT, TCP_SYNCNT,
        TCP_LINGER2, TCP_DEFER_ACCEPT, TCP_WINDOW_CLAMP, TCP_CONGESTION, TCP_THIN_LINEAR_TIMEOUTS,
        TCP_USER_TIMEOUT, TCP_NOTSENT_LOWAT, TCP_SAVE_SYN, TCP_ULP, TCP_INQ, TCP_TX_DELAY,
        TCP_RTO_MAX_MS, TCP_RTO_MIN_US, TCP_DELACK_MAX_US,
    ]),
    (IPPROTO_IP, &[
        IP_TOS, IP_TTL, IP_OPTIONS, IP_MTU_DISCOVER, IP_RECVERR, IP_FREEBIND, IP_TRANSPARENT,
        IP_MINTTL, IP_PKTINFO, IP_RECVTOS, IP_RECVTTL, IP_UNICAST_IF, IP_LOCAL_PORT_RANGE,
    ]),
    (IPPROTO_IPV6, &[
        IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_MTU_DISCOVER, IPV6_RECVERR, IPV6_TRANSPARENT,
        IPV6_MINHOPCOUNT, IPV6_RECVPKTINFO, IPV6_DONTFRAG, IPV6_UNICAST_IF, IPV6_FLOWINFO_SEND,
    ]),
];

fn read(fd: RawFd, level: c_int, name: c_int) -> Option<SmallVec<[u8; 16]>> {
    let mut value = [0; 16];
    let len = kernel::get_option(fd, level, name, &mut value).ok()?;
    Some(value.get(..len)?.into())
}

/// Gives `socket` the options in which `fd` differs from a new socket. The inner error says why
/// its connections must stay on the kernel; the outer one, why it cannot be followed at all.
pub fn options(
    host: &Host,
    fd: RawFd,
    socket: &mut Attributes,
) -> Result<Result<(), Reason>, Reason> {
    let new = tcp_socket(socket.v6, SocketFlags::CLOEXEC).map_err(|_| Reason::Limit)?;
    let is_connected = kernel::get_int_option(fd, SOL_SOCKET, SO_ACCEPTCONN) == Ok(0)
        && rustix::net::getpeername(kernel::borrow(fd)).is_ok();
    let changed = |level, name| {
        read(fd, level, name)
            .filter(|_| !(is_connected && is_the_connections(fd, (level, name))))
            .filter(|value| Some(value) != read(new.as_raw_fd(), level, name).as_ref())
    };
    if changed(SOL_SOCKET, SO_NETNS_COOKIE).is_some() {
        return Err(Reason::Interface.naming("another network namespace"));
    }
    let context = Context {
        fd,
        is_unconnected: true,
        can_hand_off: host.privileges.net_admin,
        default_keepalive: host.defaults.keepalive,
    };
    let mut outcome = Ok(());
    for (level, name) in READABLE
        .iter()
        .flat_map(|&(level, names)| names.iter().map(move |&it| (level, it)))
    {
        let Some(mut value) = changed(level, name) else {
            continue;
        };
        if matches!((level, name), (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF)) {
            // The kernel doubles what it is told.
            value = (options::integer(&value, 0) / 2).to_ne_bytes()[..].into();
        }
        let known = socket.options_mut();
        match options::apply(known, (level, name), &value, &context) {
            Effect::Inherited => known.pass_on((level, name), &value),
            Effect::Own => {}
            Effect::Unsupported | Effect::Unknown => {
                outcome = Err(Reason::SocketOption.naming(OptionName(level, name)))
            }
        }
    }
    if has_hidden_options(fd) {
        outcome = Err(Reason::SocketOption.naming("a socket filter or TCP signature key"));
    }
    Ok(outcome)
}

/// Whether a connected socket reports a value of the kernel's choosing, and not the program's.
fn is_the_connections(fd: RawFd, option: (c_int, c_int)) -> bool {
    let is_tuned =
        |lock| kernel::get_int_option(fd, SOL_SOCKET, SO_BUF_LOCK).unwrap_or(0) & lock == 0;
    match option {
        (SOL_SOCKET, SO_SNDBUF) => is_tuned(1),
        (SOL_SOCKET, SO_RCVBUF) => is_tuned(2),
        (IPPROTO_TCP, name) => matches!(
            name,
            TCP_MAXSEG | TCP_WINDOW_CLAMP | TCP_CONGESTION | TCP_SAVE_SYN
        ),
        _ => false,
    }
}

/// Filters and the keys of TCP-MD5 and TCP-AO cannot be read, but the socket is charged for them.
fn has_hidden_options(fd: RawFd) -> bool {
    const OPTION_MEMORY: usize = 6;
    let mut counts = [0; 4 * (OPTION_MEMORY + 1)];
    kernel::get_option(fd, SOL_SOCKET, SO_MEMINFO, &mut counts).is_err()
        || options::integer(&counts, OPTION_MEMORY) != 0
}
