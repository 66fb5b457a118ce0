//! `poll` over offloaded sockets and the kernel's descriptors together.
//!
//! Like the kernel's, it holds nothing while it sleeps, and looks its numbers up on every pass.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::pollfd;
use smallvec::SmallVec;

use super::transfer::shortcut;
use super::{hold, own_process};
use crate::descriptors::{ENTRIES, Entry};
use crate::engine::{Open, Process};
use crate::readiness::{Condition, KernelFds, READABLE, SourceSet, multiplex};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::shared_futex::SharedFutex;
use crate::sys::signals::WaitMask;
use crate::sys::{kernel, thread};
use crate::transport::{Polled, TAKE_OVERS};

/// Reported whether the program asks for them or not.
const ALWAYS: i16 = libc::POLLERR | libc::POLLHUP;
const WRITABLE: i16 = libc::POLLOUT | libc::POLLWRNORM;

/// Counts the ready descriptors.
pub fn poll(fds: &mut [pollfd], timeout: Option<Duration>, mask: &mut WaitMask) -> Outcome<usize> {
    let process = own_process().ok_or(Stop::Kernel)?;
    let mut any_ready = AnyReady {
        process,
        fds,
        sources: SourceSet::default(),
        has_sets: false,
        expects_kernel: false,
        kernel: KernelFds::new(),
        origins: SmallVec::new(),
    };
    Ok(multiplex(&process.sources, &mut any_ready, timeout, mask)?.unwrap_or(0))
}

/// Leaves the call to the kernel if that knows the whole answer.
pub fn require_ours(fds: impl Iterator<Item = RawFd>) -> Outcome<()> {
    let is_ours = |fd| {
        (own_process().is_some() && shortcut(fd).is_some())
            || hold(fd).is_ok_and(|(process, open)| match open {
                Open::Socket(socket) => !socket.is_unconnected(),
                Open::Inherited(_) => true,
                Open::Epoll(epoll) => {
                    epoll.claim();
                    !epoll.set.expose(&process.sources).is_empty()
                        || epoll.set.has_inner_sets.load(Relaxed)
                }
            })
    };
    let mut claimed = fds.filter(|&fd| ENTRIES.is_claimed(fd));
    claimed.any(is_ours).then_some(()).ok_or(Stop::Kernel)
}

struct AnyReady<'a> {
    process: &'static Process,
    fds: &'a mut [pollfd],
    sources: SourceSet,
    has_sets: bool,
    expects_kernel: bool,
    /// What to ask the kernel, and for which of `fds` each.
    kernel: KernelFds,
    origins: SmallVec<[usize; 8]>,
}

impl AnyReady<'_> {
    fn ask_kernel(&mut self, index: usize, fd: RawFd, events: i16) {
        self.kernel.push(pollfd {
            fd,
            events,
            revents: 0,
        });
        self.origins.push(index);
    }

    /// Gives the events that a descriptor has on the sources, and notes what to ask the kernel.
    #[inline(never)]
    fn examine(&mut self, index: usize) -> u32 {
        let pollfd { fd, events, .. } = self.fds[index];
        let polled = (ENTRIES.is_claimed(fd)).then(|| self.examine_ours(fd, events));
        let Some(polled) = polled.flatten() else {
            if fd >= 0 {
                self.ask_kernel(index, fd, events);
            }
            return 0;
        };
        self.sources |= polled.sources;
        self.expects_kernel |= polled.expects_kernel;
        if polled.asks_kernel {
            self.ask_kernel(index, fd, events);
        }
        if let Some(overflow) = polled.overflow {
            self.ask_kernel(index, overflow, events & READABLE as i16);
        }
        polled.events
    }

    fn examine_ours(&mut self, fd: RawFd, events: i16) -> Option<Polled> {
        let process = self.process;
        let open = process.table.hold(fd)?;
        if let Some(socket) = open.socket(process) {
            if socket.is_listener() && events as u32 & READABLE != 0 {
                // A forked child may be using the listener for the first time.
                process.warm();
            }
            return socket.poll(events as u32).ok();
        }
        if let Open::Epoll(epoll) = open {
            epoll.claim();
            self.has_sets = true;
            self.sources |= epoll.set.expose(&process.sources);
            self.sources |= process.sets.expose_inner(&process.sources);
        }
        None
    }
}

impl Condition for AnyReady<'_> {
    type Found = usize;

    fn check(&mut self, thorough: bool) -> Outcome<Option<usize>> {
        let take_overs = TAKE_OVERS.count();
        self.kernel.clear();
        self.origins.clear();
        self.expects_kernel = false;
        let mut polled = SourceSet::default();
        for index in 0..self.fds.len() {
            let pollfd { fd, events, .. } = self.fds[index];
            let fast = shortcut(fd).and_then(|(it, to)| it.try_poll(fd, to, &mut polled));
            let holding = fast.unwrap_or_else(|| self.examine(index));
            self.fds[index].revents = holding as i16 & (events | ALWAYS);
        }
        self.sources |= polled;
        // A source's event need not wait for the kernel, which was asked a moment ago.
        let asks_kernel = thorough || self.has_sets || self.fds.iter().all(|fd| fd.revents == 0);
        if asks_kernel
            && !self.kernel.is_empty()
            && kernel::poll(&mut self.kernel, Some(Duration::ZERO))? > 0
        {
            if TAKE_OVERS.count() != take_overs {
                return self.check(thorough);
            }
            for (asked, &index) in self.kernel.iter().zip(&self.origins) {
                match ENTRIES.get(asked.fd) {
                    // It has become a connection meanwhile, and its placeholder reports a hang-up.
                    Entry::Connected(_) if !ENTRIES.is_datagram(asked.fd) => {
                        thread::current().wake()
                    }
                    _ => self.fds[index].revents |= asked.revents,
                }
            }
        }
        let ready = self.fds.iter().filter(|fd| fd.revents != 0).count();
        Ok((ready > 0).then_some(ready))
    }

    fn sources(&self) -> SourceSet {
        self.sources
    }

    fn kernel_fds(&self, fds: &mut KernelFds) {
        fds.extend_from_slice(&self.kernel);
    }

    fn has_kernel_part(&self) -> bool {
        !self.kernel.is_empty()
    }

    fn expects_kernel(&self) -> bool {
        self.expects_kernel
    }

    fn futex(&self) -> Option<SharedFutex> {
        match *self.fds {
            [pollfd { fd, events, .. }] if events & WRITABLE == 0 && self.kernel.is_empty() => {
                self.process.table.hold(fd)?.own_socket()?.arm_futex()
            }
            _ => None,
        }
    }

    fn use_idle_time(&self, is_spinning: bool) {
        self.process.use_idle_time(is_spinning);
    }
}
