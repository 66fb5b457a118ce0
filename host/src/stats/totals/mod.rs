//! Running totals of connections, by what became of them and why.
//!
//! They lie in a file in memory of their own, which forked children inherit, so a *family* of
//! processes counts together. A child's connections therefore stay counted however it ends. A reader
//! needs no answer from any of them, so a process without a service thread has totals too.

mod counters;
mod layout;
mod reading;
mod shared;

pub use counters::{Counters, Row};
pub use reading::{Total, Totals};

/// What became of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Outcome {
    /// It began on a lane.
    Offloaded,
    /// It began on the kernel.
    LeftToKernel,
    /// It went from a lane to the kernel.
    HandedOff,
    /// It came from the kernel to a lane.
    TakenOver,
    /// Its `connect` or `listen` failed, because it would have stayed on the kernel.
    Refused,
}

impl Outcome {
    /// Every one.
    pub const ALL: &[Outcome] = &[
        Outcome::Offloaded,
        Outcome::LeftToKernel,
        Outcome::HandedOff,
        Outcome::TakenOver,
        Outcome::Refused,
    ];

    /// Its label, such as `handed_off`.
    pub fn code(self) -> &'static str {
        match self {
            Outcome::Offloaded => "offloaded",
            Outcome::LeftToKernel => "left_to_kernel",
            Outcome::HandedOff => "handed_off",
            Outcome::TakenOver => "taken_over",
            Outcome::Refused => "refused",
        }
    }
}

/// Why the kernel had a connection. To its reader, every string is outside text.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause {
    /// The label of its kind, such as `socket_option`. Empty for an offloaded connection.
    pub code: String,
    /// The option or rule, or empty.
    pub name: String,
    /// What its kind means.
    pub text: String,
}
