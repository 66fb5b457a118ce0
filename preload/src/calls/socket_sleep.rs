//! What a blocked call sleeps on, to hear of the kernel's socket.
//!
//! An unread error queue makes every `poll` of the socket return at once, although the call must go on
//! waiting. It then sleeps on an edge-triggered epoll set of its own.

use std::cell::{Cell, OnceCell};
use std::os::fd::{AsRawFd, RawFd};

use libc::{EPOLL_CTL_ADD, EPOLLET, POLLERR, epoll_event, pollfd};
use rustix::event::epoll;
use warmwire_ring::descriptor;

use crate::descriptors::File;
use crate::sys::kernel::{self, Descriptor};

#[derive(Default)]
pub struct SocketSleep {
    /// Most calls sleep once, and need not look for an error.
    has_slept: Cell<bool>,
    edges: OnceCell<Descriptor>,
}

impl SocketSleep {
    pub fn target(&self, file: &File, events: i16) -> pollfd {
        if self.has_slept.replace(true)
            && self.edges.get().is_none()
            && let Ok(Some(set)) = file.with_fd(|fd| Ok(watch_past_error(fd, events)))
        {
            let _ = self.edges.set(set);
        }
        match self.edges.get() {
            Some(set) => kernel::readable(set.as_raw_fd()),
            None => pollfd {
                events,
                ..kernel::readable(file.fd_to_poll())
            },
        }
    }

    /// To be called before the socket is tried again.
    #[inline]
    pub fn acknowledge(&self) {
        if let Some(set) = self.edges.get() {
            let _ = kernel::epoll_take(set.as_raw_fd(), &mut [epoll_event { events: 0, u64: 0 }]);
        }
    }
}

/// `None` if the socket has no error, or the process no descriptor to spare.
fn watch_past_error(fd: RawFd, events: i16) -> Option<Descriptor> {
    if kernel::ready_events(fd, 0) & POLLERR == 0 {
        return None;
    }
    let set = descriptor::make_past_soft_limit(|| epoll::create(epoll::CreateFlags::CLOEXEC));
    let set = Descriptor::keep(set.ok()?).ok()?;
    let events = events as u32 | EPOLLET as u32;
    kernel::epoll_control(set.as_raw_fd(), EPOLL_CTL_ADD, fd, events, 0).ok()?;
    Some(set)
}
