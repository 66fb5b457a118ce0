//! The socket filter's part for UDP, whose length hardly grows with the number of rules.
//!
//! The first rules are compared exactly. Later ones share ever wider covers, and most then come and
//! go with no change to the filter. The sieve discards the surplus of unicast, and the ring's user
//! that of multicast.

use std::collections::BTreeMap;

use libc::{BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_JEQ, BPF_JGT, BPF_JSET, BPF_W, sock_filter};

use super::covers::{Added, by_local_port, count_down, count_up, instructions};
use super::instructions::{
    ACCEPT, Family, IP, REJECT, ancillary, compare, jump, load, only_if, require, statement, words,
};
use crate::steering::Pattern;
use crate::{PortSlice, frame};

const VLAN_ID: u32 = 0xfff;
/// Unicast rules cover themselves until they have spent this many instructions.
const EXACT_INSTRUCTIONS: usize = 256;
/// The masks of wider covers' local ports, each with the instructions up to which it is chosen.
const PORT_MASKS: [(u16, usize); 4] = [(!0, 288), (!0x3f, 320), (!0x3ff, 352), (0, usize::MAX)];
/// The same for groups, which cost one instruction each. A feed's groups tend to be neighbours.
/// So few keep every jump within its eight bits.
const GROUP_MASKS: [(u32, usize); 4] = [(!0, 64), (!0xff, 96), (!0xffff, 112), (0, usize::MAX)];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Full,
    /// Takes all UDP of each kind and family that has a rule.
    None,
}

/// The groups whose last 32 bits, masked, have a value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Prefix {
    family: Family,
    mask: u32,
    value: u32,
}

#[derive(Default)]
pub struct Datagrams {
    unicast: Assignment<Pattern>,
    groups: Assignment<Prefix>,
}

impl Datagrams {
    pub fn add(&mut self, rule: Pattern) -> Added {
        if rule.is_group() {
            let family = Family::of(rule.local);
            let last_word = words(rule.local).pop().unwrap_or_default();
            let prefix = |(mask, limit)| {
                let value = last_word & mask;
                (
                    Prefix {
                        family,
                        mask,
                        value,
                    },
                    limit,
                )
            };
            let spent = self.groups.users.len();
            return self.groups.add(rule, &GROUP_MASKS.map(prefix), spent);
        }
        let block = |(mask, limit)| {
            let value = rule.local_port.value & mask;
            let local_port = PortSlice { value, mask };
            (
                Pattern {
                    local_port,
                    ..by_local_port(&rule)
                },
                limit,
            )
        };
        let choices = [&[(rule, EXACT_INSTRUCTIONS)][..], &PORT_MASKS.map(block)].concat();
        let spent = instructions(self.unicast.users.keys());
        self.unicast.add(rule, &choices, spent)
    }

    /// Says whether the filter can do without the rule's cover.
    pub fn remove(&mut self, rule: &Pattern) -> bool {
        self.unicast.remove(rule) || self.groups.remove(rule)
    }

    pub fn rules(&self) -> usize {
        self.unicast.of_rule.len() + self.groups.of_rule.len()
    }

    /// Code for any frame, which falls through its end to reject one. Empty without rules.
    pub fn compile(&self, detail: Detail) -> Vec<sock_filter> {
        if self.rules() == 0 {
            return Vec::new();
        }
        // As for the kernel, a group's frame may have this station's own MAC address.
        let mut code = vec![
            ancillary(libc::SKF_AD_PKTTYPE),
            jump(BPF_JGT, libc::PACKET_MULTICAST.into(), 0, 1),
            REJECT,
        ];
        // To the kernel, a tag that holds only a priority is none.
        code.extend([
            ancillary(libc::SKF_AD_VLAN_TAG_PRESENT),
            jump(BPF_JEQ, 0, 3, 0),
            ancillary(libc::SKF_AD_VLAN_TAG),
            jump(BPF_JSET, VLAN_ID, 0, 1),
            REJECT,
        ]);
        code.push(load(BPF_H, frame::ETHER_TYPE_OFFSET as u32));
        for family in Family::BOTH {
            let (groups, unicast) = (
                self.take_groups(family, detail),
                self.take_unicast(family, detail),
            );
            if !groups.is_empty() || !unicast.is_empty() {
                code.extend(family.branch([groups, unicast, vec![REJECT]].concat()));
            }
        }
        code
    }

    /// Gives the verdict on a frame to a group, and lets any other fall through.
    fn take_groups(&self, family: Family, detail: Detail) -> Vec<sock_filter> {
        let prefixes = self.groups.users.keys().filter(|it| it.family == family);
        // Narrow masks first, so that each can be applied to what the last one left.
        let mut prefixes = prefixes.rev().peekable();
        if prefixes.peek().is_none() {
            return Vec::new();
        }
        let (destination, last_word, class, mut code) = match family {
            Family::V4 => {
                let is_udp = require(family.load_protocol(), frame::UDP.into());
                (IP + 16, IP + 16, (0xf0, 0xe0), is_udp.to_vec())
            }
            Family::V6 => (IP + 24, IP + 36, (0xff, 0xff), require_udp_in_ipv6()),
        };
        if detail == Detail::Full {
            code.push(load(BPF_W, last_word));
            let (start, mut mask) = (code.len(), u32::MAX);
            for prefix in prefixes {
                if std::mem::replace(&mut mask, prefix.mask) != mask {
                    code.push(statement(BPF_ALU | BPF_AND, mask));
                }
                code.push(jump(BPF_JEQ, prefix.value, 1, 0));
            }
            for (distance, instruction) in (1..).zip(code[start..].iter_mut().rev()) {
                instruction.jt *= distance;
            }
            code.push(REJECT);
        }
        code.push(ACCEPT);
        let first_bits = vec![
            load(BPF_B, destination),
            statement(BPF_ALU | BPF_AND, class.0),
        ];
        [first_bits, only_if(class.1, code)].concat()
    }

    /// Accepts a frame to one of the ports, and lets most others fall through.
    fn take_unicast(&self, family: Family, detail: Detail) -> Vec<sock_filter> {
        let covers = self.unicast.users.keys();
        let covers: Vec<_> = covers.filter(|it| Family::of(it.local) == family).collect();
        if covers.is_empty() {
            return Vec::new();
        }
        let mut code = require(family.load_protocol(), frame::UDP.into()).to_vec();
        code.extend(require(
            ancillary(libc::SKF_AD_PKTTYPE),
            libc::PACKET_HOST.into(),
        ));
        code.extend(family.parse());
        match detail {
            Detail::Full => code.extend(compare(&covers, ACCEPT)),
            Detail::None => code.push(ACCEPT),
        }
        code
    }
}

/// Rejects an IPv6 packet unless it is UDP, or its first extension header leaves that possible.
fn require_udp_in_ipv6() -> Vec<sock_filter> {
    let is = |header: u8, then, otherwise| jump(BPF_JEQ, header.into(), then, otherwise);
    vec![
        Family::V6.load_protocol(),
        is(frame::UDP, 8, 0),
        is(frame::FRAGMENT, 2, 0),
        is(frame::HOP_BY_HOP, 1, 0),
        is(frame::DESTINATION_OPTIONS, 0, 4),
        load(BPF_B, IP + frame::IPV6_HEADER as u32),
        is(frame::UDP, 3, 0),
        is(frame::FRAGMENT, 2, 0),
        is(frame::DESTINATION_OPTIONS, 1, 0),
        REJECT,
    ]
}

/// Which cover takes each rule's frames.
struct Assignment<Cover> {
    of_rule: BTreeMap<Pattern, Cover>,
    users: BTreeMap<Cover, usize>,
}

impl<Cover> Default for Assignment<Cover> {
    fn default() -> Self {
        Self {
            of_rule: BTreeMap::new(),
            users: BTreeMap::new(),
        }
    }
}

impl<Cover: Copy + Ord> Assignment<Cover> {
    /// `choices` run from the exact cover to the widest, each with the limit on `spent` for adding it.
    fn add(&mut self, rule: Pattern, choices: &[(Cover, usize)], spent: usize) -> Added {
        let (exact, widest) = (choices[0], choices[choices.len() - 1]);
        let present = || choices.iter().find(|it| self.users.contains_key(&it.0));
        let affordable = || choices.iter().find(|it| spent < it.1);
        let (cover, _) = match spent < exact.1 {
            true => exact,
            false => *present().or_else(affordable).unwrap_or(&widest),
        };
        self.of_rule.insert(rule, cover);
        Added {
            is_new: count_up(&mut self.users, cover) == 1,
            is_wide: cover != exact.0,
        }
    }

    fn remove(&mut self, rule: &Pattern) -> bool {
        (self.of_rule.remove(rule)).is_some_and(|cover| count_down(&mut self.users, cover))
    }
}
