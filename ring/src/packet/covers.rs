//! Which pattern of the socket filter takes each TCP rule's frames.
//!
//! A block of ports covers itself, and so does a flow while the filter is short. Further flows share
//! wider covers, so that most of them come and go with no change to the filter.

use std::collections::BTreeMap;

use crate::PortSlice;
use crate::steering::Pattern;

/// The instructions that flows may spend on covering themselves. The kernel translates the whole
/// filter at each change, and runs it for every frame of the interface.
const EXACT_INSTRUCTIONS: usize = 256;
/// The same for all covers of flows but the widest.
const NARROW_INSTRUCTIONS: usize = 2 * EXACT_INSTRUCTIONS;
/// The widest cover takes 1,024 local ports, so an address needs 64 at most.
const WIDEST_MASK: u16 = 0xfc00;

#[derive(Default)]
pub struct Covers {
    of_rule: BTreeMap<Pattern, Pattern>,
    users: BTreeMap<Pattern, usize>,
    /// How many flows each local port has, as its [`by_local_port`] cover.
    flows_on_port: BTreeMap<Pattern, usize>,
}

/// What adding a rule did.
pub struct Added {
    /// The filter lacks the cover.
    pub is_new: bool,
    /// The cover takes more than the rule.
    pub is_wide: bool,
}

impl Covers {
    pub fn add(&mut self, rule: Pattern) -> Added {
        let mut cover = rule;
        if rule.remote.is_some() {
            let on_port = count_up(&mut self.flows_on_port, by_local_port(&rule));
            cover = self.choose(&rule, on_port > 1);
        }
        self.of_rule.insert(rule, cover);
        Added {
            is_new: count_up(&mut self.users, cover) == 1,
            is_wide: cover != rule,
        }
    }

    /// Says whether the filter can do without the rule's cover.
    pub fn remove(&mut self, rule: &Pattern) -> bool {
        let Some(cover) = self.of_rule.remove(rule) else {
            return false;
        };
        if rule.remote.is_some() {
            count_down(&mut self.flows_on_port, by_local_port(rule));
        }
        count_down(&mut self.users, cover)
    }

    pub fn is_widely_covered(&self, flow: &Pattern) -> bool {
        self.of_rule.get(flow).is_some_and(|cover| cover != flow)
    }

    pub fn rules(&self) -> usize {
        self.of_rule.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pattern> {
        self.users.keys()
    }

    fn choose(&self, flow: &Pattern, shares_port: bool) -> Pattern {
        // A server's flows have a local port in common, and a client's have the remote end.
        let by_server = Pattern {
            local_port: PortSlice::ALL,
            ..*flow
        };
        let widest = Pattern {
            local_port: PortSlice {
                value: flow.local_port.value & WIDEST_MASK,
                mask: WIDEST_MASK,
            },
            ..by_local_port(flow)
        };
        let spent = instructions(self.iter());
        let mut wide = [by_local_port(flow), by_server, widest].into_iter();
        match wide.find(|cover| self.users.contains_key(cover)) {
            _ if spent < EXACT_INSTRUCTIONS => *flow,
            Some(cover) => cover,
            None if spent >= NARROW_INSTRUCTIONS => widest,
            None if shares_port => by_local_port(flow),
            None => by_server,
        }
    }
}

/// Roughly what sorted covers cost: one instruction each, and the comparisons of their addresses.
pub fn instructions<'a>(covers: impl Iterator<Item = &'a Pattern>) -> usize {
    let mut last = None;
    let cost = |cover: &Pattern| {
        let addresses = Some((cover.local, cover.remote));
        match std::mem::replace(&mut last, addresses) == addresses {
            true => 1,
            false if cover.local.is_ipv4() => 8,
            false => 20,
        }
    };
    covers.map(cost).sum()
}

pub fn by_local_port(flow: &Pattern) -> Pattern {
    Pattern {
        remote: None,
        remote_port: PortSlice::ALL,
        ..*flow
    }
}

/// Gives the new count.
pub fn count_up<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) -> usize {
    let count = counts.entry(key).or_default();
    *count += 1;
    *count
}

/// Says whether that was the last.
pub fn count_down<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) -> bool {
    match counts.get_mut(&key) {
        Some(count @ 2..) => {
            *count -= 1;
            false
        }
        _ => counts.remove(&key).is_some(),
    }
}
