//! What the backend would do on an interface, found without attaching or binding anything.

use rustix::thread::{CapabilitySet, capabilities};

use super::bpf::{self, PRIVILEGE, Program};
use super::driver::{self, Driver};
use super::link::LinkState;
use super::plan::{Plan, ZERO_COPY_MTU};
use super::setup;
use crate::error::{Context, Obstacle};
use crate::{Interface, Underlay};

/// What [`survey_xdp`](crate::survey_xdp) found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct XdpSurvey {
    /// Whether the ring would ask the driver for zero-copy. `None` if the kernel is too old to say.
    pub zero_copy: Option<bool>,
    /// Whether the interface is one whose driver may restart the link when a program is attached.
    pub may_restart_link: bool,
}

pub fn survey(interface: &Interface) -> Result<XdpSurvey, Obstacle> {
    let driver = check(interface)?;
    Program::load(interface, driver.most_queues)?;
    if LinkState::of(interface.index).is_ok_and(|link| link.has_program) {
        return Err(bpf::already_attached());
    }
    Ok(XdpSurvey {
        zero_copy: zero_copy(interface, &driver),
        may_restart_link: !driver.is_virtual,
    })
}

/// Finds the obstacles that can be known before the link is disturbed.
pub fn check(interface: &Interface) -> Result<Driver, Obstacle> {
    require_own_queues(interface)?;
    Plan::chunk_for(interface.mtu as usize)?;
    if !capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_ADMIN)) {
        return Err(Obstacle::new(
            "the process may not attach an XDP program",
            PRIVILEGE,
        ));
    }
    setup::new_socket()?;
    Driver::of(interface.index).context("cannot query the driver")
}

/// A bond would pass the program on to its members, whose frames its own sockets cannot take.
fn require_own_queues(interface: &Interface) -> Result<(), Obstacle> {
    let underlay = Underlay::read(interface.index).context("cannot query the interface")?;
    if underlay.layers.is_empty() {
        return Ok(());
    }
    Err(Obstacle::new(
        format!("it has no queues of its own ({underlay})"),
        "use verbs or packet, as auto does",
    ))
}

pub fn zero_copy(interface: &Interface, driver: &Driver) -> Option<bool> {
    if driver.is_virtual || interface.mtu > ZERO_COPY_MTU {
        return Some(false);
    }
    driver::has_zero_copy(interface.index)
}

/// Why `auto` does not take this backend.
///
/// Copy mode is no faster than `packet`, and shuts out every other process. Zero-copy is faster, but
/// no driver is known to enter it without restarting the link or its queues.
pub fn why_not_by_default(interface: &Interface) -> Obstacle {
    if let Err(obstacle) =
        require_own_queues(interface).and(Plan::chunk_for(interface.mtu as usize))
    {
        return obstacle;
    }
    if driver::has_zero_copy(interface.index) == Some(false) {
        return Obstacle::new(
            "the driver has no zero-copy",
            "set WARMWIRE_BACKEND=xdp for copy mode",
        );
    }
    Obstacle::new(
        "it is used only on request, since it restarts the link or its queues, and other programs' frames pass through its buffers",
        "set WARMWIRE_BACKEND=xdp if the interface can bear that",
    )
}
