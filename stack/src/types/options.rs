use std::num::NonZeroU32;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The socket options that the stack acts on. A connection inherits its listener's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// `TCP_NODELAY`.
    pub no_delay: bool,
    /// `TCP_CORK`.
    pub cork: bool,
    /// `TCP_MAXSEG`.
    pub max_segment: Option<u16>,
    /// `SO_SNDBUF` as `getsockopt` reads it back, doubled. `None` autotunes.
    pub send_buffer: Option<usize>,
    /// `SO_RCVBUF` as `getsockopt` reads it back, doubled. `None` autotunes.
    pub receive_buffer: Option<usize>,
    /// `SO_RCVLOWAT`. Zero means one.
    pub receive_low_water: usize,
    /// `TCP_NOTSENT_LOWAT`.
    pub not_sent_low_water: Option<usize>,
    /// `SO_KEEPALIVE` and its parameters.
    pub keepalive: Option<Keepalive>,
    /// `TCP_USER_TIMEOUT`.
    pub user_timeout: Option<Duration>,
    /// `TCP_DEFER_ACCEPT`.
    pub defer_accept: Option<Duration>,
    /// `TCP_SYNCNT`.
    pub syn_retries: Option<u8>,
    /// `TCP_CONGESTION`.
    pub congestion: Congestion,
    /// `IP_TOS` or `IPV6_TCLASS`. The two ECN bits are ignored.
    pub traffic_class: u8,
    /// `IP_TTL` or `IPV6_UNICAST_HOPS`.
    pub hop_limit: Option<u8>,
}

/// The rarer socket options. They are set apart from [`Options`], and are in no snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExtraOptions {
    /// `TCP_WINDOW_CLAMP`: the largest window to offer.
    pub window_clamp: Option<NonZeroU32>,
    /// `TCP_LINGER2`: the seconds that a closed connection waits for the peer's FIN. With zero, it
    /// resets instead.
    pub fin_timeout: Option<u8>,
    /// `TCP_THIN_LINEAR_TIMEOUTS`.
    pub thin_linear_timeouts: bool,
    /// `IP_RECVERR` or `IPV6_RECVERR`: an ICMP error fails the next call, though the connection goes on.
    pub reports_icmp_errors: bool,
    /// `IP_MTU_DISCOVER`: IPv4 segments leave without the don't-fragment flag.
    pub allows_fragments: bool,
    /// `IPV6_MTU_DISCOVER`: ICMP does not lower the path MTU.
    pub ignores_path_mtu: bool,
}

/// When to probe a silent peer, and when to give up on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keepalive {
    /// `TCP_KEEPIDLE`.
    pub idle: Duration,
    /// `TCP_KEEPINTVL`.
    pub interval: Duration,
    /// `TCP_KEEPCNT`.
    pub probes: u32,
}

impl Default for Keepalive {
    fn default() -> Self {
        Self {
            idle: Duration::from_secs(7200),
            interval: Duration::from_secs(75),
            probes: 9,
        }
    }
}

/// A congestion controller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Congestion {
    /// RFC 9438.
    #[default]
    Cubic,
    /// RFC 5681.
    Reno,
}
