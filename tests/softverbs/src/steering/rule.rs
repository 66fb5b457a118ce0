//! Validates the specs of a rule as mlx5 does.

use rustix::io::{Errno, Result};

use super::pattern::{self, Field, KEY_LEN};
use super::{Key, Pattern};
use crate::abi::{self, EthFilter, FlowAttr, FlowSpec, Ipv4Filter, Ipv6Filter, PortFilter};
use crate::wire::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, ETHER_TYPE_VLAN, TCP, UDP};

const LOWEST_PRIORITY: u16 = 15;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rule {
    pub pattern: Pattern,
    /// Lower wins.
    pub priority: u16,
    /// Whether a matched frame goes no further.
    pub traps: bool,
}

pub struct RuleBuilder {
    value: [u8; KEY_LEN],
    mask: [u8; KEY_LEN],
    partial_masks: bool,
}

impl RuleBuilder {
    pub fn new(partial_masks: bool) -> RuleBuilder {
        RuleBuilder {
            value: [0; KEY_LEN],
            mask: [0; KEY_LEN],
            partial_masks,
        }
    }

    pub fn ethernet(&mut self, spec: &FlowSpec<EthFilter>) -> Result<()> {
        let FlowSpec { val, mask, .. } = spec;
        self.given(pattern::DESTINATION_MAC, &val.dst_mac, &mask.dst_mac)?;
        self.given(pattern::SOURCE_MAC, &val.src_mac, &mask.src_mac)?;
        self.given(pattern::ETHER_TYPE, &val.ether_type, &mask.ether_type)?;
        if mask.vlan_tag == [0, 0] {
            return Ok(());
        }
        // Any mask demands a tag, so no rule can ask for untagged frames alone.
        self.require(pattern::VLAN, &ETHER_TYPE_VLAN, &[0xff; 2])?;
        self.require(
            pattern::VLAN.start + 2..pattern::VLAN.end,
            &val.vlan_tag,
            &mask.vlan_tag,
        )
    }

    pub fn ipv4(&mut self, spec: &FlowSpec<Ipv4Filter>) -> Result<()> {
        self.require(pattern::ETHER_TYPE, &ETHER_TYPE_IPV4, &[0xff; 2])?;
        self.given(pattern::SOURCE_IP, &spec.val.src_ip, &spec.mask.src_ip)?;
        self.given(pattern::DESTINATION_IP, &spec.val.dst_ip, &spec.mask.dst_ip)
    }

    pub fn ipv6(&mut self, spec: &FlowSpec<Ipv6Filter>) -> Result<()> {
        let FlowSpec { val, mask, .. } = spec;
        if (mask.flow_label, mask.traffic_class, mask.hop_limit) != (0, 0, 0) {
            return Err(Errno::OPNOTSUPP);
        }
        self.require(pattern::ETHER_TYPE, &ETHER_TYPE_IPV6, &[0xff; 2])?;
        self.given(pattern::PROTOCOL, &[val.next_hdr], &[mask.next_hdr])?;
        self.given(pattern::SOURCE_IP, &val.src_ip, &mask.src_ip)?;
        self.given(pattern::DESTINATION_IP, &val.dst_ip, &mask.dst_ip)
    }

    pub fn ports(&mut self, spec: &FlowSpec<PortFilter>) -> Result<()> {
        let protocol = if spec.kind == abi::FLOW_SPEC_TCP {
            TCP
        } else {
            UDP
        };
        self.require(pattern::PROTOCOL, &[protocol], &[0xff])?;
        self.given(
            pattern::SOURCE_PORT,
            &spec.val.src_port,
            &spec.mask.src_port,
        )?;
        self.given(
            pattern::DESTINATION_PORT,
            &spec.val.dst_port,
            &spec.mask.dst_port,
        )?;
        if self.mask[pattern::PORTS] != [0; 4] {
            self.require(pattern::HAS_PORTS, &[1], &[1])?;
        }
        Ok(())
    }

    pub fn finish(self, attributes: &FlowAttr) -> Result<Rule> {
        let pattern = Pattern {
            value: Key::from_bytes(&self.value),
            mask: Key::from_bytes(&self.mask),
        };
        if attributes.comp_mask != 0
            || attributes.port != 1
            || attributes.flags & !abi::FLOW_DONT_TRAP != 0
        {
            return Err(Errno::INVAL);
        }
        if attributes.priority > LOWEST_PRIORITY {
            return Err(Errno::NOMEM);
        }
        let ports_without_ip = self.mask[pattern::PROTOCOL] != [0] && pattern.ip_layout().is_none();
        if attributes.kind != abi::FLOW_ATTR_NORMAL || ports_without_ip {
            return Err(Errno::OPNOTSUPP);
        }
        Ok(Rule {
            pattern,
            priority: attributes.priority,
            traps: attributes.flags == 0,
        })
    }

    fn given(&mut self, field: Field, value: &[u8], mask: &[u8]) -> Result<()> {
        let whole = [0, 0xff]
            .iter()
            .any(|fill| mask.iter().all(|byte| byte == fill));
        if !whole && !self.partial_masks {
            return Err(Errno::INVAL);
        }
        self.require(field, value, mask)
    }

    fn require(&mut self, field: Field, value: &[u8], mask: &[u8]) -> Result<()> {
        for ((at, value), mask) in field.zip(value).zip(mask) {
            let contradiction = (self.value[at] ^ value) & self.mask[at] & mask;
            if value & !mask != 0 || contradiction != 0 {
                return Err(Errno::INVAL);
            }
            self.value[at] |= value;
            self.mask[at] |= mask;
        }
        Ok(())
    }
}
