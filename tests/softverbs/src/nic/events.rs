//! Asynchronous events, and the failures that raise them.

use std::collections::VecDeque;

use super::Nic;
use crate::abi;
use crate::kernel::Signal;
use crate::kernel::link::Change;

#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    CqError(*mut abi::Cq),
    QpFatal(*mut abi::Qp),
    DeviceFatal,
    PortActive,
    PortError,
}

pub struct Events {
    pending: VecDeque<Event>,
    unacknowledged: Vec<Event>,
    signal: Signal,
}

impl Events {
    pub(super) fn new(signal: Signal) -> Events {
        Events {
            pending: VecDeque::new(),
            unacknowledged: Vec::new(),
            signal,
        }
    }

    pub(super) fn raise(&mut self, event: Event) {
        self.pending.push_back(event);
        self.signal.set(true);
    }

    pub fn fetch(&mut self) -> Option<Event> {
        let event = self.pending.pop_front()?;
        self.signal.set(!self.pending.is_empty());
        if matches!(event, Event::CqError(_) | Event::QpFatal(_)) {
            self.unacknowledged.push(event);
        }
        Some(event)
    }

    pub fn acknowledge(&mut self, event: Event) {
        if let Some(index) = self.unacknowledged.iter().position(|other| *other == event) {
            self.unacknowledged.swap_remove(index);
        }
    }

    pub fn is_unacknowledged(&self, event: Event) -> bool {
        self.unacknowledged.contains(&event)
    }

    /// Forgets the unfetched events of an object that is going away.
    pub(super) fn discard(&mut self, event: Event) {
        self.pending.retain(|other| *other != event);
        self.signal.set(!self.pending.is_empty());
    }
}

impl Nic {
    pub fn follow_link(&mut self, change: Change) {
        self.clear_socket_errors();
        match change {
            Change::Removed => self.fail_device(),
            Change::Now(link) => {
                if link.up != self.link.up && !self.dead {
                    self.events.raise(if link.up {
                        Event::PortActive
                    } else {
                        Event::PortError
                    });
                }
                if let Some(cable) = &mut self.cable {
                    cable.set_mac(link.mac);
                }
                self.link = link;
            }
        }
        self.settle();
    }

    /// Such an error makes a completion channel readable, armed or not.
    pub(super) fn clear_socket_errors(&self) {
        for (_, qp) in &self.qps {
            qp.ring.socket.clear_error();
        }
    }

    pub(super) fn fail_qp(&mut self, handle: usize) {
        let qp = &mut self.qps[handle];
        if qp.state != abi::QPS_ERR {
            self.events.raise(Event::QpFatal(qp.public));
            qp.enter_error(&mut self.completions);
        }
    }

    pub(super) fn fail_device(&mut self) {
        if !std::mem::replace(&mut self.dead, true) {
            self.events.raise(Event::DeviceFatal);
            if let Some(cable) = &mut self.cable {
                cable.remove_all_rules();
            }
            for (_, qp) in &mut self.qps {
                qp.enter_error(&mut self.completions);
            }
        }
    }

    /// Ends every call that can add a completion: reports overruns, and wakes channels.
    pub(super) fn settle(&mut self) {
        while let Some(cq) = self.completions.newly_broken.pop() {
            self.events
                .raise(Event::CqError(self.completions.queues[cq].public));
            for qp in self.qps_using(cq) {
                self.fail_qp(qp);
            }
        }
        self.completions.signal_channels();
    }

    pub(super) fn qps_using(&self, cq: usize) -> Vec<usize> {
        let users = self
            .qps
            .iter()
            .filter(|(_, qp)| [qp.request.send_cq, qp.request.recv_cq].contains(&cq));
        users.map(|(handle, _)| handle).collect()
    }
}
