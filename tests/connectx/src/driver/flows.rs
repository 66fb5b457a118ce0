//! The commands for steering rules. The software device's code judges what they match.

use bytemuck::Pod;
use rustix::io::{Errno, Result};
use softverbs::Charges;
use softverbs::steering::{self, FlowAttr, FlowSpec, Rule, RuleBuilder};

use super::abi::{
    CORE_IN, CORE_OUT, EthernetFilter, FlowRequest, Ipv4Filter, Ipv6Filter, PortFilter, SpecHeader,
};
use super::commands::Command;
use super::request::split_off;

pub fn create(command: &mut Command<'_>) -> Result<()> {
    let bytes = command.request.bytes(CORE_IN)?;
    let specs = &mut &bytes[..];
    let wish: FlowRequest = split_off(specs)?;
    command.require_net_raw()?;
    let rule = parse(&wish, specs)?;
    if !command.context().pairs.contains_key(&wish.qp_handle) {
        return Err(Errno::INVAL);
    }
    command.charge = match command.device.flow_tables.has_table_for(&rule) {
        true => Charges::CONNECTX5.rule,
        false => Charges::CONNECTX5.first_rule,
    };
    (command.device).add_rule(rule, wish.qp_handle, command.journal)?;
    let handle = command.handle;
    (command.context().flows).insert(handle, (rule, wish.qp_handle));
    command.request.output(CORE_OUT, &[0, handle])
}

pub fn destroy_wrapped(command: &mut Command<'_>) -> Result<()> {
    match command.request.input::<[u32; 2]>(CORE_IN)? {
        [0, handle] => destroy(command, handle),
        _ => Err(Errno::INVAL),
    }
}

pub fn destroy(command: &mut Command<'_>, handle: u32) -> Result<()> {
    let flow = command.context().flows.remove(&handle);
    let (rule, pair) = flow.ok_or(Errno::NOENT)?;
    command.device.remove_rule(&rule, pair, command.journal);
    Ok(())
}

fn parse(wish: &FlowRequest, specs: &mut &[u8]) -> Result<Rule> {
    if usize::from(wish.size) != specs.len() || wish.reserved != [0; 2] {
        return Err(Errno::INVAL);
    }
    let mut rule = RuleBuilder::new(true);
    for _ in 0..wish.num_of_specs {
        let header: SpecHeader = split_off(specs)?;
        match header.kind {
            steering::FLOW_SPEC_ETH => rule.ethernet(&spec(header, specs, ethernet)?),
            steering::FLOW_SPEC_IPV4 => rule.ipv4(&spec(header, specs, ipv4)?),
            steering::FLOW_SPEC_IPV6 => rule.ipv6(&spec(header, specs, ipv6)?),
            steering::FLOW_SPEC_TCP | steering::FLOW_SPEC_UDP => {
                rule.ports(&spec(header, specs, ports)?)
            }
            _ => Err(Errno::INVAL),
        }?;
    }
    if !specs.is_empty() {
        return Err(Errno::INVAL);
    }
    rule.finish(&FlowAttr {
        comp_mask: wish.comp_mask,
        kind: wish.kind,
        size: wish.size,
        priority: wish.priority,
        num_of_specs: wish.num_of_specs,
        port: wish.port,
        flags: wish.flags,
    })
}

/// Reads a value and a mask in the kernel's layout, and gives them in that of `verbs.h`.
fn spec<Kernel: Pod, Filter>(
    header: SpecHeader,
    specs: &mut &[u8],
    convert: fn(Kernel) -> Result<Filter>,
) -> Result<FlowSpec<Filter>> {
    let len = usize::from(header.size).saturating_sub(size_of::<SpecHeader>()) / 2;
    if !(1..=size_of::<Kernel>()).contains(&len)
        || !header.size.is_multiple_of(8)
        || header.reserved != 0
    {
        return Err(Errno::INVAL);
    }
    // A filter may stop before the fields that later kernels added.
    let mut filter = || {
        let mut filter = Kernel::zeroed();
        let given = specs.split_off(..len).ok_or(Errno::INVAL)?;
        bytemuck::bytes_of_mut(&mut filter)[..len].copy_from_slice(given);
        convert(filter)
    };
    Ok(FlowSpec {
        kind: header.kind,
        size: header.size,
        val: filter()?,
        mask: filter()?,
    })
}

fn ethernet(filter: EthernetFilter) -> Result<steering::EthFilter> {
    Ok(steering::EthFilter {
        dst_mac: filter.dst_mac,
        src_mac: filter.src_mac,
        ether_type: filter.ether_type,
        vlan_tag: filter.vlan_tag,
    })
}

fn ipv4(filter: Ipv4Filter) -> Result<steering::Ipv4Filter> {
    let Ipv4Filter { src_ip, dst_ip, .. } = filter;
    (filter.proto_tos_ttl_flags == 0)
        .then_some(steering::Ipv4Filter { src_ip, dst_ip })
        .ok_or(Errno::OPNOTSUPP)
}

fn ipv6(filter: Ipv6Filter) -> Result<steering::Ipv6Filter> {
    Ok(steering::Ipv6Filter {
        src_ip: filter.src_ip,
        dst_ip: filter.dst_ip,
        flow_label: filter.flow_label,
        next_hdr: filter.next_hdr,
        traffic_class: filter.traffic_class,
        hop_limit: filter.hop_limit,
    })
}

fn ports(PortFilter { dst_port, src_port }: PortFilter) -> Result<steering::PortFilter> {
    Ok(steering::PortFilter { dst_port, src_port })
}
