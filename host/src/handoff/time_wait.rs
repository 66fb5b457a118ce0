//! The kernel's `TIME_WAIT` on a flow that a newer connection has.

use std::os::fd::AsFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use warmwire_stack::Flow;

use super::Placement;
use super::repair::Repair;
use crate::diag::Diag;

/// Ends one that the kernel will not replace by itself, as it had no timestamps. A port pool may
/// have reserved its port. False if there was none.
pub(super) fn end(flow: &Flow, placement: &Placement) -> bool {
    (Diag::open().and_then(|mut diag| diag.end_time_wait(flow, placement.interface))).is_ok()
}

/// Ends one if the kernel would for a bound socket's `connect`, and sends nothing. False if it would
/// refuse that, or without `CAP_NET_ADMIN`.
pub fn replace_time_wait(flow: &Flow, placement: &Placement) -> bool {
    let family = if flow.local.is_ipv6() {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    };
    let Ok(socket) = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
    else {
        return false;
    };
    Repair::begin(socket.as_fd(), flow, placement.interface)
        .is_ok_and(|repair| repair.bind().and_then(|()| repair.connect()).is_ok())
}
