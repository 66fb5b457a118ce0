//! The library's `sys` layer: three of its files, and stand-ins for the rest.

#[path = "../../../../preload/src/sys/biased.rs"]
pub mod biased;
#[path = "../../../../preload/src/sys/pause.rs"]
pub mod pause;
#[path = "../../../../preload/src/sys/waker.rs"]
pub mod waker;

pub mod kernel;
pub mod sync;
pub mod thread;

pub type Instant = std::time::Duration;

pub fn now() -> Instant {
    crate::world::world().clock.get()
}

pub mod settings {
    pub struct Settings {
        pub require: bool,
    }

    pub fn settings() -> Settings {
        Settings { require: false }
    }
}
