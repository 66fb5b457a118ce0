//! What the card says about itself.

use bytemuck::Zeroable;
use rustix::io::{Errno, Result};

use super::abi::{
    CORE_OUT, ContextRequest, ContextResponse, DeviceResponse, GidEntry, PROVIDER_IN, PROVIDER_OUT,
    PortResponse, ProviderDeviceResponse, QPT_RAW_PACKET,
};
use super::commands::Command;
use super::request::Request;
use crate::card::{Doorbells, LONGEST_DESCRIPTOR, LONGEST_TSO};
use crate::options::{Card, Clock};

pub const MOST_COMPLETIONS: u32 = (1 << 22) - 1;
pub const MOST_BLOCKS: u32 = 32768;
const MOST_OBJECTS: u32 = 1 << 17;

/// Fails unless the model has the kind of context that the provider asks for.
pub fn check_context(request: &Request) -> Result<()> {
    const DYNAMIC_UARS: u64 = 2;
    let wish: ContextRequest = request.input(PROVIDER_IN)?;
    // The flags ask for DEVX, without which the provider tries again.
    (wish.flags == 0 && wish.lib_caps & DYNAMIC_UARS != 0)
        .then_some(())
        .ok_or(Errno::OPNOTSUPP)
}

pub fn context(command: &mut Command<'_>) -> Result<()> {
    const COMPLETION_VECTORS: u16 = 0;
    const CORE_SUPPORT: u16 = 1;
    const ANSWERS_QUERY_DEVICE: u8 = 1;
    const INLINE_NONE: u8 = 1;
    const INLINE_L2: u8 = 2;
    let (request, options) = (&command.request, command.options);
    let response = ContextResponse {
        qp_tab_size: MOST_OBJECTS,
        bf_reg_size: Doorbells::SEND_REGISTER as u32,
        cache_line_size: 64,
        max_sq_desc_sz: LONGEST_DESCRIPTOR as u16,
        max_rq_desc_sz: 512,
        max_send_wqebb: MOST_BLOCKS,
        max_recv_wr: options.max_requests,
        num_ports: 1,
        response_length: size_of::<ContextResponse>() as u32,
        cqe_version: 1,
        cmds_supp_uhw: ANSWERS_QUERY_DEVICE,
        eth_min_inline: match options.card.least_inline_header() {
            0 => INLINE_NONE,
            _ => INLINE_L2,
        },
        // One bit for each version of the page.
        clock_info_versions: u8::from(options.clock != Clock::None),
        log_uar_size: Doorbells::PAGE.ilog2(),
        num_uars_per_page: 1,
        ..Zeroable::zeroed()
    };
    request.output(COMPLETION_VECTORS, &1u32)?;
    request.output(CORE_SUPPORT, &0u64)?;
    request.output(PROVIDER_OUT, &response)
}

pub fn device(command: &mut Command<'_>) -> Result<()> {
    const MELLANOX: u32 = 0x02c9;
    const RAW_IP_CHECKSUM: u32 = 1 << 26;
    const MANAGED_FLOW_STEERING: u32 = 1 << 29;
    let (request, guid) = (&command.request, command.device.link.eui64());
    let card = command.options.card;
    let firmware_family = match card {
        Card::ConnectX4Lx => 14,
        Card::ConnectX5 => 16,
    };
    let response = DeviceResponse {
        fw_ver: firmware_family << 32,
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: MELLANOX,
        vendor_part_id: card.pci_device().into(),
        max_qp: MOST_OBJECTS,
        max_qp_wr: command.options.max_requests,
        device_cap_flags: RAW_IP_CHECKSUM | MANAGED_FLOW_STEERING,
        max_sge: 30,
        max_cq: MOST_OBJECTS,
        max_cqe: MOST_COMPLETIONS,
        max_mr: MOST_OBJECTS,
        max_pd: MOST_OBJECTS,
        phys_port_cnt: 1,
        response_length: size_of::<DeviceResponse>() as u32,
        ..Zeroable::zeroed()
    };
    if request.len(PROVIDER_OUT) > 0 {
        let response = ProviderDeviceResponse {
            comp_mask: 0,
            response_length: size_of::<ProviderDeviceResponse>() as u32,
            max_tso: LONGEST_TSO as u32,
            tso_qpts: 1 << QPT_RAW_PACKET,
        };
        request.output(PROVIDER_OUT, &response)?;
    }
    request.output(CORE_OUT, &response)
}

pub fn port(command: &mut Command<'_>) -> Result<()> {
    const PORT: u16 = 0;
    const RESPONSE: u16 = 1;
    const ETHERNET: u8 = 2;
    const MTU_1024: u8 = 3;
    const MTU_4096: u8 = 5;
    if command.request.number(PORT)? != 1 {
        return Err(Errno::INVAL);
    }
    // Active with the link up, or down and disabled.
    let (state, phys_state) = if command.device.link.up {
        (4, 5)
    } else {
        (1, 3)
    };
    let response = PortResponse {
        max_msg_sz: 1 << 30,
        gid_tbl_len: 1,
        pkey_tbl_len: 1,
        state,
        phys_state,
        max_mtu: MTU_4096,
        active_mtu: MTU_1024,
        // One lane of 25 Gbit/s.
        active_width: 1,
        active_speed: 32,
        link_layer: ETHERNET,
        ..Zeroable::zeroed()
    };
    command.request.output(RESPONSE, &response)
}

pub fn gid_table(command: &mut Command<'_>) -> Result<()> {
    const ENTRIES: u16 = 2;
    const COUNT: u16 = 3;
    command.request.output(ENTRIES, &default_gid(command))?;
    command.request.output(COUNT, &1u64)
}

pub fn gid(command: &mut Command<'_>) -> Result<()> {
    const PORT: u16 = 0;
    const INDEX: u16 = 1;
    const ENTRY: u16 = 3;
    match (
        command.request.number(PORT)?,
        command.request.number(INDEX)?,
    ) {
        (1, 0) => command.request.output(ENTRY, &default_gid(command)),
        _ => Err(Errno::INVAL),
    }
}

fn default_gid(command: &Command<'_>) -> GidEntry {
    const ROCE_V1: u32 = 1;
    GidEntry {
        prefix: [0xfe, 0x80, 0, 0, 0, 0, 0, 0],
        interface_id: command.device.link.eui64(),
        gid_index: 0,
        port_num: 1,
        gid_type: ROCE_V1,
        netdev_ifindex: command.device.link.index,
    }
}
