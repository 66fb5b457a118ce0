//! `bind`, `connect` and `listen`: how a socket leaves the unconnected state.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use warmwire_host::network::RouteQuery;
use warmwire_ring::descriptor;
use warmwire_stack::State as Phase;

use super::{Binding, Fresh, Stage, TcpSocket, Unconnected, transfer};
use crate::descriptors::{Entry, File, Reason};
use crate::readiness::Watch;
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::{cancel, heap, kernel};
use crate::tcp::attributes::Attributes;
use crate::tcp::lane::{Refusal, TcpLane};
use crate::tcp::source_port::{self, SourcePort};
use crate::tcp::{Tcp, listener};
use crate::transport::Blocked;

pub fn bind(socket: &TcpSocket, address: Option<SocketAddr>) -> Outcome<()> {
    let mut fresh = match socket.stage()? {
        Stage::Unconnected(fresh) => fresh,
        Stage::Connected(_) => return Err(Errno::INVAL.into()),
        Stage::Listening(_) => return Err(Stop::Kernel),
        Stage::OnKernel(on_kernel) => return Err(on_kernel.leave(None)),
    };
    let (tcp, it) = (socket.tcp, fresh.get());
    // A failed `connect` has given the port back, so Linux allows another `bind`.
    if std::mem::take(&mut it.attributes.has_bound_address) && it.binding != Binding::Real {
        it.binding = Binding::None;
    }
    it.bind_placeholder();
    let is_ours = |ip: IpAddr| {
        ip.is_unspecified() || tcp.lanes().any(|lane| lane.lock_only().has_address(ip))
    };
    match address.filter(|address| address.is_ipv6() == it.attributes.v6) {
        Some(address)
            if it.binding == Binding::None
                && address.port() == 0
                && scope(address).is_none()
                && !is_link_local(address)
                && is_ours(address.ip()) =>
        {
            it.binding = Binding::Deferred(address);
        }
        Some(address) if it.binding == Binding::None && is_taken(tcp, &socket.file, address) => {
            return Err(Errno::ADDRINUSE.into());
        }
        Some(address) => {
            bind_placeholder(tcp, &socket.file, address)?;
            it.binding = Binding::Real;
            open_source_port(tcp, it, address);
        }
        None => {
            fresh.hand_off(Reason::Call);
            return Err(Stop::Kernel);
        }
    }
    Ok(())
}

/// Gives a socket its port now, since the program is about to look at it.
pub(super) fn look_up_port(tcp: &Tcp, socket: &mut Unconnected) {
    if let Binding::Deferred(address) = socket.binding {
        let file = &socket.attributes.file;
        let bind = |address| file.with_fd(|fd| net::bind(kernel::borrow(fd), &address));
        match port_without_remains(tcp, file, address).map(bind) {
            Some(Ok(())) => socket.binding = Binding::Real,
            _ => socket.bind_placeholder(),
        }
        open_source_port(tcp, socket, address);
    }
}

/// Has the kernel draw ports for `address`, until one has no connection that only a lane knows of.
/// `None` if any will do, or none was found.
fn port_without_remains(tcp: &Tcp, file: &File, address: SocketAddr) -> Option<SocketAddr> {
    const DRAWS: usize = 32;
    if !tcp.lanes().any(|lane| lane.lock_only().has_remains())
        || is_on(file, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT)
    {
        return None;
    }
    let draw = |_| {
        let family = match address {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let make = || net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        let scratch = descriptor::make_past_soft_limit(make).ok()?;
        net::bind(&scratch, &address).ok()?;
        SocketAddr::try_from(net::getsockname(&scratch).ok()?).ok()
    };
    (0..DRAWS).map_while(draw).find(|&drawn| {
        let name = source_port::name_of(file, drawn);
        !(tcp.lanes()).any(|lane| lane.lock_only().has_remains_on(&name, || false))
    })
}

/// The placeholder has just been bound to `address`.
fn open_source_port(tcp: &Tcp, socket: &mut Unconnected, address: SocketAddr) {
    let attributes = &mut socket.attributes;
    attributes.alter_placeholder();
    let open = || SourcePort::open(tcp, attributes, address.port() != 0);
    attributes.source_port = cancel::shielded(open);
    // With `IP_BIND_ADDRESS_NO_PORT` it has no port yet, and the pool can still give one.
    if attributes.source_port.is_none() && address.port() == 0 && !is_link_local(address) {
        socket.binding = Binding::Deferred(address);
    }
}

/// The process's own port pool makes way.
fn bind_placeholder(tcp: &Tcp, file: &File, address: SocketAddr) -> rustix::io::Result<()> {
    let bind = || file.with_fd(|fd| net::bind(kernel::borrow(fd), &address));
    match bind() {
        Err(Errno::ADDRINUSE) => cancel::shielded(|| {
            let has_freed = |lane: &&TcpLane| lane.give_up_port(address.port());
            let lanes: Vec<_> = tcp.lanes().filter(has_freed).collect();
            let outcome = if lanes.is_empty() {
                Err(Errno::ADDRINUSE)
            } else {
                bind()
            };
            lanes.iter().for_each(|lane| lane.grow_port_pool_or_log());
            outcome
        }),
        outcome => outcome,
    }
}

/// Whether connections that the kernel cannot see are in the way: those that have outlived their
/// listener, or the socket that bound their port.
fn is_taken(tcp: &Tcp, file: &File, address: SocketAddr) -> bool {
    let is_shared = || {
        is_on(file, libc::SOL_SOCKET, libc::SO_REUSEADDR)
            || is_on(file, libc::SOL_SOCKET, libc::SO_REUSEPORT)
    };
    let name = source_port::name_of(file, address);
    tcp.lanes().any(|lane| {
        let state = lane.lock_only();
        state.has_remains_on(&name, is_shared)
            || (state.has_connection_without_listener(address) && !is_shared())
    })
}

pub fn is_on(file: &File, level: c_int, name: c_int) -> bool {
    file.with_fd(|fd| kernel::get_int_option(fd, level, name)) != Ok(0)
}

pub fn listen(socket: &TcpSocket, backlog: c_int) -> Outcome<()> {
    let listen = || (socket.file).with_fd(|fd| net::listen(kernel::borrow(fd), backlog));
    let mut fresh = match socket.stage()? {
        Stage::Unconnected(fresh) => fresh,
        Stage::Connected(_) => return Err(Errno::INVAL.into()),
        Stage::OnKernel(on_kernel) => return Err(on_kernel.leave(None)),
        Stage::Listening(listening) => {
            listen()?;
            listening.note_listen();
            return Ok(());
        }
    };
    let it = fresh.get();
    it.bind_placeholder();
    it.binding = Binding::Real;
    it.attributes.alter_placeholder();
    let port = it.attributes.source_port.take();
    let start = || {
        listen()?;
        match listener::prepare(socket.tcp, &fresh.get().attributes) {
            Ok(prepared) => prepared.start(fresh.take(), |key| _ = socket.listener.set(key)),
            Err(reason) => fresh.hand_off(reason),
        }
        Ok(())
    };
    match port {
        Some(port) => port.give_to_listener(socket.tcp, start),
        None => start(),
    }
}

pub fn start(socket: &TcpSocket, peer: Option<SocketAddr>) -> Outcome<bool> {
    match (socket.stage()?, peer) {
        (Stage::Unconnected(mut fresh), _) => {
            let address = peer.ok_or(Reason::Call.into());
            if let Err(refusal) = address.and_then(|peer| send_syn(socket.tcp, &mut fresh, peer)) {
                let reason = match refusal {
                    Refusal::Kernel(reason) => reason,
                    Refusal::Error(error) => {
                        let own = fresh.get().attributes.source_port.iter_mut();
                        own.for_each(|port| port.note_unconnected());
                        return Err(error.into());
                    }
                };
                fresh.connect_by_kernel(socket, peer, reason);
                return Err(Stop::Kernel);
            }
            Ok(true)
        }
        (Stage::Connected(mut connected), Some(_)) => match connected.connection().is_connecting {
            true => Ok(false),
            false => Err(Errno::ISCONN.into()),
        },
        (Stage::Connected(connected), None) => {
            // `AF_UNSPEC` disconnects.
            drop(connected);
            socket.leave(Reason::Call);
            Err(Stop::Kernel)
        }
        // No take-over comes before the first bytes, so it cannot meet the real call.
        (Stage::OnKernel(mut on_kernel), _) => match on_kernel.get().has_moved_bytes {
            false => Err(Stop::Kernel),
            true => Err(on_kernel.leave(None)),
        },
        (Stage::Listening(listening), _) => {
            listening.before_connect();
            Err(Stop::Kernel)
        }
    }
}

fn send_syn(tcp: &Tcp, fresh: &mut Fresh, given: SocketAddr) -> Result<(), Refusal> {
    tcp.open_host().ok_or(Reason::NoOffload)?;
    let Unconnected {
        attributes,
        binding,
    } = fresh.get();
    let remote = SocketAddr::new(given.ip().to_canonical(), given.port());
    let is_v6_only = || is_on(&attributes.file, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY);
    if given.is_ipv6() != attributes.v6
        || remote.port() == 0
        || (attributes.v6 && remote.is_ipv4() && is_v6_only())
    {
        return Err(Reason::Call.into());
    }
    if remote.ip().is_loopback() {
        return Err(Reason::Local.into());
    }
    // Only the kernel knows whether a one-shot watch has fired already, and a watch cannot be taken
    // out of its set once the number that it was added under is closed.
    let must_stay = |watch: &Watch| watch.is_one_shot() || !attributes.file.has_number(watch.fd);
    if attributes.watches.iter().any(must_stay) {
        return Err(Reason::Epoll.into());
    }
    if heap::is_short() {
        return Err(Reason::Memory.into());
    }
    let options = attributes.options().towards(remote);
    let query = route_query(attributes, binding, given)?;
    let (lane, route) = tcp.route(remote, &query)?;
    let (mut locked, id) = match &mut attributes.source_port {
        Some(own) => own.connect(tcp, (lane, &route), remote, &options)?,
        None => {
            let mut locked = lane.lock();
            let (state, port) = locked.parts();
            let id = state.connect(port.now, &route, remote, &options)?;
            (locked, id)
        }
    };
    attributes.has_bound_address =
        matches!(binding, Binding::Deferred(it) if !it.ip().is_unspecified());
    let attributes = fresh.take();
    (attributes.watches).mirror(libc::EPOLL_CTL_DEL, &attributes.file);
    let (state, port) = locked.parts();
    state.add(port, id, attributes, true);
    locked.tidy_ready_lists();
    Ok(())
}

fn route_query(
    attributes: &Attributes,
    binding: &Binding,
    given: SocketAddr,
) -> Result<RouteQuery, Reason> {
    let remote = SocketAddr::new(given.ip().to_canonical(), given.port());
    let own_scope = attributes
        .source_port
        .as_ref()
        .and_then(|it| scope(it.address));
    let scope = scope(given).filter(|_| is_link_local(given));
    Ok(RouteQuery {
        destination: remote.ip(),
        source: match binding {
            Binding::None => None,
            Binding::Deferred(address) => Some(address.ip()),
            Binding::Real => Some(
                attributes
                    .source_port
                    .as_ref()
                    .ok_or(Reason::OwnPort)?
                    .address
                    .ip(),
            ),
        },
        interface: match (attributes.options().device.or(own_scope), scope) {
            (Some(device), Some(scope)) if device != scope => return Err(Reason::NoRoute),
            (device, scope) => device.or(scope),
        },
        tos: attributes.options().towards(remote).traffic_class,
    })
}

/// Policy, or `SO_BINDTODEVICE`, can send even the host's own addresses over a wire.
pub fn would_leave_host(tcp: &Tcp, socket: &Unconnected, given: SocketAddr) -> bool {
    let is_routed = |query| {
        tcp.open_host()
            .is_some_and(|host| host.route(&query).is_ok())
    };
    !given.ip().to_canonical().is_loopback()
        && route_query(&socket.attributes, &socket.binding, given).is_ok_and(is_routed)
}

pub fn finish(socket: &TcpSocket) -> Outcome<Option<Blocked>> {
    let mut unconnected = socket.unconnected.lock();
    if unconnected.is_some() {
        // Another thread's `connect` has reported the failure.
        return Err(Errno::CONNABORTED.into());
    }
    let mut connected = socket.connected()?;
    let (key, id) = (connected.key, connected.id);
    let (state, port) = connected.locked.parts();
    match state.stack.state(id) {
        phase if phase.is_connecting() => {
            let timeout = connected.attributes().options().send_timeout;
            return Ok(Some(transfer::block(&mut connected, timeout)));
        }
        Phase::Closed | Phase::TimeWait => {}
        _ => {
            state.connections[key].is_connecting = false;
            return Ok(None);
        }
    }
    // As in Linux, a socket whose failed connect has been reported can connect again.
    let failure = state.stack.take_failure(id);
    let source = SocketAddr::new(state.stack.flow(id).local.ip(), 0);
    state.stack.abort(port.now, id);
    let mut attributes = state.remove(port, key);
    attributes.apply_pending_options();
    (attributes.source_port.iter_mut()).for_each(|port| port.note_unconnected());
    (attributes.watches).mirror(libc::EPOLL_CTL_ADD, &socket.file);
    socket.file.publish(Entry::Open);
    let bound = (attributes.has_bound_address).then(|| attributes.present(source, 0));
    let unconnected = unconnected.insert(Unconnected::new(attributes));
    unconnected.binding = bound.map_or(unconnected.binding, Binding::Deferred);
    Err(failure.map_or(Errno::CONNABORTED, transfer::errno).into())
}

fn scope(address: SocketAddr) -> Option<u32> {
    match address {
        SocketAddr::V6(address) => Some(address.scope_id()).filter(|&scope| scope != 0),
        SocketAddr::V4(_) => None,
    }
}

fn is_link_local(address: SocketAddr) -> bool {
    matches!(address.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
}
