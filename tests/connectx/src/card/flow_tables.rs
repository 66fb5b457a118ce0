//! A device's rules, from all its contexts.
//!
//! mlx5 keeps a table for each priority, and another for its `DONT_TRAP` rules. It makes a table for
//! its first rule, and destroys it with the last.

use rustix::io::Result;
use softverbs::steering::{Cover, Key, Rule, Table};

use super::port::Port;

#[derive(Default)]
pub struct FlowTables {
    table: Table,
    /// Each with its queue pair.
    rules: Vec<(Rule, u32)>,
    cover: Cover,
}

impl FlowTables {
    pub fn has_table_for(&self, new: &Rule) -> bool {
        (self.rules.iter())
            .any(|(rule, _)| (rule.priority, rule.traps) == (new.priority, new.traps))
    }

    pub fn steers(&self, frame: &Key, pair: u32) -> bool {
        self.table.steers(frame, pair as usize).is_some()
    }

    /// The port gets a rule's frames before the kernel loses them, so that none falls in between.
    pub fn add(&mut self, port: &mut Port, rule: Rule, pair: u32) -> Result<()> {
        self.cover.add(&rule.pattern);
        port.ring.socket.set_filter(&self.cover.program())?;
        if rule.traps {
            port.theft.add(&rule.pattern)?;
        }
        self.table.insert(&rule, pair as usize);
        self.rules.push((rule, pair));
        Ok(())
    }

    pub fn remove(&mut self, port: &mut Port, rule: &Rule, pair: u32) {
        // It fails only once the interface is gone.
        if rule.traps {
            let _ = port.theft.remove(&rule.pattern);
        }
        self.table.remove(rule, pair as usize);
        if let Some(index) = self.rules.iter().position(|it| *it == (*rule, pair)) {
            self.rules.swap_remove(index);
        }
        if self.rules.len() <= Cover::CAPACITY {
            self.cover = Cover::default();
            (self.rules.iter()).for_each(|(rule, _)| self.cover.add(&rule.pattern));
            // The old filter admits more, which is still correct.
            let _ = port.ring.socket.set_filter(&self.cover.program());
        }
    }
}
