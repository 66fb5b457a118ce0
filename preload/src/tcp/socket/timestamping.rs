//! The timestamp options, where a connection's placeholder cannot stand in for it.
//!
//! Linux refuses `OPT_ID` on a socket that is not connected, so the placeholder has the other flags only.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, RawFd};

use libc::{SO_TIMESTAMPING, SOF_TIMESTAMPING_OPT_ID, SOF_TIMESTAMPING_OPT_ID_TCP, SOL_SOCKET};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use smallvec::SmallVec;
use warmwire_stack::State as Phase;

use super::{Connected, Stage};
use crate::sys::kernel;
use crate::tcp::{Tcp, options};
use crate::transport::{SetOption, Timestamps};

/// Sets `SO_TIMESTAMPING` for a connection. `ENOTCONN` says that only a connected socket can tell.
pub(super) fn apply(
    connected: &mut Connected,
    request: &SetOption,
    placeholder: RawFd,
) -> Result<SmallVec<[u8; 16]>> {
    match (request.apply)(placeholder) {
        Err(Errno::INVAL) => {}
        outcome => return outcome,
    }
    // A UDP socket takes the same values, in any state.
    let flags = SocketFlags::CLOEXEC;
    let scratch = socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None);
    let value = match (request.apply)(scratch.or(Err(Errno::NOTCONN))?.as_raw_fd()) {
        Err(error) if error != Errno::INVAL => return Err(Errno::NOTCONN),
        outcome => outcome?,
    };
    let had_ids = (connected.attributes().options().timestamps).has(SOF_TIMESTAMPING_OPT_ID);
    if !had_ids && connected.locked.stack.state(connected.id) == Phase::Closed {
        return Err(Errno::INVAL);
    }
    let ids = SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_ID_TCP;
    let others = options::integer(&value, 0) as u32 & !ids;
    kernel::set_option(placeholder, SOL_SOCKET, request.name, &others.to_ne_bytes())?;
    Ok(value)
}

/// The `so_timestamping` that `getsockopt` gives, unless the placeholder's is right.
pub(super) fn read(wanted: Timestamps, name: c_int) -> Option<SmallVec<[u8; 16]>> {
    let is_shown = name == SO_TIMESTAMPING || name == wanted.timestamping_name();
    let words = [wanted.flags(), 0].map(u32::to_ne_bytes);
    (is_shown && wanted.has(SOF_TIMESTAMPING_OPT_ID)).then(|| words.as_flattened().into())
}

/// Whether the socket would miss a hardware stamp that the kernel can give.
pub(super) fn would_miss_stamps(tcp: &Tcp, stage: &mut Stage, placeholder: RawFd) -> bool {
    let flags = stage.attributes().options().timestamps.flags();
    let socket = kernel::borrow(placeholder);
    match stage {
        Stage::Connected(connected) => connected.locked.lane.withholds_stamps(flags, socket),
        _ => tcp.lanes().any(|lane| lane.withholds_stamps(flags, socket)),
    }
}

/// For a socket that may yet get a connection on any lane, whose data can come before `accept`.
pub(super) fn start_on_all_lanes(tcp: &Tcp, wanted: Timestamps) {
    for lane in tcp.lanes().filter(|_| wanted.is_on()) {
        (lane.lock_only().port()).start_stamping(wanted.wants_hardware());
    }
}
