//! Policy rules, as `ip rule` lists them.

use std::collections::BTreeMap;

use rustix::io::Result;

use super::{LOOPBACK_INDEX, Protocol, RouteQuery, optional};
use crate::network::address::Prefix;
use crate::network::link::Device;
use crate::network::netlink::{Channel, Message, Request, Value};

// From linux/fib_rules.h.
const FRA_DST: u16 = 1;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_GOTO: u16 = 4;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_FLOW: u16 = 11;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_OIFNAME: u16 = 17;
const FRA_PAD: u16 = 18;
const FRA_L3MDEV: u16 = 19;
const FRA_UID_RANGE: u16 = 20;
const FRA_PROTOCOL: u16 = 21;
const FRA_IP_PROTO: u16 = 22;
const FRA_SPORT_RANGE: u16 = 23;
const FRA_DPORT_RANGE: u16 = 24;
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_GOTO: u8 = 2;
const FR_ACT_NOP: u8 = 3;
const FIB_RULE_INVERT: u32 = 2;
const FIB_RULE_FIND_SADDR: u32 = 0x1_0000;

#[derive(Clone, Copy)]
pub enum Action {
    /// A route is passed over if its prefix is no longer than `suppress`.
    Lookup {
        table: u32,
        suppress: Option<u32>,
    },
    Goto(u32),
    Nothing,
    Refuse,
}

/// Whether a rule applies to a query.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Applies {
    Yes,
    No,
    /// The kernel can tell from the same query.
    AskKernel,
    /// It depends on the socket's ports or owner, which no query holds.
    PerSocket,
}

#[derive(Clone)]
pub struct Rule {
    pub priority: u32,
    pub action: Action,
    source: Prefix,
    destination: Prefix,
    /// `Some(None)` names an interface that does not exist.
    outgoing: Option<Option<u32>>,
    protocol: Option<u8>,
    has_tos: bool,
    for_vrf: bool,
    /// The verdict of the selectors that are the same for every query.
    fixed: Applies,
    inverted: bool,
}

impl Rule {
    pub fn load(
        kernel: &mut Channel,
        family: u8,
        devices: &BTreeMap<u32, Device>,
    ) -> Result<Vec<Rule>> {
        let mut header = [0; 12];
        header[0] = family;
        let index_of = |name: Value<'_>| {
            let name = name.text();
            devices
                .iter()
                .find(|(_, device)| device.link.interface.name == name)
                .map(|(i, _)| *i)
        };
        let request = Request::dump(libc::RTM_GETRULE, &header);
        let rules = optional(kernel.ask(request, |message| Rule::parse(message, index_of)))?;
        // A kernel without policy routing behaves as if it had these.
        let built_in = [libc::RT_TABLE_LOCAL, libc::RT_TABLE_MAIN];
        Ok(rules.unwrap_or_else(|| built_in.map(|table| Rule::lookup(table.into())).into()))
    }

    fn lookup(table: u32) -> Rule {
        Rule {
            priority: 0,
            action: Action::Lookup {
                table,
                suppress: None,
            },
            source: Prefix::default(),
            destination: Prefix::default(),
            outgoing: None,
            protocol: None,
            has_tos: false,
            for_vrf: false,
            fixed: Applies::Yes,
            inverted: false,
        }
    }

    fn parse(message: Message<'_>, index_of: impl Fn(Value<'_>) -> Option<u32>) -> Option<Rule> {
        let (header, attributes) = message.split::<12>()?;
        let &[
            _,
            destination_len,
            source_len,
            tos,
            table,
            _,
            _,
            action,
            flags @ ..,
        ] = header;
        let flags = u32::from_ne_bytes(flags);
        let number = |kind| attributes.get(kind)?.u32();
        let mut rule = Rule {
            priority: number(FRA_PRIORITY).unwrap_or(0),
            action: match action {
                FR_ACT_TO_TBL => Action::Lookup {
                    table: number(FRA_TABLE).unwrap_or(table.into()),
                    suppress: number(FRA_SUPPRESS_PREFIXLEN).filter(|&len| len != u32::MAX),
                },
                FR_ACT_GOTO => Action::Goto(number(FRA_GOTO)?),
                FR_ACT_NOP => Action::Nothing,
                _ => Action::Refuse,
            },
            has_tos: tos != 0,
            inverted: flags & FIB_RULE_INVERT != 0,
            ..Rule::lookup(0)
        };
        // Our packets have no mark, and count as coming in from loopback.
        let (mut excluded, mut per_socket) = (false, false);
        let mut foreign = flags & FIB_RULE_FIND_SADDR != 0;
        for (kind, value) in attributes.attributes() {
            match kind {
                FRA_DST => rule.destination = Prefix::new(value.address()?, destination_len),
                FRA_SRC => rule.source = Prefix::new(value.address()?, source_len),
                FRA_OIFNAME => rule.outgoing = Some(index_of(value)),
                FRA_L3MDEV => rule.for_vrf = true,
                FRA_IIFNAME => excluded |= index_of(value) != Some(LOOPBACK_INDEX),
                FRA_FWMARK => excluded |= value.u32()? & number(FRA_FWMASK).unwrap_or(0) != 0,
                FRA_IP_PROTO => rule.protocol = value.0.first().copied(),
                FRA_UID_RANGE | FRA_SPORT_RANGE | FRA_DPORT_RANGE => per_socket = true,
                FRA_GOTO
                | FRA_PRIORITY
                | FRA_FLOW
                | FRA_SUPPRESS_PREFIXLEN
                | FRA_TABLE
                | FRA_FWMASK
                | FRA_PAD
                | FRA_PROTOCOL => {}
                _ => foreign = true,
            }
        }
        rule.fixed = match (excluded, per_socket, foreign) {
            (true, ..) => Applies::No,
            (_, true, _) => Applies::PerSocket,
            (.., true) => Applies::AskKernel,
            _ => Applies::Yes,
        };
        Some(rule)
    }

    pub fn selects_on_source(&self) -> bool {
        self.source.len > 0
    }

    pub fn applies(&self, query: &RouteQuery, protocol: Protocol) -> Applies {
        match self.selects(query, protocol) {
            Applies::Yes if self.inverted => Applies::No,
            Applies::No if self.inverted => Applies::Yes,
            other => other,
        }
    }

    fn selects(&self, query: &RouteQuery, protocol: Protocol) -> Applies {
        if self.fixed == Applies::No
            || self.protocol.is_some_and(|only| only != protocol as u8)
            || !self.destination.contains(query.destination)
            || self
                .outgoing
                .is_some_and(|index| index.is_none() || index != query.interface)
            || (self.has_tos && query.dscp() == 0)
            || (self.for_vrf && query.interface.is_none())
        {
            return Applies::No;
        }
        let from_source = match query.source {
            Some(source) => self.source.contains(source),
            // IPv4 compares the unspecified address. IPv6 matches only if it is told to find one.
            None if query.destination.is_ipv4() => self.source.contains([0; 4].into()),
            None => self.source.len == 0 || self.fixed == Applies::AskKernel,
        };
        match self.fixed {
            _ if !from_source => Applies::No,
            // Which bits of the type of service count depends on the kernel's version.
            Applies::Yes if self.has_tos || self.for_vrf => Applies::AskKernel,
            fixed => fixed,
        }
    }
}
