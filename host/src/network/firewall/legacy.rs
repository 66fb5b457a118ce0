//! The tables of legacy iptables. They announce no change, so each refresh reads them.

use std::collections::HashSet;
use std::ffi::CStr;
use std::net::Ipv6Addr;

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketType};
use warmwire_ring::descriptor::Descriptor;

use super::Filtering;
use super::chain::{Effect, FORWARD_HOOK, find_acting, only_observes};
use super::proc_file::ProcFile;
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
const VERDICT_ACCEPT: i32 = -libc::NF_ACCEPT - 1;
const VERDICT_RETURN: i32 = -libc::NF_REPEAT - 1;

// The layouts of `struct ipt_getinfo`, `ipt_get_entries` and `xt_standard_target`.
const NAME_LEN: usize = 32;
const INFO_LEN: usize = 84;
const INFO_VALID_HOOKS: usize = 32;
const INFO_HOOK_ENTRIES: usize = 36;
const INFO_UNDERFLOWS: usize = 56;
const INFO_SIZE: usize = 80;
const ENTRIES_START: usize = 40;
const TARGET_NAME: usize = 2;
const TARGET_DATA: usize = 32;

const HOOK_NAMES: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// What differs between the families. The offsets are those of `struct ipt_entry` or `ip6t_entry`.
struct Layout {
    command: &'static str,
    names_path: &'static CStr,
    family: AddressFamily,
    level: i32,
    /// An entry starts with source, destination, and their masks; interface names follow.
    address_len: usize,
    loopback: &'static [u8],
    inversions: usize,
    target_offset: usize,
}

const IPV4: Layout = Layout {
    command: "iptables-legacy",
    names_path: c"/proc/thread-self/net/ip_tables_names",
    family: AddressFamily::INET,
    level: libc::IPPROTO_IP,
    address_len: 4,
    loopback: &[127],
    inversions: 83,
    target_offset: 88,
};

const IPV6: Layout = Layout {
    command: "ip6tables-legacy",
    names_path: c"/proc/thread-self/net/ip6_tables_names",
    family: AddressFamily::INET6,
    level: libc::IPPROTO_IPV6,
    address_len: 16,
    loopback: &Ipv6Addr::LOCALHOST.octets(),
    inversions: 132,
    target_offset: 140,
};

/// The tables of one family.
pub struct Legacy {
    layout: &'static Layout,
    /// Lists the tables in use. Asking about any other would make the kernel create it.
    names_file: Option<ProcFile>,
    socket: Option<Descriptor>,
    /// The list when the tables were last read.
    names_read: Vec<u8>,
    pub verdict: Option<Filtering>,
}

impl Legacy {
    pub fn open(ipv6: bool, parent: Option<&Legacy>) -> Legacy {
        let mut legacy = Legacy {
            layout: if ipv6 { &IPV6 } else { &IPV4 },
            names_file: None,
            socket: None,
            names_read: parent
                .map(|parent| parent.names_read.clone())
                .unwrap_or_default(),
            verdict: parent.and_then(|parent| parent.verdict.clone()),
        };
        legacy.refresh();
        legacy
    }

    pub fn has_read_tables(&self) -> bool {
        !self.names_read.is_empty()
    }

    pub fn refresh(&mut self) {
        // The file appears with the kernel module, and only root may open it.
        if self.names_file.is_none() {
            self.names_file = ProcFile::open(self.layout.names_path).ok();
        }
        let Some(Ok(names)) = self.names_file.as_ref().map(ProcFile::read) else {
            return;
        };
        let command = self.layout.command;
        match self.judge(&names) {
            Ok(verdict) => (self.verdict, self.names_read) = (verdict, names),
            Err(Errno::PERM) if names == self.names_read => {}
            Err(Errno::PERM) => {
                let reason = format!("{command} has tables that only CAP_NET_ADMIN can read");
                self.verdict = Some(Filtering(reason));
            }
            Err(error) => self.verdict = Some(Filtering::unreadable(command, error)),
        }
    }

    fn judge(&mut self, names: &[u8]) -> Result<Option<Filtering>> {
        for name in names
            .split(|&byte| byte == b'\n')
            .filter(|name| !name.is_empty())
        {
            let socket = match &mut self.socket {
                Some(socket) => socket,
                none => none.insert(socket::open(self.layout.family, SocketType::DGRAM, None)?),
            };
            if let Some(hook) = Table::read(self.layout, socket, name)?.acting_hook()? {
                let (command, table) = (self.layout.command, name.escape_ascii());
                let reason = format!("{command} filters or alters TCP in {hook} of table {table}");
                return Ok(Some(Filtering(reason)));
            }
        }
        Ok(None)
    }
}

/// A table is an array of entries. A chain is known by the offset of its first one.
struct Table {
    layout: &'static Layout,
    info: [u8; INFO_LEN],
    answer: Vec<u8>,
}

impl Table {
    fn read(layout: &'static Layout, socket: &Descriptor, name: &[u8]) -> Result<Table> {
        let mut info = [0; INFO_LEN];
        info[..NAME_LEN - 1]
            .iter_mut()
            .zip(name)
            .for_each(|(to, from)| *to = *from);
        socket::query_option(socket, layout.level, SO_GET_INFO, &mut info)?;
        let size = Value(&info).u32_at(INFO_SIZE).ok_or(Errno::PROTO)?;
        let mut answer = [&info[..NAME_LEN], &size.to_ne_bytes()].concat();
        answer.resize(ENTRIES_START + size as usize, 0);
        socket::query_option(socket, layout.level, SO_GET_ENTRIES, &mut answer)?;
        Ok(Table {
            layout,
            info,
            answer,
        })
    }

    fn acting_hook(&self) -> Result<Option<&'static str>> {
        let field = |offset| Value(&self.info).u32_at(offset).ok_or(Errno::PROTO);
        let mut harmless = HashSet::new();
        for (hook, name) in HOOK_NAMES.into_iter().enumerate() {
            if hook as u32 == FORWARD_HOOK || field(INFO_VALID_HOOKS)? & 1 << hook == 0 {
                continue;
            }
            let start = field(INFO_HOOK_ENTRIES + 4 * hook)? as usize;
            // A built-in chain ends with its policy, and a user's before the next one's heading.
            let policy = field(INFO_UNDERFLOWS + 4 * hook)? as usize;
            let effects_of = |&chain: &usize| self.effects(chain, policy).ok_or(Errno::PROTO);
            if find_acting(start, &mut harmless, effects_of)?.is_some() {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    fn effects(&self, mut offset: usize, policy: usize) -> Option<Vec<Effect<usize>>> {
        let mut effects = Vec::new();
        loop {
            let entry = Value(self.answer.get(ENTRIES_START + offset..)?);
            let target = entry
                .0
                .get(entry.u16_at(self.layout.target_offset)?.into()..)?;
            let len = entry
                .u16_at(self.layout.target_offset + 2)
                .filter(|&len| len != 0)?;
            let next = offset + usize::from(len);
            effects.push(match Value(target.get(TARGET_NAME..)?).name() {
                b"ERROR" => return Some(effects),
                _ if self.layout.excludes_us(entry)? => Effect::Harmless,
                b"" => match Value(target).u32_at(TARGET_DATA)? as i32 {
                    VERDICT_ACCEPT | VERDICT_RETURN => Effect::Harmless,
                    // A rule without a target jumps to the next.
                    to if to as usize == next => Effect::Harmless,
                    to @ 0.. => Effect::Jump(to as usize),
                    _ => Effect::Acts,
                },
                name if only_observes(name) => Effect::Harmless,
                _ => Effect::Acts,
            });
            if offset == policy {
                return Some(effects);
            }
            offset = next;
        }
    }
}

impl Layout {
    /// Whether the entry is for loopback, or for a protocol other than TCP.
    fn excludes_us(&self, entry: Value<'_>) -> Option<bool> {
        let header = entry.0.get(..self.target_offset)?;
        let inverts = |flag| header[self.inversions] & flag != 0;
        let address = |nth: usize| &header[nth * self.address_len..][..self.loopback.len()];
        let is_loopback =
            |nth| address(nth) == self.loopback && address(nth + 2).iter().all(|&m| m == 0xff);
        let names = 4 * self.address_len;
        let name = |nth: usize| &header[names + nth * libc::IFNAMSIZ..][..3];
        let is_lo = |nth| name(nth) == b"lo\0" && name(nth + 2) == [0xff; 3];
        let protocol = i32::from(entry.u16_at(names + 4 * libc::IFNAMSIZ)?);
        Some(
            (is_loopback(0) && !inverts(INVERT_SOURCE))
                || (is_loopback(1) && !inverts(INVERT_DESTINATION))
                || (is_lo(0) && !inverts(INVERT_IN))
                || (is_lo(1) && !inverts(INVERT_OUT))
                || (protocol != 0 && (protocol == libc::IPPROTO_TCP) == inverts(INVERT_PROTOCOL)),
        )
    }
}
