//! The life of a raw-packet queue pair.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};

use super::completion::{Completion, Completions, Frees};
use super::{Event, Nic};
use crate::abi::{self, QPS_ERR, QPS_INIT, QPS_RESET, QPS_RTR, QPS_RTS, QpCap, Sge, Wc};
use crate::controls::Settings;
use crate::kernel::{PacketRing, Published};
use crate::steering::Cover;
use crate::wire::Outbox;

pub const MAX_WR: u32 = 32768;
pub const MAX_SGE: u32 = 30;
const MAX_TSO_HEADER: u16 = 256;

static NEXT_NUMBER: AtomicU32 = AtomicU32::new(0x100);

#[derive(Clone, Copy)]
pub struct QpRequest {
    pub pd: usize,
    pub send_cq: usize,
    pub recv_cq: usize,
    pub cap: QpCap,
    pub signal_all: bool,
    pub max_tso_header: u16,
}

impl QpRequest {
    /// Checks the sizes, and rounds them up to what is granted.
    pub fn grant(&mut self, settings: &Settings) -> Result<()> {
        let cap = &mut self.cap;
        if cap.max_send_wr.max(cap.max_recv_wr) > MAX_WR
            || cap.max_send_sge.max(cap.max_recv_sge) > MAX_SGE
            || cap.max_inline_data > settings.max_inline
            || self.max_tso_header > if settings.tso { MAX_TSO_HEADER } else { 0 }
        {
            return Err(Errno::INVAL);
        }
        for depth in [&mut cap.max_send_wr, &mut cap.max_recv_wr] {
            if *depth > 0 {
                *depth = depth.next_power_of_two();
            }
        }
        cap.max_recv_sge = cap.max_recv_sge.max(1);
        Ok(())
    }

    /// A packet ring in which the receive queue runs dry before the ring does.
    pub fn open_ring(&self, interface: u32) -> Result<PacketRing> {
        const SPARE_SLOTS: usize = 256;
        PacketRing::open(
            interface,
            self.cap.max_recv_wr as usize + SPARE_SLOTS,
            &Cover::default().program(),
        )
    }
}

pub(super) struct PostedReceive {
    pub wr_id: u64,
    pub sge_count: usize,
}

pub struct QueuePair {
    pub public: *mut abi::Qp,
    pub number: u32,
    pub request: QpRequest,
    pub state: u32,
    pub ring: PacketRing,
    /// The rules attached.
    pub rules: usize,
    pub cover: Cover,
    pub(super) handle: usize,
    /// Whether a frame makes the receive CQ's channel readable.
    pub(super) watched: bool,
    pub(super) receives: VecDeque<PostedReceive>,
    /// The SGEs of `receives`, end to end.
    pub(super) receive_sges: VecDeque<Sge>,
    /// Receives that are posted, or completed but not polled.
    pub(super) receive_slots_used: u32,
    pub(super) sends_posted: u64,
    pub(super) sends_freed: u64,
    pub(super) gathered: Vec<u8>,
    pub(super) outbox: Outbox,
}

/// An error completion. Its other fields are undefined, so they hold what misleads a reader most.
pub(super) fn failed(wr_id: u64, qp_num: u32, status: u32) -> Wc {
    Wc {
        wr_id,
        status,
        qp_num,
        opcode: u32::MAX,
        byte_len: u32::MAX,
        wc_flags: u32::MAX,
        ..Wc::default()
    }
}

impl QueuePair {
    pub(super) fn enter_error(&mut self, completions: &mut Completions) {
        self.state = QPS_ERR;
        self.receive_sges.clear();
        for PostedReceive { wr_id, .. } in self.receives.drain(..) {
            let wc = failed(wr_id, self.number, abi::WC_WR_FLUSH_ERR);
            completions.push(
                self.request.recv_cq,
                Completion {
                    wc,
                    qp: self.handle,
                    frees: Frees::Receive,
                },
            );
        }
    }

    pub(super) fn watch(&mut self, channel: &Published, wanted: bool) -> Result<()> {
        if self.watched != wanted {
            let events = if wanted {
                EventFlags::IN
            } else {
                EventFlags::empty()
            };
            epoll::modify(channel, &self.ring.socket, EventData::new_u64(0), events)?;
            self.watched = wanted;
        }
        Ok(())
    }
}

impl Nic {
    pub fn create_qp(
        &mut self,
        public: *mut abi::Qp,
        request: QpRequest,
        ring: PacketRing,
    ) -> Result<usize> {
        self.plug_in_cable()?;
        let mut watched = false;
        let cq = &self.completions.queues[request.recv_cq];
        if let Some(channel) = cq.channel {
            watched = cq.is_armed();
            let events = if watched {
                EventFlags::IN
            } else {
                EventFlags::empty()
            };
            epoll::add(
                &self.completions.channels[channel].epoll,
                &ring.socket,
                EventData::new_u64(0),
                events,
            )?;
        }
        let depth = request.cap.max_recv_wr as usize;
        let handle = self.qps.insert(QueuePair {
            public,
            number: NEXT_NUMBER.fetch_add(1, Relaxed),
            request,
            state: QPS_RESET,
            ring,
            rules: 0,
            cover: Cover::default(),
            handle: self.qps.vacant_key(),
            watched,
            receives: VecDeque::with_capacity(depth),
            receive_sges: VecDeque::with_capacity(depth),
            receive_slots_used: 0,
            sends_posted: 0,
            sends_freed: 0,
            gathered: Vec::new(),
            outbox: Outbox::default(),
        });
        self.watch_cable();
        Ok(handle)
    }

    pub fn modify_qp(&mut self, handle: usize, state: u32, port: Option<u8>) -> Result<()> {
        self.deliver_arrivals(handle);
        let qp = &mut self.qps[handle];
        match (qp.state, state, port) {
            (QPS_RESET | QPS_INIT, QPS_INIT, Some(1))
            | (QPS_INIT, QPS_INIT | QPS_RTR, None)
            | (QPS_RTR | QPS_RTS, QPS_RTS, None) => qp.state = state,
            (_, QPS_ERR, None) => qp.enter_error(&mut self.completions),
            (_, QPS_RESET, None) => {
                qp.state = state;
                qp.receives.clear();
                qp.receive_sges.clear();
                qp.receive_slots_used = 0;
                qp.sends_freed = qp.sends_posted;
                self.completions.discard_of(handle);
            }
            _ => return Err(Errno::INVAL),
        }
        self.settle();
        Ok(())
    }

    /// Returns `None` while the pair must wait for its events to be acknowledged.
    pub fn try_destroy_qp(&mut self, handle: usize) -> Result<Option<QueuePair>> {
        let qp = &self.qps[handle];
        let event = Event::QpFatal(qp.public);
        if qp.rules > 0 {
            return Err(Errno::BUSY);
        }
        if self.events.is_unacknowledged(event) {
            return Ok(None);
        }
        // Closing the socket would not do this while a forked child has a copy.
        if let Some(channel) = self.completions.queues[qp.request.recv_cq].channel {
            epoll::delete(&self.completions.channels[channel].epoll, &qp.ring.socket)?;
        }
        self.events.discard(event);
        self.completions.discard_of(handle);
        Ok(Some(self.qps.remove(handle)))
    }
}
