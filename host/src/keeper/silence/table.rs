//! The shared tables of one name, one in each family, and the changes that are made to them.
//!
//! The tables themselves are the only shared state. Whoever changes them takes a lock, and reads
//! what is there first: a transaction that fails would wait for RCU, and hold up everyone.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::thread::sleep;
use std::time::Duration;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::{Errno, Result};
use warmwire_stack::Flow;

use super::batch::{Batch, Family};
use super::datagrams;
use super::item::Item;
use super::objects::{Data, ListedRule, Reader};
use super::ruleset::{self, Gate, Holder, Ports};

/// The first and the longest pause between attempts at the lock.
const PAUSES: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));
/// A holder that takes longer has been stopped. It is well below a session's patience.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// The right to change the tables. A record lock on their socket, so it ends with its holder.
pub struct Locked<'a> {
    socket: BorrowedFd<'a>,
    pub name: &'a str,
    pub reader: &'a mut Reader,
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let _ = fcntl_lock(self.socket, FlockOperation::NonBlockingUnlock);
    }
}

impl<'a> Locked<'a> {
    pub fn take(socket: BorrowedFd<'a>, name: &'a str, reader: &'a mut Reader) -> Result<Self> {
        let (mut pause, mut left) = (PAUSES.0, LOCK_PATIENCE);
        loop {
            match fcntl_lock(socket, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => {
                    return Ok(Locked {
                        socket,
                        name,
                        reader,
                    });
                }
                Err(Errno::AGAIN | Errno::ACCESS | Errno::INTR) => {}
                Err(error) => return Err(error),
            }
            left = left.checked_sub(pause).ok_or(Errno::BUSY)?;
            sleep(pause);
            pause = PAUSES.1.min(pause + pause / 2);
        }
    }

    pub fn batch(&self, family: Family) -> Batch<'a> {
        Batch::new(family, self.name)
    }

    pub fn commit(&self, batch: Batch<'_>) -> Result<()> {
        batch.commit(self.socket)
    }

    /// Lets a change that is too long for one transaction go on in another.
    fn make_room(&self, batch: &mut Batch<'a>) -> Result<()> {
        match batch.is_full() {
            true => self.commit(std::mem::replace(batch, self.batch(batch.family))),
            false => Ok(()),
        }
    }

    /// The items must differ from each other. After a failure, some may be there.
    pub fn insert(&mut self, holder: Holder<'_>, items: &[Item]) -> Result<()> {
        let family = holder.action.family();
        let (mut batch, mut gates) = (self.batch(family), BTreeMap::new());
        let mut known_sets = Vec::new();
        for item in items {
            match *item {
                Item::Ports {
                    interface,
                    address,
                    local,
                    remote,
                } => {
                    let ports = Ports {
                        interface,
                        address,
                        local,
                        remote,
                    };
                    for gate in Gate::all_for(local) {
                        let others = match gates.entry(gate) {
                            Entry::Occupied(known) => known.into_mut(),
                            Entry::Vacant(new) => {
                                new.insert(self.open_gate(&mut batch, holder, gate)?)
                            }
                        };
                        let copies = others.iter().any(|it| it.overlaps(&ports));
                        holder.add_ports(&mut batch, gate, &ports, copies);
                        self.make_room(&mut batch)?;
                    }
                }
                Item::Flow(flow) => {
                    // One process carries a flow at a time. The last one may not have let go yet.
                    if self.holder_of(holder, &flow)?.is_some() {
                        delete_flow(&mut batch, holder, &flow);
                    }
                    holder.add_flow(&mut batch, &flow);
                }
                Item::Exempt(flow) => {
                    let set = holder.exemptions(flow.local.is_ipv6());
                    batch.add_element(&set, &ruleset::key(&flow), Data::None, "");
                }
                Item::Datagrams { interface, rule } => {
                    self.add_datagrams(&mut batch, holder, (interface, &rule), &mut known_sets)?;
                }
            }
            self.make_room(&mut batch)?;
        }
        self.commit(batch)
    }

    /// Adds the gate if it is missing. Gives the ports there that other rings take from the kernel.
    fn open_gate(
        &mut self,
        batch: &mut Batch<'_>,
        holder: Holder<'_>,
        gate: Gate,
    ) -> Result<Vec<Ports>> {
        let (family, chain, own) = (batch.family, gate.chain(), holder.to_string());
        let mut rules = Vec::new();
        if !self.reader.has_chain(family, self.name, &chain)? {
            gate.add(batch);
        } else if family == Family::Netdev {
            rules = self.reader.rules(family, self.name, Some(&chain))?;
        }
        let others = rules.iter().filter(|it| !it.comment.starts_with(&own));
        Ok(others
            .filter_map(|it| Ports::of_label(&it.comment))
            .collect())
    }

    /// The items must differ from each other, and need not be there.
    pub fn delete(&mut self, holder: Holder<'_>, items: &[Item]) -> Result<()> {
        let (family, name) = (holder.action.family(), holder.to_string());
        let (mut batch, mut gates, mut labels) =
            (self.batch(family), BTreeSet::new(), BTreeSet::new());
        for item in items {
            match *item {
                Item::Ports {
                    interface,
                    address,
                    local,
                    remote,
                } => {
                    gates.extend(Gate::all_for(local));
                    labels.insert(holder.label(&Ports {
                        interface,
                        address,
                        local,
                        remote,
                    }));
                }
                Item::Flow(flow) => {
                    if self.holder_of(holder, &flow)?.as_ref() == Some(&name) {
                        delete_flow(&mut batch, holder, &flow);
                    }
                }
                Item::Exempt(flow) => {
                    let (set, key) = (holder.exemptions(flow.local.is_ipv6()), ruleset::key(&flow));
                    if self
                        .reader
                        .element(family, self.name, &set, &key)?
                        .is_some()
                    {
                        batch.delete_element(&set, &key);
                    }
                }
                Item::Datagrams { interface, rule } => {
                    self.delete_datagrams(&mut batch, holder, (interface, &rule))?;
                }
            }
            self.make_room(&mut batch)?;
        }
        for gate in gates {
            let rules = self.reader.rules(family, self.name, Some(&gate.chain()))?;
            self.delete_rules(&mut batch, &rules, |label| labels.contains(label))?;
        }
        self.commit(batch)
    }

    /// Deletes every set whose name is `doomed`, and every rule and flow whose comment is. Where that
    /// leaves nobody, the table goes.
    pub fn evict(&mut self, family: Family, doomed: impl Fn(&str) -> bool) -> Result<()> {
        let mut sets = self.reader.sets(family, self.name)?;
        sets.retain(|set| ruleset::tenant_of(set).is_some());
        let (sets, others): (Vec<_>, Vec<_>) = sets.into_iter().partition(|set| doomed(set));
        let mut batch = self.batch(family);
        if sets.is_empty() {
            return Ok(());
        } else if others.is_empty() {
            batch.delete_table();
            return self.commit(batch);
        }
        let flows = [false, true].map(ruleset::flows).into_iter();
        for set in flows.chain(datagrams::SHARED.map(|set| set.name)) {
            while self.evict_flows(family, set, &doomed)? {}
        }
        let rules = self.reader.rules(family, self.name, None)?;
        self.delete_rules(&mut batch, &rules, &doomed)?;
        // Last, so that an eviction that is cut short is taken up again.
        sets.iter().for_each(|set| batch.delete_set(set));
        self.commit(batch)
    }

    /// Says whether it found any. A listing may have gaps, so there may then be more.
    fn evict_flows(
        &mut self,
        family: Family,
        set: &str,
        doomed: impl Fn(&str) -> bool,
    ) -> Result<bool> {
        let flows = self.reader.elements(family, self.name, set)?.into_iter();
        let flows: BTreeSet<_> = flows.filter(|flow| doomed(&flow.comment)).collect();
        let mut batch = self.batch(family);
        for flow in &flows {
            batch.delete_element(set, &flow.key);
            self.make_room(&mut batch)?;
        }
        self.commit(batch).map(|()| !flows.is_empty())
    }

    /// `rules` are whole chains. A gate goes with its last rule.
    fn delete_rules(
        &self,
        batch: &mut Batch<'a>,
        rules: &[ListedRule],
        doomed: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let mut gates = BTreeMap::<Gate, Vec<&ListedRule>>::new();
        for rule in rules {
            if let Some(gate) = Gate::of_chain(&rule.chain) {
                gates.entry(gate).or_default().push(rule);
            } else if rule.chain == datagrams::GROUPS && doomed(&rule.comment) {
                batch.delete_rule(rule);
            }
        }
        for (gate, rules) in gates {
            if rules.iter().all(|rule| doomed(&rule.comment)) {
                gate.delete(batch);
            } else {
                for rule in rules.into_iter().filter(|rule| doomed(&rule.comment)) {
                    batch.delete_rule(rule);
                    self.make_room(batch)?;
                }
            }
            self.make_room(batch)?;
        }
        Ok(())
    }

    /// Who has the flow in the table that `asker` uses.
    fn holder_of(&mut self, asker: Holder<'_>, flow: &Flow) -> Result<Option<String>> {
        let (set, key) = (ruleset::flows(flow.local.is_ipv6()), asker.flow_key(flow));
        let element = (self.reader).element(asker.action.family(), self.name, set, &key)?;
        Ok(element.map(|element| element.comment))
    }
}

fn delete_flow(batch: &mut Batch<'_>, holder: Holder<'_>, flow: &Flow) {
    batch.delete_element(ruleset::flows(flow.local.is_ipv6()), &holder.flow_key(flow));
}
