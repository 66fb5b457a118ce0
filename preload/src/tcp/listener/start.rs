//! Decides whether a new listener can be offloaded, and finds its group.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use warmwire_stack::ListenAddress;

use super::{Group, Listener, Registry};
use crate::descriptors::Reason;
use crate::lane::Host;
use crate::readiness::SourceSet;
use crate::sys::kernel;
use crate::sys::sync::{Arc, MutexGuard};
use crate::tcp::attributes::Attributes;
use crate::tcp::socket::is_on;
use crate::tcp::{Tcp, rule_file};

/// A listener that has a group, with the registry locked.
pub struct Prepared<'a> {
    tcp: &'a Tcp,
    host: &'static Host,
    registry: MutexGuard<'a, Registry>,
    group: Arc<Group>,
}

pub(super) fn limit_backlog(host: &Host, backlog: c_int) -> usize {
    (backlog as u32).min(host.defaults.somaxconn) as usize
}

/// The socket's placeholder listens already.
pub fn prepare<'a>(tcp: &'a Tcp, socket: &Attributes) -> Result<Prepared<'a>, Reason> {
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
    let mut groups = registry.groups().into_iter();
    let group = match groups.find(|group| group.overlaps(&address, device)) {
        Some(group) if (group.address, group.device) == (address, device) => group,
        // Only the kernel knows which of the two a client belongs to.
        Some(group) => {
            group.withdraw(tcp, &mut registry, Reason::Overlap);
            return Err(Reason::Overlap);
        }
        None => {
            registry.next_group += 1;
            let reuses_port = is_on(file, libc::SOL_SOCKET, libc::SO_REUSEPORT);
            let group = Group::new(registry.next_group, address, device, reuses_port);
            Arc::new(group.map_err(|error| {
                tracing::info!("cannot share the listener on {bound}: {error}");
                Reason::Limit
            })?)
        }
    };
    Ok(Prepared {
        tcp,
        host,
        registry,
        group,
    })
}

impl Prepared<'_> {
    /// Adds the listener, tells `note_key` its key, and steers its clients.
    pub fn start(mut self, attributes: Attributes, backlog: c_int, note_key: impl FnOnce(usize)) {
        let (group, watches) = (self.group, attributes.watches.clone());
        note_key(self.registry.listeners.insert(Listener {
            attributes,
            group: Arc::clone(&group),
            backlog: limit_backlog(self.host, backlog),
            lanes: SourceSet::default(),
        }));
        for watch in watches.iter() {
            group.is_used.store(true, Relaxed);
            self.registry.mirror_overflow(&group, &watch.set);
        }
        group.join(self.tcp, &mut self.registry);
        if group.obstacle().is_none() {
            tracing::info!("offloading the listener on port {}", group.address.port);
        }
    }
}
