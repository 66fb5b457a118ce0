//! Channels, completion queues, queue pairs and work requests.

use std::ffi::{c_int, c_void};

use super::Pd;

pub const QPT_RAW_PACKET: u32 = 8;
pub const QP_INIT_ATTR_PD: u32 = 1;
pub const QP_INIT_ATTR_MAX_TSO_HEADER: u32 = 1 << 3;
pub const QP_STATE: c_int = 1;
pub const QP_PORT: c_int = 1 << 5;
pub const QPS_RESET: u32 = 0;
pub const QPS_INIT: u32 = 1;
pub const QPS_RTR: u32 = 2;
pub const QPS_RTS: u32 = 3;
pub const WR_SEND: u32 = 2;
pub const WR_TSO: u32 = 10;
pub const SEND_SIGNALED: u32 = 1 << 1;
pub const SEND_INLINE: u32 = 1 << 3;
pub const SEND_IP_CSUM: u32 = 1 << 4;
pub const WC_SUCCESS: u32 = 0;
pub const WC_EX_WITH_BYTE_LEN: u64 = 1;
pub const WC_EX_WITH_COMPLETION_TIMESTAMP: u64 = 1 << 7;
pub const WC_IP_CSUM_OK: u32 = 1 << 2;

#[repr(C)]
pub struct Cq([u8; 0]);

/// It starts like `ibv_cq`, and so serves as one. Only what was asked for can be read.
#[repr(C)]
pub struct CqEx {
    _before_status: [u32; 33],
    pub status: u32,
    pub wr_id: u64,
    /// The second argument is an `ibv_poll_cq_attr`, which is one empty mask.
    pub start_poll: unsafe extern "C" fn(*mut CqEx, *mut u32) -> c_int,
    pub next_poll: Read<c_int>,
    pub end_poll: Read<()>,
    _before_read_byte_len: [usize; 2],
    pub read_byte_len: Read<u32>,
    _before_read_wc_flags: [usize; 3],
    pub read_wc_flags: Read<u32>,
    _before_read_completion_ts: [usize; 3],
    pub read_completion_ts: Read<u64>,
}

type Read<T> = unsafe extern "C" fn(*mut CqEx) -> T;

#[repr(C)]
pub struct CqInitAttrEx {
    pub cqe: u32,
    _cq_context: usize,
    pub channel: *mut CompChannel,
    _comp_vector: u32,
    pub wc_flags: u64,
    _rest: [u64; 2],
}

#[repr(C)]
pub struct Qp {
    _before_handle: [usize; 6],
    pub handle: u32,
    pub qp_num: u32,
}

#[repr(C)]
pub struct CompChannel {
    _context: usize,
    pub fd: c_int,
}

#[repr(C)]
pub struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// It starts like `ibv_qp_init_attr`, and so serves for both.
#[repr(C)]
pub struct QpInitAttrEx {
    _qp_context: usize,
    pub send_cq: *mut Cq,
    pub recv_cq: *mut Cq,
    _srq: usize,
    pub cap: QpCap,
    pub qp_type: u32,
    _sq_sig_all: c_int,
    pub comp_mask: u32,
    pub pd: *mut Pd,
    _xrcd: usize,
    _create_flags: u32,
    pub max_tso_header: u16,
    _rest: [u64; 6],
}

#[repr(C, align(8))]
pub struct QpAttr {
    pub qp_state: u32,
    _before_port_num: [u8; 125],
    pub port_num: u8,
    _rest: [u8; 14],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
pub struct Tso {
    pub hdr: *const c_void,
    pub hdr_sz: u16,
    pub mss: u16,
}

#[repr(C)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: *mut SendWr,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    _imm_data: u32,
    _remote: [u64; 5],
    pub tso: Tso,
    _rest: [u64; 4],
}

#[repr(C)]
pub struct RecvWr {
    pub wr_id: u64,
    pub next: *mut RecvWr,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Wc {
    pub wr_id: u64,
    pub status: u32,
    _opcode_and_vendor_err: [u32; 2],
    pub byte_len: u32,
    /// Our own use of `imm_data` and `qp_num`: see [`poll_with_stamps`](crate::verbs::clock::poll_with_stamps).
    pub ticks: u64,
    _src_qp: u32,
    pub wc_flags: u32,
    _rest: [u16; 3],
}
