//! `bind` and `connect`, and when a port is worth steering.
//!
//! A rule takes about a millisecond to add, which a socket that is made for one query must not pay.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use rustix::io::Result;
use rustix::net;
use warmwire_host::rules::Rule;

use super::{Place, Standing, State, by_lane};
use crate::descriptors::Reason;
use crate::lane::Host;
use crate::sys::{self, Instant, kernel};
use crate::udp::address::{End, scope_of};

/// An answer that takes longer loses little by waiting for the next look at the kernel's descriptors.
const QUICK_ANSWER: Duration = Duration::from_millis(2);
/// A socket that has been silent for this long after `bind` is a server's.
const LISTENING: Duration = Duration::from_millis(20);
/// One that has received this many datagrams is busy.
pub const BUSY: u64 = 8;
/// One that has had more than a query's answers is slow, but lasts, once it is this old.
const ANSWERS: u64 = 2;
const LASTING: Duration = Duration::from_secs(2);
/// After this many sockets in a row that `bind` steered for one query, it steers no more.
const MOST_WASTED: u32 = 4;

/// What a process has learnt about its sockets' lives.
#[derive(Default)]
pub struct Pacing {
    wasted: AtomicU32,
}

pub fn obey(forbidding: Option<&Rule>) -> std::result::Result<(), Reason> {
    forbidding.map_or(Ok(()), |rule| {
        Err(Reason::Rule.naming(format_args!("line {}", rule.line)))
    })
}

impl State {
    /// `apply` makes the program's own call.
    pub(super) fn bind(
        &mut self,
        address: Option<SocketAddr>,
        apply: &dyn Fn(RawFd) -> Result<()>,
    ) -> Result<()> {
        let inode = (self.options.may_share_port().then(|| self.read_inode())).flatten();
        inode.inspect(|&inode| self.udp.rivals.let_pass(inode));
        let outcome = self.bind_and_steer(address, apply);
        inode.inspect(|&inode| self.udp.rivals.end_passage(inode));
        outcome
    }

    fn bind_and_steer(
        &mut self,
        address: Option<SocketAddr>,
        apply: &dyn Fn(RawFd) -> Result<()>,
    ) -> Result<()> {
        let any_port = address.filter(|it| it.port() == 0 && scope_of(it) == 0);
        let for_pool = any_port.filter(|it| !it.ip().to_canonical().is_loopback());
        if !for_pool.is_some_and(|address| self.bind_to_pool(address)) {
            self.file.with_fd(apply)?;
            self.read_place();
        }
        let Some(local) = self.place.local else {
            return Ok(());
        };
        let is_chosen = address.is_some_and(|it| it.port() != 0);
        if let Err(reason) = self.check_receiver(local, is_chosen) {
            self.hand_off(reason);
            return Ok(());
        }
        let is_known = |host: &Host| !host.defaults.ephemeral.contains(&local.port());
        let is_service = self.udp.host().is_some_and(is_known)
            && self.udp.pacing.wasted.load(Relaxed) < MOST_WASTED;
        // A port's other sockets cannot be steered unless this one is.
        self.is_due |= is_chosen && (is_service || self.options.may_share_port());
        self.after_move();
        if !self.is_due && self.rules.is_empty() {
            self.udp.wake_in(LISTENING);
        }
        Ok(())
    }

    fn check_receiver(
        &self,
        local: SocketAddr,
        is_chosen: bool,
    ) -> std::result::Result<(), Reason> {
        if local.ip().is_loopback() {
            return Err(Reason::Local);
        }
        let has_rules = |host: &&Host| !host.rules.for_datagrams().is_empty();
        let Some(host) = self.udp.host().filter(has_rules).filter(|_| is_chosen) else {
            return Ok(());
        };
        let network = host.network.lock();
        let own = network.links().flat_map(|link| &link.addresses).copied();
        let own: Vec<_> = own
            .filter(|&ip| !ip.is_loopback() && self.answers(ip))
            .collect();
        obey(host.rules.forbid_receiver(local, &own))
    }

    pub(super) fn connect(
        &mut self,
        peer: Option<SocketAddr>,
        apply: &dyn Fn(RawFd) -> Result<()>,
    ) -> Result<()> {
        let peer = peer.map(|peer| End::from(peer).get());
        let refusal = |state: &Self| {
            let (peer, host) = (peer?, state.udp.host());
            let local = state.place.local.unwrap_or((state.wildcard(), 0).into());
            match peer.ip().is_loopback() {
                true => Some(Reason::Local),
                false => obey(host?.rules.forbid_connected(peer, local)).err(),
            }
        };
        if peer.is_some() && refusal(self).is_none() {
            self.bind_to_pool((self.wildcard(), 0).into());
        }
        // The datagrams that have come are sorted by the old addresses.
        self.own_lanes().for_each(|lane| drop(lane.lock_drained()));
        let outcome = self.file.with_fd(apply);
        self.read_place();
        match refusal(self).filter(|_| outcome.is_ok()) {
            Some(reason) => self.hand_off(reason),
            None => self.after_move(),
        }
        outcome
    }

    /// Gives a socket without a port one, as its first send does.
    pub(super) fn ensure_port(&mut self) -> Option<SocketAddr> {
        let any = SocketAddr::new(self.wildcard(), 0);
        if self.place.local.is_none() {
            if !self.bind_to_pool(any) {
                // It fails if the kernel has sent for the socket.
                let _ = self.file.with_fd(|fd| net::bind(kernel::borrow(fd), &any));
                self.read_place();
            }
            self.after_move();
        }
        self.place.local
    }

    fn wildcard(&self) -> IpAddr {
        match self.is_v6 {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => Ipv4Addr::UNSPECIFIED.into(),
        }
    }

    /// Binds to this address and a port that is steered already. False if nothing has changed.
    fn bind_to_pool(&mut self, mut address: SocketAddr) -> bool {
        let is_plain = !self.options.may_share_port() && !self.options.has_port_range;
        let is_new = self.place.local.is_none() && self.sent.kernel == 0 && self.place.device == 0;
        let may_take = is_plain && is_new && self.carrying_host().is_ok();
        let Some((port, rules)) = may_take.then(|| self.udp.pool.take()).flatten() else {
            return false;
        };
        for (lane, rules) in by_lane(self.udp, &rules) {
            // What came before was for nobody.
            let mut locked = lane.lock();
            locked.drain();
            locked.note_hidden(&rules);
        }
        address.set_port(port);
        if self
            .file
            .with_fd(|fd| net::bind(kernel::borrow(fd), &address))
            .is_err()
        {
            self.udp.pool.retire(self.udp, rules);
            return false;
        }
        self.place.local = Some(End::from(address).get());
        self.place.is_v6_only = self.is_v6_only();
        self.bound_at = sys::now();
        by_lane(self.udp, &rules).for_each(|(lane, _)| self.add_endpoint(lane));
        self.rules = rules;
        true
    }

    fn is_v6_only(&self) -> bool {
        self.is_v6 && self.int_option(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY) != 0
    }

    pub(super) fn read_place(&mut self) {
        let names = self.file.with_fd(|fd| {
            let socket = kernel::borrow(fd);
            let peer = net::getpeername(socket).ok().flatten();
            let local = SocketAddr::try_from(net::getsockname(socket)?)?;
            Ok((local, peer.and_then(|peer| SocketAddr::try_from(peer).ok())))
        });
        let Ok((local, peer)) = names else {
            return;
        };
        if self.place.local.is_none() {
            self.bound_at = sys::now();
        }
        // An address with a scope binds the socket to its interface.
        let may_be_tied = self.place.device != 0 || self.is_v6;
        let device = may_be_tied.then(|| self.int_option(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX));
        self.place = Place {
            local: (local.port() != 0).then(|| End::from(local).get()),
            peer: peer.map(End::from),
            device: device.unwrap_or(0) as u32,
            is_v6_only: self.is_v6_only(),
        };
    }

    /// Acts on new addresses.
    pub(super) fn after_move(&mut self) {
        self.note_change();
        self.update_endpoints();
        self.is_due |= !self.groups.is_empty() && self.place.local.is_some();
        if self.is_due {
            self.release_groups(|_| true);
            self.review();
        }
    }

    /// Whether it is new and has sent on a ring, but the answer must come by the kernel.
    pub(super) fn is_unsteered_query(&self) -> bool {
        let is_unsteered = self.rules.is_empty() && !self.is_due && !self.lanes.is_empty();
        is_unsteered && sys::now() < self.bound_at + QUICK_ANSWER
    }

    /// For the service thread. True if it has taken some time.
    pub fn steer_if_lasting(&mut self, now: Instant) -> bool {
        if self.standing == Standing::Shared && !self.resume() {
            return false;
        }
        if self.place.local.is_none() && self.sent.kernel > 0 {
            self.read_place();
        }
        if self.place.local.is_none() || self.udp.open_host().is_none() {
            return false;
        }
        if self.is_due {
            let is_stale = self.is_stale;
            is_stale.then(|| self.review());
            return is_stale;
        }
        let (age, (received, sent)) = (now.saturating_duration_since(self.bound_at), self.totals());
        let (received, is_silent) = (
            received.kernel + received.ring,
            sent.kernel + sent.ring == 0,
        );
        self.is_due = match self.rules.is_empty() {
            true => {
                received >= BUSY
                    || (received > ANSWERS && age >= LASTING)
                    || (is_silent && age >= LISTENING)
            }
            // Only its own rules remain of the pool's.
            false => age >= LASTING,
        };
        if self.is_due {
            self.udp.pacing.wasted.store(0, Relaxed);
            self.review_thoroughly();
        } else if is_silent && self.rules.is_empty() {
            self.udp.wake_in(LISTENING - age);
        }
        self.is_due
    }

    /// Learns from a steered socket that is closing.
    pub(super) fn note_lifetime(&self) {
        let (received, sent) = self.totals();
        let is_brief = sys::now().saturating_duration_since(self.bound_at) < LASTING;
        let was_query = is_brief && (1..=ANSWERS).contains(&(sent.ring + sent.kernel));
        let wasted = &self.udp.pacing.wasted;
        match was_query && received.ring + received.kernel <= ANSWERS {
            true => _ = wasted.fetch_add(1, Relaxed),
            false => wasted.store(0, Relaxed),
        }
    }
}
