//! Scenarios that must go the same way on the kernel and under the library.
//!
//! A scenario states no expectation. It makes calls and notes what they return, and the kernel's
//! transcript is the specification for each backend's. The `probe` program runs the scenarios; it
//! holds both ends of each connection, so that a scenario reads from top to bottom. The far end is
//! always a kernel socket of another host, made behind the library's back.
//!
//! `docs/compatibility.md` lists the variables that narrow or lengthen a run.

#[macro_use]
mod probe;
mod judge;
mod scenarios;

pub use judge::{SameHost, Trial};
pub use probe::run_probe;
