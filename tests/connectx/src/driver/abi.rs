//! The kernel's structs, from the headers in `<rdma/>`, with their field names. Most are only the
//! start of one, and fields that the model leaves zero or ignores are lumped together.

use bytemuck::{Pod, Zeroable};

pub const DRIVER_MLX5: u32 = 1;
pub const QPT_RAW_PACKET: u64 = 8;

// The attributes of every method that carry the provider's own data.
pub const PROVIDER_IN: u16 = 0x1000;
pub const PROVIDER_OUT: u16 = 0x1001;
// The attributes of `UVERBS_METHOD_INVOKE_WRITE`, which wraps a command of the older interface.
pub const CORE_IN: u16 = 0;
pub const CORE_OUT: u16 = 1;
pub const WRITE_COMMAND: u16 = 2;

macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

structs! {
    /// `ib_uverbs_ioctl_hdr`.
    Header {
        length: u16, object_id: u16, method_id: u16, num_attrs: u16,
        reserved1: u64, driver_id: u32, reserved2: u32,
    }
    /// `ib_uverbs_attr`.
    Attribute { attr_id: u16, len: u16, flags: u16, reserved: u16, data: u64 }

    /// `mlx5_ib_alloc_ucontext_req_v2`.
    ContextRequest { bfregs: [u32; 2], flags: u32, comp_mask: u32, other: u64, lib_caps: u64 }
    /// `mlx5_ib_alloc_ucontext_resp`.
    ContextResponse {
        qp_tab_size: u32, bf_reg_size: u32, tot_bfregs: u32, cache_line_size: u32,
        max_sq_desc_sz: u16, max_rq_desc_sz: u16, max_send_wqebb: u32, max_recv_wr: u32,
        max_srq_recv_wr: u32, num_ports: u16, flow_action_flags: u16, comp_mask: u32,
        response_length: u32, cqe_version: u8, cmds_supp_uhw: u8, eth_min_inline: u8,
        clock_info_versions: u8, hca_core_clock_offset: u64, log_uar_size: u32,
        num_uars_per_page: u32,
    }
    /// `ib_uverbs_ex_query_device_resp`.
    DeviceResponse {
        fw_ver: u64, node_guid: [u8; 8], sys_image_guid: [u8; 8], max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32,
        max_qp_wr: u32, device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32,
        max_cqe: u32, max_mr: u32, max_pd: u32, other_limits: [u32; 20], max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8, reserved: u32, comp_mask: u32,
        response_length: u32,
    }
    /// `mlx5_ib_query_device_resp`.
    ProviderDeviceResponse { comp_mask: u32, response_length: u32, max_tso: u32, tso_qpts: u32 }
    /// `ib_uverbs_query_port_resp`.
    PortResponse {
        port_cap_flags: u32, max_msg_sz: u32, counters: [u32; 2], gid_tbl_len: u32,
        pkey_tbl_len: u16, lids: [u16; 2], state: u8, max_mtu: u8, active_mtu: u8, subnet: [u8; 5],
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8, reserved: u8,
    }
    /// `ib_uverbs_gid_entry`.
    GidEntry {
        prefix: [u8; 8], interface_id: [u8; 8], gid_index: u32, port_num: u32, gid_type: u32,
        netdev_ifindex: u32,
    }

    /// `ib_uverbs_reg_mr`.
    RegionRequest {
        response: u64, start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32,
    }
    /// `mlx5_ib_create_cq`.
    CompletionQueueRequest {
        buf_addr: u64, db_addr: u64, cqe_size: u32, cqe_comp_en: u8, cqe_comp_res_format: u8,
        flags: u16, uar_page_index: u16, reserved: [u16; 3],
    }
    /// `mlx5_ib_create_qp`.
    PairRequest {
        buf_addr: u64, db_addr: u64, sq_wqe_count: u32, rq_wqe_count: u32, rq_wqe_shift: u32,
        flags: u32, uidx: u32, bfreg_index: u32, sq_buf_addr: u64,
    }
    /// `ib_uverbs_modify_qp`.
    ModifyRequest {
        destinations: [u32; 16], qp_handle: u32, attr_mask: u32, keys: [u32; 6], qp_state: u8,
        path: [u8; 7], port_num: u8, timers: [u8; 7],
    }

    /// `ib_uverbs_create_flow`. The specs follow, and `size` counts only them.
    FlowRequest {
        comp_mask: u32, qp_handle: u32, kind: u32, size: u16, priority: u16, num_of_specs: u8,
        reserved: [u8; 2], port: u8, flags: u32,
    }
    /// `ib_uverbs_flow_spec_hdr`. A value and a mask follow.
    SpecHeader { kind: u32, size: u16, reserved: u16 }
    /// `ib_uverbs_flow_eth_filter`.
    EthernetFilter { dst_mac: [u8; 6], src_mac: [u8; 6], ether_type: [u8; 2], vlan_tag: [u8; 2] }
    /// `ib_uverbs_flow_ipv4_filter`.
    Ipv4Filter { src_ip: [u8; 4], dst_ip: [u8; 4], proto_tos_ttl_flags: u32 }
    /// `ib_uverbs_flow_ipv6_filter`.
    Ipv6Filter {
        src_ip: [u8; 16], dst_ip: [u8; 16], flow_label: u32, next_hdr: u8, traffic_class: u8,
        hop_limit: u8, reserved: u8,
    }
    /// `ib_uverbs_flow_tcp_udp_filter`.
    PortFilter { dst_port: [u8; 2], src_port: [u8; 2] }
}
