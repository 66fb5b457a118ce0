//! The `verbs` backend: a raw-packet queue pair of an RDMA NIC, and rules in its flow table.
//!
//! The kernel takes no part in the data path, and never sees a steered frame.

mod abi;
mod bond;
mod clock;
mod command;
mod departures;
mod device;
mod discovery;
mod domain;
mod flow;
mod fork;
mod handle;
mod library;
mod mlx5;
mod netvsc;
mod plan;
mod queues;
mod receive;
mod rules;
mod shield;
mod transmit;
mod vlan;
mod wiring;

use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;

use crate::error::{ANOTHER_BACKEND, Context, LOCKED_MEMORY, Obstacle};
use crate::steering::Counted;
use crate::{
    Backend, Capabilities, Counters, Departure, HardwareStamps, Interface, Opened, Outgoing,
    Received, Ring, RingDescriptors, RingFailure, RingSize, Stamps, Underlay,
};
pub use command::create_flow;
use device::{Damage, Device};
use domain::Domain;
use fork::Owner;
use library::Library;
use plan::{Plan, REFILL};
use queues::Queues;
use receive::Receiver;
use rules::Rules;
use shield::Shield;
use transmit::Transmitter;
use wiring::Wiring;

const DEVICE_FILES: &str = "/dev/infiniband/";

pub fn open(
    interface: &Interface,
    size: RingSize,
    library: Option<&Path>,
) -> Result<Opened, Obstacle> {
    let library = Library::load(library)?;
    let underlay = Underlay::read(interface.index).context("cannot query the interface")?;
    let wiring = Wiring::of(&underlay)?;
    let open_on = |port: &Interface| {
        let find = || discovery::find(library, port);
        open_ring(find, interface, &wiring, size)
    };
    if underlay.layers.is_empty() {
        let Some(function) = netvsc::virtual_function(interface) else {
            return open_on(interface);
        };
        let direct = open_on(&function)?;
        let synthetic = crate::packet::open(interface, (RingSize::Small, false), None, None)?;
        return Ok(netvsc::join(direct, synthetic));
    }
    if let Some((bond, _)) = underlay.bond() {
        let find = || discovery::find_aggregate(library, bond, &underlay.ports);
        match open_ring(find, interface, &wiring, size) {
            Err(obstacle) if obstacle.is(discovery::NO_AGGREGATE) => {}
            outcome => return outcome,
        }
    }
    let rings = underlay.ports.iter().map(|port| {
        let name = port.interface.name.escape_debug();
        open_on(&port.interface).map_err(|it| it.concerning(&format!("its port {name}")))
    });
    let mut rings = rings.collect::<Result<Vec<_>, _>>()?;
    match rings.len() {
        1 => Ok(rings.remove(0)),
        _ => bond::join(rings, &underlay),
    }
}

/// A ring for `interface`, on the device and port that `find` opens.
fn open_ring(
    find: impl FnOnce() -> Result<(Device, u8), Obstacle>,
    interface: &Interface,
    wiring: &Wiring,
    size: RingSize,
) -> Result<Opened, Obstacle> {
    let queues = fork::withholding_mappings(DEVICE_FILES, || {
        let (device, port) = find()?;
        largest_queues(&Arc::new(device), port, interface, size)
    })?;
    let queues = Arc::new(queues);
    let rules = Rules::new(Arc::clone(&queues), interface, wiring.tag);
    let mut ring = VerbsRing {
        receiver: Receiver::new(&queues.domain, interface.mac, wiring.tag.is_some()),
        transmitter: Transmitter::new(&queues, wiring.tag),
        wiring: wiring.clone(),
        owner: queues.domain.device.owner.clone(),
        rules: rules.clone(),
        queues,
        failure: None,
        needs_attention: false,
        counters: Counters::default(),
    };
    ring.start()?;
    Ok(Opened {
        ring: Box::new(ring),
        steering: Counted::boxed(rules),
        passed_over: Vec::new(),
    })
}

/// Buffers and queues both count as locked memory, of which the process may have used some.
fn largest_queues(
    device: &Arc<Device>,
    port: u8,
    interface: &Interface,
    size: RingSize,
) -> Result<Queues, Obstacle> {
    let mut shortage = Obstacle::new("no size of ring fits", ANOTHER_BACKEND);
    for plan in Plan::descending(device, interface.mtu as usize, size) {
        match Domain::new(Arc::clone(device), port, plan)
            .map(Arc::new)
            .and_then(Queues::new)
        {
            Err(obstacle) if obstacle.is(Errno::NOMEM) => shortage = obstacle,
            outcome => return outcome,
        }
    }
    Err(shortage.cured_by(LOCKED_MEMORY))
}

struct VerbsRing {
    receiver: Receiver,
    transmitter: Transmitter,
    queues: Arc<Queues>,
    rules: Rules,
    wiring: Wiring,
    owner: Owner,
    failure: Option<RingFailure>,
    /// It has failed, or owes the time of a departure. One test keeps both out of `receive`.
    needs_attention: bool,
    counters: Counters,
}

impl VerbsRing {
    #[inline]
    fn is_usable(&self) -> bool {
        self.failure.is_none() && self.owner.is_this_process()
    }

    fn start(&mut self) -> Result<(), Obstacle> {
        self.queues.start()?;
        self.receiver
            .fill(&self.queues)
            .map_err(|_| Obstacle::new("cannot post receive buffers", ANOTHER_BACKEND))
    }

    #[inline]
    fn survive(&mut self, outcome: Result<(), Damage>) {
        if let Err(damage) = outcome {
            self.recover(damage);
        }
    }

    /// At once, since an error in a completion need not raise an event that would bring `maintain`.
    #[cold]
    fn recover(&mut self, seen: Damage) {
        let _shield = Shield::raise();
        let damage = self
            .queues
            .domain
            .device
            .take_damage()
            .map_or(seen, |told| told.max(seen));
        self.receiver.abandon(&self.queues, &mut self.counters);
        let outcome = match damage {
            Damage::QueuePair => self
                .queues
                .reset()
                .and_then(|()| self.restart())
                .or_else(|_| self.replace_queues()),
            Damage::CompletionQueue => self.replace_queues(),
            Damage::Device => Err(Obstacle::new(
                "it was removed or has crashed",
                ANOTHER_BACKEND,
            )),
        };
        self.transmitter.clear(&self.queues, &mut self.counters);
        match outcome {
            Ok(()) => self.counters.recoveries += 1,
            Err(obstacle) => self.failure = Some(RingFailure::Device(obstacle.to_string())),
        }
        self.needs_attention |= self.failure.is_some();
        tracing::debug!(?damage, failure = ?self.failure, "the verbs device reported an error");
    }

    fn replace_queues(&mut self) -> Result<(), Obstacle> {
        // The old pair must let go of the buffers. If it cannot even be reset, it is dead already.
        let _ = self.queues.reset();
        let (domain, was_stamping) = (Arc::clone(&self.queues.domain), self.queues.is_stamping());
        self.queues = Arc::new(fork::withholding_mappings(DEVICE_FILES, || {
            Queues::new(domain)
        })?);
        if was_stamping {
            self.queues.start_stamping();
        }
        self.restart()?;
        self.rules
            .move_to(&self.queues)
            .context("cannot steer to the new queue pair")
    }

    /// Another thread may be asleep on the channel, so the queue is armed before a frame can come.
    fn restart(&mut self) -> Result<(), Obstacle> {
        self.queues
            .arm()
            .map_err(|_| Obstacle::new("cannot arm the completion queue", ANOTHER_BACKEND))?;
        self.start()
    }

    /// Looks for the completions of stamped frames, and says whether any has come.
    #[cold]
    fn has_departure(&mut self) -> bool {
        if !self.is_usable() {
            return false;
        }
        let reaped = self.transmitter.reap(&self.queues);
        self.survive(reaped);
        self.needs_attention = self.failure.is_some() || !self.transmitter.departures.is_empty();
        self.transmitter.departures.has_known()
    }

    /// Says whether there is room now.
    #[cold]
    #[inline(never)]
    fn make_room(&mut self) -> bool {
        self.flush();
        if self.is_usable() {
            let reaped = self.transmitter.reap(&self.queues);
            self.survive(reaped);
        }
        self.transmitter.has_room()
    }
}

impl Ring for VerbsRing {
    fn capabilities(&self) -> Capabilities {
        let Domain { plan, device, .. } = &*self.queues.domain;
        Capabilities {
            backend: Backend::Verbs,
            checksum: device.finishes_checksums(),
            segmentation: plan.segmentation,
            steals: true,
            mtu: plan.mtu as u32,
            receive_burst: (plan.slots - REFILL) * plan.mtu,
        }
    }

    fn receive(&mut self) -> Option<Received<'_>> {
        if self.needs_attention || !self.owner.is_this_process() {
            if self.has_departure() {
                return Some(Received {
                    frame: &[],
                    checksum_verified: false,
                });
            } else if !self.is_usable() {
                return None;
            }
        }
        // SAFETY: the frame borrows the whole ring.
        unsafe { self.receiver.next(&self.queues, &mut self.counters) }.unwrap_or_else(|damage| {
            self.recover(damage);
            None
        })
    }

    fn reserve(&mut self) -> Option<&mut [u8]> {
        let has_room =
            self.owner.is_this_process() && (self.transmitter.has_room() || self.make_room());
        // SAFETY: just checked.
        has_room.then(|| unsafe { self.transmitter.room() })
    }

    fn commit(&mut self, frame: Outgoing) {
        self.counters.count_sent(frame.len);
        self.transmitter.commit(frame, &mut self.counters);
    }

    fn commit_datagram(&mut self, len: usize, udp_offset: usize) {
        // The device finds the checksum by itself.
        self.commit(Outgoing::datagram(len, udp_offset));
    }

    fn flush(&mut self) {
        if self.transmitter.is_idle() {
            return;
        }
        if !self.is_usable() {
            return self.transmitter.clear(&self.queues, &mut self.counters);
        }
        let posted = self.transmitter.flush(&self.queues, &mut self.counters);
        self.survive(posted);
    }

    fn has_unsent(&self) -> bool {
        !self.transmitter.is_idle() || (!self.transmitter.departures.is_empty() && self.is_usable())
    }

    fn hardware_stamps(&self) -> HardwareStamps {
        HardwareStamps {
            receive: self.queues.can_stamp(),
            transmit: self.queues.can_stamp(),
        }
    }

    fn start_hardware_stamps(&mut self) {
        if !self.queues.is_stamping() {
            self.receiver.forget_ticks();
            self.queues.start_stamping();
        }
    }

    fn received_stamps(&self) -> Stamps {
        Stamps {
            software: None,
            hardware: self.queues.time_of(self.receiver.ticks()),
        }
    }

    fn stamp_departure(&mut self, token: u64) -> bool {
        self.start_hardware_stamps();
        let will_stamp = self.queues.can_stamp() && self.transmitter.stamp_last(token);
        self.needs_attention |= will_stamp;
        will_stamp
    }

    fn take_departure(&mut self) -> Option<Departure> {
        let mut known = std::iter::from_fn(|| self.transmitter.departures.take());
        known.find_map(|(token, ticks)| {
            let hardware = self.queues.time_of(ticks)?;
            Some(Departure { token, hardware })
        })
    }

    fn each_frames_descriptor(&self, visit: &mut dyn FnMut(RawFd)) {
        if self.is_usable() {
            visit(self.queues.domain.wakeups);
        }
    }

    fn descriptors(&self) -> RingDescriptors {
        // Those of a removed device stay readable for ever.
        if !self.is_usable() {
            return RingDescriptors::default();
        }
        let domain = &self.queues.domain;
        RingDescriptors {
            frames: vec![domain.wakeups],
            faults: Some(domain.device.events),
        }
    }

    fn arm(&mut self) {
        if self.is_usable() {
            // A failed send would otherwise go unnoticed for the whole sleep.
            let outcome = self
                .transmitter
                .reap(&self.queues)
                .and_then(|()| self.queues.arm());
            self.survive(outcome);
        }
    }

    fn acknowledge(&mut self) {
        if self.owner.is_this_process() {
            while self.queues.domain.take_wakeup() {}
        }
    }

    fn maintain(&mut self) -> Result<(), RingFailure> {
        if !self.owner.is_this_process() {
            return Err(RingFailure::Device(
                "it belongs to the parent process".into(),
            ));
        }
        if let Some(damage) = self.queues.domain.device.take_damage()
            && self.is_usable()
        {
            self.recover(damage);
        }
        self.make_room();
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn set_mac(&mut self, mac: [u8; 6]) -> bool {
        let _shield = Shield::raise();
        self.receiver.mac = mac;
        self.transmitter.set_mac(mac);
        self.is_usable() && self.rules.set_mac(mac).is_ok()
    }

    fn follow_ports(&mut self, underlay: &Underlay) -> bool {
        // A card that aggregates its ports follows a failover by itself.
        self.wiring.still_fits(underlay)
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
