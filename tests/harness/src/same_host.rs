//! Programs that have the library, but neither a ring nor the privilege to open one.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::Backend;

/// Makes `command` and its descendants load the library with no setting, and without `CAP_NET_RAW`
/// and `CAP_NET_ADMIN`. Only shared memory can then take a connection from the kernel.
pub fn preload_unprivileged(command: &mut Command) -> &mut Command {
    without(preload_without_rings(command), CapabilitySet::NET_ADMIN)
}

/// The same, but it keeps `CAP_NET_ADMIN`.
pub fn preload_without_rings(command: &mut Command) -> &mut Command {
    (Backend::Packet.preload(command)).env_remove("WARMWIRE_BACKEND");
    without(command, CapabilitySet::NET_RAW)
}

fn without(command: &mut Command, capability: CapabilitySet) -> &mut Command {
    // SAFETY: the closure makes one system call, which is allowed after a fork.
    unsafe { command.pre_exec(move || Ok(remove_capability_from_bounding_set(capability)?)) }
}
