//! Reserving ports, and proving the right to others.

use std::io;
use std::os::fd::BorrowedFd;

use warmwire_ring::{Interface, PortRange};

use super::Session;
use crate::keeper::protocol::{Hold, Need, PortRequest, Request};

impl Session {
    /// Takes an unpredictable, aligned block of at most `len` ephemeral ports from the kernel, for
    /// both families on one interface. A block has 4,096 ports at most.
    ///
    /// Without [`net_admin`](super::Privileges::net_admin), the kernel ignores segments for them from then on.
    pub fn reserve_ports(&self, interface: &Interface, len: u32) -> io::Result<PortRange> {
        let request = PortRequest::Reserve {
            interface: interface.index,
            len,
        };
        Ok(self.ports.call(&request, &[])?.0)
    }

    /// Like [`reserve_ports`](Self::reserve_ports), for up to `len` ports in up to `most_blocks`
    /// blocks, whose sizes are powers of four. It leaves the lowest quarter of the range to the
    /// kernel, and where it must and can, takes ports that have only sockets in `TIME_WAIT`.
    pub fn reserve_for_pool(
        &self,
        interface: &Interface,
        len: u32,
        most_blocks: usize,
    ) -> io::Result<Vec<PortRange>> {
        let request = PortRequest::ReserveForPool {
            interface: interface.index,
            len,
            most_blocks,
        };
        Ok(self.ports.call(&request, &[])?.0)
    }

    /// Sets a pool's part of the host's quota of reserved ports that no connection uses, which is a
    /// quarter of the kernel's range. Gives what the pool may now have: `wanted` rounded up, or less.
    pub fn set_spare_ports(&self, pool: u8, wanted: u32, need: Need) -> io::Result<u32> {
        let request = PortRequest::SetSpare { pool, wanted, need };
        Ok(self.ports.call(&request, &[])?.0)
    }

    /// Gives a reserved block, or a part of one, back to the kernel. Remove its rules first.
    pub fn free_ports(&self, interface: &Interface, block: PortRange) {
        let interface = interface.index;
        let request = PortRequest::Free { interface, block };
        let _ = self.ports.call::<PortRange>(&request, &[]);
    }

    /// Proves that a socket's address and port are ours. The keeper does not keep the socket open.
    /// A connected socket proves only its own flow.
    pub fn hold(&self, socket: BorrowedFd<'_>) -> io::Result<Hold> {
        Ok(self.main.call(&Request::Hold, &[socket])?.0)
    }

    /// Gives a right up. Rules stay, but the port's connections can no longer be exempted, restored
    /// by the keeper, or ended after a crash.
    pub fn release(&self, hold: Hold) {
        let _ = self.main.call::<()>(&Request::Release(hold), &[]);
    }
}
