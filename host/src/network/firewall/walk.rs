//! Follows a packet through the rules, along every way that it could take.
//!
//! A rule that changes the packet or its connection ends the way, since the kernel must then see the
//! packet. So every rule meets the same packet, and a chain needs to be walked only once.

use rustc_hash::FxHashMap;

use super::bits::{self, Byte, Doubt, Truth};
use super::packet::{LONGEST, Packet, Reading, Tracking, Way};
use super::ruleset::{
    Action, Field, Found, Hook, Point, Rejection, Rule, Ruleset, Step, Subsystem, Test,
};
use super::set::Value;

/// nftables allows 16. Legacy iptables has no limit, and our stack has.
const DEEPEST: usize = 32;

/// The fates that a packet may meet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fates {
    kinds: u16,
    /// Why there is more than one.
    pub doubt: Doubt,
    pub rejection: Option<Rejection>,
    /// The first rule that may do anything but accept.
    pub cause: Option<Cause>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause {
    /// Among [`Ruleset::subsystems_for`].
    pub subsystem: u8,
    pub chain: u32,
    /// It is the chain's policy, and not one of its rules.
    pub is_policy: bool,
    pub kind: u16,
}

impl Fates {
    pub const ACCEPT: u16 = 1;
    pub const DROP: u16 = 1 << 1;
    pub const REJECT: u16 = 1 << 2;
    pub const TRANSLATE: u16 = 1 << 3;
    pub const ENCRYPT: u16 = 1 << 4;
    pub const ALTER: u16 = 1 << 5;
    pub const UNTRACK: u16 = 1 << 6;
    /// Rules may reject it in different ways.
    const REJECT_OTHERWISE: u16 = 1 << 7;
    const CONTINUE: u16 = 1 << 8;
    const RETURN: u16 = 1 << 9;
    /// What we can do in the kernel's place.
    pub const PLAIN: u16 = Self::ACCEPT | Self::DROP | Self::REJECT | Self::REJECT_OTHERWISE;

    pub fn only(kinds: u16) -> Fates {
        Fates {
            kinds,
            ..Fates::default()
        }
    }

    pub fn may(self, kinds: u16) -> bool {
        self.kinds & kinds != 0
    }

    /// It has no fate but these.
    pub fn is_within(self, kinds: u16) -> bool {
        self.kinds & !kinds == 0
    }

    pub fn add(&mut self, other: Fates) {
        self.kinds |= other.kinds;
        self.doubt = self.doubt.with(other.doubt);
        self.cause = self.cause.or(other.cause);
        match (self.rejection, other.rejection) {
            (Some(own), Some(other)) if own != other => self.kinds |= Self::REJECT_OTHERWISE,
            (own, other) => self.rejection = own.or(other),
        }
    }

    /// Puts `next` in place of the fate `kind`.
    fn then(&mut self, kind: u16, next: impl FnOnce() -> Fates) {
        if self.may(kind) {
            self.kinds &= !kind;
            self.add(next());
        }
    }

    /// The same if `truth` holds. Otherwise the packet goes on to the next rule.
    fn when(mut self, truth: Truth) -> Fates {
        if truth != Truth::Yes {
            self.kinds |= Self::CONTINUE;
            self.doubt = self.doubt.with(truth.doubt());
        }
        self.settled()
    }

    /// Ways that all end alike leave no doubt.
    fn settled(mut self) -> Fates {
        if self.kinds.is_power_of_two() {
            self.doubt = Doubt::NONE;
        }
        self
    }
}

/// What the whole ruleset may do to a packet. With `heeds_untrack`, such a rule ends its way.
pub fn fates(ruleset: &Ruleset, packet: &Packet, heeds_untrack: bool) -> Fates {
    let mut hooks = Vec::new();
    let sees = |hook: &Hook| !packet.segment.is_fragment() || sees_fragments(ruleset, packet, hook);
    let subsystems = ruleset.subsystems_for(packet.traffic.ipv6);
    for (index, subsystem) in subsystems.into_iter().enumerate() {
        let passed = subsystem
            .hooks
            .iter()
            .filter(|hook| passes(packet, hook) && sees(hook));
        hooks.extend(passed.map(|hook| (index as u8, hook)));
    }
    let order = |(_, hook): &(u8, &Hook)| (hook.point.is_incoming(), hook.point, hook.priority);
    hooks.sort_by_key(order);
    let mut fates = Fates::only(Fates::ACCEPT);
    // The order of chains with one priority is not defined, so any of them may come first.
    for level in hooks.chunk_by(|one, other| order(one) == order(other)) {
        fates.then(Fates::ACCEPT, || {
            let (mut all, mut may_pass, mut acting) = (Fates::default(), true, 0);
            for &(index, hook) in level {
                let subsystem = subsystems[usize::from(index)];
                let own = Walk::new(ruleset, (index, subsystem), hook, packet, heeds_untrack).run();
                may_pass &= own.may(Fates::ACCEPT);
                acting += u32::from(!own.is_within(Fates::ACCEPT));
                all.add(own);
            }
            if !may_pass {
                all.kinds &= !Fates::ACCEPT;
            }
            all.doubt.is_random |= acting > 1 && !(all.kinds & !Fates::ACCEPT).is_power_of_two();
            all.settled()
        });
    }
    fates.settled()
}

/// Whether a rule that translates might match a packet before routing, wherever the rule stands.
pub fn may_translate(
    ruleset: &Ruleset,
    subsystem: &Subsystem,
    rule: &Rule,
    packet: &Packet,
) -> bool {
    let hook = Hook {
        point: Point::Prerouting,
        priority: Point::Prerouting.nat_priority(),
        ipv6: None,
        devices: Vec::new(),
        is_nat: true,
        chain: 0,
        policy: Action::Accept,
    };
    let fates = Walk::new(ruleset, (0, subsystem), &hook, packet, false).rule(rule, (0, false));
    !fates.is_within(Fates::CONTINUE)
}

/// Connection tracking reassembles early. Without it, IPv4 does so before the input hook, and IPv6 after.
fn sees_fragments(ruleset: &Ruleset, packet: &Packet, hook: &Hook) -> bool {
    let ipv6 = packet.traffic.ipv6;
    let tracks = (ruleset.subsystems_for(ipv6).iter()).any(|it| it.uses.tracking);
    match hook.point {
        Point::Prerouting => !tracks || hook.priority <= libc::NF_IP_PRI_CONNTRACK_DEFRAG,
        Point::Input => !tracks && ipv6,
        _ => true,
    }
}

fn passes(packet: &Packet, hook: &Hook) -> bool {
    let is_on_way = match packet.way {
        Way::In => hook.point.is_incoming(),
        Way::Out => !hook.point.is_incoming(),
        Way::Loopback => true,
    };
    let is_on_device = match (hook.point, packet.device()) {
        (Point::BridgeIn | Point::BridgeOut, device) => device.is_none_or(|it| it.is_stacked),
        (Point::Ingress | Point::Egress, Some(device)) if !device.is_stacked => {
            (hook.devices.iter()).any(|start| device.name.starts_with(start))
        }
        (Point::Ingress | Point::Egress, _) => hook.devices.iter().any(|name| name != b"lo\0"),
        _ => true,
    };
    let is_first = match packet.tracking {
        Tracking::Tracked => packet.segment.is_new(),
        Tracking::Untracked => false,
        Tracking::Unknown => true,
    };
    is_on_way
        && is_on_device
        && hook.ipv6.is_none_or(|ipv6| ipv6 == packet.traffic.ipv6)
        && (is_first || !hook.is_nat)
}

/// Tests a field's bytes, and its [`Reading::never`].
type Check<'a> = &'a dyn Fn(&[Byte], Option<&[u8]>) -> Truth;

/// A chain, and whether its policy acts.
type Place = (u32, bool);

/// One packet's way through one base chain.
struct Walk<'a> {
    ruleset: &'a Ruleset,
    index: u8,
    subsystem: &'a Subsystem,
    hook: &'a Hook,
    packet: &'a Packet<'a>,
    /// Connection tracking has met the packet.
    has_entry: bool,
    heeds_untrack: bool,
    registers: [Byte; LONGEST],
    /// The register that holds a field with a [`Reading::never`].
    never: Option<(u8, &'static [u8])>,
    walked: FxHashMap<u32, Fates>,
    depth: usize,
}

impl<'a> Walk<'a> {
    fn new(
        ruleset: &'a Ruleset,
        (index, subsystem): (u8, &'a Subsystem),
        hook: &'a Hook,
        packet: &'a Packet<'a>,
        heeds_untrack: bool,
    ) -> Self {
        let has_entry = match hook.point {
            Point::Ingress | Point::BridgeIn => false,
            Point::Prerouting | Point::Output => hook.priority > libc::NF_IP_PRI_CONNTRACK,
            _ => true,
        };
        Walk {
            ruleset,
            index,
            subsystem,
            hook,
            packet,
            has_entry,
            heeds_untrack: heeds_untrack && !has_entry,
            registers: [Byte::RANDOM; LONGEST],
            never: None,
            walked: FxHashMap::default(),
            depth: 0,
        }
    }

    fn run(mut self) -> Fates {
        let hook = self.hook;
        let mut fates = self.chain(hook.chain);
        fates.then(Fates::RETURN, || self.act(&hook.policy, (hook.chain, true)));
        // We do not know which of the devices below it the packet takes.
        let is_below = !(Point::Prerouting..=Point::Postrouting).contains(&hook.point);
        if is_below && self.packet.device().is_none_or(|it| it.is_stacked) {
            fates = fates.when(Truth::RANDOM);
            fates.then(Fates::CONTINUE, || Fates::only(Fates::ACCEPT));
        }
        fates.settled()
    }

    fn chain(&mut self, id: u32) -> Fates {
        if let Some(&fates) = self.walked.get(&id) {
            return fates;
        }
        let chain = self.subsystem.chains.get(id as usize);
        let Some(chain) = chain.filter(|_| self.depth < DEEPEST) else {
            return self.act(&Action::Alter, (self.hook.chain, false));
        };
        self.depth += 1;
        let mut fates = Fates::only(Fates::CONTINUE);
        for rule in &chain.rules {
            fates.then(Fates::CONTINUE, || self.rule(rule, (id, false)));
            if !fates.may(Fates::CONTINUE) {
                break;
            }
        }
        fates.then(Fates::CONTINUE, || Fates::only(Fates::RETURN));
        self.depth -= 1;
        self.walked.insert(id, fates.settled());
        fates.settled()
    }

    fn rule(&mut self, rule: &'a Rule, place: Place) -> Fates {
        let mut truth = Truth::Yes;
        for step in rule {
            match step {
                Step::Act(Action::Untrack) if !self.heeds_untrack => {}
                Step::Act(action) => return self.act(action, place).when(truth),
                &Step::Lookup {
                    set,
                    key,
                    then: Found::Verdict,
                } => return self.map(set, key, place).when(truth),
                Step::Mark { .. } if self.changes_mark(step) => {
                    return self.act(&Action::Alter, place).when(truth);
                }
                _ => truth = truth.and(self.step(step)),
            }
            if truth == Truth::No {
                break;
            }
        }
        Fates::only(Fates::CONTINUE)
    }

    fn act(&mut self, action: &Action, (chain, is_policy): Place) -> Fates {
        let kind = match *action {
            Action::Accept => return Fates::only(Fates::ACCEPT),
            Action::Continue => return Fates::only(Fates::CONTINUE),
            Action::Return => return Fates::only(Fates::RETURN),
            Action::Untrack => return Fates::only(Fates::UNTRACK),
            Action::Goto(target) => return self.chain(target),
            Action::Jump(target) => {
                let mut fates = self.chain(target);
                fates.then(Fates::RETURN, || Fates::only(Fates::CONTINUE));
                return fates;
            }
            Action::Drop => Fates::DROP,
            Action::Reject(_) => Fates::REJECT,
            Action::Translate(_) => Fates::TRANSLATE,
            Action::Encrypt => Fates::ENCRYPT,
            Action::FillSet(_) | Action::FillIpset(_) | Action::Alter => Fates::ALTER,
        };
        Fates {
            rejection: match *action {
                Action::Reject(rejection) => Some(rejection),
                _ => None,
            },
            cause: Some(Cause {
                subsystem: self.index,
                chain,
                is_policy,
                kind,
            }),
            ..Fates::only(kind)
        }
    }

    /// Looks a verdict up.
    fn map(&mut self, set: u32, key: u8, place: Place) -> Fates {
        let (mut actions, mut doubt) = (Vec::new(), Doubt::NONE);
        let found = self.find(set, key, |truth, value| {
            doubt = doubt.with(truth.doubt());
            actions.push(match value {
                Value::Verdict(action) => action,
                _ => &Action::Alter,
            });
        });
        let Some(found) = found else {
            return self.act(&Action::Alter, place).when(Truth::RANDOM);
        };
        let mut fates = Fates {
            doubt,
            ..Fates::default()
        };
        (actions.into_iter()).for_each(|action| fates.add(self.act(action, place)));
        fates.when(found)
    }

    /// `None` if the set could hold anything.
    fn find(&self, id: u32, key: u8, each: impl FnMut(Truth, &'a Value)) -> Option<Truth> {
        let set = self.subsystem.sets.get(id as usize)?;
        let key = self.registers.get(key.into()..)?.get(..set.key_len())?;
        (set.is_known && !self.subsystem.uses.filled_sets.contains(&id))
            .then(|| set.find(key, each))
    }

    /// Runs a step that decides nothing. Gives whether the rule goes on.
    fn step(&mut self, step: &Step) -> Truth {
        match *step {
            Step::Test(ref test) => return self.test(test),
            Step::Load { field, to } => {
                let reading = self.read(field);
                self.store(to, reading.bytes().iter().copied());
                self.never = reading.never.map(|never| (to, never));
                return reading.exists;
            }
            Step::Constant { ref bytes, to } => {
                self.store(to, bytes.iter().copied().map(Byte::known));
            }
            Step::Bitwise {
                from,
                to,
                ref mask,
                ref xor,
            } => {
                let never = self.never.filter(|&(at, never)| {
                    let keeps = |at| mask.get(at) == Some(&0xff) && xor.get(at) == Some(&0);
                    at == from && (0..never.len()).all(keeps)
                });
                let old = self.registers;
                let bytes = old.iter().skip(from.into()).zip(mask.iter().zip(xor));
                self.store(
                    to,
                    bytes.map(|(byte, (&mask, &xor))| byte.bitwise(mask, xor)),
                );
                self.never = never.map(|(_, never)| (to, never));
            }
            Step::Swap {
                from,
                to,
                len,
                size,
            } => {
                let old = self.registers;
                let words = old[usize::from(from).min(LONGEST)..].chunks(size.max(1).into());
                let bytes = words.flat_map(|word| word.iter().rev().copied());
                self.store(to, bytes.take(len.into()));
            }
            Step::Lookup { set, key, then } => return self.look_up(set, key, then),
            Step::Mark { .. } | Step::Act(_) => {}
        }
        Truth::Yes
    }

    fn look_up(&mut self, set: u32, key: u8, then: Found) -> Truth {
        let (mut data, mut doubt) = (None, Doubt::NONE);
        let found = self.find(set, key, |truth, value| match (truth, value) {
            (Truth::Yes, Value::Data(bytes)) => data = Some(bytes),
            _ => doubt = doubt.with(truth.doubt()),
        });
        if let Found::Data { to } = then {
            let set = self.subsystem.sets.get(set as usize);
            let len = set.map_or(LONGEST, |set| set.data_len.into());
            let doubt = if found.is_some() {
                doubt
            } else {
                Doubt::RANDOM
            };
            match data.filter(|_| doubt == Doubt::NONE) {
                Some(bytes) => self.store(to, bytes.iter().copied().map(Byte::known)),
                None => self.store(to, std::iter::repeat_n(Byte::partly(0, 0xff, doubt), len)),
            }
        }
        let found = found.unwrap_or(Truth::RANDOM);
        if then == Found::NotMember {
            !found
        } else {
            found
        }
    }

    fn test(&self, test: &Test) -> Truth {
        let with = |field, len: usize, check: Check<'_>| {
            if let Field::Register { at, .. } = field {
                let never = self.never.filter(|it| it.0 == at).map(|it| it.1);
                let bytes = self.registers.get(at.into()..usize::from(at) + len);
                return bytes.map_or(Truth::RANDOM, |bytes| check(bytes, never));
            }
            let reading = self.read(field);
            (reading.bytes().get(..len)).map_or(Truth::RANDOM, |bytes| check(bytes, reading.never))
        };
        match test {
            Test::Masked { field, mask, value } => with(*field, mask.len(), &|bytes, never| {
                let asks_for = |start: &[u8]| {
                    value.starts_with(start) && mask.iter().take(start.len()).all(|&it| it == 0xff)
                };
                match never.is_some_and(asks_for) {
                    true => Truth::No,
                    false => bits::masked(bytes, mask, value),
                }
            }),
            Test::Within { field, low, high } => with(*field, low.len(), &|bytes, _| {
                bits::within(bytes, low, high)
            }),
            Test::InIpset { field, set } => match self.ruleset.ipsets.get(set) {
                Some(set) => set.find(self.read(*field).bytes(), |_, _| {}),
                None => Truth::RANDOM,
            },
            Test::Not(test) => !self.test(test),
            Test::Any(tests) => (tests.iter()).fold(Truth::No, |any, test| any.or(self.test(test))),
            Test::Never => Truth::No,
            Test::Maybe => Truth::RANDOM,
        }
    }

    /// Copying a mark of zero to and fro, as many rulesets do for every packet, changes nothing.
    fn changes_mark(&self, step: &Step) -> bool {
        let &Step::Mark {
            target,
            source,
            clear,
            keep,
            xor,
        } = step
        else {
            return false;
        };
        let number = |field| {
            let reading = self.read(field);
            let byte = |at: usize| reading.bytes().get(at)?.get();
            Some(u32::from_ne_bytes([byte(0)?, byte(1)?, byte(2)?, byte(3)?]))
        };
        (number(target).zip(number(source)))
            .is_none_or(|(old, source)| old & !clear ^ source & keep ^ xor != old)
    }

    fn read(&self, field: Field) -> Reading {
        match field {
            Field::Register { at, len } => {
                let bytes = self.registers.iter().skip(at.into());
                Reading::of(bytes.take(len.into()).copied())
            }
            _ => self.packet.read(field, self.hook.point, self.has_entry),
        }
    }

    /// As in the kernel, zeroes fill the last 32 bits.
    fn store(&mut self, at: u8, bytes: impl Iterator<Item = Byte>) {
        let registers = &mut self.registers[usize::from(at).min(LONGEST)..];
        let len = (registers.iter_mut().zip(bytes))
            .map(|(to, from)| *to = from)
            .count();
        let padding = registers.iter_mut().take(len.next_multiple_of(4)).skip(len);
        padding.for_each(|byte| *byte = Byte::ZERO);
        self.never = None;
    }
}
