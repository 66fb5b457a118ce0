//! Devices, contexts, ports and memory.

use std::ffi::{c_int, c_void};

use super::{Cq, CqEx, CqInitAttrEx, Flow, FlowAttr, Qp, QpInitAttrEx, RecvWr, SendWr, Wc};

pub const ACCESS_LOCAL_WRITE: c_int = 1;
pub const DEVICE_RAW_IP_CSUM: u32 = 1 << 26;
pub const LINK_LAYER_ETHERNET: u8 = 2;
pub const EVENT_CQ_ERR: u32 = 0;
pub const EVENT_QP_FATAL: u32 = 1;
pub const EVENT_QP_REQ_ERR: u32 = 2;
pub const EVENT_QP_ACCESS_ERR: u32 = 3;
pub const EVENT_DEVICE_FATAL: u32 = 8;

#[repr(C)]
pub struct Device([u8; 0]);

#[repr(C)]
pub struct Pd([u8; 0]);

pub type Post<Wr> = unsafe extern "C" fn(*mut Qp, *mut Wr, *mut *mut Wr) -> c_int;
pub type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut Wc) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut Cq, c_int) -> c_int;
pub type QueryDeviceEx =
    unsafe extern "C" fn(*mut Context, *const c_void, *mut DeviceAttrEx, usize) -> c_int;
pub type CreateFlow = unsafe extern "C" fn(*mut Qp, *mut FlowAttr) -> *mut Flow;
pub type CreateCqEx = unsafe extern "C" fn(*mut Context, *mut CqInitAttrEx) -> *mut CqEx;
pub type CreateQpEx = unsafe extern "C" fn(*mut Context, *mut QpInitAttrEx) -> *mut Qp;
pub type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

#[repr(C)]
pub struct ContextOps {
    _before_poll_cq: [usize; 11],
    pub poll_cq: Option<PollCq>,
    pub req_notify_cq: Option<ReqNotifyCq>,
    _before_post_send: [usize; 12],
    pub post_send: Option<Post<SendWr>>,
    pub post_recv: Option<Post<RecvWr>>,
    _rest: [usize; 5],
}

#[repr(C)]
pub struct Context {
    _device: *mut Device,
    pub ops: ContextOps,
    pub cmd_fd: c_int,
    pub async_fd: c_int,
    _num_comp_vectors: c_int,
    _mutex: libc::pthread_mutex_t,
    /// All ones if the context is the end of a `verbs_context`.
    pub abi_compat: usize,
}

/// The last members of a `verbs_context`, which grows at its front. They precede the [`Context`].
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Extensions {
    pub create_cq_ex: Option<CreateCqEx>,
    _priv: usize,
    pub query_device_ex: Option<QueryDeviceEx>,
    pub ibv_destroy_flow: Option<Destroy<Flow>>,
    _before_create_flow: usize,
    pub ibv_create_flow: Option<CreateFlow>,
    _before_create_qp_ex: [usize; 2],
    pub create_qp_ex: Option<CreateQpEx>,
    _before_sz: [usize; 5],
    pub sz: usize,
}

#[repr(C)]
pub struct DeviceAttr {
    _identity: [u64; 12],
    _before_max_qp_wr: [u32; 4],
    pub max_qp_wr: u32,
    pub device_cap_flags: u32,
    _limits: [u8; 107],
    pub phys_port_cnt: u8,
}

/// The leading members, and room for the rest.
#[repr(C)]
pub struct DeviceAttrEx {
    pub orig_attr: DeviceAttr,
    _before_tso_caps: [u64; 7],
    pub tso_caps: TsoCaps,
    /// Older mlx5 providers fill in later members whatever size they are told.
    pub unread: [u64; 64],
}

#[repr(C)]
pub struct TsoCaps {
    pub max_tso: u32,
    pub supported_qpts: u32,
}

#[repr(C)]
pub struct PortAttr {
    _state_and_mtus: [u32; 3],
    pub gid_tbl_len: u32,
    _before_link_layer: [u8; 30],
    pub link_layer: u8,
    _rest: [u8; 17],
}

#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct GidEntry {
    pub gid: [u8; 16],
    pub gid_index: u32,
    pub port_num: u32,
    _gid_type: u32,
    pub ndev_ifindex: u32,
}

#[repr(C)]
pub struct AsyncEvent {
    _element: usize,
    pub event_type: u32,
}

#[repr(C)]
pub struct Mr {
    _before_handle: [usize; 4],
    _handle: u32,
    pub lkey: u32,
}
