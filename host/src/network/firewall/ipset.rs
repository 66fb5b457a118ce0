//! Reads the ipsets that iptables rules name. They announce no change, so each refresh reads them.
//!
//! The numbers are from `linux/netfilter/ipset/ip_set.h`.

use std::collections::BTreeMap;

use super::ruleset::Ruleset;
use super::set::{Element, Set, Value as Found};
use crate::network::netlink::{Channel, Request, Value};

const PROTOCOL_VERSION: u8 = 7;
const LIST: u16 = 7;
const GET_BY_INDEX: u16 = 15;
const PROTOCOL: u16 = 1;
const NAME: u16 = 2;
const TYPE: u16 = 3;
const FLAGS: u16 = 6;
const DATA: u16 = 7;
const ELEMENTS: u16 = 8;
const INDEX: u16 = 11;
const ONLY_HEADER: u32 = 4;
const ADDRESS: u16 = 1;
const PREFIX: u16 = 3;
/// On an element, it makes an exception.
const ELEMENT_FLAGS: u16 = 8;
const BITMASK: u16 = 12;
const NETMASK: u16 = 20;
const COUNT: u16 = 24;

/// A larger one would take too long to read twice a second.
const MOST_ELEMENTS: u32 = 4096;

/// Returns whether one changed.
pub fn refresh(kernel: &mut Channel, ruleset: &mut Ruleset) -> bool {
    let uses = ruleset.subsystems().map(|it| &it.uses);
    let is_filled = |index| uses.iter().any(|it| it.filled_ipsets.contains(index));
    let named = uses.iter().flat_map(|it| &it.ipsets);
    let sets: BTreeMap<u16, Set> = (named.filter(|&index| !is_filled(index)))
        .filter_map(|&index| Some((index, read(kernel, index)?)))
        .collect();
    super::replace(&mut ruleset.ipsets, sets)
}

fn request(command: u16, flags: i32) -> Request {
    let kind = (libc::NFNL_SUBSYS_IPSET as u16) << 8 | command;
    Request::new(kind, flags as u16, &[libc::AF_INET as u8, 0, 0, 0])
        .with(PROTOCOL, &[PROTOCOL_VERSION])
}

/// `None` unless it is empty, or a plain set of addresses or networks.
fn read(kernel: &mut Channel, index: u16) -> Option<Set> {
    let by_index = request(GET_BY_INDEX, 0).with(INDEX, &index.to_be_bytes());
    let names = kernel.ask(by_index, |it| {
        Some(it.split::<4>()?.1.get(NAME)?.0.to_vec())
    });
    let name = names.ok()?.pop()?;
    let list = || request(LIST, libc::NLM_F_DUMP).with(NAME, &name);
    let only_header = list().with(
        FLAGS | libc::NLA_F_NET_BYTEORDER as u16,
        &ONLY_HEADER.to_be_bytes(),
    );
    let headers = kernel.ask(only_header, |message| {
        let attributes = message.split::<4>()?.1;
        let data = attributes.get(DATA)?;
        let is_plain = matches!(attributes.get(TYPE)?.name(), b"hash:ip" | b"hash:net")
            && data.get(NETMASK).or(data.get(BITMASK)).is_none();
        Some((data.get(COUNT)?.big_endian()?, is_plain))
    });
    match headers.ok()?.pop()? {
        (0, _) => return Some(Set::new(Vec::new(), Vec::new(), None)),
        (..=MOST_ELEMENTS, true) => {}
        _ => return None,
    }
    let batches = kernel.ask(list(), |message| {
        let elements = message.split::<4>()?.1.get(ELEMENTS)?.attributes();
        Some(Vec::from_iter(elements.map(|(_, it)| parse_element(it))))
    });
    let mut elements: Vec<Element> =
        (batches.ok()?.into_iter().flatten()).collect::<Option<_>>()?;
    // Two networks are apart, or one holds the other. Keep the outer ones.
    elements.sort_by(|one, other| (&one.low, &other.high).cmp(&(&other.low, &one.high)));
    elements.dedup_by(|inner, outer| inner.high <= outer.high);
    let parts = elements.iter().take(1).map(|it| it.low.len() as u8);
    Some(Set::new(parts.collect(), elements, None))
}

fn parse_element(attributes: Value<'_>) -> Option<Element> {
    if attributes.get(ELEMENT_FLAGS).is_some() {
        return None;
    }
    let address = attributes.get(ADDRESS)?.attributes().next()?.1.0;
    let prefix = attributes.get(PREFIX).and_then(|it| it.0.first().copied());
    let mask = super::prefix_mask(address.len(), prefix.unwrap_or(u8::MAX));
    let bytes = || address.iter().zip(&mask);
    Some(Element {
        low: bytes().map(|(byte, mask)| byte & mask).collect(),
        high: bytes().map(|(byte, mask)| byte | !mask).collect(),
        value: Found::None,
    })
}
