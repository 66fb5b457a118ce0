//! The steering of a diverted ring, whose rules the keeper puts in the firewall.

use std::collections::HashSet;
use std::io;

use warmwire_host::keeper::Outlet;
use warmwire_host::settings::Profile;
use warmwire_ring::{Backend, DatagramRule, Diversion, Rule, SteerError, Steering};
use warmwire_stack::Flow;

use super::Host;
use crate::sys::settings::settings;

impl Host {
    /// How a new `packet` ring gets its frames, unless it is to bind to the interface.
    pub fn diversion(&'static self, interface: u32) -> Option<Diversion> {
        if settings().profile == Profile::Latency {
            return None;
        }
        let outlet = (self.keeper.open_outlet(interface))
            .inspect_err(|error| tracing::debug!("cannot divert frames to a ring: {error}"))
            .ok()??;
        tracing::info!(
            "other processes are bound to the interface; the firewall will divert our frames"
        );
        Some(Diversion {
            ether_type: outlet.ether_type(),
            steering: Box::new(Diverter {
                host: self,
                outlet,
                excluded: HashSet::new(),
            }),
        })
    }
}

struct Diverter {
    host: &'static Host,
    outlet: Outlet,
    /// The keeper counts exclusions, and a ring does not.
    excluded: HashSet<Flow>,
}

impl Steering for Diverter {
    fn add(&mut self, rules: &[Rule]) -> Result<(), SteerError> {
        (self.host.keeper.divert(self.outlet, rules)).map_err(refused)
    }

    fn add_datagrams(&mut self, rules: &[DatagramRule]) -> Result<(), SteerError> {
        let Host { keeper, proofs, .. } = self.host;
        (proofs.show(|sockets| keeper.divert_datagrams(self.outlet, sockets, rules)))
            .map_err(refused)
    }

    fn remove_datagrams(&mut self, rules: &[DatagramRule]) {
        // If they stay, they end with the outlet.
        let _ = self.host.keeper.undivert_datagrams(self.outlet, rules);
    }

    fn remove(&mut self, rules: &[Rule]) {
        // If they stay, their frames are passed on to the kernel.
        let _ = self.host.keeper.undivert(self.outlet, rules);
    }

    fn exclude(&mut self, rules: &[Rule]) -> bool {
        let new: HashSet<Flow> = flows(rules)
            .filter(|it| !self.excluded.contains(it))
            .collect();
        let new = Vec::from_iter(new);
        let is_done = self.host.keeper.exclude(self.outlet, &new).is_ok();
        if is_done {
            self.excluded.extend(new);
        }
        is_done
    }

    fn include(&mut self, rules: &[Rule]) {
        let known: Vec<Flow> = flows(rules).filter(|it| self.excluded.remove(it)).collect();
        if !known.is_empty() && self.host.keeper.include(self.outlet, &known).is_err() {
            self.excluded.extend(known);
        }
    }

    fn diverts(&self) -> bool {
        true
    }
}

impl Drop for Diverter {
    fn drop(&mut self) {
        self.host.keeper.close_outlet(self.outlet);
    }
}

fn refused(source: io::Error) -> SteerError {
    SteerError::Refused {
        backend: Backend::Packet,
        cure: match source.kind() {
            io::ErrorKind::AddrInUse => "let only one preloaded process receive on that port",
            _ => "see that the process's warmwire-keeper runs",
        },
        source,
    }
}

fn flows(rules: &[Rule]) -> impl Iterator<Item = Flow> {
    rules.iter().filter_map(|rule| match *rule {
        Rule::Flow { local, remote } => Some(Flow { local, remote }),
        Rule::Ports { .. } => None,
    })
}
