//! One pattern as a rule in the device.

use std::net::{IpAddr, Ipv4Addr};

use rustix::io::Result;

use super::abi::{self, EthFilter, FlowAttr, FlowSpec, Ipv4Filter, Ipv6Filter, PortFilter};
use super::handle::Handle;
use super::queues::Queues;
use crate::steering::Pattern;
use crate::{PortSlice, frame};

/// What a rule matches in each header.
pub struct Specs {
    ethernet: FlowSpec<EthFilter>,
    ip: IpSpec,
    tcp: FlowSpec<PortFilter>,
}

enum IpSpec {
    V4(FlowSpec<Ipv4Filter>),
    V6(FlowSpec<Ipv6Filter>),
}

impl Specs {
    pub const COUNT: u8 = 3;
    /// The most bytes that [`for_the_kernel`](Self::for_the_kernel) gives.
    pub const LONGEST: usize = 144;

    /// For the frames to `mac` that match `pattern`.
    pub fn new(mac: [u8; 6], pattern: &Pattern) -> Self {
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
        let ethernet = |dst_mac, ether_type: u16| EthFilter {
            dst_mac,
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
                ethernet(mac, ether_type),
                ethernet([0xff; 6], u16::MAX),
            ),
            ip,
            tcp: spec(
                abi::FLOW_SPEC_TCP,
                ports(local.value, remote.value),
                ports(local.mask, remote.mask),
            ),
        }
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
        let tcp = encode(&self.tcp, |it| [it.dst_port, it.src_port].concat());
        [ethernet, ip, tcp].concat()
    }
}

/// Steers the frames for `mac` that match `pattern` to the pair.
///
/// # Safety
/// The result must be dropped before `queues`.
pub unsafe fn attach(
    queues: &Queues,
    mac: [u8; 6],
    pattern: &Pattern,
) -> Result<Handle<abi::Flow>> {
    let Specs { ethernet, ip, tcp } = Specs::new(mac, pattern);
    match ip {
        IpSpec::V4(ip) => create(queues, priority(pattern), ethernet, ip, tcp),
        IpSpec::V6(ip) => create(queues, priority(pattern), ethernet, ip, tcp),
    }
}

fn create<Ip>(
    queues: &Queues,
    priority: u16,
    ethernet: FlowSpec<EthFilter>,
    ip: FlowSpec<Ip>,
    tcp: FlowSpec<PortFilter>,
) -> Result<Handle<abi::Flow>> {
    #[repr(C)]
    struct Rule<Ip>(
        FlowAttr,
        FlowSpec<EthFilter>,
        FlowSpec<Ip>,
        FlowSpec<PortFilter>,
    );

    let attributes = FlowAttr {
        size: size_of::<Rule<Ip>>() as u16,
        priority,
        num_of_specs: Specs::COUNT,
        port: queues.domain.port,
        ..FlowAttr::default()
    };
    let mut rule = Rule(attributes, ethernet, ip, tcp);
    let device = &queues.domain.device;
    // SAFETY: the specs follow the attributes with no gap; the caller of `attach` promises the rest.
    unsafe {
        let flow = (device.operations.create_flow)(queues.pair.get(), (&raw mut rule).cast());
        Handle::new(flow, device.operations.destroy_flow, &device.owner)
    }
}

/// Lower wins, also between processes: a connection, then a share of a listener, then a port.
pub fn priority(pattern: &Pattern) -> u16 {
    match (pattern.remote, pattern.remote_port) {
        (Some(_), _) => 0,
        (None, PortSlice::ALL) => 2,
        (None, _) => 1,
    }
}

/// A pattern of each priority for the address 0.0.0.0, to which no segment is ever sent.
pub fn idle_patterns(port: u16) -> [Pattern; 3] {
    let (nowhere, one) = (IpAddr::V4(Ipv4Addr::UNSPECIFIED), PortSlice::single(port));
    let kinds = [(Some(nowhere), one), (None, one), (None, PortSlice::ALL)];
    kinds.map(|(remote, remote_port)| Pattern {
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
