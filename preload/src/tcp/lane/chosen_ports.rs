//! The local ports that the program has bound, and that are steered so that it can connect from them.
//!
//! Nobody knows at `bind` whom a socket will call, so the rule takes every frame for the port. It is
//! therefore given up as soon as anything listens there, and only one lane on the host may have it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use smallvec::SmallVec;
use warmwire_host::network::Route;
use warmwire_ring::ETHERNET_HEADER;
use warmwire_stack::{ConnectError, ConnectionId, Flow, ListenAddress, Options};

use super::{State, TcpLane, steering};
use crate::descriptors::{File, Reason};
use crate::lane::Lane;
use crate::sys::Instant;
use crate::sys::sync::Arc;
use crate::tcp::claims::{Claim, Subject};

/// Each costs a rule, and up to two of the process's descriptors.
const MOST: u64 = 256;
const SHARE_OF_LIMIT: u64 = 32;
/// After this many rules that no `connect` used, `bind` installs no more until the next sweep.
const MOST_WASTED: u32 = 64;

#[derive(Default)]
pub(super) struct ChosenPorts {
    steered: HashMap<SocketAddr, Steered>,
    /// By port: the flows begun from it, and whether their sockets shared it. Until they have left
    /// TIME_WAIT they are in the way of `bind`, and the kernel does not know.
    begun: HashMap<u16, SmallVec<[(Flow, bool); 1]>>,
    wasted: u32,
}

struct Steered {
    /// Each [`Lease`] has a reference. It says that the program will likely bind the port again, so
    /// the rule may outlast them until the next sweep.
    lingers: Arc<AtomicBool>,
    /// The rule is in force.
    is_ready: bool,
    is_used: bool,
    /// A SYN has come, so there may be a listener.
    has_clients: bool,
    /// The kernel had no socket on the port once the rule was in force, and no frame has come for one.
    is_alone: bool,
    /// `None` once a listener is about to have the rule.
    claim: Option<Claim>,
}

/// Keeps one address and port steered to a lane. It may be dropped under any lock.
pub struct Lease {
    pub lane: &'static Lane,
    pub local: SocketAddr,
    lingers: Arc<AtomicBool>,
}

/// Why a connection does not begin on a lane.
pub enum Refusal {
    Kernel(Reason),
    /// `connect` fails.
    Error(Errno),
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Refusal::Kernel(reason)
    }
}

impl Lease {
    pub fn set_lingers(&self, lingers: bool) {
        self.lingers.store(lingers, Relaxed);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.lingers.load(Relaxed) {
            self.lane.request_work();
        }
    }
}

impl Steered {
    fn is_leased(&self) -> bool {
        Arc::strong_count(&self.lingers) > 1
    }
}

impl ChosenPorts {
    /// The ends that need a rule.
    pub fn ends(&self) -> impl Iterator<Item = SocketAddr> {
        self.steered.keys().copied()
    }

    #[inline]
    pub fn has(&self, local: SocketAddr) -> bool {
        !self.steered.is_empty() && self.steered.contains_key(&local)
    }

    /// Whether a frame of no connection of ours must be kept from the kernel, which would reset a
    /// connection that another preloaded process carries.
    #[cold]
    pub fn withholds(&mut self, lane: &Lane, flow: &Flow, frame: &[u8]) -> bool {
        let Some(steered) = self.steered.get_mut(&flow.local) else {
            return false;
        };
        let is_opening = is_opening(flow, frame);
        steered.has_clients |= is_opening;
        if is_opening || !steered.is_leased() {
            steered.lingers.store(false, Relaxed);
            lane.request_work();
        }
        let kernel_has = || {
            lane.host
                .diag
                .lock()
                .has_connection(flow, lane.interface.index)
        };
        let is_kernels = is_opening || kernel_has().unwrap_or(true);
        steered.is_alone &= !is_kernels;
        // Passed on, it comes from loopback, so the firewall must be asked first.
        let packet = frame.get(ETHERNET_HEADER..).unwrap_or_default();
        !is_kernels || (!is_opening && !lane.admits(flow, packet, true))
    }
}

/// Whether a valid frame is a SYN without an ACK.
fn is_opening(flow: &Flow, frame: &[u8]) -> bool {
    const FLAGS: usize = 13;
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    let ip_len = match (flow.local, frame.get(ETHERNET_HEADER)) {
        (SocketAddr::V4(_), Some(first)) => usize::from(first & 0xf) * 4,
        _ => 40,
    };
    (frame.get(ETHERNET_HEADER + ip_len + FLAGS)).is_some_and(|flags| flags & (SYN | ACK) == SYN)
}

/// Whether a socket that is bound to `name` has `local`.
pub fn covers(name: &ListenAddress, local: SocketAddr) -> bool {
    let has_family = if local.is_ipv4() {
        name.ipv4
    } else {
        name.ipv6
    };
    name.port == local.port() && name.address.map_or(has_family, |ip| ip == local.ip())
}

impl State {
    /// The lane's ends that a socket has if it is bound to `name`.
    pub fn ends_of(&self, name: &ListenAddress) -> SmallVec<[SocketAddr; 4]> {
        let sources = self
            .paths
            .sources
            .iter()
            .filter(|&&ip| self.has_address(ip));
        let ends = sources.map(|&ip| SocketAddr::new(ip, name.port));
        ends.filter(|&end| covers(name, end)).collect()
    }

    pub fn steers(&self, name: &ListenAddress) -> bool {
        self.ends_of(name).iter().any(|&end| self.chosen.has(end))
    }

    /// Whether no socket of the kernel's can have a flow from `local`, but for those handed off.
    pub fn is_alone_on(&self, local: SocketAddr) -> bool {
        self.chosen
            .steered
            .get(&local)
            .is_some_and(|it| it.is_alone)
    }

    /// Drops the claims on a port, but keeps its rules for the listener that is about to need them.
    pub fn cede_chosen_port(&mut self, name: &ListenAddress) {
        let ceded = (self.chosen.steered.iter_mut()).filter(|(end, _)| covers(name, **end));
        ceded.for_each(|(_, it)| it.claim = None);
    }

    /// Whether a connection from any chosen port may be in the way of a `bind`.
    pub fn has_remains(&self) -> bool {
        !self.chosen.begun.is_empty()
    }

    /// Whether the remains of a connection keep a socket from binding `name`.
    pub fn has_remains_on(&self, name: &ListenAddress, is_shared: impl Fn() -> bool) -> bool {
        let mut begun = self.chosen.begun.get(&name.port).into_iter().flatten();
        begun.any(|(flow, was_shared)| {
            covers(name, flow.local) && self.stack.knows(flow) && !(*was_shared && is_shared())
        })
    }

    /// Whether the program still holds a connection on `flow` that has ended.
    pub fn holds_ended(&self, flow: &Flow) -> bool {
        let mut held = self
            .connections
            .iter()
            .filter(|it| self.stack.flow(it.id) == *flow);
        held.any(|it| !steering::is_live(self.stack.state(it.id)))
    }

    /// Starts a handshake from a port of the program's own.
    pub fn connect_from(
        &mut self,
        now: Instant,
        route: &Route,
        flow: Flow,
        options: &Options,
        is_shared: bool,
    ) -> Result<ConnectionId, Refusal> {
        let is_ours = self.has_address(route.source) && !self.unmatched.is_kernels(&flow);
        let steered = self.chosen.steered.get_mut(&flow.local);
        let Some(steered) = steered.filter(|it| it.is_ready && is_ours) else {
            return Err(match self.stack.vacate(&flow) {
                true => Reason::OwnPort.into(),
                false => Refusal::Error(Errno::ADDRNOTAVAIL),
            });
        };
        let path = self.paths.to(&mut self.lane.host.network.lock(), route);
        let outcome = match self.stack.connect(now, flow, path, options) {
            Err(ConnectError::FlowInUse) if self.stack.vacate(&flow) => {
                self.stack.connect(now, flow, path, options)
            }
            outcome => outcome,
        };
        let id = outcome.map_err(|error| match error {
            ConnectError::FlowInUse => Refusal::Error(Errno::ADDRNOTAVAIL),
            ConnectError::NoMemory => Reason::Limit.into(),
        })?;
        steered.is_used = true;
        let begun = self.chosen.begun.entry(flow.local.port()).or_default();
        begun.retain(|(other, _)| *other != flow);
        begun.push((flow, is_shared));
        Ok(id)
    }

    /// Leases those of `ends` that are steered.
    fn lease(&self, ends: &[SocketAddr]) -> SmallVec<[Lease; 1]> {
        let lease = |&local: &SocketAddr| {
            let steered =
                (self.chosen.steered.get(&local)).filter(|it| it.is_ready && it.claim.is_some())?;
            let (lane, lingers) = (self.lane, Arc::clone(&steered.lingers));
            Some(Lease {
                lane,
                local,
                lingers,
            })
        };
        ends.iter().filter_map(lease).collect()
    }
}

impl TcpLane {
    /// Steers the ends of `socket`, which is bound to `name`, as far as that harms nobody.
    pub fn lease(
        &self,
        name: &ListenAddress,
        socket: &File,
        is_shared: bool,
    ) -> SmallVec<[Lease; 1]> {
        let state = self.lock_only();
        let ends = state.ends_of(name);
        let leases = state.lease(&ends);
        let (count, wasted) = (state.chosen.steered.len(), state.chosen.wasted);
        drop(state);
        if leases.len() == ends.len() || wasted >= MOST_WASTED {
            return leases;
        }
        let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        let most = MOST.min(limit / SHARE_OF_LIMIT) as usize;
        if count >= most {
            self.give_up_chosen_ports(|_, it| !it.is_leased());
        }

        let mut rules = self.rules.lock();
        let state = self.lock_only();
        let room = most.saturating_sub(state.chosen.steered.len());
        let new = ends.iter().copied().filter(|&end| !state.chosen.has(end));
        let new: Vec<_> = new.take(room).collect();
        drop(state);
        let claim = |end| Claim::prepare().filter(|it| it.take(Subject::Port(end)).is_ok());
        let claims = Vec::from_iter(new.iter().filter_map(|&end| Some((end, claim(end)?))));
        // A listener looks for claims after it has begun, so one of the two sees the other.
        if claims.is_empty()
            || (is_shared && self.has_kernel_listener(&ends))
            || rules.hold_port(self, name.port, socket).is_err()
        {
            return self.lock_only().lease(&ends);
        }
        let steered = claims.into_iter().map(|(end, claim)| {
            let steered = Steered {
                lingers: Arc::default(),
                is_ready: false,
                is_used: false,
                has_clients: false,
                is_alone: true,
                claim: Some(claim),
            };
            (end, steered)
        });
        self.lock_only().chosen.steered.extend(steered);
        if let Err(error) = steering::update(self, &mut rules) {
            tracing::info!("cannot steer port {}: {error}", name.port);
            self.lock_only().chosen.steered.retain(|_, it| it.is_ready);
            let _ = steering::update(self, &mut rules);
        }
        // Asking now saves `connect` the question. A socket that comes later shows by its frames.
        let has_company = is_shared && self.host.diag.lock().has_port(name.port).unwrap_or(true);
        let mut state = self.lock_only();
        for steered in state.chosen.steered.values_mut().filter(|it| !it.is_ready) {
            steered.is_ready = true;
            steered.is_alone &= !has_company;
        }
        state.lease(&ends)
    }

    /// Whether any process listens on one of `ends`, which have one port. In doubt, it does.
    pub fn has_kernel_listener(&self, ends: &[SocketAddr]) -> bool {
        let Some(port) = ends.first().map(SocketAddr::port) else {
            return false;
        };
        let listeners = self.host.diag.lock().listeners(port);
        let is_theirs = |(name, _): &(ListenAddress, _)| ends.iter().any(|&end| covers(name, end));
        listeners.map_or(true, |listeners| listeners.iter().any(is_theirs))
    }

    /// Makes way for a listener. Connections from the port get a rule each.
    pub fn give_up_chosen_port(&self, name: &ListenAddress) {
        self.give_up_chosen_ports(|end, _| covers(name, end));
    }

    /// Removes the rules that sockets have left, and those that are in a listener's way.
    pub(super) fn tidy_chosen_ports(&self) {
        let mut state = self.lock_for_service();
        let called = (state.chosen.steered.iter_mut())
            .filter_map(|(&end, it)| std::mem::take(&mut it.has_clients).then_some(end));
        let mut listening: Vec<_> = called.collect();
        drop(state);
        listening.retain(|&end| self.has_kernel_listener(&[end]));
        self.give_up_chosen_ports(|end, it| {
            listening.contains(&end) || !(it.is_leased() || it.lingers.load(Relaxed))
        });
    }

    pub(super) fn sweep_chosen_ports(&self) {
        self.give_up_chosen_ports(|_, it| !it.is_leased());
        let mut locked = self.lock_for_service();
        let State { chosen, stack, .. } = &mut *locked;
        chosen.wasted = 0;
        chosen.begun.retain(|_, begun| {
            begun.retain(|(flow, _)| stack.knows(flow));
            !begun.is_empty()
        });
    }

    pub(super) fn give_up_all_chosen_ports(&self) {
        self.give_up_chosen_ports(|_, _| true);
    }

    fn give_up_chosen_ports(&self, choose: impl Fn(SocketAddr, &Steered) -> bool) {
        if !(self.lock_for_service().chosen.steered.iter()).any(|(&end, it)| choose(end, it)) {
            return;
        }
        let mut rules = self.rules.lock();
        let mut state = self.lock_for_service();
        let chosen = &mut state.chosen;
        // Their claims last until their rules are gone.
        let leaving: Vec<_> = (chosen.steered.extract_if(|&end, it| choose(end, it))).collect();
        chosen.wasted += leaving.iter().filter(|(_, it)| !it.is_used).count() as u32;
        drop(state);
        if let Err(error) = steering::update(self, &mut rules) {
            tracing::info!(
                "cannot change the rules of {}: {error}",
                self.interface.name
            );
        }
    }
}
