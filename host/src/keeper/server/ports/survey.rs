//! Which ports the kernel's sockets have, for a host on which blocks are hard to find.
//!
//! A program that makes many short connections leaves TIME_WAIT on every other port. Such a port can
//! be reserved all the same, since `connect` and `bind` would pass it over and nothing more comes to
//! it. That takes a kernel that lists the sockets that are only bound (Linux 6.8).

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};

use rustix::net::{self, AddressFamily};
use warmwire_ring::PortRange;
use warmwire_stack::State;

use super::holder::{Bind, tcp_socket};
use crate::diag::{Diag, Sockets};

const WITNESS: Ipv4Addr = Ipv4Addr::new(127, 119, 119, 1);

pub struct Survey {
    diag: Diag,
    /// How a block that [is vacant](Self::is_vacant) can be bound.
    pub bind: Bind,
    /// For each port, how many sockets are in the way of that.
    counts: Vec<u8>,
}

impl Survey {
    pub fn take(may_force: bool) -> io::Result<Survey> {
        let mut survey = Survey {
            diag: Diag::open()?,
            bind: Bind::Forced,
            counts: Vec::new(),
        };
        if !may_force || !survey.shows_bound_sockets()? {
            survey.bind = Bind::IfFree;
            survey.refresh()?;
        }
        Ok(survey)
    }

    fn shows_bound_sockets(&mut self) -> io::Result<bool> {
        // No other socket has this address, so a port is free on it even if all are in TIME_WAIT.
        let witness = tcp_socket(AddressFamily::INET)?;
        crate::sockopt::set(&witness, libc::SOL_IP, libc::IP_FREEBIND, &1)?;
        net::bind(&witness, &SocketAddrV4::new(WITNESS, 0))?;
        self.refresh()
    }

    /// True if the kernel listed a socket that is only bound.
    pub fn refresh(&mut self) -> io::Result<bool> {
        let sockets = match self.bind {
            Bind::IfFree => Sockets::All,
            Bind::Forced => Sockets::NotInTimeWait,
        };
        self.counts = vec![0; 1 << 16];
        let listed = self.diag.local_ports(sockets)?;
        for &(port, _) in &listed {
            let count = &mut self.counts[usize::from(port)];
            *count = count.saturating_add(1);
        }
        Ok((listed.iter()).any(|&(_, state)| state == State::Closed as u8))
    }

    pub fn is_vacant(&self, block: PortRange) -> bool {
        self.has_on_each_port(block, 0)
    }

    /// Whether nobody else came to a block of ours while it was being bound by force.
    pub fn has_only_our_holders(&self, block: PortRange) -> bool {
        self.has_on_each_port(block, 1)
    }

    fn has_on_each_port(&self, block: PortRange, sockets: u8) -> bool {
        (block.ports()).all(|port| self.counts[usize::from(port)] == sockets)
    }
}
