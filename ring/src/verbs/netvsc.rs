//! Accelerated networking on Azure and Hyper-V.
//!
//! The addresses are on a synthetic `netvsc` interface, and the RDMA device belongs to its one
//! member, a virtual function with the same MAC. The hypervisor delivers some frames, every SYN
//! among them, only to the synthetic interface. So a `packet` ring listens there as well.

use crate::{
    Capabilities, Counters, DatagramRule, Departure, HardwareStamps, Interface, Opened, Outgoing,
    Received, Ring, RingDescriptors, RingFailure, Rule, RuleInstaller, Stamps, SteerError,
    Steering, sysfs,
};

/// The virtual function below `interface`, if that is a `netvsc` with one.
pub fn virtual_function(interface: &Interface) -> Option<Interface> {
    let directory = sysfs::Directory::of(interface)?;
    if directory.link_name("device/driver")? != "hv_netvsc" {
        return None;
    }
    directory.entries().iter().find_map(|entry| {
        let member = Interface {
            name: entry.strip_prefix("lower_")?.into(),
            index: directory.number(&format!("{entry}/ifindex"))?,
            ..*interface
        };
        sysfs::Directory::of(&member).map(|_| member)
    })
}

/// One ring that sends on `direct`, and receives from both.
pub fn join(direct: Opened, synthetic: Opened) -> Opened {
    Opened {
        ring: Box::new(Both {
            direct: direct.ring,
            synthetic: synthetic.ring,
        }),
        steering: Box::new(Both {
            direct: direct.steering,
            synthetic: synthetic.steering,
        }),
        passed_over: Vec::new(),
    }
}

struct Both<T> {
    direct: T,
    synthetic: T,
}

impl Ring for Both<Box<dyn Ring>> {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            steals: false,
            ..self.direct.capabilities()
        }
    }

    fn receive(&mut self) -> Option<Received<'_>> {
        // First, since a connection's SYN must not be overtaken.
        self.synthetic.receive().or_else(|| self.direct.receive())
    }

    fn reserve(&mut self) -> Option<&mut [u8]> {
        self.direct.reserve()
    }

    fn commit(&mut self, frame: Outgoing) {
        self.direct.commit(frame);
    }

    fn commit_datagram(&mut self, len: usize, udp_offset: usize) {
        self.direct.commit_datagram(len, udp_offset);
    }

    fn flush(&mut self) {
        self.direct.flush();
    }

    fn has_unsent(&self) -> bool {
        self.direct.has_unsent()
    }

    fn hardware_stamps(&self) -> HardwareStamps {
        self.direct.hardware_stamps()
    }

    fn start_hardware_stamps(&mut self) {
        self.direct.start_hardware_stamps();
    }

    fn received_stamps(&self) -> Stamps {
        // A `packet` ring has a stamp exactly when its last `receive` gave a frame.
        Some(self.synthetic.received_stamps())
            .filter(|stamps| *stamps != Stamps::default())
            .unwrap_or_else(|| self.direct.received_stamps())
    }

    fn stamp_departure(&mut self, token: u64) -> bool {
        self.direct.stamp_departure(token)
    }

    fn take_departure(&mut self) -> Option<Departure> {
        self.direct.take_departure()
    }

    fn descriptors(&self) -> RingDescriptors {
        let mut descriptors = self.direct.descriptors();
        (descriptors.frames).extend(self.synthetic.descriptors().frames);
        descriptors
    }

    fn arm(&mut self) {
        self.direct.arm();
        self.synthetic.arm();
    }

    fn acknowledge(&mut self) {
        self.direct.acknowledge();
        self.synthetic.acknowledge();
    }

    fn maintain(&mut self) -> Result<(), RingFailure> {
        self.direct.maintain().and(self.synthetic.maintain())
    }

    fn counters(&self) -> Counters {
        let (mut all, synthetic) = (self.direct.counters(), self.synthetic.counters());
        all.received_frames += synthetic.received_frames;
        all.received_bytes += synthetic.received_bytes;
        all.receive_drops += synthetic.receive_drops;
        all
    }
}

impl Steering for Both<Box<dyn Steering>> {
    fn add(&mut self, rules: &[Rule]) -> Result<(), SteerError> {
        self.synthetic.add(rules)?;
        (self.direct.add(rules)).inspect_err(|_| self.synthetic.remove(rules))
    }

    fn remove(&mut self, rules: &[Rule]) {
        self.direct.remove(rules);
        self.synthetic.remove(rules);
    }

    fn delegate_to(&mut self, installer: RuleInstaller) -> bool {
        self.direct.delegate_to(installer)
    }

    fn add_datagrams(&mut self, rules: &[DatagramRule]) -> Result<(), SteerError> {
        self.synthetic.add_datagrams(rules)?;
        (self.direct.add_datagrams(&unicast(rules)))
            .inspect_err(|_| self.synthetic.remove_datagrams(rules))
    }

    fn remove_datagrams(&mut self, rules: &[DatagramRule]) {
        self.direct.remove_datagrams(&unicast(rules));
        self.synthetic.remove_datagrams(rules);
    }

    fn delegate_datagrams_to(&mut self, installer: RuleInstaller<DatagramRule>) -> bool {
        self.direct.delegate_datagrams_to(installer)
    }
}

/// What the virtual function leaves to the kernel shows on the synthetic interface, so a group with a
/// rule on both would arrive twice.
fn unicast(rules: &[DatagramRule]) -> Vec<DatagramRule> {
    let is_unicast = |rule: &DatagramRule| !matches!(rule, DatagramRule::Group { .. });
    rules.iter().copied().filter(is_unicast).collect()
}
