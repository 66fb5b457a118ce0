//! Ports that are steered ahead, so that the answer to a new socket's first datagram finds a ring.
//!
//! The kernel chooses each at random, and each is used once, as a resolver needs. The pool is topped
//! up only once a second, so that a stream of short-lived sockets does not become one of rules.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use warmwire_ring::{DatagramRule, descriptor};

use super::socket::{Steered, by_lane, served_addresses};
use super::{Udp, UdpLane};
use crate::lane::Host;
use crate::sys::kernel::Descriptor;
use crate::sys::sync::Mutex;

/// How many a process keeps before it has used one, and after.
const SIZES: [usize; 2] = [2, 8];

#[derive(Default)]
pub struct PortPool {
    ports: Mutex<Vec<Port>>,
    /// Held while ports are added, which must not hold up those who take one.
    filling: Mutex<()>,
    /// Rules whose sockets have closed. The lanes pass their datagrams to the kernel meanwhile.
    retired: Mutex<Vec<Steered>>,
    has_started: AtomicBool,
    is_used: AtomicBool,
}

struct Port {
    /// Keeps other programs off it.
    holder: Descriptor,
    number: u16,
    rules: Vec<Steered>,
}

impl PortPool {
    /// Frees a port for the caller to bind, and gives it with its rules.
    pub fn take(&self) -> Option<(u16, Vec<Steered>)> {
        self.is_used.store(true, Relaxed);
        let port = self.ports.lock().pop()?;
        drop(port.holder);
        Some((port.number, port.rules))
    }

    /// While the process warms.
    pub fn fill_once(&self, udp: &Udp) {
        if !self.has_started.load(Relaxed) && !self.has_started.swap(true, Relaxed) {
            (udp.host().into_iter()).for_each(|host| self.fill_on(udp, host));
        }
    }

    pub fn fill(&self, udp: &Udp) {
        (udp.open_host().into_iter()).for_each(|host| self.fill_on(udp, host));
    }

    fn fill_on(&self, udp: &Udp, host: &Host) {
        let _alone = self.filling.lock();
        let size = SIZES[usize::from(self.is_used.load(Relaxed))];
        let missing = size.saturating_sub(self.ports.lock().len());
        if missing == 0 {
            return;
        }
        let mut served = Vec::new();
        for lane in udp.lanes() {
            let (index, addresses) = (lane.interface.index, served_addresses(lane));
            let is_clear = |&ip: &IpAddr| host.judge_datagrams(index, (ip, 0).into(), None).is_ok();
            served.extend(
                addresses
                    .into_iter()
                    .filter(is_clear)
                    .map(|ip| (lane.index, ip)),
            );
        }
        let new = (0..missing).map_while(|_| Port::bind(host, &served));
        let new: Vec<Port> = new.collect();
        let holders: Vec<_> = new.iter().map(|port| port.holder.as_fd()).collect();
        let all: Vec<_> = new.iter().flat_map(|port| &port.rules).copied().collect();
        let mut added = Vec::new();
        for (lane, rules) in by_lane(udp, &all) {
            if let Err(error) = lane.add_datagram_rules(&holders, &rules) {
                tracing::debug!("cannot steer UDP ports ahead: {error}");
                return remove(udp, &added);
            }
            added.extend(all.iter().filter(|it| it.lane == lane.index));
        }
        self.ports.lock().extend(new);
    }

    /// Gives every port back.
    pub fn empty(&self, udp: &Udp) {
        let _alone = self.filling.lock();
        let ports = std::mem::take(&mut *self.ports.lock());
        let all: Vec<_> = ports.iter().flat_map(|port| &port.rules).copied().collect();
        remove(udp, &all);
    }

    /// Has the service thread remove rules that the lanes know to be hidden.
    pub fn retire(&self, udp: &Udp, rules: Vec<Steered>) {
        let lane = rules.first().and_then(|it| udp.lane(it.lane));
        self.retired.lock().extend(rules);
        lane.into_iter().for_each(|lane| lane.request_work());
    }

    pub fn remove_retired(&self, udp: &Udp) {
        let retired = std::mem::take(&mut *self.retired.lock());
        for (lane, rules) in by_lane(udp, &retired) {
            lane.remove_hidden(&rules);
        }
    }
}

fn remove(udp: &Udp, rules: &[Steered]) {
    by_lane(udp, rules).for_each(|(lane, rules)| _ = lane.remove_datagram_rules(&rules));
}

impl UdpLane {
    /// Removes rules that no socket takes datagrams by any more.
    pub(super) fn remove_hidden(&self, rules: &[DatagramRule]) {
        self.lock_drained().note_shown(rules);
        if self.remove_datagram_rules(rules).is_err() {
            self.lock_drained().note_hidden(rules);
        }
    }
}

impl Port {
    /// With a rule, yet to be added, for each lane and address in `served`.
    fn bind(host: &Host, served: &[(u8, IpAddr)]) -> Option<Port> {
        let is_v6 = served.iter().map(|(_, ip)| ip.is_ipv6()).max()?;
        let (family, any): (_, IpAddr) = match is_v6 {
            true => (AddressFamily::INET6, Ipv6Addr::UNSPECIFIED.into()),
            false => (AddressFamily::INET, Ipv4Addr::UNSPECIFIED.into()),
        };
        let make = || net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let holder = Descriptor::keep(descriptor::make_past_soft_limit(make).ok()?).ok()?;
        if is_v6 {
            sockopt::set_ipv6_v6only(&holder, false).ok()?;
        }
        // Nobody reads it.
        sockopt::set_socket_recv_buffer_size(&holder, 0).ok()?;
        net::bind(&holder, &SocketAddr::new(any, 0)).ok()?;
        let number = SocketAddr::try_from(net::getsockname(&holder).ok()?)
            .ok()?
            .port();
        let rule = |&(lane, ip): &(u8, IpAddr)| {
            let local = SocketAddr::new(ip, number);
            let rule = DatagramRule::Port { local };
            (host.rules.forbid_receiver(local, &[]).is_none()).then_some(Steered { lane, rule })
        };
        Some(Port {
            rules: served.iter().map(rule).collect::<Option<_>>()?,
            holder,
            number,
        })
    }
}
