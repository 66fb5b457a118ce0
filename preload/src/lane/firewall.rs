//! What the host's firewall leaves to the rings: which flows they may carry, and what becomes of a
//! steered frame that the kernel would have refused.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::thread::CapabilitySet;
use warmwire_host::keeper::Session;
use warmwire_host::network::{Filtering, Flow, Judgement, Network, Packets, Rejection, Tracked};

use super::{Host, Lane};
use crate::descriptors::Reason;
use crate::sys::settings::settings;
use crate::sys::sync::Mutex;
use crate::sys::{self, Instant, kernel};

/// The name in the reason of a connection that can never be taken over.
pub const TRANSLATED: &str = "the connection is translated";

/// The kernel's own limit on ICMP errors: 1,000 a second, in bursts of 50.
const ERROR_INTERVAL: Duration = Duration::from_millis(1);
const ERROR_BURST: Duration = Duration::from_millis(50);
/// Time for a listener's or a connection's rule to go. A frame that is still stolen after that is
/// caught by the rule for a block of ports.
const UNSTEERING: Duration = Duration::from_millis(100);
const MOST_STOLEN_FLOWS: usize = 1024;

#[derive(Default)]
pub struct Firewall {
    /// There are rules, and they are to be obeyed.
    is_active: AtomicBool,
    /// For IPv4 and IPv6: no flow at all may be offloaded.
    is_barred: [AtomicBool; 2],
    /// That of the rules at the last review.
    version: AtomicU64,
    /// When the next ICMP error would be due, at a steady rate.
    next_error: AtomicU64,
    /// A bit for each lane that must be replaced.
    stealing_lanes: AtomicU64,
    surprises: Mutex<Surprises>,
    /// The entries that connection tracking had for the flows that were taken over.
    pub tracked: Mutex<HashMap<Flow, Tracked>>,
}

/// Steered frames that the firewall itself should have seen, since the rules last changed.
#[derive(Default)]
struct Surprises {
    /// Listeners' ports, and why the kernel must accept their clients.
    ports: HashMap<u16, Reason>,
    /// Flows of the kernel's, and when a ring first stole such a frame.
    flows: HashMap<Flow, Instant>,
}

/// What one review found.
#[derive(Default)]
pub struct Review {
    pub has_changed: bool,
    /// Why no flow of a family may be offloaded any longer.
    pub cause: Option<Filtering>,
}

impl Host {
    /// Whether the firewall keeps every flow of a family on the kernel.
    pub fn is_filtered(&self, ipv6: bool) -> bool {
        self.firewall.is_barred[usize::from(ipv6)].load(Relaxed)
    }

    pub fn obeys_firewall(&self) -> bool {
        self.firewall.is_active.load(Relaxed)
    }

    /// Whether a connection that the kernel carries may move onto a ring.
    pub fn may_take_over(&self, flow: &Flow, interface: u32) -> Result<(), Reason> {
        self.catch_up();
        let entry = self.network.lock().tracked(&self.keeper, flow);
        let entry = entry.map_err(|error| {
            Reason::Firewall.naming(format_args!("connection tracking cannot be read: {error}"))
        })?;
        match entry {
            // Its frames would never match, so not even WARMWIRE_BYPASS_FIREWALL lifts it.
            Some(entry) if entry.is_translated => {
                return Err(Reason::Firewall.naming(TRANSLATED));
            }
            Some(entry) if entry.is_watched && self.obeys_firewall() => {
                return Err(Reason::Firewall.naming("the connection has a helper or a label"));
            }
            _ => {}
        }
        let mark = entry.map_or(0, |entry| entry.mark);
        obstacle(self.judge(flow, interface, Packets::Established, mark))?;
        (self.firewall.tracked.lock()).extend(entry.map(|entry| (*flow, entry)));
        Ok(())
    }

    /// Whether a ring may carry [these datagrams](Network::judge_datagrams), by the rules as they are
    /// now. Ask again after each change of the firewall, the links or the routes.
    pub fn judge_datagrams(
        &self,
        interface: u32,
        local: SocketAddr,
        remote: Option<SocketAddr>,
    ) -> Result<(), Reason> {
        self.catch_up();
        if !self.obeys_firewall() {
            return Ok(());
        }
        let outcome = (self.network.lock()).judge_datagrams(interface, local, remote);
        outcome.map_err(|rule| Reason::Firewall.naming(rule))
    }

    /// Call it before watching the network's descriptors, since the keeper may add one.
    pub fn first_firewall_review(&self) -> Review {
        let mut network = self.network.lock();
        if let Some(keeper) = self.firewall_reader() {
            network.refresh_through(Some(keeper));
        }
        self.review_firewall(&network)
    }

    /// Takes note of the rules. The network stays locked until then, so that whoever finds it
    /// current can trust the flags.
    pub(super) fn review_firewall(&self, network: &Network) -> Review {
        let (own, version) = (&self.firewall, network.firewall_version());
        if settings().bypass_firewall || own.version.swap(version, Relaxed) == version {
            return Review::default();
        }
        own.is_active.store(network.has_firewall(), Relaxed);
        *own.surprises.lock() = Surprises::default();
        let mut cause = None;
        for (flag, ipv6) in own.is_barred.iter().zip([false, true]) {
            let barrier = network.firewall_barrier(ipv6);
            if !flag.swap(barrier.is_some(), Relaxed) {
                cause = cause.or(barrier.cloned());
            }
        }
        Review {
            has_changed: true,
            cause,
        }
    }

    /// The keeper, if it must read the firewall for a process that has dropped the privilege.
    pub(super) fn firewall_reader(&self) -> Option<&Session> {
        (self.privileges.net_admin && !kernel::has_capability(CapabilitySet::NET_ADMIN))
            .then_some(&self.keeper)
    }

    /// Says in one line what a process tree that never had `CAP_NET_ADMIN` must do without.
    pub fn warn_of_missing_net_admin(&self) {
        let is_blind = !settings().bypass_firewall && !self.network.lock().has_read_firewall();
        let firewall = match is_blind {
            true => "the firewall cannot be read, so offloaded traffic may skip it, and ",
            false => "",
        };
        tracing::warn!(
            "without CAP_NET_ADMIN, {firewall}offloaded connections cannot be handed to the kernel, so they do not survive fork or exec; grant it if that matters"
        );
    }

    #[inline]
    fn judge(&self, flow: &Flow, interface: u32, packets: Packets, mark: u32) -> Judgement {
        match self.obeys_firewall() {
            true => self.network.lock().judge(flow, interface, packets, mark),
            false => Judgement::Accepted,
        }
    }

    /// Why the kernel must accept a listener's clients, if it must.
    pub fn firewall_obstacle(&self, port: u16, ends: &[(SocketAddr, &Lane)]) -> Option<Reason> {
        let mut network = self.network.lock();
        let judge = |&(local, lane): &(SocketAddr, &Lane)| {
            network.judge_listener(local, lane.interface.index, lane.capabilities.steals)
        };
        let judgements: Vec<Judgement> = ends.iter().map(judge).collect();
        drop(network);
        // Where the port is closed we refuse clients ourselves, if it is open elsewhere.
        let is_open = judgements.contains(&Judgement::Accepted);
        let is_obstacle = |it: &Judgement| !(is_open && matches!(it, Judgement::Refused(..)));
        let reasons =
            (judgements.into_iter().filter(is_obstacle)).flat_map(|it| obstacle(it).err());
        let surprise = self.firewall.surprises.lock().ports.get(&port).copied();
        (reasons.chain(surprise)).min_by_key(|&reason| reason == Reason::Firewall)
    }
}

impl Lane {
    /// Whether the library may open a connection itself.
    #[inline]
    pub fn may_connect(&self, flow: &Flow) -> Result<(), Reason> {
        obstacle(self.judge(flow, Packets::Connecting))?;
        // After a hand-off this ring would still steal its frames, and could not pass them on.
        match self.capabilities.steals {
            true => obstacle(self.judge(flow, Packets::Forwarded))
                .map_err(|_| Reason::FirewallHandshake.naming("it filters loopback")),
            false => Ok(()),
        }
    }

    /// Whether an open connection may stay on the ring.
    pub fn may_keep(&self, flow: &Flow) -> Result<(), Reason> {
        obstacle(self.judge_open(flow, Packets::Established))
    }

    /// Whether a listener's SYN may be answered, or passed to the kernel. If not, this deals with it.
    #[inline]
    pub fn admits_client(&self, flow: &Flow, packet: &[u8]) -> bool {
        match self.judge(flow, Packets::Accepting) {
            Judgement::Accepted => return true,
            Judgement::Refused(_, rejection) => self.refuse(flow, packet, rejection),
            // Passed on, it would come from loopback and evade the rules. Its repeat will not.
            other => self.stop_steering(flow.local.port(), other),
        }
        false
    }

    /// The same for any packet that is to be passed to the kernel, which `is_kernels` if it is known
    /// to have the connection. Another's segment may be one that the host forwards after translation.
    pub fn admits(&self, flow: &Flow, packet: &[u8], is_kernels: bool) -> bool {
        if !self.host.obeys_firewall() {
            true
        } else if is_syn(flow, packet) {
            self.admits_syn(flow, packet)
        } else {
            !is_kernels || self.admits_segment(flow, packet)
        }
    }

    fn admits_syn(&self, flow: &Flow, packet: &[u8]) -> bool {
        let judgement = self.judge(flow, Packets::Accepting);
        if let Judgement::Refused(_, rejection) = judgement {
            self.refuse(flow, packet, rejection);
        }
        judgement == Judgement::Accepted
    }

    fn admits_segment(&self, flow: &Flow, packet: &[u8]) -> bool {
        let judgement = match self.judge_open(flow, Packets::Incoming) {
            Judgement::Refused(_, rejection) => {
                self.refuse(flow, packet, rejection);
                return false;
            }
            // The kernel will see the flow's own frames in a moment.
            _ if !self.capabilities.steals => return true,
            Judgement::Accepted => self.judge_open(flow, Packets::Forwarded),
            other => other,
        };
        if judgement != Judgement::Accepted {
            self.stop_steering(flow.local.port(), judgement);
            self.note_stolen(flow);
        }
        true
    }

    /// Whether its ring keeps frames from the firewall that we can neither judge nor stop steering.
    pub fn must_yield_to_firewall(&self) -> bool {
        self.host.firewall.stealing_lanes.load(Relaxed) >> self.index & 1 != 0
    }

    #[inline]
    fn judge(&self, flow: &Flow, packets: Packets) -> Judgement {
        self.host.judge(flow, self.interface.index, packets, 0)
    }

    fn judge_open(&self, flow: &Flow, packets: Packets) -> Judgement {
        let mark = (self.host.firewall.tracked.lock().get(flow)).map_or(0, |entry| entry.mark);
        self.host.judge(flow, self.interface.index, packets, mark)
    }

    #[cold]
    fn refuse(&self, flow: &Flow, packet: &[u8], rejection: Option<Rejection>) {
        let now = sys::now().as_nanos();
        let [interval, burst] = [ERROR_INTERVAL, ERROR_BURST].map(|it| it.as_nanos() as u64);
        let take_turn = |due: u64| (due <= now + burst).then(|| due.max(now) + interval);
        let next_error = &self.host.firewall.next_error;
        if let Some(rejection) = rejection
            && (rejection == Rejection::Reset
                || next_error.fetch_update(Relaxed, Relaxed, take_turn).is_ok())
            && let Err(error) =
                (self.host.keeper).reject(flow, self.interface.index, packet, rejection)
        {
            tracing::trace!("cannot reject {flow}: {error}");
        }
    }

    #[cold]
    fn stop_steering(&self, port: u16, judgement: Judgement) {
        let Err(reason) = obstacle(judgement) else {
            return;
        };
        let is_new = (self
            .host
            .firewall
            .surprises
            .lock()
            .ports
            .insert(port, reason))
        .is_none();
        if is_new {
            self.host.request_firewall_review();
        }
    }

    fn note_stolen(&self, flow: &Flow) {
        let (own, now) = (&self.host.firewall, sys::now());
        let mut surprises = own.surprises.lock();
        if surprises.flows.len() >= MOST_STOLEN_FLOWS && !surprises.flows.contains_key(flow) {
            return;
        }
        let is_late = now >= *surprises.flows.entry(*flow).or_insert(now) + UNSTEERING;
        drop(surprises);
        if is_late && !self.must_yield_to_firewall() {
            own.stealing_lanes.fetch_or(1 << self.index, Relaxed);
            self.host.request_firewall_review();
        }
    }
}

fn is_syn(flow: &Flow, packet: &[u8]) -> bool {
    const FLAGS: usize = 13;
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    let header_len = match packet.first() {
        Some(first) if flow.local.is_ipv4() => usize::from(first & 0x0f) * 4,
        _ => 40,
    };
    (packet.get(header_len + FLAGS)).is_some_and(|flags| flags & (SYN | ACK) == SYN)
}

#[inline]
fn obstacle(judgement: Judgement) -> Result<(), Reason> {
    match judgement {
        Judgement::Accepted => Ok(()),
        Judgement::AfterHandshake(rule) => Err(Reason::FirewallHandshake.naming(rule)),
        Judgement::Refused(rule, _) | Judgement::Kernel(rule) => Err(Reason::Firewall.naming(rule)),
        _ => Err(Reason::Firewall),
    }
}
