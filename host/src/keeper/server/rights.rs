//! The ports that a session has shown to be its own.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use libc::SOL_SOCKET;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketType, ipproto};
use warmwire_ring::{DatagramRule, PortRange};
use warmwire_stack::{Flow, State};

use super::ports::tcp_socket;
use crate::forward::raw::scoped;
use crate::keeper::protocol::{Hold, Refusal};
use crate::keeper::silence::Item;
use crate::sockopt;

const SO_NETNS_COOKIE: i32 = 71;
const LOOPBACK: u32 = 1;
const TCP_LISTEN: u8 = 10;
const MAX_HOLDS: usize = 1 << 17;

/// What a socket's name entitles its holder to.
struct Binding {
    address: IpAddr,
    /// An IPv6 wildcard that covers IPv4 too.
    dual_stack: bool,
    /// Zero for all.
    interface: u32,
    remote: Option<SocketAddr>,
}

impl Binding {
    fn covers(&self, address: IpAddr, remote: Option<SocketAddr>, interface: Option<u32>) -> bool {
        let is_wildcard = self.address.is_unspecified()
            && (self.dual_stack || self.address.is_ipv6() == address.is_ipv6());
        (is_wildcard || self.address == address)
            && (self.remote.is_none() || self.remote == remote)
            && (self.interface == 0 || interface.is_none_or(|index| index == self.interface))
    }
}

/// What the UDP sockets that came with a request entitle it to. The right ends with the request.
#[derive(Default)]
pub struct Shown(Vec<(u16, Binding)>);

impl Shown {
    /// Closes the sockets, so that the client's own `close` is the last.
    pub fn of(sockets: Vec<OwnedFd>) -> Shown {
        let examined = sockets.iter().filter_map(|it| examine_udp(it.as_fd()));
        Shown(examined.collect())
    }

    /// Gives the port that is missing. Anybody may receive a group.
    fn lacks(&self, interface: u32, rule: DatagramRule) -> Option<u16> {
        let (local, remote) = match rule {
            DatagramRule::Port { local } => (local, None),
            DatagramRule::Flow { local, remote } => (local, Some(remote)),
            _ => return None,
        };
        let covers = |(port, binding): &(u16, Binding)| {
            *port == local.port() && binding.covers(local.ip(), remote, Some(interface))
        };
        (!self.0.iter().any(covers)).then_some(local.port())
    }
}

#[derive(Default)]
pub struct Rights {
    /// Each port with its interface.
    reserved: BTreeSet<(u16, u32)>,
    /// By port, which is also the low bits of a [`Hold`].
    held: HashMap<u16, HashMap<Hold, Binding>>,
    holds: usize,
    serial: u64,
}

impl Rights {
    pub fn add_reserved(&mut self, block: PortRange, interface: u32) {
        (self.reserved).extend(block.ports().map(|port| (port, interface)));
    }

    pub fn remove_reserved(&mut self, block: PortRange, interface: u32) {
        (block.ports()).for_each(|port| _ = self.reserved.remove(&(port, interface)));
    }

    pub fn hold(&mut self, socket: BorrowedFd<'_>) -> Result<Hold, Refusal> {
        let (port, binding) = examine(socket).ok_or(Refusal::NotBound)?;
        if self.holds >= MAX_HOLDS {
            return Err(Refusal::TooMany);
        }
        self.holds += 1;
        self.serial += 1;
        let hold = Hold(self.serial << 16 | u64::from(port));
        self.held.entry(port).or_default().insert(hold, binding);
        Ok(hold)
    }

    pub fn release(&mut self, hold: Hold) {
        let port = hold.0 as u16;
        if let Some(bindings) = self.held.get_mut(&port) {
            self.holds -= usize::from(bindings.remove(&hold).is_some());
            if bindings.is_empty() {
                self.held.remove(&port);
            }
        }
    }

    fn covers(
        &self,
        local: SocketAddr,
        remote: Option<SocketAddr>,
        interface: Option<u32>,
    ) -> bool {
        let mut held = self
            .held
            .get(&local.port())
            .into_iter()
            .flat_map(HashMap::values);
        let mut reserved = (self.reserved).range((local.port(), 0)..=(local.port(), u32::MAX));
        held.any(|binding| binding.covers(local.ip(), remote, interface))
            // On other interfaces too, since a peer's frames may move there.
            || (interface != Some(LOOPBACK) && reserved.next().is_some())
    }

    pub fn covers_flow(&self, flow: &Flow) -> bool {
        self.covers(flow.local, Some(flow.remote), None)
    }

    /// Fails unless the session holds this socket's port, or its flow if it is connected.
    pub fn check_socket(&self, socket: BorrowedFd<'_>) -> Result<(), Refusal> {
        let (port, binding) = examine(socket).ok_or(Refusal::NotBound)?;
        let is_held = self.covers((binding.address, port).into(), binding.remote, None);
        is_held.then_some(()).ok_or(Refusal::NotHeld(port))
    }

    /// Fails unless the session holds some connection or socket with this local end.
    pub fn check_name(&self, socket: BorrowedFd<'_>, name: SocketAddr) -> Result<(), Refusal> {
        let (address, port) = (name.ip().to_canonical(), name.port());
        let mut held = self.held.get(&port).into_iter().flat_map(HashMap::values);
        let is_held = held.any(|binding| binding.covers(address, binding.remote, None));
        (is_held && is_in_our_network(socket))
            .then_some(())
            .ok_or(Refusal::NotHeld(port))
    }

    pub fn check(&self, item: &Item, shown: &Shown) -> Result<(), Refusal> {
        let foreign = match *item {
            _ if !item.is_valid() => return Err(Refusal::Malformed),
            Item::Ports {
                interface,
                address,
                local,
                ..
            } => local
                .ports()
                .find(|&port| !self.covers((address, port).into(), None, Some(interface))),
            Item::Flow(flow) | Item::Exempt(flow) => {
                (!self.covers_flow(&flow)).then_some(flow.local.port())
            }
            Item::Datagrams { interface, rule } => {
                let missing = shown.lacks(interface, rule);
                return missing.map_or(Ok(()), |port| Err(Refusal::NotShown(port)));
            }
        };
        foreign.map_or(Ok(()), |port| Err(Refusal::NotHeld(port)))
    }
}

/// Fails unless this host has `address`. A wildcard gives no right to traffic that passes through.
pub fn check_local(address: IpAddr, interface: u32) -> Result<(), Refusal> {
    let socket = tcp_socket(if address.is_ipv6() {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    })?;
    sockopt::set(&socket, libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, &1)?;
    Ok(net::bind(&socket, &scoped((address, 0).into(), interface))?)
}

/// Anybody can bind any port in a network namespace of their own.
pub fn is_in_our_network(socket: BorrowedFd<'_>) -> bool {
    static OURS: OnceLock<rustix::io::Result<[u8; 8]>> = OnceLock::new();
    let cookie = |socket: BorrowedFd<'_>| sockopt::bytes::<8>(socket, SOL_SOCKET, SO_NETNS_COOKIE);
    let ours = OURS.get().or_else(|| {
        let probe = tcp_socket(AddressFamily::INET).ok()?;
        Some(OURS.get_or_init(|| cookie(probe.as_fd())))
    });
    ours == Some(&cookie(socket))
}

fn examine(socket: BorrowedFd<'_>) -> Option<(u16, Binding)> {
    let state = sockopt::tcp_state(socket).ok()?;
    let remote = match state {
        _ if state == TCP_LISTEN || state == State::Closed as u8 => None,
        _ => Some(plain(net::getpeername(socket).ok()??)?),
    };
    binding_of(socket, remote)
}

fn examine_udp(socket: BorrowedFd<'_>) -> Option<(u16, Binding)> {
    // A raw socket can have the protocol too, and gives that as its port.
    if net::sockopt::socket_type(socket) != Ok(SocketType::DGRAM)
        || net::sockopt::socket_protocol(socket) != Ok(Some(ipproto::UDP))
    {
        return None;
    }
    let remote = net::getpeername(socket).ok().flatten().and_then(plain);
    binding_of(socket, remote)
}

fn plain(name: SocketAddrAny) -> Option<SocketAddr> {
    let name = SocketAddr::try_from(name).ok()?;
    Some(SocketAddr::new(name.ip().to_canonical(), name.port()))
}

fn binding_of(socket: BorrowedFd<'_>, remote: Option<SocketAddr>) -> Option<(u16, Binding)> {
    let local = plain(net::getsockname(socket).ok()?)?;
    let binding = Binding {
        address: local.ip(),
        dual_stack: local.is_ipv6() && net::sockopt::ipv6_v6only(socket) == Ok(false),
        interface: sockopt::get(socket, SOL_SOCKET, libc::SO_BINDTOIFINDEX).ok()? as u32,
        remote,
    };
    (local.port() != 0 && is_in_our_network(socket)).then_some((local.port(), binding))
}
