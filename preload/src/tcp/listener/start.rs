//! Decides whether a listener, new or from another process, can be offloaded, and finds its group.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::sockopt;
use warmwire_stack::ListenAddress;

use super::rendezvous::{self, Name};
use super::share::Share;
use super::{Group, Listener, Registry};
use crate::descriptors::Reason;
use crate::readiness::SourceSet;
use crate::sys::kernel;
use crate::sys::settings::settings;
use crate::sys::sync::{Arc, MutexGuard};
use crate::tcp::attributes::Attributes;
use crate::tcp::read_back;
use crate::tcp::socket::is_on;
use crate::tcp::{Tcp, rule_file};
use crate::transport::Arrival;

// The values of `tcpi_state`.
const TCP_CLOSE: u8 = 7;
const TCP_LISTEN: u8 = 10;

/// A listener that has a group, with the registry locked.
pub struct Prepared<'a> {
    tcp: &'a Tcp,
    registry: MutexGuard<'a, Registry>,
    group: Arc<Group>,
}

/// A TCP socket's state, and its backlog if that is a listener's.
fn state(fd: RawFd) -> Option<(u8, usize)> {
    /// Where `struct tcp_info` has a listener's backlog.
    const SACKED: usize = 28;
    let mut info = [0; SACKED + 4];
    kernel::get_option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, &mut info).ok()?;
    Some((info[0], u32::from_ne_bytes(*info.last_chunk()?) as usize))
}

/// `None` unless it listens. Any of its holders can change either.
pub(super) fn backlog(listener: &Attributes) -> Option<usize> {
    match listener.file.with_fd(|fd| Ok(state(fd))) {
        Ok(Some((TCP_LISTEN, backlog))) => Some(backlog),
        _ => None,
    }
}

/// Whether `fd` is a TCP socket that listens, or that is bound as a server binds one.
pub fn is_for_serving(fd: RawFd) -> bool {
    let socket = kernel::borrow(fd);
    let is_on = |name| kernel::get_int_option(fd, libc::SOL_SOCKET, name) == Ok(1);
    let has_port = || {
        (rustix::net::getsockname(socket).and_then(SocketAddr::try_from))
            .is_ok_and(|address| address.port() != 0)
    };
    let is_ready = match state(fd) {
        Some((TCP_LISTEN, _)) => true,
        Some((TCP_CLOSE, _)) => {
            (is_on(libc::SO_REUSEADDR) || is_on(libc::SO_REUSEPORT)) && has_port()
        }
        _ => false,
    };
    // Multipath TCP answers the same questions.
    is_ready && sockopt::socket_protocol(socket) == Ok(Some(rustix::net::ipproto::TCP))
}

/// For a socket that this process made. Its placeholder is bound already.
pub fn prepare<'a>(tcp: &'a Tcp, socket: &Attributes) -> Result<Prepared<'a>, Reason> {
    find_group(tcp, socket, |name| match name {
        Name::Address(..) => Share::find(name),
        Name::Socket(_) => Share::new(name, rendezvous::open(name).ok()),
    })
}

/// Adds a listener that came from another process, and gives its key. This process takes a share of
/// the clients once the program accepts or waits.
pub fn adopt(tcp: &Tcp, mut attributes: Attributes, arrival: Arrival) -> Result<usize, Reason> {
    let host = tcp.open_host().ok_or(Reason::NoOffload)?;
    let options = read_back::options(host, attributes.file.fd_to_poll(), &mut attributes)?;
    if settings().tcp_nodelay {
        attributes.switch_nagle_off();
    }
    // Without the others' share, the delivery stands, and so they too leave clients to the kernel.
    let find = |name: &Name| Share::find(name).or_else(|_| Share::new(name, None));
    let mut prepared = find_group(tcp, &attributes, find)?;
    let (key, group) = (prepared.insert(attributes), &prepared.group);
    if let Err(reason) = options {
        group.withdraw(tcp, &mut prepared.registry, reason);
    }
    if !group.share.claim(arrival) {
        group.share.withdraw(Reason::UnknownHolder);
    }
    group.reconcile(tcp, &mut prepared.registry);
    tracing::info!("adopted the listener on port {}", group.address.port);
    Ok(key)
}

fn find_group<'a>(
    tcp: &'a Tcp,
    socket: &Attributes,
    find_share: impl FnOnce(&Name) -> std::io::Result<Share>,
) -> Result<Prepared<'a>, Reason> {
    let (host, file) = (tcp.open_host().ok_or(Reason::NoOffload)?, &socket.file);
    let bound =
        file.with_fd(|fd| SocketAddr::try_from(rustix::net::getsockname(kernel::borrow(fd))?));
    let bound = bound.map_err(|_| Reason::Call)?;
    let ip = bound.ip().to_canonical();
    let address = ListenAddress {
        port: bound.port(),
        address: Some(ip).filter(|ip| !ip.is_unspecified()),
        ipv4: ip.is_ipv4()
            || (ip.is_unspecified() && !is_on(file, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY)),
        ipv6: ip.is_ipv6(),
    };
    let device = socket.options().device.or(match bound {
        SocketAddr::V6(bound) if bound.scope_id() != 0 => Some(bound.scope_id()),
        _ => None,
    });
    if ip.is_loopback() {
        return Err(Reason::Local);
    }
    if !host.privileges.net_admin && tcp.lanes().all(|lane| !lane.capabilities.steals) {
        return Err(Reason::NoNetAdmin);
    }
    host.refresh_network();
    rule_file::check_server(host, bound, &address)?;
    let mut registry = tcp.listeners.lock();
    let is_same = |group: &Arc<Group>| (group.address, group.device) == (address, device);
    let group = match registry.groups().into_iter().find(is_same) {
        Some(group) => group,
        None => {
            let name = match is_on(file, libc::SOL_SOCKET, libc::SO_REUSEPORT) {
                true => Name::Address(address, device),
                false => Name::Socket(kernel::identity(file.fd_to_poll()).ok_or(Reason::Call)?.1),
            };
            let share = find_share(&name).map_err(|error| {
                tracing::info!("cannot share the listener on {bound}: {error}");
                Reason::Limit
            })?;
            registry.next_group += 1;
            Arc::new(Group::new(registry.next_group, address, device, share))
        }
    };
    Ok(Prepared {
        tcp,
        registry,
        group,
    })
}

impl Prepared<'_> {
    fn insert(&mut self, attributes: Attributes) -> usize {
        let key = self.registry.listeners.insert(Listener {
            backlog: backlog(&attributes),
            attributes,
            group: Arc::clone(&self.group),
            lanes: SourceSet::default(),
        });
        if self.group.share.reuses_port() {
            self.group.note_listeners(&self.registry);
            // A sibling may have seen it in the kernel already, and taken it for an outsider's.
            self.group.share.signal_change();
        }
        self.group.reconcile_rivals(self.tcp, &mut self.registry);
        key
    }

    /// Adds the listener, tells `note_key` its key, and steers its clients.
    pub fn start(mut self, attributes: Attributes, note_key: impl FnOnce(usize)) {
        let watches = attributes.watches.clone();
        let key = self.insert(attributes);
        note_key(key);
        let group = self.group;
        for watch in watches.iter() {
            group.is_used.store(true, Relaxed);
            if watch.is_one_shot() {
                let mut one_shots = watch.set.lock_one_shots();
                let file = &self.registry.listeners[key].attributes.file;
                one_shots.expect();
                one_shots.arm(watch, file, group.share.overflow());
            }
            self.registry.mirror_overflow(&group, &watch.set);
        }
        if self.registry.listeners[key].backlog.is_none() {
            return group.reconcile(self.tcp, &mut self.registry);
        }
        group.join(self.tcp, &mut self.registry);
        if group.obstacle().is_none() {
            tracing::info!("offloading the listener on port {}", group.address.port);
        }
    }
}
