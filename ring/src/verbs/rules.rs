//! A ring's rules in the device, with a rule for each port where the device refuses masks.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;

use super::fork::Owner;
use super::handle::Handle;
use super::queues::Queues;
use super::vlan::Tag;
use super::{abi, command, flow};
use crate::delegation::Station;
use crate::error::ANOTHER_BACKEND;
use crate::steering::{Pattern, Table, Transport};
use crate::{Backend, DatagramRule, DeviceRule, Interface, PortSlice, RuleInstaller, SteerError};

/// A pattern may become two to this power of rules, which take about a second to install.
const MOST_EXPANDED_BITS: u32 = 12;

/// Shared with the ring, which locks it only to replace its queues or its MAC address.
#[derive(Clone)]
pub struct Rules {
    flows: Arc<Mutex<Flows>>,
    owner: Owner,
}

struct Flows {
    /// With the number of patterns that need each: expansions can overlap.
    attached: BTreeMap<Pattern, (Attached, usize)>,
    expanded: BTreeSet<Pattern>,
    masks_refused: bool,
    /// They match nothing. See [`Flows::hold_tables`].
    idle: Vec<Attached>,
    target: Target,
}

/// Where rules lead, and how they are made.
struct Target {
    queues: Arc<Queues>,
    interface: u32,
    station: Station,
    installer: Option<RuleInstaller>,
    datagram_installer: Option<RuleInstaller<DatagramRule>>,
}

/// One rule in the device.
struct Attached {
    flow: Option<Flow>,
    queues: Arc<Queues>,
}

enum Flow {
    Own(Handle<abi::Flow>),
    /// Made by the installer, and so unknown to libibverbs: the kernel's handle.
    Delegated(u32),
}

impl Target {
    fn attach(&self, pattern: &Pattern) -> Result<Attached, Errno> {
        // SAFETY: the result keeps the queues for longer.
        let flow = match unsafe { flow::attach(&self.queues, self.station, pattern) } {
            Err(denied @ (Errno::PERM | Errno::ACCESS)) => {
                Flow::Delegated(self.delegate(pattern).ok_or(denied)??)
            }
            outcome => Flow::Own(outcome?),
        };
        Ok(Attached {
            flow: Some(flow),
            queues: Arc::clone(&self.queues),
        })
    }

    /// `None` if there is no installer, or it could not put the question to the device.
    fn delegate(&self, pattern: &Pattern) -> Option<Result<u32, Errno>> {
        match pattern.transport {
            Transport::Tcp => self.ask(self.installer.as_ref()?, pattern.into()),
            Transport::Udp => self.ask(self.datagram_installer.as_ref()?, pattern.into()),
        }
    }

    fn ask<R>(&self, installer: &RuleInstaller<R>, rule: R) -> Option<Result<u32, Errno>> {
        let domain = &self.queues.domain;
        let rule = DeviceRule {
            interface: self.interface,
            rule,
            station: self.station,
            port: domain.port,
            pair: self.queues.handle(),
        };
        let error = match installer(domain.device.commands(), &rule) {
            Ok(handle) => return Some(Ok(handle)),
            Err(error) => error,
        };
        tracing::debug!("a rule could not be delegated: {error}");
        Errno::from_io_error(&error).map(Err)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let device = &self.queues.domain.device;
        match self.flow.take() {
            // If this fails, closing the device frees it.
            Some(Flow::Delegated(handle)) if device.owner.is_this_process() => {
                let _ = command::destroy_flow(device.commands(), handle);
            }
            Some(Flow::Own(flow)) => drop(flow),
            _ => {}
        }
    }
}

impl Rules {
    pub fn new(queues: Arc<Queues>, interface: &Interface, tag: Option<Tag>) -> Self {
        let owner = queues.domain.device.owner.clone();
        let mut flows = Flows {
            attached: BTreeMap::new(),
            expanded: BTreeSet::new(),
            masks_refused: false,
            idle: Vec::new(),
            target: Target {
                queues,
                interface: interface.index,
                station: Station {
                    mac: interface.mac,
                    vlan: tag.map(Tag::id),
                },
                installer: None,
                datagram_installer: None,
            },
        };
        flows.hold_tables();
        Self {
            flows: Arc::new(Mutex::new(flows)),
            owner,
        }
    }

    /// Each new rule precedes the end of the old one, or the kernel would reset connections.
    pub fn move_to(&self, queues: &Arc<Queues>) -> Result<(), Errno> {
        let flows = &mut *self.lock()?;
        flows.target.queues = Arc::clone(queues);
        for (pattern, (attached, _)) in &mut flows.attached {
            *attached = flows.target.attach(pattern)?;
        }
        flows.hold_tables();
        Ok(())
    }

    /// Makes the rules anew for another MAC address. Those for groups do not name it.
    pub fn set_mac(&self, mac: [u8; 6]) -> Result<(), Errno> {
        let flows = &mut *self.lock()?;
        flows.target.station.mac = mac;
        let unicast = flows.attached.iter_mut().filter(|(it, _)| !it.is_group());
        for (pattern, (attached, _)) in unicast {
            *attached = flows.target.attach(pattern)?;
        }
        Ok(())
    }

    fn lock(&self) -> Result<MutexGuard<'_, Flows>, Errno> {
        if !self.owner.is_this_process() {
            return Err(Errno::CHILD);
        }
        Ok(self.flows.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Table for Rules {
    fn install(&mut self, patterns: &[Pattern]) -> Result<(), SteerError> {
        let mut flows = self.lock().map_err(|errno| explain(errno, 0))?;
        flows
            .all_or_none(patterns, Flows::add, Flows::remove)
            .map_err(|errno| explain(errno, flows.attached.len()))
    }

    fn uninstall(&mut self, patterns: &[Pattern]) {
        if let Ok(mut flows) = self.lock() {
            patterns.iter().for_each(|pattern| flows.remove(pattern));
        }
    }

    fn delegate_to(&mut self, installer: RuleInstaller) -> bool {
        self.lock().is_ok_and(|mut flows| {
            let is_of_use = command::are_taken(flows.target.queues.domain.device.commands());
            flows.target.installer = is_of_use.then_some(installer);
            is_of_use
        })
    }

    fn delegate_datagrams_to(&mut self, installer: RuleInstaller<DatagramRule>) -> bool {
        self.lock().is_ok_and(|mut flows| {
            let is_of_use = command::are_taken(flows.target.queues.domain.device.commands());
            flows.target.datagram_installer = is_of_use.then_some(installer);
            is_of_use
        })
    }
}

impl Flows {
    /// mlx5 makes a flow table for each priority's first rule, and destroys it with the last. An idle
    /// rule at each priority has that paid once, as the ring opens. Without them it only costs more.
    fn hold_tables(&mut self) {
        let target = &self.target;
        if target.queues.domain.device.mlx5.is_some() {
            // Equal rules would share one entry, which has room for only so many pairs.
            let patterns = flow::idle_patterns(target.queues.number() as u16);
            self.idle = patterns.iter().flat_map(|it| target.attach(it)).collect();
        }
    }

    fn add(&mut self, pattern: &Pattern) -> Result<(), Errno> {
        let bits = free_bits(pattern.local_port) + free_bits(pattern.remote_port);
        if bits == 0 {
            return self.attach(pattern);
        }
        if !self.masks_refused {
            match self.attach(pattern) {
                Err(Errno::INVAL | Errno::OPNOTSUPP) => {}
                outcome => return outcome,
            }
        }
        if bits > MOST_EXPANDED_BITS {
            return Err(Errno::TOOBIG);
        }
        self.all_or_none(&expand(pattern), Self::attach, Self::detach)?;
        self.expanded.insert(*pattern);
        self.masks_refused = true;
        Ok(())
    }

    fn remove(&mut self, pattern: &Pattern) {
        if self.expanded.remove(pattern) {
            expand(pattern).iter().for_each(|exact| self.detach(exact));
        } else {
            self.detach(pattern);
        }
    }

    fn attach(&mut self, pattern: &Pattern) -> Result<(), Errno> {
        match self.attached.entry(*pattern) {
            Entry::Occupied(entry) => entry.into_mut().1 += 1,
            Entry::Vacant(entry) => {
                entry.insert((self.target.attach(pattern)?, 1));
            }
        }
        Ok(())
    }

    fn detach(&mut self, pattern: &Pattern) {
        if let Entry::Occupied(mut entry) = self.attached.entry(*pattern) {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                entry.remove();
            }
        }
    }

    fn all_or_none(
        &mut self,
        patterns: &[Pattern],
        apply: fn(&mut Self, &Pattern) -> Result<(), Errno>,
        undo: fn(&mut Self, &Pattern),
    ) -> Result<(), Errno> {
        for (done, pattern) in patterns.iter().enumerate() {
            apply(self, pattern).inspect_err(|_| {
                patterns[..done]
                    .iter()
                    .for_each(|pattern| undo(self, pattern))
            })?;
        }
        Ok(())
    }
}

/// The bits that a partial mask leaves open. Every device takes an empty mask.
fn free_bits(slice: PortSlice) -> u32 {
    slice.mask.count_zeros() % u16::BITS
}

/// The same frames, with no partial mask.
fn expand(pattern: &Pattern) -> Vec<Pattern> {
    let exact = |slice: PortSlice| match free_bits(slice) {
        0 => vec![slice],
        _ => (slice.value..=slice.value | !slice.mask)
            .filter(|&port| slice.contains(port))
            .map(PortSlice::single)
            .collect(),
    };
    let remote_ports = exact(pattern.remote_port);
    exact(pattern.local_port)
        .into_iter()
        .flat_map(|local_port| {
            remote_ports.iter().map(move |&remote_port| Pattern {
                local_port,
                remote_port,
                ..*pattern
            })
        })
        .collect()
}

fn explain(errno: Errno, held: usize) -> SteerError {
    let backend = Backend::Verbs;
    let cure = match errno {
        Errno::NOMEM | Errno::NOSPC => return SteerError::Full { backend, held },
        Errno::PERM | Errno::ACCESS => "run as root or with CAP_NET_RAW",
        Errno::TOOBIG => "the device takes no port masks, so use fewer ports or another backend",
        Errno::CHILD => "a forked child must open its own ring",
        _ => ANOTHER_BACKEND,
    };
    SteerError::Refused {
        backend,
        source: errno.into(),
        cure,
    }
}
