//! Keeping offloaded packets from the kernel, whose TCP would answer them with resets and whose UDP
//! would deliver them again; and diverting them to the rings that have no socket on their interface.
//!
//! Every packet passes each table that has a hook, so the sessions of a network namespace all share
//! one ([`tenancy`]), laid out so that their number costs a packet nothing ([`ruleset`]).

mod batch;
mod datagrams;
mod expression;
mod item;
mod objects;
mod ruleset;
mod table;
mod tenancy;

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use warmwire_ring::Diversion;
use warmwire_ring::ioctl::{self, Question};
use warmwire_stack::Flow;

use super::protocol::Refusal;
use batch::{Batch, Family};
pub use item::{Action, Item, Outlet};
use objects::Reader;
use ruleset::Holder;
use table::Locked;
pub use tenancy::{Duties, join};

const MAX_ITEMS: usize = 1 << 20;
/// Each is a rule at least, and the kernel checks all of a table's rules whenever one is added.
const MAX_PORT_ITEMS: usize = 1 << 13;
/// The sessions that may bind packet sockets to one interface. Each such socket sees every frame, and
/// gets its own sooner than a diverted one does.
const MOST_TAPS: usize = 2;

/// How a session's rules are known.
#[derive(Clone, Serialize, Deserialize)]
pub struct Names {
    table: String,
    tenant: String,
}

/// A session's part of the shared tables.
pub struct Silencer<Socket> {
    /// Owns the table by which others see that the session lives.
    marker: Socket,
    /// Owns the shared tables.
    socket: Socket,
    names: Names,
    /// A process opens its own only if it must do without the keeper.
    reader: Option<Reader>,
    counts: HashMap<(Action, Item), u64>,
    port_items: usize,
    outlets: Vec<Outlet>,
    /// The interfaces on which the hooks are known to suffice, and whether they do for UDP too.
    hooked: HashMap<u32, bool>,
}

impl<Socket: AsFd> Silencer<Socket> {
    pub fn new([marker, socket]: [Socket; 2], names: Names) -> Self {
        Silencer {
            marker,
            socket,
            names,
            reader: None,
            counts: HashMap::new(),
            port_items: 0,
            outlets: Vec::new(),
            hooked: HashMap::new(),
        }
    }

    /// What [`new`](Self::new) needs to make a copy.
    pub fn parts(&self) -> ([BorrowedFd<'_>; 2], &Names) {
        ([self.marker.as_fd(), self.socket.as_fd()], &self.names)
    }

    /// Adds all or none. They are in force on return.
    pub fn add(&mut self, action: Action, items: &[Item]) -> std::result::Result<(), Refusal> {
        let is_known = match action {
            Action::Silence => true,
            Action::Divert(outlet) => self.outlets.contains(&outlet),
        };
        if !is_known || !items.iter().all(|it| it.is_valid() && it.suits(action)) {
            return Err(Refusal::Malformed);
        }
        let mut seen = HashSet::new();
        let is_new =
            |item: &&Item| !self.counts.contains_key(&(action, **item)) && seen.insert(**item);
        let new: Vec<Item> = items.iter().filter(is_new).copied().collect();
        if self.counts.len() + new.len() > MAX_ITEMS
            || self.port_items + new.iter().filter(|it| is_ports(it)).count() > MAX_PORT_ITEMS
        {
            return Err(Refusal::TooMany);
        }
        if !new.is_empty() {
            self.change(action, |table, holder| {
                (table.insert(holder, &new)).inspect_err(|_| _ = table.delete(holder, &new))
            })?;
        }
        self.note_added(action, items);
        Ok(())
    }

    pub fn remove(&mut self, action: Action, items: &[Item]) -> std::result::Result<(), Refusal> {
        let mut removals = HashMap::<Item, u64>::new();
        for item in items {
            *removals.entry(*item).or_default() += 1;
        }
        removals.retain(|item, times| {
            self.counts
                .get(&(action, *item))
                .is_some_and(|count| count <= times)
        });
        if !removals.is_empty() {
            let unused: Vec<Item> = removals.into_keys().collect();
            self.change(action, |table, holder| table.delete(holder, &unused))?;
        }
        self.note_removed(action, items);
        Ok(())
    }

    /// Counts items that are in the table already.
    pub fn note_added(&mut self, action: Action, items: &[Item]) {
        for item in items {
            let count = self.counts.entry((action, *item)).or_default();
            self.port_items += usize::from(*count == 0 && is_ports(item));
            *count += 1;
        }
    }

    /// Counts items that have left the table already.
    pub fn note_removed(&mut self, action: Action, items: &[Item]) {
        for item in items {
            match self.counts.get_mut(&(action, *item)) {
                Some(count @ 2..) => *count -= 1,
                Some(_) => {
                    self.counts.remove(&(action, *item));
                    self.port_items -= usize::from(is_ports(item));
                }
                None => {}
            }
        }
    }

    /// Sees to it that silencing on this interface comes after its packet sockets.
    pub fn prepare(&mut self, interface: u32, items: &[Item]) -> Result<()> {
        let has_udp = items.iter().any(|it| matches!(it, Item::Datagrams { .. }));
        if (self.hooked.get(&interface)).is_some_and(|&for_udp| for_udp || !has_udp) {
            return Ok(());
        }
        let Ok(device) = ioctl::name_of(&self.marker, interface) else {
            return Ok(());
        };
        let driver = ioctl::ethtool(&self.marker, &device, Question::DriverInfo);
        if driver.as_ref().is_ok_and(|it| it.text(1) == b"bridge") {
            let table = self.lock()?;
            let mut batch = table.batch(Family::Inet);
            let mut has = |chain| table.reader.has_chain(Family::Inet, table.name, chain);
            if !has(ruleset::LATE)? {
                ruleset::add_late_hook(&mut batch);
            }
            let ingress = ruleset::ingress_chain(interface, &device);
            if has_udp && !has(&ingress)? {
                datagrams::add_bridge_hook(&mut batch, &ingress, &device);
            }
            table.commit(batch)?;
        }
        self.hooked.extend(driver.map(|_| (interface, has_udp)));
        Ok(())
    }

    /// Gives a new ring an outlet, unless the session is one of the few that bind to the interface.
    pub fn open_outlet(&mut self, interface: u32) -> Result<Option<Outlet>> {
        let device = ioctl::name_of(&self.marker, interface)?;
        let can_divert = ioctl::is_up(&self.marker, Diversion::LOOPBACK);
        let outlet = self.change(Action::Silence, |table, holder| {
            let sets = table.reader.sets(Family::Inet, table.name)?;
            let noted = |note: &str| Vec::from_iter(sets.iter().filter(|set| set.ends_with(note)));
            let (tap, mut is_refused) =
                (ruleset::tap(interface), !noted(ruleset::REFUSED).is_empty());
            let taps = noted(&tap);
            if (taps.iter()).any(|set| ruleset::tenant_of(set) == Some(holder.tenant)) {
                return Ok(None);
            } else if taps.len() >= MOST_TAPS && can_divert && !is_refused {
                match add_outlet(table, holder.tenant, interface, &device) {
                    // Recent kernels let no rule rewrite a header in a user namespace. Each refusal
                    // waits for RCU, so later sessions are told not to try.
                    Err(Errno::PERM | Errno::NOENT | Errno::OPNOTSUPP) => is_refused = true,
                    outcome => return outcome.map(Some),
                }
            }
            let mut batch = table.batch(Family::Inet);
            holder.add_note(&mut batch, &tap);
            if is_refused {
                holder.add_note(&mut batch, ruleset::REFUSED);
            }
            table.commit(batch).map(|()| None)
        })?;
        self.outlets.extend(outlet);
        Ok(outlet)
    }

    /// Notes an outlet that is in the table already.
    pub fn note_outlet(&mut self, outlet: Outlet) {
        self.outlets.push(outlet);
    }

    /// Deletes an outlet with all of its items.
    pub fn close_outlet(&mut self, outlet: Outlet) -> Result<()> {
        self.change(Action::Divert(outlet), |table, holder| {
            let prefix = holder.to_string();
            table.evict(Family::Netdev, |name| name.starts_with(&prefix))
        })?;
        self.note_closed(outlet);
        Ok(())
    }

    /// Forgets an outlet that has left the table already.
    pub fn note_closed(&mut self, outlet: Outlet) {
        self.outlets.retain(|&other| other != outlet);
        (self.counts).retain(|(action, _), _| *action != Action::Divert(outlet));
        self.port_items = self
            .counts
            .keys()
            .filter(|(_, item)| is_ports(item))
            .count();
    }

    /// Those of `flows` that some session of the host silences one by one, and so carries.
    pub fn carried(&mut self, flows: &[Flow]) -> Result<Vec<Flow>> {
        let reader = open_reader(&mut self.reader)?;
        let mut tables = reader.tables()?;
        tables.retain(|table| table.name.starts_with(tenancy::SHARED_PREFIX));
        let mut carried = Vec::new();
        for flow in flows {
            let (set, key) = (ruleset::flows(flow.local.is_ipv6()), ruleset::key(flow));
            for table in &tables {
                if reader
                    .element(Family::Inet, &table.name, set, &key)?
                    .is_some()
                {
                    carried.push(*flow);
                    break;
                }
            }
        }
        Ok(carried)
    }

    /// Deletes what dead sessions have left, and gives the number of living ones.
    pub fn evict_the_dead(&mut self) -> Result<usize> {
        let reader = open_reader(&mut self.reader)?;
        let (mut living, mut dead) = (0, Vec::new());
        for tenant in tenancy::tenants(reader, &self.names.table)? {
            match tenancy::is_alive(reader, &tenant)? {
                true => living += 1,
                false => dead.push(tenant),
            }
        }
        if !dead.is_empty() {
            self.evict(&dead)?;
        }
        Ok(living)
    }

    /// Ends the tenancy. Closing the sockets would too, but later, and waits for RCU while it holds
    /// the lock that every change to nftables needs.
    pub fn clear(&mut self) {
        let tenant = self.names.tenant.clone();
        let marker = tenancy::marker_name(&tenant);
        // If this fails, the other tenants do it once the marker has gone.
        let _ = self.evict(&[tenant]);
        let mut batch = Batch::new(Family::Inet, &marker);
        batch.delete_table();
        let _ = batch.commit(&self.marker);
    }

    fn evict(&mut self, tenants: &[String]) -> Result<()> {
        let mut table = self.lock()?;
        let is_theirs = |name: &str| {
            ruleset::tenant_of(name).is_some_and(|it| tenants.iter().any(|tenant| tenant == it))
        };
        // The `inet` table is the list of tenants, so they leave it last.
        table.evict(Family::Netdev, is_theirs)?;
        table.evict(Family::Inet, is_theirs)
    }

    fn lock(&mut self) -> Result<Locked<'_>> {
        let reader = open_reader(&mut self.reader)?;
        Locked::take(self.socket.as_fd(), &self.names.table, reader)
    }

    fn change<T>(
        &mut self,
        action: Action,
        change: impl FnOnce(&mut Locked<'_>, Holder<'_>) -> Result<T>,
    ) -> Result<T> {
        let (reader, Names { table, tenant }) = (open_reader(&mut self.reader)?, &self.names);
        let mut table = Locked::take(self.socket.as_fd(), table, reader)?;
        change(&mut table, Holder { tenant, action })
    }
}

fn add_outlet(
    table: &mut Locked<'_>,
    tenant: &str,
    interface: u32,
    device: &[u8],
) -> Result<Outlet> {
    let (family, name) = (Family::Netdev, table.name);
    let mut batch = table.batch(family);
    let sets = table.reader.sets(family, name)?;
    if sets.is_empty() {
        batch.add_table(&[]);
        ruleset::add_common(&mut batch);
    }
    if !(table.reader).has_chain(family, name, &ruleset::ingress_chain(interface, device))? {
        ruleset::add_ingress_hook(&mut batch, interface, device);
    }
    let taken: HashSet<u16> = sets
        .iter()
        .filter_map(|set| ruleset::ether_type_of(set))
        .collect();
    let free = tenancy::ether_types(name).find(|it| !taken.contains(it));
    let outlet = Outlet {
        interface,
        ether_type: free.ok_or(Errno::NOSPC)?,
    };
    Holder {
        tenant,
        action: Action::Divert(outlet),
    }
    .enrol(&mut batch);
    table.commit(batch).map(|()| outlet)
}

fn open_reader(reader: &mut Option<Reader>) -> Result<&mut Reader> {
    match reader {
        Some(reader) => Ok(reader),
        none => Ok(none.insert(Reader::open()?)),
    }
}

fn is_ports(item: &Item) -> bool {
    matches!(item, Item::Ports { .. })
}
