//! The rules of nftables, legacy iptables and IPsec, in one form.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::Filtering;
use super::set::Set;

/// Everything that we know of the firewall. The keeper sends it to a process that may not read it.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ruleset {
    pub ipsec: Subsystem,
    pub nftables: Subsystem,
    /// For IPv4, and for IPv6.
    pub legacy: [Subsystem; 2],
    /// By the kernel's index. One that is missing could hold anything.
    pub ipsets: BTreeMap<u16, Set>,
}

impl Ruleset {
    pub fn subsystems(&self) -> [&Subsystem; 4] {
        let [ipv4, ipv6] = &self.legacy;
        [&self.ipsec, &self.nftables, ipv4, ipv6]
    }

    /// Those that see one version of IP.
    pub fn subsystems_for(&self, ipv6: bool) -> [&Subsystem; 3] {
        [&self.ipsec, &self.nftables, &self.legacy[usize::from(ipv6)]]
    }

    /// No packet meets a rule.
    pub fn is_empty(&self) -> bool {
        let is_empty = |it: &&Subsystem| it.hooks.is_empty() && it.unreadable.is_none();
        self.subsystems().iter().all(is_empty)
    }

    /// Whether the kernel may be tracking connections for these rules.
    pub fn tracks(&self) -> bool {
        let tracks = |it: &&Subsystem| it.uses.tracking || it.unreadable.is_some();
        self.subsystems().iter().any(tracks)
    }
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subsystem {
    pub hooks: Vec<Hook>,
    pub chains: Vec<Chain>,
    pub sets: Vec<Set>,
    pub uses: Uses,
    /// Rules that cannot be read could do anything.
    pub unreadable: Option<Filtering>,
}

/// What a subsystem's rules need or change, wherever they stand.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uses {
    pub tracking: bool,
    pub ipsets: Vec<u16>,
    /// The ipsets and sets that packets add to, of which the kernel says nothing.
    pub filled_ipsets: Vec<u16>,
    pub filled_sets: Vec<u32>,
    /// The ports that a destination may be translated to.
    pub translated_ports: Vec<RangeInclusive<u16>>,
}

impl Subsystem {
    pub fn unreadable(why: Filtering) -> Subsystem {
        Subsystem {
            unreadable: Some(why),
            ..Subsystem::default()
        }
    }

    /// Call it after changing the chains.
    pub fn note_uses(&mut self) {
        let mut uses = Uses::default();
        let rules = self.chains.iter().flat_map(|chain| &chain.rules);
        for step in rules.flatten() {
            match step {
                Step::Load { field, .. } => uses.tracking |= field.needs_tracking(),
                Step::Test(test) => uses.note(test),
                Step::Mark { target, source, .. } => {
                    uses.tracking |= target.needs_tracking() || source.needs_tracking();
                }
                Step::Act(Action::FillSet(set)) => uses.filled_sets.push(*set),
                Step::Act(Action::FillIpset(set)) => uses.filled_ipsets.push(*set),
                Step::Act(Action::Translate(ports)) => {
                    uses.tracking = true;
                    uses.translated_ports.extend(ports.clone());
                }
                Step::Act(Action::Alter) => uses.tracking = true,
                _ => {}
            }
        }
        uses.ipsets.sort_unstable();
        uses.ipsets.dedup();
        (uses.translated_ports).sort_unstable_by_key(|ports| (*ports.start(), *ports.end()));
        uses.translated_ports.dedup();
        self.uses = uses;
    }
}

impl Uses {
    fn note(&mut self, test: &Test) {
        match test {
            Test::Masked { field, .. } | Test::Within { field, .. } => {
                self.tracking |= field.needs_tracking();
            }
            Test::InIpset { set, .. } => self.ipsets.push(*set),
            Test::Not(test) => self.note(test),
            Test::Any(tests) => tests.iter().for_each(|test| self.note(test)),
            Test::Never | Test::Maybe => {}
        }
    }
}

/// The places where offloaded traffic would have met rules, in the order that a packet passes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Point {
    Ingress,
    BridgeIn,
    Prerouting,
    Input,
    Output,
    Postrouting,
    BridgeOut,
    Egress,
}

impl Point {
    /// Offloaded traffic starts or ends here, so it would never have passed the forward hook.
    pub fn of_ip_hook(number: u32) -> Option<Point> {
        const NF_INET_INGRESS: i32 = 5;
        match number as i32 {
            libc::NF_INET_PRE_ROUTING => Some(Point::Prerouting),
            libc::NF_INET_LOCAL_IN => Some(Point::Input),
            libc::NF_INET_LOCAL_OUT => Some(Point::Output),
            libc::NF_INET_POST_ROUTING => Some(Point::Postrouting),
            NF_INET_INGRESS => Some(Point::Ingress),
            _ => None,
        }
    }

    pub fn is_incoming(self) -> bool {
        self <= Point::Input
    }

    /// All chains of type `nat` run at this priority, whatever their own.
    pub fn nat_priority(self) -> i32 {
        match self {
            Point::Prerouting | Point::Output => libc::NF_IP_PRI_NAT_DST,
            _ => libc::NF_IP_PRI_NAT_SRC,
        }
    }
}

/// Where a base chain is attached.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hook {
    pub point: Point,
    pub priority: i32,
    /// `None` for both versions of IP.
    pub ipv6: Option<bool>,
    /// At ingress and egress: what the names of its devices start with, a final NUL included.
    pub devices: Vec<Vec<u8>>,
    /// It sees only a flow's first packet.
    pub is_nat: bool,
    pub chain: u32,
    pub policy: Action,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chain {
    /// As an operator would look for it.
    pub name: String,
    pub rules: Vec<Rule>,
}

/// It runs until a test fails or an action decides.
pub type Rule = Vec<Step>;

/// Registers are known by the offset of their first byte.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Load {
        field: Field,
        to: u8,
    },
    Constant {
        bytes: Box<[u8]>,
        to: u8,
    },
    /// `(from & mask) ^ xor`.
    Bitwise {
        from: u8,
        to: u8,
        mask: Box<[u8]>,
        xor: Box<[u8]>,
    },
    /// Reverses each `size` bytes.
    Swap {
        from: u8,
        to: u8,
        len: u8,
        size: u8,
    },
    Test(Test),
    Lookup {
        set: u32,
        key: u8,
        then: Found,
    },
    /// Sets the packet's mark or its connection's to `(target & !clear) ^ (source & keep) ^ xor`.
    Mark {
        target: Field,
        source: Field,
        clear: u32,
        keep: u32,
        xor: u32,
    },
    Act(Action),
}

/// What a look-up is for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Found {
    Member,
    NotMember,
    Verdict,
    Data { to: u8 },
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Test {
    /// `field & mask == value`.
    Masked {
        field: Field,
        mask: Box<[u8]>,
        value: Box<[u8]>,
    },
    /// Compares as `memcmp` does, both ends included.
    Within {
        field: Field,
        low: Box<[u8]>,
        high: Box<[u8]>,
    },
    /// `field` is the address, if the set is one of addresses.
    InIpset {
        field: Field,
        set: u16,
    },
    Not(Box<Test>),
    Any(Vec<Test>),
    Never,
    /// It depends on something that we do not follow, such as a rate.
    Maybe,
}

impl Test {
    pub fn equal(field: Field, value: &[u8]) -> Test {
        Test::masked(field, &vec![0xff; value.len()], value)
    }

    pub fn masked(field: Field, mask: &[u8], value: &[u8]) -> Test {
        let (mask, value) = (mask.into(), value.into());
        Test::Masked { field, mask, value }
    }

    pub fn within(field: Field, low: &[u8], high: &[u8]) -> Test {
        let (low, high) = (low.into(), high.into());
        Test::Within { field, low, high }
    }

    /// A 32-bit field has one of these bits.
    pub fn has_any(field: Field, bits: u32) -> Test {
        Test::masked(field, &bits.to_ne_bytes(), &[0; 4]).inverted_if(true)
    }

    pub fn inverted_if(self, is_inverted: bool) -> Test {
        match is_inverted {
            true => Test::Not(Box::new(self)),
            false => self,
        }
    }
}

/// One end of a packet.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    Source,
    Destination,
}

/// Something about a packet, in the layout that nftables gives it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Field {
    Register {
        at: u8,
        len: u8,
    },
    Network {
        at: u8,
        len: u8,
    },
    Transport {
        at: u8,
        len: u8,
    },
    Address(Side),
    Family,
    EtherType,
    Protocol,
    PacketType,
    /// 1 if an IPv6 packet has a fragment header, and else 0.
    HasFragmentHeader,
    /// 1 for a fragment that is not the first, and so has no ports.
    IsLaterFragment,
    Mark,
    Interface {
        out: bool,
    },
    InterfaceName {
        out: bool,
    },
    /// `RTN_*`.
    AddressType(Side),
    /// The interface of the route to the source. If `strict`, zero unless the packet came by it.
    ReversePath {
        strict: bool,
    },
    HasReversePath {
        strict: bool,
    },
    State,
    Status,
    ConnectionMark,
    /// This many bytes that we do not follow.
    Unknown(u8),
    /// The same, from connection tracking.
    Tracked(u8),
    /// The same, and the rule ends here if the packet has no such thing.
    Optional(u8),
}

impl Field {
    pub fn port(side: Side) -> Field {
        let at = if side == Side::Source { 0 } else { 2 };
        Field::Transport { at, len: 2 }
    }

    fn needs_tracking(self) -> bool {
        use Field::*;
        matches!(self, State | Status | ConnectionMark | Tracked(_))
    }
}

/// The ports of a translation that changes only the address.
pub const SAME_PORT: RangeInclusive<u16> = 0..=u16::MAX;
/// The ports of one that takes them from a map, or that we cannot read.
pub const ANY_PORT: RangeInclusive<u16> = 1..=u16::MAX;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Accept,
    Drop,
    Reject(Rejection),
    /// On to the next rule.
    Continue,
    Return,
    Jump(u32),
    Goto(u32),
    Untrack,
    /// With the ports that it may give a destination, or [`SAME_PORT`].
    Translate(Option<RangeInclusive<u16>>),
    FillSet(u32),
    FillIpset(u16),
    Encrypt,
    /// It rewrites, queues or records the packet, or does something that we do not know.
    Alter,
}

/// What a rule that rejects a packet sends back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Rejection {
    /// A TCP reset.
    Reset,
    /// "Destination unreachable".
    Unreachable {
        /// The code for ICMP.
        ipv4: u8,
        /// The code for ICMPv6.
        ipv6: u8,
    },
}
