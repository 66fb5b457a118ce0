//! Which connections may move to shared memory: the settings, the rule file and the firewall.

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use warmwire_host::network::{Flow, Judgement, Network, Packets, own_addresses};
use warmwire_host::rules::Rules;

use crate::descriptors::Reason;
use crate::lane::Host;
use crate::sys::settings::settings;
use crate::sys::sync::Mutex;
use crate::sys::{self, Instant, io_uring};

/// How often a process without an engine reads the host's addresses, at most.
const ADDRESS_LIFETIME: Duration = Duration::from_secs(1);
/// The index of `lo` in every namespace.
const LOOPBACK: u32 = 1;
/// Behind a firewall that we cannot read, a connection returns to the kernel after this long, so that
/// a ban acts. Each other connection adds to that, which keeps the moves under 5% of a core.
const STAY: Duration = Duration::from_secs(2);
const STAY_PER_CONNECTION: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Policy {
    /// No new connection is followed. A forked child inherits that.
    is_off: AtomicBool,
    rules: OnceLock<&'static Rules>,
    /// Set if the process has an engine, which then keeps the addresses and the firewall current.
    pub host: OnceLock<&'static Host>,
    addresses: Mutex<(Vec<IpAddr>, Instant)>,
    /// Without an engine: opened for the first peer that turns out to be preloaded.
    network: Mutex<Option<Network>>,
    /// The version of its rules that the connections were last held against.
    reviewed: AtomicU64,
    /// There are signs of a firewall, but the process may not read its rules.
    has_hidden_firewall: AtomicBool,
}

impl Policy {
    pub fn inherit(&self, parent: &Policy) {
        self.is_off.store(parent.is_off.load(Relaxed), Relaxed);
        (parent.rules.get().into_iter()).for_each(|rules| self.obey(rules));
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        settings().same_host() && !self.is_off.load(Relaxed)
    }

    pub fn switch_off(&self) {
        self.is_off.store(true, Relaxed);
    }

    pub fn obey(&self, rules: &'static Rules) {
        let _ = self.rules.set(rules);
    }

    pub fn has_rules(&self) -> bool {
        self.rules.get().is_some()
    }

    fn open_host(&self) -> Option<&'static Host> {
        self.host.get().copied().filter(|host| host.is_open())
    }

    /// Whether a connection to or from `ip` stays on this host.
    #[inline]
    pub fn is_own(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        if ip.is_loopback() || ip.is_unspecified() {
            return true;
        }
        if let Some(host) = self.open_host() {
            return (host.network.lock().links()).any(|link| link.addresses.contains(&ip));
        }
        let ((addresses, expiry), now) = (&mut *self.addresses.lock(), sys::now());
        if now >= *expiry {
            (*addresses, *expiry) = (own_addresses().unwrap_or_default(), now + ADDRESS_LIFETIME);
        }
        addresses.contains(&ip)
    }

    pub fn check_rules(&self, flow: &Flow, is_client: bool) -> Result<(), Reason> {
        let rules = self.rules.get().ok_or(Reason::Local)?;
        let forbidding = match is_client {
            true => rules.forbid_client(flow.remote, flow.local),
            false => rules.forbid_server(flow.local, &[]),
        };
        forbidding.map_or(Ok(()), |rule| {
            Err(Reason::Rule.naming(format_args!("line {}", rule.line)))
        })
    }

    /// The checks that are too costly until the peer has turned out to be preloaded.
    pub fn check_move(&self, flow: &Flow) -> Result<(), Reason> {
        // We would not see its requests, which would miss the bytes in a ring.
        if io_uring::is_built_in() {
            return Err(Reason::IoUring);
        }
        match self.open_host() {
            _ if settings().bypass_firewall => {}
            Some(host) => host.refresh_network(),
            None => _ = self.network.lock().as_mut().map(Network::refresh),
        }
        self.judge(flow)
    }

    /// Fails if a rule, as they were last read, could act on the flow's later packets.
    pub fn judge(&self, flow: &Flow) -> Result<(), Reason> {
        if settings().bypass_firewall {
            return Ok(());
        } else if let Some(host) = self.open_host() {
            return self.judge_by(&mut host.network.lock(), flow);
        }
        let mut slot = self.network.lock();
        let network = match &mut *slot {
            Some(network) => network,
            None => slot.insert(Network::open().map_err(|error| {
                Reason::Firewall.naming(format_args!("it cannot be read: {error}"))
            })?),
        };
        self.judge_by(network, flow)
    }

    /// Docker and ufw leave the signs of a firewall on most hosts, and let loopback alone. So where
    /// the rules cannot be read, the packets that have just passed count as their consent for a while.
    fn judge_by(&self, network: &mut Network, flow: &Flow) -> Result<(), Reason> {
        let verdict = judge(network, flow);
        let is_hidden = verdict.is_err() && !network.has_read_firewall();
        self.has_hidden_firewall.store(is_hidden, Relaxed);
        if is_hidden { Ok(()) } else { verdict }
    }

    /// How long a connection that has just been judged may stay in shared memory, beside so many others.
    pub fn longest_stay(&self, others: usize) -> Option<Duration> {
        (self.has_hidden_firewall.load(Relaxed)).then(|| STAY + STAY_PER_CONNECTION * others as u32)
    }

    /// Without an engine: what becomes readable when the firewall may have changed. Nothing tells a
    /// process that cannot read the rules.
    pub fn firewall_descriptors(&self) -> Vec<RawFd> {
        let network = self.network.lock();
        let readable = network.iter().filter(|network| network.has_read_firewall());
        readable.flat_map(Network::descriptors).collect()
    }

    /// Takes in what those descriptors announce. True if the rules have changed since the last call.
    pub fn refresh_firewall(&self) -> bool {
        self.network.lock().as_mut().is_some_and(|network| {
            network.refresh();
            let version = network.firewall_version();
            self.reviewed.swap(version, Relaxed) != version
        })
    }
}

/// Each packet leaves by loopback and comes back in, as those that a lane forwards do.
fn judge(network: &mut Network, flow: &Flow) -> Result<(), Reason> {
    let (local, remote) = (flow.remote, flow.local);
    [*flow, Flow { local, remote }].iter().try_for_each(|flow| {
        match network.judge(flow, LOOPBACK, Packets::Forwarded, 0) {
            Judgement::Accepted => Ok(()),
            Judgement::Kernel(rule) | Judgement::Refused(rule, _) => {
                Err(Reason::Firewall.naming(rule))
            }
            _ => Err(Reason::Firewall),
        }
    })
}
