//! UDP's part of the shared tables.
//!
//! A port or a flow is one element of a set that all sessions share, so neither their number nor a
//! change costs more than a look-up. A TCP segment pays one comparison for all of it. Another
//! program's datagram pays one look-up in a bitmap, and two more if its port is near one of ours.
//!
//! Several rings may want one group. So each diverted ring that has any has a set of its own, and a
//! rule that copies their frames.

use std::net::SocketAddr;

use libc::{NFT_PAYLOAD_LL_HEADER as LINK, NFT_PAYLOAD_NETWORK_HEADER as IP};
use rustix::io::{Errno, Result};
use warmwire_ring::DatagramRule;
use warmwire_stack::Flow;

use super::batch::{Batch, Family};
use super::expression::{Expressions, Field, REGISTER, Verdict};
use super::item::{Action, Outlet};
use super::objects::{Data, Type};
use super::ruleset::{self, Holder, PRIORITY, TYPE_ETHER_TYPE, TYPE_INTERFACE, TYPE_PORT};
use super::table::Locked;
use super::tenancy;

/// The chain to which every hook sends UDP.
const DATAGRAMS: &str = "datagrams";
/// The `netdev` table's chain for multicast.
pub const GROUPS: &str = "groups";
/// Like the bitmap for TCP, and apart from it so that neither protocol pays for the other's ports.
const USED: &str = "udpused";
const UDP: u8 = libc::IPPROTO_UDP as u8;
const VLAN_TAG: Field = Field(LINK, 14, 2);
const VLAN_ID: u16 = 0xfff;

/// The sets that all sessions share, in the order of their look-ups.
pub const SHARED: [Shared; 4] = [
    Shared::new("udpflows4", false, true),
    Shared::new("udpports4", false, false),
    Shared::new("udpflows6", true, true),
    Shared::new("udpports6", true, false),
];

/// A set whose keys are an interface, and a flow or a local address and port.
#[derive(Clone, Copy)]
pub struct Shared {
    pub name: &'static str,
    v6: bool,
    has_flows: bool,
}

impl Shared {
    const fn new(name: &'static str, v6: bool, has_flows: bool) -> Shared {
        Shared {
            name,
            v6,
            has_flows,
        }
    }

    /// Those of a flow's four parts that are in the key.
    fn parts<T>(self, flow: &[T; 4]) -> &[T] {
        if self.has_flows { flow } else { &flow[1..3] }
    }
}

/// Where a rule is in a table.
struct Element {
    set: String,
    key: Vec<u8>,
}

impl Element {
    fn of(holder: Holder<'_>, interface: u32, rule: &DatagramRule) -> Result<Element> {
        let shared = |local: SocketAddr, has_flows: bool, key: Vec<u8>| Element {
            set: (SHARED[2 * usize::from(local.is_ipv6()) + usize::from(!has_flows)].name).into(),
            key: [&ruleset::interface_key(interface), &key[..]].concat(),
        };
        Ok(match *rule {
            DatagramRule::Port { local } => {
                let key = [ruleset::octets(local.ip()), ruleset::port_key(local.port())];
                shared(local, false, key.concat())
            }
            DatagramRule::Flow { local, remote } => {
                shared(local, true, ruleset::key(&Flow { local, remote }))
            }
            DatagramRule::Group { group } => Element {
                set: format!("{holder}groups{}", if group.is_ipv6() { 6 } else { 4 }),
                key: ruleset::octets(group),
            },
            _ => return Err(Errno::INVAL),
        })
    }
}

/// Fills a new table with what all sessions share.
pub fn add_common(batch: &mut Batch<'_>) {
    let (family, diverts) = (batch.family, batch.family == Family::Netdev);
    batch.add_chain(DATAGRAMS);
    batch.add_set(USED, TYPE_PORT, None);
    if diverts {
        batch.add_chain(GROUPS);
        for (v6, first_byte, mask) in [(false, 0xe0, 0xf0), (true, 0xff, 0xff)] {
            let [_, Field(_, destination, _), ..] = ruleset::flow_fields(v6);
            batch.append_rule(DATAGRAMS, "", |rule| {
                ruleset::is_of_version(rule, family, v6).load(Field(IP, destination, 1));
                rule.bitwise(&[mask], &[0]).equals(&[first_byte]);
                rule.meta(libc::NFT_META_PKTTYPE);
                rule.differs_from(&[libc::PACKET_OTHERHOST]);
                rule.then(Verdict::Goto(GROUPS));
            });
        }
    }
    ruleset::accept_unused(batch, DATAGRAMS, USED);
    for set @ Shared { name, v6, .. } in SHARED {
        let key = [&[TYPE_INTERFACE], set.parts(&ruleset::flow_type(v6))].concat();
        let value = diverts.then_some(TYPE_ETHER_TYPE);
        batch.add_set(name, Type::concatenation(&key), value);
        batch.append_rule(DATAGRAMS, "", |rule| {
            // What a ring leaves out, such as a fragment, must reach the kernel's socket.
            ruleset::is_for_a_ring(ruleset::is_of_version(rule, family, v6), v6, UDP);
            let fields = ruleset::flow_fields(v6);
            ruleset::load_interface(rule).load_key(REGISTER + 1, set.parts(&fields));
            match diverts {
                true => ruleset::divert(rule.map(name)),
                false => _ = rule.is_in(name).then(Verdict::Drop),
            }
        });
    }
}

/// Sends a hook's UDP to its own chain. The hook must come before reassembly.
pub fn add_branch(batch: &mut Batch<'_>, chain: &str) {
    batch.append_rule(chain, "", |rule| {
        is_udp(rule).then(Verdict::Goto(DATAGRAMS));
    });
}

/// A bridge's datagrams are silenced on its ingress hook, which sees just what its packet sockets saw.
/// The prerouting hook may come before those, and on the input hook fragments have been reassembled.
pub fn add_bridge_hook(batch: &mut Batch<'_>, chain: &str, device: &[u8]) {
    const NF_INET_INGRESS: i32 = 5;
    batch.add_base_chain(chain, NF_INET_INGRESS, PRIORITY, Some(device));
    // A frame that still has a VLAN tag here belongs to another interface, unless the id is zero.
    for v6 in [false, true] {
        batch.append_rule(chain, "", |rule| {
            ruleset::is_of_version(is_udp(rule), Family::Netdev, v6);
            rule.then(Verdict::Goto(DATAGRAMS));
        });
    }
    batch.append_rule(chain, "", |rule| {
        ruleset::has_ether_type(is_udp(rule), (libc::ETH_P_8021Q as u16).to_be_bytes());
        rule.load(VLAN_TAG).mask(VLAN_ID).equals(&[0; 2]);
        rule.then(Verdict::Goto(DATAGRAMS));
    });
}

fn is_udp<'a, 'b, 'c>(rule: &'c mut Expressions<'a, 'b>) -> &'c mut Expressions<'a, 'b> {
    rule.meta(libc::NFT_META_L4PROTO).equals(&[UDP])
}

/// Adds a ring's set of groups, and the rule that gives it copies of their frames.
fn add_groups(batch: &mut Batch<'_>, holder: Holder<'_>, outlet: Outlet, set: &str, v6: bool) {
    let ([address, ..], [_, destination, ..]) = (ruleset::flow_type(v6), ruleset::flow_fields(v6));
    batch.add_set(set, address, None);
    batch.append_rule(GROUPS, &holder.to_string(), |rule| {
        ruleset::is_of_version(rule, Family::Netdev, v6);
        rule.load(destination).is_in(set);
        ruleset::load_interface(rule).equals(&ruleset::interface_key(outlet.interface));
        ruleset::copy(rule.constant(&outlet.ether_type.to_be_bytes()), v6);
    });
}

impl Locked<'_> {
    /// Fails with `EADDRINUSE` if a living session has the port or flow. Two rings would each deliver
    /// its datagrams, and whichever left first would end the other's rule.
    ///
    /// `known_sets` are the holder's own that are there once `batch` is committed.
    pub fn add_datagrams(
        &mut self,
        batch: &mut Batch<'_>,
        holder: Holder<'_>,
        (interface, rule): (u32, &DatagramRule),
        known_sets: &mut Vec<String>,
    ) -> Result<()> {
        let (family, Element { set, key }) = (batch.family, Element::of(holder, interface, rule)?);
        let port = match (*rule, holder.action) {
            (DatagramRule::Port { local } | DatagramRule::Flow { local, .. }, _) => local.port(),
            (DatagramRule::Group { group }, Action::Divert(outlet)) => {
                if !known_sets.contains(&set) {
                    if !self.reader.has_set(family, self.name, &set)? {
                        add_groups(batch, holder, outlet, &set, group.is_ipv6());
                    }
                    known_sets.push(set.clone());
                }
                batch.add_element(&set, &key, Data::None, &holder.to_string());
                return Ok(());
            }
            _ => return Err(Errno::INVAL),
        };
        let name = holder.to_string();
        if let Some(other) = self.reader.element(family, self.name, &set, &key)? {
            if other.comment != name
                && let Some(tenant) = ruleset::tenant_of(&other.comment)
                && tenancy::is_alive(self.reader, tenant)?
            {
                return Err(Errno::ADDRINUSE);
            }
            batch.delete_element(&set, &key);
        }
        ruleset::mark_used(batch, USED, port, 1);
        holder.add_element(batch, &set, &key);
        Ok(())
    }

    /// The rule need not be there.
    pub fn delete_datagrams(
        &mut self,
        batch: &mut Batch<'_>,
        holder: Holder<'_>,
        (interface, rule): (u32, &DatagramRule),
    ) -> Result<()> {
        let Element { set, key } = Element::of(holder, interface, rule)?;
        let found = self.reader.element(batch.family, self.name, &set, &key)?;
        if found.is_some_and(|it| it.comment == holder.to_string()) {
            batch.delete_element(&set, &key);
        }
        Ok(())
    }
}
