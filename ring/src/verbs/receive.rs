//! The receive queue. Its slots complete in the order of their posting, so they form a circle.

use std::{ptr, slice};

use super::abi::{self, Zeroed};
use super::device::Damage;
use super::domain::Domain;
use super::plan::REFILL;
use super::queues::Queues;
use super::vlan::Tag;
use crate::{Counters, Received, frame};

const POLL_BATCH: usize = 16;

pub struct Receiver {
    completions: [abi::Wc; POLL_BATCH],
    next: usize,
    polled: usize,
    /// Slots that were read and are not yet posted again.
    spent: usize,
    /// The first of those.
    oldest: usize,
    slot: usize,
    /// The interface's own.
    pub mac: [u8; 6],
    is_on_vlan: bool,
    /// One for each slot, chained in groups, and never changed. The id is the slot's address.
    requests: Vec<abi::RecvWr>,
    _parts: Vec<abi::Sge>,
}

// SAFETY: the pointers lead only to the value's own memory and to that of its ring.
unsafe impl Send for Receiver {}

impl Receiver {
    pub fn new(domain: &Domain, mac: [u8; 6], is_on_vlan: bool) -> Self {
        let plan = &domain.plan;
        let mut parts: Vec<_> = (0..plan.slots)
            .map(|index| abi::Sge {
                addr: domain
                    .memory
                    .at(plan.send_bytes + index * plan.slot, plan.slot)
                    as u64,
                length: plan.slot as u32,
                lkey: domain.key,
            })
            .collect();
        let mut requests = Vec::<abi::RecvWr>::with_capacity(plan.slots);
        let first = requests.as_mut_ptr();
        requests.extend(
            parts
                .iter_mut()
                .zip(1..)
                .map(|(part, following)| abi::RecvWr {
                    wr_id: part.addr,
                    next: if following % REFILL == 0 {
                        ptr::null_mut()
                    } else {
                        first.wrapping_add(following)
                    },
                    sg_list: part,
                    num_sge: 1,
                }),
        );
        Self {
            completions: [abi::Wc::zeroed(); POLL_BATCH],
            next: 0,
            polled: 0,
            spent: 0,
            oldest: 0,
            slot: plan.slot,
            mac,
            is_on_vlan,
            requests,
            _parts: parts,
        }
    }

    /// Gives every slot to a pair that has none.
    pub fn fill(&mut self, queues: &Queues) -> Result<(), Damage> {
        (self.next, self.polled, self.oldest, self.spent) = (0, 0, 0, self.requests.len());
        while self.spent > 0 {
            self.refill(queues)?;
        }
        Ok(())
    }

    /// Marks the completions that were polled without their stamps.
    pub fn forget_ticks(&mut self) {
        (self.completions.iter_mut()).for_each(|completion| completion.ticks = 0);
    }

    /// Those of the last frame.
    pub fn ticks(&self) -> u64 {
        (self.next.checked_sub(1)).map_or(0, |last| self.completions[last].ticks)
    }

    /// Counts the frames that a reset is about to lose.
    pub fn abandon(&mut self, queues: &Queues, counters: &mut Counters) {
        loop {
            let unread = &self.completions[self.next..self.polled];
            counters.receive_drops += unread
                .iter()
                .filter(|completion| completion.status == abi::WC_SUCCESS)
                .count() as u64;
            (self.next, self.polled) =
                (0, queues.poll_arrivals(&mut self.completions).unwrap_or(0));
            if self.polled == 0 {
                return;
            }
        }
    }

    /// # Safety
    /// The frame may be read only until the next call of any method, and while the ring lives.
    #[inline]
    pub unsafe fn next<'a>(
        &mut self,
        queues: &Queues,
        counters: &mut Counters,
    ) -> Result<Option<Received<'a>>, Damage> {
        loop {
            if self.spent >= REFILL {
                self.refill(queues)?;
            }
            if self.next == self.polled {
                let polled = queues.poll_arrivals(&mut self.completions)?;
                if polled == 0 {
                    return Ok(None);
                }
                (self.next, self.polled) = (0, polled);
            }
            let completion = &self.completions[self.next % POLL_BATCH];
            if completion.status != abi::WC_SUCCESS {
                return Err(Damage::QueuePair);
            }
            self.next += 1;
            self.spent += 1;
            let len = self.slot.min(completion.byte_len as usize);
            // SAFETY: the id is the address of a slot, which is ours until it is posted again.
            let frame = unsafe { slice::from_raw_parts_mut(completion.wr_id as *mut u8, len) };
            let frame: &[u8] = if self.is_on_vlan {
                Tag::strip(frame)
            } else {
                frame
            };
            if self.is_wanted(frame) {
                frame::prefetch(frame);
                counters.count_received(frame.len());
                let checksum_verified = completion.wc_flags & abi::WC_IP_CSUM_OK != 0;
                return Ok(Some(Received {
                    frame,
                    checksum_verified,
                }));
            }
            // Multicast is only a copy, and its rule takes any protocol.
            counters.receive_drops += u64::from(!is_multicast(frame));
        }
    }

    #[inline]
    fn is_wanted(&self, frame: &[u8]) -> bool {
        if is_multicast(frame) {
            // A card gives the multicast that this interface sends to its other queue pairs too.
            return frame::is_udp(frame) && frame.get(6..12) != Some(&self.mac);
        }
        // No rule can keep out a VLAN tag, a first fragment or an extension header. UDP with one of
        // the last two is delivered, since nothing would send it again.
        frame::is_plain_tcp(frame) || frame::is_udp(frame)
    }

    #[inline(never)]
    fn refill(&mut self, queues: &Queues) -> Result<(), Damage> {
        let group = self.requests.as_mut_ptr().wrapping_add(self.oldest);
        self.oldest = (self.oldest + REFILL) & (self.requests.len() - 1);
        self.spent -= REFILL;
        // SAFETY: the whole group has been read, and its last frame is no longer borrowed.
        unsafe { queues.post_receives(group) }
    }
}

#[inline]
fn is_multicast(frame: &[u8]) -> bool {
    frame.first().is_some_and(|byte| byte & 1 != 0)
}
