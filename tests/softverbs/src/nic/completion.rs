//! Completion queues and their channels.
//!
//! A channel's descriptor is an epoll set. It holds a signal that is raised while events wait, and
//! the packet sockets of armed queues, whose frames become completions when the sleeper wakes. It
//! also holds the cable's doorbell, if there is one.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use slab::Slab;

use super::{Event, Nic};
use crate::abi::{self, Wc};
use crate::cable::Cable;
use crate::kernel::{Published, Signal};

pub const MAX_CQE: u32 = (1 << 22) - 1;

/// The work-queue slots that polling a completion frees.
pub enum Frees {
    Receive,
    SendsUpTo(u64),
}

pub struct Completion {
    pub wc: Wc,
    pub qp: usize,
    pub frees: Frees,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Armed {
    No,
    /// Raw frames are never solicited, so that only errors count.
    ForSolicited,
    ForAny,
}

pub struct CompletionQueue {
    pub public: *mut abi::Cq,
    pub capacity: usize,
    pub channel: Option<usize>,
    pub unacknowledged: u32,
    entries: VecDeque<Completion>,
    armed: Armed,
    broken: bool,
}

impl CompletionQueue {
    /// Whether a frame would fire it.
    pub(super) fn is_armed(&self) -> bool {
        self.armed == Armed::ForAny
    }
}

pub struct Channel {
    pub epoll: Arc<Published>,
    signal: Signal,
    fired: VecDeque<usize>,
}

impl Channel {
    pub(super) fn listen_to(&self, cable: &Cable) -> Result<()> {
        epoll::add(&self.epoll, cable, EventData::new_u64(0), EventFlags::IN)
    }
}

#[derive(Default)]
pub struct Completions {
    pub queues: Slab<CompletionQueue>,
    pub channels: Slab<Channel>,
    pub(super) newly_broken: Vec<usize>,
    signals_stale: bool,
}

impl Completions {
    pub fn destroy_channel(&mut self, channel: usize) -> Result<()> {
        if self
            .queues
            .iter()
            .any(|(_, cq)| cq.channel == Some(channel))
        {
            return Err(Errno::BUSY);
        }
        self.channels.remove(channel);
        Ok(())
    }

    pub fn create_queue(
        &mut self,
        public: *mut abi::Cq,
        wanted: u32,
        channel: Option<usize>,
    ) -> usize {
        let capacity = (wanted as usize + 1).next_power_of_two() - 1;
        self.queues.insert(CompletionQueue {
            public,
            capacity,
            channel,
            unacknowledged: 0,
            entries: VecDeque::with_capacity(capacity),
            armed: Armed::No,
            broken: false,
        })
    }

    pub(super) fn push(&mut self, handle: usize, completion: Completion) {
        let cq = &mut self.queues[handle];
        if cq.broken || cq.entries.len() == cq.capacity {
            return self.wreck(handle);
        }
        let needed = if completion.wc.status == abi::WC_SUCCESS {
            Armed::ForAny
        } else {
            Armed::ForSolicited
        };
        cq.entries.push_back(completion);
        if cq.armed >= needed {
            cq.armed = Armed::No;
            if let Some(channel) = cq.channel {
                self.channels[channel].fired.push_back(handle);
                self.signals_stale = true;
            }
        }
    }

    /// The queue yields nothing from now on. Only the asynchronous event tells.
    pub(super) fn wreck(&mut self, handle: usize) {
        let cq = &mut self.queues[handle];
        if !std::mem::replace(&mut cq.broken, true) {
            cq.entries.clear();
            self.newly_broken.push(handle);
        }
    }

    pub(super) fn discard_of(&mut self, qp: usize) {
        for (_, cq) in &mut self.queues {
            cq.entries.retain(|completion| completion.qp != qp);
        }
    }

    pub(super) fn signal_channels(&mut self) {
        if std::mem::take(&mut self.signals_stale) {
            for (_, channel) in &mut self.channels {
                channel.signal.set(!channel.fired.is_empty());
            }
        }
    }
}

impl Nic {
    pub fn create_channel(&mut self, epoll: Arc<Published>) -> Result<usize> {
        let channel = Channel {
            signal: Signal::within(&epoll)?,
            epoll,
            fired: VecDeque::new(),
        };
        if let Some(cable) = &self.cable {
            channel.listen_to(cable)?;
        }
        Ok(self.completions.channels.insert(channel))
    }

    pub fn poll(&mut self, cq: usize, out: &mut [MaybeUninit<Wc>]) -> usize {
        self.catch_up(|qp| qp.request.recv_cq == cq);
        self.settle();
        let entries = &mut self.completions.queues[cq].entries;
        let count = out.len().min(entries.len());
        for (slot, completion) in out.iter_mut().zip(entries.drain(..count)) {
            let qp = &mut self.qps[completion.qp];
            match completion.frees {
                Frees::Receive => qp.receive_slots_used -= 1,
                Frees::SendsUpTo(count) => qp.sends_freed = count,
            }
            slot.write(completion.wc);
        }
        count
    }

    pub fn arm(&mut self, handle: usize, solicited_only: bool) -> Result<()> {
        // What arrived before the arming must not fire it.
        self.catch_up(|qp| qp.request.recv_cq == handle);
        self.settle();
        let cq = &mut self.completions.queues[handle];
        if !solicited_only {
            cq.armed = Armed::ForAny;
        } else if cq.armed == Armed::No {
            cq.armed = Armed::ForSolicited;
        }
        cq.channel
            .map_or(Ok(()), |channel| self.watch_armed(channel))
    }

    pub fn fetch_cq_event(&mut self, channel: usize) -> Result<Option<*mut abi::Cq>> {
        if let Some(cable) = &self.cable {
            cable.acknowledge();
        }
        self.catch_up(|qp| qp.watched);
        let fired = self.completions.channels[channel].fired.pop_front();
        self.completions.signals_stale = true;
        self.settle();
        self.watch_armed(channel)?;
        let Some(handle) = fired else {
            self.clear_socket_errors();
            return Ok(None);
        };
        let cq = &mut self.completions.queues[handle];
        cq.unacknowledged = cq.unacknowledged.wrapping_add(1);
        Ok(Some(cq.public))
    }

    /// Makes frames wake the channel for armed queues only. A queue that fired is watched until its
    /// event is fetched, which does no harm, as the channel is readable all that time.
    fn watch_armed(&mut self, channel: usize) -> Result<()> {
        let epoll = &self.completions.channels[channel].epoll;
        for (_, qp) in &mut self.qps {
            let cq = &self.completions.queues[qp.request.recv_cq];
            if cq.channel == Some(channel) {
                qp.watch(epoll, cq.is_armed())?;
            }
        }
        self.watch_cable();
        Ok(())
    }

    /// Has senders ring the doorbell while any pair is watched.
    pub(super) fn watch_cable(&mut self) {
        if let Some(cable) = &self.cable {
            cable.arm(self.qps.iter().any(|(_, qp)| qp.watched));
            // A frame that came just before has rung no doorbell.
            self.catch_up(|_| false);
            self.settle();
        }
    }

    /// Returns `None` while the queue must wait for its events to be acknowledged.
    pub fn try_destroy_cq(&mut self, handle: usize) -> Result<Option<()>> {
        if !self.qps_using(handle).is_empty() {
            return Err(Errno::BUSY);
        }
        let cq = &self.completions.queues[handle];
        let event = Event::CqError(cq.public);
        if cq.unacknowledged > 0 || self.events.is_unacknowledged(event) {
            return Ok(None);
        }
        self.events.discard(event);
        if let Some(channel) = self.completions.queues.remove(handle).channel {
            let channel = &mut self.completions.channels[channel];
            channel.fired.retain(|other| *other != handle);
            channel.signal.set(!channel.fired.is_empty());
        }
        Ok(Some(()))
    }
}
