//! The control messages that go with a lane's datagram, in the kernel's order.

use std::ffi::c_int;
use std::net::IpAddr;

use libc::*;

use super::hand_back::own_address;
use super::{State, stamps};
use crate::transport::Control;
use crate::udp::UdpLane;
use crate::udp::lane::Datagram;

impl State {
    /// Gives how much room they take, and the message's flags.
    pub(super) fn write_control(
        &self,
        lane: &UdpLane,
        datagram: &Datagram,
        mut control: Control,
    ) -> (usize, c_int) {
        let (envelope, interface) = (datagram.header.envelope, lane.interface.index);
        let (port, index) = (datagram.header.destination_port, interface.to_ne_bytes());
        let (hops, class) = (c_int::from(envelope.hops), c_int::from(envelope.class));
        let drops = self.drops.wrapping_add(datagram.drops);
        if self.options.timestamps.is_on() {
            control.put_arrival(self.options.timestamps, stamps::arrival(datagram));
        }
        if self.options.reports_drops && drops != 0 {
            control.put(SOL_SOCKET, SO_RXQ_OVFL, &drops.to_ne_bytes());
        }
        let (destination, [v4, v6]) = (envelope.destination.octets(), &self.options.families);
        if v6.reports_info {
            control.put(SOL_IPV6, IPV6_PKTINFO, &[&destination[..], &index].concat());
        }
        if let Some(ip) = envelope.destination.as_v4() {
            if v4.reports_info {
                let local = match ip
                    .is_multicast()
                    .then(|| own_address(lane.host, interface, false))
                {
                    Some(IpAddr::V4(own)) => own,
                    _ => ip,
                };
                control.put(
                    SOL_IP,
                    IP_PKTINFO,
                    [index, local.octets(), ip.octets()].as_flattened(),
                );
            }
            if v4.reports_hops {
                control.put(SOL_IP, IP_TTL, &hops.to_ne_bytes());
            }
            if v4.reports_class {
                control.put(SOL_IP, IP_TOS, &[envelope.class]);
            }
            if v4.reports_destination {
                let family = (AF_INET as u16).to_ne_bytes();
                let name = [&family[..], &port.to_be_bytes(), &ip.octets(), &[0; 8]];
                control.put(SOL_IP, IP_ORIGDSTADDR, &name.concat());
            }
        } else {
            if v6.reports_hops {
                control.put(SOL_IPV6, IPV6_HOPLIMIT, &hops.to_ne_bytes());
            }
            if v6.reports_class {
                control.put(SOL_IPV6, IPV6_TCLASS, &class.to_ne_bytes());
            }
            if v6.reports_destination {
                let scope = if envelope.destination.is_link_local() {
                    index
                } else {
                    [0; 4]
                };
                let family = (AF_INET6 as u16).to_ne_bytes();
                let name = [
                    &family[..],
                    &port.to_be_bytes(),
                    &[0; 4],
                    &destination,
                    &scope,
                ];
                control.put(SOL_IPV6, IPV6_ORIGDSTADDR, &name.concat());
            }
        }
        (control.used, control.flags)
    }
}
