//! Follows the nftables ruleset, which also holds the rules of `iptables-nft`.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::net::netlink::NETFILTER;

use super::Filtering;
use super::nft_reader::{Outdated, Reader};
use super::own_tables::{self, NotificationFilter};
use super::ruleset::Subsystem;
use crate::network::netlink::{Channel, Message, Request, Subscription, Value};

// From linux/netfilter/nf_tables.h.
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFT_TABLE_F_OWNER: u32 = 2;
const NFT_TABLE_F_PERSIST: u32 = 4;

/// A reading takes several requests, and a change between two of them calls for another.
const MOST_READINGS: usize = 4;

/// The netlink type of an `NFT_MSG_*`.
pub const fn message_kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

#[derive(PartialEq, Eq)]
pub struct Table {
    /// `NFPROTO_*`.
    pub family: u8,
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

    pub fn is_dormant(&self) -> bool {
        self.flags & NFT_TABLE_F_DORMANT != 0
    }

    /// It is deleted when its owner's socket closes, and the kernel sends no notification for that.
    fn may_vanish(&self) -> bool {
        self.flags & (NFT_TABLE_F_OWNER | NFT_TABLE_F_PERSIST) == NFT_TABLE_F_OWNER
    }
}

pub struct Nftables {
    /// `None` without netfilter.
    pub kernel: Option<Channel>,
    /// `None` also without the privilege to subscribe.
    notifications: Option<Subscription>,
    filter: NotificationFilter,
    /// Those that are not ours.
    tables: Vec<Table>,
    /// `None` unless it made the rules that we have.
    reader: Option<Reader>,
    outdated: Outdated,
    /// The rules come, or once came, from reading them.
    pub was_read: bool,
    /// There are tables other than ours, harmless or not.
    pub has_tables: bool,
}

impl Nftables {
    /// Without the privilege, it takes over `parent`'s rules.
    pub fn open(parent: Option<(&Nftables, &Subsystem)>) -> Result<(Nftables, Subsystem)> {
        let mut nftables = Nftables {
            kernel: None,
            notifications: None,
            filter: NotificationFilter::default(),
            tables: Vec::new(),
            reader: None,
            outdated: Outdated::default(),
            was_read: false,
            has_tables: false,
        };
        let mut rules = Subsystem::default();
        match subscribe() {
            Ok(notifications) => {
                nftables.kernel = Some(Channel::open(Some(NETFILTER))?);
                nftables.notifications = Some(notifications);
                nftables.outdated.is_all = true;
                nftables.refresh(&mut rules);
            }
            Err(Errno::PROTONOSUPPORT) => nftables.was_read = true,
            Err(Errno::PERM | Errno::ACCESS) => {
                if let Some((parent, its_rules)) = parent {
                    (nftables.was_read, nftables.has_tables) = (parent.was_read, parent.has_tables);
                    rules = its_rules.clone();
                }
            }
            Err(error) => return Err(error),
        }
        Ok((nftables, rules))
    }

    /// No change to the rules would reach us.
    pub fn is_unsubscribed(&self) -> bool {
        self.notifications.is_none()
    }

    /// A subscription for a process that may not make one.
    pub fn subscribe_for_another(&self) -> Result<Subscription> {
        let notifications = subscribe()?;
        NotificationFilter::default().adjust(notifications.as_fd(), &self.tables);
        Ok(notifications)
    }

    pub fn adopt(&mut self, notifications: Subscription) {
        self.notifications = Some(notifications);
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.notifications.as_ref()?.as_fd())
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        (self.kernel.iter().map(AsFd::as_fd)).chain(self.descriptor())
    }

    /// Takes in the notifications.
    pub fn drain(&mut self) {
        let Some(notifications) = &mut self.notifications else {
            return;
        };
        let drained = notifications.drain(|message| {
            if self.filter.matters(message) {
                self.outdated.note(message);
            }
        });
        self.outdated.is_all |= drained.is_err();
    }

    /// Someone else has read the rules since the last [`drain`](Self::drain).
    pub fn note_replaced(&mut self) {
        (self.reader, self.outdated) = (None, Outdated::default());
        self.was_read = true;
    }

    /// Returns whether the rules changed.
    pub fn refresh(&mut self, rules: &mut Subsystem) -> bool {
        self.drain();
        if let Some(reader) = &self.reader {
            reader.note_expired(&mut self.outdated);
            if self.tables.iter().any(Table::may_vanish) {
                self.outdated.is_all |= self.foreign_tables().as_ref() != Ok(&self.tables);
            }
        }
        let mut has_changed = false;
        for _ in 0..MOST_READINGS {
            if self.outdated.is_nothing() {
                break;
            }
            match self.read(rules) {
                Ok(differs) => has_changed |= differs,
                Err(error) => {
                    let why = Filtering::unreadable("the nftables ruleset", error);
                    (self.reader, self.outdated.is_all) = (None, error != Errno::PERM);
                    return super::replace(rules, Subsystem::unreadable(why)) | has_changed;
                }
            }
            self.drain();
        }
        has_changed
    }

    fn read(&mut self, rules: &mut Subsystem) -> Result<bool> {
        let outdated = std::mem::take(&mut self.outdated);
        if let (Some(reader), Some(kernel)) = (&mut self.reader, &mut self.kernel)
            && let Some(has_changed) = reader.update(kernel, rules, &outdated)?
        {
            return Ok(has_changed);
        }
        self.tables = self.foreign_tables()?;
        self.has_tables = !self.tables.is_empty();
        if let Some(notifications) = &self.notifications {
            self.filter.adjust(notifications.as_fd(), &self.tables);
        }
        let (reader, new) =
            Reader::read_all(self.kernel.as_mut().ok_or(Errno::PERM)?, &self.tables)?;
        (self.reader, self.was_read) = (Some(reader), true);
        Ok(super::replace(rules, new))
    }

    fn foreign_tables(&mut self) -> Result<Vec<Table>> {
        let parse = |message: Message<'_>| Table::parse(message).filter(|table| !table.is_ours());
        let request = Request::dump(message_kind(libc::NFT_MSG_GETTABLE), &[0; 4]);
        match self.kernel.as_mut().ok_or(Errno::PERM)?.ask(request, parse) {
            // The kernel has netfilter, but no nftables.
            Err(Errno::INVAL | Errno::OPNOTSUPP) => Ok(Vec::new()),
            other => other,
        }
    }
}

fn subscribe() -> Result<Subscription> {
    Subscription::open(Some(NETFILTER), &[libc::NFNLGRP_NFTABLES as u32])
}
