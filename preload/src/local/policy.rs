//! Which connections may move to shared memory: the settings, the rule file and the firewall.

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use warmwire_host::network::{Flow, Judgement, Network, Packets, own_addresses};
use warmwire_host::rules::Rules;

use super::memory;
use crate::descriptors::Reason;
use crate::lane::Host;
use crate::sys::settings::settings;
use crate::sys::sync::Mutex;
use crate::sys::{self, Instant, io_uring};

/// How often a process without an engine reads the host's addresses, at most.
const ADDRESS_LIFETIME: Duration = Duration::from_secs(1);
/// The index of `lo` in every namespace.
const LOOPBACK: u32 = 1;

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
    may_fault: OnceLock<bool>,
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
            return host.network.lock().has_address(ip);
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
        } else if *self.may_fault.get_or_init(memory::may_fault) {
            return Err(Reason::Limit.naming("shared memory is unsafe with vm.overcommit_memory=2"));
        }
        match self.open_host() {
            _ if settings().bypass_firewall => {}
            Some(host) => host.refresh_network(),
            None => _ = self.network.lock().as_mut().map(Network::refresh),
        }
        self.judge(flow)
    }

    /// Fails if a rule, as they were last read, could act on the flow's later packets, or if there is a
    /// sign of rules that the process may not read.
    pub fn judge(&self, flow: &Flow) -> Result<(), Reason> {
        if settings().bypass_firewall {
            return Ok(());
        } else if let Some(host) = self.open_host() {
            return judge(&mut host.network.lock(), flow);
        }
        let mut slot = self.network.lock();
        let network = match &mut *slot {
            Some(network) => network,
            None => slot.insert(Network::open().map_err(|error| {
                Reason::Firewall.naming(format_args!("it cannot be read: {error}"))
            })?),
        };
        judge(network, flow)
    }

    /// Without an engine: what becomes readable when the firewall may have changed. Nothing tells a
    /// process that cannot read the rules.
    pub fn firewall_descriptors(&self) -> Vec<RawFd> {
        let network = self.network.lock();
        let readable = network.iter().filter(|network| network.has_read_firewall());
        readable.flat_map(Network::descriptors).collect()
    }

    /// Without an engine: reads the rules, or their signs, again. True if they have changed since the
    /// last call.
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
