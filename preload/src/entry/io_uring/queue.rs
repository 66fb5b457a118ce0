//! A submission queue, and the descriptors that its requests name, as `linux/io_uring.h` has them.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

use crate::entry::{memory, message};

const SETUP_SQE128: u32 = 1 << 10;
const SETUP_NO_SQARRAY: u32 = 1 << 16;

/// Addresses in the program's own mappings. The methods are unsafe because those must still exist.
#[derive(Clone, Copy)]
pub struct Queue {
    pub head: usize,
    pub tail: usize,
    /// The slot of each request, in the order of submission.
    pub array: usize,
    pub requests: usize,
    /// A power of two.
    pub entries: u32,
    /// Those of `io_uring_setup`.
    pub flags: u32,
}

/// The start of `struct io_uring_sqe`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Request {
    opcode: u8,
    flags: u8,
    _priority: u16,
    fd: c_int,
    offset: u64,
    address: usize,
    len: u32,
    operation_flags: u32,
    _user_data: u64,
    _buffer_and_personality: u32,
    splice_fd_in: c_int,
}

impl Queue {
    pub fn request_size(flags: u32) -> usize {
        if flags & SETUP_SQE128 != 0 { 128 } else { 64 }
    }

    pub fn has_array(flags: u32) -> bool {
        flags & SETUP_NO_SQARRAY == 0
    }

    /// The slots that lie between the kernel's head and the program's tail.
    pub unsafe fn published(&self) -> impl Iterator<Item = u32> {
        // SAFETY: see the type. These are aligned words, which others change atomically.
        let load = |at: usize| unsafe { AtomicU32::from_ptr(at as *mut u32) }.load(Acquire);
        let positions = self.between(load(self.head), load(self.tail));
        positions.map(move |at| match Self::has_array(self.flags) {
            true => load(self.array + 4 * at as usize),
            false => at,
        })
    }

    /// The places in the queue from one count up to another.
    pub fn between(&self, from: u32, to: u32) -> impl Iterator<Item = u32> {
        let steps = 0..to.wrapping_sub(from).min(self.entries);
        steps.map(move |step| from.wrapping_add(step) & (self.entries - 1))
    }

    pub unsafe fn request(&self, slot: u32) -> Request {
        let offset = (slot & (self.entries - 1)) as usize * Self::request_size(self.flags);
        // SAFETY: see the type. The slot is inside the mapping.
        unsafe { ((self.requests + offset) as *const Request).read_volatile() }
    }
}

impl Request {
    /// False only if we know that it uses no descriptor that passes `test`.
    pub unsafe fn may_name(&self, test: impl Fn(c_int) -> bool) -> bool {
        const FIXED_FILE: u8 = 1;
        const SPLICE_FROM_FIXED_FILE: u32 = 1 << 31;
        const SENDMSG: u8 = 9;
        const FILES_UPDATE: u8 = 20;
        const EPOLL_CTL: u8 = 29;
        const SPLICE: u8 = 30;
        const TEE: u8 = 33;
        const SENDMSG_ZC: u8 = 48;
        /// `IORING_OP_PIPE`.
        const LAST_KNOWN: u8 = 62;
        /// `fd` is unused, or is a count, a process or flags: no-op, the timeouts and removals,
        /// `madvise`, provided buffers, `socket`, `waitid` and the futexes.
        const WITHOUT_FILE: [u8; 13] = [0, 7, 11, 12, 15, 25, 31, 32, 45, 50, 51, 52, 53];
        let names_another = match self.opcode {
            opcode if WITHOUT_FILE.contains(&opcode) => return false,
            opcode if opcode > LAST_KNOWN => return true,
            EPOLL_CTL => test(self.offset as c_int),
            SPLICE | TEE => {
                self.operation_flags & SPLICE_FROM_FIXED_FILE == 0 && test(self.splice_fd_in)
            }
            FILES_UPDATE => {
                // SAFETY: the request's pointers are as the kernel requires.
                let files = unsafe { memory::array(self.address as *const _, self.len as usize) };
                return files.unwrap_or_default().iter().any(|&fd| test(fd));
            }
            SENDMSG | SENDMSG_ZC => {
                let is_passed = Cell::new(false);
                let visit = |fd| is_passed.set(is_passed.get() || test(fd));
                // SAFETY: as above.
                unsafe { message::each_right(self.address as *const _, visit) };
                is_passed.get()
            }
            _ => false,
        };
        names_another || (self.flags & FIXED_FILE == 0 && test(self.fd))
    }
}
