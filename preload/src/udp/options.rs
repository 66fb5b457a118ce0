//! The socket options that matter to a ring. The kernel's socket takes each first, and checks it.

use std::ffi::c_int;
use std::net::Ipv4Addr;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::*;
use rustix::net::sockopt;

use crate::sys::kernel;
use crate::transport::Timestamps;

/// What libc lacks.
const IP_LOCAL_PORT_RANGE: c_int = 51;
const IP_RECVERR_RFC4884: c_int = 26;
const IPV6_RECVERR_RFC4884: c_int = 31;

#[derive(Clone, Default)]
pub struct Options {
    /// For IPv4, and for IPv6.
    pub families: [Family; 2],
    pub reuses_address: bool,
    pub reuses_port: bool,
    pub receive_timeout: Option<Duration>,
    pub reports_drops: bool,
    pub timestamps: Timestamps,
    /// `SO_SELECT_ERR_QUEUE`.
    pub has_urgent_errors: bool,
    /// The address in `IP_MULTICAST_IF`.
    pub group_source: Option<Ipv4Addr>,
    /// `IPV6_MTU`.
    pub mtu: Option<u32>,
    pub has_port_range: bool,
    /// A bit for each option in force that only the kernel can apply to a send.
    pub kernel_sends: u8,
}

#[derive(Clone, Copy, Default)]
pub struct Family {
    pub class: u8,
    pub hops: Option<u8>,
    pub group_hops: Option<u8>,
    pub group_interface: u32,
    pub avoids_loop: bool,
    /// `IP_MULTICAST_ALL` is off.
    pub hears_only_own_groups: bool,
    pub may_fragment: bool,
    pub queues_errors: bool,
    pub reports_info: bool,
    pub reports_hops: bool,
    pub reports_class: bool,
    pub reports_destination: bool,
}

impl Options {
    pub fn family(&self, is_v6: bool) -> &Family {
        &self.families[usize::from(is_v6)]
    }

    pub fn may_share_port(&self) -> bool {
        self.reuses_address || self.reuses_port
    }

    /// Follows an option that `fd` has just taken with this value. False if a ring cannot.
    /// A trial needs no socket, and gives -1.
    pub fn follow(&mut self, fd: RawFd, level: c_int, name: c_int, value: &[u8]) -> bool {
        let read = || (fd >= 0).then(|| kernel::get_int_option(fd, level, name));
        let number = || read().and_then(Result::ok).unwrap_or(0);
        let given = |at: usize| value.get(at..).and_then(<[u8]>::first_chunk::<4>).copied();
        let is_default = given(0).map(c_int::from_ne_bytes) == Some(-1);
        let hops = || (!is_default).then(|| number() as u8);
        let mut for_kernel = |bit: u8, is_on: bool| {
            self.kernel_sends = self.kernel_sends & !(1 << bit) | u8::from(is_on) << bit;
        };
        let family = &mut self.families[usize::from(level == IPPROTO_IPV6)];
        match (level, name) {
            (SOL_SOCKET, SO_REUSEADDR) => self.reuses_address = number() != 0,
            (SOL_SOCKET, SO_REUSEPORT) => self.reuses_port = number() != 0,
            (SOL_SOCKET, SO_RCVTIMEO | SO_RCVTIMEO_NEW) => {
                let timeout = sockopt::socket_timeout(kernel::borrow(fd), sockopt::Timeout::Recv);
                self.receive_timeout = timeout.ok().flatten();
            }
            (SOL_SOCKET, SO_RXQ_OVFL) => self.reports_drops = number() != 0,
            _ if Timestamps::is_option(level, name) => {
                (self.timestamps).set(name, given(0).map_or(0, c_int::from_ne_bytes));
                return self.timestamps.is_implemented();
            }
            (SOL_SOCKET, SO_SELECT_ERR_QUEUE) => self.has_urgent_errors = number() != 0,
            (SOL_SOCKET, SO_MARK) => for_kernel(0, number() != 0),
            (SOL_SOCKET, SO_DONTROUTE) => for_kernel(1, number() != 0),
            (SOL_SOCKET, SO_MAX_PACING_RATE) => for_kernel(2, number() != -1),
            (SOL_UDP, UDP_SEGMENT) => for_kernel(3, number() != 0),
            (IPPROTO_IP, IP_UNICAST_IF) => for_kernel(4, number() != 0),
            (IPPROTO_IPV6, IPV6_UNICAST_IF) => for_kernel(5, number() != 0),
            (SOL_SOCKET, SO_TXTIME) => for_kernel(6, true),
            (IPPROTO_IP, IP_TOS) | (IPPROTO_IPV6, IPV6_TCLASS) => family.class = number() as u8,
            (IPPROTO_IP, IP_TTL) | (IPPROTO_IPV6, IPV6_UNICAST_HOPS) => family.hops = hops(),
            (IPPROTO_IP, IP_MULTICAST_TTL) | (IPPROTO_IPV6, IPV6_MULTICAST_HOPS) => {
                family.group_hops = hops();
            }
            (IPPROTO_IP, IP_MULTICAST_IF) => {
                // An `in_addr`, an `ip_mreq` or an `ip_mreqn`.
                let source = given(4).or(given(0)).map(Ipv4Addr::from);
                self.group_source = source.filter(|source| !source.is_unspecified());
                family.group_interface = given(8).map_or(0, u32::from_ne_bytes);
            }
            (IPPROTO_IPV6, IPV6_MULTICAST_IF) => family.group_interface = number() as u32,
            (IPPROTO_IP, IP_MULTICAST_LOOP) | (IPPROTO_IPV6, IPV6_MULTICAST_LOOP) => {
                family.avoids_loop = number() == 0;
            }
            (IPPROTO_IP, IP_MULTICAST_ALL) | (IPPROTO_IPV6, IPV6_MULTICAST_ALL) => {
                family.hears_only_own_groups = number() == 0;
            }
            (IPPROTO_IP, IP_MTU_DISCOVER) => {
                let sets_flag = [IP_PMTUDISC_WANT, IP_PMTUDISC_DO, IP_PMTUDISC_PROBE];
                family.may_fragment = !sets_flag.contains(&number());
            }
            (IPPROTO_IP, IP_RECVERR) | (IPPROTO_IPV6, IPV6_RECVERR) => {
                family.queues_errors = number() != 0;
            }
            (IPPROTO_IP, IP_PKTINFO) | (IPPROTO_IPV6, IPV6_RECVPKTINFO) => {
                family.reports_info = number() != 0;
            }
            (IPPROTO_IP, IP_RECVTTL) | (IPPROTO_IPV6, IPV6_RECVHOPLIMIT) => {
                family.reports_hops = number() != 0;
            }
            (IPPROTO_IP, IP_RECVTOS) | (IPPROTO_IPV6, IPV6_RECVTCLASS) => {
                family.reports_class = number() != 0;
            }
            (IPPROTO_IP, IP_RECVORIGDSTADDR) | (IPPROTO_IPV6, IPV6_RECVORIGDSTADDR) => {
                family.reports_destination = number() != 0;
            }
            (IPPROTO_IPV6, IPV6_MTU) => {
                self.mtu = given(0).map(u32::from_ne_bytes).filter(|&mtu| mtu != 0);
            }
            (IPPROTO_IP, IP_LOCAL_PORT_RANGE) => self.has_port_range = number() != 0,
            _ => return needs_nothing(level, name) || is_switched_off(level, name, value),
        }
        true
    }
}

/// The kernel's socket does all that it asks for, or it is read from there when needed.
fn needs_nothing(level: c_int, name: c_int) -> bool {
    let names: &[c_int] = match level {
        SOL_SOCKET => &[
            SO_RCVBUF,
            SO_RCVBUFFORCE,
            SO_SNDBUF,
            SO_SNDBUFFORCE,
            SO_SNDTIMEO,
            SO_SNDTIMEO_NEW,
            SO_RCVLOWAT,
            SO_BINDTODEVICE,
            SO_BINDTOIFINDEX,
            SO_BROADCAST,
            SO_BSDCOMPAT,
            SO_BUSY_POLL,
            SO_BUSY_POLL_BUDGET,
            SO_PREFER_BUSY_POLL,
            SO_DEBUG,
            SO_INCOMING_CPU,
            SO_KEEPALIVE,
            SO_LINGER,
            SO_NO_CHECK,
            SO_PRIORITY,
            SO_ZEROCOPY,
        ],
        IPPROTO_IP => &[IP_FREEBIND, IP_BIND_ADDRESS_NO_PORT, IP_RECVERR_RFC4884],
        IPPROTO_IPV6 => &[
            IPV6_V6ONLY,
            IPV6_FREEBIND,
            IPV6_MTU_DISCOVER,
            IPV6_DONTFRAG,
            IPV6_RECVERR_RFC4884,
        ],
        // Programs set these on any socket, and the kernel refuses them.
        IPPROTO_TCP => return true,
        _ => &[],
    };
    names.contains(&name)
}

/// Switching one of these on ends offload, so they are off already.
fn is_switched_off(level: c_int, name: c_int, value: &[u8]) -> bool {
    let switches = [
        (SOL_UDP, UDP_CORK),
        (SOL_UDP, UDP_GRO),
        (IPPROTO_IP, IP_TRANSPARENT),
        (IPPROTO_IP, IP_RECVOPTS),
        (IPPROTO_IPV6, IPV6_TRANSPARENT),
    ];
    switches.contains(&(level, name)) && value.starts_with(&[0; 4])
}
