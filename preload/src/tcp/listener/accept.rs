//! `accept`, from three queues: the lanes', the siblings' overflow and the kernel's.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::{Errno, FdFlags};
use rustix::net::{self, SocketFlags};
use warmwire_host::network::{NoRoute, RouteQuery};

use super::{Group, Listener};
use crate::descriptors::{ENTRIES, File, Reason};
use crate::readiness::{READABLE, SourceSet};
use crate::sys::outcome::Outcome;
use crate::sys::sync::Arc;
use crate::sys::{self, Instant, kernel};
use crate::tcp::Tcp;
use crate::tcp::attributes::Attributes;
use crate::tcp::lane::TcpLane;
use crate::tcp::options::SocketOptions;
use crate::tcp::socket::{TcpSocket, accepted_by_kernel};
use crate::transport::{Accepted, Blocked, NewSocket, Polled, accept_from_kernel};

/// How often the kernel's queues go first, so that a busy lane cannot starve them.
const KERNEL_FIRST: Duration = Duration::from_millis(1);

/// What one call needs to know of a listener, without holding the registry.
pub struct Acceptor {
    group: Arc<Group>,
    file: Arc<File>,
    lanes: SourceSet,
    obstacle: Option<Reason>,
    v6: bool,
    options: Option<Arc<SocketOptions>>,
}

impl Acceptor {
    pub(super) fn new(listener: &Listener) -> Self {
        Self {
            group: Arc::clone(&listener.group),
            file: Arc::clone(&listener.attributes.file),
            lanes: listener.lanes,
            obstacle: listener.group.obstacle(),
            v6: listener.attributes.v6,
            options: listener.attributes.options.clone(),
        }
    }

    pub fn poll(&self, tcp: &Tcp) -> Polled {
        self.group.habits.note_waiting();
        let has_client = tcp.lanes_in(self.lanes).any(|lane| {
            let mut state = lane.lock();
            state.wait_for_client(self.group.key);
            state.acceptable(self.group.key) > 0
        });
        Polled {
            events: if has_client { READABLE } else { 0 },
            sources: self.lanes,
            asks_kernel: true,
            overflow: Some(self.group.share.overflow()),
            expects_kernel: false,
        }
    }

    pub fn accept(
        &self,
        tcp: &'static Tcp,
        flags: SocketFlags,
        thorough: bool,
    ) -> Outcome<Result<Accepted, Blocked>> {
        let (group, now) = (&self.group, sys::now());
        group.accepted_at.store(now.as_nanos(), Relaxed);
        if group.habits.has_become_quick(now) {
            group.share.balance_until(Instant::default());
        }
        let kernel_first = now.as_nanos() >= group.kernel_due.load(Relaxed);
        if kernel_first {
            if let Some(accepted) = self.try_kernel(tcp, flags)? {
                return Ok(Ok(accepted));
            }
            (group.kernel_due).store((now + KERNEL_FIRST).as_nanos(), Relaxed);
        }
        for lane in tcp.lanes_in(self.lanes) {
            if let Some(accepted) = self.try_lane(tcp, lane, flags)? {
                return Ok(Ok(accepted));
            }
        }
        let accepted = match thorough && !kernel_first {
            true => self.try_kernel(tcp, flags)?,
            false => None,
        };
        if accepted.is_none() && !self.file.is_nonblocking() {
            group.habits.note_waiting();
        }
        Ok(accepted.ok_or_else(|| Blocked {
            sources: self.lanes,
            timeout: self.options.as_ref().and_then(|it| it.receive_timeout),
            overflow: Some(group.share.overflow()),
            expects_kernel: false,
        }))
    }

    fn try_lane(
        &self,
        tcp: &'static Tcp,
        lane: &TcpLane,
        flags: SocketFlags,
    ) -> Outcome<Option<Accepted>> {
        let mut locked = lane.lock();
        let ((state, port), group) = (locked.parts(), self.group.key);
        // What waits on a closed lane is on its way to the overflow.
        if state.acceptable(group) == 0 || lane.is_closed() {
            state.wait_for_client(group);
            return Ok(None);
        }
        // The next client's SYN-ACK need not wait for this one's descriptor.
        if !port.batch.is_open() {
            port.flush(state);
        }
        let (file, reuse) = tcp.placeholders.obtain(self.v6, flags)?;
        let id = (state.accept(port, group)).expect("the queue has a connection");
        let remote = state.stack.flow(id).remote;
        if let Some(options) = &self.options {
            // They may have changed while it waited, and must be what reads back.
            (state.stack).set_options(port.now, id, &options.towards(remote));
        }
        let attributes = Attributes {
            has_pending_options: self.options.is_some(),
            options: self.options.clone(),
            ..Attributes::new(Arc::clone(&file), self.v6, reuse)
        };
        let peer = attributes.present(remote, lane.interface.index);
        state.add(port, id, attributes, false);
        drop(locked);
        (self.group.habits).note_accepted(|| file.fd_to_poll(), |old| ENTRIES.is_known(old));
        let socket = NewSocket::Offloaded(TcpSocket::new(tcp, file));
        Ok(Some(Accepted { socket, peer }))
    }

    fn try_kernel(&self, tcp: &'static Tcp, flags: SocketFlags) -> Outcome<Option<Accepted>> {
        let (share, file) = (&self.group.share, &self.file);
        let mut fds = [file.fd_to_poll(), share.overflow()].map(kernel::readable);
        kernel::poll(&mut fds, Some(Duration::ZERO))?;
        let accept = || accept_from_kernel(file, flags);
        let (outcome, reason) = if fds[1].revents != 0 {
            let popped = share.pop();
            (
                popped.and_then(|it| self.adopt(it, flags)),
                Reason::Overflow,
            )
        } else if fds[0].revents == 0 {
            return Ok(None);
        } else if file.is_nonblocking() {
            (accept(), Reason::KernelAccepted)
        } else {
            // Losing the race for this connection would leave us asleep, blind to the lanes.
            let is_ready = || kernel::is_ready(file.fd_to_poll(), libc::POLLIN);
            let outcome = share.accept_alone(|| is_ready().then(accept)).flatten();
            (outcome.unwrap_or(Err(Errno::AGAIN)), Reason::KernelAccepted)
        };
        let (socket, peer) = match outcome {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            outcome => outcome?,
        };
        (self.group.habits).note_accepted(|| socket.as_raw_fd(), |old| ENTRIES.is_known(old));
        let (options, reason) = (self.options.clone(), self.explain(tcp, peer, reason));
        let frames =
            || (tcp.lanes()).map(|lane| lane.lock_for_service().stack.counters().frames_in);
        if reason == Reason::Balanced {
            self.group.habits.note_balanced(sys::now());
        }
        let is_hurried = self.group.habits.expects_busy_client(|| frames().sum());
        let socket = accepted_by_kernel(tcp, (socket, peer), flags, options, (reason, is_hurried));
        Ok(Some(Accepted { socket, peer }))
    }

    /// Why the kernel has a connection that came from its own queue or, as `found` says, the overflow.
    fn explain(&self, tcp: &Tcp, peer: SocketAddr, found: Reason) -> Reason {
        let interface = match peer {
            SocketAddr::V6(peer) => Some(peer.scope_id()).filter(|&scope| scope != 0),
            SocketAddr::V4(_) => None,
        };
        let query = RouteQuery {
            interface,
            ..RouteQuery::to(peer.ip().to_canonical())
        };
        let has_lane = |index| tcp.lanes().any(|lane| lane.interface.index == index);
        match tcp.host().map(|host| host.network.lock().route(&query)) {
            None => Reason::NoOffload,
            Some(Err(NoRoute::Local)) => Reason::Local,
            Some(Ok(route)) if !has_lane(route.interface) => self
                .obstacle
                .filter(|&it| it == Reason::Firewall)
                .unwrap_or(Reason::Interface),
            _ => self.obstacle.unwrap_or(found),
        }
    }

    /// Gives a connection from the overflow the flags that the caller asked for.
    fn adopt(
        &self,
        socket: OwnedFd,
        flags: SocketFlags,
    ) -> rustix::io::Result<(OwnedFd, SocketAddr)> {
        rustix::io::ioctl_fionbio(&socket, flags.contains(SocketFlags::NONBLOCK))?;
        if !flags.contains(SocketFlags::CLOEXEC) {
            rustix::io::fcntl_setfd(&socket, FdFlags::empty())?;
        }
        for (level, name, value) in self.options.iter().flat_map(|options| &options.inherited) {
            if (*level, *name) == (libc::SOL_SOCKET, libc::SO_LINGER) {
                let _ = kernel::set_option(socket.as_raw_fd(), *level, *name, value);
            }
        }
        let nobody = match self.v6 {
            true => (Ipv6Addr::UNSPECIFIED, 0).into(),
            false => (Ipv4Addr::UNSPECIFIED, 0).into(),
        };
        let peer = net::getpeername(&socket).ok().flatten();
        Ok((
            socket,
            peer.and_then(|peer| peer.try_into().ok()).unwrap_or(nobody),
        ))
    }
}
