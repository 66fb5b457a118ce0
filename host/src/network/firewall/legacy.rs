//! The tables of legacy iptables. They announce no change, so each refresh reads them.

use std::collections::HashMap;
use std::ffi::CStr;
use std::time::Instant;

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketType};
use warmwire_ring::descriptor::Descriptor;

use super::Filtering;
use super::proc_file::ProcFile;
use super::ruleset::{Action, Chain, Field, Hook, Point, Rule, Side, Step, Subsystem, Test};
use super::xtables::Extension;
use crate::network::netlink::Value;
use crate::network::socket;

// From linux/netfilter_ipv4/ip_tables.h. Its IPv6 twin has the same numbers.
const SO_GET_INFO: i32 = 64;
const SO_GET_ENTRIES: i32 = 65;
const INVERT_IN: u8 = 0x01;
const INVERT_OUT: u8 = 0x02;
const INVERT_SOURCE: u8 = 0x08;
const INVERT_DESTINATION: u8 = 0x10;
const INVERT_PROTOCOL: u8 = 0x40;
const INVERT_FRAGMENT: u8 = 0x20;
const VERDICT_DROP: i32 = -libc::NF_DROP - 1;
const VERDICT_ACCEPT: i32 = -libc::NF_ACCEPT - 1;
const VERDICT_RETURN: i32 = -libc::NF_REPEAT - 1;

// The layouts of `struct ipt_getinfo`, `ipt_get_entries` and `xt_entry_target`, which
// is also that of `xt_entry_match`.
const NAME_LEN: usize = 32;
const INFO_LEN: usize = 84;
const INFO_VALID_HOOKS: usize = 32;
const INFO_HOOK_ENTRIES: usize = 36;
const INFO_UNDERFLOWS: usize = 56;
const INFO_SIZE: usize = 80;
const ENTRIES_START: usize = 40;
const TARGET_NAME: usize = 2;
const TARGET_REVISION: usize = 31;
const TARGET_DATA: usize = 32;

/// The target of an entry that is no rule, but starts a user's chain or ends the table.
const HEADING: &[u8] = b"ERROR";

const HOOK_NAMES: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// What differs between the families. The offsets are those of `struct ipt_entry` or `ip6t_entry`.
struct Layout {
    command: &'static str,
    names_path: &'static CStr,
    family: AddressFamily,
    level: i32,
    /// An entry starts with source, destination, and their masks; interface names follow.
    address_len: usize,
    flags: usize,
    goto_flag: u8,
    inversions: usize,
    target_offset: usize,
    /// Where the matches start.
    entry_len: usize,
}

const IPV4: Layout = Layout {
    command: "iptables-legacy",
    names_path: c"/proc/thread-self/net/ip_tables_names",
    family: AddressFamily::INET,
    level: libc::IPPROTO_IP,
    address_len: 4,
    flags: 82,
    goto_flag: 2,
    inversions: 83,
    target_offset: 88,
    entry_len: 112,
};

const IPV6: Layout = Layout {
    command: "ip6tables-legacy",
    names_path: c"/proc/thread-self/net/ip6_tables_names",
    family: AddressFamily::INET6,
    level: libc::IPPROTO_IPV6,
    address_len: 16,
    flags: 131,
    goto_flag: 4,
    inversions: 132,
    target_offset: 140,
    entry_len: 168,
};

/// In bytes: about 400 rules.
const LARGE: u32 = 64 << 10;
/// Large tables that kept their size are read again only after this many times as long as that takes.
const PAUSE_FACTOR: u32 = 50;

type Info = [u8; INFO_LEN];

/// The tables of one family.
pub struct Legacy {
    layout: &'static Layout,
    /// Lists the tables in use. Asking about any other would make the kernel create it.
    names_file: Option<ProcFile>,
    socket: Option<Descriptor>,
    /// The list when the tables were last read.
    names_read: Vec<u8>,
    /// What they were like then, and when to read them even if they still are.
    pause: Option<(Vec<Info>, Instant)>,
}

impl Legacy {
    pub fn new(ipv6: bool, parent: Option<&Legacy>) -> Legacy {
        Legacy {
            layout: if ipv6 { &IPV6 } else { &IPV4 },
            names_file: None,
            socket: None,
            names_read: parent
                .map(|parent| parent.names_read.clone())
                .unwrap_or_default(),
            pause: None,
        }
    }

    pub fn has_read_tables(&self) -> bool {
        !self.names_read.is_empty()
    }

    /// Returns whether the rules changed.
    pub fn refresh(&mut self, rules: &mut Subsystem) -> bool {
        // The file appears with the kernel module, and only root may open it.
        if self.names_file.is_none() {
            self.names_file = ProcFile::open(self.layout.names_path).ok();
        }
        let Some(Ok(names)) = self.names_file.as_ref().map(ProcFile::read) else {
            return false;
        };
        let command = self.layout.command;
        let new = match self.read(&names) {
            Ok(None) => return false,
            Ok(Some(new)) => {
                self.names_read = names;
                new
            }
            Err(Errno::PERM) if names == self.names_read => return false,
            Err(Errno::PERM) => Subsystem::unreadable(Filtering(format!(
                "{command} has tables that only CAP_NET_ADMIN can read"
            ))),
            Err(error) => Subsystem::unreadable(Filtering::unreadable(command, error)),
        };
        super::replace(rules, new)
    }

    /// `None` if it is not yet time.
    fn read(&mut self, names: &[u8]) -> Result<Option<Subsystem>> {
        if names.is_empty() {
            return Ok(Some(Subsystem::default()));
        }
        let (layout, began, pause) = (self.layout, Instant::now(), self.pause.take());
        let socket = match &mut self.socket {
            Some(socket) => socket,
            none => none.insert(socket::open(layout.family, SocketType::DGRAM, None)?),
        };
        let names = names
            .split(|&byte| byte == b'\n')
            .filter(|it| !it.is_empty());
        let infos = names.map(|name| layout.info(socket, name));
        let infos: Vec<Info> = infos.collect::<Result<_>>()?;
        if (pause.as_ref()).is_some_and(|(old, end)| *old == infos && began < *end) {
            self.pause = pause;
            return Ok(None);
        }
        let mut rules = Subsystem::default();
        for info in &infos {
            let table = Table::read(layout, socket, info)?;
            table.add_to(&mut rules).ok_or(Errno::PROTO)?;
        }
        rules.note_uses();
        // A small table is always read: a rule may have been replaced by another of its size.
        let size = |info: &Info| Value(info).u32_at(INFO_SIZE).unwrap_or(0);
        if infos.iter().any(|info| size(info) > LARGE) {
            self.pause = Some((infos, began + began.elapsed() * PAUSE_FACTOR));
        }
        Ok(Some(rules))
    }
}

/// A table is an array of entries. A chain is known by the offset of its first one.
struct Table<'a> {
    layout: &'static Layout,
    info: &'a Info,
    answer: Vec<u8>,
}

impl<'a> Table<'a> {
    fn read(layout: &'static Layout, socket: &Descriptor, info: &'a Info) -> Result<Self> {
        let size = Value(info).u32_at(INFO_SIZE).ok_or(Errno::PROTO)?;
        let mut answer = [&info[..NAME_LEN], &size.to_ne_bytes()].concat();
        answer.resize(ENTRIES_START + size as usize, 0);
        socket::query_option(socket, layout.level, SO_GET_ENTRIES, &mut answer)?;
        Ok(Table {
            layout,
            info,
            answer,
        })
    }

    /// With their offsets.
    fn entries(&self) -> Option<Vec<(u32, Value<'_>)>> {
        let (mut entries, mut offset) = (Vec::new(), 0);
        while let Some(rest @ [_, ..]) = self.answer.get(ENTRIES_START + offset..) {
            let len = Value(rest).u16_at(self.layout.target_offset + 2)?.into();
            let entry = rest.get(..len).filter(|_| len >= self.layout.entry_len)?;
            entries.push((offset as u32, Value(entry)));
            offset += len;
        }
        Some(entries)
    }

    fn add_to(&self, all: &mut Subsystem) -> Option<()> {
        let (info, entries) = (Value(self.info), self.entries()?);
        let table = info.name();
        let mut starts = HashMap::new();
        let mut add_chain = |offset: u32, name: &[u8]| {
            let (command, name) = (self.layout.command, name.escape_ascii());
            all.chains.push(Chain {
                name: format!("{command} chain {name} of table {}", table.escape_ascii()),
                rules: Vec::new(),
            });
            *starts.entry(offset).or_insert(all.chains.len() as u32 - 1)
        };
        let mut policies = HashMap::new();
        for (number, name) in HOOK_NAMES.into_iter().enumerate() {
            if info.u32_at(INFO_VALID_HOOKS)? & 1 << number == 0 {
                continue;
            }
            let chain = add_chain(
                info.u32_at(INFO_HOOK_ENTRIES + 4 * number)?,
                name.as_bytes(),
            );
            if let Some(point) = Point::of_ip_hook(number as u32) {
                policies.insert(info.u32_at(INFO_UNDERFLOWS + 4 * number)?, all.hooks.len());
                all.hooks.push(Hook {
                    point,
                    priority: priority(table, point),
                    ipv6: Some(self.layout.is_ipv6()),
                    devices: Vec::new(),
                    is_nat: table == b"nat",
                    chain,
                    policy: Action::Alter,
                });
            }
        }
        // A user's chain has a heading, which holds its name.
        for &(offset, entry) in &entries {
            let target = self.layout.target(entry)?;
            if target.name == HEADING {
                add_chain(offset + entry.0.len() as u32, target.info.name());
            }
        }
        let mut chain = None;
        for &(offset, entry) in &entries {
            chain = starts.get(&offset).copied().or(chain);
            if self.layout.target(entry)?.name == HEADING {
                continue;
            }
            let rule = self.layout.rule(entry, offset, &starts)?;
            match (policies.get(&offset), rule.last()) {
                (Some(&hook), Some(Step::Act(policy))) => all.hooks[hook].policy = policy.clone(),
                _ => all.chains[chain? as usize].rules.push(rule),
            }
        }
        Some(())
    }
}

fn priority(table: &[u8], point: Point) -> i32 {
    match table {
        b"raw" => libc::NF_IP_PRI_RAW,
        b"mangle" => libc::NF_IP_PRI_MANGLE,
        b"nat" => point.nat_priority(),
        b"security" => libc::NF_IP_PRI_SECURITY,
        _ => libc::NF_IP_PRI_FILTER,
    }
}

impl Layout {
    fn is_ipv6(&self) -> bool {
        self.family == AddressFamily::INET6
    }

    fn info(&self, socket: &Descriptor, name: &[u8]) -> Result<Info> {
        let mut info = [0; INFO_LEN];
        (info[..NAME_LEN - 1].iter_mut().zip(name)).for_each(|(to, from)| *to = *from);
        socket::query_option(socket, self.level, SO_GET_INFO, &mut info)?;
        Ok(info)
    }

    /// The match or target at the start of `bytes`.
    fn extension<'a>(&self, bytes: &'a [u8]) -> Option<Extension<'a>> {
        let bytes = bytes.get(..Value(bytes).u16_at(0)?.into())?;
        Some(Extension {
            name: Value(bytes.get(TARGET_NAME..TARGET_REVISION)?).name(),
            revision: *bytes.get(TARGET_REVISION)?,
            info: Value(bytes.get(TARGET_DATA..)?),
            ipv6: self.is_ipv6(),
        })
    }

    fn target<'a>(&self, entry: Value<'a>) -> Option<Extension<'a>> {
        self.extension(entry.0.get(entry.u16_at(self.target_offset)?.into()..)?)
    }

    fn rule(&self, entry: Value<'_>, offset: u32, chains: &HashMap<u32, u32>) -> Option<Rule> {
        let mut rule: Rule = self.tests(entry)?.into_iter().map(Step::Test).collect();
        let mut matches =
            (entry.0).get(self.entry_len..entry.u16_at(self.target_offset)?.into())?;
        while !matches.is_empty() {
            let extension = self.extension(matches)?;
            extension.add_match(&mut rule);
            matches = &matches[TARGET_DATA + extension.info.0.len()..];
        }
        let target = self.target(entry)?;
        if !target.name.is_empty() {
            target.add_target(&mut rule);
            return Some(rule);
        }
        let is_goto = entry.0[self.flags] & self.goto_flag != 0;
        rule.push(Step::Act(match target.info.u32()? as i32 {
            VERDICT_ACCEPT => Action::Accept,
            VERDICT_DROP => Action::Drop,
            VERDICT_RETURN => Action::Return,
            // A rule without a target jumps to the next.
            to if to as usize == offset as usize + entry.0.len() => Action::Continue,
            to => match chains.get(&(to as u32)) {
                Some(&chain) if is_goto => Action::Goto(chain),
                Some(&chain) => Action::Jump(chain),
                None => Action::Alter,
            },
        }));
        Some(rule)
    }

    /// Those in an entry's fixed part.
    fn tests(&self, entry: Value<'_>) -> Option<Vec<Test>> {
        const FRAGMENT: u8 = 1;
        let inverts = |flag| entry.0[self.inversions] & flag != 0;
        let address = |nth: usize| &entry.0[nth * self.address_len..][..self.address_len];
        let names = 4 * self.address_len;
        let name = |nth: usize| &entry.0[names + nth * libc::IFNAMSIZ..][..libc::IFNAMSIZ];
        let mut tests = Vec::new();
        if let protocol @ 1.. = entry.u16_at(names + 4 * libc::IFNAMSIZ)? {
            let test = Test::equal(Field::Protocol, &[protocol as u8]);
            tests.push(test.inverted_if(inverts(INVERT_PROTOCOL)));
        }
        for (field, value, mask, inversion) in [
            (
                Field::Address(Side::Source),
                address(0),
                address(2),
                INVERT_SOURCE,
            ),
            (
                Field::Address(Side::Destination),
                address(1),
                address(3),
                INVERT_DESTINATION,
            ),
            (
                Field::InterfaceName { out: false },
                name(0),
                name(2),
                INVERT_IN,
            ),
            (
                Field::InterfaceName { out: true },
                name(1),
                name(3),
                INVERT_OUT,
            ),
        ] {
            if inverts(inversion) || mask.iter().any(|&byte| byte != 0) {
                let value: Vec<u8> = value.iter().zip(mask).map(|(a, b)| a & b).collect();
                tests.push(Test::masked(field, mask, &value).inverted_if(inverts(inversion)));
            }
        }
        if !self.is_ipv6() && entry.0[self.flags] & FRAGMENT != 0 {
            let wanted = !inverts(INVERT_FRAGMENT);
            tests.push(Test::equal(Field::IsLaterFragment, &[wanted.into()]));
        }
        Some(tests)
    }
}
