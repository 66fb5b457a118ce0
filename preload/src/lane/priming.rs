//! The frames that are sent before `main`, so that the program's first ones find the driver warm.

use std::net::IpAddr;

use warmwire_host::network::RouteQuery;
use warmwire_ring::{Backend, Outgoing};

use super::Lane;

/// Takes one frame all the way through the ring and the driver. No switch passes a frame back to
/// the port that it came from, and no host handles its type.
pub fn send_frame_to_self(lane: &Lane) {
    const LOCAL_EXPERIMENT: [u8; 2] = [0x88, 0xb5];
    let mac = &lane.interface.mac[..];
    send(lane, &[mac, mac, &LOCAL_EXPERIMENT]);
}

/// A driver that was just given an XDP program may fill its pool of pages only at its first frame.
/// So we ask a neighbour for its address, just as the kernel does to confirm one.
pub fn request_a_frame(lane: &Lane) -> Option<()> {
    /// The EtherType, and the header of a request for an IPv4 address on Ethernet (RFC 826).
    const ARP_REQUEST: [u8; 10] = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    if lane.capabilities.backend != Backend::Xdp {
        return None;
    }
    let mut network = lane.host.network.lock();
    let (theirs, their_mac) = network.known_neighbour(lane.interface.index)?;
    let route = network.route(&RouteQuery::to(theirs.into())).ok()?;
    // The neighbour would learn any other address as ours too, though it may be a shared one.
    let addresses = &network.link(lane.interface.index)?.addresses;
    let (IpAddr::V4(ours), true) = (route.source, addresses.contains(&route.source)) else {
        return None;
    };
    drop(network);
    let (mac, ours, theirs) = (&lane.interface.mac[..], ours.octets(), theirs.octets());
    let request = [&their_mac, mac, &ARP_REQUEST, mac, &ours, &[0; 6], &theirs];
    (route.interface == lane.interface.index && route.next_hop == IpAddr::from(theirs))
        .then(|| send(lane, &request))
}

/// Sends a frame of the least length. A ring that finishes checksums writes one into its padding.
fn send(lane: &Lane, fields: &[&[u8]]) {
    const LAYOUT: Outgoing = Outgoing {
        len: 60,
        tcp_offset: 34,
        header_len: 54,
        segment_size: None,
    };
    let mut frame = fields.concat();
    frame.resize(LAYOUT.len, 0);
    let mut guard = lane.ring().lock_only();
    let ring = &mut guard.port().ring;
    if let Some(room) = ring.reserve() {
        room[..LAYOUT.len].copy_from_slice(&frame);
        ring.commit(LAYOUT);
        ring.flush();
    }
}
