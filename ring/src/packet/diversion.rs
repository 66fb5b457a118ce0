//! A ring whose frames someone else picks out for it.
//!
//! The kernel shows every frame of an interface to every socket that is bound there, so each such
//! ring slows all traffic down a little. A diverted ring is bound to an EtherType of its own on
//! loopback, where a firewall rule sends its frames, and sees no others.

use std::ops::RangeInclusive;

use rustix::io::Result;

use super::socket::Socket;
use crate::{RingFailure, Steering, frame, ioctl};

/// The promise to pass a ring's frames to loopback, changed in nothing but their EtherType.
pub struct Diversion {
    /// One of [`TYPES`](Self::TYPES), which no other ring of the network namespace has.
    pub ether_type: u16,
    /// Chooses the frames, and becomes the ring's steering.
    pub steering: Box<dyn Steering>,
}

impl Diversion {
    /// EtherTypes for which Linux has no protocol.
    pub const TYPES: RangeInclusive<u16> = 0xa000..=0xbfff;
    /// The index of the loopback interface, in every network namespace.
    pub const LOOPBACK: u32 = 1;
}

/// The receiving end of a diversion.
pub struct Inlet {
    /// The interface's name. From Linux 6.16 on, a firewall's hook stays with the name.
    name: Vec<u8>,
    ether_type: u16,
}

impl Inlet {
    pub fn open(socket: &Socket, interface: u32, ether_type: u16) -> Result<Inlet> {
        let name = ioctl::name_of(socket.descriptor(), interface)?;
        let inlet = Inlet { name, ether_type };
        inlet.bind(socket).map(|()| inlet)
    }

    pub fn bind(&self, socket: &Socket) -> Result<()> {
        socket.bind_to_type(Diversion::LOOPBACK, self.ether_type)
    }

    /// Fails if frames can no longer come this way.
    pub fn check(&self, socket: &Socket, interface: u32) -> std::result::Result<(), RingFailure> {
        let fault = match ioctl::name_of(socket.descriptor(), interface) {
            Err(_) => return Err(RingFailure::InterfaceGone),
            Ok(name) if name != self.name => "the interface was renamed",
            Ok(_) if !ioctl::is_up(socket.descriptor(), Diversion::LOOPBACK) => {
                "loopback, through which its frames come, is down"
            }
            Ok(_) => return Ok(()),
        };
        Err(RingFailure::Device(fault.into()))
    }
}

/// Gives a diverted frame the EtherType that it had on the wire.
#[inline]
pub fn restore_type(bytes: &mut [u8]) {
    if let Some([.., high, low, version]) =
        bytes.first_chunk_mut::<{ frame::ETHERNET_HEADER + 1 }>()
    {
        let ether_type = if *version >> 4 == 6 {
            frame::IPV6
        } else {
            frame::IPV4
        };
        [*high, *low] = ether_type.to_be_bytes();
    }
}
