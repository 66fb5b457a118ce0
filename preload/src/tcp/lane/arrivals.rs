//! The flows that have a rule of their own for a take-over, and the frames that come during one.

use std::collections::HashMap;

use warmwire_ring::Received;
use warmwire_stack::{Flow, Sighting};

use crate::lane::Lane;

/// The most that is kept of what the kernel drops during a take-over. The peer repeats the rest.
const MOST_HELD: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Arrivals(HashMap<Flow, Arrival>);

struct Arrival {
    /// The kernel gets its frames only if we pass them on.
    needs_forwarding: bool,
    /// The newest segment from before any were held.
    seen: Option<Sighting>,
    held: Option<Held>,
}

#[derive(Default)]
struct Held {
    /// Each says whether its checksum was verified.
    frames: Vec<(Vec<u8>, bool)>,
    bytes: usize,
}

impl Arrivals {
    #[inline]
    pub fn has(&self, flow: &Flow) -> bool {
        !self.0.is_empty() && self.0.contains_key(flow)
    }

    pub fn expect(&mut self, flow: Flow, needs_forwarding: bool) {
        let arrival = Arrival {
            needs_forwarding,
            seen: None,
            held: None,
        };
        self.0.insert(flow, arrival);
    }

    pub fn forget(&mut self, flow: &Flow) {
        self.0.remove(flow);
    }

    pub fn seen(&self, flow: &Flow) -> Option<Sighting> {
        self.0.get(flow)?.seen
    }

    /// Keeps a copy of each of the flow's frames from now on.
    pub fn hold(&mut self, flow: &Flow) {
        if let Some(arrival) = self.0.get_mut(flow) {
            arrival.held = Some(Held::default());
        }
    }

    pub fn take_held(&mut self, flow: &Flow) -> Vec<(Vec<u8>, bool)> {
        let held = self.0.get_mut(flow).and_then(|arrival| arrival.held.take());
        held.unwrap_or_default().frames
    }

    /// Takes a frame that matches no connection. True if it is to be passed to the kernel.
    pub fn note_frame(&mut self, lane: &Lane, flow: &Flow, received: &Received) -> bool {
        let (frame, Some(arrival)) = (received.frame, self.0.get_mut(flow)) else {
            return true;
        };
        match &mut arrival.held {
            Some(held) if held.bytes < MOST_HELD => {
                held.bytes += frame.len();
                held.frames.push((frame.into(), received.checksum_verified));
            }
            Some(_) => {}
            None => {
                if arrival.seen.is_none() {
                    lane.request_work();
                }
                arrival.seen = Sighting::of(frame).or(arrival.seen);
            }
        }
        arrival.needs_forwarding
    }
}
