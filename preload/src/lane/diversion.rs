//! The steering of a diverted ring, whose rules the keeper puts in the firewall.

use std::collections::HashSet;

use warmwire_host::keeper::{Outlet, Session};
use warmwire_host::settings::Profile;
use warmwire_ring::{Backend, Diversion, Rule, SteerError, Steering};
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
                keeper: &self.keeper,
                outlet,
                excluded: HashSet::new(),
            }),
        })
    }
}

struct Diverter {
    keeper: &'static Session,
    outlet: Outlet,
    /// The keeper counts exclusions, and a ring does not.
    excluded: HashSet<Flow>,
}

impl Steering for Diverter {
    fn add(&mut self, rules: &[Rule]) -> Result<(), SteerError> {
        (self.keeper.divert(self.outlet, rules)).map_err(|source| SteerError::Refused {
            backend: Backend::Packet,
            source,
            cure: "see that the process's warmwire-keeper runs",
        })
    }

    fn remove(&mut self, rules: &[Rule]) {
        // If they stay, their frames are passed on to the kernel.
        let _ = self.keeper.undivert(self.outlet, rules);
    }

    fn exclude(&mut self, rules: &[Rule]) -> bool {
        let new: HashSet<Flow> = flows(rules)
            .filter(|it| !self.excluded.contains(it))
            .collect();
        let new = Vec::from_iter(new);
        let is_done = self.keeper.exclude(self.outlet, &new).is_ok();
        if is_done {
            self.excluded.extend(new);
        }
        is_done
    }

    fn include(&mut self, rules: &[Rule]) {
        let known: Vec<Flow> = flows(rules).filter(|it| self.excluded.remove(it)).collect();
        if !known.is_empty() && self.keeper.include(self.outlet, &known).is_err() {
            self.excluded.extend(known);
        }
    }

    fn diverts(&self) -> bool {
        true
    }
}

impl Drop for Diverter {
    fn drop(&mut self) {
        self.keeper.close_outlet(self.outlet);
    }
}

fn flows(rules: &[Rule]) -> impl Iterator<Item = Flow> {
    rules.iter().filter_map(|rule| match *rule {
        Rule::Flow { local, remote } => Some(Flow { local, remote }),
        Rule::Ports { .. } => None,
    })
}
