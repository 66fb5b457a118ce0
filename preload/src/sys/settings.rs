//! The settings from the environment, read once.

use std::sync::{LazyLock, Once};

use warmwire_host::settings::{Complaint, Settings};

use super::log;

static READING: LazyLock<(Settings, Vec<Complaint>)> = LazyLock::new(Settings::from_env);

#[inline]
pub fn settings() -> &'static Settings {
    &READING.0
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
