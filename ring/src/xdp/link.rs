//! The state of the interface's link, which attaching a program takes down on many NICs.

use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};

use super::driver::Driver;
use crate::Interface;
use crate::netlink::{Channel, Request};

/// Copper links negotiate for several seconds.
const CARRIER_LIMIT: Duration = Duration::from_secs(15);
const CARRIER_PAUSE: Duration = Duration::from_millis(5);

pub struct LinkState {
    /// The `IFF_*` flags.
    flags: i32,
    pub has_program: bool,
}

impl LinkState {
    pub fn of(interface: u32) -> Result<Self> {
        /// Within `IFLA_XDP`. Zero means none.
        const XDP_ATTACHED: u16 = 2;
        // A `struct ifinfomsg`.
        let mut header = [0; 16];
        header[4..8].copy_from_slice(&interface.to_ne_bytes());
        let request = Request::new(libc::RTM_GETLINK, 0, &header);
        let mut answers = Channel::open(None)?.ask(request, |link| {
            let (header, attributes) = link.split::<16>()?;
            let xdp = attributes.get(libc::IFLA_XDP).unwrap_or_default();
            Some(Self {
                flags: i32::from_ne_bytes(*header[8..].first_chunk()?),
                has_program: xdp.get(XDP_ATTACHED).is_some_and(|mode| mode.0 != [0]),
            })
        })?;
        answers.pop().ok_or(Errno::NODEV)
    }

    /// The kernel sets `IFF_RUNNING` some time after the carrier, and sends nothing until then.
    fn awaits_carrier(&self) -> bool {
        const READY: i32 = libc::IFF_LOWER_UP | libc::IFF_RUNNING;
        self.flags & libc::IFF_UP != 0 && self.flags & READY != READY
    }
}

/// Waits until an interface that is up can send, or warns. The carrier may have been missing before we
/// attached, since another program's exit restarts the link too.
pub fn wait_for_carrier(interface: &Interface) {
    let awaits_carrier = || LinkState::of(interface.index).is_ok_and(|link| link.awaits_carrier());
    // A virtual link does not restart, and its other end may never come.
    if !awaits_carrier() || Driver::of(interface.index).is_ok_and(|driver| driver.is_virtual) {
        return;
    }
    let (name, began) = (&interface.name, Instant::now());
    tracing::info!("waiting for the carrier of {name}");
    while awaits_carrier() {
        if began.elapsed() > CARRIER_LIMIT {
            return tracing::warn!(
                "{name} has no carrier; check its cable, or leave it out of WARMWIRE_INTERFACES"
            );
        }
        let _ = rustix::thread::nanosleep(&CARRIER_PAUSE.try_into().unwrap_or_default());
    }
}
