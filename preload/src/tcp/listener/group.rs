//! This process's part in serving one listening address.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use warmwire_stack::ListenAddress;

use super::habits::Habits;
use super::relay::{self, Heartbeats};
use super::share::Share;
use super::{Registry, overflow, queues, start};
use crate::descriptors::Reason;
use crate::lane::{Host, Topic};
use crate::sys::sync::{Arc, Mutex};
use crate::sys::{self, Instant, kernel};
use crate::tcp::attributes::Attributes;
use crate::tcp::lane::{Slices, TcpLane};
use crate::tcp::{Tcp, source_port};

/// How long a closing member waits for handshakes under way.
const HANDSHAKES: Duration = Duration::from_millis(200);
/// A newcomer listens before it joins. Nobody gives up slices for a listener that is younger than this.
const JOINING: Duration = Duration::from_millis(500);

pub struct Group {
    pub key: u32,
    pub address: ListenAddress,
    pub device: Option<u32>,
    pub share: Share,
    /// It takes a share of the clients, or would if there were one.
    pub is_member: AtomicBool,
    /// The program has accepted or waited. A master that only forks workers never does.
    pub is_used: AtomicBool,
    /// When the program last accepted, and when the kernel's queue is next looked at first.
    pub accepted_at: AtomicU64,
    pub kernel_due: AtomicU64,
    pub habits: Habits,
    /// Changed only with the registry locked, or once the group has left it.
    membership: Mutex<Membership>,
}

#[derive(Default)]
struct Membership {
    /// The service thread watches the share's descriptors.
    is_watched: bool,
    slot: Option<u32>,
    slices: Slices,
    /// A bit for each sibling's slot.
    others: u64,
    heartbeats: Heartbeats,
    /// The slices of stopped siblings, which it steers in their place.
    relays: Slices,
    /// Why it takes no clients.
    obstacle: Option<Reason>,
    has_logged: bool,
    /// The inode of a listener on our address that no member has claimed, and since when.
    suspect: Option<(u64, Instant)>,
}

impl Membership {
    fn is_suspect_old(&self) -> bool {
        (self.suspect).is_some_and(|(_, since)| sys::now() > since + JOINING)
    }
}

impl Group {
    /// The group in a forked child, which is not yet a member. Adds the descriptors that it needs.
    pub fn inherit(&self, descriptors: &mut Vec<RawFd>) -> Group {
        Self::new(
            self.key,
            self.address,
            self.device,
            self.share.inherit(descriptors),
        )
    }

    pub fn new(key: u32, address: ListenAddress, device: Option<u32>, share: Share) -> Self {
        Group {
            key,
            address,
            device,
            share,
            is_member: AtomicBool::new(false),
            is_used: AtomicBool::new(false),
            accepted_at: AtomicU64::new(0),
            kernel_due: AtomicU64::new(0),
            habits: Habits::new(),
            membership: Mutex::default(),
        }
    }

    fn overlaps(&self, other: &ListenAddress, device: Option<u32>) -> bool {
        let own = &self.address;
        own.port == other.port
            && ((own.ipv4 && other.ipv4) || (own.ipv6 && other.ipv6))
            && (own.address.zip(other.address)).is_none_or(|(own, other)| own == other)
            && (self.device.zip(device)).is_none_or(|(own, other)| own == other)
    }

    /// This process's other groups whose addresses overlap ours.
    fn rivals(&self, registry: &Registry) -> Vec<Arc<Group>> {
        let mut groups = registry.groups();
        groups.retain(|it| it.key != self.key && self.overlaps(&it.address, it.device));
        groups
    }

    /// Has them notice that this group has begun to listen.
    pub fn reconcile_rivals(&self, tcp: &Tcp, registry: &mut Registry) {
        (self.rivals(registry).iter()).for_each(|rival| rival.reconcile(tcp, registry));
    }

    /// Looks for a listener that `SO_REUSEPORT` lets share our clients, and that is not of this group.
    /// Only the kernel then knows whose a client is.
    fn find_outsider(
        &self,
        host: &Host,
        registry: &Registry,
        own: &mut Membership,
    ) -> Option<Reason> {
        let reuses_port = self.share.reuses_port();
        if !reuses_port && self.rivals(registry).is_empty() {
            return None;
        }
        let all = (host.diag.lock().listening_sockets(self.address.port)).ok()?;
        let (same, others): (Vec<_>, Vec<_>) =
            (all.iter()).partition(|it| (it.address, it.device) == (self.address, self.device));
        if (others.iter()).any(|it| self.overlaps(&it.address, it.device)) {
            return Some(Reason::Overlap);
        }
        let inodes = same.iter().map(|it| it.inode);
        let unknown = (inodes.filter(|&it| reuses_port && !self.share.knows_inode(it))).min();
        own.suspect.take_if(|(inode, _)| Some(*inode) != unknown);
        own.suspect.get_or_insert((unknown?, sys::now()));
        (own.slices.0 == 0 || own.is_suspect_old()).then_some(Reason::UnknownSibling)
    }

    /// Lets the siblings tell this process's listeners from an outsider's.
    pub fn note_listeners(&self, registry: &Registry) {
        if !self.share.reuses_port() {
            return;
        }
        for (_, listener) in registry.members(self.key) {
            if let Some((_, inode)) = kernel::identity(listener.attributes.file.fd_to_poll()) {
                self.share.note_inode(inode);
            }
        }
    }

    /// Why new clients go to the kernel, if they do.
    pub fn obstacle(&self) -> Option<Reason> {
        self.membership.lock().obstacle
    }

    pub fn has_siblings(&self) -> bool {
        let own = self.membership.lock();
        // While the kernel takes the new clients, no sibling has a slot.
        own.others != 0 || (own.obstacle.is_some() && self.share.is_shared())
    }

    /// Takes a share of the clients, if the process still offloads new sockets.
    pub fn join(&self, tcp: &Tcp, registry: &mut Registry) {
        if tcp.open_host().is_some() {
            self.is_member.store(true, Relaxed);
            self.accepted_at.store(sys::now().as_nanos(), Relaxed);
            self.reconcile(tcp, registry);
        }
    }

    /// Runs `action`, which frees our record locks. If a sibling could take them, we first give up
    /// our share.
    pub fn while_unlocked(&self, tcp: &Tcp, registry: &mut Registry, action: &mut dyn FnMut()) {
        let leaves = self.share.is_shared() && self.is_member.swap(false, Relaxed);
        if leaves {
            self.reconcile(tcp, registry);
        }
        action();
        let membership = self.membership.lock();
        (self.share).retake(membership.slot, membership.slices, membership.relays);
        drop(membership);
        if leaves {
            self.is_member.store(true, Relaxed);
            self.reconcile(tcp, registry);
        }
    }

    pub fn withdraw(&self, tcp: &Tcp, registry: &mut Registry, reason: Reason) {
        self.share.withdraw(reason);
        self.set_obstacle(&mut self.membership.lock(), Some(reason));
        self.reconcile(tcp, registry);
    }

    /// Brings this process's slot, slices, queues and rules in line with everyone else's.
    pub fn reconcile(&self, tcp: &Tcp, registry: &mut Registry) {
        let Some(host) = tcp.host() else {
            return;
        };
        let mut own = self.membership.lock();
        if !std::mem::replace(&mut own.is_watched, true) {
            (self.share.watched()).for_each(|fd| host.service.watch(fd, Topic::Transport));
        }
        overflow::evacuate(self, tcp, registry);
        let others = self.share.other_slots();
        own.others = others;
        let is_used = self.is_used.load(Relaxed);
        // An `accept` through io_uring would never find the clients that wait on our lanes.
        if (others != 0 || sys::io_uring::is_expected()) && !is_used {
            self.is_member.store(false, Relaxed);
        }
        let mut listens = false;
        for (_, listener) in
            (registry.listeners.iter_mut()).filter(|(_, it)| it.group.key == self.key)
        {
            listener.backlog = start::backlog(&listener.attributes);
            listens |= listener.backlog.is_some();
        }
        self.note_listeners(registry);
        let obstacle = self.find_obstacle(tcp, host, registry, &mut own);
        self.set_obstacle(&mut own, obstacle);
        let takes_clients = self.is_member.load(Relaxed) && listens && obstacle.is_none();
        own.slot = self.share.keep_slot(own.slot, takes_clients);
        if self.needs_heartbeats(&own) {
            registry.heartbeat.start(host);
        }
        let due = own.slot.map_or(Slices(0), |slot| {
            let others = others & !(1 << slot);
            let rank = (others & ((1 << slot) - 1)).count_ones();
            Slices::part(rank, others.count_ones() + 1)
        });
        if let Err(error) = self.take_slices(tcp, registry, &mut own, due) {
            tracing::warn!("port {} stays on the kernel: {error}", self.address.port);
            (own.obstacle, own.has_logged) = (Some(Reason::Steering), true);
            // Connections that wait to be accepted may have lost their rule.
            if let Some((_, listener)) = registry.members(self.key).next() {
                (tcp.lanes()).for_each(|lane| overflow::pass_all(self, lane, &listener.attributes));
            }
            let _ = queues::spread(self, tcp, registry, Slices(0), false);
            self.share.release(std::mem::take(&mut own.slices));
            own.slot = self.share.keep_slot(own.slot, false);
        }
        let duty = self.relay_duty(&own);
        self.set_relays(tcp, registry, &mut own, duty);
        self.publish(&own);
        relay::recover(self, tcp, Slices(own.slices.0 & !own.relays.0));
    }

    /// Follows a change of the listeners' watches.
    pub fn update_queues(&self, tcp: &Tcp, registry: &mut Registry) {
        let own = self.membership.lock();
        let _ = queues::spread(self, tcp, registry, own.slices, own.relays.0 != 0);
    }

    /// Shows the siblings that this process runs, and what they must relay if it stops.
    fn publish(&self, own: &Membership) {
        if let Some(slot) = own.slot {
            let page = &self.share.page;
            page.steered()[slot as usize].store(own.slices.0 | own.relays.0, Relaxed);
            page.heartbeats()[slot as usize].fetch_add(1, Relaxed);
        }
    }

    /// Runs once a heartbeat, and takes no lane's lock unless a sibling has stopped or resumed. False
    /// if the group needs no heartbeats.
    pub fn beat(&self, tcp: &Tcp, registry: &mut Registry) -> bool {
        let mut own = self.membership.lock();
        self.publish(&own);
        let others = own.others;
        own.heartbeats.observe(&self.share.page, others);
        let goes_on = self.needs_heartbeats(&own);
        let is_relayed = self.share.page.relayed().load(Relaxed) & own.slices.0 != 0;
        if self.relay_duty(&own) != own.relays || is_relayed {
            drop(own);
            self.reconcile(tcp, registry);
        }
        goes_on
    }

    /// A sibling that has no slot may be counting ours all the same.
    fn needs_heartbeats(&self, own: &Membership) -> bool {
        self.is_used.load(Relaxed)
            && (own.others != 0 || (own.slot.is_some() && self.share.is_shared()))
    }

    fn relay_duty(&self, own: &Membership) -> Slices {
        match self.is_used.load(Relaxed) {
            true => own.heartbeats.duty(&self.share.page, own.others, own.slot),
            false => Slices(0),
        }
    }

    fn set_relays(&self, tcp: &Tcp, registry: &mut Registry, own: &mut Membership, wanted: Slices) {
        if wanted.0 | own.relays.0 == 0 {
            return;
        }
        let locked = relay::begin(self, own.relays, wanted);
        if own.relays.0 == 0 && locked.0 != 0 {
            let port = self.address.port;
            tracing::info!("a worker on port {port} has stopped; the kernel takes its clients");
        }
        own.relays = Slices(locked.0 & wanted.0);
        let _ = queues::spread(self, tcp, registry, own.slices, true);
        relay::steer(self, tcp, own.relays);
        self.share.unlock_relays(Slices(locked.0 & !wanted.0));
    }

    fn find_obstacle(
        &self,
        tcp: &Tcp,
        host: &Host,
        registry: &Registry,
        own: &mut Membership,
    ) -> Option<Reason> {
        let known = own.obstacle;
        let firewall = super::firewall::obstacle(self, tcp, host);
        let is_balanced = sys::now().as_nanos() < self.share.page.balanced_until().load(Relaxed);
        let shared = self.share.obstacle();
        match known {
            Some(Reason::Steering) => known,
            // The process that withdrew the listener knows the option's name too.
            _ if shared.is_some() => known.filter(|_| known == shared).or(shared),
            _ if firewall.is_some() => firewall,
            _ if source_port::is_steered_elsewhere(tcp, &self.address) => Some(Reason::Overlap),
            _ => (self.find_outsider(host, registry, own))
                .or(is_balanced.then_some(Reason::Balanced)),
        }
    }

    fn set_obstacle(&self, own: &mut Membership, obstacle: Option<Reason>) {
        own.obstacle = obstacle;
        let lasting = obstacle.filter(|&it| it != Reason::UnknownSibling || own.is_suspect_old());
        if !std::mem::replace(&mut own.has_logged, lasting.is_some())
            && let Some(reason) = lasting
        {
            reason.log(format_args!("the listener on port {}", self.address.port));
        }
    }

    /// A slice is steered only while it is locked, so no two processes ever answer one client.
    fn take_slices(
        &self,
        tcp: &Tcp,
        registry: &mut Registry,
        own: &mut Membership,
        due: Slices,
    ) -> io::Result<()> {
        let kept = Slices(own.slices.0 & due.0);
        if kept != own.slices {
            queues::spread(self, tcp, registry, kept, false)?;
            self.share.release(Slices(own.slices.0 & !kept.0));
        }
        own.slices = Slices(kept.0 | self.share.acquire(Slices(due.0 & !kept.0)).0);
        self.publish(own);
        queues::spread(self, tcp, registry, own.slices, false)
    }

    /// Ends this process's part, once its last listener has left the registry.
    pub fn close(&self, tcp: &Tcp, listener: &Attributes) {
        let mut own = self.membership.lock();
        own.slot = self.share.keep_slot(own.slot, false);
        if own.relays.0 != 0 {
            relay::steer(self, tcp, Slices(0));
            self.share.unlock_relays(std::mem::take(&mut own.relays));
        }
        let has_queue = |lane: &&TcpLane| lane.lock_for_service().listener(self.key).is_some();
        let lanes: Vec<&TcpLane> = tcp.all_lanes().filter(has_queue).collect();
        if self.share.is_shared() {
            for lane in &lanes {
                (lane.lock_for_service().queues.get(self.key)).map(|queue| queue.want(Slices(0)));
            }
            let deadline = sys::now() + HANDSHAKES;
            while lanes.iter().any(|lane| self.has_handshakes(lane)) && sys::now() < deadline {
                kernel::sleep(Duration::from_micros(200));
            }
            (lanes.iter()).for_each(|lane| overflow::pass_all(self, lane, listener));
        }
        lanes.iter().for_each(|lane| queues::close(self, lane));
        self.share.release(std::mem::take(&mut own.slices));
    }

    fn has_handshakes(&self, lane: &TcpLane) -> bool {
        let state = lane.lock_for_service();
        (state.listener(self.key)).is_some_and(|listener| state.stack.half_open(listener) > 0)
    }
}
