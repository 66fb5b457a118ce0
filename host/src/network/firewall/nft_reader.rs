//! Reads nftables' chains and rules. After a change it reads only the chains and sets that changed:
//! a cluster node has 100,000 rules, and changes a few every second.

use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::io::{Errno, Result};

use super::expression::{self, Names};
use super::nft_set;
use super::nftables::{Table, message_kind};
use super::ruleset::{Action, Chain, Hook, Point, Rule, Subsystem};
use super::set::Set;
use crate::network::netlink::{Channel, Message, Request, Value};

// From linux/netfilter/nf_tables.h.
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const HOOK_DEVICE: u16 = 3;
const HOOK_DEVICES: u16 = 4;
const DEVICE_NAME: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const SET_NAME: u16 = 2;

/// The kernel searches all chains for each one that is asked for. Beyond this many, we read all.
const MOST_CHAINS_SINGLY: usize = 64;

/// A chain or a set.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    family: u8,
    table: Vec<u8>,
    name: Vec<u8>,
}

impl Key {
    fn of(message: Message<'_>, name: u16) -> Option<Key> {
        let (&[family, ..], attributes) = message.split::<4>()?;
        Some(Key {
            family,
            table: attributes.get(TABLE)?.name().into(),
            name: attributes.get(name)?.name().into(),
        })
    }

    fn sibling(&self, name: &[u8]) -> Key {
        let (table, name) = (self.table.clone(), name.into());
        Key {
            table,
            name,
            ..*self
        }
    }

    /// An empty name stands for the whole table. Rules and sets have theirs in the same attribute.
    pub fn request(&self, message: i32, flags: i32) -> Request {
        let text = |name: &[u8]| [name, &[0]].concat();
        let request = Request::new(message_kind(message), flags as u16, &[self.family, 0, 0, 0])
            .with(TABLE, &text(&self.table));
        match self.name.is_empty() {
            true => request,
            false => request.with(RULE_CHAIN, &text(&self.name)),
        }
    }
}

/// The family as `nft` spells it, if its tables see IP.
fn family_name(family: u8) -> Option<&'static str> {
    match family.into() {
        libc::NFPROTO_IPV4 => Some("ip"),
        libc::NFPROTO_IPV6 => Some("ip6"),
        libc::NFPROTO_INET => Some("inet"),
        libc::NFPROTO_NETDEV => Some("netdev"),
        libc::NFPROTO_BRIDGE => Some("bridge"),
        _ => None,
    }
}

/// What must be read again.
#[derive(Default)]
pub struct Outdated {
    pub is_all: bool,
    /// A chain came, went, or changed its hook or policy.
    is_chain_list: bool,
    chains: FxHashSet<Key>,
    sets: FxHashSet<Key>,
}

impl Outdated {
    pub fn is_nothing(&self) -> bool {
        !self.is_all && self.chains.is_empty() && self.sets.is_empty()
    }

    pub fn note(&mut self, message: Message<'_>) {
        let (keys, name) = match i32::from(message.kind & 0xff) {
            _ if self.is_all => return,
            libc::NFT_MSG_NEWCHAIN | libc::NFT_MSG_DELCHAIN => {
                self.is_chain_list = true;
                (&mut self.chains, CHAIN_NAME)
            }
            libc::NFT_MSG_NEWRULE | libc::NFT_MSG_DELRULE => (&mut self.chains, RULE_CHAIN),
            libc::NFT_MSG_NEWSET | libc::NFT_MSG_DELSET => (&mut self.sets, SET_NAME),
            libc::NFT_MSG_NEWSETELEM | libc::NFT_MSG_DELSETELEM => (&mut self.sets, SET_NAME),
            // Counters, quotas and the like, whose values we never read.
            libc::NFT_MSG_NEWOBJ | libc::NFT_MSG_DELOBJ => return,
            _ => return self.is_all = true,
        };
        let is_known = Key::of(message, name).map(|key| keys.insert(key)).is_some();
        self.is_all |= !is_known || self.chains.len() > MOST_CHAINS_SINGLY;
    }
}

#[derive(Default)]
pub struct Reader {
    /// Those that offloaded traffic could meet, each with an empty name.
    tables: Vec<Key>,
    /// The chains that exist.
    live: FxHashSet<Key>,
    chains: FxHashMap<Key, u32>,
    sets: FxHashMap<Key, u32>,
    /// Sets that a rule has named, and that must be read.
    unread: FxHashSet<Key>,
    /// When each set next loses an element, which the kernel does not announce.
    expiries: FxHashMap<Key, Instant>,
}

/// The names in one table.
struct Scope<'a>(&'a mut Reader, &'a Key);

impl Names for Scope<'_> {
    fn chain(&mut self, name: &[u8]) -> u32 {
        number(&mut self.0.chains, self.1.sibling(name))
    }

    fn set(&mut self, name: &[u8]) -> u32 {
        let key = self.1.sibling(name);
        // The name of an anonymous set is used again for another.
        if name.starts_with(b"__") || !self.0.sets.contains_key(&key) {
            self.0.unread.insert(key.clone());
        }
        number(&mut self.0.sets, key)
    }
}

fn number(numbers: &mut FxHashMap<Key, u32>, key: Key) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(key).or_insert(next)
}

impl Reader {
    pub fn read_all(kernel: &mut Channel, tables: &[Table]) -> Result<(Reader, Subsystem)> {
        let is_met = |table: &&Table| !table.is_dormant() && family_name(table.family).is_some();
        let key = |table: &Table| Key {
            family: table.family,
            table: table.name.clone(),
            name: Vec::new(),
        };
        let mut reader = Reader {
            tables: tables.iter().filter(is_met).map(key).collect(),
            ..Reader::default()
        };
        let mut rules = Subsystem::default();
        if !reader.tables.is_empty() {
            rules.hooks = reader.read_chains(kernel)?;
            for table in reader.tables.clone() {
                for (id, rule) in reader.read_rules(kernel, &table)? {
                    reader.chain(&mut rules, id).rules.push(rule);
                }
            }
            reader.finish(kernel, &mut rules)?;
        }
        Ok((reader, rules))
    }

    /// Gives whether the rules changed, or `None` if all must be read again.
    pub fn update(
        &mut self,
        kernel: &mut Channel,
        rules: &mut Subsystem,
        outdated: &Outdated,
    ) -> Result<Option<bool>> {
        let has_many_dead = self.chains.len() > 2 * self.live.len() + MOST_CHAINS_SINGLY;
        if outdated.is_all || has_many_dead {
            return Ok(None);
        }
        let mut has_changed = false;
        if outdated.is_chain_list {
            let before = std::mem::take(&mut self.live);
            let hooks = self.read_chains(kernel)?;
            // A chain that went unannounced was renamed, and the jumps to it have changed.
            if !(before.difference(&self.live)).all(|gone| outdated.chains.contains(gone)) {
                return Ok(None);
            }
            has_changed |= super::replace(&mut rules.hooks, hooks);
        }
        for key in &outdated.chains {
            if let Some(&id) = self.chains.get(key) {
                let new = self.read_rules(kernel, key)?.into_iter().map(|it| it.1);
                has_changed |= super::replace(&mut self.chain(rules, id).rules, new.collect());
            }
        }
        let named = outdated
            .sets
            .iter()
            .filter(|key| self.sets.contains_key(key));
        self.unread.extend(named.cloned());
        Ok(Some(self.finish(kernel, rules)? | has_changed))
    }

    pub fn note_expired(&self, outdated: &mut Outdated) {
        let expired = (self.expiries.iter()).filter(|&(_, &time)| time <= Instant::now());
        outdated.sets.extend(expired.map(|(key, _)| key.clone()));
    }

    fn chain<'a>(&self, rules: &'a mut Subsystem, id: u32) -> &'a mut Chain {
        rules.chains.resize_with(self.chains.len(), Chain::default);
        &mut rules.chains[id as usize]
    }

    fn read_chains(&mut self, kernel: &mut Channel) -> Result<Vec<Hook>> {
        let request = Request::dump(message_kind(libc::NFT_MSG_GETCHAIN), &[0; 4]);
        let chains = kernel.ask(request, |message| {
            let key = Key::of(message, CHAIN_NAME)?;
            let is_its = |table: &Key| (table.family, &table.table) == (key.family, &key.table);
            self.tables.iter().any(is_its).then_some(())?;
            let id = number(&mut self.chains, key.clone());
            Some((parse_hook(key.family, message.split::<4>()?.1, id), key))
        })?;
        let (hooks, live): (Vec<_>, _) = chains.into_iter().unzip();
        self.live = live;
        Ok(hooks.into_iter().flatten().collect())
    }

    /// Those of a chain or a table, with their chains' numbers.
    fn read_rules(&mut self, kernel: &mut Channel, of: &Key) -> Result<Vec<(u32, Rule)>> {
        let ipv6 = i32::from(of.family) == libc::NFPROTO_IPV6;
        let request = of.request(libc::NFT_MSG_GETRULE, libc::NLM_F_DUMP);
        kernel.ask(request, |message| {
            let (attributes, mut names) = (message.split::<4>()?.1, Scope(self, of));
            let chain = names.chain(attributes.get(RULE_CHAIN)?.name());
            let expressions = attributes.get(RULE_EXPRESSIONS)?;
            Some((chain, expression::parse_rule(expressions, ipv6, &mut names)))
        })
    }

    /// Reads the sets that are due, and names the chains. Gives whether a set changed.
    fn finish(&mut self, kernel: &mut Channel, rules: &mut Subsystem) -> Result<bool> {
        let mut has_changed = false;
        rules.sets.resize_with(self.sets.len(), Set::default);
        rules.note_uses();
        for key in std::mem::take(&mut self.unread) {
            let id = self.sets[&key];
            let (set, lifetime) = match nft_set::read(kernel, &key, &mut Scope(self, &key)) {
                // It was deleted with the rules that used it.
                Err(Errno::NOENT) => Default::default(),
                other => other?,
            };
            match lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime)) {
                Some(time) => self.expiries.insert(key, time),
                None => self.expiries.remove(&key),
            };
            has_changed |= super::replace(&mut rules.sets[id as usize], set);
        }
        for (key, &id) in &self.chains {
            let name = &mut self.chain(rules, id).name;
            if name.is_empty() {
                let (chain, table) = (key.name.escape_ascii(), key.table.escape_ascii());
                let family = family_name(key.family).unwrap_or_default();
                *name = format!("nftables chain \"{chain}\" of table {family} \"{table}\"");
            }
        }
        Ok(has_changed)
    }
}

/// `None` unless it is a base chain that offloaded traffic would have passed.
fn parse_hook(family: u8, attributes: Value<'_>, chain: u32) -> Option<Hook> {
    let hook = attributes.get(CHAIN_HOOK)?;
    let number = hook.get(HOOK_NUMBER)?.big_endian()?;
    let point = match family.into() {
        libc::NFPROTO_NETDEV if number == libc::NF_NETDEV_INGRESS as u32 => Point::Ingress,
        libc::NFPROTO_NETDEV => Point::Egress,
        libc::NFPROTO_BRIDGE if Point::of_ip_hook(number)?.is_incoming() => Point::BridgeIn,
        libc::NFPROTO_BRIDGE => Point::BridgeOut,
        _ => Point::of_ip_hook(number)?,
    };
    let is_nat = (attributes.get(CHAIN_TYPE)).is_some_and(|kind| kind.name() == b"nat");
    let single = hook.get(HOOK_DEVICE).map(|name| (DEVICE_NAME, name));
    let listed = hook.get(HOOK_DEVICES).unwrap_or_default().attributes();
    // Any other attribute holds only the start of a name.
    let start = |(kind, name): (u16, Value<'_>)| match kind {
        DEVICE_NAME => [name.name(), &[0]].concat(),
        _ => name.name().into(),
    };
    let policy = attributes.get(CHAIN_POLICY).and_then(Value::big_endian);
    Some(Hook {
        point,
        priority: match is_nat {
            true => point.nat_priority(),
            false => hook.get(HOOK_PRIORITY)?.big_endian()? as i32,
        },
        ipv6: match family.into() {
            libc::NFPROTO_IPV4 => Some(false),
            libc::NFPROTO_IPV6 => Some(true),
            _ => None,
        },
        devices: listed.chain(single).map(start).collect(),
        is_nat,
        chain,
        policy: match policy == Some(libc::NF_DROP as u32) {
            true => Action::Drop,
            false => Action::Accept,
        },
    })
}
