//! `bind`, `connect` and `listen`: how a socket leaves the unconnected state.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use warmwire_host::network::RouteQuery;
use warmwire_stack::State as Phase;

use super::{Binding, Fresh, Stage, TcpSocket, Unconnected, transfer};
use crate::descriptors::{Entry, File, Reason};
use crate::readiness::Watch;
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::{heap, kernel};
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
            (socket.file).with_fd(|fd| rustix::net::bind(kernel::borrow(fd), &address))?;
            it.binding = Binding::Real;
        }
        None => {
            fresh.hand_off(Reason::Call);
            return Err(Stop::Kernel);
        }
    }
    Ok(())
}

/// Whether connections that outlived their listener, and that the kernel cannot see, are in the way.
fn is_taken(tcp: &Tcp, file: &File, address: SocketAddr) -> bool {
    (tcp.lanes()).any(|lane| lane.lock_only().has_connection_without_listener(address))
        && !is_on(file, libc::SOL_SOCKET, libc::SO_REUSEADDR)
        && !is_on(file, libc::SOL_SOCKET, libc::SO_REUSEPORT)
}

pub fn is_on(file: &File, level: c_int, name: c_int) -> bool {
    file.with_fd(|fd| kernel::get_int_option(fd, level, name)) != Ok(0)
}

pub fn listen(socket: &TcpSocket, backlog: c_int) -> Outcome<()> {
    let listen = || (socket.file).with_fd(|fd| rustix::net::listen(kernel::borrow(fd), backlog));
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
    listen()?;
    match listener::prepare(socket.tcp, &it.attributes) {
        Ok(prepared) => prepared.start(fresh.take(), |key| _ = socket.listener.set(key)),
        Err(reason) => fresh.hand_off(reason),
    }
    Ok(())
}

pub fn start(socket: &TcpSocket, peer: Option<SocketAddr>) -> Outcome<bool> {
    match (socket.stage()?, peer) {
        (Stage::Unconnected(mut fresh), _) => {
            let address = peer.ok_or(Reason::Call);
            if let Err(reason) = address.and_then(|peer| send_syn(socket.tcp, &mut fresh, peer)) {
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

fn send_syn(tcp: &Tcp, fresh: &mut Fresh, given: SocketAddr) -> Result<(), Reason> {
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
        return Err(Reason::Call);
    }
    // Only the kernel knows whether a one-shot watch has fired already, and a watch cannot be taken
    // out of its set once the number that it was added under is closed.
    let must_stay = |watch: &Watch| watch.is_one_shot() || !attributes.file.has_number(watch.fd);
    if attributes.watches.iter().any(must_stay) {
        return Err(Reason::Epoll);
    }
    if heap::is_short() {
        return Err(Reason::Memory);
    }
    let options = attributes.options().towards(remote);
    let scope = scope(given).filter(|_| is_link_local(given));
    let query = RouteQuery {
        destination: remote.ip(),
        source: match binding {
            Binding::None => None,
            Binding::Deferred(address) => Some(address.ip()),
            Binding::Real => return Err(Reason::OwnPort),
        },
        interface: match (attributes.options().device, scope) {
            (Some(device), Some(scope)) if device != scope => return Err(Reason::NoRoute),
            (device, scope) => device.or(scope),
        },
        tos: options.traffic_class,
    };
    let (lane, route) = tcp.route(remote, &query)?;
    let attempt = || {
        let mut locked = lane.lock();
        let (state, port) = locked.parts();
        let id = state.connect(port.now, &route, remote, &options)?;
        Ok((locked, id))
    };
    let (mut locked, id) = attempt().or_else(|reason| {
        // The service thread has not kept up, so do its work.
        let network = || lane.host.network.lock();
        let has_source = || {
            (network().link(route.interface))
                .is_some_and(|link| link.addresses.contains(&route.source))
        };
        match reason {
            Reason::NoPorts => lane.grow_port_pool_or_log(),
            Reason::Interface if has_source() => lane.steer_or_log(),
            _ => return Err(reason),
        }
        attempt()
    })?;
    let attributes = fresh.take();
    (attributes.watches).mirror(libc::EPOLL_CTL_DEL, &attributes.file);
    let (state, port) = locked.parts();
    state.add(port, id, attributes, true);
    locked.tidy_ready_lists();
    Ok(())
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
    state.stack.abort(port.now, id);
    let attributes = state.remove(port, key);
    (attributes.watches).mirror(libc::EPOLL_CTL_ADD, &socket.file);
    socket.file.publish(Entry::Open);
    *unconnected = Some(Unconnected::new(attributes));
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
