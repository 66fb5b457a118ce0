//! Which frames a ring receives.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{RuleInstaller, SteerError};

/// The rules of one ring. Changing them needs no access to the ring.
pub trait Steering: Send {
    /// Adds all of the rules or none. A rule that is added twice must be removed twice.
    fn add(&mut self, rules: &[Rule]) -> Result<(), SteerError>;

    /// Removes rules, ignoring unknown ones. Frames that already arrived are still delivered.
    fn remove(&mut self, rules: &[Rule]);

    /// Leaves these flows, each a [`Rule::Flow`], out of the ring's [`Rule::Ports`] rules: all or
    /// none. Says whether it did, which only `packet` can. A rule for the flow itself still applies.
    fn exclude(&mut self, _flows: &[Rule]) -> bool {
        false
    }

    /// Undoes [`exclude`](Self::exclude), however often that was called, ignoring unknown flows.
    fn include(&mut self, _flows: &[Rule]) {}

    /// Whether the kernel gets none of the ring's frames until their flow is [excluded](Self::exclude),
    /// although the backend is one that otherwise copies them.
    fn diverts(&self) -> bool {
        false
    }

    /// Names who installs the rules that this process lacks the privilege for, and says whether that
    /// is of use. It is only on `verbs`, and not where a library stands in for the kernel's device.
    fn delegate_to(&mut self, _installer: RuleInstaller) -> bool {
        false
    }

    /// Like [`add`](Self::add), for UDP.
    fn add_datagrams(&mut self, _rules: &[DatagramRule]) -> Result<(), SteerError> {
        Err(SteerError::Invalid("this ring takes no UDP"))
    }

    /// Like [`remove`](Self::remove), for UDP.
    fn remove_datagrams(&mut self, _rules: &[DatagramRule]) {}

    /// Like [`delegate_to`](Self::delegate_to), for UDP.
    fn delegate_datagrams_to(&mut self, _installer: RuleInstaller<DatagramRule>) -> bool {
        false
    }
}

/// A set of UDP frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DatagramRule {
    /// Datagrams to one unicast address and port. As for a [`Rule`], fragments never match, nor do
    /// IPv6 packets with extension headers.
    ///
    /// A `verbs` device cannot tell those from other datagrams if they hold the ports, as a first
    /// fragment does. Its ring delivers them, and the caller must pass them on to the kernel.
    Port {
        /// The destination; never a wildcard.
        local: SocketAddr,
    },
    /// The same, from one sender. Outranks [`DatagramRule::Port`].
    Flow {
        /// The destination.
        local: SocketAddr,
        /// The source.
        remote: SocketAddr,
    },
    /// A copy of every UDP packet to a multicast group, at any port, and of every fragment. The
    /// kernel and other rings still get theirs. The ring may get other multicast too.
    ///
    /// It joins nothing: a socket's membership must bring the group to the interface.
    Group {
        /// The destination.
        group: IpAddr,
    },
}

/// A set of TCP frames. Fragments never match, nor do IPv6 packets with extension headers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Rule {
    /// Frames to some ports of one address.
    Ports {
        /// The destination address; never a wildcard.
        address: IpAddr,
        /// The destination ports.
        local: PortRange,
        /// The source ports.
        remote: PortSlice,
    },
    /// The frames of one connection. Outranks [`Rule::Ports`].
    Flow {
        /// The destination.
        local: SocketAddr,
        /// The source.
        remote: SocketAddr,
    },
}

impl Rule {
    /// Whether it takes the frames that `from` sends `to`.
    pub fn matches(&self, to: SocketAddr, from: SocketAddr) -> bool {
        match *self {
            Rule::Ports {
                address,
                local,
                remote,
            } => address == to.ip() && local.contains(to.port()) && remote.contains(from.port()),
            Rule::Flow { local, remote } => (local, remote) == (to, from),
        }
    }
}

/// A block of ports whose length is a power of two and whose start is a multiple of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortRange {
    /// The lowest port.
    pub first: u16,
    /// The number of ports.
    pub len: u32,
}

impl PortRange {
    /// The block that holds only `port`.
    pub const fn single(port: u16) -> Self {
        Self {
            first: port,
            len: 1,
        }
    }

    /// Whether `port` is in the block.
    pub const fn contains(&self, port: u16) -> bool {
        port >= self.first && ((port - self.first) as u32) < self.len
    }

    /// The bits that all ports of the block share.
    pub const fn mask(&self) -> u16 {
        !(self.len.wrapping_sub(1) as u16)
    }

    /// Every port of the block, in order.
    pub fn ports(&self) -> impl Iterator<Item = u16> + use<> {
        (self.first..=u16::MAX).take(self.len as usize)
    }
}

/// The ports for which `port & mask == value`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortSlice {
    /// The wanted bits.
    pub value: u16,
    /// The bits that count.
    pub mask: u16,
}

impl PortSlice {
    /// Every port.
    pub const ALL: Self = Self { value: 0, mask: 0 };

    /// The slice that holds only `port`.
    pub const fn single(port: u16) -> Self {
        Self {
            value: port,
            mask: u16::MAX,
        }
    }

    /// Whether `port` is in the slice.
    pub const fn contains(&self, port: u16) -> bool {
        port & self.mask == self.value
    }
}
