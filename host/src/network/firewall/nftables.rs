//! The nftables ruleset, which also holds the rules of `iptables-nft`.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::net::netlink::NETFILTER;

use super::chain::{FORWARD_HOOK, find_acting};
use super::own_tables::{self, NotificationFilter};
use super::{Filtering, Reading, Verdicts, expression};
use crate::network::netlink::{Channel, Message, Request, Subscription, Value};

// From linux/netfilter/nf_tables.h.
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFT_TABLE_F_OWNER: u32 = 2;
const NFT_TABLE_F_PERSIST: u32 = 4;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;

/// The netlink type of an `NFT_MSG_*`.
pub const fn message_kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

pub struct Table {
    /// `NFPROTO_*`.
    family: u8,
    pub name: Vec<u8>,
    flags: u32,
}

impl Table {
    pub fn parse(message: Message<'_>) -> Option<Table> {
        let (&[family, ..], attributes) = message.split::<4>()?;
        let name = attributes.get(NFTA_TABLE_NAME)?.name().into();
        let flags = attributes
            .get(NFTA_TABLE_FLAGS)
            .and_then(Value::big_endian)
            .unwrap_or(0);
        Some(Table {
            family,
            name,
            flags,
        })
    }

    pub fn is_ours(&self) -> bool {
        own_tables::has_our_name(&self.name) && self.flags & NFT_TABLE_F_OWNER != 0
    }

    /// It is deleted when its owner's socket closes, and the kernel sends no notification for that.
    fn may_vanish(&self) -> bool {
        self.flags & (NFT_TABLE_F_OWNER | NFT_TABLE_F_PERSIST) == NFT_TABLE_F_OWNER
    }

    /// The family as `nft` spells it, if the table sees this version of IP.
    fn family_for(&self, ipv6: bool) -> Option<&'static str> {
        match self.family.into() {
            _ if self.flags & NFT_TABLE_F_DORMANT != 0 => None,
            libc::NFPROTO_IPV4 if !ipv6 => Some("ip"),
            libc::NFPROTO_IPV6 if ipv6 => Some("ip6"),
            libc::NFPROTO_INET => Some("inet"),
            libc::NFPROTO_NETDEV => Some("netdev"),
            libc::NFPROTO_BRIDGE => Some("bridge"),
            _ => None,
        }
    }
}

/// A chain on a hook that offloaded traffic would have passed.
struct BaseChain {
    family: u8,
    table: Vec<u8>,
    name: Vec<u8>,
    drops_by_default: bool,
}

impl BaseChain {
    fn parse(message: Message<'_>) -> Option<BaseChain> {
        let (&[family, ..], attributes) = message.split::<4>()?;
        let hook = attributes.get(NFTA_CHAIN_HOOK)?;
        // This attribute is present if the chain has exactly one device.
        let on_loopback = hook
            .get(NFTA_HOOK_DEV)
            .is_some_and(|device| device.name() == b"lo");
        if on_loopback || hook.get(NFTA_HOOK_HOOKNUM)?.big_endian()? == FORWARD_HOOK {
            return None;
        }
        let policy = attributes
            .get(NFTA_CHAIN_POLICY)
            .and_then(Value::big_endian);
        Some(BaseChain {
            family,
            table: attributes.get(NFTA_CHAIN_TABLE)?.name().into(),
            name: attributes.get(NFTA_CHAIN_NAME)?.name().into(),
            drops_by_default: policy == Some(libc::NF_DROP as u32),
        })
    }
}

struct Sockets {
    kernel: Channel,
    notifications: Subscription,
    filter: NotificationFilter,
}

pub struct Nftables {
    /// `None` without the privilege to subscribe, or without netfilter.
    sockets: Option<Sockets>,
    pub last_read: Reading,
    /// There are tables other than ours, harmless or not.
    pub has_tables: bool,
}

impl Nftables {
    pub fn open(parent: Option<&Nftables>) -> Result<Nftables> {
        let mut nftables = Nftables {
            sockets: None,
            last_read: Reading::default(),
            has_tables: false,
        };
        match Subscription::open(Some(NETFILTER), &[libc::NFNLGRP_NFTABLES as u32]) {
            Ok(notifications) => {
                let kernel = Channel::open(Some(NETFILTER))?;
                nftables.sockets = Some(Sockets {
                    kernel,
                    notifications,
                    filter: NotificationFilter::default(),
                });
                nftables.read();
            }
            Err(Errno::PROTONOSUPPORT) => nftables.last_read.was_read = true,
            Err(Errno::PERM | Errno::ACCESS) => {
                if let Some(parent) = parent {
                    nftables.last_read = parent.last_read.clone();
                    nftables.has_tables = parent.has_tables;
                }
            }
            Err(error) => return Err(error),
        }
        Ok(nftables)
    }

    /// No change to the rules would reach us.
    pub fn is_unsubscribed(&self) -> bool {
        self.sockets.is_none()
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.as_ref()?.notifications.as_fd())
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let sockets = self.sockets.iter();
        sockets.flat_map(|it| [it.kernel.as_fd(), it.notifications.as_fd()])
    }

    pub fn refresh(&mut self) {
        let Some(Sockets {
            notifications,
            filter,
            ..
        }) = &mut self.sockets
        else {
            return;
        };
        let mut changed = self.last_read.read_again;
        let drained = notifications.drain(|message| changed |= filter.matters(message));
        if changed || drained.is_err() {
            self.read();
        }
    }

    fn read(&mut self) {
        let Some(Sockets {
            kernel,
            notifications,
            filter,
        }) = &mut self.sockets
        else {
            return;
        };
        let mut may_vanish = false;
        let reading = foreign_tables(kernel).and_then(|tables| {
            filter.adjust(notifications.as_fd(), &tables);
            self.has_tables = !tables.is_empty();
            may_vanish = tables.iter().any(Table::may_vanish);
            judge(kernel, &tables)
        });
        self.last_read.record("the nftables ruleset", reading);
        self.last_read.read_again |= may_vanish && self.last_read.verdicts != Verdicts::default();
    }
}

fn dump(message: i32, family: u8) -> Request {
    Request::dump(message_kind(message), &[family, 0, 0, 0])
}

fn foreign_tables(kernel: &mut Channel) -> Result<Vec<Table>> {
    let parse = |message: Message<'_>| Table::parse(message).filter(|table| !table.is_ours());
    match kernel.ask(dump(libc::NFT_MSG_GETTABLE, 0), parse) {
        // The kernel has netfilter, but no nftables.
        Err(Errno::INVAL | Errno::OPNOTSUPP) => Ok(Vec::new()),
        other => other,
    }
}

fn judge(kernel: &mut Channel, tables: &[Table]) -> Result<Verdicts> {
    let mut verdicts = Verdicts::default();
    if tables.is_empty() {
        return Ok(verdicts);
    }
    let chains = kernel.ask(dump(libc::NFT_MSG_GETCHAIN, 0), BaseChain::parse)?;
    for (ipv6, verdict) in [false, true].into_iter().zip(&mut verdicts) {
        for table in tables {
            if verdict.is_none() {
                *verdict = judge_table(kernel, table, &chains, ipv6)?;
            }
        }
    }
    Ok(verdicts)
}

/// Reads chain by chain, and stops at the first finding: a cluster node has 100,000 rules.
fn judge_table(
    kernel: &mut Channel,
    table: &Table,
    chains: &[BaseChain],
    ipv6: bool,
) -> Result<Option<Filtering>> {
    let Some(family) = table.family_for(ipv6) else {
        return Ok(None);
    };
    let finding = |chain: &[u8], fault: &str| {
        let (chain, table) = (chain.escape_ascii(), table.name.escape_ascii());
        Some(Filtering(format!(
            "nftables chain \"{chain}\" of table {family} \"{table}\" {fault}"
        )))
    };
    let mut effects_of = |chain: &Vec<u8>| {
        let request = dump(libc::NFT_MSG_GETRULE, table.family)
            .with(NFTA_RULE_TABLE, &[&table.name[..], &[0]].concat())
            .with(NFTA_RULE_CHAIN, &[&chain[..], &[0]].concat());
        kernel.ask(request, |rule| {
            Some(expression::effect(
                rule.split::<4>()?.1.get(NFTA_RULE_EXPRESSIONS)?,
                ipv6,
            ))
        })
    };
    let mut harmless = HashSet::new();
    for base in chains
        .iter()
        .filter(|c| c.family == table.family && c.table == table.name)
    {
        if base.drops_by_default {
            return Ok(finding(&base.name, "drops by default"));
        }
        if let Some(chain) = find_acting(base.name.clone(), &mut harmless, &mut effects_of)? {
            return Ok(finding(&chain, "has a rule that filters or alters TCP"));
        }
    }
    Ok(None)
}
