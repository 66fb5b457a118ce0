//! A port that the program has chosen, or has looked up after `bind`, and may connect from.
//!
//! `bind` steers it, so that `connect` has no rule to wait for. Where that cannot be done, the kernel
//! makes the connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::io::Errno;
use smallvec::SmallVec;
use warmwire_host::diag::Occupant;
use warmwire_host::handoff::{self, Placement};
use warmwire_host::network::Route;
use warmwire_stack::{ConnectionId, Flow, ListenAddress, Options};

use super::Tcp;
use super::attributes::Attributes;
use super::claims::{Claim, Enquiry, Subject};
use super::lane::{Lease, Locked, Refusal, TcpLane};
use super::socket::is_on;
use crate::descriptors::{File, Reason};
use crate::sys::{cancel, kernel};

/// A wildcard is steered on this many interfaces, those with a gateway first.
const MOST_INTERFACES: usize = 4;
/// Anybody can take a claim, but only the privileged can share a port below this.
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// How long `listen` waits for another process to remove its rule for the port.
const CLAIM_WAITS: usize = 25;
const CLAIM_WAIT: Duration = Duration::from_micros(200);

/// What a process's source ports have in common.
#[derive(Default)]
pub struct SourcePorts {
    enquiry: Enquiry,
    /// A socket with `SO_REUSEPORT` has connected. Until one has, such sockets are taken for a
    /// server's, whose siblings a rule would disturb.
    connects_with_reuse_port: AtomicBool,
}

pub struct SourcePort {
    /// The socket's name, which may be a wildcard.
    pub address: SocketAddr,
    name: ListenAddress,
    /// The program named the port, and so may bind it again.
    is_fixed: bool,
    /// Other sockets may have the port too.
    is_shared: bool,
    reuses_port: bool,
    leases: SmallVec<[Lease; 1]>,
    /// Keeps other preloaded processes off the flow. It is ready for `connect` to take.
    claim: Option<Claim>,
}

/// What a socket has if it is bound to `address`.
pub fn name_of(file: &File, address: SocketAddr) -> ListenAddress {
    let ip = address.ip().to_canonical();
    ListenAddress {
        port: address.port(),
        address: Some(ip).filter(|ip| !ip.is_unspecified()),
        ipv4: ip.is_ipv4()
            || (ip.is_unspecified() && !is_on(file, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY)),
        ipv6: ip.is_ipv6(),
    }
}

impl SourcePort {
    /// Steers the port of a socket whose placeholder has just been bound, if it has got one.
    pub fn open(tcp: &Tcp, socket: &Attributes, is_fixed: bool) -> Option<Box<Self>> {
        let file = &socket.file;
        let name = |fd| SocketAddr::try_from(rustix::net::getsockname(kernel::borrow(fd))?);
        let address = file.with_fd(name).ok().filter(|it| it.port() != 0)?;
        let is_local = address.ip().to_canonical().is_loopback();
        let has = |option| !is_local && is_on(file, libc::SOL_SOCKET, option);
        let reuses_port = has(libc::SO_REUSEPORT);
        let mut port = Box::new(Self {
            address,
            name: name_of(file, address),
            is_fixed,
            is_shared: reuses_port || has(libc::SO_REUSEADDR),
            reuses_port,
            leases: SmallVec::new(),
            claim: None,
        });
        if !is_local && (!reuses_port || tcp.source_ports.connects_with_reuse_port.load(Relaxed)) {
            port.steer(tcp, socket);
        }
        Some(port)
    }

    fn steer(&mut self, tcp: &Tcp, socket: &Attributes) {
        let Some(host) = tcp.open_host() else {
            return;
        };
        let name = ListenAddress {
            ipv4: self.name.ipv4 && !host.is_filtered(false),
            ipv6: self.name.ipv6 && !host.is_filtered(true),
            ..self.name
        };
        let device = socket.options().device.or(match self.address {
            SocketAddr::V6(address) if address.scope_id() != 0 => Some(address.scope_id()),
            _ => None,
        });
        let is_suitable = |lane: &&TcpLane| {
            (name.ipv4 || name.ipv6)
                && (lane.capabilities.steals || host.privileges.net_admin)
                && device.is_none_or(|device| device == lane.interface.index)
                && makes_handshakes(lane, &name)
        };
        let lanes: SmallVec<[_; 16]> = tcp.lanes().filter(is_suitable).collect();
        let mut interfaces: SmallVec<[_; 16]> = lanes.iter().map(|it| it.interface.index).collect();
        interfaces.sort_unstable();
        interfaces.dedup();
        if interfaces.len() > MOST_INTERFACES {
            interfaces.sort_by_cached_key(|&it| host.network.lock().gateways(it).is_empty());
        }
        for interface in interfaces.into_iter().take(MOST_INTERFACES) {
            let lanes = lanes.iter().filter(|it| it.interface.index == interface);
            let lanes: SmallVec<[_; 16]> = lanes.copied().collect();
            let lane = match lanes.iter().find(|it| it.lock_only().steers(&name)) {
                Some(lane) => lane,
                // Even a moment's claim could send that listener to the kernel.
                None if self.reuses_port && has_listener(lanes[0], &name) => continue,
                None => tcp.thread_lane(&lanes),
            };
            (self.leases).extend(lane.lease(&name, &socket.file, self.is_shared));
        }
        if self.is_shared && !self.leases.is_empty() {
            self.claim = Claim::prepare();
        }
    }

    /// Starts a handshake on the lane that has the port. `routed` is the calling thread's lane.
    pub fn connect(
        &mut self,
        tcp: &Tcp,
        (routed, route): (&TcpLane, &Route),
        remote: SocketAddr,
        options: &Options,
    ) -> Result<(Locked, ConnectionId), Refusal> {
        let local = SocketAddr::new(route.source, self.address.port());
        let flow = Flow { local, remote };
        if let Err(reason) = routed.may_connect(&flow) {
            // The one wait for a rule: the answer to the kernel's SYN must meet the firewall.
            let give_up = || {
                tcp.lanes()
                    .for_each(|it| it.give_up_chosen_port(&self.name))
            };
            cancel::shielded(give_up);
            return Err(reason.into());
        }
        if self.reuses_port {
            (tcp.source_ports.connects_with_reuse_port).store(true, Relaxed);
        }
        let is_it = |it: &Lease| it.local == local && it.lane.interface.index == route.interface;
        let lease = self.leases.iter().position(is_it);
        let lane = lease.and_then(|index| tcp.lane(self.leases[index].lane.index));
        if self.is_shared {
            self.check_processes(tcp, flow, lane.is_some())?;
            if !lane.is_some_and(|lane| lane.lock().is_alone_on(local)) {
                check_kernel(routed, &flow)?;
            }
        }
        let mut locked = lane.unwrap_or(routed).lock();
        let (state, port) = locked.parts();
        let id = state.connect_from(port.now, route, flow, options, self.is_shared)?;
        (self.leases.iter()).for_each(|lease| lease.set_lingers(self.is_fixed));
        Ok((locked, id))
    }

    /// Fails if another preloaded process carries the flow.
    fn check_processes(&mut self, tcp: &Tcp, flow: Flow, is_steered: bool) -> Result<(), Refusal> {
        let subject = Subject::Flow(flow);
        // One that has been taken cannot be taken again, for another `connect` of this socket.
        let is_claimed = match self
            .claim
            .as_ref()
            .filter(|_| is_steered)
            .map(|it| it.take(subject))
        {
            Some(Ok(())) => false,
            Some(Err(Errno::ADDRINUSE)) => true,
            _ => tcp.source_ports.enquiry.is_claimed(subject),
        };
        match is_claimed
            && flow.local.port() >= FIRST_UNPRIVILEGED_PORT
            && !tcp.lanes().any(|lane| lane.lock_only().holds_ended(&flow))
        {
            true => Err(Refusal::Error(Errno::ADDRNOTAVAIL)),
            false => Ok(()),
        }
    }

    /// `connect` has failed, and the socket may try again.
    pub fn note_unconnected(&mut self) {
        self.claim = self.claim.take().and_then(|_| Claim::prepare());
    }

    /// The kernel carries the socket from now on, so its frames should go there soon.
    pub fn leave_to_kernel(self) {
        (self.leases.iter()).for_each(|lease| lease.set_lingers(false));
    }

    /// Runs `listen`, which makes a listener of the socket. That needs the same rule, so it stays
    /// meanwhile, unless it could take a SYN from a sibling or from the firewall.
    pub fn give_to_listener<T>(self, tcp: &Tcp, listen: impl FnOnce() -> T) -> T {
        if self.address.ip().to_canonical().is_loopback() {
            return listen();
        }
        // The work is done here, so the service thread need not wake.
        (self.leases.iter()).for_each(|lease| lease.set_lingers(true));
        for lane in tcp.lanes() {
            match self.reuses_port || lane.host.obeys_firewall() {
                true => lane.give_up_chosen_port(&self.name),
                false => lane.lock_only().cede_chosen_port(&self.name),
            }
        }
        // A process that has only looked for a free port is removing its rule just now.
        for _ in (0..CLAIM_WAITS).take_while(|_| is_steered_elsewhere(tcp, &self.name)) {
            kernel::sleep(CLAIM_WAIT);
        }
        let outcome = listen();
        tcp.lanes()
            .for_each(|it| it.give_up_chosen_port(&self.name));
        outcome
    }
}

/// Whether the lane has an address for `name`, and the firewall does not want every handshake from it.
fn makes_handshakes(lane: &TcpLane, name: &ListenAddress) -> bool {
    const ANY_PEERS: [SocketAddr; 2] = [
        SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 443),
        SocketAddr::new(
            IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
            443,
        ),
    ];
    let ends = lane.lock_only().ends_of(name);
    ends.into_iter().any(|local| {
        let remote = ANY_PEERS[usize::from(local.is_ipv6())];
        lane.may_connect(&Flow { local, remote }) != Err(Reason::FirewallHandshake)
    })
}

fn has_listener(lane: &TcpLane, name: &ListenAddress) -> bool {
    let ends = lane.lock_only().ends_of(name);
    lane.has_kernel_listener(&ends)
}

/// Fails if a socket of the kernel's has the flow.
fn check_kernel(lane: &TcpLane, flow: &Flow) -> Result<(), Refusal> {
    let interface = lane.interface.index;
    let occupant = lane.host.diag.lock().occupant(flow, interface);
    match occupant {
        Ok(None) => Ok(()),
        Ok(Some(Occupant::Connection)) => Err(Refusal::Error(Errno::ADDRNOTAVAIL)),
        Ok(Some(Occupant::TimeWait(_)))
            if handoff::replace_time_wait(flow, &Placement { interface }) =>
        {
            Ok(())
        }
        Ok(Some(Occupant::TimeWait(_))) | Err(_) => Err(Reason::OwnPort.into()),
    }
}

/// Whether some process takes all frames for a listener's port, to connect from it. That process
/// passes SYNs to the kernel, so a lane must not answer them too.
pub fn is_steered_elsewhere(tcp: &Tcp, name: &ListenAddress) -> bool {
    tcp.lanes().any(|lane| {
        let ends = lane.lock_for_service().ends_of(name);
        (ends.into_iter()).any(|end| tcp.source_ports.enquiry.is_claimed(Subject::Port(end)))
    })
}
