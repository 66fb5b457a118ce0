//! One card, on one interface.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use rustix::io::{Errno, Result};
use rustix::thread::move_into_link_name_space;
use softverbs::kernel::link::{Change, Link, Monitor};
use softverbs::steering::{Key, Rule};
use softverbs::wire::{Outbox, as_on_the_wire};

use super::context::Context;
use super::events::AsyncEvent;
use super::flow_tables::FlowTables;
use super::port::Port;
use crate::journal::Journal;
use crate::options::Options;

pub struct Device {
    pub link: Link,
    pub namespace: Rc<File>,
    /// By the device and inode numbers of their command descriptors.
    pub contexts: BTreeMap<(u64, u64), Context>,
    pub flow_tables: FlowTables,
    /// Its interface is gone.
    pub is_removed: bool,
    monitor: Monitor,
    /// Open while there are queue pairs.
    port: Option<Port>,
    outbox: Outbox,
}

impl Device {
    /// `monitor` must have been opened before `link` was read.
    pub fn new(link: Link, namespace: Rc<File>, monitor: Monitor) -> Self {
        Self {
            link,
            namespace,
            contexts: BTreeMap::new(),
            flow_tables: FlowTables::default(),
            is_removed: false,
            monitor,
            port: None,
            outbox: Outbox::default(),
        }
    }

    /// Moves this thread to the interface's network namespace.
    fn enter(&self) -> Result<()> {
        move_into_link_name_space(self.namespace.as_fd(), None)
    }

    pub fn open_port(&mut self) -> Result<()> {
        if self.port.is_none() {
            self.enter()?;
            self.port = Some(Port::open(self.link.index)?);
        }
        Ok(())
    }

    /// Readable when [`follow_link`](Self::follow_link) has work.
    pub fn link_changes(&self) -> Option<BorrowedFd<'_>> {
        (!self.is_removed).then(|| self.monitor.as_fd())
    }

    /// Readable when a frame has arrived.
    pub fn arrivals(&self) -> Option<BorrowedFd<'_>> {
        self.port.as_ref().map(|port| port.ring.socket.as_fd())
    }

    pub fn clear_port_error(&self) {
        (self.port.iter()).for_each(|port| port.ring.socket.clear_error());
    }

    pub fn follow_link(&mut self) -> Result<()> {
        self.enter()?;
        for change in self.monitor.drain(self.link.index) {
            let (object, event) = match change {
                Change::Removed => {
                    (self.is_removed, self.port) = (true, None);
                    (0, AsyncEvent::DeviceFatal)
                }
                Change::Now(link) => {
                    match (std::mem::replace(&mut self.link, link), self.link.up) {
                        (Link { up: false, .. }, true) => (1, AsyncEvent::PortActive),
                        (Link { up: true, .. }, false) => (1, AsyncEvent::PortError),
                        _ => continue,
                    }
                }
            };
            (self.contexts.values()).for_each(|context| context.raise(object, event));
        }
        Ok(())
    }

    /// Does all that the card has to do now, and says whether there was anything.
    ///
    /// Frames that arrived before a doorbell rang are delivered before its sends go out. A context
    /// whose memory is gone is passed over: its descriptor is about to close.
    pub fn work(&mut self, options: &Options, journal: &Journal) -> bool {
        let Some(port) = &mut self.port else {
            return false;
        };
        let mut was_busy = false;
        for context in self.contexts.values_mut() {
            was_busy |= context.take_doorbells() == Ok(true);
        }
        port.ring.drain(|arrival| {
            was_busy = true;
            let key = Key::of_frame(arrival.frame, arrival.tag);
            let Some(key) = key.filter(|_| !arrival.truncated) else {
                return;
            };
            as_on_the_wire(arrival, |frame| {
                for context in self.contexts.values_mut() {
                    let is_steered_to = |pair| self.flow_tables.steers(&key, pair);
                    let _ = context.receive(&frame, is_steered_to, journal);
                    context.raise_events(journal);
                }
            });
        });
        for context in self.contexts.values_mut() {
            let _ = context.send((&mut self.outbox, self.link.mtu), options, journal);
            context.raise_events(journal);
        }
        self.outbox.flush(&port.ring.socket);
        was_busy
    }

    pub fn add_rule(&mut self, rule: Rule, pair: u32, journal: &Journal) -> Result<()> {
        self.enter()?;
        let had_table = self.flow_tables.has_table_for(&rule);
        let port = self.port.as_mut().ok_or(Errno::IO)?;
        self.flow_tables.add(port, rule, pair)?;
        if !had_table {
            journal.note(format_args!("made flow table {}", rule.priority));
        }
        Ok(())
    }

    pub fn remove_rule(&mut self, rule: &Rule, pair: u32, journal: &Journal) {
        if let Some(port) = &mut self.port {
            self.flow_tables.remove(port, rule, pair);
            if !self.flow_tables.has_table_for(rule) {
                journal.note(format_args!("destroyed flow table {}", rule.priority));
            }
        }
    }

    /// Destroys all that a context owns, as the last close of its descriptor does.
    pub fn close(&mut self, identity: (u64, u64), journal: &Journal) {
        if let Some(context) = self.contexts.remove(&identity) {
            for (rule, pair) in context.flows.values() {
                self.remove_rule(rule, *pair, journal);
            }
            (context.pairs.keys()).for_each(|&pair| context.note_retirement(pair, journal));
        }
        // A card that nobody uses leaves no socket and no nftables table in the namespace.
        if self
            .contexts
            .values()
            .all(|context| context.pairs.is_empty())
        {
            self.port = None;
        }
    }
}
