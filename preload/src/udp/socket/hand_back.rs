//! Puts unread datagrams into the kernel's socket, with their senders, by way of loopback.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::{SO_INCOMING_CPU, SO_RCVBUF, SO_RCVBUFFORCE, SOL_SOCKET};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use warmwire_host::seccomp;

use super::State;
use crate::lane::Host;
use crate::sys::kernel;
use crate::udp::lane::Datagram;
use crate::udp::rivals::Census;
use crate::udp::wire;

/// An interface, and datagrams that came by it.
pub type Unread = (u32, Vec<Datagram>);

impl State {
    /// Whether a datagram reaches it only as a member of a group.
    pub(super) fn needs_membership(&self) -> bool {
        (self.place.local).is_some_and(|local| local.is_ipv6() && local.ip().is_multicast())
    }

    pub(super) fn hand_back(&mut self, unread: Vec<Unread>) {
        let count: usize = unread.iter().map(|(_, datagrams)| datagrams.len()).sum();
        let Some((host, local)) = self.udp.host().zip(self.place.local).filter(|_| count > 0)
        else {
            return;
        };
        let is_shared = self.options.may_share_port()
            && (Census::default().on_port(host, local.port())).is_none_or(|all| all.len() > 1);
        let mut lost = count;
        // Every member would get them, for the second time.
        if !(is_shared && self.needs_membership()) {
            let inject = |(interface, datagrams): &Unread| {
                let is_lost = |it: &&Datagram| !self.inject(host, *interface, it, is_shared);
                datagrams.iter().filter(is_lost).count()
            };
            let inject_all = || self.with_room(host, || unread.iter().map(inject).sum());
            lost = if is_shared {
                self.as_favourite(inject_all)
            } else {
                inject_all()
            };
        }
        if lost > 0 {
            self.drops = self.drops.wrapping_add(lost as u32);
            tracing::warn!("{lost} unread datagrams for {local} could not be given to the kernel");
        }
    }

    fn inject(&self, host: &Host, interface: u32, datagram: &Datagram, is_shared: bool) -> bool {
        let mut header = datagram.header;
        let mut via = header.envelope.destination.get();
        // Routed to an address of this host, it reaches one socket, whatever its header says.
        if via.is_multicast() && !self.needs_membership() {
            via = own_address(host, interface, via.is_ipv6());
        }
        // Unless that names an IPv6 group. And a socket that is bound to the group would come first.
        let is_wildcard = self.place.local.is_some_and(|it| it.ip().is_unspecified());
        if is_wildcard && (via.is_ipv6() || is_shared) {
            header.envelope.destination = via.into();
        }
        if via.is_multicast() {
            header.envelope.hops = 0;
        }
        let frame = wire::rebuild(&header, &datagram.payload);
        (host.keeper.inject(interface, via, &frame[wire::ETHERNET..])).is_ok()
    }

    fn set_int_option(&self, name: c_int, value: c_int) -> bool {
        let set = |fd| kernel::set_option(fd, SOL_SOCKET, name, &value.to_ne_bytes());
        self.file.with_fd(set).is_ok()
    }

    /// The kernel charges up to twice what we do, and may have datagrams of its own.
    fn with_room<R>(&self, host: &Host, action: impl FnOnce() -> R) -> R {
        // It doubles what it is given.
        let given = self.int_option(SOL_SOCKET, SO_RCVBUF) / 2;
        let may_restore = |name| {
            name == SO_RCVBUFFORCE || given as usize <= host.defaults.stack.max_receive_buffer
        };
        let enlarge =
            |&name: &c_int| may_restore(name) && self.set_int_option(name, given.saturating_mul(4));
        let name = [SO_RCVBUFFORCE, SO_RCVBUF].into_iter().find(enlarge);
        let result = action();
        name.map(|name| self.set_int_option(name, given));
        result
    }

    /// Among equals on a port, the kernel prefers the socket that names the present processor.
    fn as_favourite<R>(&self, action: impl FnOnce() -> R) -> R {
        let may_pin = !seccomp::is_fatal(libc::SYS_sched_setaffinity);
        let allowed = may_pin.then(|| sched_getaffinity(None).ok()).flatten();
        let (cpu, mut only) = (sched_getcpu().min(CpuSet::MAX_CPU - 1), CpuSet::new());
        only.set(cpu);
        allowed.map(|_| sched_setaffinity(None, &only));
        let before = self.int_option(SOL_SOCKET, SO_INCOMING_CPU);
        self.set_int_option(SO_INCOMING_CPU, cpu as c_int);
        let result = action();
        self.set_int_option(SO_INCOMING_CPU, before);
        allowed.map(|allowed| sched_setaffinity(None, &allowed));
        result
    }
}

/// An address by which a datagram seems to come from this interface, or else that of loopback.
pub fn own_address(host: &Host, interface: u32, is_v6: bool) -> IpAddr {
    let network = host.network.lock();
    let mut addresses = network
        .link(interface)
        .into_iter()
        .flat_map(|link| &link.addresses);
    let loopback = if is_v6 {
        Ipv6Addr::LOCALHOST.into()
    } else {
        Ipv4Addr::LOCALHOST.into()
    };
    addresses
        .find(|ip| ip.is_ipv6() == is_v6)
        .copied()
        .unwrap_or(loopback)
}
