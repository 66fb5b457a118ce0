//! Whether the kernel would filter, translate or encrypt the TCP traffic that we take from it.

mod chain;
mod expression;
mod ipsec;
mod legacy;
mod nftables;
mod own_tables;
mod proc_file;

use std::fmt;
use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};

use ipsec::Ipsec;
use legacy::Legacy;
use nftables::Nftables;
use proc_file::ProcFile;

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

/// What one of the kernel's subsystems last told us.
#[derive(Clone, Default)]
struct Reading {
    verdicts: Verdicts,
    /// The verdicts come, or once came, from reading the rules.
    was_read: bool,
    /// The last read failed for a transient reason, or found a table that can vanish with no
    /// notification.
    read_again: bool,
}

impl Reading {
    /// Takes the outcome of a read. Unreadable rules could do anything, so they count as filtering.
    fn record(&mut self, subject: &str, reading: Result<Verdicts>) {
        self.read_again = reading.as_ref().is_err_and(|&error| error != Errno::PERM);
        self.was_read |= reading.is_ok();
        self.verdicts = reading.unwrap_or_else(|error| {
            std::array::from_fn(|_| Some(Filtering::unreadable(subject, error)))
        });
    }
}

pub struct Firewall {
    nftables: Nftables,
    legacy: [Legacy; 2],
    ipsec: Ipsec,
    /// Only where we cannot follow the rules: the kernel tracks connections just when a rule needs
    /// it to, and anyone may read how many.
    tracked_connections: Option<ProcFile>,
    tracking: Option<Filtering>,
}

impl Firewall {
    /// Whatever this process may not read is taken from `parent`, whose descriptors are closed.
    pub fn open(parent: Option<&Firewall>) -> Result<Firewall> {
        let nftables = Nftables::open(parent.map(|parent| &parent.nftables))?;
        let legacy = [false, true]
            .map(|ipv6| Legacy::open(ipv6, parent.map(|parent| &parent.legacy[usize::from(ipv6)])));
        // Connection tracking may be on only because of rules that the parent found harmless.
        let explained = nftables.has_tables || legacy.iter().any(Legacy::has_read_tables);
        let tracked_connections = (nftables.is_unsubscribed() && !explained)
            .then(|| ProcFile::open(c"/proc/sys/net/netfilter/nf_conntrack_count").ok())
            .flatten();
        let mut firewall = Firewall {
            nftables,
            legacy,
            ipsec: Ipsec::open(parent.map(|parent| &parent.ipsec))?,
            tracked_connections,
            tracking: None,
        };
        firewall.look_for_tracking();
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

    /// Returns whether a verdict changed.
    pub fn refresh(&mut self) -> bool {
        let before = self.verdicts();
        self.nftables.refresh();
        self.legacy.iter_mut().for_each(Legacy::refresh);
        self.ipsec.refresh();
        self.look_for_tracking();
        self.verdicts() != before
    }

    pub fn verdicts(&self) -> Verdicts {
        [false, true].map(|ipv6| self.verdict(ipv6).cloned())
    }

    pub fn verdict(&self, ipv6: bool) -> Option<&Filtering> {
        let family = usize::from(ipv6);
        (self.nftables.last_read.verdicts[family].as_ref())
            .or(self.legacy[family].verdict.as_ref())
            .or(self.ipsec.last_read.verdicts[family].as_ref())
            .or(self.tracking.as_ref())
    }

    pub fn was_read(&self) -> bool {
        self.nftables.last_read.was_read
    }

    /// The finding stays, since an idle moment says nothing about the rules.
    fn look_for_tracking(&mut self) {
        let count = self
            .tracked_connections
            .as_ref()
            .and_then(|file| file.read().ok());
        if count.is_some_and(|count| count.trim_ascii() != b"0") {
            let reason = "the kernel tracks connections for firewall rules that cannot be read \
                          without CAP_NET_ADMIN";
            self.tracking = Some(Filtering(reason.into()));
            self.tracked_connections = None;
        }
    }
}
