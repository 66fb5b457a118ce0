//! The card's one port: a packet socket on its interface, and the means to hide frames from the
//! kernel. Both are the software device's.

use rustix::io::Result;
use softverbs::kernel::{Descriptor, PacketRing, netlink};
use softverbs::steering::{Cover, Theft};

/// The frames that can wait for the model to be scheduled.
const BACKLOG: usize = 8192;

pub struct Port {
    pub ring: PacketRing,
    pub theft: Theft,
}

impl Port {
    /// The calling thread must be in the interface's network namespace.
    pub fn open(interface: u32) -> Result<Self> {
        let socket = Descriptor::from(netlink::open(Some(rustix::net::netlink::NETFILTER))?);
        let address = netlink::bind(&socket, 0)?;
        Ok(Self {
            ring: PacketRing::open(interface, BACKLOG, &Cover::default().program())?,
            theft: Theft::new(socket.into(), address, interface),
        })
    }
}
