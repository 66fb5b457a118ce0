//! The exports behind `warmwire.h`. A changed meaning needs a new version in the name.

use std::ffi::c_int;

use libc::{sockaddr, socklen_t};
use rustix::io::Errno;

use super::{fail, memory, startup};
use crate::calls::connection;
use crate::engine;
use crate::sys::call::{aside, call};
use crate::sys::cancel::shielded;

#[unsafe(no_mangle)]
extern "C-unwind" fn warmwire_v1_is_offloaded(fd: c_int) -> c_int {
    (super::is_claimed(fd) && aside(|| connection::is_offloaded(fd)) == Some(true)).into()
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn warmwire_v1_warm_peer(
    address: *const sockaddr,
    len: socklen_t,
) -> c_int {
    let result = call(|| {
        // SAFETY: the caller passes what it would to `connect`.
        let peer = unsafe { memory::address(address, len) }
            .ok()
            .flatten()
            .ok_or(Errno::INVAL)?;
        match startup::is_done() && engine::is_active() {
            true => shielded(|| connection::warm_peer(peer)),
            false => Err(Errno::OPNOTSUPP.into()),
        }
    });
    result.or_else(|| fail(libc::EOPNOTSUPP)).unwrap_or(-1) as c_int
}
