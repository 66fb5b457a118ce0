//! What the kernel would filter, translate or encrypt of the traffic that we take from it.
//!
//! The readers (`nftables`, `legacy`, `ipset`, `ipsec`) make one [`Ruleset`]. `walk` follows a packet
//! through it, and `judge` sums that up for a TCP flow, as `datagrams` does for UDP.

mod bits;
pub mod conntrack;
mod datagrams;
mod expression;
mod ipsec;
mod ipset;
mod judge;
mod legacy;
mod nft_reader;
mod nft_set;
mod nftables;
mod own_tables;
mod packet;
mod proc_file;
mod questions;
mod ruleset;
mod set;
mod walk;
mod xtables;

use std::fmt;
use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};
use warmwire_stack::Flow;

use crate::keeper::Session;
use crate::network::netlink::Subscription;
use conntrack::{Order, Tracked};
use ipsec::Ipsec;
use judge::Judge;
pub use judge::{Judgement, Packets};
use legacy::Legacy;
use nftables::Nftables;
use proc_file::ProcFile;
pub use ruleset::{Rejection, Ruleset};

/// A firewall rule or IPsec policy that offloaded traffic would evade. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Filtering(String);

impl Filtering {
    fn unreadable(subject: &str, error: Errno) -> Filtering {
        Filtering(match error {
            Errno::PERM => format!("{subject} changed, and cannot be read without CAP_NET_ADMIN"),
            other => format!("{subject} cannot be read: {other}"),
        })
    }
}

impl fmt::Display for Filtering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// For IPv4, and for IPv6.
type Verdicts = [Option<Filtering>; 2];

pub struct Firewall {
    nftables: Nftables,
    legacy: [Legacy; 2],
    ipsec: Ipsec,
    /// Only where we cannot follow the rules: the kernel tracks connections just when a rule needs
    /// it to, and anyone may read how many.
    looks_for_tracking: bool,
    /// That number, once its file exists.
    tracked_connections: Option<ProcFile>,
    ruleset: Ruleset,
    /// Counts the changes to the rules.
    version: u64,
    /// The keeper's count, if the rules are its.
    keepers_version: Option<u64>,
    judge: Judge,
    datagrams: datagrams::Judge,
    first_acting: Verdicts,
    barriers: Verdicts,
}

impl Firewall {
    /// Whatever this process may not read is taken from `parent`, whose descriptors are closed.
    pub fn open(parent: Option<&Firewall>) -> Result<Firewall> {
        let inherited = parent.map(|parent| &parent.ruleset);
        let (nftables, nft_rules) =
            Nftables::open(parent.map(|it| (&it.nftables, &it.ruleset.nftables)))?;
        let (ipsec, policies) = Ipsec::open(inherited.map(|it| &it.ipsec))?;
        let mut firewall = Firewall {
            nftables,
            legacy: [0, 1].map(|nth| Legacy::new(nth == 1, parent.map(|it| &it.legacy[nth]))),
            ipsec,
            looks_for_tracking: false,
            tracked_connections: None,
            ruleset: Ruleset {
                ipsec: policies,
                nftables: nft_rules,
                legacy: inherited.map(|it| it.legacy.clone()).unwrap_or_default(),
                ipsets: Default::default(),
            },
            version: 0,
            keepers_version: None,
            judge: Judge::default(),
            datagrams: datagrams::Judge::default(),
            first_acting: Verdicts::default(),
            barriers: Verdicts::default(),
        };
        firewall.poll();
        // Connection tracking may be on only because of rules that the parent has read.
        let explained =
            firewall.nftables.has_tables || firewall.legacy.iter().any(Legacy::has_read_tables);
        firewall.looks_for_tracking = firewall.nftables.is_unsubscribed() && !explained;
        firewall.look_for_tracking();
        firewall.note_change();
        Ok(firewall)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.nftables
            .descriptor()
            .into_iter()
            .chain(self.ipsec.descriptor())
    }

    pub fn netfilter_sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.nftables.sockets()
    }

    /// Has `keeper` read the rules, if it can. Returns whether a [`verdict`](Self::verdict) changed.
    pub fn refresh(&mut self, keeper: Option<&Session>) -> bool {
        let has_changed = keeper.and_then(|it| self.ask(it)).unwrap_or_else(|| {
            let has_changed = self.nftables.refresh(&mut self.ruleset.nftables)
                | self.ipsec.refresh(&mut self.ruleset.ipsec)
                | self.poll()
                | self.look_for_tracking();
            self.keepers_version.take_if(|_| has_changed);
            has_changed
        });
        has_changed && self.note_change()
    }

    pub fn verdicts(&self) -> Verdicts {
        self.first_acting.clone()
    }

    /// The first rule that could act on any of a family's TCP.
    pub fn verdict(&self, ipv6: bool) -> Option<&Filtering> {
        self.first_acting[usize::from(ipv6)].as_ref()
    }

    pub fn was_read(&self) -> bool {
        self.nftables.was_read
    }

    /// The rules and their version, unless that is `known`.
    pub fn rules_since(&self, known: Option<u64>) -> Option<(u64, &Ruleset)> {
        (known != Some(self.version)).then_some((self.version, &self.ruleset))
    }

    pub fn subscribe_for_another(&self) -> Result<Subscription> {
        self.nftables.subscribe_for_another()
    }

    pub fn track(&mut self, flow: &Flow, order: Order) -> Result<Option<Tracked>> {
        conntrack::run(
            self.nftables.kernel.as_mut().ok_or(Errno::PERM)?,
            flow,
            order,
        )
    }

    /// Reads what announces no changes.
    fn poll(&mut self) -> bool {
        let mut has_changed = false;
        for (legacy, rules) in self.legacy.iter_mut().zip(&mut self.ruleset.legacy) {
            has_changed |= legacy.refresh(rules);
        }
        let kernel = self.nftables.kernel.as_mut();
        has_changed | kernel.is_some_and(|kernel| ipset::refresh(kernel, &mut self.ruleset))
    }

    /// Gives whether the rules changed, unless the keeper cannot tell.
    fn ask(&mut self, keeper: &Session) -> Option<bool> {
        if self.nftables.is_unsubscribed()
            && self.keepers_version.is_none()
            && let Ok(notifications) = keeper.firewall_news()
        {
            self.nftables.adopt(notifications);
        }
        self.nftables.drain();
        self.ipsec.drain();
        let answer = keeper.rules_since(self.keepers_version).ok()?;
        self.nftables.note_replaced();
        self.ipsec.is_outdated = false;
        (self.looks_for_tracking, self.tracked_connections) = (false, None);
        let Some((version, ruleset)) = answer else {
            return Some(false);
        };
        self.keepers_version = Some(version);
        Some(replace(&mut self.ruleset, ruleset))
    }

    fn note_change(&mut self) -> bool {
        (self.version, self.judge) = (self.version + 1, Judge::default());
        self.datagrams = datagrams::Judge::default();
        self.barriers = [false, true].map(|ipv6| judge::barrier(&self.ruleset, ipv6));
        let verdicts = [false, true].map(|ipv6| judge::first_acting(&self.ruleset, ipv6));
        replace(&mut self.first_acting, verdicts)
    }

    /// The finding stays, since an idle moment says nothing about the rules.
    fn look_for_tracking(&mut self) -> bool {
        // The file appears with the kernel module.
        if self.looks_for_tracking && self.tracked_connections.is_none() {
            self.tracked_connections =
                ProcFile::open(c"/proc/sys/net/netfilter/nf_conntrack_count").ok();
        }
        let count = (self.tracked_connections.as_ref()).and_then(|file| file.read().ok());
        let is_tracking = count.is_some_and(|count| count.trim_ascii() != b"0");
        if is_tracking {
            let reason = "the kernel tracks connections for firewall rules that cannot be read \
                          without CAP_NET_ADMIN";
            self.ruleset.nftables.unreadable = Some(Filtering(reason.into()));
            (self.looks_for_tracking, self.tracked_connections) = (false, None);
        }
        is_tracking
    }
}

/// Gives whether they differed.
fn replace<T: PartialEq>(old: &mut T, new: T) -> bool {
    std::mem::replace(old, new) != *old
}

/// `len` bytes whose first `bits` bits are set.
fn prefix_mask(len: usize, bits: u8) -> Vec<u8> {
    let byte = |nth: usize| (0xff00_u16 >> usize::from(bits).saturating_sub(8 * nth).min(8)) as u8;
    (0..len).map(byte).collect()
}
