//! The two steps of a take-over that need capabilities, and so may run in the keeper.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use libc::{SOL_TCP, TCP_REPAIR};
use rustix::io::{Errno, Result};
use rustix::net;
use serde::{Deserialize, Serialize};
use warmwire_stack::State;

use crate::forward::raw::scoped;
use crate::handoff::repair;
use crate::sockopt;

/// A socket's local address and port, and the scope that serde would leave out of them.
pub type Name = (SocketAddr, u32);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Mode {
    Enter,
    Leave { name: Name, reuses_address: bool },
}

pub fn name(socket: BorrowedFd<'_>) -> Result<Name> {
    Ok(match SocketAddr::try_from(net::getsockname(socket)?)? {
        SocketAddr::V6(name) => (name.into(), name.scope_id()),
        name => (name, 0),
    })
}

impl Mode {
    /// Fails with `EPERM` or `EACCES`, and changes nothing, for want of a capability.
    pub fn apply(self, socket: BorrowedFd<'_>) -> Result<()> {
        let bind = |(address, scope): Name| match net::bind(socket, &scoped(address, scope)) {
            // It has its port. The kernel checks the right to a low one first.
            Err(Errno::INVAL) => Ok(()),
            outcome => outcome,
        };
        let switch = |mode: repair::Mode| sockopt::set(socket, SOL_TCP, TCP_REPAIR, &(mode as i32));
        match self {
            // Whoever could not bind the port again could never hand the connection back.
            Mode::Enter => bind(name(socket)?).and_then(|()| switch(repair::Mode::On)),
            Mode::Leave {
                name,
                reuses_address,
            } => {
                // Disconnecting frees a port that the kernel chose, or that came from a listener.
                if bind(name) == Err(Errno::ACCESS) {
                    return Err(Errno::ACCESS);
                }
                // If the connection stays, it has missed segments. The peer answers a probe with its state.
                switch(
                    match sockopt::tcp_state(socket) == Ok(State::Closed as u8) {
                        true => repair::Mode::Off,
                        false => repair::Mode::OffAndProbe,
                    },
                )?;
                net::sockopt::set_socket_reuseaddr(socket, reuses_address)
            }
        }
    }
}
