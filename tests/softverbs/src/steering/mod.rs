//! Flow rules. Each takes effect in three places: the socket filter admits a superset of the
//! queue pair's frames, the table decides exactly, and nftables keeps them from the kernel.

mod filter;
mod pattern;
mod rule;
mod table;
mod theft;

pub use crate::abi::{
    EthFilter, FLOW_SPEC_ETH, FLOW_SPEC_IPV4, FLOW_SPEC_IPV6, FLOW_SPEC_TCP, FLOW_SPEC_UDP,
    FlowAttr, FlowSpec, Ipv4Filter, Ipv6Filter, PortFilter,
};
pub use filter::Cover;
pub use pattern::{Key, Pattern};
pub use rule::{Rule, RuleBuilder};
pub use table::Table;
pub use theft::Theft;
