//! One process's dealings with the keeper.

mod caller;
mod firewall;
mod ports;
mod rules;
mod sockets;

use std::borrow::Cow;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Mutex;

pub(super) use caller::unreachable;
use caller::{Caller, decode, lock};
use rustix::io::Errno;
use warmwire_ring::descriptor::Descriptor;
use warmwire_stack::Snapshot;

use super::Ledger;
use super::line::{self, Patience};
use super::protocol::{Deadline, Privileges, Request, Welcome};
use super::silence::Silencer;
use crate::forward::Forwarder;
use crate::handoff::{self, Placement, RestoreError, Step};
use crate::icmp;
use crate::takeover::Mode;

/// A process's line to the keeper. All that it made ends with it. A forked child must leak it.
///
/// A call fails with [`io::ErrorKind::BrokenPipe`] if the keeper is gone, and with
/// [`io::ErrorKind::TimedOut`] after ten seconds without an answer; from then on all fail at once.
/// A keeper that timed out counts as dead. If it wakes, it ends the session as after a crash.
///
/// The silencing rules outlive a killed keeper, and [`forward`](Self::forward) still works. A
/// process that has the capabilities itself can also still change rules and restore connections.
/// The reserved ports are lost.
pub struct Session {
    main: Caller,
    ports: Caller,
    privileges: Privileges,
    forwarder: Forwarder,
    /// A copy of the keeper's, for carrying on without it.
    silencer: Mutex<Option<Silencer<Descriptor>>>,
}

impl Session {
    pub(super) fn open(main: Descriptor, ports: Descriptor) -> io::Result<Session> {
        let message = line::receive(&main, &mut Patience::default()).map_err(unreachable)?;
        let (welcome, descriptors): (Welcome, _) = decode(message)?;
        let mut descriptors = descriptors.into_iter().map(Descriptor::keep);
        let silencer = match welcome.tables {
            Some(names) => {
                let mut next = || descriptors.next().ok_or(Errno::PROTO)?;
                Some(Silencer::new([next()?, next()?], names))
            }
            None => None,
        };
        Ok(Session {
            main: Caller::new(main),
            ports: Caller::new(ports),
            privileges: welcome.privileges,
            forwarder: Forwarder::new(descriptors.collect::<io::Result<_>>()?)?,
            silencer: Mutex::new(silencer),
        })
    }

    /// What the keeper may do.
    pub fn privileges(&self) -> Privileges {
        self.privileges
    }

    /// Hangs up if the keeper dies or is given up. Poll it for that alone: answers make it readable.
    pub fn descriptor(&self) -> RawFd {
        self.main.socket.as_raw_fd()
    }

    /// [`handoff::restore`], in the keeper if this process lacks the capabilities.
    pub fn restore(
        &self,
        socket: BorrowedFd<'_>,
        snapshot: &Snapshot,
        placement: &Placement,
    ) -> Result<(), RestoreError> {
        self.restore_with_ids(socket, snapshot, placement, None)
    }

    /// The same for a connection whose transmit timestamps may have ids, which then go on as they were.
    pub fn restore_with_ids(
        &self,
        socket: BorrowedFd<'_>,
        snapshot: &Snapshot,
        placement: &Placement,
        ids: Option<handoff::StampIds>,
    ) -> Result<(), RestoreError> {
        let raw = self.forwarder.socket(snapshot.flow.local.is_ipv6());
        match handoff::restore_with(socket, snapshot, placement, raw, ids) {
            Err(
                RestoreError::NotPermitted
                | RestoreError::Kernel {
                    step: Step::Bind,
                    errno: libc::EACCES,
                },
            ) if self.privileges.net_admin => {}
            outcome => return outcome,
        }
        // Once we give up, the connection moves on. The other half is the keeper's time to finish.
        let deadline = Deadline::after(line::PATIENCE / 2);
        let request =
            Request::Restore(Box::new(Cow::Borrowed(snapshot)), *placement, ids, deadline);
        self.main
            .call(&request, &[socket])
            .map_or(Err(RestoreError::NoKeeper), |(outcome, _)| outcome)
    }

    /// Switches a socket's repair mode, in the keeper if this process lacks the capabilities.
    pub(crate) fn switch_repair(&self, socket: BorrowedFd<'_>, mode: Mode) -> Result<(), Errno> {
        match mode.apply(socket) {
            Err(Errno::PERM | Errno::ACCESS) if self.privileges.net_admin => {
                let outcome = self.main.call::<()>(&Request::Repair(mode), &[socket]);
                (outcome.map(drop)).map_err(|it| Errno::from_io_error(&it).unwrap_or(Errno::PERM))
            }
            outcome => outcome,
        }
    }

    /// Says whether the session may end without [`leave`](Self::leave), as in an `exec` that might
    /// yet fail. The keeper then resets no peer.
    pub fn may_vanish(&self, may: bool) {
        let _ = self.main.call::<()>(&Request::MayVanish(may), &[]);
    }

    /// Gives a packet that arrived on `interface` to this host's TCP, without asking the keeper.
    ///
    /// Fails with [`io::ErrorKind::InvalidData`] unless it is valid TCP from another host to this one.
    /// Padding is cut off, and a checksum that was left for the hardware is finished.
    pub fn forward(&self, interface: u32, ip_packet: &[u8]) -> io::Result<()> {
        self.forwarder.forward(interface, ip_packet)
    }

    /// Gives this host an IP packet as it is, routed as if to `via`: one of its own addresses, or an
    /// IPv6 group that it has joined on `interface`. The caller vouches for the packet.
    pub fn inject(&self, interface: u32, via: IpAddr, ip_packet: &[u8]) -> io::Result<()> {
        self.forwarder.inject(interface, via, ip_packet)
    }

    /// Starts listening for ICMP errors about TCP, and about the size of datagrams.
    pub fn icmp(&self) -> io::Result<icmp::Listener> {
        icmp::Listener::new(match icmp::open_sockets() {
            Err(Errno::PERM) => self.main.call::<()>(&Request::IcmpSockets, &[])?.1,
            sockets => sockets?,
        })
    }

    /// A new list of connections whose peers are reset if the session ends without
    /// [`leave`](Self::leave).
    pub fn ledger(&self) -> Ledger {
        Ledger::new(|file| self.main.call::<()>(&Request::Ledger, &[file]).map(drop))
    }

    /// Ends the session in good order. The rules are gone on return, and the ports soon after.
    pub fn leave(&self) {
        let mut silencer = lock(&self.silencer);
        let outcome = self.main.call::<()>(&Request::Leave, &[]);
        if let (Some(mut silencer), Err(_)) = (silencer.take(), outcome) {
            // If we may not, the rules go after the sockets have closed.
            silencer.clear();
        }
    }
}
