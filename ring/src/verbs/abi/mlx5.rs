//! The part of `<infiniband/mlx5dv.h>` that shows a queue pair's send queue, and the card's clock.

use std::ffi::c_int;

use super::{Context, Qp};

pub const MLX5DV_OBJ_QP: u64 = 1;
/// Which of the doorbell record's two counters is the send queue's.
pub const MLX5_SND_DBR: usize = 1;

pub type InitObj = unsafe extern "C" fn(*mut DirectObjects, u64) -> c_int;
pub type GetClockInfo = unsafe extern "C" fn(*mut Context, *mut ClockInfo) -> c_int;

#[repr(C)]
pub struct ClockInfo {
    pub nsec: u64,
    pub last_cycles: u64,
    pub frac: u64,
    pub mult: u32,
    pub shift: u32,
    pub mask: u64,
}

#[repr(C)]
pub struct DirectObjects {
    pub r#in: *mut Qp,
    pub out: *mut DirectQp,
    _others: [usize; 12],
}

#[repr(C)]
pub struct DirectQp {
    pub dbrec: *const u32,
    _sq_buf: usize,
    pub sq_wqe_cnt: u32,
    _rest: [u32; 19],
}
