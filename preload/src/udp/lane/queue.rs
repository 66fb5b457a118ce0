//! One socket's unread datagrams on one lane.

use warmwire_ring::Stamps;

use crate::sys::Instant;
use crate::udp::wire::Header;

/// How many slots, with their buffers, an empty queue keeps.
const KEPT_SLOTS: usize = 16;

#[derive(Clone)]
pub struct Datagram {
    pub header: Header,
    pub arrived: Instant,
    /// Empty until its lane stamps.
    pub stamps: Stamps,
    /// How many the queue had dropped by then.
    pub drops: u32,
    pub payload: Vec<u8>,
}

/// A ring of slots that keep their buffers, so that a steady flow allocates nothing.
#[derive(Default)]
pub struct Queue {
    slots: Vec<Datagram>,
    head: usize,
    len: usize,
    /// What the datagrams count for against `SO_RCVBUF`.
    pub charged: usize,
    pub drops: u32,
}

/// The least that Linux charges for a datagram: its buffer with headers and shared part, and the
/// `sk_buff`. So the queue holds at least what the kernel's would.
#[inline(always)]
fn charge(len: usize) -> usize {
    (len + 384).max(576) + 256
}

impl Queue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// False if it was dropped. An empty queue takes a datagram of any length.
    #[inline(always)]
    pub fn push(
        &mut self,
        limit: usize,
        header: &Header,
        arrived: Instant,
        payload: &[u8],
    ) -> bool {
        let charged = self.charged + charge(payload.len());
        if charged > limit && self.len > 0 {
            self.drops = self.drops.wrapping_add(1);
            return false;
        }
        if self.len == self.slots.len() {
            self.grow(header);
        }
        let at = (self.head + self.len) & (self.slots.len() - 1);
        let slot = &mut self.slots[at];
        (slot.header, slot.arrived, slot.drops) = (*header, arrived, self.drops);
        slot.payload.clear();
        slot.payload.extend_from_slice(payload);
        (self.len, self.charged) = (self.len + 1, charged);
        true
    }

    /// For the datagram that was just pushed. A lane that has begun to stamp never stops, so no slot
    /// keeps an older one's.
    pub fn stamp_last(&mut self, stamps: Stamps) {
        let at = (self.head + self.len - 1) & (self.slots.len() - 1);
        self.slots[at].stamps = stamps;
    }

    #[cold]
    fn grow(&mut self, header: &Header) {
        self.slots.rotate_left(std::mem::take(&mut self.head));
        let empty = Datagram {
            header: *header,
            arrived: Instant::default(),
            stamps: Stamps::default(),
            drops: 0,
            payload: Vec::new(),
        };
        self.slots.resize((2 * self.len).max(1), empty);
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&Datagram> {
        self.slots.get(self.head).filter(|_| self.len > 0)
    }

    /// The queue must not be empty.
    #[inline(always)]
    pub fn pop(&mut self) {
        let payload = &mut self.slots[self.head].payload;
        self.charged -= charge(payload.len());
        // Or every slot would come to hold the longest datagram, whatever the limit.
        if payload.capacity() > 2048 {
            *payload = Vec::new();
        }
        self.len -= 1;
        self.head = match self.len {
            0 => 0,
            _ => (self.head + 1) & (self.slots.len() - 1),
        };
    }

    /// Empties it.
    pub fn take_all(&mut self) -> Vec<Datagram> {
        let mut all = std::mem::take(&mut self.slots);
        all.rotate_left(std::mem::take(&mut self.head));
        all.truncate(std::mem::take(&mut self.len));
        self.charged = 0;
        all
    }

    /// Frees what a burst has left behind.
    pub fn shrink(&mut self) {
        if self.is_empty() && self.slots.len() > KEPT_SLOTS {
            self.slots.truncate(KEPT_SLOTS);
            self.slots.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::udp::address::Ip;
    use crate::udp::wire::Envelope;

    #[test]
    fn it_keeps_order_and_its_limit_as_it_grows_and_shrinks() {
        let ip = Ip::v4([198, 51, 100, 1]);
        let header = Header {
            envelope: Envelope {
                source: ip,
                destination: ip,
                hops: 1,
                class: 0,
            },
            source_port: 1,
            destination_port: 2,
        };
        let mut random = fastrand::Rng::with_seed(1);
        let (mut queue, mut model) = (Queue::default(), VecDeque::new());
        for step in 0..20_000_u32 {
            if random.u32(..10) < 3 + step / 1000 % 2 * 4 {
                let is_taken =
                    queue.push(100 * 832, &header, Instant::default(), &step.to_le_bytes());
                assert_eq!(is_taken, model.len() < 100);
                model.extend(is_taken.then_some(step.to_le_bytes().to_vec()));
            } else {
                assert_eq!(queue.front().map(|it| &it.payload), model.front());
                model.pop_front().into_iter().for_each(|_| queue.pop());
                queue.shrink();
            }
        }
        assert!(queue.drops > 0);
        assert!(queue.take_all().into_iter().map(|it| it.payload).eq(model));
    }
}
