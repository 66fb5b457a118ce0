//! Has the C compiler compare these types with the headers of `libibverbs-dev` and of the kernel.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::*;

/// Facts about a struct: its size in C is `==`, `<=` or `>=` ours, and each field's offset agrees.
macro_rules! layout {
    ($rust:ty, $c:literal $relation:tt $($field:ident)*) => {
        vec![
            format!("sizeof(struct {}) {} {}", $c, stringify!($relation), size_of::<$rust>()),
            $(format!(
                "offsetof(struct {}, {}) == {}",
                $c,
                stringify!($field).trim_start_matches("r#"),
                offset_of!($rust, $field)
            )),*
        ]
    };
}

macro_rules! constants {
    ($($name:ident)*) => { vec![$(format!("IBV_{} == {}", stringify!($name), $name)),*] };
}

macro_rules! unprefixed_constants {
    ($($name:ident)*) => { vec![$(format!("{} == {}", stringify!($name), $name)),*] };
}

macro_rules! flow_attr {
    ($($field:ident)*) => {
        vec![$(format!(
            "offsetof(struct ib_uverbs_create_flow, flow_attr.{}) == {}",
            stringify!($field),
            offset_of!(CreateFlowCommand, $field)
        )),*]
    };
}

macro_rules! extensions {
    ($($field:ident)*) => {
        vec![$(format!(
            "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {}) == {}",
            stringify!($field),
            size_of::<Extensions>() - offset_of!(Extensions, $field)
        )),*]
    };
}

#[rustfmt::skip]
fn facts() -> Vec<String> {
    [
        layout!(ContextOps, "ibv_context_ops" == poll_cq req_notify_cq post_send post_recv),
        layout!(Context, "ibv_context" == ops cmd_fd async_fd abi_compat),
        extensions!(create_cq_ex query_device_ex ibv_destroy_flow ibv_create_flow create_qp_ex sz),
        layout!(DeviceAttr, "ibv_device_attr" == max_qp_wr device_cap_flags phys_port_cnt),
        layout!(DeviceAttrEx, "ibv_device_attr_ex" <= orig_attr tso_caps),
        layout!(TsoCaps, "ibv_tso_caps" == max_tso supported_qpts),
        layout!(PortAttr, "ibv_port_attr" <= gid_tbl_len link_layer),
        layout!(GidEntry, "ibv_gid_entry" == gid gid_index port_num ndev_ifindex),
        layout!(AsyncEvent, "ibv_async_event" == event_type),
        layout!(Mr, "ibv_mr" >= lkey),
        layout!(CompChannel, "ibv_comp_channel" >= fd),
        layout!(QpCap, "ibv_qp_cap" ==
            max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data),
        layout!(QpInitAttrEx, "ibv_qp_init_attr" <= send_cq recv_cq cap qp_type),
        layout!(QpInitAttrEx, "ibv_qp_init_attr_ex" ==
            send_cq recv_cq cap qp_type comp_mask pd max_tso_header),
        layout!(QpAttr, "ibv_qp_attr" == qp_state port_num),
        layout!(Sge, "ibv_sge" == addr length lkey),
        layout!(SendWr, "ibv_send_wr" == wr_id next sg_list num_sge opcode send_flags tso),
        vec![
            format!("offsetof(struct ibv_send_wr, tso.hdr_sz) == {}", offset_of!(SendWr, tso.hdr_sz)),
            format!("offsetof(struct ibv_send_wr, tso.mss) == {}", offset_of!(SendWr, tso.mss)),
        ],
        layout!(RecvWr, "ibv_recv_wr" == wr_id next sg_list num_sge),
        layout!(Wc, "ibv_wc" == wr_id status byte_len wc_flags),
        layout!(CqEx, "ibv_cq_ex" >=
            status wr_id start_poll next_poll end_poll read_byte_len read_wc_flags read_completion_ts),
        layout!(CqInitAttrEx, "ibv_cq_init_attr_ex" == cqe channel wc_flags),
        layout!(ClockInfo, "mlx5dv_clock_info" == nsec last_cycles frac mult shift mask),
        layout!(FlowAttr, "ibv_flow_attr" == comp_mask r#type size priority num_of_specs port flags),
        layout!(FlowSpec<EthFilter>, "ibv_flow_spec_eth" == r#type size val mask),
        layout!(FlowSpec<Ipv4Filter>, "ibv_flow_spec_ipv4" == r#type size val mask),
        layout!(FlowSpec<Ipv6Filter>, "ibv_flow_spec_ipv6" == r#type size val mask),
        layout!(FlowSpec<PortFilter>, "ibv_flow_spec_tcp_udp" == r#type size val mask),
        layout!(EthFilter, "ibv_flow_eth_filter" == dst_mac src_mac ether_type vlan_tag),
        layout!(Ipv4Filter, "ibv_flow_ipv4_filter" == src_ip dst_ip),
        layout!(Ipv6Filter, "ibv_flow_ipv6_filter" == src_ip dst_ip flow_label),
        layout!(PortFilter, "ibv_flow_tcp_udp_filter" == dst_port src_port),
        layout!(Qp, "ibv_qp" >= handle qp_num),
        layout!(CommandHeader, "ib_uverbs_ioctl_hdr" == length object_id method_id num_attrs driver_id),
        layout!(Attribute, "ib_uverbs_attr" == attr_id len flags data),
        layout!(CreateFlowCommand, "ib_uverbs_create_flow" == comp_mask qp_handle),
        flow_attr!(size priority num_of_specs port flags),
        unprefixed_constants!(
            MLX5DV_OBJ_QP MLX5_SND_DBR RDMA_VERBS_IOCTL RDMA_DRIVER_MLX5 RDMA_DRIVER_MLX4
            UVERBS_OBJECT_DEVICE UVERBS_METHOD_INVOKE_WRITE UVERBS_ATTR_CORE_IN UVERBS_ATTR_CORE_OUT
            UVERBS_ATTR_WRITE_CMD UVERBS_ATTR_F_MANDATORY IB_USER_VERBS_CMD_FLAG_EXTENDED
            IB_USER_VERBS_EX_CMD_CREATE_FLOW IB_USER_VERBS_EX_CMD_DESTROY_FLOW
        ),
        layout!(DirectQp, "mlx5dv_qp" == dbrec),
        vec![
            format!("offsetof(struct mlx5dv_qp, sq.wqe_cnt) == {}", offset_of!(DirectQp, sq_wqe_cnt)),
            format!("offsetof(struct mlx5dv_obj, qp.in) == {}", offset_of!(DirectObjects, r#in)),
            format!("offsetof(struct mlx5dv_obj, qp.out) == {}", offset_of!(DirectObjects, out)),
        ],
        constants!(
            ACCESS_LOCAL_WRITE DEVICE_RAW_IP_CSUM LINK_LAYER_ETHERNET
            EVENT_CQ_ERR EVENT_QP_FATAL EVENT_QP_REQ_ERR EVENT_QP_ACCESS_ERR EVENT_DEVICE_FATAL
            QPT_RAW_PACKET QP_INIT_ATTR_PD QP_INIT_ATTR_MAX_TSO_HEADER QP_STATE QP_PORT
            QPS_RESET QPS_INIT QPS_RTR QPS_RTS WR_SEND WR_TSO
            SEND_SIGNALED SEND_INLINE SEND_IP_CSUM WC_SUCCESS WC_IP_CSUM_OK
            WC_EX_WITH_BYTE_LEN WC_EX_WITH_COMPLETION_TIMESTAMP
            FLOW_SPEC_ETH FLOW_SPEC_IPV4 FLOW_SPEC_IPV6 FLOW_SPEC_TCP FLOW_SPEC_UDP
            FLOW_ATTR_FLAGS_DONT_TRAP
        ),
    ]
    .concat()
}

#[test]
fn layouts_and_constants_are_those_of_the_real_header() {
    let _limit = warmwire_harness::time_limit(warmwire_harness::PATIENCE);
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("a C compiler");
    let mut source = compiler.stdin.take().unwrap();
    for header in [
        "infiniband/mlx5dv.h",
        "rdma/ib_user_ioctl_cmds.h",
        "rdma/ib_user_verbs.h",
        "rdma/rdma_user_ioctl_cmds.h",
    ] {
        writeln!(source, "#include <{header}>").unwrap();
    }
    for fact in facts() {
        writeln!(source, "_Static_assert({fact}, \"{fact}\");").unwrap();
    }
    drop(source);
    assert!(
        compiler.wait().unwrap().success(),
        "see the compiler's messages"
    );
}
