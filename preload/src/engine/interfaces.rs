//! Chooses interfaces, and opens lanes on them.

use rustix::thread::CapabilitySet;
use warmwire_host::network::Link;
use warmwire_host::settings::Profile;
use warmwire_ring::{Backend, Interface, Opened, RingConfig};

use super::verbs_privileges::insists_on_verbs;
use super::warm::{Obstacle, during};
use super::{Engine, Process};
use crate::descriptors::Reason;
use crate::lane::{Lane, Topic};
use crate::sys::settings::settings;
use crate::sys::{self, kernel};

/// How a lane's ring is opened.
#[derive(Clone, Copy)]
pub(super) struct Opening {
    /// Another lane, or an ancestor, may have the queues. `packet` will then do.
    may_be_taken: bool,
    /// Only the warm-up waits for a link that `xdp` restarts. Later, other lanes need the thread.
    awaits_carrier: bool,
}

impl Opening {
    /// For an interface that has a lane already.
    pub const SPARE: Self = Self {
        may_be_taken: true,
        awaits_carrier: false,
    };
}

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
        let first = Opening {
            may_be_taken: self.is_child,
            awaits_carrier: !self.host.is_open(),
        };
        let mut obstacles = Vec::new();
        for interface in interfaces {
            if let Err(obstacle) = self.open_lane(&interface, first) {
                self.refused.lock().push(interface);
                obstacles.push(obstacle);
            } else if let Err(obstacle) =
                (1..settings().lanes).try_for_each(|_| self.open_lane(&interface, Opening::SPARE))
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

    pub(super) fn open_lane(
        &'static self,
        interface: &Interface,
        how: Opening,
    ) -> Result<(), Obstacle> {
        let (_alone, sources) = (self.opening.lock(), &self.process.sources);
        if sources.is_full() {
            return Err(Obstacle::TooManyLanes);
        }
        let (name, began) = (&interface.name, sys::now());
        let opened = self.open_ring(interface, how)?;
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
    fn open_ring(&self, interface: &Interface, how: Opening) -> Result<Opened, Obstacle> {
        let config = |backend, packet_socket| RingConfig {
            backend,
            verbs_library: settings().verbs_library.clone(),
            packet_socket,
            ..RingConfig::default()
        };
        let divert = || self.host.diversion(interface.index);
        // Growing pauses the lane, and a burst that comes before it may be lost.
        let starts_small = matches!(settings().profile, Profile::Default | Profile::Efficient);
        let open = |config| {
            warmwire_ring::open_to_grow(
                interface,
                (config, starts_small),
                how.awaits_carrier,
                &divert,
            )
        };
        if may_open_rings() {
            match open(config(settings().backend, None)) {
                Err(why) if how.may_be_taken && insists_on_verbs() => {
                    tracing::warn!("using packet in place of the {why}")
                }
                Err(why) if how.may_be_taken => tracing::info!("passed over the {why}"),
                outcome => return Ok(outcome?),
            }
        } else if insists_on_verbs() {
            tracing::warn!(
                "using packet in place of verbs on {}: opening a queue pair needs CAP_NET_RAW, which this process has dropped",
                interface.name
            );
        }
        let socket = during(
            "cannot get a packet socket from the keeper",
            self.host.keeper.packet_socket(),
        )?;
        Ok(open(config(Some(Backend::Packet), Some(socket)))?)
    }
}

pub(super) fn is_chosen(link: &Link) -> bool {
    let is_wanted = match &settings().interfaces {
        Some(names) => names.contains(&link.interface.name) && !link.addresses.is_empty(),
        None => link.has_routable_address(),
    };
    is_wanted && link.unsuitable.is_none()
}

pub fn may_open_rings() -> bool {
    kernel::has_capability(CapabilitySet::NET_RAW)
}

/// Whether a connection that this process offloads, now or later, could be given to the kernel.
pub fn could_hand_off() -> bool {
    let Some(process) = Process::current() else {
        return kernel::has_capability(CapabilitySet::NET_ADMIN);
    };
    let engine = process.engine();
    match (engine.map(|it| it.host)).or_else(|| process.lineage.lock().host) {
        Some(host) => host.can_hand_off(),
        None => kernel::has_capability(CapabilitySet::NET_ADMIN),
    }
}
