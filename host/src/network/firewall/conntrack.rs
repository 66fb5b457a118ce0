//! The kernel's connection tracking, which sees nothing of a connection while a ring carries it.
//!
//! The numbers are from `linux/netfilter/nfnetlink_conntrack.h` and `nf_conntrack_common.h`.

use std::net::{IpAddr, SocketAddr};

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use warmwire_stack::Flow;

use crate::network::netlink::{Channel, Message, Request, Value};

const NEW: u16 = 0;
const GET: u16 = 1;
const DELETE: u16 = 2;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const HELPER: u16 = 5;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const LABELS: u16 = 22;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_PORTS: u16 = 2;
const SOURCE_V4: u16 = 1;
const SOURCE_V6: u16 = 3;
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const INFO_TCP: u16 = 1;
const TCP_STATE: u16 = 1;
const TCP_FLAGS: [u16; 2] = [4, 5];
const NESTED: u16 = libc::NLA_F_NESTED as u16;

const SEEN_REPLY_ASSURED_CONFIRMED: u32 = 2 | 4 | 8;
const EXPECTED: u32 = 1;
/// Source and destination NAT, and adjusted sequence numbers.
const TRANSLATED: u32 = 0x10 | 0x20 | 0x40;
const ESTABLISHED: u8 = 3;
const SACK_PERMITTED: u8 = 0x02;
const CLOSE_INITIATED: u8 = 0x04;
/// No segment counts as invalid for lying outside the window.
const BE_LIBERAL: u8 = 0x08;
const DATA_UNACKNOWLEDGED: u8 = 0x10;
/// The highest acknowledgement is known, and a reset is checked against it.
const HAS_HIGHEST_ACK: u8 = 0x20;

/// The kernel's defaults, in seconds. The first packet that it sees sets the host's own.
const WHILE_ESTABLISHED: u32 = 5 * 24 * 3600;
const WHILE_CLOSING: u32 = 120;

/// What connection tracking knows of a flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tracked {
    /// The peer opened it.
    pub is_passive: bool,
    /// The connection's mark.
    pub mark: u32,
    /// Its addresses, ports or sequence numbers differ on the wire.
    pub is_translated: bool,
    /// A helper reads it or expected it, or it has labels.
    pub is_watched: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Order {
    Find,
    /// Makes the entry fit a connection in mid-stream, creating it if need be.
    Mend {
        tracked: Tracked,
        is_closing: bool,
    },
    Forget,
}

/// Only [`Order::Find`] gives an entry.
pub fn run(kernel: &mut Channel, flow: &Flow, order: Order) -> Result<Option<Tracked>> {
    let (out, back) = (
        tuple(flow.local, flow.remote),
        tuple(flow.remote, flow.local),
    );
    let family = match flow.local {
        SocketAddr::V4(_) => libc::AF_INET,
        SocketAddr::V6(_) => libc::AF_INET6,
    };
    // The answer to `GET` claims to have further parts, so the acknowledgement must end it.
    let request = |command: u16, flags: i32| {
        let kind = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | command;
        Request::new(
            kind,
            (flags | libc::NLM_F_ACK) as u16,
            &[family as u8, 0, 0, 0],
        )
    };
    // Either direction's tuple finds an entry.
    let about = |command| request(command, 0).with(ORIGINAL | NESTED, &out);
    let mut ask = |request| match kernel.ask(request, |message| parse(message, flow)) {
        Err(Errno::NOENT) => Ok(None),
        other => other.map(|mut entries| entries.pop()),
    };
    let (tracked, is_closing) = match order {
        // For a connection that the host forwards, only the peer's packets have this flow's tuple.
        Order::Find => match ask(about(GET))? {
            None => return ask(request(GET, 0).with(ORIGINAL | NESTED, &back)),
            found => return Ok(found),
        },
        Order::Forget => return ask(about(DELETE)),
        Order::Mend {
            tracked,
            is_closing,
        } => (tracked, is_closing),
    };
    let timeout = if is_closing {
        WHILE_CLOSING
    } else {
        WHILE_ESTABLISHED
    };
    let wanted = SACK_PERMITTED | BE_LIBERAL;
    let flags = [
        wanted,
        wanted | CLOSE_INITIATED | DATA_UNACKNOWLEDGED | HAS_HIGHEST_ACK,
    ];
    let mut tcp = attribute(TCP_STATE, &[ESTABLISHED]);
    tcp.extend(
        TCP_FLAGS
            .into_iter()
            .flat_map(|kind| attribute(kind, &flags)),
    );
    let established = |request: Request| {
        (request.with(TIMEOUT, &timeout.to_be_bytes()))
            .with(PROTOCOL_INFO | NESTED, &attribute(INFO_TCP | NESTED, &tcp))
    };
    let [original, reply] = match tracked.is_passive {
        true => [&back, &out],
        false => [&out, &back],
    };
    let mut create = established(request(NEW, libc::NLM_F_CREATE | libc::NLM_F_EXCL))
        .with(ORIGINAL | NESTED, original)
        .with(REPLY | NESTED, reply)
        .with(STATUS, &SEEN_REPLY_ASSURED_CONFIRMED.to_be_bytes());
    if tracked.mark != 0 {
        create = create.with(MARK, &tracked.mark.to_be_bytes());
    }
    match kernel.ask(create, |_| None::<()>) {
        Err(Errno::EXIST) => kernel.ask(established(about(NEW)), |_| None::<()>),
        other => other,
    }
    .map(|_| None)
}

fn parse(message: Message<'_>, flow: &Flow) -> Option<Tracked> {
    let attributes = message.split::<4>()?.1;
    let number = |kind| {
        attributes
            .get(kind)
            .and_then(Value::big_endian)
            .unwrap_or(0)
    };
    let original = attributes.get(ORIGINAL)?;
    let addresses = original.get(TUPLE_ADDRESSES)?;
    let source = addresses.get(SOURCE_V4).or(addresses.get(SOURCE_V6))?;
    let port = original.get(TUPLE_PORTS)?.get(SOURCE_PORT)?.bytes_at(0)?;
    let labels = attributes.get(LABELS).unwrap_or_default();
    Some(Tracked {
        is_passive: SocketAddr::new(source.address()?, u16::from_be_bytes(port)) != flow.local,
        mark: number(MARK),
        is_translated: number(STATUS) & TRANSLATED != 0,
        is_watched: number(STATUS) & EXPECTED != 0
            || attributes.get(HELPER).is_some()
            || labels.0.iter().any(|&byte| byte != 0),
    })
}

/// In a tuple, the destination's attribute comes after the source's.
fn tuple(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let (mut addresses, mut ports) = (Vec::new(), attribute(PROTOCOL, &[libc::IPPROTO_TCP as u8]));
    for (nth, end) in [(0, from), (1, to)] {
        addresses.extend(match end.ip() {
            IpAddr::V4(address) => attribute(SOURCE_V4 + nth, &address.octets()),
            IpAddr::V6(address) => attribute(SOURCE_V6 + nth, &address.octets()),
        });
        ports.extend(attribute(SOURCE_PORT + nth, &end.port().to_be_bytes()));
    }
    [
        attribute(TUPLE_ADDRESSES | NESTED, &addresses),
        attribute(TUPLE_PORTS | NESTED, &ports),
    ]
    .concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len() as u16;
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
