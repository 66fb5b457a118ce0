//! The receive queue.

use std::collections::VecDeque;

use rustix::io::{Errno, Result};

use super::completion::{Completion, Completions, Frees};
use super::memory::Memory;
use super::queue_pair::{PostedReceive, failed};
use super::{Nic, QpRequest, QueuePair};
use crate::abi::{self, Sge, Wc};
use crate::controls::{Counter, Oversize, Settings};
use crate::kernel::{Arrival, Offload, PacketRing};
use crate::steering::{Key, Table};
use crate::wire::{WireFrame, as_on_the_wire};

impl Nic {
    /// Posts requests until one is refused.
    pub fn post_receives<'a>(
        &mut self,
        handle: usize,
        mut requests: impl Iterator<Item = Result<(u64, &'a [Sge])>>,
    ) -> Result<()> {
        // Frames that found the queue empty must not get these buffers.
        self.deliver_arrivals(handle);
        let qp = &mut self.qps[handle];
        let outcome = requests.try_for_each(|request| {
            let (wr_id, sges) = request?;
            if qp.state == abi::QPS_RESET || sges.len() > qp.request.cap.max_recv_sge as usize {
                return Err(Errno::INVAL);
            }
            if qp.receive_slots_used == qp.request.cap.max_recv_wr {
                return Err(Errno::NOMEM);
            }
            qp.receive_slots_used += 1;
            qp.receives.push_back(PostedReceive {
                wr_id,
                sge_count: sges.len(),
            });
            qp.receive_sges.extend(sges);
            Ok(())
        });
        if qp.state == abi::QPS_ERR {
            qp.enter_error(&mut self.completions);
            self.settle();
        }
        outcome
    }

    /// Must precede any change to what decides the fate of the pair's frames.
    pub fn deliver_arrivals(&mut self, handle: usize) {
        self.catch_up(|qp| qp.handle == handle);
        self.settle();
    }

    pub fn deliver_all_arrivals(&mut self) {
        self.catch_up(|_| true);
        self.settle();
    }

    /// Does what a NIC would have done with the frames in the rings of the chosen pairs, and with
    /// all that are on the cable.
    pub(super) fn catch_up(&mut self, chosen: impl Fn(&QueuePair) -> bool) {
        let mut delivery = Delivery {
            settings: self.settings,
            table: &self.table,
            memory: &self.memory,
            completions: &mut self.completions,
            broken: Vec::new(),
        };
        for (_, qp) in self.qps.iter_mut().filter(|(_, qp)| chosen(qp)) {
            let (ring, mut queue) = qp.receiving_parts();
            ring.drain(|arrival| _ = delivery.offer(&mut queue, arrival));
        }
        if let Some(cable) = &mut self.cable {
            cable.drain(|mut offload, frame| {
                for (_, qp) in &mut self.qps {
                    let arrival = Arrival {
                        frame,
                        tag: None,
                        offload,
                        truncated: false,
                    };
                    if delivery.offer(&mut qp.receiving_parts().1, arrival) {
                        // That has finished it in place.
                        offload.flags &= !Offload::NEEDS_CHECKSUM;
                    }
                }
            });
        }
        for handle in delivery.broken {
            self.fail_qp(handle);
        }
    }
}

/// What receiving needs of a pair, other than its ring.
struct ReceiveQueue<'a> {
    handle: usize,
    number: u32,
    is_ready: bool,
    request: &'a QpRequest,
    receives: &'a mut VecDeque<PostedReceive>,
    sges: &'a mut VecDeque<Sge>,
}

impl QueuePair {
    fn receiving_parts(&mut self) -> (&mut PacketRing, ReceiveQueue<'_>) {
        let queue = ReceiveQueue {
            handle: self.handle,
            number: self.number,
            is_ready: matches!(self.state, abi::QPS_RTR | abi::QPS_RTS),
            request: &self.request,
            receives: &mut self.receives,
            sges: &mut self.receive_sges,
        };
        (&mut self.ring, queue)
    }
}

/// What receiving needs of the device.
struct Delivery<'a> {
    settings: &'a Settings,
    table: &'a Table,
    memory: &'a Memory,
    completions: &'a mut Completions,
    /// The pairs that have completed a receive with an error.
    broken: Vec<usize>,
}

impl Delivery<'_> {
    /// Says whether the frame was steered to the queue.
    fn offer(&mut self, queue: &mut ReceiveQueue<'_>, arrival: Arrival<'_>) -> bool {
        let is_steered = queue.is_ready
            && Key::of_frame(arrival.frame, arrival.tag)
                .is_some_and(|key| self.table.steers(&key, queue.handle).is_some());
        match is_steered {
            true if arrival.truncated => Counter::RxOutOfBuffer.bump(),
            true => as_on_the_wire(arrival, |frame| self.complete(queue, &frame)),
            false => {}
        }
        is_steered
    }

    fn complete(&mut self, queue: &mut ReceiveQueue<'_>, frame: &WireFrame<'_>) {
        let is_broken = self.broken.contains(&queue.handle);
        let Some(&PostedReceive { wr_id, sge_count }) =
            queue.receives.front().filter(|_| !is_broken)
        else {
            return Counter::RxOutOfBuffer.bump();
        };
        let wc = match scatter(frame, queue.sges, sge_count, self.memory, queue.request.pd) {
            Ok(()) => {
                Counter::Receives.bump();
                let checked = frame.checksum_ok && self.settings.checksum;
                Wc {
                    wr_id,
                    opcode: abi::WC_RECV,
                    byte_len: frame.len as u32,
                    qp_num: queue.number,
                    wc_flags: if checked { abi::WC_IP_CSUM_OK } else { 0 },
                    ..Wc::default()
                }
            }
            Err(abi::WC_LOC_LEN_ERR) if self.settings.oversize == Oversize::Drop => {
                return Counter::RxOversize.bump();
            }
            Err(status) => {
                self.broken.push(queue.handle);
                failed(wr_id, queue.number, status)
            }
        };
        queue.receives.pop_front();
        queue.sges.drain(..sge_count);
        self.completions.push(
            queue.request.recv_cq,
            Completion {
                wc,
                qp: queue.handle,
                frees: Frees::Receive,
            },
        );
    }
}

/// Copies a frame to the first `count` SGEs, or returns the status of the error completion.
fn scatter(
    frame: &WireFrame<'_>,
    sges: &VecDeque<Sge>,
    count: usize,
    memory: &Memory,
    pd: usize,
) -> std::result::Result<(), u32> {
    if sges
        .range(..count)
        .map(|sge| sge.length as usize)
        .sum::<usize>()
        < frame.len
    {
        return Err(abi::WC_LOC_LEN_ERR);
    }
    let mut sges = sges.range(..count);
    let (mut target, mut room) = (std::ptr::null_mut(), 0);
    for mut part in frame.parts {
        while !part.is_empty() {
            if room == 0 {
                let sge = sges.next().ok_or(abi::WC_LOC_LEN_ERR)?;
                target = memory
                    .translate(pd, sge, true)
                    .ok_or(abi::WC_LOC_PROT_ERR)?;
                room = sge.length as usize;
            }
            let len = room.min(part.len());
            // SAFETY: the target is registered and writable, and is the device's while posted.
            unsafe { target.copy_from_nonoverlapping(part.as_ptr(), len) };
            (target, room, part) = (target.wrapping_add(len), room - len, &part[len..]);
        }
    }
    Ok(())
}
