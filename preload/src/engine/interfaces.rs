//! Chooses interfaces, and opens lanes on them.

use rustix::thread::CapabilitySet;
use warmwire_host::network::Link;
use warmwire_ring::{Backend, Interface, Opened, RingConfig};

use super::Engine;
use super::warm::{Obstacle, during};
use crate::descriptors::Reason;
use crate::lane::{Lane, Topic};
use crate::sys::settings::settings;
use crate::sys::{self, kernel};

impl Engine {
    /// Opens lanes on the interfaces that have none. Gives what stood in the way.
    pub(super) fn open_new_interfaces(&'static self) -> Vec<Obstacle> {
        if self.waits_for_firewall() {
            return Vec::new();
        }
        let is_new = |new: &Interface| {
            !self.refused.lock().contains(new)
                && self.lanes().all(|lane| lane.interface.index != new.index)
        };
        let network = self.host.network.lock();
        let links = (network.links()).filter(|link| is_chosen(link) && is_new(&link.interface));
        let interfaces: Vec<Interface> = links.map(|link| link.interface.clone()).collect();
        drop(network);
        let mut obstacles = Vec::new();
        for interface in interfaces {
            if let Err(obstacle) = self.open_lane(&interface, self.is_child) {
                self.refused.lock().push(interface);
                obstacles.push(obstacle);
            } else if let Err(obstacle) =
                (1..settings().lanes).try_for_each(|_| self.open_lane(&interface, true))
            {
                tracing::warn!("fewer lanes than WARMWIRE_LANES asks for: {obstacle}");
            }
        }
        obstacles
    }

    /// Attaching an XDP program may restart the link, which is not worth it while the firewall keeps
    /// every socket on the kernel.
    pub(super) fn waits_for_firewall(&self) -> bool {
        settings().backend == Some(Backend::Xdp)
            && self.host.is_filtered(false)
            && self.host.is_filtered(true)
    }

    /// A verbs device gives no more rules to a process that has dropped its privileges, as servers
    /// may before they listen. Such a lane, if still unused, makes way for one on `packet`.
    pub fn before_listen(&'static self) {
        let is_powerless = |lane: &&Lane| {
            lane.capabilities.backend == Backend::Verbs
                && !may_open_rings()
                && !(self.process).any_usage(lane, |it| it.has_listeners || it.has_connections)
        };
        for lane in self.lanes().filter(is_powerless).collect::<Vec<_>>() {
            match self.open_lane(&lane.interface, true) {
                Ok(()) => self.close_lane(lane, Reason::Steering),
                Err(obstacle) => tracing::info!("cannot replace a verbs lane: {obstacle}"),
            }
        }
    }

    fn open_lane(&'static self, interface: &Interface, may_be_taken: bool) -> Result<(), Obstacle> {
        let (_alone, sources) = (self.opening.lock(), &self.process.sources);
        if sources.is_full() {
            return Err(Obstacle::TooManyLanes);
        }
        let (name, began) = (&interface.name, sys::now());
        let opened = self.open_ring(interface, may_be_taken)?;
        self.statistics
            .note_step(format_args!("{name} ring"), began);
        let began = sys::now();
        let (backend, descriptors) = (
            opened.ring.capabilities().backend,
            opened.ring.descriptors(),
        );
        (opened.passed_over.iter()).for_each(|why| tracing::info!("passed over the {why}"));
        if backend == Backend::Packet {
            let sockets = descriptors.frames.iter();
            sockets.for_each(|&fd| self.host.keeper.outlive(kernel::borrow(fd)));
        }
        let lane = sources.add(|index| Lane::new(self.host, index, interface.clone(), opened));
        let lane = lane.ok_or(Obstacle::TooManyLanes)?;
        let _ = self.lanes[self.all_lanes().count()].set(lane);
        let mut transports = self.process.transports.iter();
        if let Err(error) = transports.try_for_each(|transport| transport.attach(lane)) {
            self.remove_lane(lane, Reason::Steering);
            return Err(Obstacle::Rules(name.clone(), error));
        }
        (descriptors.faults.into_iter())
            .for_each(|fd| self.host.service.watch(fd, Topic::RingFault));
        self.statistics
            .note_step(format_args!("{name} ports"), began);
        tracing::info!("offloading {name} with the {backend} backend");
        Ok(())
    }

    /// A worker may have dropped the privileges for its parent's backend, or find the queues taken.
    fn open_ring(&self, interface: &Interface, may_be_taken: bool) -> Result<Opened, Obstacle> {
        let config = |backend, packet_socket| RingConfig {
            backend,
            verbs_library: settings().verbs_library.clone(),
            packet_socket,
            ..RingConfig::default()
        };
        if may_open_rings() {
            match warmwire_ring::open(interface, config(settings().backend, None)) {
                Err(why) if may_be_taken => tracing::info!("passed over the {why}"),
                outcome => return Ok(outcome?),
            }
        }
        let socket = during(
            "cannot get a packet socket from the keeper",
            self.host.keeper.packet_socket(),
        )?;
        Ok(warmwire_ring::open(
            interface,
            config(Some(Backend::Packet), Some(socket)),
        )?)
    }
}

pub(super) fn is_chosen(link: &Link) -> bool {
    let is_wanted = match &settings().interfaces {
        Some(names) => names.contains(&link.interface.name) && !link.addresses.is_empty(),
        None => link.has_routable_address(),
    };
    is_wanted && link.unsuitable.is_none()
}

pub(super) fn may_open_rings() -> bool {
    kernel::has_capability(CapabilitySet::NET_RAW)
}
