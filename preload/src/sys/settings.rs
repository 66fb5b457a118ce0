//! The settings from the environment, read once.

use std::sync::{LazyLock, Once};

use warmwire_host::settings::{Complaint, Configuration, Reading};

use super::log;

static READING: LazyLock<Reading> = LazyLock::new(Reading::from_env);

#[inline]
pub fn settings() -> &'static Configuration {
    READING.configuration()
}

pub fn has_mistakes() -> bool {
    READING.complaints.iter().any(Complaint::is_mistake)
}

/// Starts the log, and reports what is wrong with the settings. Only a process that offloads, or
/// has something to say, does this: otherwise every `ls` of a script would repeat the notices.
pub fn start_log() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::start(settings());
        for complaint in &READING.complaints {
            tracing::warn!("{complaint}");
        }
    });
}
