//! What a datagram socket has beyond [`Socket`](super::Socket).

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{
    IP_PKTINFO, IP_TOS, IP_TTL, IPV6_HOPLIMIT, IPV6_PKTINFO, IPV6_TCLASS, SOL_IP, SOL_IPV6,
};
use rustix::io::Result;

use super::{Blocked, control};
use crate::sys::Instant;
use crate::sys::message::Message;
use crate::sys::outcome::Outcome;

pub trait DatagramSocket {
    /// `apply` makes the program's own call on a descriptor. `address` is `None` if it is not a whole
    /// internet address.
    fn bind(&self, address: Option<SocketAddr>, apply: &dyn Fn(RawFd) -> Result<()>)
    -> Outcome<()>;

    /// Like [`bind`](Self::bind).
    fn connect(&self, peer: Option<SocketAddr>, apply: &dyn Fn(RawFd) -> Result<()>)
    -> Outcome<()>;

    /// Fails with `EAGAIN` while a ring is full, which ends soon and without notice.
    fn send(&self, request: &Outbound) -> Outcome<usize>;

    /// Lets the datagrams leave that were not [the last](Outbound::is_last).
    fn flush(&self);

    /// The ring has stayed full, so the real call will send the datagram.
    fn note_left_to_kernel(&self, request: &Outbound);

    /// A receive with `MSG_ERRQUEUE`, which never waits.
    fn receive_error(&self, request: &mut Inbound) -> Outcome<()>;

    /// `SIOCGSTAMP`.
    fn last_arrival(&self) -> Outcome<Duration>;

    /// It may skip the kernel's queue unless it is `thorough`.
    fn receive(&self, request: &mut Inbound, thorough: bool) -> Outcome<Option<Blocked>>;

    /// As [`Socket::spin`](super::Socket::spin). True if `request` has its datagram.
    fn spin(&self, request: &mut Inbound, has_slept: bool) -> Option<(Instant, bool)>;
}

/// One datagram to send.
pub struct Outbound<'a> {
    pub buffers: &'a [IoSlice<'a>],
    pub to: Option<SocketAddr>,
    pub flags: c_int,
    pub control: &'a [u8],
    /// `None` if it has a control message that only the kernel can serve.
    pub overrides: Option<Overrides>,
    /// Whether its control messages are IPv6's, if it has any.
    pub controls_v6: Option<bool>,
    /// No more of a batch follow.
    pub is_last: bool,
}

/// What control messages set for one datagram, in place of the socket's options.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Overrides {
    pub source: Option<IpAddr>,
    /// Zero for none.
    pub interface: u32,
    pub hops: Option<u8>,
    pub class: Option<u8>,
}

/// Room for one datagram, and then what it was.
pub struct Inbound<'a, 'b> {
    pub buffers: &'a mut [IoSliceMut<'b>],
    pub control: &'a mut [u8],
    pub flags: c_int,
    /// The call reports neither control messages nor that it had no room for them.
    pub is_bare: bool,
    /// The call has received datagrams already, so an error is left for the next.
    pub has_begun: bool,
    pub message: Message,
}

impl<'a> Outbound<'a> {
    pub fn new(
        buffers: &'a [IoSlice<'a>],
        to: Option<SocketAddr>,
        flags: c_int,
        control: &'a [u8],
    ) -> Self {
        let mut request = Self {
            buffers,
            to,
            flags,
            control,
            overrides: Some(Overrides::default()),
            controls_v6: None,
            is_last: true,
        };
        if control::messages(control)
            .any(|message| message.and_then(|it| request.follow(it)).is_none())
        {
            request.overrides = None;
        }
        request
    }

    fn follow(&mut self, (level, kind, data): (c_int, c_int, &[u8])) -> Option<()> {
        let overrides = self.overrides.as_mut()?;
        let number = || u8::try_from(c_int::from_ne_bytes(data.try_into().ok()?)).ok();
        let word = |at: usize| data.get(at..)?.first_chunk::<4>().copied();
        let mut name = |source: IpAddr, interface| {
            overrides.source = Some(source).filter(|it| !it.to_canonical().is_unspecified());
            overrides.interface = u32::from_ne_bytes(interface);
        };
        match (level, kind, data.len()) {
            _ if control::send_points(level, kind, data).is_some() => return Some(()),
            (SOL_IP, IP_PKTINFO, 12) => name(word(4)?.into(), word(0)?),
            (SOL_IPV6, IPV6_PKTINFO, 20) => {
                let source = IpAddr::from(*data.first_chunk::<16>()?).to_canonical();
                name(source, word(16)?);
                // With a mapped address, it serves an IPv4 destination.
                let is_v6 = source.is_ipv6();
                return (*self.controls_v6.get_or_insert(is_v6) == is_v6).then_some(());
            }
            (SOL_IP, IP_TTL, _) => overrides.hops = Some(number().filter(|&hops| hops > 0)?),
            (SOL_IPV6, IPV6_HOPLIMIT, _) => overrides.hops = Some(number()?),
            (SOL_IP, IP_TOS, 1) => overrides.class = Some(data[0]),
            (SOL_IP, IP_TOS, _) | (SOL_IPV6, IPV6_TCLASS, _) => overrides.class = Some(number()?),
            _ => return None,
        }
        let is_v6 = level == SOL_IPV6;
        (*self.controls_v6.get_or_insert(is_v6) == is_v6).then_some(())
    }
}
