//! What `recvmsg` reports beside the bytes.

use std::ffi::c_int;
use std::num::NonZeroU64;
use std::os::fd::RawFd;

use rustix::io::{Result, ioctl_fionread};
use warmwire_ring::Stamps;

use super::{Carried, Connected, TcpSocket};
use crate::sys::{self, kernel};
use crate::transport::{Ancillary, Timestamps};

pub fn gather(socket: &TcpSocket) -> Ancillary {
    let in_kernel = |is_wanted: bool| Ancillary {
        arrival: None,
        unread: is_wanted
            .then(|| socket.file.with_fd(unread_in_kernel).ok().flatten())
            .flatten(),
    };
    let mut connected = match socket.carried() {
        Ok(Carried::OnLane(connected)) => connected,
        // It stays locked meanwhile.
        Ok(Carried::OnKernel(mut candidate)) => {
            return in_kernel(candidate.get().attributes.options().reports_unread);
        }
        Err(_) => return in_kernel(true),
    };
    let options = connected.attributes().options();
    let (timestamps, reports_unread) = (options.timestamps, options.reports_unread);
    let (stack, id) = (&connected.locked.stack, connected.id);
    // The peer's FIN counts as a byte, so that the program reads on until it finds the end.
    let unread = || stack.queued(id).unread as c_int + c_int::from(stack.has_peer_fin(id));
    Ancillary {
        unread: reports_unread.then(unread),
        arrival: arrival(&mut connected, timestamps),
    }
}

fn arrival(connected: &mut Connected, wanted: Timestamps) -> Option<(Timestamps, Stamps)> {
    if !wanted.is_on() {
        return None;
    }
    if let Some(stamps) = connected.connection().stamping.as_ref()?.last_read {
        return Some((wanted, stamps));
    }
    // The bytes came before the lane began to stamp. The stack knows when it took in the newest.
    let (state, port) = connected.locked.parts();
    let age = (port.now).saturating_duration_since(state.stack.last_arrival(connected.id));
    let stamps = Stamps {
        software: NonZeroU64::new(sys::wall_nanos().saturating_sub(age.as_nanos() as u64)),
        hardware: None,
    };
    Some((wanted, stamps))
}

/// For a call that the library has finished on the kernel's socket.
fn unread_in_kernel(fd: RawFd) -> Result<Option<c_int>> {
    if kernel::get_int_option(fd, libc::IPPROTO_TCP, libc::TCP_INQ)? == 0 {
        return Ok(None);
    }
    let has_ended = kernel::is_ready(fd, libc::POLLRDHUP);
    let unread = ioctl_fionread(kernel::borrow(fd))? as c_int;
    Ok(Some(unread + c_int::from(has_ended)))
}
