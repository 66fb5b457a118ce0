//! What takes the place of a ring that was given up.

use crate::{
    Capabilities, Counters, DatagramRule, Opened, Outgoing, Received, Ring, RingDescriptors,
    RingFailure, Rule, SteerError, Steering, frame,
};

impl Opened {
    /// A ring that describes itself as `ring` does, but holds nothing of the kernel's. It receives
    /// no frame and loses every one that it is given, like a cut wire.
    pub fn in_place_of(ring: &dyn Ring) -> Opened {
        Opened {
            ring: Box::new(ClosedRing {
                capabilities: ring.capabilities(),
                counters: ring.counters(),
                room: vec![0; frame::LARGEST],
            }),
            steering: Box::new(NoSteering),
            passed_over: Vec::new(),
        }
    }
}

struct ClosedRing {
    capabilities: Capabilities,
    counters: Counters,
    room: Vec<u8>,
}

impl Ring for ClosedRing {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn receive(&mut self) -> Option<Received<'_>> {
        None
    }

    fn reserve(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.room)
    }

    fn commit(&mut self, frame: Outgoing) {
        self.counters.count_sent(frame.len);
        self.counters.send_drops += 1;
    }

    fn commit_datagram(&mut self, len: usize, udp_offset: usize) {
        self.commit(Outgoing::datagram(len, udp_offset));
    }

    fn flush(&mut self) {}

    fn has_unsent(&self) -> bool {
        false
    }

    fn descriptors(&self) -> RingDescriptors {
        RingDescriptors::default()
    }

    fn arm(&mut self) {}

    fn acknowledge(&mut self) {}

    fn maintain(&mut self) -> Result<(), RingFailure> {
        Err(RingFailure::Device("its ring was closed".into()))
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}

struct NoSteering;

impl Steering for NoSteering {
    fn add(&mut self, _: &[Rule]) -> Result<(), SteerError> {
        Ok(())
    }

    fn remove(&mut self, _: &[Rule]) {}

    fn add_datagrams(&mut self, _: &[DatagramRule]) -> Result<(), SteerError> {
        Ok(())
    }
}
