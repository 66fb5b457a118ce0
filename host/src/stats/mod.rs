//! What a process shows of itself to `warmwire stat` and `warmwire capture`.
//!
//! The process holds a *segment*, which is a file in memory, and a *doorbell*, which is a pipe.
//! Both are reached only through `/proc/PID/fd`, so the kernel limits them to the owner and root,
//! and they vanish with the process. Nothing is written until a reader writes to the doorbell.

mod capture;
mod histogram;
mod layout;
mod mapping;
mod observer;
mod publisher;
mod report;
mod totals;
mod udp;

pub use capture::{CaptureReader, CaptureWriter, Direction, Frame};
pub use histogram::Histogram;
pub use observer::{ObserveError, Observer, descriptors};
pub use publisher::Publisher;
pub use report::{Carrier, Lane, Report, Socket, Step};
pub use totals::{Cause, Counters, Outcome, Row, Total, Totals};
pub use udp::{ByPath, Membership, Sources, UdpCounters, UdpReport, UdpSocket};
