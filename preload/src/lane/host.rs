//! What all of a process's lanes share: its session with the keeper, and its copy of the network.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::*};

use rustix::thread::CapabilitySet;
use warmwire_host::diag::Diag;
use warmwire_host::keeper::{Privileges, Session};
use warmwire_host::network::{Changes, Network, NoRoute, Route, RouteQuery};
use warmwire_host::rules::Rules;
use warmwire_host::sysctl::{self, TcpDefaults};

use super::datagram_rules::Proofs;
use super::firewall::Firewall;
use super::news::News;
use super::{ServiceEvents, Topic};
use crate::descriptors::Reason;
use crate::sys::kernel;
use crate::sys::sync::{self, Mutex};

pub struct Host {
    pub keeper: Session,
    pub privileges: Privileges,
    pub defaults: TcpDefaults,
    /// The rule file.
    pub rules: &'static Rules,
    pub network: Mutex<Network>,
    pub diag: Mutex<Diag>,
    pub service: ServiceEvents,
    /// Some lane has [delegated its rules](super::Lane::delegates_rules), and so a child's can too.
    pub has_used_verbs: AtomicBool,
    /// New sockets may be offloaded.
    is_open: AtomicBool,
    pub(super) has_heavy_fence: bool,
    pub firewall: Firewall,
    pub(super) proofs: Proofs,
    pub(super) news: Mutex<Option<News>>,
    /// What the service thread has yet to act on.
    changes: Mutex<Changes>,
}

impl Host {
    pub fn new(keeper: Session, network: Network, rules: &'static Rules) -> io::Result<Self> {
        let service = ServiceEvents::new()?;
        service.watch(keeper.descriptor(), Topic::KeeperGone);
        Ok(Self {
            privileges: keeper.privileges(),
            keeper,
            defaults: sysctl::tcp_defaults(),
            rules,
            network: Mutex::new(network),
            diag: Mutex::new(Diag::open()?),
            service,
            has_used_verbs: AtomicBool::new(false),
            is_open: AtomicBool::new(false),
            has_heavy_fence: sync::register_heavy_fence(),
            firewall: Firewall::default(),
            proofs: Proofs::default(),
            news: Mutex::new(None),
            changes: Mutex::default(),
        })
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }

    /// Says whether new sockets may be offloaded. Gives what held before.
    pub fn set_open(&self, is_open: bool) -> bool {
        self.is_open.swap(is_open, AcqRel)
    }

    /// Whether this process, or else a living keeper, has the privilege for a hand-off.
    pub fn can_hand_off(&self) -> bool {
        self.privileges.net_admin
            && (self.has_keeper() || kernel::has_capability(CapabilitySet::NET_ADMIN))
    }

    pub fn has_keeper(&self) -> bool {
        !kernel::is_ready(self.keeper.descriptor(), libc::POLLRDHUP)
    }

    /// The route for a new socket, unless the kernel must carry that.
    pub fn route(&self, query: &RouteQuery) -> Result<Route, Reason> {
        self.catch_up();
        let mut network = self.network.lock();
        let route = network.route(query).map_err(reason_for)?;
        match network.firewall_barrier(route.source.is_ipv6()) {
            Some(rule) if self.obeys_firewall() => Err(Reason::Firewall.naming(rule)),
            _ => Ok(route),
        }
    }

    /// The [same for UDP](Network::route_datagrams), which leaves the firewall to
    /// [`judge_datagrams`](Self::judge_datagrams).
    pub fn route_datagrams(&self, query: &RouteQuery) -> Result<Route, Reason> {
        self.catch_up();
        (self.network.lock().route_datagrams(query)).map_err(reason_for)
    }

    /// [Asks the kernel](Network::path_mtu) for the largest IP packet that UDP can send there.
    pub fn path_mtu(&self, query: &RouteQuery) -> Option<u32> {
        self.network.lock().path_mtu(query)
    }

    /// Reads the host's changes now, and leaves their consequences to the service thread.
    pub fn refresh_network(&self) {
        self.read_changes(&mut self.network.lock());
    }

    /// The same for what the kernel has announced. A connection that opens after a change must obey
    /// it, however late the service thread is.
    pub fn catch_up(&self) {
        let mut network = self.network.lock();
        let is_quiet = (self.news.lock().as_ref()).is_some_and(|news| news.is_quiet(&network));
        if !is_quiet && network.has_news() {
            self.read_changes(&mut network);
        }
    }

    /// Has the service thread act as if all might have changed.
    pub fn review_everything(&self) {
        let mut due = self.changes.lock();
        (due.links, due.addresses, due.routes, due.firewall) = (true, true, true, true);
        self.service.wake_soon();
    }

    /// The changes that nobody has acted on yet.
    pub fn take_changes(&self) -> Changes {
        std::mem::take(&mut *self.changes.lock())
    }

    /// Has the service thread act as if the firewall had changed.
    pub(super) fn request_firewall_review(&self) {
        self.changes.lock().firewall = true;
        self.service.wake_soon();
    }

    fn read_changes(&self, network: &mut Network) {
        let mut changes = network.refresh_through(self.firewall_reader());
        let review = self.review_firewall(network);
        changes.firewall = review.has_changed;
        if let Some(filtering) = review.cause {
            tracing::warn!(
                "new sockets stay on the kernel: {filtering}; WARMWIRE_BYPASS_FIREWALL=1 offloads all the same"
            );
        }
        if changes != Changes::default() {
            let mut due = self.changes.lock();
            if *due == Changes::default() {
                self.service.wake_soon();
            }
            due.links |= changes.links;
            due.addresses |= changes.addresses;
            due.routes |= changes.routes;
            due.neighbours |= changes.neighbours;
            due.firewall |= changes.firewall;
        }
    }
}

fn reason_for(why: NoRoute) -> Reason {
    match why {
        NoRoute::Local => Reason::Local,
        _ => Reason::NoRoute,
    }
}
