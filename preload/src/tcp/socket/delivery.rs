//! Listeners that go to, or come from, another process.

use std::os::fd::RawFd;

use rustix::fs::OFlags;
use rustix::net::{AddressFamily, sockopt};

use super::{Binding, Stage, TcpSocket};
use crate::descriptors::{File, Reason, Reuse};
use crate::sys::sync::Arc;
use crate::sys::{cancel, kernel};
use crate::tcp::attributes::Attributes;
use crate::tcp::{Tcp, listener};
use crate::transport::{Arrival, Delivery};

/// See [`Socket::note_delivery`](crate::transport::Socket::note_delivery).
pub fn note(socket: &TcpSocket, delivery: Delivery) -> bool {
    // A master may only bind, and leave `listen` to its workers.
    if let Ok(Stage::Unconnected(mut fresh)) = socket.stage()
        && matches!(fresh.get().binding, Binding::Real)
        && socket.file.with_fd(|fd| Ok(listener::is_for_serving(fd))) == Ok(true)
    {
        let port = fresh.get().attributes.source_port.take();
        let mut start = || {
            if let Ok(prepared) = listener::prepare(socket.tcp, &fresh.get().attributes) {
                fresh.get().attributes.alter_placeholder();
                prepared.start(fresh.take(), |key| _ = socket.listener.set(key));
            }
        };
        match port {
            Some(port) => cancel::shielded(|| port.give_to_listener(socket.tcp, start)),
            None => start(),
        }
    }
    (socket.listening().map(|it| it.deliver(delivery))).is_ok()
}

impl TcpSocket {
    /// For a descriptor that passes [`listener::is_for_serving`]. The caller must install it.
    pub fn adopt(tcp: &'static Tcp, fd: RawFd, arrival: Arrival) -> Result<Arc<Self>, Reason> {
        let borrowed = kernel::borrow(fd);
        let flags = rustix::fs::fcntl_getfl(borrowed).map_err(|_| Reason::Call)?;
        let v6 = sockopt::socket_domain(borrowed) == Ok(AddressFamily::INET6);
        let file = Arc::new(File::new(fd, flags.contains(OFlags::NONBLOCK), 0));
        let socket = Self::new(tcp, Arc::clone(&file));
        let attributes = Attributes::new(file, v6, Reuse::Never);
        let _ = (socket.listener).set(listener::adopt(tcp, attributes, arrival)?);
        Ok(socket)
    }
}
