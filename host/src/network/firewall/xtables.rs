//! Reads the matches and targets of iptables, which `iptables-nft` uses too.
//!
//! The offsets are those of the structures in `linux/netfilter/xt_*.h`.

use std::ops::RangeInclusive;

use super::packet::{ESTABLISHED, INVALID, NEW, UNTRACKED};
use super::ruleset::{ANY_PORT, Action, Field, Rejection, Rule, SAME_PORT, Side, Step, Test};
use crate::network::netlink::Value;

const SIDES: [Side; 2] = [Side::Source, Side::Destination];

pub struct Extension<'a> {
    pub name: &'a [u8],
    pub revision: u8,
    pub info: Value<'a>,
    pub ipv6: bool,
}

impl Extension<'_> {
    pub fn add_match(&self, rule: &mut Rule) {
        if self.records() {
            return rule.push(Step::Act(Action::Alter));
        }
        let tests = self.tests().unwrap_or_else(|| vec![Test::Maybe]);
        rule.extend(tests.into_iter().map(Step::Test));
    }

    pub fn add_target(&self, rule: &mut Rule) {
        if !matches!(self.name, b"LOG" | b"NFLOG" | b"TRACE") {
            rule.extend(self.target().unwrap_or(vec![Step::Act(Action::Alter)]));
        }
    }

    /// Whether the match remembers the packets that it sees, for other rules or other connections.
    fn records(&self) -> bool {
        const RECENT_CHECK: u8 = 1;
        const RECENT_MODIFIERS: u8 = 0x30;
        match self.name {
            b"recent" => self.byte(8).map(|it| it & !RECENT_MODIFIERS) != Some(RECENT_CHECK),
            b"connlimit" | b"connlabel" | b"socket" => true,
            _ => false,
        }
    }

    /// All must hold. `None` for a match that we do not follow.
    fn tests(&self) -> Option<Vec<Test>> {
        Some(match (self.name, self.revision) {
            (b"comment", _) => Vec::new(),
            (b"tcp", 0) => self.tcp()?,
            (b"udp", 0) => [self.both_ports(self.byte(8)?)?, vec![has_ports()]].concat(),
            (b"multiport", 1) => vec![self.multiport()?, has_ports()],
            (b"conntrack", 1..=3) => self.conntrack()?,
            (b"state", 0) => vec![Test::has_any(Field::State, self.info.u32()?)],
            (b"addrtype", 1) => self.addrtype()?,
            (b"iprange", 1) => self.iprange()?,
            (b"mark", 1) => vec![self.mark(Field::Mark)?],
            (b"connmark", 1) => {
                let is_tracked = Test::has_any(Field::State, NEW | ESTABLISHED);
                vec![is_tracked, self.mark(Field::ConnectionMark)?]
            }
            (b"set", 1..=4) => self.set()?,
            (b"rpfilter", 0) => vec![self.rpfilter()?],
            (b"pkttype", 0) => {
                let test = Test::equal(Field::PacketType, &[self.info.u32()? as u8]);
                vec![test.inverted_if(self.info.u32_at(4)? != 0)]
            }
            (b"policy", 0) => {
                // A packet that IPsec protects stays on the kernel anyway.
                const NONE: u16 = 4;
                vec![Test::Never.inverted_if(self.info.u16_at(304)? & NONE != 0)]
            }
            (b"frag", 0) => vec![Test::equal(Field::HasFragmentHeader, &[1]), Test::Maybe],
            // Our packets have no other extension headers.
            (b"rt" | b"hbh" | b"dst", 0) => vec![Test::Never],
            (b"helper" | b"connbytes", _) => vec![Test::has_any(Field::Tracked(4), u32::MAX)],
            _ => return None,
        })
    }

    fn byte(&self, at: usize) -> Option<u8> {
        self.info.0.get(at).copied()
    }

    fn ports(&self, side: Side, low_at: usize, high_at: usize) -> Option<Test> {
        let port = |at| self.info.u16_at(at).map(u16::to_be_bytes);
        Some(Test::within(
            Field::port(side),
            &port(low_at)?,
            &port(high_at)?,
        ))
    }

    /// `xt_tcp` and `xt_udp` start alike.
    fn both_ports(&self, inversions: u8) -> Option<Vec<Test>> {
        Some(vec![
            (self.ports(Side::Destination, 4, 6)?).inverted_if(inversions & 2 != 0),
            (self.ports(Side::Source, 0, 2)?).inverted_if(inversions & 1 != 0),
        ])
    }

    fn tcp(&self) -> Option<Vec<Test>> {
        let [option, mask, flags, inversions] = self.info.bytes_at(8)?;
        let flags = Test::masked(Field::Transport { at: 13, len: 1 }, &[mask], &[flags]);
        let mut tests = self.both_ports(inversions)?;
        tests.push(flags.inverted_if(inversions & 4 != 0));
        tests.extend((option != 0).then_some(Test::Maybe));
        Some(tests)
    }

    fn multiport(&self) -> Option<Test> {
        const PORTS: usize = 2;
        const STARTS_RANGE: usize = 32;
        const INVERTED: usize = 47;
        let sides = match self.byte(0)? {
            0 => &SIDES[..1],
            1 => &SIDES[1..],
            _ => &SIDES,
        };
        let (mut tests, mut low) = (Vec::new(), 0);
        while low < usize::from(self.byte(1)?) {
            let high = low + usize::from(self.byte(STARTS_RANGE + low)? != 0);
            for &side in sides {
                tests.push(self.ports(side, PORTS + 2 * low, PORTS + 2 * high)?);
            }
            low = high + 1;
        }
        Some(Test::Any(tests).inverted_if(self.byte(INVERTED)? != 0))
    }

    fn conntrack(&self) -> Option<Vec<Test>> {
        const STATE: u16 = 1;
        const STATE_ALIAS: u16 = 1 << 13;
        const STATE_UNTRACKED: u16 = 1 << 8;
        let (flags, inversions) = (self.info.u16_at(146)?, self.info.u16_at(148)?);
        let states = match self.revision {
            1 => self.byte(150)?.into(),
            _ => self.info.u16_at(150)?,
        };
        // The states SNAT and DNAT are left out: we carry no translated connection.
        let untracked = u32::from(states & STATE_UNTRACKED != 0) * UNTRACKED;
        let states = u32::from(states) & (INVALID | ESTABLISHED | NEW) | untracked;
        let mut tests = Vec::new();
        if flags & STATE != 0 {
            tests.push(Test::has_any(Field::State, states).inverted_if(inversions & STATE != 0));
        }
        if flags & !(STATE | STATE_ALIAS) != 0 {
            tests.push(Test::has_any(Field::Tracked(4), u32::MAX));
        }
        Some(tests)
    }

    fn addrtype(&self) -> Option<Vec<Test>> {
        const LIMITED_TO_INTERFACE: u32 = 4 | 8;
        let flags = (self.info.u32_at(4)).filter(|flags| flags & LIMITED_TO_INTERFACE == 0)?;
        let mut tests = Vec::new();
        for (nth, side) in SIDES.into_iter().enumerate() {
            let types = self.info.u16_at(2 * nth)?;
            let is =
                |kind: u8| Test::equal(Field::AddressType(side), &u32::from(kind).to_ne_bytes());
            let test = match types {
                0 => continue,
                // In IPv6 a local address is unicast too, and several types do not mean "any of".
                _ if self.ipv6 && !types.is_power_of_two() => Test::Maybe,
                _ if self.ipv6 && types == 1 << libc::RTN_UNICAST => {
                    is(libc::RTN_MULTICAST).inverted_if(true)
                }
                _ => Test::Any((0..16).filter(|it| types >> it & 1 != 0).map(is).collect()),
            };
            tests.push(test.inverted_if(flags >> nth & 1 != 0));
        }
        Some(tests)
    }

    fn iprange(&self) -> Option<Vec<Test>> {
        let (flags, len) = (self.byte(64)?, if self.ipv6 { 16 } else { 4 });
        let address = |at: usize| &self.info.0[at..][..len];
        let sides = SIDES.into_iter().enumerate();
        let tests = (sides.filter(|(nth, _)| flags >> nth & 1 != 0)).map(|(nth, side)| {
            Test::within(
                Field::Address(side),
                address(32 * nth),
                address(32 * nth + 16),
            )
            .inverted_if(flags >> (4 + nth) & 1 != 0)
        });
        Some(tests.collect())
    }

    fn mark(&self, field: Field) -> Option<Test> {
        let (mark, mask) = (self.info.bytes_at::<4>(0)?, self.info.bytes_at::<4>(4)?);
        Some(Test::masked(field, &mask, &mark).inverted_if(self.byte(8)? != 0))
    }

    fn set(&self) -> Option<Vec<Test>> {
        const INVERTED: u8 = 1;
        const FIRST_IS_SOURCE: u8 = 2;
        const COMPARES_COUNTERS: u32 = 1 << 5;
        const RETURNS_NOMATCH: u32 = 1 << 7;
        let flags = self.byte(3)?;
        // `xt_set_info_match_v3` and `v4`: two tests of counters, and then more flags.
        let has_more = |at: [usize; 3]| {
            let more = self.info.u32_at(at[2])? & (COMPARES_COUNTERS | RETURNS_NOMATCH);
            Some(self.byte(at[0])? != 0 || self.byte(at[1])? != 0 || more != 0)
        };
        let has_more = match self.revision {
            3 => has_more([8, 24, 40])?,
            4 => has_more([16, 32, 40])?,
            _ => flags & RETURNS_NOMATCH as u8 != 0,
        };
        let test = Test::InIpset {
            field: Field::Address(SIDES[usize::from(flags & FIRST_IS_SOURCE == 0)]),
            set: self.info.u16_at(0)?,
        };
        (!has_more).then(|| vec![test.inverted_if(flags & INVERTED != 0)])
    }

    fn rpfilter(&self) -> Option<Test> {
        const LOOSE: u8 = 1;
        const INVERTED: u8 = 8;
        let flags = self.byte(0)?;
        let strict = flags & LOOSE == 0;
        let test = Test::has_any(Field::ReversePath { strict }, u32::MAX);
        Some(test.inverted_if(flags & INVERTED != 0))
    }

    /// `None` for a target that alters the packet, or that we do not know.
    fn target(&self) -> Option<Vec<Step>> {
        const CT_NOTRACK: u16 = 1 | 2;
        let action = match (self.name, self.revision) {
            (b"REJECT", 0) => self.reject()?,
            (b"SNAT" | b"MASQUERADE", _) => Action::Translate(None),
            (b"DNAT" | b"REDIRECT" | b"NETMAP", _) => {
                Action::Translate(Some(self.translated_ports().unwrap_or(ANY_PORT)))
            }
            (b"NOTRACK", _) => Action::Untrack,
            (b"CT", _) if self.info.u16_at(0)? & CT_NOTRACK != 0 => Action::Untrack,
            (b"MARK", 2) => {
                let (xor, clear) = (self.info.u32_at(0)?, self.info.u32_at(4)?);
                return Some(vec![mark(Field::Mark, Field::Mark, [clear, 0, xor])]);
            }
            (b"CONNMARK", 1 | 2) => return Some(vec![self.connmark()?]),
            // It adds to one set, and deletes from another.
            (b"SET", 1..) => {
                let sets = [self.info.u16_at(0)?, self.info.u16_at(4)?];
                return Some(sets.map(|set| Step::Act(Action::FillIpset(set))).into());
            }
            _ => return None,
        };
        Some(vec![Step::Act(action)])
    }

    fn reject(&self) -> Option<Action> {
        let code = match (self.ipv6, self.info.u32()?) {
            (false, 7) | (true, 6) => return Some(Action::Reject(Rejection::Reset)),
            (false, code @ 0..=3) | (true, code @ 0..=4) => code as u8,
            (false, 5) => 9,
            (false, 6) => 10,
            (false, 8) => 13,
            (true, 7) => 5,
            (true, 8) => 6,
            _ => return None,
        };
        let (ipv4, ipv6) = (code, code);
        Some(Action::Reject(Rejection::Unreachable { ipv4, ipv6 }))
    }

    fn translated_ports(&self) -> Option<RangeInclusive<u16>> {
        const HAS_PORTS: u32 = 2;
        // `nf_nat_ipv4_multi_range_compat`, or else `nf_nat_range`.
        let is_old = !self.ipv6 && self.revision == 0;
        let (flags_at, ports_at) = if is_old { (4, 16) } else { (0, 36) };
        let port = |at| self.info.bytes_at(at).map(u16::from_be_bytes);
        let ports = port(ports_at)?..=port(ports_at + 2)?;
        let has_ports = self.info.u32_at(flags_at)? & HAS_PORTS != 0;
        Some(if has_ports { ports } else { SAME_PORT })
    }

    fn connmark(&self) -> Option<Step> {
        let number = |nth: usize| self.info.u32_at(4 * nth);
        let (value, own, packets) = (number(0)?, number(1)?, number(2)?);
        let mode = match self.revision {
            1 => self.byte(12)?,
            // The mark is not shifted.
            _ if self.byte(13)? == 0 => self.byte(14)?,
            _ => return None,
        };
        let (connection, packet) = (Field::ConnectionMark, Field::Mark);
        Some(match mode {
            0 => mark(connection, packet, [own, 0, value]),
            1 => mark(connection, packet, [own, packets, 0]),
            _ => mark(packet, connection, [packets, own, 0]),
        })
    }
}

fn has_ports() -> Test {
    Test::equal(Field::IsLaterFragment, &[0])
}

fn mark(target: Field, source: Field, [clear, keep, xor]: [u32; 3]) -> Step {
    Step::Mark {
        target,
        source,
        clear,
        keep,
        xor,
    }
}
