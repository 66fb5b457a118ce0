//! Whether the firewall lets a listener be steered.

use std::net::{IpAddr, SocketAddr};

use super::Group;
use crate::descriptors::Reason;
use crate::lane::{Host, Lane};
use crate::tcp::Tcp;

/// Why the kernel must accept the group's clients, if it must.
pub fn obstacle(group: &Group, tcp: &Tcp, host: &Host) -> Option<Reason> {
    if !host.obeys_firewall() {
        return None;
    }
    let wanted = &group.address;
    let is_served = |ip: &IpAddr| match wanted.address {
        Some(address) => address == *ip,
        None => (ip.is_ipv4() && wanted.ipv4) || (ip.is_ipv6() && wanted.ipv6),
    };
    let mut ends: Vec<(SocketAddr, &Lane)> = Vec::new();
    for lane in tcp.lanes() {
        if group.device.is_none_or(|it| it == lane.interface.index) {
            let addresses = lane.addresses().into_iter().filter(is_served);
            ends.extend(addresses.map(|ip| (SocketAddr::new(ip, wanted.port), &**lane)));
        }
    }
    if ends.is_empty() {
        // No ring is opened while the firewall leaves nothing to it.
        let is_barred = host.is_filtered(false) && host.is_filtered(true);
        return is_barred.then_some(Reason::Firewall);
    }
    host.firewall_obstacle(wanted.port, &ends)
}
