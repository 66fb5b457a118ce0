//! The socket options that TCP implements, and what each means for the stack.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::*;
use rustix::net::SocketFlags;
use smallvec::SmallVec;
use warmwire_stack::{Congestion, ExtraOptions, Keepalive, Options};

use crate::descriptors::tcp_socket;
use crate::sys::kernel;
use crate::transport::Timestamps;

/// The options that the program has set.
#[derive(Clone, Default)]
pub struct SocketOptions {
    /// With the header fields that were set last, for a listener's handshakes.
    pub stack: Options,
    /// Without those that are among the header fields.
    extra: ExtraOptions,
    /// For IPv4 and for IPv6. An IPv6 socket can have both, and carry either.
    pub header_fields: [HeaderFields; 2],
    /// The keepalive parameters that were set, which apply once it is switched on.
    pub keepalive: Option<Keepalive>,
    pub receive_timeout: Option<Duration>,
    pub send_timeout: Option<Duration>,
    pub linger: Linger,
    pub device: Option<u32>,
    pub timestamps: Timestamps,
    /// `TCP_INQ`.
    pub reports_unread: bool,
    /// `SO_ZEROCOPY`, without which `MSG_ZEROCOPY` means nothing.
    pub zero_copy: bool,
    /// The settings that an accepted socket inherits, as they were made.
    pub inherited: Vec<(c_int, c_int, SmallVec<[u8; 16]>)>,
}

/// What the program wants in IP headers, and of ICMP.
#[derive(Clone, Copy, Default)]
pub struct HeaderFields {
    pub traffic_class: u8,
    pub hop_limit: Option<u8>,
    allows_fragments: bool,
    ignores_path_mtu: bool,
    reports_icmp_errors: bool,
}

/// What `SO_LINGER` makes of the last `close`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Linger {
    #[default]
    Off,
    Reset,
    /// The kernel does the waiting, after a hand-off.
    Wait,
}

/// What we make of an option.
#[derive(PartialEq, Eq)]
pub enum Effect {
    /// It is among the socket's options, or means nothing to an offloaded connection. Accepted sockets inherit it.
    Inherited,
    /// It concerns the socket itself, or this moment.
    Own,
    Unsupported,
    /// We do not implement it, which is as well while it has the value of a new socket's.
    Unknown,
}

/// What [`apply`] needs to know of the socket.
pub struct Context {
    /// Its placeholder, which has accepted the option.
    pub fd: RawFd,
    /// It neither connects nor listens yet.
    pub is_unconnected: bool,
    pub can_hand_off: bool,
    pub default_keepalive: Keepalive,
}

impl SocketOptions {
    /// The stack's options for a connection with this peer.
    #[inline]
    pub fn towards(&self, remote: SocketAddr) -> Options {
        let HeaderFields {
            traffic_class,
            hop_limit,
            ..
        } = self.header_fields[usize::from(remote.is_ipv6())];
        Options {
            traffic_class,
            hop_limit,
            ..self.stack.clone()
        }
    }

    /// The stack's extra options for a connection over IPv4 or IPv6.
    #[inline]
    pub fn extra(&self, v6: bool) -> ExtraOptions {
        let (mut extra, fields) = (self.extra, self.header_fields[usize::from(v6)]);
        extra.allows_fragments = fields.allows_fragments;
        extra.ignores_path_mtu = fields.ignores_path_mtu;
        extra.reports_icmp_errors = fields.reports_icmp_errors;
        extra
    }

    /// Records a setting for accepted sockets to inherit.
    pub fn pass_on(&mut self, option: (c_int, c_int), value: &[u8]) {
        (self.inherited).retain(|(level, name, _)| (*level, *name) != option);
        self.inherited.push((option.0, option.1, value.into()));
    }

    /// Sets the inheritable options on another socket.
    pub fn replay(&self, fd: RawFd) {
        for (level, name, value) in &self.inherited {
            let _ = kernel::set_option(fd, *level, *name, value);
            if (*level, *name) == (libc::IPPROTO_IP, libc::IP_TOS) {
                // It sets the priority too, which is not inherited.
                let _ = kernel::set_option(fd, libc::SOL_SOCKET, libc::SO_PRIORITY, &[0; 4]);
            }
        }
    }
}

/// Options that a hand-off would undo, or fail on, if the placeholder had them first.
pub fn conflicts_with_hand_off(level: c_int, name: c_int) -> bool {
    matches!(
        (level, name),
        (
            SOL_SOCKET,
            SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_LOCK_FILTER
        ) | (IPPROTO_TCP, TCP_REPAIR | TCP_MD5SIG | TCP_MD5SIG_EXT)
    )
}

/// Whether an option that the kernel has accepted on `fd` reads back as on a new socket.
///
/// Only a plain number counts. The getter of a structure may not show all that setting it does.
pub fn is_at_default(fd: RawFd, v6: bool, (level, name): (c_int, c_int), value: &[u8]) -> bool {
    let read = |fd| {
        let mut bytes = [0; 16];
        kernel::get_option(fd, level, name, &mut bytes).map(|len| (len, bytes))
    };
    value.len() <= size_of::<u64>()
        && read(fd).is_ok_and(|ours| {
            tcp_socket(v6, SocketFlags::CLOEXEC).and_then(|new| read(new.as_raw_fd())) == Ok(ours)
        })
}

/// The `index`th `int`. IP options may be given as a single byte.
pub fn integer(value: &[u8], index: usize) -> c_int {
    match value.get(4 * index..).and_then(<[u8]>::first_chunk) {
        Some(bytes) => c_int::from_ne_bytes(*bytes),
        None => value.first().map_or(0, |&byte| byte.into()),
    }
}

/// Acts on an option. `value` is its first bytes.
pub fn apply(
    options: &mut SocketOptions,
    option: (c_int, c_int),
    value: &[u8],
    context: &Context,
) -> Effect {
    let number = integer(value, 0);
    let positive = u32::try_from(number).ok().filter(|&number| number > 0);
    let seconds = Duration::from_secs(positive.unwrap_or(0).into());
    let read_back = |name| kernel::get_int_option(context.fd, option.0, name).unwrap_or(0) as usize;
    let keepalive = options.keepalive.get_or_insert(context.default_keepalive);
    let stack = &mut options.stack;
    let header_fields = &mut options.header_fields[usize::from(option.0 == IPPROTO_IPV6)];
    match option {
        (SOL_SOCKET, SO_KEEPALIVE) => stack.keepalive = (number != 0).then_some(*keepalive),
        (IPPROTO_TCP, TCP_KEEPIDLE) => keepalive.idle = seconds,
        (IPPROTO_TCP, TCP_KEEPINTVL) => keepalive.interval = seconds,
        (IPPROTO_TCP, TCP_KEEPCNT) => keepalive.probes = number as u32,
        (SOL_SOCKET, SO_SNDBUF | SO_SNDBUFFORCE) => stack.send_buffer = Some(read_back(SO_SNDBUF)),
        (SOL_SOCKET, SO_RCVBUF | SO_RCVBUFFORCE) => {
            stack.receive_buffer = Some(read_back(SO_RCVBUF))
        }
        (SOL_SOCKET, SO_RCVLOWAT) => stack.receive_low_water = read_back(SO_RCVLOWAT),
        (SOL_SOCKET, SO_RCVTIMEO | SO_RCVTIMEO_NEW) => options.receive_timeout = timeout(value),
        (SOL_SOCKET, SO_SNDTIMEO | SO_SNDTIMEO_NEW) => options.send_timeout = timeout(value),
        (SOL_SOCKET, SO_LINGER) => {
            options.linger = match (number, integer(value, 1)) {
                (0, _) => Linger::Off,
                (_, 0) => Linger::Reset,
                _ => Linger::Wait,
            }
        }
        (SOL_SOCKET, SO_BINDTODEVICE | SO_BINDTOIFINDEX) => {
            let device = Some(read_back(SO_BINDTOIFINDEX) as u32).filter(|&index| index != 0);
            if device != options.device && !context.is_unconnected {
                return Effect::Unsupported;
            }
            options.device = device;
        }
        // It would let a buffer grow again.
        (SOL_SOCKET, SO_BUF_LOCK) if stack.send_buffer.or(stack.receive_buffer).is_some() => {
            return Effect::Unsupported;
        }
        // A send with `MSG_ZEROCOPY` hands the connection off.
        (SOL_SOCKET, SO_ZEROCOPY) if number == 0 || context.can_hand_off => {
            options.zero_copy = number != 0
        }
        (level, name) if Timestamps::is_option(level, name) => {
            options.timestamps.set(name, number);
            if !options.timestamps.is_implemented() {
                return Effect::Unsupported;
            }
        }
        (IPPROTO_TCP, TCP_NODELAY) => stack.no_delay = number != 0,
        (IPPROTO_TCP, TCP_INQ) => options.reports_unread = number != 0,
        (IPPROTO_TCP, TCP_THIN_LINEAR_TIMEOUTS) => options.extra.thin_linear_timeouts = number != 0,
        (IPPROTO_TCP, TCP_WINDOW_CLAMP) => {
            options.extra.window_clamp = NonZeroU32::new(read_back(TCP_WINDOW_CLAMP) as u32)
        }
        (IPPROTO_TCP, TCP_LINGER2) => {
            options.extra.fin_timeout = match number {
                ..0 => Some(0),
                0 => None,
                _ => Some(read_back(TCP_LINGER2).min(u8::MAX.into()) as u8),
            }
        }
        (IPPROTO_TCP, TCP_CORK) => stack.cork = number != 0,
        (IPPROTO_TCP, TCP_MAXSEG) => stack.max_segment = positive.map(|size| size as u16),
        (IPPROTO_TCP, TCP_SYNCNT) => stack.syn_retries = Some(number as u8),
        (IPPROTO_TCP, TCP_NOTSENT_LOWAT) => {
            stack.not_sent_low_water = positive.map(|bytes| bytes as usize)
        }
        (IPPROTO_TCP, TCP_USER_TIMEOUT) => {
            stack.user_timeout = positive.map(|millis| Duration::from_millis(millis.into()))
        }
        (IPPROTO_TCP, TCP_DEFER_ACCEPT) => {
            stack.defer_accept =
                positive.map(|_| Duration::from_secs(read_back(TCP_DEFER_ACCEPT) as u64));
            return Effect::Own;
        }
        (IPPROTO_TCP, TCP_CONGESTION) => match value.split(|&byte| byte == 0).next() {
            Some(b"cubic") => stack.congestion = Congestion::Cubic,
            Some(b"reno") => stack.congestion = Congestion::Reno,
            _ => return Effect::Unsupported,
        },
        (IPPROTO_IP, IP_TOS) | (IPPROTO_IPV6, IPV6_TCLASS) => {
            stack.traffic_class = number.max(0) as u8;
            header_fields.traffic_class = stack.traffic_class;
        }
        (IPPROTO_IP, IP_TTL) | (IPPROTO_IPV6, IPV6_UNICAST_HOPS) => {
            stack.hop_limit = u8::try_from(number).ok();
            header_fields.hop_limit = stack.hop_limit;
        }
        // In every mode, Linux's TCP over IPv4 follows an ICMP message that does come.
        (IPPROTO_IP, IP_MTU_DISCOVER) => {
            header_fields.allows_fragments = !matches!(number, IP_PMTUDISC_WANT | IP_PMTUDISC_DO)
        }
        (IPPROTO_IPV6, IPV6_MTU_DISCOVER) => {
            header_fields.ignores_path_mtu =
                matches!(number, IPV6_PMTUDISC_INTERFACE | IPV6_PMTUDISC_OMIT)
        }
        (IPPROTO_IP, IP_RECVERR) | (IPPROTO_IPV6, IPV6_RECVERR) => {
            header_fields.reports_icmp_errors = number != 0
        }
        (
            SOL_SOCKET,
            SO_REUSEADDR | SO_REUSEPORT | SO_BUSY_POLL | SO_PREFER_BUSY_POLL | SO_BUSY_POLL_BUDGET,
        )
        | (SOL_SOCKET, SO_BROADCAST | SO_DEBUG | SO_INCOMING_CPU)
        | (IPPROTO_IP, IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT)
        | (IPPROTO_IPV6, IPV6_V6ONLY | IPV6_FREEBIND) => {}
        // Linux takes these on a TCP socket, and does nothing for them.
        (IPPROTO_TCP, TCP_THIN_DUPACK)
        | (SOL_SOCKET, SO_NO_CHECK | SO_RXQ_OVFL)
        | (IPPROTO_IP, IP_MULTICAST_LOOP | IP_MULTICAST_ALL | IP_RECVORIGDSTADDR)
        | (IPPROTO_IPV6, IPV6_MULTICAST_LOOP | IPV6_MULTICAST_ALL) => {}
        // A server need not give out cookies: clients then make an ordinary handshake.
        (IPPROTO_TCP, TCP_QUICKACK | TCP_FASTOPEN) => return Effect::Own,
        (SOL_SOCKET, SO_PRIORITY) => return Effect::Own,
        // Defaults that programs often set, or that do not read back.
        (SOL_SOCKET, SO_OOBINLINE | SO_DONTROUTE | SO_MARK)
        | (IPPROTO_TCP, TCP_FASTOPEN_CONNECT)
        | (IPPROTO_IP, IP_TRANSPARENT)
        | (IPPROTO_IPV6, IPV6_TRANSPARENT | IPV6_MTU)
            if number == 0 =>
        {
            return Effect::Own;
        }
        (IPPROTO_IP, IP_OPTIONS) if value.is_empty() => return Effect::Own,
        _ => return Effect::Unknown,
    }
    if let Some(active) = &mut stack.keepalive {
        *active = *keepalive;
    }
    Effect::Inherited
}

/// A `timeval`: zero waits for ever, and a negative one not at all.
fn timeout(value: &[u8]) -> Option<Duration> {
    let word = |at: usize| {
        value
            .get(at..)
            .and_then(<[u8]>::first_chunk)
            .map_or(0, |bytes| i64::from_ne_bytes(*bytes))
    };
    match (word(0), word(8)) {
        (0, 0) => None,
        (..0, _) => Some(Duration::ZERO),
        (seconds, micros) => Some(Duration::new(seconds as u64, micros as u32 * 1000)),
    }
}
