//! Steering rules. Values and masks are big-endian, so they are declared as bytes.

pub const FLOW_SPEC_ETH: u32 = 0x20;
pub const FLOW_SPEC_IPV4: u32 = 0x30;
pub const FLOW_SPEC_IPV6: u32 = 0x31;
pub const FLOW_SPEC_TCP: u32 = 0x40;
pub const FLOW_SPEC_UDP: u32 = 0x41;
pub const FLOW_ATTR_FLAGS_DONT_TRAP: u32 = 1 << 1;

#[repr(C)]
pub struct Flow([u8; 0]);

#[repr(C)]
#[derive(Default)]
pub struct FlowAttr {
    pub comp_mask: u32,
    pub r#type: u32,
    pub size: u16,
    pub priority: u16,
    pub num_of_specs: u8,
    pub port: u8,
    pub flags: u32,
}

#[repr(C)]
pub struct FlowSpec<Filter> {
    pub r#type: u32,
    pub size: u16,
    pub val: Filter,
    pub mask: Filter,
}

#[repr(C, align(2))]
#[derive(Default)]
pub struct EthFilter {
    pub dst_mac: [u8; 6],
    pub src_mac: [u8; 6],
    pub ether_type: [u8; 2],
    pub vlan_tag: [u8; 2],
}

#[repr(C, align(4))]
pub struct Ipv4Filter {
    pub src_ip: [u8; 4],
    pub dst_ip: [u8; 4],
}

#[repr(C, align(4))]
pub struct Ipv6Filter {
    pub src_ip: [u8; 16],
    pub dst_ip: [u8; 16],
    /// The label, next header, class and hop limit, and padding that must be zero.
    pub flow_label: [u8; 8],
}

#[repr(C, align(2))]
pub struct PortFilter {
    pub dst_port: [u8; 2],
    pub src_port: [u8; 2],
}
