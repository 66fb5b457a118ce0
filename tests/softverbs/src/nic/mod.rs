//! The objects of one context, and the rules of `mlx5` for using them.

mod completion;
mod events;
mod memory;
mod queue_pair;
mod receive;
mod send;

pub use completion::MAX_CQE;
pub use events::Event;
pub use queue_pair::{MAX_SGE, MAX_WR, QpRequest, QueuePair};
pub use send::{MAX_TSO, SendRequest, Tso};

use rustix::io::Result;
use slab::Slab;

use crate::cable::Cable;
use crate::controls::Settings;
use crate::kernel::Signal;
use crate::kernel::link::Link;
use crate::steering::{Rule, Table};

/// Objects are named by their index in a slab, which the C structs carry as `handle`.
pub struct Nic {
    settings: &'static Settings,
    pub link: Link,
    pub memory: memory::Memory,
    pub completions: completion::Completions,
    pub qps: Slab<QueuePair>,
    pub events: events::Events,
    table: Table,
    /// Plugged in with the first queue pair.
    cable: Option<Cable>,
    pub dead: bool,
    /// Threads that wait for an acknowledgement. Without any, it needs no system call.
    pub waiting_destroyers: usize,
}

impl Nic {
    pub fn new(settings: &'static Settings, link: Link, async_signal: Signal) -> Nic {
        Nic {
            settings,
            link,
            memory: memory::Memory::default(),
            completions: completion::Completions::default(),
            qps: Slab::new(),
            events: events::Events::new(async_signal),
            table: Table::default(),
            cable: None,
            dead: false,
            waiting_destroyers: 0,
        }
    }

    fn plug_in_cable(&mut self) -> Result<()> {
        if let (None, Some(path)) = (&self.cable, &self.settings.cable) {
            let cable = Cable::plug(path, self.link.mac)?;
            for (_, channel) in &self.completions.channels {
                channel.listen_to(&cable)?;
            }
            self.cable = Some(cable);
        }
        Ok(())
    }

    pub fn add_rule(&mut self, rule: &Rule, qp: usize) {
        self.deliver_all_arrivals();
        self.table.insert(rule, qp);
        self.qps[qp].rules += 1;
        if let Some(cable) = &mut self.cable {
            cable.add_rule(rule);
        }
    }

    pub fn remove_rule(&mut self, rule: &Rule, qp: usize) {
        if let Some(cable) = &mut self.cable {
            cable.remove_rule(rule);
        }
        self.deliver_all_arrivals();
        self.table.remove(rule, qp);
        self.qps[qp].rules -= 1;
    }
}
