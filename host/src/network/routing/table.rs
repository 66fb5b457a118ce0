//! The routing tables of one address family.

use std::collections::BTreeMap;
use std::net::IpAddr;

use netlink_packet_core::NLM_F_REPLACE;
use rustc_hash::FxHashMap;
use rustix::io::Result;

use crate::network::address::{Prefix, unspecified};
use crate::network::netlink::{Channel, Message, Request, Value};

const RTA_VIA: u16 = 18;
const RTA_ENCAP: u16 = 22;
const RTA_NH_ID: u16 = 30;
const RTAX_MTU: u16 = 2;
const RTAX_HOPLIMIT: u16 = 10;
const RTNH_F_DEAD: u32 = 1;
const RTNH_F_LINKDOWN: u32 = 16;
/// The size of `struct rtnexthop`.
const NEXT_HOP_HEADER_LEN: usize = 8;

/// One route, as a dump or an answer to a query describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// `RTN_*`.
    pub kind: u8,
    pub scope: u8,
    pub tos: u8,
    pub metric: u32,
    /// Zero if there is none.
    pub interface: u32,
    pub gateway: Option<IpAddr>,
    pub preferred_source: Option<IpAddr>,
    pub mtu: Option<u32>,
    pub hop_limit: Option<u8>,
    pub encapsulated: bool,
    /// It is an IPv6 route for some sources only.
    pub source_specific: bool,
    /// Whether it applies, or where it leads, depends on state that we do not copy.
    pub opaque: bool,
    /// The interfaces and gateways of a multipath route.
    paths: Box<[(u32, IpAddr)]>,
}

/// A route, with its table and prefix.
pub struct Parsed {
    table: u32,
    prefix: Prefix,
    /// It is an exception that the kernel has learnt, or an answer to a query.
    cloned: bool,
    pub entry: Entry,
}

impl Parsed {
    pub fn from(message: Message<'_>) -> Option<Parsed> {
        let (header, attributes) = message.split::<12>()?;
        let &[
            family,
            len,
            source_len,
            tos,
            table,
            _protocol,
            scope,
            kind,
            flags @ ..,
        ] = header;
        let flags = u32::from_ne_bytes(flags);
        let (mut table, mut destination) = (table.into(), unspecified(family)?);
        let mut entry = Entry {
            kind,
            scope,
            tos,
            metric: 0,
            interface: 0,
            gateway: None,
            preferred_source: None,
            mtu: None,
            hop_limit: None,
            encapsulated: false,
            source_specific: source_len != 0,
            opaque: flags & (RTNH_F_DEAD | RTNH_F_LINKDOWN) != 0,
            paths: Box::default(),
        };
        for (kind, value) in attributes.attributes() {
            match kind {
                libc::RTA_TABLE => table = value.u32()?,
                libc::RTA_DST => destination = value.address()?,
                libc::RTA_PRIORITY => entry.metric = value.u32()?,
                libc::RTA_OIF => entry.interface = value.u32()?,
                libc::RTA_PREFSRC => entry.preferred_source = value.address(),
                libc::RTA_GATEWAY | RTA_VIA => entry.gateway = gateway(kind, value),
                libc::RTA_METRICS => {
                    let metric = |kind| value.get(kind)?.u32().filter(|&set| set != 0);
                    entry.mtu = metric(RTAX_MTU);
                    entry.hop_limit = metric(RTAX_HOPLIMIT).map(|limit| limit as u8);
                }
                libc::RTA_MULTIPATH => entry.paths = paths(value),
                RTA_ENCAP => entry.encapsulated = true,
                _ => {}
            }
            entry.opaque |= matches!(kind, libc::RTA_MULTIPATH | RTA_NH_ID | RTA_VIA);
        }
        let cloned = flags & libc::RTM_F_CLONED != 0;
        Some(Parsed {
            table,
            prefix: Prefix::new(destination, len),
            cloned,
            entry,
        })
    }
}

fn gateway(kind: u16, value: Value<'_>) -> Option<IpAddr> {
    match kind {
        libc::RTA_GATEWAY => value.address(),
        // The address follows its family.
        RTA_VIA => Value(value.0.get(2..)?).address(),
        _ => None,
    }
}

fn paths(Value(mut rest): Value<'_>) -> Box<[(u32, IpAddr)]> {
    let mut paths = Vec::new();
    while let (Some(len), Some(interface)) = (Value(rest).u16_at(0), Value(rest).u32_at(4))
        && let Some(attributes) = rest.get(NEXT_HOP_HEADER_LEN..len.into())
    {
        let via = Value(attributes)
            .attributes()
            .find_map(|(kind, value)| gateway(kind, value));
        paths.extend(via.map(|via| (interface, via)));
        rest = &rest[len.into()..];
    }
    paths.into()
}

/// One table. A look-up is one hash probe for each prefix length in use, however many routes.
#[derive(Default)]
struct Table {
    /// Longest first, each with the number of its prefixes.
    lengths: Vec<(u8, usize)>,
    /// Never empty, and sorted by metric. Only the administrator chooses these keys.
    prefixes: FxHashMap<Prefix, Vec<Entry>>,
}

impl Table {
    fn insert(&mut self, prefix: Prefix, entry: Entry) {
        let entries = self.prefixes.entry(prefix).or_insert_with(|| {
            match self
                .lengths
                .binary_search_by(|(len, _)| prefix.len.cmp(len))
            {
                Ok(at) => self.lengths[at].1 += 1,
                Err(at) => self.lengths.insert(at, (prefix.len, 1)),
            }
            Vec::with_capacity(1)
        });
        entries.insert(
            entries.partition_point(|other| other.metric <= entry.metric),
            entry,
        );
    }

    fn remove(&mut self, prefix: Prefix, entry: &Entry) {
        let Some(entries) = self.prefixes.get_mut(&prefix) else {
            return;
        };
        entries.retain(|other| other != entry);
        if entries.is_empty() {
            self.prefixes.remove(&prefix);
            self.lengths.retain_mut(|(len, count)| {
                *count -= usize::from(*len == prefix.len);
                *count > 0
            });
        }
    }
}

/// How a notification went.
pub enum Applied {
    Irrelevant,
    Exactly,
    /// Only a new dump can tell what the kernel did.
    Ambiguous,
}

/// The tables by their numbers.
#[derive(Default)]
pub struct Tables(BTreeMap<u32, Table>);

impl Tables {
    pub fn load(kernel: &mut Channel, family: u8) -> Result<Tables> {
        let mut header = [0; 12];
        header[0] = family;
        // A kernel without this family answers with the routes of all the others.
        let parse = |message: Message<'_>| {
            Parsed::from(message).filter(|route| !route.cloned && message.payload[0] == family)
        };
        let mut tables = Tables::default();
        for route in kernel.ask(Request::dump(libc::RTM_GETROUTE, &header), parse)? {
            tables
                .0
                .entry(route.table)
                .or_default()
                .insert(route.prefix, route.entry);
        }
        Ok(tables)
    }

    /// Follows the plain cases. Routes that share a prefix and a metric are not among them: the
    /// kernel orders, merges and splits those by rules that its notifications do not show.
    pub fn apply(&mut self, message: Message<'_>) -> Applied {
        let Some(Parsed {
            table: number,
            prefix,
            cloned: false,
            entry,
        }) = Parsed::from(message)
        else {
            return Applied::Irrelevant;
        };
        let table = self.0.entry(number).or_default();
        let existing = table.prefixes.get(&prefix).into_iter().flatten();
        let mut rivals = existing.filter(|other| other.metric == entry.metric);
        let (rival, more) = (rivals.next().cloned(), rivals.next().is_some());
        let replaces = |old: &Entry| {
            let is_plain = |entry: &Entry| !entry.source_specific && !entry.opaque;
            message.flags & NLM_F_REPLACE != 0
                && old.tos == entry.tos
                && is_plain(old)
                && is_plain(&entry)
        };
        match (message.kind, rival) {
            _ if more => return Applied::Ambiguous,
            (libc::RTM_NEWROUTE, None) => table.insert(prefix, entry),
            (libc::RTM_NEWROUTE, Some(old)) if replaces(&old) => {
                table.remove(prefix, &old);
                table.insert(prefix, entry);
            }
            (libc::RTM_DELROUTE, Some(old)) if old == entry => table.remove(prefix, &old),
            _ => return Applied::Ambiguous,
        }
        if table.prefixes.is_empty() {
            self.0.remove(&number);
        }
        Applied::Exactly
    }

    /// The routes of each prefix that holds `destination`, the longest first, with its length.
    pub fn covering(
        &self,
        table: u32,
        destination: IpAddr,
    ) -> impl Iterator<Item = (u8, &[Entry])> {
        self.0.get(&table).into_iter().flat_map(move |table| {
            table.lengths.iter().filter_map(move |&(len, _)| {
                Some((
                    len,
                    table
                        .prefixes
                        .get(&Prefix::new(destination, len))?
                        .as_slice(),
                ))
            })
        })
    }

    /// The gateway of each route through `interface`, after the route's prefix length.
    pub fn gateways(&self, interface: u32) -> impl Iterator<Item = (u8, IpAddr)> {
        let prefixes = self.0.values().flat_map(|table| &table.prefixes);
        prefixes.flat_map(move |(prefix, entries)| {
            let paths = entries.iter().flat_map(|entry| {
                let single = entry.gateway.map(|gateway| (entry.interface, gateway));
                single.into_iter().chain(entry.paths.iter().copied())
            });
            paths
                .filter(move |path| path.0 == interface)
                .map(|(_, via)| (prefix.len, via))
        })
    }
}
