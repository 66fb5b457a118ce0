//! Giving packets to this host's own TCP and UDP.
//!
//! They arrive by loopback, past the checks that the kernel makes on a packet from the wire. So
//! those checks are made here.

pub mod checksum;
mod packet;
pub mod raw;
pub mod segment;

use std::io::{self, ErrorKind, IoSlice};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use warmwire_ring::descriptor::Descriptor;

use crate::network::netlink::{Channel, Request};
use packet::Packet;

/// How long the kernel's answer about an address is cached, and how many are.
const CACHE_LIFETIME: Duration = Duration::from_millis(20);
const CACHE_ENTRIES: usize = 256;

pub struct Forwarder {
    /// [`raw`] sockets for IPv4 and IPv6, as far as we have them.
    sockets: Vec<Descriptor>,
    routes: Mutex<Routes>,
}

impl Forwarder {
    /// Opens all that it needs now: by the first packet, the program may have no descriptor left.
    pub fn new(sockets: Vec<Descriptor>) -> io::Result<Forwarder> {
        Ok(Forwarder {
            sockets,
            routes: Mutex::new(Routes::open()?),
        })
    }

    pub fn socket(&self, v6: bool) -> Option<BorrowedFd<'_>> {
        self.sockets.get(usize::from(v6)).map(AsFd::as_fd)
    }

    pub fn forward(&self, interface: u32, bytes: &[u8]) -> io::Result<()> {
        let packet =
            Packet::parse(bytes).map_err(|why| io::Error::new(ErrorKind::InvalidData, why))?;
        self.check_addresses(interface, &packet)?;
        let socket = self
            .socket(packet.destination.is_ipv6())
            .ok_or(Errno::PERM)?;
        let parts = [packet.before, &packet.checksum, packet.after].map(IoSlice::new);
        Ok(raw::send(socket, packet.destination, interface, &parts)?)
    }

    pub fn inject(&self, interface: u32, via: IpAddr, bytes: &[u8]) -> io::Result<()> {
        let socket = self.socket(via.is_ipv6()).ok_or(Errno::PERM)?;
        // The lock keeps the socket's choice of interface until it has sent.
        let alone = via.is_multicast().then(|| self.routes.lock());
        if alone.is_some() {
            crate::sockopt::set(
                socket,
                libc::IPPROTO_IPV6,
                libc::IPV6_MULTICAST_IF,
                &interface,
            )?;
        }
        Ok(raw::send(socket, via, interface, &[IoSlice::new(bytes)])?)
    }

    fn check_addresses(&self, interface: u32, packet: &Packet<'_>) -> io::Result<()> {
        let mut routes = self.routes.lock().unwrap_or_else(PoisonError::into_inner);
        let why = if routes.kind(packet.destination, interface)? != libc::RTN_LOCAL {
            "the destination is not an address of this host"
        } else if routes.kind(packet.source, interface)? != libc::RTN_UNICAST {
            "the source is not the address of another host"
        } else {
            return Ok(());
        };
        Err(io::Error::new(ErrorKind::InvalidData, why))
    }
}

/// Asks the kernel for the type of an address: local, unicast, broadcast and so on.
struct Routes {
    channel: Channel,
    known: FxHashMap<(IpAddr, u32), u8>,
    since: Instant,
}

impl Routes {
    fn open() -> io::Result<Routes> {
        Ok(Routes {
            channel: Channel::open(None)?,
            known: FxHashMap::default(),
            since: Instant::now(),
        })
    }

    /// An `RTN_*` value.
    fn kind(&mut self, address: IpAddr, interface: u32) -> io::Result<u8> {
        if self.since.elapsed() > CACHE_LIFETIME || self.known.len() >= CACHE_ENTRIES {
            self.known.clear();
            self.since = Instant::now();
        }
        if let Some(&kind) = self.known.get(&(address, interface)) {
            return Ok(kind);
        }
        let mut header = [0; 12];
        [header[0], header[1]] = match address {
            IpAddr::V4(_) => [libc::AF_INET as u8, 32],
            IpAddr::V6(_) => [libc::AF_INET6 as u8, 128],
        };
        let mut request =
            Request::new(libc::RTM_GETROUTE, 0, &header).with_address(libc::RTA_DST, address);
        if matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()) {
            request = request.with(libc::RTA_OIF, &interface.to_ne_bytes());
        }
        let kind = match self
            .channel
            .ask(request, |route| route.payload.get(7).copied())
        {
            Ok(kinds) => kinds.first().copied().unwrap_or(libc::RTN_UNSPEC),
            // A rule for the local address may still find a way back, so this is no reason to refuse.
            Err(Errno::NETUNREACH | Errno::HOSTUNREACH) => libc::RTN_UNICAST,
            Err(error) => return Err(error.into()),
        };
        self.known.insert((address, interface), kind);
        Ok(kind)
    }
}
