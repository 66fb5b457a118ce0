//! A copy of the kernel's ARP and neighbour discovery tables.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE};
use rustix::io::Result;
use rustix::net::{self, AddressFamily, SendFlags, SocketType};

use super::address::{family_of, unspecified};
use super::netlink::{Channel, Message, Request, Value};
use super::socket;

const NTF_EXT_LEARNED: u8 = 0x10;
const NDA_FLAGS_EXT: u16 = 15;
const STATIC: u16 = libc::NUD_PERMANENT | libc::NUD_NOARP;
const VALID: u16 =
    STATIC | libc::NUD_REACHABLE | libc::NUD_STALE | libc::NUD_DELAY | libc::NUD_PROBE;
const DISCARD_PORT: u16 = 9;

/// What the kernel knows of a next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Neighbour {
    /// Its MAC address.
    Known([u8; 6]),
    /// Nobody has asked, or the answer is yet to come.
    Unknown,
    /// It did not answer.
    Failed,
}

/// An interface's index and an address on its link.
pub type Key = (u32, IpAddr);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Entry {
    neighbour: Neighbour,
    /// Someone else keeps it. Marking it as used would strip it of the flags that say so.
    pinned: bool,
}

/// No larger than the kernel's tables, whose deletions it follows.
#[derive(Default, PartialEq, Eq)]
pub struct Neighbours(HashMap<Key, Entry>);

impl Neighbours {
    pub fn load(kernel: &mut Channel) -> Result<Neighbours> {
        let entries = kernel.ask(Request::dump(libc::RTM_GETNEIGH, &[0; 12]), parse)?;
        Ok(Neighbours(entries.into_iter().collect()))
    }

    pub fn get(&self, key: Key) -> Neighbour {
        self.0
            .get(&key)
            .map_or(Neighbour::Unknown, |entry| entry.neighbour)
    }

    pub fn on(&self, interface: u32) -> impl Iterator<Item = IpAddr> {
        let keys = self.0.keys().filter(move |key| key.0 == interface);
        keys.map(|key| key.1)
    }

    /// Applies a notification. If it changes what `get` returns, gives the key and the old value.
    pub fn apply(&mut self, message: Message<'_>) -> Option<(Key, Neighbour)> {
        let (key, entry) = parse(message)?;
        let before = self.get(key);
        // `ip neigh flush` fails an entry before it deletes it, which says nothing of the host.
        let flushed = entry.neighbour == Neighbour::Failed && message.cause != 0;
        if message.kind == libc::RTM_DELNEIGH || flushed {
            self.0.remove(&key);
        } else {
            self.0.insert(key, entry);
        }
        (self.get(key) != before).then_some((key, before))
    }

    /// Makes the kernel do what it does when it has a packet for this neighbour.
    pub fn resolve(&mut self, kernel: &mut Channel, key: Key) -> Result<()> {
        match self.0.get(&key) {
            Some(Entry {
                neighbour: Neighbour::Failed,
                ..
            }) => drop(self.0.remove(&key)),
            Some(Entry { pinned: true, .. }) => return Ok(()),
            _ => {}
        }
        // Our copy may be behind, and this request must not overwrite a permanent entry.
        let current = kernel.ask(request(libc::RTM_GETNEIGH, 0, 0, key), parse);
        if current.iter().flatten().any(|(_, entry)| entry.pinned) {
            return Ok(());
        }
        mark_as_used(kernel, key).or_else(|_| send_empty_datagram(key))
    }
}

fn parse(message: Message<'_>) -> Option<(Key, Entry)> {
    let (header, attributes) = message.split::<12>()?;
    let (index, state, flags) = (
        Value(header).u32_at(4)?,
        Value(header).u16_at(8)?,
        header[10],
    );
    // Bridges report their forwarding tables in messages of the same kind.
    unspecified(header[0])?;
    let address = attributes.get(libc::NDA_DST)?.address()?;
    if flags & libc::NTF_PROXY != 0 || address.is_multicast() {
        return None;
    }
    let neighbour = match attributes
        .get(libc::NDA_LLADDR)
        .and_then(|mac| mac.0.try_into().ok())
    {
        Some(mac) if state & VALID != 0 => Neighbour::Known(mac),
        _ if state & libc::NUD_FAILED != 0 => Neighbour::Failed,
        _ => Neighbour::Unknown,
    };
    let managed = attributes.get(NDA_FLAGS_EXT).is_some();
    let pinned = state & STATIC != 0 || flags & NTF_EXT_LEARNED != 0 || managed;
    Some(((index, address), Entry { neighbour, pinned }))
}

fn request(kind: u16, flags: u16, entry_flags: u8, (index, address): Key) -> Request {
    let mut header = [0; 12];
    header[0] = family_of(address);
    header[4..8].copy_from_slice(&index.to_ne_bytes());
    header[10] = entry_flags;
    Request::new(kind, flags, &header).with_address(libc::NDA_DST, address)
}

/// Needs `CAP_NET_ADMIN`.
fn mark_as_used(kernel: &mut Channel, key: Key) -> Result<()> {
    let flags = NLM_F_CREATE | NLM_F_ACK;
    let request = request(libc::RTM_NEWNEIGH, flags, libc::NTF_USE, key);
    kernel.ask(request, |_| None::<()>).map(drop)
}

/// Without privilege, only a real packet makes the kernel look for a neighbour.
fn send_empty_datagram((index, address): Key) -> Result<()> {
    let family = AddressFamily::from_raw(family_of(address).into());
    let socket = socket::open(family, SocketType::DGRAM, None)?;
    // Before Linux 5.7 this needs privilege too. The routes then choose the interface.
    let _ = socket::bind_to_interface(&socket, index);
    let mut target = SocketAddr::new(address, DISCARD_PORT);
    if let SocketAddr::V6(target) = &mut target {
        target.set_scope_id(index);
    }
    net::sendto(
        &socket,
        &[],
        SendFlags::DONTROUTE | SendFlags::NOSIGNAL,
        &target,
    )
    .map(drop)
}
