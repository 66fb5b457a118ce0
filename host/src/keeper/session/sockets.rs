//! The sockets that the keeper makes or closes for the process.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;

use super::Session;
use crate::keeper::protocol::Request;

impl Session {
    /// A new `AF_PACKET` socket, with no protocol and not bound, and with a ring's buffer sizes.
    pub fn packet_socket(&self) -> io::Result<OwnedFd> {
        self.ask_for_socket(&Request::PacketSocket)
    }

    /// The same, which the keeper goes on to [prepare](warmwire_ring::Inbox::prepare).
    pub fn large_ring(&self) -> io::Result<OwnedFd> {
        self.ask_for_socket(&Request::LargeRing)
    }

    fn ask_for_socket(&self, request: &Request) -> io::Result<OwnedFd> {
        let ((), mut sockets) = self.main.call(request, &[])?;
        Ok(sockets.pop().ok_or(Errno::PROTO)?)
    }

    /// Has the keeper hold a copy of a socket until this process has ended. The last close of a
    /// packet or netfilter socket waits out an RCU grace period, which would delay every exit.
    pub fn outlive(&self, socket: BorrowedFd<'_>) {
        let _ = self.main.call::<()>(&Request::Outlive, &[socket]);
    }

    /// Undoes [`outlive`](Self::outlive), for a socket that the process is about to close.
    pub fn let_go(&self, socket: BorrowedFd<'_>) {
        let _ = self.main.call::<()>(&Request::LetGo, &[socket]);
    }

    /// The same, and spares the process the wait if it closes the socket at once.
    pub fn bury(&self, socket: BorrowedFd<'_>) {
        let _ = self.main.call::<()>(&Request::Bury, &[socket]);
    }
}
