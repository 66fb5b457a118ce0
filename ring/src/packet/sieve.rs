//! The exact rules, for a ring whose socket filter lets more through than they describe.
//!
//! A filter cannot hold thousands of flows, so beyond a few it takes whole groups of them. The
//! receiver then checks each frame here, and discards those of the group's other flows.

use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::steering::{Pattern, Transport};
use crate::{DatagramRule, Rule, frame};

#[derive(Default)]
pub struct Sieve {
    /// A bit for each transport. Never cleared, since frames that a wide filter took may still wait
    /// in the ring.
    needed_for: AtomicU8,
    has_retired: AtomicBool,
    rules: Mutex<Rules>,
}

#[derive(Default)]
struct Rules {
    ports: BTreeSet<Rule>,
    flows: HashSet<Rule>,
    excluded: HashSet<Rule>,
    /// Rules that were removed, and flows that were excluded, since the ring was last empty.
    /// The frames that had arrived for them are still due.
    retired: Vec<Rule>,
    datagrams: BTreeSet<DatagramRule>,
    retired_datagrams: BTreeSet<DatagramRule>,
}

impl Sieve {
    #[inline]
    pub fn is_needed(&self) -> bool {
        self.needed_for.load(Relaxed) != 0
    }

    /// Call it before the filter is widened.
    pub fn switch_on(&self, transport: Transport) {
        self.needed_for.fetch_or(1 << transport as u8, SeqCst);
    }

    fn is_needed_for(&self, transport: Transport) -> bool {
        self.needed_for.load(Relaxed) & 1 << transport as u8 != 0
    }

    pub fn add(&self, patterns: &[Pattern]) {
        let mut rules = self.lock();
        for pattern in patterns.iter().filter(|it| !it.is_group()) {
            match (pattern.transport, pattern.remote) {
                (Transport::Tcp, None) => rules.ports.insert(pattern.into()),
                (Transport::Tcp, Some(_)) => rules.flows.insert(pattern.into()),
                (Transport::Udp, _) => rules.datagrams.insert(pattern.into()),
            };
        }
    }

    pub fn remove(&self, patterns: &[Pattern]) {
        let mut rules = self.lock();
        for pattern in patterns {
            if pattern.transport == Transport::Tcp {
                let rule = pattern.into();
                rules.ports.remove(&rule);
                rules.flows.remove(&rule);
                self.retire(&mut rules, rule);
            } else if rules.datagrams.remove(&pattern.into()) && self.is_needed_for(Transport::Udp)
            {
                rules.retired_datagrams.insert(pattern.into());
                self.has_retired.store(true, Relaxed);
            }
        }
    }

    pub fn exclude(&self, flows: &[Pattern]) {
        let mut rules = self.lock();
        for flow in flows.iter().map(Rule::from) {
            rules.excluded.insert(flow);
            self.retire(&mut rules, flow);
        }
    }

    pub fn include(&self, flows: &[Pattern]) {
        let mut rules = self.lock();
        for flow in flows.iter().map(Rule::from) {
            rules.excluded.remove(&flow);
        }
    }

    /// `head` is the start of a frame that the filter has passed.
    pub fn passes(&self, head: &[u8]) -> bool {
        let transport = match frame::protocol(head) {
            Some(frame::TCP) => Transport::Tcp,
            _ if frame::is_to_group(head) => return true,
            _ => Transport::Udp,
        };
        if !self.is_needed_for(transport) {
            return true;
        }
        ends(head).is_some_and(|(local, remote)| match transport {
            Transport::Tcp => self.passes_segment(local, remote),
            Transport::Udp => self.passes_datagram(local, remote),
        })
    }

    fn passes_datagram(&self, local: SocketAddr, remote: SocketAddr) -> bool {
        let rules = self.lock();
        [
            DatagramRule::Port { local },
            DatagramRule::Flow { local, remote },
        ]
        .iter()
        .any(|rule| rules.datagrams.contains(rule) || rules.retired_datagrams.contains(rule))
    }

    fn passes_segment(&self, local: SocketAddr, remote: SocketAddr) -> bool {
        let (rules, flow) = (self.lock(), Rule::Flow { local, remote });
        let matches = |rule: &Rule| rule.matches(local, remote);
        rules.flows.contains(&flow)
            || (rules.ports.iter().any(matches) && !rules.excluded.contains(&flow))
            || rules.retired.iter().any(matches)
    }

    /// Forgets the retired rules, if `is_ring_empty` holds while none can be added.
    pub fn forget_retired(&self, is_ring_empty: impl FnOnce() -> bool) {
        if self.has_retired.load(Relaxed) {
            let mut rules = self.lock();
            if is_ring_empty() {
                rules.retired.clear();
                rules.retired_datagrams.clear();
                self.has_retired.store(false, Relaxed);
            }
        }
    }

    fn retire(&self, rules: &mut Rules, rule: Rule) {
        if self.is_needed_for(Transport::Tcp) {
            rules.retired.push(rule);
            self.has_retired.store(true, Relaxed);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Rules> {
        self.rules.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The destination and the source of a TCP or UDP frame.
fn ends(head: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    fn pair<const LEN: usize>(bytes: &[u8], at: usize) -> Option<[[u8; LEN]; 2]> {
        bytes.get(at..)?.as_chunks().0.first_chunk().copied()
    }
    let packet = head.get(frame::ETHERNET_HEADER..)?;
    let ([source, destination], ports) = if frame::is_ipv6(head) {
        (pair::<16>(packet, 8)?.map(IpAddr::from), frame::IPV6_HEADER)
    } else {
        let addresses = pair::<4>(packet, 12)?.map(IpAddr::from);
        (addresses, usize::from(packet[0] & 0xf) * 4)
    };
    let [from, to] = pair(packet, ports)?.map(u16::from_be_bytes);
    Some(((destination, to).into(), (source, from).into()))
}
