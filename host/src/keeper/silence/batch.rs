//! One nftables transaction on one table.

use std::os::fd::AsFd;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags};

/// Every message about a table or its contents names the table in this attribute.
pub const TABLE: u16 = 1;
/// Half of the default send buffer, which bounds a transaction.
const FULL: usize = 100 << 10;

/// A table's family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Family {
    /// Its hooks are in the IP path. It silences.
    Inet = libc::NFPROTO_INET as u8,
    /// Its hooks are on interfaces. It diverts.
    Netdev = libc::NFPROTO_NETDEV as u8,
}

pub struct Batch<'a> {
    pub family: Family,
    table: &'a str,
    bytes: Vec<u8>,
    is_empty: bool,
}

impl<'a> Batch<'a> {
    pub fn new(family: Family, table: &'a str) -> Self {
        let mut batch = Batch {
            family,
            table,
            bytes: Vec::new(),
            is_empty: true,
        };
        batch.frame(libc::NFNL_MSG_BATCH_BEGIN, 0, |_| {});
        batch
    }

    /// Adds an `NFT_MSG_*`.
    pub fn message(&mut self, kind: i32, flags: i32, attributes: impl FnOnce(&mut Self)) {
        self.is_empty = false;
        self.frame(libc::NFNL_SUBSYS_NFTABLES << 8 | kind, flags, |batch| {
            attributes(batch.text(TABLE, batch.table));
        });
    }

    fn frame(&mut self, kind: i32, flags: i32, attributes: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.extend([0; 4]);
        self.bytes.extend((kind as u16).to_ne_bytes());
        self.bytes
            .extend(((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes());
        self.bytes.extend([0; 8]);
        self.bytes
            .extend([self.family as u8, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
        attributes(self);
        let len = (self.bytes.len() - start) as u32;
        self.bytes[start..][..4].copy_from_slice(&len.to_ne_bytes());
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |batch| batch.bytes.extend(value))
    }

    pub fn number(&mut self, kind: u16, value: i32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.attribute(kind, |batch| batch.bytes.extend(value.bytes().chain([0])))
    }

    pub fn nested(
        &mut self,
        kind: u16,
        attributes: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        self.attribute(kind | libc::NLA_F_NESTED as u16, |batch| {
            attributes(batch);
        })
    }

    fn attribute(&mut self, kind: u16, value: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.bytes.len();
        self.bytes.extend([0; 2]);
        self.bytes.extend(kind.to_ne_bytes());
        value(self);
        let len = (self.bytes.len() - start) as u16;
        self.bytes[start..][..2].copy_from_slice(&len.to_ne_bytes());
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        self
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() > FULL
    }

    /// The kernel has done all or nothing when `send` returns, and answers only with errors.
    pub fn commit(mut self, socket: impl AsFd) -> Result<()> {
        if self.is_empty {
            return Ok(());
        }
        self.frame(libc::NFNL_MSG_BATCH_END, 0, |_| {});
        // A keeper that was killed may have left answers behind.
        let _ = first_error(&socket);
        retry_on_intr(|| net::send(&socket, &self.bytes, SendFlags::NOSIGNAL))?;
        first_error(&socket)
    }
}

/// Empties the socket.
fn first_error(socket: impl AsFd) -> Result<()> {
    let (mut outcome, mut answer) = (Ok(()), [0; 20]);
    loop {
        let error = match net::recv(&socket, &mut answer, RecvFlags::DONTWAIT) {
            Ok((20, _)) => {
                match i32::from_ne_bytes([answer[16], answer[17], answer[18], answer[19]]) {
                    code @ -4095..0 => Errno::from_raw_os_error(-code),
                    _ => continue,
                }
            }
            // There were more errors than the socket holds, and the first ones follow.
            Err(Errno::NOBUFS) => continue,
            Ok(_) | Err(_) => return outcome,
        };
        outcome = outcome.and(Err(error));
    }
}
