//! Skipping the notifications about our own nftables tables.
//!
//! They change with each listen and hand-off of every preloaded process. A socket filter drops that
//! news in the kernel, so that it neither wakes the others nor overruns their sockets.

use std::os::fd::BorrowedFd;

use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, sock_filter};

use super::nftables::{Table, message_kind};
use crate::network::netlink::Message;
use crate::network::socket;

const OUR_PREFIXES: [&[u8]; 2] = [b"warmwire", b"softverbs"];

const NEW_TABLE: u16 = message_kind(libc::NFT_MSG_NEWTABLE);
const NEW_GENERATION: u16 = message_kind(libc::NFT_MSG_NEWGEN);

/// The first attribute of every message about a table or its contents is the table's name.
const TABLE_ATTRIBUTE: u16 = 1;
const KIND_OFFSET: u32 = 4;
const TABLE_NAME_OFFSET: u32 = 24;

pub fn has_our_name(table: &[u8]) -> bool {
    OUR_PREFIXES.iter().any(|prefix| table.starts_with(prefix))
}

/// Tells the notifications that could change a judgement from the rest.
#[derive(Default)]
pub struct NotificationFilter {
    /// No foreign table has a name like ours, so a notification can be skipped by its table's name.
    trusts_names: bool,
}

impl NotificationFilter {
    /// Call it after listing the tables, and before reading their rules.
    pub fn adjust(&mut self, notifications: BorrowedFd<'_>, foreign: &[Table]) {
        let trusts_names = !foreign.iter().any(|table| has_our_name(&table.name));
        // If the filter cannot be attached, `matters` does its work.
        let _ = match (self.trusts_names, trusts_names) {
            (false, true) => socket::attach_filter(notifications, &filter()),
            (true, false) => socket::detach_filter(notifications),
            _ => Ok(()),
        };
        self.trusts_names = trusts_names;
    }

    pub fn matters(&self, message: Message<'_>) -> bool {
        match message.kind {
            NEW_GENERATION => false,
            NEW_TABLE => !Table::parse(message).is_some_and(|table| table.is_ours()),
            _ => {
                let table = message
                    .split::<4>()
                    .and_then(|(_, all)| all.get(TABLE_ATTRIBUTE));
                !(self.trusts_names && table.is_some_and(|table| has_our_name(table.name())))
            }
        }
    }
}

/// A filter sees only the first message of a datagram. That will do: a datagram holds part of one
/// transaction, and only its owner can touch a table of ours.
fn filter() -> Vec<sock_filter> {
    let instruction = |code: u32, k, jf| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let load = |size, offset| instruction(BPF_LD | size | BPF_ABS, offset, 0);
    let unless_equal_skip = |value, count| instruction(BPF_JMP | BPF_JEQ, value, count);
    let (pass, drop) = (
        instruction(BPF_RET, u32::MAX, 0),
        instruction(BPF_RET, 0, 0),
    );

    let mut program = vec![load(BPF_H, KIND_OFFSET)];
    for (kind, verdict) in [(NEW_TABLE, pass), (NEW_GENERATION, drop)] {
        // Loads are big-endian, and netlink headers are not.
        program.extend([unless_equal_skip(kind.to_be().into(), 1), verdict]);
    }
    for prefix in OUR_PREFIXES {
        for (at, &byte) in prefix.iter().enumerate() {
            let to_next_prefix = 2 * (prefix.len() - at) as u8 - 1;
            program.push(load(BPF_B, TABLE_NAME_OFFSET + at as u32));
            program.push(unless_equal_skip(byte.into(), to_next_prefix));
        }
        program.push(drop);
    }
    program.push(pass);
    program
}
