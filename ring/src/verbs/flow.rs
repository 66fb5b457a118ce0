//! One pattern as a rule in the device.

use std::net::{IpAddr, Ipv4Addr};

use rustix::io::Result;

use super::abi::{self, EthFilter, FlowAttr, FlowSpec, Ipv4Filter, Ipv6Filter, PortFilter};
use super::handle::Handle;
use super::queues::Queues;
use super::vlan::Tag;
use crate::delegation::Station;
use crate::steering::{Pattern, Transport};
use crate::{PortSlice, frame};

/// What a rule matches in each header.
pub struct Specs {
    ethernet: FlowSpec<EthFilter>,
    ip: IpSpec,
    /// A group has none, so that its rule takes every fragment.
    ports: Option<FlowSpec<PortFilter>>,
}

enum IpSpec {
    V4(FlowSpec<Ipv4Filter>),
    V6(FlowSpec<Ipv6Filter>),
}

impl Specs {
    /// The most bytes that [`for_the_kernel`](Self::for_the_kernel) gives.
    pub const LONGEST: usize = 144;

    /// For the frames to `station` that match `pattern`. A group has its own MAC address.
    pub fn new(station: Station, pattern: &Pattern) -> Self {
        let mac = if pattern.is_group() {
            group_mac(pattern.local)
        } else {
            station.mac
        };
        let source_mask = if pattern.remote.is_some() { 0xff } else { 0 };
        let (ether_type, ip) = match pattern.local {
            IpAddr::V4(local) => {
                let src_ip = match pattern.remote {
                    Some(IpAddr::V4(remote)) => remote.octets(),
                    _ => [0; 4],
                };
                let filter = |src_ip, dst_ip| Ipv4Filter { src_ip, dst_ip };
                let value = filter(src_ip, local.octets());
                let mask = filter([source_mask; 4], [0xff; 4]);
                (
                    frame::IPV4,
                    IpSpec::V4(spec(abi::FLOW_SPEC_IPV4, value, mask)),
                )
            }
            IpAddr::V6(local) => {
                let src_ip = match pattern.remote {
                    Some(IpAddr::V6(remote)) => remote.octets(),
                    _ => [0; 16],
                };
                let filter = |src_ip, dst_ip| Ipv6Filter {
                    src_ip,
                    dst_ip,
                    flow_label: [0; 8],
                };
                let value = filter(src_ip, local.octets());
                let mask = filter([source_mask; 16], [0xff; 16]);
                (
                    frame::IPV6,
                    IpSpec::V6(spec(abi::FLOW_SPEC_IPV6, value, mask)),
                )
            }
        };
        let ethernet = |dst_mac, ether_type: u16, vlan: Option<u16>| EthFilter {
            dst_mac,
            vlan_tag: vlan.unwrap_or(0).to_be_bytes(),
            ether_type: ether_type.to_be_bytes(),
            ..EthFilter::default()
        };
        let ports = |local: u16, remote: u16| PortFilter {
            dst_port: local.to_be_bytes(),
            src_port: remote.to_be_bytes(),
        };
        let (local, remote) = (pattern.local_port, pattern.remote_port);
        Self {
            ethernet: spec(
                abi::FLOW_SPEC_ETH,
                ethernet(mac, ether_type, station.vlan),
                ethernet([0xff; 6], u16::MAX, station.vlan.and(Some(Tag::ID_BITS))),
            ),
            ip,
            ports: (!pattern.is_group()).then(|| {
                spec(
                    match pattern.transport {
                        Transport::Tcp => abi::FLOW_SPEC_TCP,
                        Transport::Udp => abi::FLOW_SPEC_UDP,
                    },
                    ports(local.value, remote.value),
                    ports(local.mask, remote.mask),
                )
            }),
        }
    }

    pub fn count(&self) -> u8 {
        2 + u8::from(self.ports.is_some())
    }

    /// As libibverbs passes them on: each with an eight-byte header, then its value and its mask.
    pub fn for_the_kernel(&self) -> Vec<u8> {
        fn encode<Filter>(spec: &FlowSpec<Filter>, bytes: fn(&Filter) -> Vec<u8>) -> Vec<u8> {
            let (kind, size) = (spec.r#type.to_ne_bytes(), spec.size.to_ne_bytes());
            [
                &kind[..],
                &size,
                &[0; 2],
                &bytes(&spec.val),
                &bytes(&spec.mask),
            ]
            .concat()
        }
        let ethernet = encode(&self.ethernet, |it| {
            [&it.dst_mac[..], &it.src_mac, &it.ether_type, &it.vlan_tag].concat()
        });
        let ip = match &self.ip {
            IpSpec::V4(ip) => encode(ip, |it| [it.src_ip, it.dst_ip].concat()),
            IpSpec::V6(ip) => encode(ip, |it| {
                [&it.src_ip[..], &it.dst_ip, &it.flow_label].concat()
            }),
        };
        let ports = (self.ports.as_ref())
            .map(|ports| encode(ports, |it| [it.dst_port, it.src_port].concat()));
        [ethernet, ip, ports.unwrap_or_default()].concat()
    }
}

/// Steers the frames for `station` that match `pattern` to the pair.
///
/// # Safety
/// The result must be dropped before `queues`.
pub unsafe fn attach(
    queues: &Queues,
    station: Station,
    pattern: &Pattern,
) -> Result<Handle<abi::Flow>> {
    let specs = Specs::new(station, pattern);
    let attributes = FlowAttr {
        priority: priority(station, pattern),
        num_of_specs: specs.count(),
        port: queues.domain.port,
        flags: flags(pattern),
        ..FlowAttr::default()
    };
    let Specs {
        ethernet,
        ip,
        ports,
    } = specs;
    match (ip, ports) {
        (IpSpec::V4(ip), Some(ports)) => create(queues, attributes, ethernet, ip, ports),
        (IpSpec::V6(ip), Some(ports)) => create(queues, attributes, ethernet, ip, ports),
        (IpSpec::V4(ip), None) => create(queues, attributes, ethernet, ip, ()),
        (IpSpec::V6(ip), None) => create(queues, attributes, ethernet, ip, ()),
    }
}

fn create<Ip, Ports>(
    queues: &Queues,
    mut attributes: FlowAttr,
    ethernet: FlowSpec<EthFilter>,
    ip: FlowSpec<Ip>,
    ports: Ports,
) -> Result<Handle<abi::Flow>> {
    #[repr(C)]
    struct Rule<Ip, Ports>(FlowAttr, FlowSpec<EthFilter>, FlowSpec<Ip>, Ports);

    attributes.size = size_of::<Rule<Ip, Ports>>() as u16;
    let mut rule = Rule(attributes, ethernet, ip, ports);
    let device = &queues.domain.device;
    // SAFETY: the specs follow the attributes with no gap; the caller of `attach` promises the rest.
    unsafe {
        let flow = (device.operations.create_flow)(queues.pair.get(), (&raw mut rule).cast());
        Handle::new(flow, device.operations.destroy_flow, &device.owner)
    }
}

/// A group's frames travel on to the kernel. Equal rules of other processes share one entry of the
/// device, and each gets a copy; of rules that only overlap, one would win.
pub fn flags(pattern: &Pattern) -> u32 {
    match pattern.is_group() {
        true => abi::FLOW_ATTR_FLAGS_DONT_TRAP,
        false => 0,
    }
}

/// RFC 1112 section 6.4, and RFC 2464 section 7.
fn group_mac(group: IpAddr) -> [u8; 6] {
    match group {
        IpAddr::V4(group) => {
            let [_, a, b, c] = group.octets();
            [0x01, 0x00, 0x5e, a & 0x7f, b, c]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}

/// Lower wins, also between processes: a connection, then a share of a listener, then a port.
///
/// A VLAN's rules all come before its parent's, which match tagged frames too.
pub fn priority(station: Station, pattern: &Pattern) -> u16 {
    let rank = match (pattern.remote, pattern.remote_port) {
        (Some(_), _) => 0,
        (None, PortSlice::ALL) => 2,
        (None, _) => 1,
    };
    rank + if station.vlan.is_some() { 0 } else { 3 }
}

/// A pattern of each priority for the address 0.0.0.0, to which no segment is ever sent.
pub fn idle_patterns(port: u16) -> [Pattern; 3] {
    let (nowhere, one) = (IpAddr::V4(Ipv4Addr::UNSPECIFIED), PortSlice::single(port));
    let kinds = [(Some(nowhere), one), (None, one), (None, PortSlice::ALL)];
    kinds.map(|(remote, remote_port)| Pattern {
        transport: Transport::Tcp,
        local: nowhere,
        remote,
        local_port: one,
        remote_port,
    })
}

fn spec<Filter>(kind: u32, val: Filter, mask: Filter) -> FlowSpec<Filter> {
    FlowSpec {
        r#type: kind,
        size: size_of::<FlowSpec<Filter>>() as u16,
        val,
        mask,
    }
}
