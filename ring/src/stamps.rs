//! When a frame came or went.

use std::num::NonZeroU64;

/// Nanoseconds since 1970, on two clocks. One never stands in for the other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stamps {
    /// By `CLOCK_REALTIME`.
    pub software: Option<NonZeroU64>,
    /// By the card's clock, which is wall time only if something disciplines it.
    pub hardware: Option<NonZeroU64>,
}

/// The directions in which frames can have a stamp of the card's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct HardwareStamps {
    /// Arriving frames.
    pub receive: bool,
    /// Departing frames.
    pub transmit: bool,
}

/// The answer to [`Ring::stamp_departure`](crate::Ring::stamp_departure).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Departure {
    /// What the caller gave.
    pub token: u64,
    /// When the frame left, by the card's clock.
    pub hardware: NonZeroU64,
}
