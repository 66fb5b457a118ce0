//! Every setting, in a type that can grow.

use std::ops::{Deref, DerefMut};

use super::Settings;

/// [`Settings`], to which it dereferences, and the rest. Callers may build a `Settings` field by
/// field, so new settings go here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Configuration {
    /// What it dereferences to.
    pub settings: Settings,
    /// TCP sockets start with `TCP_NODELAY` set.
    pub tcp_nodelay: bool,
    /// Beyond [`Settings::require`]: a `connect` or `listen` that would stay on the kernel fails.
    pub require_all: bool,
    /// The user vouches that io_uring requests which we cannot see leave sockets alone.
    pub trust_io_uring: bool,
    /// Connections within this host stay on the kernel.
    pub(super) avoids_shared_memory: bool,
    /// UDP stays on the kernel.
    pub(super) avoids_udp: bool,
}

impl Configuration {
    /// Whether a connection between two preloaded ends on this host may move to shared memory.
    #[inline]
    pub fn same_host(&self) -> bool {
        !self.avoids_shared_memory
    }

    /// Whether UDP sockets may be offloaded.
    #[inline]
    pub fn udp(&self) -> bool {
        !self.avoids_udp
    }
}

impl From<Settings> for Configuration {
    fn from(settings: Settings) -> Self {
        Self {
            settings,
            ..Self::default()
        }
    }
}

impl Deref for Configuration {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.settings
    }
}

impl DerefMut for Configuration {
    fn deref_mut(&mut self) -> &mut Settings {
        &mut self.settings
    }
}
