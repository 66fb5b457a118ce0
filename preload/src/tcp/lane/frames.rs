//! How frames and events pass between a lane and its TCP.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use warmwire_ring::{ETHERNET_HEADER, Outgoing, Received, Ring, Stamps};
use warmwire_stack::{Event, Flow, ListenerId, MacAddress, Transmit, Verdict};

use super::state::{State, events_of};
use crate::lane::{Port, Protocol, Ticket};
use crate::readiness::{READABLE, Waiting, Watches};
use crate::sys::{Instant, heap, usually};

impl State {
    /// Answers a SYN, unless it is the kernel's to answer.
    #[inline(never)]
    fn open(
        &mut self,
        now: Instant,
        frame: &[u8],
        listener: ListenerId,
        flow: Flow,
        mac: MacAddress,
    ) {
        self.lane.host.catch_up();
        if !self.lane.admits_client(&flow, &frame[ETHERNET_HEADER..]) {
            return;
        }
        let is_ours = self.has_address(flow.local.ip())
            && !self.unmatched.is_kernels(&flow)
            && !heap::is_short();
        let queue = (self.queues.taking(listener, flow.remote.port())).filter(|_| is_ours);
        match queue.and_then(|queue| self.paths.back(&flow, mac, queue.is_bound)) {
            Some(path) => self.stack.handle_opening(now, frame, path),
            None if self.queues.relays(&flow) => self.relay(&flow, frame, true),
            None => self.unmatched.pass_on(self.lane, flow, frame),
        }
    }

    #[cold]
    fn on_unmatched(&mut self, flow: Flow, received: Received) {
        // It may belong to a connection on another interface's lane.
        let is_unknown = !self.arrivals.has(&flow) && !self.unmatched.is_kernels(&flow);
        if is_unknown && self.held.take(self.lane, flow, received.frame) {
            return;
        }
        if self.arrivals.note_frame(self.lane, &flow, &received) {
            self.dispose_of(flow, received.frame);
        }
    }

    /// For a frame that belongs to no connection of this process.
    pub(super) fn dispose_of(&mut self, flow: Flow, frame: &[u8]) {
        match self.queues.relays(&flow) {
            true => self.relay(&flow, frame, false),
            false if self.chosen.withholds(self.lane, &flow, frame) => {}
            false => self.unmatched.pass_on(self.lane, flow, frame),
        }
    }

    #[inline(never)]
    fn announce_clients(&mut self, port: &mut Port, listener: ListenerId) {
        let (ledger, interface) = (&mut self.connections.ledger, self.lane.interface.index);
        if (self.queues).announce(
            listener,
            &self.stack,
            (ledger, interface),
            &mut port.waiting,
        ) {
            self.lane.needs_ticks.store(true, Relaxed);
        }
    }

    /// Writes it into the ring's next buffer.
    #[inline(always)]
    fn next_frame(&mut self, port: &mut Port) -> Option<Outgoing> {
        if !self.stack.wants_transmit() {
            return None;
        }
        (self.stack.poll_transmit(port.now, port.ring.reserve()?)).map(outgoing)
    }

    /// Writes a lone small message into the ring's next buffer, or declines.
    #[inline(always)]
    pub fn frame_message(&mut self, port: &mut Port, key: u32, bytes: &[u8]) -> Option<Outgoing> {
        if port.batch.is_open() || port.is_observed || self.stack.wants_transmit() {
            return None;
        }
        let id = self.connections[key].fast_send_id;
        let room = usually(port.ring.reserve())?;
        usually(self.stack.send_frame(port.now, id, bytes, room)).map(outgoing)
    }

    /// Tells a connection's watches of bytes that went straight to a reader, as the kernel would.
    #[inline(always)]
    pub fn note_read_directly(&mut self, port: &mut Port, key: u32) {
        let target = self.target(key);
        (self.connections[key].attributes.watches).notify(target, READABLE, &mut port.waiting);
    }

    #[inline(always)]
    fn commit(&mut self, port: &mut Port, frame: Outgoing) {
        match frame.segment_size {
            _ if port.is_observed => self.commit_observed(port, frame),
            Some(_) => self.commit_long(port, frame),
            None => port.ring.commit(frame),
        }
    }

    /// Commits a frame whose payload still lies in the send buffer.
    #[inline(never)]
    pub(super) fn commit_long(&mut self, port: &mut Port, frame: Outgoing) {
        let payload: SmallVec<[&[u8]; 20]> =
            self.stack.take_payload().into_iter().flatten().collect();
        port.ring.commit_gathered(frame, &payload);
    }
}

impl Protocol for State {
    #[inline(always)]
    fn receive(&mut self, now: Instant, received: Received) -> bool {
        let frame = received.frame;
        match (self.stack).handle_frame(now, frame, received.checksum_verified) {
            Verdict::Taken => {}
            Verdict::Malformed(_) => return false,
            Verdict::Foreign(flow) => self.on_unmatched(flow, received),
            Verdict::Opening {
                listener,
                flow,
                source_mac,
            } => self.open(now, frame, listener, flow, source_mac),
        }
        true
    }

    fn receive_long(&mut self, now: Instant, head: (&[u8], usize), ring: &mut dyn Ring) -> bool {
        (self.stack).handle_head(now, head, |skip, room| ring.scatter(skip, room))
    }

    fn receive_stamped(
        &mut self,
        now: Instant,
        received: Received,
        stamps: Stamps,
        waiting: &mut Waiting,
    ) -> bool {
        self.take_stamped_frame(now, (received, stamps), waiting)
    }

    fn departed(&mut self, port: &mut Port, ticket: Ticket, hardware: NonZeroU64) {
        self.take_departure(port, ticket, hardware);
    }

    #[inline(always)]
    fn next_deadline(&self) -> Instant {
        self.stack.next_deadline().unwrap_or(Port::NEVER)
    }

    #[inline(always)]
    fn has_timers_due(&self, now: Instant) -> bool {
        self.stack.has_timers_due(now)
    }

    fn run_timers(&mut self, now: Instant) {
        self.stack.handle_timers(now);
    }

    #[inline(always)]
    fn has_output(&self) -> bool {
        self.stack.has_output()
    }

    #[inline(always)]
    fn is_batched(&self) -> bool {
        true
    }

    #[inline(always)]
    fn transmit(&mut self, port: &mut Port) {
        while let Some(frame) = self.next_frame(port) {
            self.commit(port, frame);
        }
    }

    #[inline(always)]
    fn transmit_and_flush(&mut self, port: &mut Port) {
        while let Some(frame) = self.next_frame(port) {
            if frame.segment_size.is_none() && !port.is_observed && !self.stack.wants_transmit() {
                return port.ring.commit_and_flush(frame);
            }
            self.commit(port, frame);
        }
        port.ring.flush();
    }

    #[inline(always)]
    fn announce(&mut self, port: &mut Port) {
        while let Some(event) = self.stack.poll_event() {
            match event {
                Event::Ready { id, woken } => self.wake_connection(port, id, woken),
                Event::Acceptable(listener) => self.announce_clients(port, listener),
                Event::Released(flow) => {
                    self.connections.release(&flow);
                    if self.flow_rules > 0 {
                        self.firewall.note_released(self.lane, &flow);
                    }
                }
            }
        }
    }

    fn before_wait(&mut self, now: Instant) {
        self.stack.release_acks(now);
    }

    #[inline]
    fn examine(&mut self, is_listener: bool, key: u32) -> Option<(&mut Watches, u32)> {
        if is_listener {
            let queue = self.queues.get(key)?;
            let has_clients = self.stack.acceptable(queue.listener) > 0;
            return Some((&mut queue.watches, if has_clients { READABLE } else { 0 }));
        }
        let connection = self.connections.get(key)?;
        let events = events_of(&mut self.stack, connection);
        Some((&mut connection.attributes.watches, events))
    }
}

#[inline(always)]
fn outgoing(frame: Transmit) -> Outgoing {
    Outgoing {
        len: frame.len,
        tcp_offset: frame.tcp_offset,
        header_len: frame.header_len,
        segment_size: frame.segment_size,
    }
}
