//! A bond whose members have a device each: one ring for each member, behind one [`Ring`].
//!
//! Every member has every rule, so a failover asks nothing of a card. The ring receives from the
//! members that the kernel would, and sends all of its frames by one of them, which keeps them in order.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::epoll;

use crate::descriptor::Descriptor;
use crate::error::{Context, Obstacle};
use crate::{
    Capabilities, Counters, DatagramRule, Departure, HardwareStamps, Opened, Outgoing, Received,
    Ring, RingDescriptors, RingFailure, Rule, RuleInstaller, Stamps, SteerError, Steering,
    Underlay,
};

/// More frames than any member's receive queue holds.
const MOST_STALE: usize = 1 << 15;

/// `members` are the rings on the `underlay`'s ports, in the same order.
pub fn join(members: Vec<Opened>, underlay: &Underlay) -> Result<Opened, Obstacle> {
    static OPENED: AtomicUsize = AtomicUsize::new(0);
    let (rings, rules): (Vec<_>, Vec<_>) = (members.into_iter())
        .map(|member| (member.ring, member.steering))
        .unzip();
    let mut ring = BondRing {
        faults: gather_faults(&rings).context("cannot watch the members' devices")?,
        members: (rings.into_iter())
            .map(|ring| Member {
                ring,
                is_active: true,
            })
            .collect(),
        sender: 0,
        receiver: 0,
        spread: rustix::process::getpid().as_raw_pid() as usize + OPENED.fetch_add(1, Relaxed),
        stale: Counters::default(),
    };
    ring.sender = ring.spread % ring.members.len();
    ring.follow_ports(underlay);
    Ok(Opened {
        ring: Box::new(ring),
        steering: Box::new(BondRules(rules)),
        passed_over: Vec::new(),
    })
}

/// One descriptor that is readable when any ring's `faults` is.
fn gather_faults(rings: &[Box<dyn Ring>]) -> std::io::Result<Descriptor> {
    let set = Descriptor::keep(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
    for fd in rings.iter().filter_map(|ring| ring.descriptors().faults) {
        // SAFETY: its ring holds it open.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        epoll::add(
            &set,
            fd,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN,
        )?;
    }
    Ok(set)
}

struct Member {
    ring: Box<dyn Ring>,
    /// A standby member is never polled. It gets copies of multicast, and of what a switch floods.
    is_active: bool,
}

struct BondRing {
    members: Vec<Member>,
    /// The member that sends.
    sender: usize,
    /// The one that gave the last frame. The next look starts behind it, so that none starves.
    receiver: usize,
    /// Differs from ring to ring, so that a host's rings send by different members.
    spread: usize,
    faults: Descriptor,
    /// What members had received while on standby.
    stale: Counters,
}

impl BondRing {
    #[inline]
    fn sender(&mut self) -> &mut dyn Ring {
        &mut *self.members[self.sender].ring
    }

    fn rings(&self) -> impl Iterator<Item = &dyn Ring> {
        self.members.iter().map(|member| &*member.ring)
    }

    /// Keeps the sender for as long as it can send, and also while no member can.
    fn choose_sender(&mut self, underlay: &Underlay) {
        let ports = underlay.ports.iter().enumerate();
        let usable = ports.filter(|(_, port)| port.is_active && port.is_up);
        let usable = Vec::from_iter(usable.map(|(nth, _)| nth));
        if !usable.is_empty() && !usable.contains(&self.sender) {
            self.sender().flush();
            self.sender = usable[self.spread % usable.len()];
        }
    }
}

impl Ring for BondRing {
    fn capabilities(&self) -> Capabilities {
        let all = self.rings().map(Ring::capabilities);
        let common = all.reduce(|one, other| Capabilities {
            checksum: one.checksum && other.checksum,
            segmentation: one.segmentation.min(other.segmentation),
            receive_burst: one.receive_burst.min(other.receive_burst),
            ..one
        });
        common.expect("a bond without members is refused")
    }

    fn receive(&mut self) -> Option<Received<'_>> {
        let first = self.receiver + 1;
        let (earlier, later) = self.members.split_at_mut(first);
        let in_turn = (first..).zip(later).chain((0..).zip(earlier));
        let (nth, frame) = (in_turn.filter(|(_, member)| member.is_active))
            .find_map(|(nth, member)| Some((nth, member.ring.receive()?)))?;
        self.receiver = nth;
        Some(frame)
    }

    fn reserve(&mut self) -> Option<&mut [u8]> {
        self.sender().reserve()
    }

    fn commit(&mut self, frame: Outgoing) {
        self.sender().commit(frame);
    }

    fn commit_datagram(&mut self, len: usize, udp_offset: usize) {
        self.sender().commit_datagram(len, udp_offset);
    }

    fn flush(&mut self) {
        self.sender().flush();
    }

    fn has_unsent(&self) -> bool {
        self.members[self.sender].ring.has_unsent()
    }

    fn hardware_stamps(&self) -> HardwareStamps {
        HardwareStamps {
            receive: self.rings().all(|ring| ring.hardware_stamps().receive),
            transmit: self.rings().all(|ring| ring.hardware_stamps().transmit),
        }
    }

    fn start_hardware_stamps(&mut self) {
        (self.members.iter_mut()).for_each(|member| member.ring.start_hardware_stamps());
    }

    fn received_stamps(&self) -> Stamps {
        self.members[self.receiver].ring.received_stamps()
    }

    fn stamp_departure(&mut self, token: u64) -> bool {
        self.sender().stamp_departure(token)
    }

    fn take_departure(&mut self) -> Option<Departure> {
        (self.members.iter_mut()).find_map(|member| member.ring.take_departure())
    }

    fn descriptors(&self) -> RingDescriptors {
        RingDescriptors {
            // A standby member's too, since a thread may sleep through the failover.
            frames: (self.rings().flat_map(|ring| ring.descriptors().frames)).collect(),
            faults: Some(self.faults.as_raw_fd()),
        }
    }

    fn arm(&mut self) {
        let active = self.members.iter_mut().filter(|member| member.is_active);
        active.for_each(|member| member.ring.arm());
    }

    fn acknowledge(&mut self) {
        (self.members.iter_mut()).for_each(|member| member.ring.acknowledge());
    }

    fn maintain(&mut self) -> Result<(), RingFailure> {
        (self.members.iter_mut()).try_for_each(|member| member.ring.maintain())
    }

    fn set_mac(&mut self, mac: [u8; 6]) -> bool {
        (self.members.iter_mut()).all(|member| member.ring.set_mac(mac))
    }

    fn follow_ports(&mut self, underlay: &Underlay) -> bool {
        if !(self.members.iter_mut()).all(|member| member.ring.follow_ports(underlay)) {
            return false;
        }
        for (member, port) in self.members.iter_mut().zip(&underlay.ports) {
            if port.is_active && !member.is_active {
                // Armed first, so that no frame comes between the last look and the arming.
                member.ring.arm();
                for _ in 0..MOST_STALE {
                    let Some(stale) = member.ring.receive() else {
                        break;
                    };
                    self.stale.count_received(stale.frame.len());
                }
            }
            member.is_active = port.is_active;
        }
        self.choose_sender(underlay);
        true
    }

    fn counters(&self) -> Counters {
        let mut all = Counters::default();
        for member in self.rings().map(Ring::counters) {
            all.received_frames += member.received_frames;
            all.received_bytes += member.received_bytes;
            all.receive_drops += member.receive_drops;
            all.sent_frames += member.sent_frames;
            all.sent_bytes += member.sent_bytes;
            all.send_drops += member.send_drops;
            all.doorbells += member.doorbells;
            all.recoveries += member.recoveries;
        }
        all.received_frames -= self.stale.received_frames;
        all.received_bytes -= self.stale.received_bytes;
        all
    }
}

struct BondRules(Vec<Box<dyn Steering>>);

impl BondRules {
    fn add_to_all<R>(
        &mut self,
        rules: &[R],
        add: impl Fn(&mut dyn Steering, &[R]) -> Result<(), SteerError>,
        remove: impl Fn(&mut dyn Steering, &[R]),
    ) -> Result<(), SteerError> {
        for nth in 0..self.0.len() {
            if let Err(error) = add(&mut *self.0[nth], rules) {
                (self.0[..nth].iter_mut()).for_each(|done| remove(&mut **done, rules));
                return Err(error);
            }
        }
        Ok(())
    }

    fn share<R: 'static>(
        &mut self,
        installer: RuleInstaller<R>,
        give: impl Fn(&mut dyn Steering, RuleInstaller<R>) -> bool,
    ) -> bool {
        let shared = Arc::new(Mutex::new(installer));
        self.0.iter_mut().all(|member| {
            let shared = Arc::clone(&shared);
            let copy: RuleInstaller<R> = Box::new(move |device, rule| {
                shared.lock().unwrap_or_else(PoisonError::into_inner)(device, rule)
            });
            give(&mut **member, copy)
        })
    }
}

impl Steering for BondRules {
    fn add(&mut self, rules: &[Rule]) -> Result<(), SteerError> {
        self.add_to_all(
            rules,
            |it, rules| it.add(rules),
            |it, rules| it.remove(rules),
        )
    }

    fn remove(&mut self, rules: &[Rule]) {
        self.0.iter_mut().for_each(|member| member.remove(rules));
    }

    fn delegate_to(&mut self, installer: RuleInstaller) -> bool {
        self.share(installer, |it, copy| it.delegate_to(copy))
    }

    fn add_datagrams(&mut self, rules: &[DatagramRule]) -> Result<(), SteerError> {
        self.add_to_all(
            rules,
            |it, rules| it.add_datagrams(rules),
            |it, rules| it.remove_datagrams(rules),
        )
    }

    fn remove_datagrams(&mut self, rules: &[DatagramRule]) {
        (self.0.iter_mut()).for_each(|member| member.remove_datagrams(rules));
    }

    fn delegate_datagrams_to(&mut self, installer: RuleInstaller<DatagramRule>) -> bool {
        self.share(installer, |it, copy| it.delegate_datagrams_to(copy))
    }
}
