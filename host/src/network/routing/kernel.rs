//! Routes that the kernel looked up for us, as it does for `ip route get`.

use std::collections::HashMap;

use rustix::io::Errno;

use super::table::{Entry, Parsed};
use super::{NoRoute, Protocol, Route, RouteQuery, Routing};
use crate::network::address::family_of;
use crate::network::netlink::{Channel, Request};

const RTA_IP_PROTO: u16 = 27;
/// A server's peers choose the keys, so there is a limit, at which all are forgotten.
const CAPACITY: usize = 4096;

/// The kernel's answers since the tables last changed.
#[derive(Default)]
pub struct Answers {
    remembered: HashMap<(RouteQuery, Protocol), Result<Route, NoRoute>>,
    /// How many times the kernel was asked.
    pub asked: u64,
}

impl Answers {
    pub fn forget(&mut self) {
        self.remembered.clear();
    }

    pub fn get(
        &mut self,
        query: &RouteQuery,
        protocol: Protocol,
        routing: &Routing,
        kernel: &mut Channel,
    ) -> Result<Route, NoRoute> {
        if let Some(reason) = routing.per_socket_rule(query, protocol) {
            return Err(reason);
        }
        if let Some(&answer) = self.remembered.get(&(*query, protocol)) {
            return answer;
        }
        self.asked += 1;
        let answer = ask(kernel, query, protocol).and_then(|entry| {
            entry.carries_unicast()?;
            let source = query.source.or(entry.preferred_source);
            let source = source.filter(|source| !source.is_unspecified());
            // For an IPv6 query with a source, the interface is a mere preference.
            let on_interface = query.interface.is_none_or(|index| index == entry.interface);
            let source = source
                .filter(|_| on_interface)
                .ok_or(NoRoute::Unreachable)?;
            routing
                .route_by(&entry, query.destination, source)
                .ok_or(NoRoute::Unknown)
        });
        if answer != Err(NoRoute::Unknown) {
            if self.remembered.len() == CAPACITY {
                self.forget();
            }
            self.remembered.insert((*query, protocol), answer);
        }
        answer
    }
}

/// Never remembered: the kernel announces neither what it learns of a path, nor that this expires.
pub fn path_mtu(kernel: &mut Channel, query: &RouteQuery, routing: &Routing) -> Option<u32> {
    let (entry, to) = (ask(kernel, query, Protocol::Udp).ok()?, query.destination);
    Some(routing.route_by(&entry, to, to)?.mtu)
}

fn ask(kernel: &mut Channel, query: &RouteQuery, protocol: Protocol) -> Result<Entry, NoRoute> {
    let host_len = if query.destination.is_ipv6() { 128 } else { 32 };
    let source_len = query.source.map_or(0, |_| host_len);
    let mut header = [0; 12];
    header[..4].copy_from_slice(&[
        family_of(query.destination),
        host_len,
        source_len,
        query.dscp(),
    ]);
    let mut request = Request::new(libc::RTM_GETROUTE, 0, &header)
        .with_address(libc::RTA_DST, query.destination)
        .with(RTA_IP_PROTO, &[protocol as u8]);
    if let Some(source) = query.source {
        request = request.with_address(libc::RTA_SRC, source);
    }
    if let Some(interface) = query.interface {
        request = request.with(libc::RTA_OIF, &interface.to_ne_bytes());
    }
    match kernel.ask(request, Parsed::from) {
        Ok(mut routes) => routes
            .pop()
            .map(|route| route.entry)
            .ok_or(NoRoute::Unknown),
        // `INVAL` is a blackhole, `ACCESS` a prohibition, and `AGAIN` a `throw` route with no later
        // table.
        Err(
            Errno::NETUNREACH
            | Errno::HOSTUNREACH
            | Errno::NODEV
            | Errno::INVAL
            | Errno::ACCESS
            | Errno::AGAIN,
        ) => Err(NoRoute::Unreachable),
        Err(_) => Err(NoRoute::Unknown),
    }
}
