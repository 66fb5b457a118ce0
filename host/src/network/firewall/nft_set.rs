//! Reads an nftables set or map. The numbers are from `linux/netfilter/nf_tables.h`.

use std::time::Duration;

use rustix::io::{Errno, Result};

use super::expression::{self, DATA_VALUE, DATA_VERDICT, Names};
use super::nft_reader::Key;
use super::set::{Element, Set, Value as Found};
use crate::network::netlink::{Channel, Message, Value};

const SET_FLAGS: u16 = 3;
const SET_KEY_LEN: u16 = 5;
const SET_DATA_LEN: u16 = 7;
const SET_DESCRIPTION: u16 = 9;
const DESCRIPTION_PARTS: u16 = 2;
const PART_LEN: u16 = 1;
const LIST_ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_FLAGS: u16 = 3;
const ELEMENT_EXPIRATION: u16 = 5;
const ELEMENT_EXPRESSION: u16 = 7;
const ELEMENT_KEY_END: u16 = 10;
const ELEMENT_EXPRESSIONS: u16 = 11;
const ENDS_INTERVAL: u32 = 1;
const CATCHES_ALL: u32 = 2;

struct Header {
    has_intervals: bool,
    parts: Vec<u8>,
    key_len: u8,
    data_len: u8,
}

struct Entry {
    element: Element,
    flags: u32,
    lifetime: Option<Duration>,
    /// It has a limit or a quota, and so does not always match.
    is_conditional: bool,
}

/// Also gives the time until the first element expires.
pub fn read(
    kernel: &mut Channel,
    key: &Key,
    names: &mut impl Names,
) -> Result<(Set, Option<Duration>)> {
    let mut headers = kernel.ask(key.request(libc::NFT_MSG_GETSET, 0), parse_header)?;
    let header = headers.pop().ok_or(Errno::PROTO)?;
    let request = key.request(libc::NFT_MSG_GETSETELEM, libc::NLM_F_DUMP);
    let batches = kernel.ask(request, |message| {
        let list = message.split::<4>()?.1.get(LIST_ELEMENTS)?.attributes();
        Some(Vec::from_iter(list.map(|(_, it)| parse_entry(it, names))))
    })?;
    let mut entries: Vec<Entry> = batches.into_iter().flatten().collect();
    let lifetime = entries.iter().filter_map(|entry| entry.lifetime).min();
    let is_known = !entries.iter().any(|entry| entry.is_conditional);
    let catch_all = (entries.iter().position(|it| it.flags & CATCHES_ALL != 0))
        .map(|at| entries.swap_remove(at).element.value);
    let elements = |entries: Vec<Entry>| entries.into_iter().map(|it| it.element).collect();
    let (parts, elements) = match header.has_intervals {
        false => (vec![header.key_len], elements(entries)),
        true if header.parts.len() > 1 => (header.parts, elements(entries)),
        true => (vec![header.key_len], join_intervals(entries)),
    };
    let mut set = Set::new(parts, elements, catch_all);
    (set.data_len, set.is_known) = (header.data_len, is_known);
    Ok((set, lifetime))
}

fn parse_header(message: Message<'_>) -> Option<Header> {
    let attributes = message.split::<4>()?.1;
    let number = |of: Value<'_>, kind| of.get(kind).and_then(Value::big_endian).unwrap_or(0);
    let description = attributes.get(SET_DESCRIPTION).unwrap_or_default();
    let parts = description.get(DESCRIPTION_PARTS).unwrap_or_default();
    let padded = |(_, part)| number(part, PART_LEN).next_multiple_of(4) as u8;
    Some(Header {
        has_intervals: number(attributes, SET_FLAGS) & libc::NFT_SET_INTERVAL as u32 != 0,
        parts: parts.attributes().map(padded).collect(),
        key_len: number(attributes, SET_KEY_LEN) as u8,
        data_len: number(attributes, SET_DATA_LEN) as u8,
    })
}

fn parse_entry(attributes: Value<'_>, names: &mut impl Names) -> Entry {
    let bytes = |kind| Some(Box::<[u8]>::from(attributes.get(kind)?.get(DATA_VALUE)?.0));
    let low = bytes(ELEMENT_KEY).unwrap_or_default();
    let verdict = (attributes.get(ELEMENT_DATA)).and_then(|data| data.get(DATA_VERDICT));
    let listed = attributes.get(ELEMENT_EXPRESSIONS).unwrap_or_default();
    let mut expressions =
        (listed.attributes().map(|it| it.1)).chain(attributes.get(ELEMENT_EXPRESSION));
    Entry {
        element: Element {
            high: bytes(ELEMENT_KEY_END).unwrap_or_else(|| low.clone()),
            low,
            value: match verdict {
                Some(verdict) => Found::Verdict(expression::parse_verdict(verdict, names)),
                None => bytes(ELEMENT_DATA).map_or(Found::None, Found::Data),
            },
        },
        flags: (attributes.get(ELEMENT_FLAGS).and_then(Value::big_endian)).unwrap_or(0),
        lifetime: (attributes.get(ELEMENT_EXPIRATION))
            .and_then(|it| Some(Duration::from_millis(u64::from_be_bytes(it.bytes_at(0)?)))),
        is_conditional: !expressions.all(expression::only_observes),
    }
}

/// The kernel has an entry for an interval's start, and one for the first key beyond it.
fn join_intervals(mut entries: Vec<Entry>) -> Vec<Element> {
    let is_start = |entry: &Entry| entry.flags & ENDS_INTERVAL == 0;
    entries.sort_by(|a, b| (&a.element.low, is_start(a)).cmp(&(&b.element.low, is_start(b))));
    let starts = entries.iter().enumerate().filter(|(_, it)| is_start(it));
    let interval = |(at, start): (usize, &Entry)| Element {
        high: match entries.get(at + 1) {
            Some(beyond) => predecessor(beyond.element.low.clone()),
            None => vec![0xff; start.element.low.len()].into(),
        },
        ..start.element.clone()
    };
    starts.map(interval).collect()
}

fn predecessor(mut key: Box<[u8]>) -> Box<[u8]> {
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    key
}
