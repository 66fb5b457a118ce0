//! All that one opening of a device owns, and the card's work on it.

use std::collections::{BTreeMap, BTreeSet};

use rustix::io::Result;
use softverbs::steering::Rule;
use softverbs::wire::{Outbox, WireFrame};

use super::completion_queue::{CompletionQueue, Origin};
use super::doorbells::Doorbells;
use super::events::{AsyncEvent, Channel};
use super::receive_queue::{ReceiveQueue, Receiving};
use super::regions::Regions;
use super::send_queue::{SendQueue, Sending};
use crate::journal::Journal;
use crate::options::Options;
use crate::program::Memory;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    Error,
}

pub struct QueuePair {
    pub state: State,
    pub domain: u32,
    pub send: SendQueue,
    pub receive: ReceiveQueue,
    pub send_completions: u32,
    pub receive_completions: u32,
    /// The page of its send register.
    pub page: usize,
    pub is_rung: bool,
    /// What the provider calls it in completions, and the library in events.
    pub user_index: u32,
    pub user_handle: u64,
    pub async_events: u32,
}

/// Every object's key here is its handle, and also its number on the card.
pub struct Context {
    /// The process that opened the device, in which the queues and buffers are.
    pub process: u32,
    pub memory: Memory,
    pub doorbells: Doorbells,
    pub async_channel: Option<Channel>,
    pub channels: Vec<Channel>,
    pub domains: BTreeSet<u32>,
    pub regions: Regions,
    pub completion_queues: BTreeMap<u32, CompletionQueue>,
    pub pairs: BTreeMap<u32, QueuePair>,
    /// Each with its pair.
    pub flows: BTreeMap<u32, (Rule, u32)>,
}

impl Context {
    pub fn new(process: u32, memory: Memory, doorbells: Doorbells) -> Self {
        Self {
            process,
            memory,
            doorbells,
            async_channel: None,
            channels: Vec::new(),
            domains: BTreeSet::new(),
            regions: Regions::new(),
            completion_queues: BTreeMap::new(),
            pairs: BTreeMap::new(),
            flows: BTreeMap::new(),
        }
    }

    /// Notes the doorbells that have rung since the last call, and says whether any has.
    pub fn take_doorbells(&mut self) -> Result<bool> {
        let (sends, arms) = (self.doorbells.take_sends(), self.doorbells.take_arms());
        for pair in self.pairs.values_mut() {
            pair.is_rung |= sends >> pair.page & 1 != 0;
        }
        if !arms.is_empty() {
            for (number, queue) in &mut self.completion_queues {
                queue.arm(&self.memory, arms.contains(number))?;
            }
        }
        Ok(sends != 0 || !arms.is_empty())
    }

    /// Carries out the sends whose doorbell has rung, and flushes failed queues.
    pub fn send(
        &mut self,
        (outbox, mtu): (&mut Outbox, usize),
        options: &Options,
        journal: &Journal,
    ) -> Result<()> {
        for (&number, pair) in &mut self.pairs {
            let (queues, origin) = (&mut self.completion_queues, pair.origin(number));
            let is_ready = matches!(pair.state, State::ReadyToSend | State::Error);
            if std::mem::take(&mut pair.is_rung) && is_ready {
                let rejection = pair.send.run(&mut Sending {
                    options,
                    memory: &self.memory,
                    regions: &self.regions,
                    domain: pair.domain,
                    origin,
                    completions: queue(queues, pair.send_completions),
                    outbox,
                    mtu,
                })?;
                if let Some((index, fault)) = rejection {
                    journal.reject(format_args!(
                        "send descriptor {index} of queue pair {number}, process {}: {fault}",
                        self.process
                    ));
                    pair.raise_fatal(&self.async_channel);
                }
            }
            pair.receive.flush(&mut Receiving {
                memory: &self.memory,
                regions: &self.regions,
                domain: pair.domain,
                origin,
                completions: queue(queues, pair.receive_completions),
            })?;
        }
        Ok(())
    }

    /// Gives a frame to each pair that `is_steered_to` it.
    pub fn receive(
        &mut self,
        frame: &WireFrame<'_>,
        is_steered_to: impl Fn(u32) -> bool,
        journal: &Journal,
    ) -> Result<()> {
        for (&number, pair) in &mut self.pairs {
            let is_ready = matches!(pair.state, State::ReadyToReceive | State::ReadyToSend);
            if !is_ready || !is_steered_to(number) {
                continue;
            }
            let receiving = &mut Receiving {
                memory: &self.memory,
                regions: &self.regions,
                domain: pair.domain,
                origin: pair.origin(number),
                completions: queue(&mut self.completion_queues, pair.receive_completions),
            };
            if let Some(pointer) = pair.receive.receive(frame, receiving)? {
                journal.reject(format_args!(
                    "a receive descriptor of queue pair {number}, process {}: \
                     {pointer} are not registered for writing by this queue",
                    self.process
                ));
                pair.raise_fatal(&self.async_channel);
            }
        }
        Ok(())
    }

    /// Tells the program of the completions that it asked about, and of overrun queues.
    pub fn raise_events(&mut self, journal: &Journal) {
        for (number, queue) in &mut self.completion_queues {
            let channel = (self.channels.iter()).find(|it| Some(it.identity) == queue.channel);
            if queue.take_event() && channel.is_some_and(|it| it.complete(queue.user_handle)) {
                queue.completion_events += 1;
            }
            if queue.has_overrun
                && queue.async_events == 0
                && let Some(channel) = &self.async_channel
                && channel.raise(queue.user_handle, AsyncEvent::CompletionQueueError)
            {
                queue.async_events += 1;
                journal.reject(format_args!(
                    "completion queue {number}, process {}: it has overrun",
                    self.process
                ));
            }
        }
    }

    pub fn raise(&self, object: u64, event: AsyncEvent) {
        if let Some(channel) = &self.async_channel {
            channel.raise(object, event);
        }
    }

    /// The bytes that a kernel would have pinned.
    pub fn pinned(&self) -> u64 {
        let regions = (self.regions.values()).map(|it| it.addresses.end - it.addresses.start);
        let queues = self.completion_queues.values().map(CompletionQueue::bytes);
        let pairs = (self.pairs.values()).flat_map(|it| [it.send.bytes(), it.receive.bytes()]);
        let all = regions.chain(queues).chain(pairs);
        all.map(|bytes| bytes.next_multiple_of(4096)).sum()
    }

    /// Logs how much a pair has done, as it goes.
    pub fn note_retirement(&self, number: u32, journal: &Journal) {
        let pair = &self.pairs[&number];
        let laps = |number| self.completion_queues[&number].laps();
        journal.note(format_args!(
            "retired process={} send_laps={} receive_laps={} send_completion_laps={} \
             receive_completion_laps={} tso_requests={} dropped={}",
            self.process,
            pair.send.laps(),
            pair.receive.laps(),
            laps(pair.send_completions),
            laps(pair.receive_completions),
            pair.send.tso_requests,
            pair.receive.dropped,
        ));
    }
}

impl QueuePair {
    fn origin(&self, number: u32) -> Origin {
        Origin {
            pair: number,
            user_index: self.user_index,
            request: 0,
        }
    }

    fn raise_fatal(&mut self, channel: &Option<Channel>) {
        let raise = |channel: &Channel| channel.raise(self.user_handle, AsyncEvent::QueuePairFatal);
        self.async_events += u32::from(channel.as_ref().is_some_and(raise));
    }
}

fn queue(queues: &mut BTreeMap<u32, CompletionQueue>, number: u32) -> &mut CompletionQueue {
    let queue = queues.get_mut(&number);
    queue.expect("a completion queue outlives its pairs")
}
