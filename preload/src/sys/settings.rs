//! The settings from the environment, read once.

use std::sync::{LazyLock, Once};

use rustix::thread::CapabilitySet;
use warmwire_host::settings::{Complaint, Configuration, Reading};

use super::{ancestry, kernel, log};

static READING: LazyLock<(Configuration, Vec<Complaint>)> = LazyLock::new(read);

#[inline]
pub fn settings() -> &'static Configuration {
    &READING.0
}

fn read() -> (Configuration, Vec<Complaint>) {
    let reading = Reading::from_env();
    let mut configuration = reading.configuration().clone();
    // The requirement was meant for the server, whose helper commands merely inherit the variable.
    if configuration.require
        && !kernel::has_capability(CapabilitySet::NET_RAW)
        && ancestry::has_unprivileged_server()
    {
        (configuration.require, configuration.require_all) = (false, false);
    }
    (configuration, reading.complaints)
}

pub fn has_mistakes() -> bool {
    READING.1.iter().any(Complaint::is_mistake)
}

/// Starts the log, and reports what is wrong with the settings. Only a process that offloads, or
/// has something to say, does this: otherwise every `ls` of a script would repeat the notices.
pub fn start_log() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::start(settings());
        for complaint in &READING.1 {
            tracing::warn!("{complaint}");
        }
    });
}
