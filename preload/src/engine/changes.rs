//! Following the host's network: any thread reads the changes, and the service thread acts on them.

use std::fmt::Display;

use warmwire_ring::{Backend, RingFailure};

use super::Engine;
use crate::descriptors::Reason;
use crate::lane::Lane;
use crate::transport::Event;

impl Engine {
    /// Brings the lanes in line with the host's changes.
    pub(super) fn follow_network(&'static self, has_links_changed: bool) {
        let mut changes = self.host.take_changes();
        changes.links |= has_links_changed;
        if changes.links {
            self.review_links();
        }
        if changes.firewall {
            // Its successor gets other ports, so the kernel receives the frames itself.
            let stealing = self.lanes().filter(|lane| lane.must_yield_to_firewall());
            stealing.for_each(|lane| self.remove_lane(lane, Reason::Firewall));
        }
        if (changes.links || changes.addresses || changes.firewall) && self.host.is_open() {
            for obstacle in self.open_new_interfaces() {
                tracing::warn!("an interface stays on the kernel: {obstacle}");
            }
        }
        self.process.tell(Event::Network(changes));
    }

    fn review_links(&self) {
        let links: Vec<_> = self.host.network.lock().links().cloned().collect();
        // An interface gets another chance once it has changed.
        let is_unchanged = |old: &_| links.iter().any(|link| link.interface == *old);
        self.refused.lock().retain(is_unchanged);
        for lane in self.lanes() {
            let index = lane.interface.index;
            let underlay = self.host.network.lock().underlay(index);
            let link = links.iter().find(|link| link.interface.index == index);
            let Some((link, underlay)) = link.zip(underlay) else {
                self.abandon(lane, &RingFailure::InterfaceGone);
                continue;
            };
            if let Some(why) = &link.unsuitable {
                self.abandon(lane, why);
            } else if !lane.follow_link(link.interface.mac, &underlay) {
                self.remove_lane(lane, Reason::Rerouted);
            }
        }
    }

    pub(super) fn on_ring_failure(&'static self, lane: &Lane, failure: &RingFailure) {
        self.abandon(lane, failure);
        self.host.refresh_network();
        let (network, index) = (self.host.network.lock(), lane.interface.index);
        let link = network.link(index).cloned();
        let is_bonded = (network.underlay(index)).is_some_and(|it| it.bond().is_some());
        drop(network);
        let deserves_new_ring = match link {
            // It has left the namespace and come back.
            Some(_) if *failure == RingFailure::InterfaceGone => true,
            // A bond outlives a member's device. A card also renews its devices to aggregate its ports.
            Some(_) if is_bonded && lane.capabilities.backend == Backend::Verbs => true,
            Some(link) => {
                self.refused.lock().push(link.interface);
                false
            }
            None => false,
        };
        self.follow_network(deserves_new_ring);
    }

    pub(super) fn on_keeper_death(&self) {
        if !self.host.set_open(false) {
            return;
        }
        if !self.host.can_hand_off() {
            // No rule can be removed either, so only the lanes can still serve the listeners.
            return tracing::warn!(
                "the keeper died; new sockets stay on the kernel, and open connections can no longer be handed to it"
            );
        }
        tracing::warn!("the keeper died; connections go to the kernel");
        (self.lanes()).for_each(|lane| self.remove_lane(lane, Reason::KeeperDied));
        self.host.keeper.leave();
    }

    fn abandon(&self, lane: &Lane, cause: &dyn Display) {
        tracing::warn!("{} is no longer offloaded: {cause}", lane.interface.name);
        self.remove_lane(lane, Reason::RingFailed);
    }

    /// Hands off everything on a lane, and removes its rules.
    pub(super) fn close_lane(&self, lane: &Lane, reason: Reason) {
        lane.close();
        self.process.tell(Event::LaneClosed(lane, reason));
    }

    /// Closes a lane and frees its ring, and with that the interface's queues for a successor.
    pub(super) fn remove_lane(&self, lane: &Lane, reason: Reason) {
        self.close_lane(lane, reason);
        lane.drop_ring();
        self.process.tell(Event::RingDropped(lane));
    }
}
