//! The layout of the shared tables.
//!
//! Another program's segment costs one look-up in a bitmap of the ports that have been used. On such a
//! port it costs three more, however many sessions there are: its flow, and its port in two maps of
//! [gates](Gate). Only the segments for a gate's ports go on to its chain, which has a rule for each
//! [`Ports`] there. UDP has [chains and sets of its own](datagrams).
//!
//! A rule or element has its [holder](Holder) as its comment, and a set has it in its name.
//! Everything must print in a form that `nft` can read again.

use std::fmt;
use std::net::IpAddr;

use libc::{
    NFT_PAYLOAD_LL_HEADER as LINK, NFT_PAYLOAD_NETWORK_HEADER as IP,
    NFT_PAYLOAD_TRANSPORT_HEADER as TCP,
};
use warmwire_ring::{Diversion, PortRange, PortSlice};
use warmwire_stack::Flow;

use super::batch::{Batch, Family};
use super::datagrams;
use super::expression::{Expressions, Field, REGISTER, Verdict};
use super::item::Action;
use super::objects::{Data, Place, Type};

/// The `inet` table's chain on the prerouting hook.
const MAIN: &str = "segments";
/// The chain for the segments of a silenced flow.
const FLOW: &str = "carried";
/// The chain on the input hook, which is there once a session has used a bridge.
pub const LATE: &str = "bridged";
/// The runs of ports that any session has had an item in. Nothing leaves it, since nobody knows alone
/// that a run is unused.
const USED: &str = "used";
const USED_RUN: u16 = 64;
/// Before defragmentation (-400), connection tracking and any usual firewall.
pub const PRIORITY: i32 = -450;
/// Set in an interface's index, so that `nft` prints a number. A name would fail to load where the
/// interface is missing.
const UNNAMED: u32 = 1 << 30;

const TCP_PROTOCOL: u8 = libc::IPPROTO_TCP as u8;

const ETHER_TYPE: Field = Field(LINK, 12, 2);
const SOURCE_PORT: Field = Field(TCP, 0, 2);
const DESTINATION_PORT: Field = Field(TCP, 2, 2);
const URGENT_POINTER: Field = Field(TCP, 18, 2);

const TYPE_IPV4: Type = Type(7, 4);
const TYPE_IPV6: Type = Type(8, 16);
pub const TYPE_ETHER_TYPE: Type = Type(10, 2);
pub const TYPE_PORT: Type = Type(13, 2);
pub const TYPE_INTERFACE: Type = Type(20, 4);

/// A session, in its role of silencing or of diverting to one ring.
#[derive(Clone, Copy)]
pub struct Holder<'a> {
    /// The session's name, which has no underscore.
    pub tenant: &'a str,
    pub action: Action,
}

impl fmt::Display for Holder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.action {
            Action::Silence => write!(f, "{}_", self.tenant),
            Action::Divert(outlet) => write!(f, "{}_{:x}_", self.tenant, outlet.ether_type),
        }
    }
}

/// The session that a set or comment belongs to, unless it is common to all.
pub fn tenant_of(name: &str) -> Option<&str> {
    Some(name.split_once('_')?.0)
}

/// The EtherType of the diversion that a set of the `netdev` table belongs to.
pub fn ether_type_of(set: &str) -> Option<u16> {
    u16::from_str_radix(set.split('_').nth(1)?, 16).ok()
}

/// An aligned run of ports that has a chain of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gate {
    first: u16,
    len: u16,
}

impl Gate {
    const LENS: [u16; 2] = [16, 256];

    /// Those that a block's ports lie in.
    pub fn all_for(block: PortRange) -> impl Iterator<Item = Gate> {
        let len = Self::LENS[usize::from(block.len >= Self::LENS[1].into())];
        (block.ports().step_by(len.into())).map(move |port| Gate {
            first: port & !(len - 1),
            len,
        })
    }

    pub fn of_chain(name: &str) -> Option<Gate> {
        let (first, len) = name.strip_prefix("from")?.split_once("count")?;
        Some(Gate {
            first: first.parse().ok()?,
            len: len.parse().ok()?,
        })
    }

    pub fn chain(self) -> String {
        format!("from{}count{}", self.first, self.len)
    }

    pub fn add(self, batch: &mut Batch<'_>) {
        let (chain, key) = (self.chain(), self.first.to_be_bytes());
        mark_used(batch, USED, self.first, self.len);
        batch.add_chain(&chain);
        let jump = Data::Verdict(Verdict::Jump(&chain));
        batch.add_element(&Self::map(self.len), &key, jump, "");
    }

    /// Deletes its rules too.
    pub fn delete(self, batch: &mut Batch<'_>) {
        batch.delete_element(&Self::map(self.len), &self.first.to_be_bytes());
        batch.delete_chain(&self.chain());
    }

    fn map(len: u16) -> String {
        format!("gates{len}")
    }
}

/// The parts of an [`Item::Ports`](super::Item::Ports).
#[derive(Clone, Copy)]
pub struct Ports {
    pub interface: u32,
    pub address: IpAddr,
    pub local: PortRange,
    pub remote: PortSlice,
}

impl Ports {
    /// Reads a [label](Holder::label).
    pub fn of_label(label: &str) -> Option<Ports> {
        let [_holder, interface, address, first, len, value, mask] =
            Vec::from_iter(label.split([' ', '+', '/']))
                .try_into()
                .ok()?;
        Some(Ports {
            interface: interface.parse().ok()?,
            address: address.parse().ok()?,
            local: PortRange {
                first: first.parse().ok()?,
                len: len.parse().ok()?,
            },
            remote: PortSlice {
                value: value.parse().ok()?,
                mask: mask.parse().ok()?,
            },
        })
    }

    /// Whether some segment matches both.
    pub fn overlaps(&self, other: &Ports) -> bool {
        (self.interface, self.address) == (other.interface, other.address)
            && (self.local.first ^ other.local.first) & self.local.mask() & other.local.mask() == 0
            && (self.remote.value ^ other.remote.value) & self.remote.mask & other.remote.mask == 0
    }
}

/// Fills a new table with what all sessions share.
pub fn add_common(batch: &mut Batch<'_>) {
    let diverts = batch.family == Family::Netdev;
    if !diverts {
        batch.add_base_chain(MAIN, libc::NF_INET_PRE_ROUTING, PRIORITY, None);
        batch.add_chain(FLOW);
        batch.append_rule(FLOW, "", |rule| {
            rule.meta(libc::NFT_META_IIF);
            rule.differs_from(&Diversion::LOOPBACK.to_ne_bytes());
            rule.then(Verdict::Drop);
        });
        // A process that shares the port forwards what it does not know. A hand-off must get through.
        batch.append_rule(FLOW, "", |rule| {
            is_tcp(rule).load(URGENT_POINTER);
            rule.differs_from(&crate::handoff::MARK.to_be_bytes());
            rule.then(Verdict::Drop);
        });
    }
    for v6 in [false, true] {
        let mut key = flow_type(v6).to_vec();
        if diverts {
            key.insert(0, TYPE_INTERFACE);
        }
        let value = diverts.then_some(TYPE_ETHER_TYPE);
        batch.add_set(flows(v6), Type::concatenation(&key), value);
    }
    for len in Gate::LENS {
        batch.add_set(&Gate::map(len), TYPE_PORT, Some(Type::VERDICT));
    }
    batch.add_set(USED, TYPE_PORT, None);
    datagrams::add_common(batch);
    if !diverts {
        datagrams::add_branch(batch, MAIN);
        add_look_ups(batch, MAIN);
    }
}

pub fn mark_used(batch: &mut Batch<'_>, bitmap: &str, first: u16, len: u16) {
    for port in (first..=first + (len - 1)).step_by(USED_RUN.into()) {
        batch.add_element(
            bitmap,
            &(port & !(USED_RUN - 1)).to_be_bytes(),
            Data::None,
            "",
        );
    }
}

/// Ends the chain for a port that was never [marked](mark_used).
pub fn accept_unused(batch: &mut Batch<'_>, chain: &str, bitmap: &str) {
    batch.append_rule(chain, "", |rule| {
        rule.load(DESTINATION_PORT).mask(!(USED_RUN - 1));
        rule.is_not_in(bitmap).then(Verdict::Accept);
    });
}

fn add_look_ups(batch: &mut Batch<'_>, chain: &str) {
    let family = batch.family;
    accept_unused(batch, chain, USED);
    // Most segments are for a gate, so that comes first where no rule does anything but drop.
    if family == Family::Inet {
        add_gates(batch, chain);
    }
    for v6 in [false, true] {
        batch.append_rule(chain, "", |rule| match family {
            Family::Inet => {
                is_tcp(is_of_version(rule, family, v6)).load_key(REGISTER, &flow_fields(v6));
                rule.is_in(flows(v6)).then(Verdict::Jump(FLOW));
            }
            Family::Netdev => {
                is_for_a_ring(is_of_version(rule, family, v6), v6, TCP_PROTOCOL);
                load_interface(rule).load_key(REGISTER + 1, &flow_fields(v6));
                divert(rule.map(flows(v6)));
            }
        });
    }
    if family != Family::Inet {
        add_gates(batch, chain);
    }
}

fn add_gates(batch: &mut Batch<'_>, chain: &str) {
    for len in Gate::LENS {
        batch.append_rule(chain, "", |rule| {
            is_tcp(rule).load(DESTINATION_PORT).mask(!(len - 1));
            rule.verdict_from(&Gate::map(len));
        });
    }
}

/// With `br_netfilter`, a bridge runs the prerouting hook before its packet sockets get the frame.
/// So its segments are silenced on the input hook.
pub fn add_late_hook(batch: &mut Batch<'_>) {
    const META_IIFKIND: i32 = 26;
    const BRIDGE: &[u8] = b"bridge\0\0\0\0\0\0\0\0\0\0";
    batch.add_base_chain(LATE, libc::NF_INET_LOCAL_IN, PRIORITY, None);
    batch.append_rule(LATE, "", |rule| {
        (rule.meta(META_IIFKIND).differs_from(BRIDGE)).then(Verdict::Accept);
    });
    add_look_ups(batch, LATE);
    batch.add_rule(Place::First, MAIN, "", |rule| {
        rule.meta(META_IIFKIND).equals(BRIDGE).then(Verdict::Accept);
    });
}

/// The chain that hooks an interface, by both index and name: kernels differ in which they follow.
pub fn ingress_chain(interface: u32, name: &[u8]) -> String {
    let digits: String = name.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("ingress{interface}x{digits}")
}

pub fn add_ingress_hook(batch: &mut Batch<'_>, interface: u32, name: &[u8]) {
    let chain = ingress_chain(interface, name);
    batch.add_base_chain(&chain, libc::NF_NETDEV_INGRESS, PRIORITY, Some(name));
    datagrams::add_branch(batch, &chain);
    add_look_ups(batch, &chain);
}

/// The set of all sessions' flows.
pub fn flows(v6: bool) -> &'static str {
    if v6 { "flows6" } else { "flows4" }
}

impl Holder<'_> {
    /// Adds its sets, by which others also know of it.
    pub fn enrol(self, batch: &mut Batch<'_>) {
        for v6 in [false, true] {
            let key = Type::concatenation(&flow_type(v6));
            batch.add_set(&self.exemptions(v6), key, None);
        }
    }

    pub fn exemptions(self, v6: bool) -> String {
        format!("{self}exempt{}", if v6 { 6 } else { 4 })
    }

    /// Adds an empty set, whose name tells the other sessions something: [`tap`] or [`REFUSED`].
    pub fn add_note(self, batch: &mut Batch<'_>, note: &str) {
        batch.add_set(&format!("{self}{note}"), TYPE_PORT, None);
    }

    /// The key in [`flows`].
    pub fn flow_key(self, flow: &Flow) -> Vec<u8> {
        match self.action {
            Action::Silence => key(flow),
            Action::Divert(outlet) => [&interface_key(outlet.interface), &key(flow)[..]].concat(),
        }
    }

    pub fn add_flow(self, batch: &mut Batch<'_>, flow: &Flow) {
        mark_used(batch, USED, flow.local.port(), 1);
        self.add_element(batch, flows(flow.local.is_ipv6()), &self.flow_key(flow));
    }

    /// Adds to a shared set, or to a shared map of EtherTypes.
    pub fn add_element(self, batch: &mut Batch<'_>, set: &str, key: &[u8]) {
        let ether_type;
        let data = match self.action {
            Action::Silence => Data::None,
            Action::Divert(outlet) => {
                ether_type = outlet.ether_type.to_be_bytes();
                Data::Value(&ether_type)
            }
        };
        batch.add_element(set, key, data, &self.to_string());
    }

    /// The comment of the rules for `ports`.
    pub fn label(self, ports: &Ports) -> String {
        let Ports {
            interface,
            address,
            local,
            remote,
        } = ports;
        let (first, len, value, mask) = (local.first, local.len, remote.value, remote.mask);
        format!("{self} {interface} {address} {first}+{len} {value}/{mask}")
    }

    /// Where another ring's rule takes some of the same frames, this one comes first and takes copies.
    pub fn add_ports(self, batch: &mut Batch<'_>, gate: Gate, ports: &Ports, copies: bool) {
        let (family, v6) = (batch.family, ports.address.is_ipv6());
        let place = if copies { Place::First } else { Place::Last };
        batch.add_rule(place, &gate.chain(), &self.label(ports), |rule| {
            // The cheapest tests come first: the workers of a server have a rule each here.
            let local = PortSlice {
                value: ports.local.first,
                mask: ports.local.mask(),
            };
            for (field, slice) in [(DESTINATION_PORT, local), (SOURCE_PORT, ports.remote)] {
                if slice.mask != 0 {
                    rule.load(field)
                        .mask(slice.mask)
                        .equals(&slice.value.to_be_bytes());
                }
            }
            let [_, destination, ..] = flow_fields(v6);
            (is_of_version(rule, family, v6).load(destination)).equals(&octets(ports.address));
            load_interface(rule).equals(&interface_key(ports.interface));
            rule.load_key(REGISTER, &flow_fields(v6));
            rule.is_not_in(&self.exemptions(v6));
            match self.action {
                Action::Silence => _ = rule.then(Verdict::Drop),
                Action::Divert(outlet) => {
                    is_for_a_ring(rule, v6, TCP_PROTOCOL)
                        .constant(&outlet.ether_type.to_be_bytes());
                    if copies {
                        copy(rule, v6);
                    } else {
                        divert(rule);
                    }
                }
            }
        });
    }
}

/// Notes that the kernel refuses the rules that divert frames.
pub const REFUSED: &str = "undiverted";

/// Notes that the session has a packet socket on the interface.
pub fn tap(interface: u32) -> String {
    format!("tap{interface}")
}

/// The remote and the local address, then the local and the remote port, each in whole registers.
pub fn key(flow: &Flow) -> Vec<u8> {
    let (local, remote) = (flow.local, flow.remote);
    [
        octets(remote.ip()),
        octets(local.ip()),
        port_key(local.port()),
        port_key(remote.port()),
    ]
    .concat()
}

pub fn port_key(port: u16) -> Vec<u8> {
    (u32::from(port) << 16).to_be_bytes().into()
}

/// What [`load_interface`] gives on that interface.
pub fn interface_key(interface: u32) -> [u8; 4] {
    (interface | UNNAMED).to_ne_bytes()
}

pub fn flow_fields(v6: bool) -> [Field; 4] {
    let (source, len) = if v6 { (8, 16) } else { (12, 4) };
    [
        Field(IP, source, len),
        Field(IP, source + len, len),
        DESTINATION_PORT,
        SOURCE_PORT,
    ]
}

pub fn flow_type(v6: bool) -> [Type; 4] {
    let address = if v6 { TYPE_IPV6 } else { TYPE_IPV4 };
    [address, address, TYPE_PORT, TYPE_PORT]
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

type Rule<'a, 'b, 'c> = &'c mut Expressions<'a, 'b>;

fn is_tcp<'a, 'b, 'c>(rule: Rule<'a, 'b, 'c>) -> Rule<'a, 'b, 'c> {
    (rule.meta(libc::NFT_META_L4PROTO)).equals(&[TCP_PROTOCOL])
}

pub fn is_of_version<'a, 'b, 'c>(
    rule: Rule<'a, 'b, 'c>,
    family: Family,
    v6: bool,
) -> Rule<'a, 'b, 'c> {
    let protocol = if v6 {
        libc::NFPROTO_IPV6
    } else {
        libc::NFPROTO_IPV4
    };
    match family {
        Family::Inet => rule.meta(libc::NFT_META_NFPROTO).equals(&[protocol as u8]),
        Family::Netdev => has_ether_type(rule, ether_type(v6)),
    }
}

/// Read from the frame, this also tells one that has a VLAN tag. The interface's type is for `nft`.
pub fn has_ether_type<'a, 'b, 'c>(rule: Rule<'a, 'b, 'c>, bytes: [u8; 2]) -> Rule<'a, 'b, 'c> {
    rule.meta(libc::NFT_META_IIFTYPE);
    rule.equals(&libc::ARPHRD_ETHER.to_ne_bytes());
    rule.load(ETHER_TYPE).equals(&bytes)
}

fn ether_type(v6: bool) -> [u8; 2] {
    (if v6 { libc::ETH_P_IPV6 } else { libc::ETH_P_IP } as u16).to_be_bytes()
}

/// Rings take only unicast for this station, and neither fragments nor extension headers.
pub fn is_for_a_ring<'a, 'b, 'c>(
    rule: Rule<'a, 'b, 'c>,
    v6: bool,
    protocol: u8,
) -> Rule<'a, 'b, 'c> {
    const FRAGMENT_BITS: u16 = 0x3fff;
    (rule.load(Field(IP, if v6 { 6 } else { 9 }, 1))).equals(&[protocol]);
    if !v6 {
        (rule.load(Field(IP, 6, 2)).mask(FRAGMENT_BITS)).equals(&[0; 2]);
    }
    (rule.meta(libc::NFT_META_PKTTYPE)).equals(&[libc::PACKET_HOST])
}

pub fn load_interface<'a, 'b, 'c>(rule: Rule<'a, 'b, 'c>) -> Rule<'a, 'b, 'c> {
    (rule.meta(libc::NFT_META_IIF)).bitwise(&(!UNNAMED).to_ne_bytes(), &UNNAMED.to_ne_bytes())
}

/// Gives the frame the EtherType that is in the register, and sends it to loopback.
pub fn divert(rule: Rule<'_, '_, '_>) {
    rule.store(ETHER_TYPE).forward_to(Diversion::LOOPBACK);
}

/// The same with a copy. The frame itself goes on as it was.
pub fn copy(rule: Rule<'_, '_, '_>, v6: bool) {
    rule.store(ETHER_TYPE).copy_to(Diversion::LOOPBACK);
    rule.constant(&ether_type(v6)).store(ETHER_TYPE);
}
