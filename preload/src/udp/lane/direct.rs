//! A datagram straight from a frame to the program, past its socket's queue.

use std::net::SocketAddr;

use super::Datagrams;
use crate::lane::Reader;
use crate::sys::Instant;
use crate::udp::wire::{self, Packet, Shape};

/// Takes a frame's datagram if it is the next of socket `key`, is no other's, and fits `buffer`. It
/// tells `report` the sender.
#[inline(always)]
pub fn reader(
    key: u32,
    buffer: &mut [u8],
    report: impl FnOnce(SocketAddr),
) -> impl Reader<Datagrams> {
    #[inline(always)]
    move |datagrams: &mut Datagrams, now: Instant, (frame, is_verified): (&[u8], &mut bool)| {
        let endpoint = datagrams.endpoints.get(key);
        let endpoint = endpoint.filter(|it| it.may_skip_queue(now))?;
        let packet = Packet::parse(frame).ok()?;
        if packet.shape != Shape::Plain || datagrams.known_source != Some(packet.envelope.source) {
            return None;
        }
        let (header, payload) = wire::open(packet.envelope, packet.body, *is_verified).ok()?;
        *is_verified = true;
        if datagrams
            .sorting
            .only_taker(header.destination(), header.source())
            != Some(key)
        {
            return None;
        }
        buffer.get_mut(..payload.len())?.copy_from_slice(payload);
        report((header.source()).for_socket(endpoint.terms.is_v6, datagrams.lane.interface.index));
        endpoint.has_answer = true;
        endpoint.count_read();
        datagrams.counters().received += 1;
        Some(payload.len())
    }
}
