//! Having another process install a verbs ring's rules.
//!
//! The kernel demands `CAP_NET_RAW` of the thread that creates each rule. A process that has dropped
//! it can still pass its device's command descriptor to one that has not.

use std::io;
use std::os::fd::BorrowedFd;

use serde::{Deserialize, Serialize};

use crate::{DatagramRule, Rule};

/// Has [`DeviceRule::install`] called by a process with `CAP_NET_RAW`, and gives its result.
pub type RuleInstaller<R = Rule> =
    Box<dyn Fn(BorrowedFd<'_>, &DeviceRule<R>) -> io::Result<u32> + Send>;

/// A rule, and the queue pair that is to get its frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceRule<R = Rule> {
    /// The index of the ring's interface.
    pub interface: u32,
    /// The frames that it takes.
    pub rule: R,
    pub(crate) station: Station,
    pub(crate) port: u8,
    /// The kernel's handle for the pair.
    pub(crate) pair: u32,
}

/// The link-layer destination of a ring's frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Station {
    pub mac: [u8; 6],
    /// The VLAN's id. Without one, a rule takes tagged frames as well as untagged ones.
    pub vlan: Option<u16>,
}

impl DeviceRule {
    /// Creates the rule in the verbs context that `device` commands, and gives the kernel's handle
    /// for it. The rule belongs to that context, and ends with it at the latest.
    pub fn install(&self, device: BorrowedFd<'_>) -> io::Result<u32> {
        #[cfg(feature = "verbs")]
        return Ok(crate::verbs::create_flow(device, self)?);
        #[cfg(not(feature = "verbs"))]
        {
            let _ = device;
            Err(io::ErrorKind::Unsupported.into())
        }
    }
}

impl DeviceRule<DatagramRule> {
    /// Like [`DeviceRule::install`], for UDP.
    pub fn install_datagrams(&self, device: BorrowedFd<'_>) -> io::Result<u32> {
        #[cfg(feature = "verbs")]
        return Ok(crate::verbs::create_flow(device, self)?);
        #[cfg(not(feature = "verbs"))]
        {
            let _ = device;
            Err(io::ErrorKind::Unsupported.into())
        }
    }
}
