//! Chooses interfaces, and opens lanes on them.

use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::CapabilitySet;
use warmwire_host::network::Link;
use warmwire_ring::{Backend, Interface, Opened, RingConfig};

use super::warm::{Obstacle, during};
use super::{Engine, Open, Process};
use crate::descriptors::{ENTRIES, Reason};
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

    /// A server may drop its privileges before it listens. A verbs lane then gets rules only through
    /// the keeper. One that cannot, if still unused, makes way for one on `packet`.
    pub fn before_listen(&'static self) {
        let is_powerless = |lane: &&Lane| {
            lane.capabilities.backend == Backend::Verbs
                && !lane.delegates_rules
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
                Err(why) if may_be_taken && insists_on_verbs() => {
                    tracing::warn!("using packet in place of the {why}")
                }
                Err(why) if may_be_taken => tracing::info!("passed over the {why}"),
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
        Ok(warmwire_ring::open(
            interface,
            config(Some(Backend::Packet), Some(socket)),
        )?)
    }
}

/// Opens a forked child's lanes now, if they would be on `verbs` and it is about to lose the right to
/// open them. That is slow, so it is done only for a child that has a listener, or if `verbs` was named.
pub fn before_privilege_drop() {
    let Some(process) = Process::current().filter(|it| it.engine().is_none() && it.is_self())
    else {
        return;
    };
    let ancestor = process.lineage.lock().host;
    let is_listener = |open: &Open| matches!(open, Open::Socket(socket) if socket.is_listener());
    let has_listener = || {
        (ENTRIES.iter()).any(|(fd, _)| process.table.hold(fd).is_some_and(|it| is_listener(&it)))
    };
    if ancestor.is_some_and(|host| host.has_used_verbs.load(Relaxed))
        && (settings().backend == Some(Backend::Verbs) || has_listener())
        && may_open_rings()
        // It may have changed its root directory first.
        && rustix::fs::stat(c"/dev/infiniband").is_ok()
    {
        process.warm();
    }
}

/// Whether the user must be told that a lane is not on `verbs`. A library that stands in for
/// libibverbs never serves a process without privileges, so there it takes `WARMWIRE_REQUIRE` too.
fn insists_on_verbs() -> bool {
    let settings = settings();
    settings.backend == Some(Backend::Verbs)
        && (settings.require || settings.verbs_library.is_none())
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
